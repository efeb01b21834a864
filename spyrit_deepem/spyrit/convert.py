"""The conversion of operators and measurements between SPyRiT and deepinv; imports both."""

import torch
from deepinv import physics as dinv
from spyrit.core import meas, noise
from torch import Tensor, nn

from spyrit_deepem.deepinv.noise import NoiseLevels
from spyrit_deepem.deepinv.physics import SplitHadamardCamera, interleave_halves, separate_halves
from spyrit_deepem.spyrit.meas import HadamSplit2d
from spyrit_deepem.spyrit.readings import NOISE_CLASSES, convert_noise_model
from spyrit_deepem.utils.tensors import RealArray, to_floating_tensor


def _get_counts_per_unit(noise_model: nn.Module) -> Tensor:
    """Return the counts per pixel of a white image."""
    return torch.as_tensor(getattr(noise_model, "g", 1.0) * getattr(noise_model, "alpha", 1.0))


def _convert_noise_level(level: RealArray, unit: Tensor) -> Tensor:
    """Divide a noise level by ``unit``, as a scalar or with one value per image."""
    relative_level = torch.as_tensor(level) / unit
    value_count = relative_level.numel()
    if value_count > 1 and relative_level.shape != (value_count, 1, 1):
        raise ValueError(
            f"acqu.noise_model has parameters of shape {tuple(relative_level.shape)}; "
            "deepinv supports scalars, or one value per image with shape (B, 1, 1)"
        )
    return relative_level.squeeze()


def _convert_noise_to_deepinv(noise_model: nn.Module) -> dinv.NoiseModel | None:
    """Return the equivalent noise model in the units of the image; None if there is no noise."""
    if not isinstance(noise_model, (nn.Identity, *NOISE_CLASSES)):
        raise TypeError(
            "acqu.noise_model must be a class of spyrit.core.noise or nn.Identity, "
            f"got {type(noise_model).__name__}"
        )
    detector = convert_noise_model(noise_model)
    if detector is None:
        return None
    unit = _get_counts_per_unit(noise_model)
    gain = _convert_noise_level(detector.gain, unit)
    read_std = _convert_noise_level(detector.read_std, unit)
    if not gain.any():
        return dinv.GaussianNoise(read_std)
    if not read_std.any():
        return dinv.PoissonNoise(gain)
    return dinv.PoissonGaussianNoise(gain, read_std)


def _convert_noise_to_spyrit(noise_model: dinv.NoiseModel) -> nn.Module:
    """Return the equivalent noise model in photons."""
    for name in ("gain", "sigma"):
        parameter = torch.as_tensor(getattr(noise_model, name, 0.0))
        if parameter.numel() > 1:
            raise ValueError(
                f"physics.noise_model.{name} has shape {tuple(parameter.shape)}; "
                "expected one value for all images"
            )
    levels = NoiseLevels.from_noise_model(noise_model, 1)
    gain = float(levels.gain)
    read_std = float(levels.std)
    if gain and read_std:
        return noise.PoissonGaussian(1 / gain, read_std / gain)
    if gain:
        return noise.Poisson(1 / gain)
    return noise.Gaussian(read_std) if read_std else nn.Identity()


def camera_from_spyrit(acqu: meas.HadamSplit2d, channels: int = 1) -> SplitHadamardCamera:
    """Build the deepinv physics with the patterns and the noise of a SPyRiT operator.

    Args:
        acqu: The operator.
        channels: The number of image channels.

    Returns:
        A camera whose measurements are in the units of the image.

    Raises:
        TypeError: If ``acqu`` is not a ``HadamSplit2d``, or its noise model is not SPyRiT's.
        ValueError: If the noise parameters vary within an image.

    Example:
        >>> camera_from_spyrit(meas.HadamSplit2d(16, 64))(torch.ones(2, 1, 16, 16)).shape
        torch.Size([2, 1, 2, 64])
    """
    if not isinstance(acqu, meas.HadamSplit2d):
        raise TypeError(f"acqu must be a HadamSplit2d, got {type(acqu).__name__}")
    image_shape = (channels, acqu.meas_shape[0], acqu.meas_shape[1])
    noise_model = _convert_noise_to_deepinv(acqu.noise_model)
    return SplitHadamardCamera(acqu.M, image_shape, acqu.indices.cpu(), noise_model, acqu.device)


def camera_to_spyrit(physics: SplitHadamardCamera) -> HadamSplit2d:
    """Build the SPyRiT operator with the patterns and the noise of a deepinv camera.

    Args:
        physics: The camera.

    Returns:
        An operator whose measurements are in photons.

    Raises:
        TypeError: If the noise is not zero, Gaussian, Poisson or Poisson-Gaussian.
        ValueError: If the images are not square, or the noise has parameters for each image.

    Example:
        >>> camera_to_spyrit(SplitHadamardCamera(64, (1, 16, 16))).M
        64
    """
    patterns = physics.patterns
    height, width = patterns.shape
    if height != width:
        raise ValueError(f"physics has image shape {patterns.shape}; SPyRiT requires a square")
    noise_model = _convert_noise_to_spyrit(physics.noise_model)
    device = physics.indices.device
    return HadamSplit2d(height, order=patterns.indices, noise_model=noise_model, device=device)


def measurements_from_spyrit(y: RealArray, acqu: meas.HadamSplit2d) -> Tensor:
    """Convert SPyRiT's counts to the measurements of :func:`camera_from_spyrit`.

    Args:
        y: Counts of shape ``(B, C, 2M)``.
        acqu: The operator that produced them.

    Returns:
        Measurements of shape ``(B, C, 2, M)``, without the dark level.

    Example:
        >>> measurements_from_spyrit(torch.ones(2, 1, 128), meas.HadamSplit2d(16, 64)).shape
        torch.Size([2, 1, 2, 64])
    """
    counts = to_floating_tensor(y, acqu.dtype)
    dark = getattr(acqu.noise_model, "mu", 0.0)
    unit = _get_counts_per_unit(acqu.noise_model).to(counts)
    return separate_halves((counts - dark) / unit)


def measurements_to_spyrit(y: Tensor, physics: SplitHadamardCamera) -> Tensor:
    """Convert deepinv's measurements to the counts of :func:`camera_to_spyrit`.

    Args:
        y: Measurements of shape ``(B, C, 2, M)``.
        physics: The camera that produced them.

    Returns:
        Counts of shape ``(B, C, 2M)``.

    Example:
        >>> camera = SplitHadamardCamera(64, (1, 16, 16))
        >>> measurements_to_spyrit(torch.ones(2, 1, 2, 64), camera).shape
        torch.Size([2, 1, 128])
    """
    levels = NoiseLevels.from_noise_model(physics.noise_model, len(y))
    photons_per_unit = levels.scale / levels.gain.where(levels.gain > 0, 1)
    return interleave_halves(y) * photons_per_unit.to(y)[:, None, None]
