import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

import spyrit_deepem as em
from spyrit_deepem.io.images import read_images, read_scene

RGB = np.random.default_rng(0).integers(0, 256, (2, 12, 10, 3), dtype=np.uint8)
GRAY = np.stack([np.asarray(Image.fromarray(image).convert("L")) for image in RGB])


@pytest.mark.parametrize(
    "images",
    [
        GRAY,
        GRAY[:, None],
        GRAY[..., None] / 255,
        RGB,
        np.pad(RGB, ((0, 0), (0, 0), (0, 0), (0, 1)), constant_values=255),
        np.moveaxis(RGB, -1, 1),
    ],
)
def test_arrays_tensors_and_files_give_the_same_gray_images(tmp_path, images):
    np.save(tmp_path / "images.npy", images)
    for source in (images, torch.from_numpy(images), tmp_path / "images.npy"):
        assert np.allclose(list(read_images(source)), GRAY / 255, atol=0.6 / 255)


def test_directory_is_read_recursively_in_name_order(tmp_path):
    (tmp_path / "b").mkdir()
    Image.fromarray(RGB[0]).save(tmp_path / "a.PNG")
    Image.fromarray(RGB[1]).save(tmp_path / "b" / "a.bmp")
    (tmp_path / "._a.png").write_text("resource fork")
    (tmp_path / ".ipynb_checkpoints").mkdir()
    Image.fromarray(RGB[0]).save(tmp_path / ".ipynb_checkpoints" / "a-checkpoint.png")
    assert np.allclose(list(read_images(tmp_path)), GRAY / 255)
    assert em.read_squares(tmp_path, 4, limit=1).shape == (1, 4, 4)


def test_16_bit_picture_is_scaled_by_its_maximum(tmp_path):
    Image.fromarray(np.array([[0, 1000], [2000, 4000]], np.uint16)).save(tmp_path / "deep.png")
    assert next(read_images(tmp_path / "deep.png")).tolist() == [[0, 0.25], [0.5, 1]]
    scene, _ = read_scene(tmp_path / "deep.png", 2, rgb=True)
    assert scene.tolist() == [[[0, 0.25], [0.5, 1]]] * 3


def test_every_page_of_a_tiff_stack_is_read(tmp_path):
    path = tmp_path / "stack.tif"
    tifffile.imwrite(path, GRAY, photometric="minisblack")
    images = np.stack(list(read_images(path)))
    scene, _ = read_scene(path, (12, 10))
    np.testing.assert_allclose(images, GRAY / 255, atol=1e-6)
    np.testing.assert_allclose(scene, GRAY / 255, atol=1e-6)


def test_three_gray_pages_are_the_colors_of_an_rgb_scene(tmp_path):
    planes = np.moveaxis(RGB[0], -1, 0)
    tifffile.imwrite(tmp_path / "composite.tif", planes, photometric="minisblack")
    scene, _ = read_scene(tmp_path / "composite.tif", (12, 10), rgb=True)
    np.testing.assert_allclose(scene, planes / 255, atol=1e-6)


@pytest.mark.parametrize(("rgb", "expected"), [(False, GRAY[0]), (True, RGB[0].transpose(2, 0, 1))])
def test_scene_array_with_a_last_color_axis_is_one_picture(tmp_path, rgb, expected):
    np.save(tmp_path / "scene.npy", RGB[0])
    scene, _ = read_scene(tmp_path / "scene.npy", (12, 10), rgb=rgb)
    np.testing.assert_allclose(scene, expected / 255, atol=0.6 / 255)


def test_limit_must_be_positive():
    with pytest.raises(ValueError, match="limit must be positive, got 0"):
        em.read_squares(GRAY, 4, limit=0)


def test_scene_keeps_its_colors_and_rectangular_size(tmp_path):
    Image.fromarray(RGB[0]).save(tmp_path / "scene.png")
    scene, wavelengths = read_scene(tmp_path / "scene.png", (12, 10), rgb=True)
    assert np.allclose(scene, np.moveaxis(RGB[0], -1, 0) / 255)
    assert wavelengths is None


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        (np.ones(5), ValueError, r"\(5,\)"),
        (np.full((8, 8), np.nan), ValueError, "contains NaN"),
        ({"images": 1}, TypeError, "real numbers"),
        ("missing.npy", FileNotFoundError, "missing.npy"),
    ],
)
def test_invalid_source_raises(source, error, message):
    with pytest.raises(error, match=message):
        list(read_images(source))
