"""The inverse of ``G + s`` for a block-diagonal G, in a few batched matrix products."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from spyrit_deepem.solvers.systems.base import Eigenbasis, decompose_gram
from spyrit_deepem.solvers.systems.products import gather_columns
from spyrit_deepem.utils.tensors import CachedTensor

#: Blocks up to this size are packed into padded bins: a product per block would cost more.
_MAX_PACKED_SIZE = 320
#: The capacity of a bin, relative to the largest packed block.
_BIN_CAPACITY = 9 / 8
_PADDING_INDEX = -1


def _pack_into_bins(blocks: list[Tensor]) -> list[Tensor]:
    """Merge blocks, given largest first, into bins of about equal size, also largest first."""
    total_size = sum(len(block) for block in blocks)
    bin_capacity = int(len(blocks[0]) * _BIN_CAPACITY)
    bin_count = math.ceil(total_size / bin_capacity)
    bins = blocks[:bin_count]
    for block in blocks[bin_count:]:
        bins[-1] = torch.cat([bins[-1], block])
        bins.sort(key=len, reverse=True)
    return bins


def _group_into_stacks(blocks: list[Tensor]) -> list[list[Tensor]]:
    """Give each large block its own stack, and the bins of the small blocks a common one."""
    blocks = sorted(blocks, key=len, reverse=True)
    stacks = [[block] for block in blocks if len(block) > _MAX_PACKED_SIZE]
    small_blocks = blocks[len(stacks) :]
    if small_blocks:
        stacks.append(_pack_into_bins(small_blocks))
    return stacks


class _Stack:
    """The eigendecompositions of several blocks, padded to the size of the first."""

    def __init__(self, blocks: list[Tensor], compute_gram: Callable[[Tensor], Tensor]) -> None:
        size = len(blocks[0])
        indices = torch.full((len(blocks), size), _PADDING_INDEX)
        eigenvalues = torch.ones(len(blocks), 1, size, dtype=torch.float64)
        eigenvectors = eigenvalues.new_zeros(len(blocks), size, size)
        for layer, block in enumerate(blocks):
            block_values, block_vectors, _ = decompose_gram(compute_gram(block))
            indices[layer, : len(block)] = block
            eigenvalues[layer, 0, : len(block)] = block_values
            eigenvectors[layer, : len(block), : len(block)] = block_vectors
        self.indices = indices.flatten()
        self.eigenvalues = CachedTensor(eigenvalues)
        self._eigenvectors = CachedTensor(eigenvectors)

    def project_values(self, values: Tensor) -> Tensor:
        """Map ``(B, layers * size)`` values to ``(layers, B, size)`` coordinates."""
        eigenvectors = self._eigenvectors.cast_like(values)
        return values.view(len(values), len(eigenvectors), -1).transpose(0, 1).bmm(eigenvectors)

    def apply_inverse(self, residual: Tensor, variance: Tensor) -> Tensor:
        """Compute ``(G + s)⁻¹ r`` as ``(layers, B, size)``."""
        total_variance = self.eigenvalues.cast_like(residual) + variance
        coordinates = self.project_values(residual).div_(total_variance)
        return coordinates.bmm(self._eigenvectors.cast_like(residual).mT)


class BlockFactorization:
    """The eigendecomposition of a block-diagonal Gram matrix.

    Args:
        blocks: The measurement indices of each block.
        compute_gram: Maps measurement indices to their float64 submatrix of G.
    """

    def __init__(self, blocks: list[Tensor], compute_gram: Callable[[Tensor], Tensor]) -> None:
        self._stacks = [_Stack(stack, compute_gram) for stack in _group_into_stacks(blocks)]
        self._stack_sizes = [len(stack.indices) for stack in self._stacks]
        indices = torch.cat([stack.indices for stack in self._stacks])
        padding_count = int((indices == _PADDING_INDEX).sum())
        # Padding may read any measurement, because its rows of the eigenvectors are zero.
        self._grouping = CachedTensor(indices.clamp_min(0))
        self._ungrouping = CachedTensor(indices.argsort()[padding_count:])

    def _split_by_stack(self, values: Tensor) -> list[tuple[_Stack, Tensor]]:
        parts = gather_columns(values, self._grouping).split_with_sizes(self._stack_sizes, 1)
        return list(zip(self._stacks, parts, strict=True))

    def _join_stacks(self, parts: list[Tensor]) -> Tensor:
        rows = [part.transpose(0, 1).flatten(1) for part in parts]
        grouped_values = rows[0] if len(rows) == 1 else torch.cat(rows, 1)
        return gather_columns(grouped_values, self._ungrouping)

    def apply_inverse(self, residual: Tensor, variance: Tensor) -> Tensor:
        """Compute ``(G + s)⁻¹ r`` for ``(B, M)`` residuals and ``(B, 1)`` variances."""
        parts = [
            stack.apply_inverse(part, variance) for stack, part in self._split_by_stack(residual)
        ]
        return self._join_stacks(parts)

    def _project_values(self, values: Tensor) -> Tensor:
        parts = [stack.project_values(part) for stack, part in self._split_by_stack(values)]
        return self._join_stacks(parts)

    def build_eigenbasis(self) -> Eigenbasis:
        """Build the exact eigenbasis of G."""
        eigenvalues = self._join_stacks([stack.eigenvalues.value for stack in self._stacks])
        return Eigenbasis(CachedTensor(eigenvalues[0]), self._project_values)
