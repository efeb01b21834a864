from dataclasses import dataclass

import torch
from hypothesis import given
from hypothesis import strategies as st

from spyrit_deepem.utils.chunks import map_chunks


@given(st.integers(1, 20), st.integers(1, 25), st.booleans())
def test_chunked_outputs_and_gradients_equal_unchunked_ones(row_count, chunk_size, requires_grad):
    inputs = torch.rand(row_count, 3, requires_grad=requires_grad)
    chunk_lengths = []

    def process_chunk(rows):
        chunk_lengths.append(rows.stop - rows.start)
        return [inputs[rows].square(), inputs[rows, 0] > 0.5]

    with torch.set_grad_enabled(requires_grad):
        squares, mask = map_chunks(process_chunk, row_count, chunk_size)
    assert torch.equal(squares, inputs.square())
    assert torch.equal(mask, inputs[:, 0] > 0.5)
    assert max(chunk_lengths) <= chunk_size
    assert sum(chunk_lengths) == row_count
    if requires_grad:
        assert torch.allclose(torch.autograd.grad(squares.sum(), inputs)[0], 2 * inputs)


@given(st.lists(st.sampled_from([1, 3]), min_size=1, max_size=5), st.booleans())
def test_chunks_of_one_column_are_broadcast_to_the_widest(widths, requires_grad):
    chunks = [torch.rand(2, width, requires_grad=requires_grad) for width in widths]

    with torch.set_grad_enabled(requires_grad):
        actual = map_chunks(lambda rows: chunks[rows.start // 2], 2 * len(chunks), 2)

    assert torch.equal(actual, torch.cat([chunk.expand(2, max(widths)) for chunk in chunks]))


@dataclass(frozen=True)
class ExampleRecord:
    images: list
    optional: torch.Tensor | None
    labels: tuple
    name: str


@given(st.booleans())
def test_records_are_concatenated_field_by_field(is_grad_enabled):
    inputs = torch.rand(5, 3)

    def process_chunk(rows):
        optional = None if rows.start == 2 else inputs[rows]
        return ExampleRecord([inputs[rows], -inputs[rows]], optional, (rows.start,), "scan")

    with torch.set_grad_enabled(is_grad_enabled):
        record = map_chunks(process_chunk, 5, 2)

    assert torch.equal(torch.stack(record.images), torch.stack([inputs, -inputs]))
    assert (record.optional, record.labels, record.name) == (None, (0, 2, 4), "scan")
