"""Selection and arrangement of the readings among the columns of a table."""

import re
import reprlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from spyrit_deepem.calibration.evidence import DECISIVE_LOG_EVIDENCE
from spyrit_deepem.io.arrays import Array, pad_with_nan
from spyrit_deepem.io.scans.arrangements import MIN_AXIS_LENGTH, Arrangement, arrange_rows
from spyrit_deepem.io.scans.column_names import (
    Role,
    classify_column,
    parse_nanometers_per_unit,
    parse_wavelengths,
)
from spyrit_deepem.io.scans.constant_pattern import compute_contrast, has_constant_pattern
from spyrit_deepem.io.scans.options import PatternSequence, ReadOptions
from spyrit_deepem.io.scans.table import Table
from spyrit_deepem.io.scans.traces import compute_leading_evidence
from spyrit_deepem.operators.hadamard import HadamardPatterns

LOG_OPTIONS = ("pattern_column", "polarity_column", "channel_column", "monitor_column")
_ADVICE = "select the readings with columns (--columns)"
#: A table with more unnamed columns is a spectrometer's, in which dark channels are normal.
_MAX_CHECKED_COLUMNS = 4
#: Below this contrast, a channel lacks the constant pattern even if it is dim and noisy.
_LOW_CONTRAST = 0.3
#: The medians of positive and negative readings differ by less than this fraction of the range.
_MAX_MEDIAN_DIFFERENCE = 0.25
#: The constant pattern has twice the light of a half-lit one; the rest is a margin for noise.
_MAX_FLUX_RATIO = 2.5


def _check_pattern_indices(table: Table, column: int, sequence: PatternSequence) -> None:
    """Check that a column of indices is a counter, or agrees with the specified order."""
    # Both readings of a pair may have their own row, and a repeat lists the patterns again.
    values = table.parse_columns([column])
    indices = np.array(list(dict.fromkeys(values[np.isfinite(values)].tolist())))
    if (np.diff(indices) > 0).all():
        return
    patterns = sequence.patterns
    expected = patterns.indices.numpy() if isinstance(patterns, HadamardPatterns) else np.empty(0)
    # The file's indices may count from 1.
    if len(expected) < len(indices) or np.ptp(indices - expected[: len(indices)]) != 0:
        raise ValueError(
            f"column {table.names[column]!r} does not match the order (--order) of "
            f"{sequence.patterns!r}; pass it as pattern_column (--pattern-column), or {_ADVICE}"
        )


def select_columns(table: Table, sequence: PatternSequence, options: ReadOptions) -> list[int]:
    """List the user's ``columns``, or else the numeric ones that have no other purpose.

    Raises:
        ValueError: If there is no such column, or a column of indices contradicts ``sequence``.
    """
    if options.columns is not None:
        labels = options.columns.split(",") if isinstance(options.columns, str) else options.columns
        indices = [table.find_column(label, "columns") for label in labels]
        if not indices or len(set(indices)) < len(indices):
            raise ValueError(f"columns (--columns) must list distinct columns, got {list(labels)}")
        return indices
    log_labels = {name: getattr(options, name) for name in LOG_OPTIONS}
    keys = [
        table.find_column(label, name) for name, label in log_labels.items() if label is not None
    ]
    roles = {i: classify_column(table.names[i]) for i in table.numeric_columns if i not in keys}
    for index, role in roles.items():
        if role == Role.PATTERN_INDEX and options.pattern_column is None:
            _check_pattern_indices(table, index, sequence)
    # An unnamed first column is pandas' index, which may hold wavelengths beside numbered ones.
    is_numbered = table.names[1:2] == ["0"] and table.cells[0, 0] not in ("0", "1")
    if len(roles) > 1 and not table.names[0] and all(table.names[1:]) and not is_numbered:
        roles.pop(0, None)
    ignored_roles = (Role.TIME, Role.PATTERN_INDEX, Role.STATISTIC)
    indices = [index for index, role in roles.items() if role not in ignored_roles]
    if not indices:
        column_labels = table.format_labels(table.numeric_columns)
        raise ValueError(f"the columns {column_labels} are named as times or indices; {_ADVICE}")
    return indices


def _find_role(names: Sequence[str], role: Role) -> list[int]:
    return [index for index, name in enumerate(names) if classify_column(name) == role]


def _arrange_halves(
    values: Array, names: list[str], sequence: PatternSequence
) -> list[Arrangement]:
    """Interleave the columns that are named positive and negative, if there are any."""
    positive, negative = _find_role(names, Role.POSITIVE), _find_role(names, Role.NEGATIVE)
    is_balanced = len(positive) == len(negative)
    if not (positive or negative) or not (is_balanced or sequence.is_paired):
        return []
    if not (is_balanced and sequence.is_paired):
        raise ValueError(
            f"the header names {len(positive)} positive and {len(negative)} negative columns, but "
            f"layout is {sequence.layout!r}; {_ADVICE}, or specify --layout single or pairs"
        )
    counts = np.stack([values.T[positive], values.T[negative]], -1).reshape(len(positive), -1)
    wavelengths = parse_wavelengths([names[index] for index in positive])
    sequence = replace(sequence, layout="pairs")
    if len(counts) == 1:
        counts, wavelengths = counts[0], None
    return [Arrangement("named halves", counts, sequence, wavelengths, is_grouped=True)]


def arrange_by_names(
    values: Array, names: list[str], sequence: PatternSequence
) -> list[Arrangement]:
    """List the one arrangement of columns named as halves, colours or wavelengths, or none.

    Raises:
        ValueError: If the names contradict the layout, or a wavelength is repeated.
    """
    if _find_role(names, Role.WAVELENGTH) == [0] and len(names) > 1:
        wavelengths = values[:, 0] * parse_nanometers_per_unit(names[0])
        if np.unique(wavelengths).size < wavelengths.size:
            raise ValueError(
                f"column {names[0]!r} repeats a wavelength; expected one row per channel, or pass "
                "it as channel_column (--channel-column)"
            )
        return [Arrangement("one row per channel", values[:, 1:], sequence, wavelengths)]
    halves = _arrange_halves(values, names, sequence)
    if halves:
        return halves
    colors = [_find_role(names, role) for role in (Role.RED, Role.GREEN, Role.BLUE)]
    if all(len(indices) == 1 for indices in colors):
        return [Arrangement("named colours", values.T[np.ravel(colors)], sequence, is_rgb=True)]
    return [] if parse_wavelengths(names) is None else arrange_selected(values, names, sequence)


def arrange_selected(
    values: Array, names: list[str], sequence: PatternSequence
) -> list[Arrangement]:
    """List the arrangements of columns that keep their given order, with time along the rows."""
    wavelengths = parse_wavelengths(names)
    if wavelengths is not None:
        return [Arrangement("one column per wavelength", values.T, sequence, wavelengths)]
    arrangements = arrange_rows(values, sequence, "column")
    has_named_halves = _find_role(names, Role.POSITIVE) and _find_role(names, Role.NEGATIVE)
    return arrangements[:1] if has_named_halves else arrangements


def check_columns(table: Table, indices: list[int], arrangement: Arrangement) -> None:
    """Check that all columns belong to the scan, if neither names nor options identify them.

    Raises:
        ValueError: If a column is evidently something else, such as a temperature.
    """
    sequence = arrangement.sequence
    counts = arrangement.counts[..., : sequence.pass_length]
    description = (sequence.patterns, sequence.layout)
    stems = {re.sub(r"[\d.]+", "", table.names[index].lower()) for index in indices} - {""}
    # An array has no logger's columns, so only the ambiguity of two columns requires a check.
    max_column_count = _MAX_CHECKED_COLUMNS if table.line_numbers else 2
    if len(indices) > max_column_count and len(stems) <= 1:
        return
    if arrangement.is_grouped:
        medians = np.nanmedian(counts.reshape(-1, sequence.group_size), 0)
        tolerance = _MAX_MEDIAN_DIFFERENCE * (np.nanmax(counts) - np.nanmin(counts))
        is_valid = np.ptp(medians) <= tolerance or has_constant_pattern(counts, *description)
    elif counts.ndim == 1:
        return
    elif any(has_constant_pattern(row, *description) for row in counts):
        contrasts = [abs(compute_contrast(row, *description)) for row in counts]
        # A flag has a contrast of ±1 for any scene, so it requires its own test.
        is_valid = min(contrasts) > _LOW_CONTRAST and all(len(set(row)) > 2 for row in counts)
    else:
        is_valid = len(stems) <= 1
    if not is_valid:
        raise ValueError(
            f"the columns {table.format_labels(indices)} are neither pairs nor channels of one "
            f"scan; {_ADVICE}, or specify wavelengths (--wavelengths). "
            "If a comma is the decimal mark, use points"
        )


def _is_missing_flux(number: float, readings: Array, sequence: PatternSequence) -> bool:
    """Check whether ``number`` is the reading of the constant pattern, which ``readings`` lack."""
    description = (sequence.patterns, sequence.layout)
    rows = (readings, np.r_[number, readings])
    given, completed = (
        pad_with_nan(row[: sequence.pass_length], sequence.pass_length) for row in rows
    )
    if sequence.is_paired:
        contrast = compute_contrast(completed, *description)
        return len(readings) % sequence.group_size > 0 and contrast > abs(
            compute_contrast(given, *description)
        )
    median = np.nanmedian(readings)
    if sequence.layout == "single" and not median < number <= _MAX_FLUX_RATIO * median:
        return False
    return has_constant_pattern(completed, *description) > has_constant_pattern(given, *description)


def _is_shift_likelier(readings: Array, sequence: PatternSequence) -> bool:
    """Check whether the readings decisively fit the patterns better from the second one."""
    # Both alignments lack their first reading, so that their densities are comparable.
    alignments = [np.r_[np.nan, readings[1:]], np.r_[np.nan, readings]]
    if np.diff(compute_leading_evidence(alignments, sequence)) <= DECISIVE_LOG_EVIDENCE:
        return False
    # A reading that was lost later shifts most of the scan too, but not its start.
    prefixes = [row[: MIN_AXIS_LENGTH * sequence.group_size] for row in alignments]
    return bool(np.diff(compute_leading_evidence(prefixes, sequence)) >= 0)


def check_last_title(title: str, readings: Array, sequence: PatternSequence) -> None:
    """Check that the text above a single column is not its first reading, such as ``about 1994``.

    Raises:
        ValueError: If the ``(n,)`` readings evidently start at the second of the scan.
    """
    number = re.search(r"-?\d+(\.\d+)?", title)
    length = len(readings)
    is_one_short = length % sequence.group_size or (length + 1) % sequence.pass_length == 0
    if not (number or (title and is_one_short)):
        return
    has_flux = number and _is_missing_flux(float(number[0]), readings, sequence)
    if has_flux or _is_shift_likelier(readings, sequence):
        raise ValueError(
            f"the first cell, {reprlib.repr(title)}, is not a plain number, but the other readings "
            "start at the second of the scan; write the first one or nan, or # before a title"
        )
