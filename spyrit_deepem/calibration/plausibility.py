"""What the Gaussian prior ignores about images: light is non-negative, and gradients are sparse.

Without redundant readings, a fault and an unusual scene can have the same evidence. These two
properties of the linear image tell them apart.
"""

from functools import cached_property

import torch
from torch import Tensor
from torch.linalg import vector_norm

from spyrit_deepem.acquisition.measurements import Measurements
from spyrit_deepem.solvers.cache import OperatorCache
from spyrit_deepem.utils.chunks import get_chunk_size, map_chunks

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


def _apply_linear_step(values: Tensor, relative_noise: Tensor, cache: OperatorCache) -> Tensor:
    """Apply the data step; for a transform, up to a factor and without any correlations."""
    system = cache.step.system
    if not system.is_nearly_diagonal:
        return system.compute_image(system.solve(values, relative_noise.expand(len(values), 1)))
    variances = system.get_diagonal(values)
    return cache.operator.adjoint(values * (variances / (variances + relative_noise)))


class _StepConstants:
    """What that step does to a typical image without noise.

    Attributes:
        gain: The factor that restores the contrast.
        ringing_factor: The factor on the negativity that the unmeasured detail explains.
        noise_energy: The energy of contrast that counts, per unit of noise variance.
        min_relative_noise: The noise, in units of the prior, below which it is round-off.
    """

    def __init__(self, cache: OperatorCache) -> None:
        operator = cache.operator
        values = torch.zeros(1, operator.count)
        variances = cache.step.get_bands(values).variances.value[0].tolist() or [1.0]
        self.min_relative_noise = _MIN_RELATIVE_NOISE * variances[0]
        self.noise_energy = (
            _MIN_CONTRAST_ENERGY * float(cache.step.prior.spectrum.sum()) / variances[-1]
        )
        noise = torch.full((1, 1), self.min_relative_noise)
        probe = cache.step.simulate_probe(Measurements(values, noise, 0 * noise))[0].detach()
        probe = probe - probe.mean()
        image = _apply_linear_step(operator.measure(probe), noise, cache).detach()
        self.gain = float((probe * image).sum() / image.square().sum().clamp_min(1e-30))
        error = operator.select_visible_pixels(probe - self.gain * image).square().sum()
        self.ringing_factor = 1 + _RINGING_WEIGHT * float(
            error / (self.gain * image).square().sum().clamp_min(1e-30)
        )


class LinearImages:
    """The linear images of B scans, with one noise variance each.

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
        self._constants = cache.get_or_build(_StepConstants)
        self._noise_variance = measurements.mean_variance
        self.mean = measurements.mean
        self.detail = cache.step.compute_flat_residual(measurements)
        if not measurements.is_pooled:
            self.detail = self.detail.where(measurements.variance < torch.inf, 0)
        amplitude = cache.step.get_bands(self.detail).fit_residual(self.detail, measurements)
        self.relative_noise = (self._noise_variance / amplitude).clamp_min(
            self._constants.min_relative_noise
        )

    def _reconstruct_rows(self, rows: slice) -> Tensor:
        detail = self._constants.gain * self.detail[rows]
        return _apply_linear_step(detail, self.relative_noise[rows], self._cache)

    @cached_property
    def contrast(self) -> Tensor:
        """``(B, *shape)``: the images minus their means."""
        return self._reconstruct_rows(slice(None))

    def reconstruct_values(self, values: Tensor, row: int = 0) -> Tensor:
        """Apply the step of one ``row`` to ``(C, M)`` other values."""
        return _apply_linear_step(
            self._constants.gain * values, self.relative_noise[row, None], self._cache
        )

    def measure_negativity(self, mean: Tensor | None = None) -> Tensor:
        """Compute the ``(B,)`` energy of the negative pixels, relative to that of the contrast.

        With a negative ``(B, 1)`` ``mean`` in place of the images' own, the images are negated.
        """
        constants, operator = self._constants, self._cache.operator

        def measure_rows(rows: slice) -> Tensor:
            pixels = operator.select_visible_pixels(self._reconstruct_rows(rows))
            energy = vector_norm(pixels, dim=1).square()
            energy += constants.noise_energy * self._noise_variance[rows, 0]
            pixels = (
                pixels + self.mean[rows]
                if mean is None
                else (pixels + mean[rows]) * mean[rows].sign()
            )
            negative_energy = vector_norm(pixels.clamp_max_(0), dim=1).square()
            return negative_energy / (
                constants.ringing_factor * energy + torch.finfo(energy.dtype).tiny
            )

        return map_chunks(
            measure_rows, len(self.mean), get_chunk_size(operator.pixel_count, self.mean)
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
