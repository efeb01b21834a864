"""Whether a trend is the lamp's, which scales the values, or the offset's, which does not."""

import math

import numpy as np

from spyrit_deepem.calibration.geometry import Array, Mask
from spyrit_deepem.calibration.model.covariance import TINY, Whitener, build_eigenvectors
from spyrit_deepem.calibration.model.modulation import MIN_GAIN
from spyrit_deepem.calibration.model.spectrum import compute_log_density, estimate_variance
from spyrit_deepem.calibration.model.state import FitState
from spyrit_deepem.calibration.significance import DECISIVE_LOG_EVIDENCE, get_energy_threshold

#: The prior log odds that a trend is the lamp's. They are reversed for a step upwards, because
#: room light is switched on more often than a lamp becomes brighter at once.
_LAMP_LOG_ODDS = 2.0
#: The most that one indirect clue adds to them.
_MAX_CLUE_LOG_ODDS = 5.0
#: Either cause of a trend of less than this fraction gives the same image.
_NEGLIGIBLE_CHANGE = 0.01
#: The values of an image are correlated, so each counts as this fraction of a sample.
_LIKELIHOOD_WEIGHT = 1 / 3
#: The prior predicts the strongest values too poorly for them to count.
_STRONGEST_COUNT = 16
_BAND_COUNT = 8
#: Noise within this factor of the light is the shot noise of a photon counter.
_SHOT_NOISE_TOLERANCE = 1.6


def _compute_gain_evidence(
    state: FitState, recorded: Array, is_reliable: Mask, noise: Array, gain: Array
) -> float:
    """Compute the log evidence of the values, if their light was multiplied by ``gain``."""
    geometry = state.geometry
    whitener = Whitener(geometry, np.where(is_reliable, noise / gain**2, np.inf))
    values, variance = whitener.estimate_values(recorded / gain), whitener.value_variance
    is_usable = variance < np.median(variance) / MIN_GAIN**2
    eigenvalues = geometry.prior_variances.value.numpy()
    if not geometry.is_diagonal:
        eigenvalues, vectors = geometry.cache.get_or_build(build_eigenvectors)
        expected = state.whitener.estimate_values(state.residual)
        values = np.where(is_usable, values, expected) @ vectors
        variance = np.full_like(variance, np.median(variance))
    kept = np.flatnonzero((is_usable | (not geometry.is_diagonal)) & (eigenvalues > 0))
    kept = kept[np.argsort(eigenvalues[kept])][:-_STRONGEST_COUNT]
    log_gain = geometry.to_groups(np.log(gain)).mean((0, 1)).repeat(geometry.values_per_group)
    evidence = -log_gain[kept].sum()
    if geometry.repeat_count > 1:
        # The passes must agree, which is exact evidence and gets its full weight.
        evidence -= (
            (recorded / gain) @ whitener.apply_precision(recorded / gain) / (2 * _LIKELIHOOD_WEIGHT)
        )
    # Each band has its own amplitude, so that an error of the prior does not pass for a trend.
    for band in np.array_split(kept, min(_BAND_COUNT, 1 + len(kept) // 64)) if len(kept) else ():
        amplitudes = np.mean(values[band] ** 2) * np.geomspace(0.01, 2, 24)[:, None]
        total = amplitudes * eigenvalues[band] / eigenvalues[band].mean() + variance[band] + TINY
        evidence += compute_log_density(values[band], total).sum(1).max()
    return float(evidence)


def _compute_shot_log_odds(state: FitState, recorded: Array, light: Array) -> float:
    """Weigh sums whose variance follows the ``(T,)`` relative light against a constant variance."""
    geometry = state.geometry
    energy = geometry.to_sequence(geometry.to_groups(recorded).sum(0, keepdims=True)) ** 2
    energy = np.minimum(energy, get_energy_threshold() * estimate_variance(energy) * light.clip(1))
    log_ratio = np.log((energy.mean() + TINY) / (np.mean(energy / light) + TINY))
    return float(log_ratio - np.log(light).mean()) * len(light) / (2 * geometry.group_size)


def compute_lamp_log_odds(state: FitState, recorded: Array) -> float:
    """Compute the log odds that the trend is the lamp's, and decide whether the noise follows it.

    Args:
        state: The fit, with the baseline that a lamp implies.
        recorded: ``(T,)``: its residual, at the gain at which it was recorded.
    """
    modulation, baseline = state.modulation, state.baseline
    light = 1 + modulation.trend / (baseline.level + TINY)
    is_unlit = baseline.level**2 < get_energy_threshold() * state.noise.scatter
    if is_unlit or not ((light > MIN_GAIN) & (light < 1 / MIN_GAIN)).all():
        return -np.inf
    if np.ptp(light) < _NEGLIGIBLE_CHANGE:
        return DECISIVE_LOG_EVIDENCE
    is_step_upwards = 2 * np.diff(light).max() > np.ptp(light)
    log_odds = -_LAMP_LOG_ODDS if is_step_upwards else _LAMP_LOG_ODDS
    # An offset seldom falls by more than the dark level, of which it is a part.
    if modulation.trend.min() < -np.abs(baseline.dark) - _NEGLIGIBLE_CHANGE * abs(baseline.level):
        log_odds += _MAX_CLUE_LOG_ODDS
    if state.geometry.layout == "blocks":
        # The readings of a group have different gains there, which the values do not separate.
        return math.copysign(math.inf, log_odds)
    is_reliable = state.is_ordinary & ~state.geometry.is_dc_reading
    recorded = recorded * is_reliable
    if state.geometry.has_sums:
        shot_log_odds = _compute_shot_log_odds(state, recorded, light)
        modulation.has_shot_noise = shot_log_odds > 0
        # Added light has shot noise too, and read noise is constant under any lamp.
        is_falling = light.min() < 1 / light.max()
        noise_ratio = state.noise.scatter / abs(baseline.level.item())
        counts_photons = abs(np.log(noise_ratio)) < np.log(_SHOT_NOISE_TOLERANCE)
        limits = _MAX_CLUE_LOG_ODDS * is_falling * np.array([-1 * counts_photons, 1])
        log_odds += np.clip(shot_log_odds, *limits)
    noise = state.noise.scatter * light ** (modulation.has_shot_noise and state.geometry.has_sums)
    offset_evidence, lamp_evidence = (
        _compute_gain_evidence(state, recorded, is_reliable, noise, gain)
        for gain in (np.ones_like(light), light)
    )
    return log_odds + _LIKELIHOOD_WEIGHT * (lamp_evidence - offset_evidence)
