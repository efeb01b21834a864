import json
import os
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from instruments import CUBE, PATTERNS, WAVELENGTHS, simulate_spectra, write_spas
from oracles import compute_cube_psnr
from PIL import Image

import spyrit_deepem as em
from spyrit_deepem import reconstruction
from spyrit_deepem.cli import main

SPECTRA = simulate_spectra()
RAW_OPTIONS = "--size 16 --order variance --model linear"


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("counts.npy", SPECTRA[:, 0])


def run_command(command):
    return main(command.split())


def list_outputs():
    return sorted(path.name for path in Path("out").iterdir())


def read_all_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_simulated_cube_is_calibrated_and_reconstructed(capsys):
    np.savez("scene.npz", cube=CUBE, wavelengths=WAVELENGTHS)
    command = "simulate scene.npz -o scan.npz --size 16 -M 200 --alpha 100 --repeats 3"
    assert run_command(command) == 0
    assert run_command("calibrate scan.npz -o detector.npz") == 0
    capsys.readouterr()
    assert run_command("reconstruct scan.npz -o cube.npz --calibration detector.npz") == 0
    assert "M=200, layout pairs, 3 repeats, 5 channels" in capsys.readouterr().out
    stored_result = np.load("cube.npz")
    assert compute_cube_psnr(stored_result["image"] / 100, CUBE) > 28
    assert np.array_equal(stored_result["wavelengths"], WAVELENGTHS)
    assert json.loads(str(stored_result["settings"]))["model"] == "best"
    assert run_command("reconstruct scan.npz -o fine.tif --grid 32 --bin 2 --range 500 700") == 0
    assert tifffile.imread("fine.tif").shape == (2, 32, 32)


@pytest.mark.parametrize(
    "options",
    [
        "--size 8x16 --order zigzag -M 100 --layout differences",
        "--size 9x15 --patterns fourier --phases 3 -M 50",
        "--patterns masks.npy",
    ],
)
def test_rgb_picture_keeps_its_color_with_any_patterns(options):
    np.save("masks.npy", np.random.default_rng(0).integers(0, 2, (100, 8, 16)))
    Image.new("RGB", (32, 32), (255, 128, 0)).save("orange.png")
    assert run_command(f"simulate orange.png -o scan.npz --rgb --alpha 1000 {options}") == 0
    assert run_command("reconstruct scan.npz --model linear -o orange.tif") == 0
    assert np.allclose(tifffile.imread("orange.tif").mean((1, 2)), [1000, 502, 0], atol=20)


def test_video_frames_are_reconstructed_separately():
    counts = em.simulate(CUBE, PATTERNS, 50).counts
    np.save("video.npy", counts.ravel())
    assert run_command(f"reconstruct video.npy {RAW_OPTIONS} -M 64 --frames -o video.tif") == 0
    expected = em.reconstruct(em.Acquisition(counts, PATTERNS), "linear").image
    with tifffile.TiffFile("video.tif") as file:
        assert file.series[0].axes == "TYX"
        assert np.allclose(file.asarray(), expected, atol=1e-3)


def test_diagnostics_are_printed_unless_corrections_are_disabled(capsys):
    patterns = em.HadamardPatterns(16)
    counts = em.simulate(CUBE[0], patterns, 1000).counts
    np.save("fading.npy", counts * np.linspace(1, 0.7, 512))
    assert run_command(f"reconstruct fading.npy {RAW_OPTIONS} -o corrected.npz") == 0
    assert "corrected: lamp" in capsys.readouterr().out
    assert run_command(f"reconstruct fading.npy {RAW_OPTIONS} -o raw.npz --no-corrections") == 0
    assert "corrected:" not in capsys.readouterr().out


def test_prior_file_is_used_by_the_linear_model():
    prior = em.StationaryPrior.fit(em.scenes.cells(16, 16))
    em.save_prior(prior, "prior.safetensors")
    assert (
        run_command(f"reconstruct counts.npy {RAW_OPTIONS} --prior prior.safetensors -o out.npz")
        == 0
    )
    scan = em.Acquisition(SPECTRA[:, 0], PATTERNS)
    expected = em.reconstruct(scan, "linear", prior=prior).image
    assert np.allclose(np.load("out.npz")["image"], expected)
    assert not np.allclose(expected, em.reconstruct(scan, "linear").image)


def test_corrupt_input_does_not_affect_the_others(capsys):
    for name in "abc":
        write_spas(Path(name, "obj"), SPECTRA)
    corrupted_path = Path("b/obj/obj_spectraldata.npz")
    corrupted_path.write_bytes(corrupted_path.read_bytes()[:900])
    assert run_command("reconstruct a/obj b/obj c/obj -o out --format tif --model linear") == 1
    assert list_outputs() == ["obj_3_deepem.tif", "obj_deepem.tif"]
    (line,) = capsys.readouterr().err.splitlines()
    assert "obj_spectraldata.npz" in line


def test_allocation_failure_affects_one_input(capsys, monkeypatch):
    original_reconstruct = reconstruction.reconstruct

    def reconstruct_or_exhaust_memory(scan, *arguments, **options):
        if scan.source == "large.npy":
            torch.empty(2**60, dtype=torch.uint8)
        return original_reconstruct(scan, *arguments, **options)

    monkeypatch.setattr(reconstruction, "reconstruct", reconstruct_or_exhaust_memory)
    np.save("large.npy", SPECTRA[:, 0])
    assert run_command(f"reconstruct large.npy counts.npy {RAW_OPTIONS} -o out") == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "large.npy: out of memory" in line
    assert list_outputs() == ["counts_deepem.npz"]


@pytest.mark.skipif(os.name != "posix", reason="requires file names that are arbitrary bytes")
def test_undecodable_name_is_reconstructed_and_overlong_name_fails_alone(capsys):
    name = os.fsdecode(b"\xe9chantillon.npy")
    np.save(name, SPECTRA[:, 0])
    assert run_command(f"reconstruct {'x' * 300} {name} {RAW_OPTIONS} --format hdr -o out") == 1
    assert len(capsys.readouterr().err.splitlines()) == 1
    assert b"xe9chantillon" in next(Path("out").glob("*.hdr")).read_bytes()


def test_overwrite_leaves_no_stale_std_or_report():
    assert (
        run_command(f"reconstruct counts.npy {RAW_OPTIONS} -o out/a.tif --uncertainty --report")
        == 0
    )
    assert list_outputs() == ["a.tif", "a_report.png", "a_std.tif"]
    assert run_command(f"reconstruct counts.npy {RAW_OPTIONS} -o out/a.tif --overwrite") == 0
    assert list_outputs() == ["a.tif"]


@pytest.mark.parametrize(
    "command",
    [
        "reconstruct obj -o obj/obj_spectraldata.npz",
        "reconstruct obj -o obj/obj_had_reco.npz",
        "reconstruct obj -o link/obj_had_reco.npz",
        "reconstruct obj -o obj/photo.tif",
        "reconstruct obj/obj -o obj/obj_spectraldata.npz",
        "reconstruct obj/obj_metadata.json -o obj/obj_spectraldata.npz",
        "reconstruct obj --calibration detector.npz -o detector.npz",
        "calibrate obj -o obj/obj_spectraldata.npz",
        "simulate detector.npz -o detector.npz",
    ],
)
def test_overwrite_never_replaces_an_input(capsys, command):
    write_spas(Path("obj"), SPECTRA)
    Path("obj/photo_std.tif").write_text("original")
    Path("link").symlink_to("obj")
    em.save_detector(em.Detector(), "detector.npz")
    files_before = read_all_files()
    assert run_command(f"{command} --overwrite") == 1
    assert "never replaced" in capsys.readouterr().err
    assert read_all_files() == files_before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("nowhere", "no file or scan"),
        (f"empty.npy {RAW_OPTIONS}", "is empty"),
        ("counts.npy", "--order"),
        ("counts.npy --size 16 --order spiral", "'spiral'"),
        ("counts.npy --size 16 --order missing.txt", "missing.txt"),
        (f"counts.npy {RAW_OPTIONS} -o existing.npz", "existing.npz exists"),
        (f"counts.npy {RAW_OPTIONS} -o image.xyz", "'.xyz'"),
        (f"counts.npy {RAW_OPTIONS} --grid 4096", "4096"),
        (f"counts.npy {RAW_OPTIONS} --device abacus", "abacus"),
        (f"counts.npy empty.npy {RAW_OPTIONS} -o image.tif", "output directory"),
    ],
)
def test_failure_is_one_line_and_changes_no_file(capsys, arguments, message):
    Path("empty.npy").touch()
    Path("existing.npz").write_text("original")
    files_before = read_all_files()
    assert run_command(f"reconstruct {arguments}") == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert read_all_files() == files_before
