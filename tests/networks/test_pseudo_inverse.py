import numpy as np
import pytest
import torch
from oracles import compute_relative_error

import spyrit_deepem as em


@pytest.mark.filterwarnings("ignore:.*missing reading")
@pytest.mark.parametrize(
    "build_patterns",
    [
        lambda: em.HadamardPatterns(8, 40),
        lambda: em.FourierPatterns(8, 20),
        lambda: em.MatrixPatterns(torch.randint(2, (40, 64)), (8, 8)),
    ],
    ids=["hadamard", "fourier", "matrix"],
)
def test_each_channel_is_the_pseudo_inverse_of_its_present_measurements(photos, build_patterns):
    patterns = build_patterns()
    cube = photos[:1, ::4, ::4] * torch.tensor([1, 0.5, 0.01])[:, None, None]
    scan = em.simulate(cube, patterns, 1000, wavelengths=[500, 510, 520])
    scan.counts[1, 20] = np.nan
    result = em.reconstruct(scan, "pinv")
    matrix = patterns.build_pattern_images().flatten(1)
    measurements = result.fit.channels
    is_present = measurements.variance.isfinite().expand(3, 40)
    for image, values, rows in zip(result.image, measurements.values, is_present, strict=True):
        expected = torch.linalg.pinv(matrix[rows]) @ values[rows].double()
        assert compute_relative_error(image.ravel(), expected) < 1e-3
