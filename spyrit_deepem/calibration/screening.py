"""One cheap pass over a batch that finds the scans which need the full model.

Each statistic is the score test of some terms, divided by a threshold that is lower than theirs: a
false alarm here costs only time. ``torch.export`` can trace all of it.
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
from spyrit_deepem.utils.chunks import get_chunk_size, map_chunks

#: Alarms are this many times as probable as false diagnostics.
_ALARM_RATE = 20.0
#: The number of consecutive groups whose mean and energy are tested together.
_WINDOW_SIZE = 16
#: The values of real images have heavy tails, which raise their thresholds by this factor.
_IMAGE_TAIL_FACTOR = 6.0
#: Flicker within this many cycles per group of the alternation of a pair cancels in the sums.
_CANCELLED_FREQUENCY = 0.1
#: The values of pairs test only for what their sums miss, and so at this multiple of the limit.
_SECOND_TEST_FACTOR = 1.7
#: An image mean below this fraction of the level's implies a dark level.
_MIN_MEAN_FRACTION = 0.99


def _get_limit(degrees_of_freedom: int = 1, trial_count: float = 1) -> float:
    return get_energy_threshold(degrees_of_freedom, trial_count / _ALARM_RATE)


def _score_periodogram(sequences: Tensor, max_frequency: float = 0.5) -> Tensor:
    """Score the peak of the summed periodograms of ``(B, K, n)`` sequences."""
    bin_count = 1 + int(max_frequency * sequences.shape[2])
    spectrum = torch.view_as_real(torch.fft.rfft(sequences))[:, :, :bin_count].square()
    power = (spectrum[..., 0] + spectrum[..., 1]).sum(1).amax(1, keepdim=True)
    degrees_of_freedom = 2 * sequences.shape[1]
    energy = sequences.square().sum((1, 2))[:, None]
    return power / energy * (degrees_of_freedom / _get_limit(degrees_of_freedom, bin_count))


def _split_windows(values: Tensor) -> Tensor:
    window_count = values.shape[1] // _WINDOW_SIZE
    return values[:, : window_count * _WINDOW_SIZE].unflatten(1, (window_count, -1))


def _score_locally(values: Tensor, rarity: float) -> list[Tensor]:
    """Score outliers, bursts and local offsets in ``(B, n)`` values, times their variance."""
    energy = values.square()
    window_energy, window_sums = (_split_windows(terms).sum(2) for terms in (energy, values))
    trial_count = rarity * window_sums.shape[1]
    return [
        energy.amax(1, keepdim=True) / _get_limit(1, rarity * values.shape[1]),
        window_energy.amax(1, keepdim=True) / _get_limit(_WINDOW_SIZE, trial_count),
        window_sums.square().amax(1, keepdim=True) / (_WINDOW_SIZE * _get_limit(1, trial_count)),
    ]


def _score_redundancy(summary: Summary, geometry: ScanGeometry, detail: Tensor | None) -> Tensor:
    """Score the combinations of the readings that are pure noise on an ideal rig.

    Without the ``detail`` of the values, only the faults of a single channel are scored.
    """
    residual, scatter = summary.residual, summary.scatter
    count = residual.shape[1]
    # A cube has thousands of channels, and each alarm would cost the time of a repair.
    rarity = _ALARM_RATE if detail is None else 1
    energies = _score_locally(residual, rarity)
    if geometry.has_sums:
        # Few photons have a skewed distribution, as far as their sum shows it.
        skewness = (scatter.sqrt() / summary.level.abs().to(scatter)).clamp_max_(
            2 * geometry.group_size
        )
        energies[0] /= (
            1 + skewness * (math.sqrt(_get_limit(1, count)) / (6 * geometry.group_size))
        ).square()
        trend = (residual @ geometry.trend_basis.cast_like(residual)).square()
        energies.append(trend.sum(1, keepdim=True) / _get_limit(trend.shape[1], rarity))
    if detail is not None:
        energies.append(scatter * _score_periodogram(residual[:, None]))
    if detail is not None and geometry.has_sums:
        # A lag and a non-linear response make the sums depend on the values.
        groups = detail.unflatten(1, (geometry.group_count, -1)).repeat(1, geometry.repeat_count, 1)
        contrast = groups.square()
        columns = torch.stack([groups[..., -1] - groups[..., -1].roll(1, 1), contrast.sum(2)], 1)
        products = (columns @ residual[..., None])[..., 0].square()
        energies.append(products / (_get_limit() * columns.square().sum(2)))
        # Noise that the readings of a group share is not in its values.
        weak_energy = (
            contrast.flatten(1)[:, : detail.shape[1]] @ geometry.weights.cast_like(detail)[:, None]
        )
        energies.append(
            scatter.square() / (weak_energy * math.exp(math.sqrt(6 * _get_limit() / count)))
        )
    return (torch.cat(energies, 1) / scatter).masked_fill(find_exact_rows(summary, geometry), 0)


def has_ideal_sums(summary: Summary, geometry: ScanGeometry) -> bool:
    """Check whether the sums of one scan are constant, up to white noise."""
    detail = remove_flat_values(summary.values, summary.relative_variance < torch.inf, geometry)[0]
    return geometry.has_sums and not (_score_redundancy(summary, geometry, detail) > 1).any()


def _score_ties(values: Tensor) -> Tensor:
    """Score a run of equal values, which padding leaves, and equal maxima, which a ceiling does."""
    is_equal = values[:, 1:] == values[:, :-1]
    is_stuck = (is_equal[:, 2:] & is_equal[:, 1:-1] & is_equal[:, :-2]).any(1, keepdim=True)
    largest = values.topk(3).values
    return 2 * (is_stuck | (largest[:, :1] == largest[:, 2:])).to(values)


def _score_values(images: LinearImages, geometry: ScanGeometry, checks_rig: bool) -> list[Tensor]:
    """Score the values against the prior, where the redundant readings are blind."""
    detail = images.detail
    if geometry.is_diagonal:
        variance = geometry.prior_variances.cast_like(detail) + images.relative_noise
        dual = detail / variance
    else:
        dual = geometry.cache.step.system.solve_dual(detail, images.relative_noise)
    statistics = []
    tail_factor = 1 if geometry.is_random else _IMAGE_TAIL_FACTOR
    if not geometry.has_redundancy:
        scores = dual * variance.sqrt() if geometry.is_diagonal else dual
        # The median window gives the scale, because faults do not inflate it.
        energy = _split_windows(scores).square().mean(2)
        scores = scores * energy.topk(1 + energy.shape[1] // 2).values[:, -1:].rsqrt()
        if not checks_rig:
            # What is large in all channels is image content, or was a fault of their mean.
            scores = scores / scores.abs().median(0).values.clamp_min(1)
        statistics.append(torch.cat(_score_locally(scores, 1), 1) / tail_factor)
    if checks_rig and geometry.layout == "single":
        products = dual[:, 1:] * detail[:, :-1]
        limit = _get_limit() * products.square().sum(1, keepdim=True)
        statistics.append(products.sum(1, keepdim=True).relu().square() / limit)
    if checks_rig:
        is_pair = geometry.group_size == 2
        sequences = dual.unflatten(1, (geometry.group_count, -1)).mT
        score = _score_periodogram(sequences, _CANCELLED_FREQUENCY if is_pair else 0.5)
        statistics.append(score / _SECOND_TEST_FACTOR if geometry.has_sums else score)
    return statistics


def _score_sequence(
    measurements: Measurements, images: LinearImages, geometry: ScanGeometry
) -> Tensor:
    """Score a few of the discrete hypotheses; any shift makes one of them more probable."""
    values = images.detail if geometry.is_diagonal else measurements.values
    sources, signs = (table.cast_like(values) for table in geometry.trial_sequences)

    def compute_evidence(rows: slice) -> Tensor:
        candidates = (values[rows].index_select(1, sources) * signs).view(-1, values.shape[1])
        if not geometry.is_diagonal:
            is_present = torch.ones_like(candidates, dtype=torch.bool)
            candidates = remove_flat_values(candidates, is_present, geometry)[0]
        return compute_image_evidence(candidates, geometry.cache).view(
            -1, len(sources) // values.shape[1]
        )

    evidence = map_chunks(compute_evidence, len(values), get_chunk_size(len(sources), values))
    scores = (evidence.amax(1, keepdim=True) - evidence[:, :1]) / (DECISIVE_LOG_EVIDENCE / 2)
    if torch.compiler.is_exporting() or geometry.is_random:
        return scores
    # Many scenes have that much evidence by chance, but no smoother image.
    for row in (scores[:, 0] > 1).nonzero()[:, 0].tolist():
        candidates = (values[row, sources] * signs).view(-1, values.shape[1])
        best = candidates[[0, int(evidence[row].argmax())]]
        scores[row] = -compute_roughness(images.reconstruct_values(best, row))[1] / (
            DECISIVE_LOG_EVIDENCE / 2
        )
    return scores


def _score_negativity(summary: Summary, images: LinearImages, geometry: ScanGeometry) -> Tensor:
    """Score negative light, at half of the limit of the last check."""
    scores = images.measure_negativity()[:, None] * (2 / MAX_NEGATIVITY)
    if geometry.has_level and geometry.dark_phase is None:
        # A constant pattern that reads too low passes for a dark level, and is less evident.
        has_dark_level = images.mean * geometry.level_exposure < _MIN_MEAN_FRACTION * summary.level
        scores = scores.where(~has_dark_level, 5 * scores)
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
    is_incomplete = (summary.relative_variance != 1).any(1) & is_as_read
    if not geometry.is_testable:
        is_negative = (measurements.mean[:, 0] < 0) & (checks_rig and is_nonnegative)
        return is_negative | (is_incomplete & geometry.has_sums)
    statistics = []
    if checks_rig or not geometry.has_redundancy:
        images = LinearImages(measurements, geometry.cache)
        statistics += _score_values(images, geometry, checks_rig)
    if geometry.has_redundancy:
        statistics.append(
            _score_redundancy(summary, geometry, images.detail if checks_rig else None)
        )
    elif is_as_read:
        statistics.append(_score_ties(summary.values).to(measurements.values))
    if checks_rig:
        statistics.append(_score_sequence(measurements, images, geometry))
    if checks_rig and is_nonnegative:
        statistics.append(_score_negativity(summary, images, geometry))
    # The square of a huge reading overflows.
    is_incomplete |= ~(summary.scatter[:, 0] + measurements.mean_variance[:, 0]).isfinite()
    return is_incomplete | (torch.cat(statistics, 1) > 1).any(1)
