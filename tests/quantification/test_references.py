import numpy as np
import pytest
import torch
from matplotlib import pyplot
from oracles import compute_relative_error

import spyrit_deepem as em
from spyrit_deepem.acquisition.measurements import Measurements
from spyrit_deepem.quantification.transforms import unmix_channels

PATTERNS = em.HadamardPatterns(16)
ROWS, COLUMNS = np.mgrid[:16, :16]
PATCH = (abs(ROWS - 5) < 3) & (abs(COLUMNS - 6) < 3)
ILLUMINATION = 1 - ((ROWS - 8) ** 2 + (COLUMNS - 8) ** 2) / 400
WAVELENGTHS = np.linspace(500, 600, 12)
SPECTRA = np.exp(-0.5 * ((WAVELENGTHS - np.array([[535], [565]])) / 20) ** 2)
ABUNDANCES = np.stack([0.12 * PATCH, 0.8 * ILLUMINATION])
CUBE = np.tensordot(SPECTRA.T, ABUNDANCES, 1)


def simulate_copies(scene, seed, count=300, alpha=50):
    return em.simulate(np.repeat(scene[None], count, 0), PATTERNS, alpha, seed=seed)


def simulate_cube(cube, seed=0, alpha=200):
    return em.simulate(cube, PATTERNS, alpha, wavelengths=WAVELENGTHS, seed=seed)


def test_reflectance_and_its_error_include_the_white_and_the_dark_scan():
    stray_light = 1 + COLUMNS / 16
    result = em.reconstruct(
        simulate_copies(np.where(PATCH, 0.9, 0.4) * ILLUMINATION + stray_light, 0),
        "linear",
        white=simulate_copies(ILLUMINATION + stray_light, 1),
        dark=simulate_copies(stray_light, 2),
    )
    means = result.measure_regions(PATCH)
    assert means.mean.mean() == pytest.approx(0.9, abs=0.015)
    assert means.std.mean() == pytest.approx(means.mean.std(), rel=0.12)
    assert np.median(result.image[:, 12:]) == pytest.approx(0.4, abs=0.02)


def test_one_white_scan_divides_every_image_and_adds_its_error(tmp_path):
    scan = simulate_copies(0.5 * ILLUMINATION, 0, count=2)
    white = em.simulate(ILLUMINATION, PATTERNS, 50, seed=1)
    light, reference, result = (
        em.reconstruct(item, "linear", uncertainty=True, **options)
        for item, options in [(scan, {}), (white, {}), (scan, {"white": white})]
    )
    ratio = light.image / reference.image
    assert np.allclose(result.image, ratio)
    assert np.allclose(result.std, np.hypot(light.std, ratio * reference.std) / reference.image)
    assert np.array_equal(result.residual(), light.residual())
    result.save(tmp_path / "result.npz")
    assert np.load(tmp_path / "result.npz")["units"] == "reflectance"


def test_unlit_channel_has_no_reflectance():
    lamp = np.ones((12, 1, 1)) * ILLUMINATION
    lamp[0] = 0
    result = em.reconstruct(simulate_cube(lamp / 2), "linear", white=simulate_cube(lamp, 1))
    assert np.isnan(result.image).any((1, 2)).tolist() == [True] + [False] * 11
    assert np.isnan(result.measure_regions(PATCH).mean[:, 0]).tolist() == [True] + [False] * 11


def test_faint_abundance_inside_another_is_unbiased():
    scan = simulate_cube(np.repeat(CUBE[None], 40, 0), alpha=20)
    result = em.reconstruct(scan, "linear", endmembers=SPECTRA)
    assert result.image.shape == (40, 2, 16, 16)
    assert result.wavelengths is None
    means = result.measure_regions(PATCH)
    scores = (means.mean[..., 0] - 20 * ABUNDANCES[:, PATCH].mean(1)) / means.std[..., 0]
    assert np.abs(scores.mean(0)).max() < 0.5
    assert 0.75 < scores.std() < 1.2
    assert 0.8 < result.residual().std() < 1.1
    panels = {axes.get_label(): axes for axes in result.plot(PATCH).axes}
    assert panels["regions"].get_xlabel() == "endmember"
    pyplot.close("all")


def test_abundances_of_reflectances_do_not_depend_on_the_illumination():
    lamp = np.linspace(0.2, 1, 12)[:, None, None] * ILLUMINATION
    result = em.reconstruct(
        simulate_cube(lamp * CUBE, alpha=1e6),
        "linear",
        white=simulate_cube(lamp, 1, alpha=1e6),
        endmembers=SPECTRA,
    )
    assert np.abs(result.image - ABUNDANCES).max() < 0.01


def test_unmixing_uses_the_present_channels_of_each_pattern():
    coefficients = torch.randn(2, 5)
    spectra = torch.from_numpy(SPECTRA)
    variance = torch.ones(12, 5)
    variance[3:6, 1] = torch.inf
    variance[1:, 2] = torch.inf
    values = (spectra.T.float() @ coefficients).where(variance.isfinite(), 0)
    unmixed = unmix_channels(Measurements(values, variance, torch.zeros(12, 1)), spectra)
    assert compute_relative_error(unmixed.values[:, :2], coefficients[:, :2]) < 1e-5
    present_spectra = np.delete(SPECTRA, [3, 4, 5], 1)
    expected_variance = np.linalg.inv(present_spectra @ present_spectra.T).diagonal()
    assert np.allclose(unmixed.variance[:, 1], expected_variance)
    assert unmixed.variance[:, 2].isinf().all()


def test_noise_that_the_channels_share_does_not_average_out():
    noise = torch.randn(1, 500).expand(12, -1)
    channels = Measurements(noise, torch.ones(12, 1), torch.zeros(12, 1), noise_sample=noise)
    assert unmix_channels(channels, torch.ones(1, 12).double()).variance.item() == pytest.approx(1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"endmembers": SPECTRA.T}, r"shape \(12, 2\); expected \(K, 12\)"),
        ({"endmembers": SPECTRA[[0, 0]]}, "linearly dependent: rank 1"),
        ({"white": em.Acquisition(np.ones((12, 8)), em.HadamardPatterns(16, 4))}, "white has Had"),
        ({"dark": em.Acquisition(np.ones(512), PATTERNS)}, r"dark has the batch shape \(\)"),
        ({"white": em.Acquisition(np.ones((12, 512)), PATTERNS, WAVELENGTHS + 2)}, "by 2"),
    ],
)
def test_arguments_that_do_not_match_the_scan_raise(options, message):
    with pytest.raises(ValueError, match=message):
        em.reconstruct(simulate_cube(CUBE), "linear", **options)
