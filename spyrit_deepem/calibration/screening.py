"""One cheap pass over a batch that finds the scans which need the full model.

Each statistic is the score test of some terms, over a threshold that is lower than theirs: a false
alarm here costs only time. ``torch.export`` can trace all of it.
"""

import math

import torch
from torch import Tensor

from spyrit_deepem.acquisition.measurements import Measurements
from spyrit_deepem.calibration.evidence import compute_image_evidence, remove_flat_values
from spyrit_deepem.calibration.geometry import ScanGeometry
from spyrit_deepem.calibration.noise.choice import find_exact_rows
from spyrit_deepem.calibration.plausibility import MAX_NEGATIVITY, LinearImages, compute_roughness
from spyrit_deepem.calibration.significance import DECISIVE_LOG_EVIDENCE, get_energy_threshold
from spyrit_deepem.calibration.summary import Summary

#: Alarms are this many times as probable as false diagnostics.
_ALARM_RATE = 20.0
#: The number of consecutive groups whose mean and energy are tested together.
_WINDOW_SIZE = 16
#: The values of real images have heavy tails, which raise their thresholds by this factor.
_IMAGE_TAIL_FACTOR = 6.0
#: Flicker within this many cycles per group of the alternation of a pair cancels in the sums.
_CANCELLED_FREQUENCY = 0.1


def _get_limit(degrees_of_freedom: int = 1, trial_count: int = 1) -> float:
    return get_energy_threshold(degrees_of_freedom, trial_count / _ALARM_RATE)


def _compute_peak_power(sequences: Tensor, max_frequency: float = 0.5) -> Tensor:
    """Compute the peak of the summed periodograms of ``(B, K, n)`` sequences, over its limit."""
    bin_count = 1 + int(max_frequency * sequences.shape[2])
    spectrum = torch.view_as_real(torch.fft.rfft(sequences))[:, :, :bin_count].square()
    power = (spectrum[..., 0] + spectrum[..., 1]).sum(1).amax(1, keepdim=True)
    degrees_of_freedom = 2 * sequences.shape[1]
    energy = sequences.square().flatten(1).sum(1, keepdim=True)
    return degrees_of_freedom * power / (_get_limit(degrees_of_freedom, bin_count) * energy)


def _score_correlation(scores: Tensor, column: Tensor) -> Tensor:
    """Score the correlation of unit-variance ``scores`` with a ``column``."""
    energy = column.square().sum(1, keepdim=True)
    return (scores * column).sum(1, keepdim=True).square() / (_get_limit() * energy)


def _split_windows(values: Tensor) -> Tensor:
    window_count = values.shape[1] // _WINDOW_SIZE
    return values[:, : window_count * _WINDOW_SIZE].unflatten(1, (window_count, -1))


def _score_locally(values: Tensor, peak_factor: Tensor | float, alarm_rate: float) -> Tensor:
    """Score outliers, bursts and local offsets in ``(B, n)`` values, times their variance."""
    energy = values.square()
    window_energy, window_sums = (_split_windows(terms).sum(2) for terms in (energy, values))
    trial_count = window_sums.shape[1] / alarm_rate
    statistics = [
        energy.amax(1, keepdim=True) / (peak_factor * get_energy_threshold(1, values.shape[1] / alarm_rate)),
        window_energy.amax(1, keepdim=True) / get_energy_threshold(_WINDOW_SIZE, trial_count),
        window_sums.square().amax(1, keepdim=True) / (_WINDOW_SIZE * get_energy_threshold(1, trial_count)),
    ]
    return torch.cat(statistics, 1)


def _standardize(values: Tensor) -> Tensor:
    """Divide by the standard deviation of the median window, which faults do not inflate."""
    energy = _split_windows(values).square().mean(2)
    return values * energy.topk(1 + energy.shape[1] // 2).values[:, -1:].rsqrt()


def _score_redundancy(
    summary: Summary, geometry: ScanGeometry, detail: Tensor, checks_rig: bool
) -> list[Tensor]:
    """Score the combinations of the readings that are pure noise on an ideal rig."""
    residual = summary.residual
    count = residual.shape[1]
    # A cube has thousands of channels, each of which would cost the time of a repair.
    alarm_rate = _ALARM_RATE if checks_rig else 1
    # Few photons have a skewed distribution, as far as their sum shows it.
    std = summary.scatter.sqrt()
    skewness = (std / (geometry.group_size * summary.level.abs().to(std))).clamp_max(2)
    peak_factor = (1 + geometry.has_sums * skewness * math.sqrt(_get_limit(1, count)) / 6).square()
    trend = residual @ geometry.trend_basis.cast_like(residual) if geometry.has_sums else residual[:, :1]
    trend_limit = get_energy_threshold(trend.shape[1], 1 / alarm_rate)
    energies = [_score_locally(residual, peak_factor, alarm_rate), trend.square().sum(1, keepdim=True) / trend_limit]
    statistics = [torch.cat(energies, 1) / summary.scatter]
    if not checks_rig:
        return statistics
    scores = residual / std
    statistics += [_score_correlation(scores[:, 1:], scores[:, :-1]), _compute_peak_power(residual[:, None])]
    if not geometry.has_sums:
        return statistics
    weights = geometry.weights.cast_like(detail)
    weak_energy = (weights * detail.square()).sum(1, keepdim=True)
    groups = detail.unflatten(1, (geometry.group_count, -1)).repeat(1, geometry.repeat_count, 1)
    last_readings = groups[..., -1]
    return [
        *statistics,
        summary.scatter / (weak_energy * math.exp(math.sqrt(6 * _get_limit() / count))),
        _score_correlation(scores[:, 1:], last_readings.diff()),
        _score_correlation(scores, groups.square().sum(2)),
    ]


def _score_values(images: LinearImages, geometry: ScanGeometry, checks_rig: bool) -> list[Tensor]:
    """Score the values against the prior, where the redundant readings are blind."""
    if geometry.is_diagonal:
        variance = geometry.prior_variances.cast_like(images.detail) + images.relative_noise
        dual = images.detail / variance
        scores = dual * variance.sqrt()
    else:
        scores = dual = geometry.cache.step.system.solve_dual(images.detail, images.relative_noise)
    statistics = []
    tail_factor = 1 if geometry.is_random else _IMAGE_TAIL_FACTOR
    if not geometry.has_redundancy:
        scores = _standardize(scores)
        if not checks_rig:
            # What is large in all channels is image content, or was a fault of their mean.
            scores = scores / scores.abs().nanmean(0).clamp_min(1)
        statistics.append(_score_locally(scores, 1, _ALARM_RATE) / tail_factor)
    if checks_rig and geometry.layout == "single":
        lag_scores = dual[:, 1:] * dual.square().mean(1, keepdim=True).rsqrt()
        statistics.append(_score_correlation(lag_scores, dual[:, :-1]) / math.sqrt(tail_factor))
    if checks_rig:
        max_frequency = _CANCELLED_FREQUENCY if geometry.group_size == 2 else 0.5
        sequences = dual.unflatten(1, (geometry.group_count, -1)).mT
        # With sums, this is only the second test of a flicker, and can be less sensitive.
        statistics.append(
            _compute_peak_power(sequences, max_frequency) / (1 + 0.7 * geometry.has_sums)
        )
    return statistics


def _score_sequence(
    measurements: Measurements, images: LinearImages, geometry: ScanGeometry
) -> Tensor:
    """Score a few of the discrete hypotheses; any shift makes one of them more probable."""
    values = images.detail if geometry.is_diagonal else measurements.values
    size = geometry.values_per_group
    candidates = [values]
    for start in (size, size * (geometry.group_count // 4)):
        candidates.append(torch.cat([values[:, : start + size], values[:, start:-size]], 1))
    candidates.append(torch.cat([values[:, :size], values[:, 2 * size :], values[:, -size:]], 1))
    if geometry.has_signed_pairs:
        candidates.append(values * geometry.alternating_signs.cast_like(values))
    stacked = torch.stack(candidates, 1).flatten(0, 1)
    if not geometry.is_diagonal:
        stacked = remove_flat_values(stacked, torch.ones_like(stacked, dtype=torch.bool), geometry)[
            0
        ]
    evidence = compute_image_evidence(stacked, geometry.cache).view(len(values), -1)
    scores = (evidence[:, 1:] - evidence[:, :1]).amax(1, keepdim=True) / (DECISIVE_LOG_EVIDENCE / 2)
    if torch.compiler.is_exporting() or geometry.is_random:
        return scores
    # Many scenes have that much evidence by chance, but no smoother image.
    for row in (scores[:, 0] > 1).nonzero()[:, 0].tolist():
        roughness = compute_roughness(
            images.reconstruct_values(stacked.unflatten(0, evidence.shape)[row], row)
        )
        scores[row] = -roughness.min() / (DECISIVE_LOG_EVIDENCE / 2)
    return scores


@torch.no_grad()
def find_suspect_scans(
    summary: Summary,
    measurements: Measurements,
    geometry: ScanGeometry,
    checks_rig: bool,
    is_nonnegative: bool,
    is_as_read: bool = True,
) -> Tensor:
    """Find the ``(B,)`` scans that differ from an ideal rig's.

    Args:
        summary: Their readings.
        measurements: Their measurements, if they are ideal.
        geometry: Their structure.
        checks_rig: Whether to look for the faults that all channels of a rig share.
        is_nonnegative: Whether the images are light.
        is_as_read: Whether unequal variances mean missing readings, and not earlier corrections.
    """
    is_suspect = (summary.relative_variance != 1).any(1) & is_as_read
    if not geometry.is_testable:
        is_negative = (measurements.mean[:, 0] < 0) & (checks_rig and is_nonnegative)
        return is_negative | (is_suspect & geometry.has_sums)
    statistics = []
    detail = measurements.values
    if checks_rig or not geometry.has_redundancy:
        images = LinearImages(measurements, geometry.cache)
        detail = images.detail
        statistics += _score_values(images, geometry, checks_rig)
    if not geometry.has_redundancy and geometry.layout == "single":
        # Padding and a ceiling.
        values = summary.values
        largest = values.topk(3).values
        statistics.append(2 * (largest[:, :1] == largest[:, 2:]).to(detail))
    if not geometry.has_redundancy:
        statistics.append(2 * (summary.values[:, -4:].diff() == 0).all(1, keepdim=True).to(detail))
    if geometry.has_redundancy:
        is_exact = find_exact_rows(summary, geometry)
        redundant = torch.cat(_score_redundancy(summary, geometry, detail, checks_rig), 1)
        statistics.append(redundant.where(~is_exact, 0))
    if checks_rig:
        statistics.append(_score_sequence(measurements, images, geometry))
    if checks_rig and is_nonnegative:
        negativity = images.compute_negativity(images.contrast)[:, None] / MAX_NEGATIVITY
        statistics.append(2 * negativity)
        if geometry.has_level and geometry.dark_phase is None:
            # A constant pattern that reads too low passes for a dark level.
            has_dark_level = measurements.mean * geometry.level_exposure < 0.99 * summary.level
            statistics.append(10 * negativity * has_dark_level)
    return is_suspect | (torch.cat(statistics, 1) > 1).any(1)
