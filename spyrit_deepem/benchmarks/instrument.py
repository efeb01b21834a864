"""A simulated SPAS instrument: its spectrometer's noise, and its files."""

import json
from pathlib import Path

import numpy as np
import torch

from spyrit_deepem.acquisition.detector import Detector
from spyrit_deepem.acquisition.simulation import simulate
from spyrit_deepem.io.scans.spas import METADATA_SUFFIX, SPECTRA_SUFFIX
from spyrit_deepem.operators.hadamard import HadamardPatterns
from spyrit_deepem.scenes import spectral_cube
from spyrit_deepem.utils.files import PathLike

#: The number of channels of the spectrometer.
SPAS_CHANNEL_COUNT = 2048
#: The spectrometer at 695 nm.
SPAS_DETECTOR = Detector(gain=0.766, dark=739.0, read_std=16.9)
#: The default of :func:`simulate`; a 64×64 scan then stays below the 16-bit full scale.
_PHOTONS_PER_WHITE_PIXEL = 10


# The parameter names are part of the released interface.
def write_spas(folder: PathLike, size: int, channels: int) -> Path:
    """Simulate a complete scan of a generated cube, and write it in the format of SPAS.

    Args:
        folder: The directory to create, whose name is that of the scan.
        size: The image side.
        channels: The number of spectral channels.

    Returns:
        The directory.

    Raises:
        FileExistsError: If the directory exists.

    Example:
        >>> import tempfile
        >>> from spyrit_deepem import read
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     read(write_spas(Path(directory, "obj_cat"), 16, 4)).counts.shape
        (4, 512)
    """
    cube, wavelengths = spectral_cube(channels, size)
    patterns = HadamardPatterns(size)
    scan = simulate(cube, patterns, _PHOTONS_PER_WHITE_PIXEL, detector=SPAS_DETECTOR)
    spectra = np.ascontiguousarray(scan.counts.T, np.float64)
    pattern_ids = 2 * patterns.indices[:, None] + torch.arange(2)
    metadata = [
        {"class_description": "Metadata", "pattern_prefix": f"Walsh_{size}x{size}"},
        {
            "class_description": "Acquisition parameters",
            "pattern_dimension_x": size,
            "pattern_dimension_y": size,
            "patterns": str(pattern_ids.flatten().tolist()),
            "wavelengths": str(wavelengths.tolist()),
        },
    ]
    directory = Path(folder)
    directory.mkdir(parents=True)
    np.savez_compressed(directory / f"{directory.name}{SPECTRA_SUFFIX}", spectral_data=spectra)
    (directory / f"{directory.name}{METADATA_SUFFIX}").write_text(json.dumps(metadata))
    return directory
