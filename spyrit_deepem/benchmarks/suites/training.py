"""The time and memory of one training step, for the Taylor paper's networks and for ours."""

from collections.abc import Callable, Iterator
from functools import partial

from spyrit.core import nnet, recon

from spyrit_deepem.benchmarks.case import Case
from spyrit_deepem.benchmarks.config import BenchmarkConfig
from spyrit_deepem.benchmarks.table import Row, Table
from spyrit_deepem.benchmarks.tasks import time_workload
from spyrit_deepem.benchmarks.timing import format_duration, run_in_subprocess
from spyrit_deepem.benchmarks.workloads import build_pretrained, prepare_training_step
from spyrit_deepem.solvers.priors import StationaryPrior
from spyrit_deepem.spyrit import DeepEMNet

#: The default batch size of training.
_BATCH_SIZE = 32


def _build_em_net(case: Case, solver: str) -> DeepEMNet:
    # The paper's approximate solvers use one variance per pattern.
    pool_variance = None if solver == "exact" else False
    arguments = (case.acqu, case.prep, case.build_covariance(), nnet.ConvNet())
    return DeepEMNet(*arguments, solver=solver, pool_variance=pool_variance)


def _build_iterated_unet(case: Case) -> DeepEMNet:
    prior = StationaryPrior.natural(case.size)
    return DeepEMNet(case.acqu, case.prep, prior, nnet.Unet(), iterations=5)


#: The builder and the image side of each network.
_NETWORKS: dict[str, tuple[Callable[[Case], recon.FullNet], int]] = {
    "EM-Net, diagonal": (partial(_build_em_net, solver="diagonal"), 64),
    "EM-Net, Taylor": (partial(_build_em_net, solver="taylor"), 64),
    "EM-Net, exact (TikhoNet)": (lambda case: case.build_tikhonet(nnet.ConvNet()), 64),
    "EM-Net, our exact step": (partial(_build_em_net, solver="exact"), 64),
    "DCNet with Unet": (lambda case: case.build_dcnet(nnet.Unet()), 64),
    '"fast"': (build_pretrained, 64),
    "5 exact steps with Unet": (_build_iterated_unet, 128),
}


def _time_training_step(config: BenchmarkConfig, name: str) -> Row:
    build_network, size = _NETWORKS[name]
    case = Case(config.select_size(size), (_BATCH_SIZE,))
    seconds = time_workload(
        config, lambda case: prepare_training_step(case, build_network(case)), case
    )
    return {"network": name, "side": case.size, "time per image": format_duration(seconds)}


def run_suite(config: BenchmarkConfig) -> Iterator[Table]:
    """Time each network in its own process, so that the peak memory is its own."""
    rows = [run_in_subprocess(partial(_time_training_step, config, name)) for name in _NETWORKS]
    yield Table(f"One training step, batch size {_BATCH_SIZE}, 25 % sampling", rows)
