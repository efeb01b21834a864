"""Fit a detector's gain, dark level and read noise to a repeated scan."""

import argparse
from pathlib import Path

from spyrit_deepem.cli.messages import report_result
from spyrit_deepem.cli.protection import check_outputs, list_input_paths
from spyrit_deepem.cli.scans import add_overwrite, add_scan_arguments, read_scan


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    add_argument = parser.add_argument
    add_argument(
        "inputs", nargs="+", type=Path, help="a scan with repeats, or several scans of one scene"
    )
    add_argument("-o", "--output", type=Path, required=True, help="the calibration (.npz)")
    add_overwrite(parser)
    add_scan_arguments(parser)


def run_command(options: argparse.Namespace) -> None:
    """Write the calibration."""
    from spyrit_deepem import Acquisition, save_detector

    check_outputs([options.output], list_input_paths(options), options.overwrite)
    scans = [read_scan(path, options) for path in options.inputs]
    first_scan = scans[0]
    for scan in scans:
        if (scan.patterns, scan.layout) != (first_scan.patterns, first_scan.layout):
            raise ValueError(
                f"{scan.source} has {scan.patterns!r} in layout {scan.layout!r}; "
                f"expected {first_scan.patterns!r} in layout {first_scan.layout!r}"
            )
    passes = [counts for scan in scans for counts in scan.passes]
    combined_scan = Acquisition.from_repeats(passes, first_scan.patterns, layout=first_scan.layout)
    detector = combined_scan.fit_detector()
    save_detector(detector, options.output, overwrite=options.overwrite)
    fields = detector.to_arrays()
    means = ", ".join(f"{name} {values.mean():.4g}" for name, values in fields.items())
    report_result(f"wrote {options.output} from {len(passes)} repeats: on average {means}")
