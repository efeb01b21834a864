import gc
import math
import weakref

import pytest
import torch
from training_helpers import CPU

import spyrit_deepem as em
from spyrit_deepem.operators.hadamard import HadamardPatterns
from spyrit_deepem.training import tasks
from spyrit_deepem.training.random_source import RandomSource
from spyrit_deepem.training.tasks import FixedTask, UniversalTask
from spyrit_deepem.training.tiles import TilePool

REFERENCE_INDEX = 2


@pytest.fixture(scope="module")
def pool():
    return TilePool([em.scenes.shapes(20, 48)], 32)


def test_a_fixed_task_covers_its_range_of_alpha(pool, patterns):
    batch = FixedTask(pool, patterns, (30, 2)).sample_batch(200, 0, RandomSource([0], CPU))
    alpha = batch.images.sum((1, 2)) / batch.measurements.variance[:, 0]
    assert 2 <= alpha.min() < 2.3
    assert 26 < alpha.max() <= 30


def test_a_universal_task_alternates_reference_hadamard_and_general_batches(pool, patterns):
    task = UniversalTask(pool, patterns, (2, 30))
    batches = [task.sample_batch(4, index, RandomSource([index], CPU)) for index in range(6)]
    operators = [batch.cache.operator for batch in batches]
    assert sum(operator is patterns for operator in operators) == 2
    assert sum(not isinstance(operator, HadamardPatterns) for operator in operators) == 1
    for batch in batches:
        assert batch.images.shape[1:] == batch.cache.operator.shape
        assert batch.measurements.values.isfinite().all()


def test_a_universal_task_keeps_a_limited_number_of_operators(pool, patterns, monkeypatch):
    monkeypatch.setattr(tasks, "_MAX_CPU_CACHE_COUNT", 2)
    task = UniversalTask(pool, patterns, (2, 30))
    caches = weakref.WeakSet()
    for seed in range(5):
        caches.add(task.sample_batch(1, 0, RandomSource([seed], CPU)).cache)
    gc.collect()
    assert len(caches) == 2


def test_the_variance_has_the_standard_error_of_an_estimate_from_the_scan(pool, patterns):
    task = UniversalTask(pool, patterns, (2, 30))
    batch = task.sample_batch(400, REFERENCE_INDEX, RandomSource([0], CPU))
    true_variance = batch.images.abs().mean((1, 2))[:, None] * batch.measurements.variance_bound
    log_errors = (batch.measurements.variance / true_variance).log()[true_variance > 0]
    sample_variances = torch.randn(400, patterns.count).var(1)
    assert math.isclose(log_errors.std(), sample_variances.log().std(), rel_tol=0.2)
