"""The shipped models as Gaussian denoisers."""

import torch
from deepinv.models import Denoiser
from torch import Tensor, nn
from typing_extensions import override

from spyrit_deepem.acquisition.measurements import Measurements
from spyrit_deepem.networks.checkpoint import load_model
from spyrit_deepem.networks.model import Model
from spyrit_deepem.networks.universal import UniversalModel
from spyrit_deepem.operators.matrix_free import MatrixFreeOperator
from spyrit_deepem.solvers.cache import OperatorCache
from spyrit_deepem.utils.files import PathLike
from spyrit_deepem.utils.tensors import get_differential, reshape_to_broadcast, to_floating_tensor

#: The step of the central difference, relative to ``sigma``: far above the round-off of float32.
_RELATIVE_STEP = 0.005


class PretrainedDenoiser(Denoiser):
    """A shipped model as a denoiser of Gaussian noise.

    It accepts any number of channels, and sides of up to 2048 pixels. NaN and infinite pixels are
    interpolated.

    Args:
        model: ``"fast"``, ``"best"``, the path of a checkpoint of that architecture, or its model.
        device: The device of the model.

    Raises:
        ValueError: If ``model`` has another architecture.

    Example:
        >>> PretrainedDenoiser()(torch.rand(2, 3, 20, 30), 0.1).shape
        torch.Size([2, 3, 20, 30])
    """

    def __init__(
        self, model: PathLike | Model = "fast", device: str | torch.device = "cpu"
    ) -> None:
        super().__init__()
        network = load_model(model)
        if not isinstance(network, UniversalModel):
            raise ValueError(f"model must be a 'universal' model, got a {network.kind!r} one")
        self.model = network
        self.to(device).eval()

    def _remove_nonuniform_noise(self, planes: Tensor, std: Tensor) -> Tensor:
        """Reconstruct ``(B, h, w)`` planes as scans with one measurement per pixel."""
        shape = planes.shape[1:]
        operator = MatrixFreeOperator(nn.Flatten(), nn.Unflatten(1, shape), shape, shape.numel())
        values, variance = planes.flatten(1), std.flatten(1).square()
        measurements = Measurements.from_values(values, variance, operator)
        images = self.model(measurements, OperatorCache(operator))
        return measurements.mask_empty_images(images)

    def _denoise_planes(self, planes: Tensor, std: Tensor) -> Tensor:
        """Denoise ``(B, h, w)`` planes, with the standard deviation of each pixel."""
        is_white = ((std == std[:, :1, :1]) & (planes + std).isfinite()).all((1, 2))
        images = torch.empty_like(planes)
        if is_white.any():
            images[is_white] = self.model.denoise_images(planes[is_white], std[is_white, 0, 0])
        if not is_white.all():
            images[~is_white] = self._remove_nonuniform_noise(planes[~is_white], std[~is_white])
        return images

    @override
    def forward(self, x: Tensor, sigma: Tensor | float, **kwargs: object) -> Tensor:
        """Denoise a batch.

        Args:
            x: Noisy images of shape ``(B, C, H, W)``.
            sigma: The standard deviation of the noise: a number, one value per image, or a map
                that broadcasts against ``x``.
            **kwargs: The arguments of other denoisers, which are ignored.

        Returns:
            Images with the shape and the floating-point dtype of ``x``.

        Raises:
            ValueError: If ``sigma`` has another shape.
        """
        planes = to_floating_tensor(x, torch.float32).flatten(0, -3)
        std = torch.as_tensor(sigma, dtype=planes.dtype, device=x.device)
        std = std if std.ndim == x.ndim else reshape_to_broadcast(std.flatten(), x.shape[1:])
        if any(size not in (1, full) for size, full in zip(std.shape, x.shape, strict=True)):
            raise ValueError(
                f"sigma has shape {tuple(torch.as_tensor(sigma).shape)}; expected 1 or {len(x)} "
                f"values, or a map that broadcasts to {tuple(x.shape)}"
            )
        std = std.expand_as(x).flatten(0, -3)
        images = self._denoise_planes(planes, std.detach())
        if std.requires_grad:
            # The model's scales depend on sigma but are constants for autograd, so the derivative
            # with respect to log(sigma) is a central difference.
            with torch.no_grad():
                change = self._denoise_planes(planes, std * (1 + _RELATIVE_STEP))
                change -= self._denoise_planes(planes, std * (1 - _RELATIVE_STEP))
                slope = (change / (2 * _RELATIVE_STEP * std)).nan_to_num(0, 0, 0)
            images = images + slope * get_differential(std).nan_to_num()
        return images.view_as(x).to(x.dtype if x.is_floating_point() else images.dtype)
