import pytest
import torch
from finite_differences import compute_directional_derivatives
from oracles import compute_mean_psnr, compute_relative_error

import spyrit_deepem as em
from spyrit_deepem.deepinv import PretrainedDenoiser


@pytest.fixture(scope="module")
def denoiser():
    return PretrainedDenoiser().requires_grad_(False)


def test_any_shape_is_accepted(denoiser):
    images = em.samples.photographs(6, 64)[:, :50, :37].reshape(2, 3, 50, 37)
    sigma = torch.tensor([0.05, 0.2])
    noisy = images + sigma.view(2, 1, 1, 1) * torch.randn_like(images)
    denoised = denoiser(noisy, sigma)
    for index, minimum_gain in enumerate([2, 7]):
        baseline = compute_mean_psnr(noisy[index], images[index])
        assert compute_mean_psnr(denoised[index], images[index]) > baseline + minimum_gain
    assert compute_relative_error(denoiser(images, 0.0), images) < 1e-5
    assert torch.equal(denoiser(noisy, sigma.view(2, 1, 1, 1).expand(2, 1, 50, 37)), denoised)
    with pytest.raises(ValueError, match=r"sigma has shape \(3,\); expected 1 or 2"):
        denoiser(noisy, torch.ones(3))


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_invalid_pixel_is_interpolated_and_affects_no_other_image(denoiser, x, value):
    noisy = x[:2] + 0.1 * torch.randn_like(x[:2])
    expected = denoiser(noisy, 0.1)
    noisy[0, 0, 3, 3] = value
    actual = denoiser(noisy, 0.1)
    assert compute_relative_error(actual[1], expected[1]) < 1e-5
    assert compute_mean_psnr(actual[:1], x[:1]) > compute_mean_psnr(expected[:1], x[:1]) - 0.5


def test_noise_map_outperforms_its_mean_level(denoiser, x):
    sigma = torch.linspace(0.02, 0.2, 32).view(1, 1, 1, 32)
    noisy = x[:4] + sigma * torch.randn_like(x[:4])
    baseline = compute_mean_psnr(denoiser(noisy, sigma.square().mean().sqrt()), x[:4])
    assert compute_mean_psnr(denoiser(noisy, sigma), x[:4]) > baseline + 0.3


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_accepted(denoiser, x, dtype):
    actual = PretrainedDenoiser().to(dtype)(x[:1].to(dtype), 0.1)
    assert actual.dtype == dtype
    assert compute_relative_error(actual.float(), denoiser(x[:1], 0.1)) < 0.01


@pytest.mark.parametrize("level", [0.05, 0.2])
def test_gradient_in_sigma_equals_finite_differences(x, level):
    denoiser = PretrainedDenoiser().double()
    truth = x[:2].double()
    noisy = truth + 0.1 * torch.randn_like(truth)
    sigma = torch.full((2,), level, dtype=torch.float64)
    actual, expected = compute_directional_derivatives(
        lambda: (denoiser(noisy, sigma) - truth).square().mean(), sigma
    )
    assert actual == pytest.approx(expected, rel=0.05)
