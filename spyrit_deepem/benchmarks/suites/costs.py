"""The run time of self-calibration, other patterns and bright light, relative to a reference."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from torch import Tensor

from spyrit_deepem import Acquisition, Detector, MatrixPatterns, reconstruct, save_scan, simulate
from spyrit_deepem.benchmarks import workloads
from spyrit_deepem.benchmarks.case import Case
from spyrit_deepem.benchmarks.commands import build_command_table
from spyrit_deepem.benchmarks.config import BenchmarkConfig
from spyrit_deepem.benchmarks.instrument import SPAS_CHANNEL_COUNT, write_spas
from spyrit_deepem.benchmarks.table import Table
from spyrit_deepem.benchmarks.tasks import Task, compare_tasks
from spyrit_deepem.benchmarks.workloads import Job, prepare_scan
from spyrit_deepem.solvers.cache import get_operator_cache

#: A batch size per model that amortises the cost of a call, and takes a fraction of a second.
_BATCH_SIZES = {"linear": 1024, "fast": 256, "best": 64}
#: At this side, a dense matrix is too large, so the operators must use their fast solvers.
_OPERATOR_SIZE = 256
#: The side of the largest usual image, whose iterative solver is slower in bright light.
_MEGAPIXEL_SIZE = 1024
_FRAME_COUNT = 32
_OTHER_PATTERNS = {"Fourier": workloads.prepare_fourier, "line": workloads.prepare_line_scan}


def _prepare_calibrated_scan(case: Case) -> Job:
    return workloads.bind_options(prepare_scan(case, detector=Detector()), corrections=False)


def _prepare_new_stack(case: Case, is_peer: bool = False) -> Job:
    """Time a new matrix up to its first image, including the factorisation."""
    patterns = workloads.build_pattern_stack(case.size)
    matrix = patterns.build_pattern_images().flatten(1).numpy()
    _, counts = prepare_scan(case, patterns, "single")

    def reconstruct_first_image(counts: Tensor) -> object:
        if is_peer:
            return np.linalg.lstsq(matrix, counts[0].cpu().double().numpy(), rcond=None)
        get_operator_cache.cache_clear()
        scan = Acquisition(counts, MatrixPatterns(matrix, patterns.shape), layout="single")
        return reconstruct(scan, case.model)

    return reconstruct_first_image, counts


def _pair_tasks(config: BenchmarkConfig) -> Iterator[tuple[Task, Task]]:
    size = config.select_size()
    lstsq = Task("numpy.linalg.lstsq", partial(_prepare_new_stack, is_peer=True), Case(size))
    for model, batch_size in _BATCH_SIZES.items():
        case = Case(size, (batch_size,), model)
        reference = Task("corrections=False with a Detector", _prepare_calibrated_scan, case)
        yield Task(f'"{model}", batches of clean scans, side {size}', prepare_scan, case), reference
        label = f'"{model}", first image of a pattern stack, side {size}'
        yield Task(label, _prepare_new_stack, Case(size, model=model)), lstsq
        case = Case(config.select_size(_OPERATOR_SIZE), model=model)
        reference = Task("2-D Hadamard scan with as many readings", prepare_scan, case)
        for name, workload in _OTHER_PATTERNS.items():
            yield Task(f'"{model}", {name} scan, side {case.size}', workload, case), reference
    case = Case(size, (_FRAME_COUNT,))
    reference = Task("joint=False", partial(workloads.prepare_video, joint=False), case)
    yield Task(f'"fast", joint frames, side {size}', workloads.prepare_video, case), reference
    size = config.select_size(_MEGAPIXEL_SIZE)
    task = Task(f'"linear", α=2500, side {size}', prepare_scan, Case(size, (1,), "linear", 2500))
    yield task, Task("α=2", prepare_scan, Case(size, (1,), "linear", 2))


def _write_large_inputs(config: BenchmarkConfig) -> Iterator[tuple[str, str]]:
    case = Case(config.select_size(_MEGAPIXEL_SIZE))
    save_scan(simulate(case.images[0], case.patterns), "large.npz")
    yield f"{case.size}×{case.size}", f"reconstruct large.npz --device {config.device}"
    size, channel_count = config.select_size(), config.select_value(SPAS_CHANNEL_COUNT, quick=16)
    write_spas("spas", size, channel_count)
    yield f"{channel_count:,} × {size}×{size}", f"reconstruct spas --device {config.device}"


def run_suite(config: BenchmarkConfig) -> Iterator[Table]:
    """Measure the relative costs, and the time and peak memory of the largest usual inputs."""
    rows = compare_tasks(config, _pair_tasks(config))
    yield Table(
        "The time per image of self-calibration, other patterns, video and bright light", rows
    )
    yield build_command_table(config, _write_large_inputs)
