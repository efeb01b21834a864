"""Sources of training images: those of the image loader, and the generated sets."""

from collections.abc import Callable, Iterator
from pathlib import Path

from spyrit_deepem import scenes
from spyrit_deepem.io.images import ImageSource, read_images
from spyrit_deepem.utils.images import GrayImage

#: For each generated set, its function, and the count and side of the images of each seed.
_GENERATED_SETS = {
    "cells": (scenes.cells, [(128, 96)] * 16),
    "shapes": (scenes.shapes, [(128, 96)] * 16),
    "targets": (scenes.targets, [(128, 96)] * 64 + [(128, 320)] * 2),
}


def _is_generated(source: ImageSource) -> bool:
    """Check whether ``source`` names a generated set. A file of that name takes precedence."""
    return isinstance(source, str) and source in _GENERATED_SETS and not Path(source).exists()


def read_source(source: ImageSource) -> Iterator[GrayImage]:
    """Yield the grey images of a generated set, or of any source of :func:`read_images`."""
    if not _is_generated(source):
        yield from read_images(source)
        return
    generate, batch_shapes = _GENERATED_SETS[str(source)]
    for seed, (count, side) in enumerate(batch_shapes):
        yield from generate(count, side, seed).numpy()


def read_and_hash_source(
    source: ImageSource, update_hash: Callable[[bytes], None]
) -> Iterator[GrayImage]:
    """Yield the images of :func:`read_source`, and pass their content to ``update_hash``."""
    is_generated = _is_generated(source)
    for image in read_source(source):
        update_hash(str(image.shape).encode())
        # The round-off of a generated image depends on the CPU, so its name represents it.
        update_hash(str(source).encode() if is_generated else image.tobytes())
        yield image
    update_hash(b"end of source")
