"""Write the frames for a DMD or a projector, and the index file that --order reads."""

import argparse
from pathlib import Path

from spyrit_deepem.cli.messages import report_result
from spyrit_deepem.cli.protection import check_outputs, list_input_paths
from spyrit_deepem.cli.scans import (
    ORDERS_HELP,
    add_generated_pattern_arguments,
    add_overwrite,
    generate_patterns,
    parse_size_argument,
)

EPILOG = f"""{ORDERS_HELP}
example: display the frames in sequence, and record one reading per frame::

  spyrit-deepem patterns --size 64 -M 1024 --order variance --display 768x1024 -o patterns.tif
  spyrit-deepem reconstruct readings.csv --size 64 --order patterns_indices.txt -o image.tif
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        required=True,
        help="the frames: NAME.tif or NAME.npy, or NAME.png or NAME.bmp for one numbered file per "
        "frame. The index file is NAME_indices.txt",
    )
    parser.add_argument(
        "--display",
        type=parse_size_argument,
        metavar="HEIGHTxWIDTH",
        help="the resolution on which the patterns are enlarged and centred (default: their size)",
    )
    parser.add_argument("--dither", action="store_true", help="reduce fringes to 1 bit, for a DMD")
    add_overwrite(parser)
    add_generated_pattern_arguments(parser)


def run_command(options: argparse.Namespace) -> None:
    """Write the frames and the index file."""
    from spyrit_deepem import FourierPatterns, HadamardPatterns
    from spyrit_deepem.io.frames import (
        Placement,
        count_frames,
        find_numbered_frames,
        list_frame_files,
        write_frames,
        write_order,
    )
    from spyrit_deepem.utils.files import write_atomically

    sequence = generate_patterns(options)
    patterns = sequence.patterns
    if not isinstance(patterns, HadamardPatterns | FourierPatterns):
        raise ValueError(f"--patterns must be hadamard or fourier, got {options.patterns!r}")
    display = patterns.shape if options.display is None else options.display
    display_shape = (display, display) if isinstance(display, int) else display
    placement = Placement(patterns.shape, display_shape)
    frame_count = count_frames(patterns, sequence.layout, placement)
    index_path = options.output.with_name(f"{options.output.stem}_indices.txt")
    frame_paths = list_frame_files(options.output, frame_count)
    stale_paths = set(find_numbered_frames(options.output)) - set(frame_paths)
    outputs = [index_path, *frame_paths, *stale_paths]
    check_outputs(outputs, list_input_paths(options), options.overwrite)
    with write_atomically(index_path, options.overwrite) as temporary_path:
        write_order(patterns, temporary_path)
        frames_path = temporary_path.with_name(options.output.name)
        write_frames(patterns, sequence.layout, placement, frames_path, options.dither)
    # Frames of an earlier, longer sequence would be displayed after the new ones.
    for path in stale_paths:
        path.unlink()
    height, width = placement.display_shape
    rows, columns = placement.region
    report_result(
        f"wrote {options.output} and {index_path}: {frame_count} frames of {height}×{width}, "
        f"zoom {placement.zoom}, top left corner at row {rows.start} and column {columns.start}"
    )
