import math
from dataclasses import replace

import pytest
import torch
from training_helpers import build_batch

import spyrit_deepem as em
from spyrit_deepem.networks.checkpoint import load_model
from spyrit_deepem.networks.universal import UniversalModel
from spyrit_deepem.training.losses import compute_loss, compute_uncertainty_loss


def fit_constant_std(image, truth):
    candidates = torch.logspace(-1, 1, 201)
    losses = [compute_uncertainty_loss(image, std, truth) for std in candidates]
    return float(candidates[torch.stack(losses).argmin()])


@pytest.mark.parametrize("sample_errors", [torch.randn_like, lambda like: like.exponential_() - 1])
def test_the_uncertainty_loss_is_minimal_at_the_rms_error_of_any_distribution(sample_errors):
    image = torch.rand(32, 40, 40)
    truth = image + 0.5 * sample_errors(torch.empty_like(image))
    assert fit_constant_std(image, truth) == pytest.approx(0.5, rel=0.04)


def test_the_brightest_percent_has_ten_times_the_weight():
    image = torch.rand(1, 40, 40)
    is_bright = image > image.quantile(0.99)
    loss = compute_uncertainty_loss(image, torch.ones_like(image), image + is_bright)
    assert float(2 * loss) == pytest.approx(10 / 109, abs=1e-3)


def test_an_untrained_model_has_the_loss_of_the_linear_step(photos, patterns):
    loss = compute_loss(UniversalModel([4, 6], [1, 1], [1]), build_batch(photos, patterns))
    assert loss.reconstruction.item() == pytest.approx(math.log(1.25), abs=1e-4)


def test_pixels_outside_the_field_of_view_do_not_affect_the_loss():
    matrix = torch.zeros(64, 16, 16)
    matrix[:, :8, :8] = em.HadamardPatterns(8).build_pattern_images()
    batch = build_batch(em.scenes.shapes(4, 16), em.MatrixPatterns(matrix.flatten(1), (16, 16)))
    changed = replace(batch, images=batch.images.where(matrix[0] != 0, 5))
    model = load_model("fast")
    assert compute_loss(model, changed).reconstruction == compute_loss(model, batch).reconstruction


@pytest.mark.parametrize("alpha", [10, math.inf])
def test_black_and_flat_images_have_finite_gradients(patterns, alpha):
    model = load_model("best").train()
    images = torch.tensor([0.0, 0.5])[:, None, None].repeat(1, 32, 32)
    loss = compute_loss(model, build_batch(images, patterns, alpha))
    (loss.reconstruction + loss.uncertainty).backward()
    trained_parameters = [*model.networks.parameters(), *model.uncertainty_head.parameters()]
    assert all(parameter.grad.isfinite().all() for parameter in trained_parameters)
