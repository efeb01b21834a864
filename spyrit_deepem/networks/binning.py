"""Denoising on a coarser grid, for scans without fine detail.

In dim light, or with few patterns, the features that a large scan resolves are wider than the
receptive field of a network. Its coarse patterns are exactly a scan of the binned image, in which
those features are a few pixels wide. The networks are more accurate there, and faster.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from spyrit_deepem.acquisition.measurements import Measurements
from spyrit_deepem.operators.hadamard import HadamardPatterns
from spyrit_deepem.operators.transforms import SeparableTransform, build_cosine_matrix
from spyrit_deepem.solvers.cache import OperatorCache
from spyrit_deepem.solvers.steps import compute_wiener_gain
from spyrit_deepem.utils.precision import use_full_precision
from spyrit_deepem.utils.tensors import CachedTensor
from spyrit_deepem.utils.tracing import run_untraced

#: The receptive field covers an image of this side, so a smaller grid gains nothing.
_MIN_SIDE = 64
#: Patterns beyond the lowest third of a grid's sequencies are fine detail on that grid.
_DETAIL_SEQUENCY_DIVISOR = 3
#: The maximum number of effectively measured fine patterns per pixel of a binned grid.
DETAIL_LIMIT = 0.03


def _build_upsampling_matrix(side: int, factor: int) -> Tensor:
    """Build the ``(side·factor, side)`` map from bin means to a sum of ``side`` cosines."""
    frequencies = torch.arange(side, dtype=torch.float64)[:, None] / (2 * side)
    binning_response = frequencies.sinc() / (frequencies / factor).sinc()
    fine_cosines = build_cosine_matrix(side * factor)[:side]
    analysis_matrix = build_cosine_matrix(side) / binning_response
    return math.sqrt(factor) * fine_cosines.T @ analysis_matrix


class BinnedGrid:
    """The grid whose pixels are bins of ``factor`` × ``factor`` pixels of a scan.

    Args:
        patterns: The patterns of the scan.
        factor: The side of a bin, a power of two.

    Attributes:
        pattern_count: The number of patterns that are constant within each bin.
        detail_weights: ``(M,)``: one over this grid's pixel count for fine patterns, else zero.
    """

    def __init__(self, patterns: HadamardPatterns, factor: int) -> None:
        self.factor = factor
        height = patterns.shape[0] // factor
        width = patterns.shape[1] // factor
        self._shape = (height, width)
        rows, columns = patterns.get_sequencies()
        is_coarse = (rows < height) & (columns < width)
        self.pattern_count = int(is_coarse.sum())
        self._coarse_indices = CachedTensor(is_coarse.nonzero()[:, 0])
        self._order = (rows * width + columns)[is_coarse]
        is_fine_vertically = _DETAIL_SEQUENCY_DIVISOR * rows >= height
        is_fine_horizontally = _DETAIL_SEQUENCY_DIVISOR * columns >= width
        is_fine = is_fine_vertically | is_fine_horizontally
        self.detail_weights = CachedTensor(is_fine / (height * width))

    @cached_property
    @run_untraced
    def cache(self) -> OperatorCache:
        """The patterns that are constant within each bin, as an operator on this grid."""
        return OperatorCache(HadamardPatterns(self._shape, order=self._order))

    @cached_property
    @run_untraced
    def _upsampling(self) -> SeparableTransform:
        matrices = [_build_upsampling_matrix(side, self.factor) for side in self._shape]
        return SeparableTransform(*matrices)

    def bin_measurements(self, measurements: Measurements) -> Measurements:
        """Return the measurements of the image of the bin means."""
        indices = self._coarse_indices.cast_like(measurements.values)
        bin_area = self.factor**2
        variance = measurements.variance
        if not measurements.is_pooled:
            variance = variance[:, indices]
        values = measurements.values[:, indices]
        return replace(measurements, values=values / bin_area, variance=variance / bin_area**2)

    def upsample_smoothly(self, images: Tensor) -> Tensor:
        """Return band-limited images on the full grid whose bin means are ``images``."""
        with use_full_precision(images):
            return self._upsampling(images)

    def upsample_bilinearly(self, images: Tensor) -> Tensor:
        """Return images on the full grid that are positive wherever ``images`` is."""
        return interpolate(images[:, None], scale_factor=self.factor, mode="bilinear")[:, 0]


def build_binned_grids(cache: OperatorCache) -> list[BinnedGrid]:
    """Build the grids on which the operator's scans may be denoised, the finest first."""
    patterns = cache.operator
    if not isinstance(patterns, HadamardPatterns):
        return []
    level_count = (min(patterns.shape) // _MIN_SIDE).bit_length()
    grids = [BinnedGrid(patterns, 2**level) for level in range(1, level_count)]
    return [grid for grid in grids if grid.pattern_count > 0]


@torch.no_grad()
def select_grid_levels(
    measurements: Measurements,
    cache: OperatorCache,
    grids: Sequence[BinnedGrid],
    detail_limit: Tensor,
) -> Tensor:
    """Select for each scan the coarsest grid on which it has little fine detail.

    Each fine pattern counts by the fraction of it that the linear step keeps.

    Args:
        measurements: The measurements, with their fitted amplitude.
        cache: The operator.
        grids: Its binned grids, the finest first.
        detail_limit: The maximum of that count per pixel of a grid.

    Returns:
        ``(B,)``: 0 for the full grid, and otherwise the index in ``grids`` plus 1.
    """
    prior_variance = cache.step.system.get_diagonal(measurements.values) * measurements.prior_scale
    gains = compute_wiener_gain(prior_variance, measurements.variance)
    weighted_gains = (gains * grid.detail_weights.cast_like(gains) for grid in grids)
    details = torch.stack([grid_gains.sum(1) for grid_gains in weighted_gains])
    return (details < detail_limit.to(details)).sum(0)
