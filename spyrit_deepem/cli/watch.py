"""``reconstruct --watch``: reconstruction of a file that an acquisition program still writes."""

import argparse
import copy
import os
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from spyrit_deepem.cli.messages import report_result
from spyrit_deepem.cli.scans import collect_read_options, describe_scan, read_scan

if TYPE_CHECKING:
    from spyrit_deepem.acquisition.scan import Acquisition
    from spyrit_deepem.result import Result

_POLL_SECONDS = 0.2
#: The last number of a file may lack a terminator. It is read after this many polls without change.
_IDLE_POLL_COUNT = 15
#: The terminators of a row or, in a file of one line, of a cell. A comma may be a decimal mark.
_TERMINATORS = b"\n\r\t; ,"


def _poll_file(path: Path) -> Iterator[bool]:
    """Yield False after each change of ``path``, and True once whenever it has become idle."""
    last_state = None
    idle_count = 0
    while True:
        status = path.stat() if path.exists() else None
        state = (status.st_size, status.st_mtime_ns) if status else ()
        idle_count = idle_count + 1 if state == last_state else 0
        last_state = state
        if idle_count in (0, _IDLE_POLL_COUNT):
            yield idle_count > 0
        time.sleep(_POLL_SECONDS)


def _read_terminated_rows(path: Path, options: argparse.Namespace) -> "Acquisition":
    """Read a file without any unterminated end of its text, which may be part of a number."""
    from spyrit_deepem.io.scans.table import TABLE_SUFFIXES

    if options.dtype is not None or path.suffix.lower() not in TABLE_SUFFIXES:
        return read_scan(path, options)
    content = path.read_bytes()
    end = next((content.rindex(byte) + 1 for byte in _TERMINATORS if byte in content), 0)
    with tempfile.TemporaryDirectory() as directory:
        snapshot_path = Path(directory, path.name)
        snapshot_path.write_bytes(content[:end])
        prefixes = (directory + os.sep, str(path).removesuffix(path.name))
        try:
            scan = read_scan(snapshot_path, options)
        except ValueError as error:
            raise ValueError(str(error).replace(*prefixes)) from error
    scan.source = scan.source.replace(*prefixes)
    return scan


def _count_planned_patterns(options: argparse.Namespace) -> int:
    """Return the patterns of a complete pass; 0 if only the file records them."""
    from spyrit_deepem.io.scans.options import build_pattern_sequence

    if options.size is None and options.patterns is None:
        return 0
    return build_pattern_sequence(collect_read_options(options)).patterns.count


def _select_frames(scan: "Acquisition", frames: slice | int) -> "Acquisition":
    selection = copy.copy(scan)
    selection.passes = [counts[frames] for counts in scan.passes]
    selection.is_video = isinstance(frames, slice)
    return selection


def _select_newest_frame(video: "Result") -> "Result":
    first_row = video.noise_std.size - video.noise_std[-1].size
    diagnostics = [
        replace(item, images=tuple(row - first_row for row in item.images if row >= first_row))
        for item in video.diagnostics
        if max(item.images, default=first_row) >= first_row
    ]
    return replace(
        video,
        image=video.image[-1],
        std=None if video.std is None else video.std[-1],
        noise_std=video.noise_std[-1, ...],
        drift=video.drift[-1, ...],
        scan=_select_frames(video.scan, -1),
        fit=video.fit.select_last_frame(len(video.image)),
        diagnostics=tuple(diagnostics),
    )


def _reconstruct_latest(
    scan: "Acquisition", options: argparse.Namespace, reconstruct_scan: Callable[..., "Result"]
) -> tuple["Result", str]:
    """Reconstruct a scan or its newest frame, and describe the progress."""
    import numpy as np

    from spyrit_deepem.networks.checkpoint import SHIPPED_MODELS
    from spyrit_deepem.spectral.frames import WINDOW_LENGTH

    uncertainty = options.uncertainty or options.model in (*SHIPPED_MODELS, "linear")
    progress = describe_scan(scan)
    if scan.is_video:
        last_window = _select_frames(scan, slice(-WINDOW_LENGTH, None))
        result = _select_newest_frame(reconstruct_scan(last_window, uncertainty=uncertainty))
    else:
        result = reconstruct_scan(scan, uncertainty=uncertainty)
    if result.std is not None:
        relative_error = np.sqrt(np.nansum(result.std**2) / np.nansum(result.image**2))
        progress += f", expected error {relative_error:.1%}"
    if not options.uncertainty:
        result = replace(result, std=None, settings=result.settings | {"uncertainty": False})
    return result, progress


def watch_scan(
    input_path: Path,
    output_path: Path,
    options: argparse.Namespace,
    reconstruct_scan: Callable[..., "Result"],
) -> "Result":
    """Replace the output whenever the input changes, until the scan is complete or Ctrl-C.

    Args:
        input_path: The growing file, which need not exist yet.
        output_path: The output, which the caller has checked.
        options: The arguments of the command.
        reconstruct_scan: :func:`reconstruct`, with all arguments except the scan bound.

    Returns:
        The result of all complete readings; of a video, that of its newest frame.

    Raises:
        ValueError: If the input is complete, or the user has interrupted, and it is still invalid.
    """
    planned_count = _count_planned_patterns(options)

    def is_complete(scan: "Acquisition", is_idle: bool) -> bool:
        if options.frames or scan.patterns.count < planned_count:
            return False
        # A missing reading may be saturated, or only not written yet.
        is_missing = scan.stack_passes()[0].isnan()
        return not (is_missing[..., -1].all() if is_idle else is_missing.any())

    def read_latest(is_idle: bool) -> "Acquisition":
        with suppress(ValueError):
            # A writer may also pause inside a number, when it has flushed a full buffer.
            scan = read_scan(input_path, options) if is_idle else None
            if scan is not None and (scan.is_video or is_complete(scan, is_idle)):
                return scan
        scan = _read_terminated_rows(input_path, options)
        if scan.layout == "blocks" and scan.patterns.count < planned_count:
            raise ValueError(f"{input_path}: a partial scan in blocks requires its count (--count)")
        return scan

    last_message = None
    with suppress(KeyboardInterrupt):
        for is_idle in _poll_file(input_path):
            try:
                # Any warning that still applies is repeated for the final result.
                with warnings.catch_warnings(record=True):
                    scan = read_latest(is_idle)
                    if is_complete(scan, is_idle):
                        break
                    result, message = _reconstruct_latest(scan, options, reconstruct_scan)
                result.save(output_path, overwrite=True)
            except (ValueError, OSError) as error:
                message = f"waiting: {error}"
            if message != last_message:
                report_result(last_message := message)
    result, message = _reconstruct_latest(read_latest(True), options, reconstruct_scan)
    if message != last_message:
        report_result(message)
    return result
