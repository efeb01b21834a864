import math

import numpy as np
import pytest
from faulty_scans import (
    ALPHA,
    PATTERNS,
    get_diagnostics,
    load_camera,
    record_counts,
    run_calibration,
)

import spyrit_deepem as em
from spyrit_deepem.cli import main

MASKS = np.random.default_rng(0).integers(0, 2, (2, 400, 144))


def build_mismatched_scan(mask_index):
    """Decode the readings of the first masks with those of ``mask_index``."""
    scene = 1000 * load_camera()[8:20, 10:22].numpy()
    counts = np.random.default_rng(0).poisson(MASKS[0] @ scene.ravel()).astype(float)
    return em.Acquisition(counts, em.MatrixPatterns(MASKS[mask_index], (12, 12)), layout="single")


@pytest.mark.filterwarnings("error")
def test_matching_masks_give_no_warning():
    assert em.reconstruct(build_mismatched_scan(0), "linear").diagnostics == ()


def test_readings_that_no_image_explains_warn():
    with pytest.warns(UserWarning, match="unreliable"):
        result = em.reconstruct(build_mismatched_scan(1), "linear")
    assert not get_diagnostics(result)["inconsistent"].corrected
    assert np.isfinite(result.image).all()


@pytest.mark.filterwarnings("ignore:.*unreliable")
@pytest.mark.parametrize(("true_layout", "expected_status"), [("pairs", 0), ("blocks", 3)])
def test_inconsistent_scan_is_written_with_status_3(tmp_path, true_layout, expected_status):
    counts = em.simulate(load_camera(), PATTERNS, ALPHA, layout=true_layout).counts
    scan_path, result_path = tmp_path / "scan.npz", tmp_path / "result.npz"
    em.save_scan(em.Acquisition(counts, PATTERNS), scan_path)
    arguments = ["reconstruct", str(scan_path), "-o", str(result_path), "--model", "linear"]
    assert main(arguments) == expected_status
    with np.load(result_path) as archive:
        assert archive["image"].shape == (32, 32)


@pytest.mark.parametrize("factor", [0, 0.7, math.nan])
def test_corrupt_constant_pattern_of_single_readings_does_not_decide_the_mean(factor):
    scene = 1000 * load_camera()
    counts = record_counts(PATTERNS.light(scene[None]))[:, 0::2]
    counts[:, 0] *= factor
    calibration = run_calibration(counts, layout="single")
    assert calibration.diagnostics[0].indices == (0,)
    assert float(calibration.measurements.mean) == pytest.approx(float(scene.mean()), rel=0.02)
