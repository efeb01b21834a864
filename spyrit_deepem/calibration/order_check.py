"""A test of whether the readings were assigned to the right Hadamard patterns.

An edge or a gradient excites several harmonically related Walsh functions with predictable signs.
A wrong order destroys that relation. The order is suspected if the signs agree with the prior in a
named order but not in the given one, or if large measurements fall on random patterns. The order
is never changed.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from spyrit_deepem.acquisition.measurements import Measurements
from spyrit_deepem.calibration.diagnostics import Diagnostic
from spyrit_deepem.calibration.evidence import compute_image_evidence
from spyrit_deepem.calibration.plausibility import LinearImages, compute_roughness
from spyrit_deepem.calibration.significance import DECISIVE_LOG_EVIDENCE
from spyrit_deepem.operators.hadamard import HadamardPatterns
from spyrit_deepem.operators.orders import NAMED_ORDERS, resolve_order
from spyrit_deepem.operators.transforms import (
    Shape,
    compute_natural_spectrum,
    get_cosine_to_walsh_transform,
)
from spyrit_deepem.solvers.cache import OperatorCache
from spyrit_deepem.utils.tensors import generate_fixed_signs

#: Fewer measurements cannot show a structure, and more add no certainty.
_MIN_MEASUREMENT_COUNT = 128
_MAX_MEASUREMENT_COUNT = 2**14
#: Only sequencies below this are compared: they hold most of the signal, and bound the cost.
_MAX_SEQUENCY = 128
#: The named orders are sorted on the whole grid, so they are compared only if it has at most this
#: many pixels, or this many per measurement.
_MAX_SMALL_PIXEL_COUNT = 256**2
_MAX_PIXELS_PER_MEASUREMENT = 16
#: All images of a batch share their order, so only the best of this many is tested.
_SAMPLED_IMAGE_COUNT = 16
#: Measurements are divided by their median magnitude, but by at least this fraction of the
#: maximum, so that round-off is not classified as signal.
_MIN_RELATIVE_MEDIAN = 1e-4
#: They are then clipped, so that the few large ones of a checkerboard cannot decide the test.
_MAX_MAGNITUDE = 4.0
#: Random signs reach this z-score in one of the named orders for 1 scan in 2,000.
_MIN_NAMED_ORDER_SCORE = 3.8
#: A regular texture can agree with the prior in several orders, so a named order must also exceed
#: the magnitude of the given order's z-score by this factor.
_MIN_SCORE_RATIO = 3.0
#: From this z-score, the given order is accepted without a comparison.
_MIN_ACCEPTED_SCORE = 6.0
#: The given order shows no structure if none of its statistics exceeds this z-score.
_MAX_UNSTRUCTURED_SCORE = 3.0
#: A magnitude of 6 medians is 4 standard deviations, which white textures almost never produce.
_LARGE_MAGNITUDE = 6.0
#: Fewer large measurements cannot show whether they cluster.
_MIN_LARGE_COUNT = 8
#: The large measurements of a lattice of points are equal. In a natural image, the largest exceeds
#: their median by at least this factor.
_MIN_LARGE_RANGE = 2.5
#: A value with this signal-to-noise ratio, in variance, shows structure. Each such value of a real
#: image lowers its roughness by more than the second constant.
_MIN_SIGNAL_RATIO = 3.0
_MIN_STRUCTURE_GAIN = 0.25
#: In a periodic texture, the median energy of the values is below this fraction of their mean.
_MIN_MEDIAN_ENERGY = 0.15


def _find_related_rows(
    row_transform: Tensor, column_transform: Tensor, spectrum: Tensor
) -> tuple[Tensor, Tensor]:
    """Relate each Walsh coefficient to the most correlated lower sequency in its column.

    Args:
        row_transform: ``(h, h)``: the map from cosine to Walsh coefficients down the columns.
        column_transform: ``(w, w)``: the same along the rows.
        spectrum: ``(h, w)``: the prior variances of the cosine coefficients.

    Returns:
        The related row of each row, ``(h,)``, and the prior correlations, ``(h, w)``.
    """
    covariance = (row_transform * spectrum[:, 0]) @ row_transform.T
    related_rows = (covariance * covariance.diagonal().rsqrt()).tril(-1).abs().argmax(1)
    column_spectrum = spectrum @ column_transform.square().T
    variances = row_transform.square() @ column_spectrum
    covariances = (row_transform * row_transform[related_rows]) @ column_spectrum
    correlations = covariances / (variances * variances[related_rows]).sqrt()
    correlations[0] = 0
    return related_rows, correlations


def _find_related_patterns(shape: Shape) -> tuple[Tensor, Tensor]:
    """Return the two related patterns of each pattern, and their correlations: each ``(2, N)``."""
    transform = get_cosine_to_walsh_transform(shape)
    vertical = transform.rows.value
    horizontal = transform.columns.value
    spectrum = compute_natural_spectrum(shape)
    related_rows, row_correlations = _find_related_rows(vertical, horizontal, spectrum)
    related_columns, column_correlations = _find_related_rows(horizontal, vertical, spectrum.T)
    grid = torch.arange(shape[0] * shape[1]).view(shape)
    related_indices = torch.stack([grid[related_rows], grid[:, related_columns]])
    correlations = torch.stack([row_correlations, column_correlations.T])
    return related_indices.flatten(1), correlations.flatten(1).float()


class _SignTest:
    """The agreement of signs with the prior, for several orders of the same measurements.

    Args:
        orders: For each order, the pattern index of each of K measurements.
        shape: The image shape.
    """

    def __init__(self, orders: Sequence[Tensor], shape: Shape) -> None:
        height, width = (min(side, _MAX_SEQUENCY) for side in shape)
        related_indices, correlations = _find_related_patterns((height, width))
        partners = []
        weights = []
        for order in orders:
            rows = order // shape[1]
            columns = order % shape[1]
            is_compared = (rows < height) & (columns < width)
            indices = (rows * width + columns).where(is_compared, 0)
            measurement_of_pattern = torch.full((height * width,), -1)
            measurement_of_pattern[indices[is_compared]] = is_compared.nonzero()[:, 0]
            partner = measurement_of_pattern[related_indices[:, indices]]
            partners.append(partner.clamp_min(0))
            weights.append(correlations[:, indices] * (is_compared & (partner >= 0)))
        self._partners = torch.stack(partners)
        self._weights = torch.stack(weights)

    def compute_scores(self, values: Tensor) -> list[float]:
        """Return one z-score per order for ``(K,)`` values.

        If the signs are random, each product of related measurements has a mean of zero, whatever
        the magnitudes and the noise.
        """
        products = (self._weights * values * values.take(self._partners)).flatten(1)
        return (products.sum(1) / products.norm(dim=1)).nan_to_num().tolist()


def _get_basis(cache: OperatorCache) -> HadamardPatterns:
    assert isinstance(cache.operator, HadamardPatterns)
    return cache.operator


def _build_given_test(cache: OperatorCache) -> _SignTest:
    basis = _get_basis(cache)
    return _SignTest([basis.indices[:_MAX_MEASUREMENT_COUNT]], basis.shape)


def _build_named_test(cache: OperatorCache) -> _SignTest:
    basis = _get_basis(cache)
    count = min(basis.count, _MAX_MEASUREMENT_COUNT)
    orders = [resolve_order(name, basis.shape)[:count] for name in NAMED_ORDERS]
    return _SignTest(orders, basis.shape)


def _score_clustering(is_large: Tensor, basis: HadamardPatterns) -> float:
    """Return the largest z-score of any dependence of ``is_large`` on the given patterns.

    Natural images decay with the number of blocks in a pattern. Periodic textures cluster on rows,
    columns or diagonals of the coefficient grid.
    """
    count = len(is_large)
    rows, columns = (sequencies[:count] for sequencies in basis.get_sequencies())
    levels = is_large.float()
    levels = (levels - levels.mean()) / levels.std()
    log_block_counts = ((rows + 1) * (columns + 1)).log()
    correlation = torch.corrcoef(torch.stack([levels, log_block_counts]))[0, 1].item()
    scores = [abs(correlation) * math.sqrt(count)]
    for labels in (rows, columns, rows - columns + columns.max(), rows + columns):
        sizes = labels.bincount()
        group_energies = labels.bincount(levels).square() / sizes.clamp_min(1)
        chi_squared = group_energies.sum().item()
        degrees_of_freedom = max(1, int(sizes.count_nonzero()) - 1)
        scores.append((chi_squared - degrees_of_freedom) / math.sqrt(2 * degrees_of_freedom))
    return max(scores)


def _check_large_measurements(values: Tensor, basis: HadamardPatterns) -> tuple[Diagnostic, ...]:
    """Suspect the order if the values are heavy-tailed, but on unrelated patterns."""
    is_large = values.abs() > _LARGE_MAGNITUDE
    if basis.dc_index is not None and basis.dc_index < len(values):
        is_large[basis.dc_index] = False
    magnitudes = values[is_large].abs()
    if len(magnitudes) < _MIN_LARGE_COUNT:
        return ()
    if magnitudes.max() < _MIN_LARGE_RANGE * magnitudes.median():
        return ()
    if _score_clustering(is_large, basis) > _MAX_UNSTRUCTURED_SCORE:
        return ()
    description = "wrong pattern order; large measurements on unrelated patterns:"
    return (Diagnostic("wrong_order", description, False, float(len(magnitudes))),)


def _select_values(measurements: Measurements, count: int) -> Tensor:
    """Return ``count`` values of the sampled image with the most contrast, over their median."""
    stride = math.ceil(len(measurements) / _SAMPLED_IMAGE_COUNT)
    sample = measurements.values.detach()[::stride, :count]
    values = sample[sample.abs().sum(1).argmax()].cpu()
    magnitudes = values.abs()
    scale = torch.maximum(magnitudes.median(), _MIN_RELATIVE_MEDIAN * magnitudes.max())
    return (values / scale).nan_to_num().float()


@torch.no_grad()
def _check_structure(measurements: Measurements, cache: OperatorCache) -> tuple[Diagnostic, ...]:
    """Suspect the patterns if they give no more of an image than random ones do."""
    stride = math.ceil(len(measurements) / _SAMPLED_IMAGE_COUNT)
    row = stride * int(measurements.values[::stride].abs().sum(1).argmax())
    images = LinearImages(measurements[row : row + 1], cache)
    detail = images.detail
    variances = cache.step.get_contrast_variances(detail)
    if cache.step.system.is_nearly_diagonal:
        # Random signs keep the spectrum of a Fourier scan, and destroy its edges.
        count = int((variances > _MIN_SIGNAL_RATIO * images.relative_noise).sum())
        energy = detail[0, variances.argsort()].square()
        strongest = variances.argsort(descending=True)[: 2 * _MIN_MEASUREMENT_COUNT]
        relative_energy = detail[0, strongest].square() / variances[strongest]
        if (
            count < 2 * _MIN_MEASUREMENT_COUNT
            or relative_energy.median() < _MIN_MEDIAN_ENERGY * relative_energy.mean()
            or 2 * energy[: len(energy) // 2].sum() > energy.sum() / 4
        ):
            return ()
        signs = generate_fixed_signs((2, detail.shape[1]), detail)
        roughness = compute_roughness(
            images.reconstruct_values(torch.cat([detail, signs * detail]))
        )
        score = float(roughness[1:].mean()) / count
        is_suspect = score < _MIN_STRUCTURE_GAIN
    else:
        evidence = compute_image_evidence(torch.cat([detail, detail.flip(1)]), cache)
        score = float(evidence[0] - evidence[1])
        is_suspect = score < DECISIVE_LOG_EVIDENCE and bool(
            images.mean.square() * cache.operator.pixel_count < detail.square().mean()
        )
    description = "wrong patterns or order, or no light; structure of the image over chance"
    kinds = ["wrong_order"]
    if not cache.step.system.is_nearly_diagonal:
        # The noise estimate of a stack absorbs all that no image explains, so only this shows it.
        kinds.append("inconsistent")
    return tuple(Diagnostic(kind, description, False, score) for kind in kinds if is_suspect)


def check_pattern_order(
    measurements: Measurements, cache: OperatorCache, is_strict: bool = False
) -> tuple[Diagnostic, ...]:
    """Test whether the measurements belong to the patterns in their given order.

    Args:
        measurements: A batch of measurements. Their noise variance is not used.
        cache: Their operator. Only for Hadamard patterns is another order named.
        is_strict: Whether to report only a named order that would be accepted outright.

    Returns:
        One suspected diagnostic of the kind ``"wrong_order"``, or none. A stack that gives no
        image also has one of the kind ``"inconsistent"``.
    """
    basis = cache.operator
    if cache.operator.count < _MIN_MEASUREMENT_COUNT or cache.operator.is_permutation:
        return ()
    if not isinstance(basis, HadamardPatterns):
        return () if is_strict else _check_structure(measurements, cache)
    values = _select_values(measurements, _MAX_MEASUREMENT_COUNT)
    clipped_values = values.clamp(-_MAX_MAGNITUDE, _MAX_MAGNITUDE)
    given_score = abs(cache.get_or_build(_build_given_test).compute_scores(clipped_values)[0])
    if given_score > _MIN_ACCEPTED_SCORE:
        return ()
    if basis.pixel_count <= max(_MAX_SMALL_PIXEL_COUNT, _MAX_PIXELS_PER_MEASUREMENT * basis.count):
        named_scores = cache.get_or_build(_build_named_test).compute_scores(clipped_values)
        best_score, best_name = max(zip(named_scores, NAMED_ORDERS, strict=True))
        if best_score > max(
            _MIN_ACCEPTED_SCORE if is_strict else _MIN_NAMED_ORDER_SCORE,
            _MIN_SCORE_RATIO * given_score,
        ):
            description = f"wrong pattern order; order {best_name!r} fits better, with z-score"
            return (Diagnostic("wrong_order", description, False, best_score),)
    if is_strict or given_score > _MAX_UNSTRUCTURED_SCORE:
        return ()
    return _check_large_measurements(values, basis)
