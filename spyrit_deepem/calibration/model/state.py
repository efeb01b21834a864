"""The current estimate of all terms of one scan, and the readings that they correct."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from spyrit_deepem.calibration.geometry import Array, Mask, ScanGeometry
from spyrit_deepem.calibration.model.covariance import TINY, Regression, Whitener
from spyrit_deepem.calibration.model.modulation import Modulation
from spyrit_deepem.calibration.model.reading_noise import NoiseFit, ReadingNoise
from spyrit_deepem.calibration.model.terms import Baseline, Lag, Term
from spyrit_deepem.calibration.significance import DECISIVE_LOG_EVIDENCE, get_energy_threshold

#: The round-off of readings that were computed in float32, relative to their magnitude.
_RELATIVE_ROUND_OFF = 3e-7
#: Readings are limited to this multiple of their typical magnitude, so that squares stay exact.
_MAX_RELATIVE_READING = 1e5
#: In single readings, a trend leaves the dark level uncertain by this fraction of the light. One
#: that is this close to its default is the default, to within the second fraction.
_DARK_TOLERANCE = 0.15
_ANCHOR_STD = 0.003
#: With more evidence from the other sums, a term stands even if it makes one of them an outlier.
_OVERRIDING_LOG_EVIDENCE = 10 * DECISIVE_LOG_EVIDENCE


@dataclass(frozen=True)
class FitPrior:
    """What is known about a scan before its terms are fitted.

    Attributes:
        dark: The dark level, unless the scan determines it.
        excluded_kinds: The kinds of fault that are not fitted.
        content_indices: The readings that look corrupt, but belong to the image.
        relative_variance: ``(T,)``: what other channels have revealed about each reading's noise.
        has_real_sums: Whether they have revealed that the sums depend on the pattern.
    """

    dark: float = 0.0
    excluded_kinds: frozenset[str] = frozenset()
    content_indices: list[int] = field(default_factory=list)
    relative_variance: Array | float = 1.0
    has_real_sums: bool = False


class FitState:
    """The terms of one scan, in a given sequence.

    Args:
        readings: ``(T,)``; NaN where missing.
        geometry: The structure of the scan.
        prior: What else is known.

    Attributes:
        terms: The significant terms with a few parameters, in the order of their removal.
        has_ambiguous_flux: Whether clipping and a non-linear response explain the same readings.
        modulation: The changes of the light in time.
        corrected: ``(T,)``: the readings without the faults.
        baseline: The corrected readings of a flat image.
        flat_columns: ``(n, T)``: the readings of a mean of 1 and, unless the constant pattern
            gives it, those of a dark level of 1.
        noise: The variance of each corrected reading.
        whitener: The inverse covariance of those readings.
    """

    noise: ReadingNoise

    def __init__(self, readings: Array, geometry: ScanGeometry, prior: FitPrior) -> None:
        self.geometry = geometry
        self.prior = prior
        self.is_present: Mask = np.isfinite(readings * prior.relative_variance)
        self._known_variance = np.where(self.is_present, prior.relative_variance, np.inf)
        present = readings[self.is_present]
        self.is_integer = not np.fmod(present, 1).any()
        center = float(np.median(present))
        limit = _MAX_RELATIVE_READING * np.quantile(np.abs(present), 0.9) or np.inf
        self.readings = self.corrected = np.where(self.is_present, readings, center).clip(
            -limit, limit
        )
        is_signed = geometry.layout == "differences"
        magnitude = np.abs(self.readings).max() if is_signed else center
        self._round_off = (_RELATIVE_ROUND_OFF * magnitude) ** 2 + TINY**0.25
        self.terms: list[Term] = []
        self.has_ambiguous_flux = False
        self.modulation = Modulation(geometry)
        flat = geometry.flat_sequence
        has_free_dark = not (is_signed or geometry.has_free_flux)
        self.flat_columns = np.array([flat, np.ones_like(flat)][: 1 + has_free_dark])
        exposure = geometry.level_exposure if geometry.has_level else np.median(flat)
        mean = 0 if is_signed else (center - prior.dark) / (exposure + TINY)
        self._flat_coefficients = np.array([mean, 0][: 1 + has_free_dark], float)
        self.baseline = Baseline(prior.dark, mean * flat, np.zeros_like(flat))
        self.update_noise(previous=None)
        self.update_baseline()

    def correct_readings(
        self, readings: Array, baseline: Baseline, skipped: Term | None = None
    ) -> Array:
        """Remove the fitted faults, except ``skipped``, from ``(..., T)`` readings."""
        terms = [term for term in self.terms if term is not skipped]
        for term in (term for term in terms if not term.is_removed_last):
            readings = term.remove_fault(readings, baseline)
        readings = self.modulation.remove_fault(readings, baseline, self.baseline.level)
        for term in (term for term in terms if term.is_removed_last):
            readings = term.remove_fault(readings, baseline)
        return readings

    @property
    def residual(self) -> Array:
        """``(T,)``: the corrected readings minus those of a flat image; zero where missing."""
        flat_readings = self.prior.dark + self._flat_coefficients @ self.flat_columns
        return np.where(self.is_present, self.corrected - flat_readings, 0)

    @property
    def relative_variance(self) -> Array:
        """``(T,)``: the stationary noise after the correction, relative to the first reading's."""
        if not self.geometry.has_sums:
            return self._known_variance
        return self._known_variance * self.modulation.compute_noise_factor(self.baseline.level)

    @property
    def is_ordinary(self) -> Mask:
        """``(T,)``: the readings that no outlier or burst affects."""
        common_variance = self.noise.common_variance - np.median(self.noise.common_variance)
        variance = self.noise.variance + self.geometry.to_sequence(common_variance[None])
        return variance < 2 * self.noise.scatter * self.relative_variance

    @property
    def usable_dark_times(self) -> NDArray[np.int64]:
        """The indices of the readings without light that are not corrupt."""
        times = self.geometry.dark_times
        return times[
            self.noise.variance[times] < 2 * self.noise.scatter * self.relative_variance[times]
        ]

    @property
    def has_real_sums(self) -> bool:
        """Whether the sums depend on the pattern, so that they do not measure the flux."""
        return self.prior.has_real_sums or any(not term.kind for term in self.terms)

    def stack_columns(self, skipped: Term | None = None) -> Array:
        """Stack the ``(n, T)`` columns of the terms, and then :attr:`flat_columns`."""
        terms = [term for term in self.terms if term is not skipped]
        return np.vstack(
            [*(term.build_columns(self.baseline) for term in terms), self.flat_columns]
        )

    def list_doubtful_changes(self) -> dict[str, Array]:
        """Return what was removed by each kind of term that some image could also explain."""
        changes = {
            term.kind: self.correct_readings(self.readings, self.baseline, term) - self.corrected
            for term in self.terms
            if term.rests_on_image
        }
        if self.modulation.flicker.any():
            light = (self.corrected - self.baseline.dark) / (self.baseline.level + TINY)
            is_offset = self.geometry.layout == "differences"
            changes["flicker"] = self.modulation.flicker * (1 if is_offset else light)
        return changes

    def compute_sum_evidence(self, changes: Array) -> Array:
        """Compute the log evidence that redundant readings give for removing ``(C, T)`` changes."""
        geometry, noise = self.geometry, self.noise
        if not (geometry.has_redundancy and len(changes)):
            return np.zeros(len(changes))
        columns = np.ones((1, geometry.reading_count))
        if geometry.has_sums and geometry.layout == "pairs":
            # A lag that has not been fitted yet must not refute a gain.
            columns = np.vstack(
                [columns, Lag(geometry, self.baseline).build_columns(self.baseline)]
            )
        # An outlier that the removal has caused counts against it.
        is_dc = geometry.is_dc_reading
        errors = self.residual + changes
        errors = errors[:, is_dc].sum(1) - is_dc.sum() * np.median(
            geometry.to_groups(errors).mean(1), (1, 2)
        )
        is_caused = errors**2 < get_energy_threshold() * is_dc.sum() * noise.scatter
        is_caused &= geometry.has_sums and not (self.has_real_sums or self.is_ordinary[is_dc].all())
        whitener = Whitener(geometry, noise.variance, noise.common_variance)
        evidence = np.sum(
            (changes / 2 + self.residual) * Regression(whitener, columns).apply_precision(changes),
            1,
        )
        # A gain scales the noise too, which the Jacobian takes out again.
        null_fraction = np.where(
            self.is_present, whitener.diagonal * noise.variance.clip(0, 1 / TINY), 0
        )
        evidence -= geometry.has_sums * changes @ null_fraction / (self.baseline.level + TINY)
        is_caused &= evidence < _OVERRIDING_LOG_EVIDENCE
        return np.where(is_caused, -DECISIVE_LOG_EVIDENCE, evidence)

    def update_noise(self, previous: ReadingNoise | None) -> None:
        """Estimate the variance of each reading from the current residual."""
        geometry, baseline = self.geometry, self.baseline
        relative_variance = self.relative_variance
        is_content = np.isin(np.arange(geometry.reading_count), self.prior.content_indices)
        is_nonlinear = any(term.is_removed_last for term in self.terms)
        noise = NoiseFit(
            geometry, self.residual, baseline.light, relative_variance, previous
        ).estimate_noise(
            self._round_off,
            self.modulation.fitted_fraction,
            is_content,
            self.has_real_sums or is_nonlinear,
        )
        if geometry.dc_group is not None and (self.has_real_sums or is_nonlinear):
            # The constant pattern's sum is then no outlier: it is free, or it fits the response.
            is_dc = geometry.is_dc_reading
            noise.variance[is_dc] = noise.scatter * relative_variance[is_dc]
            noise.is_outlier[is_dc] = False
            noise.common_variance[:, geometry.dc_group] = self.has_real_sums * baseline.level**2
        is_near_default = np.abs(baseline.dark - self.prior.dark) < _DARK_TOLERANCE * np.abs(
            baseline.level
        )
        if self.has_uncertain_level and geometry.has_free_flux and is_near_default:
            # The constant pattern then measures the trend, where the other readings cannot.
            noise.signal_variance[geometry.dc_index] = (_ANCHOR_STD * baseline.level.item()) ** 2
        self.noise = noise
        prior_variance = (
            noise.signal_variance if geometry.is_testable or geometry.is_diagonal else None
        )
        self.whitener = Whitener(geometry, noise.variance, noise.common_variance, prior_variance)

    @property
    def has_uncertain_level(self) -> bool:
        """Whether the level of the first readings rests on a trend, which their values obscure."""
        geometry = self.geometry
        return geometry.has_level and not geometry.has_sums and bool(self.modulation.trend.any())

    def update_baseline(self) -> None:
        """Correct the readings, and separate the dark level, the light and the detail."""
        geometry = self.geometry
        self.corrected = self.correct_readings(self.readings, self.baseline)
        self._flat_coefficients += Regression(self.whitener, self.flat_columns).solve_coefficients(
            self.residual
        )
        values = self.whitener.estimate_values(self.residual)
        detail = geometry.modulate_values(values)
        # A missing reading takes its expected value, because a lag mixes it into its neighbours.
        light = self._flat_coefficients @ self.flat_columns
        dark = self.prior.dark
        self.readings = self.readings + ~self.is_present * (dark + light + detail - self.corrected)
        mean = float(self._flat_coefficients[0])
        if geometry.has_free_flux:
            level = dark + mean * geometry.level_exposure
            mean += values[geometry.dc_index].item() / geometry.patterns.pixel_count
            dark_readings = self.corrected[self.usable_dark_times]
            if len(dark_readings):
                mean = (level - dark_readings.mean()) / geometry.level_exposure
            dark = level - mean * geometry.level_exposure if geometry.has_level else dark
            light = mean * geometry.flat_sequence
            detail[geometry.is_dc_reading] = 0
        if geometry.layout == "differences":
            half_flux = abs(mean) * geometry.patterns.pixel_count / 2
            light = np.full_like(light, max(half_flux, np.abs(values).mean()))
        self.baseline = Baseline(dark, light, detail)
        self.corrected = self.correct_readings(self.readings, self.baseline)
