"""Atomic file writes that never replace a file unless requested."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PathLike = str | os.PathLike[str]


def check_output_path(path: PathLike, overwrite: bool) -> Path:
    """Check that ``path`` may be written, and return it as a ``Path``.

    Raises:
        IsADirectoryError: If ``path`` is a directory.
        FileExistsError: If ``path`` exists and ``overwrite`` is false.
    """
    path = Path(path)
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a directory; expected a file path")
    if path.exists() and not overwrite:
        raise FileExistsError(f"{path} exists; pass overwrite=True (--overwrite)")
    return path


def find_unused_path(path: Path) -> Path:
    """Return ``path``, or the first of ``stem-2``, ``stem-3``, ... that does not exist."""
    candidate = path
    suffix_number = 1
    while candidate.exists():
        suffix_number += 1
        candidate = path.with_stem(f"{path.stem}-{suffix_number}")
    return candidate


@contextmanager
def write_atomically(path: PathLike, overwrite: bool) -> Iterator[Path]:
    """Yield a temporary path, and move it and any sidecar files to ``path`` on success.

    Args:
        path: The destination. Missing parent directories are created.
        overwrite: Whether existing files may be replaced.

    Yields:
        A path with the same name as ``path``, in a temporary directory beside it.

    Raises:
        IsADirectoryError: If a destination is a directory.
        FileExistsError: If a destination exists and ``overwrite`` is false.
    """
    path = check_output_path(path, overwrite)
    # On Windows, a file would keep the owner-only permissions of a directory from tempfile.
    directory = path.with_name(f".writing-{uuid.uuid4().hex}")
    directory.mkdir(parents=True)
    try:
        yield directory / path.name
        # The main file moves last, so that it never exists without its sidecar files.
        source_paths = sorted(directory.iterdir(), key=lambda source: source.name == path.name)
        target_paths = [
            check_output_path(path.with_name(source.name), overwrite) for source in source_paths
        ]
        for source, target in zip(source_paths, target_paths, strict=True):
            with source.open("rb+") as file:
                os.fsync(file.fileno())
            source.replace(target)
    finally:
        shutil.rmtree(directory)
