r"""Traces: many samples per pattern, which are integrated to one reading each.

The samples of pattern :math:`k` are :math:`x_k = y_k s + y_{k-1} t + n_k`: a pulse shape times the
reading, the tail of the previous pattern, and noise. The weights :math:`w \propto N^{-1} s` give
the minimum-variance estimate of :math:`y_k`, where :math:`N` is the covariance of the other terms.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from spyrit_deepem.calibration.evidence import DECISIVE_LOG_EVIDENCE, compute_log_evidence
from spyrit_deepem.io.arrays import Array, pad_with_nan
from spyrit_deepem.io.scans.clock import (
    CHUNK_LENGTH,
    Clock,
    decimate_samples,
    fit_clocks,
    list_periods,
)
from spyrit_deepem.io.scans.constant_pattern import MIN_MEASUREMENT_COUNT, has_constant_pattern
from spyrit_deepem.io.scans.options import PatternSequence

#: A longer period is averaged down to between this and twice as many samples.
_MIN_WINDOW_LENGTH = 32
#: The leading windows from which the weights, and the choice of the clock, are estimated.
_MAX_FITTED_WINDOW_COUNT = 2**17
#: The leading readings on which a start and a clock are tested.
_MAX_TESTED_READING_COUNT = 1024
#: The leading counts that are checked for oversampling.
_MAX_CHECKED_SAMPLE_COUNT = 2**22
#: A multiple of the usual group sizes, at which a noisy trace shows its steps.
_LONG_LAG = 12
#: The growth of the mean difference with the lag, above which counts may be a trace.
_MIN_LAG_RATIO = 1.02
#: The neighbouring readings whose variation classifies a pattern as weak.
_NEIGHBOR_COUNT = 16
#: The diagonal loading of the noise covariance, in standard errors.
_SHRINKAGE = 5
#: The limit of a window's leverage in its leave-one-out error.
_MAX_LEVERAGE = 0.99
#: The first reading without a pair is at least this far from the median, relative to darkness.
_MIN_FLUX_FRACTION = 0.75
#: An idle level differs from the median reading by this many median absolute deviations.
_MIN_IDLE_DISTANCE = 6


class _WindowFit(NamedTuple):
    """A clock with its score, its weights, and the index of the scan's first window."""

    score: tuple[bool, float]
    clock: Clock
    weights: Array
    start: int


def _locate_first_window(clock: Clock) -> float:
    """Return the start, in samples, of the first window whose centre is in the trace."""
    start = (clock.start + clock.period / 2) % clock.period - clock.period / 2
    # A whole period requires no interpolation.
    return round(start) if int(clock.period) == clock.period else start


def _cut_windows(samples: Array, clock: Clock, first: int, stop: int) -> Array:
    """Interpolate ``(windows, samples, C)``, for the windows whose centre is in the trace."""
    length = int(clock.period)
    start = _locate_first_window(clock)
    stop = min(stop, math.ceil((len(samples) - start) / clock.period - 0.5))
    offsets = (np.arange(length) + 0.5) * clock.period / length - 0.5
    positions = start + clock.period * np.arange(first, stop)[:, None] + offsets
    positions = positions.clip(0, len(samples) - 1)
    indices = positions.astype(int)
    fractions = (positions - indices)[..., None]
    return samples[indices] * (1 - fractions) + samples[np.ceil(positions).astype(int)] * fractions


def _fit_weights(windows: Array, is_pulsed: bool) -> Array:
    """Estimate the weights from ``(windows, samples)``, so that a reading is its pulse's height."""
    length = windows.shape[1]
    windows = windows[np.isfinite(windows).all(1)]
    # The first estimate uses the part of the window in which a detector has settled.
    weights = np.interp((np.arange(length) + 0.5) / length, [0.2, 0.45, 0.75, 0.9], [0, 1, 1, 0])
    if len(windows) < _NEIGHBOR_COUNT or not np.ptp(windows, 0).any():
        return weights / weights.sum()
    profile = windows.mean(0)
    if is_pulsed:
        pulse = profile - profile[0]
        weights *= pulse
        # A short pulse leaves enough dark samples to subtract the baseline from the start.
        weights -= weights.mean() * (np.abs(pulse).mean() < np.abs(pulse).max() / 3)
    windows = windows - profile
    readings = windows @ weights
    # Least squares is dominated by the strongest patterns, in which the noise is negligible.
    regressors = np.stack([readings[1:-1], readings[:-2], readings[2:]], 1)
    inverse = np.linalg.pinv(regressors)
    responses = inverse @ windows[1:-1]
    # Differences have the noise of the windows, but neither their drift nor the idle level.
    differences = (windows[2:] - windows[:-2]) / math.sqrt(2)
    variation = ndimage.uniform_filter1d((differences @ weights) ** 2, _NEIGHBOR_COUNT)
    is_weak = variation <= np.median(variation)
    covariance = differences[is_weak].T @ differences[is_weak] / is_weak.sum()
    # The diagonal is loaded with three errors: of the sample covariance; of the pulse shape, which
    # lets the weights cancel the signal; and of the samples on a strong pattern's edges.
    leverages = (regressors * inverse.T).sum(1, keepdims=True).clip(max=_MAX_LEVERAGE)
    errors = ((windows[1:-1] - regressors @ responses) / (1 - leverages)) ** 2
    eigenvalues = np.abs(np.linalg.eigvalsh(covariance))
    sampling_error = math.sqrt(np.median(eigenvalues) * eigenvalues.max() / is_weak.sum())
    shape_error = np.sqrt(inverse[0] ** 2 @ errors) * np.abs(responses[0]).max()
    # The outer samples are interpolated across a step, whose error does not average out.
    shape_error[[0, -1]] *= _SHRINKAGE
    loading = _SHRINKAGE * (sampling_error + shape_error * (weights @ covariance @ weights))
    loading += (errors.mean(0) - errors[is_weak].mean(0)).clip(0)
    covariance += np.diag(loading + 1e-12 * windows.var())
    covariance += readings.var() * responses[1:].T @ responses[1:]
    weights = np.linalg.solve(covariance, responses[0])
    response = responses.sum(0) if is_pulsed else np.ones(length)
    return weights * response[np.abs(response).argmax()] / (weights @ response)


def _count_tested_readings(sequence: PatternSequence) -> int:
    """Return the number of leading readings that are tested; a prefix of blocks has no pairs."""
    limit = sequence.pass_length if sequence.layout == "blocks" else _MAX_TESTED_READING_COUNT
    return min(limit, sequence.pass_length)


def compute_leading_evidence(rows: Sequence[Array], sequence: PatternSequence) -> Array:
    """Compute the log evidence of equally many leading readings of each row."""
    length = min(_count_tested_readings(sequence), *map(len, rows))
    if length < MIN_MEASUREMENT_COUNT * sequence.group_size:
        return np.zeros(len(rows))
    sequence = sequence.select_prefix(length)
    length = min(length, sequence.pass_length)
    counts = pad_with_nan(np.stack([row[:length] for row in rows]), sequence.pass_length)
    return compute_log_evidence(counts, sequence.patterns, sequence.layout)


def _score_readings(readings: Array, sequence: PatternSequence) -> tuple[bool, float]:
    """Return whether ``(n,)`` readings start with the constant pattern, and their log evidence.

    The evidence is relative to a permutation of neighbours, which keeps any drift. Unlike the
    density itself, that ratio is comparable between different sets of numbers.
    """
    readings = readings[: _count_tested_readings(sequence)]
    jitter = np.random.default_rng(0).uniform(0, _NEIGHBOR_COUNT, len(readings))
    permuted = readings[np.argsort(np.arange(len(readings)) + jitter)]
    evidence = float(np.diff(compute_leading_evidence([permuted, readings], sequence))[0])
    if evidence < DECISIVE_LOG_EVIDENCE or sequence.patterns.dc_index is None:
        return False, evidence
    prefix = sequence.select_prefix(len(readings))
    counts = readings[: prefix.pass_length]
    return has_constant_pattern(counts, prefix.patterns, prefix.layout), evidence


def _find_stop(readings: Array, sequence: PatternSequence) -> int:
    """Return the length of ``(n,)`` readings without an idle end or an incomplete last repeat."""
    leading_readings = readings[: _count_tested_readings(sequence)]
    level = np.nanmedian(leading_readings)
    distance = abs(readings[-1] - level)
    stop = len(readings)
    if distance > _MIN_IDLE_DISTANCE * np.nanmedian(np.abs(leading_readings - level)):
        stop -= int(np.argmax(np.abs(readings[::-1] - readings[-1]) > distance / 2))
    return stop - stop % sequence.pass_length if stop > sequence.pass_length else stop


def _find_start(readings: Array, sequence: PatternSequence) -> int:
    """Return the index of the first of ``(n,)`` readings that follows the idle time."""
    if len(readings) == sequence.pass_length and sequence.is_complete:
        return 0
    distances = np.abs(readings - readings[0])
    # If the display idles in white, the first reading looks idle too.
    departure = int(np.argmin(distances < distances.max() / 3))
    starts = sorted({max(0, departure - 1), departure})
    starts_with_flux = sequence.patterns.dc_index == 0
    if starts_with_flux and not sequence.is_paired:
        first, second = np.abs(readings[[0, departure]] - np.median(readings[departure:]))
        return departure if second > _MIN_FLUX_FRACTION * first else 0
    # Readings that are mostly idle vary so little that they would have the highest density.
    if not starts_with_flux and departure < _count_tested_readings(sequence) // 2:
        starts.insert(0, 0)
    evidence = compute_leading_evidence([readings[start:] for start in starts], sequence)
    return starts[np.argmax(evidence > evidence.max() - DECISIVE_LOG_EVIDENCE)]


def _decimate_trace(samples: Array, period: float) -> tuple[Array, float]:
    """Shorten a long period by averaging, and return the new samples and period."""
    factor = max(1, int(period // _MIN_WINDOW_LENGTH))
    # A divisor keeps a whole period whole.
    factor = next((f for f in range(factor, factor // 2, -1) if period % f == 0), factor)
    return decimate_samples(samples, factor), period / factor


def _fit_windows(samples: Array, clock: Clock, sequence: PatternSequence) -> _WindowFit:
    """Fit the weights and the start for one clock, on the leading windows of the first channel."""
    windows = _cut_windows(samples[:, :1], clock, 0, _MAX_FITTED_WINDOW_COUNT)[..., 0]
    weights = _fit_weights(windows, clock.is_pulsed)
    readings = windows @ weights
    # A saturated reading is NaN, and most likely that of the constant pattern.
    readings = np.nan_to_num(readings, nan=np.nan_to_num(np.fmax.reduce(readings)))
    start = _find_start(readings, sequence)
    readings = readings[start : start + _find_stop(readings[start:], sequence)]
    return _WindowFit(_score_readings(readings, sequence), clock, weights, start)


def _choose_period(samples: Array, sequence: PatternSequence) -> tuple[bool, float, float]:
    """Return the score of the best spectral line of ``(n,)`` samples, and its period."""
    results = [(False, 0.0, 0.0)]
    for period in list_periods(samples):
        length = max(CHUNK_LENGTH, round(2 * _MAX_TESTED_READING_COUNT * period))
        excerpt, short_period = _decimate_trace(samples[:length, None], period)
        for clock in fit_clocks(excerpt[:, 0], short_period):
            results.append((*_fit_windows(excerpt, clock, sequence).score, period))
    return max(results)


def integrate_trace(
    samples: Array, period: float | str, sequence: PatternSequence
) -> tuple[Array, tuple[float, float] | None]:
    """Convert a trace to one reading per displayed pattern.

    Args:
        samples: ``(n, C)``, its transpose, or one row or column of ``period`` samples per pattern.
            The clock and the weights are those of the first channel.
        period: The nominal number of samples per pattern, or ``"auto"``.
        sequence: The displayed patterns.

    Returns:
        The readings ``(T, C)``, without the idle time before and after the scan, and the fitted
        samples per pattern with the first sample of the scan; None for a ``period`` of 1.

    Raises:
        ValueError: If ``period`` is invalid, or is ``"auto"`` for a trace without a clock.
    """
    if period == 1:
        return samples, None
    if len(samples) < samples.shape[1] and period != samples.shape[1]:
        samples = samples.T
    samples = samples.reshape(-1, 1) if period == samples.shape[1] else samples
    if period == "auto":
        _, evidence, period = _choose_period(samples[:, 0], sequence)
        if evidence < DECISIVE_LOG_EVIDENCE:
            raise ValueError(
                f"found no pattern clock in {len(samples)} samples; specify samples_per_pattern "
                "(--samples-per-pattern) as a number, and check order (--order) and dtype (--dtype)"
            )
    if isinstance(period, str) or not 2 <= period <= len(samples):
        raise ValueError(
            "samples_per_pattern (--samples-per-pattern) must be 'auto', 1, or from 2 to the "
            f"{len(samples)} samples of the trace; got {period!r}"
        )
    samples, short_period = _decimate_trace(samples, period)
    # A trace that shows no clock is assumed to be triggered.
    clocks = fit_clocks(samples[:, 0], short_period) or [Clock(0, short_period, is_pulsed=False)]
    fits = [_fit_windows(samples, clock, sequence) for clock in clocks]
    _, clock, weights, start = max(fits, key=lambda fit: fit.score)
    step = max(1, CHUNK_LENGTH // (len(weights) * samples.shape[1]))
    firsts = range(start, math.ceil(len(samples) / clock.period) + 1, step)
    readings = np.vstack([weights @ _cut_windows(samples, clock, i, i + step) for i in firsts])
    factor = period / short_period
    first_sample = max(0, _locate_first_window(clock) + start * clock.period)
    trace_clock = (float(factor * clock.period), float(factor * first_sample))
    return readings[: _find_stop(readings[:, 0], sequence)], trace_clock


def reject_oversampling(counts: Array, sequence: PatternSequence) -> None:
    """Raise ``ValueError`` if ``(..., R·T)`` counts show their patterns only once integrated."""
    patterns, samples = sequence.patterns, counts[..., :_MAX_CHECKED_SAMPLE_COUNT]
    if counts.ndim > 1 or patterns.dc_index is None or np.isnan(counts[0]):
        return
    if has_constant_pattern(counts[: sequence.pass_length], patterns, sequence.layout):
        return
    # Adjacent samples of a trace are more alike than distant ones; adjacent readings are not.
    samples = samples.astype(np.float32)
    lags = (1, max(2, sequence.group_size), _LONG_LAG)
    near, *far = (np.nansum(np.abs(samples[lag:] - samples[:-lag])) for lag in lags)
    if max(far) <= _MIN_LAG_RATIO * near:
        return
    is_trace, _, period = _choose_period(samples, sequence)
    if is_trace:
        raise ValueError(
            f"the counts are a trace with about {period:.4g} samples per pattern; specify "
            "samples_per_pattern (--samples-per-pattern) as that number or 'auto', or else as 1"
        )
