"""The channels of a cube, or the rows of a line scan, which share the faults of one rig.

The model is fitted to their weighted mean, which has far less noise than any of them. Each channel
then gets those corrections, and is screened for faults of its own, such as cosmic rays.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool1d

from spyrit_deepem.acquisition.measurements import Measurements
from spyrit_deepem.calibration.diagnostics import Diagnostic, build_diagnostic
from spyrit_deepem.calibration.geometry import Array, ScanGeometry
from spyrit_deepem.calibration.model.covariance import Whitener
from spyrit_deepem.calibration.model.terms import TERMS, Baseline
from spyrit_deepem.calibration.output import Calibration
from spyrit_deepem.calibration.readings import Readings
from spyrit_deepem.calibration.repair import ScanRepair, summarize_fit
from spyrit_deepem.calibration.scans import attach_gradient, convert_repair, convert_rows, move_to_device, replace_rows
from spyrit_deepem.calibration.screening import find_suspect_scans
from spyrit_deepem.calibration.summary import Summary, summarize_counts

#: Channels with less than this fraction of the mean light all count alike towards the offset.
_UNLIT_FRACTION = 0.05
#: Fewer channels, or larger weights, would extrapolate to zero light unreliably.
_MIN_CHANNEL_COUNT = 8
_MAX_TOTAL_WEIGHT = 3.0
#: This many of the brighter channels decide whether all of them share a corrupt reading.
_VOTER_COUNT = 15
#: The number of channels on each side that share a channel's dark level.
_CHANNEL_RADIUS = 16
#: A dark level that is this many median deviations from its neighbours' is a hot pixel.
_HOT_PIXEL_DEVIATIONS = 6.0
_SHARED_KINDS = {"flicker", *(term.kind for term in TERMS if term.is_shared)}


def _measure_light(summary: Summary, geometry: ScanGeometry, channel_count: int) -> Tensor:
    """Return ``(S, L)`` values that grow with the light of each channel; NaN if it is incomplete."""
    is_complete = (summary.relative_variance == 1).all(1, keepdim=True)
    if geometry.dc_index is not None:
        light = summary.values[:, geometry.dc_index, None].abs()
    else:
        light = (summary.level if geometry.has_level else summary.values.mean(1, keepdim=True)).abs()
    return light.detach().where(is_complete, torch.nan).view(-1, channel_count)


def average_channels(counts: Tensor, summary: Summary, geometry: ScanGeometry, channel_count: int) -> tuple[Tensor, Tensor]:
    """Average the channels of S cubes in proportion to their light, as ``(S, T)``; return both."""
    light = _measure_light(summary, geometry, channel_count)
    if geometry.dc_index is None:
        light = light - light.nan_to_num(torch.inf).amin(1, keepdim=True) / 2
    cubes = counts.detach().unflatten(0, (-1, channel_count))
    weights = (light + torch.finfo(light.dtype).eps * light.nanmean(1, keepdim=True)).nan_to_num()
    weights = (weights / weights.sum(1, keepdim=True)).nan_to_num(1 / channel_count)
    if light.isnan().any():
        cubes = cubes.where(weights[..., None] > 0, 0)
    dim_weights = (light / light.nanmean(1, keepdim=True) + _UNLIT_FRACTION).pow(-2).nan_to_num()
    weights = torch.stack([weights, (dim_weights / dim_weights.sum(1, keepdim=True)).nan_to_num(1 / channel_count)], 1)
    return weights @ cubes, light


def _estimate_offset(counts: Array, light: Array, geometry: ScanGeometry) -> Array | None:
    """Fit the drift of the offset to the channels' extrapolation to no light, if that is reliable."""
    is_complete = np.isfinite(light)
    if is_complete.sum() < _MIN_CHANNEL_COUNT or not light[is_complete].std():
        return None
    relative_light = light[is_complete] / light[is_complete].mean()
    # A channel may bleach on its own, so its error grows with its light.
    precision = 1 / (relative_light + _UNLIT_FRACTION)
    weights = np.linalg.pinv(np.c_[precision, precision * relative_light])[0] * precision
    if np.abs(weights).sum() > _MAX_TOTAL_WEIGHT:
        return None
    unlit = ScanRepair(weights @ counts[is_complete], geometry, None, False, True, excluded_kinds={*(term.kind for term in TERMS)})
    unlit.run()
    return unlit.fit.modulation.trend + unlit.fit.modulation.flicker


def _estimate_baselines(readings: Array, reference: ScanRepair, default_dark: Array) -> Baseline:
    """Scale the baseline of the reference to each of ``(L, T)`` channels."""
    fit, geometry = reference.fit, reference.geometry
    rows = np.vstack([readings, np.where(fit.is_present, fit.readings, np.nan)])
    is_ordinary = np.isfinite(rows) & (fit.noise.variance < 2 * np.median(fit.noise.variance))
    means = np.where(is_ordinary, rows, 0).sum(1, keepdims=True) / is_ordinary.sum(1, keepdims=True).clip(1)
    light = means[-1] - fit.baseline.dark
    ratio = (means[:-1] - default_dark) / (light + 1e-150)
    if geometry.dc_index is not None and reference.summary.relative_variance[0, geometry.dc_index] < 2:
        flux = summarize_counts(torch.from_numpy(rows), geometry, torch.float64).values[:, geometry.dc_index, None].numpy()
        ratio = np.where(flux[:-1] != 0, flux[:-1] / (flux[-1] + 1e-150), ratio)
    dark = (means[:-1] - ratio * light) * (geometry.layout != "differences")
    return Baseline(dark, ratio * fit.baseline.light, fit.baseline.detail)


def _restore_channel_outliers(corrected: Array, baseline: Baseline, reference: ScanRepair) -> None:
    """Give their weight back to the corrupt readings of the reference that few channels share."""
    fit, geometry = reference.fit, reference.geometry
    ratio = baseline.level / fit.baseline.level
    brighter = np.argsort(-np.abs(ratio[:, 0]))[: (len(ratio) + 1) // 2]
    voters = brighter[:: 1 + len(brighter) // _VOTER_COUNT]
    scaled = np.nan_to_num((corrected[voters] - baseline.dark[voters]) / ratio[voters]) + fit.baseline.dark
    whitener = Whitener(geometry, fit.relative_variance) if geometry.has_redundancy else fit.whitener
    errors = whitener.apply((scaled - fit.corrected) * np.isfinite(corrected[voters]))
    own_error = whitener.apply(fit.residual)
    agreement = geometry.to_groups(np.median(errors * own_error, 0) + own_error**2 / 2).sum(0, keepdims=True)
    is_private = geometry.to_sequence(agreement < 0) & ~fit.is_ordinary & ~fit.noise.is_burst & ~geometry.is_dc_reading
    noise = fit.noise
    noise.variance = np.where(is_private, noise.scatter * fit.relative_variance, noise.variance)
    noise.common_variance[geometry.to_groups(is_private)[0]] = np.median(noise.common_variance)
    noise.is_outlier &= ~is_private


def _remove_sum_profile(summary: Summary, reference: ScanRepair) -> Summary:
    """Remove from each channel's sums what those of a real rig share, and is no noise of the values."""
    profile = reference.summary.residual
    residual = summary.residual
    noise_fraction = (reference.measurements.variance.median() / profile.square().mean()).nan_to_num(1).clamp_max(1)
    slopes = (residual @ profile.T / profile.square().sum()).nan_to_num()
    shared = slopes * profile
    own = residual - shared
    residual = own + noise_fraction.sqrt() * shared
    scatter = summary.scatter * residual.square().sum(1, True) / summary.residual.square().sum(1, True)
    return replace(summary, residual=residual, scatter=scatter.nan_to_num(), is_ideal=True, level=summary.level)


def share_dark_level(measurements: Measurements, summary: Summary, geometry: ScanGeometry, channel_count: int) -> Measurements:
    """Correct the flux of each channel, or line, with the dark level of its neighbours.

    A scan reads each channel's dark level once, with the full read noise, and neighbouring
    channels share most of it. How much they do not share shows in a second estimate with
    independent noise: the mean pair sum minus the bright reading of the constant pattern.
    """
    index = geometry.dc_index
    if index is None or geometry.group_size != 2 or channel_count < 2 * _CHANNEL_RADIUS:
        return measurements
    change = (measurements.values[:, index] - summary.values[:, index].to(measurements.values)).detach()
    is_usable = ((change != 0) & summary.dark[:, 0].isfinite()).view(-1, channel_count)
    dark = summary.dark.view(-1, channel_count).where(is_usable, torch.nan)
    dark = (dark - dark.nanmedian(1, keepdim=True).values).nan_to_num().to(change)
    terms = torch.stack([dark, dark + change.view_as(dark), torch.ones_like(dark)]) * is_usable
    width = 2 * _CHANNEL_RADIUS + 1
    neighbors = width * avg_pool1d(terms, width, 1, _CHANNEL_RADIUS) - terms
    reading_deviation, sum_deviation = terms[:2] - neighbors[:2] / neighbors[2].clamp_min(1)
    magnitude = reading_deviation.abs().where(is_usable, torch.nan)
    is_noise = magnitude < _HOT_PIXEL_DEVIATIONS * magnitude.nanmedian(1, keepdim=True).values
    deviation = reading_deviation * (is_noise & (neighbors[2] >= _CHANNEL_RADIUS / 2))
    real_fraction = (deviation * sum_deviation).sum(1, True) / deviation.square().sum(1, True)
    correction = (2 * (1 - real_fraction.nan_to_num(1, 1, 1).clamp(0, 1)) * deviation).view(-1, 1)
    response = geometry.patterns.get_flat_response(correction)[:, index, None]
    values = measurements.values.index_add(1, torch.tensor([index], device=change.device), correction)
    return replace(measurements, values=values, mean=measurements.mean + correction / response)


def calibrate_channels(
    readings: Readings, summary: Summary, geometry: ScanGeometry, channel_count: int,
    corrected: Array | None = None, reference: ScanRepair | None = None, has_own_drift: bool = True,
) -> Calibration:
    """Convert channels without shared faults, and repair those that have faults of their own."""
    calibration = convert_rows(summary, readings, geometry, True, is_spectral=True)
    is_suspect = find_suspect_scans(summary, calibration.measurements, geometry, False, False)
    if readings.detector is None:
        measurements = share_dark_level(calibration.measurements, summary, geometry, channel_count)
        calibration = replace(calibration, measurements=measurements)
    variance = 1.0
    if corrected is None:
        is_suspect |= (summary.relative_variance != 1).any(1)
    else:
        variance = reference.fit.noise.variance / reference.fit.noise.scatter
        is_suspect |= torch.from_numpy((np.isnan(corrected) & np.isfinite(variance)).any(1)).to(is_suspect.device)
    has_dark_level = geometry.dark_phase is not None or readings.detector is not None
    excluded_kinds = _SHARED_KINDS | (set() if has_own_drift and has_dark_level else {"trend"})

    def calibrate_row(row: int) -> Calibration | None:
        channel = readings[row : row + 1]
        counts = to_array(channel.counts)[0] if corrected is None else corrected[row]
        repair = ScanRepair.run_if_possible(counts, geometry, channel.detector, readings.is_nonnegative, True, variance, set(excluded_kinds))
        return None if repair is None else convert_repair(repair, channel, is_spectral=True)

    return replace_rows(calibration, is_suspect, calibrate_row)


def to_array(tensor: Tensor) -> Array:
    return tensor.detach().cpu().double().numpy()


def repair_cube(readings: Readings, mean_counts: Tensor, light: Tensor, geometry: ScanGeometry) -> Calibration:
    """Calibrate the L channels of one cube, whose ``(T,)`` weighted mean is suspect."""
    counts = to_array(readings.counts)
    channel_count = len(counts)
    offset = _estimate_offset(counts, to_array(light), geometry) if geometry.is_testable else None
    diagnostics: list[Diagnostic] = []
    mean_readings = to_array(mean_counts)
    if offset is not None and offset.any():
        counts, mean_readings = counts - offset, mean_readings - offset
        diagnostics.append(build_diagnostic("offset_drift", np.ptp(offset)))
    excluded_kinds = {term.kind for term in TERMS if not term.is_shared}
    reference = ScanRepair.run_if_possible(mean_readings, geometry, None, readings.is_nonnegative, False, 1.0, excluded_kinds)
    if reference is None:
        return calibrate_channels(readings, summarize_counts(readings.counts, geometry, readings.precision), geometry, channel_count)
    fit = reference.fit
    counts = reference.sequence.apply(counts)
    default_dark = np.zeros((1, 1)) if readings.detector is None else to_array(readings.detector.dark)
    baseline = _estimate_baselines(counts, reference, default_dark)
    is_present = np.isfinite(counts)
    corrected = fit.correct(np.where(is_present, counts, baseline.dark + baseline.light), baseline)
    corrected[~is_present] = np.nan
    if not fit.is_ordinary.all():
        _restore_channel_outliers(corrected, baseline, reference)
    summary = summarize_fit(fit, corrected, torch.float64)
    is_ideal = reference.summary.is_ideal
    if not is_ideal and geometry.has_sums:
        summary = _remove_sum_profile(summary, reference)
    summary = attach_gradient(move_to_device(summary, readings.counts), reference, readings.counts)
    calibration = calibrate_channels(readings, summary, geometry, channel_count, corrected, reference, is_ideal)
    channels = tuple(range(channel_count))
    diagnostics = [replace(item, images=channels) for item in (*diagnostics, *reference.list_diagnostics())]
    return replace(calibration, drift=calibration.drift + reference.drift, diagnostics=(*diagnostics, *calibration.diagnostics))
