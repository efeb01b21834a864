"""Deep EM as a replacement for SPyRiT's ``DCNet``."""

import math
from collections import OrderedDict
from dataclasses import replace
from typing import Self

import torch
from spyrit.core import meas, recon
from torch import Tensor, nn
from typing_extensions import override

from spyrit_deepem.calibration.readings import CalibrationOptions, Readings
from spyrit_deepem.networks.checkpoint import load_model
from spyrit_deepem.networks.denoisers import DenoiserLike, list_denoisers, to_module
from spyrit_deepem.networks.linear import LinearModel
from spyrit_deepem.networks.model import Model
from spyrit_deepem.operators.base import Operator
from spyrit_deepem.pipeline import (
    PipelineOptions,
    PipelineOutput,
    calibrate_batch,
    reconstruct_calibration,
    run_pipeline,
)
from spyrit_deepem.solvers.priors import Prior
from spyrit_deepem.spyrit.inverse import BayesianCompletion
from spyrit_deepem.spyrit.layout import BatchLayout, OperatorLayout
from spyrit_deepem.spyrit.prep import UnsplitCalibrate, estimate_unit, interpret_preprocessing
from spyrit_deepem.spyrit.readings import reparameterize_noise
from spyrit_deepem.spyrit.state import StateDict, check_operator_state
from spyrit_deepem.utils.files import PathLike
from spyrit_deepem.utils.reporting import warn_about_faults
from spyrit_deepem.utils.tensors import RealArray, to_floating_tensor


def _check_acqu_state(net: "DeepEMNet", state_dict: StateDict, prefix: str, *_: object) -> None:
    """Reject another operator's state before torch copies its matrices into ``net.acqu``."""
    check_operator_state(net.acqu, state_dict, prefix + "acqu_modules.acqu.")


class DeepEMNet(recon.DCNet):
    r"""``DCNet`` with the exact data step, for any operator and any number of iterations.

    .. math:: \bar f^{(k)} = f^{(k)} + \Sigma H^\top (H \Sigma H^\top + V)^{-1} (m - H f^{(k)}),
        \qquad f^{(k+1)} = \mathcal{D}_k(\bar f^{(k)})

    With the built-in prior, each scan is calibrated as in :func:`spyrit_deepem.reconstruct`. With
    ``sigma``, ``pool_variance`` or ``learn_steps``, counts are interpreted as in ``DCNet``.

    Args:
        acqu: Any SPyRiT operator, or :class:`HadamSplit2d`. A dynamic operator needs its ``H_dyn``.
        prep: Any SPyRiT preprocessing, :class:`UnsplitCalibrate`, or a module whose ``sigma(y)``
            returns the variance of its output.
        sigma: :math:`\Sigma`: a covariance, used as given; a prior object; or None for the built-in
            prior, scaled to each image.
        denoi: :math:`\mathcal{D}`: a one-argument denoiser, or a list with one per iteration.
        iterations: K, the number of data steps, each followed by the denoiser.
        solver: ``"exact"``, ``"taylor"`` or ``"diagonal"``.
        taylor_order: The order of the Taylor series; the paper's is 1.
        sigma_domain: ``"hadamard"`` as for ``DCNet``, or ``"image"`` as for ``TikhoNet``. The
            default is ``"hadamard"`` for ``HadamSplit2d``, and ``"image"`` for other operators.
        pool_variance: Whether to use one noise variance per image; by default, where the pair
            sums agree with one.
        prior_mean: A number or an image; by default, the measured mean of each image.
        learn_steps: Whether to train the prior's standard deviations and the completion matrix of
            the steps after the first, or of the only step.
        joint: Whether to reconstruct the channels of each image jointly; see :meth:`pretrained`.
        corrections: Whether to correct the faults that a scan reveals.
        device: The device of the network.

    Shape:
        - Images: ``(B, C, H, W)``, or any other shape that ``acqu`` measures.
        - Measurements: ``(B, C, 2M)``; ``(B, C, M)`` from ``forward_H`` or an unsplit operator;
          ``(B, C, H, 2M)`` or ``(B, C, H, M)`` from a 1-D operator, which is a line scan.

    Raises:
        TypeError: If ``acqu`` is not a SPyRiT operator, or ``denoi`` is not callable.
        ValueError: If an argument is invalid, or does not fit the operator or the denoiser.

    Example:
        >>> from spyrit.core import nnet, noise, prep
        >>> acqu = meas.HadamSplit2d(16, 64, noise_model=noise.Poisson(10))
        >>> net = DeepEMNet(acqu, prep.UnsplitRescale(10), None, nnet.ConvNet(), iterations=2)
        >>> net(torch.rand(2, 1, 16, 16)).shape
        torch.Size([2, 1, 16, 16])
    """

    def __init__(
        self,
        acqu: meas.Linear,
        prep: nn.Module,
        sigma: Prior | RealArray | None = None,
        denoi: DenoiserLike | None = None,
        *,
        iterations: int = 1,
        solver: str = "exact",
        taylor_order: int = 1,
        sigma_domain: str | None = None,
        pool_variance: bool | None = None,
        prior_mean: RealArray | None = None,
        learn_steps: bool = False,
        joint: bool = False,
        corrections: bool = True,
        device: torch.device | str = "cpu",
    ) -> None:
        tikho = BayesianCompletion(
            acqu,
            sigma,
            solver=solver,
            taylor_order=taylor_order,
            sigma_domain=sigma_domain,
            pool_variance=pool_variance,
            prior_mean=prior_mean,
        )
        if learn_steps:
            tikho.make_steps_trainable(iterations)
        denoiser = nn.Identity() if denoi is None else to_module(denoi)
        recon_modules = OrderedDict(prep=prep, tikho=tikho, denoi=denoiser)
        # The constructor of DCNet would build its own data step.
        recon.FullNet.__init__(self, OrderedDict(acqu=acqu), recon_modules, device=device)
        self.iterations = iterations
        self.joint = joint
        self.corrections = corrections
        self._check_denoiser(tikho.first_step.operator)
        self.register_load_state_dict_pre_hook(_check_acqu_state)

    @classmethod
    def pretrained(
        cls,
        acqu: meas.Linear,
        prep: nn.Module,
        model: PathLike | Model = "fast",
        *,
        joint: bool = False,
        corrections: bool = True,
        device: torch.device | str = "cpu",
    ) -> Self:
        """Build a network from a trained model, in evaluation mode.

        Its ``denoi`` holds the whole model, data steps included, and cannot be called on images;
        use :class:`PretrainedDenoiser` for that. Its ``tikho`` equals the model's first data step.

        Args:
            acqu: Any SPyRiT operator, or :class:`HadamSplit2d`.
            prep: The preprocessing. Its α sets only the units of the output.
            model: ``"fast"``, ``"best"``, ``"linear"``, the path of a checkpoint, or a model.
            joint: Whether the channels of each image are a spectrum, to be reconstructed jointly.
            corrections: Whether to correct the faults that a scan reveals.
            device: The device of the network.

        Returns:
            The network.

        Raises:
            ValueError: If the model was trained for other patterns.

        Example:
            >>> from spyrit.core import noise, prep
            >>> acqu = meas.HadamSplit2d(16, 64, noise_model=noise.Poisson(10))
            >>> net = DeepEMNet.pretrained(acqu, prep.UnsplitRescale(10))
            >>> net(torch.rand(2, 1, 16, 16)).shape
            torch.Size([2, 1, 16, 16])
        """
        loaded_model = load_model(model).to(acqu.dtype)
        net = cls(
            acqu, prep, None, loaded_model, joint=joint, corrections=corrections, device=device
        )
        net.eval()
        return net

    @override
    def __setattr__(self, name: str, value: object) -> None:
        # nn.Module would register these beside SPyRiT's properties, where nothing reads them.
        if name == "acqu":
            self._replace_operator(value)
        elif name == "tikho" and not isinstance(value, BayesianCompletion):
            raise TypeError(f"tikho must be a BayesianCompletion, got {type(value).__name__}")
        elif name in ("prep", "tikho", "denoi"):
            setattr(self.recon_modules, name, to_module(value))  # type: ignore[arg-type]
        else:
            super().__setattr__(name, value)

    @torch.no_grad()
    def _replace_operator(self, acqu: meas.Linear) -> None:
        layout = OperatorLayout(acqu)
        patterns, expected_patterns = layout.get_patterns(), self.tikho.layout.get_patterns()
        if patterns != expected_patterns:
            raise ValueError(
                f"acqu has {patterns!r}; expected {expected_patterns!r}; "
                "build another network for new patterns"
            )
        self.acqu_modules.acqu = acqu
        self.tikho.meas_op = acqu
        self.tikho.layout = layout

    def _check_denoiser(self, patterns: Operator) -> None:
        """Reject the settings that ``denoi`` would ignore."""
        if not isinstance(self.denoi, Model):
            list_denoisers(self.denoi, self.iterations)
            if self.joint:
                raise ValueError("joint=True requires a model from DeepEMNet.pretrained")
            return
        self.denoi.check_operator(patterns)
        if self.iterations != 1 or not self.tikho.has_default_settings:
            raise ValueError(
                f"denoi is a {self.denoi.kind!r} model with its own data steps; sigma, iterations, "
                "solver, pool_variance, prior_mean and learn_steps must keep their defaults"
            )

    def _build_model(self, batch: BatchLayout, denoise: bool) -> Model:
        self._check_denoiser(batch.patterns)
        if isinstance(self.denoi, Model):
            return self.denoi if denoise else LinearModel()
        denoisers = list_denoisers(self.denoi, self.iterations) if denoise else [nn.Identity()]
        model: Model = self.tikho.build_model(batch, denoisers)
        return model

    def _follows_dcnet(self, readings: Readings) -> bool:
        """Check whether the variances are those of ``prep.sigma``, not those of calibration."""
        if self.tikho.uses_builtin_prior and self.tikho.pool_variance is None:
            return False
        if readings.detector is not None or readings.variance is not None:
            return True
        if isinstance(self.prep, UnsplitCalibrate) or readings.layout == "differences":
            return False
        # SPyRiT interprets readings without a noise model as photon counts, which are non-negative.
        return readings.layout == "pairs" or not (readings.counts < 0).any()

    def _run_pipeline(
        self, y: RealArray, *, denoise: bool = True, uncertainty: bool = False
    ) -> tuple[PipelineOutput, BatchLayout]:
        counts = to_floating_tensor(y, self.acqu.dtype)
        batch = self.tikho.describe_batch(counts.shape)
        readings = interpret_preprocessing(counts, batch, self.prep)
        calibration = CalibrationOptions(
            corrections=self.corrections and getattr(self.prep, "corrections", True),
            face_value=self._follows_dcnet(readings),
            pool_variance=self.tikho.pool_variance,
        )
        channel_shape = batch.batch_shape[-1:] if self.joint else batch.batch_shape[1:]
        options = PipelineOptions(
            calibration, math.prod(channel_shape), joint=self.joint, uncertainty=uncertainty
        )
        model = self._build_model(batch, denoise)
        if not (isinstance(self.prep, UnsplitCalibrate) and self.prep.alpha is None):
            return run_pipeline(readings, batch.cache, model, options), batch
        calibrated = calibrate_batch(readings, batch.cache, options)
        unit = estimate_unit(calibrated.measurements, batch)
        measurements = replace(calibrated.measurements, white_level=unit).divide_by(unit)
        calibrated = replace(calibrated, measurements=measurements)
        return reconstruct_calibration(calibrated, batch.cache, model, options), batch

    def acquire(self, x: Tensor) -> Tensor:
        """Simulate the measurements of images ``x``.

        SPyRiT's noise models block gradients. These measurements have the gradient of their mean
        and of their standard deviation, so that the patterns can be trained.
        """
        y: Tensor = super().acquire(x)
        if not y.requires_grad or isinstance(self.acqu, meas.DynamicLinear):
            return y
        return reparameterize_noise(y, self.acqu.measure(x), self.acqu.noise_model)

    def reconstruct(self, y: RealArray) -> Tensor:
        """Reconstruct images, and warn once about each kind of fault that calibration finds.

        Args:
            y: Raw measurements of shape ``(..., 2M)``, or ``(..., M)`` if they are not split.

        Returns:
            The images, in the shape that ``acqu`` measures and in the units of ``prep``.

        Raises:
            ValueError: If ``y`` does not fit the operator, or has no usable measurement.
        """
        output, batch = self._run_pipeline(y)
        warn_about_faults(self, output.diagnostics)
        return batch.to_spyrit_layout(output.image)

    def reconstruct_pinv(self, y: RealArray) -> Tensor:
        """Reconstruct images by the first data step alone.

        Args:
            y: Raw measurements, as for :meth:`reconstruct`.

        Returns:
            The linear estimate of the images.
        """
        output, batch = self._run_pipeline(y, denoise=False)
        warn_about_faults(self, output.diagnostics)
        return batch.to_spyrit_layout(output.image)

    def reconstruct_with_details(self, y: RealArray, *, uncertainty: bool = True) -> PipelineOutput:
        """Reconstruct images, and return their uncertainty and the findings of calibration.

        Args:
            y: Raw measurements, as for :meth:`reconstruct`.
            uncertainty: Whether to estimate the error of each pixel.

        Returns:
            An object whose ``image`` and ``std`` have the shape of the images, and whose
            statistics have the shape ``(B, C)``. Its ``diagnostics`` index the flattened batch.

        Raises:
            ValueError: If ``uncertainty`` is requested with a user's denoiser.

        Example:
            >>> from spyrit.core import noise, prep
            >>> acqu = meas.HadamSplit2d(16, 64, noise_model=noise.Poisson(10))
            >>> net = DeepEMNet.pretrained(acqu, prep.UnsplitRescale(10))
            >>> net.reconstruct_with_details(acqu(torch.rand(2, 1, 16, 16))).std.shape
            torch.Size([2, 1, 16, 16])
        """
        output, batch = self._run_pipeline(y, uncertainty=uncertainty)
        return output.convert_layout(batch.to_spyrit_layout, batch.batch_shape)
