import csv
from dataclasses import replace

import numpy as np
import pytest
import torch
from matplotlib import pyplot
from oracles import build_pattern_matrix, compute_relative_error
from scipy import ndimage

import spyrit_deepem as em
from spyrit_deepem import pipeline

ROWS, COLUMNS = np.mgrid[:16, :16]
DISKS = np.array(
    [
        (ROWS - row) ** 2 + (COLUMNS - column) ** 2 <= radius**2
        for row, column, radius in [(4, 4, 1.5), (5, 6, 3), (11, 10, 2), (12, 3, 1.5), (3, 12, 2)]
    ]
)
WEIGHTS = (DISKS / DISKS.sum((1, 2), keepdims=True)).reshape(len(DISKS), -1)
HADAMARD = em.HadamardPatterns(16, 64)


@pytest.fixture(scope="module")
def scenes():
    return em.samples.photographs(48, 16, "train").numpy()


@pytest.fixture(scope="module")
def result(scenes):
    return em.reconstruct(em.simulate(scenes[:2], HADAMARD), "fast")


def compute_scores(means, expected):
    return (means.mean - expected) / means.std


def test_means_are_those_of_the_data_consistent_image(result):
    matrix = build_pattern_matrix(HADAMARD).numpy()
    images = result.image.reshape(2, -1)
    residual = result.fit.channels.values.numpy() - images @ matrix.T
    expected = (images + residual @ np.linalg.pinv(matrix).T) @ WEIGHTS.T
    assert compute_relative_error(result.measure_regions(DISKS).mean, expected) < 1e-5


def test_covariance_of_a_complete_scan_is_that_of_its_noise(scenes):
    result = em.reconstruct(em.simulate(scenes[:2], em.HadamardPatterns(16)), "fast")
    expected = result.noise_std[:, None, None] ** 2 / 256 * (WEIGHTS @ WEIGHTS.T)
    assert compute_relative_error(result.measure_regions(DISKS).covariance, expected) < 0.01


def test_faint_disk_keeps_its_contrast():
    scenes = np.repeat(0.1 + 0.1 * DISKS[None, 1], 200, 0)
    result = em.reconstruct(em.simulate(scenes, em.HadamardPatterns(16), 2), "linear")
    assert result.image[:, DISKS[1]].mean() / 2 < 0.18
    assert result.measure_regions(DISKS[1]).mean.mean() / 2 == pytest.approx(0.2, abs=0.01)


@pytest.mark.parametrize("blur", [0, 1.5])
def test_region_that_traces_an_object_is_unbiased_in_a_partial_scan(blur):
    scene = 0.1 + ndimage.gaussian_filter(1.0 * DISKS[1], blur)
    means = em.reconstruct(em.simulate(scene, HADAMARD, 1e4), "linear").measure_regions(DISKS[1])
    assert means.mean[0] / 1e4 == pytest.approx(scene[DISKS[1]].mean(), rel=0.02)
    assert (means.std[0] / 1e4 > 0.03) == (blur == 0)


@pytest.mark.parametrize("alpha", [5, 5000])
@pytest.mark.parametrize(
    "build_patterns",
    [
        lambda: HADAMARD,
        lambda: em.FourierPatterns(16, 32),
        lambda: em.LinePatterns(em.HadamardPatterns((1, 16), 8), 16),
        lambda: em.MatrixPatterns(torch.randint(2, (128, 256)), (16, 16)),
    ],
    ids=["hadamard", "fourier", "line", "matrix"],
)
def test_errors_have_the_stated_size(scenes, build_patterns, alpha):
    scan = em.simulate(scenes, build_patterns(), alpha)
    scan.detector = em.Detector()
    means = em.reconstruct(scan, "linear").measure_regions(DISKS)
    scores = compute_scores(means, alpha * scenes.reshape(48, -1) @ WEIGHTS.T)
    assert 0.7 < np.sqrt(np.mean(scores**2)) < 1.3


def test_error_is_larger_where_the_scene_has_detail():
    scene = np.full((16, 16), 0.5)
    scene[:8, :8] = np.random.default_rng(0).random((8, 8))
    result = em.reconstruct(em.simulate(scene, HADAMARD, 1e5), "linear")
    means = result.measure_regions([DISKS[0], DISKS[0, ::-1, ::-1]])
    assert means.std[0] > 1.5 * means.std[1]


@pytest.mark.filterwarnings("ignore:.*(missing reading|no usable measurement)")
def test_missing_readings_widen_the_errors_of_their_image_only(scenes):
    scan = em.simulate(scenes[[0, 0, 0]], em.HadamardPatterns(16), 1000)
    scan.counts[1, 20:40] = np.nan
    scan.counts[2] = np.nan
    means = em.reconstruct(scan, "linear").measure_regions(DISKS)
    assert (means.std[1] > 1.5 * means.std[0]).all()
    assert np.abs(compute_scores(means, 1000 * WEIGHTS @ scenes[0].ravel())[:2]).max() < 4
    assert np.isnan(means.mean[2]).all()
    assert np.isnan(means.std[2]).all()


def test_down_weighted_measurement_counts_as_missing(result):
    def measure_with_variance(value):
        variance = result.fit.channels.variance.expand(2, 64).clone()
        variance[:, 30] = value
        measurements = replace(
            result.fit.channels, variance=variance, amplitude=torch.full((2, 1), 100)
        )
        sample = replace(result.fit.sample, measurements=measurements)
        return replace(result, fit=replace(result.fit, sample=sample)).measure_regions(DISKS)

    assert np.allclose(measure_with_variance(1e7).std, measure_with_variance(np.inf).std, rtol=0.1)


def test_finer_grid_has_the_same_flux(scenes):
    scan = em.simulate(scenes[0], em.HadamardPatterns(16))
    coarse = em.reconstruct(scan, "linear").measure_regions(DISKS)
    fine = em.reconstruct(scan, "linear", size=32).measure_regions(DISKS.repeat(2, 1).repeat(2, 2))
    assert np.allclose([4 * fine.mean, 4 * fine.std], [coarse.mean, coarse.std], rtol=1e-3)


def test_masks_weights_and_labels_give_the_same_means(result):
    expected = result.measure_regions(DISKS[2:4]).mean
    labeled = result.measure_regions(7.0 * DISKS[2] + 200 * DISKS[3])
    assert labeled.labels.tolist() == [7, 200]
    assert np.allclose(labeled.mean, expected)
    assert np.allclose(result.measure_regions(0.5 * DISKS[2]).mean, expected[:, :1])
    assert np.allclose(result.measure_regions(torch.from_numpy(DISKS[3])).mean, expected[:, 1:])


@pytest.mark.parametrize(
    ("regions", "message"),
    [
        (np.ones((8, 8)), r"shape \(8, 8\); expected \(16, 16\)"),
        (-np.eye(16), "non-negative, got -1"),
        (np.full((16, 16), np.nan), "got nan"),
        (np.zeros((16, 16)), "selects no pixel"),
        (np.stack([DISKS[0], DISKS[0] & False]), "region 1 is zero"),
    ],
)
def test_invalid_regions_raise(result, regions, message):
    with pytest.raises(ValueError, match=message):
        result.measure_regions(regions)


def test_table_has_one_row_per_frame_wavelength_and_region(scenes, tmp_path):
    video = scenes[:6].reshape(2, 3, 16, 16)
    scan = em.simulate(video, HADAMARD, wavelengths=[500, 510.5, 520], frames=True)
    result = em.reconstruct(scan, "linear")
    means = result.measure_regions(DISKS[:4])
    means.save(tmp_path / "means.csv")
    with pytest.raises(FileExistsError):
        means.save(tmp_path / "means.csv")
    header, *rows = csv.reader((tmp_path / "means.csv").read_text().splitlines())
    assert header == ["frame", "wavelength_nm", "region", "mean", "std"]
    assert len(rows) == 24
    expected = [1, 510.5, 2, means.mean[1, 1, 2], means.std[1, 1, 2]]
    assert np.allclose(np.array(rows[18], float), expected, rtol=1e-3)
    last_frame = replace(result, fit=result.fit.select_last_frame(2))
    assert np.array_equal(last_frame.residual(), result.residual()[3:])


def test_report_draws_the_spectra_and_nothing_calibrates_twice(monkeypatch):
    calls = []
    calibrate = pipeline.calibrate
    monkeypatch.setattr(pipeline, "calibrate", lambda *args: calls.append(1) or calibrate(*args))
    cube, wavelengths = em.scenes.spectral_cube(8, 16)
    result = em.reconstruct(em.simulate(cube, HADAMARD, wavelengths=wavelengths), "linear")
    means = result.measure_regions(DISKS)
    (axes,) = (axes for axes in result.plot(DISKS).axes if axes.get_label() == "regions")
    assert np.array_equal(axes.lines[1].get_xydata().T, [wavelengths, means.mean[:, 1]])
    band = axes.collections[1].get_paths()[0].vertices[:, 1]
    assert band.max() == pytest.approx((means.mean + means.std)[:, 1].max())
    assert len(calls) == 1
    pyplot.close("all")


def test_printed_means_keep_their_digits_at_any_magnitude():
    mean, std = np.array([7.395e-4, 123456.0]), np.array([4e-7, 250])
    means = em.RegionMeans(mean, np.diag(std**2), np.array([1, 5]), np.ones((2, 1, 1)), {})
    assert str(means) == "region 1: 0.0007395 ± 4e-07\nregion 5: 123456 ± 250"
    scales = np.array([[2], [np.nan], [1]])
    cube = replace(means, mean=scales * mean, covariance=scales[..., None] ** 2 * means.covariance)
    expected = "region 5: mean 123456 to 246912, standard error 250 to 500, in 3 images"
    assert str(cube).splitlines()[1] == expected
