"""Photographs that scikit-image ships, so that examples and benchmarks need no download."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from spyrit_deepem.utils.images import GrayImage, crop_and_resize, scale_to_unit_range

#: The names in ``skimage.data`` of each split. The splits are disjoint.
PICTURES = {
    "train": ("coffee", "rocket", "coins", "brick", "immunohistochemistry", "clock", "moon"),
    "test": ("camera", "astronaut", "chelsea"),
}
#: The public names of ``skimage.data`` that are not pictures; one would start a large download.
_UTILITY_NAMES = ("data_dir", "download_all", "file_hash", "lbp_frontal_face_cascade_filename")
#: The smallest crop, as a fraction of the shorter side of its picture.
_MIN_CROP_FRACTION = 0.3


def _load_gray_picture(name: str) -> GrayImage:
    from skimage import data  # Importing scikit-image takes a noticeable time.

    if name not in data.__all__ or name in _UTILITY_NAMES:
        examples = ", ".join(PICTURES["test"] + PICTURES["train"])
        raise ValueError(f"unknown picture {name!r}; expected a name in skimage.data: {examples}")
    load_pixels = getattr(data, name)
    picture = Image.fromarray(load_pixels()).convert("L")
    return scale_to_unit_range(np.asarray(picture), name)


def photograph(name: str = "camera", size: int = 64) -> Tensor:
    """Load the central square of a picture of ``skimage.data``.

    Args:
        name: The name of the picture, such as ``"camera"`` or ``"astronaut"``.
        size: The side of the result.

    Returns:
        A grey image in [0, 1], of shape ``(size, size)``.

    Raises:
        ValueError: If ``name`` is unknown, or ``size`` is not in 1..2048.

    Example:
        >>> photograph("camera", 32).shape
        torch.Size([32, 32])
    """
    picture = _load_gray_picture(name)
    return torch.tensor(crop_and_resize(picture, size))


def photographs(count: int, size: int = 64, split: str = "test") -> Tensor:
    """Sample crops of several pictures at several scales, identical at every call.

    Args:
        count: The number of crops.
        size: Their side.
        split: ``"train"`` or ``"test"``, which use different pictures.

    Returns:
        Grey images in [0, 1], of shape ``(count, size, size)``.

    Raises:
        ValueError: If ``split`` is unknown, ``count`` is not positive, or ``size`` is not in
            1..2048.

    Example:
        >>> photographs(4, 32).shape
        torch.Size([4, 32, 32])
    """
    if split not in PICTURES:
        raise ValueError(f"unknown split {split!r}; expected one of {', '.join(PICTURES)}")
    if count < 1:
        raise ValueError(f"count must be positive, got {count}")
    pictures = [_load_gray_picture(name) for name in PICTURES[split]]
    generator = np.random.default_rng(0)
    crops = []
    for index in range(count):
        picture = pictures[index % len(pictures)]
        side = int(min(picture.shape) * generator.uniform(_MIN_CROP_FRACTION, 1))
        top = generator.integers(picture.shape[0] - side + 1)
        left = generator.integers(picture.shape[1] - side + 1)
        crops.append(crop_and_resize(picture[top : top + side, left : left + side], size))
    return torch.from_numpy(np.stack(crops))
