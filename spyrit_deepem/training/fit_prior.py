"""Fitting of a prior to a set of images."""

from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np

from spyrit_deepem.io.images import ImageSource
from spyrit_deepem.solvers.priors import DensePrior, StationaryPrior
from spyrit_deepem.training.sources import read_source
from spyrit_deepem.utils.images import MAX_SIDE, GrayImage, crop_and_resize

#: The number of pixels that are read at once.
_BATCH_PIXEL_COUNT = 2**21


def _batch_with_flips(images: Iterable[GrayImage], size: int) -> Iterator[GrayImage]:
    """Yield batches of the resized images and their horizontal flips."""
    resized = (crop_and_resize(image, size) for image in images)
    batch_size = max(1, _BATCH_PIXEL_COUNT // size**2)
    while batch := list(islice(resized, batch_size)):
        yield np.stack(batch + [image[:, ::-1] for image in batch])


def fit_prior_to_images(
    images: Iterable[GrayImage], size: int, dense: bool
) -> DensePrior | StationaryPrior:
    """Run :func:`fit_prior` on images that are already loaded."""
    if not 0 < size <= MAX_SIDE:
        raise ValueError(f"size must be in 1..{MAX_SIDE}, got {size}")
    prior_class = DensePrior if dense else StationaryPrior
    return prior_class.fit(_batch_with_flips(images, size))


def fit_prior(
    images: ImageSource, size: int, *, dense: bool = False
) -> DensePrior | StationaryPrior:
    """Fit a Gaussian prior to images and their horizontal flips, in one pass.

    Args:
        images: A directory, an array file, ``stl10:DIRECTORY``, the name of a generated set
            (``"cells"``, ``"shapes"`` or ``"targets"``), or a grey or RGB array.
        size: The image side of the prior. The central square of each image is resized to it.
        dense: Whether to fit the full covariance instead of the spectrum of a stationary prior.

    Returns:
        A :class:`DensePrior` if ``dense`` is true, and otherwise a :class:`StationaryPrior`.

    Raises:
        ValueError: If the images cannot be read, or ``size`` is out of range.

    Example:
        >>> from spyrit_deepem import scenes
        >>> fit_prior(scenes.cells(8, 24), 16).shape
        (16, 16)
    """
    return fit_prior_to_images(read_source(images), size, dense)
