"""The whole model for one scan: hypotheses and terms in turn, and a last check of the result."""

import math
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch

from spyrit_deepem.acquisition.detector import Detector
from spyrit_deepem.acquisition.measurements import Measurements
from spyrit_deepem.calibration.conversion.measurements import convert_summary
from spyrit_deepem.calibration.diagnostics import Diagnostic, build_diagnostic
from spyrit_deepem.calibration.evidence import extract_detail
from spyrit_deepem.calibration.geometry import Array, ScanGeometry
from spyrit_deepem.calibration.model.confirmation import find_image_content
from spyrit_deepem.calibration.model.fit import fit_terms
from spyrit_deepem.calibration.model.layout import check_layout
from spyrit_deepem.calibration.model.output import list_fit_diagnostics, summarize_fit
from spyrit_deepem.calibration.model.sequence import (
    Sequence,
    find_group_shift,
    find_phase_shift,
    swap_pairs,
)
from spyrit_deepem.calibration.model.state import FitPrior
from spyrit_deepem.calibration.model.terms import TERMS
from spyrit_deepem.calibration.model.unusable import find_unusable_readings
from spyrit_deepem.calibration.plausibility import MAX_NEGATIVITY, LinearImages, compute_roughness
from spyrit_deepem.calibration.screening import has_ideal_sums
from spyrit_deepem.calibration.significance import DECISIVE_LOG_EVIDENCE
from spyrit_deepem.calibration.summary import MAX_ORDINARY_VARIANCE, Summary, summarize_counts

#: A scan is fitted again after each accepted hypothesis and each rejected term, up to this often.
_MAX_FIT_COUNT = 6
#: More corrupt readings than this may be values that a shift has misplaced.
_MAX_ISOLATED_COUNT = 8
#: The gain in the log density of the gradients that confirms a shift of Fourier patterns.
_MIN_FOURIER_GAIN = 200.0
_SUM_KINDS = frozenset({"trend", *(term.kind for term in TERMS if not term.rests_on_image)})


class ScanRepair:
    """The repair of one scan.

    Args:
        readings: ``(T,)``: the recorded readings; NaN where missing, but with a complete group.
        geometry: The structure of the scan.
        prior: What else is known about the scan.
        is_nonnegative: Whether the image is light.
        is_channel: Whether the sequence and the polarity are known from other channels.

    Attributes:
        sequence: The assignment of the readings to the patterns.
        state: The fit of the readings in that sequence.
        summary: The corrected readings.
        diagnostics: The corrected and the suspected faults.
    """

    def __init__(
        self,
        readings: Array,
        geometry: ScanGeometry,
        prior: FitPrior,
        is_nonnegative: bool,
        is_channel: bool = False,
    ) -> None:
        self._readings = readings
        self._geometry = geometry
        self._is_nonnegative = is_nonnegative
        self._is_channel = is_channel
        self._suspicions: list[Diagnostic] = []
        self.sequence = find_unusable_readings(readings, geometry)
        is_searched = geometry.is_testable and not is_channel
        shift = None
        if is_searched and geometry.has_sums:
            shift = find_phase_shift(self.sequence.reorder_readings(readings), geometry)
            self.sequence = self.sequence if shift is None else self.sequence.append_sequence(shift)
        self._fit_sequence(prior)
        wrong_layout = (
            check_layout(self.state) if is_searched and geometry.has_sums and not shift else None
        )
        for _ in range(0 if wrong_layout else _MAX_FIT_COUNT):
            # Sums decide about a term in any sequence, but the image only in the right one.
            if geometry.has_sums and self._reject_image_content():
                continue
            hypothesis = self._find_shift() if is_searched else None
            if hypothesis is None and is_nonnegative and not is_channel:
                hypothesis = self._find_polarity()
            is_searched &= hypothesis is not None
            if hypothesis is not None:
                self.sequence = self.sequence.append_sequence(hypothesis)
                self._suspicions.clear()
                self._fit_sequence(prior)
            elif geometry.has_sums or not self._reject_image_content():
                break
        fitted = list_fit_diagnostics(self.state, self.sequence.sources)
        self.diagnostics = [*self.sequence.diagnostics, *fitted, *self._suspicions]
        if wrong_layout is not None:
            self.diagnostics = [wrong_layout]
        elif is_nonnegative and not is_channel and geometry.is_testable:
            self.diagnostics += self._check_consistency()

    def _fit_sequence(self, prior: FitPrior) -> None:
        geometry, readings = self._geometry, self.sequence.reorder_readings(self._readings)
        summary = summarize_counts(torch.from_numpy(readings)[None], geometry, torch.float64)
        if geometry.is_testable and has_ideal_sums(summary, geometry):
            # These would show in the sums, so they could only make up for another wrong term.
            prior = replace(prior, excluded_kinds=prior.excluded_kinds | _SUM_KINDS)
        self.state = fit_terms(readings, geometry, prior)
        self.summary = summarize_fit(self.state, self.state.corrected[None])
        vars(self).pop("_images", None)

    def _convert_summary(self, summary: Summary) -> Measurements:
        summary = replace(summary, dark=summary.dark.nan_to_num(self.state.prior.dark))
        # A cube has many channels, for which the fit's own estimate of the noise must do.
        read_std = math.sqrt(self.state.noise.scatter)
        detector = Detector(0, self.state.prior.dark, read_std).broadcast_to_rows(
            (1,), summary.level
        )
        return convert_summary(
            summary, self._geometry, detector if self._is_channel else None, torch.float64
        )[0]

    @cached_property
    def _images(self) -> LinearImages:
        """The linear image of the fit, with the down-weighted values at their expectation."""
        geometry, state = self._geometry, self.state
        measurements = self._convert_summary(self.summary)
        expected = torch.from_numpy(state.whitener.estimate_values(state.residual))
        if geometry.has_free_flux:
            expected[geometry.dc_index] = 0
        expected = expected + measurements.mean * geometry.patterns.get_flat_response(expected)
        values = measurements.values.where(
            self.summary.relative_variance <= MAX_ORDINARY_VARIANCE, expected
        )
        variance = measurements.mean_variance
        if not geometry.has_redundancy:
            # A correction that has removed image content raises the estimate of the noise.
            recorded = torch.from_numpy(self.sequence.reorder_readings(self._readings))[None]
            variance = variance.minimum(
                self._convert_summary(
                    summarize_counts(recorded, geometry, torch.float64)
                ).mean_variance
            )
        return LinearImages(Measurements(values, variance, measurements.mean), geometry.cache)

    def _find_shift(self) -> Sequence | None:
        """Find a sequence that has decisively more evidence, and gives a smoother image."""
        geometry, state = self._geometry, self.state
        is_corrupt = state.noise.is_outlier | state.noise.is_burst
        # A constant pattern that has moved looks corrupt, and is the best evidence.
        is_corrupt[: 3 * geometry.group_size] = False
        # The evidence of a Fourier scan rests on its edges, so they are no independent test.
        min_gain = DECISIVE_LOG_EVIDENCE
        if geometry.values_per_group > 1:
            # With fewer frequencies, more pixels repeat the same gradient.
            oversampling = geometry.patterns.pixel_count / (4 * geometry.group_count)
            min_gain = _MIN_FOURIER_GAIN * max(1.0, oversampling)
        trials = [(state.is_present & ~is_corrupt, min_gain)]
        if is_corrupt.sum() > _MAX_ISOLATED_COUNT and not (
            geometry.has_redundancy or geometry.is_random
        ):
            trials.append((state.is_present, geometry.patterns.pixel_count / 10))
        for is_used, min_gain in trials:
            readings = np.where(is_used, state.corrected, np.nan)
            shift = find_group_shift(readings, geometry)
            if shift is None:
                continue
            detail = extract_detail(
                torch.from_numpy(np.array([readings, shift.reorder_readings(readings)])), geometry
            )
            roughness = compute_roughness(self._images.reconstruct_values(detail.nan_to_num()))
            if geometry.is_random or roughness[1] < -min_gain:
                return shift
        return None

    def _find_polarity(self) -> Sequence | None:
        """Choose the sign of the image, and whether the constant pattern gives its mean."""
        geometry, images = self._geometry, self._images
        mean = images.mean
        times = np.arange(geometry.reading_count)

        negativity = float(images.measure_negativity(mean)) / MAX_NEGATIVITY
        is_dc_present = self.state.is_present[geometry.is_dc_reading].any()
        if geometry.has_level and geometry.dark_phase is None and is_dc_present:
            # Without a dark reading, an error of the constant pattern passes for a dark level.
            level_mean = (self.summary.level - self.state.prior.dark) / geometry.level_exposure
            margin = 0.1 if mean * level_mean > 0 else -0.001
            is_better = images.measure_negativity(level_mean) / MAX_NEGATIVITY < negativity - margin
            if is_better and 2 * level_mean.abs() > mean.abs():
                indices = times[geometry.is_dc_reading]
                diagnostic = build_diagnostic("outliers", len(indices), indices)
                return Sequence.from_sources(
                    np.where(geometry.is_dc_reading, -1, times), diagnostic
                )
        # Differences may be of a signed scene, which no sign makes non-negative.
        is_light = geometry.layout != "differences" or negativity < 0.25
        if (
            mean >= 0
            or images.measure_negativity() / MAX_NEGATIVITY < negativity + 0.5
            or not is_light
        ):
            return None
        flux = float(mean) * geometry.patterns.pixel_count
        if geometry.group_size == 2 and self.summary.level > 0:
            return swap_pairs(geometry, 1, build_diagnostic("swapped_halves", flux))
        return Sequence(times, -np.ones(len(times)), (build_diagnostic("inverted_polarity", flux),))

    def _reject_image_content(self) -> bool:
        """Fit again without the corrections that removed content; return whether there were any."""
        prior = self.state.prior
        rejected, suspicions = find_image_content(
            self.state, lambda: self._images, self._is_nonnegative, self._is_channel
        )
        self._suspicions += suspicions
        if rejected:
            kinds = prior.excluded_kinds | {correction.kind for correction in rejected}
            indices = [index for correction in rejected for index in correction.indices]
            self._fit_sequence(
                replace(
                    prior, excluded_kinds=kinds, content_indices=prior.content_indices + indices
                )
            )
        return bool(rejected)

    def _check_consistency(self) -> list[Diagnostic]:
        """Check that a non-negative image explains most of the readings, whatever else is wrong."""
        state = self.state
        is_corrupt = (state.noise.is_outlier | state.noise.is_burst)[state.is_present]
        if is_corrupt.mean() > 0.5:
            diagnostic = build_diagnostic("inconsistent", is_corrupt.mean(), corrected=False)
            return [
                replace(diagnostic, description="no image explains the readings; corrupt fraction")
            ]
        if self._geometry.layout == "differences":
            return []
        negativity = float(self._images.measure_negativity())
        # Missing values cause ringing, as unmeasured ones do.
        negativity /= 1 + 10 * float(self.summary.relative_variance.isinf().double().mean())
        return [build_diagnostic("inconsistent", negativity, corrected=False)] * (
            negativity > MAX_NEGATIVITY
        )


def repair_scan(
    readings: Array,
    geometry: ScanGeometry,
    prior: FitPrior,
    is_nonnegative: bool,
    is_channel: bool = False,
) -> ScanRepair | None:
    """Repair a scan; return None if it has no complete group, or is ideal after all."""
    is_present = np.isfinite(readings * prior.relative_variance)
    if not (geometry.to_groups(is_present).all(0).any() and geometry.prior_variances.value.any()):
        return None
    repair = ScanRepair(readings, geometry, prior, is_nonnegative, is_channel)
    is_ideal = repair.summary.is_ideal or prior.has_real_sums
    is_unchanged = is_ideal and not repair.diagnostics and np.isfinite(readings).all()
    return None if is_unchanged and (is_channel or repair.state.is_ordinary.all()) else repair
