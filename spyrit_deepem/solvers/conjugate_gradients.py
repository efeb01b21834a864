"""Batched preconditioned conjugate gradients, with an implicit backward pass."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from spyrit_deepem.utils.precision import use_full_precision

#: A linear map that acts on each row of a ``(B, M)`` batch.
LinearMap = Callable[[Tensor], Tensor]
#: Preconditioned systems take tens of iterations, so one that reaches this limit has stalled.
MAX_ITERATIONS = 2000
#: The relative residual, in the norm of the preconditioner, at which a row has converged.
TOLERANCE = {torch.float32: 1e-5, torch.float64: 1e-11}
#: Each convergence test synchronises an accelerator, so it runs once per this many iterations.
_ACCELERATOR_TEST_INTERVAL = 4


class ConvergenceError(ArithmeticError):
    """An iterative solver did not reach its tolerance. No partial result is returned.

    Example:
        >>> issubclass(ConvergenceError, ArithmeticError)
        True
    """


def _dot_rows(first_rows: Tensor, second_rows: Tensor) -> Tensor:
    return torch.linalg.vecdot(first_rows, second_rows)[:, None]


def _run_iterations(
    apply_matrix: LinearMap, apply_preconditioner: LinearMap, right_hand_side: Tensor
) -> Tensor:
    """Iterate from zero until the residual energy of every row is within the tolerance."""
    tolerance = TOLERANCE[right_hand_side.dtype]
    # Normalising each row keeps the squared norms within the floating-point range.
    min_scale = torch.finfo(right_hand_side.dtype).tiny
    scale = right_hand_side.abs().amax(1, keepdim=True).clamp_min(min_scale)
    residual = right_hand_side / scale
    solution = torch.zeros_like(residual)
    direction = apply_preconditioner(residual)
    initial_energy = _dot_rows(residual, direction)
    energy = initial_energy
    converged_energy = tolerance**2 * initial_energy.abs()
    test_interval = 1 if right_hand_side.is_cpu else _ACCELERATOR_TEST_INTERVAL
    for iteration in range(MAX_ITERATIONS + 1):
        # Converged rows are frozen, so that a result does not depend on the rest of its batch.
        # An indefinite preconditioner can make the energy negative while the residual is large.
        is_active = energy.abs() > converged_energy
        is_at_limit = iteration == MAX_ITERATIONS
        is_tested = is_at_limit or iteration % test_interval == 0
        if is_tested and not is_active.any():
            # NaN compares as converged; propagate it, as a direct solver would.
            return solution * torch.where(energy.isnan(), energy, scale)
        if is_at_limit:
            break
        product = apply_matrix(direction)
        curvature = _dot_rows(direction, product)
        step_size = torch.where(is_active, energy / curvature, 0)
        solution.addcmul_(step_size, direction)
        residual = residual.addcmul(step_size, product, value=-1)
        preconditioned = apply_preconditioner(residual)
        previous_energy = energy
        energy = _dot_rows(residual, preconditioned)
        beta = torch.where(is_active, energy / previous_energy, 0)
        direction = preconditioned.addcmul(beta, direction)
    relative_energy = (energy / initial_energy).nan_to_num().abs()
    relative_residual = float(relative_energy.max()) ** 0.5
    raise ConvergenceError(
        f"conjugate gradients have a relative residual of {relative_residual:.1e} after "
        f"{MAX_ITERATIONS} iterations; expected at most {tolerance:g}"
    )


class _SystemContext(Protocol):
    apply_matrix: LinearMap
    apply_preconditioner: LinearMap


class _ImplicitGradient(torch.autograd.Function):
    """``A⁻¹ (b - A x)`` at the solution ``x``: zero in value, but it carries the gradient."""

    @staticmethod
    def forward(
        ctx: _SystemContext,
        residual: Tensor,
        apply_matrix: LinearMap,
        apply_preconditioner: LinearMap,
    ) -> Tensor:
        ctx.apply_matrix = apply_matrix
        ctx.apply_preconditioner = apply_preconditioner
        return torch.zeros_like(residual)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: _SystemContext, gradient: Tensor) -> tuple[Tensor, None, None]:
        with use_full_precision(gradient):
            return _run_iterations(ctx.apply_matrix, ctx.apply_preconditioner, gradient), None, None


def solve_conjugate_gradients(
    apply_matrix: LinearMap,
    apply_preconditioner: LinearMap,
    right_hand_side: Tensor,
    *,
    differentiate: bool,
) -> Tensor:
    """Solve ``A x = b`` for each row of a batch.

    Args:
        apply_matrix: The product with the symmetric positive definite matrix ``A``.
        apply_preconditioner: The product with a symmetric approximation of its inverse.
        right_hand_side: ``b``, of shape ``(B, M)``.
        differentiate: Whether gradients reach ``right_hand_side`` and the tensors that
            ``apply_matrix`` uses. The backward pass costs one more solve, and stores no iterations.

    Returns:
        ``x``, of shape ``(B, M)``.

    Raises:
        TypeError: If ``right_hand_side`` is neither float32 nor float64.
        NotImplementedError: If ``torch.export`` is tracing.
        ConvergenceError: If a row has not converged after ``MAX_ITERATIONS``.
    """
    if right_hand_side.dtype not in TOLERANCE:
        raise TypeError(
            f"conjugate gradients require float32 or float64, got {right_hand_side.dtype}"
        )
    if torch.compiler.is_exporting():
        raise NotImplementedError(
            "torch.export cannot trace conjugate gradients; it requires Hadamard patterns or a "
            "matrix, and one noise variance per image"
        )
    with torch.no_grad():
        solution = _run_iterations(apply_matrix, apply_preconditioner, right_hand_side)
    if differentiate and torch.is_grad_enabled():
        residual = right_hand_side - apply_matrix(solution)
        return solution + _ImplicitGradient.apply(residual, apply_matrix, apply_preconditioner)
    return solution
