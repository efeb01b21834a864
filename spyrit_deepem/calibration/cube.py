"""The channels of a cube, or the rows of a line scan, which share the faults of one rig.

The model is fitted to their weighted mean, which has far less noise than any of them. Each channel
then gets those corrections, and is screened for faults of its own, such as cosmic rays.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from spyrit_deepem.calibration.conversion.dark_level import share_dark_level
from spyrit_deepem.calibration.diagnostics import build_diagnostic
from spyrit_deepem.calibration.geometry import Array, ScanGeometry
from spyrit_deepem.calibration.model.covariance import TINY, Regression, Whitener
from spyrit_deepem.calibration.model.modulation import Modulation
from spyrit_deepem.calibration.model.output import (
    get_lamp_drift,
    list_fit_diagnostics,
    summarize_fit,
)
from spyrit_deepem.calibration.model.repair import ScanRepair, repair_scan
from spyrit_deepem.calibration.model.state import FitPrior, FitState
from spyrit_deepem.calibration.model.terms import TERMS, Baseline
from spyrit_deepem.calibration.model.unusable import find_unusable_readings
from spyrit_deepem.calibration.noise.choice import estimate_scan_noise
from spyrit_deepem.calibration.output import Calibration
from spyrit_deepem.calibration.readings import Readings
from spyrit_deepem.calibration.scans import (
    convert_repair,
    convert_rows,
    convert_to_array,
    get_default_dark,
    replace_rows,
    screen_scans,
    transfer_summary,
)
from spyrit_deepem.calibration.screening import find_suspect_scans
from spyrit_deepem.calibration.summary import Summary, summarize_counts
from spyrit_deepem.utils.chunks import concatenate_records

#: Channels with less than this fraction of the mean light all count alike towards the offset.
_UNLIT_FRACTION = 0.05
#: Fewer channels, or larger weights, would extrapolate to zero light unreliably.
_MIN_CHANNEL_COUNT = 8
_MAX_TOTAL_WEIGHT = 3.0
#: This many of the brighter channels decide whether all of them share a corrupt reading.
_VOTER_COUNT = 15
#: The offset inflates the first estimate of the noise, so both are fitted this often in turn.
_OFFSET_ROUND_COUNT = 3
_SHARED_KINDS = frozenset({"flicker", *(term.kind for term in TERMS if term.is_shared)})


def _measure_light(
    counts: Tensor, summary: Summary, geometry: ScanGeometry, channel_count: int
) -> Tensor:
    """Return the ``(S, L)`` light of each channel, relative to the mean.

    It is NaN for a channel that lacks a reading which others have.
    """
    light = summary.level if geometry.has_level else summary.values.mean(1, keepdim=True)
    if geometry.dc_index is not None:
        flux = summary.values[:, geometry.dc_index, None]
        light = flux if flux.any() else light
    light = (light.detach().abs() + torch.finfo(light.dtype).tiny).view(-1, channel_count)
    if summary.relative_variance.shape[1] > 1:
        is_present = counts.isfinite().unflatten(0, light.shape)
        light = light.where((is_present == is_present.any(1, keepdim=True)).all(2), torch.nan)
    return light / light.nanmean(1, keepdim=True)


def _average_channels(counts: Tensor, light: Tensor) -> Tensor:
    """Average the channels of S cubes as ``(S, 2, T)``: mostly the bright, and mostly the dim."""
    weights = torch.stack([light, (light + _UNLIT_FRACTION) ** -2], 1).nan_to_num()
    cubes = counts.detach().unflatten(0, light.shape)
    if light.isnan().any():
        cubes = cubes.where(light.isfinite()[..., None], 0)
    return weights / weights.sum(2, keepdim=True) @ cubes


def _fit_additive_modulation(readings: Array, geometry: ScanGeometry) -> Array:
    """Fit a trend and a process to ``(T,)`` readings without light, which no gain can describe."""
    readings = find_unusable_readings(readings, geometry).reorder_readings(readings)
    modulation = Modulation(geometry)
    scale, offset = np.ones_like(readings), np.zeros_like(readings)
    for _ in range(_OFFSET_ROUND_COUNT if np.isfinite(readings).any() else 0):
        state = FitState(readings - offset, geometry, FitPrior())
        residual = state.residual + offset
        others = Regression(state.whitener, np.vstack([scale, state.flat_columns]))
        basis = modulation.select_trend_basis(others, scale, residual)
        regression = Regression(others, basis)
        slow, fast = modulation.fit_process(regression, state.whitener, scale, residual)
        trend = slow + regression.solve_coefficients(residual - slow - fast) @ basis
        offset = trend - trend[0] + fast
        if not offset.any():
            break
    return offset


def _estimate_offset(counts: Array, light: Array, geometry: ScanGeometry) -> Array:
    """Fit the drift and hum of the offset to the channels' extrapolation to no light."""
    is_complete = np.isfinite(light)
    # A channel may bleach on its own, so its error grows with its light.
    precision = 1 / (light[is_complete] + _UNLIT_FRACTION)
    if len(precision) >= _MIN_CHANNEL_COUNT and np.ptp(precision) and geometry.is_testable:
        weights = np.linalg.pinv(np.c_[precision, precision * light[is_complete]])[0] * precision
        if np.abs(weights).sum() < _MAX_TOTAL_WEIGHT:
            return _fit_additive_modulation(weights @ counts[is_complete], geometry)
    return np.zeros(counts.shape[1])


def _estimate_baselines(readings: Array, state: FitState, default_dark: Array) -> Baseline:
    """Scale the baseline of the mean channel to each of ``(L, T)`` channels."""
    geometry = state.geometry
    rows = np.vstack([readings, np.where(state.is_present, state.readings, np.nan)])
    is_used = np.isfinite(rows) & state.is_ordinary
    means = (np.where(is_used, rows, 0).sum(1) / is_used.sum(1).clip(1))[:, None]
    light = means[-1] - state.baseline.dark
    ratio = (means[:-1] - default_dark) / (light + TINY)
    if geometry.has_free_flux and not state.noise.is_outlier[geometry.is_dc_reading].any():
        values = summarize_counts(torch.from_numpy(rows), geometry, torch.float64).values
        flux = values[:, geometry.dc_index, None].numpy()
        ratio = np.where(flux[:-1] != 0, flux[:-1] / (flux[-1] + TINY), ratio)
    dark = (means[:-1] - ratio * light) * (geometry.layout != "differences")
    return Baseline(dark, ratio * state.baseline.light, state.baseline.detail)


def _restore_private_outliers(corrected: Array, baseline: Baseline, state: FitState) -> None:
    """Give their weight back to the corrupt readings of the mean that few channels share."""
    geometry, noise = state.geometry, state.noise
    ratio = baseline.level / (state.baseline.level + TINY)
    brighter = np.argsort(-np.abs(ratio[:, 0]))[: (len(ratio) + 1) // 2]
    voters = brighter[:: 1 + len(brighter) // _VOTER_COUNT]
    scaled = (corrected - baseline.dark)[voters] / (ratio[voters] + TINY) + state.baseline.dark
    whitener = (
        Whitener(geometry, state.relative_variance) if geometry.has_redundancy else state.whitener
    )
    deviations = whitener.apply_precision(np.nan_to_num(scaled - state.corrected))
    error = whitener.apply_precision(state.residual)
    # In a voter that lacks the error, the deviation from the mean channel cancels it.
    agreement = geometry.to_groups(np.median(deviations * error, 0) + error**2 / 2).sum(0)
    is_private = geometry.to_sequence(agreement[None] < 0) & ~state.is_ordinary
    is_private &= ~noise.is_burst & ~(geometry.is_dc_reading & state.has_real_sums)
    noise.variance[is_private] = noise.scatter * state.relative_variance[is_private]
    noise.common_variance[geometry.to_groups(is_private).any(0)] = np.median(noise.common_variance)
    noise.is_outlier &= ~is_private


def _remove_sum_profile(summary: Summary, mean_summary: Summary, geometry: ScanGeometry) -> Summary:
    """Remove from each channel's sums what those of a real rig share, unless the values have it."""
    profile = mean_summary.residual
    noise_variance = estimate_scan_noise(
        mean_summary, mean_summary.to_measurements(geometry), geometry
    ).variance
    noise_fraction = (noise_variance / mean_summary.scatter).nan_to_num(1).clamp_max(1)
    shared = (summary.residual @ profile.T / profile.square().sum()).nan_to_num() * profile
    residual = summary.residual - (1 - noise_fraction.sqrt()) * shared
    ratio = residual.square().sum(1, keepdim=True) / summary.residual.square().sum(1, keepdim=True)
    return replace(
        summary, residual=residual, scatter=summary.scatter * ratio.nan_to_num(1), is_ideal=True
    )


def _calibrate_channels(
    readings: Readings,
    summary: Summary,
    geometry: ScanGeometry,
    channel_count: int,
    prior: FitPrior,
    corrected: Array | None = None,
) -> Calibration:
    """Convert channels without shared faults, and repair those that have faults of their own."""
    calibration = convert_rows(summary, readings, geometry, is_spectral=True)
    is_suspect = find_suspect_scans(
        summary, calibration.measurements, geometry, False, False, corrected is None
    )
    if corrected is not None:
        is_incomplete = (np.isnan(corrected) & np.isfinite(prior.relative_variance)).any(1)
        is_suspect |= torch.from_numpy(is_incomplete).to(is_suspect.device)
    if readings.detector is None:
        measurements = share_dark_level(calibration.measurements, summary, geometry, channel_count)
        calibration = replace(calibration, measurements=measurements)
    excluded_kinds = _SHARED_KINDS
    if prior.has_real_sums or (geometry.dark_phase is None and readings.detector is None):
        # A channel's own trend is bleaching, which needs its light and sums that measure it.
        excluded_kinds |= {"trend"}

    def calibrate_row(row: int) -> Calibration | None:
        channel = readings[row : row + 1]
        counts = convert_to_array(channel.counts[0]) if corrected is None else corrected[row]
        own_prior = replace(
            prior, dark=get_default_dark(channel).item(), excluded_kinds=excluded_kinds
        )
        repair = repair_scan(counts, geometry, own_prior, channel.is_nonnegative, is_channel=True)
        return None if repair is None else convert_repair(repair, channel, is_spectral=True)

    return replace_rows(calibration, is_suspect, calibrate_row)


def _repair_cube(
    readings: Readings, mean_counts: Array, light: Array, geometry: ScanGeometry
) -> Calibration:
    """Calibrate the L channels of one cube, whose ``(T,)`` weighted mean is suspect."""
    counts = convert_to_array(readings.counts)
    offset = _estimate_offset(counts, light, geometry)
    mean = repair_scan(mean_counts - offset, geometry, FitPrior(), readings.is_nonnegative)
    if mean is None and offset.any():
        mean = ScanRepair(mean_counts - offset, geometry, FitPrior(), readings.is_nonnegative)
    if mean is None:
        summary = summarize_counts(readings.counts, geometry, readings.precision)
        return _calibrate_channels(readings, summary, geometry, len(counts), FitPrior())
    state = mean.state
    fitted = list_fit_diagnostics(state, mean.sequence.sources)
    state.terms = [term for term in state.terms if term.is_shared]
    counts = mean.sequence.reorder_readings(counts - offset)
    baseline = _estimate_baselines(counts, state, get_default_dark(readings))
    is_present = np.isfinite(counts)
    corrected = state.correct_readings(
        np.where(is_present, counts, baseline.dark + baseline.light), baseline
    )
    corrected[~is_present] = np.nan
    _restore_private_outliers(corrected, baseline, state)
    diagnostics = [
        item for item in mean.diagnostics if item not in fitted and item.kind != "large_values"
    ]
    diagnostics += list_fit_diagnostics(state, mean.sequence.sources)
    diagnostics += [build_diagnostic("offset_drift", np.ptp(offset))] * bool(offset.any())
    summary = summarize_fit(state, corrected)
    has_real_sums = geometry.has_sums and not summary.is_ideal
    if has_real_sums:
        summary = _remove_sum_profile(summary, mean.summary, geometry)
    summary = transfer_summary(summary, mean, readings.counts)
    prior = FitPrior(
        relative_variance=state.noise.variance / state.noise.scatter, has_real_sums=has_real_sums
    )
    calibration = _calibrate_channels(readings, summary, geometry, len(counts), prior, corrected)
    shared = [replace(item, images=tuple(range(len(counts)))) for item in diagnostics]
    drift = calibration.drift + get_lamp_drift(state)
    return replace(calibration, drift=drift, diagnostics=(*shared, *calibration.diagnostics))


def calibrate_cubes(readings: Readings, geometry: ScanGeometry, channel_count: int) -> Calibration:
    """Calibrate scans, of which each ``channel_count`` consecutive ones share a rig."""
    summary = summarize_counts(readings.counts, geometry, readings.precision)
    light = _measure_light(readings.counts, summary, geometry, channel_count)
    means = _average_channels(readings.counts, light)
    mean_readings = replace(readings, counts=means.flatten(0, 1), detector=None)
    is_suspect = screen_scans(mean_readings, geometry)[2].view(-1, 2).any(1)
    if not is_suspect.any():
        return _calibrate_channels(readings, summary, geometry, channel_count, FitPrior())
    parts = []
    for index, start in enumerate(range(0, len(readings), channel_count)):
        cube = readings[start : start + channel_count]
        if is_suspect[index]:
            part = _repair_cube(
                cube, convert_to_array(means[index, 0]), convert_to_array(light[index]), geometry
            )
        else:
            part = calibrate_cubes(cube, geometry, channel_count)
        parts.append(part.offset_images(start))
    return concatenate_records(parts)
