"""Logs, in which columns state the pattern, the polarity or the channel of each row."""

from dataclasses import replace

import numpy as np

from spyrit_deepem.io.arrays import Array
from spyrit_deepem.io.scans.arrangements import Arrangement
from spyrit_deepem.io.scans.column_names import Role, classify_column, parse_wavelengths
from spyrit_deepem.io.scans.options import PatternSequence, ReadOptions, count_groups
from spyrit_deepem.io.scans.table import Table, parse_number

#: Above this ratio of array elements to rows, the labels do not describe repeats of one scan.
_MAX_SPARSITY = 16


def _number_labels(labels: Array) -> tuple[Array, Array]:
    """Return the distinct labels in order of appearance, and each element's index among them."""
    distinct_labels, first_indices, inverse = np.unique(labels, True, True)
    order = first_indices.argsort()
    return distinct_labels[order], order.argsort()[inverse]


def _count_occurrences(*keys: Array) -> Array:
    """Count for each element the earlier ones with the same non-negative integer keys."""
    flat_keys = np.ravel_multi_index(keys, [key.max() + 1 for key in keys])
    order = flat_keys.argsort(stable=True)
    return order.argsort() - np.searchsorted(flat_keys[order], flat_keys)


def _parse_members(labels: Array, sequence: PatternSequence) -> Array:
    """Convert polarities to 0 (positive) or 1 (negative), and phases to their rank."""
    distinct_labels, inverse = _number_labels(labels)
    numbers = np.array([parse_number(label) for label in distinct_labels], np.float64)
    roles = [classify_column(label) for label in distinct_labels]
    ranks = None
    if np.isfinite(numbers).all() and len(set(numbers)) <= sequence.group_size:
        ranks = numbers != 1 if sequence.group_size == 2 else np.unique(numbers, False, True)[1]
    elif set(roles) <= {Role.POSITIVE, Role.NEGATIVE}:
        ranks = np.array([role == Role.NEGATIVE for role in roles])
    if ranks is None or not sequence.is_paired:
        raise ValueError(
            f"polarity_column (--polarity-column) has {distinct_labels[:5].tolist()} in layout "
            f"{sequence.layout!r}; expected positive and negative, + and -, 1 and another number, "
            "or phases, in layout 'pairs'"
        )
    return ranks.astype(int)[inverse]


def _list_sequences(ids: Array, sequence: PatternSequence) -> dict[str, PatternSequence]:
    """Select the patterns that distinct ``ids`` denote, for each origin (0 or 1) that they fit."""
    group_count = count_groups(sequence.patterns)
    origins = [origin for origin in (0, 1) if np.isin(ids - origin, range(group_count)).all()]
    if not origins:
        raise ValueError(
            f"pattern_column (--pattern-column) has values from {ids.min():g} to {ids.max():g}; "
            f"expected integers that count the {group_count} patterns of order from 0 or 1"
        )
    sequence = replace(sequence, is_complete=True)
    return {f"patterns from {n}": sequence.select_groups(ids.astype(int) - n) for n in origins}


def _sort_readings(
    arrangement: Arrangement, table: Table, rows: Array, options: ReadOptions
) -> list[Arrangement]:
    """Return one arrangement per origin of the pattern numbers; none without a complete pair."""
    sequence = arrangement.sequence
    group_size = sequence.group_size
    rows = rows.repeat(group_size if arrangement.is_grouped else 1)

    def get_labels(option: str) -> Array:
        return table.cells[rows, table.find_column(getattr(options, option), option)].astype(str)

    # Without pattern numbers, all ids are 0 and `passes` counts the pairs.
    channels = ids = np.zeros(len(rows), int)
    sequences = {"": sequence}
    id_count = 1
    layout = "pairs" if sequence.is_paired else sequence.layout
    if options.channel_column is not None:
        names, channels = _number_labels(get_labels("channel_column"))
        arrangement = replace(arrangement, wavelengths=parse_wavelengths(names))
    if options.pattern_column is not None:
        column = table.find_column(options.pattern_column, "pattern_column")
        distinct_ids, ids = _number_labels(table.parse_columns([column])[rows, 0])
        sequences = _list_sequences(distinct_ids, sequence)
        id_count = count_groups(next(iter(sequences.values())).patterns)
    if options.polarity_column is None:
        passes, members = np.divmod(_count_occurrences(channels, ids), group_size)
    else:
        members = _parse_members(get_labels("polarity_column"), sequence)
        passes = _count_occurrences(channels, ids, members)
    if members.max() < group_size - 1:
        return []
    shape = (channels.max() + 1, passes.max() + 1, id_count, group_size)
    if np.prod(shape) > _MAX_SPARSITY * max(len(rows), sequence.pass_length):
        raise ValueError(
            f"the {len(rows)} readings have (channels, repeats, patterns) = {np.array(shape[:3])}; "
            "check pattern_column (--pattern-column) and channel_column (--channel-column)"
        )
    counts = np.full((*arrangement.counts.shape[:-1], *shape), np.nan)
    counts[..., channels, passes, ids, members] = arrangement.counts
    if options.pattern_column is None and options.polarity_column is None:
        layout = sequence.layout
    elif id_count > 1 and group_size > 1 and (np.diff(members[passes + channels == 0]) >= 0).all():
        counts, layout = counts.swapaxes(-1, -2), "blocks"
    counts = counts.reshape(-1, np.prod(shape[1:]))
    arrangement = replace(arrangement, counts=counts[0] if len(counts) == 1 else counts)
    return [
        replace(arrangement, description=text, sequence=replace(selection, layout=layout))
        for text, selection in sequences.items()
    ]


def sort_log(
    arrangements: list[Arrangement], table: Table, rows: Array, options: ReadOptions
) -> list[Arrangement]:
    """Sort the readings of a log into channels, passes and pairs; the patterns keep their sequence.

    Args:
        arrangements: The selected columns as pairs, if they can be, and then as channels.
        table: The log.
        rows: The indices of the table's rows that the counts follow.
        options: The columns of the labels.

    Returns:
        The arrangements that agree with the labels. Readings that the log lacks are NaN.

    Raises:
        ValueError: If a label is invalid, or no pair is complete.
    """
    candidates = arrangements if options.polarity_column is None else arrangements[-1:]
    results = [
        result for item in candidates for result in _sort_readings(item, table, rows, options)
    ]
    if not results:
        raise ValueError("the log has no complete pair of readings; check layout (--layout)")
    return results
