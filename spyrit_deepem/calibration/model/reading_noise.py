"""The variance of each reading: stationary noise, bursts, outliers and a blocked beam.

A reading is never removed for disagreeing with the model. Its variance becomes its squared error,
so that a term which explains many such readings is still found, and restores their weight.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.ndimage import (
    binary_dilation,
    binary_opening,
    find_objects,
    label,
    maximum_filter1d,
    median_filter,
    minimum_filter1d,
)
from scipy.special import betaincinv, chdtri, softmax

from spyrit_deepem.calibration.geometry import Array, Mask, ScanGeometry, get_geometry
from spyrit_deepem.calibration.model.covariance import TINY, Whitener, build_eigenvectors
from spyrit_deepem.calibration.model.spectrum import (
    MEDIAN_LOG_STD,
    compute_log_density,
    compute_median,
    estimate_variance,
    fit_spectrum,
)
from spyrit_deepem.calibration.significance import (
    DECISIVE_LOG_EVIDENCE,
    FALSE_ALARM_PROBABILITY,
    MEDIAN_ENERGY,
    get_energy_threshold,
)
from spyrit_deepem.calibration.summary import MAX_ORDINARY_VARIANCE

#: The heavy tails of images raise the threshold of their energy by this factor.
_IMAGE_TAIL_FACTOR = 3.0
#: A value with more than this multiple of its expected energy is content, and carries no weight.
_MAX_TYPICAL_ENERGY = 9.0
#: The lengths of the windows, in groups, in which a burst of noise is searched.
_BURST_WIDTHS = (9, 33, 129)
#: An error is drift if its neighbours share this multiple of the energy that they do not.
_MIN_DRIFT_ENERGY = 4
#: The prior log odds of one cause of an outlier against a more ordinary one.
_UNUSUAL_LOG_ODDS = -2.5
#: A typical dark level differs from its default by this fraction of the flux.
_RELATIVE_DARK_STD = 0.02
#: Readings with less than this fraction of their light are of a blocked beam.
_BLOCKED_FRACTION = 0.25


@dataclass
class ReadingNoise:
    """The noise of T readings.

    Attributes:
        scatter: The variance of the independent noise of an ordinary reading.
        variance: ``(T,)``: that of each reading; infinite where it is missing.
        common_variance: ``(R, G)``: the variance of what all readings of a group share.
        signal_variance: ``(M,)``: the prior variance of the image; see :class:`Whitener`.
        is_outlier: ``(T,)``: the corrupt readings.
        is_burst: ``(T,)``: the readings in an interval with more noise.
        has_common_noise: Whether the sums scatter more than the values do.
    """

    scatter: float
    variance: Array
    common_variance: Array
    signal_variance: Array
    is_outlier: Mask
    is_burst: Mask
    has_common_noise: bool


def _estimate_burst_factor(energy: Array, tail_factor: float) -> Array:
    """Return the local level of ``(n,)`` unit-mean energies where it is too high, and else 1."""
    factor = np.ones_like(energy)
    for width in (width for width in _BURST_WIDTHS if 3 * width < len(energy)):
        rank = (width + 1) / 2
        tail = betaincinv(rank, rank, FALSE_ALARM_PROBABILITY * width / len(energy))
        median = median_filter(energy / factor, width, mode="mirror")
        level = np.where(median > tail_factor * chdtri(1, tail), median / MEDIAN_ENERGY, 1)
        factor *= maximum_filter1d(level, 5)
    # A burst has one level, and no short gaps.
    level = maximum_filter1d(factor, _BURST_WIDTHS[1])
    return np.where(minimum_filter1d(level, _BURST_WIDTHS[1]) > 1, level, 1)


def _compute_local_energy(errors: Array, geometry: ScanGeometry) -> Array:
    """Square ``(T,)`` errors without what the neighbouring groups share, which is drift."""
    groups = geometry.to_groups(errors)
    offsets = [median_filter(phase.ravel(), _BURST_WIDTHS[0], mode="mirror") for phase in groups]
    local_errors = groups - np.reshape(offsets, groups.shape)
    is_drift = np.square(groups - local_errors) > np.square(local_errors) * _MIN_DRIFT_ENERGY
    return geometry.to_sequence(np.where(is_drift, local_errors, groups) ** 2)


class NoiseFit:
    """One estimate of :class:`ReadingNoise`, from the residual of the other terms.

    Args:
        geometry: The structure of the scan.
        residual: ``(T,)``: the corrected readings minus those of a flat image; zero where missing.
        light: ``(T,)``: the readings of a flat image, above the dark level.
        relative_variance: ``(T,)``: the stationary noise, up to a factor; infinite where missing.
        previous: The last estimate, whose outliers do not count towards the spectrum.
    """

    def __init__(
        self,
        geometry: ScanGeometry,
        residual: Array,
        light: Array,
        relative_variance: Array,
        previous: ReadingNoise | None,
    ) -> None:
        self._geometry = geometry
        self._residual = residual
        self._light = light
        self._relative_variance = relative_variance
        self._previous = previous
        self._free = Whitener(geometry, relative_variance)
        self._values = self._free.estimate_values(residual)
        self._group_values = self._values.reshape(geometry.group_count, -1)
        # Where other readings predict a reading whatever the image, its error is pure noise.
        weighted, self._precision = self._free.apply_precision(residual), self._free.diagonal
        if geometry.has_sums and geometry.repeat_count > 1:
            # The sums of its own pass suffice, and do not spread an error to the other passes.
            one_pass = get_geometry(
                geometry.cache, geometry.layout, len(residual) // geometry.repeat_count
            )
            passes = [
                Whitener(one_pass, part)
                for part in np.split(relative_variance, geometry.repeat_count)
            ]
            parts = zip(passes, np.split(residual, geometry.repeat_count), strict=True)
            weighted = np.concatenate([whitener.apply_precision(part) for whitener, part in parts])
            self._precision = np.concatenate([whitener.diagonal for whitener in passes])
        self._is_checked = self._precision * relative_variance.clip(0, 1 / TINY) > 1e-3
        self._error = np.where(self._is_checked, weighted / self._precision, 0)
        self._is_dark = np.abs(light + residual) < _BLOCKED_FRACTION * np.abs(light)

    def _fit_image(self) -> tuple[Array, Array]:
        """Return the squared coordinates of the image, and their smooth total variance."""
        geometry, previous = self._geometry, self._previous
        values, variance = self._values, self._free.value_variance
        if previous is not None:
            whitener = Whitener(geometry, previous.variance, previous.common_variance)
            values, variance = whitener.estimate_values(self._residual), whitener.value_variance
        is_noisy = variance > MAX_ORDINARY_VARIANCE * np.quantile(variance, 0.25)
        if geometry.is_diagonal or not geometry.is_testable:
            eigenvalues = geometry.prior_variances.value.numpy()
            energy = np.where(is_noisy | (eigenvalues == 0), np.nan, np.square(values))
            return np.square(values), fit_spectrum(energy, eigenvalues)
        eigenvalues, vectors = geometry.cache.get_or_build(build_eigenvectors)
        if previous is not None and is_noisy.any():
            whitener = Whitener(geometry, previous.variance, 0, previous.signal_variance)
            values = np.where(is_noisy, whitener.estimate_values(self._residual), values)
        energy = np.square(values @ vectors)
        return energy, fit_spectrum(energy, eigenvalues)

    def _estimate_stationary_noise(self, total: Array, extra: float, kept: float) -> ReadingNoise:
        """Split the ``total`` variance of the values into image and noise."""
        geometry = self._geometry
        weakest = float(total.min()) / geometry.value_factor
        # The weakest values keep a tenth of their variance for the image.
        null_scatter = scatter = 0.9 * weakest
        if geometry.has_redundancy:
            is_ordinary = self._is_checked
            if self._previous is not None:
                is_ordinary = is_ordinary & ~self._previous.is_burst
            energy = np.square(self._error) * self._precision
            null_scatter = scatter = estimate_variance(energy[is_ordinary]) / kept + extra
            margin = math.sqrt(get_energy_threshold() * 8 / len(total)) * MEDIAN_LOG_STD
            if geometry.has_sums and scatter > weakest * math.exp(margin):
                scatter = weakest
        common_variance = (null_scatter - scatter) / geometry.group_size
        return ReadingNoise(
            scatter,
            scatter * self._relative_variance,
            np.full((geometry.repeat_count, geometry.group_count), common_variance),
            np.maximum(total - scatter * geometry.value_factor, total / 20),
            np.zeros(geometry.reading_count, bool),
            np.zeros(geometry.reading_count, bool),
            has_common_noise=common_variance > 0,
        )

    def estimate_noise(
        self, round_off: float, fitted_fraction: float, is_content: Mask, has_real_sums: bool
    ) -> ReadingNoise:
        """Estimate the noise.

        Args:
            round_off: The variance that the precision of the readings alone explains.
            fitted_fraction: The fraction of the noise that the other terms have absorbed.
            is_content: ``(T,)``: readings that look corrupt, but belong to the image.
            has_real_sums: Whether the sums are known to depend on the patterns or the values.
        """
        geometry = self._geometry
        energy, total = self._fit_image()
        total += round_off * geometry.value_factor
        noise = self._estimate_stationary_noise(total, round_off, 1 - fitted_fraction)
        signal = noise.signal_variance
        if geometry.has_free_flux:
            flux = 2 * compute_median(self._light)
            signal[geometry.dc_index] = (total.max() + flux**2) / FALSE_ALARM_PROBABILITY**1.5
            total[geometry.dc_index] += (_RELATIVE_DARK_STD * flux) ** 2
        if geometry.is_testable and geometry.has_redundancy:
            prior = total if geometry.is_diagonal else np.full_like(total, total.mean())
            self._add_redundant_faults(
                noise, prior.reshape(geometry.group_count, -1), has_real_sums
            )
        elif geometry.is_testable:
            self._add_image_faults(noise, is_content)
        np.maximum(energy, signal, out=signal, where=energy > _MAX_TYPICAL_ENERGY * total)
        return noise

    def _add_redundant_faults(self, noise: ReadingNoise, prior: Array, has_real_sums: bool) -> None:
        """Find the bursts and outliers that redundant readings reveal, whatever the image."""
        geometry = self._geometry
        size = geometry.group_size
        scatter = noise.scatter + size * float(noise.common_variance.max())
        scores = self._error * np.sqrt(self._precision / scatter)
        std_count = math.sqrt(get_energy_threshold(1, len(scores)))
        # Few photons have a skewed distribution, as far as their sum shows it.
        skewness = min(math.sqrt(scatter / size) / (abs(compute_median(self._light)) + TINY), 2)
        threshold = (std_count + geometry.has_level * skewness * std_count**2 / 6) ** 2
        is_dark = self._is_dark & (scores**2 > threshold) & ~geometry.is_dc_reading
        is_blocked = ~geometry.find_groups_with(~is_dark)
        is_blocked = (is_blocked & geometry.has_sums) | binary_opening(is_dark, np.ones(3))
        is_blocked &= geometry.layout != "differences"
        # The beam is blocked for a part of the groups at each end.
        is_low = (
            (scores * np.sign(self._light) < 0)
            & (scores**2 > threshold)
            & (geometry.layout == "pairs")
        )
        is_low &= ~geometry.find_groups_with(is_blocked)
        is_gap = is_blocked | np.isinf(self._relative_variance)
        is_blocked |= binary_dilation(is_gap, iterations=size) & is_low
        is_open = ~geometry.find_groups_with(is_blocked)
        energy = _compute_local_energy(scores * is_open, geometry)
        if geometry.repeat_count > 2 and not geometry.has_sums:
            # A pass that agrees with the median one is not the corrupt one.
            passes = geometry.to_groups(self._residual)
            deviations = passes - np.median(passes, 1, keepdims=True)
            energy = np.minimum(energy, geometry.to_sequence(4 * deviations**2) / scatter)
        if has_real_sums:
            # The errors of such sums grow with the values, and are no errors of those.
            contrast = np.square(self._group_values).sum(1) / scatter
            strongest = np.argsort(-prior.sum(1))[: 8 + len(contrast) // 32]
            excess = geometry.to_groups(energy).mean((0, 1))[strongest] - 1
            slope = max(compute_median(excess / (contrast[strongest] + 1)), 0) / MEDIAN_ENERGY
            noise.common_variance += slope * contrast * scatter / size
            energy /= 1 + geometry.to_sequence(slope * contrast[None, None])
        factor = _estimate_burst_factor(geometry.to_groups(energy).mean(0).ravel(), 1)
        self._attribute_bursts(noise, (factor - 1) * noise.scatter, prior)
        factor = geometry.to_sequence(factor.reshape(1, *noise.common_variance.shape))
        is_outlier = (energy > threshold * factor) & ~is_blocked
        self._attribute_outliers(noise, is_outlier, scatter, prior, has_real_sums)
        noise.variance[is_blocked] += np.square(self._light[is_blocked]) / FALSE_ALARM_PROBABILITY
        noise.is_outlier |= is_blocked

    def _attribute_bursts(self, noise: ReadingNoise, excess: Array, prior: Array) -> None:
        """Add the ``(R·G,)`` excess variance to the readings, unless their values refute it."""
        geometry = self._geometry
        is_common = np.zeros(len(excess), bool)
        for (interval,) in find_objects(label(excess * geometry.has_sums)[0]):
            groups = np.arange(interval.start, interval.stop) % geometry.group_count
            values, variance = self._group_values[groups], prior[groups]
            noisy_variance = np.maximum(
                variance, excess[interval, None] * geometry.value_factor / geometry.repeat_count
            )
            gain = compute_log_density(values, noisy_variance) - compute_log_density(
                values, variance
            )
            is_common[interval] = gain.sum() < -DECISIVE_LOG_EVIDENCE / 2
        shape = noise.common_variance.shape
        noise.common_variance += (excess * is_common).reshape(shape) / geometry.group_size
        independent = geometry.to_sequence((excess * ~is_common).reshape(1, *shape))
        noise.variance += independent
        noise.is_burst = independent > 0

    def _attribute_outliers(
        self, noise: ReadingNoise, is_outlier: Mask, scatter: float, prior: Array, is_real: bool
    ) -> None:
        """Share the error of a group between its possible causes, by their posterior probability.

        The causes are each one reading, all of them together, and all of them independently.
        """
        geometry = self._geometry
        repeats, groups = np.nonzero(geometry.to_groups(is_outlier).any(0))
        times = geometry.times[:, repeats, groups]
        errors = self._error[times]
        weighted = errors * self._precision[times]
        variance = self._relative_variance[times].min(0)
        values, prior = self._group_values[groups], prior[groups]
        changes = errors[..., None] * geometry.demodulation[:, None] / geometry.repeat_count
        single_scores = weighted * errors / (2 * scatter)
        single_scores += compute_log_density(values - changes, prior).sum(2)
        shift = weighted.mean(0) * variance
        common_score = shift * weighted.sum(0) / (2 * scatter)
        common_score += compute_log_density(values, prior).sum(1)
        common_score += _UNUSUAL_LOG_ODDS * (-2 if noise.has_common_noise or is_real else 1)
        max_error = np.square(errors).max(0)
        null_count = geometry.group_size - geometry.values_per_group - 1
        all_score = np.square(weighted).sum(0) * variance / (2 * scatter) + _UNUSUAL_LOG_ODDS
        all_score += compute_log_density(values, prior + max_error[:, None]).sum(1)
        all_score -= null_count * np.log(max_error / scatter) / 2
        group_scores = np.where(geometry.has_sums, [common_score, all_score], -np.inf)
        probabilities = softmax(np.vstack([single_scores, group_scores]), axis=0)
        singles, (common, every) = probabilities[:-2], probabilities[-2:]
        noise.variance[times] += singles * np.square(errors) + every * max_error
        noise.common_variance[repeats, groups] += common * np.square(shift)
        noise.is_outlier[times] = singles + every > 1 / 3

    def _add_image_faults(self, noise: ReadingNoise, is_content: Mask) -> None:
        """Find the bursts and outliers of readings that only the prior of the image predicts."""
        geometry, previous = self._geometry, self._previous
        variance = noise.variance
        if previous is not None and not geometry.is_diagonal:
            # In a stack, the corrupt readings would spoil the prediction of all others.
            variance = variance * previous.variance.clip(0, 1 / TINY) / previous.scatter
        whitener = Whitener(geometry, variance, 0, noise.signal_variance)
        error = whitener.apply_precision(self._residual) / whitener.diagonal
        is_tested = np.isfinite(variance) & ~is_content
        excess = np.where(np.isfinite(variance), variance - noise.scatter, 0)
        expected = np.maximum(1 / whitener.diagonal - excess, noise.scatter)
        typical_energy = compute_median((error**2 / expected)[is_tested]) / MEDIAN_ENERGY
        expected *= max(typical_energy, geometry.is_diagonal + TINY)
        scores = np.where(is_tested, error / np.sqrt(expected), 0)
        tail_factor = 1 if geometry.is_random else _IMAGE_TAIL_FACTOR
        threshold = tail_factor * get_energy_threshold(1, len(error))
        is_blocked = self._is_dark & (scores**2 > threshold) & (geometry.layout == "single")
        energy = _compute_local_energy(scores * ~is_blocked, geometry)
        factor = _estimate_burst_factor(energy, math.sqrt(tail_factor))
        noise.is_burst = (factor > 1) & ~is_content
        noise.is_outlier = (energy > threshold * factor) | is_blocked
        noise.variance += noise.is_burst * (factor - 1) * expected + noise.is_outlier * error**2
