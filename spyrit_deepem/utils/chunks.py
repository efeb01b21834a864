"""Processing of large batches in cache-sized chunks."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

#: Elements per chunk on a CPU. Larger chunks exceed the cache and are no faster.
_CPU_CHUNK_ELEMENTS = 2**18
#: Elements per chunk on an accelerator, where each kernel launch has a fixed cost.
_ACCELERATOR_CHUNK_ELEMENTS = 2**23


def get_chunk_size(row_length: int, like: Tensor) -> int:
    """Return how many rows of ``row_length`` elements to process at once on ``like.device``."""
    element_count = _CPU_CHUNK_ELEMENTS if like.is_cpu else _ACCELERATOR_CHUNK_ELEMENTS
    return max(1, element_count // row_length)


def concatenate_rows(parts: Sequence[Tensor]) -> Tensor:
    """Concatenate tensors along their first axis, and broadcast their other axes."""
    row_shape = np.broadcast_shapes(*(part.shape[1:] for part in parts))
    return torch.cat([part.expand(len(part), *row_shape) for part in parts])


def map_chunks(
    function: Callable[[slice], Sequence[Tensor]], row_count: int, chunk_size: int
) -> list[Tensor]:
    """Apply ``function`` to consecutive slices of a batch, and concatenate each of its outputs.

    Args:
        function: Maps a slice of rows to tensors whose first axis holds those rows. Their other
            axes are broadcast between the chunks.
        row_count: The batch size.
        chunk_size: The maximum number of rows per call.

    Returns:
        One tensor of ``row_count`` rows for each output of ``function``.
    """
    first_slice = slice(0, min(chunk_size, row_count))
    first_outputs = function(first_slice)
    if row_count <= chunk_size:
        return list(first_outputs)
    starts = range(chunk_size, row_count, chunk_size)
    remaining_slices = [slice(start, min(start + chunk_size, row_count)) for start in starts]
    if any(output.requires_grad for output in first_outputs):
        chunks = [first_outputs, *map(function, remaining_slices)]
        return [concatenate_rows(parts) for parts in zip(*chunks, strict=True)]
    # Writing into preallocated tensors avoids a second copy of the whole result.
    results = [output.new_empty((row_count, *output.shape[1:])) for output in first_outputs]
    for result, output in zip(results, first_outputs, strict=True):
        result[:chunk_size] = output
    for rows in remaining_slices:
        for index, output in enumerate(function(rows)):
            shape = np.broadcast_shapes(results[index].shape, (1, *output.shape[1:]))
            results[index] = results[index].expand(shape).contiguous()
            results[index][rows] = output
    return results
