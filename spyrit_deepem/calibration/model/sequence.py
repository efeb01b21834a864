"""Discrete hypotheses: which reading belongs to which pattern, and with which sign."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from spyrit_deepem.calibration.diagnostics import Diagnostic, build_diagnostic
from spyrit_deepem.calibration.evidence import (
    compute_image_evidence,
    extract_detail,
)
from spyrit_deepem.calibration.geometry import Array, ScanGeometry
from spyrit_deepem.calibration.model.covariance import TINY
from spyrit_deepem.calibration.model.spectrum import compute_median
from spyrit_deepem.calibration.significance import DECISIVE_LOG_EVIDENCE, get_energy_threshold
from spyrit_deepem.utils.chunks import get_chunk_size, map_chunks

Indices = NDArray[np.int64]
#: The number of indices that each round of a search tries.
_SEARCH_SIZE = 12
#: Up to this many groups are lost or inserted at one index.
_MAX_SHIFT = 2
#: A shift that leaves fewer groups after it has too little evidence.
_MIN_SHIFTED_GROUP_COUNT = 8
#: Changes of the sums below this fraction of their mean are round-off.
_MIN_RELATIVE_CHANGE = 1e-6


@dataclass(frozen=True)
class Sequence:
    """The assignment of T recorded readings to the displayed patterns.

    Attributes:
        sources: ``(T,)``: the index of the recorded reading of each pattern; -1 if it has none.
        signs: ``(T,)``: the factor on that reading.
        diagnostics: The faults that this assignment corrects.
    """

    sources: Indices
    signs: Array
    diagnostics: tuple[Diagnostic, ...] = ()

    @classmethod
    def from_sources(cls, sources: Indices, *diagnostics: Diagnostic) -> "Sequence":
        """Create an assignment that keeps the signs."""
        return cls(sources, np.ones(len(sources)), diagnostics)

    def reorder_readings(self, readings: Array) -> Array:
        """Arrange ``(..., T)`` recorded readings; a pattern without one gets NaN."""
        return np.where(self.sources < 0, np.nan, self.signs * readings[..., self.sources])

    def append_sequence(self, later: "Sequence") -> "Sequence":
        """Return the assignment that applies this one, and then ``later``."""
        sources = np.where(later.sources < 0, -1, self.sources[later.sources])
        signs = later.signs * self.signs[later.sources]
        return Sequence(sources, signs, self.diagnostics + later.diagnostics)


def swap_pairs(geometry: ScanGeometry, stride: int, diagnostic: Diagnostic) -> Sequence:
    """Exchange the halves of each ``stride``-th pair, or negate its difference."""
    is_swapped = np.arange(geometry.group_count) % stride == stride - 1
    sources = geometry.to_sequence(np.where(is_swapped, geometry.times[::-1], geometry.times))
    is_negated = geometry.to_sequence(is_swapped[None, None]) * (geometry.group_size == 1)
    return Sequence(sources, 1.0 - 2 * is_negated, (diagnostic,))


def _shift_sources(count: int, indices: Indices, shift: int) -> Indices:
    """List the ``(C, T)`` sources if ``shift`` readings were lost, or extra ones inserted."""
    times = np.arange(count)
    sources = np.where(times < indices[:, None], times, times - shift)
    is_lost = (times >= indices[:, None]) & (sources < indices[:, None])
    return np.where(is_lost | (sources >= count), -1, sources)


def _complete_detail(detail: Tensor, geometry: ScanGeometry) -> Tensor:
    """Replace missing values by their expectation; in a stack, zero would be an outlier."""
    filled = detail.nan_to_num()
    if geometry.is_diagonal:
        return filled
    step = geometry.cache.step
    eigenvalues, coordinates = step.decorrelate_residual(filled)
    weights = 1 / (eigenvalues + eigenvalues.median() / 10 + 1e-6 * eigenvalues.mean())
    # Only the first gap, which is the one that moves with the index of a shift.
    is_gap = detail.isnan() & (detail.isnan().cumsum(1) == 1)
    gap = step.decorrelate_residual(is_gap.to(detail))[1]
    estimate = (gap * coordinates) @ weights / (gap.square() @ weights)
    return filled - estimate.nan_to_num()[:, None] * is_gap


def compute_sequence_evidence(candidates: Array, geometry: ScanGeometry) -> Array:
    """Compute the log evidence of the image in ``(C, T)`` readings, up to a constant."""
    detail = _complete_detail(extract_detail(torch.from_numpy(candidates), geometry), geometry)
    evidence = compute_image_evidence(detail, geometry.cache, clip=True).numpy()
    if geometry.repeat_count > 1:
        # The passes must also agree with each other.
        passes = geometry.to_groups(candidates)
        passes = passes - passes.mean(1, keepdims=True) * geometry.has_sums
        errors = passes - passes.mean(2, keepdims=True)
        errors = errors.reshape(len(candidates), -1)
        variance = np.nansum(errors**2, 1) / np.isfinite(errors).sum(1).clip(1)
        evidence -= (
            np.log(variance + TINY) * (geometry.repeat_count - 1) * geometry.patterns.count / 2
        )
    # The values of a transform are heavy-tailed and correlated, so each counts as half a sample.
    return evidence if geometry.is_random else evidence / 2


def _locate_constant_pattern(readings: Array, geometry: ScanGeometry) -> int:
    """Return the group to which the constant pattern has moved from the first, or else 0."""
    groups = geometry.to_groups(np.nan_to_num(readings - compute_median(readings)))
    magnitudes = np.abs(groups[:, 0, :_MIN_SHIFTED_GROUP_COUNT]).sum(0)
    # No value exceeds that of the constant pattern.
    return int(magnitudes.argmax()) * bool(
        geometry.dc_group == 0 and magnitudes.max() > 2 * magnitudes[0]
    )


def _search_shift(
    readings: Array, shift: int, compute_evidence: Callable[[Array], Array], geometry: ScanGeometry
) -> tuple[float, Sequence]:
    """Find the index at which ``shift`` has the most evidence, from coarse to fine."""
    count, stride = len(readings), min(abs(shift), geometry.group_size)
    last = (count - _MIN_SHIFTED_GROUP_COUNT * geometry.group_size) // stride
    grids = [np.geomspace(1, last, _SEARCH_SIZE) - 1, np.linspace(0, last, _SEARCH_SIZE // 2)]
    steps = np.unique(np.concatenate(grids).round().astype(int))
    if shift == -stride * _locate_constant_pattern(readings, geometry):
        steps = steps[:1]
    padded = np.r_[readings, np.nan]

    def evaluate_steps(rows: slice) -> Tensor:
        candidates = padded[_shift_sources(count, stride * steps[rows], shift)]
        return torch.from_numpy(compute_evidence(candidates))

    chunk_size = get_chunk_size(count, torch.empty(0))
    null_evidence = compute_evidence(readings[None])[0]
    while True:
        gains = map_chunks(evaluate_steps, len(steps), chunk_size).numpy() - null_evidence
        best = int(gains.argmax())
        low, high = steps[max(best - 1, 0)], steps[min(best + 1, len(steps) - 1)]
        if high - low <= 2 or gains[best] < DECISIVE_LOG_EVIDENCE / 4:
            break
        steps = np.unique(
            np.r_[steps[best], np.linspace(low, high, _SEARCH_SIZE).round()].astype(int)
        )
    index = stride * steps[best : best + 1]
    kind = "lost_readings" if shift > 0 else "extra_readings"
    diagnostic = build_diagnostic(kind, abs(shift), index)
    sources = _shift_sources(count, index, shift)[0]
    if stride < geometry.group_size and geometry.layout == "pairs":
        # The sums do not tell which reading of its group it was.
        start = index[0] // geometry.group_size * geometry.group_size
        sources[start : start + geometry.group_size] = -1
    return float(gains[best]), Sequence.from_sources(sources, diagnostic)


def find_phase_shift(readings: Array, geometry: ScanGeometry) -> Sequence | None:
    """Find a lost or an extra reading, after which the sums contain the image."""

    def compute_changes(candidates: Array) -> Array:
        return np.abs(np.diff(geometry.to_groups(candidates).sum(-3).reshape(len(candidates), -1)))

    recorded = compute_changes(readings[None])
    floor = (
        compute_median(recorded) / 2 + np.nan_to_num(recorded).mean() * _MIN_RELATIVE_CHANGE + TINY
    )

    def compute_sums(candidates: Array) -> Array:
        """Compute the log ratio of the densities of each sum, at a scale of its own."""
        changes = np.nan_to_num(compute_changes(candidates), nan=2 * floor)
        return np.nan_to_num(np.log((recorded + floor) / (changes + floor)))

    def compute_total(candidates: Array) -> Array:
        return compute_sums(candidates).sum(1) + compute_sequence_evidence(candidates, geometry)

    results = []
    for shift in (1, -1):
        _, sequence = _search_shift(
            readings, shift, lambda rows: compute_sums(rows).sum(1), geometry
        )
        # Flicker and bursts change the evidence too, but with a random sign in each group.
        gains = compute_sums(sequence.reorder_readings(readings)[None])
        if gains.sum() > max(
            DECISIVE_LOG_EVIDENCE, np.sqrt(get_energy_threshold() * np.square(gains).sum())
        ):
            results.append(_search_shift(readings, shift, compute_total, geometry))
    return _select_best(results)


def find_group_shift(readings: Array, geometry: ScanGeometry) -> Sequence | None:
    """Find a lost or an extra group, or an alternating polarity; the sums show neither."""

    def compute_evidence(candidates: Array) -> Array:
        return compute_sequence_evidence(candidates, geometry)

    group_counts = {
        *range(-_MAX_SHIFT, _MAX_SHIFT + 1),
        -_locate_constant_pattern(readings, geometry),
    }
    results = [
        _search_shift(readings, group_count * geometry.group_size, compute_evidence, geometry)
        for group_count in sorted(group_counts, key=abs)
        if group_count and geometry.layout != "blocks"
    ]
    if geometry.has_signed_pairs:
        alternation = swap_pairs(geometry, 2, build_diagnostic("alternating_polarity", 2))
        as_read, swapped = compute_evidence(
            np.array([readings, alternation.reorder_readings(readings)])
        )
        results.append((swapped - as_read, alternation))
    return _select_best(results)


def _select_best(results: list[tuple[float, Sequence]]) -> Sequence | None:
    gain, sequence = max(results, key=lambda result: result[0], default=(0, None))
    return sequence if gain > DECISIVE_LOG_EVIDENCE else None
