"""The variance of each reading: the spectrum of the image, stationary noise, bursts and outliers.

A reading is never removed for disagreeing with the model. Its variance becomes its squared error,
so that a trend which explains many such readings is still found, and restores their weight.
"""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy.ndimage import find_objects, label, maximum_filter1d, median_filter, minimum_filter1d
from scipy.special import betaincinv, chdtri, softmax

from spyrit_deepem.calibration.geometry import Array, Mask, ScanGeometry
from spyrit_deepem.calibration.model.covariance import TINY, Whitener, build_eigenvectors
from spyrit_deepem.calibration.significance import (
    DECISIVE_LOG_EVIDENCE,
    FALSE_ALARM_PROBABILITY,
    get_energy_threshold,
)

#: The median of a squared standard normal variable.
_MEDIAN_ENERGY = 0.455
#: The standard error of the logarithm of a median energy, times the square root of the count.
_MEDIAN_LOG_STD = 2.3
#: The values of real images follow a Student distribution with about these degrees of freedom.
_IMAGE_DEGREES_OF_FREEDOM = 4
#: Their energy exceeds its expectation by this factor as often as that of noise exceeds it at all.
_IMAGE_TAIL_FACTOR = 3.0
#: A value with more than this multiple of its expected energy is content, and carries no weight.
_MAX_TYPICAL_ENERGY = 9.0
#: The lengths of the windows, in groups, in which a burst of noise is searched.
_BURST_WIDTHS = (9, 33, 129)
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
    has_common_noise: bool = False


def _compute_median(values: Array) -> float:
    present = values[np.isfinite(values)]
    return float(np.partition(present, len(present) // 2)[len(present) // 2]) if len(present) else 0


def estimate_variance(energy: Array) -> float:
    """Estimate the mean of squared normal values, of which a minority may be outliers."""
    energy = energy[np.isfinite(energy)]
    if not energy.any():
        return 0.0
    # The median is zero for coarsely quantised readings.
    median = _compute_median(energy)
    if median < _MEDIAN_ENERGY**4 * _compute_median(energy[energy > median]):
        median = _compute_median(energy[energy > median]) * np.mean(energy > median)
    is_inlier = energy <= get_energy_threshold() * median / _MEDIAN_ENERGY
    return float(energy[is_inlier].mean())


def _fit_spectrum(energy: Array, eigenvalues: Array) -> Array:
    """Fit a variance that rises with the eigenvalue to squared coordinates; NaN is missing."""
    order = np.argsort(-eigenvalues, kind="stable")
    order = order[np.isfinite(energy[order]) & (eigenvalues[order] >= 0)]
    edges = [0]
    while edges[-1] < len(order):
        edges.append(edges[-1] + max(12, min(edges[-1], len(order) // 8)))
    edges[-1 - (len(edges) > 2) :] = [len(order)]
    bands = [order[start:end] for start, end in pairwise(edges)]
    if not bands:
        return np.full(len(energy), TINY)
    levels = np.array([_compute_median(energy[band]) for band in bands]) / _MEDIAN_ENERGY
    margins = np.exp(2 * _MEDIAN_LOG_STD / np.sqrt(np.diff(edges)))
    # A band with more energy than a stronger one holds a fault.
    centers = np.array([eigenvalues[band[len(band) // 2]] for band in bands]).clip(TINY)
    bounds = np.log(np.minimum.accumulate(levels * margins) + TINY)
    # So does one above the chord between a stronger and a weaker one: the spectrum is convex.
    x = np.log(centers)
    fractions = (x[:, None, None] - x) / (x[:, None, None] - x[:, None] + TINY)
    chords = bounds[:, None, None] + fractions * (bounds[:, None] - bounds[:, None, None])
    hull = np.where((fractions >= 0) & (fractions <= 1), chords, np.inf).min((0, 1))
    levels = np.minimum(levels, np.exp(np.minimum(bounds, hull + 0.5)))
    log_eigenvalues = np.log(eigenvalues.clip(TINY))
    log_levels = np.interp(log_eigenvalues, np.log(centers[::-1]), np.log(levels[::-1] + TINY))
    return np.exp(log_levels + (log_eigenvalues - np.log(centers[0])).clip(0, -np.log(TINY) / 8))


def _estimate_burst_factor(energy: Array, min_factor: float) -> Array:
    """Return the local level of ``(n,)`` unit-mean energies where it is too high, and else 1."""
    factor = np.ones_like(energy)
    for width in (width for width in _BURST_WIDTHS if 3 * width < len(energy)):
        rank = (width + 1) / 2
        tail = betaincinv(rank, rank, FALSE_ALARM_PROBABILITY * width / len(energy))
        median = median_filter(energy / factor, width, mode="mirror")
        level = np.where(median > min_factor * chdtri(1, tail), median / _MEDIAN_ENERGY, 1)
        factor *= maximum_filter1d(level, 5)
    # A burst has one level, and no short gaps.
    is_burst = minimum_filter1d(maximum_filter1d(factor, _BURST_WIDTHS[1]), _BURST_WIDTHS[1]) > 1
    return np.where(is_burst, maximum_filter1d(factor, _BURST_WIDTHS[1]), 1)


def _compute_local_energy(errors: Array, geometry: ScanGeometry) -> Array:
    """Square ``(T,)`` errors, without an offset that the neighbouring groups share: that is drift."""
    groups = geometry.to_groups(errors)
    sequences = groups.reshape(len(groups), -1)
    offsets = np.array([median_filter(row, _BURST_WIDTHS[0], mode="mirror") for row in sequences])
    return geometry.to_sequence(np.minimum(groups**2, (groups - offsets.reshape(groups.shape)) ** 2))


def _compute_log_density(values: Array, variance: Array) -> Array:
    """Compute the log density of image values under their prior, up to a constant."""
    tails = np.log1p(np.square(values) / (_IMAGE_DEGREES_OF_FREEDOM * variance))
    return -(np.log(variance) + (_IMAGE_DEGREES_OF_FREEDOM + 1) * tails) / 2


class NoiseFit:
    """One estimate of :class:`ReadingNoise` from the residual of the other terms.

    Args:
        geometry: The structure of the scan.
        residual: ``(T,)``: the corrected readings minus those of a flat image; zero where missing.
        relative_variance: ``(T,)``: the stationary noise, up to a factor; infinite where missing.
        round_off: The variance that the precision of the readings alone explains.
    """

    def __init__(
        self, geometry: ScanGeometry, residual: Array, relative_variance: Array, round_off: float
    ) -> None:
        self._geometry = geometry
        self._residual = residual
        self._relative_variance = relative_variance
        self._round_off = round_off
        self._free = Whitener(geometry, relative_variance)
        self._values = self._free.estimate_values(residual)
        self._value_factor = geometry.noise_factor / geometry.repeat_count

    def _fit_image(self, previous: ReadingNoise | None) -> tuple[Array, Array]:
        """Return the squared coordinates of the image, and their smooth total variance."""
        geometry = self._geometry
        values = self._values
        if previous is not None:
            prior = None if geometry.is_diagonal else previous.signal_variance
            whitener = Whitener(geometry, previous.variance, previous.common_variance, prior)
            is_noisy = whitener.value_variance > 4 * previous.scatter * self._value_factor
            values = whitener.estimate_values(self._residual)
        if geometry.is_diagonal:
            eigenvalues = geometry.prior_variances.value.numpy().copy()
            eigenvalues[eigenvalues == 0] = -1
            is_noisy = is_noisy if previous is not None else self._free.value_variance > 1e6
            energy = np.square(values)
            total = _fit_spectrum(np.where(is_noisy, np.nan, energy), eigenvalues)
        else:
            eigenvalues, vectors = geometry.cache.get_or_build(build_eigenvectors)
            if previous is not None:
                is_replaced = geometry.to_groups(previous.variance > 4 * previous.scatter).any((0, 1))
                values = np.where(is_replaced, values, self._values)
            energy = np.square(values @ vectors)
            total = _fit_spectrum(energy, eigenvalues)
        return energy, total + self._round_off * self._value_factor

    def _add_bursts(self, noise: ReadingNoise, energy: Array, value_variance: Array) -> Array:
        """Raise the variance where the ``(T,)`` energy is too high, and return that factor."""
        geometry = self._geometry
        group_energy = geometry.to_groups(energy).mean(0)
        min_factor = 1 if geometry.has_redundancy or geometry.is_random else 2
        factor = _estimate_burst_factor(group_energy.ravel(), min_factor)
        excess = (factor - 1) * noise.scatter
        is_common = np.zeros(len(factor), bool)
        values = self._values.reshape(geometry.group_count, -1)
        prior = value_variance.reshape(values.shape)
        for (interval,) in find_objects(label(factor > 1)[0]) if geometry.has_sums else ():
            groups = np.arange(interval.start, interval.stop) % geometry.group_count
            noisy_prior = prior[groups] + excess[interval, None] * self._value_factor
            gain = _compute_log_density(values[groups], noisy_prior)
            gain -= _compute_log_density(values[groups], prior[groups])
            is_common[interval] = gain.sum() < -DECISIVE_LOG_EVIDENCE / 2
        shape = group_energy.shape
        noise.common_variance += (excess * is_common).reshape(shape) / geometry.group_size
        independent = geometry.to_sequence((excess * ~is_common).reshape(1, *shape))
        noise.variance = noise.variance + independent
        noise.is_burst = independent > 0
        return geometry.to_sequence(factor.reshape(1, *shape))

    def _attribute_outliers(
        self, noise: ReadingNoise, is_outlier: Mask, error: Array, scatter: float, prior: Array
    ) -> None:
        """Share the ``(T,)`` leave-one-out ``error`` of a group between its possible causes.

        The causes are each one reading, all of them together, and all of them independently.
        """
        geometry = self._geometry
        repeats, groups = np.nonzero(geometry.to_groups(is_outlier).any(0))
        times = geometry.to_groups(np.arange(len(error)))[:, repeats, groups]
        errors = error[times]
        weighted = errors * self._free.diagonal[times]
        relative_variance = self._relative_variance[times].min(0)
        values = self._values.reshape(geometry.group_count, -1)[groups]
        prior = prior.reshape(geometry.group_count, -1)[groups]
        changes = errors[..., None] * geometry.demodulation[:, None] / geometry.repeat_count
        single_scores = weighted * errors / (2 * scatter)
        single_scores += _compute_log_density(values - changes, prior).sum(2)
        shift = weighted.mean(0) * relative_variance
        common_score = shift * weighted.sum(0) / (2 * scatter)
        common_score += _compute_log_density(values, prior).sum(1)
        common_score += _UNUSUAL_LOG_ODDS * (-2 if noise.has_common_noise or self._is_real_rig else 1)
        max_error = np.square(errors).max(0)
        null_count = geometry.group_size - geometry.values_per_group - 1
        all_score = np.square(weighted).sum(0) * relative_variance / (2 * scatter)
        all_score += _compute_log_density(values, prior + max_error[:, None]).sum(1)
        all_score += _UNUSUAL_LOG_ODDS - null_count * np.log(max_error / scatter) / 2
        if not geometry.has_sums:
            common_score = all_score = np.full(len(groups), -np.inf)
        *singles, common, every = softmax([*single_scores, common_score, all_score], axis=0)
        noise.variance[times] += singles * np.square(errors) + every * max_error
        noise.common_variance[repeats, groups] += common * np.square(shift)
        noise.is_outlier[times] = singles + every > 1 / 3

    def estimate(
        self,
        previous: ReadingNoise | None,
        light: Array,
        fitted_fraction: float,
        is_content: Mask,
        is_real_rig: bool = False,
    ) -> ReadingNoise:
        """Estimate the noise.

        Args:
            previous: The last estimate, whose outliers do not count towards the spectrum.
            light: ``(T,)``: the readings of a flat image, above the dark level.
            fitted_fraction: The fraction of the noise that the other terms have absorbed.
            is_content: ``(T,)``: readings that look corrupt, but belong to the image.
        """
        geometry = self._geometry
        energy, total = self._fit_image(previous)
        weakest = float(total.min()) / self._value_factor
        free_diagonal = self._free.diagonal
        is_checked = free_diagonal * self._relative_variance.clip(0, 1 / TINY) > 1e-3
        error = np.where(is_checked, self._free.apply(self._residual) / free_diagonal, 0)
        null_energy = np.square(error) * free_diagonal
        null_scatter = scatter = 0.9 * weakest
        if geometry.has_redundancy:
            is_ordinary = is_checked if previous is None else is_checked & ~previous.is_burst
            null_scatter = estimate_variance(null_energy[is_ordinary]) / (1 - fitted_fraction)
            null_scatter = scatter = null_scatter + self._round_off
            margin = math.sqrt(get_energy_threshold() * 8 / len(total)) * _MEDIAN_LOG_STD
            if geometry.has_sums and scatter > weakest * math.exp(margin):
                scatter = weakest
        signal = np.maximum(total - scatter * self._value_factor, total / 20)
        no_readings = np.zeros(len(error), bool)
        common_variance = np.full((geometry.repeat_count, geometry.group_count), null_scatter)
        noise = ReadingNoise(
            scatter,
            scatter * self._relative_variance,
            (common_variance - scatter) / geometry.group_size,
            signal,
            no_readings,
            no_readings.copy(),
            scatter < null_scatter,
        )
        flux = 2 * float(np.median(light))
        if geometry.is_diagonal and geometry.dc_index is not None:
            signal[geometry.dc_index] = 1e8 * (total.max() + flux**2)
            total[geometry.dc_index] += (_RELATIVE_DARK_STD * flux) ** 2
        if geometry.is_testable and geometry.has_redundancy:
            prior = total if geometry.is_diagonal else np.full_like(total, total.mean())
            self._add_redundant_faults(noise, error, null_energy, null_scatter, prior, light, is_real_rig)
        elif geometry.is_testable:
            self._add_image_faults(noise, previous, total, is_content, light)
        is_atypical = energy > _MAX_TYPICAL_ENERGY * total
        noise.signal_variance = np.where(is_atypical, np.maximum(energy, signal), signal)
        return noise

    def _add_redundant_faults(
        self,
        noise: ReadingNoise,
        error: Array,
        energy: Array,
        scatter: float,
        prior: Array,
        light: Array,
        is_real_rig: bool,
    ) -> None:
        """Find the bursts and outliers that redundant readings reveal, whatever the image."""
        geometry = self._geometry
        level = abs(float(np.median(light))) * geometry.group_size
        std_count = math.sqrt(get_energy_threshold(1, len(error)))
        # Few photons have a skewed distribution, as far as their sum shows it.
        skewness = min(math.sqrt(scatter * geometry.group_size) / (level + TINY), 2)
        threshold = scatter * (std_count + geometry.has_level * skewness * std_count**2 / 6) ** 2
        is_dark = (1 + self._residual / (light + TINY) < _BLOCKED_FRACTION) & (energy > threshold)
        is_blocked = geometry.to_groups(is_dark & ~geometry.is_dc_reading).all(0, keepdims=True)
        is_blocked = geometry.to_sequence(is_blocked) & geometry.has_sums
        energy = _compute_local_energy(error * np.sqrt(self._free.diagonal) * ~is_blocked, geometry)
        if is_real_rig:
            # The errors of such sums grow with the values, and are no errors of those.
            contrast = np.square(self._values).reshape(geometry.group_count, -1).sum(1)
            strongest = np.argsort(-prior.reshape(geometry.group_count, -1).sum(1))[: 8 + len(contrast) // 32]
            excess = geometry.to_groups(energy).mean((0, 1))[strongest] - scatter
            slope = max(_compute_median(excess / (contrast[strongest] + scatter)), 0) / _MEDIAN_ENERGY
            noise.common_variance += slope * contrast / geometry.group_size
            energy /= 1 + geometry.to_sequence(slope * contrast[None, None]) / scatter
        self._is_real_rig = is_real_rig
        factor = self._add_bursts(noise, energy / scatter, prior)
        is_outlier = (energy > threshold * factor) & ~is_blocked
        self._attribute_outliers(noise, is_outlier, error, scatter, prior)
        noise.variance[is_blocked] += np.square(light[is_blocked]) / FALSE_ALARM_PROBABILITY
        noise.is_outlier |= is_blocked

    def _add_image_faults(
        self, noise: ReadingNoise, previous: ReadingNoise | None, total: Array, is_content: Mask, light: Array
    ) -> None:
        """Find the bursts and outliers of readings that only the prior of the image predicts."""
        geometry = self._geometry
        variance = noise.variance
        if previous is not None and not geometry.is_diagonal:
            variance = variance * previous.variance.clip(0, 1 / TINY) / previous.scatter
        whitener = Whitener(geometry, variance, 0, noise.signal_variance)
        error = whitener.apply(self._residual) / whitener.diagonal
        is_present = np.isfinite(variance)
        excess = np.where(is_present, variance, 0) - noise.scatter
        energy = np.square(error) / np.maximum(1 / whitener.diagonal - excess, noise.scatter)
        energy = np.where(is_present & ~is_content, energy, 0)
        typical_energy = _compute_median(energy[is_present]) / _MEDIAN_ENERGY + TINY
        energy /= max(typical_energy, 1) if geometry.is_diagonal else typical_energy
        stationary = noise.variance
        threshold = (1.2 if geometry.is_random else _IMAGE_TAIL_FACTOR) * get_energy_threshold(1, len(error))
        is_blocked = (1 + self._residual / (light + TINY) < _BLOCKED_FRACTION) & (energy > threshold)
        is_blocked &= geometry.layout == "single"
        energy = _compute_local_energy(np.sign(error) * np.sqrt(energy) * ~is_blocked, geometry)
        factor = self._add_bursts(noise, energy, total)
        predicted = np.square(error) / (energy + TINY) if not geometry.is_diagonal else 1 / whitener.diagonal
        if not geometry.is_diagonal:
            predicted = np.maximum(1 / whitener.diagonal - excess, noise.scatter) * typical_energy
        noise.is_burst &= ~is_content
        noise.is_outlier = (energy > threshold * factor) | is_blocked
        extra = noise.is_burst * (factor - 1) * predicted + noise.is_outlier * np.square(error)
        noise.variance = stationary + extra
