"""The Bayesian data step, and its three solvers.

With ``G = H Σ Hᵀ``, ``V = diag v`` and ``r = m - H f``, the step is ``f̄ = f + Σ Hᵀ G⁻¹ P r``:

========  ==================================================================
exact     ``P = G (G + V)⁻¹``
diagonal  ``P = diag(G) / (diag(G) + v)``
taylor    ``P = Q - Q (V - Σ̃) G⁻¹ Q``, with ``Q = G (G + Σ̃)⁻¹`` and a scalar Σ̃
========  ==================================================================

Each solver reduces ``G⁻¹ P r`` to ``(G + S)⁻¹ t``, with a vector ``t`` and a diagonal shift ``S``.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn
from typing_extensions import override

from spyrit_deepem.acquisition.measurements import Measurements
from spyrit_deepem.operators.base import Operator, Patterns
from spyrit_deepem.operators.sizes import parse_integer
from spyrit_deepem.solvers.priors import Prior, StationaryPrior
from spyrit_deepem.solvers.systems import build_system
from spyrit_deepem.solvers.systems.base import System
from spyrit_deepem.utils.precision import use_full_precision
from spyrit_deepem.utils.tensors import reshape_to_broadcast
from spyrit_deepem.utils.tracing import run_untraced

SOLVERS = ("exact", "taylor", "diagonal")


def check_solver(solver: str, taylor_order: int = 1) -> None:
    """Check the arguments that select a solver.

    Raises:
        TypeError: If ``taylor_order`` is not an integer.
        ValueError: If ``solver`` is not in ``SOLVERS``, or ``taylor_order`` is negative.
    """
    if solver not in SOLVERS:
        raise ValueError(f"unknown solver {solver!r}; expected one of {', '.join(SOLVERS)}")
    if parse_integer(taylor_order, "taylor_order") < 0:
        raise ValueError(f"taylor_order must be non-negative, got {taylor_order}")


def compute_wiener_gain(prior_variance: Tensor, noise_variance: Tensor) -> Tensor:
    """Compute ``prior / (prior + noise)``, which is zero where a measurement is missing."""
    total_variance = prior_variance + noise_variance
    return prior_variance / total_variance.clamp_min(torch.finfo(prior_variance.dtype).tiny)


@dataclass(frozen=True)
class Update:
    """The result of a data step, as a denoiser receives it.

    Attributes:
        image: ``(B, *shape)``: the updated estimate ``f̄``.
        correction: ``f̄ - f``.
        solution: The solution of the step's linear system, in that system's coordinates.
        step: The step that computed it.
        measurements: The input of the step.
    """

    image: Tensor
    correction: Tensor
    solution: Tensor
    step: "Step"
    measurements: Measurements

    def estimate_noise_std(self) -> Tensor:
        """Estimate the ``(B,)`` standard deviation of the measurement noise in a pixel."""
        with torch.no_grad(), use_full_precision(self.image):
            noise = self.measurements.simulate_noise()
            noise_image, _ = self.step.compute_correction(noise, self.measurements)
            return noise_image.flatten(1).square().mean(1).sqrt()


class Step(nn.Module, ABC):
    """A linear update of an image from its residual, in the dtype and on the device of its input.

    Args:
        operator: The measurement operator.
    """

    def __init__(self, operator: Operator) -> None:
        super().__init__()
        self.operator = operator

    @property
    def has_dense_matrices(self) -> bool:
        """Whether the step multiplies by large matrices, which favours large batches."""
        return False

    def fit_amplitude(self, measurements: Measurements) -> Measurements:
        """Return the measurements with the amplitude of the prior, if this step estimates it."""
        return measurements

    @abstractmethod
    def compute_correction(
        self, residual: Tensor, measurements: Measurements
    ) -> tuple[Tensor, Tensor]:
        """Compute ``f̄ - f`` for a ``(B, M)`` residual, and the solution that it derives from."""

    def compute_flat_residual(self, measurements: Measurements) -> Tensor:
        """Compute the ``(B, M)`` residual of flat images at the measured means."""
        flat_response = self.operator.get_flat_response(measurements.values)
        return measurements.values.addcmul(measurements.mean, flat_response, value=-1)

    def forward(self, measurements: Measurements, estimate: Tensor | None = None) -> Update:
        """Apply the step.

        Args:
            measurements: A batch of B scans.
            estimate: The current images ``f``; by default, flat images at the measured means.

        Returns:
            The updated images, with the intermediate results that denoisers use.

        Raises:
            ValueError: If the measurements do not match the operator.
        """
        values = measurements.values
        if values.ndim != 2 or values.shape[1] != self.operator.count:
            raise ValueError(
                f"measurements have shape {tuple(values.shape)}; "
                f"expected (B, {self.operator.count})"
            )
        with use_full_precision(values):
            if estimate is None:
                residual = self.compute_flat_residual(measurements)
                estimate = reshape_to_broadcast(measurements.mean, self.operator.shape)
            else:
                estimate = estimate.to(values.dtype)
                residual = values - self.operator.measure(estimate)
            correction, solution = self.compute_correction(residual, measurements)
        return Update(correction + estimate, correction, solution, self, measurements)


def _compute_relative_variance(measurements: Measurements) -> Tensor:
    """Divide the noise variance by the amplitude, which is equivalent to scaling the prior."""
    variance = measurements.variance
    amplitude = measurements.amplitude
    if amplitude is None:
        return variance
    if not amplitude.requires_grad:
        return variance / amplitude
    # An infinite variance would make the gradient of the amplitude NaN.
    relative_variance = variance.nan_to_num(posinf=0) / amplitude
    return relative_variance.masked_fill(variance.isinf(), torch.inf)


class DataStep(Step):
    """The Bayesian data step with a fixed prior.

    Args:
        operator: The patterns, or any other linear operator.
        prior: The covariance of the image; by default, the built-in prior.
        solver: ``"exact"``, ``"taylor"`` or ``"diagonal"``.
        taylor_order: The order of the Taylor series; the paper uses 1.

    Raises:
        ValueError: If the solver is unknown, or does not support the operator.
    """

    def __init__(
        self,
        operator: Operator,
        prior: Prior | None = None,
        solver: str = "exact",
        taylor_order: int = 1,
    ) -> None:
        super().__init__(operator)
        check_solver(solver, taylor_order)
        if solver == "diagonal" and not isinstance(operator, Patterns):
            raise ValueError(
                "solver='diagonal' inverts H Σ Hᵀ without noise, which a matrix-free operator "
                "does not support; use solver='exact' or 'taylor'"
            )
        self.prior = StationaryPrior.natural(operator.shape[-2:]) if prior is None else prior
        self.solver = solver
        self.taylor_order = taylor_order

    @property
    @override
    def has_dense_matrices(self) -> bool:
        return not isinstance(self.prior, StationaryPrior)

    @cached_property
    @run_untraced
    def system(self) -> System:
        """The linear system, which is built at first use."""
        return build_system(self.operator, self.prior)

    def __getstate__(self) -> dict[str, object]:
        # Cached properties hold factorisations, which are large and can be rebuilt.
        state = {}
        for name, value in vars(self).items():
            class_attribute = getattr(type(self), name, None)
            if not isinstance(class_attribute, cached_property):
                state[name] = value
        return state

    def _reduce_diagonal(self, residual: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        """Return the right-hand side ``t`` and the shift ``S`` of the diagonal solver."""
        gain = compute_wiener_gain(self.system.get_diagonal(residual), variance)
        return gain * residual, torch.zeros_like(variance[:, :1])

    def _reduce_taylor(
        self, residual: Tensor, variance: Tensor, measurements: Measurements
    ) -> tuple[Tensor, Tensor]:
        """Return the right-hand side ``t`` and the shift ``S`` of the Taylor solver."""
        is_missing = variance.isinf()
        # The series converges if its centre Σ̃ bounds V.
        center = variance.masked_fill(is_missing, 0).amax(1, keepdim=True)
        if measurements.variance_bound is not None:
            center = torch.maximum(center, measurements.variance_bound / measurements.prior_scale)
        excess = (variance - center).masked_fill(is_missing, 0)
        shift = center
        if torch.compiler.is_exporting():
            # A graph cannot iterate around missing measurements, so it returns NaN for their image.
            shift = center.masked_fill(is_missing.any(1, keepdim=True), torch.nan)
        elif is_missing.any():
            shift = torch.where(is_missing, torch.inf, center)
        right_hand_side = residual
        for _ in range(self.taylor_order):
            right_hand_side = residual - excess * self.system.solve_dual(right_hand_side, shift)
        return right_hand_side, shift

    @override
    def compute_correction(
        self, residual: Tensor, measurements: Measurements
    ) -> tuple[Tensor, Tensor]:
        variance = _compute_relative_variance(measurements)
        if self.solver == "diagonal":
            residual, variance = self._reduce_diagonal(residual, variance)
        elif self.solver == "taylor":
            residual, variance = self._reduce_taylor(residual, variance, measurements)
        solution = self.system.solve(residual, variance)
        return self.system.compute_image(solution), solution

    @override
    def extra_repr(self) -> str:
        return f"{self.operator!r}, {type(self.prior).__name__}, solver={self.solver!r}"
