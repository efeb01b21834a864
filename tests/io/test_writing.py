import json
from dataclasses import replace
from urllib.parse import unquote
from xml.etree import ElementTree

import numpy as np
import pytest
import spectral
import tifffile
from PIL import Image

from spyrit_deepem.io.cube import Cube
from spyrit_deepem.io.writing import write_cube

SOURCE_WITH_SYNTAX = '}\nbands = 1 <b>&"$\\frac$ é'
IMAGES = np.random.default_rng(0).random((2, 3, 8, 16), np.float32)
CUBE = Cube(
    image=IMAGES[0],
    std=IMAGES[1],
    wavelengths=np.array([515.0, 600.25, 750.0]),
    wavelength_unit="nm",
    upside_down=False,
    settings={"source": SOURCE_WITH_SYNTAX},
    extras={"noise_std": np.arange(3.0)},
)
BATCH = replace(CUBE, std=None, wavelengths=None)
RGB = replace(BATCH, wavelengths=np.arange(3.0), wavelength_unit="channel", is_rgb=True)


def read_planes(path):
    if path.suffix == ".npz":
        return np.load(path)["image"]
    if path.suffix == ".hdr":
        return np.moveaxis(spectral.open_image(str(path)).asarray(), -1, 0)
    return tifffile.imread(path)


def read_ome_root(path):
    with tifffile.TiffFile(path) as file:
        return ElementTree.fromstring(file.ome_metadata)


def write_and_read_png(cube, path):
    write_cube(cube, path, overwrite=True)
    return np.asarray(Image.open(path))


@pytest.mark.parametrize("suffix", [".npz", ".tif", ".ome.tif", ".hdr"])
@pytest.mark.parametrize("image", [IMAGES[0, 0], IMAGES[0, :1], IMAGES[0], IMAGES])
def test_every_format_stores_the_exact_pixels(tmp_path, suffix, image):
    write_cube(replace(BATCH, image=image), tmp_path / f"image{suffix}", overwrite=False)
    actual = read_planes(tmp_path / f"image{suffix}")
    assert np.array_equal(actual.reshape(-1, 8, 16), image.reshape(-1, 8, 16))


@pytest.mark.parametrize("suffix", [".tif", ".ome.tif", ".hdr"])
def test_std_file_is_written_and_removed_with_its_result(tmp_path, suffix):
    write_cube(CUBE, tmp_path / f"cube{suffix}", overwrite=False)
    assert np.array_equal(read_planes(tmp_path / f"cube_std{suffix}"), CUBE.std)
    write_cube(BATCH, tmp_path / f"cube{suffix}", overwrite=True)
    assert not list(tmp_path.glob("*_std*"))


def test_npz_stores_the_metadata(tmp_path):
    write_cube(CUBE, tmp_path / "cube.NPZ", overwrite=False)
    stored_result = np.load(tmp_path / "cube.NPZ")
    assert np.array_equal(stored_result["std"], CUBE.std)
    assert np.array_equal(stored_result["wavelengths"], CUBE.wavelengths)
    assert stored_result["noise_std"].tolist() == [0, 1, 2]
    assert stored_result["result_version"] == 1
    assert json.loads(str(stored_result["settings"]))["source"] == SOURCE_WITH_SYNTAX


def test_imagej_tiff_stores_the_metadata(tmp_path):
    write_cube(CUBE, tmp_path / "cube.tif", overwrite=False)
    with tifffile.TiffFile(tmp_path / "cube.tif") as file:
        assert file.imagej_metadata["Labels"] == ["515 nm", "600.25 nm", "750 nm"]
        assert json.loads(file.imagej_metadata["Info"])["source"] == SOURCE_WITH_SYNTAX


def test_ome_tiff_stores_only_positive_wavelengths(tmp_path):
    cube = replace(CUBE, wavelengths=np.array([0, 600.25, 750]))
    write_cube(cube, tmp_path / "cube.ome.tif", overwrite=False)
    root = read_ome_root(tmp_path / "cube.ome.tif")
    channels = root.findall(".//{*}Channel")
    assert [channel.get("EmissionWavelength") for channel in channels] == [None, "600.25", "750.0"]
    assert [channel.get("Name") for channel in channels] == ["0 nm", "600.25 nm", "750 nm"]
    assert json.loads(root.find(".//{*}Description").text)["source"] == SOURCE_WITH_SYNTAX


@pytest.mark.parametrize("suffix", [".tif", ".ome.tif"])
@pytest.mark.parametrize(
    ("cube", "axes"),
    [
        (CUBE, "CYX"),
        (RGB, "CYX"),
        (replace(BATCH, is_video=True), "TYX"),
        (replace(RGB, image=IMAGES, is_video=True), "TCYX"),
    ],
)
def test_tiff_has_the_axes_of_the_scan(tmp_path, suffix, cube, axes):
    write_cube(cube, tmp_path / f"cube{suffix}", overwrite=False)
    with tifffile.TiffFile(tmp_path / f"cube{suffix}") as file:
        assert file.series[0].axes == axes
        assert np.array_equal(file.asarray(), cube.image)


def test_rgb_channels_have_their_colors_in_tiff(tmp_path):
    write_cube(RGB, tmp_path / "rgb.tif", overwrite=False)
    with tifffile.TiffFile(tmp_path / "rgb.tif") as file:
        assert file.imagej_metadata["mode"] == "composite"
    write_cube(RGB, tmp_path / "rgb.ome.tif", overwrite=False)
    channels = read_ome_root(tmp_path / "rgb.ome.tif").findall(".//{*}Channel")
    colors = [int(channel.get("Color")) % 2**32 for channel in channels]
    assert colors == [0xFF0000FF, 0x00FF00FF, 0x0000FFFF]


def test_envi_header_has_all_wavelengths_in_short_lines(tmp_path):
    wavelengths = np.linspace(514.7, 750.3, 2048)
    settings = CUBE.settings | {"diagnostics": [{"indices": list(range(5000))}]}
    image = np.zeros((2048, 2, 2), np.float32)
    cube = replace(BATCH, image=image, wavelengths=wavelengths, settings=settings)
    write_cube(cube, tmp_path / "cube.hdr", overwrite=False)
    assert max(map(len, (tmp_path / "cube.hdr").read_text().splitlines())) < 2000
    stored_result = spectral.open_image(str(tmp_path / "cube.hdr"))
    assert stored_result.bands.centers == wavelengths.tolist()
    assert unquote(stored_result.metadata["deepem source"]) == SOURCE_WITH_SYNTAX


def test_preview_shows_rgb_in_order_and_long_wavelengths_as_red(tmp_path):
    image = np.zeros((3, 8, 16), np.float32)
    image[0] = 1
    path = tmp_path / "preview.png"
    assert write_and_read_png(replace(RGB, image=image), path)[0, 0].tolist() == [255, 0, 0]
    assert write_and_read_png(replace(CUBE, image=image), path)[0, 0].tolist() == [0, 0, 255]


def test_preview_colors_ignore_dark_channels(tmp_path):
    image = np.zeros((9, 1, 3), np.float32)
    image[1:4, 0] = np.eye(3)
    cube = replace(BATCH, image=image, wavelengths=400 + 50 * np.arange(9.0))
    pixels = write_and_read_png(cube, tmp_path / "preview.png")
    assert pixels[0, ::85].tolist() == [[0, 0, 255], [0, 255, 0], [255, 0, 0]]


def test_preview_of_a_video_has_one_contrast(tmp_path):
    video = np.ones((3, 8, 16), np.float32) * np.float32([1, 2, 5])[:, None, None]
    pixels = write_and_read_png(replace(BATCH, image=video, is_video=True), tmp_path / "video.png")
    assert pixels.shape == (128, 256)
    assert pixels[::64, ::128].tolist() == [[51, 102], [255, 0]]


def test_preview_is_rotated_for_upside_down_scans(tmp_path):
    upright_pixels = write_and_read_png(CUBE, tmp_path / "preview.png")
    rotated_pixels = write_and_read_png(replace(CUBE, upside_down=True), tmp_path / "preview.png")
    assert np.array_equal(rotated_pixels, upright_pixels[::-1, ::-1])


@pytest.mark.parametrize("existing_name", ["cube.hdr", "cube.img", "cube_std.img"])
def test_existing_file_is_kept_without_overwrite(tmp_path, existing_name):
    (tmp_path / existing_name).write_text("original")
    with pytest.raises(FileExistsError, match=existing_name):
        write_cube(BATCH, tmp_path / "cube.hdr", overwrite=False)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["original"]


def test_unknown_extension_raises(tmp_path):
    with pytest.raises(ValueError, match=r"'\.xyz'"):
        write_cube(CUBE, tmp_path / "cube.xyz", overwrite=False)
