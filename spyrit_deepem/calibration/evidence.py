"""The evidence of a sequence of readings: its density with the image marginalised.

It decides between discrete hypotheses, such as a lost reading or another layout.
"""

import math

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn.functional import normalize

from spyrit_deepem.calibration.geometry import Array, ScanGeometry, get_geometry
from spyrit_deepem.calibration.significance import DECISIVE_LOG_EVIDENCE
from spyrit_deepem.calibration.summary import summarize_counts
from spyrit_deepem.calibration.variance_grid import VarianceGrid
from spyrit_deepem.operators.base import Patterns
from spyrit_deepem.operators.fourier import FourierPatterns
from spyrit_deepem.solvers.cache import OperatorCache, get_operator_cache
from spyrit_deepem.utils.tensors import RealArray, to_real_tensor

__all__ = ["DECISIVE_LOG_EVIDENCE", "compute_log_evidence"]

#: A coarse grid suffices, because all hypotheses have nearly the same spectrum.
_EXPONENT_SCORES = (-2.0, -0.5, 1.5)
_RATIO_STEP = 0.7
#: The log evidence per value of a relative gain in the sparsity of the gradients.
_EDGE_WEIGHT = 2.0
#: The mean of the square root of the magnitude of a standard normal variable.
_NORMAL_ROOT_MOMENT = 0.822
#: Sums have a Student distribution with these degrees of freedom, so that spikes do not decide.
_SUM_DEGREES_OF_FREEDOM = 8
#: Variations below this fraction of the range of the readings are round-off.
_RELATIVE_ROUND_OFF = 1e-7


def _build_grid(eigenvalues: Tensor) -> VarianceGrid:
    return VarianceGrid(eigenvalues, torch.tensor(_EXPONENT_SCORES), _RATIO_STEP)


def _build_exact_grid(cache: OperatorCache) -> VarianceGrid:
    like = torch.zeros(1, cache.operator.count, dtype=torch.float64)
    return _build_grid(cache.step.decorrelate_residual(like)[0])


def compute_image_evidence(detail: Tensor, cache: OperatorCache, clip: bool = False) -> Tensor:
    """Compute the ``(C,)`` log evidence, up to a constant, of values without the image mean.

    Args:
        detail: ``(C, M)``: the values minus those of a flat image.
        cache: The operator.
        clip: Whether to limit the influence of a few large values.
    """
    grid = cache.get_or_build(_build_exact_grid)
    energy = cache.step.decorrelate_residual(detail)[1].square()
    evidence = grid.compute_log_likelihood(grid.clip_energy(energy) if clip else energy)[0].amax(1)
    if isinstance(cache.operator, FourierPatterns):
        # The prior relates no two frequencies, so only the edges of the image show their order.
        variances = cache.step.system.get_diagonal(detail)
        images = cache.operator.adjoint(detail * (variances / (variances + variances.median())))
        gradients = torch.cat([images.diff(dim=axis).flatten(1) for axis in (1, 2)], 1)
        sparsity = vector_norm(gradients, dim=1) / vector_norm(gradients, 1, dim=1)
        evidence += _EDGE_WEIGHT * detail.shape[1] * sparsity.log().nan_to_num(0, 0, 0)
    return evidence


def _compute_sum_evidence(counts: Tensor, geometry: ScanGeometry) -> Tensor:
    """Compute the ``(C, R·G - 1)`` log density of each change of the sums in ``(C, T)`` counts."""
    sums = geometry.group_counts(counts).sum(3).flatten(1) / math.sqrt(geometry.group_size)
    changes = sums.diff().abs() / math.sqrt(2)
    std = (changes.sqrt().nanmean(1, keepdim=True) / _NORMAL_ROOT_MOMENT).square()
    std = std + _RELATIVE_ROUND_OFF * _compute_range(counts)
    tails = (changes / std).square().div(_SUM_DEGREES_OF_FREEDOM).log1p()
    log_density = -(math.sqrt(2 * math.pi) * std).log() - (_SUM_DEGREES_OF_FREEDOM + 1) / 2 * tails
    # A missing reading counts as a typical one, so that losing readings gains nothing.
    return log_density.where(changes.isfinite(), log_density.nanmean(1, keepdim=True)).nan_to_num()


def _compute_range(counts: Tensor) -> Tensor:
    deviations = (counts - counts.nanmean(1, keepdim=True)).nan_to_num().abs()
    return deviations.amax(1, keepdim=True).clamp_min(_RELATIVE_ROUND_OFF**4)


def remove_flat_values(
    values: Tensor, is_present: Tensor, geometry: ScanGeometry
) -> tuple[Tensor, Tensor, Tensor]:
    """Fit an image mean, and for a stack a dark level, to ``(C, M)`` values by least squares.

    Returns:
        The residual, the part of a dark level of 1 that no mean explains, and its coefficient.
    """
    is_present = is_present.expand_as(values)
    flat = normalize(geometry.patterns.get_flat_response(values).detach() * is_present, dim=1)
    residual = values - flat * (flat * values).sum(1, keepdim=True)
    column = (1 - flat * flat.sum(1, keepdim=True)) * is_present * geometry.is_stack
    energy = column.square().sum(1, keepdim=True) + _RELATIVE_ROUND_OFF * values.shape[1] / 100
    dark = (column * residual).sum(1, keepdim=True) / energy
    return residual - dark * column, column, dark


def extract_detail(counts: Tensor, geometry: ScanGeometry) -> Tensor:
    """Convert ``(C, T)`` counts to ``(C, M)`` values without the image mean; NaN where missing."""
    summary = summarize_counts(counts, geometry, counts.dtype)
    is_present = summary.relative_variance < torch.inf
    return remove_flat_values(summary.values, is_present, geometry)[0].where(is_present, torch.nan)


def compute_log_evidence(
    counts: RealArray, patterns: Patterns, layout: str, cache: OperatorCache | None = None
) -> Array:
    """Compute the log density of sequences of readings, under the prior of images.

    The image's amplitude, the noise and the dark level are fitted to each sequence. Densities are
    comparable between sequences, layouts and patterns that hold the same numbers.

    Args:
        counts: ``(C, T)``: the candidate sequences. NaN marks a missing reading.
        patterns: The displayed patterns.
        layout: The arrangement of each sequence.
        cache: The cache of the patterns; by default, the shared one.

    Returns:
        The ``(C,)`` natural logarithms of the density of the present readings.
    """
    readings = to_real_tensor(counts, "counts").detach().cpu().double()
    geometry = get_geometry(cache or get_operator_cache(patterns), layout, readings.shape[1])
    detail = extract_detail(readings, geometry)
    if geometry.is_diagonal:
        eigenvalues = geometry.prior_variances.value
        is_present = detail.isfinite() & (eigenvalues > 0)
    else:
        eigenvalues, detail = geometry.cache.step.decorrelate_residual(detail.nan_to_num())
        is_present = torch.ones_like(detail, dtype=torch.bool)
    reading_range = _compute_range(readings)
    # With these weights, the values are orthonormal coordinates of the readings.
    energy = detail.square() / geometry.noise_factor
    energy = (energy + (_RELATIVE_ROUND_OFF * reading_range).square()).where(is_present, 0)
    log_likelihood, _ = _build_grid(eigenvalues).compute_log_likelihood(energy, is_present)
    value_count = is_present.sum(1)
    evidence = log_likelihood.amax(1) - value_count * math.log(2 * math.pi * math.e) / 2
    if geometry.dc_index is not None:
        evidence -= (2 * reading_range[:, 0]).log()
    if geometry.group_size > 1:
        groups = geometry.group_counts(readings)
        other_count = groups.isfinite().sum((1, 2, 3)) - value_count - 1
        evidence += _compute_sum_evidence(readings, geometry).mean(1).nan_to_num() * other_count
    return evidence.numpy()
