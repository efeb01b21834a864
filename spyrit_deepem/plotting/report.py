"""The page layout and the text of the report."""

import textwrap
from operator import attrgetter
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from spyrit_deepem.io.cube import RGB_CHANNEL_NAMES, Cube
from spyrit_deepem.operators.fourier import describe_phases
from spyrit_deepem.plotting.image_panels import draw_batch_overview, draw_image_comparison
from spyrit_deepem.plotting.region_panels import draw_regions
from spyrit_deepem.plotting.report_data import ReportData
from spyrit_deepem.plotting.trace_panels import (
    draw_corrections,
    draw_group_sums,
    draw_pattern_energies,
    draw_readings,
    draw_residual,
)

#: The panels of each row of the page, with their relative widths.
_IMAGE_ROW = {"plain": 1.0, "image": 1.0, "error": 1.0, "profile": 1.0}
_TRACE_ROW = {"readings": 2.0, "sums": 1.0, "corrections": 1.0}
_FIT_ROW = {"energy": 3.0, "residual": 1.0}
_BATCH_ROW = {"preview": 1.0, "spectra": 2.0, "noise": 1.0}
_REGION_ROW = {"masks": 1.0, "regions": 3.0}
#: Sizes in inches.
_PAGE_WIDTH = 14.0
_ROW_HEIGHT = 3.1
_PADDING = 0.1
_TEXT_LINE_HEIGHT = 0.22
#: In characters.
_TEXT_LINE_LENGTH = 160
#: A complete scan can be fitted without a residual in any order.
_CAVEAT = "A small residual does not validate the patterns or their order: check the image too."
_SUMS_CAVEAT = "A trend in the sums that is not listed as drift is attributed to the patterns."


def _format_channel(cube: Cube, image_index: int) -> str:
    if cube.is_rgb:
        return f" ({RGB_CHANNEL_NAMES[image_index % len(RGB_CHANNEL_NAMES)]})"
    wavelengths = cube.get_channel_wavelengths(image_index + 1)
    return "" if wavelengths is None else f" ({wavelengths[image_index]:.5g} nm)"


def _format_title(report: ReportData) -> str:
    cube = report.cube
    settings = cube.settings
    parts = [
        Path(settings["source"]).name,
        f"model {Path(settings['model']).name}",
        describe_phases(report.scan.patterns) or f"M = {settings['patterns']}",
    ]
    if settings["rank"] > 0:
        parts.append(f"spectral rank {settings['rank']}")
    image_count = len(cube.planes)
    if image_count > 1:
        suffix = _format_channel(cube, report.image_index)
        parts.append(f"showing image {report.image_index} of {image_count}{suffix}")
    return "  ·  ".join(part for part in parts if part)


def _format_findings(report: ReportData, has_sums: bool) -> list[tuple[str, str]]:
    """Return the lines of text below the title, each with its colour."""
    settings = report.cube.settings
    findings = [
        (str(diagnostic), "black" if diagnostic.corrected else "tab:red")
        for diagnostic in sorted(report.diagnostics, key=attrgetter("corrected"))
    ]
    if not settings["corrections"]:
        findings.append(("Corrections are turned off: the readings are used as they are.", "black"))
    elif not findings:
        findings.append(("No fault was corrected or suspected.", "black"))
    if settings["missing_pairs"]:
        findings.append((f"Saturated or missing pairs: {settings['missing_pairs']}.", "black"))
    if settings["corrections"] and has_sums:
        findings.append((_SUMS_CAVEAT, "0.4"))
    findings.append((_CAVEAT, "0.4"))
    return [
        (line, color)
        for text, color in findings
        for line in textwrap.wrap(text, _TEXT_LINE_LENGTH, subsequent_indent="    ")
    ]


def _draw_findings(axes: Axes, lines: list[tuple[str, str]]) -> None:
    axes.set_axis_off()
    axes.set_ylim(len(lines), 0)
    for line_index, (line, color) in enumerate(lines):
        axes.text(0, line_index, line, color=color, va="top", parse_math=False, in_layout=False)


def _create_panels(
    figure: Figure, rows: list[dict[str, float]], heights: list[float]
) -> dict[str, Axes]:
    """Create one labelled axes per panel. Each row has its own layout."""
    grid = figure.add_gridspec(len(rows), 1, height_ratios=heights)
    panels = {}
    for row_index, row in enumerate(rows):
        subfigure = figure.add_subfigure(grid[row_index])
        row_grid = subfigure.add_gridspec(1, len(row), width_ratios=list(row.values()))
        for column, name in enumerate(row):
            panels[name] = subfigure.add_subplot(row_grid[column], label=name)
    return panels


def draw_report(figure: Figure, report: ReportData) -> None:
    """Draw the report in an empty figure. The label of each axes is the name of its panel."""
    sums = report.compute_group_sums()
    trace_row = dict(_TRACE_ROW)
    if sums is None:
        del trace_row["sums"]
    is_batch = len(report.cube.planes) > 1
    rows = [_IMAGE_ROW, trace_row, _FIT_ROW]
    if is_batch:
        rows.append(_BATCH_ROW)
    if report.region_means is not None:
        rows.append(_REGION_ROW)
    lines = _format_findings(report, has_sums=sums is not None)
    heights = [_TEXT_LINE_HEIGHT * (len(lines) + 1)] + [_ROW_HEIGHT] * len(rows)
    figure.set_size_inches(_PAGE_WIDTH, sum(heights))
    figure.set_layout_engine("constrained", w_pad=_PADDING)
    figure.suptitle(_format_title(report), parse_math=False)
    panels = _create_panels(figure, [{"findings": 1.0}, *rows], heights)

    _draw_findings(panels["findings"], lines)
    draw_image_comparison(panels, report)
    draw_readings(panels["readings"], report)
    if sums is not None:
        draw_group_sums(panels["sums"], sums, len(report.scan.patterns.demodulation))
    draw_corrections(panels["corrections"], report)
    draw_pattern_energies(panels["energy"], report)
    draw_residual(panels["residual"], report)
    if is_batch:
        draw_batch_overview(panels, report)
    if report.region_means is not None:
        draw_regions(panels, report, report.region_means)
