import numpy as np
import pytest
import torch
from faulty_scans import (
    ALPHA,
    MAX_ERROR_RATIO,
    PATTERNS,
    compute_error_ratio,
    compute_psnr,
    load_images,
    reconstruct_counts,
    record_counts,
    run_calibration,
)

import spyrit_deepem as em

ROWS, COLUMNS = np.mgrid[:32, :32]
SCENES = {
    "corner_blob": np.exp(-(ROWS**2 + COLUMNS**2) / 4.5) + 0.01,
    "corner_point": 1.0 * (ROWS + COLUMNS == 0),
    "first_column": 1.0 * (COLUMNS == 0),
}


@pytest.fixture(scope="module")
def scenes():
    cells = em.scenes.cells(60, 32, seed=3001).numpy()
    return SCENES | {f"cells{index}": cells[index] for index in (3, 22, 45)}


@pytest.mark.parametrize(
    ("name", "order", "layout"),
    [
        ("corner_blob", "variance", "pairs"),
        ("corner_point", "variance", "blocks"),
        ("first_column", "raster", "single"),
        ("cells45", "cake_cutting", "pairs"),
        ("cells45", "cake_cutting", "differences"),
        ("cells3", "raster", "blocks"),
        ("cells22", "raster", "single"),
    ],
)
def test_content_near_the_corner_is_not_corrected(scenes, name, order, layout):
    patterns = em.HadamardPatterns(32, None, order)
    counts = em.simulate(scenes[name], patterns, alpha=1e4, layout=layout).counts
    result = reconstruct_counts(counts, patterns, layout)
    expected = reconstruct_counts(counts, patterns, layout, corrections=False)
    assert result.diagnostics == ()
    scene = 1e4 * scenes[name]
    assert compute_psnr(result.image, scene) > compute_psnr(expected.image, scene) - 0.5


def test_signed_scene_with_a_negative_mean_keeps_its_sign():
    patterns = em.HadamardPatterns(32)
    scene = 100 * (load_images()[0] - load_images()[1])
    scene = scene - scene.mean() - 20
    result = reconstruct_counts(
        patterns.measure(scene) + 30 * torch.randn(1024), patterns, "differences"
    )
    assert result.diagnostics == ()
    assert compute_psnr(result.image, scene) > 35


def test_bright_corner_pixel_is_kept():
    scene = ALPHA * load_images()
    scene[:, 0, 0] += 40 * ALPHA
    calibration = run_calibration(record_counts(PATTERNS.light(scene)))
    assert not any(diagnostic.corrected for diagnostic in calibration.diagnostics)
    assert compute_error_ratio(calibration, scene=scene) < MAX_ERROR_RATIO


def test_checkerboard_differences_are_kept():
    patterns = em.HadamardPatterns(32)
    scene = 100.0 * ((torch.arange(32)[:, None] + torch.arange(32)) % 2)[None]
    counts = record_counts(patterns.light(scene))
    calibration = run_calibration(counts[:, 0::2] - counts[:, 1::2], patterns, "differences")
    assert not any(diagnostic.corrected for diagnostic in calibration.diagnostics)
    assert compute_error_ratio(calibration, patterns, scene) < MAX_ERROR_RATIO
    assert float(calibration.measurements.variance) == pytest.approx(float(scene.sum()), rel=0.3)
