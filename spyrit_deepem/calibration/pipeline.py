"""The one conversion of readings to measurements, which decides where the variance comes from.

A scan passes through these steps:

1. ``analysis.grouped_scan`` arranges the readings of any layout in groups: pairs, or the phases
   of one frequency. With Walsh and Fourier patterns, all groups have the same sum.
2. ``analysis.screening`` tests those sums in one cheap pass. A clean scan skips step 3.
3. The stages in ``corrections`` test one fault each against robust models of the sums and of the
   image, and correct it. ``conversion.redundant.SCAN_STAGES`` lists them in order. The channels of
   a cube first share the corrections of their mean (``conversion.cube``).
4. ``noise`` estimates the noise variance, and ``conversion`` builds the measurements:

=============================  =========================================================
readings                       variance
=============================  =========================================================
with a given variance          that variance
of a matrix-free operator      the detector's, at the light of a first fit
at face value                  the detector's, at each pattern's own counts
with redundant sums            the detector's if the scan agrees, else that of the sums,
                               lowered where the marginal likelihood demands it
any others                     the detector's if the scan agrees, else that between
                               repeats, or that of the marginal likelihood
=============================  =========================================================
"""

from dataclasses import replace

import torch
from torch import Tensor

from spyrit_deepem.acquisition.measurements import Measurements
from spyrit_deepem.calibration.analysis.grouped_scan import GroupedScan, get_scan_geometry
from spyrit_deepem.calibration.conversion.cube import SharedFaults, estimate_shared_faults
from spyrit_deepem.calibration.conversion.face_value import convert_at_face_value, pool_where_equal
from spyrit_deepem.calibration.conversion.flux import share_dark_level
from spyrit_deepem.calibration.conversion.lines import build_line_cache, join_rows, separate_rows
from spyrit_deepem.calibration.conversion.matrix_free import convert_matrix_free_readings
from spyrit_deepem.calibration.conversion.nonredundant import calibrate_nonredundant_scan
from spyrit_deepem.calibration.conversion.redundant import (
    CHANNEL_STAGES,
    SCAN_STAGES,
    calibrate_redundant_scan,
)
from spyrit_deepem.calibration.corrections.sequence import correct_polarity
from spyrit_deepem.calibration.diagnostics import Diagnostic, merge_diagnostics
from spyrit_deepem.calibration.noise.marginal_likelihood import estimate_noise_variance
from spyrit_deepem.calibration.order_check import check_pattern_order
from spyrit_deepem.calibration.output import Calibration
from spyrit_deepem.calibration.readings import CalibrationOptions, Readings
from spyrit_deepem.operators.base import Patterns
from spyrit_deepem.solvers.cache import OperatorCache
from spyrit_deepem.utils.chunks import get_chunk_size, map_chunks
from spyrit_deepem.utils.precision import use_full_precision

__all__ = ["Calibration", "calibrate"]

#: The rows of a line scan are too short to tell flicker or unequal halves from the image.
_ROW_STAGES = (correct_polarity, *CHANNEL_STAGES)


def _calibrate_in_chunks(
    readings: Readings, cache: OperatorCache, options: CalibrationOptions, line_count: int
) -> Calibration:
    """Calibrate scans by the evidence in their readings.

    If ``line_count`` is not zero, each ``line_count`` consecutive scans are the rows of one image.
    """
    is_line = line_count > 0
    geometry = get_scan_geometry(readings, cache)
    stages = _ROW_STAGES if is_line else SCAN_STAGES
    shared_faults = SharedFaults()
    if options.spectral and options.corrections and geometry.has_redundant_sums and not is_line:
        shared_faults = estimate_shared_faults(readings, geometry)
        stages = shared_faults.get_channel_stages()
    diagnostics: list[Diagnostic] = list(shared_faults.diagnostics)

    def calibrate_chunk(chunk: Readings, start: int) -> Calibration:
        scan = GroupedScan.from_readings(chunk, cache)
        shared_faults.correct_channels(scan)
        if geometry.has_redundant_sums:
            calibration = calibrate_redundant_scan(scan, options, stages)
        else:
            calibration = calibrate_nonredundant_scan(scan, options)
        diagnostics.extend(diagnostic.offset_images(start) for diagnostic in scan.diagnostics)
        return calibration

    def list_chunk_tensors(rows: slice) -> list[Tensor]:
        return calibrate_chunk(readings[rows], rows.start).to_tensors()

    chunk_size = get_chunk_size(geometry.group_count, readings.counts)
    if len(readings) <= chunk_size:
        calibration = calibrate_chunk(readings, 0)
    else:
        tensors = map_chunks(list_chunk_tensors, len(readings), chunk_size)
        calibration = Calibration.from_tensors(tensors)
    measurements = calibration.measurements
    if calibration.dark_estimates is not None:
        dark_estimates = calibration.dark_estimates.unflatten(0, (-1, line_count or len(readings)))
        measurements = share_dark_level(measurements, dark_estimates, geometry)
    if options.corrections and not is_line:
        # A wrong order comes first, because it makes the other diagnostics unreliable.
        diagnostics[:0] = check_pattern_order(measurements, cache)
    return replace(
        calibration, measurements=measurements, diagnostics=merge_diagnostics(diagnostics)
    )


def _calibrate_patterns(
    readings: Readings, cache: OperatorCache, options: CalibrationOptions, line_count: int = 0
) -> Calibration:
    if not options.face_value:
        return _calibrate_in_chunks(readings, cache, options, line_count)
    scan = GroupedScan.from_readings(readings, cache)
    return Calibration.from_measurements(convert_at_face_value(scan, options.pool_variance))


def _calibrate_lines(
    readings: Readings, cache: OperatorCache, patterns: Patterns, options: CalibrationOptions
) -> Calibration:
    height = patterns.shape[0]
    line_cache = cache.get_or_build(build_line_cache)
    row_readings = separate_rows(readings, patterns)
    # The rows share a dark level as the channels of a cube do.
    rows = _calibrate_patterns(row_readings, line_cache, replace(options, spectral=True), height)
    is_estimated = readings.detector is None and not options.face_value
    calibration = join_rows(rows, height, is_estimated)
    measurements = calibration.measurements
    geometry = get_scan_geometry(row_readings, line_cache)
    if is_estimated and not geometry.has_redundant_sums and geometry.repeat_count == 1:
        # The spectrum of one row is too short to separate noise from detail.
        estimate = estimate_noise_variance(measurements, cache)
        variance = estimate.variance.to(measurements.variance)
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
    if operator.line_patterns is None:
        return _calibrate_patterns(readings, cache, options)
    return _calibrate_lines(readings, cache, operator, options)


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

    Raises:
        ValueError: If the counts evidently have another layout, or a reading was lost.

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
    return replace(calibration, measurements=measurements)
