"""The calibration of a batch: all scans as an ideal rig's, then the suspect ones one by one."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from spyrit_deepem.calibration.conversion.measurements import convert_summary
from spyrit_deepem.calibration.geometry import Array, ScanGeometry
from spyrit_deepem.calibration.model.output import get_lamp_drift
from spyrit_deepem.calibration.model.repair import ScanRepair, repair_scan
from spyrit_deepem.calibration.model.state import FitPrior
from spyrit_deepem.calibration.output import Calibration
from spyrit_deepem.calibration.readings import Readings
from spyrit_deepem.calibration.screening import find_suspect_scans
from spyrit_deepem.calibration.summary import Summary, summarize_counts
from spyrit_deepem.utils.chunks import concatenate_records, map_records


def convert_to_array(tensor: Tensor) -> Array:
    """Copy a tensor to the float64 NumPy array of the fit, with NaN for infinities."""
    return tensor.detach().cpu().double().nan_to_num(*[torch.nan] * 3).numpy()


def get_default_dark(readings: Readings) -> Array:
    """Return the ``(B, 1)`` declared dark level, or zero."""
    detector = readings.detector
    return convert_to_array(torch.zeros(len(readings), 1) if detector is None else detector.dark)


def convert_rows(
    summary: Summary, readings: Readings, geometry: ScanGeometry, is_spectral: bool
) -> Calibration:
    """Convert a summary to measurements, and report the scans that overrule their detector."""
    measurements, mismatch = convert_summary(
        summary, geometry, readings.detector, readings.precision, True, is_spectral
    )
    calibration = Calibration.from_measurements(measurements)
    if readings.detector is None or torch.compiler.is_exporting():
        return calibration
    return calibration.report_rows("noise_mismatch", mismatch[:, 0].isfinite(), mismatch[:, 0])


def transfer_summary(summary: Summary, repair: ScanRepair, counts: Tensor) -> Summary:
    """Move the summary of a fit to the device of the counts, and let gradients reach those.

    The corrections of ``repair`` are constants for the gradients.
    """

    def move_tensor(tensor: Tensor) -> Tensor:
        return (tensor.to(counts.dtype) if tensor.is_floating_point() else tensor).to(counts.device)

    summary = map_records(move_tensor, summary)
    if not counts.requires_grad:
        return summary
    state = repair.state
    gain = repair.sequence.signs / state.modulation.compute_gain(state.baseline.level)
    arranged = counts[:, move_tensor(torch.from_numpy(repair.sequence.sources))]
    arranged = arranged * move_tensor(torch.from_numpy(gain))
    values = summarize_counts(arranged, state.geometry, counts.dtype).values
    is_used = summary.relative_variance < torch.inf
    return replace(summary, values=summary.values + (values - values.detach()) * is_used)


def convert_repair(repair: ScanRepair, readings: Readings, is_spectral: bool) -> Calibration:
    """Convert the repair of one scan to its calibration, on the device of its ``readings``."""
    state = repair.state
    summary = transfer_summary(repair.summary, repair, readings.counts)
    calibration = convert_rows(summary, readings, state.geometry, is_spectral)
    drift = calibration.drift + get_lamp_drift(state)
    return replace(
        calibration, drift=drift, diagnostics=(*repair.diagnostics, *calibration.diagnostics)
    )


def replace_rows(
    calibration: Calibration,
    is_replaced: Tensor,
    calibrate_row: Callable[[int], Calibration | None],
) -> Calibration:
    """Replace the rows that ``is_replaced`` selects, unless ``calibrate_row`` returns None."""
    results = ((row, calibrate_row(row)) for row in is_replaced.nonzero()[:, 0].tolist())
    parts = {row: part.offset_images(row) for row, part in results if part is not None}
    if not parts:
        return calibration
    kept = tuple(item for item in calibration.diagnostics if item.images[0] not in parts)
    merged = concatenate_records([replace(calibration, diagnostics=kept), *parts.values()])
    order = torch.arange(len(is_replaced), device=is_replaced.device)
    order[list(parts)] = len(order) + torch.arange(len(parts), device=order.device)
    return replace(
        map_records(lambda tensor: tensor[order], merged), diagnostics=merged.diagnostics
    )


def screen_scans(readings: Readings, geometry: ScanGeometry) -> tuple[Summary, Calibration, Tensor]:
    """Calibrate scans as an ideal rig's, and find the ``(B,)`` scans that are not."""
    summary = summarize_counts(readings.counts, geometry, readings.precision)
    calibration = convert_rows(summary, readings, geometry, is_spectral=False)
    is_suspect = find_suspect_scans(
        summary, calibration.measurements, geometry, True, readings.is_nonnegative
    )
    return summary, calibration, is_suspect


def calibrate_scans(readings: Readings, geometry: ScanGeometry) -> Calibration:
    """Calibrate independent scans."""
    _, calibration, is_suspect = screen_scans(readings, geometry)

    def calibrate_row(row: int) -> Calibration | None:
        scan = readings[row : row + 1]
        prior = FitPrior(get_default_dark(scan).item())
        repair = repair_scan(convert_to_array(scan.counts[0]), geometry, prior, scan.is_nonnegative)
        return None if repair is None else convert_repair(repair, scan, is_spectral=False)

    return replace_rows(calibration, is_suspect, calibrate_row)
