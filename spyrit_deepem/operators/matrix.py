"""Patterns given as the rows of an explicit matrix."""

from functools import cached_property

import torch
from torch import Tensor
from typing_extensions import override

from spyrit_deepem.operators.base import Patterns
from spyrit_deepem.operators.sizes import parse_integer
from spyrit_deepem.utils.precision import use_full_precision
from spyrit_deepem.utils.tensors import CachedTensor, RealArray, check_finite, to_real_tensor
from spyrit_deepem.utils.tracing import run_untraced

#: The data step diagonalises an M×M matrix, which takes minutes at this M and grows as its cube.
MAX_MATRIX_ROWS = 2**14
#: The maximum M·N: 2 GiB in float64, of which the data step needs about four copies.
MAX_MATRIX_ELEMENTS = 2**28


def check_matrix_size(row_count: int, pixel_count: int) -> None:
    """Check that an explicit matrix of patterns is within the limits of the dense solver.

    Raises:
        ValueError: If it has too many rows or elements.
    """
    if row_count > MAX_MATRIX_ROWS or row_count * pixel_count > MAX_MATRIX_ELEMENTS:
        raise ValueError(
            f"a matrix of M={row_count} patterns with N={pixel_count} pixels is too large; "
            f"the limits are M <= {MAX_MATRIX_ROWS} and M·N <= {MAX_MATRIX_ELEMENTS}"
        )


class MatrixPatterns(Patterns):
    """The rows of any real matrix, as patterns.

    The matrix is copied. Instances are immutable, and equal if their shapes and values are.

    Args:
        matrix: The patterns, of shape ``(M, N)``, each flattened in row-major order.
        shape: The image shape, with N pixels.

    Shape:
        Images are ``(..., h, w)``, measurements ``(..., M)`` and readings ``(..., 2M)``.

    Raises:
        TypeError: If ``matrix`` is not real, or a side in ``shape`` is not an integer.
        ValueError: If ``matrix`` does not match ``shape``, is not finite, or has more than 16,384
            rows or 2²⁸ elements.

    Example:
        >>> MatrixPatterns([[1, -1, 1, -1]], (2, 2)).split(torch.ones(2, 2))
        tensor([2., 2.])
    """

    def __init__(self, matrix: RealArray, shape: tuple[int, ...]) -> None:
        values = to_real_tensor(matrix, "matrix")
        self.shape = tuple(parse_integer(side, "each side in shape") for side in shape)
        if min(self.shape, default=0) < 1:
            raise ValueError(f"shape must have positive sides, got {self.shape}")
        if values.ndim != 2 or values.shape[1] != self.pixel_count or len(values) == 0:
            raise ValueError(
                f"matrix has shape {tuple(values.shape)}; expected (M, {self.pixel_count}) "
                f"for images of shape {self.shape}"
            )
        check_matrix_size(len(values), self.pixel_count)
        check_finite(values, "matrix")
        self.count = len(values)
        # Hashing a large matrix would be slow, so only __eq__ compares its values.
        self._key = (MatrixPatterns, self.shape, self.count)
        self._matrix: CachedTensor = CachedTensor(values.to("cpu", torch.float64, copy=True))

    @cached_property
    @run_untraced
    def _split_matrix(self) -> CachedTensor | None:
        """The displayed patterns; None if the matrix is non-negative, and displayed as it is."""
        matrix = self._matrix.value
        if matrix.min() >= 0:
            return None
        pattern_pairs = torch.stack([matrix, -matrix], 1).clamp_min_(0)
        return CachedTensor(pattern_pairs.flatten(0, 1))

    @cached_property
    @run_untraced
    def _support(self) -> Tensor | None:
        is_visible = self._matrix.value.any(0).view(self.shape)
        return None if is_visible.all() else is_visible

    @property
    @override
    def support(self) -> Tensor | None:
        return self._support

    def _multiply_images(self, matrix: CachedTensor, images: Tensor) -> Tensor:
        self.check_images(images)
        with use_full_precision(images):
            return images.flatten(-len(self.shape)) @ matrix.cast_like(images).T

    @override
    def measure(self, images: Tensor) -> Tensor:
        return self._multiply_images(self._matrix, images)

    @override
    def split(self, images: Tensor) -> Tensor:
        if self._split_matrix is not None:
            return self._multiply_images(self._split_matrix, images)
        values = self.measure(images)
        return torch.stack([values, torch.zeros_like(values)], -1).flatten(-2)

    @override
    def adjoint(self, values: Tensor) -> Tensor:
        with use_full_precision(values):
            return (values @ self._matrix.cast_like(values)).unflatten(-1, self.shape)

    @override
    def build_pattern_images(self) -> Tensor:
        return self._matrix.value.unflatten(-1, self.shape).clone()

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, MatrixPatterns)
            and self.shape == other.shape
            and torch.equal(self._matrix.value, other._matrix.value)
        )

    __hash__ = Patterns.__hash__

    def __repr__(self) -> str:
        shape_text = "×".join(map(str, self.shape))
        return f"MatrixPatterns({shape_text}, M={self.count})"
