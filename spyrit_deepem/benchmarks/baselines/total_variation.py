"""deepinv's total-variation (TV) reconstruction, for any linear physics."""

import deepinv
import torch
from deepinv.physics import LinearPhysics
from scipy.optimize import fminbound
from torch import Tensor

from spyrit_deepem.deepinv import SplitHadamardCamera
from spyrit_deepem.metrics import psnr

#: The decimal logarithm of the weight: its range, and the tolerance of the search.
_LOG_WEIGHT_BOUNDS = (-4, 0.5)
_LOG_WEIGHT_TOLERANCE = 0.05
#: For a camera's orthonormal rows, doubling both counts changes the PSNR by less than 0.1 dB.
_ITERATION_COUNT = 30
_PROX_ITERATION_COUNT = 5


@torch.no_grad()
def reconstruct_tv(
    y: Tensor, physics: LinearPhysics, weight: float, iteration_count: int = _ITERATION_COUNT
) -> Tensor:
    """Minimise the least-squares error plus a TV penalty by FISTA, from a grey image.

    Args:
        y: The output of ``physics``. The halves of a split camera are differenced.
        physics: The operator.
        weight: The weight of the penalty, relative to the squared norm of the operator.
        iteration_count: The number of FISTA iterations.

    Returns:
        The images ``(B, C, h, w)``.
    """
    if isinstance(physics, SplitHadamardCamera):
        y, physics = physics.differenced(y)
    start = torch.full_like(physics.A_adjoint(y), 0.5)
    squared_norm = float(physics.compute_sqnorm(start[:1], verbose=False))
    prior = deepinv.optim.TVPrior()
    # With the default primal step of 0.01, these iterations stop several dB short of the solution.
    # The larger step is stable only without the over-relaxation rho.
    prior.TVModel = deepinv.models.TVDenoiser(tau=1.0, rho=1.0, n_it_max=_PROX_ITERATION_COUNT)
    options = {"lambda_reg": weight * squared_norm, "stepsize": 1 / squared_norm}
    model = deepinv.optim.FISTA(deepinv.optim.L2(), prior, max_iter=iteration_count, **options)
    return model(y, physics, init=(start, start))


def tune_tv_weight(images: Tensor, physics: LinearPhysics, **options: int) -> float:
    """Return the ``weight`` with the highest mean PSNR on the first channel of ``images``.

    Args:
        images: The training images ``(B, C, h, w)``.
        physics: The operator, with its noise model.
        **options: Further arguments of :func:`reconstruct_tv`.
    """
    with torch.random.fork_rng([images.device] if images.is_cuda else []):
        torch.manual_seed(0)
        y = physics(images)

    def compute_loss(log_weight: float) -> float:
        estimates = reconstruct_tv(y, physics, 10**log_weight, **options)
        return -float(psnr(estimates, images)[:, 0].mean())

    return float(10 ** fminbound(compute_loss, *_LOG_WEIGHT_BOUNDS, xtol=_LOG_WEIGHT_TOLERANCE))
