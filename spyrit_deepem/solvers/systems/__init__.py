"""Solvers of ``(H Σ Hᵀ + V) z = r``, the linear system inside every data step.

For an image with the prior covariance Σ, measured by H with independent noise of the variances V,
the posterior mean adds ``Σ Hᵀ z`` to an estimate whose residual is r. The Gram matrix
``G = H Σ Hᵀ`` depends on the operator and the prior only, so each system prepares it once, in a
basis where it is nearly diagonal. One variance per image then costs a direct solve or a few
iterations; unequal variances and missing measurements use preconditioned conjugate gradients.
"""

from spyrit_deepem.operators.base import Operator, Patterns
from spyrit_deepem.operators.fourier import FourierPatterns
from spyrit_deepem.operators.hadamard import HadamardPatterns
from spyrit_deepem.operators.matrix import check_matrix_size
from spyrit_deepem.solvers.priors import Prior, StationaryPrior
from spyrit_deepem.solvers.systems.base import System
from spyrit_deepem.solvers.systems.dense import DenseSystem
from spyrit_deepem.solvers.systems.fourier import FourierSystem
from spyrit_deepem.solvers.systems.line import LineSystem
from spyrit_deepem.solvers.systems.matrix_free import MatrixFreeSystem
from spyrit_deepem.solvers.systems.raster import RasterSystem
from spyrit_deepem.solvers.systems.stationary import StationarySystem


def build_system(operator: Operator, prior: Prior) -> System:
    """Build the fastest system that the structure of ``operator`` and ``prior`` allows.

    Raises:
        ValueError: If ``prior`` does not match ``operator``, or a dense system is too large.
    """
    if isinstance(prior, StationaryPrior):
        prior.check_shape(operator.shape)
        if prior.spectrum.max() <= 0:
            raise ValueError("the prior's spectrum is zero everywhere")
        if operator.is_permutation:
            return RasterSystem(operator, prior)
        if isinstance(operator, HadamardPatterns):
            return StationarySystem(operator, prior)
        if isinstance(operator, FourierPatterns):
            return FourierSystem(operator, prior)
        if operator.line_patterns is not None:
            return LineSystem(operator, operator.line_patterns, prior)
        if not isinstance(operator, Patterns):
            return MatrixFreeSystem(operator, prior)
    if not isinstance(operator, Patterns):
        raise ValueError(
            f"a matrix-free operator requires a StationaryPrior, got {type(prior).__name__}"
        )
    check_matrix_size(operator.count, operator.pixel_count)
    return DenseSystem(operator, prior.cross_covariance(operator))
