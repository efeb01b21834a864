import warnings

import numpy as np
import pytest
import torch
from oracles import compute_cube_psnr, compute_mean_psnr, compute_relative_error
from spyrit.core import meas, nnet, noise, prep, recon

import spyrit_deepem as em
from spyrit_deepem.spyrit import DeepEMNet, HadamSplit2d


def test_diagonal_solver_equals_dcnet(acqu, preprocessing, sigma, images, device):
    unet = nnet.Unet().eval()
    y = acqu(images)
    dcnet = recon.DCNet(acqu, preprocessing, sigma, unet)
    expected_linear = dcnet.reconstruct_pinv(y)
    expected = dcnet.reconstruct(y)
    conventions = {"solver": "diagonal", "pool_variance": False, "prior_mean": 0}
    net = DeepEMNet(acqu, preprocessing, sigma, unet, device=device, **conventions)
    assert isinstance(net, recon.DCNet)
    y = y.to(device)
    assert compute_relative_error(net.reconstruct_pinv(y), expected_linear) < 1e-4
    assert compute_relative_error(net.reconstruct(y), expected) < 1e-3


@torch.no_grad()
def test_pretrained_network_equals_reconstruct(acqu, preprocessing, images):
    y = acqu(images)
    patterns = em.HadamardPatterns(16, 64, acqu.indices)
    scan = em.Acquisition(y, patterns, detector=em.Detector())
    expected = em.reconstruct(scan, "fast", uncertainty=True)
    actual = DeepEMNet.pretrained(acqu, preprocessing).reconstruct_with_details(y)
    assert actual.image.shape == actual.std.shape == images.shape
    assert actual.noise_variance.shape == (8, 1)
    assert compute_relative_error(actual.image * preprocessing.alpha, expected.image) < 1e-3
    assert compute_relative_error(actual.std * preprocessing.alpha, expected.std) < 1e-3


@torch.no_grad()
def test_tikho_of_a_pretrained_network_is_its_linear_step(acqu, preprocessing, images):
    net = DeepEMNet.pretrained(acqu, preprocessing)
    y = acqu(images)
    actual = net.tikho.forward_no_prior(net.prep(y), net.prep.sigma(y))
    assert compute_relative_error(actual, net.reconstruct_pinv(y)) < 0.03


@torch.no_grad()
def test_lamp_drift_is_corrected_and_reported_unless_corrections_are_off(large_images):
    acqu = HadamSplit2d(32, 256, "variance", noise_model=noise.Poisson(100.0))
    lamp_level = torch.linspace(1, 0.4, 512)
    y = torch.poisson(100 * acqu.measure(large_images).relu() * lamp_level)
    preprocessing = prep.UnsplitRescale(100.0)
    corrected_output = DeepEMNet.pretrained(acqu, preprocessing).reconstruct_with_details(y)
    plain_net = DeepEMNet.pretrained(acqu, preprocessing, corrections=False)
    assert corrected_output.diagnostics
    assert (corrected_output.drift > 0.4).all()
    plain_psnr = compute_mean_psnr(plain_net.reconstruct(y), large_images)
    assert compute_mean_psnr(corrected_output.image, large_images) > plain_psnr + 0.5


@pytest.mark.parametrize("is_line_scan", [False, True])
@torch.no_grad()
def test_joint_reconstruction_raises_the_psnr_of_each_cube_of_a_batch(large_images, is_line_scan):
    spectra = torch.stack([torch.linspace(0, 1, 24), torch.linspace(1, 0, 24)], 1)
    cubes = torch.einsum("ck,bkhw->bchw", spectra, large_images[:4].view(2, 2, 32, 32))
    acqu = HadamSplit2d(32, 256, "variance", noise_model=noise.Poisson(2.0))
    if is_line_scan:
        acqu = meas.LinearSplit(acqu.H1d[:16], noise_model=acqu.noise_model)
    preprocessing = prep.UnsplitRescale(2.0)
    y = acqu(cubes)
    separate_images = DeepEMNet.pretrained(acqu, preprocessing).reconstruct(y)
    joint_output = DeepEMNet.pretrained(acqu, preprocessing, joint=True).reconstruct_with_details(y)
    assert 1 <= joint_output.rank < 24
    assert joint_output.std.shape == cubes.shape
    for index, cube in enumerate(cubes):
        separate_psnr = compute_cube_psnr(separate_images[index], cube)
        assert compute_cube_psnr(joint_output.image[index], cube) > separate_psnr + 1


@pytest.mark.parametrize("method", ["reconstruct", "reconstruct_pinv"])
def test_each_kind_of_fault_is_reported_once(large_images, method):
    acqu = HadamSplit2d(32, 256, "variance", noise_model=noise.Poisson(100.0))
    reconstruct = getattr(DeepEMNet(acqu, prep.UnsplitRescale(100.0)), method)
    y = acqu(large_images[:2])
    y[0, 0, 40] *= 3
    with warnings.catch_warnings(record=True, action="always") as records:
        reconstruct(y)
        reconstruct(y.flip(0))
    assert ["spikes" in str(record.message) for record in records] == [True]


def test_one_channel_denoiser_gets_the_channels_separately(acqu, preprocessing, sigma, images):
    y = acqu(torch.cat([images, images.flip(0), 1 - images], 1))
    net = DeepEMNet(acqu, preprocessing, sigma, nnet.ConvNet(), iterations=2)
    assert compute_relative_error(net.reconstruct(y)[:, 2:], net.reconstruct(y[:, 2:])) < 1e-5


@pytest.mark.parametrize("denoiser", [torch.nn.Conv2d(3, 3, 1), lambda batch: batch.flip(1)])
def test_other_denoisers_get_all_channels(acqu, preprocessing, sigma, images, denoiser):
    y = acqu(torch.cat([images, images.flip(0), 1 - images], 1))
    net = DeepEMNet(acqu, preprocessing, sigma, denoiser)
    expected = denoiser(net.reconstruct_pinv(y))
    assert compute_relative_error(net.reconstruct(y), expected) < 1e-6


def test_unsigned_counts_and_a_numpy_covariance_are_accepted(acqu, preprocessing, sigma, images):
    y = acqu(images)
    expected = DeepEMNet(acqu, preprocessing, sigma).reconstruct(y)
    net = DeepEMNet(acqu, preprocessing, sigma.double().numpy())
    unsigned_counts = y.numpy().astype(np.uint16)
    assert compute_relative_error(net.reconstruct(unsigned_counts), expected) < 1e-6


def test_gradients_reach_the_counts(preprocessing, sigma):
    acqu = HadamSplit2d(16, 64, "variance", dtype=torch.float64)
    y = (20 + 100 * torch.rand(2, 1, 128).double()).requires_grad_()
    net = DeepEMNet(acqu, preprocessing, sigma, torch.tanh, iterations=2, pool_variance=False)
    assert torch.autograd.gradcheck(net.reconstruct, y, fast_mode=True)


def test_assigning_denoi_or_prep_takes_effect(acqu, preprocessing, sigma, images):
    net = DeepEMNet(acqu, preprocessing, sigma)
    y = acqu(images)
    linear_images = net.reconstruct(y)
    net.denoi = torch.nn.Tanh()
    assert torch.equal(net.reconstruct(y), linear_images.tanh())
    net.prep = prep.UnsplitRescale(2 * preprocessing.alpha)
    expected_mean = float(linear_images.mean()) / 2
    assert net.reconstruct_pinv(y).mean() == pytest.approx(expected_mean, rel=1e-2)


@pytest.mark.parametrize("is_hadamard", [True, False])
def test_assigning_acqu_requires_equal_patterns(preprocessing, images, is_hadamard):
    def build_operator(scores, noise_model):
        if is_hadamard:
            return HadamSplit2d(16, 64, scores[0].view(16, 16), noise_model=noise_model)
        return meas.LinearSplit(scores.clone(), (16, 16), noise_model=noise_model)

    scores = torch.randn(64, 256)
    net = DeepEMNet(build_operator(scores, noise.Poisson(1.0)), preprocessing)
    net.acqu = build_operator(scores, noise.Poisson(preprocessing.alpha))
    assert net.tikho.meas_op is net.acqu
    assert net(images).mean() == pytest.approx(float(images.mean()), rel=0.05)
    with pytest.raises(ValueError, match="new patterns"):
        net.acqu = build_operator(-scores, noise.Poisson(1.0))


def test_invalid_arguments_are_reported(acqu, preprocessing, sigma, prior):
    with pytest.raises(ValueError, match=r"\(64, 64\).*\(256, 256\)"):
        DeepEMNet(acqu, preprocessing, sigma[:64, :64])
    with pytest.raises(ValueError, match="domain='hadamard' but is evidently 'image'"):
        DeepEMNet(acqu, preprocessing, prior.covariance)
    with pytest.raises(ValueError, match="unknown solver 'newton'"):
        DeepEMNet(acqu, preprocessing, solver="newton")
    with pytest.raises(ValueError, match=r"prior_mean has shape \(8, 8\)"):
        DeepEMNet(acqu, preprocessing, prior_mean=torch.ones(8, 8))
    with pytest.raises(TypeError, match="tikho must be a BayesianCompletion, got Identity"):
        DeepEMNet(acqu, preprocessing).tikho = torch.nn.Identity()
    with pytest.raises(ValueError, match="NaN"):
        DeepEMNet(acqu, preprocessing).reconstruct(torch.full((2, 128), torch.nan))


def test_settings_that_the_denoiser_would_ignore_are_rejected(acqu, preprocessing, sigma, images):
    model = DeepEMNet.pretrained(acqu, preprocessing).denoi
    for settings in ({"sigma": sigma}, {"iterations": 3}, {"solver": "taylor"}):
        with pytest.raises(ValueError, match="its own data steps"):
            DeepEMNet(acqu, preprocessing, denoi=model, **settings)
    with pytest.raises(ValueError, match="joint=True"):
        DeepEMNet(acqu, preprocessing, None, torch.tanh, joint=True)
    with pytest.raises(ValueError, match="uncertainty=True"):
        DeepEMNet(acqu, preprocessing, None, torch.tanh).reconstruct_with_details(acqu(images))


def test_exported_network_equals_the_eager_one(preprocessing, images):
    acqu = meas.HadamSplit2d(16, 63, noise_model=noise.Poisson(10.0))
    net = DeepEMNet.pretrained(acqu, preprocessing, "linear", corrections=False)
    net.forward = net.reconstruct
    acqu.indices[1:] = acqu.indices[1:].roll(1)
    program = torch.export.export(net, (acqu(images[:2]),))
    y = acqu(images[2:4])
    assert compute_relative_error(program.module()(y), net.reconstruct(y)) < 1e-3
