import math

import pytest
import torch
from faulty_scans import (
    MAX_ERROR_RATIO,
    compute_error_ratio,
    compute_light,
    get_diagnostics,
    get_rig,
    load_camera,
    reconstruct_counts,
    record_counts,
    run_calibration,
)

import spyrit_deepem as em
from spyrit_deepem.acquisition.layouts import convert_pairs_to_blocks


@pytest.mark.parametrize("name", ["pairs", "fourier3", "single", "repeats", "cube"])
def test_stuck_readings_are_excluded(name):
    rig = get_rig(name)
    counts = rig.record_counts()
    counts[:, 41:52] = counts[:, 40:41]
    calibration = rig.calibrate_counts(counts)
    assert get_diagnostics(calibration).keys() == {"outliers"}
    assert calibration.diagnostics[0].indices == tuple(range(40, 52))
    assert rig.compute_error_ratio(calibration) < MAX_ERROR_RATIO


@pytest.mark.parametrize("maximum", [254, 255])
def test_readings_scaled_to_an_integer_maximum_are_not_saturated(maximum):
    patterns = em.HadamardPatterns(32, order="sylvester")
    counts = patterns.split(load_camera())[0::2] + torch.randn(1024)
    counts = (counts * maximum / counts.max()).round()
    assert reconstruct_counts(counts, patterns, "single").diagnostics == ()


@pytest.mark.parametrize("ceiling", [0.9, 0.55])
def test_clipped_readings_are_recovered_at_any_ceiling(ceiling):
    counts = record_counts(compute_light())
    clipped_counts = counts.minimum(ceiling * counts[:, :1])
    calibration = run_calibration(clipped_counts)
    assert get_diagnostics(calibration).keys() == {"clipping"}
    assert get_diagnostics(calibration)["clipping"].images == (0, 1, 2, 3)
    assert compute_error_ratio(calibration) < MAX_ERROR_RATIO


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_missing_reading_is_recovered_only_with_corrections(value):
    counts = record_counts(compute_light(image_count=1))
    counts[:, 6] = value
    calibration = run_calibration(counts)
    assert get_diagnostics(calibration)["missing_readings"].indices == (6,)
    assert calibration.missing_count.tolist() == [1]
    assert compute_error_ratio(calibration) < MAX_ERROR_RATIO
    assert run_calibration(counts, corrections=False).measurements.variance[:, 3].isinf().all()


def test_zero_padding_is_missing_from_its_first_reading():
    counts = record_counts(compute_light(image_count=1))
    counts[:, 700:] = 0
    calibration = run_calibration(counts)
    assert get_diagnostics(calibration)["zero_padding"].indices == tuple(range(700, 1024))
    is_missing = calibration.measurements.variance.isinf()
    assert torch.equal(is_missing, torch.arange(512)[None] >= 350)


def test_dark_negative_halves_of_binary_patterns_are_not_padding():
    patterns = em.MatrixPatterns(torch.randint(2, (100, 1024)), (32, 32))
    counts = convert_pairs_to_blocks(record_counts(compute_light(patterns)), patterns)
    assert run_calibration(counts, patterns, "blocks").diagnostics == ()
