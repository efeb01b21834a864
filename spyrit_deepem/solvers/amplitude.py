"""The maximum-likelihood amplitude of the prior, from the energy in bands of equal variance.

With the amplitude fitted to each image, the light level α need not be known.
"""

import torch
from torch import Tensor

from spyrit_deepem.acquisition.measurements import Measurements
from spyrit_deepem.solvers.systems.products import scatter_add_columns
from spyrit_deepem.utils.tensors import CachedTensor

#: Steps of Fisher scoring. A further step would not change the image visibly.
_SCORING_STEP_COUNT = 3
#: The variances within a band are then close enough to be replaced by their mean.
_BANDS_PER_OCTAVE = 2
#: A power of the smallest normal number that leaves a quarter of the exponent range as a margin.
_MIN_AMPLITUDE_EXPONENT = 0.75
#: An amplitude below about a third of its standard error cannot be distinguished from zero. That
#: is this factor times the noise variance, over the root of the summed squared prior variances.
DETECTION_FACTOR = 0.5


def get_min_amplitude(dtype: torch.dtype) -> float:
    """Return a positive floor whose products with ordinary variances do not underflow."""
    return float(torch.finfo(dtype).tiny ** _MIN_AMPLITUDE_EXPONENT)


class PatternGroups:
    """A fixed assignment of M patterns to groups.

    Args:
        labels: ``(M,)``: the group of each pattern, or ``group_count`` for none.
        group_count: The number of groups.
    """

    def __init__(self, labels: Tensor, group_count: int) -> None:
        self._labels = CachedTensor(labels)
        self._group_count = group_count
        self._has_ungrouped = bool((labels == group_count).any())

    def sum_groups(self, values: Tensor) -> Tensor:
        """Sum ``(B, M)`` values over each group, as ``(B, group_count)``."""
        if not self._has_ungrouped:
            return scatter_add_columns(values, self._labels, self._group_count)
        totals = scatter_add_columns(values, self._labels, self._group_count + 1)
        return totals[:, :-1]


class VarianceBands(PatternGroups):
    """Patterns grouped by prior variance, in half octaves.

    The likelihood of the amplitude depends only on the energy in each band.

    Args:
        variances: ``(M,)``: the prior variance of each pattern; zero for one that is in no band.

    Attributes:
        sizes: ``(1, bands)``: the number of patterns in each band.
        variances: ``(1, bands)``: their mean prior variance.
    """

    def __init__(self, variances: Tensor) -> None:
        is_grouped = variances > 0
        levels = (_BANDS_PER_OCTAVE * variances[is_grouped].log2()).floor()
        distinct_levels, band_indices = levels.unique(return_inverse=True)
        band_count = len(distinct_levels)
        labels = torch.full(variances.shape, band_count).masked_scatter(is_grouped, band_indices)
        super().__init__(labels, band_count)
        sizes = self.sum_groups(torch.ones_like(variances)[None])
        self.sizes = CachedTensor(sizes)
        self.variances = CachedTensor(self.sum_groups(variances[None]) / sizes)
        expectations = self._compute_expectations(sizes)
        self._complete_expectations = [CachedTensor(term) for term in expectations]

    def _compute_expectations(self, sizes: Tensor) -> list[Tensor]:
        """Compute the total energy, each band's information and the limit of detection.

        The first is per unit amplitude, and the others are for unit noise variance.
        """
        variances = self.variances.cast_like(sizes)
        energy = sizes * variances
        information = energy * variances
        detection_limit = DETECTION_FACTOR * information.sum(1, keepdim=True).clamp_min(1).rsqrt()
        return [energy.sum(1, keepdim=True), information, detection_limit]

    def fit(self, energy: Tensor, noise_variance: Tensor, sizes: Tensor | None = None) -> Tensor:
        """Fit ``a`` in the model ``energy = sizes * (a * variances + noise_variance)``.

        Args:
            energy: ``(B, bands)``: the sum of the squared residuals in each band.
            noise_variance: ``(B, 1)``: the noise variance.
            sizes: ``(B, bands)``: the number of present patterns; by default, all.

        Returns:
            The positive maximum-likelihood amplitudes, of shape ``(B, 1)``.
        """
        min_amplitude = get_min_amplitude(energy.dtype)
        variances = self.variances.cast_like(energy)
        if sizes is None:
            sizes = self.sizes.cast_like(energy)
            expectations = [term.cast_like(energy) for term in self._complete_expectations]
        else:
            expectations = self._compute_expectations(sizes)
        unit_energy, information, detection_limit = expectations
        floor = (noise_variance * detection_limit).clamp_min_(min_amplitude)
        amplitude = energy.sum(1, keepdim=True) / unit_energy.clamp_min(min_amplitude)
        score = energy.addcmul(sizes, noise_variance, value=-1).mul_(variances)
        # The numerator and the denominator of the update, before each band is weighted.
        terms = torch.stack([score, information.expand_as(score)])
        for _ in range(_SCORING_STEP_COUNT):
            total_variances = variances.addcdiv(noise_variance, torch.maximum(amplitude, floor))
            numerator, denominator = (terms / total_variances.square_()).sum(2, keepdim=True)
            amplitude = numerator / denominator
        return amplitude.where(amplitude > floor, floor)

    def fit_residual(self, residual: Tensor, measurements: Measurements) -> Tensor:
        """Apply :meth:`fit` to the present entries of the ``(B, M)`` residual of a flat image."""
        noise_variance = measurements.mean_variance
        if measurements.is_pooled:
            energy = self.sum_groups(residual.square())
            return self.fit(energy, noise_variance)
        presence = measurements.variance.isfinite().to(residual.dtype)
        energy = self.sum_groups(presence * residual.square())
        return self.fit(energy, noise_variance, self.sum_groups(presence))
