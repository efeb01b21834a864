"""The noise variance that maximises the evidence of the measurements themselves.

The small eigenvalues of the prior identify the noise, in any unit; see :mod:`..variance_grid`.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from spyrit_deepem.acquisition.measurements import Measurements
from spyrit_deepem.calibration.noise.quiet_regions import limit_by_quiet_regions
from spyrit_deepem.calibration.variance_grid import VarianceGrid
from spyrit_deepem.solvers.cache import OperatorCache

#: The grid of the exponent γ has steps of 0.08, out to a prior probability of 0.1 %.
_EXPONENT_GRID_SIZE = 17
_EXPONENT_GRID_STD = 3.2
#: The step of the grid of s / a, in natural logarithms.
_GRID_STEP = 0.12
#: Coefficients of real images are heavy-tailed and correlated, so each counts as half a sample.
_LIKELIHOOD_WEIGHT = 0.5
#: An estimate within this many standard errors of a bound agrees with it.
_AGREEMENT_STD = 2.0
#: The number of rounds in which missing measurements are imputed and the noise is estimated again.
_IMPUTATION_ROUND_COUNT = 3
#: The least noise variance of an imputation, relative to the signal, so that its solver converges.
_MIN_RELATIVE_NOISE = 1e-5


@dataclass(frozen=True)
class NoiseBound:
    """An estimate of the noise variance from redundant readings, which may be too high.

    Attributes:
        variance: ``(B, 1)``: the estimate.
        log_std: ``(B, 1)``: the standard error of its logarithm.
        log_odds: ``(B, 1)``: the prior log odds that it is exact, and not just an upper bound.
        is_strict: Whether the noise cannot exceed it; otherwise it is only a probable value.
    """

    variance: Tensor
    log_std: Tensor
    log_odds: Tensor
    is_strict: bool = True


@dataclass(frozen=True)
class NoiseEstimate:
    """An estimate of the noise variance.

    Attributes:
        variance: ``(B, 1)``: the estimate.
        log_std: ``(B, 1)``: the standard error of its logarithm.
        uniformity: ``(B, 1)``: the fraction of the spectrum's estimate that the quiet parts allow.
    """

    variance: Tensor
    log_std: Tensor
    uniformity: Tensor | float = 1.0


def _build_grid(cache: OperatorCache) -> VarianceGrid:
    like = torch.zeros(1, cache.operator.count, dtype=torch.float64)
    scores = torch.linspace(-1, 1, _EXPONENT_GRID_SIZE) * _EXPONENT_GRID_STD
    return VarianceGrid(cache.step.decorrelate_residual(like)[0], scores, _GRID_STEP)


def _compute_log_prior(log_noise: Tensor, bound: NoiseBound | None, log_std: float) -> Tensor:
    """Compute a prior that is uniform in the standard deviation, with a peak at any bound."""
    if bound is None:
        return log_noise / 2
    excess = log_noise - bound.variance.clamp_min(torch.finfo(log_noise.dtype).tiny).log()
    width = (bound.log_std.square() + log_std**2).sqrt()
    below = excess.clamp_max(0) / 2 - (excess.relu() / width).square() / 2 - math.log(2)
    below = below if bound.is_strict else excess / 2 - math.log(2)
    peak = bound.log_odds - (excess / width).square() / 2 - (math.sqrt(2 * math.pi) * width).log()
    return torch.logaddexp(below, peak)


def _estimate_from_residual(
    residual: Tensor, cache: OperatorCache, bound: NoiseBound | None
) -> NoiseEstimate:
    grid = cache.get_or_build(_build_grid)
    coordinates = cache.step.decorrelate_residual(residual)[1]
    # In this unit, float32 suffices for readings of any magnitude.
    unit = coordinates.abs().sum(1, keepdim=True) + torch.finfo(residual.dtype).tiny
    log_likelihood, log_scale = grid.compute_log_likelihood(
        grid.clip_energy((coordinates / unit).square())
    )
    log_posterior = grid.log_prior.cast_like(unit) + _LIKELIHOOD_WEIGHT * log_likelihood
    log_noise = log_scale + grid.log_ratios.cast_like(unit) + 2 * unit.log()
    scale_std = max(math.sqrt(2 / max(coordinates.shape[1], 1)), _GRID_STEP / 2)
    posterior = (log_posterior + _compute_log_prior(log_noise, bound, scale_std)).softmax(1)
    mean = (posterior * log_noise).sum(1, keepdim=True)
    log_variance = (posterior * (log_noise - mean).square()).sum(1, keepdim=True)
    variance = (posterior * log_noise.exp()).sum(1, keepdim=True)
    log_std = (log_variance + scale_std**2).sqrt()
    if bound is None or not bound.is_strict:
        limited = limit_by_quiet_regions(residual, variance, cache)
        return NoiseEstimate(limited, log_std, limited / variance)
    # A bound that is probably exact is the more precise estimate, wherever the two agree.
    min_agreeing = bound.variance * (-_AGREEMENT_STD * (bound.log_std + scale_std)).exp()
    is_settled = (variance > min_agreeing) & (bound.log_odds > 0)
    if not is_settled.all():
        variance = limit_by_quiet_regions(residual, variance.minimum(bound.variance), cache)
    return NoiseEstimate(bound.variance.where(is_settled, variance), log_std)


def _impute_residual(
    residual: Tensor, is_present: Tensor, noise_variance: Tensor, cache: OperatorCache
) -> Tensor:
    """Draw the missing residuals from their posterior, so that they are typical of the model."""
    step = cache.step
    floor = _MIN_RELATIVE_NOISE * residual.square().mean(1, keepdim=True)
    variance = noise_variance.to(residual).maximum(floor.where(floor > 0, 1)).expand_as(residual)
    complete = Measurements(residual, variance, torch.zeros_like(residual[:, :1]))
    observed = step.fit_amplitude(replace(complete, variance=variance.where(is_present, torch.inf)))
    signal = cache.operator.measure(step.simulate_probe(observed)[0])
    sample = signal + complete.simulate_noise()
    innovation = replace(observed, values=(residual - sample).where(is_present, 0))
    return residual.where(is_present, sample + cache.operator.measure(step(innovation).image))


def estimate_noise_variance(
    measurements: Measurements, cache: OperatorCache, bound: NoiseBound | None = None
) -> NoiseEstimate:
    """Estimate the noise variance of each image from its measurements.

    Args:
        measurements: The measurements. Their variance only marks the missing ones.
        cache: The operator.
        bound: An estimate from redundant readings, if there is one.

    Returns:
        The variance of one measurement.
    """
    values = measurements.values.detach()
    is_present = measurements.variance.isfinite().expand_as(values)
    flat_values = measurements.mean.detach() * cache.operator.get_flat_response(values)
    residual = (values - flat_values).where(is_present, 0)
    estimate = _estimate_from_residual(residual, cache, bound)
    if measurements.is_pooled or is_present.all():
        return estimate
    is_bounded = bound is not None and bound.is_strict
    noise_variance = bound.variance if bound and is_bounded else estimate.variance
    # A bound is already near the result; without one, the gaps have inflated the estimate.
    round_count = 1 if is_bounded else _IMPUTATION_ROUND_COUNT
    for _ in range(round_count):
        imputed = _impute_residual(residual, is_present, noise_variance, cache).nan_to_num()
        estimate = _estimate_from_residual(imputed, cache, bound)
        noise_variance = estimate.variance
    return estimate
