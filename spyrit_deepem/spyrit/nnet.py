"""A shipped model as the ``denoi`` module of SPyRiT's own networks."""

import traceback
from functools import lru_cache

import torch
from spyrit.core import meas, recon
from torch import Tensor, nn

from spyrit_deepem.calibration.readings import CalibrationOptions, Readings
from spyrit_deepem.calibration.sampling_mask import infer_sampling_mask
from spyrit_deepem.networks.checkpoint import load_model
from spyrit_deepem.networks.model import Model
from spyrit_deepem.operators.hadamard import HadamardPatterns
from spyrit_deepem.pipeline import PipelineOptions, run_pipeline
from spyrit_deepem.solvers.cache import OperatorCache, get_operator_cache
from spyrit_deepem.spyrit.layout import OperatorLayout
from spyrit_deepem.utils.files import PathLike
from spyrit_deepem.utils.tensors import pad_to_powers_of_two

#: Measurements that are recomputed from an image have no faults of the instrument left to find.
_PIPELINE_OPTIONS = PipelineOptions(CalibrationOptions(corrections=False))
#: The operator of a calling network is converted once, not in every call.
_get_layout = lru_cache(maxsize=1)(OperatorLayout)


def _find_calling_operator() -> meas.Linear | None:
    """Return the ``acqu`` of the innermost network on the call stack, if there is one.

    SPyRiT passes a denoiser nothing but images, and those of ``DCNet`` do not reveal the patterns.
    """
    for frame, _ in traceback.walk_stack(None):
        caller = frame.f_locals.get("self")
        if isinstance(caller, recon.FullNet | recon.LearnedPGD):
            return getattr(caller, "acqu", None)
    return None


class PretrainedDenoiser(nn.Module):
    r"""A one-argument denoiser for ``PinvNet``, ``DCNet`` and ``LearnedPGD``.

    It recovers the measurements :math:`m = H x` from its input :math:`x`, estimates their noise,
    and reconstructs them with a trained model. The images may have any range and unit.

    Args:
        model: ``"fast"``, ``"best"``, the path of a checkpoint, or a model.
        meas_op: The operator :math:`H`; by default, that of the SPyRiT network that calls the
            denoiser. Outside a network, the measured Walsh functions are inferred from the batch.
        device: The device of the model.

    Shape:
        - Input: ``(B, C, H, W)``, or any other shape that ``meas_op`` measures.
        - Output: the same.

    Raises:
        TypeError: If ``meas_op`` is not a SPyRiT operator.

    Example:
        >>> from spyrit.core import noise, prep, recon
        >>> acqu = meas.HadamSplit2d(16, 64, noise_model=noise.Poisson(10))
        >>> net = recon.PinvNet(acqu, prep.UnsplitRescale(10), PretrainedDenoiser())
        >>> net(torch.rand(2, 1, 16, 16)).shape
        torch.Size([2, 1, 16, 16])
    """

    def __init__(
        self,
        model: PathLike | Model = "fast",
        *,
        meas_op: meas.Linear | None = None,
        device: torch.device | str = "cpu",
    ) -> None:
        super().__init__()
        self.model = load_model(model)
        self._layout = None if meas_op is None else OperatorLayout(meas_op)
        self.to(device)
        self.eval()

    def _reconstruct_images(self, images: Tensor, cache: OperatorCache) -> Tensor:
        self.model.check_operator(cache.operator)
        readings = Readings(cache.operator.measure(images), "differences", is_nonnegative=False)
        return run_pipeline(readings, cache, self.model, _PIPELINE_OPTIONS).image

    def _denoise_with_inferred_patterns(self, x: Tensor) -> Tensor:
        height, width = x.shape[-2:]
        planes = pad_to_powers_of_two(x.reshape(-1, height, width))
        indices = infer_sampling_mask(planes.cpu()).flatten().nonzero()[:, 0]
        patterns = HadamardPatterns(planes.shape[1:], order=indices)
        denoised_planes = self._reconstruct_images(planes, get_operator_cache(patterns))
        return denoised_planes[:, :height, :width].reshape(x.shape)

    def forward(self, x: Tensor) -> Tensor:
        """Denoise and complete images.

        Args:
            x: The output of a data step.

        Returns:
            Images of the same shape.

        Raises:
            ValueError: If ``x`` is not a batch of images of the operator.
        """
        acqu = _find_calling_operator() if self._layout is None else self._layout.acqu
        if acqu is not None:
            batch = (self._layout or _get_layout(acqu)).describe_images(x)
            images = self._reconstruct_images(batch.from_denoiser_layout(x), batch.cache)
            return batch.to_spyrit_layout(images)
        if x.ndim < 2 or x.numel() == 0:
            raise ValueError(f"x has shape {tuple(x.shape)}; expected images (..., H, W)")
        return self._denoise_with_inferred_patterns(x)
