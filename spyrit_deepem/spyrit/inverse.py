"""The Bayesian data step as a SPyRiT inverse operator."""

from collections.abc import Sequence

import torch
from spyrit.core import inverse, meas
from torch import Tensor, nn

from spyrit_deepem.calibration.pipeline import calibrate
from spyrit_deepem.calibration.readings import CalibrationOptions, Readings
from spyrit_deepem.networks.denoisers import DenoiserModel
from spyrit_deepem.operators.base import Patterns
from spyrit_deepem.solvers.adaptive import AdaptiveStep, build_data_step
from spyrit_deepem.solvers.priors import MeasuredPrior, Prior
from spyrit_deepem.solvers.steps import DataStep, Step
from spyrit_deepem.spyrit.layout import BatchLayout, OperatorLayout
from spyrit_deepem.spyrit.priors import convert_prior_mean, convert_sigma
from spyrit_deepem.spyrit.state import build_learned_step, load_data_step, save_data_step
from spyrit_deepem.spyrit.trainable import track_pattern_gradients
from spyrit_deepem.utils.tensors import RealArray


def _extract_diagonal(covariance: Tensor | None, count: int) -> Tensor:
    """Return the ``(..., M)`` variances in a diagonal covariance of shape ``(..., M, M)``."""
    if covariance is None or covariance.shape[-2:] != (count, count):
        raise ValueError(f"without var, expected a Gamma of shape (..., {count}, {count})")
    variance = covariance.diagonal(0, -2, -1)
    if covariance.count_nonzero() > variance.count_nonzero():
        raise ValueError("Gamma must be diagonal: correlated noise is not supported")
    return variance


class BayesianCompletion(inverse.TikhonovMeasurementPriorDiag):
    r"""The Bayesian data step, with the interface of the ``tikho`` module of ``DCNet``.

    .. math:: \bar f = f + \Sigma H^\top (H \Sigma H^\top + V)^{-1} (m - H f)

    The state dict holds the whole step. Loading the state of this class, of a ``DCNet`` or of a
    ``TikhoNet`` replaces the step, because a denoiser is specific to the step it was trained with.

    Args:
        meas_op: The operator :math:`H`.
        sigma: :math:`\Sigma`: a covariance, used as given; a prior object; or None for the built-in
            prior, scaled to each image.
        solver: ``"exact"``, ``"taylor"`` or ``"diagonal"``.
        taylor_order: The order of the Taylor series; the paper's is 1.
        sigma_domain: ``"hadamard"`` as for ``DCNet``, or ``"image"`` as for ``TikhoNet``. The
            default is ``"hadamard"`` for ``HadamSplit2d``, and ``"image"`` for other operators.
        pool_variance: Whether to use one noise variance per image; by default, where the
            variances agree.
        prior_mean: A number or an image; by default, the measured mean of each image.

    Attributes:
        first_step: The step of the first iteration.
        later_step: The step of the other iterations, or None if it is the same.

    Raises:
        TypeError: If ``meas_op`` is not a SPyRiT operator.
        ValueError: If an argument is invalid, or does not fit the operator.

    Example:
        >>> import torch
        >>> acqu = meas.HadamSplit2d(8, 16)
        >>> differences = acqu.measure_H(torch.rand(2, 1, 8, 8))
        >>> BayesianCompletion(acqu).forward_no_prior(differences, torch.tensor(0.1)).shape
        torch.Size([2, 1, 8, 8])
    """

    def __init__(
        self,
        meas_op: meas.Linear,
        sigma: Prior | RealArray | None = None,
        *,
        solver: str = "exact",
        taylor_order: int = 1,
        sigma_domain: str | None = None,
        pool_variance: bool | None = None,
        prior_mean: RealArray | None = None,
    ) -> None:
        # The base constructor would invert a dense covariance.
        nn.Module.__init__(self)
        if pool_variance not in (None, False, True):
            raise ValueError(f"pool_variance must be None, True or False, got {pool_variance!r}")
        self.meas_op = meas_op
        self.layout = OperatorLayout(meas_op)
        self.pool_variance = pool_variance
        with torch.no_grad():
            patterns = self.layout.get_patterns()
        self.prior_mean = convert_prior_mean(prior_mean, patterns.shape)
        prior = convert_sigma(sigma, sigma_domain, self.layout)
        self.first_step: Step = build_data_step(patterns, prior, solver, taylor_order)
        self.later_step: Step | None = None
        self.register_state_dict_post_hook(save_data_step)
        self.register_load_state_dict_pre_hook(load_data_step)

    @property
    def uses_builtin_prior(self) -> bool:
        """Whether no step depends on a user's covariance, mean image or trained parameters."""
        has_mean_image = self.prior_mean is not None and self.prior_mean.ndim > 0
        is_adaptive = isinstance(self.first_step, AdaptiveStep)
        return is_adaptive and self.later_step is None and not has_mean_image

    @property
    def has_default_settings(self) -> bool:
        """Whether this is the step of ``BayesianCompletion(meas_op)``."""
        is_exact = self.uses_builtin_prior and self.first_step.solver == "exact"
        return is_exact and self.prior_mean is None and self.pool_variance is None

    def make_steps_trainable(self, iterations: int) -> None:
        """Replace the steps after the first, or the only one, by a trainable diagonal step."""
        assert isinstance(self.first_step, DataStep)
        step = build_learned_step(self.layout).initialize_from_prior(self.first_step.prior)
        if iterations == 1:
            self.first_step = step
        else:
            self.later_step = step

    def describe_batch(self, shape: tuple[int, ...]) -> BatchLayout:
        """Determine the scans of measurements of ``shape``.

        A user's covariance describes one line, so it keeps the lines of a line scan separate.

        Raises:
            ValueError: If ``shape`` does not fit the operator.
        """
        return self.layout.describe_batch(shape, join_lines=self.uses_builtin_prior)

    def get_step(self, patterns: Patterns) -> Step:
        """Return the first step for ``patterns``, which differ between calls if ``acqu`` does."""
        step = self.first_step
        if patterns is step.operator or patterns == step.operator:
            return step
        if not isinstance(step, DataStep) or isinstance(step.prior, MeasuredPrior):
            raise ValueError(
                "the patterns of acqu have changed or are trainable, but the data step is stored "
                "for the previous ones only; build a new network, with a sigma of the whole image"
            )
        prior = None if isinstance(step, AdaptiveStep) else step.prior
        step = build_data_step(patterns, prior, step.solver, step.taylor_order)
        if not track_pattern_gradients(step, patterns):
            self.first_step = step
        return step

    def build_model(self, batch: BatchLayout, denoisers: Sequence[nn.Module]) -> DenoiserModel:
        """Build the model in which a data step precedes each of ``denoisers``."""
        first_step = self.get_step(batch.patterns)
        later_steps = [self.later_step or first_step] * (len(denoisers) - 1)
        steps = [first_step, *later_steps]
        return DenoiserModel(steps, denoisers, batch, prior_mean=self.prior_mean)

    def forward(self, x: Tensor, x_0: Tensor | None, var: Tensor | None = None) -> Tensor:
        """Update an estimate of the images.

        The call ``tikho(m, Gamma)`` of ``TikhoNet`` works too. It starts from the prior mean, and
        ``Gamma``, of shape ``(..., M, M)``, is the diagonal matrix :math:`V`.

        Args:
            x: The preprocessed measurements :math:`m`, of shape ``(..., M)``.
            x_0: The estimate :math:`f`, in the shape of SPyRiT's images; None for the prior mean.
            var: The diagonal of :math:`V`. It broadcasts against ``x``.

        Returns:
            The updated images.

        Raises:
            ValueError: If the last axis of ``x`` or ``var`` does not have length M, or ``Gamma``
                is not a diagonal matrix.
        """
        count = self.layout.get_patterns(is_paired=False).count
        if var is None:
            x_0, var = None, _extract_diagonal(x_0, count)
        if x.shape[-1:] != (count,) or var.shape[-1:] not in ((), (1,), (count,)):
            raise ValueError(
                f"x has shape {tuple(x.shape)} and var has shape {tuple(var.shape)}; "
                f"expected (..., {count})"
            )
        batch = self.describe_batch(x.shape)
        variance = batch.flatten_scans(var.to(x).expand_as(x))
        readings = Readings(batch.flatten_scans(x), "differences", variance=variance)
        options = CalibrationOptions(face_value=True, pool_variance=self.pool_variance)
        measurements = calibrate(readings, batch.cache, options).measurements
        if x_0 is None:
            images = self.build_model(batch, [nn.Identity()])(measurements, batch.cache)
        else:
            step = self.get_step(batch.patterns)
            estimate = batch.from_denoiser_layout(x_0)
            images = step(step.fit_amplitude(measurements), estimate).image
        return batch.to_spyrit_layout(images)

    def forward_no_prior(self, x: Tensor, var: Tensor) -> Tensor:
        """Reconstruct images from the prior mean.

        Args:
            x: The preprocessed measurements, of shape ``(..., M)``.
            var: Their variance. It broadcasts against ``x``.

        Returns:
            The images.
        """
        return self.forward(x, None, var)
