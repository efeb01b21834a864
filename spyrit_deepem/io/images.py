"""The loader of image sources: directories, pictures, array files, arrays and STL-10."""

import os
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, ImageSequence

from spyrit_deepem.io.arrays import Array, convert_to_array, open_arrays, read_array, select_array
from spyrit_deepem.utils.files import PathLike
from spyrit_deepem.utils.images import GrayImage, crop_and_resize, scale_to_unit_range
from spyrit_deepem.utils.tensors import RealArray

#: A path, ``"stl10:DIRECTORY"``, or images in memory; see :func:`read_images`.
ImageSource: TypeAlias = PathLike | RealArray
PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".webp", ".pgm")
_STL10_PREFIX = "stl10:"
#: The ITU-R BT.601 weights of red, green and blue, which Pillow also uses.
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)
#: Lengths of a last axis that holds colour samples: grey, RGB and RGBA. No image is this narrow.
_SAMPLE_COUNTS = (1, 3, 4)
_RGB_SAMPLE_COUNT = len(_LUMA_WEIGHTS)


def _convert_to_pixels(picture: Image.Image, rgb: bool) -> Array:
    """Convert a picture to ``(h, w)`` or, if ``rgb``, to ``(3, h, w)``."""
    picture = ImageOps.exif_transpose(picture)
    if picture.mode.startswith(("I", "F")):
        # A conversion to mode "L" or "RGB" would clip 16-bit and floating-point values.
        pixels = np.asarray(picture)
        return np.stack([pixels] * _RGB_SAMPLE_COUNT) if rgb else pixels
    if not rgb:
        return np.asarray(picture.convert("L"))
    pixels = np.asarray(picture.convert("RGB"))
    return np.moveaxis(pixels, -1, 0)


def _read_pages(path: PathLike, *, rgb: bool = False) -> Iterator[Array]:
    """Yield the unscaled pixels of a picture, or of each page of a TIFF stack."""
    try:
        with Image.open(path) as picture:
            pages = ImageSequence.Iterator(picture) if picture.format == "TIFF" else [picture]
            size = picture.size
            for page in pages:
                # A page of another size is a thumbnail or a pyramid level.
                if page.size == size:
                    yield _convert_to_pixels(page, rgb)
    except (OSError, Image.DecompressionBombError) as error:
        raise ValueError(f"{path} is not a readable picture: {error}") from None


def _read_pictures(paths: Iterable[Path]) -> Iterator[GrayImage]:
    for path in paths:
        for pixels in _read_pages(path):
            yield scale_to_unit_range(pixels, path)


def _read_stl10(root: str, split: str) -> Iterator[GrayImage]:
    # Importing torchvision takes seconds.
    from torchvision.datasets import STL10

    for picture, _ in STL10(root, split=split, download=True):
        pixels = _convert_to_pixels(picture, rgb=False)
        yield scale_to_unit_range(pixels, root)


def _is_hidden(relative_path: Path) -> bool:
    """Check for a hidden file or directory, such as Jupyter's copies in ``.ipynb_checkpoints``."""
    return any(part.startswith(".") for part in relative_path.parts)


def _read_directory(directory: Path) -> Iterator[GrayImage]:
    paths = [
        path
        for path in sorted(directory.rglob("*"))
        if path.suffix.lower() in PICTURE_SUFFIXES and not _is_hidden(path.relative_to(directory))
    ]
    if not paths:
        raise ValueError(f"{directory} contains no pictures ({', '.join(PICTURE_SUFFIXES)})")
    return _read_pictures(paths)


def _convert_to_gray(samples: GrayImage) -> GrayImage:
    """Convert grey or RGB samples ``(h, w, 1 or 3)`` to ``(h, w)``."""
    return samples[..., 0] if samples.shape[-1] == 1 else samples @ _LUMA_WEIGHTS


def _split_array(images: Array, name: PathLike) -> Iterator[GrayImage]:
    """Yield the grey images of an array, each scaled separately as a picture file would be."""
    if images.ndim < 2 or images.size == 0:
        raise ValueError(f"{name} has shape {images.shape}; expected images (..., h, w)")
    if images.ndim == 2 or images.shape[-1] not in _SAMPLE_COUNTS:
        is_planar_rgb = images.ndim == 4 and images.shape[1] == _RGB_SAMPLE_COUNT
        images = np.moveaxis(images, 1, -1) if is_planar_rgb else images[..., None]
    for image in images.reshape(-1, *images.shape[-3:]):
        samples = scale_to_unit_range(image[..., :_RGB_SAMPLE_COUNT], name)
        yield _convert_to_gray(samples)


def read_images(source: ImageSource, split: str = "train") -> Iterator[GrayImage]:
    """Iterate over the images of a source, in greyscale and in [0, 1].

    8-bit images are divided by 255, and any other image by its maximum if that exceeds 1.

    Args:
        source: A directory of pictures (searched recursively), one picture, an array file, an
            array or a tensor, or ``stl10:DIRECTORY``, which downloads STL-10 unless it is there.
            Arrays are grey ``(..., h, w)``, or colour ``(..., h, w, 3 or 4)`` or ``(n, 3, h, w)``.
            Each page of a TIFF stack is one image.
        split: The split of STL-10.

    Returns:
        An iterator over float32 arrays ``(h, w)``.

    Raises:
        TypeError: If ``source`` is neither a path nor real numbers.
        ValueError: If the source contains no images, or a pixel is not finite.
    """
    if not isinstance(source, str | os.PathLike):
        images = convert_to_array(source, "images")
        return _split_array(images, "images")
    if str(source).startswith(_STL10_PREFIX):
        root = str(source).removeprefix(_STL10_PREFIX)
        return _read_stl10(root, split)
    path = Path(source)
    if path.is_dir():
        return _read_directory(path)
    if path.suffix.lower() in PICTURE_SUFFIXES:
        return _read_pictures([path])
    return _split_array(read_array(path, ("images",)), path)


def read_squares(
    source: ImageSource, size: int, limit: int | None = None, split: str = "test"
) -> GrayImage:
    """Read images as greyscale squares: crop the centre of each, and resize it bilinearly.

    Args:
        source: A directory of pictures, one picture, an array file, an array or a tensor (grey or
            RGB), or ``stl10:DIRECTORY``, which downloads STL-10 unless it is there.
        size: The side of the squares.
        limit: The maximum number of images; by default, all.
        split: The split of STL-10.

    Returns:
        A float32 array of shape ``(n, size, size)``, in [0, 1].

    Raises:
        ValueError: If the source contains no images, ``size`` is not in 1..2048, or ``limit``
            is not positive.

    Example:
        >>> read_squares(np.zeros((5, 30, 40, 3), np.uint8), 16, limit=2).shape
        (2, 16, 16)
    """
    if limit is not None and limit < 1:
        raise ValueError(f"limit must be positive, got {limit}")
    images = islice(read_images(source, split), limit)
    return np.stack([crop_and_resize(image, size) for image in images])


def _read_scene_picture(path: PathLike, rgb: bool) -> GrayImage:
    pages = list(_read_pages(path, rgb=rgb))
    pixels = pages[0] if len(pages) == 1 else np.stack(pages)
    if rgb and len(pages) == _RGB_SAMPLE_COUNT and (pixels == pixels[:, :1]).all():
        # ImageJ stores the colours of a composite as three grey pages.
        pixels = pixels[:, 0]
    return scale_to_unit_range(pixels, path)


def _read_scene_array(path: PathLike, rgb: bool) -> tuple[GrayImage, Array | None]:
    with open_arrays(path) as loaders:
        pixels = select_array(loaders, ("cube", "image", "images"), ("wavelengths",))
        wavelengths = loaders["wavelengths"]().ravel() if "wavelengths" in loaders else np.empty(0)
    if wavelengths.size:
        return scale_to_unit_range(pixels, path), wavelengths
    if pixels.ndim != 3 or pixels.shape[-1] not in _SAMPLE_COUNTS:
        return scale_to_unit_range(pixels, path), None
    samples = scale_to_unit_range(pixels[..., :_RGB_SAMPLE_COUNT], path)
    scene = np.moveaxis(samples, -1, 0) if rgb else _convert_to_gray(samples)
    return scene, None


def read_scene(
    path: PathLike, size: int | tuple[int, int], *, rgb: bool = False
) -> tuple[GrayImage, NDArray[np.float64] | None]:
    """Read a picture or a stack of planes, and crop and resize it to ``size``.

    Args:
        path: A picture, a TIFF stack, or an array file of shape ``(h, w)``, ``(L, h, w)`` or
            ``(h, w, 3 or 4)``.
        size: The side, or ``(height, width)``.
        rgb: Whether to keep the colours of a picture, as three planes.

    Returns:
        The scene, with one common scale for all planes, and the file's wavelengths if it has any.

    Raises:
        ValueError: If the array has another number of axes.
    """
    wavelengths = None
    if Path(path).suffix.lower() in PICTURE_SUFFIXES:
        scene = _read_scene_picture(path, rgb)
    else:
        scene, wavelengths = _read_scene_array(path, rgb)
    if scene.ndim not in (2, 3):
        raise ValueError(f"{path} has shape {scene.shape}; expected a scene (h, w) or (L, h, w)")
    height, width = (size, size) if isinstance(size, int) else size
    planes = [
        ImageOps.fit(Image.fromarray(plane), (width, height), Image.Resampling.BILINEAR)
        for plane in scene.reshape(-1, *scene.shape[-2:])
    ]
    resized_scene = np.array(planes, np.float32).reshape(*scene.shape[:-2], height, width)
    return resized_scene, wavelengths
