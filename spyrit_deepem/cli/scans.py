"""The arguments and help texts that the commands share for patterns and scans."""

import argparse
import re
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from spyrit_deepem.acquisition.scan import Acquisition
    from spyrit_deepem.io.scans.options import PatternSequence, ReadOptions

#: The keys of ``acquisition.layouts.LAYOUTS``, which cannot be imported without torch.
LAYOUT_NAMES = ("pairs", "blocks", "differences", "single")
DEFAULT_SIDE = 64
#: Generated scans have one pattern in four by default: M=1024 at 64×64.
_DEFAULT_COMPRESSION_RATIO = 4
#: The value's name and the help of the options that select data within a file.
_SELECTION_OPTIONS = {
    "--variable": ("NAME", "the readings in a .mat or .npz file (default: the one that fits)"),
    "--patterns-variable": ("NAME", "the patterns in a .mat or .npz file (default: the largest)"),
    "--dtype": ("TYPE", "the sample type of a raw binary file, such as float64 or int16"),
    "--columns": ("A,B,...", "the table columns with the readings, by name or by number from 0"),
    "--pattern-column": ("COLUMN", "the position of each row's pattern in --order"),
    "--polarity-column": ("COLUMN", "whether each row is positive or negative, or its phase"),
    "--channel-column": ("COLUMN", "the detector or the wavelength of each row"),
    "--monitor-column": ("COLUMN", "a reference detector, by which the readings are divided"),
}
ORDERS_HELP = """\
orders of Hadamard patterns (--order)::

  variance      by decreasing variance in natural images; the best for a partial scan
  zigzag        the (row, column) sequencies in JPEG's zigzag sequence
  cake_cutting  by increasing number of uniform blocks
  square        by growing squares of sequencies
  raster        by sequency, row after row
  sylvester     the rows of scipy.linalg.hadamard(N) or of MATLAB's hadamard(N)
  FILE          a list of indices, such as 'spyrit-deepem patterns' writes

layouts of the readings (--layout), for M patterns::

  pairs         2M values: p1+ p1- p2+ p2- ...
  blocks        2M values: p1+ p2+ ... p1- p2- ...
  differences   M signed values, or an h x w matrix with zeros where nothing was measured
  single        M values, one per displayed pattern: p1+ p2+ ...
"""


def parse_size_argument(text: str) -> int | tuple[int, int]:
    """Parse ``64`` or ``HEIGHTxWIDTH``."""
    match = re.fullmatch(r"(\d+)(?:[x×,](\d+))?", text.strip().lower())
    if match is None:
        raise argparse.ArgumentTypeError(f"expected a side or HEIGHTxWIDTH, got {text!r}")
    return int(match[1]) if match[2] is None else (int(match[1]), int(match[2]))


def _parse_sample_count(text: str) -> float | str:
    return float(text) if re.fullmatch(r"\d+\.?\d*", text) else text.lower()


def add_overwrite(parser: argparse.ArgumentParser) -> None:
    """Declare ``--overwrite``."""
    parser.add_argument("--overwrite", action="store_true", help="replace an existing output")


def _add_pattern_arguments(
    parser: argparse.ArgumentParser, title: str, description: str, count_default: str
) -> None:
    add_argument = parser.add_argument_group(title, description).add_argument
    add_argument("--size", type=parse_size_argument, help="the image side, or HEIGHTxWIDTH")
    add_argument(
        "--order", help="a named order of Hadamard patterns, or a file of indices or frequencies"
    )
    add_argument(
        "--count",
        "-M",
        type=int,
        help=f"the patterns or Fourier frequencies in one pass (default: {count_default})",
    )
    add_argument(
        "--layout", choices=LAYOUT_NAMES, help="the arrangement of the readings (default: pairs)"
    )
    add_argument(
        "--patterns",
        metavar="KIND_OR_FILE",
        help="hadamard (default), fourier, raster, or a stack of images (.tif, .npy, .npz or .mat)",
    )
    add_argument(
        "--phases",
        dest="phase_count",
        type=int,
        metavar="P",
        help="the phases of each Fourier frequency (default: 4)",
    )


def add_generated_pattern_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the patterns of a command that generates them."""
    description = f"The defaults are --size {DEFAULT_SIDE} and --order variance."
    _add_pattern_arguments(parser, "patterns", description, "a quarter of a complete scan")


def add_scan_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments of :func:`read_scan`."""
    description = (
        "Raw counts require --size and --order, or --patterns. An instrument's scan, or an "
        "archive with the arrays 'patterns' and 'readings', requires none of them."
    )
    _add_pattern_arguments(parser, "patterns of raw counts", description, "as the file has")
    add_argument = parser.add_argument_group("reading a scan").add_argument
    for name, (metavar, text) in _SELECTION_OPTIONS.items():
        add_argument(name, metavar=metavar, help=text)
    text = "the samples of each pattern in a trace, such as 55 or 10.37, or auto"
    add_argument("--samples-per-pattern", type=_parse_sample_count, metavar="N", help=text)
    add_argument(
        "--wavelengths", type=Path, metavar="FILE", help="the wavelength of each channel, in nm"
    )
    add_argument("--frames", action="store_true", help="the passes or rows are frames of a video")
    add_argument("--rgb", action="store_true", help="the three channels are red, green and blue")
    add_argument(
        "--calibration", type=Path, metavar="FILE", help="the detector (default: from the scan)"
    )
    add_argument(
        "--saturation", type=float, metavar="VALUE", help="exclude readings at or above VALUE"
    )


def collect_read_options(options: argparse.Namespace) -> "ReadOptions":
    """Collect those arguments of :func:`read` that a command has."""
    from spyrit_deepem.io.scans.options import ReadOptions

    names = [field.name for field in fields(ReadOptions) if field.name in options]
    return ReadOptions(**{name: getattr(options, name) for name in names})


def read_scan(path: Path, options: argparse.Namespace) -> "Acquisition":
    """Read the scan at ``path`` with the arguments of :func:`add_scan_arguments`."""
    from spyrit_deepem.io.scans.reading import read

    return read(path, calibration=options.calibration, **vars(collect_read_options(options)))


def generate_patterns(options: argparse.Namespace) -> "PatternSequence":
    """Build the patterns for the arguments of :func:`add_generated_pattern_arguments`."""
    from spyrit_deepem.io.scans.options import build_pattern_sequence, count_groups

    pattern_options = collect_read_options(options)
    if pattern_options.basis_name is None:
        return build_pattern_sequence(pattern_options)
    if pattern_options.size is None:
        pattern_options = replace(pattern_options, size=DEFAULT_SIDE)
    if pattern_options.order is None and pattern_options.basis_name == "hadamard":
        pattern_options = replace(pattern_options, order="variance")
    sequence = build_pattern_sequence(pattern_options)
    is_listed = not isinstance(pattern_options.read_order(), str | None)
    if sequence.is_complete or is_listed:
        return sequence
    default_count = count_groups(sequence.patterns) // _DEFAULT_COMPRESSION_RATIO
    pattern_options = replace(pattern_options, count=max(1, default_count))
    return build_pattern_sequence(pattern_options)


def describe_scan(scan: "Acquisition") -> str:
    """Summarise how a scan was interpreted: M, the layout, the repeats, the axes and the clock."""
    from spyrit_deepem.operators.fourier import describe_phases

    phases = describe_phases(scan.patterns)
    layout = "adjacent phases" if phases and scan.layout == "pairs" else scan.layout
    descriptions = [phases or f"M={scan.patterns.count}", f"layout {layout}"]
    descriptions.append("1 repeat" if len(scan.passes) == 1 else f"{len(scan.passes)} repeats")
    if scan.is_video:
        descriptions.append(f"{scan.batch_shape[0]} frames")
    if scan.is_rgb:
        descriptions.append("RGB")
    elif scan.wavelengths is not None:
        descriptions.append(f"{len(scan.wavelengths)} channels")
    if scan.trace_clock is not None:
        period, start = scan.trace_clock
        descriptions.append(f"{period:.6g} samples per pattern from sample {start:.0f}")
    return ", ".join(descriptions)
