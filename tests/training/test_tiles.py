import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from training_helpers import IMAGES

from spyrit_deepem.training.tiles import TilePool


def sample_whole_tiles(tiles, count, **options):
    generator = torch.Generator().manual_seed(0)
    return tiles.sample_crops(count, tiles.side, tiles.side, generator, **options).numpy()


def compute_tile_error(image):
    (tile,) = sample_whole_tiles(TilePool([np.stack([image, image])], 8), 1)
    expected = image / 255 if image.dtype == np.uint8 else image
    return min(np.abs(tile - expected).max(), np.abs(tile[:, ::-1] - expected).max())


@given(st.integers(0, 255), st.integers(0, 255))
def test_8_bit_images_are_stored_without_loss(first_level, second_level):
    low, high = sorted((first_level, second_level))
    image = np.random.default_rng(0).integers(low, high, (12, 12), np.uint8, endpoint=True)
    assert compute_tile_error(image) < 1e-6


@pytest.mark.parametrize(("low", "high"), [(0, 1), (0.5, 0.501), (-1, 1), (0, 0.6)])
def test_float_images_are_stored_relative_to_their_own_range(low, high):
    image = np.random.default_rng(0).uniform(low, high, (12, 12)).astype(np.float32)
    assert compute_tile_error(image) <= (high - low) / 255


def test_the_pool_holds_one_byte_per_pixel():
    pool = TilePool([IMAGES], 16)
    tensors = [value for value in vars(pool).values() if isinstance(value, torch.Tensor)]
    assert sum(tensor.nbytes for tensor in tensors) < 1.3 * len(pool) * pool.side**2


def test_an_rgb_array_gives_the_same_tiles_as_its_luminance():
    rgb = np.random.default_rng(0).random((10, 24, 24, 3), np.float32)
    gray = rgb @ np.array([0.299, 0.587, 0.114], np.float32)
    actual = sample_whole_tiles(TilePool([rgb], 16), 5)
    assert np.allclose(actual, sample_whole_tiles(TilePool([gray], 16), 5), atol=1 / 255)


def test_validation_images_are_not_trained_on():
    levels = np.arange(20, dtype=np.float32)[:, None, None] / 20
    pool = TilePool([np.tile(levels, (1, 24, 24))], 16)
    assert np.allclose(pool.validation_images[:, 0, 0], [0.9, 0.95])
    assert sample_whole_tiles(pool, 300).max() == pytest.approx(0.85)
    assert max(image.max() for image in pool.prior_images) == pytest.approx(0.85)


@pytest.mark.parametrize(("balanced", "expected"), [(False, 0.1), (True, 0.25)])
def test_sources_are_sampled_by_their_shares(balanced, expected):
    pool = TilePool([np.zeros((5, 8, 8)), np.ones((9, 40, 30))], 8, shares=(9, 1))
    actual = sample_whole_tiles(pool, 4000, balanced=balanced).mean()
    assert actual == pytest.approx(expected, abs=0.02)


def test_only_large_images_give_large_tiles():
    ramp = np.linspace(0, 1, 320, dtype=np.float32)
    pool = TilePool([IMAGES, np.tile(ramp, (1, 320, 1))], 16)
    assert np.allclose(np.sort(sample_whole_tiles(pool.large_tiles, 3)), ramp, atol=1 / 255)
    assert TilePool([IMAGES], 16).large_tiles is None


def test_the_digest_depends_on_the_pixels_and_on_their_division_into_sources():
    changed = IMAGES.copy()
    changed[7, 3, 3] /= 2
    source_lists = ([IMAGES], [IMAGES.copy()], [changed], [IMAGES[:30], IMAGES[30:]])
    digests = [TilePool(sources, 16).digest for sources in source_lists]
    assert digests[0] == digests[1]
    assert len(set(digests)) == 3


def test_invalid_sources_are_rejected():
    with pytest.raises(ValueError, match="at least 2 images, got 1"):
        TilePool([IMAGES[:1]], 16)
    with pytest.raises(ValueError, match="shares must have 1 values"):
        TilePool([IMAGES], 16, shares=(1, 2))
