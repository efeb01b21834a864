"""A test of whether the readings have another layout. It is named, and never changed."""

from dataclasses import replace

import numpy as np

from spyrit_deepem.acquisition.layouts import SPLIT_LAYOUTS
from spyrit_deepem.calibration.diagnostics import Diagnostic, build_diagnostic
from spyrit_deepem.calibration.evidence import compute_log_evidence
from spyrit_deepem.calibration.geometry import Array, ScanGeometry
from spyrit_deepem.calibration.model.spectrum import compute_median
from spyrit_deepem.calibration.model.state import FitState
from spyrit_deepem.calibration.significance import DECISIVE_LOG_EVIDENCE

#: Faults move the evidence of a layout too, by up to this much per reading.
_MARGIN_PER_READING = 0.05


def _holds_unpaired_readings(readings: Array, geometry: ScanGeometry) -> bool:
    """Check for pairs whose dark reading is lit, and whose sums hold the image too."""
    if geometry.group_size != 2 or geometry.dc_group is None:
        return False
    first, second = geometry.to_groups(readings - compute_median(readings))[:, 0]
    order = np.argsort(-geometry.prior_variances.value.numpy())
    strong, weak = order[: len(order) // 8], order[len(order) // 2 :]
    sums, values = np.square(np.diff(first + second, append=np.nan)) / 2, np.square(first - second)
    # A dark reading is far below the others; that of any other pattern is among them.
    typical_range = np.nanmax(np.abs(np.delete([first, second], geometry.dc_group, 1)), initial=0)
    is_lit = abs(second[geometry.dc_group]) < min(
        abs(first[geometry.dc_group]) / 2, 1.5 * typical_range
    )
    is_lit &= (
        second[geometry.dc_group] > -0.8 * abs(compute_median(readings))
        or compute_median(readings) < typical_range / 10
    )
    return bool(
        is_lit
        and compute_median(sums[strong])
        > max(compute_median(values[strong]) / 4, 2 * compute_median(sums[weak]))
    )


def check_layout(state: FitState) -> Diagnostic | None:
    """Return an ``inconsistent`` diagnostic if another layout explains more than all faults do."""
    geometry = state.geometry
    readings, _ = rows = np.where(state.is_present, [state.readings, state.corrected], np.nan)
    other = SPLIT_LAYOUTS[geometry.layout == "pairs"]
    gain = compute_log_evidence(rows[:1], geometry.patterns, other, geometry.cache)[0]
    gain -= compute_log_evidence(rows, geometry.patterns, geometry.layout, geometry.cache).max()
    names = repr(other)
    if gain < DECISIVE_LOG_EVIDENCE + _MARGIN_PER_READING * len(readings):
        if geometry.layout != "pairs" or not _holds_unpaired_readings(readings, geometry):
            return None
        names, gain = "'single' or 'differences'", 0.0
    description = f"layout (--layout) {names} fits better; log evidence, if it is known"
    return replace(build_diagnostic("inconsistent", gain, corrected=False), description=description)
