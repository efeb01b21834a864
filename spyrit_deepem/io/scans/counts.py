"""Raw counts from a home-built rig, whose patterns the user specifies."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from spyrit_deepem.acquisition.layouts import get_reading_count
from spyrit_deepem.acquisition.scan import RGB_CHANNEL_COUNT, Acquisition
from spyrit_deepem.io.arrays import Array
from spyrit_deepem.io.scans.arrangements import (
    Arrangement,
    Candidate,
    choose_candidate,
    drop_counter_columns,
    list_arrangements,
)
from spyrit_deepem.io.scans.columns import (
    Columns,
    arrange_by_names,
    arrange_specified_columns,
    drop_axis_columns,
    resolve_blank_rows,
    select_specified_columns,
)
from spyrit_deepem.io.scans.constant_pattern import (
    MAX_EVIDENCE_SCORE,
    check_repeats,
    find_repeat_length,
    has_inconsistent_channel,
)
from spyrit_deepem.io.scans.options import PatternOptions, PatternSequence, build_pattern_sequence
from spyrit_deepem.io.scans.table import Table
from spyrit_deepem.operators.hadamard import HadamardPatterns

#: A table with more unnamed columns is a spectrometer's, in which dark channels are normal.
_MAX_CHECKED_TABLE_COLUMNS = 4
#: Array files have no logger's columns, so only the ambiguity of two columns requires a check.
_MAX_CHECKED_ARRAY_COLUMNS = 2
_PAIR_SIZE = 2
#: Frames, channels and readings.
_MAX_AXIS_COUNT = 3


@dataclass(frozen=True)
class AxisOptions:
    """The arguments of :func:`read` that describe the columns and the leading axes."""

    columns: Sequence[str | int] | None = None
    wavelengths: Array | None = None
    frames: bool = False
    rgb: bool = False

    @property
    def channel_count(self) -> int | None:
        """The specified number of channels."""
        if self.rgb:
            return RGB_CHANNEL_COUNT
        return None if self.wavelengths is None else self.wavelengths.size

    @property
    def has_leading_axes(self) -> bool:
        """Whether the user specifies what several columns mean."""
        return self.frames or self.channel_count is not None


def _match_channel_count(arrangement: Arrangement, axes: AxisOptions) -> Arrangement | None:
    """Return the arrangement with the specified number of channels, or None if it has another."""
    counts = arrangement.counts
    if axes.channel_count is None or counts.shape[-2:-1] == (axes.channel_count,):
        return arrangement
    if axes.channel_count == 1:
        return replace(arrangement, counts=counts[..., None, :])
    if axes.rgb and not axes.frames and counts.ndim == 1 and len(counts) % RGB_CHANNEL_COUNT == 0:
        # A filter wheel gives one whole scan per colour.
        return replace(arrangement, counts=counts.reshape(RGB_CHANNEL_COUNT, -1), is_grouped=True)
    return None


def _choose_arrangement(
    arrangements: Sequence[Arrangement],
    sequence: PatternSequence,
    axes: AxisOptions,
    shape: tuple[int, ...],
) -> Candidate:
    """Choose among the arrangements whose channels and readings fit the options."""
    candidates = []
    for listed_arrangement in arrangements:
        arrangement = _match_channel_count(listed_arrangement, axes)
        if arrangement is None:
            continue
        patterns = sequence.match_length(arrangement.counts.shape[-1], arrangement.layout)
        if patterns is not None:
            candidates.append(Candidate(arrangement, patterns))
    if candidates:
        return choose_candidate(candidates, shape)
    channels = "" if axes.channel_count is None else f" and {axes.channel_count} channels"
    extent = "" if sequence.is_complete else "a prefix of "
    raise ValueError(
        f"counts of shape {shape} do not fit {extent}{sequence.patterns!r} "
        f"in layout {sequence.layout!r}{channels}; check size (--size), "
        "count (--count), layout (--layout) and columns (--columns)"
    )


def _has_foreign_column(values: Array, arrangement: Arrangement, sequence: PatternSequence) -> bool:
    """Check whether one column of ``values`` contains the constant pattern and another does not."""
    counts = arrangement.counts
    if arrangement.is_grouped:
        # The readings of one Fourier phase are not a scan of their own, so they cannot be tested.
        if values.shape[1] > _PAIR_SIZE:
            return False
        # After negation, the negative readings vary as the positive ones do.
        signs = np.array([[1.0], [-1.0]])
        counts = signs * values.T
    patterns = sequence.match_length(counts.shape[-1], sequence.layout)
    if patterns is None:
        return False
    pass_length = get_reading_count(patterns, sequence.layout)
    return has_inconsistent_channel(counts[:, :pass_length], patterns, sequence.layout)


def _check_columns(
    columns: Columns, candidate: Candidate, sequence: PatternSequence, max_column_count: int
) -> None:
    """Check that all columns belong to the scan, if neither names nor options identify them."""
    values = drop_counter_columns(columns.values)
    column_count = values.shape[1]
    has_parallel_columns = column_count > 1 and not candidate.arrangement.is_transposed
    if not has_parallel_columns:
        return
    score = candidate.compute_evidence_score()
    is_confirmed_group = candidate.arrangement.is_grouped and score == MAX_EVIDENCE_SCORE
    is_spectrometer_table = column_count > max_column_count and not columns.has_unrelated_names
    if is_confirmed_group or is_spectrometer_table:
        return
    labels = columns.format_labels()
    advice = "select the readings with columns (--columns)"
    if columns.has_unrelated_names and score == 0:
        raise ValueError(f"the roles of the columns {labels} are unknown; {advice}")
    if _has_foreign_column(values, candidate.arrangement, sequence):
        raise ValueError(
            f"the columns {labels} are neither pairs nor channels of one scan: only some contain "
            f"the constant pattern; {advice}, or specify wavelengths (--wavelengths). "
            "If a comma is the decimal mark, use points"
        )


def _arrange_columns(
    columns: Columns, sequence: PatternSequence, axes: AxisOptions, max_column_count: int
) -> Candidate:
    """Arrange columns by the user's selection, or else their names, or else their values."""
    if axes.columns is not None:
        columns = select_specified_columns(columns, axes.columns)
        has_channels = axes.channel_count is not None
        arrangement = arrange_specified_columns(columns, sequence, has_channels)
        return _choose_arrangement([arrangement], sequence, axes, columns.values.shape)
    row_count, column_count = columns.values.shape
    shape = (row_count, column_count) if column_count > 1 else (row_count,)
    columns = drop_axis_columns(columns, sequence)
    named_arrangement = arrange_by_names(columns, sequence)
    if named_arrangement is not None:
        return _choose_arrangement([named_arrangement], sequence, axes, shape)
    arrangements = list_arrangements(columns.values, sequence)
    candidate = _choose_arrangement(arrangements, sequence, axes, shape)
    if not axes.has_leading_axes:
        _check_columns(columns, candidate, sequence, max_column_count)
    return candidate


def _arrange_coefficient_matrix(
    matrix: Array, basis: HadamardPatterns, options: PatternOptions
) -> Candidate:
    """Arrange signed coefficients ``(h, w)``, in which zeros were not measured."""
    order = options.read_order()
    if order is None:
        # The user passed a pattern object, which does not record the name of its order.
        is_sylvester = basis == HadamardPatterns(basis.shape, basis.count, "sylvester")
    else:
        is_sylvester = isinstance(order, str) and order == "sylvester"
        basis = HadamardPatterns(basis.shape, order=order)
    indices = basis.indices.numpy()
    coefficients = matrix.ravel()
    # A transform by Sylvester's matrix is indexed by its rows; any other is indexed by sequency.
    values = coefficients[: len(indices)] if is_sylvester else coefficients[indices]
    is_measured = np.isfinite(values) & (values != 0)
    if not is_measured.any():
        raise ValueError(
            f"the coefficient matrix of shape {matrix.shape} contains only zeros for {basis!r}"
        )
    arrangement = Arrangement("a coefficient matrix", values[is_measured], "differences")
    measured_patterns = HadamardPatterns(basis.shape, order=indices[is_measured])
    return Candidate(arrangement, measured_patterns)


def _is_coefficient_matrix(array: Array, sequence: PatternSequence, axes: AxisOptions) -> bool:
    """Check whether ``array`` is one coefficient per pixel; raise if the layout contradicts it."""
    if axes.has_leading_axes or axes.columns is not None:
        return False
    # A specified count that fits one side describes channels instead.
    if sequence.is_complete and any(side % sequence.patterns.count == 0 for side in array.shape):
        return False
    if array.shape != sequence.patterns.shape:
        return False
    if sequence.layout == "pairs" and (array < 0).any() and (array > 0).any():
        raise ValueError(
            f"counts has negative values and the image's shape {array.shape}, but layout is "
            "'pairs'; for a coefficient matrix, pass layout='differences' (--layout differences), "
            "and for channels, specify count (--count)"
        )
    return sequence.layout == "differences"


def _arrange_counts(
    content: Table | Array, sequence: PatternSequence, options: PatternOptions, axes: AxisOptions
) -> Candidate:
    """Assign the axes of a table or an array to readings, channels and frames."""
    if isinstance(content, Table):
        columns = resolve_blank_rows(content, sequence)
        max_column_count = _MAX_CHECKED_TABLE_COLUMNS
    else:
        array = np.atleast_1d(content.squeeze())
        if array.ndim == _MAX_AXIS_COUNT and axes.frames:
            arrangements = list_arrangements(array, sequence)
            return _choose_arrangement(arrangements, sequence, axes, array.shape)
        if array.ndim >= _MAX_AXIS_COUNT or array.size == 0:
            raise ValueError(
                f"counts has shape {content.shape}; expected one or two non-empty axes, "
                "or three with frames (--frames)"
            )
        values = array.reshape(len(array), -1)
        columns = Columns(values, [""] * values.shape[1])
        max_column_count = _MAX_CHECKED_ARRAY_COLUMNS
    has_pandas_index = columns.names[:2] == ["", "0"]
    matrix = columns.values[:, 1:] if has_pandas_index else columns.values
    basis = sequence.patterns.walsh_basis
    if basis is not None and _is_coefficient_matrix(matrix, sequence, axes):
        return _arrange_coefficient_matrix(matrix, basis, options)
    return _arrange_columns(columns, sequence, axes, max_column_count)


def _split_passes(
    candidate: Candidate, sequence: PatternSequence, options: PatternOptions, frames: bool
) -> list[Array]:
    """Split the readings into passes, and check that their length is correct."""
    counts = candidate.arrangement.counts
    layout = candidate.arrangement.layout
    pass_count = counts.shape[-1] // candidate.pass_length
    passes = np.split(counts, pass_count, -1)
    if not sequence.is_complete:
        repeat_length = find_repeat_length(passes[0], candidate.patterns, layout)
        if repeat_length is not None:
            count = repeat_length // candidate.patterns.demodulation.shape[1]
            raise ValueError(
                f"the constant pattern recurs every {count} patterns; for repeats or frames, "
                f"specify count={count} (--count {count}), and for one scan, its full count"
            )
    if len(passes) > 1 and layout == "single" and options.layout is None and not frames:
        raise ValueError(
            f"there are {len(passes)} readings per pattern; specify layout (--layout): 'single' "
            "for repeats, or 'pairs' or 'blocks' if each pattern's complement was displayed too"
        )
    # A video can have dark frames.
    if not (frames and sequence.is_complete):
        check_repeats(passes, candidate.patterns, layout)
    return passes


def create_scan_from_counts(
    content: Table | Array, options: PatternOptions, axes: AxisOptions, saturation: float | None
) -> Acquisition:
    """Create a scan from the table or the array in a file.

    Args:
        content: The numbers in the file.
        options: The description of the patterns.
        axes: The description of the columns and the leading axes.
        saturation: As for :class:`Acquisition`.

    Returns:
        The scan.

    Raises:
        ValueError: If the numbers do not fit the patterns, or fit them in several ways.
    """
    sequence = build_pattern_sequence(options)
    candidate = _arrange_counts(content, sequence, options, axes)
    arrangement = candidate.arrangement
    passes = _split_passes(candidate, sequence, options, axes.frames)
    is_rgb = axes.rgb or (arrangement.is_rgb and axes.wavelengths is None)
    has_named_channels = is_rgb or axes.wavelengths is not None
    # Without several passes or named channels, a video's frames are the file's rows or columns.
    has_frame_passes = axes.frames and (len(passes) > 1 or has_named_channels)
    if has_frame_passes and passes[0].ndim < _MAX_AXIS_COUNT:
        passes = [np.stack(passes)]
    frame_shape = passes[0].shape[1:] if axes.frames else passes[0].shape
    has_channels = len(frame_shape) > 1
    wavelengths = axes.wavelengths
    if wavelengths is None and has_channels and not is_rgb:
        wavelengths = arrangement.wavelengths
    is_numbered = wavelengths is None and has_channels and not is_rgb
    if is_numbered:
        wavelengths = np.arange(frame_shape[-2])
    scan = Acquisition.from_repeats(
        passes,
        candidate.patterns,
        wavelengths,
        saturation=saturation,
        layout=arrangement.layout,
        frames=axes.frames,
        rgb=is_rgb,
    )
    if is_numbered:
        scan.wavelength_unit = "channel"
    return scan
