"""The joint estimate of the continuous terms of one scan, by iterated generalised least squares."""

import math
from dataclasses import replace

import numpy as np
from scipy.special import expit

from spyrit_deepem.calibration.geometry import Array, ScanGeometry
from spyrit_deepem.calibration.model.covariance import TINY, Regression
from spyrit_deepem.calibration.model.lamp import compute_lamp_log_odds
from spyrit_deepem.calibration.model.reading_noise import ReadingNoise
from spyrit_deepem.calibration.model.spectrum import estimate_variance
from spyrit_deepem.calibration.model.state import FitPrior, FitState
from spyrit_deepem.calibration.model.terms import TERMS, Lag, PatternSums, Term
from spyrit_deepem.calibration.significance import DECISIVE_LOG_EVIDENCE, get_energy_threshold

_MAX_ROUND_COUNT = 14
#: The fit has converged once a round changes the readings by this fraction of the noise variance,
#: the ordinary variance by less than the first factor, and any other by less than the second.
_CONVERGED_ENERGY = 0.02
_CONVERGED_VARIANCE_RATIOS = (1.3, 8.0)
#: Below this change, the terms that are built from the image can be tested.
_SETTLED_ENERGY = 0.2
#: A correction of more than this multiple of the largest reading has diverged.
_MAX_CORRECTION = 20
#: An isolated error exceeds that of the neighbouring groups by this factor.
_MIN_ISOLATION = 3
#: The log evidence with which the other groups must confirm what the constant pattern suggests.
_CONFIRMING_LOG_EVIDENCE = 0.5
#: It rises by this multiple of the coefficient, because a large one rescales the whole image.
_RESPONSE_PENALTY = 20
#: A response with a coefficient in this range that they do not refute is reported as a suspicion.
_SUSPECTED_CURVATURES = (0.15, 0.35)
#: A term is removed below this fraction of the threshold at which it is added.
_HYSTERESIS = 0.7
#: With less light, in standard deviations, the skewness of shot noise looks like a response.
_MIN_RESPONSE_LEVEL = 10


def _fit_modulation(state: FitState, others: Regression) -> Array:
    """Fit the modulation again, and return what it leaves of the residual."""
    modulation, baseline = state.modulation, state.baseline
    scale = modulation.compute_scale(baseline)
    fits_trend = "trend" not in state.prior.excluded_kinds
    residual = state.residual + scale * modulation.trend
    basis = np.empty((0, len(residual)))
    if fits_trend:
        basis = modulation.select_trend_basis(others, scale, residual)
    regression = Regression(others, scale * basis)
    residual += scale * modulation.flicker
    slow = fast = np.zeros_like(residual)
    has_flicker = "flicker" not in state.prior.excluded_kinds
    if has_flicker or fits_trend:
        slow, fast = modulation.fit_process(
            regression, state.whitener, scale, residual, has_flicker
        )
    trend = (
        fits_trend * slow + regression.solve_coefficients(residual - scale * (slow + fast)) @ basis
    )
    residual -= scale * (trend + fast)
    if state.geometry.layout != "differences":
        # The corrected scan has the light of its first reading.
        shift = others.solve_coefficients(residual)[-len(state.flat_columns) :] @ state.flat_columns
        baseline.light = baseline.light * (1 + trend[0] / (baseline.level + TINY)) + shift
        trend = trend - trend[0]
    modulation.trend, modulation.flicker = trend, fast
    return residual


def _choose_lag_form(state: FitState, lag: Lag) -> None:
    """Choose between the two forms of a lag, whose columns are the same."""
    regression = Regression(state.whitener, state.stack_columns())
    energies = []
    for lag.is_recursive in (False, True):
        residual = (
            state.residual
            + state.correct_readings(state.readings, state.baseline)
            - state.corrected
        )
        log_jacobian = -len(residual) * math.log(1 - lag.get_size(state.baseline))
        energies.append(residual @ regression.apply_precision(residual) / 2 - log_jacobian)
    lag.is_recursive = bool(energies[1] < energies[0])


def _choose_cause_of_trend(state: FitState) -> None:
    """Share the trend between the lamp and the offset, by their posterior probabilities."""
    modulation, dark_times = state.modulation, state.geometry.dark_times
    # An offset drift is part of a late dark reading, and that of the lamp is not.
    dark_trend = modulation.trend[dark_times].sum() / max(len(dark_times), 1)
    recorded = state.residual * modulation.compute_gain(state.baseline.level)
    state.baseline.shift_dark((1 - modulation.lamp_probability) * dark_trend)
    modulation.lamp_probability = float(expit(compute_lamp_log_odds(state, recorded)))
    state.baseline.shift_dark((modulation.lamp_probability - 1) * dark_trend)
    state.update_baseline()


def _update_coefficients(state: FitState, fits_modulation: bool) -> None:
    """Make one Gauss-Newton step for all terms together."""
    modulation = state.modulation
    columns = state.stack_columns()
    # A change of the first level is a change of the recorded level at all times.
    columns[-len(state.flat_columns) :] /= modulation.compute_gain(state.baseline.level)
    regression = Regression(state.whitener, columns)
    residual = _fit_modulation(state, regression) if fits_modulation else state.residual
    changes = regression.solve_coefficients(residual)
    for term in state.terms:
        change, changes = np.split(changes, [len(term.coefficients)])
        if isinstance(term, Lag):
            # The inverse of a lag amplifies the effect of a step too.
            change *= 1 - term.get_size(state.baseline)
        term.coefficients = (term.coefficients + change).clip(*term.bounds)
        if isinstance(term, Lag):
            _choose_lag_form(state, term)
    state.update_baseline()
    if fits_modulation and modulation.trend.any() and state.geometry.layout != "differences":
        _choose_cause_of_trend(state)


def _test_changes_of_sums(state: FitState, columns: Array) -> float:
    """Compute the chi-squared statistic of columns in the changes of the sums, without drift."""
    geometry, modulation = state.geometry, state.modulation
    scale = modulation.compute_scale(state.baseline)
    rows = np.vstack(
        [state.residual + scale * modulation.trend, columns, scale * modulation.smooth_basis]
    )
    rows[:, ~state.is_present | geometry.is_dc_reading] = np.nan
    changes = np.diff(geometry.to_groups(rows).sum(1).reshape(len(rows), -1))
    changes = changes[:, np.isfinite(changes[0])]
    changes /= np.sqrt(changes[0] ** 2 / 9 + estimate_variance(changes[0] ** 2) + TINY)
    errors = [
        changes[0] - np.linalg.lstsq(design.T, changes[0], rcond=1e-9)[0] @ design
        for design in (changes[1:], changes[1 + len(columns) :])
    ]
    full_energy, reduced_energy = np.square(errors).sum(1) + TINY
    # Neighbouring changes share a sum, so each counts as half a sample.
    return changes.shape[1] * math.log(reduced_energy / full_energy) / 2


def _score_term(state: FitState, term: Term, others: Regression) -> float:
    """Return the chi-squared statistic of a new term over its threshold, and estimate the term."""
    columns = term.build_columns(state.baseline)
    if isinstance(term, PatternSums):
        return _test_changes_of_sums(state, columns) / get_energy_threshold(len(columns))
    if (
        term.is_removed_last
        and state.baseline.level**2 < _MIN_RESPONSE_LEVEL**2 * state.noise.scatter
    ):
        return 0.0
    regression = Regression(others, columns)
    residual = state.residual
    term.coefficients = regression.solve_coefficients(residual).clip(*term.bounds)
    energy = regression.compute_explained_energy(residual) * term.coefficients.any()
    score = float(energy) / get_energy_threshold(max(regression.rank, 1))
    is_dc = state.geometry.is_dc_reading
    is_dc_outlier = (
        is_dc & state.is_present & ~state.is_ordinary
    ).any() and not state.has_real_sums
    if score < 1 and term.depends_on_image and is_dc_outlier:
        # The constant pattern shows such a term most, but is an outlier until the term is fitted.
        estimate = residual[is_dc].sum() / (columns[0, is_dc].sum() + TINY)
        gain = (
            estimate * others.apply_precision(columns[0]) @ (residual - estimate * columns[0] / 2)
        )
        if (
            gain > _CONFIRMING_LOG_EVIDENCE * (1 + _RESPONSE_PENALTY * abs(estimate))
            and term.bounds[0] < estimate < term.bounds[1]
        ):
            term.coefficients[0], score = estimate, 1.0
        elif term.is_removed_last:
            state.has_ambiguous_flux = (
                _SUSPECTED_CURVATURES[0] < estimate < _SUSPECTED_CURVATURES[1]
                and gain > -2 * _CONFIRMING_LOG_EVIDENCE
            )
    return score


def _add_term(state: FitState, excluded_kinds: set[str], depends_on_image: bool) -> bool:
    """Add the most significant of some terms, if any, and return whether there was one."""
    geometry = state.geometry
    excluded_kinds = excluded_kinds | {term.kind for term in state.terms}
    candidates = [
        term_type(geometry, state.baseline)
        for term_type in TERMS
        if term_type.kind not in excluded_kinds
        and term_type.depends_on_image == depends_on_image
        and term_type.is_identifiable(geometry)
    ]
    if not candidates:
        return False
    # In blocks, a drift also changes the ratio of the phases.
    drift = state.modulation.smooth_basis[: None if geometry.layout == "blocks" else 0]
    others = Regression(state.whitener, np.vstack([state.stack_columns(), drift]))
    scores = [_score_term(state, term, others) for term in candidates]
    if max(scores) < 1:
        return False
    terms = [*state.terms, candidates[int(np.argmax(scores))]]
    state.terms = sorted(terms, key=lambda term: TERMS.index(type(term)))
    state.update_baseline()
    return True


def _remove_term(state: FitState, excluded_kinds: set[str]) -> bool:
    """Remove a term that later ones have made insignificant, and return whether there was one."""
    modulation = state.modulation
    trend = (
        modulation.compute_scale(state.baseline) * modulation.smooth_basis * modulation.trend.any()
    )
    for term in state.terms:
        columns = term.build_columns(state.baseline)
        others = Regression(state.whitener, np.vstack([state.stack_columns(term), trend]))
        regression = Regression(others, columns)
        energy = regression.compute_explained_energy(state.residual + term.coefficients @ columns)
        is_significant = energy > _HYSTERESIS * get_energy_threshold(max(regression.rank, 1))
        if term.is_removed_last:
            # A response must explain more than the one sum of the constant pattern.
            change = term.coefficients @ columns * ~state.geometry.is_dc_reading
            is_significant &= bool(
                others.apply_precision(change) @ (state.residual + change / 2) > 0
            )
        if not is_significant:
            state.terms.remove(term)
            excluded_kinds.add(term.kind)
            state.update_baseline()
            return True
    return False


def _find_refuted_kinds(state: FitState) -> set[str]:
    """Find the terms that have removed image content, and thereby made the sums worse."""
    if not state.geometry.has_sums or any(term.depends_on_image for term in state.terms):
        return set()
    changes = state.list_doubtful_changes()
    if not changes:
        return set()
    total = sum(changes.values())
    trend = state.modulation.trend * state.modulation.compute_scale(state.baseline)
    evidence = state.compute_sum_evidence(np.array([*changes.values(), total, total + trend]))
    *is_refuted, is_total_refuted = (evidence[:-1] < -DECISIVE_LOG_EVIDENCE / 2).tolist()
    # A trend that the recorded sums do not have only hides the damage.
    is_total_refuted |= trend.any() and evidence[-1] < DECISIVE_LOG_EVIDENCE / 2
    refuted_kinds = {kind for kind, flag in zip(changes, is_refuted, strict=True) if flag}
    # Two terms can share the removal of one feature.
    return refuted_kinds or set(changes if is_total_refuted else ())


def _has_stable_noise(noise: ReadingNoise, previous: ReadingNoise) -> bool:
    level_ratio, reading_ratio = _CONVERGED_VARIANCE_RATIOS
    variances = noise.variance / noise.scatter, previous.variance / previous.scatter
    if (np.maximum(*variances) > reading_ratio * np.minimum(*variances)).any():
        return False
    signal, previous_signal = (
        np.median(item.signal_variance) + item.scatter for item in (noise, previous)
    )
    return bool(max(previous.scatter / noise.scatter, previous_signal / signal) < level_ratio)


def _is_constant_pattern_isolated(state: FitState) -> bool:
    """Check whether the constant pattern's sum is an outlier among its neighbours' too."""
    geometry = state.geometry
    if not geometry.has_sums or not state.noise.is_outlier[geometry.is_dc_reading].any():
        return False
    errors = np.abs(geometry.to_groups(state.residual).sum(0)[0])
    distances = np.abs(np.arange(geometry.group_count) - geometry.dc_group)
    return bool(errors[distances == 0] > _MIN_ISOLATION * np.median(errors[distances <= 8]))


def _find_diverging_kinds(state: FitState) -> set[str]:
    """Return the kinds to give up if the corrections have grown far beyond the readings."""
    if (
        np.abs(state.corrected - state.readings).max()
        <= _MAX_CORRECTION * np.abs(state.readings).max()
    ):
        return set()
    kinds = {term.kind for term in state.terms if term.depends_on_image}
    return kinds or {term.kind for term in state.terms} or {"trend", "flicker"}


def fit_terms(readings: Array, geometry: ScanGeometry, prior: FitPrior) -> FitState:
    """Fit the significant terms to ``(T,)`` readings, which are NaN where missing.

    Each round estimates the noise, adds at most one term, and refits all of them. A term that the
    modulation could mimic is tested before it. A term whose columns are built from the image is
    tested once the others have settled.
    """
    state = FitState(readings, geometry, prior)
    excluded_kinds = set(prior.excluded_kinds)
    if geometry.is_testable and _is_constant_pattern_isolated(state):
        # The strong values that confirm a response come first, where a trend would absorb them.
        _add_term(state, excluded_kinds, depends_on_image=True)
    for _ in range(_MAX_ROUND_COUNT if geometry.is_testable else 0):
        residual, noise = state.residual, state.noise
        state.update_noise(noise)
        is_extended = _add_term(state, excluded_kinds, depends_on_image=False)
        _update_coefficients(state, fits_modulation=not is_extended)
        change = state.residual - residual
        energy = change @ state.whitener.apply_precision(change) / len(change)
        is_settled = not is_extended and energy < _SETTLED_ENERGY
        # Further terms would be fitted to the damage that these do.
        failed_kinds = _find_refuted_kinds(state) if is_settled else _find_diverging_kinds(state)
        if failed_kinds - prior.excluded_kinds:
            return fit_terms(
                readings,
                geometry,
                replace(prior, excluded_kinds=prior.excluded_kinds | failed_kinds),
            )
        if (
            not is_settled
            or _add_term(state, excluded_kinds, depends_on_image=True)
            or _remove_term(state, excluded_kinds)
        ):
            continue
        if energy < _CONVERGED_ENERGY and _has_stable_noise(state.noise, noise):
            break
    return state
