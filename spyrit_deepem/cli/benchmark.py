"""Measure quality and speed, beside the published figures and the peers."""

import argparse
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from spyrit_deepem.cli.messages import report_result
from spyrit_deepem.cli.scans import add_scan_arguments, read_scan
from spyrit_deepem.utils.files import write_atomically

if TYPE_CHECKING:
    from spyrit_deepem.benchmarks.config import BenchmarkConfig

#: The description of each module of ``benchmarks.suites``, with hyphens for its underscores.
SUITES = {
    "quality": "the linear solvers and the models at 64×64, M=1024, with interval coverage",
    "peers": "PSNR and time beside SPyRiT's and deepinv's reconstructors",
    "grid": "the models against 'linear', by size, order, sampling ratio and light level",
    "cube": "joint reconstruction, faint spectral lines, self-calibration and lamp drift",
    "faults": "single faults with and without corrections, and a corpus of random faulty scans",
    "real-scans": "the scans in --data, scored on withheld patterns or independent references",
    "spyrit-operators": "SPyRiT's operators, beside SPyRiT's own reconstructors",
    "deepinv-physics": "deepinv's physics, beside deepinv's own reconstructors",
    "costs": "the relative time of self-calibration, other patterns and bright light; peak memory",
    "speed-ups": "the speed-ups over SPyRiT, for batches, single images, ONNX Runtime and cubes",
    "speed": "'speed-ups', 'costs' and 'peers'",
    "sweep": "the time of every interface and feature, by image size and batch size",
    "training": "the time and memory of a training step",
    "papers": "the tables and figures of both papers; trains their networks, and resumes if rerun",
    "scan": "the papers' experimental comparison, on the scan in --scan",
    "benchopt": "the benchopt benchmark for deepinv (requires the benchopt extra)",
}
_DEFAULT_SUITES = ("quality", "speed")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    add = parser.add_argument
    suites = "; ".join(f"{name}: {description}" for name, description in SUITES.items())
    add("suites", nargs="*", metavar="SUITE", help=f"default: quality and speed. {suites}")
    add("-o", "--output", type=Path, help="a directory for tables, figures and trained networks")
    sources = "a directory, an array file or stl10:DIRECTORY (default: scikit-image's photographs)"
    add("--test", help=f"the images to score on: {sources}")
    add("--train", help="the images to fit priors, tune TV and train on, in the same forms")
    add("--limit", type=int, help="use only this many test images")
    add("--models", nargs="+", help="model names or checkpoints (default: fast best)")
    add("--quick", action="store_true", help="run small cases only, to check that a suite works")
    add("--device", help="cpu (default) or cuda")

    suite_group = parser.add_argument_group("options of individual suites")
    add = suite_group.add_argument
    add("--sides", type=int, nargs="+", help="grid, speed, sweep: only these image sides")
    add("--cube", type=Path, help="cube: an array file of shape (L, h, w) (default: generated)")
    add(
        "--data",
        type=Path,
        help="real-scans: the directory of the scans; "
        "speed: a directory of .npz files, whose arrays named 'cube' are timed",
    )
    add("--cases", type=int, help="faults: the number of random scans (default: 1000)")
    add("--first-seed", type=int, help="faults: the seed of the first random scan (default: 0)")
    add("--scan", type=Path, help="scan: the scan to reconstruct")
    add("--solver", type=Path, nargs="+", help="benchopt: the files of additional solvers")
    add("--only", nargs="+", choices=["taylor", "deep-em"], help="papers: only this paper")
    add(
        "--networks",
        nargs="+",
        metavar="NAME",
        help="papers: only train these networks, such as dcnet or em-net-exact-10; "
        "a later run with the same --output reuses them",
    )
    add("--yeast", type=Path, help="papers: images of shape (n, 2, h, w) (default: generated)")
    add_budget = suite_group.add_mutually_exclusive_group().add_argument
    add_budget("--minutes", type=float, help="papers: the training time per network (default: 1)")
    add_budget("--steps", type=int, help="papers: the number of training steps per network")
    add_scan_arguments(parser)


def _build_config(options: argparse.Namespace) -> "BenchmarkConfig":
    from spyrit_deepem.benchmarks.config import BenchmarkConfig

    fields = {
        "output_directory": options.output,
        "test_source": options.test,
        "train_source": options.train,
        "image_limit": options.limit,
        "models": options.models,
        "quick": options.quick,
        "device": options.device,
        "sizes": options.sides,
        "data_directory": options.data,
        "cube_path": options.cube,
        "yeast_path": options.yeast,
        "minutes": options.minutes,
        "steps": options.steps,
        "papers": options.only,
        "networks": options.networks,
        "scan": None if options.scan is None else read_scan(options.scan, options),
        "solver_paths": options.solver,
        "case_count": options.cases,
        "first_seed": options.first_seed,
    }
    return BenchmarkConfig(**{name: value for name, value in fields.items() if value is not None})


def run_command(options: argparse.Namespace) -> None:
    """Print the tables of each suite, and write them to the output directory if there is one."""
    suite_names = options.suites or _DEFAULT_SUITES
    for name in suite_names:
        if name not in SUITES:
            raise ValueError(f"unknown suite {name!r}; expected one of {', '.join(SUITES)}")
    config = _build_config(options)
    for name in suite_names:
        suite = import_module(f"spyrit_deepem.benchmarks.suites.{name.replace('-', '_')}")
        sections = []
        for table in suite.run_suite(config):
            sections.append(table.to_markdown())
            for line in [*sections[-1].splitlines(), ""]:
                report_result(line)
        sections.append(config.describe_machine())
        report_result(sections[-1])
        if options.output is not None:
            output_path = config.create_output_path(f"{name}.md")
            with write_atomically(output_path, overwrite=False) as temporary_path:
                temporary_path.write_text("\n\n".join(sections) + "\n", "utf-8")
