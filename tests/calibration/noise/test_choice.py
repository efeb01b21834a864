import math

import numpy as np
import pytest
import torch
from faulty_scans import (
    PATTERNS,
    SPECTROMETER,
    compute_light,
    compute_psnr,
    get_diagnostics,
    load_camera,
    load_images,
    reconstruct_counts,
    record_counts,
    run_calibration,
)
from scipy.stats import chi2

import spyrit_deepem as em

VOLTMETER = em.Detector(1e-4, 0.35, 1e-3)


def build_patterns(name):
    generator = torch.Generator().manual_seed(0)
    matrix = torch.randn(400, 1024, generator=generator)
    builders = {
        "hadamard": lambda: PATTERNS,
        "fourier3": lambda: em.FourierPatterns(32, 256, 3),
        "fourier4": lambda: em.FourierPatterns(32, 256, 4),
        "binary": lambda: em.MatrixPatterns(matrix > 0, (32, 32)),
        "signs": lambda: em.MatrixPatterns(matrix.sign(), (32, 32)),
        "gaussian": lambda: em.MatrixPatterns(matrix, (32, 32)),
        "lines": lambda: em.LinePatterns(em.HadamardPatterns((1, 32)), 32),
    }
    return builders[name]()


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        *(("hadamard", layout) for layout in ("pairs", "blocks", "differences", "single")),
        ("fourier3", "pairs"),
        ("fourier4", "blocks"),
        ("fourier4", "differences"),
        ("binary", "single"),
        ("signs", "pairs"),
        ("gaussian", "pairs"),
        ("lines", "pairs"),
        ("lines", "differences"),
    ],
)
@pytest.mark.parametrize("repeats", [1, 3])
@pytest.mark.parametrize("is_declared", [False, True])
def test_variance_equals_the_error_of_the_measurements(name, layout, repeats, is_declared, device):
    patterns = build_patterns(name)
    alpha = 5
    images = load_images()
    scan = em.simulate(images, patterns, alpha, detector=VOLTMETER, repeats=repeats, layout=layout)
    counts = scan.get_count_rows(slice(None)).to(device)
    calibration = run_calibration(counts, patterns, layout, VOLTMETER if is_declared else None)
    assert calibration.diagnostics == ()
    measurements = calibration.measurements
    scene = (alpha * VOLTMETER.gain * images).to(device)
    error_variance = (measurements.values - patterns.measure(scene)).var(1)
    ratio = measurements.mean_variance[:, 0] / error_variance
    assert abs(float(ratio.log().mean())) < math.log(1.3)
    assert torch.allclose(measurements.mean[:, 0], scene.mean((1, 2)), rtol=0.2)


def test_self_calibration_gives_the_image_of_the_true_detector():
    counts = record_counts(compute_light(alpha=10), SPECTROMETER)
    actual = em.reconstruct(em.Acquisition(counts, PATTERNS), "linear")
    expected = em.reconstruct(em.Acquisition(counts, PATTERNS, detector=SPECTROMETER), "linear")
    expected_std = (0.766**2 * 10 * load_images().sum((1, 2)) + 2 * 16.9**2).sqrt().numpy()
    assert expected.noise_std == pytest.approx(expected_std, rel=0.01)
    assert actual.noise_std == pytest.approx(expected_std, rel=0.1)
    assert actual.image == pytest.approx(expected.image, abs=0.3)


@pytest.mark.parametrize("gain", [0.1, 10])
def test_scan_overrules_a_wrong_detector(gain):
    counts = record_counts(compute_light())
    calibration = run_calibration(counts, detector=em.Detector(gain))
    assert get_diagnostics(calibration)["noise_mismatch"].size == pytest.approx(gain**-0.5, rel=0.1)
    flux = 2 * counts.mean(1, keepdim=True)
    assert torch.allclose(calibration.measurements.variance, flux, rtol=0.2)
    uncorrected = run_calibration(counts, detector=em.Detector(gain), corrections=False)
    assert torch.allclose(uncorrected.measurements.variance, gain * flux)


def test_differences_overrule_a_detector_with_too_much_noise():
    values = PATTERNS.measure(load_images()) + 30 * torch.randn(4, 512)
    calibration = run_calibration(values, layout="differences", detector=em.Detector(0, 0, 300))
    assert "noise_mismatch" in get_diagnostics(calibration)
    assert calibration.measurements.variance.sqrt().mean() == pytest.approx(30, rel=0.15)


def test_constant_sums_are_noiseless_unless_a_detector_is_declared():
    light = compute_light().double()
    assert run_calibration(light).measurements.variance.max() < 1e-3
    calibration = run_calibration(light, detector=em.Detector())
    assert calibration.diagnostics == ()
    assert torch.allclose(calibration.measurements.variance, 2 * light.mean(1, keepdim=True))


def test_noise_that_both_halves_share_does_not_count():
    light = compute_light(alpha=10)
    shared_noise = (500 * torch.randn(4, 512)).repeat_interleave(2, 1)
    variance = run_calibration(record_counts(light) + shared_noise).measurements.variance
    ratio = variance / (2 * light.mean(1, keepdim=True))
    assert abs(float(ratio.log().mean())) < math.log(1.3)


def test_missing_differences_do_not_inflate_the_noise():
    values = PATTERNS.measure(load_images()) + 10 * torch.randn(4, 512)
    values[:, 2::5] = torch.nan
    variance = run_calibration(values, layout="differences").measurements.mean_variance
    assert variance.sqrt().mean() == pytest.approx(10, rel=0.15)


def test_sharp_detail_in_one_region_is_not_noise():
    patterns = em.HadamardPatterns(32)
    scene = torch.zeros(1, 32, 32)
    scene[:, :16, :16] = torch.rand(16, 16)
    values = patterns.measure(scene) + 0.5 * torch.randn(1, 1024)
    variance = run_calibration(values, patterns, "differences").measurements.variance
    detail_variance = 16 * 16 / 12
    assert float(variance) < detail_variance / 10


@pytest.mark.parametrize("count", [26, 64, 128])
def test_noise_of_a_short_scan_is_seldom_underestimated(count):
    patterns = em.HadamardPatterns(16, count)
    scene = 0.5 * em.samples.photographs(50, 16).repeat(40, 1, 1)
    variance = run_calibration(record_counts(patterns.light(scene)), patterns).measurements.variance
    ratios = variance[:, 0] / scene.sum((1, 2))
    # The scatter of the pair sums alone falls below this once in a hundred scans.
    limit = chi2.ppf(0.01, count - 1) / (count - 1)
    assert (ratios < limit).float().mean() < 0.022


ROWS, COLUMNS = np.mgrid[:32, :32]
DETAILED_SCENES = {
    "point": 1.0 * ((ROWS == 10) & (COLUMNS == 6)),
    "disk": 1.0 * (np.hypot(ROWS - 15.5, COLUMNS - 15.5) < 32 / 3),
    "checkerboard": 1.0 * ((ROWS // 3 + COLUMNS // 3) % 2),
}


@pytest.mark.parametrize(
    ("scene_name", "is_line_scan"),
    [("checkerboard", False), ("point", False), ("point", True), ("disk", True)],
)
def test_detail_in_bright_light_survives_without_sums(scene_name, is_line_scan):
    scene = 1e4 * DETAILED_SCENES[scene_name]
    patterns = build_patterns("lines") if is_line_scan else em.HadamardPatterns(32)
    counts = em.simulate(scene, patterns, 1, layout="differences").counts
    result = reconstruct_counts(counts, patterns, "differences")
    assert not any(diagnostic.corrected for diagnostic in result.diagnostics)
    assert compute_psnr(result.image, scene) > 35


def test_pairs_divided_by_their_sum_are_not_noiseless():
    pairs = record_counts(PATTERNS.light(10 * load_camera()[None])).view(-1, 2)
    flux = pairs.sum(1).mean()
    counts = (flux * pairs / pairs.sum(1, keepdim=True)).view(1, -1)
    variance = run_calibration(counts).measurements.mean_variance
    assert float(variance) == pytest.approx(float(flux), rel=0.4)


def test_point_source_survives_in_a_stack_of_hadamard_masks():
    scene = 1e4 * DETAILED_SCENES["point"][:16, :16]
    masks = em.HadamardPatterns(16).build_pattern_images().flatten(1) > 0
    patterns = em.MatrixPatterns(masks, (16, 16))
    counts = em.simulate(scene, patterns, 1, layout="single").counts
    assert reconstruct_counts(counts, patterns, "single").image.max() == pytest.approx(1e4, rel=0.1)
