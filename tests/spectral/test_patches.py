import pytest
import torch
from oracles import compute_relative_error

import spyrit_deepem as em
from spyrit_deepem.spectral.patches import PatchFilters


@pytest.mark.parametrize(
    ("patterns", "tolerance"),
    [
        (em.HadamardPatterns(32, 200), 1e-5),
        (em.HadamardPatterns((8, 32), 100, order="sylvester"), 1e-5),
        (em.FourierPatterns((20, 26), 60), 0.15),
    ],
    ids=["hadamard", "rectangular", "fourier"],
)
def test_scores_are_normalized_correlations_with_the_patches(patterns, tolerance, device):
    filters = PatchFilters(patterns, [2, 3, 4], overlap=2)
    patches = filters.cover_patches(torch.eye(filters.count, dtype=torch.bool))
    templates = patches.flatten(1).double() @ patterns.build_pattern_images().flatten(1).T
    templates[:, patterns.dc_index] = 0
    values = torch.randn(5, patterns.count, dtype=torch.float64)
    expected = values @ torch.nn.functional.normalize(templates).T
    assert compute_relative_error(filters.compute_scores(values.to(device)), expected) < tolerance
    assert patches.sum(0).min() > 0
