import pytest
import torch
from faulty_scans import (
    PATTERNS,
    SPECTROMETER,
    TIMES,
    compute_light,
    load_images,
    record_counts,
    run_calibration,
)


@pytest.mark.parametrize("detector", [None, SPECTROMETER])
def test_face_value_variance_is_that_of_each_pair(detector):
    counts = record_counts(compute_light(), detector).double()
    counts[0, 501] *= 2
    calibration = run_calibration(counts, detector=detector, face_value=True, pool_variance=False)
    sums = counts[:, 0::2] + counts[:, 1::2]
    expected = sums if detector is None else 0.766 * (sums - 2 * 739) + 2 * 16.9**2
    assert torch.allclose(calibration.measurements.variance, expected)
    assert torch.equal(calibration.measurements.values, counts[:, 0::2] - counts[:, 1::2])


def test_face_value_pools_only_the_rows_whose_sums_agree():
    light = compute_light()
    light[1] *= 1 - 0.2 * TIMES
    variance = run_calibration(record_counts(light), face_value=True).measurements.variance
    assert (variance.amax(1) > variance.amin(1)).tolist() == [False, True, False, False]


def test_undeclared_signed_values_are_noiseless_at_face_value():
    values = PATTERNS.measure(load_images())
    calibration = run_calibration(values, layout="differences", face_value=True)
    assert not calibration.measurements.variance.any()
