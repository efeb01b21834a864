"""Reading of a rig's own patterns from a stack of images."""

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from spyrit_deepem.acquisition.layouts import SPLIT_LAYOUTS
from spyrit_deepem.io.arrays import Array, convert_to_array, open_arrays, select_variable
from spyrit_deepem.io.frames import TIFF_SUFFIXES, Placement
from spyrit_deepem.operators.matrix import MatrixPatterns, check_matrix_size
from spyrit_deepem.operators.sizes import parse_size
from spyrit_deepem.operators.transforms import Shape
from spyrit_deepem.utils.files import PathLike
from spyrit_deepem.utils.tensors import RealArray

#: The text that starts a MAT-file names its platform, for which SciPy writes ``os.name``.
_MAT_HEADER_LENGTH = 116
_SCIPY_PLATFORM = re.compile(rb"Platform: (posix|nt)\b")


def _arrange_stack(array: Array, shape: Shape | None, is_matlab: bool) -> Array:
    """Convert ``(M, h, w)``, ``(h, w, M)``, ``(M, N)`` or ``(N, M)`` to ``(M, h, w)``."""
    for rows in (array, array.T) if array.ndim == 2 else ():
        side = math.isqrt(rows.shape[1])
        height, width = shape or (side, side)
        if height * width == rows.shape[1]:
            return rows.reshape((-1, height, width), order="F" if is_matlab else "C")
    if array.ndim != 3 or array.size == 0:
        raise ValueError(
            f"patterns has shape {array.shape}; expected (M, h, w), (h, w, M), or (M, h·w) with "
            "size (--size)"
        )
    # The image axes have the specified size, or else equal sides. MATLAB's convention breaks a tie.
    index_first_rank = (array.shape[1:] == shape, array.shape[1] == array.shape[2], not is_matlab)
    index_last_rank = (array.shape[:2] == shape, array.shape[0] == array.shape[1], is_matlab)
    is_index_last = index_last_rank > index_first_rank
    return np.moveaxis(array, -1, 0) if is_index_last else array


def _read_tiff_pages(path: Path) -> Iterator[Array]:
    import tifffile

    try:
        with tifffile.TiffFile(path) as file:
            for page in file.pages:
                check_matrix_size(1, page.size)
                yield page.asarray()
    except (OSError, MemoryError):
        raise
    except Exception as error:
        # tifffile and its decoders raise many exception types for a corrupt file.
        raise ValueError(f"cannot read {path}: {error}") from error


def _read_frames(
    source: PathLike | RealArray, shape: Shape | None, variable: str | None
) -> Iterator[Array]:
    if not isinstance(source, str | os.PathLike):
        array = convert_to_array(source, "patterns")
        return iter(_arrange_stack(array, shape, is_matlab=False))
    path = Path(source).expanduser()
    if path.suffix.lower() in TIFF_SUFFIXES:
        return _read_tiff_pages(path)
    with open_arrays(path) as loaders:
        # A stack is by far the largest variable, unless there are several.
        choice = ("patterns_variable", variable)
        array = select_variable(loaders, ("patterns",), choice, lambda stack: stack.size)
    with path.open("rb") as file:
        header = file.read(_MAT_HEADER_LENGTH)
    is_mat_file = path.suffix.lower() == ".mat"
    # MATLAB flattens an image by columns, but a file of SciPy has NumPy's convention.
    is_matlab = is_mat_file and not (array.ndim == 2 and _SCIPY_PLATFORM.search(header))
    return iter(_arrange_stack(array, shape, is_matlab))


def read_pattern_stack(
    source: PathLike | RealArray, size: int | Shape | None, count: int | None, variable: str | None
) -> NDArray[np.float64]:
    """Read patterns as ``(M, h, w)``; non-negative integer ones are scaled to a maximum of 1.

    Args:
        source: An array, or a TIFF, ``.npy``, ``.npz`` or ``.mat`` file.
        size: The image size. Larger frames are reduced to it; see :class:`Placement`.
        count: The number of leading patterns to read; by default, all.
        variable: The name of the stack in a file of several arrays.

    Returns:
        The patterns.

    Raises:
        ValueError: If the file is corrupt, or the patterns do not fit ``size`` and ``count``,
            differ in shape, or exceed the size limit.
    """
    shape = None if size is None else parse_size(size)
    patterns: list[Array] = []
    is_integer = True
    for frame in _read_frames(source, shape, variable):
        if frame.ndim != 2:
            raise ValueError(f"a pattern has shape {frame.shape}; expected greyscale (h, w)")
        is_integer &= frame.dtype.kind in "iu"
        if shape is not None and frame.shape != shape:
            placement = Placement(shape, (frame.shape[0], frame.shape[1]))
            frame = placement.reduce_frame(frame)
        if patterns and frame.shape != patterns[0].shape:
            raise ValueError(f"patterns has the shapes {patterns[0].shape} and {frame.shape}")
        patterns.append(frame)
        try:
            check_matrix_size(len(patterns), frame.size)
        except ValueError as error:
            raise ValueError(f"{error}. Pass size (--size) to reduce enlarged frames") from None
        if len(patterns) == count:
            break
    if not patterns:
        raise ValueError("patterns contains no images")
    if count is not None and len(patterns) != count:
        raise ValueError(f"count is M={count}, but patterns has {len(patterns)} images")
    stack = np.array(patterns, np.float64)
    if is_integer and stack.min() >= 0 and stack.max() > 0:
        stack /= stack.max()
    return stack


def create_matrix_patterns(stack: NDArray[np.float64], layout: str) -> MatrixPatterns:
    """Create the operator of a stack ``(M, h, w)``.

    In layouts with two readings per pattern, a 0/1 pattern is paired with its complement.

    Args:
        stack: The patterns.
        layout: The layout of the readings.

    Returns:
        The operator.

    Raises:
        ValueError: If ``layout`` has pairs, but the patterns are non-negative grey levels.
    """
    if layout != "single" and np.isin(stack, (0, 1)).all():
        stack = 2 * stack - 1
    elif layout in SPLIT_LAYOUTS and stack.min() >= 0:
        raise ValueError(
            f"layout (--layout) {layout!r} requires signed or 0/1 patterns, got grey levels "
            f"from {stack.min():g} to {stack.max():g}; use 'single'"
        )
    return MatrixPatterns(stack.reshape(len(stack), -1), stack.shape[1:])
