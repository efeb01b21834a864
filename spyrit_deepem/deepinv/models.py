"""Deep EM and its data step as reconstructors."""

from dataclasses import replace

import torch
from deepinv.models import Reconstructor
from deepinv.physics import Physics
from deepinv.utils import TensorList
from torch import Tensor, nn
from typing_extensions import override

from spyrit_deepem.calibration.readings import CalibrationOptions
from spyrit_deepem.deepinv.denoiser import PretrainedDenoiser
from spyrit_deepem.deepinv.problem import Problem, build_problem
from spyrit_deepem.deepinv.refinement import RefinementModel
from spyrit_deepem.deepinv.step_factory import StepFactory
from spyrit_deepem.networks.checkpoint import Checkpoint, load_model
from spyrit_deepem.networks.denoisers import DenoiserLike, DenoiserModel, list_denoisers, to_module
from spyrit_deepem.networks.linear import LinearModel
from spyrit_deepem.networks.model import Model
from spyrit_deepem.pipeline import PipelineOptions, PipelineOutput, run_pipeline
from spyrit_deepem.solvers.priors import Prior
from spyrit_deepem.utils.files import PathLike

#: The values of each metric by image and iteration, as ``deepinv.utils.plot_curves`` expects them.
Metrics = dict[str, list[list[float]]]


def _compute_convergence_metrics(iterates: list[Tensor], ground_truth: Tensor | None) -> Metrics:
    """Compute the relative change in each iteration, starting from a flat image, and the PSNR."""
    images = torch.stack(iterates, 1).detach().flatten(2)
    flat_image = images[:, :1].mean(2, keepdim=True).expand_as(images[:, :1])
    change = images.diff(dim=1, prepend=flat_image).norm(dim=2)
    norm = images.norm(dim=2).clamp_min(torch.finfo(images.dtype).tiny)
    metrics = {"residual": (change / norm).tolist()}
    if ground_truth is not None:
        squared_error = (images - ground_truth.flatten(1)[:, None]).square().mean(2)
        metrics["psnr"] = (-10 * squared_error.log10()).tolist()
    return metrics


class DeepEM(Reconstructor):
    r"""Bayesian data steps that alternate with a denoiser.

    .. math:: \bar x = x + \Sigma H^\top (H \Sigma H^\top + V)^{-1} (m - H x), \qquad x = D(\bar x)

    It accepts :class:`SplitHadamardCamera`, deepinv's ``SinglePixelCamera``, and any other real
    ``LinearPhysics`` with Gaussian, Poisson or Poisson-Gaussian noise, or a stack of them. Use
    :meth:`pretrained` for the shipped models.

    Args:
        denoiser: Called as ``denoiser(x, sigma)``, where ``sigma``, of shape ``(B,)``, is the
            standard deviation of the noise in each image. A list has one denoiser per iteration.
            With the default data step, a :class:`PretrainedDenoiser` receives that step's exact
            noise instead, and later iterations refine the residual.
        iterations: K, the number of data steps.
        solver: ``"exact"``, ``"taylor"`` or ``"diagonal"`` (for Hadamard cameras only).
        prior: The image covariance; by default, the built-in one, scaled to each image.
        taylor_order: The order of the Taylor series; the paper's is 1.
        device: The device of the denoiser.
        joint: Whether the channels of a Hadamard scan are spectral bands, to be reconstructed
            jointly. This requires a pretrained model, or the default data step alone.
        corrections: Whether to correct the faults that a scan reveals.

    Raises:
        TypeError: If ``denoiser`` is not callable, or ``prior`` is not a prior.
        ValueError: If an argument is invalid, or conflicts with a pretrained model.

    Example:
        >>> from deepinv.models import MedianFilter
        >>> from spyrit_deepem.deepinv import SplitHadamardCamera
        >>> camera = SplitHadamardCamera(16, (1, 8, 8))
        >>> model = DeepEM(MedianFilter(3), iterations=2)
        >>> model(camera(torch.rand(2, 1, 8, 8)), camera).shape
        torch.Size([2, 1, 8, 8])
    """

    def __init__(
        self,
        denoiser: DenoiserLike | None = None,
        iterations: int = 1,
        solver: str = "exact",
        prior: Prior | None = None,
        taylor_order: int = 1,
        device: str | torch.device = "cpu",
        *,
        joint: bool = False,
        corrections: bool = True,
    ) -> None:
        super().__init__()
        self._step_factory = StepFactory(solver, prior, taylor_order)
        self.denoiser = nn.Identity() if denoiser is None else to_module(denoiser)
        self.iterations = iterations
        self.joint = joint
        self.corrections = corrections
        list_denoisers(self.denoiser, iterations)
        is_default = self._step_factory.is_default and iterations == 1 and taylor_order == 1
        if isinstance(self.denoiser, Model) and not is_default:
            raise ValueError(
                "a pretrained model has its own data steps, so iterations, solver, prior and "
                f"taylor_order must keep their defaults; got {iterations=}, {solver=}, "
                f"prior={type(prior).__name__}, {taylor_order=}"
            )
        self.to(device)

    @staticmethod
    def pretrained(
        model: PathLike | Model = "fast",
        device: str | torch.device = "cpu",
        *,
        joint: bool = False,
        corrections: bool = True,
    ) -> "DeepEM":
        """Load a trained model, for reconstruction or fine-tuning.

        Args:
            model: ``"fast"``, ``"best"``, ``"linear"``, the path of a checkpoint, or its model.
            device: The device of the model.
            joint: Whether to reconstruct the channels of a Hadamard scan jointly.
            corrections: Whether to correct the faults that a scan reveals.

        Returns:
            The reconstructor, in evaluation mode.

        Raises:
            ValueError: If ``model`` is neither one of these names nor a valid checkpoint.

        Example:
            >>> DeepEM.pretrained("fast").training
            False
        """
        return DeepEM(load_model(model), device=device, joint=joint, corrections=corrections).eval()

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write a model from :meth:`pretrained` as a checkpoint that every interface can load.

        Args:
            path: The output file.
            overwrite: Whether to replace an existing file.

        Raises:
            ValueError: If this reconstructor has a user's denoiser.
        """
        if not isinstance(self.denoiser, Model):
            raise ValueError(
                f"a checkpoint cannot hold a {type(self.denoiser).__name__} denoiser; "
                "save state_dict() instead"
            )
        Checkpoint(self.denoiser).save(path, overwrite=overwrite)

    def _build_model(self, problem: Problem) -> Model:
        if isinstance(self.denoiser, Model):
            return self.denoiser
        if isinstance(self.denoiser, PretrainedDenoiser) and self._step_factory.is_default:
            return RefinementModel(self.denoiser.model, self.iterations)
        is_single_step = isinstance(self.denoiser, nn.Identity) and self.iterations == 1
        if is_single_step and self._step_factory.is_default:
            return LinearModel()
        steps = [self._step_factory.get_step(problem.cache)] * self.iterations
        denoisers = list_denoisers(self.denoiser, self.iterations)
        return DenoiserModel(steps, denoisers, problem, pass_noise_std=True)

    def _run_pipeline(
        self, problem: Problem, *, uncertainty: bool, keep_iterates: bool
    ) -> PipelineOutput:
        model = self._build_model(problem)
        model.check_operator(problem.cache.operator)
        if self.joint and not model.is_scale_invariant:
            raise ValueError(f"joint=True is not supported by a {model.kind!r} model")
        if self.joint and problem.cache.operator.requires_full_batch:
            raise ValueError("joint=True requires a Hadamard camera, got a matrix-free physics")
        options = PipelineOptions(
            CalibrationOptions(corrections=self.corrections),
            channel_count=problem.rows_per_image,
            joint=self.joint,
            uncertainty=uncertainty,
            keep_iterates=keep_iterates,
        )
        output = run_pipeline(problem.readings, problem.cache, model, options)
        output = replace(output, diagnostics=problem.part_diagnostics + output.diagnostics)
        return output.convert_layout(problem.to_denoiser_layout, (problem.shape[0], -1))

    @override
    def forward(
        self,
        y: Tensor | TensorList,
        physics: Physics,
        x_gt: Tensor | None = None,
        compute_metrics: bool = False,
        **kwargs: object,
    ) -> Tensor | tuple[Tensor, Metrics]:
        """Reconstruct a batch, and warn once about each kind of fault that calibration finds.

        Args:
            y: The measurements.
            physics: The physics that produced them, with its noise model.
            x_gt: The true images, for the PSNR of ``compute_metrics``.
            compute_metrics: Whether to return the residual and the PSNR of each iteration too.
            **kwargs: The arguments of other reconstructors, which are ignored.

        Returns:
            Images of shape ``(B, C, H, W)``, or a tuple of the images and the metrics.

        Raises:
            TypeError: If the physics or its noise model is not supported.
            ValueError: If ``y`` does not match the physics, or the physics the model.
        """
        problem = build_problem(y, physics, self.corrections)
        output = self._run_pipeline(problem, uncertainty=False, keep_iterates=compute_metrics)
        problem.report_faults(self, output.diagnostics)
        if compute_metrics:
            return output.image, _compute_convergence_metrics(output.iterates, x_gt)
        return output.image

    def reconstruct_with_details(
        self, y: Tensor | TensorList, physics: Physics, *, uncertainty: bool = True
    ) -> PipelineOutput:
        """Reconstruct a batch, and return the uncertainty and the diagnostics with the images.

        Args:
            y: The measurements.
            physics: The physics that produced them, with its noise model.
            uncertainty: Whether to estimate ``std``, the expected error of each pixel.

        Returns:
            ``image``, ``std``, ``diagnostics``, ``rank`` and the statistics of calibration.

        Shape:
            ``image`` and ``std`` are ``(B, C, H, W)``. ``noise_variance``, ``drift`` and
            ``missing_count`` are ``(B, C)`` for a Hadamard camera and ``(B, 1)`` otherwise; the
            image indices of a diagnostic refer to that array, flattened. For a stack, they refer to
            the array of one part, and ``noise_variance`` is 1, that of the whitened measurements.

        Raises:
            ValueError: If ``uncertainty`` is requested with a user's denoiser, solver or prior.

        Example:
            >>> from spyrit_deepem.deepinv import SplitHadamardCamera
            >>> camera = SplitHadamardCamera(64, (1, 16, 16))
            >>> y = camera(torch.rand(2, 1, 16, 16))
            >>> DeepEM.pretrained().reconstruct_with_details(y, camera).std.shape
            torch.Size([2, 1, 16, 16])
        """
        problem = build_problem(y, physics, self.corrections)
        return self._run_pipeline(problem, uncertainty=uncertainty, keep_iterates=False)


class LinearEM(DeepEM):
    """The Bayesian data step alone, which is the best linear estimate under the prior.

    Args:
        solver: ``"exact"``, ``"taylor"`` or ``"diagonal"`` (for Hadamard cameras only).
        prior: The image covariance; by default, the built-in one, scaled to each image.
        taylor_order: The order of the Taylor series; the paper's is 1.
        joint: Whether to reconstruct the channels of a Hadamard scan jointly. This requires the
            default solver and prior.
        corrections: Whether to correct the faults that a scan reveals.

    Example:
        >>> from spyrit_deepem.deepinv import SplitHadamardCamera
        >>> camera = SplitHadamardCamera(64, (1, 8, 8))
        >>> x = torch.rand(1, 1, 8, 8)
        >>> torch.allclose(LinearEM()(camera(x), camera), x, atol=1e-3)
        True
    """

    def __init__(
        self,
        solver: str = "exact",
        prior: Prior | None = None,
        taylor_order: int = 1,
        *,
        joint: bool = False,
        corrections: bool = True,
    ) -> None:
        super().__init__(None, 1, solver, prior, taylor_order, joint=joint, corrections=corrections)
