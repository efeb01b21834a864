"""The input of the result writers: images with their axes and metadata."""

import json
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from spyrit_deepem.io.arrays import Array
from spyrit_deepem.utils.formats import FORMAT_VERSIONS
from spyrit_deepem.utils.safetensors_files import JsonObject

UNITS = "detector counts per pixel"
RGB_CHANNEL_NAMES = ("red", "green", "blue")


@dataclass(frozen=True)
class Cube:
    """Reconstructed images with everything that a file format can record about them.

    Attributes:
        image: The images, of shape ``(..., h, w)``.
        std: The standard deviation of each pixel, or None.
        wavelengths: ``(L,)``, if the axis before the image axes holds channels.
        wavelength_unit: ``"nm"``, or ``"channel"`` if the channels are only numbered.
        upside_down: Whether previews are rotated by 180°.
        settings: JSON-serialisable metadata, which every format stores.
        extras: Further arrays, which only ``.npz`` files store.
        is_video: Whether the first axis is time.
        is_rgb: Whether the channels are red, green and blue.
        units: The unit of the images.
    """

    image: NDArray[np.float32]
    std: NDArray[np.float32] | None
    wavelengths: NDArray[np.float64] | None
    wavelength_unit: str
    upside_down: bool
    settings: JsonObject
    extras: Mapping[str, Array]
    is_video: bool = False
    is_rgb: bool = False
    units: str = UNITS

    @property
    def planes(self) -> NDArray[np.float32]:
        """The images as ``(n, h, w)``, with the leading axes flattened."""
        return self.image.reshape(-1, *self.image.shape[-2:])

    @property
    def hyperstack(self) -> NDArray[np.float32]:
        """The images as ``(frames, channels, h, w)``; other leading axes count as channels."""
        frame_count = len(self.image) if self.is_video else 1
        return self.image.reshape(frame_count, -1, *self.image.shape[-2:])

    def orient_images(self, images: Array) -> Array:
        """Rotate ``(..., h, w)`` as the instrument's lab displays its images."""
        return images[..., ::-1, ::-1] if self.upside_down else images

    def get_channel_wavelengths(self, channel_count: int) -> list[float] | None:
        """Return the wavelengths in nm of ``channel_count`` flattened planes, if they are known."""
        if self.wavelengths is None or self.wavelength_unit != "nm":
            return None
        return np.resize(self.wavelengths, channel_count).tolist()

    def get_channel_names(self, channel_count: int) -> list[str] | None:
        """Return the names of ``channel_count`` flattened planes, or None without channels."""
        if self.wavelengths is None:
            return None
        if self.is_rgb:
            return np.resize(RGB_CHANNEL_NAMES, channel_count).tolist()
        wavelengths = np.resize(self.wavelengths, channel_count)
        return [f"{wavelength:.10g} {self.wavelength_unit}" for wavelength in wavelengths]

    def serialize_metadata(self) -> str:
        """Return the format version, units, axes and settings as one line of ASCII JSON."""
        metadata = {
            "format_version": FORMAT_VERSIONS["result"],
            "units": self.units,
            "shape": self.image.shape,
            "wavelength_unit": self.wavelength_unit,
            "frames": self.is_video,
            "rgb": self.is_rgb,
        }
        return json.dumps(metadata | self.settings)
