"""Walsh and DCT coefficients sorted by symmetry, which makes ``T = W Cᵀ`` block-diagonal."""

from functools import cached_property

import torch
from torch import Tensor

from spyrit_deepem.operators.hadamard import HadamardPatterns
from spyrit_deepem.operators.transforms import (
    SeparableTransform,
    get_cosine_to_walsh_transform,
    get_cosine_transform,
)
from spyrit_deepem.utils.tracing import run_untraced

#: Splitting a smaller block costs more in copies than it saves in multiplications.
_MIN_BLOCK_SIZE = 128


def group_by_symmetry(patterns: HadamardPatterns) -> list[Tensor]:
    """Split the measurement indices into groups that a stationary prior leaves uncorrelated."""
    # The lowest set bit of a sequency identifies its symmetry.
    row_bits, column_bits = (sequency & -sequency for sequency in patterns.get_sequencies())
    labels, indices = (row_bits * 2 * patterns.shape[1] + column_bits).sort(stable=True)
    _, group_sizes = labels.unique_consecutive(return_counts=True)
    return list(indices.split(group_sizes.tolist()))


def reverse_frequencies(side: int) -> Tensor:
    """List ``-k`` modulo ``side`` for each frequency ``k``, which has the same symmetry."""
    return -torch.arange(side) % side


def _split_frequencies(side: int) -> list[Tensor]:
    """List the odd frequencies, then twice the odd ones, and so on, and then the remainder."""
    groups = []
    remainder = torch.arange(side)
    while len(remainder) > _MIN_BLOCK_SIZE:
        groups.append(remainder[1::2])
        remainder = remainder[0::2]
    return [*groups, remainder]


class _SortedAxis:
    """The blocks of ``T`` on one axis, without the octaves that no pattern reaches.

    Attributes:
        frequencies: The DCT frequencies, in sorted order.
        blocks: The diagonal blocks of ``T``.
        sequency_count: The total number of rows of the blocks.
        pattern_indices: The row of each pattern.
    """

    def __init__(self, matrix: Tensor, sequencies: Tensor, is_reversed: int) -> None:
        if is_reversed:
            matrix = matrix[:, reverse_frequencies(len(matrix))]
        frequency_groups = _split_frequencies(len(matrix))
        self.frequencies = torch.cat(frequency_groups)
        max_sequency = int(sequencies.max())
        self.sequency_count = 1 << max_sequency.bit_length()
        sequency_groups = [group[group < self.sequency_count] for group in frequency_groups]
        pairs = zip(sequency_groups, frequency_groups, strict=True)
        self.blocks = [matrix[rows][:, columns] for rows, columns in pairs]
        self.pattern_indices = torch.cat(sequency_groups).argsort()[sequencies]


class SortedWalshTransform:
    """Maps between Hadamard measurements, a sorted grid of DCT coefficients, and the image.

    Args:
        patterns: The measured Walsh functions.
        reversed_axes: For each axis, 1 to index its DCT by :func:`reverse_frequencies`, else 0.
    """

    def __init__(self, patterns: HadamardPatterns, reversed_axes: tuple[int, ...] = (0, 0)) -> None:
        self._shape = patterns.shape
        transform = get_cosine_to_walsh_transform(patterns.shape)
        row_sequencies, column_sequencies = patterns.get_sequencies()
        rows = _SortedAxis(transform.rows.value, row_sequencies, reversed_axes[0])
        columns = _SortedAxis(transform.columns.value, column_sequencies, reversed_axes[1])
        self._row_frequencies = rows.frequencies
        self._column_frequencies = columns.frequencies
        self._transform = SeparableTransform(rows.blocks, columns.blocks)
        indices = rows.pattern_indices * columns.sequency_count + columns.pattern_indices
        grid_shape = (rows.sequency_count, columns.sequency_count)
        self._selection = HadamardPatterns(grid_shape, order=indices)

    @cached_property
    @run_untraced
    def _cosine(self) -> SeparableTransform:
        cosine = get_cosine_transform(self._shape)
        return SeparableTransform(
            cosine.rows.value[self._row_frequencies], cosine.columns.value[self._column_frequencies]
        )

    def sort_spectrum(self, spectrum: Tensor) -> Tensor:
        """Convert an ``(h, w)`` grid of DCT coefficients to the sorted order."""
        return spectrum[self._row_frequencies][:, self._column_frequencies]

    def apply_adjoint(self, values: Tensor) -> Tensor:
        """Compute the sorted DCT of ``Hᵀ m`` for ``(B, M)`` measurements."""
        return self._transform.transpose(self._selection.scatter_coefficients(values))

    def measure(self, coefficients: Tensor) -> Tensor:
        """Compute the measurements of the images with these sorted DCT coefficients."""
        return self._selection.gather_coefficients(self._transform(coefficients))

    def compute_image(self, coefficients: Tensor) -> Tensor:
        """Compute the images with these sorted DCT coefficients."""
        return self._cosine.transpose(coefficients)
