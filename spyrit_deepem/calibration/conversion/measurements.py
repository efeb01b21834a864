"""From a summary of the readings to measurements: their flux, dark level and noise variance."""

from dataclasses import replace

import torch
from torch import Tensor

from spyrit_deepem.acquisition.detector import Detector
from spyrit_deepem.acquisition.measurements import Measurements
from spyrit_deepem.calibration.evidence import remove_flat_values
from spyrit_deepem.calibration.geometry import ScanGeometry
from spyrit_deepem.calibration.noise.choice import (
    check_declared_variance,
    compute_declared_variance,
    estimate_scan_noise,
    pool_similar_variances,
)
from spyrit_deepem.calibration.significance import MIN_GROUP_COUNT, get_energy_threshold
from spyrit_deepem.calibration.summary import MAX_ORDINARY_VARIANCE, Summary

#: The typical size of a dark level, as a fraction of the readings.
_RELATIVE_DARK_STD = 0.5
#: Many rigs have a small dark level, so this squared z-score already rejects the default.
_DEFAULT_DARK_ENERGY = 6.0
#: A noise variance below this fraction of the mean prior variance is round-off.
_MIN_RELATIVE_NOISE = 1e-6
#: In a cube, the logarithm of the variance is raised by its standard error, up to this value.
_MAX_CUBE_LOG_MARGIN = 2.0


def merge_flux(
    measurements: Measurements,
    mean: Tensor,
    geometry: ScanGeometry,
    is_precise: bool,
    level_variance: float = 0.0,
) -> Measurements:
    """Use the ``(B, 1)`` image mean of the level, unless the values contradict it.

    The level is precise, but contains the dark level, which may be unknown. That cancels in the
    values, whose least-squares mean is ``measurements.mean``. A level that is not ``is_precise``
    replaces only a missing constant pattern, and ``level_variance`` adds to the tolerance.
    """
    values, variance = measurements.values, measurements.variance
    response = geometry.patterns.get_flat_response(values)
    threshold = get_energy_threshold()
    index = geometry.dc_index
    if index is None:
        weights = response.square() * (variance < torch.inf)
        errors = (values - measurements.mean * response).detach().square()
        errors = errors + variance.nan_to_num(posinf=0)
        error = (weights * errors).sum(1, keepdim=True) / weights.sum(1, keepdim=True).square()
        disagrees = (mean - measurements.mean).square() > threshold * error
        return replace(
            measurements, mean=measurements.mean.where(disagrees & (measurements.mean != 0), mean)
        )
    measured = values[:, index : index + 1]
    response = response[:, index : index + 1]
    change = (mean * response - measured).detach()
    dc_variance = variance if measurements.is_pooled else variance[:, index : index + 1]
    is_missing = dc_variance == torch.inf
    is_replaced = (
        change.square() <= threshold * (dc_variance + level_variance) if is_precise else is_missing
    )
    flux = measured + change * is_replaced
    if not measurements.is_pooled:
        dc_variance = measurements.mean_variance.where(
            is_missing & ~measurements.is_empty[:, None], dc_variance
        )
        variance = variance.slice_scatter(dc_variance, 1, index, index + 1)
    return Measurements(values.slice_scatter(flux, 1, index, index + 1), variance, flux / response)


def _refine_level(
    measurements: Measurements, mean: Tensor, geometry: ScanGeometry
) -> tuple[Measurements, Tensor]:
    """Correct the level of single readings by the constant pattern, at the default dark level.

    The level is an average of the readings, so it contains some of the image's detail.
    """
    values, pixel_count = measurements.values, geometry.patterns.pixel_count
    variance = measurements.variance.expand_as(values)[:, geometry.dc_index, None]
    level_variance = 4 * (geometry.weights.cast_like(values) * values.detach()).square().sum(
        1, keepdim=True
    )
    error = values[:, geometry.dc_index, None] - mean * pixel_count
    total_variance = level_variance + variance
    change = (
        (error * level_variance / total_variance / 2)
        .nan_to_num()
        .where(error.square() < _DEFAULT_DARK_ENERGY * total_variance, 0)
    )
    values = (values - change).where(measurements.variance < torch.inf, 0)
    return replace(measurements, values=values), mean + change / pixel_count


def _estimate_stack_dark(summary: Summary, noise: Measurements, geometry: ScanGeometry) -> Tensor:
    """Estimate the ``(B, 1)`` dark level of a stack by generalised least squares, if significant.

    Patterns with equal sums leave it undetermined, and it is then zero.
    """
    _, column, dark = remove_flat_values(
        summary.values.detach(), summary.relative_variance < torch.inf, geometry
    )
    step = geometry.cache.step
    amplitude = step.fit_amplitude(noise).prior_scale
    floor = _MIN_RELATIVE_NOISE * geometry.prior_variances.cast_like(amplitude).mean()
    dual = step.system.solve_dual(column.to(amplitude), (noise.variance / amplitude).maximum(floor))
    dual = dual.to(column) / amplitude
    information = (dual * column).sum(1, keepdim=True)
    score = (dual * noise.values).sum(1, keepdim=True) + information * dark
    prior_variance = (_RELATIVE_DARK_STD * summary.values.detach().mean(1, keepdim=True)).square()
    variance = prior_variance / (1 + prior_variance * information)
    return (variance * score).where(score.square() * variance > get_energy_threshold(), 0)


def convert_summary(
    summary: Summary,
    geometry: ScanGeometry,
    detector: Detector[Tensor] | None,
    dtype: torch.dtype,
    checks_detector: bool = False,
    is_spectral: bool = False,
) -> tuple[Measurements, Tensor]:
    """Build the measurements of B scans.

    Args:
        summary: Their readings.
        geometry: Their structure.
        detector: The declared noise model, with fields of shape ``(B, 1)``.
        dtype: The precision of the measurements.
        checks_detector: Whether a scan may overrule the detector.
        is_spectral: Whether the scans are the channels of a cube.

    Returns:
        The measurements, and the ``(B, 1)`` measured over declared standard deviation of the noise
        where a scan has overruled the detector, and NaN elsewhere.
    """
    relative_variance = summary.relative_variance.to(dtype)
    fits_dark = geometry.is_stack and detector is None and geometry.group_count >= MIN_GROUP_COUNT
    values = summary.values
    if fits_dark:
        values = remove_flat_values(values.detach(), relative_variance < torch.inf, geometry)[0]
    elif geometry.is_stack and detector is not None:
        values = (values - detector.dark).where(relative_variance < torch.inf, 0)
    ordinary = replace(summary, values=values).to_measurements(geometry, dtype)
    mismatch = ordinary.mean.detach() + torch.nan
    if detector is not None:
        noise = compute_declared_variance(summary, ordinary, geometry, detector)
        if checks_detector:
            noise, mismatch = check_declared_variance(noise, summary, ordinary, geometry)
    else:
        estimate = estimate_scan_noise(summary, ordinary, geometry)
        noise = estimate.variance
        if is_spectral and not geometry.has_redundancy:
            # In bright light, the spectrum only bounds the noise. Too low a value does not harm one
            # image, but in a cube the remaining noise would count as spectral components.
            noise = noise * estimate.log_std.clamp_max(_MAX_CUBE_LOG_MARGIN).exp()
    variance = noise * relative_variance
    if relative_variance.shape[1] > 1:
        own_variance = noise + summary.scatter.to(dtype) * (relative_variance - 1)
        variance = variance.where(relative_variance <= MAX_ORDINARY_VARIANCE, own_variance)
        variance = variance.where(relative_variance < torch.inf, torch.inf)
    measurements = replace(ordinary, variance=variance)
    if fits_dark:
        values = summary.values - _estimate_stack_dark(summary, measurements, geometry)
        measurements = Measurements.from_values(values.to(dtype), variance, geometry.patterns)
    if geometry.has_level:
        dark = summary.dark.nan_to_num() if detector is None else detector.dark
        mean = ((summary.level - dark) / geometry.level_exposure).nan_to_num().to(dtype)
        if not geometry.has_sums and geometry.dc_index is not None:
            measurements, mean = _refine_level(measurements, mean, geometry)
        is_precise = summary.is_ideal or not geometry.has_sums
        measurements = merge_flux(measurements, mean, geometry, is_precise, summary.level_variance)
    noise_sample = summary.residual.to(dtype) if is_spectral and geometry.has_sums else None
    variance = pool_similar_variances(measurements.variance)
    return replace(measurements, variance=variance, noise_sample=noise_sample), mismatch
