"""The calibration of a batch: all scans as an ideal rig's, then the suspect ones one by one."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from spyrit_deepem.calibration.conversion.measurements import convert_summary
from spyrit_deepem.calibration.diagnostics import build_diagnostic
from spyrit_deepem.calibration.geometry import ScanGeometry
from spyrit_deepem.calibration.output import Calibration
from spyrit_deepem.calibration.readings import Readings
from spyrit_deepem.calibration.repair import ScanRepair
from spyrit_deepem.calibration.summary import Summary, summarize_counts
from spyrit_deepem.utils.chunks import concatenate_records, map_records


def convert_rows(
    summary: Summary, readings: Readings, geometry: ScanGeometry, corrections: bool, is_spectral: bool
) -> Calibration:
    """Convert a summary to measurements, and report the scans that overrule their detector."""
    measurements, mismatch = convert_summary(
        summary, geometry, readings.detector, readings.precision, corrections, is_spectral
    )
    calibration = Calibration.from_measurements(measurements)
    if readings.detector is None or not corrections or torch.compiler.is_exporting():
        return calibration
    diagnostics = [
        build_diagnostic("noise_mismatch", mismatch[row, 0]).offset_images(row)
        for row in mismatch.isfinite().nonzero()[:, 0].tolist()
    ]
    return replace(calibration, diagnostics=tuple(diagnostics))


def move_to_device(summary: Summary, like: Tensor) -> Summary:
    """Move the result of a fit, which is in float64 on the CPU, to the device of the counts."""
    return map_records(lambda tensor: tensor.to(like.device, like.dtype if tensor.is_floating_point() else None), summary)


def attach_gradient(summary: Summary, repair: ScanRepair, counts: Tensor) -> Summary:
    """Let gradients reach the counts, as if the corrections of ``repair`` were constants."""
    if not counts.requires_grad:
        return summary
    sources = torch.from_numpy(repair.sequence.sources).to(counts.device)
    gain = repair.sequence.signs / repair.fit.modulation.compute_gain(repair.fit.baseline.level)
    arranged = counts[:, sources] * torch.from_numpy(gain).to(counts.dtype).to(counts.device)
    values = summarize_counts(arranged, repair.geometry, counts.dtype).values
    is_used = summary.relative_variance < torch.inf
    return replace(summary, values=summary.values + (values - values.detach()) * is_used)


def convert_repair(repair: ScanRepair, readings: Readings, is_spectral: bool) -> Calibration:
    """Convert the repair of one scan to its calibration, on the device of its ``readings``."""
    summary = attach_gradient(move_to_device(repair.summary, readings.counts), repair, readings.counts)
    calibration = convert_rows(summary, readings, repair.geometry, True, is_spectral)
    return replace(
        calibration,
        drift=calibration.drift + repair.drift,
        diagnostics=(*repair.list_diagnostics(), *calibration.diagnostics),
    )


def replace_rows(
    calibration: Calibration, is_replaced: Tensor, calibrate_row: Callable[[int], Calibration | None]
) -> Calibration:
    """Replace the rows that ``is_replaced`` selects, unless ``calibrate_row`` returns None."""
    parts = {row: calibrate_row(row) for row in is_replaced.nonzero()[:, 0].tolist()}
    rows = [row for row, part in parts.items() if part is not None]
    if not rows:
        return calibration
    diagnostics = [item for item in calibration.diagnostics if item.images[0] not in rows]
    for row in rows:
        diagnostics += [item.offset_images(row) for item in parts[row].diagnostics]
    order = torch.arange(len(is_replaced), device=is_replaced.device)
    order[rows] = len(order) + torch.arange(len(rows), device=order.device)
    merged = concatenate_records([calibration, *(parts[row] for row in rows)])
    return replace(map_records(lambda tensor: tensor[order], merged), diagnostics=tuple(diagnostics))
