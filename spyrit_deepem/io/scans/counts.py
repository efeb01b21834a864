"""Raw counts from a home-built rig, whose patterns the user specifies."""

from dataclasses import replace

import numpy as np

from spyrit_deepem.acquisition.scan import Acquisition, get_default_saturation
from spyrit_deepem.io.arrays import Array
from spyrit_deepem.io.scans.arrangements import (
    Arrangement,
    choose_arrangement,
    find_reading_columns,
    list_arrangements,
)
from spyrit_deepem.io.scans.columns import (
    arrange_by_names,
    arrange_selected,
    check_columns,
    check_last_title,
    select_columns,
)
from spyrit_deepem.io.scans.constant_pattern import (
    check_repeats,
    find_repeat_length,
)
from spyrit_deepem.io.scans.logs import sort_log
from spyrit_deepem.io.scans.options import PatternSequence, ReadOptions
from spyrit_deepem.io.scans.table import Table
from spyrit_deepem.io.scans.traces import (
    integrate_trace,
    reject_oversampling,
)
from spyrit_deepem.operators.hadamard import HadamardPatterns

#: Frames, channels and readings.
_MAX_AXIS_COUNT = 3


def _arrange_image_matrix(
    matrix: Array, sequence: PatternSequence, options: ReadOptions
) -> Arrangement | None:
    """Arrange ``(h, w)`` pixels, or coefficients whose zeros were not measured; else None."""
    if matrix.shape != sequence.patterns.shape or options.has_leading_axes:
        return None
    if sequence.patterns.is_permutation:
        return Arrangement("an image", matrix.ravel(), sequence)
    basis = sequence.patterns
    if not isinstance(basis, HadamardPatterns):
        return None
    # A specified count that fits one side describes channels instead.
    if sequence.is_complete and any(side % basis.count == 0 for side in matrix.shape):
        return None
    if sequence.layout == "pairs" and (matrix < 0).any() and (matrix > 0).any():
        raise ValueError(
            f"counts has negative values and the image's shape {matrix.shape}, but layout is "
            "'pairs'; for a coefficient matrix, pass layout='differences' (--layout differences), "
            "and for channels, specify count (--count)"
        )
    if sequence.layout != "differences":
        return None
    order = options.read_order()
    if order is not None:
        basis = HadamardPatterns(basis.shape, order=order)
    indices = basis.indices.numpy()
    is_sylvester = basis == HadamardPatterns(basis.shape, basis.count, "sylvester")
    # A transform by Sylvester's matrix is indexed by its rows; any other is indexed by sequency.
    values = matrix.ravel()[: len(indices)] if is_sylvester else matrix.ravel()[indices]
    is_measured = np.isfinite(values) & (values != 0)
    if not is_measured.any():
        raise ValueError(f"the coefficient matrix {matrix.shape} has only zeros for {basis!r}")
    patterns = HadamardPatterns(basis.shape, order=indices[is_measured])
    sequence = PatternSequence(patterns, "differences", is_complete=True)
    return Arrangement("a coefficient matrix", values[is_measured], sequence)


def _mask_saturated(values: Array, saturation: float | None) -> Array:
    """Set saturated values to NaN, as :class:`Acquisition` does, before they are combined."""
    if saturation is None:
        saturation = get_default_saturation(values)
    if saturation is None or not (values >= saturation).any():
        return values
    return np.where(values >= saturation, np.float32(np.nan), values)


def _combine_samples(
    values: Array, table: Table, sequence: PatternSequence, options: ReadOptions
) -> tuple[Array, tuple[float, float] | None]:
    """Integrate a trace and divide by the monitor; return one reading per row, and any clock."""
    if options.has_row_labels and options.samples_per_pattern is not None:
        raise ValueError("samples_per_pattern cannot be combined with columns that label the rows")
    values = _mask_saturated(values, options.saturation)
    if options.monitor_column is not None:
        column = table.find_column(options.monitor_column, "monitor_column")
        values = np.hstack([values, table.parse_columns([column])])
    trace_clock = None
    if options.samples_per_pattern is not None:
        values, trace_clock = integrate_trace(values, options.samples_per_pattern, sequence)
    if options.monitor_column is None:
        return values, trace_clock
    monitor = values[:, -1:]
    # An inverting amplifier gives a negative monitor. A zero is a missing reading.
    relative_power = monitor / np.nanmedian(monitor)
    return values[:, :-1] / np.where(relative_power > 0, relative_power, np.nan), trace_clock


def _list_row_selections(table: Table) -> dict[str, Array | slice]:
    """List which blank rows may be missing readings: none, those between the data, or all."""
    if not table.blank_rows:
        return {"": slice(None)}
    filled_rows = np.delete(np.arange(len(table.cells)), table.blank_rows)
    blank_line = f"line {table.line_numbers[table.blank_rows[0]]} is blank"
    selections: dict[str, Array | slice] = {f" ({blank_line}: spacing)": filled_rows}
    if 0 < filled_rows[0] < len(table.blank_rows):
        selections[" (later blank lines are missing readings)"] = slice(filled_rows[0], None)
    return selections | {f" ({blank_line}: a missing reading)": slice(None)}


def _arrange_table(table: Table, sequence: PatternSequence, options: ReadOptions) -> Arrangement:
    """Arrange columns by the user's selection, or else their names, or else their values."""
    indices = select_columns(table, sequence, options)
    values = table.parse_columns(indices)
    matrix = None if options.has_time_rows else _arrange_image_matrix(values, sequence, options)
    if matrix is not None:
        return matrix
    names = [table.names[index] for index in indices]
    if len(table.names) == 1 and not (options.samples_per_pattern or table.blank_rows):
        check_last_title(table.last_title, values[:, 0], sequence)
    is_named = options.columns is None and bool(arrange_by_names(values, names, sequence))
    kept = slice(None) if is_named or options.columns else find_reading_columns(values)
    trace_clock = None
    if options.has_time_rows:
        values, trace_clock = _combine_samples(values[:, kept], table, sequence, options)
    selections = {"": slice(None)} if options.samples_per_pattern else _list_row_selections(table)
    arrangements = []
    for remark, rows in selections.items():
        if is_named or options.has_time_rows:
            arrange = arrange_by_names if is_named else arrange_selected
            found = arrange(values[rows], names[kept], sequence)
        else:
            found = list_arrangements(values[rows], sequence)
        if options.has_row_labels:
            # The labels locate each reading, so blank rows have no meaning.
            arrangements = sort_log(found, table, np.arange(len(values))[rows], options)
            break
        arrangements += [replace(item, description=item.description + remark) for item in found]
    arrangement = choose_arrangement(arrangements, options, values.squeeze().shape)
    if len(indices[kept]) > 1 and not (is_named or options.columns or options.has_leading_axes):
        check_columns(table, indices[kept], arrangement)
    return replace(arrangement, trace_clock=trace_clock)


def _arrange_array(array: Array, sequence: PatternSequence, options: ReadOptions) -> Arrangement:
    shape = array.shape
    array = np.atleast_1d(array.squeeze())
    if sequence.patterns.is_permutation and array.shape[1:] == sequence.patterns.shape:
        array = array.reshape(len(array), -1).T
    if array.ndim == _MAX_AXIS_COUNT and options.frames:
        return choose_arrangement(list_arrangements(array, sequence), options, shape)
    if array.ndim >= _MAX_AXIS_COUNT or array.size == 0:
        raise ValueError(
            f"counts has shape {shape}; expected one or two non-empty axes, "
            "or three with frames (--frames)"
        )
    cells = array.reshape(len(array), -1)
    table = Table(cells, [""] * cells.shape[1], list(range(cells.shape[1])))
    return _arrange_table(table, sequence, options)


def _split_passes(arrangement: Arrangement, options: ReadOptions) -> list[Array]:
    """Split the readings into passes, and check that their length is correct."""
    sequence = arrangement.sequence
    patterns, layout = sequence.patterns, sequence.layout
    passes = np.split(arrangement.counts, arrangement.counts.shape[-1] // sequence.pass_length, -1)
    if options.samples_per_pattern is None:
        reject_oversampling(arrangement.counts, sequence)
    repeat_length = (
        None if sequence.is_complete else find_repeat_length(passes[0], patterns, layout)
    )
    if repeat_length is not None:
        count = repeat_length // patterns.demodulation.shape[1]
        raise ValueError(
            f"the constant pattern recurs every {count} patterns; for repeats or frames, "
            f"specify count={count} (--count {count}), and for one scan, its full count"
        )
    is_explained = options.layout or options.frames or options.pattern_column is not None
    if len(passes) > 1 and layout == "single" and not is_explained:
        raise ValueError(
            f"the readings exceed the M={patterns.count} patterns (--count); specify "
            "samples_per_pattern (--samples-per-pattern) for a trace, or layout (--layout): "
            "'single' for repeats, or 'pairs' or 'blocks' if the complements were displayed too"
        )
    # A video can have dark frames.
    if not (options.frames and sequence.is_complete):
        check_repeats(passes, patterns, layout)
    return passes


def create_scan_from_counts(
    content: Table | Array, sequence: PatternSequence, options: ReadOptions
) -> Acquisition:
    """Create a scan from the table or the array in a file.

    Args:
        content: The cells or the numbers in the file.
        sequence: The displayed patterns.
        options: The description of the file.

    Returns:
        The scan.

    Raises:
        ValueError: If the numbers do not fit the patterns, or fit them in several ways.
    """
    if isinstance(content, Table):
        arrangement = _arrange_table(content, sequence, options)
    else:
        arrangement = _arrange_array(content, sequence, options)
    passes = _split_passes(arrangement, options)
    is_rgb = options.rgb or (arrangement.is_rgb and options.wavelengths is None)
    wavelengths = None if options.wavelengths is None else np.asarray(options.wavelengths)
    # Without several passes or named channels, a video's frames are the file's rows or columns.
    has_frame_passes = options.frames and (len(passes) > 1 or is_rgb or wavelengths is not None)
    if passes[0].ndim < _MAX_AXIS_COUNT and (
        has_frame_passes or (options.frames and passes[0].ndim == 1)
    ):
        passes = [np.stack(passes)]
    frame_shape = passes[0].shape[1:] if options.frames else passes[0].shape
    lacks_wavelengths = wavelengths is None and len(frame_shape) > 1 and not is_rgb
    is_numbered = lacks_wavelengths and arrangement.wavelengths is None
    if lacks_wavelengths:
        wavelengths = np.arange(frame_shape[-2]) if is_numbered else arrangement.wavelengths
    # The level applies to the samples, which a monitor may have scaled above it.
    saturation = options.saturation if options.monitor_column is None else None
    scan = Acquisition.from_repeats(
        passes,
        arrangement.sequence.patterns,
        wavelengths,
        saturation=saturation,
        layout=arrangement.sequence.layout,
        frames=options.frames,
        rgb=is_rgb,
    )
    scan.trace_clock = arrangement.trace_clock
    if is_numbered:
        scan.wavelength_unit = "channel"
    return scan
