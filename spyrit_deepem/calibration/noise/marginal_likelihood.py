r"""The noise variance that maximises the evidence of the measurements themselves.

With :math:`H \Sigma H^\top = U \Lambda U^\top`, the coordinate :math:`z_i = (U^\top m)_i` has the
variance :math:`a \lambda_i^\gamma + s`. The small eigenvalues identify the noise variance
:math:`s`, in any unit. The posterior is evaluated on a grid of :math:`s / a` and :math:`\gamma`,
where the scale has a closed form, so that a batch costs one projection and one matrix product.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from spyrit_deepem.acquisition.measurements import Measurements
from spyrit_deepem.calibration.analysis.statistics import TINY
from spyrit_deepem.calibration.noise.quiet_regions import limit_by_quiet_regions
from spyrit_deepem.solvers.cache import OperatorCache
from spyrit_deepem.solvers.systems.products import scatter_add_columns
from spyrit_deepem.utils.tensors import CachedTensor

#: The normal prior of the exponent γ: about 1.15 for photographs, and less for sharp graphics.
_EXPONENT_MEAN = 1.1
_EXPONENT_STD = 0.2
#: Its grid has steps of 0.08, out to a prior probability of 0.1 %.
_EXPONENT_GRID_SIZE = 17
_EXPONENT_GRID_STD = 3.2
#: The width of a band of eigenvalues, and the step of the grid of s / a, in natural logarithms.
_BAND_WIDTH = 0.2
_GRID_STEP = 0.12
#: The grid of s / a extends this far past the eigenvalues, and then continues in coarse steps.
_GRID_MARGIN = 4.0
_COARSE_STEP_COUNT = 24
#: Coefficients of real images are heavy-tailed and correlated, so each counts as half a sample.
_LIKELIHOOD_WEIGHT = 0.5
#: A coordinate is clipped at this multiple of its band's mean energy: texture is not noise.
_MAX_RELATIVE_ENERGY = 12.0
#: The first round leaves a very large coordinate in the mean of its band, and the next removes it.
_CLIPPING_ROUND_COUNT = 2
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
    """

    variance: Tensor
    log_std: Tensor
    log_odds: Tensor


@dataclass(frozen=True)
class NoiseEstimate:
    """A ``(B, 1)`` noise ``variance``, with the standard error ``log_std`` of its logarithm."""

    variance: Tensor
    log_std: Tensor


class _LikelihoodGrid:
    """The bands of eigenvalues of one operator, and the terms of the likelihood on the grid."""

    def __init__(self, cache: OperatorCache) -> None:
        like = torch.zeros(1, cache.operator.count, dtype=torch.float64)
        eigenvalues, _ = cache.step.decorrelate_residual(like)
        self.sample_count = len(eigenvalues)
        is_null = eigenvalues <= 0
        log_eigenvalues = eigenvalues.clamp_min(TINY).log()
        log_eigenvalues = log_eigenvalues - log_eigenvalues[~is_null].median()
        levels = (log_eigenvalues / _BAND_WIDTH).round().masked_fill(is_null, -torch.inf)
        levels, labels, counts = levels.unique(return_inverse=True, return_counts=True)
        band_sizes = counts.double()
        self.labels = CachedTensor(labels)
        self.band_sizes = CachedTensor(band_sizes)

        z_scores = torch.linspace(-1, 1, _EXPONENT_GRID_SIZE).double() * _EXPONENT_GRID_STD
        exponents = _EXPONENT_MEAN + _EXPONENT_STD * z_scores
        log_signals = exponents[:, None] * levels * _BAND_WIDTH
        finite_logs = log_signals[log_signals.isfinite()]
        start = float(finite_logs.min()) - _GRID_MARGIN
        fine_logs = torch.arange(start, float(finite_logs.max()) + _GRID_MARGIN, _GRID_STEP)
        coarse_logs = start - torch.arange(_COARSE_STEP_COUNT, 0, -1)
        log_ratios = torch.cat([coarse_logs, fine_logs]).double()
        variances = (log_signals.exp()[:, None] + log_ratios.exp()[:, None]).flatten(0, 1)
        log_steps = torch.gradient(log_ratios)[0].log()
        log_prior = (log_steps - z_scores[:, None].square() / 2).flatten()
        self.inverse_variances = CachedTensor(1 / variances.T)
        self.log_ratios = CachedTensor(log_ratios.repeat(len(exponents)))
        self.offsets = CachedTensor(
            log_prior - _LIKELIHOOD_WEIGHT * variances.log() @ band_sizes / 2
        )

    def _sum_bands(self, energy: Tensor) -> Tensor:
        return scatter_add_columns(energy, self.labels, len(self.band_sizes.value))

    def compute_posterior(self, coordinates: Tensor) -> tuple[Tensor, Tensor]:
        """Return the log posterior and the log noise variance at each grid point, per scan."""
        energy = coordinates.double().square()
        labels = self.labels.cast_like(energy)
        band_sizes = self.band_sizes.cast_like(energy)
        for _ in range(_CLIPPING_ROUND_COUNT):
            mean_energy = self._sum_bands(energy) / band_sizes
            energy = energy.minimum(_MAX_RELATIVE_ENERGY * mean_energy[:, labels])
        scale = self._sum_bands(energy) @ self.inverse_variances.cast_like(energy)
        log_scale = (scale / max(self.sample_count, 1)).clamp_min(TINY).log()
        weight = _LIKELIHOOD_WEIGHT * self.sample_count / 2
        log_posterior = self.offsets.cast_like(energy) - weight * log_scale
        return log_posterior, log_scale + self.log_ratios.cast_like(energy)


def _compute_log_prior(log_noise: Tensor, bound: NoiseBound | None, log_std: float) -> Tensor:
    """Compute a prior that is uniform in the standard deviation, with a peak at any bound."""
    if bound is None:
        return log_noise / 2
    excess = log_noise - bound.variance.clamp_min(TINY).log()
    width = (bound.log_std.square() + log_std**2).sqrt()
    below = excess.clamp_max(0) / 2 - (excess.relu() / width).square() / 2 - math.log(2)
    peak = bound.log_odds - (excess / width).square() / 2 - (math.sqrt(2 * math.pi) * width).log()
    return torch.logaddexp(below, peak)


def _estimate_from_residual(
    residual: Tensor, cache: OperatorCache, bound: NoiseBound | None
) -> NoiseEstimate:
    grid = cache.get_or_build(_LikelihoodGrid)
    log_posterior, log_noise = grid.compute_posterior(cache.step.decorrelate_residual(residual)[1])
    scale_std = max(math.sqrt(2 / max(grid.sample_count, 1)), _GRID_STEP / 2)
    posterior = (log_posterior + _compute_log_prior(log_noise, bound, scale_std)).softmax(1)
    mean = (posterior * log_noise).sum(1, keepdim=True)
    log_variance = (posterior * (log_noise - mean).square()).sum(1, keepdim=True)
    variance = mean.exp()
    log_std = (log_variance + scale_std**2).sqrt()
    if bound is None:
        return NoiseEstimate(limit_by_quiet_regions(residual, variance, cache), log_std)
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
    """Estimate the noise variance of each image from its measurements, in float64.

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
    if is_present.all():
        return estimate
    noise_variance = estimate.variance if bound is None else bound.variance
    # A bound is already near the result; without one, the gaps have inflated the estimate.
    round_count = _IMPUTATION_ROUND_COUNT if bound is None else 1
    for _ in range(round_count):
        imputed = _impute_residual(residual, is_present, noise_variance, cache).nan_to_num()
        estimate = _estimate_from_residual(imputed, cache, bound)
        noise_variance = estimate.variance
    return estimate
