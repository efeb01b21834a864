import numpy as np
import pytest

import spyrit_deepem as em
from spyrit_deepem.benchmarks.config import BenchmarkConfig
from spyrit_deepem.benchmarks.suites.real_scans import run_suite

IMAGE = em.samples.photograph("camera", 32).numpy()


@pytest.fixture
def config(tmp_path):
    directory = tmp_path / "scans"
    directory.mkdir()
    return BenchmarkConfig(tmp_path, models=["linear"], quick=True, data_directory=directory)


def test_complete_scans_are_scored_on_withheld_patterns_and_other_files_are_listed(config):
    patterns = em.HadamardPatterns(32, order="zigzag")
    counts = em.simulate(IMAGE, patterns, 1000).counts
    np.save(config.data_directory / "raw.npy", counts)
    em.save_scan(em.Acquisition(counts, patterns), config.data_directory / "saved.npz")
    partial_scan = em.simulate(IMAGE, em.HadamardPatterns(32, 100))
    em.save_scan(partial_scan, config.data_directory / "partial.npz")

    scores, skipped = run_suite(config)

    is_kept = np.isin(patterns.indices, em.HadamardPatterns(32, 256).indices)
    kept_patterns = em.HadamardPatterns(32, order=patterns.indices[is_kept])
    pairs = counts.reshape(-1, 2).astype(float)
    image = em.reconstruct(em.Acquisition(pairs[is_kept].ravel(), kept_patterns), "linear").image
    values = pairs[~is_kept] @ [1, -1]
    predictions = patterns.build_pattern_images().flatten(1).numpy()[~is_kept] @ image.ravel()
    expected = 10 * np.log10(np.sum(values**2) / np.sum((values - predictions) ** 2))
    assert [row["scan"] for row in scores.rows] == ["raw.npy", "saved.npz"]
    assert [row["linear"] for row in scores.rows] == pytest.approx([expected] * 2, abs=1e-3)
    assert [row["file"] for row in skipped.rows] == ["partial.npz"]
    assert (config.output_directory / "real-scans-25.png").exists()


def test_scan_is_scored_against_its_reference_in_any_units(config):
    scan = em.simulate(IMAGE, em.FourierPatterns(32, 100), 10)
    em.save_scan(scan, config.data_directory / "fourier.npz")
    reference = 7 * IMAGE - 3
    reference[:4] = np.nan
    np.save(config.data_directory / "fourier_reference.npy", reference)

    (row,) = next(run_suite(config)).rows

    estimate, truth = em.reconstruct(scan, "linear").image[4:].ravel(), IMAGE[4:].ravel()
    errors = np.polyval(np.polyfit(estimate, truth, 1), estimate) - truth
    expected_psnr = 10 * np.log10(np.ptp(truth) ** 2 / np.mean(errors**2))
    correlation = np.corrcoef(estimate, truth)[0, 1]
    actual = [float(cell) for cell in row["linear"].split(" / ")]
    assert actual == pytest.approx([expected_psnr, correlation], abs=0.006)


def test_directory_without_scans_raises(config):
    with pytest.raises(ValueError, match="contains no complete Hadamard scan"):
        list(run_suite(config))
