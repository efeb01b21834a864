"""Checks of a file's structure that use the constant pattern.

Light is non-negative, so no measurement of a Hadamard or Fourier scan exceeds that of the constant
pattern. Its index therefore shows which axis holds the readings, and where a repeat starts.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch

from spyrit_deepem.acquisition.layouts import (
    SPLIT_LAYOUTS,
    convert_blocks_to_pairs,
    demodulate_readings,
)
from spyrit_deepem.io.arrays import Array
from spyrit_deepem.operators.base import Patterns
from spyrit_deepem.operators.hadamard import HadamardPatterns

#: Fewer measurements give no reliable median, and their largest is often the first by chance.
MIN_MEASUREMENT_COUNT = 8
#: The contrast is 1 for the correct arrangement, and at most about 1/2 for a wrong one.
_HIGH_CONTRAST = 0.6
#: Evenly spaced channels suffice for these checks, whose cost is then independent of L.
_MAX_SAMPLED_CHANNELS = 16
#: The constant pattern is distinct at this multiple of the median magnitude: 8 standard deviations
#: of pure noise. A dim scan or a point source does not reach it.
_DISTINCT_RATIO = 12
#: A repeat of the constant pattern reaches this fraction of the first, even if the lamp drifts.
_MIN_REPEAT_FRACTION = 0.3
#: A pattern of high sequency with this fraction of the flux is classified as constant.
_RECURRENCE_FRACTION = 0.7
#: Measurements of two repeats that differ by this fraction of the flux are not the same pattern's.
_MAX_REPEAT_DIFFERENCE = 0.35
#: Repeats may differ in this fraction of their measurements, because of outliers.
_MAX_OUTLIER_FRACTION = 0.05
#: Below this sum of row and column sequency, one pattern can cover most of an off-centre object.
_MIN_HIGH_SEQUENCY = 8


def sample_channels(counts: Array) -> Array:
    """Select evenly spaced rows of ``(..., T)`` as float64, with NaN for non-finite values."""
    rows = counts.reshape(-1, counts.shape[-1])
    sampled_rows = rows[:: math.ceil(len(rows) / _MAX_SAMPLED_CHANNELS)].astype(np.float64, "C")
    return np.where(np.isfinite(sampled_rows), sampled_rows, np.nan)


def sum_measurements(counts: Array, patterns: Patterns, layout: str) -> Array:
    """Demodulate one pass ``(..., T)``, and sum sampled channels to ``(M,)``; NaN counts as 0."""
    values = torch.from_numpy(sample_channels(counts))
    if layout == "blocks":
        values = convert_blocks_to_pairs(values, patterns)
    if layout in SPLIT_LAYOUTS:
        values = demodulate_readings(values, patterns)
    elif layout == "single":
        # The median reading is that of a half-lit pattern.
        values = values - values.nanmedian(1, keepdim=True).values
    return values.nansum(0).numpy()


def compute_contrast(counts: Array, patterns: Patterns, layout: str) -> float:
    """Compute the constant pattern's measurement in one pass, relative to its upper bound.

    Returns:
        About 1 if the pass is arranged as assumed, or about -1 if its sign is also inverted;
        0 if the scan has no constant pattern.
    """
    values = sum_measurements(counts, patterns, layout)
    bound = np.abs(values).max()
    if layout in SPLIT_LAYOUTS:
        # All mirrors on and all mirrors off span the range of the readings.
        readings = sample_channels(counts)
        bound = np.fmax(bound, np.nansum(np.fmax.reduce(readings, 1) - np.fmin.reduce(readings, 1)))
    if patterns.dc_index is None or not bound:
        return 0
    return float(values[patterns.dc_index] / bound)


def _is_dc_measurement_distinct(values: Array, patterns: Patterns) -> bool:
    """Check whether the constant pattern is far above the other measurements ``(M,)``."""
    if patterns.dc_index is None or patterns.count < MIN_MEASUREMENT_COUNT:
        return False
    magnitudes = np.abs(np.delete(values, patterns.dc_index))
    # Zeros are missing values, or photon counts too low to indicate the noise.
    magnitudes = magnitudes[magnitudes > 0]
    typical_magnitude = np.median(magnitudes) if magnitudes.size else 0
    dc_magnitude = abs(values[patterns.dc_index])
    return bool(dc_magnitude > _DISTINCT_RATIO * typical_magnitude)


def has_constant_pattern(counts: Array, patterns: Patterns, layout: str) -> bool:
    """Check whether one pass ``(..., T)`` clearly has the constant pattern at its index."""
    is_distinct = _is_dc_measurement_distinct(sum_measurements(counts, patterns, layout), patterns)
    return is_distinct and abs(compute_contrast(counts, patterns, layout)) > _HIGH_CONTRAST


def check_repeats(passes: Sequence[Array], patterns: Patterns, layout: str) -> None:
    """Check that every pass contains the constant pattern at the same index as the first.

    Args:
        passes: The counts ``(..., T)`` of each pass.
        patterns: The patterns of one pass.
        layout: The assumed layout.

    Raises:
        ValueError: If the passes are not repeats of ``patterns``.
    """
    if len(passes) == 1 or patterns.dc_index is None:
        return
    measurements = np.stack([sum_measurements(counts, patterns, layout) for counts in passes])
    if not _is_dc_measurement_distinct(measurements[0], patterns):
        return
    dc_measurements = measurements[:, patterns.dc_index]
    fractions = dc_measurements[1:] / dc_measurements[0]
    # An exact zero is a missing reading.
    fractions = fractions[fractions != 0]
    if fractions.size == 0:
        return
    median_fraction = np.median(fractions)
    if median_fraction < _MIN_REPEAT_FRACTION:
        raise ValueError(
            f"the counts and the patterns do not match: there are readings for {len(passes)} "
            f"repeats of M={patterns.count} patterns in layout {layout!r}, but the constant "
            f"pattern of the later ones is {median_fraction:.2g} times that of the first; "
            f"expected at least {_MIN_REPEAT_FRACTION}. Check size (--size), count (--count), "
            "layout (--layout) and samples_per_pattern (--samples-per-pattern)"
        )


def find_repeat_length(counts: Array, patterns: Patterns, layout: str) -> int | None:
    """Find repeats within counts that are assumed to be one pass.

    Args:
        counts: The readings, of shape ``(..., T)``.
        patterns: The patterns of one pass.
        layout: The assumed layout.

    Returns:
        The number of measurements after which the constant pattern recurs, or None.
    """
    values = sum_measurements(counts, patterns, layout)
    dc_index = patterns.dc_index
    if dc_index is None or not _is_dc_measurement_distinct(values, patterns):
        return None
    fractions = values / values[dc_index]
    sequencies = None
    if isinstance(patterns, HadamardPatterns):
        sequencies = torch.stack(patterns.get_sequencies()).sum(0).numpy()
    lengths = np.flatnonzero(fractions[dc_index:] >= _RECURRENCE_FRACTION)
    min_length = max(MIN_MEASUREMENT_COUNT, dc_index + 1)
    for length in lengths[(lengths >= min_length) & (lengths <= len(values) - min_length)].tolist():
        if fractions[dc_index::length].min() < _RECURRENCE_FRACTION:
            continue
        # A small object makes many patterns bright, but not the same ones in each part.
        is_different = np.abs(fractions[length:] - fractions[:-length]) > _MAX_REPEAT_DIFFERENCE
        is_fine = sequencies is None or sequencies[dc_index::length].max() >= _MIN_HIGH_SEQUENCY
        if is_fine and is_different.mean() <= _MAX_OUTLIER_FRACTION:
            return length
    return None
