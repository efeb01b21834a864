"""The conversion of SPyRiT's measurements and noise models to the input of calibration."""

from dataclasses import replace
from functools import lru_cache

import torch
from spyrit.core import noise
from torch import Tensor, nn

from spyrit_deepem.acquisition.detector import Detector
from spyrit_deepem.calibration.readings import Readings
from spyrit_deepem.spyrit.layout import BatchLayout
from spyrit_deepem.utils.tensors import RealArray, get_differential, to_real_tensor

#: The base classes of all of SPyRiT's noise models.
NOISE_CLASSES = (noise.Gaussian, noise.Poisson, noise.PoissonGaussian)
#: The variance of a reading without light or read noise, whose logarithm must be finite.
_MIN_VARIANCE = 1e-12
#: Validating a detector costs as much as the data step of one image, so recent ones are reused.
_get_scalar_detector = lru_cache(maxsize=8)(Detector)


def _are_scalars(*values: object) -> bool:
    return all(isinstance(value, int | float) for value in values)


def convert_noise_model(noise_model: nn.Module) -> Detector | None:
    """Return the detector of a SPyRiT noise model; None if calibration must estimate the noise.

    That applies to a noiseless model, which real scans keep as a default, and to a user's class.

    As in SPyRiT, the fields broadcast against the measurements, including their last axis.
    """
    if not isinstance(noise_model, NOISE_CLASSES):
        return None
    gain, dark, read_std = (getattr(noise_model, name, 0.0) for name in ("g", "mu", "sigma"))
    if not _are_scalars(gain, dark, read_std):
        return Detector(gain, dark, read_std)
    return _get_scalar_detector(gain, dark, read_std) if gain or read_std else None


def reparameterize_noise(y: Tensor, light: Tensor, noise_model: nn.Module) -> Tensor:
    """Give noisy counts ``y`` the gradient of ``mean + std · ε``, for the noiseless ``light``."""
    if not isinstance(noise_model, NOISE_CLASSES):
        return y
    gain, dark, read_std = (getattr(noise_model, name, 0.0) for name in ("g", "mu", "sigma"))
    signal = getattr(noise_model, "g", 1.0) * getattr(noise_model, "alpha", 1.0) * light
    variance = (gain * signal + read_std**2).clamp_min(_MIN_VARIANCE)
    residual = (y - dark - signal).detach()
    return y.detach() + get_differential(signal + residual * variance.log() / 2)


def broadcast_alpha(alpha: RealArray, y: Tensor) -> Tensor:
    """Broadcast a light level to the shape ``(..., 1)``, for measurements ``y``.

    Args:
        alpha: The photons per pixel of a white image.
        y: The measurements, whose dtype and device the result has.

    Raises:
        ValueError: If ``alpha`` is not positive, or does not broadcast against ``y``.
    """
    shape = (*y.shape[:-1], 1)
    levels = to_real_tensor(alpha, "alpha").to(y)
    if not (torch.compiler.is_exporting() or levels.min() > 0):
        raise ValueError(f"alpha must be positive, got {levels.min().item():g}")
    try:
        return levels.expand(shape)
    except RuntimeError:
        raise ValueError(
            f"alpha has shape {tuple(levels.shape)}; expected a shape that broadcasts to {shape}. "
            "A per-image alpha must be updated for each batch"
        ) from None


def _equalize_readings(
    y: Tensor, batch: BatchLayout, detector: Detector | None, relative_unit: Tensor
) -> tuple[Tensor, Detector[Tensor] | None]:
    """Convert the readings of each scan to one dark level and unit, and average its noise."""
    counts = batch.flatten_scans(y)
    if detector is None:
        return counts / relative_unit, None
    reading_detector = detector.broadcast_to_rows(tuple(y.shape), y)
    dark = reading_detector.dark.view_as(counts)
    gain = reading_detector.gain.view_as(counts) / relative_unit
    read_variance = (reading_detector.read_std.view_as(counts) / relative_unit).square()
    mean_dark = dark.mean(1, keepdim=True)
    mean_gain = gain.mean(1, keepdim=True)
    mean_read_std = read_variance.mean(1, keepdim=True).sqrt()
    counts = (counts - dark) / relative_unit + mean_dark
    return counts, Detector(mean_gain, mean_dark, mean_read_std)


def build_readings(
    y: Tensor, batch: BatchLayout, detector: Detector | None, unit: Tensor | None = None
) -> Readings:
    """Flatten raw measurements to one row, one detector and one unit per scan.

    Args:
        y: The measurements.
        batch: Their layout.
        detector: The declared noise model, whose fields broadcast against ``y``.
        unit: ``(..., 1)``: the counts per pixel of a white image; None keeps counts.

    Returns:
        The readings of the B scans of ``batch``. Their images may be negative unless ``detector``
        or the operator's noise model counts photons.
    """
    counts = batch.flatten_scans(y)
    is_uniform = detector is None or _are_scalars(detector.gain, detector.dark, detector.read_std)
    line_units = y.new_ones(len(counts), 1) if unit is None else batch.flatten_scans(unit)
    scan_unit = line_units.amax(1, keepdim=True)
    if not is_uniform or (line_units.shape[1] > 1 and (line_units != scan_unit).any()):
        line_length = counts.shape[1] // line_units.shape[1]
        relative_unit = (line_units / scan_unit).repeat_interleave(line_length, 1)
        counts, scan_detector = _equalize_readings(y, batch, detector, relative_unit)
    elif detector is not None:
        scan_detector = detector.broadcast_to_rows(batch.batch_shape, y)
    else:
        scan_detector = None
    noise_model = batch.operator_layout.acqu.noise_model
    has_gain = detector is not None and (not _are_scalars(detector.gain) or bool(detector.gain))
    counts_photons = has_gain or isinstance(noise_model, noise.Poisson | noise.PoissonGaussian)
    readings = Readings(counts, batch.readings_layout, scan_detector, is_nonnegative=counts_photons)
    return readings if unit is None else replace(readings, unit=scan_unit, is_normalized=True)
