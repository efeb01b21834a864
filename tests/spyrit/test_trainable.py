"""Patterns that change, or are trained, after the network is built."""

import copy

import pytest
import torch
from finite_differences import compute_directional_derivatives
from oracles import compute_relative_error
from spyrit.core import meas, noise, prep

import spyrit_deepem as em
from spyrit_deepem.spyrit import DeepEMNet

KINDS = ["Linear", "LinearSplit", "lines", "FreeformLinear"]


def build_operator(kind, dtype=torch.float32):
    """Return an operator for 16×16 images, and the matrix that it measures with."""
    options = {"noise_model": noise.Gaussian(0.1), "dtype": dtype}
    if kind == "LinearSplit":
        acqu = meas.LinearSplit(torch.randn(48, 256), (16, 16), **options)
        return acqu, acqu.A
    if kind == "lines":
        acqu = meas.Linear(torch.randn(6, 16), **options)
    elif kind == "Linear":
        acqu = meas.Linear(torch.randn(48, 256), (16, 16), **options)
    else:
        mask = torch.ones(12, 16).nonzero().T
        acqu = meas.FreeformLinear(torch.randn(48, 192), (16, 16), index_mask=mask, **options)
    return acqu, acqu.H


def build_network(acqu, covariance_kind, **options):
    if covariance_kind == "pretrained":
        return DeepEMNet.pretrained(acqu, prep.Identity())
    shape = (1, *acqu.meas_shape)[-2:]
    sigma = em.StationaryPrior.natural(shape)
    if covariance_kind == "dense":
        sigma = torch.eye(shape[0] * shape[1]) / 20 + 0.1
    return DeepEMNet(acqu, prep.Identity(), sigma, torch.tanh, **options)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("covariance_kind", ["pretrained", "dense"])
@torch.no_grad()
def test_result_equals_a_new_network_after_the_patterns_change(images, kind, covariance_kind):
    acqu, _ = build_operator(kind)
    net = build_network(acqu, covariance_kind)
    net(images[:2])
    new_acqu, _ = build_operator(kind)
    for matrix, new_matrix in zip(acqu.parameters(), new_acqu.parameters(), strict=True):
        matrix.data.copy_(new_matrix)
    y = acqu(images[:2])
    expected = build_network(new_acqu, covariance_kind).reconstruct(y)
    assert compute_relative_error(net.reconstruct(y), expected) < 1e-5


@pytest.mark.parametrize(
    ("kind", "covariance_kind", "options", "tolerance"),
    [
        # The fitted amplitude and the scales of the network are constants for autograd.
        *[(kind, "pretrained", {}, 0.1) for kind in KINDS],
        *[(kind, "dense", {"iterations": 2}, 1e-4) for kind in KINDS],
        ("Linear", "stationary", {"solver": "taylor"}, 1e-4),
    ],
)
def test_gradient_equals_finite_differences(images, kind, covariance_kind, options, tolerance):
    acqu, matrix = build_operator(kind, torch.float64)
    net = build_network(acqu, covariance_kind, **options)
    truth = images[:4].double()
    actual, expected = compute_directional_derivatives(
        lambda: (net(truth) - truth).square().mean(), matrix
    )
    assert actual == pytest.approx(expected, rel=tolerance)


def test_photon_noise_has_the_gradient_of_its_gaussian_approximation(images):
    acqu = meas.Linear(torch.rand(8, 256), (16, 16), noise_model=noise.PoissonApproxGauss(5.0))
    acqu.H.requires_grad_()
    gradients = []
    for acquire in (acqu, DeepEMNet(acqu, prep.Rescale(5.0)).acquire):
        torch.manual_seed(0)
        gradients += torch.autograd.grad(acquire(images).sum(), acqu.H)
    assert compute_relative_error(*gradients) < 1e-5


def test_trained_patterns_are_restored_and_train_on(images):
    acqu, matrix = build_operator("Linear")
    net = build_network(acqu, "dense")
    matrix.requires_grad_()
    y = acqu(images).detach()
    expected = net.reconstruct(y)
    state = copy.deepcopy(net.state_dict())
    matrix.data.normal_()
    net.load_state_dict(state)
    assert compute_relative_error(net.reconstruct(y), expected) < 1e-5
    assert copy.deepcopy(net).reconstruct(y).requires_grad


def test_hadamard_order_is_followed_and_other_changes_raise(acqu, preprocessing, sigma, images):
    net = DeepEMNet(acqu, preprocessing)
    net_with_sigma = DeepEMNet(acqu, preprocessing, sigma)
    acqu.indices[1:] = acqu.indices[1:].roll(5)
    y = acqu(images)
    assert torch.equal(net.reconstruct(y), DeepEMNet(acqu, preprocessing).reconstruct(y))
    with pytest.raises(ValueError, match="patterns of acqu have changed"):
        net_with_sigma.reconstruct(y)
    acqu.H1d[1] *= 0.9
    with pytest.raises(ValueError, match="H1d is not the Walsh matrix"):
        net.reconstruct(y)


def test_signed_matrix_that_contradicts_the_pairs_is_reported(images):
    acqu, _ = build_operator("LinearSplit")
    net = DeepEMNet(acqu, prep.Identity())
    y = acqu(images)
    expected = net.reconstruct(y)
    acqu.H.neg_()
    with pytest.warns(UserWarning, match="acqu.H differs from the pairs in acqu.A"):
        assert torch.equal(net.reconstruct(y), expected)
