import math

import numpy as np
import pytest
import scipy.linalg
import scipy.ndimage
import scipy.signal
import torch
from faulty_scans import (
    ALPHA,
    MAX_ERROR_RATIO,
    PATTERNS,
    Rig,
    compute_error_ratio,
    compute_light,
    compute_psnr,
    find_down_weighted,
    get_diagnostics,
    get_rig,
    load_camera,
    load_images,
    reconstruct_counts,
    record_counts,
    run_calibration,
)

import spyrit_deepem as em


def check_down_weighted_interval(rig, calibration, is_corrupt):
    """Check that the values of the ``(T,)`` corrupt readings, and few others, lose their weight."""
    is_down_weighted = find_down_weighted(calibration)
    fraction = float(is_corrupt.float().mean())
    assert float(is_down_weighted.float().mean()) == pytest.approx(fraction, rel=0.2)
    assert rig.compute_error_ratio(calibration) < MAX_ERROR_RATIO
    std = calibration.measurements.variance.sqrt() / rig.clean_error
    assert (rig.compute_errors(calibration) / std)[is_down_weighted].square().mean() < 1.5


@pytest.mark.parametrize("name", ["pairs", "fourier3", "fourier4", "cube"])
def test_burst_of_noise_is_down_weighted(name):
    rig = get_rig(name)
    is_corrupt = (rig.times > 0.5) & (rig.times < 0.65)
    light = rig.light * (1 + 0.1 * torch.randn(len(is_corrupt)) * is_corrupt)
    calibration = rig.calibrate_counts(rig.record_counts(light))
    indices = list(get_diagnostics(calibration)["noise_burst"].indices)
    assert is_corrupt[indices].sum() > 0.9 * is_corrupt.sum()
    check_down_weighted_interval(rig, calibration, is_corrupt)


@pytest.mark.parametrize("name", ["blocks", "repeats", "single", "cube_differences"])
def test_burst_does_not_reach_the_values_that_keep_their_weight(name):
    rig = get_rig(name)
    is_corrupt = (rig.times > 0.7) & (rig.times < 0.85)
    light = rig.light * (1 + 0.2 * torch.randn(len(is_corrupt)) * is_corrupt)
    calibration = rig.calibrate_counts(rig.record_counts(light))
    assert "noise_burst" in get_diagnostics(calibration)
    # Without sums, the ends of the burst are uncertain. The uncorrected ratio is about 20.
    assert rig.compute_error_ratio(calibration) < (1.5 if name in ("blocks", "repeats") else 2)


@pytest.mark.parametrize(("variance_factor", "pair_count"), [(50, 20), (10, 100)])
def test_moderate_burst_has_the_variance_of_its_error(variance_factor, pair_count):
    rig = get_rig("pairs")
    counts = rig.record_counts()
    excess_std = ((variance_factor - 1) * counts.mean()).sqrt()
    counts[:, 600 : 600 + 2 * pair_count] += excess_std * torch.randn(2 * pair_count)
    variance = rig.calibrate_counts(counts).measurements.variance[0].expand(512)
    # Some of these values are excluded, so that the mean variance stays near the ordinary one.
    factors = variance[300 : 300 + pair_count] / variance[100]
    assert factors.median() > variance_factor / 3
    assert factors.min() < 3 * variance_factor


@pytest.mark.parametrize("name", ["pairs", "fourier4", "single", "stack", "cube"])
def test_blocked_beam_is_down_weighted(name):
    rig = get_rig(name)
    is_corrupt = (rig.times > 0.3) & (rig.times < 0.34)
    calibration = rig.calibrate_counts(rig.record_counts(rig.light * (1 - 0.97 * is_corrupt)))
    assert get_diagnostics(calibration).keys() == {"outliers"}
    assert calibration.diagnostics[0].indices == tuple(is_corrupt.nonzero()[:, 0].tolist())
    check_down_weighted_interval(rig, calibration, is_corrupt)


@pytest.mark.parametrize("name", ["blocks", "repeats"])
def test_blocked_beam_is_recovered_from_readings_at_another_time(name):
    rig = get_rig(name)
    is_corrupt = (rig.times > 0.3) & (rig.times < 0.34)
    calibration = rig.calibrate_counts(rig.record_counts(rig.light * (1 - 0.97 * is_corrupt)))
    assert rig.compute_error_ratio(calibration) < MAX_ERROR_RATIO


@pytest.mark.parametrize("name", ["blocks", "fourier3", "single", "stack", "cube", "cube_single"])
def test_spike_is_located(name):
    rig = get_rig(name)
    counts = rig.record_counts()
    counts[:, 301] *= 2
    calibration = rig.calibrate_counts(counts)
    assert [(item.kind, item.indices) for item in calibration.diagnostics] == [("outliers", (301,))]
    assert rig.compute_error_ratio(calibration) < MAX_ERROR_RATIO


def test_detector_that_becomes_unstable_gives_the_image_of_its_stable_part():
    generator = np.random.default_rng(0)
    scene = 0.4 + 0.4 * load_camera()
    patterns = em.HadamardPatterns(32, order="sylvester")
    counts = patterns.split(scene.double()).numpy() + generator.normal(0, 0.4, 2048)
    increments = 5 * generator.standard_t(2, 768)
    counts[1280:] += np.abs(scipy.signal.lfilter([1], [1, -0.99], increments))
    expected = reconstruct_counts(counts[:1280], em.HadamardPatterns(32, 640, "sylvester"))
    result = reconstruct_counts(counts, patterns)
    assert result.diagnostics
    assert compute_psnr(result.image, scene) > compute_psnr(expected.image, scene) - 2


@pytest.mark.parametrize("factor", [0, 1.5, 1e20])
@pytest.mark.parametrize("index", [0, 40, 501])
def test_corrupt_reading_is_located_and_recovered(index, factor):
    counts = record_counts(compute_light())
    counts[2, index] *= factor
    calibration = run_calibration(counts)
    (diagnostic,) = calibration.diagnostics
    assert (diagnostic.kind, diagnostic.indices, diagnostic.images) == ("outliers", (index,), (2,))
    assert compute_error_ratio(calibration) < MAX_ERROR_RATIO


def test_ambiguous_outlier_has_a_variance_that_covers_its_error():
    light = compute_light(image_count=1)
    counts = record_counts(light)
    counts[:, 2] *= 1.1
    measurements = run_calibration(counts).measurements
    error = measurements.values[:, 1] - (light[:, 2] - light[:, 3])
    assert (error.abs() < 1.5 * measurements.variance[:, 1].sqrt()).all()


def test_light_in_the_dark_reading_does_not_change_the_flux():
    counts = record_counts(compute_light(image_count=1))
    counts[:, 1] = counts.mean(1)
    assert compute_error_ratio(run_calibration(counts)) < MAX_ERROR_RATIO


def test_outlier_index_counts_across_repeats():
    counts = record_counts(compute_light(image_count=1).repeat(1, 3))
    counts[0, 2500] *= 5
    calibration = run_calibration(counts)
    assert get_diagnostics(calibration)["outliers"].indices == (2500,)
    assert compute_error_ratio(calibration) < MAX_ERROR_RATIO / math.sqrt(3)


def test_partial_reading_at_the_start_of_a_dropout_is_corrected_on_a_non_ideal_rig():
    light = compute_light(image_count=1)
    # A loss that grows with the number of edges makes the sums depend on the pattern.
    edge_counts = sum(PATTERNS.get_sequencies()).repeat_interleave(2)
    light *= 1 - 0.005 * edge_counts
    # A loss of both readings leaves no evidence in the difference, only in the sum.
    light[:, 900:902] *= 0.8
    light[:, 902:910] = 0
    diagnostic = get_diagnostics(run_calibration(record_counts(light)))["outliers"]
    assert diagnostic.indices == tuple(range(900, 910))


def test_pair_that_straddles_a_step_of_the_lamp_is_down_weighted():
    light = compute_light(image_count=1)
    lamp = torch.where(torch.arange(1024) < 401, 1, 0.8)
    measurements = run_calibration(record_counts(light * lamp)).measurements
    error = measurements.values[:, 200] - (light[:, 400] - light[:, 401])
    assert (error.abs() < 2 * measurements.variance[:, 200].sqrt()).all()
    assert (measurements.variance[:, 200] > 20 * measurements.variance[:, 100]).all()


def test_dark_first_readings_do_not_darken_the_image():
    rig = Rig(em.HadamardPatterns(32, order="sylvester"), ALPHA * load_images()[:1])
    calibration = rig.calibrate_counts(rig.record_counts(rig.light * (torch.arange(2048) > 3)))
    assert float(calibration.measurements.mean) == pytest.approx(float(rig.scene.mean()), rel=0.01)
    assert rig.compute_error_ratio(calibration) < MAX_ERROR_RATIO
