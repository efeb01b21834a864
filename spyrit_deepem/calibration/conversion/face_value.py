"""Readings taken at face value, as SPyRiT's ``DCNet`` takes them: no evidence from the scan."""

from dataclasses import replace

import torch
from torch import Tensor

from spyrit_deepem.acquisition.detector import Detector
from spyrit_deepem.acquisition.measurements import Measurements
from spyrit_deepem.calibration.geometry import ScanGeometry
from spyrit_deepem.calibration.readings import Readings
from spyrit_deepem.calibration.summary import demodulate_groups, sum_phases
from spyrit_deepem.utils.tensors import is_all_finite

#: Variances within this relative range are equal up to round-off.
_EQUAL_VARIANCE_TOLERANCE = 1e-6
#: The sums share one variance if their scatter exceeds it by less than this many standard errors.
_AGREEMENT_STD = 5.0
#: They also do if they change the variance by less than this fraction.
_NEGLIGIBLE_VARIANCE_CHANGE = 1e-3


def pool_where_equal(measurements: Measurements, pool: bool | None) -> Measurements:
    """Give each image one variance: always, never, or (None) where its variances are equal."""
    variance = measurements.variance
    if pool is None:
        max_variance = (1 + _EQUAL_VARIANCE_TOLERANCE) * variance.amin(1, keepdim=True)
        is_pooled = variance.amax(1, keepdim=True) <= max_variance
    else:
        is_pooled = torch.full_like(measurements.mean, pool, dtype=torch.bool)
    if torch.compiler.is_exporting():
        return (
            measurements
            if pool is False
            else replace(measurements, variance=measurements.mean_variance)
        )
    if not is_pooled.any():
        return measurements
    is_pooled = is_pooled & variance.isfinite()
    if is_pooled.all():
        return replace(measurements, variance=measurements.mean_variance)
    return replace(measurements, variance=measurements.mean_variance.where(is_pooled, variance))


def compute_own_variance(sums: Tensor, detector: Detector[Tensor], reading_count: int) -> Tensor:
    """Compute the variance of each sum from its own counts, clamped below at gain**2."""
    return torch.maximum(detector.compute_variance(sums, reading_count), detector.gain.square())


def _find_stationary_rows(scatter: Tensor, variance: Tensor, gain: Tensor, count: Tensor) -> Tensor:
    """Find the ``(B, 1)`` rows whose ``count`` sums of this ``scatter`` have one ``variance``."""
    # The first term is the excess kurtosis of Poisson counts, which matters in dim light.
    squared_gain = gain.square()
    standard_error = (squared_gain.add(variance, alpha=2) * variance / count).sqrt()
    is_noise = scatter <= variance.add(standard_error, alpha=_AGREEMENT_STD)
    return is_noise | (squared_gain * scatter <= (_NEGLIGIBLE_VARIANCE_CHANGE * variance).square())


def _compute_sum_variance(
    sums: Tensor, detector: Detector[Tensor], group_size: int, pool: bool | None
) -> Tensor:
    """Compute the variance of the sums: ``(B, 1)`` if all rows are pooled and complete."""
    if pool is False:
        return compute_own_variance(sums, detector, group_size)
    level = sums.mean(1, keepdim=True)
    if torch.compiler.is_exporting():
        return detector.compute_variance(level, group_size)
    is_complete = is_all_finite(level)
    count = level.new_tensor(sums.shape[1])
    if not is_complete:
        sums = sums.where(sums.isfinite(), torch.nan)
        level = sums.nanmean(1, keepdim=True)
        count = sums.isfinite().sum(1, keepdim=True)
    variance = detector.compute_variance(level, group_size)
    is_pooled = torch.ones_like(variance, dtype=torch.bool)
    if pool is None:
        deviations = sums.detach() - level.detach()
        energy = deviations.square_().nansum(1, keepdim=True)
        is_pooled = _find_stationary_rows(energy / count, variance, detector.gain, count)
    if is_complete and is_pooled.all():
        return variance
    own_variance = compute_own_variance(sums, detector, group_size)
    return variance.where(is_pooled & own_variance.isfinite(), own_variance)


def convert_at_face_value(
    readings: Readings, geometry: ScanGeometry, pool: bool | None
) -> Measurements:
    """Convert readings to measurements with the variance that each pattern's own counts imply.

    Args:
        readings: The readings. Without a detector, non-negative ones are photon counts.
        geometry: Their structure.
        pool: Whether to use one variance per image: always, never, or (None) where the counts
            agree with one.
    """
    counts = readings.counts
    detector = readings.detector or Detector().broadcast_to_rows((len(counts),), counts)
    if readings.detector is None and geometry.has_signed_readings:
        detector = detector.without_noise()
    groups = geometry.group_counts(counts)
    sums = sum_phases(groups).flatten(1)
    is_split = geometry.group_size > 1
    values = demodulate_groups(groups, geometry).flatten(1) if is_split else sums - detector.dark
    variance = _compute_sum_variance(sums, detector, geometry.group_size, pool)
    if geometry.values_per_group > 1:
        variance = geometry.noise_factor / geometry.group_size * variance
        if variance.shape[1] > 1:
            variance = variance.repeat_interleave(geometry.values_per_group, 1)
    if geometry.repeat_count > 1:
        passes = values.unflatten(1, (geometry.repeat_count, -1))
        variance = variance.expand_as(values).view_as(passes).nanmean(1) / passes.isfinite().sum(1)
        values = passes.nanmean(1)
    precision = readings.precision
    measurements = Measurements.from_values(
        values.to(precision), variance.to(precision), geometry.patterns
    )
    index = geometry.patterns.dc_index
    if not is_split or (index is not None and measurements.is_pooled):
        return measurements
    light = sums - geometry.group_size * detector.dark
    mean = light.nanmean(1, keepdim=True).nan_to_num() / geometry.exposure.cast_like(light).mean()
    if index is not None:
        mean = measurements.mean.where(measurements.variance[:, index, None].isfinite(), mean)
    return replace(measurements, mean=mean.to(precision))
