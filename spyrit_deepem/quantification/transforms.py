"""Linear transforms of the measurements: dark subtraction and spectral unmixing."""

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import normalize

from spyrit_deepem.acquisition.measurements import Measurements
from spyrit_deepem.utils.chunks import map_chunks
from spyrit_deepem.utils.tensors import RealArray, check_finite, to_real_tensor

#: Added to each channel's variance in the weights, as a fraction of the mean variance, so that a
#: dead or nearly dark channel cannot dominate the fit.
_VARIANCE_FLOOR_FRACTION = 0.1
#: Spectra of unit norm with a smaller singular value are dependent within float32 round-off.
_MIN_SINGULAR_VALUE = 1e-5


def tile_row_indices(row_count: int, total_count: int) -> Tensor:
    """Index the rows of a reference scan for a batch that holds a whole number of its copies."""
    return torch.arange(total_count) % row_count


def subtract_dark(measurements: Measurements, dark: Measurements | None) -> Measurements:
    """Subtract the measurements of a dark scan, and add its noise variance."""
    if dark is None:
        return measurements
    dark = dark[tile_row_indices(len(dark), len(measurements))]
    variance = measurements.variance + dark.variance
    values = (measurements.values - dark.values).where(variance.isfinite(), 0)
    return replace(
        measurements, values=values, variance=variance, mean=measurements.mean - dark.mean
    )


def parse_endmembers(endmembers: RealArray, wavelengths: NDArray[np.float64] | None) -> Tensor:
    """Convert ``endmembers`` to ``(K, L)`` float64 spectra.

    Raises:
        ValueError: If they do not have a finite value at each of the L ``wavelengths``, or are
            linearly dependent.
    """
    if wavelengths is None:
        raise ValueError("endmembers requires a scan with wavelengths")
    spectra = torch.atleast_2d(to_real_tensor(endmembers, "endmembers").detach().cpu().double())
    if spectra.shape[1:] != wavelengths.shape or len(spectra) == 0:
        raise ValueError(
            f"endmembers has shape {tuple(spectra.shape)}; expected (K, {len(wavelengths)}): "
            "one value for each channel, after wavelength_range and binning"
        )
    check_finite(spectra, "endmembers")
    rank = torch.linalg.matrix_rank(normalize(spectra), _MIN_SINGULAR_VALUE)
    if rank < len(spectra):
        raise ValueError(f"the {len(spectra)} endmembers are linearly dependent: rank {rank}")
    return spectra


def _fit_spectra(values: Tensor, variance: Tensor, spectra: Tensor) -> tuple[Tensor, Tensor]:
    """Fit ``(K, L)`` spectra to each column of ``(L, M)`` values, from its present channels.

    Returns:
        The coefficients and their variance, which is infinite if they are not determined.
    """
    norms = spectra.norm(dim=1, keepdim=True)
    unit_spectra = spectra / norms
    finite_variance = variance.cpu().double().nan_to_num(posinf=0)
    floor = _VARIANCE_FLOOR_FRACTION * finite_variance.mean()
    weights = (floor / (finite_variance + floor)).nan_to_num(1) * variance.cpu().isfinite()
    products = unit_spectra[:, None] * unit_spectra
    normal_matrices = (products @ weights).movedim(-1, 0)
    inverses = torch.linalg.pinv(normal_matrices, hermitian=True)
    projections = unit_spectra @ (weights * values.cpu())
    coefficients = (inverses @ projections.T[..., None])[..., 0].T
    noise_matrices = (products @ (weights.square() * finite_variance)).movedim(-1, 0)
    variances = (inverses @ noise_matrices @ inverses).diagonal(dim1=1, dim2=2).T
    is_determined = torch.linalg.matrix_rank(normal_matrices, hermitian=True) == len(spectra)
    coefficients = (coefficients / norms).where(is_determined, 0)
    variances = (variances / norms.square()).where(is_determined, torch.inf)
    return coefficients.to(values), variances.to(values)


def unmix_channels(measurements: Measurements, spectra: Tensor) -> Measurements:
    """Convert the L channels of each cube to the measurements of its K abundance maps."""

    def unmix_cube(cubes: slice) -> list[Tensor]:
        cube = measurements[cubes.start * spectra.shape[1] : cubes.stop * spectra.shape[1]]
        values, variance = _fit_spectra(cube.values, cube.variance, spectra)
        channel_variance = cube.mean_variance.masked_fill(cube.is_empty[:, None], torch.inf)
        mean, pooled_variance = _fit_spectra(cube.mean, channel_variance, spectra)
        if cube.noise_sample is not None:
            # Noise that the channels share, such as that of the lamp, does not average out.
            noise = normalize(cube.noise_sample) * cube.mean_variance.sqrt()
            energy = _fit_spectra(noise, channel_variance, spectra)[0].square().sum(1, keepdim=True)
            variance = variance * (energy / pooled_variance).nan_to_num(1).clamp_min(1)
        return [values[None], variance[None], mean[None]]

    parts = map_chunks(unmix_cube, len(measurements) // spectra.shape[1], 1)
    return Measurements(*(part.flatten(0, 1) for part in parts))
