"""The test of corrections that rest on the prior: has one removed a fault, or part of the scene?"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from scipy.ndimage import find_objects, label
from torch import Tensor

from spyrit_deepem.calibration.diagnostics import Diagnostic, build_diagnostic
from spyrit_deepem.calibration.geometry import Array
from spyrit_deepem.calibration.model.covariance import Whitener
from spyrit_deepem.calibration.model.state import FitState
from spyrit_deepem.calibration.plausibility import LinearImages, compute_roughness
from spyrit_deepem.calibration.significance import DECISIVE_LOG_EVIDENCE

#: The image decides about this many of the largest intervals of corrupt readings.
_MAX_INTERVAL_COUNT = 24
#: Fewer large values in a row are also what a periodic scene gives.
_MIN_BURST_LENGTH = 3
#: An offset of all values above this fraction of the flux is a point source in the corner.
_MAX_OFFSET = 0.4
#: A correction changes the negativity if it changes the negative energy by this factor, and by
#: this fraction of its own energy.
_NEGATIVE_ENERGY_RATIO = 2.0
_MIN_NEGATIVE_FRACTION = 0.005
#: The roughness, per pixel, that a correction of the whole image's contrast must remove.
_MIN_GLOBAL_GAIN = 1 / 40


@dataclass(frozen=True)
class Correction:
    """The ``(T,)`` ``change`` that was removed: a ``kind`` of term, or an interval of readings."""

    kind: str
    change: Array
    indices: range = range(0)


def _list_corrections(state: FitState) -> list[Correction]:
    geometry, modulation = state.geometry, state.modulation
    corrections = [
        Correction(kind, change) for kind, change in state.list_doubtful_changes().items()
    ]
    if modulation.trend.any() and (not geometry.has_sums or geometry.layout == "blocks"):
        weights = geometry.weights.value.numpy()[:: geometry.values_per_group]
        level = np.average(modulation.trend, weights=geometry.to_sequence(weights[None, None]))
        corrections.append(Correction("trend", modulation.trend - geometry.has_level * level))
    if geometry.has_redundancy:
        return corrections
    error = (state.residual - state.baseline.detail) * state.is_present
    intervals = find_objects(label(state.noise.is_outlier | state.noise.is_burst)[0])
    intervals.sort(key=lambda interval: -np.square(error[interval]).sum())
    for (interval,) in intervals[:_MAX_INTERVAL_COUNT]:
        change = np.zeros_like(error)
        change[interval] = error[interval]
        corrections.append(Correction("outliers", change, range(interval.start, interval.stop)))
    return corrections


def _compare_negativity(corrected: Tensor, removed: Tensor) -> int:
    """Return -1 if a correction adds negative pixels, 1 if it removes some, 2 if most; else 0."""
    before, after = (
        float(image.clamp_max(0).square().sum()) for image in (corrected + removed, corrected)
    )
    margin = _MIN_NEGATIVE_FRACTION * float(removed.square().sum())
    if before > after + 2 * margin:
        return 1 + (before > _NEGATIVE_ENERGY_RATIO * after + 20 * margin)
    return -(after > _NEGATIVE_ENERGY_RATIO * before + margin / 2)


def find_image_content(
    state: FitState,
    build_images: Callable[[], LinearImages],
    is_nonnegative: bool,
    is_channel: bool,
) -> tuple[list[Correction], list[Diagnostic]]:
    """Find the corrections that make the image no more plausible, and so have removed content.

    Args:
        state: The fit.
        build_images: Returns the linear image of its corrected readings.
        is_nonnegative: Whether the image is light.
        is_channel: Whether other channels have shown that its large values are no periodic scene.

    Returns:
        Those corrections, and the suspected faults among them.
    """
    geometry = state.geometry
    corrections = [] if geometry.is_random else _list_corrections(state)
    if not corrections:
        return [], []
    changes = np.array([correction.change for correction in corrections])
    values = Whitener(geometry, np.ones(changes.shape[1])).estimate_values(changes)
    if geometry.has_free_flux:
        values[:, geometry.dc_index] = 0
    images = build_images()
    contrast = images.contrast[0]
    pixel_count = geometry.patterns.pixel_count
    removed_images = images.reconstruct_values(torch.from_numpy(values))
    rows = zip(
        corrections,
        state.compute_sum_evidence(changes),
        values.mean(1),
        removed_images,
        strict=True,
    )
    rejected, suspicions = [], []
    for correction, evidence, offset, removed in rows:
        uncorrected = contrast + removed
        min_gain = DECISIVE_LOG_EVIDENCE if correction.indices else DECISIVE_LOG_EVIDENCE / 2
        if (
            correction.kind == "difference_offset"
            and offset > 0
            and geometry.patterns.count == pixel_count
        ):
            # In a complete scan, this is one bright pixel and nothing else.
            min_gain = 0.75 * DECISIVE_LOG_EVIDENCE
        if correction.kind == "detector_lag":
            # A lag lowers the contrast, which must not count as smoothness.
            uncorrected = uncorrected * contrast.square().sum() / (uncorrected * contrast).sum()
            min_gain = _MIN_GLOBAL_GAIN * pixel_count
        gain = float(compute_roughness(torch.stack([contrast, uncorrected]))[1])
        positivity = is_nonnegative * _compare_negativity(contrast + images.mean[0, 0], removed)
        flux = float(images.mean.abs()) * pixel_count + abs(offset) * (not geometry.has_level)
        is_corner_point = geometry.has_free_flux and offset > _MAX_OFFSET * flux
        is_fault = evidence + gain > min_gain or (positivity == 2 and len(correction.indices) > 0)
        is_fault &= (
            positivity >= 0 and evidence > -DECISIVE_LOG_EVIDENCE / 2 and not is_corner_point
        )
        if (
            is_fault
            and 0 < len(correction.indices) < _MIN_BURST_LENGTH
            and not (positivity or is_channel)
        ):
            is_fault = False
            if gain > 4 * _MIN_GLOBAL_GAIN * pixel_count:
                size = np.abs(correction.change).max() / (2 * state.baseline.level.item())
                suspicions.append(build_diagnostic("large_values", size, correction.indices, False))
        if not is_fault and evidence < DECISIVE_LOG_EVIDENCE:
            rejected.append(correction)
    return rejected, suspicions
