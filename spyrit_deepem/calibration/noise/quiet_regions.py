"""An upper bound on the noise variance from the regions of the image with the least detail.

Sharp edges and fine texture have a flat spectrum, so the spectrum alone classifies them as noise.
Unlike noise, they do not cover the image evenly.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

from spyrit_deepem.acquisition.measurements import Measurements
from spyrit_deepem.solvers.cache import OperatorCache

#: The number of measurements per region, which gives its energy a relative error of a quarter.
_MEASUREMENTS_PER_REGION = 32
#: With fewer regions, the quietest one is no quieter than the whole image.
_MIN_REGION_COUNT = 8
#: The fraction of the regions that count as quiet; most images have that much background.
_QUIET_FRACTION = 0.1
#: The relative standard error of their energy, times the square root of the number of regions.
_QUIET_ENERGY_ERROR = 0.6


def _measure_quiet_energy(
    residual: Tensor, relative_noise: Tensor, cache: OperatorCache, grid_shape: tuple[int, int]
) -> Tensor:
    """Compute the ``(B, 1)`` energy of the finest detail in the quiet regions."""
    dual = cache.step.system.solve_dual(residual, relative_noise)
    pixel_energy = cache.operator.adjoint(dual).square()
    region_energy = adaptive_avg_pool2d(pixel_energy[:, None], grid_shape).flatten(1)
    rank = math.ceil(_QUIET_FRACTION * region_energy.shape[1])
    return region_energy.topk(rank, largest=False).values[:, -1:]


def _choose_grid_shape(image_shape: tuple[int, ...], region_count: int) -> tuple[int, int]:
    """Divide the image into about ``region_count`` nearly square regions."""
    height, width = image_shape
    ideal_row_count = math.sqrt(region_count * height / width)
    row_count = min(max(1, round(ideal_row_count)), region_count)
    return row_count, region_count // row_count


def _draw_white_noise(like: Tensor) -> Tensor:
    """Draw one row of normal noise with unit variance, identical at every call."""
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(like.shape[1], generator=generator, dtype=torch.float64)
    return (noise / noise.std()).to(like)


def limit_by_quiet_regions(
    residual: Tensor, noise_variance: Tensor, cache: OperatorCache
) -> Tensor:
    """Lower a noise variance to what the quiet regions of each image allow.

    Args:
        residual: ``(B, M)``: the measurements minus those of the image mean, with none missing.
        noise_variance: ``(B, 1)``: the estimate from the spectrum.
        cache: The operator.

    Returns:
        The ``(B, 1)`` variance. It is unchanged unless the operator is a Walsh or Fourier
        transform, since the adjoint of any other does not localise the detail.
    """
    operator = cache.operator
    region_count = operator.count // _MEASUREMENTS_PER_REGION
    is_transform = operator.walsh_basis is not None or operator.fourier_basis is not None
    if not is_transform or region_count < _MIN_REGION_COUNT:
        return noise_variance
    grid_shape = _choose_grid_shape(operator.shape, region_count)
    variance = noise_variance.to(residual)
    measurements = Measurements(residual, variance, torch.zeros_like(variance))
    amplitude = cache.step.fit_amplitude(measurements).prior_scale
    # An image without any contrast has an amplitude of zero, and then any filter will do.
    relative_noise = (variance / amplitude).nan_to_num(1, 1)
    # Pure noise passes through the same filter, which calibrates the quantile.
    pure_noise = variance.sqrt() * _draw_white_noise(residual)
    ratio = _measure_quiet_energy(residual, relative_noise, cache, grid_shape)
    ratio /= _measure_quiet_energy(pure_noise, relative_noise, cache, grid_shape)
    # Too low a noise variance costs more than too high a one, so one standard error is added.
    margin = math.exp(_QUIET_ENERGY_ERROR / math.sqrt(region_count))
    return noise_variance * (margin * ratio).nan_to_num(1).clamp_max(1)
