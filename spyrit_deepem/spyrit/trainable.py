"""The gradient of the data step with respect to patterns that are being trained.

The factorised systems hold a constant copy of ``H``. For the solution ``z`` of
``(H Σ Hᵀ + V) z = r`` and the image ``x = Σ Hᵀ z``, implicit differentiation gives::

    dz = (H Σ Hᵀ + V)⁻¹ de,  with  e = r - (H Σ Hᵀ + V) z  at constant z
    dx = Σ dHᵀ z + Σ Hᵀ dz

Each differential is added as a tensor whose value is zero, so the images do not change.
"""

import torch
from torch import Tensor
from typing_extensions import override

from spyrit_deepem.operators.base import Patterns
from spyrit_deepem.operators.matrix import MatrixPatterns
from spyrit_deepem.operators.transforms import get_cosine_transform
from spyrit_deepem.solvers.priors import Prior, StationaryPrior
from spyrit_deepem.solvers.steps import DataStep
from spyrit_deepem.solvers.systems import build_system
from spyrit_deepem.solvers.systems.base import Eigenbasis, System
from spyrit_deepem.utils.tensors import get_differential


class TrainablePatterns(MatrixPatterns):
    """The rows of a matrix that requires a gradient, for one forward and backward pass."""

    def __init__(self, matrix: Tensor, shape: tuple[int, ...]) -> None:
        super().__init__(matrix.detach(), shape)
        self._differential = get_differential(matrix)

    @override
    def measure(self, images: Tensor) -> Tensor:
        pixels = images.detach().flatten(-len(self.shape))
        return super().measure(images) + pixels @ self._differential.to(images).T

    @override
    def adjoint(self, values: Tensor) -> Tensor:
        pixels = values.detach() @ self._differential.to(values)
        return super().adjoint(values) + pixels.unflatten(-1, self.shape)

    def __eq__(self, other: object) -> bool:
        # A cache must not pass the graph of one call on to another.
        return self is other

    def __hash__(self) -> int:
        return id(self)


class _DifferentiableSystem(System):
    """The system of trainable patterns, or of a line scan with them. Its solutions are images."""

    _operator: Patterns

    def __init__(self, patterns: Patterns, prior: Prior) -> None:
        super().__init__(patterns)
        self._prior = prior
        with torch.no_grad():
            self._system = build_system(patterns, prior)

    def _expand_dual(self, dual: Tensor) -> Tensor:
        """Compute ``Σ Hᵀ z``, with its gradient with respect to ``H``."""
        if not isinstance(self._prior, StationaryPrior):
            return torch.tensordot(dual, self._prior.cross_covariance(self._operator).to(dual), 1)
        cosine = get_cosine_transform(self._prior.shape)
        coefficients = cosine(self._operator.adjoint(dual))
        return cosine.transpose(self._prior.spectrum.to(dual) * coefficients)

    def _compute_differentials(self, residual: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        """Compute ``Σ dHᵀ z``, and ``de`` at a constant residual."""
        dual = self._system.solve_dual(residual.detach(), variance.detach())
        image = self._expand_dual(dual)
        product = self._operator.measure(image) + variance.nan_to_num(posinf=0) * dual
        return get_differential(image), -get_differential(product)

    @override
    def solve(self, residual: Tensor, variance: Tensor) -> Tensor:
        image_change, error_change = self._compute_differentials(residual, variance)
        solution = self._system.solve(residual + error_change, variance.detach())
        return self._system.compute_image(solution) + image_change

    @override
    def solve_dual(self, residual: Tensor, variance: Tensor) -> Tensor:
        _, error_change = self._compute_differentials(residual, variance)
        return self._system.solve_dual(residual + error_change, variance.detach())

    @override
    def compute_image(self, solution: Tensor) -> Tensor:
        return solution

    @override
    def get_diagonal(self, like: Tensor) -> Tensor:
        return self._system.get_diagonal(like)

    @override
    def build_eigenbasis(self) -> Eigenbasis | None:
        return self._system.build_eigenbasis()


def track_pattern_gradients(step: DataStep, patterns: Patterns) -> bool:
    """Make ``step`` differentiable in its ``patterns``; return False if they are constant."""
    is_trainable = isinstance(patterns.line_patterns or patterns, TrainablePatterns)
    if is_trainable:
        step.system = _DifferentiableSystem(patterns, step.prior)
    return is_trainable
