"""The choice between the joint and the separate reconstruction of a cube."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from spyrit_deepem.acquisition.measurements import Measurements
from spyrit_deepem.solvers.amplitude import VarianceBands
from spyrit_deepem.solvers.cache import OperatorCache
from spyrit_deepem.spectral.low_rank import LowRank
from spyrit_deepem.spectral.whitening import WhitenedCube

#: The log-likelihood gain per informative measurement that the joint model must reach, because
#: networks gain less on a mixture of images than on a natural image.
_MIN_GAIN_PER_MEASUREMENT = 0.1
#: The parameters per channel that the joint model is not charged for: the separate model has an
#: amplitude per channel, and channels that barely exceed their noise still gain from a subspace.
_FREE_PARAMETERS_PER_CHANNEL = 1.75
#: Sums over the channels are estimated from this many per component, and from at least this many.
_SAMPLED_CHANNELS_PER_COMPONENT = 16
_MIN_SAMPLED_CHANNEL_COUNT = 128
#: The ratio of the errors is estimated from this many channels, since each costs four data steps.
_ERROR_CHANNEL_COUNT = 16
#: With shared noise, the linear step must gain this factor in mean squared error (1.35 dB). That is
#: about what the networks lose on mixtures of images.
_MIN_ERROR_RATIO = 1.36
#: The error at this fraction of the noise variance is attributed to the unmeasured patterns.
_NEGLIGIBLE_NOISE_FRACTION = 1e-3


def _evaluate_prior(contrast: Tensor, is_present: Tensor, bands: VarianceBands) -> Tensor:
    """Fit the prior to each of ``(G, ..., M)`` whitened images.

    Returns:
        ``(2, G)``: each group's negative log-likelihood, and its effective number of measurements.
    """
    energy = bands.sum_groups(contrast.flatten(0, -2).square())
    sizes = bands.sum_groups(is_present.to(contrast).expand_as(contrast).flatten(0, -2))
    amplitude = bands.fit(energy, energy.new_ones(len(energy), 1), sizes)
    variance = amplitude * bands.variances.cast_like(energy) + 1
    costs = (sizes * variance.log() + energy / variance) / 2
    return torch.stack([costs, sizes - sizes / variance]).reshape(2, len(contrast), -1).sum(2)


def compute_likelihood_gain(
    contrast: Tensor,
    components: Tensor,
    residual: Tensor,
    is_present: Tensor,
    cache: OperatorCache,
    sample_weight: float = 1.0,
) -> Tensor:
    """Compare components plus noise with independent images, as models of G groups of images.

    Args:
        contrast: ``(G, ..., M)``: whitened measurements without the flat image; zero if missing.
        components: ``(G, ..., M)``: their projections on orthonormal spectra.
        residual: What those leave of ``contrast``.
        is_present: The measured patterns, in a shape that broadcasts to both.
        cache: The operator.
        sample_weight: The number of images that each row of ``contrast`` represents.

    Returns:
        ``(G,)``: the log-likelihood gain of the components, minus the gain that they must reach.
    """
    bands = cache.step.get_bands(contrast)
    separate_cost, informative_count = _evaluate_prior(contrast, is_present, bands)
    component_cost, _ = _evaluate_prior(components, is_present, bands)
    residual_energy = bands.sum_groups(residual.flatten(0, -2).square()).reshape(len(residual), -1)
    margin = _MIN_GAIN_PER_MEASUREMENT * informative_count
    return sample_weight * (separate_cost - residual_energy.sum(1) / 2 - margin) - component_cost


def is_joint_model_likelier(cube: WhitenedCube, low_rank: LowRank, cache: OperatorCache) -> bool:
    """Test whether the components explain the cube better than independent channel images do.

    Args:
        cube: The whitened cube.
        low_rank: Its components above the noise edge.
        cache: The operator.
    """
    flat_response = cache.operator.get_flat_response(cube.values) * cube.pattern_weights
    channel_count, rank = low_rank.basis.shape
    sample_size = max(_MIN_SAMPLED_CHANNEL_COUNT, _SAMPLED_CHANNELS_PER_COMPONENT * rank)
    rows = slice(None, None, math.ceil(channel_count / sample_size))
    contrast = cube.values[None, rows] - cube.mean[rows] * flat_response
    components = low_rank.weights[None] - (low_rank.basis.T @ cube.mean) * flat_response
    residual = contrast - low_rank.basis[rows] @ components
    weight = channel_count / contrast.shape[1]
    is_present = cube.pattern_weights > 0
    gain = compute_likelihood_gain(contrast, components, residual, is_present, cache, weight)
    # Akaike's criterion charges 1 for each degree of freedom of the orthonormal spectra.
    parameter_count = rank * (channel_count - (rank + 1) / 2)
    return bool(gain > parameter_count - _FREE_PARAMETERS_PER_CHANNEL * channel_count)


def _predict_errors(measurements: Measurements, cache: OperatorCache) -> tuple[Tensor, Tensor]:
    """Return the ``(B,)`` mean squared errors of the linear step, with and without the noise."""
    step = cache.step
    noisy_images = step.fit_amplitude(measurements)
    noiseless_images = replace(
        noisy_images, variance=_NEGLIGIBLE_NOISE_FRACTION * measurements.variance
    )
    total_errors = step.estimate_error_std(noisy_images).square()
    sampling_errors = step.estimate_error_std(noiseless_images).square()
    return total_errors, sampling_errors


def is_joint_error_lower(
    channels: Measurements, components: Measurements, spectra: Tensor, cache: OperatorCache
) -> bool:
    """Test whether the joint reconstruction still gains, although the channels share noise.

    Args:
        channels: The L channels.
        components: The r components, each with its noise.
        spectra: ``(L, r)``: the contribution of each component to each channel.
        cache: The operator.
    """
    rows = slice(None, None, math.ceil(len(channels) / _ERROR_CHANNEL_COUNT))
    separate_errors, sampling_errors = _predict_errors(channels[rows], cache)
    component_errors, component_sampling_errors = _predict_errors(components, cache)
    noise_errors = spectra[rows].square() @ (component_errors - component_sampling_errors)
    joint_errors = sampling_errors + noise_errors
    return bool(separate_errors.nansum() > _MIN_ERROR_RATIO * joint_errors.nansum())
