"""Scaling and resizing of greyscale images."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from spyrit_deepem.utils.files import PathLike

GrayImage = NDArray[np.float32]
#: The maximum image side, in pixels.
MAX_SIDE = 2048


def scale_to_unit_range(array: NDArray[np.generic], source: PathLike) -> GrayImage:
    """Divide 8-bit images by 255, and others by their largest magnitude if it exceeds 1.

    Args:
        array: The pixel values.
        source: The origin of ``array``, for error messages.

    Returns:
        A float32 array of the same shape, within [-1, 1].

    Raises:
        ValueError: If ``array`` is empty or not finite.
    """
    values = array.astype(np.float32)
    if values.size == 0:
        raise ValueError(f"{source} is empty: its shape is {values.shape}")
    if not np.isfinite(values).all():
        raise ValueError(f"{source} contains NaN or infinite values")
    if array.dtype == np.uint8:
        return values / np.float32(np.iinfo(np.uint8).max)
    peak = np.abs(values).max(initial=1)
    return values / np.float32(peak)


def crop_and_resize(image: GrayImage, size: int) -> GrayImage:
    """Crop the central square of ``image``, and resize it bilinearly to ``(size, size)``.

    Raises:
        ValueError: If ``size`` is not in 1..2048.
    """
    if not 0 < size <= MAX_SIDE:
        raise ValueError(f"size must be in 1..{MAX_SIDE}, got {size}")
    resized = ImageOps.fit(Image.fromarray(image), (size, size), Image.Resampling.BILINEAR)
    return np.asarray(resized)
