"""ImageJ TIFF and OME-TIFF results, through tifffile."""

from itertools import cycle
from pathlib import Path

from spyrit_deepem.io.cube import Cube

_AXES = "TCYX"
#: Opaque red, green and blue, as the signed 32-bit RGBA values of the OME schema.
_OME_RGB_COLORS = (-16776961, 16711935, 65535)


def write_imagej(cube: Cube, path: Path) -> None:
    """Write a hyperstack whose slices are labelled by channel; the metadata is its Info."""
    import tifffile

    # ImageJ displays the first three channels of a composite in red, green and blue.
    mode = "composite" if cube.is_rgb else "grayscale"
    metadata: dict[str, object] = {"axes": _AXES, "mode": mode, "Info": cube.serialize_metadata()}
    labels = cube.get_channel_names(len(cube.planes))
    if labels is not None:
        metadata["Labels"] = labels
    tifffile.imwrite(
        path, cube.hyperstack, photometric="minisblack", metadata=metadata, imagej=True
    )


def write_ome(cube: Cube, path: Path) -> None:
    """Write an OME-TIFF with emission wavelengths; the metadata is its description."""
    import tifffile

    channel_count = cube.hyperstack.shape[1]
    names = cube.get_channel_names(channel_count) or []
    channels: list[dict[str, object]] = [{"Name": name} for name in names]
    wavelengths = cube.get_channel_wavelengths(channel_count) or []
    for index, wavelength in enumerate(wavelengths):
        # The OME schema requires a positive wavelength.
        if wavelength > 0:
            channels[index] |= {"EmissionWavelength": wavelength, "EmissionWavelengthUnit": "nm"}
    if cube.is_rgb:
        for channel, color in zip(channels, cycle(_OME_RGB_COLORS)):
            channel["Color"] = color
    metadata: dict[str, object] = {"axes": _AXES, "Description": cube.serialize_metadata()}
    if channels:
        metadata["Channel"] = channels
    tifffile.imwrite(path, cube.hyperstack, photometric="minisblack", metadata=metadata, ome=True)
