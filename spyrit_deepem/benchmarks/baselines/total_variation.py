"""deepinv's total-variation (TV) reconstruction of the differenced measurements."""

import deepinv
import torch
from torch import Tensor

from spyrit_deepem.deepinv import SplitHadamardCamera
from spyrit_deepem.metrics import psnr

#: Candidate regularisation weights, relative to the noise's standard deviation.
#: The optimum for photographs is between 0.4 and 0.9, and increases with the noise.
_CANDIDATE_WEIGHTS = (0.25, 0.32, 0.4, 0.5, 0.63, 0.8, 1.0, 1.3)
#: Doubling both counts changes the PSNR at the best weight by less than 0.1 dB.
_ITERATION_COUNT = 30
_PROX_ITERATION_COUNT = 5


def build_tv_prior() -> deepinv.optim.TVPrior:
    """Build deepinv's TV prior, whose proximal operator resumes from its last solution."""
    prior = deepinv.optim.TVPrior()
    # With the default primal step of 0.01, these iterations stop several dB short of the solution.
    # The larger step is stable only without the over-relaxation rho.
    prior.TVModel = deepinv.models.TVDenoiser(tau=1.0, rho=1.0, n_it_max=_PROX_ITERATION_COUNT)
    return prior


@torch.no_grad()
def reconstruct_tv(y: Tensor, physics: SplitHadamardCamera, weight: float) -> Tensor:
    """Minimise the least-squares error plus a TV penalty, by proximal gradient descent.

    Args:
        y: The output of ``physics``.
        physics: The camera.
        weight: The weight of the penalty, relative to the noise's standard deviation.

    Returns:
        The images ``(B, C, h, w)``.
    """
    differences, differenced_physics = physics.differenced(y)
    noise_std = float(differenced_physics.noise_model.sigma.mean())
    model = deepinv.optim.PGD(
        data_fidelity=deepinv.optim.L2(),
        prior=build_tv_prior(),
        lambda_reg=weight * noise_std,
        stepsize=1.0,
        max_iter=_ITERATION_COUNT,
    )
    return model(differences, differenced_physics)


def tune_tv_weight(images: Tensor, physics: SplitHadamardCamera) -> float:
    """Return the ``weight`` with the highest mean PSNR on training ``images`` ``(B, 1, h, w)``."""
    with torch.random.fork_rng([images.device] if images.is_cuda else []):
        torch.manual_seed(0)
        y = physics(images)

    def compute_mean_psnr(weight: float) -> float:
        return float(psnr(reconstruct_tv(y, physics, weight), images).mean())

    return max(_CANDIDATE_WEIGHTS, key=compute_mean_psnr)
