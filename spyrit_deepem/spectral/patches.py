"""Matched filters for square patches of any size and position, applied to measurements."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from spyrit_deepem.operators.base import Operator
from spyrit_deepem.operators.hadamard import HadamardPatterns
from spyrit_deepem.operators.transforms import get_walsh_transform
from spyrit_deepem.solvers.cache import OperatorCache
from spyrit_deepem.solvers.systems.products import gather_columns
from spyrit_deepem.utils.chunks import get_chunk_size, map_chunks
from spyrit_deepem.utils.tensors import CachedTensor, generate_fixed_signs

#: Without a Walsh basis, the noise of a filter is estimated from this many random inputs, to 6 %.
#: That suffices, since the scores only rank candidates.
_PROBE_COUNT = 128
#: Filters with less than this fraction of the largest noise variance cover no measured pixel.
_MIN_RELATIVE_VARIANCE = 1e-6
#: Offsets per patch side. The coarse search sets the time, and the fine one the detection rate.
_COARSE_OVERLAP = 2
_FINE_OVERLAP = 4


def _count_cells(operator: Operator) -> int:
    """Return the number of cells per axis that the patterns resolve: a power of two."""
    return 2 ** math.ceil(math.log2(operator.count) / 2)


def _build_windows(side: int, width: int, stride: int) -> Tensor:
    """Return, as rows, the indicators of intervals that cover an axis of length ``side``."""
    width = min(width, side)
    starts = torch.arange(0, side - width + stride, stride).clamp_max(side - width)
    offsets = torch.arange(side) - starts[:, None]
    return ((offsets >= 0) & (offsets < width)).double()


class _AdjointGrid:
    """Maps measurements to their adjoint image, without the response to a flat image."""

    def __init__(self, operator: Operator) -> None:
        self._operator = operator
        self.shape = (operator.pixel_count // operator.shape[-1], operator.shape[-1])

    def __call__(self, values: Tensor) -> Tensor:
        contrast = remove_direction(values, self._operator.get_flat_response(values))
        return self._operator.adjoint(contrast).reshape(-1, *self.shape)

    def convert_windows(self, windows: Tensor, axis: int) -> Tensor:
        """Express windows of pixels along ``axis`` in the coordinates of this grid."""
        return windows


class _WalshGrid:
    """Maps Hadamard measurements to their lowest sequencies, which needs no inverse transform."""

    def __init__(self, basis: HadamardPatterns) -> None:
        height, width = (min(side, _count_cells(basis)) for side in basis.shape)
        self.shape = (height, width)
        transform = get_walsh_transform(basis.shape)
        self._functions = (transform.rows.value[:height], transform.columns.value[:width])
        # Measurements are numbered from 1, so that 0 marks an unmeasured coefficient.
        numbers = basis.scatter_coefficients(torch.arange(1, basis.count + 1))[:height, :width]
        self.mask = (numbers > 0).double()
        self.mask[0, 0] = 0
        self._flat_mask = CachedTensor(self.mask.flatten())
        self._indices = CachedTensor((numbers - 1).clamp_min(0).flatten())

    def __call__(self, values: Tensor) -> Tensor:
        coefficients = gather_columns(values, self._indices).mul_(self._flat_mask.cast_like(values))
        return coefficients.view(-1, *self.shape)

    def convert_windows(self, windows: Tensor, axis: int) -> Tensor:
        """Express windows of pixels along ``axis`` in the coordinates of this grid."""
        return windows @ self._functions[axis].T


@dataclass(frozen=True)
class _Scale:
    """The windows of one patch size, in pixels and in the coordinates of the grid."""

    row_windows: Tensor
    column_windows: Tensor
    row_filters: CachedTensor
    column_filters: CachedTensor

    @property
    def patch_count(self) -> int:
        return len(self.row_windows) * len(self.column_windows)


class PatchFilters:
    """The correlations of measurements with those of square patches.

    Args:
        operator: The measurement operator. Leading image axes are stacked vertically.
        sizes: The sides of the patches, in cells. A cell is the finest detail that M patterns
            resolve, so smaller patches would only add false alarms.
        overlap: The number of offsets per side of a patch.

    Attributes:
        count: P, the number of patches.
    """

    def __init__(self, operator: Operator, sizes: Sequence[int], overlap: int) -> None:
        self._operator = operator
        self._grid: _AdjointGrid | _WalshGrid = _AdjointGrid(operator)
        if isinstance(operator, HadamardPatterns):
            self._grid = _WalshGrid(operator)
        sides = (operator.pixel_count // operator.shape[-1], operator.shape[-1])
        cells = [max(1, round(side / _count_cells(operator))) for side in sides]
        self._scales = []
        for size in sizes:
            stride = max(1, size // overlap)
            rows = _build_windows(sides[0], size * cells[0], stride * cells[0])
            columns = _build_windows(sides[1], size * cells[1], stride * cells[1])
            row_filters = CachedTensor(self._grid.convert_windows(rows, 0))
            column_filters = CachedTensor(self._grid.convert_windows(columns, 1))
            self._scales.append(_Scale(rows, columns, row_filters, column_filters))
        self.count = sum(scale.patch_count for scale in self._scales)
        self._weights: CachedTensor | None = None

    def _compute_noise_variances(self, like: Tensor) -> Tensor:
        if isinstance(self._grid, _WalshGrid):
            variances = []
            for scale in self._scales:
                row_variances = scale.row_filters.value.square() @ self._grid.mask
                variances.append(scale.column_filters.value.square() @ row_variances.T)
            return torch.cat([variance.flatten() for variance in variances])
        probes = generate_fixed_signs((_PROBE_COUNT, self._operator.count), like)
        return self._correlate_patches(probes).square().mean(0)

    def _correlate_chunk(self, values: Tensor) -> Tensor:
        # These layouts make each step one large matrix product, which is three times as fast.
        grid = self._grid(values)
        sums = []
        for scale in self._scales:
            column_sums = scale.column_filters.cast_like(grid) @ grid.flatten(0, 1).T
            column_sums = column_sums.unflatten(1, grid.shape[:2])
            row_filters = scale.row_filters.cast_like(grid).expand(len(column_sums), -1, -1)
            sums.append(row_filters.bmm(column_sums.mT).flatten(0, 1))
        return torch.cat(sums).T

    def _correlate_patches(self, values: Tensor) -> Tensor:
        chunk_size = get_chunk_size(math.prod(self._grid.shape), values)
        return map_chunks(lambda rows: self._correlate_chunk(values[rows]), len(values), chunk_size)

    def compute_scores(self, values: Tensor) -> Tensor:
        """Map ``(B, M)`` measurements to ``(B, P)`` scores; white noise keeps its variance."""
        # A matrix-free operator may run on one device only, which the first input reveals.
        if self._weights is None:
            variances = self._compute_noise_variances(values)
            is_measured = variances > _MIN_RELATIVE_VARIANCE * variances.max()
            self._weights = CachedTensor(variances.rsqrt().where(is_measured, 0))
        return self._correlate_patches(values).mul_(self._weights.cast_like(values))

    def cover_patches(self, is_selected: Tensor) -> Tensor:
        """Map a ``(B, P)`` selection of patches to the boolean images of their unions."""
        parts = is_selected.float().split([scale.patch_count for scale in self._scales], 1)
        counts = []
        for scale, part in zip(self._scales, parts, strict=True):
            selection = part.unflatten(1, (len(scale.column_windows), -1)).mT
            counts.append(scale.row_windows.T.to(part) @ selection @ scale.column_windows.to(part))
        return (sum(counts[1:], counts[0]) > 0).view(-1, *self._operator.shape)


def remove_direction(values: Tensor, direction: Tensor) -> Tensor:
    """Project ``direction`` ``(1, M)``, which may be zero, out of each row of ``values``."""
    unit = normalize(direction)
    return values - (values @ unit.T) * unit


def _list_octaves(operator: Operator) -> list[int]:
    """Return the powers of two from 2 cells to half of the image."""
    cell_count = min(max(operator.shape), _count_cells(operator))
    return [2**power for power in range(1, max(2, cell_count.bit_length() - 1))]


def build_coarse_filters(cache: OperatorCache) -> PatchFilters:
    """Build one patch size per octave, overlapping by half, to search a whole cube."""
    return PatchFilters(cache.operator, _list_octaves(cache.operator), _COARSE_OVERLAP)


def build_fine_filters(cache: OperatorCache) -> PatchFilters:
    """Build two patch sizes per octave, overlapping by three quarters, to refine candidates."""
    octaves = _list_octaves(cache.operator)
    intermediate_sizes = [size + size // 2 for size in octaves]
    return PatchFilters(cache.operator, octaves + intermediate_sizes, _FINE_OVERLAP)
