import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import spyrit_deepem as em
from spyrit_deepem import pipeline
from spyrit_deepem.cli import main

WAVELENGTHS = np.linspace(500, 570, 8)
LABELS = np.kron([[0, 1], [2, 5]], np.ones((8, 8))).astype(np.uint8)
COMMAND = "reconstruct scan.npz --model linear -o out.npz"


@pytest.fixture(autouse=True)
def write_scans(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cube, _ = em.scenes.spectral_cube(8, 16)
    for name, scene in {"scan": cube + 0.1, "white": 0 * cube + 1, "dark": 0 * cube + 0.1}.items():
        scan = em.simulate(scene, em.HadamardPatterns(16, 64), 100, wavelengths=WAVELENGTHS)
        em.save_scan(scan, f"{name}.npz")


def run_command(command):
    return main(command.split())


@pytest.mark.parametrize("file_name", ["labels.png", "labels.tif", "labels.csv", "labels.npy"])
def test_table_holds_the_reflectance_of_each_label(file_name):
    palette_picture = Image.fromarray(LABELS)
    palette_picture.putpalette([0, 0, 0, 255, 0, 0, 0, 130, 0] + [9] * 9)
    palette_picture.save("labels.png")
    Image.fromarray(LABELS.astype(np.float32)).save("labels.tif")
    np.savetxt("labels.csv", LABELS, "%d", ",")
    np.save("labels.npy", LABELS)
    assert run_command(f"{COMMAND} --white white.npz --dark dark.npz --regions {file_name}") == 0
    references = {name: em.read(f"{name}.npz") for name in ("white", "dark")}
    means = em.reconstruct(em.read("scan.npz"), "linear", **references).measure_regions(LABELS)
    table = np.genfromtxt("out_regions.csv", delimiter=",", names=True)
    assert table["region"][:3].tolist() == [1, 2, 5]
    assert np.allclose([table["mean"], table["std"]], [means.mean.flat, means.std.flat], rtol=1e-3)


def test_endmembers_are_interpolated_and_a_kernel_is_read(capsys):
    Path("dyes.csv").write_text("nm,rising,flat\n600,1,1\n500,0,1\n")
    np.save("kernel.npy", np.eye(3))
    assert run_command(f"{COMMAND} --endmembers dyes.csv --psf kernel.npy") == 0
    spectra = [(WAVELENGTHS - 500) / 100, np.ones(8)]
    expected = em.reconstruct(em.read("scan.npz"), "linear", endmembers=spectra, psf=np.eye(3))
    assert np.allclose(np.load("out.npz")["image"], expected.image, atol=1e-2)
    Path("dyes.csv").write_text("rising,flat\n0,1\n1,1\n")
    assert run_command(f"{COMMAND} --endmembers dyes.csv --psf 1.5 --overwrite") == 1
    assert "first column of dyes.csv spans 0..1" in capsys.readouterr().err


def test_reference_scans_and_tables_are_not_replaced(capsys):
    assert run_command("reconstruct scan.npz --white white.npz -o white.npz --overwrite") == 1
    assert "is an input" in capsys.readouterr().err
    np.savetxt("out_regions.csv", LABELS, "%d", ",")
    assert run_command(f"{COMMAND} --regions out_regions.csv --overwrite") == 1
    assert "is an input" in capsys.readouterr().err


def test_inconsistent_scan_is_written_with_a_warning_and_status_3(monkeypatch, capsys):
    diagnostics = (em.Diagnostic("inconsistent", "unexplained readings; z-score", False, 9),)
    calibrate = pipeline.calibrate
    monkeypatch.setattr(
        pipeline, "calibrate", lambda *args: replace(calibrate(*args), diagnostics=diagnostics)
    )
    with pytest.warns(UserWarning, match="unreliable; suspected: unexplained readings"):
        em.reconstruct(em.read("scan.npz"), "linear")
    with warnings.catch_warnings(action="default"):
        assert run_command(COMMAND) == 3
        assert run_command("reconstruct scan.npz absent.npz --model linear -o results") == 1
    assert "warning: scan.npz: the image is unreliable" in capsys.readouterr().err
    assert Path("out.npz").exists()


def test_plan_prints_the_best_count_and_writes_the_plot(capsys):
    assert run_command("plan scan.npz --time-ratio 0.01 -o plan.png") == 0
    expected_count = em.plan_scan(em.read("scan.npz"), 0.01).count
    assert f"best: --count {expected_count}\n" in capsys.readouterr().out
    assert Image.open("plan.png").format == "PNG"
    assert run_command("plan scan.npz -o scan.npz --overwrite") == 1


def test_means_are_printed_for_a_single_image_only(capsys):
    np.save("labels.npy", LABELS)
    assert run_command(f"{COMMAND} --regions labels.npy") == 0
    assert "  region" not in capsys.readouterr().out
    em.save_scan(em.simulate(LABELS / 5, em.HadamardPatterns(16), 100), "image.npz")
    assert run_command("reconstruct image.npz --model linear --regions labels.npy") == 0
    means = em.reconstruct(em.read("image.npz"), "linear").measure_regions(LABELS)
    lines = capsys.readouterr().out.splitlines()
    assert [line.strip() for line in lines[1:4]] == str(means).splitlines()
