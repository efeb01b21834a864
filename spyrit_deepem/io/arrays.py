"""Numeric arrays in ``.npy``, ``.npz`` and ``.mat`` files. Nothing is ever unpickled."""

import math
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, TypeAlias

import numpy as np
import torch
from numpy.lib import format as npy_format
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from spyrit_deepem.utils.files import PathLike, write_atomically
from spyrit_deepem.utils.formats import check_format_version
from spyrit_deepem.utils.tensors import RealArray, check_array_size

if TYPE_CHECKING:
    import h5py

#: An array whose dtype is determined by a file.
Array: TypeAlias = NDArray[Any]
#: For each array in a file, a function that loads it.
Loaders: TypeAlias = dict[str, Callable[[], Array]]


def check_file_size(path: Path, max_byte_count: int, advice: str = "") -> None:
    """Raise ``ValueError``, ending in ``advice``, if the file exceeds ``max_byte_count`` bytes."""
    byte_count = path.stat().st_size
    if byte_count > max_byte_count:
        raise ValueError(
            f"{path.name} has {byte_count} bytes, which exceeds the limit of "
            f"{max_byte_count}{advice}"
        )


def resolve_suffix(path: Path, suffixes: Sequence[str]) -> str:
    """Return the lower-case extension of ``path``; raise ``ValueError`` unless in ``suffixes``."""
    suffix = path.suffix.lower()
    if suffix not in suffixes:
        raise ValueError(
            f"{path}: unsupported file extension {path.suffix!r}; "
            f"expected one of {', '.join(suffixes)}"
        )
    return suffix


def convert_to_array(values: RealArray, name: str) -> Array:
    """Convert ``values`` to a NumPy array, keeping an integer dtype.

    Raises:
        TypeError: If ``values``, the parameter called ``name``, is not real numbers.
    """
    if isinstance(values, Tensor):
        tensor = values.detach().cpu()
        if tensor.dtype == torch.bfloat16:
            # NumPy has no bfloat16.
            tensor = tensor.float()
        values = tensor.numpy()
    array = np.asarray(values)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must be a path or real numbers, got dtype {array.dtype}")
    return array


def pad_with_nan(values: Array, length: int) -> Array:
    """Extend the last axis to ``length`` with NaN; without a copy if it has that length."""
    padding = np.full((*values.shape[:-1], length - values.shape[-1]), np.nan, np.float32)
    return np.concatenate([values, padding], -1) if padding.size else values


def _read_npy(file: IO[bytes], byte_count: int) -> Array:
    if npy_format.read_magic(file) == (1, 0):
        shape, _, dtype = npy_format.read_array_header_1_0(file)
    else:
        shape, _, dtype = npy_format.read_array_header_2_0(file)
    check_array_size(shape, "the array")
    required_byte_count = math.prod(shape) * dtype.itemsize
    if not dtype.hasobject and required_byte_count > byte_count:
        raise ValueError(f"truncated data: {byte_count} bytes cannot hold {shape} of {dtype}")
    file.seek(0)
    return npy_format.read_array(file, allow_pickle=False)


def _read_npz_entry(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> Array:
    with archive.open(entry) as file:
        return _read_npy(file, entry.file_size)


def _read_hdf5_dataset(dataset: "h5py.Dataset") -> Array:
    check_array_size(dataset.shape, dataset.name)
    # MATLAB stores arrays in column-major order.
    return dataset[()].T


@contextmanager
def _open_npy(path: Path) -> Iterator[Loaders]:
    with path.open("rb") as file:
        yield {"array": partial(_read_npy, file, path.stat().st_size)}


@contextmanager
def _open_npz(path: Path) -> Iterator[Loaders]:
    with zipfile.ZipFile(path) as archive:
        yield {
            entry.filename.removesuffix(".npy"): partial(_read_npz_entry, archive, entry)
            for entry in archive.infolist()
        }


@contextmanager
def _open_mat(path: Path) -> Iterator[Loaders]:
    # These imports are slow, and only MATLAB files need them.
    import h5py
    from scipy.io import loadmat

    if not h5py.is_hdf5(path):
        # Unlike loadmat, whosmat raises for a file that contains an object.
        variables = loadmat(path)
        yield {name: partial(variables.get, name) for name in variables if name[:2] != "__"}
        return
    with h5py.File(path) as file:
        yield {
            name: partial(_read_hdf5_dataset, node)
            for name, node in file.items()
            if isinstance(node, h5py.Dataset)
        }


_OPENERS = {".npy": _open_npy, ".npz": _open_npz, ".mat": _open_mat}
ARRAY_SUFFIXES = tuple(_OPENERS)


@contextmanager
def open_arrays(path: PathLike) -> Iterator[Loaders]:
    """Open an array file, and yield a loader for each array under its lower-case name.

    Raises:
        FileNotFoundError: If ``path`` is not a file.
        ValueError: If the file is of another format or corrupt, or the ``with`` block fails.
    """
    path = Path(path)
    if not path.is_file():
        raise FileNotFoundError(f"file {path} does not exist")
    suffix = resolve_suffix(path, ARRAY_SUFFIXES)
    if path.stat().st_size == 0:
        raise ValueError(f"{path} is empty")
    try:
        with _OPENERS[suffix](path) as loaders:
            # MATLAB distinguishes y from Y, so such names keep their case.
            counts = Counter(map(str.lower, loaders))
            yield {n.lower() if counts[n.lower()] == 1 else n: loaders[n] for n in loaders}
    except MemoryError:
        raise
    except Exception as error:
        # Each library raises its own exception types for a corrupt file.
        raise ValueError(f"cannot read {path}: {error}") from error


def select_array(loaders: Loaders, names: Sequence[str], ignore: Sequence[str] = ()) -> Array:
    """Load the first of ``names`` that exists, or else the only array that is not in ``ignore``.

    Args:
        loaders: The arrays of an open file.
        names: The expected lower-case names, by decreasing priority.
        ignore: The names of arrays with another purpose.

    Returns:
        The array.

    Raises:
        ValueError: If there is no such array, or it does not contain real numbers.
    """
    candidates = [name for name in names if name in loaders][:1]
    if not candidates:
        candidates = [name for name in loaders if name not in ignore]
    if len(candidates) != 1:
        raise ValueError(f"found the arrays {list(loaders)}; expected one named {names[0]!r}")
    array = loaders[candidates[0]]()
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "biuf":
        raise ValueError(f"{candidates[0]!r} has dtype {array.dtype}; expected real numbers")
    return array


def _load_real_array(load: Callable[[], Array]) -> Array | None:
    try:
        array = load()
    except ValueError:
        # NumPy raises for a pickled object.
        return None
    return array if isinstance(array, np.ndarray) and array.dtype.kind in "biuf" else None


def select_variable(
    loaders: Loaders,
    names: Sequence[str],
    choice: tuple[str, str | None],
    rank_array: Callable[[Array], int],
) -> Array:
    """Load the chosen variable, or the first of ``names``, or the one that fits best.

    Args:
        loaders: The variables of an open file; those that are not real numbers are skipped.
        names: The expected lower-case names, by decreasing priority.
        choice: The name of the option that selects a variable, and its value.
        rank_array: How well an array fits its purpose.

    Raises:
        ValueError: If the chosen variable does not exist, or several have the highest rank.
    """
    option, variable = choice
    names = names if variable is None else (variable, variable.lower())
    if set(names) & set(loaders) or (variable is None and len(loaders) == 1):
        return select_array(loaders, names)
    loaded = {name: _load_real_array(load) for name, load in loaders.items()}
    arrays = {name: array for name, array in loaded.items() if array is not None}
    ranks = [rank_array(array) for array in arrays.values()]
    if variable is None and ranks.count(max(ranks, default=0)) == 1:
        return list(arrays.values())[np.argmax(ranks)]
    shapes = ", ".join(f"{name} {array.shape}" for name, array in arrays.items())
    raise ValueError(
        f"{option} (--{option.replace('_', '-')}) is {variable!r}; "
        f"expected one of the numeric variables: {shapes or 'none'}"
    )


def read_array(path: PathLike, names: Sequence[str]) -> Array:
    """Read one array of real numbers from a file; see :func:`select_array`."""
    with open_arrays(path) as loaders:
        return select_array(loaders, names)


def check_stored_version(loaders: Loaders, format_name: str) -> None:
    """Check the array ``FORMAT_version`` of an ``.npz`` file, if it has one."""
    key = f"{format_name}_version"
    if key in loaders:
        version = loaders[key]().item()
        check_format_version(format_name, version)


def write_arrays(path: Path, arrays: Mapping[str, ArrayLike]) -> None:
    """Write an ``.npz`` file to exactly ``path``, to which NumPy would append a suffix."""
    with path.open("wb") as file:
        np.savez(file, **arrays)  # type: ignore[arg-type]


def save_npz(path: PathLike, arrays: Mapping[str, ArrayLike], overwrite: bool) -> None:
    """Write an ``.npz`` file atomically.

    Args:
        path: The file to write.
        arrays: The arrays, by name.
        overwrite: Whether to replace an existing file.

    Raises:
        FileExistsError: If ``path`` exists and ``overwrite`` is false.
        ValueError: If ``path`` has another extension.
    """
    if Path(path).suffix.lower() != ".npz":
        raise ValueError(f"cannot write {path}: expected the extension .npz")
    with write_atomically(path, overwrite) as temporary_path:
        write_arrays(temporary_path, arrays)
