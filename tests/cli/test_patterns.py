from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

import spyrit_deepem as em
from spyrit_deepem.cli import main

IMAGE = em.samples.photograph("camera", 16).double().numpy()[4:12]
#: The image as it falls on a 30×52 display, on which 8×16 patterns are enlarged 3 times.
DISPLAYED_IMAGE = np.pad(np.kron(IMAGE, np.ones((3, 3)) / 9), ((3, 3), (2, 2)), constant_values=1)


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_command(command):
    return main(command.split())


def record_readings(frames):
    np.savetxt("readings.csv", (frames / 255 * DISPLAYED_IMAGE).sum((1, 2)))


@pytest.mark.parametrize("layout", ["pairs", "blocks", "single"])
@pytest.mark.parametrize("order", ["variance", "cake_cutting"])
def test_exported_frames_and_index_file_recover_the_image(order, layout):
    options = f"--size 8x16 --layout {layout}"
    assert run_command(f"patterns {options} -M 128 --order {order} --display 30x52 -o p.tif") == 0
    record_readings(tifffile.imread("p.tif"))
    command = f"reconstruct readings.csv {options} --order p_indices.txt --model linear -o out.npz"
    assert run_command(command) == 0
    # Pixel (0, 0) is lit in every positive pattern, so single readings confuse it with an offset.
    tolerance = 0.1 if layout == "single" else 1e-3
    assert np.abs(np.load("out.npz")["image"] - IMAGE).max() < tolerance


@pytest.mark.parametrize("phase_count", [3, 4])
def test_exported_fourier_frames_match_the_patterns_of_the_index_file(phase_count):
    options = f"--size 8x16 --patterns fourier --phases {phase_count}"
    assert run_command(f"patterns {options} -M 20 --display 30x52 -o p.npy") == 0
    record_readings(np.load("p.npy"))
    scan = em.read(
        "readings.csv",
        size=(8, 16),
        patterns="fourier",
        phase_count=phase_count,
        order="p_indices.txt",
    )
    assert scan.patterns == em.FourierPatterns((8, 16), 20, phase_count)
    # Each pixel of an 8-bit frame is rounded by up to half a level.
    tolerance = IMAGE.sum() * 0.51 / 255
    assert np.allclose(scan.counts, scan.patterns.split(torch.from_numpy(IMAGE)), atol=tolerance)


def test_png_frames_sort_in_display_order_and_replace_a_longer_sequence():
    assert run_command("patterns --size 8 -M 60 -o frames/p.png") == 0
    assert run_command("patterns --size 8 -o frames/p.png") == 1
    assert run_command("patterns --size 8 -o frames/p.png --overwrite") == 0
    assert run_command("patterns --size 8 -o p.npy") == 0
    frames = [np.asarray(Image.open(path)) for path in sorted(Path("frames").glob("*.png"))]
    assert len(frames) == 32
    assert np.array_equal(frames, np.load("p.npy"))


@pytest.mark.parametrize("overwrite_option", ["", "--overwrite"])
def test_numbered_file_outside_the_sequence_is_kept(overwrite_option):
    Path("p_20270108.png").write_text("original")
    assert run_command(f"patterns --size 4 -o p.png {overwrite_option}") == 0
    assert Path("p_20270108.png").read_text() == "original"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--display 32x100 -o p.tif", "(32, 100)"),
        ("-o p.gif", "'.gif'"),
        ("--size 48 -o p.tif", "power of two"),
        ("--size 512 --display 4096x4096 -o p.tif", "exceeds the limit"),
    ],
)
def test_invalid_export_writes_nothing(capsys, options, message):
    assert run_command(f"patterns {options}") == 1
    assert message in capsys.readouterr().err
    assert not list(Path().iterdir())


@pytest.mark.parametrize(("kind", "mode"), [("hadamard", "1"), ("fourier", "RGB")])
def test_bmp_frames_have_one_bit_if_they_are_binary(kind, mode):
    for name in ("p.bmp", "p.npy"):
        assert run_command(f"patterns --patterns {kind} --size 8 -M 2 --overwrite -o {name}") == 0
    pictures = [Image.open(path) for path in sorted(Path().glob("*.bmp"))]
    assert {picture.mode for picture in pictures} == {mode}
    assert np.array_equal([picture.convert("L") for picture in pictures], np.load("p.npy"))


def test_dithered_fringes_are_binary_and_keep_the_gray_levels():
    command = "patterns --patterns fourier --size 8 -M 4 --display 128x160"
    assert run_command(f"{command} -o grey.npy") == 0
    assert run_command(f"{command} --dither -o binary.npy") == 0
    frames = np.load("binary.npy")
    assert np.unique(frames).tolist() == [0, 255]
    errors = (frames - np.load("grey.npy").astype(float)).reshape(-1, 8, 16, 10, 16).mean((2, 4))
    assert np.abs(errors).max() < 10
    assert not frames[:, :, :16].any()
