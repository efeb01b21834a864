"""The full model for one scan: hypotheses and terms in turn, and a last check of the result."""

from dataclasses import dataclass, field, replace

import numpy as np
import torch
from scipy.ndimage import find_objects, label
from torch import Tensor

from spyrit_deepem.acquisition.detector import Detector
from spyrit_deepem.acquisition.measurements import Measurements
from spyrit_deepem.calibration.conversion.measurements import convert_summary
from spyrit_deepem.calibration.diagnostics import Diagnostic, build_diagnostic
from spyrit_deepem.calibration.geometry import Array, Mask, ScanGeometry
from spyrit_deepem.calibration.model.covariance import Regression, Whitener
from spyrit_deepem.calibration.model.fit import RigFit
from spyrit_deepem.calibration.model.sequence import Sequence, find_group_shift, find_phase_shift, swap_pairs
from spyrit_deepem.calibration.model.unusable import find_unusable_readings
from spyrit_deepem.calibration.plausibility import MAX_NEGATIVITY, LinearImages, compute_roughness
from spyrit_deepem.calibration.significance import DECISIVE_LOG_EVIDENCE
from spyrit_deepem.calibration.summary import Summary

#: A scan is fitted again after each accepted hypothesis and each rejected term, up to this often.
_MAX_FIT_COUNT = 6
#: The down-weighted values may raise the mean variance by this fraction.
_MAX_EXCESS_VARIANCE = 0.5
#: The image decides about this many of the largest intervals of corrupt readings.
_MAX_INTERVAL_COUNT = 24
#: The gain in the log density of the gradients that confirms a correction.
_MIN_ROUGHNESS_GAIN = 3.0
#: An offset of the differences above this fraction of the flux is a point source in the corner.
_MAX_OFFSET = 0.4
DEBUG = False


def summarize_fit(fit: RigFit, corrected: Array, dtype: torch.dtype) -> Summary:
    """Summarise ``(L, T)`` corrected readings, with the noise of ``fit``."""
    geometry, noise = fit.geometry, fit.noise
    whitener = Whitener(geometry, noise.variance, noise.common_variance)
    weights = fit.whitener.apply(np.ones(geometry.reading_count)) * np.isfinite(corrected) * ~geometry.is_dc_reading
    level = (weights * np.nan_to_num(corrected)).sum(1, keepdims=True) / (weights.sum(1, keepdims=True) + 1e-300)
    level *= geometry.has_level
    centered = np.nan_to_num(corrected - level)
    value_factor = geometry.noise_factor / geometry.repeat_count
    relative_variance = whitener.value_variance / (noise.scatter * value_factor)
    # The networks take the mean variance for the noise level, so the noisiest values are dropped.
    excess = relative_variance - 4 * fit.relative_variance[np.isfinite(fit.relative_variance)].max()
    order = np.argsort(excess)
    is_usable = np.empty(len(order), bool)
    is_usable[order] = excess[order].clip(0).cumsum() < _MAX_EXCESS_VARIANCE * len(order)
    values = whitener.estimate_values(centered) * is_usable
    ordinary_variance = noise.scatter * fit.relative_variance
    fit.is_ordinary = is_ordinary = noise.variance + geometry.to_sequence(noise.common_variance[None] - np.median(noise.common_variance)) < 2 * ordinary_variance
    residual = (centered - geometry.modulate_values(values)) * is_ordinary / np.sqrt(fit.relative_variance)
    groups = geometry.to_groups(residual)
    residual = groups.sum(1).reshape(len(groups), -1) * np.sqrt(value_factor / geometry.group_size)
    dark = np.full_like(level, np.nan)
    if geometry.dark_phase is not None and is_usable[geometry.dc_index]:
        dark = level - values[:, geometry.dc_index, None] / 2
    if geometry.dark_phase is not None:
        times = geometry.to_groups(np.arange(geometry.reading_count))[geometry.dark_phase, :, geometry.dc_group]
        times = times[noise.variance[times] < 2 * ordinary_variance[times]]
        dark = corrected[:, times].mean(1, keepdims=True) if len(times) else dark
    sample_count = max(geometry.to_groups(is_ordinary).all(0).sum() - 1, 1)
    sample_count *= (1 - fit.modulation.fitted_fraction) * (1 if geometry.has_sums else 1 - 1 / geometry.repeat_count)
    scatter = np.full_like(level, noise.scatter * value_factor)
    if geometry.has_redundancy and len(level) > 1 or fit.has_ideal_sums and geometry.has_sums:
        scatter = np.square(residual).sum(1, keepdims=True) / sample_count
    variance = np.where(is_usable, relative_variance, np.inf)
    flux_variance = (0.01 * 2 * fit.baseline.level[0]) ** 2 * fit.modulation.trend.any() * (not geometry.has_sums)
    return Summary(
        torch.from_numpy(values),
        torch.from_numpy(variance).to(dtype).expand(len(values), -1),
        torch.from_numpy(level),
        torch.from_numpy(dark),
        torch.from_numpy(residual).to(dtype),
        torch.from_numpy(scatter).to(dtype),
        torch.full(level.shape, fit.is_integer),
        fit.has_ideal_sums and fit.modulation.fitted_fraction < 0.3,
        flux_variance,
    )


@dataclass
class ScanRepair:
    """The repair of one scan.

    Attributes:
        readings: ``(T,)``: the recorded readings; NaN where missing.
        geometry: The structure of the scan.
        detector: The declared noise model, with fields of shape ``(1, 1)`` on the CPU.
        is_nonnegative: Whether the image is light.
        is_channel: Whether the faults that channels share have already been corrected.
        relative_variance: ``(T,)``: what the other channels revealed about the noise.
        excluded_kinds: The kinds of fault that are not fitted.
    """

    readings: Array
    geometry: ScanGeometry
    detector: Detector[Tensor] | None
    is_nonnegative: bool
    is_channel: bool = False
    relative_variance: Array | float = 1.0
    excluded_kinds: set[str] = field(default_factory=set)

    @classmethod
    def run_if_possible(cls, readings, geometry, detector, *arguments):
        if geometry.to_groups(np.isfinite(readings)).all(0).sum() < 1:
            return None
        if detector is not None:
            detector = Detector(*(field.detach().cpu().double() for field in (detector.gain, detector.dark, detector.read_std)))
        repair = cls(readings, geometry, detector, *arguments)
        repair.run()
        return repair

    def run(self) -> None:
        """Set ``sequence``, ``fit`` and ``measurements``."""
        geometry = self.geometry
        self._is_content: Mask = np.zeros(len(self.readings), bool)
        self._suspicions: list[Diagnostic] = []
        self.sequence = find_unusable_readings(self.readings, geometry)
        searches_sequence = geometry.is_testable and not self.is_channel
        if searches_sequence and geometry.has_sums:
            shift = find_phase_shift(self.sequence.apply(self.readings), geometry)
            self.sequence = self.sequence if shift is None else self.sequence.chain(shift)
        for remaining_count in range(_MAX_FIT_COUNT, 0, -1):
            self._fit_terms()
            if remaining_count == 1:
                break
            hypothesis = self._find_shift() if searches_sequence else None
            if hypothesis is None and self.is_nonnegative and not self.is_channel:
                hypothesis = self._find_polarity()
            if hypothesis is not None:
                self.sequence = self.sequence.chain(hypothesis)
            elif not self._reject_image_content():
                break
            searches_sequence &= hypothesis is not None

    def _fit_terms(self) -> None:
        dark = 0.0 if self.detector is None else float(self.detector.dark)
        readings = self.sequence.apply(self.readings)
        variance = self.relative_variance * np.ones_like(readings)
        fit = RigFit(readings, self.geometry, dark, self.excluded_kinds, self._is_content, variance)
        self.fit = fit
        self.summary = summarize_fit(fit, fit.corrected[None], torch.float64)
        self.measurements, self.mismatch = convert_summary(
            self.summary, self.geometry, self.detector, torch.float64, True, self.is_channel
        )
        self._images: LinearImages | None = None

    @property
    def images(self) -> LinearImages:
        """The linear image of the current fit, with the down-weighted values at their expectation."""
        if self._images is None:
            fit, measurements = self.fit, self.measurements
            flat = measurements.mean * self.geometry.patterns.get_flat_response(measurements.values)
            expected = flat + torch.from_numpy(fit.whitener.estimate_values(fit.residual))
            is_noisy = self.summary.relative_variance > 4
            if self.geometry.is_diagonal and self.geometry.dc_index is not None:
                expected[:, self.geometry.dc_index] = flat[:, self.geometry.dc_index]
            values = measurements.values.where(~is_noisy, expected)
            variance = measurements.variance.median(1, keepdim=True).values.nan_to_num(posinf=0)
            self._images = LinearImages(Measurements(values, variance, measurements.mean), self.geometry.cache)
        return self._images

    def _find_shift(self) -> Sequence | None:
        fit, geometry = self.fit, self.geometry
        is_corrupt = fit.noise.is_outlier | fit.noise.is_burst
        # A constant pattern that has moved looks corrupt, and is the best evidence.
        is_corrupt[: 3 * geometry.group_size] = False
        variants = [fit.is_present & ~is_corrupt]
        if is_corrupt.sum() > 8 and not (geometry.has_redundancy or geometry.is_random):
            # Values that a shift has misplaced look corrupt.
            variants.append(fit.is_present)
        for is_used, min_gain in zip(variants, (DECISIVE_LOG_EVIDENCE, geometry.patterns.pixel_count / 10), strict=False):
            readings = np.where(is_used, fit.corrected, np.nan)
            shift = find_group_shift(readings, geometry)
            if shift is not None:
                from spyrit_deepem.calibration.evidence import extract_detail
                candidates = torch.from_numpy(np.array([readings, shift.apply(readings)]))
                images = self.images.reconstruct_values(extract_detail(candidates, geometry).nan_to_num())
                if DEBUG: print("shift", shift.diagnostics, compute_roughness(images))
                if geometry.is_random or compute_roughness(images)[1] < -min_gain:
                    return shift
        return None

    def _find_polarity(self) -> Sequence | None:
        """Choose the sign of the image, and whether the constant pattern gives its mean."""
        geometry, images = self.geometry, self.images
        mean = self.measurements.mean
        times = np.arange(geometry.reading_count)

        def compute_negativity(mean: Tensor) -> float:
            return float(images.compute_negativity(images.contrast * mean.sign(), mean.abs()))

        as_read = float(images.compute_negativity(images.contrast))
        negativity = compute_negativity(mean)
        is_usable = self.summary.relative_variance[0, geometry.dc_index or 0].isfinite()
        if geometry.has_level and geometry.dark_phase is None and geometry.dc_index is not None and is_usable:
            dark = 0 if self.detector is None else self.detector.dark
            level_mean = (self.summary.level - dark) / geometry.level_exposure
            margin = MAX_NEGATIVITY / 10 * (1 if mean * level_mean > 0 else -0.01)
            if compute_negativity(level_mean) < negativity - margin and level_mean.abs() > mean.abs() / 2:
                indices = np.flatnonzero(geometry.is_dc_reading)
                diagnostic = build_diagnostic("outliers", len(indices), indices)
                return Sequence.from_sources(np.where(geometry.is_dc_reading, -1, times), diagnostic)
        is_light = geometry.layout != "differences" or negativity < MAX_NEGATIVITY / 4
        if mean >= 0 or as_read < negativity + MAX_NEGATIVITY / 2 or not is_light:
            return None
        flux = float(mean) * geometry.patterns.pixel_count
        if geometry.group_size == 2 and self.fit.level > 0:
            return swap_pairs(geometry, 1, build_diagnostic("swapped_halves", flux))
        return Sequence(times, -np.ones(len(times)), (build_diagnostic("inverted_polarity", flux),))

    def _list_corrections(self) -> list[tuple[str | slice, Array]]:
        """List what each correction that rests on the image has removed from the readings."""
        fit, geometry = self.fit, self.geometry
        modulation = fit.modulation
        corrections: list[tuple[str | slice, Array]] = [
            (term.kind, fit.correct(fit.readings, fit.baseline, term) - fit.corrected)
            for term in fit.terms
            if term.rests_on_image
        ]
        if modulation.flicker.any():
            corrections.append(("flicker", modulation.flicker))
        if modulation.trend.any() and not geometry.has_sums:
            weights = geometry.to_sequence(geometry.weights.value.numpy()[None, None])
            corrections.append(("trend", modulation.trend - geometry.has_level * np.average(modulation.trend, weights=weights)))
        if not geometry.has_redundancy:
            error = (fit.residual - fit.baseline.detail) * fit.is_present
            times = np.arange(len(error))
            intervals = [interval for (interval,) in find_objects(label(fit.noise.is_outlier | fit.noise.is_burst)[0])]
            intervals.sort(key=lambda interval: -np.square(error[interval]).sum())
            corrections += [
                (interval, error * (times >= interval.start) * (times < interval.stop))
                for interval in intervals[:_MAX_INTERVAL_COUNT]
            ]
        return corrections

    def _reject_image_content(self) -> bool:
        """Withdraw the corrections that have removed a part of the image; return whether any did."""
        corrections = self._list_corrections()
        if not corrections or self.geometry.is_random:
            return False
        fit, geometry, images = self.fit, self.geometry, self.images
        changes = np.array([change for _, change in corrections])
        free = Whitener(geometry, fit.noise.variance, fit.noise.common_variance)
        sums = Regression(free, np.ones((1, changes.shape[1])))
        sum_evidence = np.sum((changes / 2 + fit.residual) * sums.apply(changes), 1) * geometry.has_redundancy
        values = Whitener(geometry, np.ones(changes.shape[1])).estimate_values(changes)
        if geometry.is_diagonal and geometry.dc_index is not None:
            values[:, geometry.dc_index] = 0
        corrected = images.contrast
        removed = images.reconstruct_values(torch.from_numpy(values))
        uncorrected = corrected + removed
        # A correction of the contrast alone, as that of a lag, must not count as roughness.
        scales = (uncorrected * corrected).flatten(1).sum(1) / corrected.square().sum()
        is_lag = torch.tensor([name == "detector_lag" for name, _ in corrections])
        scaled = uncorrected / scales.where(is_lag, 1).view(-1, *[1] * (corrected.ndim - 1))
        gains = compute_roughness(torch.cat([corrected, scaled]))[1:].numpy()
        negative_energy = [(x + self.measurements.mean[0, 0]).clamp_max(0).square().flatten(1).sum(1) for x in (uncorrected, corrected)]
        negative_fractions = (negative_energy[0] - negative_energy[1]) / removed.square().flatten(1).sum(1)
        is_changed = False
        for (name, change), evidence, gain, negative_fraction, halves_negativity, adds_negativity in zip(corrections, sum_evidence, gains, negative_fractions.tolist(), ((negative_energy[0] > 3 * negative_energy[1]) & (negative_fractions > 0.1) & self.is_nonnegative).tolist(), ((negative_energy[1] > 2 * negative_energy[0]) & (negative_fractions < -0.002)).tolist(), strict=True):
            is_fault = evidence > DECISIVE_LOG_EVIDENCE or evidence + gain > _MIN_ROUGHNESS_GAIN
            is_fault &= evidence > -DECISIVE_LOG_EVIDENCE
            if name == "difference_offset":
                flux = self.measurements.mean.abs() * geometry.patterns.pixel_count + abs(change.mean())
                is_fault &= bool(abs(change.mean()) < _MAX_OFFSET * flux) or geometry.dc_index is None
            if self.is_nonnegative and evidence < DECISIVE_LOG_EVIDENCE and adds_negativity:
                is_fault = False
            if DEBUG: print(name, evidence, gain, negative_fraction, is_fault)
            if isinstance(name, slice):
                is_fault = gain > DECISIVE_LOG_EVIDENCE or halves_negativity
            if name == "detector_lag":
                is_fault &= gain > geometry.patterns.pixel_count / 40
            if isinstance(name, slice) and is_fault and name.stop - name.start < 3:
                # One large value is also what a periodic scene gives.
                is_fault = self.is_nonnegative and negative_fraction > 0.01
                if not is_fault and gain > geometry.patterns.pixel_count / 10:
                    size = np.abs(change).max() / (2 * fit.baseline.level[0])
                    self._suspicions.append(build_diagnostic("large_values", size, np.flatnonzero(change), corrected=False))
            if is_fault:
                continue
            is_changed = True
            if isinstance(name, slice):
                self._is_content[name] = True
            else:
                self.excluded_kinds.add(name)
        return is_changed

    @property
    def drift(self) -> float:
        """The range of the lamp's level, relative to its first."""
        modulation = self.fit.modulation
        if modulation.lamp_probability < 0.5:
            return 0.0
        return float(np.ptp(modulation.trend) / abs(self.fit.baseline.level[0]))

    def list_diagnostics(self) -> list[Diagnostic]:
        """List the corrected and the suspected faults, with the indices of the recorded readings."""
        fit, modulation = self.fit, self.fit.modulation
        diagnostics = [*self.sequence.diagnostics]
        diagnostics += [build_diagnostic(term.kind, term.get_size(fit.baseline)) for term in fit.terms if term.kind]
        if modulation.flicker.any():
            diagnostics.append(build_diagnostic("flicker", np.sqrt(2) * modulation.flicker.std() / fit.baseline.level[0]))
        if self.drift:
            diagnostics.append(build_diagnostic("lamp_drift", self.drift))
        elif modulation.trend.any():
            diagnostics.append(build_diagnostic("offset_drift", np.ptp(modulation.trend)))
        is_clipped = fit.noise.is_outlier & (fit.readings == fit.readings.max()) & (fit.residual < fit.baseline.detail)
        masks = {"clipping": is_clipped, "outliers": fit.noise.is_outlier & ~is_clipped, "noise_burst": fit.noise.is_burst}
        for kind, mask in masks.items():
            indices = self.sequence.sources[mask & fit.is_present]
            if len(indices):
                diagnostics.append(build_diagnostic(kind, len(indices), np.sort(indices)))
        diagnostics += self._suspicions
        if self.is_nonnegative and not self.is_channel and self.geometry.layout != "differences" and self.geometry.is_testable:
            negativity = float(self.images.compute_negativity(self.images.contrast))
            if negativity > MAX_NEGATIVITY:
                diagnostics.append(build_diagnostic("inconsistent", negativity, corrected=False))
        return diagnostics
