"""The panels of the report that show images, profiles and spectra."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from spyrit_deepem.io.cube import Cube
from spyrit_deepem.io.preview import render_preview
from spyrit_deepem.plotting.report_data import FloatArray, ReportData

_IMAGE_UNIT = "counts per pixel"
#: The grey scale ignores a few extreme pixels.
_DISPLAY_PERCENTILES = (0.1, 99.9)
#: Spectra are drawn for a bright, a medium and a dark pixel.
_BRIGHTNESS_QUANTILES = (0.99, 0.6, 0.2)
#: The width of a colour bar and its gap to the image, as fractions of the image width.
_COLORBAR_BOUNDS = (1.03, 0.0, 0.05, 1.0)


def set_pixel_axes(axes: Axes, cube: Cube) -> None:
    """Label an image with the indices of the stored array, and rotate it as its preview is."""
    axes.set(xlabel="column", ylabel="row")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
        if cube.upside_down:
            axis.set_inverted(not axis.get_inverted())


def _draw_image(
    axes: Axes,
    image: FloatArray,
    title: str,
    limits: tuple[float, float] | None = None,
    colormap: str = "gray",
) -> None:
    artist = axes.imshow(image, cmap=colormap, interpolation="antialiased", clim=limits)
    axes.set(title=title)
    axes.figure.colorbar(artist, cax=axes.inset_axes(_COLORBAR_BOUNDS))


def _draw_profile(axes: Axes, image: FloatArray, plain_inverse: FloatArray) -> None:
    """Draw the row of ``image`` that has the most contrast."""
    row = int(image.var(1).argmax())
    axes.plot(plain_inverse[row], color="0.65", linewidth=1, label="plain inverse")
    axes.plot(image[row], color="black", linewidth=1.2, label="reconstruction")
    axes.set(title=f"Row {row}", xlabel="column", ylabel=_IMAGE_UNIT)
    axes.legend(fontsize="small")


def draw_image_comparison(panels: dict[str, Axes], report: ReportData) -> None:
    """Draw the panels ``"plain"``, ``"image"``, ``"error"`` and ``"profile"``."""
    cube = report.cube
    image = cube.planes[report.image_index]
    plain_inverse = report.compute_plain_inverse().reshape(image.shape)
    low, high = np.percentile(image, _DISPLAY_PERCENTILES)
    _draw_image(panels["plain"], plain_inverse, "Plain inverse, uncorrected", (low, high))
    _draw_image(panels["image"], image, "Reconstruction", (low, high))
    if cube.std is None:
        difference = plain_inverse - image
        limit = np.percentile(np.abs(difference), _DISPLAY_PERCENTILES[1])
        title = "Plain minus reconstruction"
        _draw_image(panels["error"], difference, title, (-limit, limit), "RdBu_r")
    else:
        std = cube.std.reshape(cube.planes.shape)[report.image_index]
        _draw_image(panels["error"], std, "Expected error", (0, std.max()), "magma")
    for name in ("plain", "image", "error"):
        set_pixel_axes(panels[name], cube)
    _draw_profile(panels["profile"], image, plain_inverse)
    panels["profile"].xaxis.set_inverted(cube.upside_down)


def _get_channel_axis(cube: Cube) -> tuple[FloatArray, str]:
    """Return the coordinates and the label of the channels, or else of the images."""
    if cube.wavelengths is None:
        return np.arange(len(cube.planes), dtype=float), "frame" if cube.is_video else "image"
    return cube.wavelengths, "wavelength (nm)" if cube.wavelength_unit == "nm" else "channel"


def _draw_pixel_spectra(axes: Axes, planes: FloatArray, coordinates: FloatArray) -> None:
    brightness = np.nansum(planes, axis=0)
    pixel_order = np.argsort(brightness, axis=None)
    for quantile in _BRIGHTNESS_QUANTILES:
        pixel_index = pixel_order[int(quantile * len(pixel_order))]
        row, column = np.unravel_index(pixel_index, brightness.shape)
        label = f"row {row}, column {column}"
        axes.plot(coordinates, planes[:, row, column], linewidth=0.8, label=label)


def draw_batch_overview(panels: dict[str, Axes], report: ReportData) -> None:
    """Draw the panels ``"preview"``, ``"spectra"`` and ``"noise"`` of several images."""
    cube = report.cube
    coordinates, label = _get_channel_axis(cube)
    is_spectral = cube.wavelengths is not None
    # In a batch of cubes, these are the channels of the cube with the shown image.
    offset = report.image_index % len(coordinates)
    rows = slice(report.image_index - offset, report.image_index - offset + len(coordinates))
    planes = cube.planes[rows]

    title = "False-colour preview" if is_spectral and not cube.is_rgb else "Preview"
    panels["preview"].imshow(render_preview(cube), cmap="gray", interpolation="antialiased")
    panels["preview"].set(title=title, xticks=[], yticks=[])

    axes = panels["spectra"]
    axes.plot(coordinates, planes.mean((1, 2)), "k.-", markersize=3, label="mean")
    if is_spectral:
        _draw_pixel_spectra(axes, planes, coordinates)
    axes.axvline(coordinates[offset], color="0.5", linestyle=":", label="shown above")
    axes.set(title="Spectra" if is_spectral else "Brightness", xlabel=label, ylabel=_IMAGE_UNIT)
    axes.legend(fontsize="small")

    axes = panels["noise"]
    axes.plot(coordinates, cube.extras["noise_std"].ravel()[rows], ".", markersize=4)
    axes.set(title="Noise of a measurement", xlabel=label, ylabel="standard deviation (counts)")
