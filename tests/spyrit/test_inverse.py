import pytest
import torch
from oracles import compute_relative_error
from spyrit.core import inverse, meas

from spyrit_deepem.spyrit import BayesianCompletion


def test_consistent_estimate_is_a_fixed_point(acqu, sigma, images):
    completion = BayesianCompletion(acqu, sigma)
    assert isinstance(completion, inverse.TikhonovMeasurementPriorDiag)
    actual = completion(acqu.measure_H(images), images, torch.rand(8, 1, 64))
    assert compute_relative_error(actual, images) < 1e-5


def test_update_is_the_prior_mean_plus_tikhonov_of_the_residual(acqu, prior, images):
    values = acqu.measure_H(images)
    variance = 1 + torch.rand_like(values)
    mean = images.mean(0, keepdim=True)
    tikhonov = inverse.Tikhonov(acqu, prior.covariance.float())
    expected = mean + tikhonov(values - acqu.measure_H(mean), variance.diag_embed())
    actual = BayesianCompletion(acqu, prior, prior_mean=mean).forward_no_prior(values, variance)
    assert compute_relative_error(actual, expected) < 1e-4
    actual = BayesianCompletion(acqu, prior)(values, mean.expand_as(images), variance)
    assert compute_relative_error(actual, expected) < 1e-4


def test_raw_counts_are_rejected(acqu, images):
    with pytest.raises(ValueError, match=r"\(8, 1, 128\).*\(\.\.\., 64\)"):
        BayesianCompletion(acqu).forward_no_prior(acqu(images), torch.ones(1))


@pytest.mark.parametrize("is_line_scan", [False, True])
def test_call_of_tikhonet_with_a_covariance_matrix_equals_tikhonov(images, is_line_scan):
    shape = (16,) if is_line_scan else (16, 16)
    acqu = meas.Linear(torch.randn(8, 16 ** len(shape)), shape)
    covariance = torch.eye(acqu.N) + 0.5
    values = acqu(images)
    gamma = (1 + torch.rand_like(values)).diag_embed()
    completion = BayesianCompletion(acqu, covariance, prior_mean=0)
    expected = inverse.Tikhonov(acqu, covariance)(values, gamma)
    assert compute_relative_error(completion(values, gamma), expected) < 1e-4
    with pytest.raises(ValueError, match="Gamma must be diagonal"):
        completion(values, gamma + 0.1)
    with pytest.raises(ValueError, match=r"Gamma of shape \(\.\.\., 8, 8\)"):
        completion(values, images)
