import pytest
import torch
from builders import build_random_model, simulate_measurements

import spyrit_deepem as em
from spyrit_deepem.networks.equalizer import Equalizer
from spyrit_deepem.solvers.cache import get_operator_cache


def simulate_batch(truth, alpha):
    patterns = em.HadamardPatterns(truth.shape[-2:], truth[0].numel() // 50, "square")
    return simulate_measurements(truth, patterns, alpha), get_operator_cache(patterns)


@pytest.mark.parametrize(("size", "is_equalized"), [(128, False), (256, True)])
@torch.no_grad()
def test_equalizer_changes_large_images_only_and_keeps_noiseless_measurements(size, is_equalized):
    model = build_random_model(equalized=True)
    measurements, cache = simulate_batch(em.scenes.shapes(1, size), torch.inf)
    image = model(measurements, cache)
    model.equalizer = None
    assert torch.equal(image, model(measurements, cache)) != is_equalized
    assert (cache.operator.measure(image) - measurements.values).abs().max() < 0.1


@torch.no_grad()
def test_untrained_equalizer_is_the_identity():
    model = build_random_model()
    batch = simulate_batch(em.scenes.shapes(1, 256), 10)
    expected = model(*batch)
    model.equalizer = Equalizer()
    assert torch.equal(model(*batch), expected)


@pytest.mark.parametrize("level", [0.0, 0.5])
@pytest.mark.parametrize("alpha", [1.0, torch.inf])
@pytest.mark.parametrize("binned", [False, True])
def test_flat_scene_gives_finite_images_and_gradients(level, alpha, binned):
    model = build_random_model(equalized=True, binned=binned)
    truth = torch.full((1, 256, 256), level)
    image = model(*simulate_batch(truth, alpha))
    image.square().sum().backward()
    assert (image - level).abs().mean() < 0.1
    assert model.networks[0].head.weight.grad.isfinite().all()
    assert model.equalizer.head.weight.grad.isfinite().all()
