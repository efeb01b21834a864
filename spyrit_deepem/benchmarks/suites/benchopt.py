"""Run the benchopt directory, on a copy to which a user can add solvers."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from spyrit_deepem.benchmarks.config import BenchmarkConfig
from spyrit_deepem.benchmarks.table import Row, Table
from spyrit_deepem.utils.files import find_unused_path

BENCHMARK_DIRECTORY = Path(__file__).parents[1] / "single_pixel"
#: Holds the options as JSON, because benchopt's parameter syntax cannot express every path.
_OPTIONS_VARIABLE = "SPYRIT_DEEPEM_BENCHMARK"
_FORWARDED_OPTIONS = ("test_source", "train_source", "image_limit", "device")
#: The only setting of a quick run, in benchopt's syntax.
_QUICK_DATASET = "images[img_size=32,m=256,ordering=variance,alpha=10,debug=True]"


def read_forwarded_config() -> BenchmarkConfig:
    """Return the options of the command line, from within the benchopt process."""
    return BenchmarkConfig(**json.loads(os.environ.get(_OPTIONS_VARIABLE, "{}")))


def _copy_benchmark(config: BenchmarkConfig) -> Path:
    """Create or reuse the user's copy of the benchmark, and add the solver files to it."""
    directory = config.output_directory / BENCHMARK_DIRECTORY.name
    if not (directory / "config.yml").exists():
        directory = find_unused_path(directory)
        ignore = shutil.ignore_patterns("__pycache__", "outputs")
        shutil.copytree(BENCHMARK_DIRECTORY, directory, ignore=ignore)
    for path in config.solver_paths:
        shutil.copy(path, directory / "solvers")
    return directory


def _run_benchopt(directory: Path, config: BenchmarkConfig) -> Path:
    """Run benchopt in a subprocess, and return the path of its results."""
    command = [sys.executable, "-c", "from benchopt.cli import benchopt; benchopt()"]
    command += ["run", str(directory), "--no-plot", "--no-cache", "--no-timeout"]
    if config.quick:
        command += ["--dataset", _QUICK_DATASET]
    options = {name: getattr(config, name) for name in _FORWARDED_OPTIONS}
    environment = os.environ | {_OPTIONS_VARIABLE: json.dumps(options)}
    earlier_paths = set(directory.glob("outputs/*.parquet"))
    # Standard output is reserved for the tables.
    process = subprocess.run(command, env=environment, stdout=sys.stderr.fileno(), check=False)
    new_paths = set(directory.glob("outputs/*.parquet")) - earlier_paths
    if process.returncode or not new_paths:
        raise OSError(f"benchopt failed with exit status {process.returncode}; see its output")
    return new_paths.pop()


def run_suite(config: BenchmarkConfig) -> Iterator[Table]:
    """Measure the PSNR, SSIM and run time of every solver, with one table per camera."""
    if find_spec("benchopt") is None:
        raise ModuleNotFoundError('this suite requires benchopt: pip install ".[benchopt]"')
    from benchopt.results import read_results

    results = read_results(_run_benchopt(_copy_benchmark(config), config))
    results = results.sort_values(["solver_name", "p_dataset_alpha"])
    camera_columns = ["p_dataset_img_size", "p_dataset_m", "p_dataset_ordering"]
    for (size, pattern_count, ordering), camera_runs in results.groupby(camera_columns):
        rows: dict[str, Row] = {}
        for run in camera_runs.itertuples():
            cell = f"{run.objective_PSNR:.2f} / {run.objective_SSIM:.3f} / {run.objective_ms:.3g}"
            row = rows.setdefault(run.solver_name, {"solver": run.solver_name})
            row[f"α={run.p_dataset_alpha:g}"] = cell
        camera = f"{size}×{size}, M={pattern_count}, order {ordering!r}"
        yield Table(f"PSNR in dB / SSIM / ms per image at {camera}", list(rows.values()))
