"""Recovery of the pattern clock from a trace, as a modem recovers its symbol clock.

A rig with dark gaps between its patterns has a spectral line at the pattern rate. Without gaps,
the squared differences have that line (Oerder and Meyr, IEEE Trans. Commun. 36, 605, 1988).
Positions are in samples, and sample ``i`` covers ``[i, i + 1)``.
"""

import math
from itertools import chain
from typing import NamedTuple

import numpy as np
from scipy import fft, ndimage, optimize

from spyrit_deepem.io.arrays import Array

#: The probability that noise alone gives a line anywhere in the searched band.
_FALSE_ALARM_PROBABILITY = 1e-4
#: The maximum relative error of a nominal period.
_MAX_RATE_ERROR = 0.02
#: The samples that are processed at once, which bounds the temporary memory.
CHUNK_LENGTH = 2**20
#: The periods in one block. Each block is normalised, so that a few large steps do not dominate.
_BLOCK_PERIOD_COUNT = 4
#: The values over which the level of a spectrum or of a signal is estimated.
_LEVEL_WINDOW = 128
#: The search for a period continues on the means of this many samples, which have less noise.
_SCALE_FACTOR = 4
#: The samples on each side of a step, for the periods that one scale covers.
_EDGE_WIDTHS = (1, 2, 4)
#: The harmonics of a sharp step are about equally strong; the fundamental has this relative power.
_MIN_FUNDAMENTAL_POWER = 0.5


class Clock(NamedTuple):
    """The windows ``start + k·period``; if ``is_pulsed``, each has a pulse at its centre."""

    start: float
    period: float
    is_pulsed: bool


def decimate_samples(samples: Array, factor: int) -> Array:
    """Average each ``factor`` consecutive rows as float32; without a copy for a factor of 1."""
    blocks = samples[: len(samples) // factor * factor].reshape(-1, factor, *samples.shape[1:])
    return samples if factor == 1 else blocks.mean(1, np.float32)


def _compute_edge_energy(signal: Array, width: int) -> Array:
    """Square the difference between the sums of ``width`` samples before and from each one."""
    sums = np.pad(signal, (width + 1, width - 1), "edge").cumsum()
    return (sums[2 * width :] - 2 * sums[width:-width] + sums[: -2 * width]) ** 2


def _find_strongest_period(signal: Array) -> list[float]:
    """Return the period of the strongest significant spectral line, if there is one."""
    power = np.abs(fft.rfft(signal - signal.mean(), 2 * len(signal))) ** 2
    bands = power[: len(power) // _LEVEL_WINDOW * _LEVEL_WINDOW].reshape(-1, _LEVEL_WINDOW)
    noise = np.median(bands, 1, keepdims=True) / math.log(2)
    # About one false line passes; the caller tests every period.
    is_line = bands > math.log(bands.size) * noise
    # A scan has many periods.
    is_line[0] = False
    lines = (bands * is_line).ravel()
    is_strong = lines > _MIN_FUNDAMENTAL_POWER * lines.max()
    return [2 * len(signal) / int(is_strong.argmax())] if is_line.any() else []


def list_periods(samples: Array) -> list[float]:
    """List approximate periods of the trace ``(n,)``, among which is that of its patterns."""
    periods: list[float] = []
    scale = 1
    while len(samples) > 2 * _LEVEL_WINDOW:
        signal = np.nan_to_num(samples[:CHUNK_LENGTH].astype(np.float64))
        features = [signal]
        for width in _EDGE_WIDTHS:
            energy = _compute_edge_energy(signal, width)
            level = ndimage.uniform_filter1d(energy, _LEVEL_WINDOW)
            features.append(energy / np.maximum(level, 1e-12 * level.max() + np.finfo(float).tiny))
        for period in chain.from_iterable(map(_find_strongest_period, features)):
            if not np.isclose(scale * period, periods, _MAX_RATE_ERROR / 2).any():
                periods.append(scale * period)
        samples = decimate_samples(samples, _SCALE_FACTOR)
        scale *= _SCALE_FACTOR
    return periods


def _demodulate_blocks(samples: Array, period: float, block_length: int) -> Array:
    """Compute ``(2, blocks)``: the line's complex amplitude in the trace and in its edge energy."""
    carrier = np.exp(-2j * np.pi * np.arange(block_length) / period)
    samples = samples[: len(samples) // block_length * block_length]
    chunk_length = CHUNK_LENGTH // block_length * block_length
    amplitudes = []
    for start in range(0, len(samples), chunk_length):
        signal = np.nan_to_num(samples[start : start + chunk_length].astype(np.float64))
        energy = _compute_edge_energy(signal, round(period / 2))
        blocks = np.stack([signal, energy]).reshape(2, -1, block_length)
        blocks -= blocks.mean(-1, keepdims=True)
        norms = np.linalg.norm(blocks, axis=-1) + np.finfo(float).tiny
        amplitudes.append((blocks @ carrier.real + 1j * (blocks @ carrier.imag)) / norms)
    block_starts = np.arange(0, len(samples), block_length)
    return np.hstack(amplitudes) * np.exp(-2j * np.pi * block_starts / period)


def _fit_line(amplitudes: Array, period: float, block_length: int) -> tuple[float, float, float]:
    """Return a line's Rayleigh statistic (0 if insignificant), one maximum, and its period."""
    times = (np.arange(len(amplitudes)) + 0.5) * block_length

    def compute_amplitude(rate_error: float) -> complex:
        return complex(amplitudes @ np.exp(-2j * np.pi * rate_error * times))

    length = fft.next_fast_len(4 * len(amplitudes))
    resolution = 1 / (length * block_length)
    max_bin = int(_MAX_RATE_ERROR / (period * resolution))
    bins = np.arange(-max_bin, max_bin + 1)
    peak = bins[np.abs(fft.fft(amplitudes.astype(np.complex64), length)[bins]).argmax()]
    offset = optimize.fminbound(
        lambda step: -abs(compute_amplitude((peak + step) * resolution)), -1, 1, xtol=1e-3
    )
    rate_error = (peak + offset) * resolution
    # Rayleigh's statistic has an exponential distribution for noise.
    energy = np.vdot(amplitudes, amplitudes).real + np.finfo(float).tiny
    statistic = abs(compute_amplitude(rate_error)) ** 2 / energy
    if statistic < math.log(len(bins) / _FALSE_ALARM_PROBABILITY):
        return 0, 0, period
    fitted_period = 1 / (1 / period + rate_error)
    # A synchronised card has a whole period. Three standard errors of the drift are 1.2 periods
    # over the root of the ratio of the line's power to the noise.
    noise_ratio = max(0, 1 / statistic - 1 / len(amplitudes))
    drift = abs(fitted_period - round(fitted_period)) * times[-1] / period
    if drift < 0.5 + 1.2 * period * math.sqrt(noise_ratio):
        fitted_period = round(fitted_period)
    phase = np.angle(compute_amplitude(1 / fitted_period - 1 / period))
    return statistic, float(-phase * fitted_period / (2 * np.pi)), fitted_period


def fit_clocks(samples: Array, period: float) -> list[Clock]:
    """List the clocks that the trace ``(n,)`` may have, for a nominal period of at least 2.

    Pulses may be positive or negative. Without a significant line, the list is empty.
    """
    block_length = round(_BLOCK_PERIOD_COUNT * period)
    if len(samples) < block_length:
        return []
    amplitudes = _demodulate_blocks(samples, period, block_length)
    pulses, edges = (_fit_line(row, period, block_length) for row in amplitudes)
    # Repeats of a scan put weak lines everywhere, so a significant one need not be the clock.
    is_pulsed = pulses[0] > edges[0] / 2
    statistic, index, period = pulses if is_pulsed else edges
    starts = (index + 0.5 + period / 2, index + 0.5) if is_pulsed else (index,)
    return [Clock(start, period, is_pulsed) for start in starts if statistic > 0]
