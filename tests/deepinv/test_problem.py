import pytest
import torch
from deepinv import physics
from deepinv.loss import SplittingLoss
from deepinv.physics import GaussianNoise, PoissonGaussianNoise, PoissonNoise, ZeroNoise
from deepinv.physics.functional import gaussian_blur
from finite_differences import compute_directional_derivatives
from oracles import (
    build_pattern_matrix,
    build_stationary_covariance,
    compute_cube_psnr,
    compute_mean_psnr,
    compute_relative_error,
)

import spyrit_deepem as em
from spyrit_deepem.benchmarks.suites.deepinv_physics import PHYSICS_CASES, PhysicsCase
from spyrit_deepem.deepinv import BayesianFidelity, DeepEM, LinearEM, SplitHadamardCamera
from spyrit_deepem.deepinv.problem import build_problem

KERNEL = gaussian_blur(sigma=(1.0, 1.0))
COLOR_SHAPE = (3, 32, 32)


class ColorCase(PhysicsCase):
    def prepare_images(self, images):
        return torch.stack([images, 0.8 * images + 0.1 * images.flip(0), images**2], 1)


def build_multi_coil_mri(shape):
    mask = (torch.rand(shape) < 0.4).float()[0]
    mask[14:18, 14:18] = 1
    coil_maps = torch.tensor([0.8, 0.6j]).view(1, 2, 1, 1).expand(1, 2, *shape[1:])
    return physics.MultiCoilMRI(mask, coil_maps, (2, *shape[1:]))


def build_per_image_inpainting(shape):
    fractions = torch.tensor([0.1, 0.4, 0.9]).view(3, 1, 1, 1)
    return physics.Inpainting(shape, (torch.rand(3, *shape) < fractions).float())


#: Further physics, to which the test adds Gaussian noise.
NOISELESS_CASES = [
    PhysicsCase("Inpainting, soft", lambda shape: physics.Inpainting(shape, torch.rand(shape))),
    PhysicsCase("Inpainting, per image", build_per_image_inpainting),
    PhysicsCase("BlurFFT", lambda shape: physics.BlurFFT(shape, KERNEL)),
    PhysicsCase("DownsamplingMatlab", lambda _: physics.DownsamplingMatlab(2)),
    PhysicsCase("Upsampling", lambda _: physics.Upsampling((1, 64, 64), "bicubic", 2)),
    PhysicsCase("Random camera", lambda shape: physics.SinglePixelCamera(200, shape, fast=False)),
    PhysicsCase(
        "Composition",
        lambda shape: physics.compose(
            physics.Blur(KERNEL, "circular"), physics.Inpainting(shape, 0.5)
        ),
    ),
    PhysicsCase("MultiCoilMRI", build_multi_coil_mri, is_complex=True),
    ColorCase("Demosaicing", lambda _: physics.Demosaicing(COLOR_SHAPE)),
    ColorCase("Unmixing", lambda _: physics.HyperSpectralUnmixing(E=3, C=6)),
    ColorCase("CASSI", lambda _: physics.CompressiveSpectralImaging(COLOR_SHAPE, 0.5, "sd")),
]


@pytest.mark.parametrize("case", [*PHYSICS_CASES, *NOISELESS_CASES], ids=lambda case: case.name)
@torch.no_grad()
def test_fast_model_is_no_worse_than_fixed_prior_on_every_physics(case):
    images = case.prepare_images(em.samples.photographs(3, 32, "train"))
    operator = case.build((1, 32, 32))
    if case in NOISELESS_CASES:
        operator.set_noise_model(GaussianNoise(0.05))
    y = operator(images)
    actual = DeepEM.pretrained("fast")(y, operator)
    baseline = LinearEM(prior=em.StationaryPrior.natural(32))(y, operator)
    flat_images = images.mean((2, 3), keepdim=True).expand_as(images)
    assert compute_cube_psnr(actual, images) >= compute_cube_psnr(baseline, images)
    assert compute_cube_psnr(baseline, images) > compute_cube_psnr(flat_images, images) + 1


@pytest.mark.parametrize("fraction", [0.05, 0.1, 0.3])
def test_fitted_amplitude_is_no_worse_than_fixed_prior_with_few_pixels(x, fraction):
    operator = physics.Inpainting((1, 32, 32), fraction, noise_model=GaussianNoise(0.05))
    y = operator(x)
    baseline = LinearEM(prior=em.StationaryPrior.natural(32))(y, operator)
    assert compute_mean_psnr(LinearEM()(y, operator), x) >= compute_mean_psnr(baseline, x)


@pytest.mark.parametrize(
    "noise_model", [PoissonNoise(0.1, False, True), PoissonGaussianNoise(0.1, 0.05, True)]
)
def test_poisson_weights_do_not_bias_brightness(x, noise_model):
    operator = physics.Blur(KERNEL, "circular", noise_model=noise_model)
    actual = LinearEM()(operator(x[:4]), operator)
    assert actual.mean() == pytest.approx(float(x[:4].mean()), rel=0.02)


def test_inexact_adjoint_gives_dense_solution():
    matrix = torch.randn(40, 64, dtype=torch.float64)
    matrix -= matrix.mean(1, keepdim=True)
    wrong_matrix = matrix + torch.randn_like(matrix)
    operator = physics.LinearPhysics(
        A=lambda images, **_: images.flatten(1) @ matrix.T,
        A_adjoint=lambda values, **_: (values @ wrong_matrix).view(-1, 1, 8, 8),
        noise_model=GaussianNoise(0.5),
    )
    prior = em.StationaryPrior.natural(8)
    covariance = build_stationary_covariance(prior.spectrum.double())
    y = operator(torch.rand(2, 1, 8, 8, dtype=torch.float64))
    gram = matrix @ covariance @ matrix.T + 0.25 * torch.eye(40)
    expected = torch.linalg.solve(gram, y.T).T @ matrix @ covariance
    actual = LinearEM(prior=prior, corrections=False)(y, operator)
    assert compute_relative_error(actual.flatten(1), expected) < 1e-3


def test_stock_camera_uses_fast_solver_and_equals_matrix_free_one(x):
    noise_model = GaussianNoise(0.2)
    camera = physics.SinglePixelCamera(256, (1, 32, 32), ordering="xy", noise_model=noise_model)
    y = camera(x[:3])
    assert build_problem(y, camera).cache.operator.dc_index == 0
    wrapper = physics.LinearPhysics(camera.A, camera.A_adjoint, noise_model=noise_model)
    model = LinearEM(prior=em.StationaryPrior.natural(32))
    assert compute_relative_error(model(y, camera), model(y, wrapper)) < 1e-3


@pytest.mark.parametrize("noise_model", [ZeroNoise(), GaussianNoise(1.0), PoissonNoise(0.01)])
def test_camera_with_soft_mask_is_nearly_as_good_as_without(x, noise_model):
    camera = SplitHadamardCamera(256, (1, 32, 32), noise_model=noise_model)
    weights = 0.7 + 0.3 * torch.rand(1, 1, 2, 256)
    weights[..., 200::7] = 0
    mask = physics.Inpainting((1, 2, 256), weights, noise_model=noise_model)
    masked_camera = physics.compose(camera, mask)
    actual = LinearEM()(masked_camera(x), masked_camera)
    expected = LinearEM()(camera(x), camera)
    assert compute_mean_psnr(actual, x) > compute_mean_psnr(expected, x) - 0.6


@pytest.mark.parametrize("is_split", [False, True])
@pytest.mark.filterwarnings("ignore:You are composing", "error:.*found faults")
@torch.no_grad()
def test_split_without_the_constant_pattern_keeps_the_brightness(x, camera, is_split):
    if not is_split:
        camera = physics.SinglePixelCamera(
            256, (1, 32, 32), ordering="xy", noise_model=GaussianNoise(0.05)
        )
    images = x[:4] - x[:4].amin((2, 3), keepdim=True)
    images /= images.amax((2, 3), keepdim=True)
    y = camera(images)
    mask = torch.ones_like(y)
    mask[:3, :, 0, 0] = 0
    actual = LinearEM()(*SplittingLoss.split(mask, y, camera))
    assert (actual - images).mean((2, 3)).abs().max() < 0.1
    assert compute_relative_error(actual[3], LinearEM()(y, camera)[3]) < 1e-2


@torch.no_grad()
def test_scan_stacked_with_a_coarse_image_outperforms_each(x, camera):
    noise_model = GaussianNoise(0.1)
    images = x[:2]
    second_camera = physics.Downsampling((1, 32, 32), "bilinear", 2, noise_model=noise_model)
    stack = physics.stack(camera, second_camera)
    y = stack(images)
    model = DeepEM.pretrained()
    psnr = compute_mean_psnr(model(y, stack), images)
    for index in range(2):
        assert psnr > compute_mean_psnr(model(y[index], stack[index]), images) + 0.2
    with pytest.raises(TypeError, match="TensorList"):
        model(y[0], stack)


def test_stack_equals_dense_solution_with_the_noise_of_each_part():
    stds = [torch.tensor([0.5, 2.0]).double(), torch.tensor([0.3, 0.1]).double()]
    camera = SplitHadamardCamera(20, (2, 8, 8), noise_model=GaussianNoise(stds[0]))
    stack = physics.stack(camera, physics.Denoising(GaussianNoise(stds[1])))
    images = torch.rand(2, 2, 8, 8, dtype=torch.float64)
    prior = em.StationaryPrior.natural(8)
    fidelity = BayesianFidelity(prior=prior, corrections=False)
    actual = fidelity.prox(torch.zeros_like(images), stack.A(images), stack)
    matrix = build_pattern_matrix(camera.patterns)
    for index in range(2):
        precision = matrix.T @ matrix / (2 * stds[0][index] ** 2)
        precision += torch.eye(64) / stds[1][index] ** 2
        normal_matrix = precision + build_stationary_covariance(prior.spectrum).inverse()
        expected = torch.linalg.solve(normal_matrix, precision @ images[index].flatten(1).T).T
        assert compute_relative_error(actual[index].flatten(1), expected) < 1e-5


@pytest.mark.parametrize("kind", ["stale adjoint", "stock mask", "filter"])
def test_gradient_in_the_physics_equals_finite_differences(kind):
    noise_model = GaussianNoise(0.05)
    if kind == "stale adjoint":
        tensor = torch.randn(16, 64, dtype=torch.float64) / 4
        stale_matrix = tensor.clone()
        operator = physics.LinearPhysics(
            A=lambda images, **_: images.flatten(1) @ tensor.T,
            A_adjoint=lambda values, **_: (values @ stale_matrix).view(-1, 1, 8, 8),
            noise_model=noise_model,
        )
    elif kind == "stock mask":
        operator = physics.SinglePixelCamera(16, (1, 8, 8), noise_model=noise_model).double()
        tensor = operator.mask
    else:
        operator = physics.Blur(
            torch.rand(1, 1, 3, 3), "circular", noise_model=noise_model
        ).double()
        tensor = operator.filter
    images = em.samples.photographs(2, 8, "train")[:, None].double()
    model = LinearEM(prior=em.StationaryPrior.natural(8))
    actual, expected = compute_directional_derivatives(
        lambda: (model(operator(images), operator) - images).square().mean(), tensor
    )
    assert actual == pytest.approx(expected, rel=1e-3)
