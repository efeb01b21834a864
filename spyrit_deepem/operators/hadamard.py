"""Split Hadamard patterns, applied by separable transforms instead of a matrix."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor
from typing_extensions import override

from spyrit_deepem.operators.base import Patterns
from spyrit_deepem.operators.orders import Order, resolve_order
from spyrit_deepem.operators.sizes import parse_integer, parse_size
from spyrit_deepem.operators.transforms import Shape, get_walsh_transform
from spyrit_deepem.utils.precision import use_full_precision
from spyrit_deepem.utils.tensors import CachedTensor
from spyrit_deepem.utils.tracing import run_untraced

#: The leading indices in a ``repr``; these suffice to distinguish the named orders.
_REPR_INDEX_COUNT = 6


def parse_image_shape(size: int | Sequence[int]) -> Shape:
    """Convert a side, or a pair of sides, to the ``(height, width)`` of Hadamard patterns.

    Raises:
        TypeError: If a side is not an integer.
        ValueError: If a side is too large, or not a power of two.
    """
    shape = parse_size(size)
    if any(side.bit_count() != 1 for side in shape):
        raise ValueError(f"size must be a power of two for Hadamard patterns, got {size}")
    return shape


class HadamardPatterns(Patterns):
    r"""The first ``count`` 2-D Walsh functions (±1, unnormalised) of an order.

    With the sequency-ordered Walsh matrices :math:`W_h` and :math:`W_w`, the pattern with index
    ``row * width + column`` measures :math:`(W_h f W_w^\top)_{\text{row}, \text{column}}`.
    Instances are immutable, and equal if their shapes and indices are.

    Args:
        size: The image side, or ``(height, width)``; powers of two.
        count: M, the number of patterns. By default, all that ``order`` lists.
        order: ``"variance"``, ``"square"``, ``"raster"``, ``"sylvester"``, ``"zigzag"``,
            ``"cake_cutting"``, a score map of the image's shape (largest first), or a list of
            indices.

    Shape:
        Images are ``(..., h, w)``, measurements ``(..., M)`` and readings ``(..., 2M)``.

    Raises:
        TypeError: If ``size`` or ``count`` is not an integer.
        ValueError: If a side is not a power of two, ``order`` is invalid, or it lists fewer than
            ``count`` patterns.

    Example:
        >>> HadamardPatterns(8, 6, order="zigzag").indices
        tensor([ 0,  1,  8, 16,  9,  2])
        >>> HadamardPatterns(8, 2).split(torch.ones(8, 8))
        tensor([64.,  0., 32., 32.])
    """

    shape: Shape
    has_redundant_sums = True

    def __init__(
        self, size: int | Sequence[int], count: int | None = None, order: Order = "variance"
    ) -> None:
        self.shape = parse_image_shape(size)
        ordered_indices = resolve_order(order, self.shape)
        self.count = len(ordered_indices) if count is None else parse_integer(count, "count")
        if not 1 <= self.count <= self.pixel_count:
            raise ValueError(
                f"count M={self.count} must be from 1 to N={self.pixel_count} "
                f"for a {self.shape[0]}×{self.shape[1]} image"
            )
        if self.count > len(ordered_indices):
            raise ValueError(f"count is M={self.count}, but order lists {len(ordered_indices)}")
        indices = ordered_indices[: self.count].clone()
        is_constant = indices == 0
        self.dc_index = int(is_constant.nonzero()) if is_constant.any() else None
        self._indices: CachedTensor = CachedTensor(indices)
        self._flat_response = CachedTensor(self.pixel_count * is_constant.double()[None])
        self._key = (HadamardPatterns, self.shape, indices.numpy().tobytes())

    @property
    def indices(self) -> Tensor:
        """The M indices ``row * width + column`` of the patterns, in acquisition order."""
        return self._indices.value.clone()

    @cached_property
    @run_untraced
    def unmeasured_indices(self) -> Tensor:
        """The indices of the other N - M Walsh functions, in ascending order."""
        is_measured = self.scatter_coefficients(torch.ones(self.count, dtype=torch.bool))
        return (~is_measured).flatten().nonzero()[:, 0]

    def get_sequencies(self) -> tuple[Tensor, Tensor]:
        """Return the number of vertical and of horizontal sign changes of each pattern."""
        return self._indices.value // self.shape[1], self._indices.value % self.shape[1]

    def gather_coefficients(self, coefficients: Tensor) -> Tensor:
        """Select the measured entries of coefficients ``(..., h, w)``, as ``(..., M)``."""
        flat_coefficients = coefficients.flatten(-2)
        batch_shape = flat_coefficients.shape[:-1]
        indices = self._indices.cast_like(flat_coefficients).expand(*batch_shape, -1)
        return flat_coefficients.gather(-1, indices)

    def scatter_coefficients(self, values: Tensor) -> Tensor:
        """Write ``(..., M)`` values into a zero grid of coefficients ``(..., h, w)``."""
        batch_shape = values.shape[:-1]
        grid = values.new_zeros((*batch_shape, self.pixel_count))
        indices = self._indices.cast_like(values).expand(values.shape)
        grid.scatter_(-1, indices, values)
        return grid.view(*batch_shape, *self.shape)

    def _transform_images(self, images: Tensor) -> Tensor:
        self.check_images(images)
        with use_full_precision(images):
            return get_walsh_transform(self.shape)(images)

    @override
    def measure(self, images: Tensor) -> Tensor:
        return self.gather_coefficients(self._transform_images(images))

    @override
    def adjoint(self, values: Tensor) -> Tensor:
        with use_full_precision(values):
            return get_walsh_transform(self.shape).transpose(self.scatter_coefficients(values))

    def pseudo_inverse(self, values: Tensor) -> Tensor:
        r"""Compute :math:`H^\top m / N`, the inverse transform with unmeasured coefficients at 0.

        Args:
            values: The measurements :math:`m`, of shape ``(..., M)``.

        Returns:
            Images of shape ``(..., h, w)``.
        """
        return self.adjoint(values / self.pixel_count)

    @override
    def get_flat_response(self, like: Tensor) -> Tensor:
        return self._flat_response.cast_like(like)

    @override
    def build_pattern_images(self) -> Tensor:
        transform = get_walsh_transform(self.shape)
        rows, columns = self.get_sequencies()
        return transform.rows.value[rows, :, None] * transform.columns.value[columns, None, :]

    @override
    def split(self, images: Tensor) -> Tensor:
        coefficients = self._transform_images(images)
        half_flux = coefficients[..., 0, :1] / 2
        half_values = self.gather_coefficients(coefficients) / 2
        return torch.stack([half_flux + half_values, half_flux - half_values], -1).flatten(-2)

    @cached_property
    @run_untraced
    def _inverse_weights(self) -> tuple[CachedTensor, CachedTensor]:
        """Grids of ``1/N`` without the mean: for all coefficients, and for the measured ones."""
        weights = torch.full(self.shape, 1 / self.pixel_count)
        weights[0, 0] = 0
        measured_weights = self.scatter_coefficients(self.gather_coefficients(weights))
        return CachedTensor(weights), CachedTensor(measured_weights)

    def attenuate_coefficients(self, images: Tensor, fractions: Tensor) -> Tensor:
        """Remove the mean of ``(B, h, w)`` images, and a fraction of each measured coefficient.

        Args:
            images: The images.
            fractions: The fractions to remove, of shape ``(B, 1)`` or ``(B, M)``.

        Returns:
            Zero-mean images of shape ``(B, h, w)``.
        """
        weights, measured_weights = (grid.cast_like(images) for grid in self._inverse_weights)
        if fractions.shape[1] == 1:
            fraction_grid = fractions[:, None]
        else:
            fraction_grid = self.scatter_coefficients(fractions)
        gains = weights.addcmul(measured_weights, fraction_grid, value=-1)
        transform = get_walsh_transform(self.shape)
        with use_full_precision(images):
            return transform.transpose(transform(images) * gains)

    def apply_split_adjoint(self, readings: Tensor) -> Tensor:
        """Apply the transpose of :meth:`split` to ``(..., 2M)`` readings."""
        differences = readings[..., 0::2] - readings[..., 1::2]
        return self.adjoint(differences / 2) + readings.sum(-1)[..., None, None] / 2

    @property
    def split_squared_norm(self) -> float:
        """The squared spectral norm of :meth:`split`, which a flat image attains."""
        # The constant pattern is all in one half, so it contributes twice as much as the others.
        weighted_count = self.count if self.dc_index is None else self.count + 1
        return self.pixel_count * weighted_count / 2

    def solve_split_least_squares(self, readings: Tensor, damping: Tensor | float = 0.0) -> Tensor:
        r"""Compute :math:`(A^\top A + \lambda)^{-1} A^\top y` for the split operator :math:`A`.

        The solution has a closed form, because :math:`A^\top A` is diagonal in the Walsh basis.

        Args:
            readings: :math:`y`, of shape ``(..., 2M)``.
            damping: :math:`\lambda`, a scalar or a tensor of shape ``(..., 1)``.

        Returns:
            Images of shape ``(..., h, w)``.
        """
        differences = readings[..., 0::2] - readings[..., 1::2]
        flux = readings.sum(-1, keepdim=True)
        if self.dc_index is not None:
            flux = flux + differences[..., self.dc_index, None]
            is_constant = self.get_flat_response(readings)[0] != 0
            differences = differences * ~is_constant
        mean = flux / (2 * (self.split_squared_norm + damping))
        return self.adjoint(differences / (self.pixel_count + 2 * damping)) + mean[..., None]

    @override
    def on_grid(self, size: int | Sequence[int]) -> "HadamardPatterns":
        """Return the same patterns on a finer grid, where each keeps its sequencies.

        Args:
            size: The side of the finer grid, or ``(height, width)``.

        Returns:
            Patterns with the same count and order.

        Raises:
            ValueError: If ``size`` is smaller than :attr:`shape`, or not a power of two.
        """
        shape = parse_image_shape(size)
        if shape[0] < self.shape[0] or shape[1] < self.shape[1]:
            raise ValueError(f"size {shape} is coarser than the scan's shape {self.shape}")
        rows, columns = self.get_sequencies()
        return HadamardPatterns(shape, order=rows * shape[1] + columns)

    def __repr__(self) -> str:
        height, width = self.shape
        leading_indices = self._indices.value[:_REPR_INDEX_COUNT].tolist()
        first_indices = ", ".join(map(str, leading_indices))
        return f"HadamardPatterns({height}×{width}, M={self.count}, from {first_indices})"
