"""The result type of every benchmark suite, and the loop that fills it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

#: The cells of one row, by column header.
Row = dict[str, object]
RowValue = TypeVar("RowValue")
ColumnValue = TypeVar("ColumnValue")
NOT_MEASURED = "–"


def _format_row(cells: Iterable[object]) -> str:
    texts = [f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells]
    escaped_texts = [" ".join(text.split()).replace("|", "\\|") for text in texts]
    return f"| {' | '.join(escaped_texts)} |"


@dataclass(frozen=True)
class Table:
    """A table of results.

    Attributes:
        title: What was measured, and on which data.
        rows: The cells. Floats are printed with two decimals, and other values with ``str``.
    """

    title: str
    rows: Sequence[Row]

    def to_markdown(self) -> str:
        """Format the title and the table as Markdown, with a dash for each absent cell."""
        headers = list(dict.fromkeys(header for row in self.rows for header in row))
        body = [[row.get(header, NOT_MEASURED) for header in headers] for row in self.rows]
        lines = [_format_row(headers), _format_row(["---"] * len(headers)), *map(_format_row, body)]
        return "\n".join([self.title, "", *lines])


def compute_rows(
    row_header: str,
    rows: Mapping[str, RowValue],
    columns: Mapping[str, ColumnValue],
    compute_cell: Callable[[RowValue, ColumnValue], object],
) -> list[Row]:
    """Evaluate every combination of a row and a column, such as a method and a case.

    Args:
        row_header: The header of the first column, which holds the labels of the rows.
        rows: The first argument of ``compute_cell``, by label.
        columns: Its second argument, by header.
        compute_cell: Returns a score or a time.

    Example:
        >>> compute_rows("base", {"two": 2}, {"square": 2, "cube": 3}, pow)
        [{'base': 'two', 'square': 4, 'cube': 8}]
    """
    return [
        {row_header: label, **{name: compute_cell(row, column) for name, column in columns.items()}}
        for label, row in rows.items()
    ]
