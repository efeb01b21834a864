"""Line scans: each image row is a scan of its own, with its own dark level and noise."""

from dataclasses import replace

import torch
from torch import Tensor

from spyrit_deepem.acquisition.layouts import convert_blocks_to_pairs, get_reading_count
from spyrit_deepem.acquisition.measurements import Measurements
from spyrit_deepem.calibration.diagnostics import Diagnostic
from spyrit_deepem.calibration.noise.choice import pool_similar_variances
from spyrit_deepem.calibration.output import Calibration
from spyrit_deepem.calibration.readings import Readings
from spyrit_deepem.operators.base import Patterns
from spyrit_deepem.solvers.cache import OperatorCache

#: Fewer rows cannot determine how the variance grows with the light.
_MIN_ROW_COUNT = 8
#: A row keeps its own variance if that is this many times the fitted one, as a hot row does.
_MAX_VARIANCE_RATIO = 4.0


def build_line_cache(cache: OperatorCache) -> OperatorCache:
    """Build the cache of the patterns that measure one row."""
    line_patterns = cache.operator.line_patterns
    if line_patterns is None:
        raise TypeError(f"expected the operator of a line scan, got {cache.operator!r}")
    return OperatorCache(line_patterns)


def separate_rows(readings: Readings, patterns: Patterns) -> Readings:
    """Convert B line scans to the B·h scans of their rows."""
    height = patterns.shape[0]
    passes = readings.counts.unflatten(1, (-1, get_reading_count(patterns, readings.layout)))
    layout = readings.layout
    if layout == "blocks":
        passes = convert_blocks_to_pairs(passes, patterns)
        layout = "pairs"
    counts = passes.unflatten(2, (height, -1)).transpose(1, 2).reshape(len(passes) * height, -1)
    detector = None if readings.detector is None else readings.detector.expand_rows(height)
    return replace(readings, counts=counts, layout=layout, detector=detector, unit=None)


def _smooth_variance(variance: Tensor, mean: Tensor) -> Tensor:
    """Fit read noise plus shot noise to the ``(B, h)`` variances, each from a few readings."""
    light = mean.detach().relu()
    light = (light / light.amax(1, keepdim=True)).nan_to_num()
    pooled = variance.nanmean(1, keepdim=True)
    fitted = pooled.expand_as(variance)
    for _ in range(2):
        # The error of a sample variance is proportional to the variance.
        weights = (pooled / fitted).square().nan_to_num(1) * variance.isfinite()
        weights = weights / weights.sum(1, keepdim=True)
        centered = light - (weights * light).sum(1, keepdim=True)
        slope = (weights * centered * variance).nansum(1, keepdim=True)
        slope = (slope / (weights * centered.square()).sum(1, keepdim=True)).nan_to_num(0, 0, 0)
        fitted = (weights * variance).nansum(1, keepdim=True) + slope * centered
        fitted = fitted.maximum(variance.nan_to_num(torch.inf).amin(1, keepdim=True))
        fitted = fitted.maximum(pooled / _MAX_VARIANCE_RATIO**4)
    return fitted.where(variance < _MAX_VARIANCE_RATIO * fitted, variance)


def _convert_diagnostic(diagnostic: Diagnostic, height: int) -> Diagnostic:
    """Refer to whole images. The indices of a row's scan are not those of the counts."""
    images = sorted({row // height for row in diagnostic.images})
    return replace(diagnostic, images=tuple(images), indices=())


def join_rows(rows: Calibration, height: int, is_estimated: bool) -> Calibration:
    """Invert :func:`separate_rows` for the calibration of the rows.

    Args:
        rows: The calibration of B·h rows.
        height: h.
        is_estimated: Whether the variances were estimated from the rows' own readings.
    """
    measurements = rows.measurements
    variance = measurements.variance
    row_means = measurements.mean.view(-1, height)
    is_present = ~measurements.is_empty.view(-1, height)
    if is_estimated and height >= _MIN_ROW_COUNT:
        own_variance = measurements.mean_variance.view(-1, height).where(is_present, torch.nan)
        smooth_variance = _smooth_variance(own_variance, row_means).to(variance).view(-1, 1)
        relative_variance = (variance / measurements.mean_variance).nan_to_num(1, torch.inf)
        variance = (relative_variance * smooth_variance).where(variance.isfinite(), torch.inf)
    values = measurements.values.reshape(len(row_means), -1)
    variance = variance.expand_as(measurements.values).reshape(values.shape)
    variance = variance.nan_to_num(torch.inf, torch.inf)
    if is_estimated:
        variance = pool_similar_variances(variance)
    present_count = is_present.sum(1, keepdim=True).clamp_min(1)
    mean = row_means.where(is_present, 0).sum(1, keepdim=True) / present_count
    return Calibration(
        Measurements(values, variance, mean),
        rows.drift.view(-1, height).amax(1),
        rows.missing_count.view(-1, height).sum(1),
        tuple(_convert_diagnostic(diagnostic, height) for diagnostic in rows.diagnostics),
    )
