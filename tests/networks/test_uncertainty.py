import numpy as np
import pytest
import torch

import spyrit_deepem as em
from spyrit_deepem.networks.normalizer import CONDITION_COUNT, LATER_INPUT_CHANNELS
from spyrit_deepem.networks.uncertainty import UncertaintyHead

ALPHA = 20


def reconstruct_with_errors(images, pattern_count, model, alpha=ALPHA):
    scan = em.simulate(images, em.HadamardPatterns(images.shape[-1], pattern_count), alpha, seed=0)
    result = em.reconstruct(scan, model, uncertainty=True)
    return result.std, result.image - alpha * images.numpy()


@pytest.mark.parametrize("model", ["fast", "best"])
@pytest.mark.parametrize("pattern_count", [64, 256, 1024])
def test_std_matches_the_rms_error_at_every_sampling_ratio(photos, model, pattern_count):
    std, errors = reconstruct_with_errors(photos, pattern_count, model)
    assert 0.85 < np.sqrt(np.mean(std**2) / np.mean(errors**2)) < 1.2


@pytest.mark.parametrize("model", ["fast", "best"])
def test_std_includes_the_pixel_noise_of_an_undersampled_specimen(model):
    specimens = torch.poisson(30 * (em.scenes.cells(6, 64, seed=99) + 0.1))
    specimens /= specimens.amax((1, 2), keepdim=True)
    std, errors = reconstruct_with_errors(specimens, 1024, model, alpha=50)
    assert np.mean(abs(errors) < 1.645 * std) > 0.8


@pytest.mark.parametrize("model", ["fast", "best"])
def test_std_of_a_bright_point_on_a_dim_field_is_far_below_its_brightness(model):
    image = torch.full((1, 32, 32), 0.05)
    image[0, 16, 16] = 50
    std, _ = reconstruct_with_errors(image, 1024, model)
    assert std.max() < 0.1 * 50 * ALPHA


def test_state_of_an_earlier_release_gives_its_two_convolutions_and_can_be_trained():
    head = UncertaintyHead(6)
    for parameter in head.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    layers = torch.nn.Sequential(head.feature_projection, torch.nn.ReLU(), head.head)
    features = torch.randn(2, 6, 4, 4)
    expected = torch.nn.functional.pixel_shuffle(layers(features), 2)[:, 0, :7].exp()
    stored_layers = ("feature_projection.", "head.")
    state = {
        key: value for key, value in head.state_dict().items() if key.startswith(stored_layers)
    }

    head.complete_state(state, "")
    head.load_state_dict(state)
    actual = head(
        features, torch.randn(2, LATER_INPUT_CHANNELS, 7, 8), torch.rand(2, CONDITION_COUNT)
    )

    assert torch.allclose(actual, expected)
    actual.sum().backward()
    assert head.film.weight.grad.any() and head.evidence_projection.weight.grad.any()
