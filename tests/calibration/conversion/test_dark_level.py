import itertools

import numpy as np
import pytest
import scipy.linalg
import scipy.ndimage
import scipy.signal
import torch
from faulty_scans import (
    ALPHA,
    PATTERNS,
    Rig,
    get_diagnostics,
    get_rig,
    load_camera,
    load_images,
    reconstruct_counts,
)

import spyrit_deepem as em


def build_equal_sum_matrix(name):
    rows, columns = np.mgrid[:16, :16].reshape(2, -1)
    if name == "raster":
        return np.eye(256), (16, 16)
    if name == "s_matrix":
        return (1 - scipy.linalg.hadamard(256)[1:, 1:]) / 2, (15, 17)
    if name == "fringes":
        cycles = [
            (u * columns + v * rows) / 16 + phase / 4
            for u, v, phase in itertools.product(range(1, 6), range(-5, 6), range(4))
        ]
        return (1 + np.cos(2 * np.pi * np.array(cycles))) / 2, (16, 16)
    speckles = np.random.default_rng(0).exponential(1, (300, 256))
    speckles /= speckles.mean(1, keepdims=True)
    return np.round(255 * speckles / speckles.max()) / 255, (16, 16)


@pytest.mark.parametrize("name", ["raster", "s_matrix", "fringes", "speckles"])
def test_dark_level_is_zero_if_all_patterns_have_the_same_sum(name):
    matrix, (height, width) = build_equal_sum_matrix(name)
    scenes = 1000 * load_images()[:, :height, :width].double().numpy()
    counts = np.random.default_rng(0).poisson(scenes.reshape(4, -1) @ matrix.T).astype(float)
    result = reconstruct_counts(counts, em.MatrixPatterns(matrix, (height, width)), "single")
    assert result.diagnostics == ()
    assert result.image.mean((1, 2)) == pytest.approx(scenes.mean((1, 2)), rel=0.02)


@pytest.mark.parametrize("name", ["pairs", "fourier3", "single", "stack", "cube"])
def test_dark_level_is_fitted_where_the_readings_determine_it(name):
    rig = get_rig(name)
    calibration = rig.calibrate_counts(rig.record_counts() + rig.light.mean())
    assert calibration.diagnostics == ()
    assert calibration.measurements.mean[:, 0] == pytest.approx(rig.scene.mean((1, 2)), rel=0.02)


@pytest.mark.parametrize("layout", ["pairs", "single"])
def test_mean_without_the_constant_pattern_comes_from_the_level(layout):
    rig = Rig(em.HadamardPatterns(32, order=PATTERNS.indices[1:]), ALPHA * load_images(), layout)
    mean = rig.calibrate_counts(rig.record_counts()).measurements.mean
    assert mean[:, 0] == pytest.approx(rig.scene.mean((1, 2)), rel=0.02)


@pytest.mark.parametrize("is_displayed", [False, True])
def test_mean_of_differences_without_the_constant_pattern_makes_the_darkest_pixels_black(
    is_displayed,
):
    patterns = PATTERNS if is_displayed else em.HadamardPatterns(32, order=PATTERNS.indices[1:])
    rig = Rig(patterns, ALPHA * load_camera()[None], "differences")
    counts = rig.record_counts()
    counts[:, : int(is_displayed)] = torch.nan
    calibration = rig.calibrate_counts(counts)
    assert not get_diagnostics(calibration)["unknown_mean"].corrected
    assert float(calibration.measurements.mean) == pytest.approx(float(rig.scene.mean()), rel=0.15)
