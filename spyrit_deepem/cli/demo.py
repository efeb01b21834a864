"""Simulate a scan of a photograph, and draw five reconstructions of it."""

import argparse
from pathlib import Path

from spyrit_deepem.cli.messages import report_result
from spyrit_deepem.cli.scans import add_overwrite
from spyrit_deepem.utils.files import check_output_path, find_unused_path

_DEFAULT_OUTPUT = Path("demo.png")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    add = parser.add_argument
    add("-o", "--output", type=Path, help="the figure (default: demo.png, or an unused name)")
    add("--size", type=int, default=128, help="the image side (default: 128)")
    add("--alpha", type=float, default=10.0, help="photons from a white pixel (default: 10)")
    add("--model", default="fast", help="fast (default), best, or a checkpoint")
    add_overwrite(parser)


def _resolve_output_path(options: argparse.Namespace) -> Path:
    if options.output is not None:
        return check_output_path(options.output, options.overwrite)
    return _DEFAULT_OUTPUT if options.overwrite else find_unused_path(_DEFAULT_OUTPUT)


def run_command(options: argparse.Namespace) -> None:
    """Write the figure, and print the PSNR of each method."""
    output_path = _resolve_output_path(options)

    from spyrit_deepem import HadamardPatterns, StationaryPrior, metrics, samples, simulate
    from spyrit_deepem.benchmarks.baselines.methods import (
        build_linear_model,
        build_published_method,
        build_self_calibrated_method,
    )
    from spyrit_deepem.plotting.grids import build_comparison_panels, save_panels

    size = options.size
    patterns = HadamardPatterns(size, max(1, size**2 // 4))
    prior = StationaryPrior.natural(size)
    methods = {
        name: build_published_method(build_linear_model(name.lower(), patterns, prior))
        for name in ("Pseudo-inverse", "Diagonal", "Taylor", "Exact")
    }
    methods["Deep EM"] = build_self_calibrated_method(options.model)

    truth = samples.photograph("camera", size)
    scan = simulate(truth, patterns, options.alpha)
    images = {name: method(scan, options.alpha) for name, method in methods.items()}
    title = f"{size}×{size} pixels from {patterns.count} patterns, α = {options.alpha:g} photons"
    save_panels([build_comparison_panels(images, truth)], title, output_path, options.overwrite)
    for name, image in images.items():
        report_result(f"{name:>18}  {metrics.psnr(image, truth):.2f} dB")
    report_result(f"wrote {output_path}")
