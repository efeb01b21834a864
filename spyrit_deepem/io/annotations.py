"""Readers of what describes a scene or its optics: regions, a blur kernel, and known spectra."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageSequence

from spyrit_deepem.io.arrays import Array, read_array
from spyrit_deepem.io.images import PICTURE_SUFFIXES
from spyrit_deepem.io.scans.table import TABLE_SUFFIXES, read_table


def read_planes(path: Path, name: str) -> Array:
    """Read the unscaled values of a picture or stack, a text matrix, or the array ``name``."""
    if path.suffix.lower() in TABLE_SUFFIXES:
        return read_table(path, numbered_header=False).drop_blank_rows()
    if path.suffix.lower() not in PICTURE_SUFFIXES:
        return read_array(path, [name])
    with Image.open(path) as picture:
        # A palette's indices are the labels, so only colour samples are converted.
        pages = [
            np.array(page.convert("L") if len(page.getbands()) > 1 else page)
            for page in ImageSequence.Iterator(picture)
        ]
    return pages[0] if len(pages) == 1 else np.stack(pages)


def read_endmembers(path: Path, wavelengths: Array) -> Array:
    """Read ``(K, L)`` spectra from an array, or interpolate a table's columns at ``wavelengths``.

    Raises:
        ValueError: If the first column of a table does not span ``wavelengths``.
    """
    if path.suffix.lower() not in TABLE_SUFFIXES:
        return read_array(path, ["endmembers"])
    table = read_table(path).drop_blank_rows()
    nodes, *spectra = table[table[:, 0].argsort()].T
    # The margin allows for wavelengths that were rounded.
    margin = np.ptp(nodes) / len(nodes)
    if not nodes[0] - margin <= wavelengths.min() <= wavelengths.max() <= nodes[-1] + margin:
        raise ValueError(
            f"the first column of {path} spans {nodes[0]:g}..{nodes[-1]:g}; expected the scan's "
            f"wavelengths, {wavelengths.min():g}..{wavelengths.max():g} (see --range)"
        )
    return np.array([np.interp(wavelengths, nodes, spectrum) for spectrum in spectra])
