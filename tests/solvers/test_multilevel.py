import pytest
import torch
from oracles import build_pattern_matrix, build_stationary_covariance, compute_relative_error
from solver_cases import draw_measurements
from torch.testing import assert_close

import spyrit_deepem as em
from spyrit_deepem.acquisition.measurements import Measurements
from spyrit_deepem.solvers import conjugate_gradients
from spyrit_deepem.solvers.steps import DataStep
from spyrit_deepem.solvers.systems import multilevel, stationary


def build_inverse_matrix(patterns, variance):
    spectrum = em.StationaryPrior.natural(patterns.shape).spectrum
    inverse = multilevel.MultilevelInverse(patterns, patterns.pixel_count * spectrum)
    return inverse(torch.eye(patterns.count).double(), torch.full((patterns.count, 1), variance))


@pytest.mark.parametrize("shape", [(8, 8), (2, 16), (512, 2)])
def test_inverse_is_exact_for_a_full_scan(shape):
    patterns = em.HadamardPatterns(shape)
    matrix = build_pattern_matrix(patterns)
    covariance = build_stationary_covariance(em.StationaryPrior.natural(shape).spectrum)
    system_matrix = matrix @ covariance @ matrix.T + 0.5 * torch.eye(patterns.count)
    assert_close(build_inverse_matrix(patterns, 0.5), system_matrix.inverse())


@pytest.mark.parametrize("count", [3, 40, 200])
@pytest.mark.parametrize("variance", [0.0, 0.5])
def test_inverse_is_symmetric_positive_definite(count, variance, monkeypatch):
    monkeypatch.setattr(multilevel, "_MIN_SIDE", 1)
    order = torch.cat([torch.zeros(1), 1 + torch.randperm(255)])
    inverse = build_inverse_matrix(em.HadamardPatterns(16, count, order), variance)
    assert_close(inverse, inverse.T)
    assert torch.linalg.eigvalsh(inverse).min() > 0


@pytest.mark.parametrize("is_pooled", [True, False])
def test_iterative_step_equals_the_factorized_one(is_pooled, monkeypatch):
    patterns = em.HadamardPatterns((32, 64), 600)
    measurements = draw_measurements(600, is_pooled)
    expected = DataStep(patterns)(measurements).image
    monkeypatch.setattr(stationary, "_MAX_BLOCK_SIZE", 0)
    assert compute_relative_error(DataStep(patterns)(measurements).image, expected) < 1e-9


@pytest.mark.parametrize("order", ["variance", "square", "zigzag"])
def test_noiseless_scan_converges_in_few_iterations(order, monkeypatch):
    # Preconditioned by the inverse for a full scan, these take about 20 iterations.
    monkeypatch.setattr(conjugate_gradients, "MAX_ITERATIONS", 10)
    patterns = em.HadamardPatterns(256, 12000, order)
    values = patterns.measure(em.samples.photograph("camera", 256)[None])
    measurements = Measurements.from_values(values, torch.zeros(1, 1), patterns)
    image = DataStep(patterns)(measurements).image
    assert compute_relative_error(patterns.measure(image), values) < 1e-5
