"""Assembly of a scan from a spectrometer's output: one spectrum per displayed pattern."""

import json
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from spyrit_deepem.acquisition.scan import Acquisition
from spyrit_deepem.calibration.evidence import DECISIVE_LOG_EVIDENCE, compute_log_evidence
from spyrit_deepem.io.arrays import Array, check_file_size, pad_with_nan
from spyrit_deepem.io.scans.constant_pattern import check_repeats, sample_channels
from spyrit_deepem.operators.base import Patterns
from spyrit_deepem.operators.hadamard import HadamardPatterns

#: The full scale of the instruments' 16-bit spectrometers.
SPECTROMETER_SATURATION = 65535


def read_json(path: Path, max_byte_count: int) -> object:
    """Parse a JSON file; raise ``ValueError`` if it is invalid or exceeds ``max_byte_count``."""
    check_file_size(path, max_byte_count)
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path.name} is not valid JSON: {error}") from None


def _locate_groups(pattern_ids: Array, group_size: int) -> tuple[Array, Array]:
    """Return the group indices ``(G,)`` in acquisition order, and their rows ``(G, size)``."""
    rows_by_id = {int(pattern_id): row for row, pattern_id in enumerate(pattern_ids)}
    if len(rows_by_id) < len(pattern_ids):
        raise ValueError(f"only {len(rows_by_id)} of {len(pattern_ids)} pattern ids are distinct")
    ordered_indices = dict.fromkeys(pattern_id // group_size for pattern_id in rows_by_id)
    indices = np.fromiter(ordered_indices, np.int64)
    members = group_size * indices[:, None] + np.arange(group_size)
    flat_rows = [rows_by_id.get(int(member), -1) for member in members.flat]
    rows = np.reshape(flat_rows, members.shape)
    # A compressed scan can end within its last group, but no other group may lack a member.
    is_complete = rows.min(1) >= 0
    if not is_complete[:-1].all() or not is_complete.any():
        raise ValueError(
            f"not a split scan: the list of patterns lacks id {members[rows < 0][0]}, "
            "the complement of a listed one"
        )
    return indices[is_complete], rows[is_complete]


def group_spectra(spectra: Array, pattern_ids: Array, group_size: int) -> tuple[Array, list[Array]]:
    """Sort spectra into groups of complementary patterns, and split them into passes.

    Args:
        spectra: ``(rows, L)``: any number of passes, of which the last may be incomplete.
        pattern_ids: ``group_size * index + member`` for each row of one pass.
        group_size: The number of displayed patterns per group; 2 for a Hadamard pair.

    Returns:
        The index of each complete group in acquisition order, and the ``(L, T)`` counts of each
        pass. Readings that an incomplete last pass lacks are NaN.

    Raises:
        ValueError: If an id is repeated or lacks its complement, or no group was acquired.
    """
    if spectra.ndim != 2 or spectra.size == 0:
        raise ValueError(f"the spectra have shape {spectra.shape}; expected (patterns, channels)")
    indices, group_rows = _locate_groups(pattern_ids, group_size)
    last_rows = group_rows.max(1)
    is_acquired = last_rows < len(spectra)
    if not is_acquired.any():
        raise ValueError(f"the {len(spectra)} spectra contain no complete pair of patterns")
    if not is_acquired.all():
        unit = "pairs" if group_size == 2 else "frequencies"
        warnings.warn(
            f"the scan was interrupted: {is_acquired.sum()} of {len(indices)} {unit} were acquired",
            stacklevel=2,
        )
    rows = group_rows[is_acquired].ravel()
    is_sorted = np.array_equal(rows, np.arange(len(rows)))
    passes = []
    pass_length = len(pattern_ids)
    # A last pass counts only if it contains a complete group.
    start_limit = len(spectra) - last_rows.min()
    for start in range(0, start_limit, pass_length):
        counts = spectra[start : start + pass_length].T
        counts = pad_with_nan(counts, max(counts.shape[1], rows.max() + 1))
        # A slice avoids a copy of the spectra in the usual case.
        passes.append(counts[:, : len(rows)] if is_sorted else counts[:, rows])
    return indices[is_acquired], passes


def resolve_numbering(counts: Array, patterns: HadamardPatterns) -> HadamardPatterns:
    """Reinterpret sequency indices as Sylvester's rows, if the ``(L, T)`` pairs decisively are."""
    sylvester_indices = HadamardPatterns(patterns.shape, order="sylvester").indices
    alternative = HadamardPatterns(patterns.shape, order=sylvester_indices[patterns.indices])
    sums = sample_channels(counts).sum(0, keepdims=True)
    evidence = [compute_log_evidence(sums, item, "pairs")[0] for item in (patterns, alternative)]
    return alternative if evidence[1] > evidence[0] + DECISIVE_LOG_EVIDENCE else patterns


def create_spectral_scan(
    passes: Sequence[Array],
    patterns: Patterns,
    wavelengths: Array | None,
    saturation: float | None,
    layout: str = "pairs",
) -> Acquisition:
    """Create a scan with a spectral axis.

    Args:
        passes: The ``(L, T)`` counts of each pass.
        patterns: The patterns of one pass.
        wavelengths: ``(L,)`` in nm, or None to number the channels.
        saturation: As for :class:`Acquisition`.
        layout: As for :class:`Acquisition`.

    Returns:
        The scan.

    Raises:
        ValueError: If the wavelengths or the patterns do not match the passes.
    """
    channel_count = len(passes[0])
    if wavelengths is not None and wavelengths.shape != (channel_count,):
        raise ValueError(f"found {wavelengths.size} wavelengths for {channel_count} channels")
    check_repeats(passes, patterns, layout)
    channels = np.arange(channel_count) if wavelengths is None else wavelengths
    scan = Acquisition.from_repeats(
        passes, patterns, channels, saturation=saturation, layout=layout
    )
    scan.wavelength_unit = "channel" if wavelengths is None else "nm"
    return scan
