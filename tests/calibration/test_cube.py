import numpy as np
import pytest
import torch
from faulty_scans import (
    PATTERNS,
    SPECTROMETER,
    TIMES,
    compute_psnr,
    get_diagnostics,
    get_rig,
    load_images,
    record_counts,
    run_calibration,
)

import spyrit_deepem as em

CHANNEL_COUNT = 64
#: The first quarter of the channels has no light.
SPECTRUM = torch.linspace(-10, 30, CHANNEL_COUNT).relu()


@pytest.fixture(scope="module")
def light():
    return SPECTRUM[:, None] * PATTERNS.light(load_images()[0])


def compute_error_ratio(calibration, light):
    """Return the RMS error of the measurements over the standard deviation of their noise."""
    expected = 0.766 * (light[:, 0::2] - light[:, 1::2])
    variance = 0.766**2 * 2 * light.mean(1, keepdim=True) + 2 * 16.9**2
    squared_error = (calibration.measurements.values - expected).square()
    return float((squared_error / variance).mean().sqrt())


def test_drift_too_weak_for_one_channel_is_found_in_all_together(light):
    counts = record_counts(light * (1 - 0.004 * TIMES), SPECTROMETER)
    assert not run_calibration(counts).drift.any()
    calibration = run_calibration(counts, spectral=True)
    assert calibration.drift.tolist() == pytest.approx([0.004] * CHANNEL_COUNT, abs=0.001)


@pytest.mark.parametrize("lamp_change", [0, -0.2])
def test_unlit_channels_separate_offset_drift_from_lamp_drift(light, lamp_change):
    counts = record_counts(light * (1 + lamp_change * TIMES), SPECTROMETER) + 300 * TIMES
    calibration = run_calibration(counts, spectral=True)
    assert get_diagnostics(calibration)["offset_drift"].size == pytest.approx(300, rel=0.05)
    assert calibration.drift.tolist() == pytest.approx([-lamp_change] * CHANNEL_COUNT, abs=0.01)
    assert compute_error_ratio(calibration, light) < 1.15


def test_channels_may_bleach_at_their_own_rate(light):
    rates = torch.zeros(CHANNEL_COUNT, 1)
    rates[58:] = 0.3
    counts = record_counts(light * (1 - rates * TIMES), SPECTROMETER)
    assert compute_error_ratio(run_calibration(counts, spectral=True), light) < 1.1


def test_cosmic_rays_are_removed_from_lit_and_unlit_channels(light):
    counts = record_counts(light, SPECTROMETER)
    counts[[3, 40, 60], [100, 555, 901]] += 5000
    calibration = run_calibration(counts, spectral=True)
    (diagnostic,) = calibration.diagnostics
    assert (diagnostic.indices, diagnostic.images) == ((100, 555, 901), (3, 40, 60))
    assert compute_error_ratio(calibration, light) < 1.03


def test_faults_of_the_rig_are_corrected_in_every_channel(light):
    gains = torch.tensor([1, 0.97]).repeat(512) * (1 + 0.03 * (800 * TIMES).sin())
    calibration = run_calibration(-record_counts(light * gains, SPECTROMETER), spectral=True)
    assert get_diagnostics(calibration).keys() == {"inverted_polarity", "flicker", "gain_mismatch"}
    assert compute_error_ratio(calibration, light) < 1.05


def test_sums_that_depend_on_the_pattern_are_not_noise_of_the_channels(light):
    factor = 0.7 + 0.3 * (-sum(PATTERNS.get_sequencies()) / 10).exp()
    dimmed_light = light * factor.repeat_interleave(2)
    calibration = run_calibration(record_counts(dimmed_light, SPECTROMETER), spectral=True)
    assert calibration.diagnostics == ()
    expected = 0.766**2 * 2 * dimmed_light.mean(1, keepdim=True) + 2 * 16.9**2
    assert torch.allclose(calibration.measurements.variance, expected, rtol=0.25)


def test_neighbouring_channels_improve_the_flux(light):
    counts = record_counts(light, SPECTROMETER)
    expected = 0.766 * light[:, 0]
    separate_error = run_calibration(counts).measurements.values[:, 0] - expected
    joint_error = run_calibration(counts, spectral=True).measurements.values[:, 0] - expected
    assert joint_error.norm() < 0.75 * separate_error.norm()


@pytest.mark.filterwarnings("ignore:.*missing reading")
def test_cosmic_rays_give_the_cube_of_missing_readings():
    cube, wavelengths = em.scenes.spectral_cube(64, 32)
    patterns = em.HadamardPatterns(32, 256)
    counts = em.simulate(cube, patterns, alpha=100).counts.astype(float)
    indices = np.random.default_rng(28).integers(0, counts.size, 10)
    results = []
    for change in (np.nan, 60000):
        readings = counts.copy()
        readings.flat[indices] += change
        results.append(em.reconstruct(em.Acquisition(readings, patterns, wavelengths), "linear"))
    expected, actual = results
    assert actual.rank == expected.rank
    assert compute_psnr(actual.image, 100 * cube) > compute_psnr(expected.image, 100 * cube) - 0.3


@pytest.mark.parametrize("name", ["cube_single", "cube_differences"])
def test_cosmic_ray_without_sums_affects_only_its_channel(name):
    rig = get_rig(name)
    counts = rig.record_counts()
    counts[2, 400] += 2 * counts[2].mean()
    calibration = rig.calibrate_counts(counts)
    assert get_diagnostics(calibration)["outliers"].images == (2,)
    assert rig.compute_error_ratio(calibration) < 1.05
