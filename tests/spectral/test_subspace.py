import math

import numpy as np
import pytest
import torch
from oracles import compute_cube_psnr, compute_relative_error

import spyrit_deepem as em
from spyrit_deepem.acquisition.measurements import Measurements
from spyrit_deepem.operators.line import LinePatterns
from spyrit_deepem.solvers.cache import get_operator_cache
from spyrit_deepem.spectral.subspace import fit_subspace

ALPHA = 10


@pytest.fixture(scope="module")
def cube():
    """Four photographs of 32×32 pixels, each with a broad spectrum of 128 channels."""
    offsets = torch.arange(128)[:, None] - torch.arange(10, 128, 36)
    spectra = 0.08 + torch.exp(-(offsets / 25).square())
    mixture = torch.einsum("cm,mhw->chw", spectra, em.samples.photographs(4, 32, "train"))
    return mixture / mixture.max()


def simulate_cube(cube, patterns, alpha=ALPHA, **options):
    return em.simulate(cube, patterns, alpha, wavelengths=500 + np.arange(len(cube)), **options)


def compute_joint_gain(scan, truth, model="linear", alpha=ALPHA):
    joint = em.reconstruct(scan, model).image / alpha
    separate = em.reconstruct(scan, model, joint=False).image / alpha
    return compute_cube_psnr(joint, truth) - compute_cube_psnr(separate, truth)


@pytest.mark.parametrize("model", ["linear", "fast"])
def test_joint_outperforms_separate_and_preserves_flux(cube, patterns, model, device):
    scan = simulate_cube(cube, patterns)
    joint = em.reconstruct(scan, model, uncertainty=True, device=device)
    separate = em.reconstruct(scan, model, joint=False)
    assert 3 <= joint.rank <= 5
    assert separate.rank == 0
    separate_psnr = compute_cube_psnr(separate.image / ALPHA, cube)
    assert compute_cube_psnr(joint.image / ALPHA, cube) > separate_psnr + 2.5
    truth = ALPHA * cube.numpy()
    assert np.allclose(joint.image.sum((1, 2)), truth.sum((1, 2)), rtol=0.02)
    low, high = joint.interval(0.9)
    assert 0.8 < np.mean((low <= truth) & (truth <= high)) < 0.98


def build_random_patterns():
    generator = torch.Generator().manual_seed(0)
    return em.MatrixPatterns(torch.randint(2, (200, 256), generator=generator), (16, 16))


@pytest.mark.parametrize(
    ("build_patterns", "alpha"),
    [
        (lambda: em.FourierPatterns(32, 128), ALPHA),
        (lambda: LinePatterns(em.HadamardPatterns((1, 32), 16, order="raster"), 32), ALPHA),
        (build_random_patterns, 100),
    ],
    ids=["fourier", "line", "matrix"],
)
def test_joint_outperforms_separate_for_other_patterns(cube, build_patterns, alpha, device):
    patterns = build_patterns()
    stride = 32 // patterns.shape[0]
    truth = cube[::2, ::stride, ::stride]
    scan = simulate_cube(truth.to(device), patterns, alpha)
    assert compute_joint_gain(scan, truth, alpha=alpha) > 2


def test_rgb_channels_gain_from_each_other(photos, patterns):
    truth = 0.85 * photos[0] + 0.15 * photos[3:6]
    assert compute_joint_gain(simulate_cube(truth, patterns), truth) > 0.3


@pytest.mark.parametrize("channel_count", [1, 2, 3, 16, 64])
@pytest.mark.parametrize("alpha", [2, 100])
@pytest.mark.parametrize("is_related", [True, False])
def test_few_or_unrelated_channels_lose_nothing(patterns, channel_count, alpha, is_related):
    if is_related:
        truth, _ = em.scenes.spectral_cube(channel_count, 32)
    else:
        truth = em.scenes.shapes(channel_count, 32)
    assert compute_joint_gain(simulate_cube(truth, patterns, alpha), truth, "fast", alpha) > -0.1


def simulate_lamp_noise(cube, patterns, lamp_std, layout="pairs", detector=None):
    lamp = 1 + lamp_std * torch.randn(patterns.reading_count)
    counts = torch.poisson(ALPHA * lamp * patterns.light(cube))
    if layout == "differences":
        counts = counts[:, 0::2] - counts[:, 1::2]
    return em.Acquisition(counts, patterns, np.arange(len(cube)), detector, layout=layout)


@pytest.mark.parametrize(("lamp_std", "min_gain"), [(0.005, 2), (0.01, 1), (0.03, 0)])
@pytest.mark.parametrize(
    ("layout", "detector"), [("pairs", None), ("pairs", em.Detector()), ("differences", None)]
)
def test_joint_is_no_worse_with_shared_noise(cube, patterns, lamp_std, min_gain, layout, detector):
    scan = simulate_lamp_noise(cube, patterns, lamp_std, layout, detector)
    assert compute_joint_gain(scan, cube) >= min_gain - 0.01


def test_components_have_the_noise_that_they_declare(cube, patterns):
    clean_values = patterns.measure(ALPHA * cube)
    flux = clean_values[:, :1]
    noise, noise_sample = (
        50 * torch.randn(clean_values.shape) + 0.01 * flux * torch.randn(patterns.count)
        for _ in range(2)
    )
    variance = 50**2 + (0.01 * flux).square()
    measurements = Measurements(
        clean_values + noise, variance, flux / patterns.pixel_count, noise_sample=noise_sample
    )
    subspace = fit_subspace(measurements, get_operator_cache(patterns))
    std = variance.sqrt()
    component_noise = torch.linalg.lstsq(subspace.spectra / std, noise / std).solution
    ratios = component_noise.var(1) / subspace.components.variance[:, 0]
    assert ((ratios > 0.6) & (ratios < 1.6)).all()


def measure_retention(cube, patterns, region, strength, joint):
    """Return the reconstructed fraction of a feature; both scans have the same noise."""
    feature = torch.zeros_like(cube)
    feature[region] = strength
    background = simulate_cube(cube, patterns)
    counts = background.counts + ALPHA * patterns.light(feature).numpy()
    scan = em.Acquisition(counts, patterns, background.wavelengths)
    image = em.reconstruct(scan, "linear", joint=joint).image
    background_image = em.reconstruct(background, "linear", joint=joint).image
    return (image - background_image)[region].mean() / (ALPHA * strength)


@pytest.mark.parametrize("width", [1, 2, 5, 16, 27, 64])
@pytest.mark.parametrize("z_score", [10, 25, 150])
def test_band_of_any_width_is_retained(cube, patterns, width, z_score):
    region = np.s_[41 : 41 + width, 9:15, 19:25]
    noise_std = (ALPHA * cube[region[0]].sum((1, 2)).mean()).sqrt().item()
    strength = z_score * noise_std / (ALPHA * 6 * 32 * math.sqrt(width))
    separate = measure_retention(cube, patterns, region, strength, joint=False)
    assert measure_retention(cube, patterns, region, strength, joint=True) > 0.9 * separate > 0.2


def build_noisy_measurements(cube, patterns, seed=0):
    values = patterns.measure(ALPHA * cube)
    noise = torch.randn(values.shape, generator=torch.Generator().manual_seed(seed))
    variance = torch.full((len(cube), 1), 2500.0)
    return Measurements.from_values(values + 50 * noise, variance, patterns)


def test_pure_noise_rarely_yields_a_band(photos, patterns):
    truth = torch.linspace(0.5, 1, 64)[:, None, None] * photos[0]
    cache = get_operator_cache(patterns)
    subspaces = [
        fit_subspace(build_noisy_measurements(truth, patterns, seed), cache) for seed in range(30)
    ]
    assert all(len(subspace.components) == 1 for subspace in subspaces)
    assert all(subspace.separate_rows is None for subspace in subspaces)
    assert sum(len(band.images) for subspace in subspaces for band in subspace.bands) < 30


def test_gradient_is_the_projection_on_the_subspace(cube, patterns):
    measurements = build_noisy_measurements(cube[::4], patterns)
    values = measurements.values.requires_grad_()
    subspace = fit_subspace(measurements, get_operator_cache(patterns))
    images = subspace.expand_images(
        patterns.pseudo_inverse(subspace.components.values), measurements
    )
    # With equal noise in all channels, this is an orthogonal projection of each column.
    spectrum = subspace.spectra[:, 0]
    (spectrum @ patterns.measure(images)[:, 7]).backward()
    assert compute_relative_error(values.grad[:, 7], spectrum) < 1e-3
    assert values.grad[:, 8:].abs().max() < 1e-3 * spectrum.abs().max()


def test_noiseless_cube_is_recovered(cube):
    scan = simulate_cube(cube, em.HadamardPatterns(32), math.inf)
    assert compute_relative_error(em.reconstruct(scan, "fast").image, cube) < 2e-3


@pytest.mark.filterwarnings(
    "ignore:.*pairs have a saturated or missing reading", "ignore:1 of 128 images"
)
def test_missing_readings_and_dead_channels_cost_little(cube, patterns):
    complete = simulate_cube(cube, patterns)
    counts = complete.counts.copy()
    counts[np.random.default_rng(0).random(counts.shape) < 0.02] = np.nan
    counts[40:70, 0:8:2] = np.nan
    counts[:, 100] = np.nan
    counts[5] = np.nan
    counts[6] = 0
    actual = em.reconstruct(em.Acquisition(counts, patterns, complete.wavelengths), "fast").image
    assert np.isnan(actual[5]).all()
    assert np.abs(actual[6]).max() < 1e-5
    expected_psnr = compute_cube_psnr(em.reconstruct(complete, "fast").image[7:] / ALPHA, cube[7:])
    assert compute_cube_psnr(actual[7:] / ALPHA, cube[7:]) > expected_psnr - 0.5


def test_cubes_in_a_batch_are_independent(cube, patterns):
    scan = simulate_cube(cube[::4], patterns)
    counts = np.stack([scan.counts[::-1], scan.counts])
    actual = em.reconstruct(em.Acquisition(counts, patterns, scan.wavelengths), "fast").image
    assert compute_relative_error(actual[1], em.reconstruct(scan, "fast").image) < 1e-4


def test_finer_grid_preserves_flux_and_gain(cube, patterns):
    scan = simulate_cube(cube[::2], patterns)
    coarse = em.reconstruct(scan, "linear")
    fine = em.reconstruct(scan, "linear", size=64)
    assert fine.rank == coarse.rank
    binned = fine.image.reshape(-1, 32, 2, 32, 2).sum((2, 4))
    assert compute_relative_error(binned, coarse.image) < 0.03


def test_neighboring_channels_refine_the_dark_level(cube, patterns):
    scan = simulate_cube(cube, patterns, detector=em.Detector(1, 700 + torch.arange(128), 17))
    true_flux = ALPHA * cube.sum((1, 2)).numpy()
    joint_flux = em.reconstruct(scan, "linear").image.sum((1, 2))
    separate_flux = em.reconstruct(scan, "linear", joint=False).image.sum((1, 2))
    assert np.std(joint_flux - true_flux) < 0.6 * np.std(separate_flux - true_flux)


def test_range_and_binning_propagate_the_noise(cube, patterns):
    detector = em.Detector(torch.linspace(0.5, 1.5, 128), 700, 10)
    scan = simulate_cube(cube, patterns, 30, detector=detector)
    declared_scan = em.Acquisition(scan.counts, patterns, scan.wavelengths, detector)
    options = {"wavelength_range": (510, 550), "binning": 8}
    estimated = em.reconstruct(scan, "linear", **options)
    declared = em.reconstruct(declared_scan, "linear", **options)
    assert estimated.wavelengths.tolist() == [513.5, 521.5, 529.5, 537.5, 545.5, 550]
    assert np.allclose(estimated.noise_std, declared.noise_std, rtol=0.15)
    expected_flux = 30 * (detector.gain[10:18, None, None] * cube[10:18]).sum()
    assert declared.image[0].sum() == pytest.approx(expected_flux.item(), rel=0.01)
    with pytest.raises(ValueError, match=r"900\.\.950.*500\.\.627"):
        em.reconstruct(scan, wavelength_range=(900, 950))
