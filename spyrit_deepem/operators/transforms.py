"""Separable 2-D transforms, each applied as two small matrix products."""

import math
from collections.abc import Sequence
from functools import lru_cache

import torch
from scipy.linalg import hadamard
from torch import Tensor

from spyrit_deepem.utils.tensors import CachedTensor
from spyrit_deepem.utils.tracing import run_untraced

#: ``(height, width)``.
Shape = tuple[int, int]
#: Entries of a product of two bases below this are the round-off of an exact zero.
_ZERO_TOLERANCE = 1e-9
#: Up to this size, one product with all zeros is faster than a product per block.
_MAX_DENSE_ELEMENTS = 128 * 128


def multiply_from_left(matrix: Tensor, grids: Tensor) -> Tensor:
    """Compute ``matrix @ grids``, without the copies of a broadcast product for one batch axis."""
    if grids.ndim == 3:
        return matrix.expand(len(grids), -1, -1).bmm(grids)
    return matrix @ grids


def zero_round_off(matrix: Tensor) -> Tensor:
    """Restore the exact zeros of a product of bases; their round-off causes slow denormals."""
    return matrix.where(matrix.abs() > _ZERO_TOLERANCE, 0)


class _BlockDiagonalMatrix:
    """A matrix given by its diagonal blocks.

    On an accelerator it is applied whole, because a call per block costs more than the zeros do.
    """

    def __init__(self, blocks: Sequence[Tensor]) -> None:
        self.dense = CachedTensor(torch.block_diag(*blocks) if len(blocks) > 1 else blocks[0])
        is_split = len(blocks) > 1 and self.dense.value.numel() > _MAX_DENSE_ELEMENTS
        self._blocks = [CachedTensor(block) for block in blocks] if is_split else []
        self._heights = [block.shape[0] for block in blocks]
        self._widths = [block.shape[1] for block in blocks]

    def apply_left(self, grids: Tensor) -> Tensor:
        """Compute ``matrix @ grids``."""
        if not (self._blocks and grids.is_cpu):
            return multiply_from_left(self.dense.cast_like(grids), grids)
        pairs = zip(self._blocks, grids.split(self._widths, -2), strict=True)
        products = [multiply_from_left(block.cast_like(part), part) for block, part in pairs]
        return torch.cat(products, -2)

    def apply_right(self, grids: Tensor) -> Tensor:
        """Compute ``grids @ matrix``."""
        if not (self._blocks and grids.is_cpu):
            return grids @ self.dense.cast_like(grids)
        pairs = zip(self._blocks, grids.split(self._heights, -1), strict=True)
        return torch.cat([part @ block.cast_like(part) for block, part in pairs], -1)


class SeparableTransform:
    r"""The map :math:`X \mapsto A X B^\top` on the last two axes, and its transpose.

    Args:
        rows: :math:`A`, or the list of its diagonal blocks.
        columns: :math:`B`, or the list of its diagonal blocks.

    Attributes:
        rows: :math:`A` as one matrix.
        columns: :math:`B` as one matrix.
    """

    def __init__(self, rows: Tensor | list[Tensor], columns: Tensor | list[Tensor]) -> None:
        row_blocks = [rows] if isinstance(rows, Tensor) else rows
        column_blocks = [columns] if isinstance(columns, Tensor) else columns
        self._rows = _BlockDiagonalMatrix(row_blocks)
        # The transposes are stored, because a product with a transposed view is a third slower.
        self._rows_transposed = _BlockDiagonalMatrix([block.T for block in row_blocks])
        if len(row_blocks) == len(column_blocks) and all(
            map(torch.equal, row_blocks, column_blocks)
        ):
            # At the largest side, each copy of a matrix takes 48 MiB.
            self._columns = self._rows
            self._columns_transposed = self._rows_transposed
        else:
            self._columns = _BlockDiagonalMatrix(column_blocks)
            self._columns_transposed = _BlockDiagonalMatrix([block.T for block in column_blocks])
        self.rows = self._rows.dense
        self.columns = self._columns.dense

    def __call__(self, grids: Tensor) -> Tensor:
        r"""Compute :math:`A X B^\top`."""
        return self._rows.apply_left(self._columns_transposed.apply_right(grids))

    def transpose(self, grids: Tensor) -> Tensor:
        r"""Compute :math:`A^\top X B`."""
        return self._rows_transposed.apply_left(self._columns.apply_right(grids))

    def square_entries(self) -> "SeparableTransform":
        """Return the transform with squared entries, which maps variances to variances."""
        return SeparableTransform(self.rows.value.square(), self.columns.value.square())


def compute_sylvester_sequencies(side: int) -> Tensor:
    """Count the sign changes in each row of Sylvester's Hadamard matrix."""
    sequencies = torch.zeros(1, dtype=torch.long)
    while len(sequencies) < side:
        # Exactly one of the doubled rows [r, r] and [r, -r] has a sign change in its middle.
        parity = sequencies % 2
        sequencies = torch.cat([2 * sequencies + parity, 2 * sequencies + 1 - parity])
    return sequencies


def build_walsh_matrix(side: int) -> Tensor:
    """Build the ±1 Walsh functions as float64 rows, in sequency order."""
    matrix = torch.from_numpy(hadamard(side, dtype=float))
    return matrix[compute_sylvester_sequencies(side).argsort()]


def build_cosine_matrix(side: int) -> Tensor:
    """Build the orthonormal DCT-II functions as float64 rows."""
    index = torch.arange(side, dtype=torch.float64)
    angles = math.pi / side * index[:, None] * (index + 0.5)
    matrix = angles.cos() * math.sqrt(2 / side)
    matrix[0] = math.sqrt(1 / side)
    return matrix


@lru_cache(maxsize=8)
@run_untraced
def get_walsh_transform(shape: Shape) -> SeparableTransform:
    """Return the transform from an image to its unnormalised Walsh coefficients."""
    return SeparableTransform(*map(build_walsh_matrix, shape))


@lru_cache(maxsize=8)
@run_untraced
def get_cosine_transform(shape: Shape) -> SeparableTransform:
    """Return the transform from an image to its orthonormal DCT coefficients."""
    return SeparableTransform(*map(build_cosine_matrix, shape))


@lru_cache(maxsize=8)
@run_untraced
def get_cosine_to_walsh_transform(shape: Shape) -> SeparableTransform:
    r"""Return the transform from DCT to Walsh coefficients: :math:`T = W C^\top` on each axis."""
    matrices = [build_walsh_matrix(side) @ build_cosine_matrix(side).T for side in shape]
    return SeparableTransform(*map(zero_round_off, matrices))


def compute_walsh_variances(spectrum: Tensor) -> Tensor:
    """Compute the variance of each Walsh coefficient from the DCT variances ``spectrum``."""
    transform = get_cosine_to_walsh_transform((spectrum.shape[0], spectrum.shape[1]))
    return transform.rows.value**2 @ spectrum @ (transform.columns.value**2).T


def _compute_axis_factor(frequencies: Tensor) -> Tensor:
    """Model horizontal and vertical edges, which put more power near the axes and most on them."""
    return (1 + 0.7 * (frequencies == 0).double()) / (1 + frequencies) ** 0.44


def compute_natural_spectrum(shape: Shape) -> Tensor:
    """Compute the DCT variances of photographs in [0, 1].

    The five constants were fitted to STL-10's training set. The "variance" order and the shipped
    weights depend on this formula, so it must never change.
    """
    side = math.sqrt(shape[0] * shape[1])
    rows, columns = (torch.arange(length, dtype=torch.float64) * side / length for length in shape)
    squared_radius = rows[:, None] ** 2 + columns**2
    vertical = _compute_axis_factor(rows)[:, None]
    horizontal = _compute_axis_factor(columns)
    blur = torch.exp(-2 * squared_radius / side**2)
    return 28 * (side / 64) ** 2 * vertical * horizontal * blur / (1 + squared_radius) ** 0.73
