from dataclasses import replace

import pytest
import torch
from builders import build_random_model, simulate_measurements
from hypothesis import given
from hypothesis import strategies as st
from scipy.fft import dctn
from torch.nn.functional import avg_pool2d

import spyrit_deepem as em
from spyrit_deepem.acquisition.measurements import Measurements
from spyrit_deepem.networks.binning import (
    DETAIL_LIMIT,
    BinnedGrid,
    build_binned_grids,
    select_grid_levels,
)
from spyrit_deepem.solvers.cache import OperatorCache


@pytest.fixture
def model():
    return build_random_model(iterations=2, binned=True)


def simulate_batch(patterns, alphas):
    height, width = patterns.shape
    truth = em.samples.photographs(1, max(height, width))[:, :height, :width]
    measurements = simulate_measurements(truth.repeat(len(alphas), 1, 1), patterns, alphas)
    return measurements, OperatorCache(patterns)


def get_binning_factors(measurements, cache):
    grids = build_binned_grids(cache)
    if not grids:
        return [1] * len(measurements)
    fitted_measurements = cache.step.fit_amplitude(measurements)
    levels = select_grid_levels(fitted_measurements, cache, grids, torch.tensor(DETAIL_LIMIT))
    return (2**levels).tolist()


@given(st.integers(0, 999), st.sampled_from([2, 4, 8]), st.integers(300, 512), st.booleans())
def test_coarse_patterns_measure_the_binned_image(seed, factor, count, is_pooled):
    torch.manual_seed(seed)
    patterns = em.HadamardPatterns((16, 32), count, torch.randperm(512))
    grid = BinnedGrid(patterns, factor)
    images = torch.rand(2, 16, 32).double()
    values = patterns.measure(images)
    # Using each value's square as its variance shows that both are selected together.
    variance = values[:, :1].square() if is_pooled else values.square()
    coarse = grid.bin_measurements(Measurements.from_values(values, variance, patterns))
    expected = grid.cache.operator.measure(avg_pool2d(images, factor))
    assert torch.allclose(coarse.values, expected)
    expected_variance = variance / factor**4 if is_pooled else expected.square()
    assert torch.allclose(coarse.variance, expected_variance)


@pytest.mark.parametrize("factor", [2, 8])
def test_upsampling_preserves_bin_means_and_adds_no_high_frequency(factor):
    grid = BinnedGrid(em.HadamardPatterns((32, 64)), factor)
    coarse = torch.rand(2, 32 // factor, 64 // factor).double()
    fine = grid.upsample_smoothly(coarse)
    spectrum = dctn(fine.numpy(), axes=(1, 2))
    spectrum[:, : 32 // factor, : 64 // factor] = 0
    assert torch.allclose(avg_pool2d(fine, factor), coarse)
    assert abs(spectrum).max() < 1e-9


@pytest.mark.parametrize(
    ("shape", "count", "order", "expected"),
    [
        (256, 65536, "variance", [4, 1]),
        (256, 1311, "square", [4, 2]),
        (256, 1311, "raster", [4, 1]),
        ((128, 256), 8192, "variance", [2, 1]),
        (64, 82, "square", [1, 1]),
    ],
)
def test_only_large_scans_without_fine_detail_are_binned(shape, count, order, expected):
    batch = simulate_batch(em.HadamardPatterns(shape, count, order), [0.01, torch.inf])
    assert get_binning_factors(*batch) == expected


def test_scan_without_coarse_patterns_is_not_binned(model):
    batch = simulate_batch(em.HadamardPatterns(128, order=torch.arange(9000, 9500)), [0.01])
    assert get_binning_factors(*batch) == [1]
    assert model(*batch).isfinite().all()


@torch.no_grad()
def test_image_is_independent_of_the_other_grids_in_its_batch(model):
    alphas = [50, 0.02, 0.15, 40, 0.03]
    measurements, cache = simulate_batch(em.HadamardPatterns(256, 16384), alphas)
    assert get_binning_factors(measurements, cache) == [1, 4, 2, 1, 4]
    batch_prediction = model.predict(measurements, cache, uncertainty=True)
    for row in range(len(alphas)):
        row_prediction = model.predict(measurements[row : row + 1], cache, uncertainty=True)
        assert torch.allclose(
            row_prediction.iterates[0], batch_prediction.iterates[0][row], atol=1e-3
        )
        for name in ("image", "std", "linear"):
            assert torch.allclose(
                getattr(row_prediction, name), getattr(batch_prediction, name)[row], atol=1e-3
            )


def test_binned_image_reproduces_noiseless_measurements_when_some_are_missing(model):
    order = torch.cat([em.HadamardPatterns(128, 300, "square").indices, torch.tensor([100, 9000])])
    measurements, cache = simulate_batch(em.HadamardPatterns(128, order=order), [torch.inf])
    is_present = torch.arange(302) % 7 != 3
    measurements = replace(measurements, variance=torch.where(is_present, 0, torch.inf)[None])
    prediction = model.predict(measurements, cache)
    assert get_binning_factors(measurements, cache) == [2]
    assert (prediction.image - prediction.linear).std() > 1e-3
    residual = cache.operator.measure(prediction.image) - measurements.values
    assert residual[:, is_present].abs().max() < 0.1


def test_gradients_reach_every_network_through_binning(model):
    batch = simulate_batch(em.HadamardPatterns(128, 4096), [0.05])
    model.train()(*batch).square().mean().backward()
    assert get_binning_factors(*batch) == [2]
    assert all(network.stem.weight.grad.abs().max() > 0 for network in model.networks)
