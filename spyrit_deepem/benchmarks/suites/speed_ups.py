"""Our run time beside SPyRiT's, measured in the same process."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from spyrit.core import nnet, recon
from torch import Tensor

from spyrit_deepem import OnnxReconstructor, export_onnx
from spyrit_deepem.benchmarks import workloads
from spyrit_deepem.benchmarks.case import MAX_PEER_SIZE, Case
from spyrit_deepem.benchmarks.config import QUICK_SIZE, REFERENCE_SIZE, BenchmarkConfig
from spyrit_deepem.benchmarks.instrument import SPAS_CHANNEL_COUNT
from spyrit_deepem.benchmarks.suites.cube import interpolate_channels
from spyrit_deepem.benchmarks.table import Table
from spyrit_deepem.benchmarks.tasks import (
    LINEAR_BATCH_SIZES,
    NETWORK_BATCH_SIZES,
    TIKHONET_BATCH_SIZES,
    Task,
    compare_tasks,
)
from spyrit_deepem.benchmarks.workloads import Job, prepare_network
from spyrit_deepem.io.images import read_scene
from spyrit_deepem.operators.transforms import get_walsh_transform
from spyrit_deepem.solvers.cache import get_operator_cache
from spyrit_deepem.solvers.priors import StationaryPrior
from spyrit_deepem.spyrit import DeepEMNet

#: A few noise images, at 1 % of white, suffice to break the symmetries of a covariance.
_SAMPLING_ERROR_COUNT = 8
_SAMPLING_ERROR_STD = 0.01


def _prepare_dense_step(case: Case, with_flips: bool = False, **options: Any) -> Job:
    """Add sampling error to the covariance, to remove the built-in prior's symmetries."""
    generator = torch.Generator().manual_seed(0)
    errors = torch.randn(_SAMPLING_ERROR_COUNT, case.size, case.size, generator=generator)
    if with_flips:
        errors = torch.cat([errors, errors.flip(2)])
    coefficient_maps = get_walsh_transform(case.patterns.shape)(_SAMPLING_ERROR_STD * errors)
    coefficients = coefficient_maps.flatten(1).to(case.device)
    sigma = case.build_covariance().addmm(coefficients.T, coefficients)
    network = DeepEMNet(case.build_peer_acqu(), case.prep, sigma, device=case.device, **options)
    return prepare_network(case, network)


def _prepare_stationary_step(case: Case) -> Job:
    prior = StationaryPrior.natural(case.size)
    network = DeepEMNet(case.build_peer_acqu(), case.prep, prior, device=case.device)
    return prepare_network(case, network)


def _prepare_model(case: Case) -> Job:
    """Use SPyRiT's own operator, as a program does that only replaces ``DCNet``."""
    return prepare_network(case, workloads.build_pretrained(case, case.build_peer_acqu()))


def _prepare_construction(case: Case, is_peer: bool = False) -> Job:
    """Time a new network up to its first image, because ours factorises at the first call."""
    acqu = case.build_peer_acqu()
    build_dcnet = partial(recon.DCNet, acqu, case.prep, case.build_covariance(), device=case.device)

    def reconstruct_first_image(counts: Tensor) -> Tensor:
        get_operator_cache.cache_clear()
        network = build_dcnet(nnet.Unet()) if is_peer else workloads.build_pretrained(case, acqu)
        return network.eval().reconstruct(counts)

    return reconstruct_first_image, case.simulate_counts()


def _prepare_onnx(case: Case) -> Job:
    with tempfile.TemporaryDirectory() as directory:
        export_onnx(case.patterns, Path(directory, "model.onnx"), model=case.model)
        reconstructor = OnnxReconstructor(Path(directory, "model.onnx"))
    return lambda counts: reconstructor(counts.numpy()), case.simulate_counts()[:, 0].cpu()


def _load_cubes(config: BenchmarkConfig, size: int) -> Iterator[tuple[str, Tensor | None]]:
    """Yield a generated cube, and the array ``cube`` of each file in the data directory."""
    yield "generated", None
    for path in sorted(config.data_directory.glob("*.npz") if config.data_directory else []):
        with np.load(path) as arrays:
            if "cube" in arrays:
                cube = torch.from_numpy(read_scene(path, size)[0])
                yield (
                    path.name,
                    interpolate_channels(cube, config.select_value(SPAS_CHANNEL_COUNT, 2)),
                )


def _pair_data_steps(size: int) -> Iterator[tuple[Task, Task]]:
    case = Case(size, LINEAR_BATCH_SIZES)
    is_large = size > REFERENCE_SIZE
    # Above the reference size, TikhoNet takes most of a second per image.
    tikhonet_case = Case(size, (2,) if is_large else TIKHONET_BATCH_SIZES)
    tikhonet = Task("TikhoNet", workloads.prepare_tikhonet, tikhonet_case)
    yield Task("exact step, any covariance", _prepare_dense_step, case), tikhonet
    workload = partial(_prepare_dense_step, with_flips=True)
    yield Task("exact step, covariance fitted with flips", workload, case), tikhonet
    # With an iterative solve per image, this row would dominate the suite's run time.
    if not is_large:
        workload = partial(_prepare_dense_step, pool_variance=False)
        yield Task("exact step, per-pattern variance", workload, case), tikhonet
    dcnet = Task("DCNet without a denoiser", workloads.prepare_diagonal_step, case)
    yield Task("exact step, stationary prior", _prepare_stationary_step, case), dcnet
    peer = Task("HadamSplit2d", lambda case: (case.build_peer_acqu(), case.images), case)
    yield Task("simulating a scan", lambda case: (case.acqu, case.images), case), peer


def _pair_networks(config: BenchmarkConfig, size: int) -> Iterator[tuple[Task, Task]]:
    # The run time of a network does not depend on its weights.
    single_peer = Task("DCNet with Unet", workloads.prepare_dcnet, Case(size))
    batch_peer = replace(single_peer, case=Case(size, NETWORK_BATCH_SIZES))
    construction_peer = replace(single_peer, workload=partial(_prepare_construction, is_peer=True))
    for model in config.models:
        case = Case(size, model=model)
        batch_case = replace(batch_peer.case, model=model)
        yield Task(f'"{model}", batches', _prepare_model, batch_case), batch_peer
        yield Task(f'"{model}", one image', _prepare_model, case), single_peer
        if find_spec("onnxruntime") and find_spec("onnxscript"):
            yield Task(f'"{model}", one image, OnnxReconstructor', _prepare_onnx, case), single_peer
        for name, cube in _load_cubes(config, size):
            cube_case = Case(size, (SPAS_CHANNEL_COUNT,), model, scene=cube)
            label = f'"{model}", cube of {SPAS_CHANNEL_COUNT:,} channels ({name})'
            yield Task(label, workloads.prepare_cube, cube_case), batch_peer
        label = f'"{model}", construction and first image'
        yield Task(label, _prepare_construction, case), construction_peer


def run_suite(config: BenchmarkConfig) -> Iterator[Table]:
    """Measure the speed-ups at each size. The ONNX rows require the ``onnx`` extra.

    Raises:
        ValueError: If a size exceeds what SPyRiT's networks can allocate.
    """
    sizes = config.sizes or config.select_value([REFERENCE_SIZE, MAX_PEER_SIZE], quick=[QUICK_SIZE])
    if max(sizes) > MAX_PEER_SIZE:
        raise ValueError(f"SPyRiT accepts --sides up to {MAX_PEER_SIZE}, got {max(sizes)}")
    for size in sizes:
        rows = compare_tasks(config, [*_pair_networks(config, size), *_pair_data_steps(size)])
        yield Table(f"Time per image or channel at {size}×{size}, M={size**2 // 4}, α=10", rows)
