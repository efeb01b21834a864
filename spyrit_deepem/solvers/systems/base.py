"""The interface of the linear systems with the Gram matrix ``G = H Σ Hᵀ``."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from spyrit_deepem.operators.base import Operator
from spyrit_deepem.solvers.conjugate_gradients import LinearMap
from spyrit_deepem.utils.tensors import CachedTensor

#: A floor on the spectrum, relative to its maximum, that keeps G invertible.
_MIN_RELATIVE_SPECTRUM = 1e-10
#: A more negative eigenvalue, relative to the largest, is not the round-off of a covariance.
_MAX_NEGATIVE_EIGENVALUE = 1e-4
#: The round-off of a float64 eigendecomposition, relative to the largest eigenvalue.
_EIGENVALUE_ROUND_OFF = 1e-13
#: The most negative eigenvalue shows the size of the round-off; this is the margin on it.
_ROUND_OFF_MARGIN = 4
#: The relative value that replaces a zero eigenvalue, so that G is invertible in float32.
_NULL_EIGENVALUE = 1e-7


@dataclass(frozen=True)
class Eigenbasis:
    """An orthonormal basis of the measurements in which G is diagonal, or nearly so.

    Attributes:
        eigenvalues: ``(M,)``: the exact prior variance along each basis vector.
        project: Maps ``(B, M)`` measurements to their ``(B, M)`` coordinates.
    """

    eigenvalues: CachedTensor
    project: LinearMap


class System(ABC):
    """Solves ``(G + V) z = r``, and converts ``z`` to the image ``Σ Hᵀ z``.

    Residuals are ``(B, M)``. Variances are ``(B, 1)`` if pooled, else ``(B, M)``, and infinite
    where a measurement is missing. Each system keeps its solutions in its cheapest coordinates.

    Args:
        operator: The measurement operator ``H``.

    Attributes:
        is_nearly_diagonal: Whether the measurements are only weakly correlated under the prior.
    """

    is_nearly_diagonal = False
    _diagonal: CachedTensor

    def __init__(self, operator: Operator) -> None:
        self._operator = operator

    def get_diagonal(self, like: Tensor) -> Tensor:
        """Return the ``(M,)`` diagonal of G, in the dtype and on the device of the residuals."""
        return self._diagonal.cast_like(like)

    @abstractmethod
    def solve(self, residual: Tensor, variance: Tensor) -> Tensor:
        """Solve the system, in its own coordinates."""

    @abstractmethod
    def compute_image(self, solution: Tensor) -> Tensor:
        """Compute ``Σ Hᵀ z`` from the result of :meth:`solve`."""

    def solve_dual(self, residual: Tensor, variance: Tensor) -> Tensor:
        """Solve the system for ``z`` itself, of shape ``(B, M)``; zero for a variance of zero."""
        image = self.compute_image(self.solve(residual, variance))
        misfit = residual - self._operator.measure(image)
        return misfit / variance.where(variance > 0, torch.inf)

    def build_eigenbasis(self) -> Eigenbasis | None:
        """Build the best available eigenbasis of G; None if the operator has no matrix."""
        return None


def clamp_spectrum(spectrum: Tensor) -> Tensor:
    """Raise the zeros of a prior's spectrum to a floor far below any measurable variance."""
    min_variance = _MIN_RELATIVE_SPECTRUM * float(spectrum.max())
    return spectrum.clamp_min(min_variance)


def decompose_gram(gram: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Compute ``G = U Λ Uᵀ``, which inverts ``G + s`` for every scalar ``s``.

    Returns:
        Λ, U, and the mask of the eigenvalues above round-off. The others are directions that the
        prior excludes; they are set to a small positive value.

    Raises:
        ValueError: If ``gram`` is not positive semi-definite.
    """
    eigenvalues, eigenvectors = torch.linalg.eigh(gram)
    min_eigenvalue = float(eigenvalues[0])
    max_eigenvalue = float(eigenvalues[-1])
    if max_eigenvalue <= 0 or min_eigenvalue < -_MAX_NEGATIVE_EIGENVALUE * max_eigenvalue:
        raise ValueError(
            "the covariance is not positive semi-definite on these patterns: "
            f"H Σ Hᵀ has eigenvalues from {min_eigenvalue:.3g} to {max_eigenvalue:.3g}"
        )
    round_off = max(-_ROUND_OFF_MARGIN * min_eigenvalue, _EIGENVALUE_ROUND_OFF * max_eigenvalue)
    is_supported = eigenvalues > round_off
    null_eigenvalue = max(round_off, _NULL_EIGENVALUE * max_eigenvalue)
    return eigenvalues.where(is_supported, null_eigenvalue), eigenvectors, is_supported
