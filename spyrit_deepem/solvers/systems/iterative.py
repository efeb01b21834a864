"""The iterative solution of ``(G + V) z = r`` for unequal variances and missing measurements."""

from collections.abc import Callable

import torch
from torch import Tensor

from spyrit_deepem.solvers.conjugate_gradients import LinearMap, solve_conjugate_gradients

#: Maps ``(B, M)`` residuals ``r`` and ``(B, 1)`` variances ``s`` to about ``(G + s)⁻¹ r``.
PooledInverse = Callable[[Tensor, Tensor], Tensor]
#: The maximum factor by which the preconditioner is rescaled for a nearly noiseless measurement.
_MAX_RESCALING = 1e4


def solve_iteratively(
    multiply_gram: LinearMap,
    invert_pooled: PooledInverse,
    prior_variance: Tensor,
    residual: Tensor,
    variance: Tensor,
) -> Tensor:
    """Solve by conjugate gradients, preconditioned by the inverse for the mean variance.

    Args:
        multiply_gram: The product with G.
        invert_pooled: The inverse for one variance per image, or an approximation of it.
        prior_variance: ``(M,)``: the typical prior variance of each measurement.
        residual: ``(B, M)``.
        variance: ``(B, 1)`` or ``(B, M)``; infinite where a measurement is missing.

    Returns:
        ``z``, of shape ``(B, M)``; zero where a measurement is missing.

    Raises:
        ConvergenceError: If the iterations do not reach their tolerance.
    """
    finite_variance = variance.detach().nan_to_num(torch.nan, posinf=0)
    present_count = variance.isfinite().sum(1, keepdim=True).clamp_min(1)
    mean_variance = finite_variance.sum(1, keepdim=True) / present_count
    prior_variance = prior_variance + torch.finfo(residual.dtype).tiny
    # A diagonal rescaling compensates for the unequal variances, and is zero for infinite ones.
    rescaling = (prior_variance + mean_variance) / (prior_variance + variance.detach())
    weights = rescaling.clamp_max(_MAX_RESCALING).sqrt()

    def apply_preconditioner(values: Tensor) -> Tensor:
        return weights * invert_pooled(weights * values, mean_variance)

    return solve_preconditioned(multiply_gram, apply_preconditioner, residual, variance)


def solve_preconditioned(
    multiply_gram: LinearMap, apply_preconditioner: LinearMap, residual: Tensor, variance: Tensor
) -> Tensor:
    """Solve as :func:`solve_iteratively` does, with a given preconditioner.

    Args:
        multiply_gram: The product with G.
        apply_preconditioner: An approximate inverse, which is zero at missing measurements.
        residual: ``(B, M)``.
        variance: ``(B, 1)`` or ``(B, M)``; infinite where a measurement is missing.

    Returns:
        ``z``, of shape ``(B, M)``; zero where a measurement is missing.
    """
    presence = variance.isfinite().to(residual.dtype)
    variance = variance.nan_to_num(torch.nan, posinf=0)

    def apply_matrix(dual: Tensor) -> Tensor:
        return presence * multiply_gram(dual).addcmul(variance, dual)

    differentiate = residual.requires_grad or variance.requires_grad
    return solve_conjugate_gradients(
        apply_matrix, apply_preconditioner, presence * residual, differentiate=differentiate
    )
