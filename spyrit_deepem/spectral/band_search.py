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
#: The candidates are compared in pairs, so their number is bounded.
_MAX_CANDIDATE_COUNT = 512
#: Of two candidates whose indicators are this correlated, refinement of the better finds both.
_MAX_CORRELATION = 0.45
#: Each end of an interval is tried at these distances from its centre, in units of its width.
_END_OFFSETS = torch.linspace(0, 1.5, 25)
#: A z-score is significant if z² exceeds twice the logarithm of the number of distinct features of
#: its width by this margin. Pure noise then gives less than one false alarm per cube.
_SIGNIFICANCE_MARGIN = 5.5
#: An interval whose residual is mostly absorbed by the subspace keeps at least this fraction of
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


def _suppress_overlaps(evidence: Tensor, intervals: Tensor, max_correlation: float) -> Tensor:
    """Select indices of ``(K, 2)`` intervals, the best first, that overlap no selected one.

    An overlap counts if the correlation between the two indicators exceeds ``max_correlation``.
    """
    order = evidence.argsort(descending=True)
    starts, stops = intervals[order].unbind(1)
    overlaps = stops.minimum(stops[:, None]) - starts.maximum(starts[:, None])
    root_widths = (stops - starts).sqrt()
    is_correlated = overlaps > max_correlation * root_widths.outer(root_widths)
    suppresses = is_correlated.triu(1).cpu().numpy()
    is_kept = np.ones(len(order), bool)
    for index, is_suppressed in enumerate(suppresses):
        if is_kept[index]:
            is_kept &= ~is_suppressed
    return order[torch.from_numpy(is_kept)]


def _accumulate_rows(values: Tensor) -> Tensor:
    """Return the sums of the first 0, 1, ..., L rows."""
    return pad(values.cumsum(0), (0, 0, 1, 0))


class _IntervalNoise:
    """The noise variance of the residual, summed over an interval of channels."""

    def __init__(self, residual: Tensor, basis: Tensor, noise_variance: float) -> None:
        variances = vector_norm(residual, dim=1, keepdim=True).square() / residual.shape[1]
        # The subspace has absorbed the noise along its basis.
        absorbed = math.sqrt(noise_variance) * basis
        variances = (variances + absorbed.square().sum(1, keepdim=True)).clamp_min(noise_variance)
        self._total_variances = _accumulate_rows(variances)[:, 0]
        self._total_absorbed = _accumulate_rows(absorbed)

    def compute_variance(self, starts: Tensor, stops: Tensor) -> Tensor:
        variance = self._total_variances[stops] - self._total_variances[starts]
        absorbed = self._total_absorbed[stops] - self._total_absorbed[starts]
        min_variance = _MIN_VARIANCE_FRACTION * variance
        return torch.maximum(variance - absorbed.square().sum(-1), min_variance)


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
        evidence, best_indices = evidence.topk(min(_MAX_CANDIDATE_COUNT, len(evidence)))
        intervals = torch.stack([starts, stops], 1)[best_indices]
        indices = _suppress_overlaps(evidence, intervals, _MAX_CORRELATION)
        return intervals[indices[: int((evidence[indices] > 0).sum()) + _EXTRA_CANDIDATE_COUNT]]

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
        """Fit a feature near each of the ``(K, 2)`` candidate intervals, and test it.

        Returns:
            The significant features that no better one overlaps, and the candidates of all
            significant features.
        """
        starts, stops = candidates.unbind(1)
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
        intervals = torch.stack([starts, stops], 1)
        indices = _suppress_overlaps(evidence, intervals, 0)
        features = Features(intervals, patches, templates, squared_scores.sqrt())
        select_rows = itemgetter(indices[evidence[indices] > 0])
        return map_records(select_rows, features), candidates[evidence > 0]
