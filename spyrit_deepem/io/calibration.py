"""Detector calibration files."""

from spyrit_deepem.acquisition.detector import FIELD_NAMES, Detector
from spyrit_deepem.io.arrays import Loaders, check_stored_version, open_arrays, save_npz
from spyrit_deepem.utils.files import PathLike
from spyrit_deepem.utils.formats import FORMAT_VERSIONS

_SPAS_FIELD_NAMES = ("k", "mu", "sigma")


def _read_detector(loaders: Loaders) -> Detector:
    """Read a detector from an open file; raise ``ValueError`` if one of its arrays is missing."""
    check_stored_version(loaders, "calibration")
    for names in (FIELD_NAMES, _SPAS_FIELD_NAMES):
        if all(name in loaders for name in names):
            fields = [loaders[name]().squeeze() for name in names]
            return Detector(*fields)
    raise ValueError(
        f"found the arrays {list(loaders)}; expected {FIELD_NAMES} or {_SPAS_FIELD_NAMES}"
    )


def load_detector(path: PathLike) -> Detector:
    """Load a detector calibration.

    Args:
        path: An ``.npz`` or ``.mat`` file with the arrays ``gain``, ``dark`` and ``read_std``, or
            with SPAS's ``k``, ``mu`` and ``sigma``.

    Returns:
        The detector.

    Raises:
        FileNotFoundError: If ``path`` is not a file.
        ValueError: If the file is corrupt, or lacks these arrays.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     save_detector(Detector(gain=0.5), f"{directory}/detector.npz")
        ...     float(load_detector(f"{directory}/detector.npz").gain)
        0.5
    """
    with open_arrays(path) as loaders:
        return _read_detector(loaders)


def save_detector(detector: Detector, path: PathLike, *, overwrite: bool = False) -> None:
    """Save a detector calibration for :func:`load_detector`.

    Args:
        detector: The detector.
        path: The ``.npz`` file to write.
        overwrite: Whether to replace an existing file.

    Raises:
        FileExistsError: If ``path`` exists and ``overwrite`` is false.
        ValueError: If ``path`` has another extension.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     save_detector(Detector(0.77, 739, 17), f"{directory}/detector.npz")
    """
    version = FORMAT_VERSIONS["calibration"]
    save_npz(path, {**detector.to_arrays(), "calibration_version": version}, overwrite)
