import itertools
import math

import numpy as np
import pytest
import torch
from faulty_scans import get_diagnostics, load_camera, reconstruct_counts

import spyrit_deepem as em
from spyrit_deepem.acquisition.measurements import Measurements
from spyrit_deepem.calibration import order_check
from spyrit_deepem.calibration.order_check import check_pattern_order
from spyrit_deepem.operators.orders import NAMED_ORDERS
from spyrit_deepem.solvers.cache import get_operator_cache

SIZE = 64
COUNT = 1024


@pytest.fixture(scope="module")
def photographs():
    return em.samples.photographs(14, SIZE, "train")


def build_textures():
    rows, columns = torch.meshgrid(torch.arange(SIZE), torch.arange(SIZE), indexing="ij")
    textures = [torch.rand(SIZE, SIZE), torch.rand(SIZE).expand(SIZE, -1), rows == columns]
    for period in (2, 3, 4, 7, 8, 16):
        textures.append((rows // period + columns // period) % 2)
        textures.append((rows % period == 0) & (columns % period == 0))
        textures.append((rows % period == 0) | (columns % period == 0))
        for angle in (0, 0.35, math.pi / 4, math.pi / 2):
            phase = 2 * math.pi * (rows * math.sin(angle) + columns * math.cos(angle)) / period
            textures.append((1 + phase.cos()) / 2)
    return torch.stack([texture.float() for texture in textures])


def simulate_measurements(images, patterns, alpha):
    counts = torch.poisson(alpha * patterns.light(images))
    variance = alpha * images.sum((1, 2))[:, None]
    return Measurements.from_values(counts[:, 0::2] - counts[:, 1::2], variance, patterns)


def check_each_image(measurements, patterns):
    cache = get_operator_cache(patterns)
    return [check_pattern_order(measurements[i : i + 1], cache) for i in range(len(measurements))]


def test_false_alarms_are_below_one_percent(photographs):
    images = torch.cat([photographs, build_textures(), em.scenes.cells(10, SIZE)])
    outcomes = []
    for order, alpha in itertools.product(NAMED_ORDERS, (2, 100)):
        patterns = em.HadamardPatterns(SIZE, COUNT, order)
        outcomes += check_each_image(simulate_measurements(images, patterns, alpha), patterns)
    assert sum(map(len, outcomes)) < 0.01 * len(outcomes)


@pytest.mark.parametrize(
    ("true_order", "given_order"),
    [("zigzag", "variance"), ("variance", "cake_cutting"), ("variance", "sylvester")],
)
def test_the_true_order_is_named(photographs, true_order, given_order, device):
    measurements = simulate_measurements(
        photographs.to(device), em.HadamardPatterns(SIZE, COUNT, true_order), 100
    )
    cache = get_operator_cache(em.HadamardPatterns(SIZE, COUNT, given_order))
    (diagnostic,) = check_pattern_order(measurements, cache)
    assert diagnostic.kind == "wrong_order"
    assert not diagnostic.corrected
    assert repr(true_order) in diagnostic.description


def test_an_unknown_random_order_is_suspected(photographs):
    shuffled = torch.cat([torch.zeros(1), 1 + torch.randperm(SIZE**2 - 1)])
    measurements = simulate_measurements(
        photographs, em.HadamardPatterns(SIZE, order=shuffled), 1000
    )
    outcomes = check_each_image(measurements, em.HadamardPatterns(SIZE))
    assert sum(map(len, outcomes)) >= 0.7 * len(outcomes)


@pytest.mark.parametrize("shape", [(1, 256), (256, 1), (8, 32)])
def test_dark_scans_of_any_shape_are_not_suspected(shape):
    patterns = em.HadamardPatterns(shape)
    assert check_each_image(
        simulate_measurements(torch.zeros(1, *shape), patterns, 1), patterns
    ) == [()]


def test_few_patterns_on_a_large_grid_build_no_named_order(monkeypatch):
    patterns = em.HadamardPatterns(1024, order=torch.arange(256))
    monkeypatch.delattr(order_check, "resolve_order")
    noise = Measurements(torch.randn(1, 256), torch.ones(1, 1), torch.ones(1, 1))
    assert check_each_image(noise, patterns) == [()]


@pytest.mark.filterwarnings("ignore:.*unreliable")
def test_fourier_rings_of_the_opposite_half_plane_are_suspected():
    patterns = em.FourierPatterns(32, None, 3)
    frequencies = -np.asarray(patterns.frequencies)
    order = np.lexsort([np.arctan2(*frequencies.T), np.hypot(*frequencies.T)])
    displayed_patterns = em.FourierPatterns(32, frequencies[order], 3)
    counts = em.simulate(load_camera(), displayed_patterns, 1e4).counts
    assert not get_diagnostics(reconstruct_counts(counts, patterns))["wrong_order"].corrected


def test_fourier_scans_of_photographs_and_gratings_are_not_suspected(photographs):
    patterns = em.FourierPatterns(SIZE, 512, 3)
    images = torch.cat([photographs[:6], build_textures()[-4:]])
    values = patterns.measure(images)
    measurements = Measurements.from_values(values, torch.full((len(images), 1), 0.1), patterns)
    assert not any(check_each_image(measurements, patterns))
