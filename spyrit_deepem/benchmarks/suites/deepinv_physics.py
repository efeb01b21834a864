"""Our models on deepinv's physics, beside deepinv's own reconstructors that need no download."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import prod

import torch
from deepinv import physics
from deepinv.physics import GaussianNoise, LinearPhysics, PoissonNoise
from deepinv.physics.functional import gaussian_blur
from torch import Tensor

from spyrit_deepem.benchmarks.baselines.total_variation import reconstruct_tv, tune_tv_weight
from spyrit_deepem.benchmarks.config import BenchmarkConfig
from spyrit_deepem.benchmarks.table import Row, Table
from spyrit_deepem.deepinv import DeepEM, SplitHadamardCamera
from spyrit_deepem.metrics import psnr

#: Tuning runs TV about ten times, and so takes most of the time.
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


def _build_poisson_noise(alpha: float) -> PoissonNoise:
    return PoissonNoise(1 / alpha, clip_positive=True)


def _build_mri(shape: ImageShape) -> LinearPhysics:
    """Sample a random quarter of the columns of k-space, and the central eighth."""
    width = shape[2]
    is_central = (torch.arange(width) - width // 2).abs() < width // 16
    is_sampled = is_central | (torch.rand(width) < 0.25)
    mask = is_sampled.float().repeat(shape[1], 1)
    return physics.MRI(mask, (2, *shape[1:]), noise_model=GaussianNoise(0.02))


_BUILDERS: dict[str, Callable[[ImageShape], LinearPhysics]] = {
    "SplitHadamardCamera, M=N/4, α=10": lambda shape: SplitHadamardCamera(
        prod(shape) // 4, shape, noise_model=_build_poisson_noise(10)
    ),
    "SinglePixelCamera, xy, M=N/4, σ=0.05": lambda shape: physics.SinglePixelCamera(
        prod(shape) // 4, shape, ordering="xy", noise_model=GaussianNoise(0.05)
    ),
    "CompressedSensing, M=N/4, σ=0.02": lambda shape: physics.CompressedSensing(
        prod(shape) // 4, shape, rng=torch.Generator(), noise_model=GaussianNoise(0.02)
    ),
    "Denoising, α=10": lambda _: physics.Denoising(_build_poisson_noise(10)),
    "Inpainting, 20 % of the pixels, σ=0.02": lambda shape: physics.Inpainting(
        shape, 0.2, noise_model=GaussianNoise(0.02)
    ),
    "Inpainting, 50 % of the pixels, α=30": lambda shape: physics.Inpainting(
        shape, 0.5, noise_model=_build_poisson_noise(30)
    ),
    "Blur, Gaussian of 1.5 pixels, α=100": lambda _: physics.Blur(
        gaussian_blur(sigma=(1.5, 1.5)), "circular", noise_model=_build_poisson_noise(100)
    ),
    "Downsampling, bicubic by 2, σ=0.01": lambda shape: physics.Downsampling(
        shape, "bicubic", 2, noise_model=GaussianNoise(0.01)
    ),
    "Tomography, 20 angles, α=1000": lambda shape: physics.Tomography(
        20, shape[2], normalize=True, noise_model=_build_poisson_noise(1000)
    ),
}
PHYSICS_CASES = [PhysicsCase(name, build) for name, build in _BUILDERS.items()]
PHYSICS_CASES.append(PhysicsCase("MRI, 1/3 of the columns, σ=0.02", _build_mri, is_complex=True))


@torch.no_grad()
def _score_case(config: BenchmarkConfig, case: PhysicsCase, test_images: Tensor) -> Row:
    """Score the first channel, which is the real part of a complex image."""
    torch.manual_seed(0)
    size = test_images.shape[-1]
    operator = case.build((1, size, size)).to(config.device)
    images = case.prepare_images(test_images).to(config.device)
    tuning_images = case.prepare_images(config.load_train_images(_TUNING_IMAGE_COUNT, size))
    # Ill-conditioned operators need more iterations than a camera does.
    iteration_count = config.select_value(100, quick=2)
    weight = tune_tv_weight(
        tuning_images.to(config.device), operator, iteration_count=iteration_count
    )
    y = operator(images)
    estimates = {"A_dagger": operator.A_dagger(y)}
    estimates["TV"] = reconstruct_tv(y, operator, weight, iteration_count)
    for model in ("linear", *config.models):
        estimates[model] = DeepEM.pretrained(model, config.device)(y, operator)
    scores = {name: float(psnr(image, images)[:, 0].mean()) for name, image in estimates.items()}
    return {"physics": case.name, **scores}


def run_suite(config: BenchmarkConfig) -> Iterator[Table]:
    """Score each physics, with the TV weight tuned on training images."""
    images = config.load_test_images(config.select_size())
    cases = config.select_value(PHYSICS_CASES, quick=PHYSICS_CASES[::4])
    rows = [_score_case(config, case, images) for case in cases]
    yield Table(f"PSNR in dB on {config.describe_images(images)}", rows)
