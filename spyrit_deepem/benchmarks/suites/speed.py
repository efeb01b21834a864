"""The suites ``speed-ups``, ``costs`` and ``peers``, in one run."""

from collections.abc import Iterator

from spyrit_deepem.benchmarks.config import BenchmarkConfig
from spyrit_deepem.benchmarks.suites import costs, peers, speed_ups
from spyrit_deepem.benchmarks.table import Table


def run_suite(config: BenchmarkConfig) -> Iterator[Table]:
    """Run the three suites."""
    for suite in (speed_ups, costs, peers):
        yield from suite.run_suite(config)
