import itertools
import math

import numpy as np
import pytest
import torch
from faulty_scans import get_rig, load_images, reconstruct_counts, run_calibration
from PIL import Image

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


def test_fringes_dithered_to_one_bit_have_no_corrupt_readings():
    scene = em.samples.photograph("camera", 64).numpy()
    patterns = em.FourierPatterns(16, None, 3)
    coordinates = (np.arange(64) - 1.5) / 64
    counts = []
    for (u, v), phase in itertools.product(np.asarray(patterns.frequencies), range(3)):
        cycles = u * coordinates[:, None] + v * coordinates + phase / 3
        frame = np.round(127.5 * (1 + np.cos(2 * np.pi * cycles))).astype(np.uint8)
        counts.append(scene[np.asarray(Image.fromarray(frame).convert("1"))].sum())
    assert not any(
        item.indices for item in reconstruct_counts(np.array(counts), patterns).diagnostics
    )
