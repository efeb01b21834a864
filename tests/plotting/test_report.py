from dataclasses import replace

import numpy as np
import pytest
import torch
from matplotlib import pyplot
from oracles import build_pattern_matrix, compute_relative_error
from PIL import Image

import spyrit_deepem as em
from spyrit_deepem.cli.scans import describe_scan


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


def draw_panels(result):
    return {axes.get_label(): axes for axes in result.plot().axes}


def get_findings_text(panels):
    return "\n".join(text.get_text() for text in panels["findings"].texts)


def test_single_image_report_has_data_in_every_panel(photos, patterns):
    scan = em.simulate(photos[0], patterns, 100)
    result = em.reconstruct(scan, "linear")
    panels = draw_panels(result)
    assert len(panels) == 10
    assert all(axes.has_data() or axes.texts for axes in panels.values())
    counts = torch.as_tensor(scan.counts).double()
    differences = counts[0::2] - counts[1::2]
    expected_plain = (differences @ build_pattern_matrix(patterns) / 1024).view(32, 32)
    assert compute_relative_error(panels["plain"].images[0].get_array(), expected_plain) < 0.01
    assert np.array_equal(panels["image"].images[0].get_array(), result.image)
    assert np.allclose(panels["sums"].lines[0].get_ydata(), counts[0::2] + counts[1::2])
    measured_rms, expected_rms = (line.get_ydata() for line in panels["energy"].lines[1:3])
    assert 0.5 < np.nanmedian(measured_rms / expected_rms) < 2
    assert "No fault" in get_findings_text(panels)
    assert "trend in the sums" in get_findings_text(panels)


@pytest.mark.filterwarnings("ignore:1 of 40 pairs")
def test_plain_inverse_of_a_matrix_is_the_least_squares_solution(photos):
    matrix = torch.randint(2, (40, 64)).double()
    patterns = em.MatrixPatterns(matrix, (8, 8))
    counts = em.simulate(photos[0, ::4, ::4], patterns, 1000).counts
    counts[6] = np.nan
    result = em.reconstruct(em.Acquisition(counts, patterns, detector=em.Detector()), "linear")
    differences = counts[0::2] - counts[1::2]
    is_present = np.isfinite(differences)
    expected = np.linalg.pinv(matrix.numpy()[is_present]) @ differences[is_present]
    actual = draw_panels(result)["plain"].images[0].get_array().ravel()
    assert compute_relative_error(actual, expected) < 1e-2


def test_diagnostics_are_listed_and_marked_in_the_affected_image(photos, patterns):
    result = em.reconstruct(em.simulate(photos[:3], patterns), "linear")
    diagnostic = em.Diagnostic("outliers", "outliers $excluded; z-score", True, 41, (7, 90), (2,))
    panels = draw_panels(replace(result, diagnostics=(diagnostic,)))
    assert str(diagnostic) in get_findings_text(panels)
    assert np.array_equal(panels["image"].images[0].get_array(), result.image[2])
    (markers,) = (line for line in panels["readings"].lines if line.get_label() == "outliers")
    assert list(markers.get_xdata()) == [7, 90]


def test_scrambled_image_is_reported_as_a_wrong_order():
    counts = em.simulate(em.samples.photograph("coffee", 32), em.HadamardPatterns(32), 100).counts
    scan = em.Acquisition(counts, em.HadamardPatterns(32, order="zigzag"))
    text = get_findings_text(draw_panels(em.reconstruct(scan, "linear")))
    assert "suspected: wrong pattern order; order 'variance'" in text
    assert "No fault" not in text


def test_cube_report_is_saved_with_spectra(tmp_path):
    cube, wavelengths = em.scenes.spectral_cube(6, 16)
    scan = em.simulate(cube.expand(2, -1, -1, -1), em.HadamardPatterns(16), wavelengths=wavelengths)
    scan.source = r"$\unknown$"
    result = em.reconstruct(scan, "linear", uncertainty=True, size=32)
    assert np.array_equal(draw_panels(result)["spectra"].lines[0].get_xdata(), wavelengths)
    result.save_report(tmp_path / "report.png")
    assert Image.open(tmp_path / "report.png").width > 1000
    with pytest.raises(FileExistsError):
        result.save_report(tmp_path / "report.png")


@pytest.mark.parametrize("brightness", [0, 1])
def test_flat_noiseless_scan_is_drawn(brightness):
    scan = em.simulate(torch.full((8, 8), brightness), em.HadamardPatterns(8), float("inf"))
    panels = draw_panels(em.reconstruct(scan, "linear"))
    assert np.allclose(panels["plain"].images[0].get_array(), brightness, atol=1e-4)


def test_fourier_scan_has_one_description(photos):
    scan = em.simulate(photos[0], em.FourierPatterns(32, 60, 3), 100)
    title = em.reconstruct(scan, "linear").plot().get_suptitle()
    for text in (title, str(scan), describe_scan(scan)):
        assert "60 frequencies × 3 phases" in text
        assert "pairs" not in text


@pytest.mark.parametrize("upside_down", [False, True])
def test_pixel_axes_show_the_indices_of_the_stored_image(photos, patterns, upside_down):
    scan = em.simulate(photos[0], patterns, 100)
    scan.upside_down = upside_down
    result = em.reconstruct(scan, "linear")
    panels = {axes.get_label(): axes for axes in result.plot(np.eye(32)).axes}
    assert np.array_equal(panels["image"].images[0].get_array(), result.image)
    for axes in (panels[name] for name in ("plain", "image", "error", "masks")):
        assert {0, 10, 20, 30} <= set(axes.get_xticks()) & set(axes.get_yticks())
        assert (axes.xaxis_inverted(), axes.yaxis_inverted()) == (upside_down, not upside_down)
