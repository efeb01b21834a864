"""Simulation of scans."""

import math

import torch
from torch import Tensor

from spyrit_deepem.acquisition.detector import Detector
from spyrit_deepem.acquisition.layouts import (
    convert_pairs_to_blocks,
    demodulate_readings,
    resolve_layout,
)
from spyrit_deepem.acquisition.scan import Acquisition, check_detector_type, check_patterns_type
from spyrit_deepem.operators.base import Patterns
from spyrit_deepem.operators.hadamard import HadamardPatterns
from spyrit_deepem.utils.chunks import get_chunk_size, map_chunks
from spyrit_deepem.utils.tensors import RealArray, to_real_tensor


def _compute_light(scene: Tensor, patterns: Patterns, layout: str) -> Tensor:
    """Compute the noiseless reading of each pattern that is displayed in ``layout``."""
    images = scene.reshape(-1, *patterns.shape)
    chunk_size = get_chunk_size(patterns.pixel_count, scene)
    (light,) = map_chunks(lambda rows: [patterns.light(images[rows])], len(images), chunk_size)
    if layout == "single":
        is_hadamard = isinstance(patterns.line_patterns or patterns, HadamardPatterns)
        if not is_hadamard and light[:, 1::2].any():
            raise ValueError(
                "layout 'single' displays each row of the matrix once, so it requires "
                "non-negative patterns; use 'pairs' or 'differences' for signed ones"
            )
        light = light[:, 0::2]
    batch_shape = scene.shape[: -len(patterns.shape)]
    return light.reshape(*batch_shape, -1)


def simulate(
    images: RealArray,
    patterns: Patterns,
    alpha: float = 10.0,
    *,
    wavelengths: RealArray | None = None,
    detector: Detector | None = None,
    repeats: int = 1,
    seed: int | None = 0,
    layout: str = "pairs",
    frames: bool = False,
    rgb: bool = False,
) -> Acquisition:
    r"""Simulate a scan of images.

    .. math:: y = g \, \mathrm{Poisson}(\alpha H^\pm f) + \mathcal{N}(\mu, \sigma^2)

    The scan does not store the detector, so it is reconstructed as a real one would be.

    Args:
        images: Non-negative images :math:`f` of shape ``(..., h, w)``, in which 1 is white.
        patterns: The patterns to display.
        alpha: The photons from a white pixel during one pattern. ``math.inf`` gives the noiseless
            :math:`H^\pm f`.
        wavelengths: ``(L,)``, if the axis before the image axes is spectral.
        detector: The noise model; by default, an ideal photon counter.
        repeats: The number of passes over the patterns.
        seed: The seed of the noise; None uses torch's global generator.
        layout: The arrangement of the readings; see :class:`Acquisition`.
        frames: Whether the first axis of ``images`` is time.
        rgb: Whether the axis before the image axes holds red, green and blue.

    Returns:
        The scan. Its counts are a NumPy array, or a tensor if ``images`` is on an accelerator.

    Raises:
        TypeError: If ``patterns`` or ``detector`` has another type.
        ValueError: If ``alpha`` or ``repeats`` is not positive, or ``images`` is negative or does
            not match the patterns.

    Example:
        >>> from spyrit_deepem import HadamardPatterns
        >>> simulate(torch.rand(3, 16, 16), HadamardPatterns(16, 64)).counts.shape
        (3, 128)
    """
    check_patterns_type(patterns)
    check_detector_type(detector)
    scene = to_real_tensor(images, "images").detach()
    patterns.check_images(scene)
    if not alpha > 0 or repeats < 1:
        raise ValueError(f"alpha and repeats must be positive, got {alpha} and {repeats}")
    layout = resolve_layout(layout, patterns)
    light = _compute_light(scene, patterns, layout)
    generator = None if seed is None else torch.Generator(scene.device).manual_seed(seed)
    detector = detector or Detector()
    passes = []
    for _ in range(repeats):
        counts = light if math.isinf(alpha) else detector.record(alpha * light, generator)
        if layout == "blocks":
            counts = convert_pairs_to_blocks(counts, patterns)
        elif layout == "differences":
            counts = demodulate_readings(counts, patterns)
        passes.append(counts.numpy() if counts.is_cpu else counts)
    return Acquisition.from_repeats(
        passes, patterns, wavelengths, layout=layout, frames=frames, rgb=rgb
    )
