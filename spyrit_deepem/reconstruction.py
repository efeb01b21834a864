"""The reconstruction of a scan."""

import copy
import os
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import chain

import torch
from torch import Tensor

from spyrit_deepem.acquisition.scan import Acquisition
from spyrit_deepem.fitting import (
    build_pipeline_options,
    check_reference,
    check_scan_type,
    fit_scans,
)
from spyrit_deepem.io.priors import load_prior
from spyrit_deepem.networks.checkpoint import BUILT_IN_MODELS, load_model
from spyrit_deepem.networks.linear import LinearModel
from spyrit_deepem.networks.model import Model
from spyrit_deepem.operators.base import Operator
from spyrit_deepem.operators.blur import BlurredOperator
from spyrit_deepem.pipeline import (
    PipelineOutput,
)
from spyrit_deepem.quantification.transforms import parse_endmembers
from spyrit_deepem.result import Result
from spyrit_deepem.solvers.cache import OperatorCache, get_operator_cache
from spyrit_deepem.solvers.priors import DensePrior, StationaryPrior
from spyrit_deepem.utils.files import PathLike
from spyrit_deepem.utils.tensors import RealArray, check_array_size, resolve_device, to_real_tensor


@lru_cache(maxsize=8)
def _load_built_in_model(name: str, device: torch.device) -> Model:
    return load_model(name).to(device)


def _prepare_model(model: PathLike | Model, device: torch.device) -> Model:
    """Return the model in evaluation mode on ``device``, without modifying the caller's object."""
    if isinstance(model, str) and model in BUILT_IN_MODELS:
        return _load_built_in_model(model, device)
    if not isinstance(model, Model):
        return load_model(model).to(device)
    is_training = any(layer.training for layer in model.modules())
    tensors = chain(model.parameters(), model.buffers())
    if is_training or any(tensor.device != device for tensor in tensors):
        return copy.deepcopy(model).to(device).eval()
    return model


def _build_output_cache(
    operator: Operator, model: Model, prior: PathLike | StationaryPrior | DensePrior | None
) -> OperatorCache:
    """Return the operator of the output grid, with the data step for ``prior``."""
    if prior is None:
        return get_operator_cache(operator)
    if not isinstance(model, LinearModel):
        raise ValueError(
            "prior requires model='linear' (--model linear), because a network is trained for its "
            f"own prior; got a {model.kind!r} model"
        )
    return OperatorCache(
        operator, load_prior(prior) if isinstance(prior, str | os.PathLike) else prior
    )


def _describe_prior(prior: PathLike | StationaryPrior | DensePrior | None) -> str:
    if prior is None:
        return "built-in"
    return os.fspath(prior) if isinstance(prior, str | os.PathLike) else type(prior).__name__


def _warn_about_faults(scan: Acquisition, output: PipelineOutput) -> None:
    missing_count = int(output.missing_count.sum())
    if missing_count:
        group_count = scan.patterns.count // scan.patterns.demodulation.shape[1]
        pair_count = len(output.missing_count) * group_count * len(scan.passes)
        message = f"{missing_count} of {pair_count} pairs have a saturated or missing reading"
        warnings.warn(message, stacklevel=3)
    for diagnostic in output.diagnostics:
        if diagnostic.kind == "inconsistent":
            warnings.warn(f"the image is unreliable; {diagnostic}", stacklevel=3)


def reconstruct(
    scan: Acquisition,
    model: PathLike | Model = "best",
    *,
    joint: bool = True,
    uncertainty: bool = False,
    corrections: bool = True,
    prior: PathLike | StationaryPrior | DensePrior | None = None,
    wavelength_range: Sequence[float] | None = None,
    binning: int = 1,
    size: int | tuple[int, int] | None = None,
    psf: RealArray | None = None,
    white: Acquisition | None = None,
    dark: Acquisition | None = None,
    endmembers: RealArray | None = None,
    device: str | torch.device | None = None,
) -> Result:
    """Reconstruct a scan, with its noise and brightness estimated from the scan itself.

    Args:
        scan: An :class:`Acquisition`, such as :func:`read` returns.
        model: ``"best"``, ``"fast"``, ``"linear"`` (the exact data step alone), ``"pinv"`` (the
            plain inverse of the corrected readings), the path of a checkpoint, or the model of
            one. A model object is not modified.
        joint: Whether to reconstruct the channels of a scan with wavelengths together, and
            likewise the neighbouring frames of a video.
        uncertainty: Whether to estimate each pixel's standard deviation, ``result.std``.
        corrections: Whether to correct the faults that the scan reveals, which are listed in
            ``result.diagnostics``. If false, the readings are used as they are.
        prior: For ``"linear"``, a prior from :func:`fit_prior` or the path of one, to use instead
            of the built-in prior. Its amplitude is fitted to each image.
        wavelength_range: The lowest and the highest wavelength to keep.
        binning: The number of neighbouring channels to sum.
        size: The side of a finer grid to reconstruct on. The flux is preserved, so the counts per
            pixel decrease.
        psf: The blur of the optics, in pixels of the result: the standard deviation of a Gaussian,
            or a kernel with odd sides, whose sum is normalised to 1. The result is the sharp scene.
        white: A scan of a white reference, with the same patterns, channels and exposure. The
            images are divided by it, and are NaN where it is unlit.
        dark: Such a scan without the illumination, which is subtracted from ``scan`` and ``white``.
        endmembers: ``(K, L)``: known spectra, at the channels that remain after
            ``wavelength_range`` and ``binning``. The result holds the abundance map of each, in
            counts per unit of its spectrum. With ``white``, the spectra are reflectances.
        device: Where to compute; by default, on the device of the counts.

    Returns:
        The images, in detector counts per pixel unless ``white`` or ``endmembers`` is given. An
        image without a usable measurement is NaN.

    Shape:
        Counts of shape ``(..., T)`` give ``result.image`` of shape ``(..., h, w)``. With
        ``endmembers``, counts ``(..., L, T)`` give ``(..., K, h, w)``.

    Raises:
        TypeError: If ``scan``, ``white`` or ``dark`` is not an :class:`Acquisition`.
        ValueError: If the model does not accept the patterns or the prior, another argument does
            not match the scan, no image has a usable measurement, or the result would exceed 2³⁰
            values.

    Example:
        >>> import spyrit_deepem as em
        >>> scan = em.simulate(em.samples.photograph("camera", 32), em.HadamardPatterns(32, 256))
        >>> reconstruct(scan).image.shape
        (32, 32)
    """
    check_scan_type(scan, "scan")
    scans = {"sample": scan.select(wavelength_range, binning)}
    for name, reference in (("white", white), ("dark", dark)):
        if reference is not None:
            check_reference(name, reference, scan)
            scans[name] = reference.select(wavelength_range, binning)
    scan = scans["sample"]
    spectra = None if endmembers is None else parse_endmembers(endmembers, scan.wavelengths)
    if device is None:
        device = scan.passes[0].device if isinstance(scan.passes[0], Tensor) else "cpu"
    device = resolve_device(device)
    patterns = scan.patterns if size is None else scan.patterns.on_grid(size)
    batch_shape = scan.batch_shape if spectra is None else (*scan.batch_shape[:-1], len(spectra))
    shape = (*batch_shape, *patterns.shape)
    check_array_size(shape, "the result")
    operator = patterns if psf is None else BlurredOperator(patterns, psf)
    network = _prepare_model(model, device)
    network.check_operator(operator)
    options = replace(
        build_pipeline_options(scan, joint, corrections),
        uncertainty=uncertainty,
        output_cache=_build_output_cache(operator, network, prior),
    )
    with torch.inference_mode():
        fit, output = fit_scans(scans, spectra, patterns, network, options, device)
        image, std = fit.divide_by_white()
    _warn_about_faults(scan, output)
    settings: dict[str, object] = {
        "model": network.kind if isinstance(model, Model) else str(model),
        "calibration": "from the scan" if scan.detector is None else "given",
        "joint": bool(joint),
        "uncertainty": bool(uncertainty),
        "corrections": bool(corrections),
        "prior": _describe_prior(prior),
        "wavelength_range": None if wavelength_range is None else [*map(float, wavelength_range)],
        "binning": int(binning),
        "size": None if size is None else list(operator.shape),
        "psf": None if psf is None else to_real_tensor(psf, "psf").tolist(),
        "white": None if white is None else white.source,
        "dark": None if dark is None else dark.source,
        "endmembers": None if spectra is None else len(spectra),
        "device": str(device),
        "layout": scan.layout,
        "repeats": len(scan.passes),
        "patterns": scan.patterns.count,
        "source": scan.source,
    }
    return Result(
        image=image.numpy().reshape(shape),
        std=None if std is None else std.contiguous().numpy().reshape(shape),
        noise_std=fit.channels.mean_variance.sqrt().numpy().reshape(scan.batch_shape),
        drift=output.drift.numpy().reshape(scan.batch_shape),
        missing_pairs=int(output.missing_count.sum()),
        rank=output.rank,
        settings=settings,
        scan=scan,
        fit=fit,
        diagnostics=output.diagnostics,
    )
