"""Spectral cubes: joint reconstruction, faint lines, self-calibration and lamp drift."""

from collections.abc import Iterator
from functools import cache
from itertools import product

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from spyrit_deepem import Acquisition, Detector, HadamardPatterns, Result, reconstruct, simulate
from spyrit_deepem.benchmarks.config import REFERENCE_SIZE, BenchmarkConfig
from spyrit_deepem.benchmarks.instrument import SPAS_DETECTOR
from spyrit_deepem.benchmarks.scoring import compute_coverage
from spyrit_deepem.benchmarks.table import Row, Table, compute_rows
from spyrit_deepem.io.images import read_scene
from spyrit_deepem.metrics import psnr
from spyrit_deepem.scenes import spectral_cube

#: A quarter of the patterns, as in the Taylor paper.
_PATTERNS = HadamardPatterns(REFERENCE_SIZE, REFERENCE_SIZE**2 // 4)
_LINE_ALPHA = 10
#: From near the noise level to far above it; 1 is white.
_LINE_AMPLITUDES = (0.15, 0.3, 0.6, 1.2, 2.4)
#: The declared detector, and the lamp's level at the end of the scan relative to its start.
_CALIBRATION_VARIANTS = {
    "true calibration": (SPAS_DETECTOR, 1.0),
    "self-calibrated": (None, 1.0),
    "self-calibrated, lamp fading by 10 %": (None, 0.9),
}


def interpolate_channels(cube: Tensor, channel_count: int) -> Tensor:
    """Resample the spectra of a cube ``(L, h, w)`` linearly."""
    return interpolate(cube.permute(1, 2, 0), channel_count, mode="linear").permute(2, 0, 1)


def _compute_cube_psnr(result: Result, cube: Tensor, white_level: Tensor | float) -> float:
    """Compute one PSNR from the mean squared error of all channels."""
    estimate = torch.from_numpy(result.image) / white_level
    return float(psnr(estimate.flatten(0, 1), cube.flatten(0, 1)))


def _score_joint(config: BenchmarkConfig, cube: Tensor, model: str, alpha: float) -> Row:
    scan = simulate(cube, _PATTERNS, alpha, wavelengths=range(len(cube)))
    separate_result = reconstruct(scan, model, joint=False, device=config.device)
    result = reconstruct(scan, model, uncertainty=True, device=config.device)
    return {
        "model": model,
        "α": alpha,
        "separate": _compute_cube_psnr(separate_result, cube, alpha),
        "joint": _compute_cube_psnr(result, cube, alpha),
        "rank": result.rank,
        "flux error": f"{result.image.sum() / alpha / cube.sum() - 1:+.2%}",
        "in the 90 % interval": f"{compute_coverage(result, alpha * cube):.1%}",
    }


def _build_line_table(config: BenchmarkConfig, cube: Tensor) -> Table:
    """Compare the same scan with and without the line's photons, so that the noise cancels."""
    # With many channels, a narrow line is too weak to form a spectral component of its own.
    channel_count, first_channel = config.select_value((512, 300), quick=(16, 9))
    cube = interpolate_channels(cube, channel_count)
    line = torch.zeros_like(cube)
    line[first_channel : first_channel + 2, 20:26, 37:43] = 1
    background_counts = simulate(cube, _PATTERNS, _LINE_ALPHA).counts

    @cache
    def measure_line(amplitude: float, joint: bool) -> float:
        counts = background_counts + simulate(amplitude * line, _PATTERNS, _LINE_ALPHA).counts
        scan = Acquisition(counts, _PATTERNS, range(channel_count))
        image = reconstruct(scan, config.models[0], joint=joint, device=config.device).image
        return float(image[line.bool()].mean()) / _LINE_ALPHA

    def format_fraction(amplitude: float, joint: bool) -> str:
        return f"{(measure_line(amplitude, joint) - measure_line(0, joint)) / amplitude:.0%}"

    amplitudes = {str(value): value for value in config.select_value(_LINE_AMPLITUDES, quick=[2.4])}
    columns = {"separate": False, "joint": True}
    title = (
        f"The recovered fraction of a spectral line of 2 channels and 6×6 pixels, α={_LINE_ALPHA}"
    )
    return Table(
        title, compute_rows("amplitude (1 is white)", amplitudes, columns, format_fraction)
    )


def _build_calibration_table(config: BenchmarkConfig, cube: Tensor) -> Table:
    def score_scan(alpha: float, variant: tuple[Detector | None, float]) -> float:
        detector, final_lamp_level = variant
        lamp = torch.linspace(1, final_lamp_level, _PATTERNS.count).repeat_interleave(2)
        generator = torch.Generator().manual_seed(0)
        counts = SPAS_DETECTOR.record(alpha * lamp * _PATTERNS.light(cube), generator)
        scan = Acquisition(counts, _PATTERNS, range(len(cube)), detector)
        result = reconstruct(scan, config.models[0], device=config.device)
        return _compute_cube_psnr(result, cube, alpha * SPAS_DETECTOR.gain)

    # From the read noise being dominant to the photon noise being dominant.
    alphas = {str(alpha): alpha for alpha in config.select_value([2, 10, 50], quick=[50])}
    title = f"PSNR in dB of {config.models[0]!r} with the noise of the SPAS spectrometer"
    return Table(title, compute_rows("α", alphas, _CALIBRATION_VARIANTS, score_scan))


def run_suite(config: BenchmarkConfig) -> Iterator[Table]:
    """Score the reconstruction of ``config.cube_path``, or of a generated cube.

    Raises:
        ValueError: If ``config.cube_path`` contains a single image.
    """
    if config.cube_path is None:
        # As many channels as the Jasper Ridge cube has.
        cube, _ = spectral_cube(config.select_value(198, quick=16), REFERENCE_SIZE)
    else:
        cube = torch.from_numpy(read_scene(config.cube_path, REFERENCE_SIZE)[0])
    if cube.ndim != 3:
        raise ValueError(f"{config.cube_path} has {cube.ndim} axes; --cube expects shape (L, h, w)")
    # Joint reconstruction matters most in dim scans.
    cases = product(("linear", *config.models), (2, 10))
    rows = [_score_joint(config, cube, model, alpha) for model, alpha in cases]
    yield Table(f"PSNR in dB of a cube of shape {tuple(cube.shape)}, M={_PATTERNS.count}", rows)
    yield _build_line_table(config, cube)
    yield _build_calibration_table(config, cube)
