"""Every suite runs once in quick mode, through the command line."""

import re
import sys

import numpy as np
import pytest

import spyrit_deepem as em
from spyrit_deepem.benchmarks.instrument import write_spas
from spyrit_deepem.cli import main

DURATION = re.compile(r"[\d.]+ (µs|ms|s)")


@pytest.fixture(autouse=True)
def run_jobs_in_this_process(monkeypatch):
    """Starting Python takes seconds per row; test_timing.py covers the subprocess."""
    for module in ("commands", "suites.training"):
        target = f"spyrit_deepem.benchmarks.{module}.run_in_subprocess"
        monkeypatch.setattr(target, lambda job: job() | {"peak memory": "1 GiB"})
    monkeypatch.setattr(sys, "argv", [])


def parse_tables(markdown):
    """Return each table as a list of rows, and each row as a dict by column header."""
    tables = []
    for block in markdown.split("\n\n"):
        if block.startswith("|"):
            header, _, *rows = (line[2:-2].split(" | ") for line in block.splitlines())
            tables.append([dict(zip(header, row, strict=True)) for row in rows])
    return tables


def run_suite(name, output_directory, *options):
    arguments = ["benchmark", name, "--quick", "--models", "fast", "-o", output_directory, *options]
    assert main([str(argument) for argument in arguments]) == 0
    return parse_tables((output_directory / f"{name}.md").read_text("utf-8"))


def index_column(table, key_column, value_column):
    return {row[key_column]: row[value_column] for row in table}


def parse_first_number(cell):
    return float(cell.split()[0].rstrip("%×").replace(",", ""))


def test_quality_matches_an_independent_reconstruction(tmp_path):
    solver_table, model_table = run_suite("quality", tmp_path)

    solvers = index_column(solver_table, "method", "α=5")
    assert parse_first_number(solvers["exact"]) > parse_first_number(solvers["diagonal"])
    assert solvers["exact"].endswith("(21.73)")
    images = em.samples.photographs(3, 64).numpy()
    scan = em.simulate(images, em.HadamardPatterns(64, 1024), 10)
    estimates = em.reconstruct(scan, "fast").image
    squared_errors = np.square(estimates / 10 - images).mean((1, 2))
    expected = -10 * np.log10(squared_errors).mean()
    actual = parse_first_number(index_column(model_table, "model", "α=10")["fast"])
    assert actual == pytest.approx(expected, abs=0.006)


def test_grid_reports_the_lowest_gain_of_each_size(tmp_path):
    (table,) = run_suite("grid", tmp_path, "--sides", 32)

    (row,) = table
    assert row["side"] == "32"
    assert parse_first_number(row["lowest, typical"]) > 0
    assert parse_first_number(row["lowest of all"]) <= parse_first_number(row["lowest, typical"])


def test_cube_gains_from_joint_reconstruction(tmp_path, device):
    joint_table, line_table, calibration_table = run_suite("cube", tmp_path, "--device", device)

    for row in joint_table:
        assert float(row["joint"]) > float(row["separate"])
    assert 70 < parse_first_number(line_table[0]["joint"]) < 110
    expected = float(calibration_table[0]["true calibration"])
    assert float(calibration_table[0]["self-calibrated"]) == pytest.approx(expected, abs=0.5)


def test_speed_times_each_task_and_scores_the_peers(tmp_path, device, monkeypatch):
    # An export takes ten seconds, so this is an installation without the onnx extra.
    monkeypatch.setattr("spyrit_deepem.benchmarks.suites.speed_ups.find_spec", lambda name: None)
    np.savez(tmp_path / "scene.npz", cube=em.scenes.spectral_cube(5, 16)[0])
    np.savez(tmp_path / "other.npz", images=np.ones((2, 16, 16)))

    speed_table, cost_table, command_table, quality_table = run_suite(
        "speed", tmp_path, "--device", device, "--data", tmp_path
    )

    assert all(DURATION.fullmatch(row["time"]) for row in speed_table + cost_table)
    cube_names = [row["task"].split()[-1] for row in speed_table if "cube" in row["task"]]
    assert cube_names == ["(generated)", "(scene.npz)"]
    assert [row["peak memory"] for row in command_table] == ["1 GiB"] * 2
    scores = index_column(quality_table, "reconstructor", "PSNR (dB)")
    assert scores["SPyRiT's DCNet with Unet, not trained"] == "–"
    pinvnet_psnr = float(scores["SPyRiT's PinvNet, no denoiser"])
    assert float(scores["deepinv's A_dagger"]) == pytest.approx(pinvnet_psnr, abs=0.1)
    assert float(scores['"fast"']) > float(scores["deepinv's FISTA with TVPrior"]) > pinvnet_psnr


def test_sweep_times_every_cell(tmp_path, device):
    feature_table, command_table = run_suite("sweep", tmp_path, "--device", device)

    cells = [row["2 × 16², α=10"] for row in feature_table]
    cells += [row["time"] for row in command_table]
    assert all(DURATION.fullmatch(cell) for cell in cells), cells


def test_training_times_every_network(tmp_path, device):
    (table,) = run_suite("training", tmp_path, "--device", device)

    assert len(table) == 7
    assert all(DURATION.fullmatch(row["time per image"]) for row in table)


def test_papers_reuses_the_networks_of_an_earlier_run(tmp_path, device):
    run_suite("papers", tmp_path, "--device", device, "--networks", "dcnet", "unet")
    (tmp_path / "papers.md").unlink()
    checkpoints = {path: path.stat().st_mtime_ns for path in tmp_path.glob("*/*.safetensors")}
    assert {path.stem for path in checkpoints} == {"dcnet", "unet-start", "unet"}

    _, taylor_table, deep_em_table = run_suite("papers", tmp_path, "--device", device)

    assert {path: path.stat().st_mtime_ns for path in checkpoints} == checkpoints
    assert taylor_table[0]["α=5"].endswith("(22.18)")
    assert "(17.82)" in index_column(deep_em_table, "method", "α=2")["deep-em"]
    assert {path.name for path in tmp_path.glob("*.png")} == {
        "taylor.png",
        "deep-em.png",
        "yeast.png",
    }
    (table,) = run_suite("peers", tmp_path, "--device", device)
    scores = index_column(table, "reconstructor", "PSNR (dB)")
    assert np.isfinite(float(scores["SPyRiT's DCNet with Unet, after step 1"]))


def test_scan_compares_the_solvers_on_one_channel(tmp_path):
    scan_directory = write_spas(tmp_path / "obj", 16, 16)

    (table,) = run_suite("scan", tmp_path, "--scan", scan_directory)

    scores = index_column(table, "method", "PSNR")
    assert float(scores["fast"]) > float(scores["pseudo-inverse"])
    assert (tmp_path / "scan.png").exists()


@pytest.mark.parametrize("name", ["faults", "spyrit-operators", "deepinv-physics"])
def test_suite_reports_no_nan(name, tmp_path):
    tables = run_suite(name, tmp_path)

    cells = [cell for table in tables for row in table for cell in row.values()]
    assert cells
    assert not [cell for cell in cells if re.search(r"\bnan\b", cell)]
