"""The networks of both papers, trained on the same images with the same budget."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from spyrit_deepem.acquisition.scan import Acquisition
from spyrit_deepem.benchmarks.baselines.dcnet import build_unet, train_dcnet
from spyrit_deepem.benchmarks.baselines.methods import (
    Method,
    build_published_method,
    build_self_calibrated_method,
)
from spyrit_deepem.benchmarks.case import REFERENCE_ALPHA, Case
from spyrit_deepem.benchmarks.config import BenchmarkConfig
from spyrit_deepem.networks.papers import PaperModel
from spyrit_deepem.operators.hadamard import HadamardPatterns
from spyrit_deepem.training import Settings, train
from spyrit_deepem.training.fit_prior import fit_prior_to_images
from spyrit_deepem.training.tasks import FixedTask
from spyrit_deepem.training.tiles import TilePool

#: Small batches give more steps within a short budget.
_BATCH_SIZE = 16
#: The Deep EM paper's networks are trained on the range of light levels that they are tested on.
_UNET_SETTINGS = Settings("unet", alpha=(2, 2500))

#: The settings of each network, without the budget. ``start_from`` names another of these networks.
TAYLOR_NETWORKS = {
    # The paper tests at α=5 and 10, and trains at α=50 for its experiment on a wrong α.
    f"em-net-{solver}-{alpha}": Settings(f"em-net-{solver}", alpha=(alpha, alpha))
    for solver in ("diagonal", "taylor", "exact")
    for alpha in (5, 10, 50)
} | {
    # SPyRiT's own network, with the patterns of the EM-Nets and the schedule of our own models.
    "dcnet": Settings("em-net-diagonal", alpha=(REFERENCE_ALPHA,) * 2, schedule="linear"),
    "fast": Settings("fast", universal=False),
}
DEEP_EM_NETWORKS = {"pseudo-inverse": Settings("pseudo-inverse")} | {
    # The rate is the paper's initial one, in place of the reduced default for fine-tuning.
    name: replace(_UNET_SETTINGS, method=name, start_from="unet-start", learning_rate=1e-3)
    for name in ("unet", "modl", "deep-em")
}
NETWORKS = TAYLOR_NETWORKS | {"unet-start": _UNET_SETTINGS} | DEEP_EM_NETWORKS


@dataclass(frozen=True)
class Baseline:
    """A trained network.

    Attributes:
        method: Its reconstruction function.
        patterns: The patterns that it requires; None if it accepts any.
        step_count: The number of optimiser steps that it received.
    """

    method: Method
    patterns: HadamardPatterns | None
    step_count: int


def _train_dcnet(config: BenchmarkConfig, pool: TilePool, settings: Settings) -> Baseline:
    prior = fit_prior_to_images(pool.prior_images, settings.size, dense=True)
    case = Case(settings.size, device=config.device, prior=prior)
    network = case.build_dcnet(build_unet())
    task = FixedTask(pool.to(torch.device(config.device)), case.patterns, settings.recipe.alpha)
    record = train_dcnet(network, task, settings, config.get_network_path("dcnet"))

    @torch.no_grad()
    def reconstruct_scan(scan: Acquisition, alpha: float) -> Tensor:
        network.prep.alpha = alpha
        batches = scan.get_count_rows(slice(None))[:, None].to(config.device).split(_BATCH_SIZE)
        return torch.cat([network.reconstruct(batch) for batch in batches])[:, 0].cpu()

    return Baseline(reconstruct_scan, case.patterns, record.steps)


def train_network(config: BenchmarkConfig, pool: TilePool, name: str) -> Baseline:
    """Finish the training of ``NETWORKS[name]`` and of any network that it starts from.

    Each network has its own checkpoint, which a later run resumes or reuses. The default budget is
    one minute, or one step in a quick run.

    Raises:
        FileExistsError: If a checkpoint is from a run with another budget or other images.
    """
    settings = replace(NETWORKS[name], size=config.select_size(), batch_size=_BATCH_SIZE)
    settings = replace(settings, steps=config.steps, minutes=config.minutes)
    if config.steps is None and config.minutes is None:
        settings = config.select_value(
            replace(settings, minutes=1.0), quick=replace(settings, steps=1)
        )
    if name == "dcnet":
        return _train_dcnet(config, pool, settings)
    if isinstance(settings.start_from, str):
        train_network(config, pool, settings.start_from)
        settings = replace(settings, start_from=config.get_network_path(settings.start_from))
    checkpoint = train(pool, config.get_network_path(name), settings, device=config.device)
    model, step_count = checkpoint.model, checkpoint.record["steps"]
    if isinstance(model, PaperModel):
        return Baseline(build_published_method(model, config.device), model.patterns, step_count)
    return Baseline(build_self_calibrated_method(model, config.device), None, step_count)
