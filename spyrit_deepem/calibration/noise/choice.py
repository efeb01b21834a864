"""The choice of the noise variance: the detector's, the redundant readings', or the spectrum's."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from spyrit_deepem.acquisition.detector import Detector
from spyrit_deepem.acquisition.measurements import Measurements
from spyrit_deepem.calibration.geometry import ScanGeometry
from spyrit_deepem.calibration.noise.marginal_likelihood import NoiseBound, NoiseEstimate, estimate_noise_variance
from spyrit_deepem.calibration.significance import MIN_GROUP_COUNT, get_energy_threshold
from spyrit_deepem.calibration.summary import Summary

#: Variances are pooled if their mean exceeds their harmonic mean by less than this factor. The
#: pooled data step is several times faster, and its error is then larger by a few per cent at most.
_MAX_POOLED_DISPERSION = 1.03
#: A scan contradicts the declared variance if it differs by this factor, beyond its own
#: uncertainty. A smaller error costs less than 0.1 dB.
_MIN_VARIANCE_RATIO = 1.5
#: Fewer measurements cannot separate the noise from the image, and count as noiseless.
_MIN_MEASUREMENT_COUNT = 8
#: In a cube, the logarithm of the variance is raised by its standard error, up to this value.
_MAX_CUBE_LOG_MARGIN = 2.0
#: The spectrum shows noise, and does not only bound it, up to this error of the logarithm.
_MAX_IDENTIFIED_LOG_STD = 0.6
#: The prior log odds that integer readings are photon counts.
_PHOTON_COUNT_LOG_ODDS = 2.0
#: The round-off of readings that were computed in float32, relative to their sum.
_RELATIVE_ROUND_OFF = 1e-6


def pool_similar_variances(variance: Tensor) -> Tensor:
    """Replace the variances of each complete row by their mean, if they are all similar."""
    if variance.shape[1] == 1:
        return variance
    mean = variance.mean(1, keepdim=True)
    is_similar = mean * variance.reciprocal().mean(1, keepdim=True) < _MAX_POOLED_DISPERSION
    is_similar |= mean == 0
    if not torch.compiler.is_exporting() and is_similar.all():
        return mean
    return mean.where(is_similar, variance)


def compute_declared_variance(
    summary: Summary, measurements: Measurements, geometry: ScanGeometry, detector: Detector[Tensor]
) -> Tensor:
    """Compute the detector's ``(B, 1)`` or ``(B, M)`` variance of an ordinary value."""
    if geometry.has_level:
        variance = geometry.noise_factor * detector.compute_variance(summary.level.detach(), 1)
    elif geometry.layout == "single":
        variance = detector.compute_variance(summary.values.detach(), 1).maximum(detector.gain.square())
    else:
        weights = geometry.patterns.demodulation
        light = measurements.mean.detach().relu() * geometry.exposure.cast_like(measurements.mean)
        variance = detector.gain * light + len(weights) * detector.read_std.square()
        variance = geometry.sum_factor * variance
        # Purely Gaussian noise describes the signed value itself, as a balanced detector gives it.
        variance = variance.where(detector.gain > 0, detector.read_std.square() * geometry.gaussian_factor)
    return variance.to(measurements.values) / geometry.repeat_count


def find_exact_rows(summary: Summary, geometry: ScanGeometry) -> Tensor:
    """Find the ``(B, 1)`` scans whose redundant readings agree up to round-off."""
    level = geometry.group_size * summary.level.detach().abs()
    scale = summary.values.detach().abs().amax(1, keepdim=True)
    round_off = _RELATIVE_ROUND_OFF * scale + 2 * torch.finfo(level.dtype).eps * level
    return summary.scatter <= round_off.square()


def _estimate_from_scan(
    summary: Summary, measurements: Measurements, geometry: ScanGeometry, is_spectral: bool
) -> NoiseEstimate:
    """Estimate the variance from the redundant readings if they are ideal, else from the spectrum."""
    scatter = summary.scatter
    sample_count = geometry.group_count * (geometry.repeat_count - (not geometry.has_sums))
    redundant = NoiseEstimate(scatter, torch.full_like(scatter, math.sqrt(2 / max(sample_count - 1, 1))))
    if geometry.patterns.count < _MIN_MEASUREMENT_COUNT:
        return redundant
    is_redundant = geometry.has_sums or sample_count >= MIN_GROUP_COUNT
    if is_redundant:
        if geometry.group_count < MIN_GROUP_COUNT or torch.compiler.is_exporting():
            return redundant
        # Readings that were divided by their sum have exact sums too.
        is_doubtful = find_exact_rows(summary, geometry) | (not summary.is_ideal)
        if not is_doubtful.any():
            return redundant
    # Whole numbers may be photon counts, which decides where the spectrum does not show the noise.
    counter = Detector().broadcast_to_rows((len(scatter),), scatter)
    shot_variance = compute_declared_variance(summary, measurements, geometry, counter).mean(1, True)
    log_odds = torch.where(summary.is_integer & (shot_variance > 0), _PHOTON_COUNT_LOG_ODDS, -1e4)
    expected = NoiseBound(shot_variance, torch.zeros_like(shot_variance), log_odds, is_strict=False)
    estimate = estimate_noise_variance(measurements, geometry.cache, expected)
    variance = estimate.variance.to(scatter)
    if is_redundant:
        is_identified = estimate.log_std < _MAX_IDENTIFIED_LOG_STD
        if summary.is_ideal:
            # Exact sums are those of a noiseless simulation, unless noise dominates many values.
            amplitude = geometry.cache.step.fit_amplitude(replace(measurements, variance=variance)).prior_scale
            signal = amplitude * geometry.prior_variances.cast_like(amplitude).median()
            is_identified &= (estimate.uniformity > 0.7) & (4 * variance > signal)
        variance = variance.where(is_identified, variance.minimum(scatter)).where(is_doubtful, scatter)
    elif is_spectral:
        # In bright light, the spectrum only bounds the noise. Too low a value does not harm one
        # image, but in a cube the remaining noise would count as spectral components.
        variance = variance * estimate.log_std.clamp_max(_MAX_CUBE_LOG_MARGIN).exp().to(scatter)
    return NoiseEstimate(variance, estimate.log_std.to(scatter))


def estimate_scan_noise(
    summary: Summary,
    measurements: Measurements,
    geometry: ScanGeometry,
    declared: Tensor | None,
    checks_detector: bool,
    is_spectral: bool,
) -> tuple[Tensor, Tensor]:
    """Return the variance of an ordinary value, and its mismatch; see ``convert_summary``."""
    no_mismatch = summary.scatter + torch.nan
    if declared is None:
        return _estimate_from_scan(summary, measurements, geometry, is_spectral).variance, no_mismatch
    if not checks_detector or geometry.group_count < MIN_GROUP_COUNT:
        return declared, no_mismatch
    mean_declared = declared.mean(1, keepdim=True)
    if not geometry.has_redundancy:
        # Fine texture can pass for noise, so one pass proves only that there is less of it.
        weights = geometry.weights.cast_like(mean_declared) * (measurements.variance < torch.inf)
        bound = (weights * measurements.values.detach().square()).sum(1, keepdim=True) / weights.sum(1, keepdim=True)
        if not (_MIN_VARIANCE_RATIO * bound < mean_declared).any():
            return declared, no_mismatch
    estimate = _estimate_from_scan(summary, measurements, geometry, is_spectral=False)
    log_ratio = (estimate.variance / mean_declared).log()
    # Poisson counts in dim light have an excess kurtosis.
    margin = math.log(_MIN_VARIANCE_RATIO) + math.sqrt(get_energy_threshold()) * estimate.log_std
    is_contradicted = log_ratio.abs() > margin
    if geometry.has_redundancy:
        is_contradicted &= ~find_exact_rows(summary, geometry)
    else:
        is_contradicted &= _MIN_VARIANCE_RATIO * bound < mean_declared
    return estimate.variance.where(is_contradicted, declared), (log_ratio / 2).exp().where(is_contradicted, torch.nan)
