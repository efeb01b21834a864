"""The entry point of all scan readers."""

import os
from collections.abc import Sequence
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import DTypeLike

from spyrit_deepem.acquisition.detector import Detector
from spyrit_deepem.acquisition.layouts import resolve_layout
from spyrit_deepem.acquisition.scan import Acquisition
from spyrit_deepem.io.arrays import ARRAY_SUFFIXES, Array, open_arrays, select_array
from spyrit_deepem.io.calibration import load_detector
from spyrit_deepem.io.scans.columns import LOG_OPTIONS
from spyrit_deepem.io.scans.counts import create_scan_from_counts
from spyrit_deepem.io.scans.instruments import find_instrument_files
from spyrit_deepem.io.scans.native import read_saved_scan
from spyrit_deepem.io.scans.onepix import read_onepix_json
from spyrit_deepem.io.scans.options import (
    NumberSource,
    ReadOptions,
    build_pattern_sequence,
    read_numbers,
)
from spyrit_deepem.io.scans.table import BINARY_ADVICE, TABLE_SUFFIXES, read_table
from spyrit_deepem.io.scans.variables import select_counts
from spyrit_deepem.operators.base import Patterns
from spyrit_deepem.operators.fourier import FourierPatterns
from spyrit_deepem.operators.hadamard import HadamardPatterns
from spyrit_deepem.operators.sizes import parse_size
from spyrit_deepem.utils.files import PathLike
from spyrit_deepem.utils.tensors import check_array_size

_SUFFIXES = (*ARRAY_SUFFIXES, *TABLE_SUFFIXES, ".json")
_RAW_OPTIONS = ("columns", *LOG_OPTIONS, "variable", "samples_per_pattern")


def _complete_pattern_options(options: ReadOptions, patterns: Patterns) -> ReadOptions:
    """Fill in from a file's own patterns whatever the user has not specified."""
    if isinstance(patterns, HadamardPatterns) and options.basis_name == "hadamard":
        order = patterns.indices if options.order is None else options.order
        return replace(
            options, size=patterns.shape, order=order, count=options.count or patterns.count
        )
    if isinstance(patterns, FourierPatterns) and (
        options.patterns is None or options.basis_name == "fourier"
    ):
        order = patterns.frequencies if options.order is None else options.order
        options = replace(options, patterns="fourier", size=patterns.shape, order=order)
        return replace(options, phase_count=options.phase_count or patterns.phase_count)
    return options if options.patterns is not None else replace(options, patterns=patterns)


def _check_pattern_options(scan: Acquisition, options: ReadOptions) -> None:
    """Reject options that contradict a file which records its own patterns."""
    if options.layout is not None and resolve_layout(options.layout, scan.patterns) != scan.layout:
        raise ValueError(f"the file records layout {scan.layout!r}, but got {options.layout!r}")
    message = f"the file records its own patterns, {scan.patterns!r}"
    if options.size is not None and parse_size(options.size) != scan.patterns.shape:
        raise ValueError(f"{message}, but size is {options.size}")
    options = replace(options, layout=scan.layout)
    completed_options = _complete_pattern_options(options, scan.patterns)
    specified_patterns = build_pattern_sequence(completed_options).patterns
    if specified_patterns != scan.patterns:
        raise ValueError(f"{message}, but the options describe {specified_patterns!r}")


def _apply_axis_options(scan: Acquisition, options: ReadOptions) -> Acquisition:
    """Give a recorded scan the specified wavelengths, or make frames of its repeats."""
    for name in _RAW_OPTIONS:
        if getattr(options, name) is not None:
            raise ValueError(f"{name} applies to raw counts only, not to a recorded scan")
    if not options.has_leading_axes:
        return scan
    is_rgb = options.rgb or (scan.is_rgb and options.wavelengths is None)
    recorded_wavelengths = None if is_rgb else scan.wavelengths
    wavelengths = (
        recorded_wavelengths if options.wavelengths is None else np.asarray(options.wavelengths)
    )
    passes = scan.passes
    has_channels = is_rgb or wavelengths is not None
    image_axes = scan.batch_shape[:-1] if has_channels else scan.batch_shape
    # A batch of one pass already has an axis that can be time.
    has_frame_passes = len(passes) > 1 or not image_axes
    if options.frames and not scan.is_video and has_frame_passes:
        passes = [scan.stack_passes().numpy()]
    updated_scan = Acquisition.from_repeats(
        passes,
        scan.patterns,
        wavelengths,
        scan.detector,
        layout=scan.layout,
        frames=options.frames or scan.is_video,
        rgb=is_rgb,
    )
    if options.channel_count is None:
        updated_scan.wavelength_unit = scan.wavelength_unit
    updated_scan.upside_down = scan.upside_down
    return updated_scan


def _describe_unrecognized_directory(directory: Path) -> str:
    message = "the directory contains no SPAS, SPIHIM or ONE-PIX scan"
    paths = [path for path in directory.iterdir() if path.suffix.lower() in _SUFFIXES]
    if not paths:
        return f"{message}, and no file with one of the extensions {', '.join(_SUFFIXES)}"
    return f"{message}; to read other scans in it, pass their files, such as {min(paths)}"


def _read_recorded_scan(path: Path, saturation: float | None) -> Acquisition | None:
    """Read a scan that records its own patterns; None if ``path`` is a file of raw counts."""
    match = find_instrument_files(path)
    if match is not None:
        instrument, files = match
        return instrument.read(files, saturation)
    if not path.exists():
        raise FileNotFoundError(f"no file or scan exists at {path}")
    if path.is_dir():
        raise ValueError(_describe_unrecognized_directory(path))
    suffix = path.suffix.lower()
    if suffix == ".json":
        return read_onepix_json([path], saturation)
    if suffix != ".npz":
        return None
    with open_arrays(path) as loaders:
        if "result_version" in loaders:
            raise ValueError("the file contains a reconstruction; expected a scan")
        return read_saved_scan(loaders, saturation) if "scan_version" in loaders else None


def _read_binary(path: Path, dtype: DTypeLike) -> Array:
    """Read the complete samples of a file without a header."""
    try:
        sample_type = np.dtype(dtype)
    except (TypeError, SyntaxError):
        sample_type = None
    if sample_type is None or sample_type.kind not in "iuf":
        raise ValueError(
            f"dtype (--dtype) is {dtype!r}; expected one such as float64, int16 or >u2"
        )
    check_array_size((path.stat().st_size // sample_type.itemsize,), "the trace")
    return np.fromfile(path, sample_type)


def _read_raw_counts(path: Path, options: ReadOptions) -> Acquisition:
    suffix = path.suffix.lower()
    if suffix not in ARRAY_SUFFIXES:
        if options.dtype is None and suffix not in TABLE_SUFFIXES:
            raise ValueError(
                f"unsupported file extension {path.suffix!r}; expected one of "
                f"{', '.join(_SUFFIXES)} or, {BINARY_ADVICE}"
            )
        content = read_table(path) if options.dtype is None else _read_binary(path, options.dtype)
        return create_scan_from_counts(content, build_pattern_sequence(options), options)
    with open_arrays(path) as loaders:
        if options.channel_count is None and "wavelengths" in loaders:
            options = replace(options, wavelengths=select_array(loaders, ("wavelengths",)).ravel())
        names_patterns = "patterns" in loaders or options.patterns_variable is not None
    if names_patterns and options.patterns is None and options.order is None:
        options = replace(options, patterns=path)
    sequence = build_pattern_sequence(options)
    has_patterns = isinstance(options.patterns, str | Path) and Path(options.patterns) == path
    with open_arrays(path) as loaders:
        counts = select_counts(loaders, options.variable, sequence, has_patterns)
    return create_scan_from_counts(counts, sequence, options)


def list_scan_files(path: Path) -> list[Path]:
    """List the files that :func:`read` would read for ``path``; none if it is no valid scan."""
    try:
        match = find_instrument_files(path)
    except (ValueError, OSError):
        return []
    return [path] if match is None else match[1]


def read(
    path: PathLike,
    *,
    size: int | tuple[int, int] | None = None,
    order: NumberSource | None = None,
    count: int | None = None,
    layout: str | None = None,
    patterns: Patterns | NumberSource | None = None,
    phase_count: int | None = None,
    patterns_variable: str | None = None,
    variable: str | None = None,
    dtype: DTypeLike | None = None,
    samples_per_pattern: float | str | None = None,
    columns: Sequence[str | int] | None = None,
    pattern_column: str | int | None = None,
    polarity_column: str | int | None = None,
    channel_column: str | int | None = None,
    monitor_column: str | int | None = None,
    wavelengths: NumberSource | None = None,
    frames: bool = False,
    rgb: bool = False,
    calibration: PathLike | Detector | None = None,
    saturation: float | None = None,
) -> Acquisition:
    """Read a scan from an instrument's files, or from a file of raw counts.

    Raw counts require ``size`` and ``order``, or ``patterns``. Other files record their patterns,
    and arguments that contradict them raise an error.

    Args:
        path: A SPAS, SPIHIM or ONE-PIX directory (or one of its files, or their common prefix), a
            file of :func:`save_scan`, or raw counts in ``.npy``, ``.npz``, ``.mat``, ``.csv``,
            ``.tsv``, ``.txt`` or, with ``dtype``, raw binary.
        size: The image side, or ``(height, width)``.
        order: The order of :class:`HadamardPatterns`, the frequencies of :class:`FourierPatterns`,
            or a file that contains either.
        count: The number of patterns, or of Fourier frequencies, in one pass. Repeats or frames of
            a partial scan require it.
        layout: See :class:`Acquisition`. The default is ``"pairs"``, or ``"single"`` for a stack of
            non-negative patterns.
        patterns: ``"hadamard"`` (the default), ``"fourier"``, ``"raster"`` (a point scan), a
            pattern object, or a stack of patterns as an array or in a TIFF, ``.npy``, ``.npz``
            or ``.mat`` file.
        phase_count: The number of phases of each Fourier frequency; by default, 4.
        patterns_variable: The name of the stack in a ``.mat`` or ``.npz`` file; by default, the
            largest variable.
        variable: The name of the readings in such a file; by default, the one that fits.
        dtype: The sample type of a raw binary file, such as ``"float64"`` or ``">i2"``.
        samples_per_pattern: For a trace, the nominal number, which may be fractional, or
            ``"auto"``. The exact clock and the start are found from the trace.
        columns: The columns that contain the readings, by name or by number from 0. Two columns are
            the positive and the negative readings, unless they are evidently two detectors.
        pattern_column: The column with each row's position in ``order``, from 0 or 1.
        polarity_column: The column that labels each row as positive or negative, or its phase.
        channel_column: The column that labels each row's detector or wavelength.
        monitor_column: The column of a reference detector, by which the readings are divided.
        wavelengths: The wavelength of each channel in nm, or a file that contains them.
        frames: Whether consecutive passes, or else the rows or columns, are frames of a video.
        rgb: Whether the three channels are red, green and blue.
        calibration: A :class:`Detector` or its file, instead of self-calibration.
        saturation: Readings at or above this value are missing. The default is 65535 for the
            instruments, and the maximum of an 8-bit or 16-bit integer dtype for raw counts.

    Returns:
        The scan.

    Raises:
        FileNotFoundError: If there is no file or scan at ``path``.
        ValueError: If the file is corrupt or ambiguous, or does not fit the arguments.

    Example:
        >>> import tempfile
        >>> import numpy as np
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     np.savetxt(f"{directory}/counts.csv", [90, 2, 40, 52, 47, 45])
        ...     read(f"{directory}/counts.csv", size=8, order="zigzag").patterns.indices
        tensor([0, 1, 8])
    """
    arguments = locals()
    options = ReadOptions(**{field.name: arguments[field.name] for field in fields(ReadOptions)})
    path = Path(path).expanduser()
    if wavelengths is not None:
        options = replace(options, wavelengths=read_numbers(wavelengths, "wavelengths").ravel())
    try:
        scan = _read_recorded_scan(path, saturation)
        if scan is None:
            scan = _read_raw_counts(path, options)
        else:
            _check_pattern_options(scan, options)
            scan = _apply_axis_options(scan, options)
        if calibration is not None:
            if not isinstance(calibration, Detector):
                calibration = load_detector(calibration)
            # Raises if the fields do not match the batch.
            calibration.broadcast_to_rows(scan.batch_shape, torch.empty(0))
            scan.detector = calibration
    except ValueError as error:
        if str(path) in str(error):
            raise
        raise ValueError(f"{path}: {error}") from error
    # A file name need not be valid UTF-8, but the metadata of a result must be.
    scan.source = os.fsencode(path).decode(errors="backslashreplace")
    return scan
