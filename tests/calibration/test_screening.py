import math

import pytest
import torch
from faulty_scans import get_rig, load_images, run_calibration

import spyrit_deepem as em


@pytest.mark.parametrize("alpha", [0.01, 2, 100, 1e5, math.inf])
@pytest.mark.parametrize("order", ["variance", "sylvester", "zigzag"])
def test_clean_scans_are_not_altered(order, alpha):
    patterns = em.HadamardPatterns(32, 512, order)
    counts = torch.as_tensor(
        em.simulate(load_images(48)[: 6 if alpha < 1 else 48], patterns, alpha).counts
    )
    calibration = run_calibration(counts, patterns)
    assert not [diagnostic for diagnostic in calibration.diagnostics if diagnostic.corrected]
    differences = counts[:, 0::2] - counts[:, 1::2]
    assert torch.allclose(calibration.measurements.values[:, 1:], differences[:, 1:], rtol=0)


@pytest.mark.parametrize(
    "name",
    [
        "blocks",
        "fourier3",
        "differences",
        "single",
        "stack",
        "lines",
        "repeats",
        "cube",
        "cube_single",
    ],
)
def test_clean_scan_of_any_rig_has_no_diagnostic(name):
    rig = get_rig(name)
    calibration = rig.calibrate_counts(rig.record_counts())
    assert calibration.diagnostics == ()
    assert rig.compute_error_ratio(calibration) == pytest.approx(1, abs=0.01)
