"""Scans of SPAS and the SPIHIM collection: ``NAME_spectraldata.npz`` and ``NAME_metadata.json``."""

import re
import reprlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from spyrit_deepem.acquisition.scan import Acquisition
from spyrit_deepem.io.arrays import Array, read_array
from spyrit_deepem.io.scans.constant_pattern import compute_contrast
from spyrit_deepem.io.scans.spectra import (
    SPECTROMETER_SATURATION,
    create_spectral_scan,
    group_spectra,
    read_json,
    resolve_numbering,
)
from spyrit_deepem.operators.hadamard import HadamardPatterns, parse_image_shape
from spyrit_deepem.utils.safetensors_files import JsonObject

SPECTRA_SUFFIX = "_spectraldata.npz"
METADATA_SUFFIX = "_metadata.json"
#: The ids of a complete 1024×1024 scan take about a third of this.
_MAX_METADATA_BYTES = 2**27
_SPLIT_HADAMARD_PREFIX = re.compile(r"walsh|hadamard|hadam2d_(cat|skew)")
#: For a second camera, SPAS inserts up to 5 frames at the start of each period of up to 16.
_CAMERA_GATES = [(period, count) for period in range(2, 17) for count in range(1, min(period, 6))]


def _find_section(metadata: object, name: str) -> JsonObject:
    """Find a section by its ``class_description``, and convert its keys to lower case."""
    sections = metadata if isinstance(metadata, list) else [metadata]
    for section in sections:
        if not isinstance(section, dict):
            continue
        fields = {key.lower(): value for key, value in section.items()}
        description = str(fields.get("class_description"))
        if description.strip().lower() == name.lower():
            return fields
    raise ValueError(f"the metadata has no section {name!r}")


def _parse_numbers(fields: JsonObject, key: str) -> Array:
    """Parse a list, or its text such as ``[np.int32(0), np.int32(1)]``; ``]`` is an empty one."""
    text = "" if fields.get(key) is None else str(fields[key])
    cells = re.sub(r"(np|numpy)\.\w+\(|[\[\]()',]", " ", text).split()
    try:
        return np.array(cells, dtype=np.float64)
    except ValueError as error:
        raise ValueError(f"metadata field {key!r} is not numeric: {error}") from None


def _parse_integers(fields: JsonObject, key: str) -> Array:
    values = _parse_numbers(fields, key)
    is_valid = (values >= 0) & (values <= np.iinfo(np.int32).max) & (values == values.round())
    if values.size == 0 or not is_valid.all():
        excerpt = reprlib.repr(fields.get(key))
        raise ValueError(f"metadata field {key!r} must hold non-negative integers, got {excerpt}")
    return values.astype(np.int64)


def _parse_integer(fields: JsonObject, key: str) -> int:
    return int(_parse_integers(fields, key)[0])


def _parse_side(fields: JsonObject, prefix: str) -> int:
    """Return the side of the patterns, and reject scans that are not 2-D split Hadamard ones."""
    if not _SPLIT_HADAMARD_PREFIX.match(prefix.lower()):
        raise ValueError(
            f"unsupported SPAS pattern_prefix {prefix!r}; expected 2-D split Walsh-Hadamard "
            "patterns (Walsh, Hadamard, hadam2d_cat or hadam2d_skew)"
        )
    if _parse_numbers(fields, "mask_index").size:
        raise ValueError("masked (free-form) SPAS scans are not supported: mask_index is not empty")
    width = _parse_integer(fields, "pattern_dimension_x")
    height = _parse_integer(fields, "pattern_dimension_y")
    named_size = re.search(r"(\d+)x(\d+)", prefix.lower())
    if width != height or (named_size and int(named_size[1]) != width):
        raise ValueError(
            f"the patterns are {width}×{height} with pattern_prefix {prefix!r}; "
            "expected one square size"
        )
    return parse_image_shape(width)[0]


def _count_unpaired_ids(pattern_ids: Array) -> int:
    complement_ids = pattern_ids ^ 1
    is_unpaired = np.isin(complement_ids, pattern_ids, invert=True)
    return int(is_unpaired.sum())


def _parse_pattern_ids(fields: JsonObject, side: int) -> Array:
    """Return ``2 * index + is_negative`` for each row of one pass."""
    pattern_ids = _parse_integers(fields, "patterns")
    if fields.get("pattern_amount") is not None:
        # It exceeds the length of the list if it also counts the frames of a second camera.
        pattern_amount = _parse_integer(fields, "pattern_amount")
        if pattern_amount == 0:
            raise ValueError("metadata field 'pattern_amount' must be positive, got 0")
        pattern_ids = pattern_ids[:pattern_amount]
    compression = _parse_numbers(fields, "pattern_compression")
    is_compressed = compression.size == 1 and 0 < compression[0] < 1
    if is_compressed and len(pattern_ids) == 2 * side**2:
        # The list is the whole order, of which only a prefix was displayed.
        pair_count = round(side**2 * compression[0])
        pattern_ids = pattern_ids[: 2 * max(1, pair_count)]
    # Ids from MATLAB start at 1, so they form pairs only after a shift.
    is_one_based = pattern_ids.min() > 0 and (
        _count_unpaired_ids(pattern_ids - 1) < _count_unpaired_ids(pattern_ids)
    )
    return pattern_ids - 1 if is_one_based else pattern_ids


def _select_acquired_rows(spectra: Array, fields: JsonObject, pass_length: int) -> Array:
    """Remove the rows of zeros that an interrupted scan leaves."""
    acquired_count = pass_length
    if fields.get("acquired_spectra") is not None:
        acquired_count = min(pass_length, _parse_integer(fields, "acquired_spectra"))
    if len(spectra) < acquired_count:
        raise ValueError(
            f"the metadata lists {acquired_count} spectra, but the file has shape {spectra.shape}"
        )
    row_count = acquired_count if len(spectra) <= pass_length else len(spectra)
    # Row 1 has all mirrors off. If it contains zeros, a row of zeros can be a real reading.
    has_dark_level = spectra.ndim == 2 and row_count > 2 and spectra[1].all()
    while has_dark_level and not spectra[row_count - 1].any():
        row_count -= 1
    return spectra[:row_count]


def _remove_camera_frames(spectra: Array, fields: JsonObject, pass_length: int) -> Array:
    """Remove the frames of a second camera from the repeats; SPAS cleans only the first pass."""
    frame_count = _parse_integer(fields, "pattern_amount") if fields.get("pattern_amount") else 0
    later_count = len(spectra) - pass_length
    if not pass_length < frame_count <= later_count or later_count % frame_count:
        return spectra
    repeats = spectra[pass_length:].reshape(-1, frame_count, *spectra.shape[1:])
    brightness = repeats[0].reshape(frame_count, -1).sum(1)
    choices = [np.flatnonzero(np.arange(frame_count) % gate >= n) for gate, n in _CAMERA_GATES]
    # One more frame makes the length even. The spectrometer is dark during the camera's frames.
    choices = [rows[:pass_length] for rows in choices if len(rows) - pass_length in (0, 1)]
    if not choices:
        return spectra
    rows = max(choices, key=lambda rows: brightness[rows].sum())
    return np.concatenate([spectra[:pass_length], *repeats[:, rows]])


def read_spas(files: Sequence[Path], saturation: float | None) -> Acquisition:
    """Read a SPAS scan.

    Args:
        files: The spectra file and the metadata file.
        saturation: The saturation level; by default, the spectrometer's full scale.

    Returns:
        The scan.

    Raises:
        ValueError: If a file is corrupt, or the scan is of an unsupported kind.
    """
    spectra_path, metadata_path = files
    metadata = read_json(metadata_path, _MAX_METADATA_BYTES)
    fields = _find_section(metadata, "Acquisition parameters")
    general_fields = _find_section(metadata, "Metadata")
    prefix = str(general_fields.get("pattern_prefix")).strip()
    side = _parse_side(fields, prefix)
    pattern_ids = _parse_pattern_ids(fields, side)
    wavelengths = _parse_numbers(fields, "wavelengths")
    spectra = np.atleast_1d(read_array(spectra_path, ("spectral_data", "arr_0")))
    spectra = _remove_camera_frames(spectra, fields, len(pattern_ids))
    spectra = _select_acquired_rows(spectra, fields, len(pattern_ids))
    indices, passes = group_spectra(spectra, pattern_ids, 2)
    patterns = HadamardPatterns(side, order=indices)
    if prefix.lower().startswith("hadamard"):
        # SPAS has used this prefix for both numberings.
        patterns = resolve_numbering(passes[0], patterns)
    # Inverted patterns swap the pairs, unless the detector is on the DMD's other arm.
    if "_inv" in prefix.lower() and compute_contrast(passes[0], patterns, "pairs") < 0:
        passes = [counts[:, np.arange(counts.shape[1]) ^ 1] for counts in passes]
    if saturation is None:
        saturation = SPECTROMETER_SATURATION
    recorded_wavelengths = wavelengths if wavelengths.size else None
    scan = create_spectral_scan(passes, patterns, recorded_wavelengths, saturation)
    scan.upside_down = True
    return scan
