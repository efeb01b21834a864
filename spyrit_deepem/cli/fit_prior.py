"""Fit a Gaussian prior to a set of images."""

import argparse
from pathlib import Path

from spyrit_deepem.cli.messages import report_result
from spyrit_deepem.cli.scans import add_overwrite


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument(
        "images",
        help="a directory, an array file, stl10:DIRECTORY, or the generated set cells, shapes or "
        "targets",
    )
    parser.add_argument("-o", "--output", type=Path, required=True, help="the prior (.safetensors)")
    parser.add_argument("--size", type=int, default=64, help="the image side (default: 64)")
    parser.add_argument(
        "--dense",
        action="store_true",
        help="fit the full covariance instead of a stationary spectrum",
    )
    add_overwrite(parser)


def run_command(options: argparse.Namespace) -> None:
    """Fit the prior and write it."""
    from spyrit_deepem import fit_prior, save_prior
    from spyrit_deepem.utils.files import check_output_path

    check_output_path(options.output, options.overwrite)
    prior = fit_prior(options.images, options.size, dense=options.dense)
    save_prior(prior, options.output, overwrite=options.overwrite)
    report_result(
        f"wrote {options.output}: a {type(prior).__name__} for {options.size}×{options.size}"
    )
