"""A point scan, which measures one pixel per reading."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad
from typing_extensions import override

from spyrit_deepem.operators.base import Patterns
from spyrit_deepem.operators.matrix import check_matrix_size
from spyrit_deepem.operators.orders import Order, resolve_order
from spyrit_deepem.operators.sizes import parse_size
from spyrit_deepem.operators.transforms import Shape
from spyrit_deepem.utils.tensors import CachedTensor


class RasterPatterns(Patterns):
    """Every pixel once: a permutation matrix, applied by indexing.

    The pixels that a partial scan has not visited are missing readings.

    Args:
        size: The image side, or ``(height, width)``.
        order: The indices ``row * width + column`` of the first pixels; the others follow in
            ascending order.

    Example:
        >>> RasterPatterns((1, 3), [2]).measure(torch.tensor([[5.0, 6, 7]]))
        tensor([7., 5., 6.])
    """

    shape: Shape
    is_permutation = True

    def __init__(self, size: int | Sequence[int], order: Order = "raster") -> None:
        self.shape = parse_size(size)
        self.count = self.pixel_count
        listed_indices = resolve_order(order, self.shape)
        ranks = torch.full((self.count,), self.count)
        ranks[listed_indices] = torch.arange(len(listed_indices))
        self.indices: Tensor = ranks.argsort(stable=True)
        self._pixel_indices = CachedTensor(self.indices)
        self._reading_indices = CachedTensor(self.indices.argsort())
        self._key = (RasterPatterns, self.shape, self.indices.numpy().tobytes())

    @override
    def measure(self, images: Tensor) -> Tensor:
        self.check_images(images)
        return images.flatten(-2)[..., self._pixel_indices.cast_like(images)]

    @override
    def split(self, images: Tensor) -> Tensor:
        return pad(self.measure(images)[..., None], (0, 1)).flatten(-2)

    @override
    def adjoint(self, values: Tensor) -> Tensor:
        return values[..., self._reading_indices.cast_like(values)].unflatten(-1, self.shape)

    @override
    def build_pattern_images(self) -> Tensor:
        check_matrix_size(self.count, self.pixel_count)
        return self.adjoint(torch.eye(self.count, dtype=torch.float64))

    def __repr__(self) -> str:
        return f"RasterPatterns({self.shape[0]}×{self.shape[1]})"
