import torch
from faulty_scans import load_images, record_counts, run_calibration

import spyrit_deepem as em


def test_each_row_of_a_line_scan_has_its_own_dark_level_and_noise():
    patterns = em.LinePatterns(em.HadamardPatterns((1, 32)), 32)
    scene = 200 * load_images() * torch.linspace(0.1, 1, 32)[:, None]
    dark = (3000 * torch.rand(32)).repeat_interleave(64)
    measurements = run_calibration(
        record_counts(patterns.light(scene)) + dark, patterns
    ).measurements
    assert torch.allclose(measurements.mean[:, 0], scene.mean((1, 2)), rtol=0.01)
    ratio = measurements.variance[:, ::32] / scene.sum(2)
    assert ratio.log().abs().mean() < 0.15
