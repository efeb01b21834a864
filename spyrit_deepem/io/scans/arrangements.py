"""Assignment of an array's axes to readings, channels and frames, and the choice among them."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from spyrit_deepem.acquisition.scan import RGB_CHANNEL_COUNT
from spyrit_deepem.calibration.evidence import DECISIVE_LOG_EVIDENCE, compute_log_evidence
from spyrit_deepem.io.arrays import Array, pad_with_nan
from spyrit_deepem.io.scans.column_names import WAVELENGTH_RANGE
from spyrit_deepem.io.scans.constant_pattern import MIN_MEASUREMENT_COUNT, sample_channels
from spyrit_deepem.io.scans.options import PatternSequence, ReadOptions

#: This many readings are sorted by chance with a probability of less than 1e-12.
MIN_AXIS_LENGTH = 16
#: The leading values that identify a counter; a trace has too many to test them all.
_MAX_TESTED_LENGTH = 2**12
#: The cycle of a column that labels the members of a pair, or of three or four phases.
_CYCLE_LENGTHS = (2, 3, 4)
#: Fewer readings of one pattern are often sorted by chance.
_MIN_LABEL_COUNT = 5
#: The log prior of a convention, in nats per reading. It exceeds what an arrangement with many
#: short channels gains from fitting the level and the noise of each.
_CONVENTION_LOG_PRIOR = 0.2


@dataclass(frozen=True)
class Arrangement:
    """One interpretation of the numbers in a file.

    Attributes:
        description: A phrase for error messages.
        counts: ``(..., R·T)``: the readings of all R passes along the last axis.
        sequence: The patterns and the layout of one pass.
        wavelengths: The wavelengths that the file gives for the axis before the last.
        is_rgb: Whether the file names that axis red, green and blue.
        is_grouped: Whether one axis of the file was classified as the pair or the phases.
        convention_count: How many conventions it follows: the documented orientation, complete
            pairs, and complete passes.
        warning: What is incomplete at the end of the file.
        trace_clock: As in :class:`Acquisition`.
    """

    description: str
    counts: Array
    sequence: PatternSequence
    wavelengths: Array | None = None
    is_rgb: bool = False
    is_grouped: bool = False
    convention_count: int = 0
    warning: str = ""
    trace_clock: tuple[float, float] | None = None


def is_counter(values: Array) -> bool:
    """Check for sorted values such as times, or for a short cycle such as +1, -1, +1, -1."""
    # The first value may be a header.
    values = values[1:_MAX_TESTED_LENGTH].astype(np.float64)
    values = values[np.isfinite(values)]
    steps = np.diff(values)
    is_cyclic = any(np.array_equal(values[step:], values[:-step]) for step in _CYCLE_LENGTHS)
    # Readings that are zero except for one final count are sorted too, but increase only once.
    is_varying = len(values) >= MIN_AXIS_LENGTH - 1 and np.count_nonzero(steps) > 1
    return bool(is_varying and (is_cyclic or (steps >= 0).all()))


def find_reading_columns(rows: Array) -> slice:
    """Exclude the outer columns of times, indices or signs, which readings never resemble."""
    start, stop = 0, rows.shape[1]
    while start < stop - 1 and is_counter(rows[:, start]):
        start += 1
    while start < stop - 1 and is_counter(rows[:, stop - 1]):
        stop -= 1
    return slice(start, stop)


def arrange_rows(rows: Array, sequence: PatternSequence, axis_name: str) -> list[Arrangement]:
    """List the arrangements of ``(..., rows, columns)`` in which time follows the rows."""
    counts = rows[..., 0] if rows.shape[-1] == 1 else rows.swapaxes(-1, -2)
    is_tall = axis_name == "column" and rows.shape[-2] >= rows.shape[-1]
    channels = Arrangement(f"one {axis_name} per channel or frame", counts, sequence)
    if not sequence.is_paired or rows.shape[-1] != sequence.group_size:
        return [replace(channels, convention_count=is_tall)]
    counts = rows.reshape(*rows.shape[:-2], -1)
    description = f"groups of {sequence.group_size} readings"
    groups = Arrangement(description, counts, replace(sequence, layout="pairs"), is_grouped=True)
    return [replace(groups, convention_count=1), channels]


def _arrange_labeled_rows(rows: Array, sequence: PatternSequence, name: str) -> list[Arrangement]:
    """Arrange the rows after the first, if that can hold wavelengths or numbers of the columns."""
    labels = rows[0].astype(np.float64)
    steps = np.diff(labels)
    are_wavelengths = WAVELENGTH_RANGE[0] <= labels.min() and labels.max() <= WAVELENGTH_RANGE[1]
    # Wavelengths may descend, but column numbers do not.
    is_sorted = (steps > 0).all() or (are_wavelengths and (steps < 0).all())
    is_surplus = (len(rows) - 1) % (sequence.pass_length if sequence.is_complete else 2) == 0
    is_plausible = is_surplus or len(labels) >= _MIN_LABEL_COUNT
    if len(rows) < 2 or not is_plausible or not (is_sorted if steps.size else labels[0] == 0):
        return []
    # pandas numbers the rows and the columns from 0. Other labels are those of channels.
    is_numbering = np.array_equal(labels, np.arange(len(labels)))
    arrangement = arrange_rows(rows[1:], sequence, name)[0 if is_numbering else -1]
    arrangement = replace(arrangement, convention_count=arrangement.convention_count + is_numbering)
    description = f"{arrangement.description}, after a label"
    return [
        replace(
            arrangement, description=description, wavelengths=labels if are_wavelengths else None
        )
    ]


def list_arrangements(array: Array, sequence: PatternSequence) -> list[Arrangement]:
    """List the interpretations of the last two axes of an array without column names."""
    arrangements = []
    for axis_name, rows in (("column", array), ("row", array.swapaxes(-1, -2))):
        if rows.ndim == 2:
            rows = rows[:, find_reading_columns(rows)]
            arrangements += _arrange_labeled_rows(rows, sequence, axis_name)
        arrangements += arrange_rows(rows, sequence, axis_name)
    return arrangements


def _match_channel_count(counts: Array, options: ReadOptions) -> Array | None:
    """Return the counts with the specified number of channels, or None if they have another."""
    if options.channel_count is None or counts.shape[-2:-1] == (options.channel_count,):
        return counts
    if options.channel_count == 1:
        return counts[..., None, :]
    is_divisible = counts.ndim == 1 and len(counts) % RGB_CHANNEL_COUNT == 0
    # A filter wheel gives one whole scan per colour.
    is_sequential = options.rgb and not options.frames and is_divisible
    return counts.reshape(RGB_CHANNEL_COUNT, -1) if is_sequential else None


def _fit_arrangement(arrangement: Arrangement, options: ReadOptions) -> Arrangement | None:
    """Cut the counts to complete pairs or frames, and pad them to whole passes; None if unfit."""
    counts = _match_channel_count(arrangement.counts, options)
    if counts is None:
        return None
    sequence = arrangement.sequence
    reading_count, pass_length = counts.shape[-1], sequence.pass_length
    unit = pass_length if options.frames and reading_count > pass_length else sequence.group_size
    ignored_count = reading_count % unit
    kept_count = reading_count - ignored_count
    if sequence.layout == "blocks" and reading_count < pass_length:
        # The position of the last block follows from the count, or else from the length.
        last_block_start = pass_length - pass_length // unit
        if kept_count <= last_block_start if sequence.is_complete else ignored_count:
            return None
    if kept_count == 0:
        return None
    if not (sequence.layout == "blocks" and sequence.is_complete):
        sequence = sequence.select_prefix(kept_count)
    # A raster scan keeps all its pixels, which would multiply the size of many short channels.
    if kept_count < min(sequence.pass_length, counts.size // reading_count):
        return None
    counts = pad_with_nan(counts[..., :kept_count], kept_count + -kept_count % sequence.pass_length)
    is_whole = reading_count % pass_length == 0
    is_partial_scan = not sequence.is_complete and reading_count == sequence.pass_length
    warning = f"the scan was interrupted: its last {ignored_count} readings are ignored"
    if ignored_count == 0:
        warning = (
            f"the scan was interrupted: its last pass has {reading_count % pass_length} of the "
            f"{pass_length} readings of layout {sequence.layout!r}"
        )
    return replace(
        arrangement,
        counts=counts,
        sequence=sequence,
        convention_count=arrangement.convention_count + (ignored_count == 0) + is_whole,
        warning="" if is_whole or is_partial_scan else warning,
    )


def _compute_mean_evidence(arrangement: Arrangement) -> tuple[float, int]:
    """Compute the log density per reading on a sample of the first pass, and the sample's size."""
    sequence = arrangement.sequence
    counts = sample_channels(arrangement.counts[..., : sequence.pass_length])
    reading_count = max(1, int(np.isfinite(counts).sum()))
    evidence = compute_log_evidence(counts, sequence.patterns, sequence.layout)
    return float(evidence.sum()) / reading_count, reading_count


def _compare_candidates(candidates: Sequence[Arrangement], shape: tuple[int, ...]) -> Arrangement:
    densities, reading_counts = zip(*map(_compute_mean_evidence, candidates), strict=True)
    margin = DECISIVE_LOG_EVIDENCE / max(reading_counts)
    log_prior = max(_CONVENTION_LOG_PRIOR, 2 * margin)
    scores = np.add(densities, [log_prior * item.convention_count for item in candidates])
    is_close = scores > scores.max() - margin
    best_candidates = [candidates[i] for i in np.flatnonzero(is_close).tolist()]
    # Unless they evidently are channels, two columns are pairs.
    best_candidates = [item for item in best_candidates if item.is_grouped] or best_candidates
    if len(best_candidates) == 1:
        return best_candidates[0]
    descriptions = [f"M={c.sequence.patterns.count} with {c.description}" for c in best_candidates]
    raise ValueError(
        f"counts of shape {shape} may be {' or '.join(descriptions)}; specify count (--count), "
        "columns (--columns) or wavelengths (--wavelengths), and write nan for a missing reading"
    )


def choose_arrangement(
    arrangements: Sequence[Arrangement], options: ReadOptions, shape: tuple[int, ...]
) -> Arrangement:
    """Choose among the arrangements that fit, and warn if the file ends early.

    Args:
        arrangements: At least one arrangement.
        options: The description of the file.
        shape: The shape of the file's counts, for error messages.

    Returns:
        The most probable arrangement, with whole passes.

    Raises:
        ValueError: If none fits, or the evidence does not decide between several.
    """
    fitted = (_fit_arrangement(arrangement, options) for arrangement in arrangements)
    candidates = [item for item in fitted if item is not None]
    sequence = arrangements[0].sequence
    if not candidates:
        channels = "" if options.channel_count is None else f" and {options.channel_count} channels"
        raise ValueError(
            f"counts of shape {shape} do not fit {sequence.patterns!r} in layout "
            f"{sequence.layout!r}{channels}; check size (--size), count (--count), "
            "layout (--layout) and columns (--columns)"
        )
    if sequence.is_complete:
        candidates = [item for item in candidates if not item.warning] or candidates
    long_candidates = [c for c in candidates if c.sequence.patterns.count >= MIN_MEASUREMENT_COUNT]
    # The evidence of a few measurements is unreliable.
    candidates = long_candidates or [max(candidates, key=lambda item: item.convention_count)]
    arrangement = candidates[0] if len(candidates) == 1 else _compare_candidates(candidates, shape)
    if arrangement.warning:
        warnings.warn(arrangement.warning, stacklevel=2)
    return arrangement
