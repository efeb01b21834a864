"""Photon noise with a different light level in each image."""

import math

import torch
from spyrit.core import noise
from torch import Tensor
from torch.utils.data import get_worker_info

from spyrit_deepem.acquisition.detector import Detector
from spyrit_deepem.operators.base import clamp_round_off


class PoissonRange(noise.Poisson):
    r"""Poisson-Gaussian noise, with :math:`\alpha` drawn for each index of the first axis.

    .. math:: y = g \, \mathrm{Poisson}(\alpha z) + \mathcal{N}(\mu, \sigma^2)

    Pass the instance to :class:`UnsplitCalibrate` as ``alpha``, so that each image is divided by
    its own :math:`\alpha`.

    Args:
        alpha: A number, or ``(low, high)`` for a log-uniform distribution.
        g: The gain, in counts per photon.
        mu: The dark level.
        sigma: The standard deviation of the read noise.
        seed: The seed of a private random number generator; by default, torch's global one is used.
            A ``DataLoader`` worker adds its own seed, which differs in every worker and epoch.

    Attributes:
        alpha: The most recent draw, of shape ``(B, 1, ..., 1)``; or the given number.

    Raises:
        ValueError: If ``alpha`` is not positive and finite, or ``low`` exceeds ``high``.

    Example:
        >>> noise_model = PoissonRange((2, 100), seed=0)
        >>> counts = noise_model(torch.ones(4, 1, 32))
        >>> noise_model.alpha.shape
        torch.Size([4, 1, 1])
    """

    def __init__(
        self,
        alpha: float | tuple[float, float] = (2.0, 100.0),
        g: float = 1.0,
        *,
        mu: float = 0.0,
        sigma: float = 0.0,
        seed: int | None = None,
    ) -> None:
        low, high = alpha if isinstance(alpha, tuple | list) else (alpha, alpha)
        if not 0 < low <= high < math.inf:
            raise ValueError(
                f"alpha must be a positive number or an ascending range (low, high), got {alpha}"
            )
        initial_alpha = math.sqrt(low * high) if low < high else low
        super().__init__(initial_alpha, g)
        self.alpha_range = (low, high)
        self.mu = mu
        self.sigma = sigma
        self.seed = seed
        self._generators: dict[tuple[torch.device, int], torch.Generator] = {}

    def _get_generator(self, device: torch.device) -> torch.Generator | None:
        if self.seed is None:
            return None
        worker = get_worker_info()
        seed = self.seed if worker is None else (self.seed + worker.seed) % 2**64
        if (device, seed) not in self._generators:
            self._generators[device, seed] = torch.Generator(device).manual_seed(seed)
        return self._generators[device, seed]

    def forward(self, z: Tensor) -> Tensor:
        """Draw new light levels, and noisy counts.

        Args:
            z: Noiseless, non-negative measurements of shape ``(B, ..., T)``.

        Returns:
            Counts of the same shape.
        """
        generator = self._get_generator(z.device)
        low, high = self.alpha_range
        if low < high:
            shape = [1] * max(z.ndim, 1)
            if z.ndim > 1:
                shape[0] = len(z)
            log_alpha = z.new_empty(shape)
            log_alpha.uniform_(math.log(low), math.log(high), generator=generator)
            self.alpha = log_alpha.exp()
        detector = Detector(self.g, self.mu, self.sigma)
        return detector.record(self.alpha * clamp_round_off(z), generator)
