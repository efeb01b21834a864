"""The choice of the stationary noise variance.

=================================  ==========================================================
readings                           variance
=================================  ==========================================================
with a declared detector           the detector's, unless the scan contradicts it
with ideal sums, or repeats        their scatter
with sums of a real rig            the marginal likelihood's; at most their scatter where the
                                   spectrum only bounds it
any others                         the marginal likelihood's
=================================  ==========================================================
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from spyrit_deepem.acquisition.detector import Detector
from spyrit_deepem.acquisition.measurements import Measurements
from spyrit_deepem.calibration.geometry import ScanGeometry
from spyrit_deepem.calibration.noise.marginal_likelihood import (
    NoiseBound,
    NoiseEstimate,
    estimate_noise_variance,
)
from spyrit_deepem.calibration.significance import (
    MEDIAN_ENERGY,
    MIN_GROUP_COUNT,
    get_energy_threshold,
)
from spyrit_deepem.calibration.summary import Summary

#: Variances are pooled if their mean exceeds their harmonic mean by less than this factor. The
#: pooled data step is several times faster, and its error is then larger by a few per cent at most.
_MAX_POOLED_DISPERSION = 1.03
#: A scan contradicts the declared variance if it differs by this factor, beyond its own
#: uncertainty. A smaller error costs less than 0.1 dB.
_MIN_VARIANCE_RATIO = 1.5
#: Fewer measurements cannot separate the noise from the image, and count as noiseless.
_MIN_MEASUREMENT_COUNT = 8
#: The spectrum shows noise, and does not only bound it, up to this error of the logarithm.
_MAX_IDENTIFIED_LOG_STD = 0.6
#: Two standard errors of the logarithm of a median energy, times the root of the count.
_MEDIAN_MARGIN = 4.6
#: The prior log odds that integer readings are photon counts.
_PHOTON_COUNT_LOG_ODDS = 2.0
#: The round-off of readings that were computed in float32, relative to the largest value.
_RELATIVE_ROUND_OFF = 1e-6
#: Noise behind exact sums must fill this fraction of the quietest regions' expected energy, and
#: have this fraction of the median signal variance.
_MIN_UNIFORMITY = 0.7
_MIN_NOISE_TO_SIGNAL = 0.25


def pool_similar_variances(variance: Tensor) -> Tensor:
    """Replace the variances of each complete row by their mean, if they are all similar."""
    if variance.shape[1] == 1:
        return variance
    mean = variance.mean(1, keepdim=True)
    is_similar = mean * variance.reciprocal().mean(1, keepdim=True) < _MAX_POOLED_DISPERSION
    is_similar |= mean == 0
    if torch.compiler.is_exporting() or is_similar.all():
        return mean
    return mean.where(is_similar, variance)


def compute_declared_variance(
    summary: Summary, measurements: Measurements, geometry: ScanGeometry, detector: Detector[Tensor]
) -> Tensor:
    """Compute the detector's ``(B, 1)`` or ``(B, M)`` variance of an ordinary value."""
    if geometry.has_level:
        variance = geometry.noise_factor * detector.compute_variance(summary.level.detach(), 1)
    elif geometry.is_stack:
        variance = detector.compute_variance(summary.values.detach(), 1)
        variance = variance.maximum(detector.gain.square())
    else:
        light = measurements.mean.detach().relu() * geometry.exposure.cast_like(measurements.mean)
        phase_count, sum_factor = geometry.displayed_group
        variance = sum_factor * (detector.gain * light + phase_count * detector.read_std.square())
        # Purely Gaussian noise describes the signed value itself, as a balanced detector gives it.
        variance = variance.where(detector.gain > 0, detector.read_std.square())
    return variance.to(measurements.values) / geometry.repeat_count


def find_exact_rows(summary: Summary, geometry: ScanGeometry) -> Tensor:
    """Find the ``(B, 1)`` scans whose redundant readings agree up to round-off."""
    level = geometry.group_size * summary.level.detach().abs()
    scale = summary.values.detach().abs().amax(1, keepdim=True)
    round_off = _RELATIVE_ROUND_OFF * scale.minimum(level + scale * (not geometry.has_sums))
    return summary.scatter <= (round_off + 2 * torch.finfo(level.dtype).eps * level).square()


def _estimate_from_spectrum(
    summary: Summary, measurements: Measurements, geometry: ScanGeometry
) -> NoiseEstimate:
    """Use the marginal likelihood. Where it is flat, whole numbers are probably photon counts."""
    counter = Detector().broadcast_to_rows((len(measurements),), measurements.mean)
    shot_variance = compute_declared_variance(summary, measurements, geometry, counter).mean(
        1, True
    )
    is_count = summary.is_integer & (shot_variance > 0)
    log_odds = torch.full_like(shot_variance, _PHOTON_COUNT_LOG_ODDS).where(is_count, -1e4)
    expected = NoiseBound(shot_variance, torch.zeros_like(log_odds), log_odds, is_strict=False)
    estimate = estimate_noise_variance(measurements, geometry.cache, expected)
    if geometry.has_sums or not geometry.is_diagonal or not geometry.is_testable:
        return estimate
    # A periodic scene has a few very large values, which the eigenbasis spreads like noise.
    energy = (
        measurements.values.detach().square().where(measurements.variance < torch.inf, torch.inf)
    )
    median = energy.topk(1 + energy.shape[1] // 2).values[:, -1:]
    bound = median * (math.exp(_MEDIAN_MARGIN / math.sqrt(energy.shape[1])) / MEDIAN_ENERGY)
    return replace(estimate, variance=estimate.variance.minimum(bound.where(bound > 0, torch.inf)))


def estimate_scan_noise(
    summary: Summary, measurements: Measurements, geometry: ScanGeometry
) -> NoiseEstimate:
    """Estimate the ``(B, 1)`` variance of an ordinary value from the scan alone.

    Args:
        summary: The readings.
        measurements: Their values, with an infinite variance where they are not ordinary.
        geometry: Their structure.
    """
    scatter = summary.scatter.to(measurements.mean)
    sample_count = geometry.group_count * (geometry.repeat_count - (not geometry.has_sums))
    redundant = NoiseEstimate(
        scatter, torch.full_like(scatter, math.sqrt(2 / max(sample_count - 1, 1)))
    )
    if geometry.patterns.count < _MIN_MEASUREMENT_COUNT:
        return redundant
    if not geometry.has_sums and sample_count < MIN_GROUP_COUNT:
        return _estimate_from_spectrum(summary, measurements, geometry)
    if geometry.group_count < MIN_GROUP_COUNT or torch.compiler.is_exporting():
        return redundant
    is_exact = find_exact_rows(summary, geometry) & geometry.has_sums
    if summary.is_ideal and not is_exact.any():
        return redundant
    estimate = _estimate_from_spectrum(summary, measurements, geometry)
    variance = estimate.variance
    is_identified = estimate.log_std < _MAX_IDENTIFIED_LOG_STD
    if summary.is_ideal:
        # Exact sums are those of a noiseless simulation, or of readings divided by their sum.
        amplitude = geometry.cache.step.fit_amplitude(
            replace(measurements, variance=variance)
        ).prior_scale
        signal = amplitude * geometry.prior_variances.cast_like(amplitude)
        is_noise = variance > _MIN_NOISE_TO_SIGNAL * signal.median(1, keepdim=True).values
        # A white texture has no part of its spectrum above that floor.
        is_noise &= (signal > variance).sum(1, keepdim=True) >= MIN_GROUP_COUNT
        is_noise &= estimate.uniformity > _MIN_UNIFORMITY
        return replace(
            redundant, variance=variance.where(is_exact & is_identified & is_noise, scatter)
        )
    return replace(estimate, variance=variance.where(is_identified, variance.minimum(scatter)))


def check_declared_variance(
    declared: Tensor, summary: Summary, measurements: Measurements, geometry: ScanGeometry
) -> tuple[Tensor, Tensor]:
    """Overrule the ``declared`` variance where the scan contradicts it.

    Returns:
        The variance, and the ``(B, 1)`` measured over declared standard deviation where it was
        overruled; NaN elsewhere.
    """
    mean_declared = declared.mean(1, keepdim=True)
    if geometry.has_redundancy:
        # Constant sums say nothing about the noise.
        is_informative = ~find_exact_rows(summary, geometry)
    else:
        # Fine texture can pass for noise, so one pass proves only that there is less of it.
        weights = geometry.weights.cast_like(mean_declared) * (measurements.variance < torch.inf)
        bound = (weights * measurements.values.detach().square()).sum(1, keepdim=True)
        is_informative = _MIN_VARIANCE_RATIO * bound < mean_declared * weights.sum(1, keepdim=True)
    is_traced = torch.compiler.is_exporting()
    if geometry.group_count < MIN_GROUP_COUNT or not (is_traced or is_informative.any()):
        return declared, mean_declared + torch.nan
    estimate = estimate_scan_noise(summary, measurements, geometry)
    log_ratio = (estimate.variance / mean_declared).log()
    margin = math.log(_MIN_VARIANCE_RATIO) + math.sqrt(get_energy_threshold()) * estimate.log_std
    is_contradicted = is_informative & (log_ratio.abs() > margin)
    mismatch = (log_ratio / 2).exp().where(is_contradicted, torch.nan)
    return estimate.variance.where(is_contradicted, declared), mismatch
