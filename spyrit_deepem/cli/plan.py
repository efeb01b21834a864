"""Choose the number of patterns for a given duration, from a pilot scan."""

import argparse
from pathlib import Path

from spyrit_deepem.cli.messages import report_result
from spyrit_deepem.cli.protection import check_outputs, list_input_paths
from spyrit_deepem.cli.scans import add_overwrite, add_scan_arguments, read_scan
from spyrit_deepem.utils.files import write_atomically


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    add_argument = parser.add_argument
    add_argument("inputs", nargs=1, type=Path, metavar="PILOT", help="a short scan of the scene")
    ratio_help = "the planned duration, divided by the pilot's (default: 1)"
    add_argument("--time-ratio", type=float, default=1, metavar="RATIO", help=ratio_help)
    add_argument("-o", "--output", type=Path, help="also plot the errors, as .png or .pdf")
    add_overwrite(parser)
    add_scan_arguments(parser)


def run_command(options: argparse.Namespace) -> None:
    """Print the expected error of each number of patterns, and write the plot."""
    from spyrit_deepem.planning import plan_scan

    check_outputs(filter(None, [options.output]), list_input_paths(options), options.overwrite)
    plan = plan_scan(read_scan(options.inputs[0], options), options.time_ratio)
    report_result("patterns  expected error, in the pilot's counts per pixel")
    for count, error in zip(plan.counts, plan.expected_errors, strict=True):
        report_result(f"{count:8}  {error:.4g}")
    report_result(f"best: --count {plan.count}")
    if options.output is not None:
        with write_atomically(options.output, options.overwrite) as temporary_path:
            plan.plot().savefig(temporary_path, format=options.output.suffix[1:] or "png")
