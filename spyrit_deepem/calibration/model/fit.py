"""The joint estimate of all continuous terms of one scan, by iterated generalised least squares."""

import math
from collections.abc import Collection

import numpy as np
from scipy.special import chdtrc, expit

from spyrit_deepem.calibration.geometry import Array, Mask, ScanGeometry
from spyrit_deepem.calibration.model.covariance import TINY, Regression, Whitener, build_eigenvectors
from spyrit_deepem.calibration.model.modulation import Modulation
from spyrit_deepem.calibration.model.noise import NoiseFit, ReadingNoise, estimate_variance
from spyrit_deepem.calibration.model.terms import TERMS, Baseline, Curvature, Lag, PatternSums, Term
from spyrit_deepem.calibration.significance import FALSE_ALARM_PROBABILITY, get_energy_threshold

_MAX_ROUND_COUNT = 14
#: The fit has converged once a round changes the readings by this fraction of the noise variance.
_CONVERGED_ENERGY = 0.02
#: The round-off of readings that were computed in float32, relative to the largest one.
_RELATIVE_ROUND_OFF = 3e-7
#: Readings are limited to this multiple of their typical magnitude, so that squares stay exact.
_MAX_RELATIVE_READING = 1e5
#: The log evidence with which the other groups must confirm what the constant pattern suggests.
_CONFIRMING_LOG_EVIDENCE = 2.0
#: The prior log odds that a trend is the lamp's, and the most that the noise adds to them.
_LAMP_LOG_ODDS = 1.5
_MAX_NOISE_LOG_ODDS = 3.0


class RigFit:
    """The terms of the model that are significant in one scan, in a given sequence.

    Args:
        readings: ``(T,)``; NaN where missing.
        geometry: The structure of the scan.
        default_dark: The dark level, unless the scan determines it.
        excluded_kinds: The kinds of fault that are not to be fitted.
        is_content: ``(T,)``: readings that look corrupt, but belong to the image.
        relative_variance: ``(T,)``: what is already known about the noise of each reading.

    Attributes:
        terms: The significant terms with a few parameters.
        modulation: The changes of the light in time.
        baseline: The corrected readings of a flat image.
        residual: ``(T,)``: the corrected readings minus those; zero where missing.
        noise: The variance of each corrected reading.
        mean: The image mean.
    """

    def __init__(
        self,
        readings: Array,
        geometry: ScanGeometry,
        default_dark: float,
        excluded_kinds: Collection[str],
        is_content: Mask,
        relative_variance: Array,
    ) -> None:
        self.geometry = geometry
        self.is_present = np.isfinite(readings) & np.isfinite(relative_variance)
        present = readings[self.is_present]
        self.is_integer = not np.fmod(present, 1).any()
        center = float(np.median(present))
        limit = _MAX_RELATIVE_READING * np.quantile(np.abs(present), 0.9)
        self.readings = np.where(self.is_present, readings, center)
        self.readings = self.readings.clip(-limit, limit) if limit else self.readings
        magnitude = np.abs(present).max() if geometry.layout == "differences" else abs(center)
        self._round_off = (_RELATIVE_ROUND_OFF * min(magnitude, limit or magnitude)) ** 2 + TINY**0.25
        self._default_dark = default_dark
        self._excluded_kinds = excluded_kinds
        self._is_content = is_content
        self._known_variance = np.where(self.is_present, relative_variance, np.inf)
        self._noise_exponent = 1
        self.terms: list[Term] = []
        self.modulation = Modulation(geometry)
        flat = geometry.flat_sequence
        has_free_dark = geometry.layout != "differences" and not (
            geometry.is_diagonal and geometry.dc_group is not None
        )
        self._flat_columns = np.array([flat, np.ones_like(flat)][: 1 + has_free_dark])
        typical_flat = geometry.level_exposure if geometry.has_level else np.median(flat)
        is_centered = geometry.layout == "differences"
        self._flat_coefficients = np.zeros(len(self._flat_columns))
        self._flat_coefficients[0] = 0 if is_centered else (center - default_dark) / (typical_flat + TINY)
        self.mean = 0.0
        self.baseline = Baseline(default_dark, self._flat_coefficients[0] * flat, 0 * flat)
        self.corrected = self.readings
        self.noise: ReadingNoise = None  # type: ignore[assignment]
        self._update_noise()
        self._update_coefficients(fits_modulation=False)
        for _ in range(_MAX_ROUND_COUNT if geometry.is_testable else 0):
            previous = self.residual
            previous_variance = self.noise.variance / self.noise.scatter
            previous_signal = np.median(self.noise.signal_variance) + self.noise.scatter
            self._update_noise()
            is_extended = self._add_term(before_modulation=True)
            self._update_coefficients(fits_modulation=not is_extended)
            change = self.residual - previous
            change_energy = change @ self.whitener.apply(change) / len(change)
            if not is_extended and change_energy < 10 * _CONVERGED_ENERGY:
                is_extended = self._add_term(before_modulation=False) or self._remove_term()
            is_reweighted = (self.noise.variance / self.noise.scatter > 8 * previous_variance) | (
                8 * self.noise.variance / self.noise.scatter < previous_variance
            )
            is_settled = change_energy < _CONVERGED_ENERGY
            is_settled &= previous_signal < 1.3 * (np.median(self.noise.signal_variance) + self.noise.scatter)
            if is_settled and not is_extended and not is_reweighted.any():
                break

    def correct(self, readings: Array, baseline: Baseline, skipped: object = None) -> Array:
        """Remove the fitted faults, except ``skipped``, from ``(..., T)`` readings."""
        terms = [term for term in self.terms if term is not skipped]
        for term in (term for term in terms if not term.is_removed_last):
            readings = term.remove(readings, baseline)
        if self.modulation.trend.any() or self.modulation.flicker.any():
            readings = self.modulation.remove(readings, baseline, self.baseline.level)
        for term in (term for term in terms if term.is_removed_last):
            readings = term.remove(readings, baseline)
        return readings

    @property
    def residual(self) -> Array:
        """``(T,)``: the corrected readings minus those of a flat image; zero where missing."""
        flat_readings = self._default_dark + self._flat_coefficients @ self._flat_columns
        return np.where(self.is_present, self.corrected - flat_readings, 0)

    @property
    def level(self) -> float:
        """The corrected reading of an ordinary pattern, if all patterns have the same."""
        exposures = [self.geometry.level_exposure, 1][: len(self._flat_coefficients)]
        return self._default_dark + float(self._flat_coefficients @ exposures)

    @property
    def relative_variance(self) -> Array:
        """``(T,)``: the stationary noise after the correction, relative to the first reading's."""
        if not (self.geometry.has_sums and self.modulation.trend.any()):
            return self._known_variance
        light = (1 + self.modulation.trend / (self.baseline.level + TINY)).clip(0.02, 50)
        gain = self.modulation.compute_gain(self.baseline.level)
        return self._known_variance * light**self._noise_exponent / gain**2

    def _update_noise(self) -> None:
        noise_fit = NoiseFit(self.geometry, self.residual, self.relative_variance, self._round_off)
        noise = noise_fit.estimate(
            self.noise, self.baseline.light, self.modulation.fitted_fraction, self._is_content, any(isinstance(term, PatternSums | Curvature) for term in self.terms)
        )
        if self.geometry.dc_group is not None and not self._has_ideal_sums(noise):
            # On a real rig, the constant pattern's sum is unlike any other.
            is_dc = self.geometry.is_dc_reading
            noise.variance[is_dc] = noise.scatter * self.relative_variance[is_dc]
            noise.is_outlier[is_dc] = False
            noise.common_variance[:, self.geometry.dc_group] = np.square(self.baseline.level[0])
        elif any(isinstance(term, Curvature) for term in self.terms) and self.geometry.dc_group is not None:
            is_dc = self.geometry.is_dc_reading
            noise.variance[is_dc] = noise.scatter * self.relative_variance[is_dc]
            noise.is_outlier[is_dc] = False
            noise.common_variance[:, self.geometry.dc_group] = 0
        if self._is_anchored:
            noise.signal_variance[self.geometry.dc_index] = (0.003 * self.baseline.level[0]) ** 2
        self.noise = noise
        self.whitener = Whitener(
            self.geometry, noise.variance, noise.common_variance, noise.signal_variance
        )

    @property
    def _is_anchored(self) -> bool:
        geometry = self.geometry
        if not (geometry.has_level and not geometry.has_sums and geometry.dc_index is not None):
            return False
        return bool(self.modulation.trend.any() and abs(self.baseline.dark - self._default_dark) < 0.15 * abs(self.baseline.level[0]))

    def _has_ideal_sums(self, noise: ReadingNoise) -> bool:
        return not any(isinstance(term, PatternSums) for term in self.terms)

    @property
    def has_ideal_sums(self) -> bool:
        """Whether the corrected sums are the flux plus the noise of the readings."""
        return self._has_ideal_sums(self.noise) and not self.noise.has_common_noise

    def _update_baseline(self) -> None:
        """Correct the readings, and separate the dark level, the mean and the detail."""
        geometry = self.geometry
        self.corrected = self.correct(self.readings, self.baseline)
        regression = Regression(self.whitener, self._flat_columns)
        self._flat_coefficients += regression.solve(self.residual)
        residual = self.residual
        values = self.whitener.estimate_values(residual)
        detail = geometry.modulate_values(values)
        dark, self.mean = self._default_dark, float(self._flat_coefficients[0])
        light = self._flat_coefficients @ self._flat_columns
        if geometry.is_diagonal and geometry.dc_index is not None:
            excess = values[geometry.dc_index] / geometry.patterns.pixel_count
            self.mean += excess
            dark -= geometry.has_level * excess * geometry.level_exposure
            times = geometry.dark_times
            times = times[self.noise.variance[times] < 2 * np.median(self.noise.variance)]
            if len(times):
                dark = float(self.corrected[times].mean())
                self.mean = (self.level - dark) / geometry.level_exposure
            light = self.mean * geometry.flat_sequence
            detail[geometry.is_dc_reading] = 0
        elif geometry.has_level:
            self.mean = (self.level - dark) / geometry.level_exposure
        if geometry.layout == "differences":
            half_flux = abs(self.mean) * geometry.patterns.pixel_count / 2
            light = np.full_like(light, max(half_flux, np.abs(values).mean()))
        self.baseline = Baseline(dark, light, detail)
        # A missing reading takes its expected value, because the lag mixes it into its neighbours.
        expected = self._default_dark + self._flat_coefficients @ self._flat_columns + detail
        self.readings = self.readings + ~self.is_present * (expected - self.corrected)

    def _stack_columns(self) -> Array:
        term_columns = [term.build_columns(self.baseline) for term in self.terms]
        return np.vstack([*term_columns, self._flat_columns])

    def _get_modulation_scale(self) -> Array:
        """Return the derivative of the corrected readings with respect to the modulation."""
        baseline = self.baseline
        shape = (baseline.light + TINY) / (baseline.level + TINY)
        probability = self.modulation.lamp_probability
        return (probability * shape + 1 - probability) / self.modulation.compute_gain(baseline.level)

    def _update_coefficients(self, fits_modulation: bool) -> None:
        """Make one Gauss-Newton step for all terms together."""
        modulation = self.modulation
        columns = self._stack_columns()
        if fits_modulation:
            # A change of the first level is a change of the recorded level at all times.
            columns[-len(self._flat_columns) :] /= modulation.compute_gain(self.baseline.level)
        regression = Regression(self.whitener, columns)
        residual = self.residual
        if fits_modulation:
            scale = self._get_modulation_scale()
            fits_trend = "trend" not in self._excluded_kinds
            partial = residual + scale * modulation.trend
            basis = np.empty((0, len(residual)))
            if fits_trend:
                basis = modulation.select_trend_basis(regression, scale, partial)
            trend_regression = Regression(regression, scale * basis)
            partial += scale * modulation.flicker
            slow = fast = np.zeros_like(residual)
            if "flicker" not in self._excluded_kinds:
                slow, fast = modulation.fit_process(trend_regression, self.whitener, scale, partial)
            trend = fits_trend * slow + trend_regression.solve(partial - scale * (slow + fast)) @ basis
            residual = partial - scale * (trend + fast)
            if self.geometry.layout != "differences":
                # The corrected scan has the light of its first reading.
                shift = regression.solve(residual)[-len(self._flat_columns) :] @ self._flat_columns
                start = trend[0] * (self.baseline.light + TINY) / (self.baseline.level + TINY)
                self.baseline.light = self.baseline.light + shift + start
                trend = trend - trend[0]
            modulation.trend, modulation.flicker = trend, fast
        changes = regression.solve(residual)
        for term in self.terms:
            term.coefficients = (term.coefficients + changes[: len(term.coefficients)]).clip(*term.bounds)
            changes = changes[len(term.coefficients) :]
        if fits_modulation:
            self._choose_variants()
        self._update_baseline()

    def _choose_variants(self) -> None:
        """Decide between the forms of a term that the columns do not tell apart."""
        for term in self.terms:
            if isinstance(term, Lag):
                energies = []
                for term.is_recursive in (False, True):
                    residual = self.residual + self.correct(self.readings, self.baseline) - self.corrected
                    regression = Regression(self.whitener, self._stack_columns())
                    energies.append(residual @ regression.apply(residual))
                term.is_recursive = bool(energies[1] < energies[0] - 4)
        if self.modulation.trend.any() and self.geometry.layout != "differences":
            self.modulation.lamp_probability = float(expit(self._compute_lamp_log_odds()))

    def _compute_lamp_log_odds(self) -> float:
        """Weigh a trend of the lamp, which scales the values, against one of the offset."""
        geometry, modulation, level = self.geometry, self.modulation, self.baseline.level
        light = 1 + modulation.trend / (level + TINY)
        if not ((light > 0.02) & (light < 50)).all():
            return -np.inf
        if np.ptp(light) < 0.01:
            return _LAMP_LOG_ODDS * 3
        gain = modulation.compute_gain(level)
        weights = self.noise.scatter * self.relative_variance / self.noise.variance.clip(0, 1 / TINY)
        is_reliable = self.is_present & (weights > 0.5) & ~geometry.is_dc_reading
        # The residual as it was recorded, without the trend but at its gain.
        recorded = np.where(is_reliable, self.residual * gain, 0)
        log_odds = _LAMP_LOG_ODDS
        if 2 * np.diff(light).max() > np.ptp(light):
            # Room light is switched on more often than a lamp becomes brighter at once.
            log_odds = -_MAX_NOISE_LOG_ODDS
        if (modulation.trend.min() < -abs(self.baseline.dark) - 0.01 * abs(level)).all():
            log_odds += _MAX_NOISE_LOG_ODDS
        noise = self.noise.scatter * np.ones_like(light)
        if geometry.has_sums:
            energy = geometry.to_sequence(geometry.to_groups(recorded).sum(0, keepdims=True)) ** 2
            energy = np.minimum(energy, get_energy_threshold() * estimate_variance(energy) * light.clip(1))
            costs = [np.log(np.mean(energy / light**power) + TINY) + power * np.log(light).mean() for power in (0, 1)]
            shot_log_odds = (costs[0] - costs[1]) * len(light) / geometry.group_size / 2
            self._noise_exponent = int(shot_log_odds > 0)
            noise *= light**self._noise_exponent
            # Light that is added has shot noise too.
            is_falling = light.min() < 1 / light.max()
            log_odds += np.clip(shot_log_odds, -_MAX_NOISE_LOG_ODDS, _MAX_NOISE_LOG_ODDS * is_falling)
        evidence = [self._compute_gain_evidence(recorded, is_reliable, noise, light**power) for power in (0, 1)]
        return log_odds + (evidence[1] - evidence[0]) / 3

    def _compute_gain_evidence(self, recorded: Array, is_reliable: Mask, noise: Array, gain: Array) -> float:
        """Compute the log evidence of the values, if their light was multiplied by ``gain``."""
        geometry = self.geometry
        whitener = Whitener(geometry, np.where(is_reliable, noise / gain**2, np.inf))
        values, variance = whitener.estimate_values(recorded / gain), whitener.value_variance
        is_usable = variance < 1e4 * np.median(variance)
        group_gain = geometry.to_groups(np.log(gain)).mean((0, 1)).repeat(geometry.values_per_group)
        eigenvalues = geometry.prior_variances.value.numpy()
        if not geometry.is_diagonal:
            eigenvalues, vectors = geometry.cache.get_or_build(build_eigenvectors)
            values = np.where(is_usable, values, self.whitener.estimate_values(self.residual)) @ vectors
            variance = np.full_like(variance, np.median(variance))
            is_usable = np.ones_like(is_usable)
        kept = np.flatnonzero(is_usable & (eigenvalues > 0))
        kept = kept[np.argsort(eigenvalues[kept])]
        evidence = -float(group_gain[kept].sum())
        # Each band has its own amplitude, so that an error of the prior does not pass for a trend.
        for band in np.array_split(kept, min(8, 1 + len(kept) // 64)):
            energy, shape = values[band] ** 2, eigenvalues[band] / eigenvalues[band].mean()
            amplitudes = np.mean(energy) * np.geomspace(1e-2, 2, 24)[:, None]
            total = amplitudes * shape + variance[band] + TINY
            evidence -= (np.log(total) + 5 * np.log1p(energy / (4 * total))).sum(1).min() / 2
        return evidence

    def _test_pattern_sums(self, term: Term) -> float:
        """Return the p-value of sums that follow the pattern, from their changes, which ignore drift."""
        geometry = self.geometry
        scale = self._get_modulation_scale()
        rows = np.vstack([self.residual + scale * self.modulation.trend, term.build_columns(self.baseline), scale * self.modulation.smooth_basis])
        changes = np.diff(geometry.to_groups(rows).mean(1).reshape(len(rows), -1))
        changes = changes[:, geometry.to_groups(self.is_present & ~geometry.is_dc_reading).all(0).ravel()[1:] & geometry.to_groups(self.is_present & ~geometry.is_dc_reading).all(0).ravel()[:-1]]
        weights = 1 / np.sqrt(changes[0] ** 2 / 9 + estimate_variance(changes[0] ** 2) + self._round_off)
        target, *_ = weighted = changes * weights
        smooth_start = 1 + len(term.coefficients)
        errors = [target - np.linalg.lstsq(weighted[start:].T, target, rcond=1e-9)[0] @ weighted[start:] for start in (1, smooth_start)]
        full, reduced = (float(error @ error) + TINY for error in errors)
        return float(chdtrc(len(term.coefficients), len(target) * math.log(max(reduced / full, 1)) / 2))

    def _score_term(self, term: Term, others: Regression) -> float:
        """Return the chi-squared statistic of a term over its threshold, and set its coefficients."""
        if isinstance(term, PatternSums):
            return math.log(self._test_pattern_sums(term) + TINY) / math.log(FALSE_ALARM_PROBABILITY)
        columns = term.build_columns(self.baseline)
        regression = Regression(others, columns)
        residual = self.residual
        score = regression.compute_explained_energy(residual) / get_energy_threshold(max(regression.rank, 1))
        term.coefficients = regression.solve(residual).clip(*term.bounds)
        is_dc = self.geometry.is_dc_reading
        is_downweighted = is_dc & self.is_present & (self.noise.variance > 2 * self.noise.scatter)
        if score < 1 and is_downweighted.any() and isinstance(term, Lag | Curvature):
            # The constant pattern shows these most, but is an outlier until they are fitted.
            column = columns[0]
            estimate = residual[is_dc].sum() / (column[is_dc].sum() + TINY)
            weighted = others.apply(column)
            gain = estimate * (weighted @ residual) - estimate**2 * (weighted @ column) / 2
            if gain > _CONFIRMING_LOG_EVIDENCE and term.bounds[0] < estimate < term.bounds[1]:
                term.coefficients[0], score = estimate, 1.0
        return score

    def _remove_term(self) -> bool:
        """Remove a term that the later ones have made insignificant, if there is one."""
        for term in self.terms:
            columns = term.build_columns(self.baseline)
            others = [other.build_columns(self.baseline) for other in self.terms if other is not term]
            trend = self._get_modulation_scale() * self.modulation.smooth_basis[: 9 * self.modulation.trend.any()]
            regression = Regression(Regression(self.whitener, np.vstack([*others, self._flat_columns, trend])), columns)
            energy = regression.compute_explained_energy(self.residual + term.coefficients @ columns)
            if energy < get_energy_threshold(max(regression.rank, 1)) * 0.7:
                self.terms.remove(term)
                self._excluded_kinds = {*self._excluded_kinds, term.kind}
                self._update_baseline()
                return True
        return False

    def _add_term(self, before_modulation: bool) -> bool:
        """Add the most significant term, if any.

        Those that a modulation could mimic are tested before it, and the others after it.
        """
        active_types = {type(term) for term in self.terms}
        candidates = [
            term_type(self.geometry, self.baseline)
            for term_type in TERMS
            if term_type not in active_types
            and term_type.kind not in self._excluded_kinds
            and term_type.is_identifiable(self.geometry)
            and before_modulation != issubclass(term_type, Lag | Curvature)
        ]
        if not candidates:
            return False
        others = Regression(self.whitener, self._stack_columns())
        scores = [self._score_term(term, others) for term in candidates]
        if max(scores) < 1:
            return False
        self.terms.append(candidates[int(np.argmax(scores))])
        self.terms.sort(key=lambda term: TERMS.index(type(term)))
        self._update_baseline()
        return True
