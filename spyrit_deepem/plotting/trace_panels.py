"""The panels of the report that show readings and measurements in the order of acquisition."""

import math

import numpy as np
from matplotlib.axes import Axes
from scipy.ndimage import uniform_filter1d

from spyrit_deepem.plotting.report_data import FloatArray, ReportData

#: The vertical axis of a trace spans these percentiles and a margin. Otherwise, the constant
#: pattern or one outlier would flatten the rest.
_TRACE_PERCENTILES = (1, 99)
_TRACE_MARGIN = 0.6
#: Energies are averaged over this fraction of the patterns, and over at least this many.
_SMOOTHING_FRACTION = 1 / 64
_MIN_SMOOTHING_WIDTH = 9
#: The energy axis starts at this fraction of the smallest expected magnitude.
_LOWER_LIMIT_FRACTION = 0.1
#: Residuals beyond this many standard deviations are counted in the outermost bins.
_HISTOGRAM_LIMIT = 5
_HISTOGRAM_BIN_COUNT = 40
_MEASUREMENT_LABEL = "measurement, in the order of acquisition"


def _draw_note(axes: Axes, note: str) -> None:
    axes.text(0.5, 0.6, note, ha="center", va="center", color="0.3", transform=axes.transAxes)


def _draw_trace(axes: Axes, values: FloatArray, missing_label: str) -> FloatArray:
    """Draw ``values`` against their index, and return them clipped to the visible range."""
    is_missing = ~np.isfinite(values)
    if is_missing.all():
        return np.zeros_like(values)
    low, high = np.percentile(values[~is_missing], _TRACE_PERCENTILES)
    margin = _TRACE_MARGIN * (high - low)
    if margin == 0:
        margin = np.inf
    clipped = np.clip(values, low - margin, high + margin)
    clipped[is_missing] = np.nanmin(clipped)
    is_off_scale = (clipped != values) & ~is_missing
    axes.plot(np.where(is_missing, np.nan, clipped), ".", color="0.25", markersize=2)
    if is_off_scale.any():
        indices = np.flatnonzero(is_off_scale)
        axes.plot(indices, clipped[indices], "d", color="0.5", markersize=4, label="off scale")
    if is_missing.any():
        indices = np.flatnonzero(is_missing)
        axes.plot(indices, clipped[indices], "|", color="tab:red", label=missing_label)
    return clipped


def _draw_legend(axes: Axes) -> None:
    if axes.get_legend_handles_labels()[0]:
        axes.legend(fontsize="small", loc="upper right")


def draw_readings(axes: Axes, report: ReportData) -> None:
    """Draw the raw readings, and mark those that a diagnostic names."""
    readings = _draw_trace(axes, report.get_readings(), "saturated or missing")
    for diagnostic in report.image_diagnostics:
        indices = [index for index in diagnostic.indices if index < len(readings)]
        if indices:
            label = diagnostic.kind.replace("_", " ")
            if len(diagnostic.images) > 1:
                label += ", in any image"
            axes.plot(indices, readings[indices], "o", fillstyle="none", label=label)
    axes.set(title="Raw readings", xlabel="reading", ylabel="counts")
    _draw_legend(axes)


def draw_group_sums(axes: Axes, sums: FloatArray, group_size: int) -> None:
    """Draw the sum of each pair, which is constant on an ideal rig with complementary patterns."""
    is_paired = group_size == 2
    axes.set_title("Pair sums" if is_paired else "Sums over the phases")
    _draw_trace(axes, sums, "incomplete")
    axes.set(xlabel="pair" if is_paired else "frequency", ylabel="counts")
    _draw_legend(axes)


def draw_corrections(axes: Axes, report: ReportData) -> None:
    """Draw the change that calibration made to each measurement."""
    _draw_trace(axes, report.compute_corrections(), "excluded")
    if not any(diagnostic.corrected for diagnostic in report.image_diagnostics):
        _draw_note(axes, "no fault was corrected")
    axes.set(title="Corrected minus raw", xlabel="measurement", ylabel="counts")
    _draw_legend(axes)


def _compute_running_rms(energies: FloatArray) -> FloatArray:
    """Return the square root of a running mean that skips NaN."""
    width = max(_MIN_SMOOTHING_WIDTH, round(_SMOOTHING_FRACTION * len(energies)))
    is_present = np.isfinite(energies)
    totals = uniform_filter1d(np.where(is_present, energies, 0).astype(float), width)
    weights = uniform_filter1d(is_present.astype(float), width)
    return np.sqrt(totals.clip(0) / np.where(is_present, weights, np.nan))


def draw_pattern_energies(axes: Axes, report: ReportData) -> None:
    """Draw the magnitude of each measurement beside what the prior and the noise predict."""
    measured_energy, expected_energy = report.compute_pattern_energies()
    axes.set(title="Energy by pattern", xlabel=_MEASUREMENT_LABEL, ylabel="magnitude (counts)")
    if not (measured_energy > 0).any() or not (expected_energy > 0).any():
        _draw_note(axes, "the image has no contrast")
        return
    measured_rms = _compute_running_rms(measured_energy)
    expected_rms = _compute_running_rms(expected_energy)
    axes.plot(np.sqrt(measured_energy), ".", color="0.7", markersize=2)
    axes.plot(measured_rms, color="black", linewidth=1.2, label="measured, running RMS")
    axes.plot(expected_rms, color="tab:blue", linewidth=1.2, label="prior plus noise")
    noise_std = report.measurements.mean_variance.sqrt().item()
    if noise_std > 0:
        axes.axhline(noise_std, color="tab:orange", linestyle="--", label="noise")
    axes.set_yscale("log")
    # Single measurements come arbitrarily close to zero, so they do not set the lower limit.
    axes.set_ylim(bottom=expected_rms[expected_rms > 0].min() * _LOWER_LIMIT_FRACTION)
    _draw_legend(axes)


def draw_residual(axes: Axes, report: ReportData) -> None:
    """Draw the histogram of the normalised residual beside the density of the noise."""
    residual = report.residual[np.isfinite(report.residual)]
    axes.set(title="Residual", xlabel="residual / noise", ylabel="density")
    if residual.size == 0:
        _draw_note(axes, "the scan has no noise")
        return
    edges = np.linspace(-_HISTOGRAM_LIMIT, _HISTOGRAM_LIMIT, _HISTOGRAM_BIN_COUNT + 1)
    clipped = residual.clip(-_HISTOGRAM_LIMIT, _HISTOGRAM_LIMIT)
    axes.hist(clipped, edges.tolist(), density=True, color="0.7", label="residual")
    axes.plot(edges, np.exp(-(edges**2) / 2) / math.sqrt(2 * math.pi), "k", label="noise")
    rms = np.sqrt(np.mean(residual**2))
    axes.set_title(f"Residual: RMS {rms:.2f} × noise")
    _draw_legend(axes)
