"""The reconstruction of a scan together with its white scan, dark scan and known spectra."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from spyrit_deepem.acquisition.layouts import SPLIT_LAYOUTS
from spyrit_deepem.acquisition.measurements import Measurements
from spyrit_deepem.acquisition.scan import Acquisition
from spyrit_deepem.calibration.readings import CalibrationOptions, ScanReadings
from spyrit_deepem.networks.model import Model
from spyrit_deepem.networks.pseudo_inverse import PseudoInverseModel
from spyrit_deepem.operators.base import Operator
from spyrit_deepem.pipeline import (
    PipelineOptions,
    PipelineOutput,
    calibrate_batch,
    reconstruct_calibration,
)
from spyrit_deepem.quantification.fit import Fit, Images
from spyrit_deepem.quantification.transforms import subtract_dark, unmix_channels
from spyrit_deepem.solvers.cache import get_operator_cache

#: In nm: the round-off of wavelengths that were stored as text, far below a channel's width.
_WAVELENGTH_TOLERANCE = 0.01


def check_reference(name: str, reference: Acquisition, scan: Acquisition) -> None:
    """Check that the white or the dark scan has the patterns and the channels of ``scan``."""
    check_scan_type(reference, name)
    if reference.patterns != scan.patterns:
        raise ValueError(f"{name} has {reference.patterns!r}; expected {scan.patterns!r}")
    channel_shape = () if scan.wavelengths is None else scan.wavelengths.shape
    if reference.batch_shape not in (scan.batch_shape, channel_shape):
        raise ValueError(
            f"{name} has the batch shape {reference.batch_shape}; expected that of the scan, "
            f"{scan.batch_shape}, or that of its channels, {channel_shape}"
        )
    if scan.wavelengths is not None and reference.wavelengths is not None:
        difference = np.abs(reference.wavelengths - scan.wavelengths).max()
        if difference > _WAVELENGTH_TOLERANCE:
            raise ValueError(f"the wavelengths of {name} differ from the scan's by {difference:g}")


def check_scan_type(scan: object, name: str) -> None:
    """Raise ``TypeError`` unless the parameter ``name`` is an :class:`Acquisition`."""
    if not isinstance(scan, Acquisition):
        raise TypeError(f"{name} must be an Acquisition (see read), got {type(scan).__name__}")


def build_pipeline_options(scan: Acquisition, joint: bool, corrections: bool) -> PipelineOptions:
    """Describe the channels and the frames of ``scan`` to the pipeline."""
    is_spectral = joint and scan.wavelengths is not None
    return PipelineOptions(
        CalibrationOptions(corrections=corrections),
        channel_count=scan.batch_shape[-1] if is_spectral else 1,
        joint=is_spectral,
        frame_count=scan.batch_shape[0] if joint and scan.is_video else 1,
        output_device=torch.device("cpu"),
    )


def fit_scans(
    scans: dict[str, Acquisition],
    spectra: Tensor | None,
    patterns: Operator,
    model: Model,
    options: PipelineOptions,
    device: torch.device,
) -> tuple[Fit, PipelineOutput]:
    """Calibrate each scan once, and reconstruct the sample and any white scan.

    Args:
        scans: The scan ``"sample"``, and optionally ``"white"`` and ``"dark"``.
        spectra: The ``(K, L)`` endmembers, or None.
        patterns: The patterns, on the grid of the images.
        model: The reconstruction model, on ``device``.
        options: The choices of the pipeline.
        device: Where to compute.

    Returns:
        The fit, and the output for the sample, with the diagnostics of all scans.
    """
    scan = scans["sample"]
    cache = get_operator_cache(scan.patterns)
    calibrations = {
        name: calibrate_batch(ScanReadings(item, device), cache, options)
        for name, item in scans.items()
    }
    calibration = calibrations.pop("sample")
    reference_diagnostics = tuple(
        replace(item, description=f"in the {name} scan, {item.description}", indices=(), images=())
        for name, reference in calibrations.items()
        for item in reference.diagnostics
    )
    calibration = replace(calibration, diagnostics=calibration.diagnostics + reference_diagnostics)
    dark = calibrations["dark"].measurements if "dark" in scans else None

    def reconstruct_rows(
        rows: Measurements, spectra: Tensor | None, options: PipelineOptions
    ) -> tuple[Images, PipelineOutput]:
        if spectra is not None:
            rows = unmix_channels(rows, spectra)
            options = replace(options, joint=False, channel_count=len(spectra))
        transformed = replace(calibration, measurements=rows)
        output = reconstruct_calibration(transformed, cache, model, options)
        rows = rows.rescale_to_finer_grid(patterns.pixel_count / scan.patterns.pixel_count)
        return Images(_move_to_cpu(rows), output.image, output.std), output

    white = None
    if "white" in scans:
        white_channels = subtract_dark(calibrations["white"].measurements, dark)
        lamp = None
        if spectra is not None:
            # The illumination is one spectrum times one image, which divides every abundance map.
            lamp = white_channels.mean.cpu().double().view(-1, spectra.shape[1]).mean(0, True)
            spectra = spectra * lamp
        white, _ = reconstruct_rows(white_channels, lamp, replace(options, frame_count=1))
    channels = subtract_dark(calibration.measurements, dark)
    sample, output = reconstruct_rows(channels, spectra, options)
    fit = Fit(
        patterns=patterns,
        operator=(options.output_cache or cache).operator,
        channels=_move_to_cpu(channels),
        sample=sample,
        white=white,
        dark=None if dark is None else _move_to_cpu(dark),
        spectra=spectra,
        has_flux=scan.patterns.has_redundant_sums and scan.layout in SPLIT_LAYOUTS,
        is_completed=not isinstance(model, PseudoInverseModel),
    )
    return fit, output


def _move_to_cpu(rows: Measurements) -> Measurements:
    """Return only the fields of ``rows`` that a result needs, on the CPU."""
    return Measurements(rows.values.cpu(), rows.variance.cpu(), rows.mean.cpu())
