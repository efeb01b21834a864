import math

import pytest
import torch
from faulty_scans import (
    MAX_ERROR_RATIO,
    Rig,
    add_lag,
    compute_harm_ratio,
    compute_light,
    get_diagnostics,
    get_rig,
    record_counts,
    run_calibration,
)

import spyrit_deepem as em


@pytest.mark.parametrize("name", ["pairs", "fourier3", "repeats", "stack", "cube"])
@pytest.mark.parametrize("is_recursive", [False, True])
def test_lag_is_inverted(name, is_recursive):
    rig = get_rig(name)
    calibration = rig.calibrate_counts(add_lag(rig.record_counts(), 0.2, is_recursive))
    assert get_diagnostics(calibration).keys() == {"detector_lag"}
    assert get_diagnostics(calibration)["detector_lag"].size == pytest.approx(0.2, abs=0.02)
    assert rig.compute_error_ratio(calibration) < MAX_ERROR_RATIO


@pytest.mark.parametrize("is_recursive", [False, True])
def test_lag_that_cancels_in_the_sums_of_blocks_is_not_made_worse(is_recursive):
    rig = get_rig("blocks")
    assert compute_harm_ratio(rig, add_lag(rig.record_counts(), 0.2, is_recursive)) < 1.05


def test_lag_of_a_line_scan_is_inverted():
    rig = get_rig("lines")
    calibration = rig.calibrate_counts(add_lag(rig.record_counts(), 0.2, is_recursive=False))
    assert get_diagnostics(calibration)["detector_lag"].size == pytest.approx(0.2, abs=0.02)
    assert rig.compute_error_ratio(calibration) < MAX_ERROR_RATIO


@pytest.mark.parametrize("name", ["pairs", "blocks", "fourier3", "repeats"])
def test_dead_time_is_inverted(name):
    rig = get_rig(name)
    counts = rig.record_counts()
    # An ordinary reading has half of the light of the constant pattern, and loses 1/9 of it.
    calibration = rig.calibrate_counts(counts / (1 + 0.25 * counts / rig.light.max()))
    assert get_diagnostics(calibration).keys() == {"nonlinear_response"}
    assert calibration.diagnostics[0].size == pytest.approx(1 / 9, abs=0.01)
    assert rig.compute_error_ratio(calibration) < MAX_ERROR_RATIO


def test_each_channel_of_a_cube_has_its_own_dead_time_loss():
    rig = get_rig("cube")
    rig = Rig(rig.patterns, 100 * rig.scene[[0, 3, 7]], is_cube=True)
    counts = rig.record_counts()
    calibration = rig.calibrate_counts(counts / (1 + 0.25 * counts / rig.light.max()))
    assert get_diagnostics(calibration).keys() == {"nonlinear_response"}
    assert calibration.measurements.mean[:, 0] == pytest.approx(rig.scene.mean((1, 2)), rel=0.01)
    assert rig.compute_error_ratio(calibration, fits_gain=True) < MAX_ERROR_RATIO


def test_power_law_response_is_not_taken_for_corrupt_readings():
    rig = get_rig("pairs")
    calibration = rig.calibrate_counts(rig.record_counts() ** 0.8)
    assert get_diagnostics(calibration).keys() == {"nonlinear_response"}
    assert rig.compute_error_ratio(calibration, fits_gain=True) < MAX_ERROR_RATIO


@pytest.mark.parametrize(
    ("name", "gains"),
    [
        *(("pairs", (1, gain)) for gain in (0.5, 0.99, 2)),
        *((name, (1, 0.95)) for name in ("blocks", "repeats", "lines", "cube")),
        ("fourier3", (1, 1.1, 0.96)),
        ("fourier4", (1, 1.02, 0.99, 0.9)),
        ("cube_fourier4", (1, 0.9, 1, 1)),
    ],
)
def test_gain_of_each_phase_is_divided_out(name, gains):
    rig = get_rig(name)
    expand = torch.Tensor.repeat_interleave if name == "blocks" else torch.Tensor.repeat
    gain = expand(torch.tensor(gains), rig.light.shape[1] // len(gains))
    calibration = rig.calibrate_counts(gain * rig.record_counts())
    assert get_diagnostics(calibration).keys() == {"gain_mismatch"}
    largest = max(gains, key=lambda value: abs(math.log(value)))
    assert calibration.diagnostics[0].size == pytest.approx(largest, rel=0.005)
    assert rig.compute_error_ratio(calibration) < MAX_ERROR_RATIO


def test_corrected_measurements_stay_on_the_device_of_the_counts(device):
    rig = get_rig("pairs")
    counts = rig.record_counts() * torch.tensor([1, 0.95]).repeat(512)
    values = rig.calibrate_counts(counts.to(device)).measurements.values
    assert values.device.type == device.type
    assert values.cpu() == pytest.approx(rig.calibrate_counts(counts).measurements.values, abs=1)


@pytest.mark.parametrize("name", ["differences", "cube_differences"])
@pytest.mark.parametrize("fraction", [-0.05, 0.05])
def test_offset_of_differences_is_subtracted(name, fraction):
    rig = get_rig(name)
    counts = rig.record_counts()
    offset = fraction * counts.mean(1, keepdim=True)
    counts[:, 0::2] += offset
    calibration = rig.calibrate_counts(counts)
    assert get_diagnostics(calibration).keys() == {"difference_offset"}
    # A cube reports the offset of its channels' mean, in which each is weighted by its light.
    expected_size = float(offset.square().sum() / offset.sum())
    assert calibration.diagnostics[0].size == pytest.approx(expected_size, rel=0.1)
    assert rig.compute_error_ratio(calibration) < MAX_ERROR_RATIO


@pytest.mark.parametrize("order", ["variance", "square", "sylvester"])
@pytest.mark.parametrize("edge_scale", [3, 15, 60])
def test_sums_that_depend_on_the_pattern_are_neither_fault_nor_noise(order, edge_scale):
    patterns = em.HadamardPatterns(32, 512, order)
    factor = 0.5 + 0.5 * (-sum(patterns.get_sequencies()) / edge_scale).exp()
    light = compute_light(patterns, alpha=20, image_count=2) * factor.repeat_interleave(2)
    calibration = run_calibration(record_counts(light), patterns)
    assert not any(diagnostic.corrected for diagnostic in calibration.diagnostics)
    shot_variance = 2 * light.mean(1, keepdim=True)
    assert ((calibration.measurements.variance / shot_variance).log().abs() < math.log(2)).all()
