import hashlib

import numpy as np
import pytest
import scipy.linalg
import scipy.ndimage

import spyrit_deepem as em
from spyrit_deepem.operators.transforms import compute_natural_spectrum, compute_walsh_variances


def test_sylvester_order_equals_scipy():
    rows = em.HadamardPatterns(8, order="sylvester").build_pattern_images().flatten(1)
    assert np.array_equal(rows, scipy.linalg.hadamard(64))


def test_square_order_fills_squares():
    rows, columns = em.HadamardPatterns(32, 49, order="square").get_sequencies()
    assert rows.max() == columns.max() == 6


def test_zigzag_order_equals_the_jpeg_traversal():
    indices = em.HadamardPatterns(8, order="zigzag").indices.tolist()
    assert indices[:15] == [0, 1, 8, 16, 9, 2, 3, 10, 17, 24, 32, 25, 18, 11, 4]
    assert indices[-6:] == [61, 54, 47, 55, 62, 63]


@pytest.mark.parametrize("shape", [(4, 16), (16, 2), (1, 8), (8, 8)])
def test_zigzag_order_moves_between_neighbors(shape):
    rows, columns = em.HadamardPatterns(shape, order="zigzag").get_sequencies()
    assert np.maximum(rows.diff().abs().numpy(), columns.diff().abs().numpy()).max() == 1
    assert (rows + columns).diff().min() >= 0


@pytest.mark.parametrize("shape", [(8, 8), (4, 16)])
def test_cake_cutting_order_sorts_by_block_count_then_index(shape):
    patterns = em.HadamardPatterns(shape, order="cake_cutting")
    block_counts = [
        scipy.ndimage.label(image > 0)[1] + scipy.ndimage.label(image < 0)[1]
        for image in patterns.build_pattern_images().numpy()
    ]
    keys = list(zip(block_counts, patterns.indices.tolist(), strict=True))
    assert keys == sorted(keys)


@pytest.mark.parametrize(
    ("order", "side", "digest"),
    [
        ("variance", 16, "0032318bc2e6"),
        ("variance", 64, "6e4d1341d751"),
        ("variance", 256, "8feae36595aa"),
        ("square", 64, "7b1866e72ee9"),
        ("sylvester", 64, "5469be1b45ef"),
        ("zigzag", 64, "4b8d5e9417a6"),
        ("cake_cutting", 64, "7847c97d28a1"),
    ],
)
def test_named_orders_never_change(order, side, digest):
    indices = em.HadamardPatterns(side, order=order).indices.numpy().astype("<i8")
    assert hashlib.sha256(indices.tobytes()).hexdigest()[:12] == digest


@pytest.mark.parametrize("side", [2**exponent for exponent in range(1, 11)])
def test_round_off_cannot_change_the_variance_order(side):
    scores = 1024 * compute_walsh_variances(compute_natural_spectrum((side, side))).log2()
    assert (scores - scores.floor() - 0.5).abs().min() > 1e-8


@pytest.mark.parametrize("dtype", [np.uint8, np.int64, np.float64, ">f4", bool])
def test_score_map_of_any_dtype_ranks_largest_first(dtype):
    scores = np.zeros((4, 4), dtype)
    scores[2, 1] = scores[3, 3] = 1
    assert em.HadamardPatterns(4, 3, scores).indices.tolist() == [9, 15, 0]
