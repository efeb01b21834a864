"""The networks of both papers, trained on the same images with the same budget."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from spyrit_deepem.acquisition.scan import Acquisition
from spyrit_deepem.benchmarks.baselines.dcnet import build_unet, train_dcnet
from spyrit_deepem.benchmarks.baselines.methods import (
    Method,
    build_published_method,
    build_self_calibrated_method,
)
from spyrit_deepem.benchmarks.config import BenchmarkConfig
from spyrit_deepem.benchmarks.problem import REFERENCE_ALPHA, BenchmarkProblem
from spyrit_deepem.benchmarks.published import TAYLOR_ALPHAS, TAYLOR_MISMATCHED_ALPHA
from spyrit_deepem.networks.papers import PaperModel
from spyrit_deepem.operators.hadamard import HadamardPatterns
from spyrit_deepem.training import Settings, train
from spyrit_deepem.training.batches import Batch
from spyrit_deepem.training.fit_prior import fit_prior_to_images
from spyrit_deepem.training.random_source import RandomSource
from spyrit_deepem.training.tasks import FixedTask
from spyrit_deepem.training.tiles import TilePool

EM_NET_SOLVERS = ("diagonal", "taylor", "exact")
DCNET_ALPHA = REFERENCE_ALPHA
#: Small batches give more steps within a short budget.
_BATCH_SIZE = 16
#: The Deep EM paper's initial rate, in place of the reduced default for fine-tuning.
_WARM_START_LEARNING_RATE = 1e-3
_DEFAULT_MINUTES = 1.0
#: The Deep EM paper's networks are trained on the range of light levels that they are tested on.
_DEEP_EM_ALPHA_RANGE = (2, 2500)

#: The settings of each network, without the budget. ``start_from`` names another of these networks.
NETWORKS = {
    **{
        f"em-net-{solver}-{alpha}": Settings(f"em-net-{solver}", alpha=(alpha, alpha))
        for solver in EM_NET_SOLVERS
        for alpha in (*TAYLOR_ALPHAS, TAYLOR_MISMATCHED_ALPHA)
    },
    # SPyRiT's own network, with the patterns of the EM-Nets and the schedule of our own models.
    "dcnet": Settings("em-net-diagonal", alpha=(DCNET_ALPHA, DCNET_ALPHA), schedule="linear"),
    "fast": Settings("fast", universal=False),
    "pseudo-inverse": Settings("pseudo-inverse"),
    "unet-start": Settings("unet", alpha=_DEEP_EM_ALPHA_RANGE),
    **{
        name: Settings(
            name, "unet-start", alpha=_DEEP_EM_ALPHA_RANGE, learning_rate=_WARM_START_LEARNING_RATE
        )
        for name in ("unet", "modl", "deep-em")
    },
}


@dataclass(frozen=True)
class Baseline:
    """A trained network.

    Attributes:
        method: Its reconstruction function.
        patterns: The patterns that it requires; None if it accepts any.
        steps: The number of optimiser steps that it received.
    """

    method: Method
    patterns: HadamardPatterns | None
    steps: int


class BaselineTrainer:
    """Trains each network into its own checkpoint, which a later run resumes or reuses.

    Attributes:
        size: The image side.
        budget_description: The budget of each network, for a table's title.
    """

    def __init__(self, config: BenchmarkConfig) -> None:
        self._config = config
        self.size = config.reference_size
        self._steps = config.steps
        self._minutes = config.minutes if config.steps is None else None
        if self._steps is None and self._minutes is None:
            if config.quick:
                self._steps = 1
            else:
                self._minutes = _DEFAULT_MINUTES
        budget = f"{self._minutes:g} min" if self._steps is None else f"{self._steps} steps"
        self.budget_description = f"{budget} with batch size {_BATCH_SIZE} on {config.device}"

    @cached_property
    def _pool(self) -> TilePool:
        return TilePool([self._config.get_training_data()], self.size)

    def train_network(self, name: str) -> Baseline:
        """Finish the training of ``NETWORKS[name]`` and of any network that it starts from.

        Raises:
            FileExistsError: If a checkpoint is from a run with another budget or other images.
        """
        config = self._config
        settings = replace(
            NETWORKS[name],
            steps=self._steps,
            minutes=self._minutes,
            size=self.size,
            batch_size=_BATCH_SIZE,
        )
        if name == "dcnet":
            return self._train_dcnet(settings)
        if settings.start_from is not None:
            start_name = str(settings.start_from)
            self.train_network(start_name)
            settings = replace(settings, start_from=config.get_network_path(start_name))
        path = config.get_network_path(name)
        checkpoint = train(self._pool, path, settings, device=config.device)
        model = checkpoint.model
        steps = checkpoint.record["steps"]
        if isinstance(model, PaperModel):
            return Baseline(build_published_method(model, config.device), model.patterns, steps)
        return Baseline(build_self_calibrated_method(model, config.device), None, steps)

    def _train_dcnet(self, settings: Settings) -> Baseline:
        prior = fit_prior_to_images(self._pool.prior_images, self.size, dense=True)
        problem = BenchmarkProblem(self.size, DCNET_ALPHA, self._config.device, prior)
        network = problem.build_dcnet(build_unet())
        task = FixedTask(self._pool.to(problem.device), problem.patterns, settings.recipe.alpha)

        def sample_batch(step: int) -> Batch:
            random_source = RandomSource([settings.seed, step], problem.device)
            return task.sample_batch(_BATCH_SIZE, step, random_source)

        path = self._config.get_network_path("dcnet")
        record = train_dcnet(network, sample_batch, settings, self._pool.digest, path)

        @torch.no_grad()
        def reconstruct_scan(scan: Acquisition, alpha: float) -> Tensor:
            network.prep.alpha = alpha
            counts = scan.get_count_rows(slice(None)).to(problem.device)
            counts = counts[:, None]
            batches = [network.reconstruct(batch) for batch in counts.split(_BATCH_SIZE)]
            return torch.cat(batches)[:, 0].cpu()

        return Baseline(reconstruct_scan, problem.patterns, record.steps)
