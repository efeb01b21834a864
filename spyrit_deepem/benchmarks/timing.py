"""Measurement of wall time and peak memory."""

import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import torch
from matplotlib.ticker import EngFormatter

from spyrit_deepem.benchmarks.table import NOT_MEASURED, Row
from spyrit_deepem.utils.allocator import retain_freed_memory

#: The fewest calls whose median ignores one outlier.
_MIN_CALL_COUNT = 3
_PROCESS_STATUS_PATH = Path("/proc/self/status")


def _time_call(function: Callable[[], object]) -> float:
    """Return the wall time of one call in seconds, including the CUDA work that it queues."""
    start_time = time.perf_counter()
    function()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start_time


def measure_median_time(function: Callable[[], object], budget: float) -> float:
    """Return the median wall time in seconds of the calls that follow one warm-up call.

    Args:
        function: The work to time.
        budget: The total time of the timed calls, in seconds. There is at least one call, and
            there are at least three unless a single call exceeds the budget.
    """
    _time_call(function)
    durations = [_time_call(function)]
    while sum(durations) < budget or (durations[0] < budget and len(durations) < _MIN_CALL_COUNT):
        durations.append(_time_call(function))
    return statistics.median(durations)


def _call_and_get_peak_memory(function: Callable[[], Row]) -> Row:
    retain_freed_memory()
    row = function()
    if torch.cuda.is_initialized():
        return row | {"peak GPU memory": f"{torch.cuda.max_memory_allocated() / 2**30:.2f} GiB"}
    if not _PROCESS_STATUS_PATH.exists():
        return row | {"peak memory": NOT_MEASURED}
    # getrusage is no alternative: a new process inherits the peak of its parent.
    fields = dict(line.split(":", 1) for line in _PROCESS_STATUS_PATH.read_text().splitlines())
    return row | {"peak memory": f"{int(fields['VmHWM'].removesuffix('kB')) / 2**20:.2f} GiB"}


def run_in_subprocess(function: Callable[[], Row]) -> Row:
    """Call a module-level function, or a ``partial`` of one, in a new process.

    Returns:
        The function's row, with the peak memory of the process: GPU memory if it used CUDA, and
        otherwise resident memory, which is measured on Linux only.
    """
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        return executor.submit(_call_and_get_peak_memory, function).result()


def format_duration(seconds: float) -> str:
    """Format a duration with three significant digits.

    Example:
        >>> format_duration(0.0123), format_duration(0.99999), format_duration(2.2345e-5)
        ('12.3 ms', '1 s', '22.3 µs')
    """
    return EngFormatter("s")(float(f"{seconds:.3g}"))
