import pytest
import torch
from faulty_scans import (
    PATTERNS,
    TIMES,
    compute_light,
    load_images,
    modulate_light,
    record_counts,
    run_calibration,
)

from spyrit_deepem.calibration import pipeline
from spyrit_deepem.calibration.readings import CalibrationOptions, Readings
from spyrit_deepem.solvers.cache import get_operator_cache


def build_faulty_counts():
    """Return a clean scan, and scans with drift, an outlier and missing readings."""
    light = compute_light()
    light[1] *= 1 - 0.2 * TIMES
    counts = record_counts(light)
    counts[2, 501] = 0
    counts[3, 100:104] = torch.nan
    return counts


def test_each_row_is_calibrated_as_it_would_be_alone():
    counts = build_faulty_counts()
    batch = run_calibration(counts).measurements
    for row in range(len(counts)):
        expected = run_calibration(counts[row : row + 1]).measurements
        assert torch.allclose(batch.values[row], expected.values[0], atol=0.1)
        assert torch.allclose(batch.variance[row], expected.variance[0], rtol=1e-4)


@pytest.mark.parametrize(("scale", "dark"), [(1e-9, 0), (1e9, 1e7)])
def test_result_does_not_depend_on_unit_or_dark_level(scale, dark):
    counts = build_faulty_counts().double()
    expected = run_calibration(counts).measurements
    actual = run_calibration(scale * (counts + dark)).measurements
    # A dark level makes a falling offset more probable, which moves the drifting scan slightly.
    tolerance = 0.2 * float(expected.variance.min().sqrt()) if dark else 1e-3
    assert torch.allclose(actual.values / scale, expected.values, rtol=1e-6, atol=tolerance)
    assert torch.allclose(actual.variance / scale**2, expected.variance, rtol=0.1 if dark else 1e-4)


@pytest.mark.parametrize("layout", ["pairs", "single", "differences"])
def test_gradients_reach_the_counts_and_skip_excluded_readings(layout):
    counts = build_faulty_counts()
    views = {"pairs": counts, "single": counts[:, 0::2], "differences": -counts.diff()[:, 0::2]}
    leaf = views[layout].clone().requires_grad_()
    original = leaf.detach().clone()
    run_calibration(leaf, layout=layout).measurements.values.sum().backward()
    assert torch.allclose(leaf.detach(), original, rtol=0, atol=0, equal_nan=True)
    assert leaf.grad.isfinite().all()
    assert (leaf.grad[original.isnan()] == 0).all()
    assert (leaf.grad[0, 1:] != 0).all()


def test_corrections_can_be_turned_off():
    light = modulate_light(compute_light(), 0.13) * (1 - 0.2 * TIMES)
    counts = -record_counts(light)
    counts[:, 501] = 0
    calibration = run_calibration(counts, corrections=False)
    assert calibration.diagnostics == ()
    differences = counts[:, 0::2] - counts[:, 1::2]
    assert torch.equal(calibration.measurements.values[:, 1:], differences[:, 1:])


def test_given_variance_is_converted_to_the_unit_of_the_image():
    values = PATTERNS.measure(load_images())
    variance = torch.rand_like(values)
    unit = torch.full((4, 1), 2.0)
    readings = Readings(values, "differences", variance=variance, unit=unit, is_normalized=True)
    cache = get_operator_cache(PATTERNS)
    measurements = pipeline.calibrate(readings, cache, CalibrationOptions()).measurements
    assert torch.equal(measurements.values, values / 2)
    assert torch.equal(measurements.variance, variance / 4)
    assert (measurements.white_level == 1).all()
