"""Writing of a result in the format that its file extension selects."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from spyrit_deepem.io.arrays import write_arrays
from spyrit_deepem.io.cube import Cube
from spyrit_deepem.io.envi import write_envi
from spyrit_deepem.io.preview import write_png
from spyrit_deepem.io.tiff import write_imagej, write_ome
from spyrit_deepem.utils.files import PathLike, check_output_path, write_atomically
from spyrit_deepem.utils.formats import FORMAT_VERSIONS


def _write_npz(cube: Cube, path: Path) -> None:
    arrays: dict[str, ArrayLike] = {
        "result_version": FORMAT_VERSIONS["result"],
        "image": cube.image,
        "wavelengths": np.empty(0) if cube.wavelengths is None else cube.wavelengths,
        "units": cube.units,
        "settings": cube.serialize_metadata(),
        **cube.extras,
    }
    if cube.std is not None:
        arrays["std"] = cube.std
    write_arrays(path, arrays)


#: An extension precedes any shorter one that it ends with.
_WRITERS: dict[str, Callable[[Cube, Path], None]] = {
    ".npz": _write_npz,
    ".ome.tif": write_ome,
    ".ome.tiff": write_ome,
    ".tif": write_imagej,
    ".tiff": write_imagej,
    ".hdr": write_envi,
    ".png": write_png,
}


def split_result_name(path: Path) -> tuple[str, str]:
    """Split a file name into its stem and the extension of a result format, such as ``.ome.tif``.

    Raises:
        ValueError: If no format has this extension.
    """
    for extension in _WRITERS:
        if path.name.lower().endswith(extension):
            return path.name[: -len(extension)], path.name[-len(extension) :]
    raise ValueError(
        f"{path}: unsupported file extension {path.suffix!r}; expected one of {', '.join(_WRITERS)}"
    )


def _list_image_files(path: Path) -> list[Path]:
    """List the files of one image: ENVI has a header and a data file."""
    return [path, path.with_suffix(".img")] if path.suffix.lower() == ".hdr" else [path]


def _list_std_files(path: Path) -> list[Path]:
    stem, extension = split_result_name(path)
    if extension.lower() == ".npz":
        return []
    return _list_image_files(path.with_name(f"{stem}_std{extension}"))


def list_result_files(path: Path) -> list[Path]:
    """List every file that :func:`write_cube` may write, replace or remove for ``path``."""
    return _list_image_files(path) + _list_std_files(path)


def write_cube(cube: Cube, path: PathLike, overwrite: bool) -> None:
    """Write a result atomically.

    Formats other than ``.npz`` store the standard deviation in a second file, ``NAME_std``. That
    file is removed if ``cube`` has no standard deviation, because it describes an earlier result.

    Args:
        cube: The result.
        path: The file to write, whose extension selects the format.
        overwrite: Whether to replace existing files.

    Raises:
        FileExistsError: If one of the files exists and ``overwrite`` is false.
        ValueError: If no format has the extension of ``path``.
    """
    path = Path(path)
    _, extension = split_result_name(path)
    write_file = _WRITERS[extension.lower()]
    for file in list_result_files(path):
        check_output_path(file, overwrite)
    std_files = _list_std_files(path)
    with write_atomically(path, overwrite) as temporary_path:
        write_file(cube, temporary_path)
        if cube.std is not None and std_files:
            std_cube = replace(cube, image=cube.std)
            write_file(std_cube, temporary_path.with_name(std_files[0].name))
    if cube.std is None:
        for file in std_files:
            file.unlink(missing_ok=True)
