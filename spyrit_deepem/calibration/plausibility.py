"""What the Gaussian prior ignores about images: light is non-negative, and gradients are sparse.

Without redundant readings, a fault and an unusual scene can have the same evidence. These two
properties of the linear image tell them apart.
"""

from functools import cached_property

import torch
from torch import Tensor

from spyrit_deepem.acquisition.measurements import Measurements
from spyrit_deepem.solvers.cache import OperatorCache
from spyrit_deepem.utils.tensors import reshape_to_broadcast

#: The ringing of point sources and sharp edges on black stays below this negativity.
MAX_NEGATIVITY = 0.2
#: Contrast counts once it has this multiple of the energy at which the strongest pattern shows it.
_MIN_CONTRAST_ENERGY = 30
#: A noise variance below this fraction of the median prior variance is round-off.
_MIN_RELATIVE_NOISE = 1e-4
#: The weight of the unmeasured over the measured energy, in the negativity that ringing causes.
_RINGING_WEIGHT = 3
#: Ripples below this fraction of the root mean square gradient do not count.
_MIN_RELATIVE_RIPPLE = 0.02


def _compute_prior_energies(cache: OperatorCache) -> tuple[float, float]:
    """Compute the factor on the negativity that unmeasured detail explains, and the prior's energy."""
    values = torch.zeros(1, cache.operator.count)
    variance = _MIN_RELATIVE_NOISE * cache.step.get_bands(values).variances.value[:, :1].float()
    probe, image, _ = cache.step.simulate_probe(Measurements(values, variance, values[:, :1]))
    error = cache.operator.select_visible_pixels(probe - image)
    return 1 + _RINGING_WEIGHT * float(error.var() / image.var()), float(
        cache.step.prior.spectrum.sum()
    )


class LinearImages:
    """The exact data step for B scans, with one noise variance each.

    Args:
        measurements: The measurements.
        cache: Their operator.

    Attributes:
        detail: ``(B, M)``: the values minus those of the image mean.
        mean: ``(B, 1)``: the image means.
        relative_noise: ``(B, 1)``: the noise variance, in units of the prior.
    """

    def __init__(self, measurements: Measurements, cache: OperatorCache) -> None:
        self._cache = cache
        self.mean = measurements.mean
        flat_values = measurements.mean * cache.operator.get_flat_response(measurements.values)
        self.detail = (measurements.values - flat_values).where(
            measurements.variance < torch.inf, 0
        )
        bands = cache.step.get_bands(self.detail)
        self._variances = bands.variances.cast_like(self.detail)
        self._noise_variance = measurements.mean_variance
        amplitude = bands.fit(bands.sum_groups(self.detail.square()), self._noise_variance)
        floor = _MIN_RELATIVE_NOISE * self._variances[:, :1]
        self.relative_noise = (self._noise_variance / amplitude).maximum(floor)

    @cached_property
    def contrast(self) -> Tensor:
        """``(B, *shape)``: the images minus their means."""
        system = self._cache.step.system
        return system.compute_image(system.solve(self.detail, self.relative_noise))

    def reconstruct_values(self, values: Tensor, row: int = 0) -> Tensor:
        """Apply the step of one ``row`` to ``(C, M)`` other values."""
        system = self._cache.step.system
        return system.compute_image(
            system.solve(values, self.relative_noise[row].expand(len(values), 1))
        )

    def compute_negativity(self, contrast: Tensor, mean: Tensor | None = None) -> Tensor:
        """Compute the ``(B,)`` energy of the negative pixels, relative to that of the contrast."""
        operator = self._cache.operator
        mean = self.mean if mean is None else mean
        images = contrast + reshape_to_broadcast(mean, operator.shape)
        negative_energy = operator.select_visible_pixels(images).clamp_max(0).square().sum(1)
        ringing_factor, total_variance = self._cache.get_or_build(_compute_prior_energies)
        prior_energy = total_variance / self._variances[0, -1]
        noise_energy = _MIN_CONTRAST_ENERGY * prior_energy * self._noise_variance[:, 0]
        total_energy = contrast.square().flatten(1).sum(1) + noise_energy
        return negative_energy / (
            ringing_factor * total_energy + torch.finfo(total_energy.dtype).tiny
        )


def compute_roughness(images: Tensor) -> Tensor:
    """Compute the ``(C,)`` negative log density of the gradients, less that of the first image.

    The density has heavy tails, so that edges and points cost little, and ripples cost much.
    """
    gradients = torch.cat([images.diff(dim=axis).flatten(1) for axis in (-2, -1)], 1).square()
    # The scale is that of the flattest image, where the faintest ripples show.
    flat_level = gradients.kthvalue(1 + gradients.shape[1] // 3).values.amin()
    scale = (
        flat_level + _MIN_RELATIVE_RIPPLE**2 * gradients[:1].mean() + torch.finfo(images.dtype).tiny
    )
    costs = (gradients / scale).log1p().sum(1) / 2
    return costs - costs[0]
