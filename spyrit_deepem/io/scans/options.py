"""The options that describe a file of raw counts, and the patterns that they determine."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeAlias

import numpy as np
import torch
from numpy.typing import DTypeLike

from spyrit_deepem.acquisition.layouts import SPLIT_LAYOUTS, get_reading_count, resolve_layout
from spyrit_deepem.acquisition.scan import RGB_CHANNEL_COUNT
from spyrit_deepem.io.arrays import Array, read_array
from spyrit_deepem.io.patterns import create_matrix_patterns, read_pattern_stack
from spyrit_deepem.io.scans.table import TABLE_SUFFIXES, read_table
from spyrit_deepem.operators.base import Patterns
from spyrit_deepem.operators.fourier import FourierPatterns
from spyrit_deepem.operators.hadamard import HadamardPatterns
from spyrit_deepem.operators.matrix import MatrixPatterns
from spyrit_deepem.operators.orders import NAMED_ORDERS
from spyrit_deepem.operators.raster import RasterPatterns
from spyrit_deepem.operators.sizes import parse_size
from spyrit_deepem.utils.files import PathLike
from spyrit_deepem.utils.tensors import RealArray, to_real_tensor

#: Numbers, or a file that contains them.
NumberSource: TypeAlias = PathLike | RealArray
#: Four phases cancel the constant term with weights of ±1, and are the most common.
_DEFAULT_PHASE_COUNT = 4
_BASIS_NAMES = ("hadamard", "fourier", "raster")


def count_groups(patterns: Patterns) -> int:
    """Return the number that ``count`` specifies: of Fourier frequencies, or else of patterns."""
    return len(patterns.frequencies) if isinstance(patterns, FourierPatterns) else patterns.count


def read_numbers(source: NumberSource, name: str) -> Array:
    """Read the value of a parameter that is numbers or a file.

    Args:
        source: The numbers, or a table or array file.
        name: The name of the parameter, and of the array in an archive.

    Returns:
        The numbers. Those of a file have no axes of length 1, unless there is only one number.

    Raises:
        ValueError: If the file is corrupt or ambiguous.
    """
    if not isinstance(source, str | os.PathLike):
        return to_real_tensor(source, name).detach().cpu().numpy()
    path = Path(source).expanduser()
    if path.suffix.lower() not in TABLE_SUFFIXES:
        values = read_array(path, (name, "values"))
        return np.atleast_1d(values.squeeze())
    try:
        table = read_table(path, numbered_header=False)
        values = table.drop_blank_rows()
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    if values.shape[1] == 2 and table.names[0] == "" and table.names[1]:
        # pandas writes its index as an unnamed first column.
        values = values[:, 1]
    return np.atleast_1d(values.squeeze())


@dataclass(frozen=True)
class ReadOptions:
    """The arguments of :func:`read` that describe a file; None means unspecified."""

    size: int | tuple[int, int] | None = None
    order: NumberSource | None = None
    count: int | None = None
    layout: str | None = None
    patterns: Patterns | NumberSource | None = None
    phase_count: int | None = None
    patterns_variable: str | None = None
    variable: str | None = None
    dtype: DTypeLike | None = None
    samples_per_pattern: float | str | None = None
    columns: Sequence[str | int] | None = None
    pattern_column: str | int | None = None
    polarity_column: str | int | None = None
    channel_column: str | int | None = None
    monitor_column: str | int | None = None
    wavelengths: NumberSource | None = None
    frames: bool = False
    rgb: bool = False
    saturation: float | None = None

    @property
    def channel_count(self) -> int | None:
        """The specified number of channels, once ``wavelengths`` has been read."""
        if self.rgb:
            return RGB_CHANNEL_COUNT
        return None if self.wavelengths is None else len(np.asarray(self.wavelengths))

    @property
    def has_row_labels(self) -> bool:
        """Whether a column states the pattern, the polarity or the channel of each row."""
        return {self.pattern_column, self.polarity_column, self.channel_column} != {None}

    @property
    def has_time_rows(self) -> bool:
        """Whether the options imply that time follows the rows, and that all of them are data."""
        selections = (self.columns, self.monitor_column, self.samples_per_pattern)
        return self.has_row_labels or any(value is not None for value in selections)

    @property
    def has_leading_axes(self) -> bool:
        """Whether the user specifies what several columns mean."""
        return self.frames or self.channel_count is not None

    @property
    def basis_name(self) -> str | None:
        """``"hadamard"``, ``"fourier"`` or ``"raster"``; None for explicit patterns."""
        if self.patterns is None:
            return "hadamard"
        name = self.patterns.lower() if isinstance(self.patterns, str) else None
        return name if name in _BASIS_NAMES else None

    def read_order(self) -> str | Array | None:
        """Return the name of the order, or the numbers that it consists of."""
        if self.order is None:
            return None
        if isinstance(self.order, str) and not Path(self.order).suffix:
            return self.order.lower()
        return read_numbers(self.order, "order")


@dataclass(frozen=True)
class PatternSequence:
    """The patterns that a rig displays, of which a file may cover a prefix or several passes.

    Attributes:
        patterns: The whole sequence.
        layout: The canonical name of the layout.
        is_complete: Whether each pass is meant to cover the whole sequence.
    """

    patterns: Patterns
    layout: str
    is_complete: bool

    @property
    def is_paired(self) -> bool:
        """Whether the layout has separate readings for the members of a pair or a set of phases."""
        return self.layout in SPLIT_LAYOUTS

    @property
    def pass_length(self) -> int:
        """The number of readings in one pass."""
        return get_reading_count(self.patterns, self.layout)

    @property
    def group_size(self) -> int:
        """The number of readings of one pattern or Fourier frequency."""
        return self.pass_length // count_groups(self.patterns)

    def select_groups(self, indices: Array) -> "PatternSequence":
        """Return some patterns or frequencies; a raster scan keeps its other pixels after them."""
        patterns = self.patterns
        if isinstance(patterns, FourierPatterns):
            frequencies = patterns.frequencies[indices]
            patterns = FourierPatterns(patterns.shape, frequencies, patterns.phase_count)
        elif isinstance(patterns, HadamardPatterns):
            patterns = HadamardPatterns(patterns.shape, order=patterns.indices[indices])
        elif isinstance(patterns, RasterPatterns):
            patterns = RasterPatterns(patterns.shape, patterns.indices[indices])
        else:
            matrix = patterns.build_pattern_images()[indices].flatten(1)
            patterns = MatrixPatterns(matrix, patterns.shape)
        return replace(self, patterns=patterns)

    def select_prefix(self, reading_count: int) -> "PatternSequence":
        """Return the patterns that ``reading_count`` readings cover completely."""
        if reading_count >= self.pass_length:
            return self
        return self.select_groups(np.arange(reading_count // self.group_size))


def _build_hadamard_patterns(options: ReadOptions) -> Patterns:
    order = options.read_order()
    if options.size is None or order is None:
        raise ValueError(
            "the file does not record its patterns: specify size and order (--size 32 "
            f"--order sylvester; the orders are {', '.join(NAMED_ORDERS)}), or pass --patterns"
        )
    return HadamardPatterns(options.size, options.count, order)


def _build_fourier_patterns(options: ReadOptions) -> Patterns:
    order = options.read_order()
    if options.size is None or isinstance(order, str):
        raise ValueError(
            "Fourier patterns require size (--size), and their order (--order) must be a list of "
            f"(row, column) frequencies; got size={options.size} and order={options.order}"
        )
    phase_count = _DEFAULT_PHASE_COUNT if options.phase_count is None else options.phase_count
    if order is None:
        return FourierPatterns(options.size, options.count, phase_count)
    frequencies = np.atleast_2d(order)
    if options.count is not None and not 1 <= options.count <= len(frequencies):
        raise ValueError(f"count is {options.count}, but order lists {len(frequencies)}")
    return FourierPatterns(options.size, frequencies[: options.count], phase_count)


def _build_raster_sequence(options: ReadOptions) -> PatternSequence:
    if options.size is None or options.layout not in (None, "single"):
        raise ValueError(
            "a raster scan requires size (--size), and has the layout 'single'; "
            f"got size={options.size} and layout={options.layout!r}"
        )
    order = options.read_order()
    patterns = RasterPatterns(options.size, "raster" if order is None else order)
    return _build_object_sequence(patterns, options)


def _build_object_sequence(patterns: Patterns, options: ReadOptions) -> PatternSequence:
    if options.size is not None and parse_size(options.size) != patterns.shape:
        raise ValueError(f"size is {options.size}, but patterns is {patterns!r}")
    if options.count is not None and options.count != count_groups(patterns):
        raise ValueError(f"count is {options.count}, but patterns is {patterns!r}")
    is_matrix = not patterns.has_redundant_sums and patterns.line_patterns is None
    is_non_negative = is_matrix and not patterns.split(torch.ones(patterns.shape))[1::2].any()
    default_layout = "single" if is_non_negative else "pairs"
    layout = resolve_layout(options.layout or default_layout, patterns)
    return PatternSequence(patterns, layout, is_complete=True)


def _build_stack_sequence(source: NumberSource, options: ReadOptions) -> PatternSequence:
    if isinstance(source, str) and not Path(source).suffix:
        raise ValueError(
            f"unknown patterns (--patterns) {source!r}; "
            f"expected {', '.join(_BASIS_NAMES)} or a file with an extension"
        )
    stack = read_pattern_stack(source, options.size, options.count, options.patterns_variable)
    default_layout = "single" if stack.min() >= 0 and options.polarity_column is None else "pairs"
    layout = options.layout or default_layout
    patterns = create_matrix_patterns(stack, layout)
    return PatternSequence(patterns, resolve_layout(layout, patterns), is_complete=True)


def build_pattern_sequence(options: ReadOptions) -> PatternSequence:
    """Build the patterns that ``options`` describes.

    Raises:
        ValueError: If the options are insufficient or contradictory.
    """
    if options.phase_count is not None and options.basis_name != "fourier":
        raise ValueError("phase_count (--phases) requires patterns='fourier' (--patterns fourier)")
    if options.patterns is not None and options.basis_name is None:
        if options.order is not None:
            raise ValueError(
                "order (--order) cannot be combined with explicit patterns (--patterns)"
            )
        if isinstance(options.patterns, Patterns):
            return _build_object_sequence(options.patterns, options)
        return _build_stack_sequence(options.patterns, options)
    if options.basis_name == "raster":
        return _build_raster_sequence(options)
    if options.basis_name == "fourier":
        patterns = _build_fourier_patterns(options)
    else:
        patterns = _build_hadamard_patterns(options)
    layout = resolve_layout(options.layout or "pairs", patterns)
    return PatternSequence(patterns, layout, is_complete=options.count is not None)
