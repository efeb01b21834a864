import sys
import timeit
from functools import partial

import pytest
import torch

from spyrit_deepem.benchmarks import timing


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

    assert timing.measure_time_per_image(process_batch, torch.zeros(8), (1, 4, 64), budget=0) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="resident memory is read from /proc")
def test_subprocess_reports_memory_that_it_has_already_freed():
    byte_count = 2**30
    allocate_and_free = partial(timeit.timeit, f"b'x' * {byte_count}", number=1)

    seconds, peak_memory = timing.run_in_subprocess(allocate_and_free)

    assert isinstance(seconds, float)
    assert byte_count < peak_memory < 3 * byte_count


def test_failed_command_raises_with_its_message(tmp_path):
    arguments = sys.argv
    with pytest.raises(OSError, match=r"failed: .*missing\.npz"):
        timing.run_command(
            ["reconstruct", str(tmp_path / "missing.npz"), "-o", str(tmp_path / "a.tif")]
        )
    assert sys.argv is arguments
