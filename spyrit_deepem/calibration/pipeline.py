"""The one conversion of readings to measurements, for every operator and layout."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from spyrit_deepem.acquisition.layouts import SPLIT_LAYOUTS
from spyrit_deepem.acquisition.measurements import Measurements
from spyrit_deepem.calibration.conversion.face_value import convert_at_face_value, pool_where_equal, compute_own_variance
from spyrit_deepem.calibration.conversion.lines import build_line_cache, join_rows, separate_rows
from spyrit_deepem.calibration.conversion.matrix_free import convert_matrix_free_readings
from spyrit_deepem.calibration.conversion.measurements import merge_flux
from spyrit_deepem.calibration.cube import average_channels, calibrate_channels, repair_cube, to_array
from spyrit_deepem.calibration.diagnostics import build_diagnostic, merge_diagnostics
from spyrit_deepem.calibration.geometry import ScanGeometry, get_geometry
from spyrit_deepem.calibration.noise.choice import find_exact_rows
from spyrit_deepem.calibration.noise.marginal_likelihood import estimate_noise_variance
from spyrit_deepem.calibration.order_check import check_pattern_order
from spyrit_deepem.calibration.output import Calibration
from spyrit_deepem.calibration.plausibility import LinearImages
from spyrit_deepem.calibration.readings import CalibrationOptions, Readings
from spyrit_deepem.calibration.repair import ScanRepair
from spyrit_deepem.calibration.scans import convert_repair, convert_rows, replace_rows
from spyrit_deepem.calibration.screening import find_suspect_scans
from spyrit_deepem.calibration.summary import Summary, demodulate_groups, sum_phases, summarize_counts
from spyrit_deepem.operators.base import Patterns
from spyrit_deepem.solvers.cache import OperatorCache
from spyrit_deepem.utils.chunks import concatenate_records
from spyrit_deepem.utils.precision import use_full_precision
from spyrit_deepem.utils.tensors import is_all_finite

__all__ = ["Calibration", "calibrate"]

#: Without a reading of the mean, this fraction of the pixels is taken to be black.
_BLACK_FRACTION = 0.02


def _screen_scans(readings: Readings, geometry: ScanGeometry) -> tuple[Summary, Calibration, Tensor]:
    summary = summarize_counts(readings.counts, geometry, readings.precision)
    calibration = convert_rows(summary, readings, geometry, True, is_spectral=False)
    is_suspect = find_suspect_scans(summary, calibration.measurements, geometry, True, readings.is_nonnegative)
    if geometry.is_testable or geometry.has_sums:
        is_suspect |= (summary.relative_variance != 1).any(1)
    return summary, calibration, is_suspect


def _reduce_unequal_groups(readings: Readings, geometry: ScanGeometry) -> tuple[Readings, Tensor]:
    """Return the differences of pairs whose sums depend on the image, and the mean of their light."""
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
    summary, calibration, is_suspect = _screen_scans(readings, geometry)
    if geometry.has_sums and readings.detector is None:
        is_suspect = is_suspect | find_exact_rows(summary, geometry)[:, 0]
    return calibration.measurements, is_suspect | ~readings.counts.sum(1).isfinite()


def _calibrate_scans(readings: Readings, geometry: ScanGeometry) -> Calibration:
    _, calibration, is_suspect = _screen_scans(readings, geometry)

    def calibrate_row(row: int) -> Calibration | None:
        scan = readings[row : row + 1]
        repair = ScanRepair.run_if_possible(to_array(scan.counts)[0], geometry, scan.detector, scan.is_nonnegative)
        return None if repair is None else convert_repair(repair, scan, is_spectral=False)

    return replace_rows(calibration, is_suspect, calibrate_row)


def _calibrate_cubes(readings: Readings, geometry: ScanGeometry, channel_count: int) -> Calibration:
    summary = summarize_counts(readings.counts, geometry, readings.precision)
    mean_counts, light = average_channels(readings.counts, summary, geometry, channel_count)
    is_suspect = _screen_scans(replace(readings, counts=mean_counts.flatten(0, 1), detector=None), geometry)[2].view(-1, 2).any(1)
    mean_counts = mean_counts[:, 0]
    if not is_suspect.any():
        return calibrate_channels(readings, summary, geometry, channel_count)
    parts = []
    for index in range(len(mean_counts)):
        start = index * channel_count
        cube = readings[start : start + channel_count]
        part = repair_cube(cube, mean_counts[index], light[index], geometry) if is_suspect[index] else _calibrate_cubes(cube, geometry, channel_count)
        parts.append(replace(part, diagnostics=tuple(item.offset_images(start) for item in part.diagnostics)))
    return concatenate_records(parts)


def _calibrate_without_corrections(readings: Readings, geometry: ScanGeometry, is_spectral: bool) -> Calibration:
    """Take the readings as they are. Where their sums are more than noise, the spectrum gives it."""
    summary = summarize_counts(readings.counts, geometry, readings.precision)
    calibration = convert_rows(summary, readings, geometry, False, is_spectral)
    if readings.detector is not None or not geometry.has_sums or torch.compiler.is_exporting():
        return calibration
    is_suspect = find_suspect_scans(summary, calibration.measurements, geometry, False, False)
    if not is_suspect.any():
        return calibration
    other = convert_rows(replace(summary, is_ideal=False), readings, geometry, False, is_spectral)
    order = torch.arange(len(readings), device=is_suspect.device) + len(readings) * is_suspect
    return replace(calibration, measurements=concatenate_records([calibration.measurements, other.measurements])[order])


def _calibrate_unequal_groups(readings: Readings, geometry: ScanGeometry, options: CalibrationOptions, channel_count: int) -> Calibration:
    """Calibrate pairs whose sums depend on the image: by their differences, and the total light."""
    detector = readings.detector
    if detector is not None:
        return Calibration.from_measurements(convert_at_face_value(readings, geometry, None))
    differences, mean = _reduce_unequal_groups(readings, geometry)
    calibration = _calibrate_patterns(differences, geometry.cache, options, channel_count)
    times = geometry.to_groups(np.arange(geometry.reading_count))[0].ravel()
    diagnostics = [replace(item, indices=(*times[list(item.indices)].tolist(),)) for item in calibration.diagnostics]
    return replace(calibration, measurements=merge_flux(calibration.measurements, mean, geometry, True), diagnostics=tuple(diagnostics))


def _estimate_unknown_means(calibration: Calibration, geometry: ScanGeometry) -> Calibration:
    """Without a reading of the flux, take the lowest mean that leaves the image non-negative."""
    measurements = calibration.measurements
    is_unknown = (measurements.mean[:, 0] == 0) & ~measurements.is_empty
    if geometry.dc_index is not None:
        is_unknown &= measurements.variance.expand_as(measurements.values)[:, geometry.dc_index].isinf()
    if not is_unknown.any():
        return calibration
    with torch.no_grad():
        pixels = LinearImages(measurements, geometry.cache).contrast.flatten(1)
        darkest = pixels.kthvalue(1 + int(_BLACK_FRACTION * pixels.shape[1]), keepdim=True).values
    mean = measurements.mean.where(~is_unknown[:, None], -darkest)
    diagnostics = [
        build_diagnostic("unknown_mean", mean[row, 0].detach(), corrected=False).offset_images(row)
        for row in is_unknown.nonzero()[:, 0].tolist()
    ]
    return replace(calibration, measurements=replace(measurements, mean=mean), diagnostics=(*calibration.diagnostics, *diagnostics))


def _report_missing_readings(calibration: Calibration, counts: Tensor, geometry: ScanGeometry) -> Calibration:
    is_missing = ~counts.isfinite()
    missing_counts = is_missing.sum(1)
    is_saturated = 2 * missing_counts > counts.shape[1]
    diagnostic = build_diagnostic("missing_readings", missing_counts.max(), is_missing.any(0).nonzero()[:, 0].tolist())
    diagnostics = [replace(diagnostic, images=(*missing_counts.nonzero()[:, 0].tolist(),))] if is_missing.any() else []
    if is_saturated.any() and geometry.has_level:
        diagnostic = build_diagnostic("mostly_saturated", missing_counts.max() / counts.shape[1], corrected=False)
        diagnostics.append(replace(diagnostic, images=(*is_saturated.nonzero()[:, 0].tolist(),)))
    group_counts = geometry.group_counts(is_missing).any(3).sum((1, 2))
    return replace(calibration, missing_count=group_counts, diagnostics=(*diagnostics, *calibration.diagnostics))


def _calibrate_patterns(readings: Readings, cache: OperatorCache, options: CalibrationOptions, channel_count: int) -> Calibration:
    """Calibrate scans, of which each ``channel_count`` consecutive ones share a rig."""
    geometry = get_geometry(cache, readings.layout, readings.counts.shape[1])
    if options.face_value:
        return Calibration.from_measurements(convert_at_face_value(readings, geometry, options.pool_variance))
    if readings.layout in SPLIT_LAYOUTS and not geometry.has_sums:
        calibration = _calibrate_unequal_groups(readings, geometry, options, channel_count)
    elif not options.corrections:
        calibration = _calibrate_without_corrections(readings, geometry, options.spectral)
    elif options.spectral:
        calibration = _calibrate_cubes(readings, geometry, channel_count)
    else:
        calibration = _calibrate_scans(readings, geometry)
    if torch.compiler.is_exporting():
        return calibration
    if options.corrections and readings.is_nonnegative and geometry.is_diagonal and not geometry.has_level:
        calibration = _estimate_unknown_means(calibration, geometry)
    if is_all_finite(readings.counts):
        return calibration
    return _report_missing_readings(calibration, readings.counts, geometry)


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
    diagnostics = check_pattern_order(calibration.measurements, cache) + calibration.diagnostics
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
    if readings.detector is not None and cache.operator.walsh_basis is not None:
        bound = cache.operator.pixel_count * readings.detector.gain / readings.unit
    return replace(measurements, white_level=torch.ones_like(readings.unit), variance_bound=bound)


def calibrate(readings: Readings, cache: OperatorCache, options: CalibrationOptions) -> Calibration:
    """Convert readings to measurements of the image, and decide their noise variance.

    Gradients reach the counts. The estimated corrections and variances are constants for them.

    Args:
        readings: The readings of B scans.
        cache: The operator that produced them.
        options: The choices of calibration.

    Example:
        >>> from spyrit_deepem import HadamardPatterns
        >>> patterns = HadamardPatterns(16, 64)
        >>> counts = torch.poisson(patterns.light(torch.full((1, 16, 16), 100.0)))
        >>> counts[0, 41] = 0
        >>> calibration = calibrate(Readings(counts), OperatorCache(patterns), CalibrationOptions())
        >>> calibration.diagnostics[0].kind, calibration.diagnostics[0].indices
        ('outliers', (41,))
    """
    with use_full_precision(readings.counts):
        calibration = _calibrate_counts(readings, cache, options)
    measurements = _convert_units(calibration.measurements, readings, cache)
    return replace(calibration, measurements=measurements, diagnostics=merge_diagnostics(calibration.diagnostics))
