"""The data step as a data fidelity for deepinv's optimisers."""

from dataclasses import replace

import torch
from deepinv.optim import DataFidelity, L2Distance
from deepinv.physics import Physics
from torch import Tensor
from typing_extensions import override

from spyrit_deepem.acquisition.measurements import Measurements
from spyrit_deepem.deepinv.problem import Problem, build_problem
from spyrit_deepem.deepinv.step_factory import StepFactory
from spyrit_deepem.solvers.priors import Prior

#: The largest residual of a usable estimate, relative to that of a black image. An untrained
#: denoiser's output can exceed 2, and the adjoint of a split camera has about N·M/2.
_MAX_RELATIVE_RESIDUAL = 20
#: An outlying image with a smaller cosine to the adjoint is not a denoised default start.
_MIN_START_COSINE = 0.5
_GRADIENT_ADVICE = (
    "use the prox of BayesianFidelity, by HQS or by g_first=True in PGD, FISTA and PMD; gradient "
    "steps require a stepsize below the noise variance over the squared norm of the physics"
)
_START_ADVICE = "its default start is too large: pass init=(physics.A_dagger(y),) * 2"


def _compute_residual(x: Tensor, problem: Problem, measurements: Measurements) -> Tensor:
    """Compute ``H x − m``, with zeros for missing measurements."""
    predicted_values = problem.cache.operator.measure(problem.from_denoiser_layout(x))
    return (predicted_values - measurements.values).masked_fill(measurements.variance.isinf(), 0)


def _get_precision(measurements: Measurements) -> Tensor:
    """Return the inverse of the variance; noiseless measurements have a weight of 1."""
    return 1 / measurements.variance.masked_fill(measurements.variance == 0, 1)


@torch.no_grad()
def _find_outlying_images(x: Tensor, problem: Problem, measurements: Measurements) -> Tensor:
    """Find the ``(B,)`` images whose residual far exceeds that of a black image."""
    residual_norm = _compute_residual(x, problem, measurements).reshape(len(x), -1).norm(dim=1)
    value_norm = measurements.values.reshape(len(x), -1).norm(dim=1)
    return residual_norm > _MAX_RELATIVE_RESIDUAL * value_norm


def _check_divergence(diverged_images: Tensor, advice: str) -> None:
    """Raise if images that contradict their measurements are also far outside of [0, 1]."""
    if (diverged_images.abs() > _MAX_RELATIVE_RESIDUAL).any():
        maximum = diverged_images.abs().max()
        raise ValueError(f"the optimiser has diverged, to pixels of {maximum:.2g}; {advice}")


class BayesianFidelity(DataFidelity):
    r"""The noise-weighted least-squares fidelity, whose ``prox`` is the Bayesian data step.

    .. math:: f(x) = \frac{1}{2} (m - H x)^\top V^{-1} (m - H x)

    ``HQS`` with step size 1 and a plug-and-play prior is then Deep EM, and can be unfolded or
    trained as a deep equilibrium. The distance ``d`` does not receive the physics and its noise,
    so it is that of deepinv's ``L2``.

    Args:
        solver: ``"exact"``, ``"taylor"`` or ``"diagonal"`` (for Hadamard cameras only).
        prior: The image covariance; by default, the built-in one, scaled to each image.
        taylor_order: The order of the Taylor series; the paper's is 1.
        corrections: Whether to correct the faults that a scan reveals.

    Raises:
        TypeError: If ``prior`` is not a prior.
        ValueError: If ``solver`` or ``taylor_order`` is invalid.

    Example:
        >>> from deepinv.optim import ADMM, TVPrior
        >>> from spyrit_deepem.deepinv import SplitHadamardCamera
        >>> camera = SplitHadamardCamera(16, (1, 8, 8))
        >>> model = ADMM(BayesianFidelity(), TVPrior(), lambda_reg=0.01, max_iter=3)
        >>> model(camera(torch.rand(2, 1, 8, 8)), camera).shape
        torch.Size([2, 1, 8, 8])
    """

    def __init__(
        self,
        solver: str = "exact",
        prior: Prior | None = None,
        taylor_order: int = 1,
        *,
        corrections: bool = True,
    ) -> None:
        super().__init__()
        self.d = L2Distance()
        self._step_factory = StepFactory(solver, prior, taylor_order)
        self.corrections = corrections

    def _calibrate_batch(self, y: Tensor, physics: Physics) -> tuple[Problem, Measurements]:
        problem = build_problem(y, physics, self.corrections)
        calibration = problem.calibrate_readings(self.corrections)
        problem.report_faults(self, problem.part_diagnostics + calibration.diagnostics)
        return problem, calibration.measurements

    @override
    def fn(self, x: Tensor, y: Tensor, physics: Physics, *args: object, **kwargs: object) -> Tensor:
        """Compute :math:`f(x)` for each image, with shape ``(B,)``."""
        problem, measurements = self._calibrate_batch(y, physics)
        residual = _compute_residual(x, problem, measurements)
        weighted_squares = residual.square() * _get_precision(measurements)
        return weighted_squares.view(len(x), -1).sum(1) / 2

    @override
    def grad(
        self, x: Tensor, y: Tensor, physics: Physics, *args: object, **kwargs: object
    ) -> Tensor:
        """Compute the gradient of :meth:`fn`, with the shape of ``x``.

        Raises:
            ValueError: If ``x`` has diverged. A gradient step is only stable below a step size of
                twice the noise variance, divided by the squared norm of the operator.
        """
        problem, measurements = self._calibrate_batch(y, physics)
        _check_divergence(x[_find_outlying_images(x, problem, measurements)], _GRADIENT_ADVICE)
        residual = _compute_residual(x, problem, measurements)
        gradient = problem.cache.operator.adjoint(residual * _get_precision(measurements))
        return problem.to_denoiser_layout(gradient)

    @override
    def prox(
        self,
        x: Tensor,
        y: Tensor,
        physics: Physics,
        *args: object,
        gamma: Tensor | float = 1.0,
        **kwargs: object,
    ) -> Tensor:
        r"""Apply the data step, which is the proximal operator in the metric of the prior.

        .. math:: \arg\min_u \; \gamma f(u) + \frac{1}{2} (u - x)^\top \Sigma^{-1} (u - x)

        deepinv's optimisers start from :math:`A^\top y`, which an unnormalised operator scales by
        orders of magnitude. An image of ``x`` whose residual is over 20 times that of a black
        image is therefore replaced by a flat image at the measured mean.

        Args:
            x: The current images, of shape ``(B, C, H, W)``.
            y: The measurements.
            physics: The physics that produced them.
            *args: The options of iterative solvers, which are ignored.
            gamma: The factor on the prior covariance: a number, or one value per image.
            **kwargs: Further options of iterative solvers, which are ignored.

        Returns:
            Images with the shape of ``x``.

        Raises:
            ValueError: If such an image is not that start, but the residue that ``ADMM`` and
                ``DRS`` keep of it with a denoiser whose correction grows with its input.
        """
        problem, measurements = self._calibrate_batch(y, physics)
        step = self._step_factory.get_step(problem.cache)
        measurements = step.fit_amplitude(measurements)
        is_outlying = _find_outlying_images(x, problem, measurements)
        if is_outlying.any():
            cosine = torch.cosine_similarity(x.flatten(1), physics.A_adjoint(y).flatten(1))
            _check_divergence(x[is_outlying & (cosine.abs() < _MIN_START_COSINE)], _START_ADVICE)
        is_outlying = is_outlying.repeat_interleave(problem.rows_per_image)[:, None]
        estimate = problem.from_denoiser_layout(x)
        estimate = measurements.mean.where(is_outlying, estimate.flatten(1)).view_as(estimate)
        factor = torch.as_tensor(gamma).to(measurements.values).reshape(-1, 1)
        factor = factor.repeat_interleave(len(measurements) // len(factor), 0)
        measurements = replace(measurements, amplitude=factor * measurements.prior_scale)
        return problem.to_denoiser_layout(step(measurements, estimate).image)
