"""The time of every interface and feature, by image size, batch size and light level."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from spyrit.core import nnet
from spyrit.core.recon import PinvNet

from spyrit_deepem import save_scan, simulate
from spyrit_deepem.benchmarks import operators, workloads
from spyrit_deepem.benchmarks.case import MAX_PEER_SIZE, Case
from spyrit_deepem.benchmarks.commands import build_command_table
from spyrit_deepem.benchmarks.config import QUICK_SIZE, BenchmarkConfig
from spyrit_deepem.benchmarks.table import NOT_MEASURED, Table, compute_rows
from spyrit_deepem.benchmarks.tasks import time_workload
from spyrit_deepem.benchmarks.timing import format_duration
from spyrit_deepem.benchmarks.workloads import (
    Workload,
    bind_options,
    build_pattern_stack,
    build_pretrained,
    prepare_network,
    prepare_scan,
    prepare_spyrit,
    prepare_training_step,
)
from spyrit_deepem.spyrit import PretrainedDenoiser

#: Single images, where the cost of a call dominates; batches; and both solvers of large images.
_CASES = (
    *(Case(size) for size in (32, 64, 256, 1024)),
    *(Case(size, (batch_size,)) for size, batch_size in ((32, 4096), (64, 64), (128, 16))),
    Case(256, (16,), alpha=2500),
)
#: This suite has hundreds of cells, so each gets a quarter of the usual time, in seconds.
_TIMING_BUDGET = 0.125


class _Feature(NamedTuple):
    """A row, and the largest case that it is timed on.

    Dense matrices limit the side, and activations that are not chunked limit the batch size.
    """

    workload: Workload
    max_size: int = 1024
    max_batch_size: int = 4096
    min_batch_size: int = 1


_FEATURES = {
    'reconstruct, "linear"': _Feature(lambda case: prepare_scan(replace(case, model="linear"))),
    'reconstruct, "best"': _Feature(lambda case: prepare_scan(replace(case, model="best"))),
    "reconstruct": _Feature(prepare_scan),
    "uncertainty": _Feature(lambda case: bind_options(prepare_scan(case), uncertainty=True)),
    "layout blocks": _Feature(partial(prepare_scan, layout="blocks")),
    "layout differences": _Feature(partial(prepare_scan, layout="differences")),
    "layout single": _Feature(partial(prepare_scan, layout="single")),
    "drift, gain mismatch and an outlier": _Feature(workloads.prepare_faulty_scan),
    "joint cube, per channel": _Feature(workloads.prepare_cube, min_batch_size=2),
    "joint frames": _Feature(workloads.prepare_video, min_batch_size=2),
    "Fourier patterns": _Feature(workloads.prepare_fourier),
    "pattern stack": _Feature(
        lambda case: prepare_scan(case, build_pattern_stack(case.size), "single"), 64
    ),
    "DeepEMNet": _Feature(prepare_spyrit),
    "DeepEMNet, training step": _Feature(
        lambda case: prepare_training_step(case, build_pretrained(case)), max_batch_size=64
    ),
    "DeepEMNet, unsplit measurements": _Feature(workloads.prepare_unsplit_scan),
    "DeepEMNet, line scan": _Feature(workloads.prepare_line_scan),
    "DeepEMNet, free-form scan": _Feature(
        lambda case: prepare_spyrit(case, operators.build_freeform_operator(case)), 64
    ),
    "DeepEMNet, motion compensation": _Feature(
        lambda case: prepare_spyrit(case, operators.build_dynamic_operator(case)), 32
    ),
    "PinvNet with PretrainedDenoiser": _Feature(
        lambda case: prepare_network(case, PinvNet(case.acqu, case.prep, PretrainedDenoiser()))
    ),
    "DeepEM": _Feature(workloads.prepare_deepinv),
    "DeepEM, Inpainting": _Feature(workloads.prepare_inpainting, 256, 64),
    "ADMM with BayesianFidelity": _Feature(workloads.prepare_admm, max_batch_size=64),
    "DCNet with Unet": _Feature(workloads.prepare_dcnet, MAX_PEER_SIZE, 64),
    "DCNet with Unet, training step": _Feature(
        lambda case: prepare_training_step(case, case.build_dcnet(nnet.Unet())), MAX_PEER_SIZE, 64
    ),
}


def _time_feature(config: BenchmarkConfig, feature: _Feature, case: Case) -> str:
    is_valid_batch = feature.min_batch_size <= case.batch_sizes[0] <= feature.max_batch_size
    if case.size > feature.max_size or not is_valid_batch:
        return NOT_MEASURED
    return format_duration(time_workload(config, feature.workload, case, _TIMING_BUDGET))


def _write_inputs(config: BenchmarkConfig) -> Iterator[tuple[str, str]]:
    size, large_size = config.select_size(), config.select_size(256)
    command = f"reconstruct --model fast --device {config.device}"
    order = f"--size {size} --order variance"
    np.save("image.npy", Case(size).simulate_counts().flatten())
    yield f"{size}×{size}", f"{command} image.npy {order}"
    # Videos that differ tenfold in length show how time and memory grow.
    for frame_count in config.select_value((1024, 10240), quick=(2,)):
        np.save("video.npy", Case(size, (frame_count,)).simulate_counts()[:, 0])
        yield f"{frame_count:,} × {size}×{size}", f"{command} video.npy {order} --frames"
    _, counts = prepare_scan(Case(size, (3,)), layout="differences")
    np.savetxt("rgb.csv", counts.T, delimiter=",")
    yield f"3 × {size}×{size}", f"{command} rgb.csv {order} --rgb --layout differences"
    patterns = workloads.build_fourier_patterns(large_size)
    save_scan(simulate(Case(large_size).images[0], patterns), "fourier.npz")
    yield f"{large_size}×{large_size}", f"{command} fourier.npz"
    stack = build_pattern_stack(size)
    np.save("stack.npy", stack.build_pattern_images().byte())
    np.save("speckle.npy", prepare_scan(Case(size), stack, "single")[1][0])
    yield f"{size}×{size}", f"{command} speckle.npy --patterns stack.npy --layout single"
    yield "none", f"patterns {order} --display {large_size}x{large_size}"


def run_suite(config: BenchmarkConfig) -> Iterator[Table]:
    """Time each feature in Python, and then the command line.

    Raises:
        ValueError: If ``config.sizes`` contains a side that this suite has no case for.
    """
    known_sizes = sorted({case.size for case in _CASES})
    sizes = config.sizes or known_sizes
    if not set(sizes) <= set(known_sizes):
        raise ValueError(f"the suite 'sweep' accepts --sides from {known_sizes}, got {sizes}")
    cases = config.select_value(
        [case for case in _CASES if case.size in sizes], [Case(QUICK_SIZE, (2,))]
    )
    columns = {f"{case.batch_sizes[0]:,} × {case.size}², α={case.alpha}": case for case in cases}
    rows = compute_rows("feature", _FEATURES, columns, partial(_time_feature, config))
    yield Table('Time per image of "fast" after a first call, at 25 % sampling', rows)
    yield build_command_table(config, _write_inputs)
