"""Our models on deepinv's physics, beside deepinv's own reconstructors that need no download."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from deepinv import optim, physics
from deepinv.physics import GaussianNoise, LinearPhysics, PoissonNoise
from deepinv.physics.functional import gaussian_blur
from torch import Tensor

from spyrit_deepem.benchmarks.baselines.total_variation import build_tv_prior
from spyrit_deepem.benchmarks.config import BenchmarkConfig
from spyrit_deepem.benchmarks.table import Table
from spyrit_deepem.deepinv import DeepEM, SplitHadamardCamera
from spyrit_deepem.metrics import psnr

#: Candidate weights of the TV penalty, relative to the squared norm of the operator.
_TV_WEIGHTS = (0.0002, 0.0005, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2)
_TV_ITERATIONS = 100
_QUICK_TV_ITERATIONS = 2
#: Tuning runs TV once per candidate weight, and so takes most of the time.
_TUNING_IMAGE_COUNT = 2

ImageShape = tuple[int, int, int]


@dataclass(frozen=True)
class PhysicsCase:
    """A physics with its noise model.

    Attributes:
        name: The label of its row.
        build: Builds the physics for images of shape ``(1, h, w)``.
        is_complex: Whether the physics expects a second channel with the imaginary part.
    """

    name: str
    build: Callable[[ImageShape], LinearPhysics]
    is_complex: bool = False

    def prepare_images(self, images: Tensor) -> Tensor:
        """Convert grey images ``(B, h, w)`` to the input of the physics."""
        channels = [images, torch.zeros_like(images)] if self.is_complex else [images]
        return torch.stack(channels, 1)


def _count_patterns(shape: ImageShape) -> int:
    return shape[1] * shape[2] // 4


def _build_poisson_noise(alpha: float) -> PoissonNoise:
    return PoissonNoise(1 / alpha, clip_positive=True)


def _build_mri(shape: ImageShape) -> LinearPhysics:
    """Sample a random quarter of the columns of k-space, and the central eighth."""
    width = shape[2]
    is_central = (torch.arange(width) - width // 2).abs() < width // 16
    is_sampled = is_central | (torch.rand(width) < 0.25)
    mask = is_sampled.float().repeat(shape[1], 1)
    return physics.MRI(mask, (2, *shape[1:]), noise_model=GaussianNoise(0.02))


PHYSICS_CASES = (
    PhysicsCase(
        "SplitHadamardCamera, M=N/4, α=10",
        lambda shape: SplitHadamardCamera(
            _count_patterns(shape), shape, noise_model=_build_poisson_noise(10)
        ),
    ),
    PhysicsCase(
        "SinglePixelCamera, xy, M=N/4, σ=0.05",
        lambda shape: physics.SinglePixelCamera(
            _count_patterns(shape), shape, ordering="xy", noise_model=GaussianNoise(0.05)
        ),
    ),
    PhysicsCase(
        "CompressedSensing, M=N/4, σ=0.02",
        lambda shape: physics.CompressedSensing(
            _count_patterns(shape),
            shape,
            rng=torch.Generator().manual_seed(0),
            noise_model=GaussianNoise(0.02),
        ),
    ),
    PhysicsCase("Denoising, α=10", lambda _: physics.Denoising(_build_poisson_noise(10))),
    PhysicsCase(
        "Inpainting, 20 % of the pixels, σ=0.02",
        lambda shape: physics.Inpainting(shape, 0.2, noise_model=GaussianNoise(0.02)),
    ),
    PhysicsCase(
        "Inpainting, 50 % of the pixels, α=30",
        lambda shape: physics.Inpainting(shape, 0.5, noise_model=_build_poisson_noise(30)),
    ),
    PhysicsCase(
        "Blur, Gaussian of 1.5 pixels, α=100",
        lambda _: physics.Blur(
            gaussian_blur(sigma=(1.5, 1.5)), "circular", noise_model=_build_poisson_noise(100)
        ),
    ),
    PhysicsCase(
        "Downsampling, bicubic by 2, σ=0.01",
        lambda shape: physics.Downsampling(shape, "bicubic", 2, noise_model=GaussianNoise(0.01)),
    ),
    PhysicsCase(
        "Tomography, 20 angles, α=1000",
        lambda shape: physics.Tomography(
            20, shape[2], normalize=True, noise_model=_build_poisson_noise(1000)
        ),
    ),
    PhysicsCase("MRI, a third of the columns, σ=0.02", _build_mri, is_complex=True),
)


def _compute_mean_psnr(estimate: Tensor, truth: Tensor) -> float:
    """Score the first channel, which is the real part of a complex image."""
    return float(psnr(estimate[:, 0], truth[:, 0]).mean())


def _reconstruct_tv(y: Tensor, operator: LinearPhysics, weight: float, iterations: int) -> Tensor:
    """Run deepinv's FISTA with its TV prior, from a grey image."""
    if isinstance(operator, SplitHadamardCamera):
        y, operator = operator.differenced(y)
    start = torch.full_like(operator.A_adjoint(y), 0.5)
    squared_norm = float(operator.compute_sqnorm(start[:1], verbose=False))
    model = optim.FISTA(
        optim.L2(),
        build_tv_prior(),
        lambda_reg=weight * squared_norm,
        stepsize=1 / squared_norm,
        max_iter=iterations,
    )
    return model(y, operator, init=(start, start))


def _tune_tv_weight(images: Tensor, operator: LinearPhysics, iterations: int) -> float:
    y = operator(images)

    def score_weight(weight: float) -> float:
        return _compute_mean_psnr(_reconstruct_tv(y, operator, weight, iterations), images)

    return max(_TV_WEIGHTS, key=score_weight)


@torch.no_grad()
def _score_case(case: PhysicsCase, size: int, config: BenchmarkConfig) -> list[float]:
    """Compute the PSNR of the pseudo-inverse, TV, the linear step and each model."""
    torch.manual_seed(0)
    operator = case.build((1, size, size)).to(config.device)
    images = case.prepare_images(config.load_test_images(size)).to(config.device)
    train_images = case.prepare_images(config.load_train_images(_TUNING_IMAGE_COUNT, size))
    y = operator(images)
    iterations = _QUICK_TV_ITERATIONS if config.quick else _TV_ITERATIONS
    weight = _tune_tv_weight(train_images.to(config.device), operator, iterations)
    estimates = [operator.A_dagger(y), _reconstruct_tv(y, operator, weight, iterations)]
    for name in ("linear", *config.models):
        estimates.append(DeepEM.pretrained(name, config.device)(y, operator))
    return [_compute_mean_psnr(estimate, images) for estimate in estimates]


def run_suite(config: BenchmarkConfig) -> Iterator[Table]:
    """Score each physics, with the TV weight tuned on training images."""
    size = 16 if config.quick else 64
    cases = PHYSICS_CASES[::4] if config.quick else PHYSICS_CASES
    rows = [[case.name, *_score_case(case, size, config)] for case in cases]
    title = f"PSNR in dB on {config.test_set_name}, {size}×{size}"
    yield Table(title, ["physics", "A_dagger", "TV (FISTA)", "linear", *config.models], rows)
