"""A stationary prior with a point scan: G is Σ with permuted pixels, so the DCT diagonalises it."""

from torch import Tensor
from typing_extensions import override

from spyrit_deepem.operators.base import Operator
from spyrit_deepem.operators.transforms import get_cosine_transform
from spyrit_deepem.solvers.priors import StationaryPrior
from spyrit_deepem.solvers.systems.base import Eigenbasis, System, clamp_spectrum
from spyrit_deepem.solvers.systems.iterative import solve_iteratively
from spyrit_deepem.utils.tensors import CachedTensor


class RasterSystem(System):
    """The system of an operator that permutes the pixels. Its solutions are the DCT of ``Hᵀ z``."""

    def __init__(self, operator: Operator, prior: StationaryPrior) -> None:
        super().__init__(operator)
        self._cosine = get_cosine_transform(prior.shape)
        self._spectrum = CachedTensor(clamp_spectrum(prior.spectrum).flatten())
        variances = self._cosine.square_entries().transpose(prior.spectrum)
        self._diagonal = CachedTensor(operator.measure(variances))

    def _project_values(self, values: Tensor) -> Tensor:
        return self._cosine(self._operator.adjoint(values)).flatten(1)

    def _multiply_gram(self, dual: Tensor) -> Tensor:
        return self._operator.measure(self.compute_image(self._project_values(dual)))

    def _invert_pooled(self, residual: Tensor, variance: Tensor) -> Tensor:
        coordinates = self.solve(residual, variance).unflatten(1, self._operator.shape)
        return self._operator.measure(self._cosine.transpose(coordinates))

    @override
    def solve(self, residual: Tensor, variance: Tensor) -> Tensor:
        if variance.shape[1] == 1:
            return self._project_values(residual) / (self._spectrum.cast_like(residual) + variance)
        arguments = (self.get_diagonal(residual), residual, variance)
        dual = solve_iteratively(self._multiply_gram, self._invert_pooled, *arguments)
        return self._project_values(dual)

    @override
    def compute_image(self, solution: Tensor) -> Tensor:
        coefficients = self._spectrum.cast_like(solution) * solution
        return self._cosine.transpose(coefficients.unflatten(1, self._operator.shape))

    @override
    def build_eigenbasis(self) -> Eigenbasis:
        return Eigenbasis(self._spectrum, self._project_values)
