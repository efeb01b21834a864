import pytest
import torch
from faulty_scans import PATTERNS, SPECTROMETER, get_diagnostics, load_images, run_calibration

import spyrit_deepem as em


@pytest.mark.parametrize(
    ("true_layout", "given_layout"),
    [("blocks", "pairs"), ("single", "pairs"), ("differences", "pairs"), ("pairs", "blocks")],
)
def test_better_layout_is_named(true_layout, given_layout):
    patterns = PATTERNS if true_layout in ("pairs", "blocks") else em.HadamardPatterns(32)
    scan = em.simulate(load_images()[:2], patterns, 50, detector=SPECTROMETER, layout=true_layout)
    calibration = run_calibration(torch.as_tensor(scan.counts), layout=given_layout)
    diagnostic = get_diagnostics(calibration)["inconsistent"]
    assert not diagnostic.corrected
    assert diagnostic.images == (0, 1)
    assert repr(true_layout) in diagnostic.description
    assert "--layout" in diagnostic.description
