"""The time of a workload on a case, alone or beside a reference."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache, partial

import torch

from spyrit_deepem.benchmarks.case import Case
from spyrit_deepem.benchmarks.config import BenchmarkConfig
from spyrit_deepem.benchmarks.table import Row
from spyrit_deepem.benchmarks.timing import format_duration, measure_median_time
from spyrit_deepem.benchmarks.workloads import Workload

#: The CPU batch sizes to time. Networks are fastest while their activations fit in the cache, and
#: linear steps once the cost of a call is amortised. TikhoNet stores an M×M matrix per image.
NETWORK_BATCH_SIZES = (8, 16, 64)
LINEAR_BATCH_SIZES = (64, 256, 1024)
TIKHONET_BATCH_SIZES = (4, 16)
#: A GPU reaches its full throughput only with larger batches than a CPU's caches allow.
_CUDA_BATCH_FACTOR = 8


@dataclass(frozen=True)
class Task:
    """A workload and its case, with the label of their row."""

    name: str
    workload: Workload
    case: Case


@torch.no_grad()
def time_workload(
    config: BenchmarkConfig, workload: Workload, case: Case, budget: float = 0.5
) -> float:
    """Return the median time per image in seconds, at the fastest of the case's batch sizes.

    Args:
        config: Selects the device. A quick run times one call, on at most two images.
        workload: Prepares the call.
        case: Its input. Several batch sizes are candidates for a CPU, and larger on a GPU.
        budget: The time to spend on each batch size, in seconds.
    """
    factor = _CUDA_BATCH_FACTOR if config.uses_cuda and len(case.batch_sizes) > 1 else 1
    sizes = {config.select_value(factor * size, quick=min(size, 2)) for size in case.batch_sizes}
    function, inputs = workload(replace(case, batch_sizes=tuple(sizes), device=config.device))
    measure_time = partial(measure_median_time, budget=config.select_value(budget, quick=0))
    return min(measure_time(partial(function, inputs[:size])) / size for size in sizes)


def compare_tasks(config: BenchmarkConfig, pairs: Iterable[tuple[Task, Task]]) -> list[Row]:
    """Time each task beside its reference. A reference of several tasks is timed once."""
    time_task = cache(lambda task: time_workload(config, task.workload, task.case))
    return [
        {
            "task": task.name,
            "reference": reference.name,
            "time": format_duration(time_task(task)),
            "reference's time": format_duration(time_task(reference)),
            "speed-up": f"{time_task(reference) / time_task(task):,.2f}×",
        }
        for task, reference in pairs
    ]
