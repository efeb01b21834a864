"""8-bit previews of a result, for viewing rather than for measurement."""

import math
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, PngImagePlugin

from spyrit_deepem.acquisition.scan import RGB_CHANNEL_COUNT
from spyrit_deepem.io.cube import Cube

#: Smaller previews are enlarged by an integer factor, to at most this side.
_TARGET_SIDE = 256
#: An 8×8 grid; the tiles of a larger one are too small to inspect on a screen.
_MAX_TILE_COUNT = 64
_WHITE = 255
#: The percentiles that map to black and white, so that a few outliers do not set the contrast.
_DISPLAY_PERCENTILES = (0.5, 99.9)


def _stretch_contrast(values: NDArray[np.float32]) -> NDArray[np.float32]:
    black_level, white_level = np.percentile(values, _DISPLAY_PERCENTILES)
    black_level = min(black_level, 0)
    if white_level <= black_level:
        white_level = values.max()
    if white_level <= black_level:
        return np.zeros_like(values)
    return np.clip((values - black_level) / (white_level - black_level), 0, 1)


def _compute_color_weights(light: NDArray[np.float32]) -> NDArray[np.float32]:
    """Divide channels ``(L,)`` into three consecutive bands of equal light, as weights ``(3, L)``.

    Bands of equal width would leave a colour black wherever the lamp or the detector is dark.
    """
    edges = np.concatenate([[0], light.cumsum(dtype=np.float64)])
    band_edges = np.linspace(0, edges[-1], RGB_CHANNEL_COUNT + 1)[:, None]
    overlaps = np.diff(edges.clip(band_edges[:-1], band_edges[1:]))
    # A dark channel gets zero weight.
    divisors = np.where(light > 0, light, np.inf)
    return (overlaps / divisors).astype(np.float32)


def _convert_to_rgb(cubes: NDArray[np.float32], cube: Cube) -> NDArray[np.float32]:
    """Convert ``(n, L, h, w)`` to ``(n, h, w, 3)``, with the longest wavelengths as red."""
    if cube.is_rgb or cube.wavelengths is None:
        return np.moveaxis(cubes, 1, -1)
    descending_indices = np.argsort(-cube.wavelengths)
    channel_count = len(descending_indices)
    if channel_count <= RGB_CHANNEL_COUNT:
        color_indices = np.resize(descending_indices, RGB_CHANNEL_COUNT)
        return np.moveaxis(cubes[:, color_indices], 1, -1)
    mean_spectrum = cubes.mean((0, 2, 3)).clip(0)
    weights = np.empty((RGB_CHANNEL_COUNT, channel_count), np.float32)
    weights[:, descending_indices] = _compute_color_weights(mean_spectrum[descending_indices])
    return np.tensordot(cubes, weights, (1, 1))


def _arrange_tiles(tiles: NDArray[np.float32]) -> NDArray[np.float32]:
    """Arrange ``(n, h, w, ...)`` in a nearly square grid, row by row."""
    tile_count, *tile_shape = tiles.shape
    column_count = math.ceil(math.sqrt(tile_count))
    blank_count = -tile_count % column_count
    padding = np.zeros((blank_count, *tile_shape), tiles.dtype)
    rows = np.concatenate([tiles, padding]).reshape(-1, column_count, *tile_shape)
    return np.concatenate([np.concatenate(row, 1) for row in rows])


def render_preview(cube: Cube) -> NDArray[np.float32]:
    """Render a result in [0, 1], as ``(H, W)`` or, if it has channels, as RGB ``(H, W, 3)``.

    Several images form a grid. Video frames share one contrast; other images are scaled separately.
    """
    channel_count = 1 if cube.wavelengths is None else len(cube.wavelengths)
    planes = cube.orient_images(cube.planes)[: _MAX_TILE_COUNT * channel_count]
    tiles = np.nan_to_num(planes)
    if channel_count > 1:
        tiles = _convert_to_rgb(tiles.reshape(-1, channel_count, *planes.shape[1:]), cube)
    if cube.is_video:
        tiles = _stretch_contrast(tiles)
    else:
        tiles = np.stack([_stretch_contrast(tile) for tile in tiles])
    return _arrange_tiles(tiles)


def write_png(cube: Cube, path: Path) -> None:
    """Write the preview, enlarged by an integer factor, with the metadata in a text chunk."""
    preview = render_preview(cube)
    pixels = np.rint(_WHITE * preview).astype(np.uint8)
    zoom = max(1, _TARGET_SIDE // max(pixels.shape[:2]))
    enlarged_pixels = pixels.repeat(zoom, 0).repeat(zoom, 1)
    text_chunks = PngImagePlugin.PngInfo()
    text_chunks.add_text("Description", cube.serialize_metadata())
    Image.fromarray(enlarged_pixels).save(path, "PNG", pnginfo=text_chunks)
