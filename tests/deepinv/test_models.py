import pickle
import warnings

import deepinv as dinv
import pytest
import torch
from deepinv.physics import GaussianNoise, PoissonGaussianNoise, PoissonNoise
from oracles import compute_mean_psnr, compute_relative_error
from spyrit.core import meas, noise, prep

import spyrit_deepem as em
from spyrit_deepem.deepinv import (
    BayesianFidelity,
    DeepEM,
    LinearEM,
    PretrainedDenoiser,
    SplitHadamardCamera,
)
from spyrit_deepem.deepinv.physics import separate_halves
from spyrit_deepem.networks.checkpoint import load_model
from spyrit_deepem.networks.papers import PaperModel
from spyrit_deepem.spyrit import DeepEMNet, HadamSplit2d


@pytest.fixture(autouse=True)
def disable_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("model", ["linear", "fast", "best"])
@pytest.mark.parametrize("read_std", [0.0, 20.0])
def test_three_interfaces_agree(x, patterns, model, read_std, device):
    order = HadamSplit2d(32, order="variance").order
    acqu = meas.HadamSplit2d(32, 256, order, noise_model=noise.PoissonGaussian(10.0, read_std))
    counts = acqu(x[:6].view(3, 2, 32, 32)).to(device)
    scan = em.Acquisition(counts, patterns, detector=em.Detector(1, 0, read_std))
    expected = em.reconstruct(scan, model).image / 10
    net = DeepEMNet.pretrained(acqu, prep.UnsplitRescale(10.0), model, device=device)
    noise_model = PoissonGaussianNoise(0.1, read_std / 10)
    camera = SplitHadamardCamera(256, (2, 32, 32), noise_model=noise_model, device=device)
    deepinv_images = DeepEM.pretrained(model, device)(separate_halves(counts) / 10, camera)
    tolerance = 1e-4 if device.type == "cpu" else 2e-3
    for actual in (net.reconstruct(counts), deepinv_images):
        assert abs(actual.cpu().numpy() - expected).max() < tolerance


@pytest.mark.parametrize("normalize", [True, False])
def test_each_image_uses_its_own_gain(x, normalize):
    camera = SplitHadamardCamera(256, (1, 32, 32), noise_model=PoissonNoise(normalize=normalize))
    gain = torch.logspace(-2.5, 0, 12)
    y = camera(x, gain=gain)
    actual = LinearEM()(y, camera)
    with pytest.raises(ValueError, match=r"gain has shape \(12,\).*has 5"):
        LinearEM()(y[:5], camera)
    for index in (0, 11):
        camera.update(gain=gain[index])
        expected = LinearEM()(y[index : index + 1], camera)[0]
        assert compute_relative_error(actual[index], expected) < 1e-5
    assert compute_mean_psnr(actual[:4], x[:4]) > 20


def test_stale_gain_is_replaced_with_warning(x, camera):
    gain = torch.logspace(-2.5, 0, 12)
    y = camera(x, gain=gain)
    expected = LinearEM()(y, camera)
    camera.update(gain=gain.flip(0))
    with pytest.warns(UserWarning, match="contradicts physics.noise_model"):
        actual = LinearEM()(y, camera)
    assert compute_mean_psnr(actual, x) > compute_mean_psnr(expected, x) - 0.3


def test_corrections_remove_and_report_outlier(x, camera):
    y = camera(x[:2])
    expected = LinearEM()(y, camera)
    y[1, 0, 0, 40] *= 3
    details = LinearEM().reconstruct_with_details(y, camera)
    uncorrected = LinearEM(corrections=False).reconstruct_with_details(y, camera)
    assert [(fault.kind, fault.images) for fault in details.diagnostics] == [("outliers", (1,))]
    error = compute_relative_error(details.image, expected)
    assert error < 0.03 < compute_relative_error(uncorrected.image, expected)


def test_batch_can_mix_noiseless_and_noisy_images(x):
    noise_model = GaussianNoise(torch.tensor([0.0, 3.0]))
    camera = SplitHadamardCamera(1024, (1, 32, 32), noise_model=noise_model)
    actual = LinearEM()(camera(x[:2]), camera)
    assert compute_mean_psnr(actual[0], x[0]) > 60 > compute_mean_psnr(actual[1], x[1]) > 18


@pytest.mark.parametrize("solver", ["exact", "taylor", "diagonal"])
def test_denoiser_receives_remaining_noise_std(x, camera, solver):
    sigmas = []

    def record_sigma(images, sigma):
        sigmas.append(sigma)
        return images

    model = DeepEM(record_sigma, solver=solver, prior=em.StationaryPrior.natural(32))
    remaining_noise = model(camera(x), camera) - model(camera.A(x), camera)
    expected = remaining_noise.square().mean((1, 2, 3)).sqrt()
    assert compute_relative_error(sigmas[0], expected) < 0.15


def test_denoiser_receives_all_channels_of_an_image(x, camera):
    images = x.view(4, 3, 32, 32)
    y = camera(images)
    actual = DeepEM(lambda batch, sigma: batch.flip(1))(y, camera)
    assert compute_relative_error(actual, LinearEM()(y, camera).flip(1)) < 1e-6


def test_model_pickles_and_reports_convergence(x, camera):
    model = DeepEM(dinv.models.DnCNN(1, 1, depth=3, nf=8, pretrained=None), 3, "taylor")
    y = camera(x)
    images, metrics = model(y, camera, x_gt=x, compute_metrics=True)
    assert torch.equal(pickle.loads(pickle.dumps(model))(y, camera), images)
    assert torch.tensor(metrics["residual"]).shape == (12, 3)
    assert metrics["psnr"][0][-1] == pytest.approx(compute_mean_psnr(images[0], x[0]), abs=1e-3)


@pytest.mark.parametrize("iterations", [1, 3, 10])
def test_pretrained_denoiser_outperforms_linear_step_after_any_iterations(x, camera, iterations):
    y = camera(x[:4])
    actual = DeepEM(PretrainedDenoiser(), iterations)(y, camera)
    linear = LinearEM()(y, camera)
    assert compute_mean_psnr(actual, x[:4]) > compute_mean_psnr(linear, x[:4]) + 0.3


@pytest.mark.parametrize(
    "arguments",
    [
        {"iterations": 3},
        {"solver": "diagonal"},
        {"taylor_order": 2},
        {"prior": em.StationaryPrior.natural(32)},
    ],
)
def test_pretrained_model_rejects_step_arguments(arguments):
    with pytest.raises(ValueError, match="must keep their defaults"):
        DeepEM(load_model("linear"), **arguments)


def test_forward_accepts_keywords_of_base_classes(x, camera):
    y = camera(x[:1])
    assert torch.equal(LinearEM()(y, camera, update_parameters=True), LinearEM()(y, camera))
    assert PretrainedDenoiser()(x[:1], 0.1, unused=1).shape == (1, 1, 32, 32)


def test_invalid_input_raises(x, camera):
    y = camera(x)
    with pytest.raises(ValueError, match="other patterns"):
        DeepEM.pretrained(PaperModel((32, 32), range(256), "exact"))(y, camera)
    with pytest.raises(ValueError, match=r"\(12, 1, 2, 100\).*256"):
        LinearEM()(y[..., :100], camera)
    with pytest.raises(TypeError, match=r"noise_model must be.*got GammaNoise"):
        LinearEM()(x, dinv.physics.Denoising(dinv.physics.GammaNoise()))
    with pytest.raises(TypeError, match="LinearPhysics, got Haze"):
        LinearEM()(x, dinv.physics.Haze())
    with pytest.raises(TypeError, match="y must be a tensor, got ndarray"):
        LinearEM()(y.numpy(), camera)
    with pytest.raises(ValueError, match="uncertainty=True is not supported"):
        DeepEM(dinv.models.MedianFilter(3)).reconstruct_with_details(y, camera)
    with pytest.raises(ValueError, match="joint=True is not supported"):
        DeepEM(dinv.models.MedianFilter(3), joint=True)(y, camera)
    with pytest.raises(ValueError, match=r"joint=True.*matrix-free"):
        LinearEM(joint=True)(x, dinv.physics.Denoising())


@pytest.mark.parametrize("joint", [False, True])
def test_details_equal_those_of_reconstruct(x, camera, joint):
    spectra = torch.stack([torch.linspace(0.1, 0.6, 8), torch.linspace(0.4, 0.1, 8)])
    cubes = torch.einsum("bkhw,kc->bchw", x[:4].view(2, 2, 32, 32), spectra)
    y = camera(cubes)
    actual = DeepEM.pretrained(joint=joint).reconstruct_with_details(y, camera)
    counts = (10 * y).round().mT.flatten(2)
    scan = em.Acquisition(counts, camera.patterns, detector=em.Detector(), wavelengths=range(1, 9))
    expected = em.reconstruct(scan, "fast", joint=joint, uncertainty=True)
    assert compute_relative_error(10 * actual.image, expected.image) < 1e-3
    assert compute_relative_error(10 * actual.std, expected.std) < 1e-3
    assert compute_relative_error(10 * actual.noise_variance.sqrt(), expected.noise_std) < 1e-3
    assert actual.rank == expected.rank
    assert bool(actual.rank) == joint


@pytest.mark.parametrize("is_split", [False, True])
@pytest.mark.parametrize("noise_model", [GaussianNoise(0.05), dinv.physics.ZeroNoise()])
def test_signed_images_are_not_corrected(x, is_split, noise_model):
    camera_class = SplitHadamardCamera if is_split else dinv.physics.SinglePixelCamera
    camera = camera_class(256, (1, 32, 32), ordering="xy", noise_model=noise_model)
    signed_images = 2 * x[:4] - 1.2
    y = camera(signed_images)
    expected = compute_mean_psnr(DeepEM.pretrained(corrections=False)(y, camera), signed_images)
    assert compute_mean_psnr(DeepEM.pretrained()(y, camera), signed_images) > expected - 0.2


@pytest.mark.parametrize("interface", ["DeepEM", "stack", "BayesianFidelity", "differenced"])
def test_each_kind_of_fault_is_reported_once(x, camera, interface):
    y = camera(x[:2])
    y[1, 0, 0, 40] *= 3
    model, fidelity = LinearEM(), BayesianFidelity()
    stack = dinv.physics.stack(camera, dinv.physics.Denoising())
    calls = {
        "DeepEM": lambda: model(y, camera),
        "stack": lambda: model([y, x[:2]], stack),
        "BayesianFidelity": lambda: fidelity.prox(x[:2], y, camera),
        "differenced": lambda: camera.differenced(y),
    }
    with warnings.catch_warnings(record=True, action="always") as records:
        calls[interface]()
        calls[interface]()
    assert ["spikes" in str(record.message) for record in records] == [True]


class FixedCamera(torch.nn.Module):
    def __init__(self, camera):
        super().__init__()
        self.camera = camera
        self.model = LinearEM(corrections=False)

    def forward(self, y):
        return self.model(y, self.camera)


def test_exported_model_equals_the_eager_one(x):
    camera = dinv.physics.SinglePixelCamera(16, (1, 8, 8), noise_model=GaussianNoise(0.05))
    x = x[..., :8, :8]
    model = FixedCamera(camera)
    y = camera(x[2:4])
    expected = model(y)
    program = torch.export.export(model, (camera(x[:2]),))
    assert compute_relative_error(program.module()(y), expected) < 1e-3
