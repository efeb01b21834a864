"""Readings taken at face value, as SPyRiT's ``DCNet`` takes them: no evidence from the scan."""

from dataclasses import replace

import torch
from torch import Tensor

from spyrit_deepem.acquisition.detector import Detector
from spyrit_deepem.acquisition.measurements import Measurements
from spyrit_deepem.calibration.analysis.geometry import ScanGeometry
from spyrit_deepem.calibration.analysis.grouped_scan import GroupedScan, sum_phases
from spyrit_deepem.calibration.noise.repeats import average_repeats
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


def _get_default_detector(scan: GroupedScan) -> Detector[Tensor]:
    """Return a photon counter; or no noise for signed values, which cannot be photon counts."""
    detector = Detector().broadcast_to_rows((len(scan.groups),), scan.groups)
    return detector if scan.geometry.has_non_negative_readings else detector.without_noise()


def _use_mean_of_sums(
    measurements: Measurements, light: Tensor, geometry: ScanGeometry
) -> Measurements:
    """Take the mean from the dark-free sums ``light``, unless the constant pattern was measured."""
    index = geometry.patterns.dc_index
    is_present = measurements.variance.isfinite().expand_as(measurements.values)
    if index is not None and is_present[:, index].all():
        return measurements
    mean = geometry.compute_image_mean(light)
    if index is not None:
        mean = measurements.mean.where(is_present[:, index, None], mean)
    return replace(measurements, mean=mean)


def convert_at_face_value(scan: GroupedScan, pool: bool | None) -> Measurements:
    """Convert readings to measurements with the variance that each pattern's own counts imply.

    Args:
        scan: The readings. Without a detector, non-negative ones are photon counts.
        pool: Whether to use one variance per image: always, never, or (None) where the counts
            agree with one.
    """
    geometry = scan.geometry
    detector = scan.detector or _get_default_detector(scan)
    is_split = geometry.group_size > 1
    sums = sum_phases(scan.groups)
    values = geometry.demodulate_groups(scan.groups) if is_split else sums - detector.dark
    variance = _compute_sum_variance(sums, detector, geometry.group_size, pool)
    if geometry.values_per_group > 1:
        variance = geometry.noise_factor * variance
        variance = variance if variance.shape[1] == 1 else geometry.expand_to_values(variance)
    if geometry.repeat_count > 1:
        summed_variance = variance.expand_as(values).unflatten(1, (geometry.repeat_count, -1))
        values, inverse_count = average_repeats(values, values.new_ones(()), geometry.repeat_count)
        variance = summed_variance.nanmean(1) * inverse_count
    measurements = Measurements.from_values(values, variance, geometry.patterns)
    if not is_split:
        return measurements
    return _use_mean_of_sums(measurements, sums - geometry.group_size * detector.dark, geometry)
