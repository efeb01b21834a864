"""One set of 1-D patterns applied to every image row, as in a light-sheet line scan."""

import torch
from torch import Tensor
from typing_extensions import override

from spyrit_deepem.operators.base import Patterns
from spyrit_deepem.operators.sizes import parse_size
from spyrit_deepem.operators.transforms import Shape


class LinePatterns(Patterns):
    r"""The operator :math:`I \otimes L`, for a matrix :math:`L` that measures one image row.

    Measurement ``row * line_patterns.count + pattern`` is that pattern applied to that row. The
    readings are ordered by row in the same way. Instances are equal if their arguments are.

    Args:
        line_patterns: The patterns :math:`L`, for images of shape ``(1, w)``.
        height: h, the number of image rows.

    Shape:
        Images are ``(..., h, w)`` and measurements ``(..., h * line_patterns.count)``.

    Raises:
        TypeError: If ``line_patterns`` is not a ``Patterns``, or ``height`` is not an integer.
        ValueError: If ``line_patterns`` is not for one row, or a side is out of range.

    Example:
        >>> from spyrit_deepem import HadamardPatterns
        >>> patterns = LinePatterns(HadamardPatterns((1, 4), 2, order="raster"), height=2)
        >>> patterns.measure(torch.tensor([[1.0, 1, 1, 1], [2, 2, 0, 0]]))
        tensor([4., 0., 4., 4.])
    """

    shape: Shape

    def __init__(self, line_patterns: Patterns, height: int) -> None:
        if not isinstance(line_patterns, Patterns):
            raise TypeError(f"line_patterns must be Patterns, got {type(line_patterns).__name__}")
        if line_patterns.shape[:-1] != (1,):
            raise ValueError(f"line_patterns has shape {line_patterns.shape}; expected (1, w)")
        self._line_patterns: Patterns = line_patterns
        self.shape = parse_size((height, line_patterns.shape[1]))
        self.count = self.shape[0] * line_patterns.count
        self._key = (LinePatterns, self.shape, line_patterns)

    @property
    @override
    def line_patterns(self) -> Patterns:
        return self._line_patterns

    @property
    @override
    def support(self) -> Tensor | None:
        line_support = self._line_patterns.support
        return None if line_support is None else line_support.expand(self.shape)

    @property
    @override
    def demodulation(self) -> Tensor:
        return self._line_patterns.demodulation

    @property
    @override
    def reading_count(self) -> int:
        return self.shape[0] * self._line_patterns.reading_count

    def _separate_rows(self, images: Tensor) -> Tensor:
        self.check_images(images)
        return images.unsqueeze(-2)

    @override
    def measure(self, images: Tensor) -> Tensor:
        return self._line_patterns.measure(self._separate_rows(images)).flatten(-2)

    @override
    def split(self, images: Tensor) -> Tensor:
        return self._line_patterns.split(self._separate_rows(images)).flatten(-2)

    @override
    def adjoint(self, values: Tensor) -> Tensor:
        row_values = values.unflatten(-1, (self.shape[0], -1))
        return self._line_patterns.adjoint(row_values).squeeze(-2)

    @override
    def get_flat_response(self, like: Tensor) -> Tensor:
        return self._line_patterns.get_flat_response(like).repeat(1, self.shape[0])

    @override
    def build_pattern_images(self) -> Tensor:
        line_matrix = self._line_patterns.build_pattern_images().flatten(1)
        blocks = [line_matrix] * self.shape[0]
        return torch.block_diag(*blocks).unflatten(1, self.shape)

    def __repr__(self) -> str:
        return f"LinePatterns({self._line_patterns!r}, height={self.shape[0]})"
