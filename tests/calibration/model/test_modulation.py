import pytest
import torch
from faulty_scans import (
    MAX_ERROR_RATIO,
    PATTERNS,
    TIMES,
    compute_error_ratio,
    compute_light,
    get_diagnostics,
    get_rig,
    modulate_light,
    record_counts,
    run_calibration,
)

import spyrit_deepem as em
from spyrit_deepem.acquisition.layouts import convert_pairs_to_blocks

#: Differences have no level, and so show neither a trend nor a step.
RIG_NAMES = ["pairs", "blocks", "fourier3", "single", "stack", "repeats", "cube", "cube_single"]


@pytest.mark.parametrize("name", RIG_NAMES)
@pytest.mark.parametrize("is_step", [False, True])
def test_lamp_drift_and_steps_are_divided_out(name, is_step):
    rig = get_rig(name)
    lamp = 1 - 0.2 * (rig.times > 0.4 if is_step else rig.times)
    calibration = rig.calibrate_counts(rig.record_counts(rig.light * lamp))
    assert calibration.drift.tolist() == pytest.approx([0.2] * len(rig.scene), abs=0.01)
    assert calibration.measurements.mean[:, 0] == pytest.approx(rig.scene.mean((1, 2)), rel=0.02)
    assert rig.compute_error_ratio(calibration) < MAX_ERROR_RATIO


@pytest.mark.parametrize("name", ["pairs", "fourier4", "stack", "repeats", "cube"])
def test_warm_up_is_divided_out_at_the_brightness_of_the_start(name):
    rig = get_rig(name)
    lamp = 1 - 0.2 * (-rig.times / 0.05).exp()
    calibration = rig.calibrate_counts(rig.record_counts(rig.light * lamp))
    assert calibration.drift.tolist() == pytest.approx([0.25] * len(rig.scene), abs=0.015)
    expected_mean = 0.8 * rig.scene.mean((1, 2))
    assert calibration.measurements.mean[:, 0] == pytest.approx(expected_mean, rel=0.02)
    assert rig.compute_error_ratio(calibration, fits_gain=True) < MAX_ERROR_RATIO


@pytest.mark.parametrize("name", ["pairs", "blocks", "fourier3", "single", "stack", "cube"])
def test_room_light_is_subtracted(name):
    rig = get_rig(name)
    offset = 0.2 * float(rig.light.mean())
    calibration = rig.calibrate_counts(rig.record_counts(rig.light + offset * (rig.times > 0.4)))
    assert get_diagnostics(calibration)["offset_drift"].size == pytest.approx(offset, rel=0.03)
    assert not calibration.drift.any()
    assert rig.compute_error_ratio(calibration) < MAX_ERROR_RATIO


@pytest.mark.parametrize(
    ("name", "max_error_ratio"),
    [
        *((name, MAX_ERROR_RATIO) for name in ("pairs", "fourier4", "stack", "repeats", "cube")),
        # Here the flicker has the same frequencies as some of the image, and hides that part.
        ("blocks", 1.5),
        ("single", 1.8),
        ("cube_single", 1.8),
    ],
)
def test_wandering_flicker_is_divided_out(name, max_error_ratio):
    rig = get_rig(name)
    frequency = 0.13 * (1 + 0.02 * (7 * rig.times).sin())
    calibration = rig.calibrate_counts(
        rig.record_counts(modulate_light(rig.light, frequency, 0.03))
    )
    assert get_diagnostics(calibration).keys() == {"flicker"}
    assert calibration.diagnostics[0].size == pytest.approx(0.03, abs=0.002)
    assert rig.compute_error_ratio(calibration) < max_error_ratio


@pytest.mark.parametrize("name", ["differences", "cube_differences"])
def test_hum_in_differences_is_subtracted(name):
    rig = get_rig(name)
    calibration = rig.calibrate_counts(rig.record_counts(modulate_light(rig.light, 0.13, 0.03)))
    assert get_diagnostics(calibration).keys() == {"flicker"}
    assert rig.compute_error_ratio(calibration) < 1.6


@pytest.mark.parametrize("frequency", [0.02, 0.25, 0.37, 0.49])
def test_flicker_is_removed_at_any_frequency(frequency):
    calibration = run_calibration(
        record_counts(modulate_light(compute_light(image_count=1), frequency))
    )
    assert get_diagnostics(calibration)["flicker"].size == pytest.approx(0.05, abs=0.01)
    assert compute_error_ratio(calibration) < 1.25


@pytest.mark.parametrize(
    "lamp", [1 - 0.1 * TIMES, 1.1 - 0.1 * (-5 * TIMES).exp(), 1 + 0.05 * (9 * TIMES).sin()]
)
@pytest.mark.parametrize("is_shuffled", [False, True])
def test_lamp_drift_is_measured_and_divided_out(lamp, is_shuffled):
    order = torch.randperm(512) if is_shuffled else torch.arange(512)
    patterns = em.HadamardPatterns(32, order=PATTERNS.indices[order])
    calibration = run_calibration(
        record_counts(compute_light(patterns, image_count=1) * lamp), patterns
    )
    assert calibration.drift.tolist() == pytest.approx([0.1], abs=0.01)
    assert compute_error_ratio(calibration, patterns) < 1.25


def test_drift_is_found_across_gaps():
    counts = record_counts(compute_light(image_count=1) * (1 - 0.1 * TIMES))
    counts[:, 300:450] = torch.nan
    counts[:, 950:] = torch.nan
    assert run_calibration(counts).drift.tolist() == pytest.approx([0.093], abs=0.01)


@pytest.mark.parametrize(("layout", "max_error_ratio"), [("pairs", 2), ("blocks", 7)])
def test_strong_bleaching_is_corrected_with_a_rising_variance(layout, max_error_ratio):
    light = compute_light(image_count=1)
    light = convert_pairs_to_blocks(light, PATTERNS) if layout == "blocks" else light
    calibration = run_calibration(record_counts(light * 0.2**TIMES), layout=layout)
    assert compute_error_ratio(calibration) < max_error_ratio
    variance = calibration.measurements.variance
    assert (variance[:, -1] > 1.5 * variance[:, 50]).all()


def test_offset_drift_is_not_divided_out():
    patterns = em.HadamardPatterns(32, order=PATTERNS.indices[torch.randperm(512)])
    light = compute_light(patterns, image_count=1)
    offset = light.mean(1, keepdim=True) * (1 - 0.6 * TIMES)
    calibration = run_calibration(record_counts(light) + offset, patterns)
    assert get_diagnostics(calibration).keys() == {"offset_drift"}
    assert compute_error_ratio(calibration, patterns) < 1.25


def test_single_readings_are_corrected_for_drift_flicker_and_dropouts():
    light = compute_light(image_count=1)[:, 0::2]
    counts = record_counts(modulate_light(light, 0.13, 0.02) * (1 - 0.1 * TIMES[0::2]))
    counts[:, 300] = 0
    calibration = run_calibration(counts, layout="single")
    assert get_diagnostics(calibration).keys() == {"flicker", "lamp_drift", "outliers"}
    assert calibration.measurements.variance[:, 300].isinf().all()
    uncorrected = run_calibration(counts, layout="single", corrections=False)
    assert compute_error_ratio(calibration) < compute_error_ratio(uncorrected) / 5


@pytest.mark.parametrize("phase_count", [3, 4])
def test_fourier_scans_are_corrected(phase_count):
    patterns = em.FourierPatterns(32, 256, phase_count)
    light = compute_light(patterns, image_count=1)
    expected_ratio = compute_error_ratio(run_calibration(record_counts(light), patterns), patterns)
    lamp = torch.linspace(1, 0.9, light.shape[1])
    counts = record_counts(modulate_light(light, 0.07, 0.02) * lamp)
    counts[:, 401] *= 2
    calibration = run_calibration(counts, patterns)
    assert get_diagnostics(calibration).keys() == {"flicker", "lamp_drift", "outliers"}
    assert get_diagnostics(calibration)["outliers"].indices == (401,)
    assert compute_error_ratio(calibration, patterns) < 1.25 * expected_ratio


def test_warm_up_within_the_first_readings_is_divided_out():
    rig = get_rig("pairs")
    lamp = 1 - 0.3 * (-torch.arange(1024) / 30).exp()
    calibration = rig.calibrate_counts(rig.record_counts(rig.light * lamp))
    assert rig.compute_error_ratio(calibration, fits_gain=True) < 1.25
