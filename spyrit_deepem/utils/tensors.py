"""Conversion of user input to tensors, and tensors that follow their input's dtype and device."""

import math
from collections.abc import Sequence
from typing import TypeAlias
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.nn.functional import pad

from spyrit_deepem.utils.tracing import run_untraced

#: Real numbers as users pass them: a scalar, a nested sequence, a NumPy array or a tensor.
RealArray: TypeAlias = ArrayLike | Tensor
#: The maximum element count of one array: counts, a result, or an array in a file.
MAX_VALUES = 2**30
_UNTRACED_TENSORS: WeakKeyDictionary[nn.Module, dict[str, Tensor]] = WeakKeyDictionary()


def check_array_size(shape: Sequence[int], name: str) -> None:
    """Check an array's shape before allocation; raise ``ValueError`` above the size limit."""
    if math.prod(shape) > MAX_VALUES:
        raise ValueError(
            f"{name} has shape {tuple(shape)}, which exceeds the limit of {MAX_VALUES} values"
        )


def to_real_tensor(values: RealArray, name: str) -> Tensor:
    """Convert real numbers to float32 where that is lossless, and to float64 otherwise.

    Args:
        values: The numbers. Masked elements of a masked array become NaN.
        name: The parameter name for error messages.

    Returns:
        A tensor that may share memory with ``values``, so callers must not write to it.

    Raises:
        TypeError: If ``values`` is complex or not numeric.
    """
    if isinstance(values, Tensor):
        if values.is_complex():
            raise TypeError(f"{name} must be real numbers, got dtype {values.dtype}")
        fits_float32 = (
            values.element_size() < torch.float32.itemsize or values.dtype == torch.float32
        )
        return values.to(torch.float32 if fits_float32 else torch.float64)
    array = np.asarray(values)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must be real numbers, got dtype {array.dtype}")
    dtype = np.float32 if np.can_cast(array.dtype, np.float32) else np.float64
    if isinstance(values, np.ma.MaskedArray):
        array = np.ma.filled(values.astype(dtype), np.nan)
    if min(array.strides, default=0) < 0:
        # torch does not support negative strides.
        array = array.astype(dtype)
    return torch.from_numpy(np.require(array, dtype, ["WRITEABLE", "ALIGNED"]))


def to_floating_tensor(counts: RealArray, dtype: torch.dtype) -> Tensor:
    """Return a float32 or float64 tensor unchanged, and convert any other counts to ``dtype``."""
    if isinstance(counts, Tensor) and counts.dtype in (torch.float32, torch.float64):
        return counts
    if isinstance(counts, Tensor) and not counts.is_complex():
        # Wide integers would otherwise pass through float64, which Apple's MPS lacks.
        return counts.to(dtype)
    return to_real_tensor(counts, "measurements").to(dtype)


def resolve_device(name: str | torch.device) -> torch.device:
    """Return the device called ``name``, with its index.

    Raises:
        ValueError: If the device is not available.
    """
    try:
        return torch.empty(0, device=name).device
    except (AssertionError, RuntimeError) as error:
        raise ValueError(f"device {str(name)!r} is not available: {error}") from None


def is_all_finite(values: Tensor) -> bool:
    """Check in one reduction that no element is NaN or infinite; False if the sum overflows."""
    total = values.detach().sum()
    return math.isfinite(total.item())


def check_finite(values: Tensor, name: str) -> None:
    """Check that the parameter ``name`` has no NaN or infinite element.

    Raises:
        ValueError: If it has one.
    """
    if is_all_finite(values):
        return
    invalid_values = values[~values.isfinite()]
    if len(invalid_values):
        raise ValueError(f"{name} must be finite, got {invalid_values[0].item()}")


def reshape_to_broadcast(values: Tensor, image_shape: tuple[int, ...]) -> Tensor:
    """View one value per image as ``(B, 1, ..., 1)``, to broadcast to ``(B, *image_shape)``."""
    singleton_axes = [1] * len(image_shape)
    return values.view(-1, *singleton_axes)


def get_differential(values: Tensor) -> Tensor:
    """Return zeros that have the gradient of ``values``."""
    return values - values.detach()


def get_untraced_tensor(module: nn.Module, name: str) -> Tensor:
    """Return a tensor of ``module``; the last real one if ``torch.export`` has substituted it.

    Raises:
        RuntimeError: If the tensor is substituted at the first request.
    """
    tensors = _UNTRACED_TENSORS.setdefault(module, {})
    tensor = getattr(module, name)
    if not torch.compiler.is_exporting() or type(tensor) in (Tensor, nn.Parameter):
        tensors[name] = tensor
    if name not in tensors:
        raise RuntimeError(f"torch.export hides the values of {name}; run the model once first")
    return tensors[name]


def pad_to_powers_of_two(planes: Tensor) -> Tensor:
    """Extend ``(B, h, w)`` planes by reflection at the bottom and the right, to powers of two."""
    height, width = planes.shape[1:]
    padded_height = 1 << (height - 1).bit_length()
    padded_width = 1 << (width - 1).bit_length()
    return pad(planes, (0, padded_width - width, 0, padded_height - height), mode="reflect")


def generate_fixed_signs(shape: tuple[int, ...], like: Tensor, seed: int = 0) -> Tensor:
    """Generate ±1 probes that depend on ``seed`` only, without using the global generator.

    Args:
        shape: The shape of the result.
        like: A tensor with the required dtype and device.
        seed: Selects one of several independent draws.
    """
    return _sample_signs(tuple(shape), seed).to(like)


@run_untraced
def _sample_signs(shape: tuple[int, ...], seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return 2 * torch.randint(2, shape, generator=generator) - 1


class CachedTensor:
    """A constant kept in full precision, with a cached copy for each dtype and device.

    Operators built on it follow their input without ``.to()``, and lose no digits to a cast.

    Args:
        value: The constant.
    """

    def __init__(self, value: Tensor) -> None:
        self.value = value.detach().cpu()
        self._copies: dict[tuple[torch.dtype, torch.device], Tensor] = {}

    def cast_like(self, other: Tensor) -> Tensor:
        """Return the value on the device of ``other`` and, if it is floating, in its dtype."""
        key = (other.dtype, other.device)
        copy = self._copies.get(key)
        if copy is None:
            copy = self._copies[key] = self._convert_value(*key)
        return copy

    @run_untraced
    def _convert_value(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        dtype = dtype if self.value.is_floating_point() else self.value.dtype
        # A copy made in inference mode could not be used for training afterwards.
        with torch.inference_mode(False):
            return self.value.to(device, dtype, copy=self.value.is_inference()).contiguous()

    def __getstate__(self) -> dict[str, object]:
        return {"value": self.value, "_copies": {}}
