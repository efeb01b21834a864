"""Train or fine-tune a model. Run the same command again to resume."""

import argparse
import os
from dataclasses import fields
from pathlib import Path

from spyrit_deepem.cli.messages import report_result


def _add_model_arguments(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument_group("model").add_argument
    add_argument(
        "--method",
        help="fast (default), best, or one of the papers': pseudo-inverse, unet, modl, deep-em, "
        "em-net-diagonal, em-net-taylor, em-net-exact",
    )
    add_argument("--start-from", metavar="MODEL", help="fine-tune fast, best or a checkpoint")
    add_argument(
        "--uncertainty-only",
        action="store_const",
        const=True,
        help="train only the uncertainty estimate, and leave the images unchanged",
    )


def _add_scan_arguments(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument_group("simulated scans").add_argument
    add_argument("--size", type=int, help="the image side (default: 64)")
    add_argument("--count", "-M", type=int, help="the number of patterns (default: the method's)")
    add_argument(
        "--order", help="variance (default), square, raster, sylvester, zigzag or cake_cutting"
    )
    add_argument(
        "--alpha", type=float, nargs=2, metavar=("LOW", "HIGH"), help="photons in a white pixel"
    )
    add_argument(
        "--specialise",
        dest="universal",
        action="store_false",
        help="train on this size, order, count and α only: faster, but accurate only there",
    )
    add_argument("--shares", type=float, nargs="+", help="the relative frequency of each source")


def _add_optimizer_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("optimisation")
    add_budget = group.add_mutually_exclusive_group().add_argument
    add_budget("--minutes", type=float, help="the duration of the training")
    add_budget("--epochs", type=float, help="the number of epochs (default: the schedule's)")
    add_budget("--steps", type=int, help="the number of optimiser steps")
    add_argument = group.add_argument
    add_argument("--schedule", help="linear, deep-em-paper or taylor-paper (default: the method's)")
    add_argument("--batch-size", type=int, help="images per batch and process (default: 32)")
    add_argument("--batches", type=int, help="batches per step, of different scans (default: 1)")
    add_argument("--learning-rate", type=float, help="the peak rate (default: the schedule's)")
    add_argument("--seed", type=int, help="the random seed (default: 0)")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument(
        "images",
        nargs="+",
        help="directories, array files, stl10:DIRECTORY, or the generated sets cells, shapes and "
        "targets",
    )
    parser.add_argument(
        "-o", "--output", type=Path, required=True, help="the checkpoint (.safetensors)"
    )
    parser.add_argument("--device", help="cpu or cuda (default: cuda if it is available)")
    parser.add_argument(
        "--checkpoint-seconds",
        type=float,
        default=60,
        help="the maximum interval between checkpoints (default: 60)",
    )
    parser.add_argument("--quiet", action="store_true", help="show no progress bar")
    _add_model_arguments(parser)
    _add_scan_arguments(parser)
    _add_optimizer_arguments(parser)


def run_command(options: argparse.Namespace) -> None:
    """Train, and save the loss curve next to the checkpoint."""
    from spyrit_deepem.plotting.loss_curve import save_loss_curve
    from spyrit_deepem.training import Settings, train
    from spyrit_deepem.training.validation import describe_validation

    values = {field.name: getattr(options, field.name) for field in fields(Settings)}
    settings = Settings(**{name: value for name, value in values.items() if value is not None})
    checkpoint = train(
        options.images,
        options.output,
        settings,
        device=options.device,
        checkpoint_seconds=options.checkpoint_seconds,
        progress=not options.quiet,
    )
    if int(os.environ.get("RANK", "0")) > 0:
        return
    record = checkpoint.record
    report_result(f"wrote {options.output}: {record['steps']} steps in {record['seconds']:.0f} s")
    history = record["history"]
    if history:
        curve_path = options.output.with_name(f"{options.output.name}.loss.png")
        save_loss_curve(history, curve_path)
        report_result(f"wrote {curve_path}: {describe_validation(record)}")
