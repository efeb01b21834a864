"""The result of a fit: the summary of the corrected readings, and the diagnostics."""

import numpy as np
import torch

from spyrit_deepem.calibration.diagnostics import Diagnostic, build_diagnostic
from spyrit_deepem.calibration.geometry import Array
from spyrit_deepem.calibration.model.covariance import TINY, Whitener
from spyrit_deepem.calibration.model.sequence import Indices
from spyrit_deepem.calibration.model.state import FitState
from spyrit_deepem.calibration.significance import get_energy_threshold
from spyrit_deepem.calibration.summary import MAX_ORDINARY_VARIANCE, Summary

#: The down-weighted values may raise the mean variance by this fraction.
_MAX_EXCESS_VARIANCE = 1.5
#: A process that absorbs more of the sums leaves too little of them to measure the noise.
_MAX_FITTED_FRACTION = 0.3
#: The uncertainty, relative to the light, of a level that rests on a trend.
_TREND_LEVEL_STD = 0.02
#: A deficit of the constant pattern's sum below this fraction is ordinary on real rigs.
_MIN_CONSTANT_DEFICIT = 0.05


def _compute_relative_variance(state: FitState, whitener: Whitener) -> Array:
    """Compute the ``(M,)`` variance of each value over that of an ordinary one."""
    variance = whitener.value_variance / (state.noise.scatter * state.geometry.value_factor)
    # The networks take the mean variance for the noise level, so the noisiest values are dropped.
    stationary = state.relative_variance[state.is_present]
    excess = (variance - MAX_ORDINARY_VARIANCE * np.quantile(stationary, 0.9)).clip(0)
    order = np.argsort(excess)
    variance[order[excess[order].cumsum() > _MAX_EXCESS_VARIANCE * len(order)]] = np.inf
    return variance


def summarize_fit(state: FitState, corrected: Array) -> Summary:
    """Summarise ``(L, T)`` corrected readings, in float64, with the weights of ``state``."""
    geometry, noise = state.geometry, state.noise
    is_ordinary = state.is_ordinary
    weights = (
        state.whitener.apply_precision(np.ones(geometry.reading_count)) * ~geometry.is_dc_reading
    )
    total_weight = (np.isfinite(corrected) @ weights)[:, None] + TINY
    level = geometry.has_level * (np.nan_to_num(corrected) @ weights)[:, None] / total_weight
    centered = np.nan_to_num(corrected - level)
    whitener = Whitener(geometry, noise.variance, noise.common_variance)
    relative_variance = _compute_relative_variance(state, whitener)
    values = whitener.estimate_values(centered) * np.isfinite(relative_variance)
    residual = (centered - geometry.modulate_values(values)) * is_ordinary
    residual = geometry.to_groups(residual / np.sqrt(state.relative_variance)).sum(1)
    residual = residual.reshape(len(level), -1) * np.sqrt(
        geometry.value_factor / geometry.group_size
    )
    scatter = np.full_like(level, noise.scatter * geometry.value_factor)
    fitted_fraction = state.modulation.fitted_fraction
    if geometry.has_redundancy:
        sample_count = max(geometry.to_groups(is_ordinary).all(0).sum() - 1, 1) * (
            1 - fitted_fraction
        )
        sample_count *= 1 if geometry.has_sums else 1 - 1 / geometry.repeat_count
        scatter = np.square(residual).sum(1, keepdims=True) / sample_count
    dark = np.full_like(level, np.nan)
    dark_times = state.usable_dark_times
    if len(dark_times):
        dark = corrected[:, dark_times].mean(1, keepdims=True)
    elif geometry.dark_phase is not None and relative_variance[geometry.dc_index] < np.inf:
        dark = level - values[:, geometry.dc_index, None] / 2
    unit = np.prod([term.unit_factor for term in state.terms])
    return Summary(
        values=torch.from_numpy(unit * values),
        relative_variance=torch.from_numpy(relative_variance).expand(len(values), -1),
        level=torch.from_numpy(unit * level),
        dark=torch.from_numpy(unit * dark),
        residual=torch.from_numpy(unit * residual),
        scatter=torch.from_numpy(unit**2 * scatter),
        is_integer=torch.full(level.shape, state.is_integer),
        is_ideal=not (
            state.has_real_sums or noise.has_common_noise or fitted_fraction > _MAX_FITTED_FRACTION
        ),
        level_variance=state.has_uncertain_level
        * (_TREND_LEVEL_STD * state.baseline.level.item()) ** 2,
    )


def get_lamp_drift(state: FitState) -> float:
    """Return the range of the lamp's level relative to its first, or zero for any other trend."""
    is_lamp = state.modulation.lamp_probability > 0.5
    return is_lamp * float(
        np.ptp(state.modulation.trend) / (abs(state.baseline.level.item()) + TINY)
    )


def list_fit_diagnostics(state: FitState, sources: Indices) -> list[Diagnostic]:
    """List the faults of a fit, with the index in ``sources`` for each affected reading."""
    modulation, baseline, noise = state.modulation, state.baseline, state.noise
    level = baseline.level.item() + TINY
    drift = get_lamp_drift(state)
    sizes = {term.kind: term.get_size(baseline) for term in state.terms if term.kind}
    sizes["flicker"] = abs(np.sqrt(2) * modulation.flicker.std() / level)
    sizes["lamp_drift" if drift else "offset_drift"] = drift or np.ptp(modulation.trend)
    diagnostics = [build_diagnostic(kind, size) for kind, size in sizes.items() if size]
    is_clipped = (state.readings == state.readings.max()) & (state.residual < baseline.detail)
    masks = {
        "clipping": noise.is_outlier & is_clipped,
        "outliers": noise.is_outlier & ~is_clipped,
        "noise_burst": noise.is_burst,
    }
    for kind, mask in masks.items():
        indices = np.sort(sources[mask & state.is_present])
        diagnostics += [build_diagnostic(kind, len(indices), indices)] * bool(len(indices))
    is_dc = state.geometry.is_dc_reading
    if (
        (state.has_real_sums or state.has_ambiguous_flux)
        and is_dc.any()
        and state.is_present[is_dc].all()
    ):
        deficit = -state.residual[is_dc].mean() / level
        if (
            deficit > _MIN_CONSTANT_DEFICIT
            and (deficit * level) ** 2 > get_energy_threshold() * noise.scatter
        ):
            diagnostics.append(build_diagnostic("low_constant_pattern", deficit, corrected=False))
    return diagnostics
