"""The number of patterns that gives the best image in a given time."""

import math
import warnings
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from spyrit_deepem.acquisition.measurements import Measurements
from spyrit_deepem.acquisition.scan import Acquisition
from spyrit_deepem.calibration.readings import ScanReadings
from spyrit_deepem.fitting import build_pipeline_options, check_scan_type
from spyrit_deepem.operators.fourier import FourierPatterns
from spyrit_deepem.operators.hadamard import HadamardPatterns
from spyrit_deepem.pipeline import calibrate_batch
from spyrit_deepem.solvers.cache import OperatorCache, get_operator_cache
from spyrit_deepem.spectral.subspace import fit_subspace

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False)
class ScanPlan:
    """The expected error of scans with one duration and different numbers of patterns.

    Attributes:
        counts: ``(C,)``: the numbers of Hadamard patterns or of Fourier frequencies: the powers of
            two, and that of a complete scan.
        expected_errors: ``(C,)``: the root mean squared error of a pixel with ``model="linear"``,
            in the counts per pixel of the pilot scan.

    Example:
        >>> ScanPlan(np.array([64, 128, 256]), np.array([0.9, 0.7, 0.8])).count
        128
    """

    counts: NDArray[np.int64]
    expected_errors: NDArray[np.float64]

    @property
    def count(self) -> int:
        """The number of patterns with the lowest expected error."""
        return int(self.counts[self.expected_errors.argmin()])

    def plot(self) -> "Figure":
        """Draw the expected error against the number of patterns, in a new pyplot figure.

        Example:
            >>> figure = ScanPlan(np.array([64, 128]), np.array([0.9, 0.7])).plot()
        """
        from matplotlib import pyplot

        figure, axes = pyplot.subplots(figsize=(5, 3.5), layout="constrained")
        axes.semilogx(self.counts, self.expected_errors, "o-", base=2)
        axes.axvline(self.count, color="0.5", linestyle=":")
        axes.set(xlabel="patterns", ylabel="expected error (counts per pixel)", ylim=(0, None))
        axes.set_title(f"Lowest error at {self.count} patterns")
        return figure


def _compute_read_noise_fraction(scan: Acquisition, measurements: Measurements) -> float:
    """Return the fraction of the noise variance that a declared detector adds to any reading."""
    if scan.detector is None:
        return 0
    read_variance = np.square(scan.detector.to_arrays()["read_std"]).mean() / len(scan.passes)
    read_variance *= float(scan.patterns.demodulation[:, 0].square().sum())
    return min(1, float(read_variance / measurements.mean_variance.mean()))


def _fit_levels(
    scan: Acquisition, measurements: Measurements, cache: OperatorCache
) -> tuple[Tensor, Tensor]:
    """Return the ``(B, 1)`` prior amplitude and noise variance of each image that is denoised."""
    weights = ~measurements.is_empty[:, None] / (~measurements.is_empty).sum()
    is_cube = scan.wavelengths is not None and len(scan.batch_shape) == 1
    if is_cube and (subspace := fit_subspace(measurements, cache)):
        measurements = subspace.components
        weights = subspace.spectra.square().mean(0)[:, None]
    amplitude = cache.step.fit_amplitude(measurements).prior_scale
    return weights * amplitude, weights * measurements.mean_variance


def plan_scan(pilot_scan: Acquisition, time_ratio: float = 1) -> ScanPlan:
    r"""Choose the number of patterns for a scan of a given duration, from a short scan.

    More patterns resolve more detail, but each gets a shorter exposure. The contrast of the scene
    and the noise are fitted to the pilot scan. For the prior variances :math:`p_k` in descending
    order, and the noise variance :math:`s_M` at the exposure of :math:`M` patterns, the error is

    .. math:: \sum_{k \le M} \frac{p_k s_M}{p_k + s_M} + \sum_{k > M} p_k .

    The noise variance is inversely proportional to the exposure, except for the ``read_std`` of a
    declared detector, which is the same in every reading.

    Args:
        pilot_scan: A Hadamard or Fourier scan of the scene, on the grid of the planned scan. Its
            256 coarsest patterns suffice.
        time_ratio: The duration of the planned scan, divided by that of ``pilot_scan``.

    Returns:
        The plan, for one pass in the order ``"variance"`` or over the lowest frequencies.

    Raises:
        TypeError: If ``pilot_scan`` is not an :class:`Acquisition`.
        ValueError: If it has other patterns, or ``time_ratio`` is not positive and finite.

    Example:
        >>> import spyrit_deepem as em
        >>> pilot = em.simulate(em.samples.photograph("camera"), em.HadamardPatterns(64, 256), 10)
        >>> plan_scan(pilot, time_ratio=4).count < plan_scan(pilot, time_ratio=400).count
        True
    """
    check_scan_type(pilot_scan, "pilot_scan")
    if not 0 < time_ratio < math.inf:
        raise ValueError(f"time_ratio must be positive and finite, got {time_ratio}")
    patterns = pilot_scan.patterns
    if not isinstance(patterns, HadamardPatterns | FourierPatterns):
        raise ValueError(f"pilot_scan requires Hadamard or Fourier patterns, got {patterns!r}")
    cache = get_operator_cache(patterns)
    options = build_pipeline_options(pilot_scan, joint=True, corrections=True)
    with torch.inference_mode():
        calibration = calibrate_batch(ScanReadings(pilot_scan, torch.device("cpu")), cache, options)
        amplitude, noise_variance = _fit_levels(pilot_scan, calibration.measurements, cache)
    for diagnostic in calibration.diagnostics:
        if not diagnostic.corrected:
            warnings.warn(f"the plan may be wrong; {diagnostic}", stacklevel=2)
    read_fraction = _compute_read_noise_fraction(pilot_scan, calibration.measurements)
    # A Fourier frequency gives two measurements, each with half the squared norm.
    group_size = patterns.demodulation.shape[1]
    noise_variance = noise_variance * group_size / patterns.pixel_count
    spectrum = cache.step.prior.spectrum.flatten().sort(descending=True).values
    if isinstance(patterns, HadamardPatterns):
        # The error is above that of the prior's eigenvectors, and below that of Walsh coefficients
        # without their correlation. The geometric mean of their variances approximates it.
        walsh_variances = cache.step.prior.hadamard_variances().flatten() / patterns.pixel_count
        spectrum = (spectrum * walsh_variances.sort(descending=True).values).sqrt()
    complete_count = type(patterns)(patterns.shape).count // group_size
    counts = np.union1d(2 ** np.arange(complete_count.bit_length()), [complete_count])
    squared_errors = []
    for size in group_size * counts:
        exposure = time_ratio * patterns.count / size
        reading_exposure = exposure * len(pilot_scan.passes)
        noise = noise_variance * (1 - read_fraction + read_fraction / reading_exposure) / exposure
        measured_error = 1 / (1 / (amplitude * spectrum[:size]) + 1 / noise)
        squared_errors.append(measured_error.sum() + amplitude.sum() * spectrum[size:].sum())
    return ScanPlan(counts, np.sqrt(np.array(squared_errors, float) / patterns.pixel_count))
