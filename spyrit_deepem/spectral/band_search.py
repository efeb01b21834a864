"""The search for local features that a spectral subspace has left in its residual.

A feature is a patch of the image in an interval of channels, such as a faint emission band. A
coarse search over all sizes and offsets proposes candidates. Each is then refined, first in the
image and then in the spectrum, and tested against the noise.
"""

import math
from dataclasses import dataclass
from operator import itemgetter

import numpy as np
import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn.functional import normalize, one_hot, pad

from spyrit_deepem.solvers.cache import OperatorCache
from spyrit_deepem.spectral.decomposition import Decomposition
from spyrit_deepem.spectral.patches import (
    build_coarse_filters,
    build_fine_filters,
    remove_direction,
)
from spyrit_deepem.utils.chunks import map_records

#: This many more candidates are refined, since the coarse search misses up to half of a z-score.
_EXTRA_CANDIDATE_COUNT = 16
#: This bounds the time for a cube that the subspace explains badly.
_MAX_CANDIDATE_COUNT = 1024
#: Two candidates whose indicators are more correlated usually show one feature, so a round refines
#: only the first. Neighbours of one width have a correlation of 0.5.
_MAX_CORRELATION = 0.45
#: Each end of an interval is tried at these distances from its centre, in units of its width.
_END_OFFSETS = torch.linspace(0, 1.5, 25)
#: A z-score is significant if z² exceeds twice the logarithm of the number of distinct features of
#: its width by this margin. Pure noise then gives less than one false alarm per cube.
_SIGNIFICANCE_MARGIN = 5.5
#: An interval whose residual is mostly fitted by the subspace keeps at least this fraction of
#: the noise of its channels, so that round-off is not amplified.
_MIN_VARIANCE_FRACTION = 0.1


@dataclass(frozen=True)
class Features:
    """K significant patches in disjoint intervals of channels, the best first.

    Attributes:
        intervals: ``(K, 2)``: the start and the stop of each interval.
        patches: ``(K, *shape)``: the indicator images of the patches.
        templates: ``(K, M)``: the whitened measurements of the patches, of unit norm.
        scores: ``(K,)``: the magnitudes of the z-scores.
    """

    intervals: Tensor
    patches: Tensor
    templates: Tensor
    scores: Tensor


def _suppress_overlaps(intervals: Tensor, max_correlation: float) -> Tensor:
    """Return the mask of a greedy selection from ``(K, 2)`` intervals, in their order.

    The indicators of two selected intervals have a correlation of at most ``max_correlation``.
    """
    starts, stops = intervals.cpu().numpy().T
    root_widths = np.sqrt(stops - starts)
    is_kept = np.ones(len(intervals), bool)
    for index in range(len(intervals)):
        if is_kept[index]:
            overlaps = np.minimum(stops, stops[index]) - np.maximum(starts, starts[index])
            is_distinct = overlaps <= max_correlation * root_widths * root_widths[index]
            is_kept[index + 1 :] &= is_distinct[index + 1 :]
    return torch.from_numpy(is_kept).to(intervals.device)


def _accumulate_rows(values: Tensor) -> Tensor:
    """Return the sums of the first 0, 1, ..., L rows."""
    return pad(values.cumsum(0), (0, 0, 1, 0))


class _IntervalNoise:
    """The noise variance of the residual, summed over an interval of channels."""

    def __init__(self, residual: Tensor, basis: Tensor, noise_variance: float) -> None:
        variances = vector_norm(residual, dim=1, keepdim=True).square() / residual.shape[1]
        # The subspace has fitted the noise along its basis.
        fitted_noise = math.sqrt(noise_variance) * basis
        variances = variances + fitted_noise.square().sum(1, keepdim=True)
        self._total_variances = _accumulate_rows(variances.clamp_min(noise_variance))[:, 0]
        self._total_fitted_noise = _accumulate_rows(fitted_noise)

    def compute_variance(self, starts: Tensor, stops: Tensor) -> Tensor:
        variance = self._total_variances[stops] - self._total_variances[starts]
        fitted_noise = self._total_fitted_noise[stops] - self._total_fitted_noise[starts]
        min_variance = _MIN_VARIANCE_FRACTION * variance
        return torch.maximum(variance - fitted_noise.square().sum(-1), min_variance)


class FeatureSearch:
    """A search of the residual in its current state.

    Args:
        decomposition: The cube.
        basis: ``(L, r)``: its spectra, with zeros for the channels that are not in the subspace.
        cache: The operator.
    """

    def __init__(self, decomposition: Decomposition, basis: Tensor, cache: OperatorCache) -> None:
        self._residual = decomposition.residual
        self._noise = _IntervalNoise(self._residual, basis, decomposition.independent_variance)
        self._pattern_weights = decomposition.cube.pattern_weights
        self._operator = cache.operator
        self._coarse_filters = cache.get_or_build(build_coarse_filters)
        self._fine_filters = cache.get_or_build(build_fine_filters)

    def _compute_evidence(self, squared_scores: Tensor, widths: Tensor) -> Tensor:
        """Return the excess of squared z-scores over their threshold."""
        trial_counts = self._coarse_filters.count * len(self._residual) / widths
        return squared_scores - 2 * trial_counts.log() - _SIGNIFICANCE_MARGIN

    def propose_intervals(self) -> Tensor:
        """Search the intervals of widths 1, 2, 4, ... that overlap by half.

        Returns:
            ``(K, 2)``: the start and the stop of each candidate, the best first.
        """
        sums = self._coarse_filters.compute_scores(self._residual)
        starts = torch.arange(len(sums), device=sums.device)
        width = 1
        levels = []
        while len(sums):
            peaks = torch.maximum(sums.amax(1), -sums.amin(1))
            levels.append((peaks, starts, starts + width))
            if width > 1:
                sums = sums[::2]
                starts = starts[::2]
            sums = sums[:-1] + sums[1:]
            starts = starts[:-1]
            width *= 2
        peaks, starts, stops = map(torch.cat, zip(*levels, strict=True))
        squared_scores = peaks.square() / self._noise.compute_variance(starts, stops)
        evidence = self._compute_evidence(squared_scores, stops - starts)
        count = min(int((evidence > 0).sum()) + _EXTRA_CANDIDATE_COUNT, _MAX_CANDIDATE_COUNT)
        return torch.stack([starts, stops], 1)[evidence.topk(min(count, len(evidence))).indices]

    def _sum_intervals(self, starts: Tensor, stops: Tensor) -> Tensor:
        # Most intervals are narrow, so this reads a small part of the residual.
        intervals = zip(starts.tolist(), stops.tolist(), strict=True)
        return torch.stack([self._residual[start:stop].sum(0) for start, stop in intervals])

    def _fit_patches(self, sums: Tensor) -> Tensor:
        """Return the indicator image of the patch that best matches each row of ``sums``."""
        indices = self._fine_filters.compute_scores(sums).abs().argmax(1)
        return self._fine_filters.cover_patches(one_hot(indices, self._fine_filters.count)).to(sums)

    def _build_templates(self, patches: Tensor) -> Tensor:
        """Return the whitened measurements of patches, without their mean and of unit norm."""
        templates = self._operator.measure(patches) * self._pattern_weights
        flat_response = self._operator.get_flat_response(templates) * self._pattern_weights
        return normalize(remove_direction(templates, flat_response))

    def _fit_intervals(
        self, templates: Tensor, starts: Tensor, stops: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Move the ends of each interval to maximise the z-score of its template."""
        channel_count = len(self._residual)
        centers = ((starts + stops) // 2)[:, None]
        offsets = ((stops - starts)[:, None] * _END_OFFSETS.to(starts.device)).round().long()
        starts = (centers - offsets).clamp_min(0)
        stops = (centers + 1 + offsets).clamp_max(channel_count)
        totals = _accumulate_rows(self._residual @ templates.T).T
        sums = totals.gather(1, stops)[:, None] - totals.gather(1, starts)[:, :, None]
        variances = self._noise.compute_variance(starts[:, :, None], stops[:, None])
        best_indices = (sums.square() / variances).flatten(1).argmax(1, keepdim=True)
        starts = starts.gather(1, best_indices // len(_END_OFFSETS))
        stops = stops.gather(1, best_indices % len(_END_OFFSETS))
        return starts[:, 0], stops[:, 0]

    def refine_candidates(self, candidates: Tensor) -> tuple[Features, Tensor]:
        """Fit a feature near each distinct one of the ``(K, 2)`` candidate intervals, and test it.

        Returns:
            The best disjoint features that are significant, and the candidates for the next round.
        """
        is_tested = _suppress_overlaps(candidates, _MAX_CORRELATION)
        starts, stops = candidates[is_tested].unbind(1)
        patches = self._fit_patches(self._sum_intervals(starts, stops))
        templates = self._build_templates(patches)
        starts, stops = self._fit_intervals(templates, starts, stops)
        sums = self._sum_intervals(starts, stops)
        energies = (sums * templates).sum(1).square()
        # The noise of neighbouring channels can be correlated, so it is measured in the sums too.
        measured_variances = (sums.square().sum(1) - energies) / sums.shape[1]
        variances = torch.maximum(measured_variances, self._noise.compute_variance(starts, stops))
        squared_scores = energies / variances
        evidence = self._compute_evidence(squared_scores, stops - starts)
        indices = evidence.topk(int((evidence > 0).sum())).indices
        intervals = torch.stack([starts, stops], 1)
        is_disjoint = _suppress_overlaps(intervals[indices], 0)
        features = Features(intervals, patches, templates, squared_scores.sqrt())
        confirmed = candidates[is_tested][indices]
        # The interval of a returned feature may hold another patch, so it is tested again.
        remaining = [confirmed[~is_disjoint], candidates[~is_tested], confirmed[is_disjoint]]
        return map_records(itemgetter(indices[is_disjoint]), features), torch.cat(remaining)
