"""This package's scan format: an ``.npz`` file with the counts and their patterns.

Version 1 has Hadamard patterns in the ``"pairs"`` layout. Version 2 adds the other layouts, Fourier
and matrix patterns, and the time and RGB axes. Version 3 adds raster patterns.
"""

from numpy.typing import ArrayLike

from spyrit_deepem.acquisition.detector import FIELD_NAMES, Detector
from spyrit_deepem.acquisition.scan import Acquisition
from spyrit_deepem.io.arrays import Loaders, check_stored_version, save_npz
from spyrit_deepem.operators.base import Patterns
from spyrit_deepem.operators.fourier import FourierPatterns
from spyrit_deepem.operators.hadamard import HadamardPatterns
from spyrit_deepem.operators.line import LinePatterns
from spyrit_deepem.operators.matrix import MatrixPatterns
from spyrit_deepem.operators.raster import RasterPatterns
from spyrit_deepem.utils.files import PathLike
from spyrit_deepem.utils.formats import FORMAT_VERSIONS


def _serialize_patterns(patterns: Patterns) -> dict[str, ArrayLike]:
    if patterns.line_patterns is not None:
        return _serialize_patterns(patterns.line_patterns) | {"line_count": patterns.shape[0]}
    arrays: dict[str, ArrayLike] = {"shape": patterns.shape}
    if isinstance(patterns, HadamardPatterns):
        arrays["indices"] = patterns.indices.numpy()
    elif isinstance(patterns, FourierPatterns):
        arrays["frequencies"] = patterns.frequencies.numpy()
        arrays["phase_count"] = patterns.phase_count
    elif isinstance(patterns, RasterPatterns):
        arrays["pixel_indices"] = patterns.indices.numpy()
    else:
        arrays["matrix"] = patterns.build_pattern_images().flatten(1).numpy()
    return arrays


def _read_patterns(loaders: Loaders) -> Patterns:
    sides = loaders["shape"]().tolist()
    shape = tuple(sides)
    patterns: Patterns
    if "frequencies" in loaders:
        phase_count = loaders["phase_count"]().item()
        patterns = FourierPatterns(shape, loaders["frequencies"](), phase_count)
    elif "pixel_indices" in loaders:
        patterns = RasterPatterns(shape, loaders["pixel_indices"]())
    elif "matrix" in loaders:
        patterns = MatrixPatterns(loaders["matrix"](), shape)
    else:
        patterns = HadamardPatterns(shape, order=loaders["indices"]())
    if "line_count" in loaders:
        line_count = loaders["line_count"]().item()
        return LinePatterns(patterns, line_count)
    return patterns


def save_scan(scan: Acquisition, path: PathLike, *, overwrite: bool = False) -> None:
    """Save a scan with its patterns and metadata, so that :func:`read` needs no other argument.

    Args:
        scan: The scan, with any patterns and in any layout.
        path: The ``.npz`` file to write.
        overwrite: Whether to replace an existing file.

    Raises:
        FileExistsError: If ``path`` exists and ``overwrite`` is false.
        ValueError: If ``path`` has another extension.

    Example:
        >>> import tempfile
        >>> import spyrit_deepem as em
        >>> scan = em.simulate(em.samples.photograph("camera", 15), em.FourierPatterns(15, 20))
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     save_scan(scan, f"{directory}/scan.npz")
        ...     em.read(f"{directory}/scan.npz").patterns == scan.patterns
        True
    """
    arrays: dict[str, ArrayLike] = {
        "scan_version": FORMAT_VERSIONS["scan"],
        "counts": scan.stack_passes().cpu().numpy(),
        "layout": scan.layout,
        "frames": scan.is_video,
        "rgb": scan.is_rgb,
        "wavelength_unit": scan.wavelength_unit,
        "upside_down": scan.upside_down,
        **_serialize_patterns(scan.patterns),
    }
    if scan.wavelengths is not None and not scan.is_rgb:
        arrays["wavelengths"] = scan.wavelengths
    if scan.detector is not None:
        arrays.update(scan.detector.to_arrays())
    save_npz(path, arrays, overwrite)


def read_saved_scan(loaders: Loaders, saturation: float | None) -> Acquisition:
    """Read a scan from the arrays of a file that :func:`save_scan` wrote."""
    check_stored_version(loaders, "scan")
    passes = list(loaders["counts"]())
    wavelengths = loaders["wavelengths"]() if "wavelengths" in loaders else None
    detector = None
    if "gain" in loaders:
        # Unlike a calibration file's, these axes of length 1 align the fields with the batch.
        detector = Detector(*(loaders[name]() for name in FIELD_NAMES))
    # Version 1 lacks the next three arrays.
    layout = str(loaders["layout"]()) if "layout" in loaders else "pairs"
    is_video = "frames" in loaders and bool(loaders["frames"]())
    is_rgb = "rgb" in loaders and bool(loaders["rgb"]())
    scan = Acquisition.from_repeats(
        passes,
        _read_patterns(loaders),
        wavelengths,
        detector,
        saturation=saturation,
        layout=layout,
        frames=is_video,
        rgb=is_rgb,
    )
    scan.wavelength_unit = "nm" if loaders["wavelength_unit"]() == "nm" else "channel"
    scan.upside_down = bool(loaders["upside_down"]())
    return scan
