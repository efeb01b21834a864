"""Scans of ONE-PIX: up to four files that share a date or, from version 3, a JSON file."""

import base64
import re
import reprlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from spyrit_deepem.acquisition.scan import Acquisition
from spyrit_deepem.io.arrays import Array, open_arrays, read_array
from spyrit_deepem.io.scans.spectra import (
    SPECTROMETER_SATURATION,
    create_spectral_scan,
    group_spectra,
    read_json,
    resolve_numbering,
)
from spyrit_deepem.operators.fourier import FourierPatterns
from spyrit_deepem.operators.hadamard import HadamardPatterns
from spyrit_deepem.utils.safetensors_files import JsonObject

#: The parser holds the whole document in memory, several times over.
_MAX_JSON_BYTES = 2**30
#: The labels of each group of readings. Those of FourierSplit are the positive and the negative
#: part of the cosine, then those of the negated sine.
_HADAMARD_PARTS = ("hpos", "hneg")
_SPLIT_PARTS = ("posr", "negr", "negim", "posim")
_SHIFT_PARTS = ("preal", "pim")
_METHOD_PARTS = {
    "hadamardwalshsplit": _HADAMARD_PARTS,
    "hadamardsplit": _HADAMARD_PARTS,
    "fouriersplit": _SPLIT_PARTS,
    "fouriershift": _SHIFT_PARTS,
}
_METHOD_LINE = re.compile(r"(?:imaging|acquisition) method\s*:\s*(\S+)", re.IGNORECASE)
_TIME_LINE = re.compile(r"integration time\s*:\s*(\d+\.?\d*)", re.IGNORECASE)
_LABEL = re.compile(r"([a-z]+)\s*\(\s*(\d{1,4})\s*,\s*(\d{1,4})\s*\)")
_DEFAULT_INTEGRATION_MS = 3
#: The relative round-off of counts per millisecond in float32.
_ROUND_OFF = 1e-6
#: With an integration time per pattern, an unrecorded dark level is subtracted from full scale.
_MAX_DARK_FRACTION = 0.1


@dataclass(frozen=True)
class _Recording:
    """The contents of either file format; ``labels`` names the pattern of each spectrum.

    ``method`` is None if it is not recorded. ``integration_ms`` has one value, or one per spectrum.
    """

    method: str | None
    labels: list[str]
    spectra: Array
    wavelengths: Array | None
    integration_ms: Array


def _parse_labels(labels: Sequence[str], parts: Sequence[str]) -> tuple[Array, Array, Array]:
    """Parse labels such as ``Hpos(3,4)`` into indices of ``parts``, rows and columns."""
    fields = []
    if not labels:
        raise ValueError("the list of pattern labels is empty")
    for label in labels:
        match = _LABEL.fullmatch(label.strip().lower())
        if match is None or match[1] not in parts:
            raise ValueError(
                f"unknown pattern label {reprlib.repr(label)}; expected one of "
                f"{', '.join(parts)}, followed by (row,column)"
            )
        fields.append((parts.index(match[1]), int(match[2]), int(match[3])))
    members, rows, columns = np.array(fields).T
    return members, rows, columns


def _mask_saturated(recording: _Recording, saturation: float | None) -> Array:
    """Set saturated values to NaN. Spectra are counts or, in later versions, counts per ms."""
    spectra = recording.spectra
    times = recording.integration_ms[: len(spectra), None]
    if saturation is not None:
        is_saturated = spectra >= saturation
    elif len(times) > 1:
        is_saturated = spectra * times >= (1 - _MAX_DARK_FRACTION) * SPECTROMETER_SATURATION
    else:
        # Spectra that exceed both levels were rescaled, so their saturation level is unknown.
        levels = [SPECTROMETER_SATURATION / times.item(), SPECTROMETER_SATURATION, np.inf]
        level = min(level for level in levels if not (spectra > (1 + _ROUND_OFF) * level).any())
        is_saturated = spectra >= (1 - _ROUND_OFF) * level
    return np.where(is_saturated, np.float32(np.nan), spectra) if is_saturated.any() else spectra


def _demodulate_split(counts: Array, patterns: FourierPatterns) -> Array:
    """Subtract the negative from the positive part of each cosine and sine."""
    differences = counts[:, 0::2] - counts[:, 1::2]
    if patterns.dc_index is not None:
        # The white pattern saturates first. The four parts of any other frequency add up to
        # |cos| + |sin|, whose mean is 4/π, and the other three of the white pattern are dark.
        groups = counts.reshape(len(counts), -1, len(_SPLIT_PARTS))
        dark = groups[:, patterns.dc_index // 2, 1:].mean(1)
        flux = np.pi * (np.ma.median(np.ma.masked_invalid(groups.mean(2)), 1).filled(np.nan) - dark)
        white = differences[:, patterns.dc_index]
        np.copyto(white, flux, where=np.isnan(white))
    return differences


def _demodulate_shift(counts: Array, patterns: FourierPatterns) -> Array:
    """Convert the readings of ``(1 + cos) / 2`` and ``(1 + sin) / 2``, whose median is half-lit."""
    offsets = np.ma.median(np.ma.masked_invalid(counts), 1, keepdims=True).filled(np.nan)
    return (counts - offsets) * np.tile(np.array([2, -2], np.float32), patterns.count // 2)


def _create_scan(recording: _Recording, saturation: float | None) -> Acquisition:
    method = recording.method and recording.method.lower()
    if method is not None and method not in _METHOD_PARTS:
        raise ValueError(
            f"unsupported ONE-PIX imaging method {reprlib.repr(recording.method)}; "
            "expected HadamardWalshSplit, HadamardSplit, FourierSplit or FourierShift"
        )
    # The labels determine the kind of readings, within the basis that the method names.
    choices = [
        parts for name, parts in _METHOD_PARTS.items() if name.startswith((method or "")[:7])
    ]
    first_label = "".join(recording.labels[:1]).strip().lower()
    parts = next((parts for parts in choices if first_label.startswith(parts)), choices[0])
    members, rows, columns = _parse_labels(recording.labels, parts)
    # The side of a Hadamard scan is the smallest power of two that contains every label.
    is_hadamard = parts == _HADAMARD_PARTS
    side = 2 ** int(max(*rows, *columns)).bit_length() if is_hadamard else int(rows.max()) + 1
    if not is_hadamard and (side % 2 == 0 or columns.max() > side // 2):
        raise ValueError(
            f"the pattern labels span {side}×{columns.max() + 1} frequencies; "
            "expected the half-plane of an odd side"
        )
    pattern_ids = len(parts) * (rows * side + columns) + members
    indices, passes = group_spectra(_mask_saturated(recording, saturation), pattern_ids, len(parts))
    if is_hadamard:
        order = "sylvester" if method == "hadamardsplit" else "raster"
        basis = HadamardPatterns(side, order=HadamardPatterns(side, order=order).indices[indices])
        basis = resolve_numbering(passes[0], basis) if method is None else basis
        return create_spectral_scan(passes, basis, recording.wavelengths, None)
    # The constant pattern is in the middle row.
    patterns = FourierPatterns(side, np.stack([indices // side - side // 2, indices % side], 1))
    demodulate = _demodulate_split if parts == _SPLIT_PARTS else _demodulate_shift
    passes = [
        demodulate(counts.astype(np.result_type(counts, np.float32)), patterns) for counts in passes
    ]
    return create_spectral_scan(passes, patterns, recording.wavelengths, None, "differences")


def read_onepix_files(files: Sequence[Path], saturation: float | None) -> Acquisition:
    """Read a scan of ONE-PIX 1 or 2.

    Args:
        files: The spectra and the pattern order, then any wavelengths and parameter files.
        saturation: The saturation level; by default, the spectrometer's full scale.

    Returns:
        The scan.

    Raises:
        ValueError: If a file is corrupt, or the scan is of an unsupported kind.
    """
    spectra_path, order_path, *extra_paths = files
    method, wavelengths, time_line = None, None, None
    for path in extra_paths:
        if path.suffix.lower() == ".npy":
            wavelengths = read_array(path, ("array",)).ravel()
            continue
        text = path.read_text("utf-8", errors="replace")
        method_line, time_line = _METHOD_LINE.search(text), _TIME_LINE.search(text)
        if method_line is None:
            raise ValueError(f"{path.name} has no line 'Imaging method:'")
        method = method_line[1]
    with open_arrays(order_path) as loaders:
        # The conversion to bytes rejects anything but ASCII.
        ascii_labels = loaders["array"]().astype(bytes)
    labels = ascii_labels.astype(str).ravel().tolist()
    spectra = read_array(spectra_path, ("array",))
    integration_ms = np.array([(time_line and float(time_line[1])) or _DEFAULT_INTEGRATION_MS])
    return _create_scan(
        _Recording(method, labels, spectra, wavelengths, integration_ms), saturation
    )


def _decode_array(document: JsonObject, key: str) -> Array:
    """Decode a nested list, or an object with ``dtype``, ``shape`` and plain or base64 ``data``."""
    try:
        value = document[key]
        if not isinstance(value, dict):
            return np.asarray(value)
        if value.get("encoding") != "base64":
            return np.asarray(value["data"]).reshape(value["shape"])
        dtype = np.dtype(value["dtype"]).newbyteorder("<")
        buffer = base64.b64decode(value["data"])
        return np.frombuffer(buffer, dtype).reshape(value["shape"])
    except (KeyError, TypeError, ValueError, OverflowError, SyntaxError) as error:
        raise ValueError(f"field {key!r} is missing or is not an array: {error!r}") from None


def _decode_real_array(document: JsonObject, key: str) -> Array:
    array = _decode_array(document, key)
    if array.dtype.kind not in "iuf":
        raise ValueError(f"field {key!r} has dtype {array.dtype}; expected real numbers")
    return array


def read_onepix_json(files: Sequence[Path], saturation: float | None) -> Acquisition:
    """Read a scan of ONE-PIX 3.

    Args:
        files: The one JSON file.
        saturation: The saturation level; by default, the spectrometer's full scale.

    Returns:
        The scan.

    Raises:
        ValueError: If a file is corrupt, or the scan is of an unsupported kind.
    """
    document = read_json(files[0], _MAX_JSON_BYTES)
    if not isinstance(document, dict) or "imaging_method_name" not in document:
        raise ValueError("not a ONE-PIX scan: the JSON file has no field 'imaging_method_name'")
    try:
        hardware = document["metadata"]["hardware"]
        integration_ms = float(hardware["effective_integration_time_ms"])
    except (KeyError, TypeError):
        integration_ms = 0
    times = np.array([integration_ms or _DEFAULT_INTEGRATION_MS])
    if "integration_times_ms" in document:
        times = _decode_real_array(document, "integration_times_ms").ravel()
    recording = _Recording(
        method=str(document["imaging_method_name"]),
        labels=_decode_array(document, "patterns_order").astype(str).ravel().tolist(),
        spectra=_decode_real_array(document, "spectra"),
        wavelengths=_decode_real_array(document, "wavelengths").ravel(),
        integration_ms=times,
    )
    return _create_scan(recording, saturation)
