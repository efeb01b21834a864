"""What calibration needs to know about the patterns and the layout, computed once per operator."""

from functools import cached_property
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from spyrit_deepem.acquisition.layouts import SPLIT_LAYOUTS, get_reading_count
from spyrit_deepem.calibration.significance import MIN_GROUP_COUNT
from spyrit_deepem.operators.base import Patterns
from spyrit_deepem.operators.fourier import FourierPatterns, wrap_frequencies
from spyrit_deepem.operators.hadamard import HadamardPatterns
from spyrit_deepem.solvers.cache import OperatorCache
from spyrit_deepem.utils.tensors import CachedTensor, generate_fixed_signs
from spyrit_deepem.utils.tracing import run_untraced

Array = NDArray[np.float64]
Mask = NDArray[np.bool_]
Element = TypeVar("Element", bound=np.generic)
#: Relative differences below this are the round-off of patterns that were stored in float32.
_RELATIVE_TOLERANCE = 1e-6
#: Patterns average many pixels if that leaves at most this fraction of a pixel's variance.
_MAX_MULTIPLEXED_VARIANCE = 0.25
#: The prior variances of random patterns are within this factor of their median.
_MAX_RANDOM_VARIANCE_RATIO = 50


def _check_equal_sums(patterns: Patterns) -> bool:
    """Check whether the displayed patterns of every group add up to the same image."""
    if patterns.has_redundant_sums:
        return True
    ramp = torch.linspace(1, 2, patterns.pixel_count, dtype=torch.float64).view(patterns.shape)
    probe = (2 + generate_fixed_signs(patterns.shape, ramp)) * ramp.sqrt()
    sums = patterns.split(probe).view(-1, len(patterns.demodulation)).sum(1)
    return len(sums) > 1 and bool(sums.std() < _RELATIVE_TOLERANCE * sums.mean())


class ScanGeometry:
    """The structure of T readings: R passes over G groups, whose P readings give K values each.

    A group is a pair, the phases of one frequency, or a single reading.

    Args:
        cache: The patterns.
        layout: The arrangement of the readings of one pass.
        repeat_count: R.

    Attributes:
        group_size: P.
        group_count: G.
        values_per_group: K.
        has_sums: Whether all groups have the same sum, for every image.
        has_level: Whether each reading is half of the flux plus a zero-mean part of the values.
        demodulation: ``(P, K)``: the weights from the readings of a group to its values.
        modulation: ``(P, K)``: the part of each value in the readings of its group.
        noise_factor: The noise variance of a value over that of a reading.
        value_factor: The same, for the average of all passes.
        displayed_group: The number of displayed patterns behind a value, and the variance of the
            value over that of their sum.
        flat_readings: ``(G, P)``: the readings of an image of ones.
        dc_group: The index of the group of the constant pattern, or None.
        dark_phase: The index, within that group, of the reading without light, or None.

    Raises:
        TypeError: If the operator does not display patterns.
    """

    def __init__(self, cache: OperatorCache, layout: str, repeat_count: int) -> None:
        patterns = cache.operator
        if not isinstance(patterns, Patterns):
            raise TypeError(f"layout {layout!r} requires Patterns, got {patterns!r}")
        self.cache = cache
        self.patterns = patterns
        self.layout = layout
        self.repeat_count = repeat_count
        is_split = layout in SPLIT_LAYOUTS
        is_halved = layout == "single" and patterns.has_redundant_sums
        self.has_sums = is_split and _check_equal_sums(patterns)
        self.has_level = self.has_sums or is_halved
        weights = patterns.demodulation if is_split else torch.tensor([[2.0 if is_halved else 1]])
        self.demodulation: Array = weights.double().numpy()
        self.modulation: Array = np.linalg.pinv(self.demodulation).T.astype(float)
        self.group_size, self.values_per_group = self.demodulation.shape
        self.group_count = patterns.count // self.values_per_group
        self.reading_count = repeat_count * self.group_count * self.group_size
        self.noise_factor = float(np.square(self.demodulation).sum(0).mean())
        self.value_factor = self.noise_factor / repeat_count
        self.displayed_group = (
            len(patterns.demodulation),
            float(patterns.demodulation.square().mean()),
        )
        flat_image = torch.ones(patterns.shape, dtype=torch.float64)
        flat = (patterns.split if is_split or is_halved else patterns.measure)(flat_image)
        flat = flat.detach().view(self.group_count, -1)[:, : self.group_size]
        self.flat_readings: Array = flat.numpy()
        self.dc_group = self.dark_phase = None
        if patterns.dc_index is not None:
            self.dc_group = patterns.dc_index // self.values_per_group
        dark_indices = (flat <= _RELATIVE_TOLERANCE * flat.max()).nonzero()
        if self.has_sums and len(dark_indices) and dark_indices[0, 1] > 0:
            self.dc_group, self.dark_phase = dark_indices[0].tolist()

    @property
    def dc_index(self) -> int | None:
        """The index of the constant pattern among the M values, or None."""
        return None if self.dc_group is None else self.dc_group * self.values_per_group

    @property
    def has_free_flux(self) -> bool:
        """Whether one value is the flux, which the prior leaves free and no other value sees."""
        return self.is_diagonal and self.dc_group is not None

    @property
    def is_stack(self) -> bool:
        """Whether each reading is the value of one non-negative pattern, plus a dark level."""
        return self.layout == "single" and not self.has_level

    @property
    def has_redundancy(self) -> bool:
        """Whether some combinations of the readings are free of the image."""
        return self.has_sums or self.repeat_count > 1

    @property
    def is_diagonal(self) -> bool:
        """Whether the values are nearly uncorrelated under the prior."""
        return self.cache.step.system.is_nearly_diagonal

    @cached_property
    def level_exposure(self) -> float:
        """The level that an image of ones adds to the readings, if they have a common one."""
        return float(self.flat_readings.mean() if self.has_sums else self.patterns.pixel_count / 2)

    @cached_property
    @run_untraced
    def prior_variances(self) -> CachedTensor:
        """``(M,)``: the prior variance of each value for a known mean."""
        like = torch.zeros(1, self.patterns.count, dtype=torch.float64)
        return CachedTensor(self.cache.step.get_contrast_variances(like))

    @cached_property
    @run_untraced
    def weights(self) -> CachedTensor:
        """``(M,)``: the normalised inverse variances, for noise that equals the median signal."""
        variances = self.prior_variances.value
        weights = (1 / (variances + variances.median())).nan_to_num(posinf=0)
        if self.dc_index is not None:
            weights[self.dc_index] = 0
        return CachedTensor((weights / weights.sum()).nan_to_num())

    @cached_property
    @run_untraced
    def is_random(self) -> bool:
        """Whether all patterns look alike to the prior, so that any image gives normal values."""
        variances = self.prior_variances.value
        return not self.is_diagonal and bool(
            variances.max() < _MAX_RANDOM_VARIANCE_RATIO * variances.median()
        )

    @cached_property
    @run_untraced
    def is_testable(self) -> bool:
        """Whether a fault differs from an image. In a point scan, any readings are an image."""
        if self.group_count < MIN_GROUP_COUNT:
            return False
        if self.has_redundancy or self.is_diagonal or self.layout == "differences":
            return True
        pixel_variance = float(self.cache.step.prior.spectrum.mean())
        variance_of_average = self.prior_variances.value.mean() / float(
            np.mean(self.flat_readings**2)
        )
        return bool(variance_of_average < _MAX_MULTIPLEXED_VARIANCE * pixel_variance)

    @property
    def has_signed_pairs(self) -> bool:
        """Whether each value is the difference of two readings, or was recorded as such."""
        return self.displayed_group[0] == 2 and self.layout != "single"

    @cached_property
    @run_untraced
    def has_signed_readings(self) -> bool:
        """Whether the readings are values that a non-negative image can make negative."""
        flat = self.patterns.split(torch.ones(self.patterns.shape))
        return self.group_size == 1 and bool(flat[1::2].any())

    @cached_property
    @run_untraced
    def trial_sequences(self) -> tuple[CachedTensor, CachedTensor]:
        """The ``(C·M,)`` sources and signs of the values as read, and under a few hypotheses."""
        indices = torch.arange(self.patterns.count)
        size = self.values_per_group
        shifts = [(0, 0), (size, -size), (size * (self.group_count // 4), -size), (size, size)]
        sources = [indices + shift * (indices >= start + max(-shift, 0)) for start, shift in shifts]
        signs = [torch.ones(len(indices))] * len(shifts)
        if self.has_signed_pairs:
            sources.append(indices)
            signs.append(1.0 - 2 * (indices % 2))
        return CachedTensor(torch.cat(sources).clamp_max(indices[-1])), CachedTensor(
            torch.cat(signs)
        )

    @cached_property
    @run_untraced
    def exposure(self) -> CachedTensor:
        """``(M,)``: the sum of the readings behind each value, for an image of ones."""
        weights = self.patterns.demodulation
        flat = self.patterns.split(torch.ones(self.patterns.shape, dtype=torch.float64))
        sums = flat.view(-1, len(weights)).sum(1).repeat_interleave(weights.shape[1])
        return CachedTensor(sums[:1] if self.patterns.has_redundant_sums else sums)

    @cached_property
    @run_untraced
    def trend_basis(self) -> CachedTensor:
        """``(R·G, 4)``: the slowest orthonormal cosines in time, without the constant."""
        count = self.repeat_count * self.group_count
        angles = (torch.arange(count) + 0.5)[:, None] * torch.arange(1, 5) * torch.pi / count
        return CachedTensor(angles.cos() * (2 / count) ** 0.5)

    @cached_property
    def edge_features(self) -> Array:
        """``(F, G)``: smooth functions of the edge counts of each pattern, with a mean of zero."""
        patterns = self.patterns
        if isinstance(patterns, HadamardPatterns):
            counts = torch.stack(patterns.get_sequencies())
        elif isinstance(patterns, FourierPatterns):
            counts = 2 * wrap_frequencies(patterns.frequencies, patterns.shape).abs().T
        else:
            return np.empty((0, self.group_count))
        vertical, horizontal = counts.double().numpy()
        total = vertical + horizontal
        logarithms = np.log1p([vertical, horizontal, total])
        features = np.array(
            [
                *logarithms,
                logarithms[0] * logarithms[1],
                vertical,
                horizontal,
                np.maximum(vertical, horizontal),
                1 / (1 + total),
                *np.exp(-total / np.array([[2], [6]])),
            ]
        )
        return features - features.mean(1, keepdims=True)

    def group_counts(self, counts: Tensor) -> Tensor:
        """View ``(B, T)`` counts as ``(B, R, G, P)``."""
        if self.layout == "blocks":
            return counts.unflatten(1, (self.repeat_count, self.group_size, -1)).mT
        return counts.unflatten(1, (self.repeat_count, -1, self.group_size))

    def to_groups(self, readings: NDArray[Element]) -> NDArray[Element]:
        """View readings ``(..., T)`` as ``(..., P, R, G)``, so that the long axis is the last."""
        shape = (*readings.shape[:-1], self.repeat_count)
        if self.layout == "blocks":
            return readings.reshape(*shape, self.group_size, self.group_count).swapaxes(-3, -2)
        groups = readings.reshape(*shape, self.group_count, self.group_size)
        return groups.swapaxes(-1, -2).swapaxes(-2, -3)

    def to_sequence(self, groups: NDArray[Element]) -> NDArray[Element]:
        """Invert :meth:`to_groups`; the last three axes may be broadcast."""
        readings = np.empty((*groups.shape[:-3], self.reading_count), groups.dtype)
        self.to_groups(readings)[...] = groups
        return readings

    def find_groups_with(self, mask: Mask) -> Mask:
        """Extend a ``(T,)`` mask to all readings of each group in which it selects any."""
        return self.to_sequence(self.to_groups(mask).sum(0, keepdims=True) > 0)

    def modulate_values(self, values: Array) -> Array:
        """Convert ``(..., M)`` values to their part of the readings ``(..., T)``."""
        groups = self.modulation @ values.reshape(
            *values.shape[:-1], self.group_count, -1
        ).swapaxes(-1, -2)
        return self.to_sequence(groups[..., None, :])

    @cached_property
    def flat_sequence(self) -> Array:
        """``(T,)``: :attr:`flat_readings` in the order of acquisition."""
        return self.to_sequence(self.flat_readings.T[:, None])

    @cached_property
    def times(self) -> NDArray[np.int64]:
        """``(P, R, G)``: the index of each reading in the order of acquisition."""
        return self.to_groups(np.arange(self.reading_count))

    @cached_property
    def dark_times(self) -> NDArray[np.int64]:
        """The indices of the readings without light."""
        if self.dark_phase is None:
            return self.times[0, :0, 0]
        return self.times[self.dark_phase, :, self.dc_group]

    @cached_property
    def is_dc_reading(self) -> Mask:
        """``(T,)``: whether each reading belongs to the group of the constant pattern."""
        return self.to_sequence(np.arange(self.group_count)[None, None] == self.dc_group)


def _build_geometry_table(_cache: OperatorCache) -> dict[tuple[str, int], ScanGeometry]:
    return {}


@run_untraced
def get_geometry(cache: OperatorCache, layout: str, reading_count: int) -> ScanGeometry:
    """Return the geometry that all scans of ``reading_count`` readings in ``layout`` share."""
    table = cache.get_or_build(_build_geometry_table)
    key = (layout, reading_count)
    if key not in table:
        geometry = ScanGeometry(cache, layout, 1)
        repeat_count = reading_count // get_reading_count(geometry.patterns, layout)
        table[key] = geometry if repeat_count == 1 else ScanGeometry(cache, layout, repeat_count)
    return table[key]
