"""Changes of the light in time: drift, warm-up and steps, and flicker or hum of any line width.

The trend is a few smooth columns and steps, chosen by their significance. The remainder is a
stationary Gaussian process, whose spectrum is the significant excess in the periodogram of the
whitened residual. Its posterior mean is found by conjugate gradients, at the cost of a few FFTs.
"""

from functools import cached_property

import numpy as np
from numpy.polynomial.legendre import legvander
from scipy.fft import irfft, next_fast_len, rfft
from scipy.ndimage import maximum_filter1d, uniform_filter1d
from scipy.signal.windows import tukey
from scipy.sparse.linalg import LinearOperator, cg

from spyrit_deepem.calibration.geometry import Array, ScanGeometry
from spyrit_deepem.calibration.model.covariance import TINY, Regression, Whitener
from spyrit_deepem.calibration.model.terms import Baseline
from spyrit_deepem.calibration.significance import get_energy_threshold

#: The polynomials follow about two oscillations per scan, and the process any faster ones.
_MAX_DEGREE = 6
#: The time constants of a warm-up, as fractions of the scan.
_WARM_UP_TIMES = (1 / 16, 1 / 48, 1 / 144)
_MAX_STEP_COUNT = 4
#: A step is located by the difference between two windows, each of this fraction of the scan.
_STEP_WINDOW_FRACTION = 1 / 16
#: The widths of the bands in which excess power is searched, in bins of the padded transform.
_BAND_WIDTHS = (1, 9, 33, 129, 513, 2049)
#: Padding and the taper leave about one independent complex value in this many bins.
_BINS_PER_SAMPLE = 2.5
#: Up to this many cycles per scan are drift, even as a line.
_MAX_DRIFT_CYCLES = 4
#: A lamp that falls below this fraction of its first level is not divided out further.
MIN_GAIN = 0.02
#: The expected periodogram is known to within this factor.
_RESPONSE_TOLERANCE = 1.3
#: The chi-squared gain from which one more polynomial is worth its error.
_POLYNOMIAL_PENALTY = 4
_MAX_FITTED_FRACTION = 0.8
_MAX_ITERATION_COUNT = 40


class Modulation:
    """The change of an ordinary reading in time, in counts.

    Attributes:
        trend: ``(T,)``: the slow part, which is zero at the first reading.
        flicker: ``(T,)``: the part in lines or bands that do not reach down to the trend.
        lamp_probability: The probability that the trend scales the light, and is no offset.
        has_shot_noise: Whether the variance of the recorded readings follows the trend.
        fitted_fraction: The fraction of the noise in the sums that the process absorbs.
    """

    def __init__(self, geometry: ScanGeometry) -> None:
        self._geometry = geometry
        self.trend = np.zeros(geometry.reading_count)
        self.flicker = np.zeros(geometry.reading_count)
        self._is_light = geometry.layout != "differences"
        self.lamp_probability = float(self._is_light)
        self.has_shot_noise = True
        self.fitted_fraction = 0.0
        self._length = next_fast_len(2 * geometry.reading_count, real=True)
        self._process_spectrum = np.zeros(self._length // 2 + 1, complex)

    def compute_gain(self, level: Array) -> Array:
        """Compute the ``(T,)`` factor on the light of a scan whose readings are at ``level``."""
        change = self.lamp_probability * self.trend + self._is_light * self.flicker
        change[self._geometry.dark_times] = 0
        return (1 + change / (level + TINY)).clip(MIN_GAIN, 1 / MIN_GAIN)

    def compute_noise_factor(self, level: Array) -> Array:
        """Compute the ``(T,)`` variance of the corrected readings, relative to the first one's."""
        light = (1 + self.trend / (level + TINY)).clip(MIN_GAIN, 1 / MIN_GAIN)
        gain = self.lamp_probability * (light - 1) + 1
        return (light if self.has_shot_noise else 1) / gain**2

    def compute_scale(self, baseline: Baseline) -> Array:
        """Compute the ``(T,)`` derivative of the corrected readings with respect to the change."""
        shape = (baseline.light + TINY) / (baseline.level + TINY)
        return (1 + self.lamp_probability * (shape - 1)) / self.compute_gain(baseline.level)

    def remove_fault(self, readings: Array, baseline: Baseline, fitted_level: Array) -> Array:
        """Remove from ``(..., T)`` readings the change that was fitted at ``fitted_level``."""
        if not (self.trend.any() or self.flicker.any()):
            return readings
        offset = (1 - self.lamp_probability) * self.trend + (not self._is_light) * self.flicker
        light = (
            readings - baseline.dark - offset * ((baseline.level + TINY) / (fitted_level + TINY))
        )
        return baseline.dark + light / self.compute_gain(fitted_level)

    @cached_property
    def smooth_basis(self) -> Array:
        """``(n, T)``: the polynomials without the constant, and the warm-up curves."""
        times = np.linspace(0, 1, self._geometry.reading_count)
        polynomials = legvander(2 * times - 1, _MAX_DEGREE).T[1:]
        return np.vstack([polynomials, np.exp(-times / np.array(_WARM_UP_TIMES)[:, None])])

    def _propose_step(self, weighted: Array, weights: Array) -> Array:
        """Return the step at which the weighted residual changes most, between two groups."""
        stride = self._geometry.group_size if self._geometry.layout == "pairs" else 1
        scores = np.r_[0, weighted.cumsum()][::stride]
        totals = np.r_[0, weights.cumsum()][::stride]
        width = max(2, int(_STEP_WINDOW_FRACTION * len(scores)))
        indices = np.arange(2, len(scores) - 2)
        ends = np.array([indices - width, indices, indices + width]).clip(0, len(scores) - 1)
        left, right = sizes = np.diff(totals[ends], axis=0) + TINY
        change = np.diff(np.diff(scores[ends], axis=0) / sizes, axis=0)[0]
        index = indices[(np.square(change) / (1 / left + 1 / right)).argmax()]
        return (np.arange(len(weighted)) >= index * stride).astype(float)

    def select_trend_basis(self, others: Regression, scale: Array, residual: Array) -> Array:
        """Select the ``(n, T)`` shapes that, times ``scale``, are significant in ``residual``."""
        steps = np.empty((0, len(residual)))
        regression = Regression(others, scale * self.smooth_basis)
        step_threshold = get_energy_threshold(1, len(residual))
        for _ in range(_MAX_STEP_COUNT):
            step = self._propose_step(
                scale * regression.apply_precision(residual), scale**2 * others.diagonal
            )
            regression = Regression(regression, scale * step[None])
            if regression.compute_explained_energy(residual) < step_threshold:
                break
            steps = np.vstack([steps, step])
        regression = Regression(others, scale * steps)
        # Forward selection, which adds a shape while that lowers the error of the prediction.
        weighted = regression.apply_precision(scale * self.smooth_basis)
        information = weighted @ (scale * self.smooth_basis).T
        floor = 1e-9 * information.diagonal() + TINY
        scores = weighted @ residual
        energies = {}
        # A warm-up rests on the first readings alone, so it must be significant by itself.
        penalties = np.where(
            np.arange(len(scores)) < _MAX_DEGREE, _POLYNOMIAL_PENALTY, get_energy_threshold()
        )
        while ((gains := scores**2 / (information.diagonal().clip(0) + floor)) > penalties).any():
            index = int((gains - penalties).argmax())
            energies[index] = gains[index]
            column = information[index] / (information[index, index] + floor[index])
            scores = scores - column * scores[index]
            information = information - np.outer(column, information[index])
            scores[list(energies)] = 0
        threshold = get_energy_threshold(max(len(energies), 1), len(scores))
        is_significant = sum(energies.values()) > threshold
        return np.vstack([self.smooth_basis[list(energies) if is_significant else []], steps])

    def _compute_response(self, whitener: Whitener, scale: Array) -> Array:
        """Compute the information per reading about a sinusoid of each frequency."""
        geometry = self._geometry
        scales = geometry.to_groups(scale)
        block = np.einsum("pqrg,prg,qrg->pq", whitener.blocks, scales, scales) / len(scale)
        stride = geometry.group_count if geometry.layout == "blocks" else 1
        autocorrelation = np.zeros(self._length)
        for lag in range(1 - len(block), len(block)):
            autocorrelation[lag * stride] = block.diagonal(lag).sum()
        response = rfft(autocorrelation).real
        return response.clip(1e-6 * response.max() + TINY)

    def _estimate_spectrum(self, score: Array, response: Array, weights: Array) -> Array:
        """Estimate the power spectrum of the process: zero, except for a significant excess."""
        count = len(score)
        taper = tukey(count, 0.5)
        process = irfft(self._process_spectrum, self._length)[:count]
        transform = (
            rfft(taper * process, self._length) + rfft(taper * score, self._length) / response
        )
        noise = np.average(taper**2, weights=weights) / response
        energy = np.abs(transform) ** 2 / (count * noise)
        typical_energy = _RESPONSE_TOLERANCE * max(np.median(energy) / np.log(2), 1)
        energy /= typical_energy
        noise = noise * typical_energy
        level = np.ones_like(energy)
        for width in (width for width in _BAND_WIDTHS if 3 * width < len(energy)):
            degrees_of_freedom = 2 * max(1, width / _BINS_PER_SAMPLE)
            threshold = get_energy_threshold(degrees_of_freedom, len(energy) / width)
            remainder = np.where(level > 1, np.minimum(energy / level, 1), energy)
            mean = uniform_filter1d(remainder, width, mode="mirror")
            excess = np.where(mean * degrees_of_freedom > threshold, mean, 1)
            level = np.maximum(level, maximum_filter1d(excess, 3))
        return (level - 1) * noise / np.mean(taper**2)

    def fit_process(
        self,
        others: Regression,
        whitener: Whitener,
        scale: Array,
        residual: Array,
        has_flicker: bool = True,
    ) -> tuple[Array, Array]:
        """Fit ``g`` in ``residual = scale · g + ...``, as a slow and a fast part."""
        count = len(residual)
        response = self._compute_response(whitener, scale)
        previous = irfft(self._process_spectrum, self._length)[:count]
        score = scale * others.apply_precision(residual - scale * previous)
        spectrum = self._estimate_spectrum(score, response, scale**2 * whitener.diagonal)
        is_quiet = spectrum == 0
        is_quiet[: _MAX_DRIFT_CYCLES * self._length // count] = False
        is_slow = is_quiet.cumsum() == 0
        bins = np.flatnonzero(spectrum * (is_slow | has_flicker))
        ratio = spectrum[bins] * response[bins]
        # The coefficients of the active bins, scaled so that the system is nearly the identity.
        root = np.sqrt(spectrum[bins] / (1 + ratio))
        end_factor = np.where((bins == 0) | (2 * bins == self._length), np.sqrt(2), 1)

        def expand_latent(latent: Array) -> Array:
            coefficients = np.zeros_like(self._process_spectrum)
            coefficients[bins] = end_factor * root * latent.view(complex)
            return coefficients

        def project_readings(readings: Array) -> Array:
            transform = rfft(scale * others.apply_precision(readings), self._length)[bins]
            return (root * transform / end_factor).view(float)

        def apply_normal(latent: Array) -> Array:
            process = irfft(expand_latent(latent), self._length)[:count]
            return latent / (1 + ratio).repeat(2) + project_readings(scale * process)

        latent = (self._process_spectrum[bins] / (end_factor * root)).view(float)
        if len(bins):
            system = LinearOperator((len(latent), len(latent)), apply_normal, dtype=float)
            tolerance = 0.05 * np.sqrt(self._length)
            target = project_readings(residual)
            latent, _ = cg(
                system, target, latent, rtol=0, atol=tolerance, maxiter=_MAX_ITERATION_COUNT
            )
        self._process_spectrum = expand_latent(latent)
        self.fitted_fraction = min(
            float((ratio / (1 + ratio)) @ response[bins] / response.sum()), _MAX_FITTED_FRACTION
        )
        slow, fast = irfft(self._process_spectrum * [is_slow, ~is_slow], self._length)[:, :count]
        return slow, fast
