"""Separation of single patterns that are far stronger than the stationary prior allows.

A periodic texture concentrates its energy in a few Walsh functions. The stationary prior would
remove them as noise, or complete them with detail that the scene does not have. The scene is
therefore modelled as a stationary field plus a sparse set of Walsh functions with a flat prior.
"""

from dataclasses import replace

import torch
from torch import Tensor

from spyrit_deepem.acquisition.measurements import Measurements
from spyrit_deepem.operators.hadamard import HadamardPatterns
from spyrit_deepem.solvers.cache import OperatorCache

#: The squared z-score of the signal that the data step may discard in one pattern. Noise exceeds
#: six standard deviations in one of 500 million patterns.
_MAX_DISCARDED_SQUARED_SCORE = 36
#: The squared z-score under the prior from which a pattern is separated at any noise level.
#: Photographs and resolution charts have heavy tails, but stay below twenty standard deviations.
_MAX_PRIOR_SQUARED_SCORE = 400
#: Fewer patterns cannot show that one of them is an outlier among the others.
_MIN_PATTERN_COUNT = 32
#: Separating the strongest patterns lowers the fitted amplitude, which may reveal weaker ones.
_MAX_ROUNDS = 4


@torch.no_grad()
def _detect_outliers(residual: Tensor, measurements: Measurements, cache: OperatorCache) -> Tensor:
    """Return the ``(B, M)`` mask of the patterns that the fitted prior cannot explain."""
    prior_variance = cache.step.system.get_diagonal(residual)
    total_variance = measurements.variance.addcmul(measurements.prior_scale, prior_variance)
    scores = residual.square().div_(total_variance)
    # An outlier inflates the fitted amplitude, so it is compared with the mean of the others.
    max_fraction = _MAX_PRIOR_SQUARED_SCORE / (_MAX_PRIOR_SQUARED_SCORE + cache.operator.count)
    exceeds_prior = scores > max_fraction * scores.sum(1, keepdim=True)
    discarded_scores = scores.mul_(measurements.variance).div_(total_variance)
    return exceeds_prior | (discarded_scores > _MAX_DISCARDED_SQUARED_SCORE)


def separate_sparse_component(
    measurements: Measurements, cache: OperatorCache
) -> tuple[Measurements, Tensor | None]:
    """Split a batch into its stationary part and its few outlying Walsh functions.

    Args:
        measurements: The measurements of B images.
        cache: The operator. Only Hadamard scans are split.

    Returns:
        The measurements of the stationary part, with their fitted amplitude, and the images
        ``(B, h, w)`` to add to its reconstruction, or None if no pattern is an outlier.
    """
    basis = cache.operator
    if not isinstance(basis, HadamardPatterns) or basis.count < _MIN_PATTERN_COUNT:
        return measurements, None
    flat_values = measurements.mean * basis.get_flat_response(measurements.values)
    remainder = cache.step.fit_amplitude(measurements)
    for _ in range(_MAX_ROUNDS):
        is_outlier = _detect_outliers(remainder.values - flat_values, remainder, cache)
        if not (torch.compiler.is_exporting() or is_outlier.any()):
            break
        values = torch.where(is_outlier, flat_values, remainder.values)
        remainder = cache.step.fit_amplitude(replace(measurements, values=values))
    if remainder.values is measurements.values:
        return remainder, None
    return remainder, basis.pseudo_inverse(measurements.values - remainder.values)
