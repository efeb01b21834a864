"""The types of image that a universal model trains on, all derived from the tiles of a pool.

Each sampling function returns ``count`` images of side ``size``. The ranges of the random
parameters are not tuned: they are meant to include whatever a camera may scan.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from spyrit_deepem.operators.hadamard import HadamardPatterns
from spyrit_deepem.training.random_source import RandomSource
from spyrit_deepem.training.tiles import TilePool, TileSet

#: The probability of each ratio of a scene's finest detail to the pixel size.
_UPSCALING_FACTORS = {1.5: 0.05, 2: 0.22, 3: 0.06, 4: 0.22, 6: 0.05, 8: 0.22, 16: 0.18}
_NOISY_UPSCALING_FACTORS = {1: 0.12, 2: 0.15, 3: 0.04, 4: 0.24, 6: 0.05, 8: 0.27, 16: 0.13}
#: With fewer pixels than this before upscaling, a noisy specimen has no visible structure.
_MIN_NOISY_SIDE = 32
#: The probability of using the large tiles for an image that exceeds the small ones, and otherwise.
_LARGE_IMAGE_PROBABILITY, _SMALL_IMAGE_PROBABILITY = 0.7, 0.08
#: The probability that a crop may be enlarged up to twice, as by a defocused lens.
_ENLARGEMENT_PROBABILITY = 0.15
#: Up to this side, an image usually shows a whole scene, so larger crops are more likely.
_MAX_THUMBNAIL_SIDE = 32
_THUMBNAIL_CROP_PROBABILITIES = (0.15, 0.4, 0.45)
#: The hardest scenes are those that undersampled patterns just resolve, along at least one axis.
_MIN_CRITICAL_FACTOR = 1.7
_CRITICAL_PROBABILITY = 0.6
#: An upscaled image has at least this many pixels per side before upscaling.
_MIN_UPSCALED_SIDE = 8
#: The lower bound on the maximum of an image that is normalised by it.
_MIN_PEAK = 1e-3


def _select_tiles(pool: TilePool, size: int, random_source: RandomSource) -> TileSet:
    """Select the large tiles for most images that exceed the small ones, and for a few others."""
    probability = _LARGE_IMAGE_PROBABILITY if size > pool.side else _SMALL_IMAGE_PROBABILITY
    if pool.large_tiles is not None and random_source.host.random() < probability:
        return pool.large_tiles
    return pool


def _sample_large_crop_side(tiles: TileSet, random_source: RandomSource) -> int:
    """Sample a side that exceeds half that of the tiles."""
    return int(random_source.host.integers(tiles.side // 2, tiles.side)) + 1


def _normalize_peaks(images: Tensor) -> Tensor:
    return images / images.amax((1, 2), keepdim=True).clamp_min(_MIN_PEAK)


def _upscale_images(images: Tensor, size: int, mode: str) -> Tensor:
    return interpolate(images[:, None], size, mode=mode)[:, 0]


def sample_crops(pool: TilePool, count: int, size: int, random_source: RandomSource) -> Tensor:
    """Sample crops at any magnification. An image that exceeds the tiles is a mosaic of crops."""
    host = random_source.host
    tiles = _select_tiles(pool, size, random_source)
    max_piece_side = tiles.side * host.uniform(1, 1.6)
    split_count = math.ceil(math.log2(size / max_piece_side))
    pieces_per_side = 2 ** max(0, split_count)
    piece_side = size // pieces_per_side
    min_crop_side = min(tiles.side, piece_side)
    if host.random() < _ENLARGEMENT_PROBABILITY:
        min_crop_side = math.ceil(min_crop_side / 2)
    crop_sides = [min_crop_side, int(host.integers(min_crop_side, tiles.side + 1)), tiles.side]
    probabilities = _THUMBNAIL_CROP_PROBABILITIES if size <= _MAX_THUMBNAIL_SIDE else None
    crop_side = int(host.choice(crop_sides, p=probabilities))
    pieces = tiles.sample_crops(
        count * pieces_per_side**2, crop_side, piece_side, random_source.generator, balanced=True
    )
    if pieces_per_side == 1:
        return pieces
    mosaic = pieces.view(count, pieces_per_side, pieces_per_side, piece_side, piece_side)
    mosaic = mosaic.transpose(2, 3).reshape(count, size, size)
    # Without a shift, the seams would coincide with the sign changes of the patterns.
    return mosaic.roll(host.integers(piece_side, size=2).tolist(), (1, 2))


def sample_upscaled_images(
    pool: TilePool, count: int, patterns: HadamardPatterns, random_source: RandomSource
) -> Tensor:
    """Sample enlarged images, as produced by optics that resolve less than the pixels."""
    host = random_source.host
    size = patterns.shape[0]
    factor = random_source.sample_key(_UPSCALING_FACTORS)
    resolution = min(int(sequencies.max()) + 1 for sequencies in patterns.get_sequencies())
    critical_factor = max(math.sqrt(patterns.pixel_count / patterns.count), size / resolution)
    if critical_factor > _MIN_CRITICAL_FACTOR and host.random() < _CRITICAL_PROBABILITY:
        exponent = round(math.log2(critical_factor) + host.uniform(-0.4, 0.4))
        factor = min(max(_UPSCALING_FACTORS), 2**exponent)
    small_side = max(_MIN_UPSCALED_SIDE, round(size / factor))
    tiles = _select_tiles(pool, small_side, random_source)
    crop_sides = [min(small_side, tiles.side), _sample_large_crop_side(tiles, random_source)]
    crop_side = int(host.choice(crop_sides))
    small = tiles.sample_crops(count, crop_side, small_side, random_source.generator, balanced=True)
    small = augment_images(small, random_source, strength=0.4)
    images = random_source.select_images(
        0.6, _upscale_images(small, size, "bilinear"), _upscale_images(small, size, "bicubic")
    )
    return random_source.select_images(0.25, images.mul(255).round() / 255, images)


def sample_specimens(pool: TilePool, count: int, size: int, random_source: RandomSource) -> Tensor:
    """Sample specimens with photon noise of their own in each pixel, and a peak of 1."""
    tiles = _select_tiles(pool, size, random_source)
    crop_side = _sample_large_crop_side(tiles, random_source)
    images = tiles.sample_crops(count, crop_side, size, random_source.generator, balanced=True)
    images = _normalize_peaks(images.abs()) ** random_source.sample_log_uniform(count, 1, 4)
    images += random_source.sample_log_uniform(count, 0.02, 2)
    images *= random_source.sample_log_uniform(count, 4, 600)
    return _normalize_peaks(torch.poisson(images, random_source.generator) + _MIN_PEAK)


def sample_noisy_images(
    pool: TilePool, count: int, size: int, random_source: RandomSource
) -> Tensor:
    """Sample faint, enlarged specimens whose own photon noise exceeds their structure.

    Enlarged noise resembles fine structure, which a network would wrongly sharpen or remove.
    """
    factor = random_source.sample_key(_NOISY_UPSCALING_FACTORS)
    small_side = max(min(size, _MIN_NOISY_SIDE), round(size / factor))
    images = sample_specimens(pool, count, small_side, random_source)
    images *= random_source.sample_log_uniform(count, 0.01, 0.2) / images.mean((1, 2), keepdim=True)
    mode = random_source.sample_key({"bilinear": 0.65, "bicubic": 0.35})
    return _upscale_images(images, size, mode)


def add_bright_points(images: Tensor, random_source: RandomSource) -> Tensor:
    """Add about two pixels that outshine each image, as glints and hot spots do."""
    density = torch.full_like(images, 2 / images[0].numel())
    brightness = random_source.sample_log_uniform(len(images), 1, 300)
    return images + brightness * torch.poisson(density, random_source.generator)


def _apply_gamma(images: Tensor, random_source: RandomSource) -> Tensor:
    return images.sign() * images.abs() ** random_source.sample_log_uniform(len(images), 0.75, 1.33)


def _apply_threshold(images: Tensor, random_source: RandomSource) -> Tensor:
    """Keep only the brightest structures, on a black background."""
    threshold = random_source.sample_uniform(len(images), 0.1, 0.8)
    return _normalize_peaks((_normalize_peaks(images) - threshold).relu())


def _apply_illumination(images: Tensor, random_source: RandomSource) -> Tensor:
    """Multiply by a Gaussian beam or a circular aperture, slightly off center."""
    count = len(images)
    coordinates = torch.linspace(-1, 1, images.shape[-1], device=images.device)
    rows = coordinates[:, None] + random_source.sample_uniform(count, -0.25, 0.25)
    columns = coordinates + random_source.sample_uniform(count, -0.25, 0.25)
    distance = torch.hypot(rows, columns)
    beam = torch.exp(-((distance / random_source.sample_uniform(count, 0.5, 1.7)) ** 2))
    radius = random_source.sample_uniform(count, 0.55, 1.1)
    edge_width = random_source.sample_uniform(count, 0.005, 0.065)
    aperture = torch.sigmoid((radius - distance) / edge_width)
    return images * random_source.select_images(0.6, beam, aperture)


def _reduce_contrast(images: Tensor, random_source: RandomSource) -> Tensor:
    contrast = random_source.sample_log_uniform(len(images), 0.15, 1)
    return contrast * images + random_source.sample_log_uniform(len(images), 0.005, 0.2)


def _add_specimen_noise(images: Tensor, random_source: RandomSource) -> Tensor:
    """Add noise that is part of the specimen, and increases with its brightness."""
    relative_variance = images.abs() + random_source.sample_uniform(len(images)) ** 4
    std = random_source.sample_log_uniform(len(images), 0.005, 0.12) * relative_variance.sqrt()
    return images + std * random_source.sample_normal(images)


def _simulate_fluorescence(images: Tensor, random_source: RandomSource) -> Tensor:
    """Convert to bright structures on a dark background, with the noise of a few photons."""
    count = len(images)
    emission = _normalize_peaks(images.abs()) ** random_source.sample_log_uniform(count, 1, 4)
    emission += random_source.sample_log_uniform(count, 0.01, 0.6)
    photon_count = random_source.sample_log_uniform(count, 8, 2000)
    emission += (emission / photon_count).sqrt() * random_source.sample_normal(images)
    return emission * random_source.sample_log_uniform(count, 0.04, 0.7)


def _simulate_point_emitters(images: Tensor, random_source: RandomSource) -> Tensor:
    """Convert to fluorescent spots of about one pixel, whose density follows the image.

    Resized photographs have little power at the highest frequencies, so without such images the
    models underestimate the error of an undersampled scan of bright spots.
    """
    count = len(images)
    density = _normalize_peaks(images.abs()) ** random_source.sample_uniform(count, 0, 3)
    density *= random_source.sample_log_uniform(count, 0.01, 2)
    log_std = random_source.sample_uniform(count, 0, 0.6)
    log_brightness = log_std * random_source.sample_normal(images)
    spots = torch.poisson(density, random_source.generator) * log_brightness.exp()
    neighbor_weight = random_source.sample_log_uniform(count, 0.03, 0.6)
    for axis in (1, 2):
        spots = spots + neighbor_weight * (spots.roll(1, axis) + spots.roll(-1, axis))
    return _normalize_peaks(spots) + random_source.sample_log_uniform(count, 0.003, 0.3)


def _mix_signed_images(images: Tensor, random_source: RandomSource) -> Tensor:
    """Form differences of two images, which resemble the components of a spectral cube."""
    count = len(images)
    mixed = images - random_source.sample_uniform(count) * images.roll(1, 0)
    mixed -= random_source.sample_uniform(count, -0.1, 0.5)
    return mixed * random_source.sample_uniform(count, -1, 1).sign()


def augment_images(images: Tensor, random_source: RandomSource, strength: float) -> Tensor:
    """Randomly change the orientation, the tone curve and the type of images.

    Args:
        images: Square images, of shape ``(B, h, h)``.
        random_source: The random numbers of this step.
        strength: A factor from 0 to 0.9 on the probability of each change of type.
    """
    select = random_source.select_images
    images = select(0.06 + strength, images.mT, images)
    images = select(0.1 + strength, images.flip(1), images)
    images = select(0.3 * strength, 1 - images, images)
    images = select(0.5, _apply_gamma(images, random_source), images)
    fluorescence = _simulate_fluorescence(images, random_source)
    images = select(0.02 + 0.2 * strength, _simulate_point_emitters(images, random_source), images)
    images = select(0.4 * strength, _apply_threshold(images, random_source), images)
    images = select(0.5 * strength, _apply_illumination(images, random_source), images)
    images = select(0.5 * strength, _reduce_contrast(images, random_source), images)
    images = select(0.7 * strength, _add_specimen_noise(images, random_source), images)
    images = select(0.5 * strength, fluorescence, images)
    return select(0.4 * strength, _mix_signed_images(images, random_source), images).contiguous()
