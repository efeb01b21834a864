"""What follows from readings that are missing: saturated channels, and an unknown image mean."""

from dataclasses import replace

import torch
from torch import Tensor

from spyrit_deepem.calibration.diagnostics import build_diagnostic
from spyrit_deepem.calibration.geometry import ScanGeometry
from spyrit_deepem.calibration.output import Calibration
from spyrit_deepem.calibration.plausibility import LinearImages

#: Without a reading of the mean, this fraction of the pixels is taken to be black.
_BLACK_FRACTION = 0.02
#: A channel is mostly saturated if it lacks some readings, and either that fraction of them or the
#: loss of its response exceeds this.
_SATURATED_FRACTION = 0.25
#: The error variance of such a channel's values, relative to their mean energy.
_SATURATED_VARIANCE = 0.25


def estimate_unknown_means(calibration: Calibration, geometry: ScanGeometry) -> Calibration:
    """Without a reading of the flux, take the lowest mean that leaves the image non-negative."""
    measurements = calibration.measurements
    is_unknown = (measurements.mean[:, 0] == 0) & ~measurements.is_empty
    if geometry.dc_index is not None:
        is_unknown &= measurements.variance.expand_as(measurements.values)[
            :, geometry.dc_index
        ].isinf()
    if not is_unknown.any():
        return calibration
    with torch.no_grad():
        pixels = LinearImages(measurements, geometry.cache).contrast.flatten(1)
        darkest = pixels.kthvalue(1 + int(_BLACK_FRACTION * pixels.shape[1]), keepdim=True).values
    mean = measurements.mean.where(~is_unknown[:, None], -darkest)
    calibration = replace(calibration, measurements=replace(measurements, mean=mean))
    return calibration.report_rows("unknown_mean", is_unknown, mean[:, 0], corrected=False)


def report_missing_readings(
    calibration: Calibration, counts: Tensor, geometry: ScanGeometry
) -> Calibration:
    """Report the readings that are NaN or infinite, and count the groups that have one."""
    is_missing = ~counts.isfinite()
    missing_counts = is_missing.sum(1)
    indices = is_missing.any(0).nonzero()[:, 0].tolist()
    diagnostic = build_diagnostic("missing_readings", missing_counts.max(), indices)
    diagnostics = [replace(diagnostic, images=(*missing_counts.nonzero()[:, 0].tolist(),))] * bool(
        indices
    )
    group_counts = geometry.group_counts(is_missing).any(3).sum((1, 2))
    return replace(
        calibration,
        missing_count=group_counts,
        diagnostics=(*diagnostics, *calibration.diagnostics),
    )


def flag_saturated_channels(
    calibration: Calibration, counts: Tensor, geometry: ScanGeometry
) -> Calibration:
    """Raise the variance of channels of which only the darker readings remain, and report them."""
    measurements = calibration.measurements
    missing_fraction = (~counts.isfinite()).to(measurements.mean).mean(1)
    loss = missing_fraction.clone()
    for item in calibration.diagnostics:
        if item.kind == "nonlinear_response":
            loss[item.images[0]] += item.size
    is_saturated = (loss > _SATURATED_FRACTION) & (missing_fraction > 0) & (missing_fraction < 1)
    if not (geometry.has_level and is_saturated.any()):
        return calibration
    detail = geometry.cache.step.compute_flat_residual(measurements).detach()
    error = _SATURATED_VARIANCE * detail.square().mean(1, keepdim=True) * is_saturated[:, None]
    measurements = replace(measurements, variance=measurements.variance + error)
    return replace(calibration, measurements=measurements).report_rows(
        "mostly_saturated", is_saturated, loss, corrected=False
    )
