import sys
from functools import partial

import pytest

from spyrit_deepem.benchmarks import timing
from spyrit_deepem.benchmarks.case import Case
from spyrit_deepem.benchmarks.commands import run_command
from spyrit_deepem.benchmarks.config import BenchmarkConfig
from spyrit_deepem.benchmarks.tasks import Task, compare_tasks, time_workload


class FakeClock:
    def __init__(self):
        self.now = 0.0

    def advance_clock(self, seconds):
        self.now += seconds


@pytest.fixture
def clock(monkeypatch):
    fake_clock = FakeClock()
    monkeypatch.setattr(timing.time, "perf_counter", lambda: fake_clock.now)
    return fake_clock


def test_median_time_ignores_the_first_call_and_an_outlier(clock):
    durations = iter([100.0, 0.25, 50.0, 0.5])
    assert timing.measure_median_time(lambda: clock.advance_clock(next(durations)), budget=1) == 0.5


def test_call_that_exceeds_the_budget_is_timed_once(clock):
    assert timing.measure_median_time(partial(clock.advance_clock, 5), budget=1) == 5
    assert clock.now == 10


def test_time_per_image_uses_the_fastest_batch_size(clock):
    def process_batch(batch):
        clock.advance_clock({1: 2, 4: 4, 8: 16}[len(batch)])

    case = Case(8, batch_sizes=(1, 4, 8))
    assert time_workload(BenchmarkConfig(), lambda case: (process_batch, case.images), case) == 1


def test_speed_up_is_the_time_of_the_reference_over_that_of_the_task(clock):
    def build_task(seconds):
        return Task("", lambda case: (lambda _: clock.advance_clock(seconds), case.images), Case(8))

    (row,) = compare_tasks(BenchmarkConfig(), [(build_task(2), build_task(8))])

    assert (row["time"], row["reference's time"], row["speed-up"]) == ("2 s", "8 s", "4.00×")


@pytest.mark.skipif(sys.platform != "linux", reason="resident memory is read from /proc")
def test_subprocess_reports_memory_that_it_has_already_freed():
    allocate_and_free = partial(eval, "{'byte count': len(b'x' * 2**30)}")

    row = timing.run_in_subprocess(allocate_and_free)

    assert row["byte count"] == 2**30
    assert 1 < float(row["peak memory"].removesuffix(" GiB")) < 3


def test_failed_command_raises(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [])
    with pytest.raises(OSError, match=r"missing\.npz' failed with exit status 1"):
        run_command("reconstruct missing.npz")
