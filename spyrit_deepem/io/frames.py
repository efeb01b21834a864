"""Frames for a DMD or a projector: patterns that are enlarged and centred on a display."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

import numpy as np
import torch
from numpy.lib import format as npy_format
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from spyrit_deepem.io.arrays import Array, resolve_suffix
from spyrit_deepem.operators.base import Patterns
from spyrit_deepem.operators.fourier import FourierPatterns
from spyrit_deepem.operators.hadamard import HadamardPatterns
from spyrit_deepem.operators.transforms import Shape

TIFF_SUFFIXES = (".tif", ".tiff")
_NUMBERED_SUFFIXES = (".png", ".bmp")
_FRAME_SUFFIXES = (*TIFF_SUFFIXES, ".npy", *_NUMBERED_SUFFIXES)
#: The maximum number of pixels in all frames together: 64 GiB before compression.
_MAX_EXPORT_PIXELS = 2**36
#: Twice the width of an 8K display; one frame is then at most 256 MiB.
_MAX_DISPLAY_SIDE = 2**14
#: Classic TIFF has 32-bit offsets.
_MAX_CLASSIC_TIFF_BYTES = 2**32 - 2**26
_WHITE = 255


@dataclass(frozen=True)
class Placement:
    """The position of a pattern on a display: enlarged by the largest integer factor, centred."""

    pattern_shape: Shape
    display_shape: Shape

    def __post_init__(self) -> None:
        if self.zoom < 1 or max(self.display_shape) > _MAX_DISPLAY_SIDE:
            raise ValueError(
                f"the display is {self.display_shape}; its sides must be at least the size of the "
                f"patterns, {self.pattern_shape}, and at most {_MAX_DISPLAY_SIDE}"
            )

    @property
    def zoom(self) -> int:
        """The number of display pixels along each side of a pattern pixel."""
        vertical_zoom = self.display_shape[0] // self.pattern_shape[0]
        return min(vertical_zoom, self.display_shape[1] // self.pattern_shape[1])

    @property
    def region(self) -> tuple[slice, slice]:
        """The rows and columns of the display that the pattern covers."""
        height, width = (self.zoom * side for side in self.pattern_shape)
        top = (self.display_shape[0] - height) // 2
        left = (self.display_shape[1] - width) // 2
        return slice(top, top + height), slice(left, left + width)

    def enlarge_pattern(self, pattern: NDArray[np.uint8], dither: bool) -> NDArray[np.uint8]:
        """Convert a pattern to a frame of the display; ``dither`` diffuses it to 0 and 255."""
        frame = np.zeros(self.display_shape, np.uint8)
        picture = Image.fromarray(pattern.repeat(self.zoom, 1).repeat(self.zoom, 0))
        frame[self.region] = np.asarray(picture.convert("1").convert("L") if dither else picture)
        return frame

    def reduce_frame(self, frame: Array) -> Array:
        """Convert a frame of the display to a pattern, by averaging blocks of pixels.

        Raises:
            ValueError: If ``frame`` has non-zero pixels outside :attr:`region`.
        """
        content = frame[self.region]
        if np.count_nonzero(content) != np.count_nonzero(frame):
            raise ValueError(
                f"patterns of shape {self.display_shape} are not a centred enlargement of "
                f"size (--size) {self.pattern_shape} by an integer factor"
            )
        height, width = self.pattern_shape
        return content.reshape(height, self.zoom, width, self.zoom).mean((1, 3))


def _render_group(patterns: HadamardPatterns | FourierPatterns, key: Tensor) -> NDArray[np.uint8]:
    """Render the ``(P, h, w)`` displayed patterns of one Walsh index or Fourier frequency."""
    group: Patterns
    weights = patterns.demodulation
    if isinstance(patterns, HadamardPatterns):
        group = HadamardPatterns(patterns.shape, order=key[None])
    else:
        group = FourierPatterns(patterns.shape, key[None])
        # The weights of P phases have amplitude 4 / P, but each frame spans black to white.
        weights = weights * (len(weights) / 4)
    signed_patterns = torch.tensordot(weights, group.build_pattern_images(), 1)
    gray_levels = _WHITE * (1 + signed_patterns) / 2
    return gray_levels.round().byte().numpy()


def _get_group_keys(patterns: HadamardPatterns | FourierPatterns) -> Tensor:
    return patterns.frequencies if isinstance(patterns, FourierPatterns) else patterns.indices


def _render_patterns(
    patterns: HadamardPatterns | FourierPatterns, layout: str
) -> Iterator[NDArray[np.uint8]]:
    """Render the displayed patterns of one pass, in the sequence of ``layout``."""
    if layout == "blocks":
        group_size = len(patterns.demodulation)
        member_slices = [slice(member, member + 1) for member in range(group_size)]
    elif layout == "single":
        member_slices = [slice(1)]
    else:
        member_slices = [slice(None)]
    for members in member_slices:
        for key in _get_group_keys(patterns):
            yield from _render_group(patterns, key)[members]


def count_frames(patterns: Patterns, layout: str, placement: Placement) -> int:
    """Return the number of frames of one pass.

    Args:
        patterns: The patterns.
        layout: The canonical name of the layout.
        placement: The position of the patterns on the display.

    Returns:
        One frame per reading; ``"differences"`` displays both members of each pair.

    Raises:
        ValueError: If the frames exceed the size limit.
    """
    frame_count = patterns.count if layout == "single" else patterns.reading_count
    shape = (frame_count, *placement.display_shape)
    if math.prod(shape) > _MAX_EXPORT_PIXELS:
        raise ValueError(
            f"the frames have shape {shape}, which exceeds the limit of {_MAX_EXPORT_PIXELS} pixels"
        )
    return frame_count


def _get_frame_path(path: Path, index: int, digit_count: int) -> Path:
    return path.with_stem(f"{path.stem}_{index:0{digit_count}}")


def list_frame_files(path: Path, frame_count: int) -> list[Path]:
    """List the files of :func:`write_frames`.

    Args:
        path: The output.
        frame_count: The number of frames.

    Returns:
        ``path``, or ``NAME_0000.png`` and so on.

    Raises:
        ValueError: If ``path`` has an unsupported extension.
    """
    if resolve_suffix(path, _FRAME_SUFFIXES) not in _NUMBERED_SUFFIXES:
        return [path]
    digit_count = len(str(frame_count - 1))
    return [_get_frame_path(path, index, digit_count) for index in range(frame_count)]


def find_numbered_frames(path: Path) -> list[Path]:
    """Find the numbered files that an earlier :func:`write_frames` wrote for ``path``.

    Only consecutive numbers from 0 are frames, so a file such as ``NAME_2027.png`` is not listed.
    """
    if path.suffix.lower() not in _NUMBERED_SUFFIXES:
        return []
    frame_paths: list[Path] = []
    max_digit_count = len(str(_MAX_EXPORT_PIXELS))
    for digit_count in range(1, max_digit_count + 1):
        candidates = (_get_frame_path(path, index, digit_count) for index in range(10**digit_count))
        frame_paths += takewhile(Path.is_file, candidates)
    return frame_paths


def write_frames(
    patterns: HadamardPatterns | FourierPatterns,
    layout: str,
    placement: Placement,
    path: Path,
    dither: bool,
) -> None:
    """Write the frames of one pass, with only one frame in memory at a time.

    Args:
        patterns: The patterns.
        layout: The canonical name of the layout, which determines the sequence of the frames.
        placement: The position of the patterns on the display.
        path: A TIFF or ``.npy`` file, or a ``.png`` or ``.bmp`` name to which frame numbers are
            appended. BMP files have 1 bit per pixel if the frames are binary, and else 24.
        dither: Whether to reduce grey levels to black and white by Floyd-Steinberg dithering.
    """
    frame_count = count_frames(patterns, layout, placement)
    shape = (frame_count, *placement.display_shape)
    frame_paths = list_frame_files(path, frame_count)
    frames = (
        placement.enlarge_pattern(item, dither) for item in _render_patterns(patterns, layout)
    )
    if path.suffix.lower() in _NUMBERED_SUFFIXES:
        bmp_mode = "1" if dither or isinstance(patterns, HadamardPatterns) else "RGB"
        mode = bmp_mode if path.suffix.lower() == ".bmp" else "L"
        for frame_path, frame in zip(frame_paths, frames, strict=True):
            Image.fromarray(frame).convert(mode).save(frame_path, compress_level=1)
    elif path.suffix.lower() == ".npy":
        with path.open("wb") as file:
            header = {"descr": "|u1", "fortran_order": False, "shape": shape}
            npy_format.write_array_header_1_0(file, header)
            file.writelines(frame.tobytes() for frame in frames)
    else:
        import tifffile

        tifffile.imwrite(
            path,
            frames,
            shape=shape,
            dtype=np.uint8,
            photometric="minisblack",
            compression="zlib",
            compressionargs={"level": 1},
            bigtiff=math.prod(shape) > _MAX_CLASSIC_TIFF_BYTES,
        )


def write_order(patterns: HadamardPatterns | FourierPatterns, path: Path) -> None:
    """Write the indices or frequencies of ``patterns`` as the text file that ``--order`` reads."""
    height, width = patterns.shape
    if isinstance(patterns, HadamardPatterns):
        title = f"{height}x{width} Walsh patterns: row sequency * {width} + column sequency"
    else:
        title = f"{height}x{width} Fourier patterns: row frequency, column frequency"
    keys = _get_group_keys(patterns).numpy()
    np.savetxt(path, keys, "%d", header=title)
