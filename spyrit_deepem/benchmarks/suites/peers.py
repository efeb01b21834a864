"""The PSNR and the time of SPyRiT's, deepinv's and our reconstructors, on the same scans."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from spyrit.core import recon
from torch import Tensor, nn

from spyrit_deepem.acquisition.simulation import simulate
from spyrit_deepem.benchmarks.baselines.covariance import fit_training_prior
from spyrit_deepem.benchmarks.baselines.dcnet import build_unet, load_checkpoint
from spyrit_deepem.benchmarks.baselines.total_variation import reconstruct_tv, tune_tv_weight
from spyrit_deepem.benchmarks.baselines.trainer import DCNET_ALPHA
from spyrit_deepem.benchmarks.config import BenchmarkConfig
from spyrit_deepem.benchmarks.problem import (
    LINEAR_BATCH_SIZES,
    NETWORK_BATCH_SIZES,
    TIKHONET_BATCH_SIZES,
    BenchmarkProblem,
    build_camera,
)
from spyrit_deepem.benchmarks.table import Table
from spyrit_deepem.benchmarks.timing import format_duration, measure_time_per_image
from spyrit_deepem.deepinv.physics import separate_halves
from spyrit_deepem.metrics import psnr

#: TV takes a tenth of a second per image, and gains nothing from larger batches.
_TV_BATCH_SIZES = (16,)


class _Reconstructor(NamedTuple):
    """A row of the table.

    Attributes:
        package: The package that provides the reconstructor.
        name: Its name.
        function: Computes images ``(B, 1, h, w)`` from the output of ``convert_counts``.
        batch_sizes: The batch sizes to time on a CPU.
        is_scored: Whether its PSNR is meaningful.
        convert_counts: Converts counts ``(B, 1, 2M)`` to the package's format. It is not timed.
    """

    package: str
    name: str
    function: Callable[[Tensor], Tensor]
    batch_sizes: tuple[int, ...]
    is_scored: bool = True
    convert_counts: Callable[[Tensor], Tensor] = torch.clone


def _list_spyrit_reconstructors(
    config: BenchmarkConfig, problem: BenchmarkProblem
) -> Iterator[_Reconstructor]:
    pinvnet = recon.PinvNet(problem.peer_acqu, problem.prep, device=problem.device)
    yield _Reconstructor("SPyRiT", "PinvNet, no denoiser", pinvnet.reconstruct, LINEAR_BATCH_SIZES)
    dcnet = problem.build_dcnet(nn.Identity())
    yield _Reconstructor("SPyRiT", "DCNet, no denoiser", dcnet.reconstruct, LINEAR_BATCH_SIZES)
    tikhonet = problem.build_tikhonet(nn.Identity())
    yield _Reconstructor(
        "SPyRiT", "TikhoNet, no denoiser", tikhonet.reconstruct, TIKHONET_BATCH_SIZES
    )

    unet = build_unet()
    checkpoint_path = config.get_network_path("dcnet")
    is_trained = checkpoint_path.exists()
    name = "DCNet with Unet"
    if is_trained:
        record, _ = load_checkpoint(checkpoint_path, unet)
        name += f", after training step {record.steps:,}"
    function = problem.build_dcnet(unet).reconstruct
    yield _Reconstructor("SPyRiT", name, function, NETWORK_BATCH_SIZES, is_trained)


def _list_deepinv_reconstructors(
    config: BenchmarkConfig, problem: BenchmarkProblem
) -> Iterator[_Reconstructor]:
    camera = build_camera(problem.patterns, problem.alpha, config.device)
    weight = tune_tv_weight(config.load_tuning_images(problem.size), camera)

    def convert_to_halves(counts: Tensor) -> Tensor:
        return separate_halves(counts) / problem.alpha

    def convert_to_differences(counts: Tensor) -> Tensor:
        return camera.differenced(convert_to_halves(counts))[0]

    halves = convert_to_halves(problem.simulate_counts(1))
    _, peer_camera = camera.differenced(halves)
    yield _Reconstructor(
        "deepinv",
        "A_dagger",
        peer_camera.A_dagger,
        LINEAR_BATCH_SIZES,
        convert_counts=convert_to_differences,
    )
    yield _Reconstructor(
        "deepinv",
        "PGD with TVPrior, tuned weight",
        partial(reconstruct_tv, physics=camera, weight=weight),
        _TV_BATCH_SIZES,
        convert_counts=convert_to_halves,
    )


def _list_our_reconstructors(
    config: BenchmarkConfig, problem: BenchmarkProblem
) -> Iterator[_Reconstructor]:
    for model in ("linear", *config.models):
        batch_sizes = LINEAR_BATCH_SIZES if model == "linear" else NETWORK_BATCH_SIZES
        function = problem.build_pretrained(model).reconstruct
        yield _Reconstructor("spyrit_deepem", f'"{model}"', function, batch_sizes)


@torch.no_grad()
def run_suite(config: BenchmarkConfig) -> Iterator[Table]:
    """Score and time each reconstructor.

    SPyRiT's ``Unet`` is scored only if the ``papers`` suite has trained it in the output directory.
    """
    size = config.reference_size
    prior = fit_training_prior(config, size)
    problem = BenchmarkProblem(size, DCNET_ALPHA, config.device, prior)
    images = config.load_test_images(size)[:, None]
    scan = simulate(images, problem.patterns, problem.alpha)
    counts = torch.as_tensor(scan.counts, device=problem.device)
    max_batch_size = config.scale_batch_size(max(LINEAR_BATCH_SIZES))
    timing_counts = problem.simulate_counts(max_batch_size)
    reconstructors = [
        *_list_spyrit_reconstructors(config, problem),
        *_list_deepinv_reconstructors(config, problem),
        *_list_our_reconstructors(config, problem),
    ]
    rows = []
    for package, name, function, cpu_batch_sizes, is_scored, convert_counts in reconstructors:
        batch_sizes = [config.scale_batch_size(batch_size) for batch_size in cpu_batch_sizes]
        score: float | str = "not trained"
        if is_scored:
            batches = convert_counts(counts).split(min(batch_sizes))
            estimates = torch.cat([function(batch) for batch in batches])
            score = psnr(estimates.cpu(), images).mean().item()
        inputs = convert_counts(timing_counts)
        seconds = measure_time_per_image(function, inputs, batch_sizes, config.timing_budget)
        rows.append([package, name, score, format_duration(seconds)])
    title = (
        f"{len(images)} images of {config.test_set_name} at {size}×{size}, "
        f"M={problem.patterns.count}, α={problem.alpha}. The pattern order, SPyRiT's covariance "
        "and the TV weight are fitted to the training images"
    )
    yield Table(
        title, ["package", "reconstructor", "PSNR (dB)", "time per image, in batches"], rows
    )
