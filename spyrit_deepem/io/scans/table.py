"""Tables of cells, and their tokenisation from text as loggers and spreadsheets write it."""

import csv
import re
import reprlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from spyrit_deepem.io.arrays import Array, check_file_size
from spyrit_deepem.io.scans.column_names import AXIS_ROLES, classify_column, rank_header

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".dat")
BINARY_ADVICE = "for raw binary samples, specify dtype (--dtype float64)"
#: Parsing creates a Python object per cell, which takes over ten times the size of the file.
_MAX_TEXT_BYTES = 2**28
#: The structure is determined from this many lines of the second half, which are not titles.
_SAMPLED_LINE_COUNT = 256
#: A spectrometer's table has too many names for a one-line message.
_MAX_LISTED_LABELS = 16
_MISSING_CELLS = {"", "na", "n/a", "#n/a", "<na>", "nan", "null", "none"}
#: A spreadsheet's error values, such as #DIV/0! and #N/A, are cells and not comments.
_COMMENT = re.compile(r"\s*#(?![A-Z/0]+[!?]|N/A)")
#: Words, times, dates and symbols. Any other cell with digits is a malformed number, not a name.
_TEXT = re.compile(r"[^\W\d_]|\d:\d\d|\d[-/.]\d+[-/.]\d|^\D+$")
_NUMPY_SCALAR = re.compile(r"np\.\w+\((.*)\)")
_DECIMAL_COMMA_LINE = re.compile(r"(\s*[-+]?\d+(,\d+([eE][-+]?\d+)?)?(?!\S))*\s*")
#: A fifth of all first decimals are 8 or 9. Counts that reach them half as often also exceed 9.
_MIN_HIGH_DIGIT_FRACTION = 0.1
_GROUPED_INTEGER = r"[-+]?[1-9]\d{0,2}[.,]\d{3}$"


def parse_number(cell: str) -> float | None:
    """Parse a cell, which may have a decimal comma; NaN if it is missing, and None for text."""
    if cell.lower() in _MISSING_CELLS:
        return np.nan
    try:
        return float(_NUMPY_SCALAR.sub(r"\1", cell).replace(",", ".").replace("−", "-"))
    except ValueError:
        return None


@dataclass(frozen=True)
class Table:
    """The cells of a text file, or the numbers of an array.

    Attributes:
        cells: ``(rows, columns)``: strings as objects, or numbers.
        names: The name of each column; all are empty if there is no header.
        numeric_columns: The indices of the columns that mostly contain numbers.
        line_numbers: The line of each row of a text file.
        blank_rows: The indices of the rows without content: spacing, or missing readings.
        delimiter: The delimiter of a text file.
        last_title: The text of the row directly above the data, if there is one.
    """

    cells: Array
    names: list[str]
    numeric_columns: list[int]
    line_numbers: Sequence[int] = ()
    blank_rows: Sequence[int] = ()
    delimiter: str = ""
    last_title: str = ""

    def format_labels(self, indices: Sequence[int]) -> str:
        """List the names, or else the numbers, of some columns for an error message."""
        labels = [repr(self.names[index] or str(index)) for index in indices[:_MAX_LISTED_LABELS]]
        return ", ".join(labels) + (", ..." if len(indices) > len(labels) else "")

    def find_column(self, label: str | int, option: str) -> int:
        """Return the index of a name, ignoring case, or of a number; ``option`` is its source."""
        names = [name.casefold() for name in self.names]
        text = str(label).strip().casefold()
        if isinstance(label, str) and text and names.count(text) == 1:
            return names.index(text)
        if text.isdecimal() and int(text) < len(names):
            return int(text)
        raise ValueError(
            f"{option} (--{option.replace('_', '-')}) has {label!r}; expected a unique name among "
            f"{self.format_labels(range(len(names)))}, or a number from 0 to {len(names) - 1}"
        )

    def _reject_thousands_separators(self, cells: Array) -> None:
        """Reject ``1.283`` beside ``323``, and ``1,283`` unless semicolons are the delimiter."""
        text = "\n".join(cells)
        # Any other number of decimals shows that the mark is a decimal mark.
        if re.search(f"(?m)^(?!{_GROUPED_INTEGER}).*[.,]", text):
            return
        match = re.search(f"(?m)^{_GROUPED_INTEGER}", text)
        has_ambiguous_comma = "," in text and self.delimiter != ";"
        if match and (has_ambiguous_comma or re.search(r"(?m)^[-+]?[1-9]\d{0,2}$", text)):
            line_number = self.line_numbers[np.argwhere(self.cells == match[0])[0, 0]]
            raise ValueError(
                f"line {line_number}: {match[0]!r} may contain a thousands separator or a decimal "
                "mark; save the numbers with decimal points and without thousands separators"
            )

    def parse_columns(self, indices: list[int]) -> Array:
        """Return the numbers of some columns; raise ``ValueError`` for any other cell in them."""
        # A trace can fill the memory, so it is not copied.
        cells = self.cells if indices == list(range(len(self.names))) else self.cells[:, indices]
        if cells.dtype != object:
            return cells
        for series in cells.T if len(cells) >= len(indices) else cells:
            self._reject_thousands_separators(series)
        try:
            return cells.astype(np.float64)
        except ValueError:
            numbers = np.vectorize(parse_number, [object])(cells)
        for row, column in np.argwhere(np.equal(numbers, np.array(None))):
            excerpt = reprlib.repr(cells[row, column])
            raise ValueError(f"line {self.line_numbers[row]}: {excerpt} is not a plain number")
        return numbers.astype(np.float64)

    def drop_blank_rows(self) -> Array:
        """Return the numbers of all numeric columns, without the blank rows."""
        return np.delete(self.parse_columns(self.numeric_columns), self.blank_rows, 0)


def _has_decimal_commas(lines: Sequence[str]) -> bool:
    """Check whether the commas in ``lines`` are decimal marks rather than delimiters."""
    if not all(map(_DECIMAL_COMMA_LINE.fullmatch, lines)):
        return False
    decimals = re.findall(r",(\d+)", "\n".join(lines))
    is_one_digit = all(len(digits) == 1 for digits in decimals)
    high_digit_fraction = (decimals.count("8") + decimals.count("9")) / len(decimals)
    if is_one_digit and high_digit_fraction > _MIN_HIGH_DIGIT_FRACTION:
        return True
    # They are decimal marks if spaces separate the numbers, or if a leading zero follows one.
    return any(re.search(r"\d\s+\S|,0\d", line) for line in lines)


def _detect_delimiter(lines: Sequence[str]) -> str:
    """Return the first delimiter that most lines contain, or a space."""
    for delimiter in ";\t|,":
        if sum(delimiter in line for line in lines) > len(lines) / 2:
            return " " if delimiter == "," and _has_decimal_commas(lines) else delimiter
    return " "


def _split_line(line: str, delimiter: str) -> list[str]:
    """Tokenise one line, so that an unbalanced quote cannot swallow the following ones."""
    if delimiter == " " or not line.strip(" "):
        line = " ".join(line.split())
    try:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    except csv.Error as error:
        raise ValueError(f"invalid table: {error}") from None
    return [cell.strip() for cell in cells]


def _is_name(cell: str) -> bool:
    return parse_number(cell) is None and not cell.startswith("#") and bool(_TEXT.search(cell))


def _find_numeric_columns(rows: Sequence[list[str]]) -> list[int]:
    """List the columns that are not mostly text. An empty one counts only between others."""
    columns = [list(filter(None, cells)) for cells in zip(*rows, strict=True)]
    is_text = [2 * sum(map(_is_name, cells)) > len(cells) for cells in columns]
    filled = [index for index, cells in enumerate(columns) if cells and not is_text[index]]
    if not filled:
        raise ValueError(f"found no row of numbers; the last is {reprlib.repr(rows[-1:])}")
    return [index for index in range(filled[0], filled[-1] + 1) if not is_text[index]]


def _is_title(cells: Sequence[str], numeric_columns: Sequence[int]) -> bool:
    """Distinguish a title or a header, even ``time,500,520``, from data with an invalid cell."""
    if len(cells) <= numeric_columns[-1]:
        return any(cells)
    filled_cells = [cells[index] for index in numeric_columns if cells[index]]
    names = list(filter(_is_name, filled_cells))
    are_axis_names = all(classify_column(name) in AXIS_ROLES for name in names)
    return bool(names) and (are_axis_names or len(names) == len(filled_cells))


def _is_numbered_header(cells: Sequence[str]) -> bool:
    """Check for a header such as pandas' ``0,1``, or the phases ``0,90,180,270``."""
    labels = [cell for cell in cells if cell and not cell.startswith("Unnamed: ")]
    count = len(labels)
    if count < 2 or not all(map(str.isdecimal, labels)):
        return False
    phases = range(0, 360, 360 // count) if 2 < count <= 360 else ()
    return any(
        list(map(int, labels)) == list(r) for r in (range(count), range(1, count + 1), phases)
    )


def _find_data_start(rows: Sequence[list[str]], numeric_columns: Sequence[int]) -> int:
    """Return the index after the last title that precedes the first row of valid numbers."""
    start = 0
    for index, cells in enumerate(rows):
        if _is_title(cells, numeric_columns):
            start = index + 1
        elif any(cells) and all(parse_number(cells[i] or "?") is not None for i in numeric_columns):
            break
    return start


def read_table(path: Path, *, numbered_header: bool = True) -> Table:
    """Tokenise a text file; titles and comments are skipped.

    Args:
        path: The file.
        numbered_header: Whether a first row such as ``0,1`` is a header.

    Raises:
        ValueError: If the file has no numbers, or its rows differ in length.
    """
    check_file_size(path, _MAX_TEXT_BYTES, f" for text; use .npy or, {BINARY_ADVICE}")
    text = path.read_text("utf-8-sig", errors="replace")
    if "\0" in text:
        raise ValueError(f"the file has NUL bytes; save text as UTF-8 or, {BINARY_ADVICE}")
    all_lines = text.split("\n")
    lines = {n: line for n, line in enumerate(all_lines, 1) if not _COMMENT.match(line)}
    filled_lines = [line for line in lines.values() if line.strip(' \t;,|"')]
    step = 1 + len(filled_lines) // (2 * _SAMPLED_LINE_COUNT)
    sample = filled_lines[len(filled_lines) // 2 :: step]
    delimiter = _detect_delimiter(sample)
    sampled_rows = [_split_line(line, delimiter) for line in sample]
    length_counts = Counter(map(len, sampled_rows))
    width = max(length_counts, key=lambda length: length * length_counts[length], default=0)
    numeric_columns = _find_numeric_columns([row for row in sampled_rows if len(row) == width])
    # An empty line can be a missing reading only in a single column.
    line_numbers = [number for number, line in lines.items() if width == 1 or line.strip()]
    rows = [_split_line(lines[number], delimiter) for number in line_numbers]
    if line_numbers[-1] == len(all_lines) and len(rows[-1]) < width:
        # The logger is still writing this line.
        rows.pop()
    while not any(rows[-1]):
        rows.pop()
    start = _find_data_start(rows, numeric_columns)
    if start == len(rows):
        raise ValueError(f"found no row of numbers; the last is {reprlib.repr(rows[-1])}")
    # A row of units may follow the names.
    headers = [row for row in rows[:start][-2:] if len(row) > numeric_columns[-1]]
    previous_line = all_lines[line_numbers[start] - 2]
    if line_numbers[start] > 1 and _COMMENT.match(previous_line):
        # numpy.savetxt writes its header as a comment.
        comment_cells = _split_line(previous_line.strip().removeprefix("#"), delimiter)
        headers += [comment_cells] * (len(comment_cells) == width)
    has_names = bool(headers) and all(headers[-1][index] for index in numeric_columns[1:])
    while headers and not has_names and not any(rows[start]):
        # A spreadsheet has padded a title and the empty row below it.
        start += 1
    if numbered_header and not has_names and rows[start + 1 :] and _is_numbered_header(rows[start]):
        headers = [rows[start]]
        start += 1
    title = " ".join(rows[start - 1]) if start else ""
    header = max(reversed(headers), key=rank_header, default=[])
    rows = [row if any(row) else [""] * width for row in rows[start:]]
    line_numbers = line_numbers[start:]
    for number, row in zip(line_numbers, rows, strict=False):
        if len(row) != width:
            raise ValueError(f"line {number} has {len(row)} values; expected {width}")
    cells = np.array(rows, object)
    # Without a header, text beside empty cells may be a title that a spreadsheet has padded.
    blank_rows = np.flatnonzero(((cells if header else cells[:, numeric_columns]) == "").all(1))
    names = [*header, *[""] * width][:width]
    return Table(cells, names, numeric_columns, line_numbers, blank_rows.tolist(), delimiter, title)
