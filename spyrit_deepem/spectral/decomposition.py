"""A whitened cube as the sum of its low-rank part and a residual, which measures the noise."""

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor
from torch.linalg import vector_norm

from spyrit_deepem.spectral.low_rank import LowRank
from spyrit_deepem.spectral.whitening import WhitenedCube

#: At least this fraction of a channel's noise variance is assumed to be its own, so that a
#: noiseless cube has a finite significance threshold.
_MIN_INDEPENDENT_FRACTION = 0.01
#: The residual is assumed to keep at least this fraction of the noise of a channel, so that the
#: correction for the fitted part stays bounded.
_MIN_RETAINED_FRACTION = 0.25


@dataclass(frozen=True)
class Decomposition:
    """A whitened cube of L channels, split into ``low_rank`` and ``residual``.

    Attributes:
        cube: The scales of the whitening. Its ``values`` have been overwritten by the residual.
        low_rank: The components above the noise edge.
        residual: ``(L, M)``.
        residual_variance: ``(L, 1)``: its mean square over the usable patterns.
    """

    cube: WhitenedCube
    low_rank: LowRank
    residual: Tensor
    residual_variance: Tensor

    @classmethod
    def from_low_rank(cls, cube: WhitenedCube, low_rank: LowRank) -> "Decomposition":
        """Subtract ``low_rank`` from the values of ``cube``, in place to save a large array."""
        residual = cube.values.addmm_(low_rank.basis, low_rank.weights, alpha=-1)
        variance = vector_norm(residual, dim=1, keepdim=True).square() / cube.pattern_count
        return cls(cube, low_rank, residual, variance)

    @property
    def leverage(self) -> Tensor:
        """``(L, 1)``: the fraction of each channel's noise that the components fit."""
        return self.low_rank.basis.square().sum(1, keepdim=True)

    @cached_property
    def independent_variance(self) -> float:
        """The typical variance of the whitened noise that the channels do not share; at most 1."""
        # Constant and excluded channels have no residual, and so no degrees of freedom.
        free_count = int(self.residual_variance.count_nonzero()) - self.low_rank.rank
        if free_count <= 0:
            return 1.0
        fitted_fraction = self.low_rank.rank / self.cube.pattern_count
        retained_fraction = max(_MIN_RETAINED_FRACTION, 1 - fitted_fraction)
        total = self.residual_variance.sum().item() / retained_fraction
        return min(1.0, max(_MIN_INDEPENDENT_FRACTION, total / free_count))
