"""Processing of large batches in cache-sized chunks.

A *record* is a tensor with one row per item of a batch, or a list or a dataclass of records.
"""

from collections.abc import Callable, Sequence
from dataclasses import fields, is_dataclass, replace
from functools import partial
from typing import TypeVar, cast

import numpy as np
import torch
from torch import Tensor

Record = TypeVar("Record")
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


def map_records(function: Callable[..., Tensor], *records: Record) -> Record:
    """Call ``function`` on the corresponding tensors of records with the same structure.

    A field that is None in any record is None in the result. Tuples, such as diagnostics, are
    concatenated. Any other field is that of the first record.
    """
    first = records[0]
    result: object = first
    if any(record is None for record in records):
        result = None
    elif isinstance(first, Tensor):
        result = function(*records)
    elif isinstance(first, tuple):
        result = sum(cast(Sequence[tuple[object, ...]], records), ())
    elif isinstance(first, list):
        columns = zip(*cast(Sequence[list[object]], records), strict=True)
        result = [map_records(function, *column) for column in columns]
    elif is_dataclass(first) and not isinstance(first, type):
        changes = {
            field.name: map_records(function, *(getattr(record, field.name) for record in records))
            for field in fields(first)
        }
        result = replace(first, **changes)
    return cast(Record, result)


def concatenate_records(parts: Sequence[Record]) -> Record:
    """Apply :func:`concatenate_rows` to each tensor of some records; see :func:`map_records`."""
    return map_records(lambda *tensors: concatenate_rows(tensors), *parts)


def _write_rows(rows: slice, result: Tensor, chunk: Tensor) -> Tensor:
    """Write ``chunk`` into ``result``, which is first broadcast if ``chunk`` has larger rows."""
    result = result.expand(np.broadcast_shapes(result.shape, (1, *chunk.shape[1:]))).contiguous()
    result[rows] = chunk
    return result


def map_chunks(function: Callable[[slice], Record], row_count: int, chunk_size: int) -> Record:
    """Apply ``function`` to consecutive slices of a batch, and concatenate its outputs.

    Args:
        function: Maps a slice of rows to a record of those rows.
        row_count: The batch size.
        chunk_size: The maximum number of rows per call. ``torch.export`` traces a single call.

    Returns:
        The result of :func:`concatenate_records` on the outputs.
    """
    if torch.compiler.is_exporting() or row_count <= chunk_size:
        return function(slice(0, row_count))
    starts = range(0, row_count, chunk_size)
    slices = [slice(start, min(start + chunk_size, row_count)) for start in starts]
    if torch.is_grad_enabled():
        return concatenate_records([function(rows) for rows in slices])

    def allocate_result(chunk: Tensor) -> Tensor:
        return _write_rows(slices[0], chunk.new_empty((row_count, *chunk.shape[1:])), chunk)

    # Writing into preallocated tensors avoids a second copy of the whole result.
    result = map_records(allocate_result, function(slices[0]))
    for rows in slices[1:]:
        result = map_records(partial(_write_rows, rows), result, function(rows))
    return result
