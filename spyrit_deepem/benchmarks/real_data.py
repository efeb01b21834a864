"""The readings of real Hadamard scans, and subsets of their patterns."""

import torch
from torch import Tensor

from spyrit_deepem.acquisition.layouts import SPLIT_LAYOUTS, convert_blocks_to_pairs
from spyrit_deepem.acquisition.scan import Acquisition
from spyrit_deepem.operators.hadamard import HadamardPatterns


def extract_pairs(scan: Acquisition) -> tuple[Tensor, HadamardPatterns]:
    """Return the readings ``(L, 2M)`` of all channels, averaged over repeats, and the patterns.

    Raises:
        ValueError: If the scan does not have both halves of Hadamard patterns.
    """
    if not isinstance(scan.patterns, HadamardPatterns) or scan.layout not in SPLIT_LAYOUTS:
        raise ValueError(f"expected Hadamard patterns with both halves, got {scan!r}")
    counts = scan.stack_passes().double().cpu().nanmean(0).reshape(-1, scan.patterns.reading_count)
    if scan.layout == "blocks":
        counts = convert_blocks_to_pairs(counts, scan.patterns)
    return counts, scan.patterns


def select_patterns(
    counts: Tensor, scanned_patterns: HadamardPatterns, selected_patterns: HadamardPatterns
) -> Acquisition:
    """Extract the selected pairs from ``counts`` ``(2M,)``; unscanned pairs are NaN."""
    pairs = counts.new_full((scanned_patterns.pixel_count, 2), torch.nan)
    pairs[scanned_patterns.indices] = counts.view(-1, 2)
    return Acquisition(pairs[selected_patterns.indices].flatten(), selected_patterns)
