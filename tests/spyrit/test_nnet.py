import pytest
import torch
from oracles import build_stationary_covariance, compute_mean_psnr, compute_relative_error
from spyrit.core import meas, noise, prep, recon

import spyrit_deepem as em
from spyrit_deepem.spyrit import DeepEMNet, HadamSplit2d, PretrainedDenoiser

PREP = prep.UnsplitRescale(10.0)


@pytest.fixture
def acqu():
    return HadamSplit2d(32, 256, "variance", noise_model=noise.Poisson(10.0))


@pytest.mark.parametrize("net_class", [recon.PinvNet, recon.LearnedPGD])
@torch.no_grad()
def test_denoiser_has_a_higher_psnr_than_the_linear_step(acqu, large_images, net_class):
    y = acqu(large_images)
    actual = net_class(acqu, PREP, PretrainedDenoiser()).reconstruct(y)
    linear_images = DeepEMNet(acqu, PREP).reconstruct(y)
    assert (
        compute_mean_psnr(actual, large_images)
        > compute_mean_psnr(linear_images, large_images) + 0.1
    )


@torch.no_grad()
def test_denoiser_takes_the_operator_of_dcnet(acqu, large_images):
    covariance = build_stationary_covariance(em.StationaryPrior.natural(32).spectrum) + 0.25
    sigma = em.DensePrior(covariance).matrix("hadamard").float()
    net = recon.DCNet(acqu, PREP, sigma, PretrainedDenoiser())
    y = acqu(large_images)
    linear_images = net.reconstruct_pinv(y)
    actual = net.reconstruct(y)
    assert torch.equal(actual, PretrainedDenoiser(meas_op=acqu)(linear_images))
    linear_psnr = compute_mean_psnr(linear_images, large_images)
    assert compute_mean_psnr(actual, large_images) > linear_psnr + 0.5


@torch.no_grad()
def test_denoiser_takes_the_operator_of_a_line_scan(acqu, large_images):
    lines = meas.LinearSplit(acqu.H1d[:16], noise_model=acqu.noise_model)
    y = lines(large_images)
    actual = recon.PinvNet(lines, PREP, PretrainedDenoiser(meas_op=lines)).reconstruct(y)
    linear_images = DeepEMNet(lines, PREP).reconstruct(y)
    assert compute_mean_psnr(actual, large_images) > compute_mean_psnr(linear_images, large_images)


@torch.no_grad()
def test_denoiser_removes_white_noise_at_any_size_and_scale(large_images, device):
    truth = large_images[..., :24, :30].reshape(4, 3, 24, 30)
    noisy_images = (truth + 0.1 * torch.randn_like(truth)).to(device)
    denoiser = PretrainedDenoiser(device=device)
    actual = denoiser(noisy_images)
    assert compute_mean_psnr(actual, truth) > compute_mean_psnr(noisy_images, truth) + 3
    assert compute_relative_error(denoiser(256 * noisy_images), 256 * actual) < 1e-3


@torch.no_grad()
def test_denoiser_infers_the_patterns_outside_a_network(acqu, large_images):
    images = acqu.fast_pinv(PREP(acqu(large_images)))
    expected = PretrainedDenoiser(meas_op=acqu)(images)
    assert compute_relative_error(PretrainedDenoiser()(images), expected) < 1e-3


def test_denoiser_can_be_fine_tuned_in_pinvnet(acqu, large_images):
    net = recon.PinvNet(acqu, PREP, PretrainedDenoiser())
    (net(large_images[:2]) - large_images[:2]).square().mean().backward()
    gradient = net.denoi.model.networks[0].head.weight.grad
    assert gradient.isfinite().all()
    assert gradient.any()


def test_images_of_another_size_than_the_operator_are_rejected(acqu):
    with pytest.raises(ValueError, match=r"\(2, 1, 16, 16\).*\(32, 32\)"):
        PretrainedDenoiser(meas_op=acqu)(torch.ones(2, 1, 16, 16))
