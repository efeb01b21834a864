"""Training images as a pool of square 8-bit tiles, from which random crops are sampled."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice, product
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import interpolate

from spyrit_deepem.io.images import ImageSource
from spyrit_deepem.training.sources import read_and_hash_source
from spyrit_deepem.utils.images import GrayImage, crop_and_resize

_MAX_CODE = 255
#: The smallest range of values that a tile's codes span, which bounds the step of a flat tile.
_MIN_VALUE_RANGE = 1e-6
#: A tenth of the first source is held out, up to a count that validates in a second.
_VALIDATION_DIVISOR = 10
_MAX_VALIDATION_COUNT = 128
#: An axis gets one more tile if at least this fraction of a tile would remain uncovered.
_MIN_REMAINDER = 0.2
#: The number of images whose median side limits the side of the tiles.
_SIZING_IMAGE_COUNT = 16
#: The scales at which an image is tiled, as the number of tiles along its shorter side.
_TILE_SCALES = (1, 2, 3, 4, 6, 9)
#: A mosaic of small tiles has no large structure, so large images also give a few large tiles.
_LARGE_TILE_SIDE = 320
_LARGE_TILE_SCALES = (1, 2)
#: A scale is skipped if it would enlarge the image by more than this factor.
_MAX_ENLARGEMENT = 1.1


@dataclass(frozen=True)
class _QuantizedTile:
    """An image stored as ``offset + step * codes``, which is lossless for an 8-bit image."""

    codes: NDArray[np.uint8]
    offset: float
    step: float

    @classmethod
    def encode_image(cls, image: GrayImage) -> Self:
        offset = float(image.min())
        value_range = max(float(image.max()) - offset, _MIN_VALUE_RANGE)
        # An integer gain keeps the levels of an 8-bit image on the grid of the codes.
        gain = math.floor(1 / value_range) if value_range <= 1 else 1 / value_range
        step = 1 / (_MAX_CODE * gain)
        return cls(np.rint((image - offset) / step).astype(np.uint8), offset, step)

    def decode_image(self) -> GrayImage:
        return self.offset + self.step * self.codes.astype(np.float32)


def _resize_images(images: Tensor, size: int | tuple[int, int]) -> Tensor:
    """Resize ``(B, h, w)`` bilinearly with antialiasing, as Pillow does."""
    return interpolate(images[:, None], size, mode="bilinear", antialias=True)[:, 0]


def _get_tile_offsets(length: int, side: int) -> list[int]:
    """Space tiles evenly along an axis of ``length`` pixels."""
    count = round(length / side + (0.5 - _MIN_REMAINDER))
    return [index * (length - side) // max(1, count - 1) for index in range(count)]


def _cut_tiles(image: GrayImage, side: int, scale: int) -> list[GrayImage]:
    """Resize an image to ``scale`` tiles along its shorter side, and cover it with tiles."""
    height, width = (round(length * scale * side / min(image.shape)) for length in image.shape)
    if (height, width) != image.shape:
        batch = torch.from_numpy(image.copy())[None]
        image = _resize_images(batch, (height, width))[0].numpy()
    corners = product(_get_tile_offsets(height, side), _get_tile_offsets(width, side))
    return [image[top : top + side, left : left + side] for top, left in corners]


class _TileBuffer:
    """Collects tiles in one growing block of memory, which a tensor then uses without a copy.

    Attributes:
        tile_counts: For each source, image and scale, the number of tiles.
    """

    def __init__(self, side: int, source_count: int) -> None:
        self.side = side
        self.codes = bytearray()
        self.offsets: list[float] = []
        self.steps: list[float] = []
        self.tile_counts: list[list[list[int]]] = [[] for _ in range(source_count)]

    def add_image(self, source_index: int, image: GrayImage, scales: Sequence[int]) -> None:
        """Tile ``image`` at the first scale, and at each other one that has enough pixels."""
        max_scale = max(1, _MAX_ENLARGEMENT * min(image.shape) / self.side)
        scale_tiles = [
            _cut_tiles(image, self.side, scale) for scale in scales if scale <= max_scale
        ]
        self.tile_counts[source_index].append([len(tiles) for tiles in scale_tiles])
        for tile in map(_QuantizedTile.encode_image, chain.from_iterable(scale_tiles)):
            self.codes += tile.codes.tobytes()
            self.offsets.append(tile.offset)
            self.steps.append(tile.step)

    def truncate_first_source(self, image_count: int) -> None:
        """Keep the first ``image_count`` images. No other source may have been added yet."""
        del self.tile_counts[0][image_count:]
        tile_count = sum(chain.from_iterable(self.tile_counts[0]))
        del self.codes[tile_count * self.side**2 :]
        del self.offsets[tile_count:]
        del self.steps[tile_count:]

    def compute_weights(self, shares: Sequence[float]) -> Tensor:
        """Divide each source's frequency equally among its images, scales and tiles."""
        weights = []
        for source, frequency in zip(self.tile_counts, shares, strict=True):
            tiled_images = [counts for counts in source if counts]
            for counts in tiled_images:
                scale_weight = frequency / (len(tiled_images) * len(counts))
                for count in counts:
                    weights += [scale_weight / count] * count
        return torch.tensor(weights, dtype=torch.float64)


class TileSet(nn.Module):
    """Square tiles of one side, with the probability of sampling each.

    The tiles are buffers, so that after ``to(device)`` training transfers no images.

    Args:
        buffer: The tiles.
        shares: The relative frequency of each source.

    Attributes:
        side: The side of the tiles.
    """

    def __init__(self, buffer: _TileBuffer, shares: Sequence[float]) -> None:
        super().__init__()
        self.side = buffer.side
        codes = torch.frombuffer(buffer.codes, dtype=torch.uint8)
        self._codes = nn.Buffer(codes.view(-1, self.side, self.side))
        self._offsets = nn.Buffer(torch.tensor(buffer.offsets).view(-1, 1, 1))
        self._steps = nn.Buffer(torch.tensor(buffer.steps).view(-1, 1, 1))
        balanced_shares = list(map(math.sqrt, shares))
        weights = [buffer.compute_weights(shares), buffer.compute_weights(balanced_shares)]
        cumulative = torch.stack(weights).cumsum(1)
        self._cumulative_probabilities = nn.Buffer((cumulative / cumulative[:, -1:]).float())

    def __len__(self) -> int:
        return len(self._codes)

    @property
    def device(self) -> torch.device:
        """The device that holds the tiles."""
        return self._codes.device

    def sample_crops(
        self,
        count: int,
        crop_side: int,
        size: int,
        generator: torch.Generator,
        balanced: bool = False,
    ) -> Tensor:
        """Sample random crops, and flip half of them horizontally.

        Args:
            count: The number of crops.
            crop_side: The side of a crop within its tile.
            size: The side to resize the crops to.
            generator: A generator on the device of the tiles.
            balanced: Whether to weight the sources by the square roots of their shares.

        Returns:
            Images of shape ``(count, size, size)``.
        """
        quantiles = torch.rand(count, 1, 1, generator=generator, device=self.device)
        indices = torch.searchsorted(self._cumulative_probabilities[int(balanced)], quantiles)
        tops, lefts = torch.randint(
            self.side - crop_side + 1, (2, count, 1, 1), generator=generator, device=self.device
        )
        is_flipped = torch.rand(count, 1, 1, generator=generator, device=self.device) < 0.5
        pixels = torch.arange(crop_side, device=self.device)
        rows = tops + pixels[:, None]
        columns = lefts + torch.where(is_flipped, pixels.flip(0), pixels)
        crops = self._codes[indices, rows, columns] * self._steps[indices.flatten()]
        return _resize_images(crops + self._offsets[indices.flatten()], size)


class TilePool(TileSet):
    """The tiles of all sources, and a few whole images that are held out for validation.

    Images are tiled as they are read, so a directory of large photographs need not fit in memory.

    Args:
        sources: The sources of the images.
        size: The usual side of a training image. Tiles are up to 1.5 times as large.
        shares: The relative frequency of each source. By default, all images are equally likely.

    Attributes:
        validation_images: The last tenth of the first source, up to 128 images, resized.
        large_tiles: Tiles of 320 pixels from the images of at least that side, or None.
        digest: The SHA-256 digest of the images.

    Raises:
        ValueError: If ``shares`` does not match ``sources``, or the first source has fewer than 2
            images.
    """

    def __init__(
        self, sources: Sequence[ImageSource], size: int, shares: Sequence[float] | None = None
    ) -> None:
        if shares is not None and len(shares) != len(sources):
            raise ValueError(
                f"shares must have {len(sources)} values, one per source, got {shares}"
            )
        content_hash = hashlib.sha256()
        first_images = (
            read_and_hash_source(sources[0], content_hash.update) if sources else iter(())
        )
        head = list(islice(first_images, _SIZING_IMAGE_COUNT))
        if len(head) < 2:
            raise ValueError(f"the first source must have at least 2 images, got {len(head)}")
        short_sides = [min(image.shape) for image in head]
        side = min(3 * size // 2, int(np.median(short_sides)))
        small_buffer = _TileBuffer(side, len(sources))
        large_buffer = _TileBuffer(_LARGE_TILE_SIDE, len(sources))

        def add_image(source_index: int, image: GrayImage) -> None:
            is_large = side < _LARGE_TILE_SIDE <= min(image.shape)
            small_buffer.add_image(source_index, image, _TILE_SCALES)
            large_buffer.add_image(source_index, image, _LARGE_TILE_SCALES if is_large else ())

        resized_images = []
        for image in chain(head, first_images):
            add_image(0, image)
            resized_images.append(_QuantizedTile.encode_image(crop_and_resize(image, size)))
        validation_count = max(1, len(resized_images) // _VALIDATION_DIVISOR)
        training_count = len(resized_images) - min(validation_count, _MAX_VALIDATION_COUNT)
        held_out = [tile.decode_image() for tile in resized_images[training_count:]]
        self.validation_images = torch.from_numpy(np.stack(held_out))
        self._resized_images = resized_images[:training_count]
        small_buffer.truncate_first_source(training_count)
        large_buffer.truncate_first_source(training_count)
        for source_index, source in enumerate(sources[1:], start=1):
            for image in read_and_hash_source(source, content_hash.update):
                add_image(source_index, image)
        self.digest = content_hash.hexdigest()
        if shares is None:
            shares = [len(images) for images in small_buffer.tile_counts]
        super().__init__(small_buffer, shares)
        self.large_tiles = TileSet(large_buffer, shares) if large_buffer.codes else None

    @property
    def prior_images(self) -> Iterator[GrayImage]:
        """The first source's training images, resized whole, for fitting a prior."""
        return (tile.decode_image() for tile in self._resized_images)
