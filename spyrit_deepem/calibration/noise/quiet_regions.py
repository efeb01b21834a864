"""Upper bounds on the noise variance, from the parts of the image that noise alone would vary.

Sharp edges, points and fine texture have a flat spectrum, so the spectrum alone classifies them as
noise. Unlike noise, they leave some regions quiet, or many pixels at one level.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

from spyrit_deepem.acquisition.measurements import Measurements
from spyrit_deepem.solvers.cache import OperatorCache
from spyrit_deepem.utils.tensors import CachedTensor

#: The number of measurements per region, which gives its energy a relative error of a quarter.
_MEASUREMENTS_PER_REGION = 32
#: With fewer regions, the quietest one is no quieter than the whole image.
_MIN_REGION_COUNT = 8
#: The fraction of the regions that count as quiet; most images have that much background.
_QUIET_FRACTION = 0.1
#: The relative standard error of their energy, times the square root of the number of regions.
_QUIET_ENERGY_ERROR = 0.6
#: About this many pixels are sorted, which gives the spread of a level a relative error of a tenth.
_MAX_PIXEL_COUNT = 1024
_LEVEL_MARGIN = 1.3
#: The plain inverse is the data step for this noise, relative to the weakest pattern's variance.
_MIN_RELATIVE_NOISE = 1e-6


def _measure_quiet_energy(images: Tensor, grid_shape: tuple[int, int]) -> Tensor:
    """Compute the ``(B, 1)`` energy in the quiet regions."""
    region_energy = adaptive_avg_pool2d(images.square()[:, None], grid_shape).flatten(1)
    rank = math.ceil(_QUIET_FRACTION * region_energy.shape[1])
    return region_energy.topk(rank, largest=False).values[:, -1:]


def _measure_level_spread(rows: Tensor) -> Tensor:
    """Compute the squared width of the densest quarter of the pixels along the last axis.

    Independent normal noise never narrows that interval below its own.
    """
    pixels = rows[..., :: rows.shape[-1] // _MAX_PIXEL_COUNT | 1].sort().values
    count = pixels.shape[-1] // 4
    return (pixels[..., count:] - pixels[..., :-count]).amin(-1).square()


def _choose_grid_shape(image_shape: tuple[int, ...], region_count: int) -> tuple[int, int]:
    """Divide the image into about ``region_count`` nearly square regions."""
    height, width = image_shape
    ideal_row_count = math.sqrt(region_count * height / width)
    row_count = min(max(1, round(ideal_row_count)), region_count)
    return row_count, region_count // row_count


def _draw_white_noise(cache: OperatorCache) -> CachedTensor:
    """Draw one row of normal noise with unit variance."""
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(1, cache.operator.count, generator=generator, dtype=torch.float64)
    return CachedTensor(noise / noise.square().mean().sqrt())


def _compare_levels(values: Tensor, cache: OperatorCache) -> Tensor:
    """Bound the ``(B, 1)`` noise variance by the plain inverse of a complete scan."""
    operator = cache.operator
    white_noise = cache.get_or_build(_draw_white_noise).cast_like(values)
    rows = torch.cat([values, white_noise])
    variances = cache.step.system.get_diagonal(values)
    images = cache.step.system.compute_image(
        cache.step.system.solve(rows, _MIN_RELATIVE_NOISE * variances.min().expand(len(rows), 1))
    )
    if operator.line_patterns is None:
        spread = _measure_level_spread(operator.select_visible_pixels(images))
        return _LEVEL_MARGIN * spread[:-1, None] / spread[-1]
    # Each line has its own noise, which grows with its light.
    spread = _measure_level_spread(images)
    weights = images[:-1].diff().square().sum(2)
    weights = weights / weights.sum(1, keepdim=True)
    return 2 * _LEVEL_MARGIN * (weights * spread[:-1]).sum(1, keepdim=True) / spread[-1].mean()


def limit_by_quiet_regions(
    residual: Tensor, noise_variance: Tensor, cache: OperatorCache
) -> Tensor:
    """Lower a noise variance to what the quiet parts of each image allow.

    Args:
        residual: ``(B, M)``: the measurements minus those of the image mean, with none missing.
        noise_variance: ``(B, 1)``: the estimate from the spectrum.
        cache: The operator.

    Returns:
        The ``(B, 1)`` variance.
    """
    operator = cache.operator
    region_count = operator.count // _MEASUREMENTS_PER_REGION
    if region_count < _MIN_REGION_COUNT or operator.is_permutation:
        return noise_variance
    variance = noise_variance.to(residual)
    if operator.count >= operator.pixel_count and operator.shape[-1] >= _MIN_REGION_COUNT:
        variance = variance.minimum(_compare_levels(residual, cache).nan_to_num(torch.inf))
    # Only the adjoint of a transform localises the detail.
    if not cache.step.system.is_nearly_diagonal:
        return variance
    measurements = Measurements(residual, variance, torch.zeros_like(variance))
    amplitude = cache.step.fit_amplitude(measurements).prior_scale
    # An image without any contrast has an amplitude of zero, and then any filter will do.
    relative_noise = (variance / amplitude).nan_to_num(1, 1).repeat(2, 1)
    # Pure noise passes through the same filter, which calibrates the quantile.
    pure_noise = variance.sqrt() * cache.get_or_build(_draw_white_noise).cast_like(residual)
    dual = cache.step.system.solve_dual(torch.cat([residual, pure_noise]), relative_noise)
    grid_shape = _choose_grid_shape(operator.shape, region_count)
    energy, noise_energy = _measure_quiet_energy(operator.adjoint(dual), grid_shape).chunk(2)
    # Too low a noise variance costs more than too high a one, so one standard error is added.
    margin = math.exp(_QUIET_ENERGY_ERROR / math.sqrt(region_count))
    return variance * (margin * energy / noise_energy).nan_to_num(1).clamp_max(1)
