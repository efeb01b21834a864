"""The parameters of deepinv's noise models, and a generator of light levels."""

import math
from dataclasses import dataclass

import torch
from deepinv.physics import (
    GaussianNoise,
    NoiseModel,
    PoissonGaussianNoise,
    PoissonNoise,
    ZeroNoise,
)
from deepinv.physics.generator import PhysicsGenerator
from torch import Tensor
from typing_extensions import override

from spyrit_deepem.acquisition.detector import Detector
from spyrit_deepem.utils.tensors import reshape_to_broadcast

_SUPPORTED_NOISE_MODELS = (ZeroNoise, GaussianNoise, PoissonNoise, PoissonGaussianNoise)
#: The read noise of a noiseless image in a noisy batch. Its square is still a normal float32.
_NEGLIGIBLE_STD = 1e-12


def get_noise_parameter(noise_model: NoiseModel, name: str, batch_size: int) -> Tensor:
    """Return the ``gain`` or ``sigma`` of a noise model for each image; zero if it has none.

    Args:
        noise_model: The noise model.
        name: ``"gain"`` or ``"sigma"``.
        batch_size: B, the number of images.

    Returns:
        The values, of shape ``(B,)``.

    Raises:
        ValueError: If the parameter is negative, not finite, or has another batch size.
    """
    value = torch.atleast_1d(torch.as_tensor(getattr(noise_model, name, 0.0)).detach())
    if len(value) not in (1, batch_size) or value.numel() != len(value):
        raise ValueError(
            f"the noise model's {name} has shape {tuple(value.shape)}, but the batch has "
            f"{batch_size} images; a per-sample {name} must be updated for each batch"
        )
    if not (torch.compiler.is_exporting() or (value.min() >= 0 and value.max() < math.inf)):
        raise ValueError(f"the noise model's {name} must be finite and non-negative, got {value}")
    return value.flatten().expand(batch_size)


@dataclass(frozen=True)
class NoiseLevels:
    """The noise of B images: ``scale · y = gain · Poisson(A x / gain) + Normal(0, std²)``.

    Attributes:
        gain: ``(B,)``: the value of one photon; zero without Poisson noise.
        std: ``(B,)``: the standard deviation of the Gaussian noise.
        scale: ``(B,)``: the factor from ``y`` to the units of ``A x``.
        has_noise: Whether any image has noise.
        counts_photons: Whether the noise is that of light, which implies non-negative images.
    """

    gain: Tensor
    std: Tensor
    scale: Tensor
    has_noise: bool
    counts_photons: bool

    @classmethod
    def from_noise_model(cls, noise_model: NoiseModel, batch_size: int) -> "NoiseLevels":
        """Read the levels of a noise model.

        Args:
            noise_model: The noise model.
            batch_size: B, the number of images.

        Returns:
            The levels of each image.

        Raises:
            TypeError: If the noise is not zero, Gaussian, Poisson or Poisson-Gaussian.
        """
        if not isinstance(noise_model, _SUPPORTED_NOISE_MODELS):
            raise TypeError(
                "noise_model must be Gaussian, Poisson or Poisson-Gaussian, "
                f"got {type(noise_model).__name__}"
            )
        gain = get_noise_parameter(noise_model, "gain", batch_size)
        std = get_noise_parameter(noise_model, "sigma", batch_size)
        is_normalized = torch.as_tensor(getattr(noise_model, "normalize", True))
        scale = gain.masked_fill(is_normalized.to(gain.device, torch.bool), 1)
        # A traced level has no value, so only the class of the noise model is known.
        has_gain, has_std = (
            hasattr(noise_model, name) if torch.compiler.is_exporting() else bool(level.any())
            for name, level in (("gain", gain), ("sigma", std))
        )
        return cls(gain, std, scale, has_gain or has_std, has_gain)

    def convert_to_image_units(self, y: Tensor) -> Tensor:
        """Return ``scale · y`` for measurements of shape ``(B, ...)``."""
        return y * reshape_to_broadcast(self.scale.to(y), y.shape[1:])

    def build_detector(self, rows_per_image: int, like: Tensor) -> Detector[Tensor] | None:
        """Build the detector of ``scale · y``, or None if there is no noise.

        Args:
            rows_per_image: The number of consecutive rows of readings that belong to one image.
            like: A tensor with the required dtype and device.

        Returns:
            A detector with one value per row.
        """
        if not self.has_noise:
            return None
        gain, std = self.gain.to(like)[:, None], self.std.to(like)[:, None]
        std = std.masked_fill((gain == 0) & (std == 0), _NEGLIGIBLE_STD)
        return Detector(gain, torch.zeros_like(gain), std).expand_rows(rows_per_image)


class LightLevelGenerator(PhysicsGenerator):
    r"""Draw a log-uniform light level :math:`\alpha` for each image, as ``gain = 1/α``.

    Args:
        alpha_min: The smallest number of photons in a white pixel.
        alpha_max: The largest number.
        rng: The random number generator.
        device: The device of the gains.
        dtype: Their precision.

    Raises:
        ValueError: Unless ``0 < alpha_min <= alpha_max < inf``.

    Example:
        >>> LightLevelGenerator(10, 10).step(2)
        {'gain': tensor([0.1000, 0.1000])}
    """

    def __init__(
        self,
        alpha_min: float = 2.0,
        alpha_max: float = 100.0,
        rng: torch.Generator | None = None,
        device: str | torch.device = "cpu",
        dtype: torch.dtype = torch.float32,
    ) -> None:
        if not 0 < alpha_min <= alpha_max < math.inf:
            raise ValueError(
                f"expected 0 < alpha_min <= alpha_max < inf, got {alpha_min} and {alpha_max}"
            )
        # The default step is a lambda, which would prevent pickling.
        super().__init__(step=None, rng=rng, device=device, dtype=dtype)
        self.alpha_min = alpha_min
        self.alpha_max = alpha_max

    @override
    def step(
        self, batch_size: int = 1, seed: int | None = None, **kwargs: object
    ) -> dict[str, Tensor]:
        """Draw the gains of one batch.

        Args:
            batch_size: B, the number of images.
            seed: A seed for the random number generator.
            **kwargs: The arguments of other generators, which are ignored.

        Returns:
            ``{"gain": gain}``, where ``gain`` has shape ``(B,)``.
        """
        self.rng_manual_seed(seed)
        fraction = torch.rand(batch_size, generator=self.rng, **self.factory_kwargs)
        return {"gain": (self.alpha_min / self.alpha_max) ** fraction / self.alpha_min}
