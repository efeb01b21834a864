"""The channels of a cube as a few component images, which are reconstructed instead of them.

Each channel is whitened by its noise, and the singular vectors above the noise edge are kept. A
channel that they do not explain is reconstructed separately, and so is a whole cube of unrelated
channels.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from spyrit_deepem.acquisition.measurements import Measurements
from spyrit_deepem.operators.base import Operator
from spyrit_deepem.solvers.cache import OperatorCache
from spyrit_deepem.spectral.bands import Bands, recover_bands
from spyrit_deepem.spectral.decomposition import Decomposition
from spyrit_deepem.spectral.low_rank import LowRank, truncate_at_noise_edge
from spyrit_deepem.spectral.model_selection import is_joint_error_lower, is_joint_model_likelier
from spyrit_deepem.spectral.shared_noise import estimate_component_noise
from spyrit_deepem.spectral.whitening import WhitenedCube, whiten_cube
from spyrit_deepem.utils.precision import use_full_precision
from spyrit_deepem.utils.tensors import get_differential

#: With fewer patterns, errors in the channels' noise levels are classified as components.
_MIN_PATTERN_COUNT = 32
#: A channel is unexplained if its residual variance exceeds its noise by this factor over √M. Each
#: has a relative standard error of √(2/M), so that is 6 standard errors of their ratio.
_MAX_RESIDUAL_EXCESS = 12.0
#: A channel holds a narrow line if its leverage exceeds both this value and this multiple of the
#: median. Such a channel gains nothing from the others.
_MIN_LINE_LEVERAGE = 0.15
_MIN_LINE_LEVERAGE_RATIO = 5.0
#: The minimum fraction of a component's channels that is assumed to have measured a pattern,
#: which keeps its variance finite.
_MIN_COVERAGE = 1e-3


def _combine_images(spectra: Tensor, images: Tensor) -> Tensor:
    """Compute ``spectra @ images``. For a large cube, most of the time goes to page faults."""
    with use_full_precision(images):
        if images.requires_grad or spectra.requires_grad or not images.is_cpu:
            return spectra @ images
        # NumPy requests huge pages, which halves the time for a large cube.
        cube = np.empty((len(spectra), images.shape[1]), images.numpy().dtype)
        return torch.mm(spectra, images, out=torch.from_numpy(cube))


@dataclass(frozen=True)
class Subspace:
    """A cube as the sum of r component images and k faint bands, each with its spectrum.

    Attributes:
        components: The measurements of the component images.
        spectra: ``(L, r)``.
        operator: The operator of the images.
        bands: The faint bands, with their spectra in the units of the channels.
        pixel_variance: ``(L, 1)``: the error variance that fitted spectra add to a pixel.
        separate_rows: The channels to reconstruct separately, if there are any.
    """

    components: Measurements
    spectra: Tensor
    operator: Operator
    bands: Sequence[Bands] = ()
    pixel_variance: Tensor | None = None
    separate_rows: Tensor | None = None

    def expand_images(self, images: Tensor, measurements: Measurements) -> Tensor:
        """Combine the component images into the cube. Each channel keeps its measured mean.

        Args:
            images: ``(r, *shape)``: the reconstruction of :attr:`components`.
            measurements: The L channels.

        Returns:
            The cube, of shape ``(L, *shape)``.
        """
        shape = images.shape[1:]
        band_images = [band.images.flatten(1) for band in self.bands]
        contrast = torch.cat([images.flatten(1) - self.components.mean, *band_images])
        if self.operator.dc_index is not None:
            # The constant pattern measures the mean directly, so the images must not change it.
            visible_pixels = self.operator.select_visible_pixels(contrast.unflatten(1, shape))
            contrast = contrast - visible_pixels.mean(1, keepdim=True)
        band_spectra = [band.spectra for band in self.bands]
        spectra = torch.cat([self.spectra, *band_spectra, measurements.mean], 1)
        flat_image = torch.ones_like(contrast[:1])
        cube = _combine_images(spectra, torch.cat([contrast, flat_image]))
        return cube.unflatten(1, shape)

    def expand_std(self, stds: Tensor) -> Tensor:
        """Convert the errors ``(r, *shape)`` of the component images to those of the cube."""
        spectra = torch.cat([self.spectra, *(band.spectra for band in self.bands)], 1)
        band_stds = [band.noise_std for band in self.bands]
        variances = torch.cat([stds, *band_stds]).flatten(1).square()
        variance = _combine_images(spectra.square(), variances)
        if self.pixel_variance is not None:
            variance += self.pixel_variance
        return variance.sqrt_().unflatten(1, stds.shape[1:])


def _find_separate_channels(decomposition: Decomposition) -> Tensor:
    """Return the channels that the subspace does not explain, or that dominate a component."""
    cube = decomposition.cube
    tolerance = 1 + _MAX_RESIDUAL_EXCESS / math.sqrt(cube.pattern_count)
    is_unexplained = decomposition.residual_variance > tolerance * cube.noise_variance
    leverage = decomposition.leverage
    min_leverage = (_MIN_LINE_LEVERAGE_RATIO * leverage.median()).clamp_min(_MIN_LINE_LEVERAGE)
    return cube.is_excluded | (is_unexplained | (leverage > min_leverage))[:, 0]


def _build_components(
    low_rank: LowRank, noise_root: Tensor | None, cube: WhitenedCube
) -> tuple[Measurements, Tensor, Tensor]:
    """Scale and mix the components so that their noise has unit variance.

    Returns:
        Their measurements, the ``(r, L)`` map from the whitened channels to them, and their
        ``(L, r)`` whitened spectra.
    """
    factor, variance = low_rank.compute_bias_correction()
    noise_std = variance.sqrt()
    mixing = torch.diag(factor[:, 0] / noise_std[:, 0])
    spectra = low_rank.basis * noise_std.T
    if noise_root is not None:
        mixing = torch.linalg.solve(noise_root, mixing)
        spectra = spectra @ noise_root
    mean = mixing @ (low_rank.basis.T @ cube.mean)
    # Networks have learned that light is positive, so each component gets a positive mean.
    signs = torch.where(mean < 0, -1, 1)
    mixing = signs * mixing
    projection = mixing @ low_rank.basis.T
    components = cube.build_measurements(mixing @ low_rank.weights, signs * mean)
    if cube.is_present is not None:
        channel_weights = projection.square() / projection.square().sum(1, keepdim=True)
        coverage = channel_weights @ cube.is_present.to(mean.dtype)
        variance = cube.pattern_variance / coverage.clamp_min(_MIN_COVERAGE)
        components = replace(components, variance=variance)
    return components, projection, spectra * signs.T


def _fit_constant_subspace(
    measurements: Measurements, cache: OperatorCache
) -> tuple[Subspace, Tensor] | None:
    """Return the subspace, and the ``(r, L)`` map from the channels to its components."""
    cube = whiten_cube(measurements)
    low_rank = truncate_at_noise_edge(cube.values)
    if low_rank.rank == 0 or not is_joint_model_likelier(cube, low_rank, cache):
        return None
    decomposition = Decomposition.from_low_rank(cube, low_rank)
    noise_root = estimate_component_noise(decomposition, measurements.noise_sample, cache)
    components, projection, whitened_spectra = _build_components(low_rank, noise_root, cube)
    spectra = cube.channel_std * whitened_spectra
    has_shared_noise = noise_root is not None
    if has_shared_noise and not is_joint_error_lower(measurements, components, spectra, cache):
        return None
    is_separate = _find_separate_channels(decomposition)
    bands, is_separate = recover_bands(decomposition, is_separate, measurements, cache)
    # Each spectrum is fitted to the noise of its channel, except that the mean fixes one of them.
    spectrum_variance = measurements.mean_variance / cache.operator.pixel_count**2
    subspace = Subspace(
        components=components,
        spectra=spectra,
        bands=bands,
        pixel_variance=(low_rank.rank - 1) * spectrum_variance,
        separate_rows=is_separate.nonzero()[:, 0] if is_separate.any() else None,
        operator=cache.operator,
    )
    return subspace, projection / cube.channel_std.T


def fit_subspace(measurements: Measurements, cache: OperatorCache) -> Subspace | None:
    """Decompose the channels of one cube into component images.

    Gradients reach the measurements through the components. The spectra and the images of faint
    bands are treated as constants.

    Args:
        measurements: The L channels, in the order of their wavelengths.
        cache: Their operator, which must accept a batch of any size.

    Returns:
        The subspace, or None if the channels are better reconstructed separately.
    """
    values = measurements.values
    if len(measurements) < 2 or cache.operator.count < _MIN_PATTERN_COUNT:
        return None
    with torch.no_grad(), use_full_precision(values):
        # A copy, since cached properties would otherwise lose their gradients.
        subspace_fit = _fit_constant_subspace(replace(measurements), cache)
    if subspace_fit is None:
        return None
    subspace, projection = subspace_fit
    if not (torch.is_grad_enabled() and values.requires_grad):
        return subspace
    value_change = projection @ get_differential(values)
    mean_change = projection @ get_differential(measurements.mean)
    components = subspace.components
    components = replace(
        components, values=components.values + value_change, mean=components.mean + mean_change
    )
    return replace(subspace, components=components)
