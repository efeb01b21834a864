"""The panels of the report that show regions and their means."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.ticker import MaxNLocator

from spyrit_deepem.plotting.image_panels import set_pixel_axes
from spyrit_deepem.plotting.report_data import ReportData
from spyrit_deepem.quantification.regions import RegionMeans

#: The length of Matplotlib's colour cycle; further regions would repeat its colours.
_MAX_REGION_COUNT = 10
#: Shorter series are drawn as points with error bars.
_MIN_BAND_LENGTH = 6
_BAND_OPACITY = 0.3
_MASK_OPACITY = 0.6


def draw_regions(panels: dict[str, Axes], report: ReportData, means: RegionMeans) -> None:
    """Draw the panels ``"masks"`` and ``"regions"``: the means along the last leading axis."""
    image = report.cube.planes[report.image_index]
    panels["masks"].imshow(image, cmap="gray")
    panels["masks"].set(title="Regions")
    name, coordinates = [("region", np.zeros(1)), *means.coordinates.items()][-1]
    # Of several cubes or series, this is the one with the shown image.
    shape = (-1, len(coordinates), len(means.labels))
    index = report.image_index * len(means.mean.reshape(shape)) // len(report.cube.planes)
    mean, std = means.mean.reshape(shape)[index].T, means.std.reshape(shape)[index].T
    axes = panels["regions"]
    for region, label in enumerate(means.labels[:_MAX_REGION_COUNT]):
        color = f"C{region}"
        weights = means.weights[region].reshape(image.shape)
        opacity = _MASK_OPACITY * weights / weights.max()
        panels["masks"].imshow(weights, cmap=ListedColormap([color]), alpha=opacity)
        style: dict[str, Any] = {"color": color, "label": f"region {label}"}
        if len(coordinates) < _MIN_BAND_LENGTH:
            positions = coordinates if means.coordinates else [label]
            axes.errorbar(positions, mean[region], std[region], fmt="o", capsize=3, **style)
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
            continue
        axes.plot(coordinates, mean[region], linewidth=1, **style)
        bounds = mean[region] - std[region], mean[region] + std[region]
        axes.fill_between(coordinates, *bounds, color=color, alpha=_BAND_OPACITY, linewidth=0)
    set_pixel_axes(panels["masks"], report.cube)
    shown_text = f"{min(len(mean), _MAX_REGION_COUNT)} of {len(mean)} regions"
    title = f"Mean ± standard error, {shown_text}"
    axes.set(title=title, xlabel=name.replace("_nm", " (nm)"), ylabel=report.region_units)
    axes.legend(fontsize="small")
