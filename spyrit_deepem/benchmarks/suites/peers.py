"""The PSNR and the time of SPyRiT's, deepinv's and our reconstructors, on the same scans."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from spyrit.core import recon
from torch import Tensor

from spyrit_deepem.benchmarks import workloads
from spyrit_deepem.benchmarks.baselines.dcnet import build_unet, load_checkpoint
from spyrit_deepem.benchmarks.baselines.total_variation import reconstruct_tv, tune_tv_weight
from spyrit_deepem.benchmarks.case import Case, build_camera
from spyrit_deepem.benchmarks.config import BenchmarkConfig
from spyrit_deepem.benchmarks.table import NOT_MEASURED, Row, Table
from spyrit_deepem.benchmarks.tasks import (
    LINEAR_BATCH_SIZES,
    NETWORK_BATCH_SIZES,
    TIKHONET_BATCH_SIZES,
    Task,
    time_workload,
)
from spyrit_deepem.benchmarks.timing import format_duration
from spyrit_deepem.benchmarks.workloads import Job, prepare_network
from spyrit_deepem.deepinv.physics import separate_halves
from spyrit_deepem.metrics import psnr

#: TV gains nothing from larger batches, and its weight nothing from more tuning images.
_TV_IMAGE_COUNT = 16
_UNTRAINED = "not trained"


def _prepare_pinvnet(case: Case) -> Job:
    return prepare_network(case, recon.PinvNet(case.build_peer_acqu(), case.prep))


def _prepare_dagger(case: Case) -> Job:
    camera = build_camera(case.patterns, case.alpha, case.device)
    y, peer_camera = camera.differenced(separate_halves(case.simulate_counts()) / case.alpha)
    return peer_camera.A_dagger, y


def _prepare_tv(case: Case, weight: float) -> Job:
    camera = build_camera(case.patterns, case.alpha, case.device)
    y = separate_halves(case.simulate_counts()) / case.alpha
    return partial(reconstruct_tv, physics=camera, weight=weight), y


def _list_tasks(config: BenchmarkConfig) -> Iterator[Task]:
    size = config.select_size()
    case = Case(size, LINEAR_BATCH_SIZES, "linear", prior=config.fit_training_prior(size))
    network_case = replace(case, batch_sizes=NETWORK_BATCH_SIZES)
    yield Task("SPyRiT's PinvNet, no denoiser", _prepare_pinvnet, case)
    yield Task("SPyRiT's DCNet, no denoiser", workloads.prepare_diagonal_step, case)
    tikhonet_case = replace(case, batch_sizes=TIKHONET_BATCH_SIZES)
    yield Task("SPyRiT's TikhoNet, no denoiser", workloads.prepare_tikhonet, tikhonet_case)
    unet = build_unet()
    path = config.get_network_path("dcnet")
    state = f"after step {load_checkpoint(path, unet)[0].steps:,}" if path.exists() else _UNTRAINED
    label = f"SPyRiT's DCNet with Unet, {state}"
    yield Task(label, lambda case: prepare_network(case, case.build_dcnet(unet)), network_case)
    yield Task("deepinv's A_dagger", _prepare_dagger, case)
    tuning_images = config.load_train_images(_TV_IMAGE_COUNT, size)[:, None].to(config.device)
    weight = tune_tv_weight(tuning_images, build_camera(case.patterns, case.alpha, config.device))
    tv_case = replace(case, batch_sizes=(_TV_IMAGE_COUNT,))
    yield Task("deepinv's FISTA with TVPrior", partial(_prepare_tv, weight=weight), tv_case)
    yield Task('"linear"', workloads.prepare_spyrit, case)
    for model in config.models:
        yield Task(f'"{model}"', workloads.prepare_spyrit, replace(network_case, model=model))


@torch.no_grad()
def _measure_task(config: BenchmarkConfig, task: Task, images: Tensor) -> Row:
    function, inputs = task.workload(replace(task.case, scene=images, device=config.device))
    estimates = torch.cat([function(batch) for batch in inputs.split(task.case.batch_sizes[0])])
    duration = format_duration(time_workload(config, task.workload, task.case))
    # The output of an untrained network says nothing about the peer.
    is_untrained = task.name.endswith(_UNTRAINED)
    score = NOT_MEASURED if is_untrained else float(psnr(estimates[:, 0], images).mean())
    return {"reconstructor": task.name, "PSNR (dB)": score, "time per image, in batches": duration}


def run_suite(config: BenchmarkConfig) -> Iterator[Table]:
    """Score and time each reconstructor, with the order, covariance and TV weight fitted.

    SPyRiT's ``Unet`` is scored only if the ``papers`` suite has trained it in the output directory.
    """
    images = config.load_test_images(config.select_size())
    rows = [_measure_task(config, task, images) for task in _list_tasks(config)]
    yield Table(f"{config.describe_images(images)}, 25 % sampling, α=10", rows)
