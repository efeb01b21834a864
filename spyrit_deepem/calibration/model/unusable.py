"""Readings that carry no information whatever the image: runs of one value, and a ceiling."""

import numpy as np

from spyrit_deepem.calibration.diagnostics import build_diagnostic
from spyrit_deepem.calibration.geometry import Array, ScanGeometry
from spyrit_deepem.calibration.model.sequence import Sequence
from spyrit_deepem.calibration.significance import FALSE_ALARM_PROBABILITY

#: Shorter runs are outliers, if they are faults at all.
_MIN_RUN_LENGTH = 4
#: With more equal readings, the scan is of a dark or a flat scene.
_MAX_STUCK_FRACTION = 0.95
#: A ceiling is tied more often than the values below it, by this many standard deviations.
_CEILING_STD = 8


def find_unusable_readings(readings: Array, geometry: ScanGeometry) -> Sequence:
    """Drop the ``(T,)`` readings that are equal more often than the others make probable."""
    count = len(readings)
    starts = np.flatnonzero(np.r_[True, readings[1:] != readings[:-1]])
    lengths = np.diff(starts, append=count)
    run_values = readings[starts]
    values, frequencies = np.unique(run_values[np.isfinite(run_values)], return_counts=True)
    # Integer counts in dim light, and noiseless scans of simple scenes, have many ties.
    tie_probability = frequencies.max(initial=1) / len(starts)
    tie_count = (readings == run_values[lengths.argmax()]).sum() - lengths.max()
    tie_probability = max(tie_probability, tie_count / count)
    is_stuck = tie_probability ** (lengths - 1) * count < FALSE_ALARM_PROBABILITY
    is_stuck &= (lengths >= _MIN_RUN_LENGTH) & (lengths != geometry.group_count)
    is_stuck &= lengths @ is_stuck < _MAX_STUCK_FRACTION * np.isfinite(readings).sum()
    is_padding = is_stuck & (starts + lengths == count) & (run_values == 0)
    masks = {
        "zero_padding": is_padding.repeat(lengths),
        "outliers": (is_stuck & ~is_padding).repeat(lengths),
    }
    if geometry.layout != "differences" and len(values) > 1:
        is_ceiling = readings == values[-1]
        upper_ties = frequencies[-1 - max(4, len(values) // 50) : -1].mean()
        masks["clipping"] = is_ceiling & (
            is_ceiling.sum() > 1 + _CEILING_STD * (upper_ties - 1) ** 0.5 + upper_ties
        )
        masks["clipping"] &= len(values) > count / 8
    diagnostics = [
        build_diagnostic(kind, mask.sum(), np.flatnonzero(mask))
        for kind, mask in masks.items()
        if mask.any()
    ]
    sources = np.where(np.any(list(masks.values()), 0), -1, np.arange(count))
    return Sequence.from_sources(sources, *diagnostics)
