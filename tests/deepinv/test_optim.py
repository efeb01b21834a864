import deepinv as dinv
import pytest
import torch
from oracles import (
    build_pattern_matrix,
    build_stationary_covariance,
    compute_mean_psnr,
    compute_relative_error,
)

import spyrit_deepem as em
from spyrit_deepem.deepinv import BayesianFidelity, DeepEM, PretrainedDenoiser, SplitHadamardCamera


class ContractiveDenoiser(dinv.models.Denoiser):
    """A contraction, so that an equilibrium exists."""

    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.tensor(0.7))

    def forward(self, x, sigma):
        return self.scale * torch.nn.functional.avg_pool2d(x, 3, 1, 1, count_include_pad=False)


def build_optimizer(name, denoiser, **options):
    return getattr(dinv.optim, name)(
        data_fidelity=BayesianFidelity(),
        prior=dinv.optim.PnP(denoiser),
        stepsize=1.0,
        sigma_denoiser=0.05,
        **options,
    )


def test_hqs_equals_deep_em(x, camera):
    denoiser = dinv.models.DnCNN(1, 1, depth=3, nf=8, pretrained=None)
    y = camera(x)
    actual = build_optimizer("HQS", denoiser, max_iter=3)(y, camera)
    assert compute_relative_error(actual, DeepEM(denoiser, 3)(y, camera)) < 1e-5


@pytest.mark.parametrize("name", ["HQS", "ADMM", "DRS"])
@pytest.mark.parametrize("g_first", [False, True])
def test_splitting_method_outperforms_pseudo_inverse_from_default_start(x, camera, name, g_first):
    x = x[:2]
    y = camera(x)
    actual = build_optimizer(name, PretrainedDenoiser(), max_iter=5, g_first=g_first)(y, camera)
    assert compute_mean_psnr(actual, x) > compute_mean_psnr(camera.A_dagger(y), x) + 1


@pytest.mark.parametrize("g_first", [False, True])
def test_primal_dual_method_outperforms_pseudo_inverse_from_default_start(x, camera, g_first):
    x = x[:2]
    # The default dual variable is y, which must therefore have the shape of the images.
    y, view = camera.differenced(camera(x))
    actual = build_optimizer("PDCP", PretrainedDenoiser(), max_iter=5, g_first=g_first)(y, view)
    assert compute_mean_psnr(actual, x) > compute_mean_psnr(view.A_dagger(y), x) + 1


@pytest.mark.parametrize("name", ["PGD", "FISTA", "PMD"])
def test_forward_backward_method_outperforms_pseudo_inverse_from_default_start(x, camera, name):
    x = x[:2]
    y = camera(x)
    prior = dinv.optim.RED(PretrainedDenoiser())
    model = getattr(dinv.optim, name)(
        data_fidelity=BayesianFidelity(), prior=prior, g_param=0.05, max_iter=3, g_first=True
    )
    assert compute_mean_psnr(model(y, camera), x) > compute_mean_psnr(camera.A_dagger(y), x) + 1


def test_prox_equals_dense_solution_with_gamma_per_image():
    camera = SplitHadamardCamera(20, (2, 8, 8), noise_model=dinv.physics.GaussianNoise(0.5))
    prior = em.StationaryPrior.natural(8)
    images, start = torch.rand(2, 2, 2, 8, 8, dtype=torch.float64)
    gamma = torch.tensor([0.1, 3.0], dtype=torch.float64)
    fidelity = BayesianFidelity(prior=prior, corrections=False)
    actual = fidelity.prox(start, camera.A(images), camera, gamma=gamma)
    matrix = build_pattern_matrix(camera.patterns)
    for index in range(2):
        covariance = gamma[index] * build_stationary_covariance(prior.spectrum.double())
        gram = matrix @ covariance @ matrix.T + 2 * 0.5**2 * torch.eye(20)
        residual = (images - start)[index].flatten(1) @ matrix.T
        expected = torch.linalg.solve(gram, residual.T).T @ matrix @ covariance
        assert compute_relative_error((actual - start)[index].flatten(1), expected) < 1e-6


def test_prox_resets_only_outlying_images(x, camera):
    y = camera(x[:2])
    fidelity = BayesianFidelity()
    start = torch.stack([100 * x[0], x[1]])
    actual = fidelity.prox(start, y, camera)
    assert compute_relative_error(actual[0], DeepEM()(y, camera)[0]) < 1e-5
    assert compute_relative_error(actual[1], fidelity.prox(x[:2], y, camera)[1]) < 1e-5


def test_value_is_half_chi_square_and_gradient_matches(x, camera):
    fidelity = BayesianFidelity()
    y = camera(x)
    images = x.clone().requires_grad_()
    value = fidelity(images, y, camera)
    assert value.mean().item() == pytest.approx(256 / 2, rel=0.1)
    (expected,) = torch.autograd.grad(value.sum(), images)
    assert compute_relative_error(fidelity.grad(x, y, camera), expected) < 1e-4


@pytest.mark.parametrize(
    "options", [{"unfold": True}, {"DEQ": dinv.optim.DEQConfig(max_iter_backward=4)}]
)
def test_hqs_trains_unfolded_and_as_deep_equilibrium(x, camera, options):
    x = x[:4]
    y = camera(x)
    model = build_optimizer("HQS", ContractiveDenoiser(), max_iter=6, **options)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    losses = []
    for _ in range(8):
        optimizer.zero_grad()
        loss = (model(y, camera) - x).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < 0.9 * losses[0]


def test_hqs_equals_deep_em_with_a_denoiser_that_amplifies_its_input(photos):
    camera = SplitHadamardCamera(256, (1, 32, 32), noise_model=dinv.physics.PoissonNoise(0.1))
    y = camera(photos[:2, None])

    def amplify_image(images, sigma):
        return 8 * images

    hqs = dinv.optim.HQS(
        BayesianFidelity(), dinv.optim.PnP(amplify_image), stepsize=1.0, max_iter=3
    )
    assert compute_relative_error(hqs(y, camera), DeepEM(amplify_image, 3)(y, camera)) < 1e-4


@pytest.mark.parametrize("name", ["PGD", "FISTA", "GD"])
@pytest.mark.parametrize("is_split", [False, True])
def test_diverging_gradient_steps_raise(x, camera, name, is_split):
    y, physics = (camera(x[:2]), camera) if is_split else camera.differenced(camera(x[:2]))
    model = getattr(dinv.optim, name)(
        data_fidelity=BayesianFidelity(), prior=dinv.optim.Tikhonov(), max_iter=10
    )
    with pytest.raises(ValueError, match="g_first=True"):
        model(y, physics)


@pytest.mark.parametrize("name", ["ADMM", "DRS"])
def test_default_start_that_the_denoiser_keeps_raises(x, camera, name):
    y = camera(x[:2])
    model = build_optimizer(name, dinv.models.MedianFilter(3), max_iter=5)
    with pytest.raises(ValueError, match=r"pass init=\(physics.A_dagger"):
        model(y, camera)
    assert compute_mean_psnr(model(y, camera, init=(camera.A_dagger(y),) * 2), x[:2]) > 18


def test_conjugate_prox_of_the_distance_has_the_closed_form():
    dual, y = torch.randn(2, 3, 1, 8)
    actual = BayesianFidelity().d.prox_conjugate(dual, y, gamma=0.5)
    assert compute_relative_error(actual, (dual - 0.5 * y) / 1.5) < 1e-6
