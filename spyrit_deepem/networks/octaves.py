"""Grouping of spatial frequencies into octaves."""

import torch
from torch import Tensor

from spyrit_deepem.operators.hadamard import HadamardPatterns
from spyrit_deepem.solvers.amplitude import PatternGroups
from spyrit_deepem.solvers.cache import OperatorCache
from spyrit_deepem.utils.tensors import CachedTensor

#: Octaves per axis in the conditions of the networks.
_OCTAVE_COUNT = 5
#: Pairs of a vertical and a horizontal octave.
BAND_COUNT = _OCTAVE_COUNT**2
#: Replaces the zero frequency, which then falls in the last octave instead of dividing by zero.
_MIN_FREQUENCY = 0.01


def assign_octaves(side: int, octave_count: int) -> Tensor:
    """Label ``side`` frequencies: 0 for the upper half, 1 for the next quarter, and so on."""
    frequencies = torch.arange(side).clamp_min(_MIN_FREQUENCY)
    octaves = (side / frequencies).log2().ceil() - 1
    return octaves.long().clamp(0, octave_count - 1)


class OctaveBands:
    """The assignment of an operator's coefficients to pairs of octaves, in cycles per pixel.

    The coefficients are the measured Walsh functions or, for other operators, all DCT functions.

    Args:
        cache: The operator.

    Attributes:
        groups: The band of each coefficient.
    """

    def __init__(self, cache: OperatorCache) -> None:
        height, width = cache.operator.shape[-2:]
        vertical = assign_octaves(height, _OCTAVE_COUNT)
        horizontal = assign_octaves(width, _OCTAVE_COUNT)
        labels = vertical[:, None] * _OCTAVE_COUNT + horizontal
        band_sizes = labels.flatten().bincount(minlength=BAND_COUNT).clamp_min(1).double()
        measured_labels = labels.flatten()
        offsets = torch.zeros_like(band_sizes)
        if isinstance(cache.operator, HadamardPatterns):
            measured_labels = cache.operator.gather_coefficients(labels)
            # Without the constant pattern, the pair sums still measure the mean, in the last band.
            offsets[-1] = (cache.operator.dc_index is None) / band_sizes[-1]
        self.groups = PatternGroups(measured_labels, BAND_COUNT)
        self._labels = CachedTensor(measured_labels)
        self._weights = CachedTensor(1 / band_sizes)
        self._offsets = CachedTensor(offsets)

    def broadcast_to_coefficients(self, values: Tensor) -> Tensor:
        """Give each coefficient the value of its band, from ``(B, BAND_COUNT)``."""
        return values[:, self._labels.cast_like(values)]

    def compute_coverage(self, gains: Tensor) -> Tensor:
        """Compute the fraction of each band that a scan determines, as ``(B, BAND_COUNT)``.

        Args:
            gains: The fraction of each coefficient that the data step keeps.
        """
        totals = self.groups.sum_groups(gains)
        return self._offsets.cast_like(gains).addcmul(totals, self._weights.cast_like(gains))
