"""A test of whether the readings have another layout. It is named, and never changed."""

from dataclasses import replace

import numpy as np

from spyrit_deepem.acquisition.layouts import SPLIT_LAYOUTS
from spyrit_deepem.calibration.diagnostics import Diagnostic, build_diagnostic
from spyrit_deepem.calibration.evidence import compute_log_evidence
from spyrit_deepem.calibration.geometry import Array, ScanGeometry, get_geometry
from spyrit_deepem.calibration.model.spectrum import compute_median
from spyrit_deepem.calibration.model.state import FitState
from spyrit_deepem.calibration.significance import DECISIVE_LOG_EVIDENCE

#: Faults move the evidence of a layout too, by up to this much per reading.
_MARGIN_PER_READING = 0.05
#: A drift spreads the sums of the right layout by at most this factor more than those of the other.
_MAX_SPREAD_RATIO = 4.0


def _measure_spread_of_sums(readings: Array, geometry: ScanGeometry) -> float:
    """Return the mean absolute deviation of the complete sums from their median."""
    sums = geometry.to_groups(readings).sum(0).ravel()
    deviations = np.abs(sums - compute_median(sums))
    return float(np.nansum(deviations) / max(np.isfinite(deviations).sum(), 1))


def _measure_strong_sums(readings: Array, geometry: ScanGeometry) -> float:
    """Return the median squared change of the sums, among the groups with the most signal."""
    changes = np.diff(geometry.to_groups(readings)[:, 0].sum(0), append=np.nan)
    variances = geometry.prior_variances.value.numpy()[:: geometry.values_per_group]
    return compute_median(np.square(changes[np.argsort(-variances)[: len(changes) // 8]])) / 2


def _holds_unpaired_readings(readings: Array, geometry: ScanGeometry) -> bool:
    """Check for pairs whose dark reading is lit, and whose sums hold the image too."""
    if geometry.layout != "pairs" or geometry.group_size != 2 or geometry.dc_group is None:
        return False
    center = compute_median(readings)
    pairs = geometry.to_groups(readings - center)[:, 0]
    bright, dark = pairs[:, geometry.dc_group]
    typical_range = np.nanmax(np.abs(np.delete(pairs, geometry.dc_group, 1)), initial=0)
    # A dark reading is far below the others, and near zero unless they are signed.
    is_lit = abs(dark) < min(abs(bright) / 2, 1.5 * typical_range)
    is_lit &= dark > -0.8 * abs(center) or center < typical_range / 10
    order = np.argsort(-geometry.prior_variances.value.numpy())
    strong_energy = compute_median(np.square(pairs[0] - pairs[1])[order[: len(order) // 8]])
    noise_energy = compute_median(np.square(np.diff(pairs.sum(0)))) / 2
    return bool(
        is_lit
        and _measure_strong_sums(readings, geometry) > max(strong_energy / 4, 4 * noise_energy)
    )


def check_layout(state: FitState) -> Diagnostic | None:
    """Return an ``inconsistent`` diagnostic if another layout explains more than all faults do."""
    geometry = state.geometry
    readings, _ = rows = np.where(state.is_present, [state.readings, state.corrected], np.nan)
    other = SPLIT_LAYOUTS[geometry.layout == "pairs"]
    gain = compute_log_evidence(rows[:1], geometry.patterns, other, geometry.cache)[0]
    gain -= compute_log_evidence(rows, geometry.patterns, geometry.layout, geometry.cache).max()
    other_geometry = get_geometry(geometry.cache, other, len(readings))
    # A fault that the fit has missed lowers the evidence too, but the other sums are no cleaner.
    is_cleaner = _measure_strong_sums(readings, other_geometry) < _measure_strong_sums(
        rows[1], geometry
    )
    # Their changes ignore a step, which a point source in the corner gives between the blocks.
    given_spread, other_spread = (
        _measure_spread_of_sums(readings, item) for item in (geometry, other_geometry)
    )
    is_cleaner &= other_spread < _MAX_SPREAD_RATIO * given_spread
    names = repr(other)
    if gain < DECISIVE_LOG_EVIDENCE + _MARGIN_PER_READING * len(readings) or not is_cleaner:
        if not _holds_unpaired_readings(readings, geometry):
            return None
        names, gain = "'single' or 'differences'", 0.0
    description = f"layout (--layout) {names} fits better; log evidence, if it is known"
    return replace(build_diagnostic("inconsistent", gain, corrected=False), description=description)
