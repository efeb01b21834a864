"""The noise of the components of a cube, if its channels share some of theirs.

Whitening assumes independent channels. A lamp's noise is common to all of them, so it does not
average out: a component can hold up to L times the noise variance of a channel.
"""

import math

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn.functional import normalize

from spyrit_deepem.acquisition.measurements import Measurements
from spyrit_deepem.calibration.noise.marginal_likelihood import NoiseBound, estimate_noise_variance
from spyrit_deepem.solvers.cache import OperatorCache
from spyrit_deepem.spectral.decomposition import Decomposition

#: Shared noise is modelled once a variance exceeds, by this factor, the largest that sampling
#: error explains. A smaller error in the noise does not change a reconstruction measurably.
_MIN_VARIANCE_RATIO = 1.25
#: The prior log odds that a bound is exact: pair sums that depend on the pattern are common too.
_EXACT_BOUND_LOG_ODDS = 0.0
#: The likelihood identifies a noise variance if its logarithm has at most this standard error.
#: Noise that is hidden below the signal gives more than 1, and can be ignored.
_MAX_LOG_STD = 0.6


def _measure_covariance(decomposition: Decomposition, noise_sample: Tensor) -> Tensor:
    """Project the correlation between the channels of ``noise_sample`` on the subspace."""
    norms = vector_norm(noise_sample, dim=1, keepdim=True)
    weights = (decomposition.cube.noise_variance.sqrt() / norms).where(norms > 0, 0)
    projection = (weights * decomposition.low_rank.basis).T @ noise_sample
    return projection @ projection.T


def _bound_covariance(decomposition: Decomposition) -> Tensor:
    """Attribute all noise that the residual lacks to a lamp, whose spectrum is that of the flux."""
    cube = decomposition.cube
    direction = normalize(decomposition.low_rank.basis.T @ cube.mean, dim=0)
    independent_variance = decomposition.independent_variance
    shared_variance = (cube.noise_variance - independent_variance).sum().clamp_min(0)
    identity = torch.eye(len(direction)).to(direction)
    return independent_variance * identity + shared_variance * direction @ direction.T


def _tighten_bounds(
    bounds: Tensor, is_measured: bool, measurements: Measurements, cache: OperatorCache
) -> Tensor:
    """Lower the ``(k,)`` noise variances of k images by their marginal likelihood.

    A bound that ``is_measured`` stands unless the likelihood contradicts it. Any other bound may
    only reflect errors in the channels' noise, so the likelihood must identify the noise.
    """
    variance = bounds[:, None]
    if is_measured:
        log_std = torch.full_like(variance, math.sqrt(2 / cache.operator.count))
        bound = NoiseBound(variance, log_std, torch.full_like(variance, _EXACT_BOUND_LOG_ODDS))
        variance = estimate_noise_variance(measurements, cache, bound).variance
    else:
        estimate = estimate_noise_variance(measurements, cache)
        is_identified = estimate.log_std < _MAX_LOG_STD
        variance = variance.minimum(estimate.variance).where(is_identified, 0)
    return variance[:, 0].to(bounds)


def _find_principal_axes(rows: Tensor) -> Tensor:
    return torch.linalg.eigh(rows @ rows.T).eigenvectors.flip(1)


def _decorrelate_images(root: Tensor, noisy_count: int, contrast: Tensor) -> Tensor:
    """Remove from the noisy directions what the others predict, which the lamp does not affect.

    Args:
        root: ``(r, r)``: a square root of the noise covariance, with the noisy directions last.
        noisy_count: Their number.
        contrast: ``(r, M)``: the weights of the components, without their means.

    Returns:
        A matrix that maps uncorrelated images with noise of about unit variance to the components.
    """
    low_noise_count = len(root) - noisy_count
    whitened_rows = torch.linalg.solve(root, contrast)
    low_noise_rows, noisy_rows = whitened_rows.split([low_noise_count, noisy_count])
    low_noise_axes = _find_principal_axes(low_noise_rows)
    low_noise_rows = low_noise_axes.T @ low_noise_rows
    low_noise_energies = low_noise_rows.square().sum(1).clamp_min(1)
    slopes = noisy_rows @ low_noise_rows.T / low_noise_energies
    noisy_axes = _find_principal_axes(noisy_rows - slopes @ low_noise_rows)
    mixing = torch.block_diag(low_noise_axes, noisy_axes)
    mixing[low_noise_count:, :low_noise_count] = slopes
    return root @ mixing


def estimate_component_noise(
    decomposition: Decomposition, noise_sample: Tensor | None, cache: OperatorCache
) -> Tensor | None:
    """Estimate the noise of the components, as a square root of its covariance.

    The noise sample, such as the pair sums, gives the covariance on an ideal rig, and an upper
    bound on any other. Without one, the residual gives a bound. The marginal likelihood of each
    noisy direction then lowers its bound.

    Args:
        decomposition: The whitened cube and its components.
        noise_sample: ``(L, K)``: values without signal that are correlated as the noise is.
        cache: The operator.

    Returns:
        The ``(r, r)`` map from uncorrelated images with noise of unit variance to the components,
        or None if the channels share no noise.
    """
    cube = decomposition.cube
    low_rank = decomposition.low_rank
    if noise_sample is None:
        covariance = _bound_covariance(decomposition)
    else:
        covariance = _measure_covariance(decomposition, noise_sample.to(low_rank.basis))
    variances, directions = torch.linalg.eigh(covariance)
    sampling_edge = (1 + math.sqrt(low_rank.rank / cube.pattern_count)) ** 2
    threshold = _MIN_VARIANCE_RATIO * sampling_edge
    is_noisy = variances > threshold
    if not is_noisy.any():
        return None
    means = low_rank.basis.T @ cube.mean
    noisy_axes = directions[:, is_noisy].T
    noisy_images = cube.build_measurements(noisy_axes @ low_rank.weights, noisy_axes @ means)
    is_measured = noise_sample is not None
    variances[is_noisy] = _tighten_bounds(variances[is_noisy], is_measured, noisy_images, cache)
    if variances.max() <= threshold:
        return None
    root = directions * variances.clamp_min(decomposition.independent_variance).sqrt()
    flat_response = cache.operator.get_flat_response(root) * cube.pattern_weights
    contrast = low_rank.weights - means * flat_response
    return _decorrelate_images(root, int(is_noisy.sum()), contrast)
