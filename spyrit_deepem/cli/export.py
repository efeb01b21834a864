"""Write one ONNX graph from raw readings to the image, for use from any language."""

import argparse
from pathlib import Path

from spyrit_deepem.cli.messages import report_result
from spyrit_deepem.cli.protection import check_outputs, list_input_paths
from spyrit_deepem.cli.scans import (
    add_generated_pattern_arguments,
    add_overwrite,
    generate_patterns,
)

EPILOG = """example::

  spyrit-deepem export --size 64 -M 1024 --order variance -o model.onnx
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument("-o", "--output", type=Path, required=True, help="the graph (.onnx)")
    parser.add_argument(
        "--model", default="fast", help="fast (default), best, linear or a checkpoint"
    )
    add_overwrite(parser)
    add_generated_pattern_arguments(parser)


def run_command(options: argparse.Namespace) -> None:
    """Export the graph, and print its inputs and outputs."""
    from spyrit_deepem.acquisition.layouts import get_reading_count
    from spyrit_deepem.realtime.export import export_onnx

    check_outputs([options.output], list_input_paths(options), options.overwrite)
    sequence = generate_patterns(options)
    patterns, layout = sequence.patterns, sequence.layout
    export_onnx(patterns, options.output, options.model, layout=layout, overwrite=options.overwrite)
    report_result(
        f"wrote {options.output}: readings {(1, get_reading_count(patterns, layout))} "
        f"to image {(1, *patterns.shape)} and suspect (1,)"
    )
