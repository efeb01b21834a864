"""The one conversion of readings to measurements, for every operator and layout."""

from dataclasses import replace

import torch
from torch import Tensor

from spyrit_deepem.acquisition.detector import Detector
from spyrit_deepem.acquisition.measurements import Measurements
from spyrit_deepem.calibration.conversion.face_value import convert_at_face_value, pool_where_equal
from spyrit_deepem.calibration.conversion.lines import build_line_cache, join_rows, separate_rows
from spyrit_deepem.calibration.conversion.matrix_free import convert_matrix_free_readings
from spyrit_deepem.calibration.conversion.measurements import convert_summary, merge_flux
from spyrit_deepem.calibration.cube import calibrate_cubes
from spyrit_deepem.calibration.diagnostics import (
    SEQUENCE_KINDS,
    merge_diagnostics,
)
from spyrit_deepem.calibration.gaps import (
    estimate_unknown_means,
    flag_saturated_channels,
    report_missing_readings,
)
from spyrit_deepem.calibration.geometry import ScanGeometry, get_geometry
from spyrit_deepem.calibration.noise.choice import find_exact_rows
from spyrit_deepem.calibration.noise.marginal_likelihood import estimate_noise_variance
from spyrit_deepem.calibration.order_check import check_pattern_order
from spyrit_deepem.calibration.output import Calibration
from spyrit_deepem.calibration.readings import CalibrationOptions, Readings
from spyrit_deepem.calibration.scans import calibrate_scans, screen_scans
from spyrit_deepem.calibration.screening import find_suspect_scans
from spyrit_deepem.calibration.summary import demodulate_groups, sum_phases, summarize_counts
from spyrit_deepem.operators.base import Patterns
from spyrit_deepem.operators.hadamard import HadamardPatterns
from spyrit_deepem.solvers.cache import OperatorCache
from spyrit_deepem.utils.chunks import concatenate_records
from spyrit_deepem.utils.precision import use_full_precision
from spyrit_deepem.utils.tensors import is_all_finite

__all__ = ["Calibration", "calibrate"]


def _reduce_unequal_groups(readings: Readings, geometry: ScanGeometry) -> tuple[Readings, Tensor]:
    """Return the differences of pairs with unequal sums, and the image mean of their light."""
    groups = geometry.group_counts(readings.counts)
    differences = demodulate_groups(groups, geometry).flatten(1)
    light = sum_phases(groups.detach()).flatten(1).nanmean(1, keepdim=True).nan_to_num()
    if readings.detector is not None:
        light = light - geometry.group_size * readings.detector.dark
    mean = light / geometry.exposure.cast_like(light).mean()
    return replace(readings, counts=differences, layout="differences"), mean.to(readings.precision)


def screen_readings(readings: Readings, cache: OperatorCache) -> tuple[Measurements, Tensor]:
    """Convert readings as an ideal rig's, in operations that ``torch.export`` can trace.

    Returns:
        What :func:`calibrate` returns for a clean scan, and the ``(B,)`` mask of the other scans.

    Raises:
        ValueError: If the patterns need more than this: those of a line scan.
    """
    geometry = get_geometry(cache, readings.layout, readings.counts.shape[1])
    if geometry.patterns.line_patterns is not None:
        raise ValueError(f"the calibration of a line scan cannot be traced: {geometry.patterns!r}")
    if geometry.group_size > 1 and not geometry.has_sums:
        differences, mean = _reduce_unequal_groups(readings, geometry)
        measurements, is_suspect = screen_readings(differences, cache)
        return merge_flux(measurements, mean, geometry, True), is_suspect
    summary, calibration, is_suspect = screen_scans(readings, geometry)
    if geometry.has_sums and readings.detector is None:
        is_suspect = is_suspect | find_exact_rows(summary, geometry)[:, 0]
    return calibration.measurements, is_suspect | ~readings.counts.sum(1).isfinite()


def _convert_as_read(readings: Readings, geometry: ScanGeometry, is_spectral: bool) -> Measurements:
    """Convert without corrections; where the sums are not ideal, the spectrum gives the noise."""
    summary = summarize_counts(readings.counts, geometry, readings.precision)
    arguments = (geometry, readings.detector, readings.precision, False, is_spectral)
    measurements = convert_summary(summary, *arguments)[0]
    if readings.detector is not None or not geometry.has_sums or torch.compiler.is_exporting():
        return measurements
    is_suspect = find_suspect_scans(summary, measurements, geometry, False, False, is_as_read=False)
    if not is_suspect.any():
        return measurements
    others = convert_summary(replace(summary, is_ideal=False), *arguments)[0]
    order = torch.arange(len(readings), device=is_suspect.device) + len(readings) * is_suspect
    return concatenate_records([measurements, others])[order]


def _weigh_photon_counts(
    measurements: Measurements, readings: Readings, cache: OperatorCache
) -> Measurements:
    """Give each pixel of a point scan its own shot noise, if the scan is of a photon counter."""
    detector = readings.detector
    if detector is None:
        ratio = measurements.mean_variance / measurements.mean
        is_count = (readings.counts.nan_to_num() % 1 == 0).all() and 1 / 2 < ratio.median() < 2
        if not is_count:
            return measurements
        detector = Detector().broadcast_to_rows((len(readings),), readings.counts)
    return convert_matrix_free_readings(replace(readings, detector=detector), cache)


def _calibrate_unequal_groups(
    readings: Readings, geometry: ScanGeometry, options: CalibrationOptions, channel_count: int
) -> Calibration:
    """Calibrate pairs whose sums depend on the image: by their differences, and the total light."""
    if readings.detector is not None:
        return Calibration.from_measurements(convert_at_face_value(readings, geometry, None))
    differences, mean = _reduce_unequal_groups(readings, geometry)
    calibration = _calibrate_patterns(differences, geometry.cache, options, channel_count)
    times = geometry.times[0].ravel()
    diagnostics = [
        replace(item, indices=(*times[list(item.indices)].tolist(),))
        for item in calibration.diagnostics
    ]
    return replace(
        calibration,
        measurements=merge_flux(calibration.measurements, mean, geometry, True),
        diagnostics=tuple(diagnostics),
    )


def _calibrate_patterns(
    readings: Readings, cache: OperatorCache, options: CalibrationOptions, channel_count: int
) -> Calibration:
    """Calibrate scans, of which each ``channel_count`` consecutive ones share a rig."""
    geometry = get_geometry(cache, readings.layout, readings.counts.shape[1])
    if options.face_value:
        return Calibration.from_measurements(
            convert_at_face_value(readings, geometry, options.pool_variance)
        )
    if geometry.group_size > 1 and not geometry.has_sums:
        calibration = _calibrate_unequal_groups(readings, geometry, options, channel_count)
    elif not options.corrections:
        calibration = Calibration.from_measurements(
            _convert_as_read(readings, geometry, options.spectral)
        )
    elif options.spectral:
        calibration = calibrate_cubes(readings, geometry, channel_count)
    else:
        calibration = calibrate_scans(readings, geometry)
    if torch.compiler.is_exporting():
        return calibration
    if (
        geometry.patterns.is_permutation
        and geometry.is_stack
        and geometry.repeat_count == 1
        and not calibration.diagnostics
    ):
        measurements = _weigh_photon_counts(calibration.measurements, readings, cache)
        calibration = replace(calibration, measurements=measurements)
    if (
        options.corrections
        and readings.is_nonnegative
        and geometry.is_diagonal
        and geometry.layout == "differences"
    ):
        calibration = estimate_unknown_means(calibration, geometry)
    if is_all_finite(readings.counts):
        return calibration
    if options.spectral and options.corrections:
        calibration = flag_saturated_channels(calibration, readings.counts, geometry)
    return report_missing_readings(calibration, readings.counts, geometry)


def _calibrate_lines(
    readings: Readings, cache: OperatorCache, patterns: Patterns, options: CalibrationOptions
) -> Calibration:
    height = patterns.shape[0]
    line_cache = cache.get_or_build(build_line_cache)
    row_readings = separate_rows(readings, patterns)
    rows = _calibrate_patterns(row_readings, line_cache, replace(options, spectral=True), height)
    is_estimated = readings.detector is None and not options.face_value
    calibration = join_rows(rows, height, is_estimated)
    measurements = calibration.measurements
    geometry = get_geometry(line_cache, row_readings.layout, row_readings.counts.shape[1])
    if is_estimated and not geometry.has_redundancy:
        # The spectrum of one row is too short to separate noise from detail.
        variance = estimate_noise_variance(measurements, cache).variance
        variance = variance.where(measurements.variance.isfinite(), torch.inf)
        measurements = replace(measurements, variance=variance)
    pool = options.pool_variance if options.face_value else None
    return replace(calibration, measurements=pool_where_equal(measurements, pool))


def _calibrate_counts(
    readings: Readings, cache: OperatorCache, options: CalibrationOptions
) -> Calibration:
    """Calibrate the readings, in the unit of the counts."""
    operator = cache.operator
    if readings.variance is not None:
        variance = readings.variance.clamp_min(0)
        measurements = Measurements.from_values(readings.counts, variance, operator)
        return Calibration.from_measurements(pool_where_equal(measurements, options.pool_variance))
    if not isinstance(operator, Patterns):
        return Calibration.from_measurements(convert_matrix_free_readings(readings, cache))
    if operator.line_patterns is not None:
        return _calibrate_lines(readings, cache, operator, options)
    calibration = _calibrate_patterns(readings, cache, options, len(readings))
    if options.face_value or not options.corrections:
        return calibration
    # A wrong order comes first, because it makes the other diagnostics unreliable.
    diagnostics = check_pattern_order(calibration.measurements, cache)
    if not diagnostics and any(item.kind in SEQUENCE_KINDS for item in calibration.diagnostics):
        # Some other sequence fits the readings of a wrong order better than the recorded one.
        geometry = get_geometry(cache, readings.layout, readings.counts.shape[1])
        as_read = summarize_counts(readings.counts, geometry, readings.precision).to_measurements(
            geometry, readings.precision
        )
        diagnostics = check_pattern_order(as_read, cache, is_strict=True)
    diagnostics += calibration.diagnostics
    return replace(calibration, diagnostics=diagnostics)


def _convert_units(
    measurements: Measurements, readings: Readings, cache: OperatorCache
) -> Measurements:
    if readings.unit is None:
        return measurements
    measurements = measurements.divide_by(readings.unit)
    if not readings.is_normalized:
        return measurements
    bound = None
    if readings.detector is not None and isinstance(cache.operator, HadamardPatterns):
        bound = cache.operator.pixel_count * readings.detector.gain / readings.unit
    return replace(measurements, white_level=torch.ones_like(readings.unit), variance_bound=bound)


def calibrate(readings: Readings, cache: OperatorCache, options: CalibrationOptions) -> Calibration:
    """Convert readings to measurements of the image, and decide their noise variance.

    Gradients reach the counts. The estimated corrections and variances are constants for them.

    Args:
        readings: The readings of B scans.
        cache: The operator that produced them.
        options: The choices of calibration.

    Raises:
        ValueError: If ``torch.export`` traces the corrections.

    Example:
        >>> from spyrit_deepem import HadamardPatterns
        >>> patterns = HadamardPatterns(16, 64)
        >>> counts = torch.poisson(patterns.light(torch.full((1, 16, 16), 100.0)))
        >>> counts[0, 41] = 0
        >>> calibration = calibrate(Readings(counts), OperatorCache(patterns), CalibrationOptions())
        >>> calibration.diagnostics[0].kind, calibration.diagnostics[0].indices
        ('outliers', (41,))
    """
    if torch.compiler.is_exporting() and options.corrections and not options.face_value:
        raise ValueError(
            "torch.export cannot trace the corrections; pass corrections=False, or use export_onnx"
        )
    with use_full_precision(readings.counts):
        calibration = _calibrate_counts(readings, cache, options)
    measurements = _convert_units(calibration.measurements, readings, cache)
    return replace(
        calibration,
        measurements=measurements,
        diagnostics=merge_diagnostics(calibration.diagnostics),
    )
