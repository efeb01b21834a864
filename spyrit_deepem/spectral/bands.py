"""Recovery of spectral bands that are too faint to be components of the subspace.

The channels of a band are summed, which gains the square root of their number, and add one linear
image to the cube. The channels of a strong, narrow line are reconstructed separately instead.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import normalize

from spyrit_deepem.acquisition.measurements import Measurements
from spyrit_deepem.solvers.cache import OperatorCache
from spyrit_deepem.spectral.band_search import Feature, FeatureSearch
from spyrit_deepem.spectral.decomposition import Decomposition
from spyrit_deepem.spectral.whitening import WhitenedCube

#: Up to this width and from this z-score, the network keeps as much of a line in each channel as
#: the linear image of their sum does, and more sharply.
_MAX_SEPARATE_WIDTH = 4
_MIN_SEPARATE_SCORE = 12.0
#: Features that overlap in the spectrum are found in successive rounds. Both limits bound the time.
_MAX_ROUND_COUNT = 8
_MAX_CANDIDATES_PER_ROUND = 128
#: The prior of a band is the weakest that keeps this fraction of its patch, and so the least noise.
_RETAINED_FRACTION = 0.9
#: The candidate priors, as multiples of the amplitude of one channel. The strongest already keeps
#: more than a separate reconstruction does.
_RELATIVE_AMPLITUDES = 4.0 ** torch.linspace(-5, 1, 13)
#: The amplitude of one channel is the median over at most this many channels of the band.
_SAMPLED_CHANNEL_COUNT = 32
#: The selected prior applies up to the first distance from the patch, and fades out up to the
#: second. Both are fractions of the patch's side.
_TAPER_START = 0.25
_TAPER_STOP = 0.5


@dataclass(frozen=True)
class Band:
    """The term ``spectrum @ image`` of a whitened cube.

    Attributes:
        spectrum: ``(L, 1)``, of unit norm and orthogonal to the subspace.
        image: ``(1, *shape)``.
        noise_std: ``(1, *shape)``: the standard deviation of the noise in the image.
    """

    spectrum: Tensor
    image: Tensor
    noise_std: Tensor


def _select_amplitude(
    feature: Feature, cube: WhitenedCube, measurements: Measurements, cache: OperatorCache
) -> Tensor:
    """Return the smallest prior amplitude at which the data step keeps the patch of a feature."""
    template = feature.template
    stride = math.ceil(feature.width / _SAMPLED_CHANNEL_COUNT)
    channels = slice(feature.channels.start, feature.channels.stop, stride)
    channel_amplitudes = cache.step.fit_amplitude(measurements[channels]).prior_scale
    whitened_amplitude = (channel_amplitudes / cube.channel_std[channels] ** 2).median()
    amplitudes = whitened_amplitude * _RELATIVE_AMPLITUDES.to(template)
    count = len(amplitudes)
    trials = Measurements(
        cube.restore_pattern_scale(template).expand(count, -1),
        cube.pattern_variance.expand(count, -1),
        template.new_zeros(count, 1),
        amplitudes[:, None],
    )
    fitted_values = cache.operator.measure(cache.step(trials).image) * cube.pattern_weights
    retained_fractions = (fitted_values * template).sum(1)
    insufficient_count = int((retained_fractions < _RETAINED_FRACTION).sum())
    return amplitudes[min(insufficient_count, count - 1)]


def _build_taper(is_inside: Tensor) -> Tensor:
    """Extend the indicator of an interval with a margin that fades to zero."""
    indices = is_inside.nonzero()[:, 0]
    coordinates = torch.arange(len(is_inside), device=is_inside.device)
    distances = torch.maximum(indices[0] - coordinates, coordinates - indices[-1]) / len(indices)
    return ((_TAPER_STOP - distances) / (_TAPER_STOP - _TAPER_START)).clamp(0, 1)


def _reconstruct_band(
    spectrum: Tensor,
    row: Tensor,
    patch: Tensor,
    patch_amplitude: Tensor,
    cube: WhitenedCube,
    cache: OperatorCache,
) -> Band:
    """Reconstruct a whitened ``row`` ``(1, M)`` with a prior that is stronger near ``patch``."""
    values = cube.restore_pattern_scale(row).expand(2, -1)
    measurements = Measurements(values, cube.pattern_variance.expand(2, -1), row.new_zeros(2, 1))
    amplitudes = cache.step.fit_amplitude(measurements).prior_scale
    amplitudes[1] = torch.maximum(amplitudes[1], patch_amplitude)
    update = cache.step(replace(measurements, amplitude=amplitudes))
    is_inside = patch.flatten(0, -2) > 0
    row_taper = _build_taper(is_inside.any(1))
    column_taper = _build_taper(is_inside.any(0))
    mask = row_taper.outer(column_taper).to(row).view(1, *patch.shape)
    weak_image, strong_image = update.image
    weak_std, strong_std = update.estimate_noise_std()
    return Band(spectrum, weak_image.lerp(strong_image, mask), weak_std.lerp(strong_std, mask))


def _build_spectrum(channels: slice, basis: Tensor, is_separate: Tensor) -> Tensor:
    """Return the part of an interval's indicator that is orthogonal to ``basis``, normalised."""
    indicator = basis.new_zeros(len(basis), 1)
    indicator[channels] = 1
    indicator[is_separate] = 0
    return normalize(indicator - basis @ (basis.T @ indicator), dim=0)


def _select_disjoint_features(features: list[Feature]) -> list[Feature]:
    selected_features: list[Feature] = []
    for feature in features:
        if not any(feature.overlaps_feature(other) for other in selected_features):
            selected_features.append(feature)
    return selected_features


def recover_bands(
    decomposition: Decomposition,
    is_separate: Tensor,
    measurements: Measurements,
    cache: OperatorCache,
) -> tuple[list[Band], Tensor]:
    """Find and reconstruct the features in the residual of a subspace.

    Args:
        decomposition: The cube. Its residual is overwritten.
        is_separate: ``(L,)``: the channels that are already excluded from the subspace.
        measurements: The channels.
        cache: Their operator.

    Returns:
        The bands, and ``is_separate`` with the channels of strong lines added.
    """
    cube = decomposition.cube
    residual = decomposition.residual
    is_separate = is_separate.clone()
    bands = []
    candidates = None
    for _ in range(_MAX_ROUND_COUNT):
        residual[is_separate.nonzero()[:, 0]] = 0
        basis = decomposition.low_rank.basis.masked_fill(is_separate[:, None], 0)
        search = FeatureSearch(decomposition, basis, cache)
        if candidates is None:
            candidates = search.propose_intervals()
        features, confirmed_intervals = search.refine_candidates(
            candidates[:_MAX_CANDIDATES_PER_ROUND]
        )
        for feature in _select_disjoint_features(features):
            if feature.width <= _MAX_SEPARATE_WIDTH and feature.score >= _MIN_SEPARATE_SCORE:
                is_separate[feature.channels] = True
                continue
            spectrum = _build_spectrum(feature.channels, basis, is_separate)
            amplitude = _select_amplitude(feature, cube, measurements, cache)
            row = spectrum.T @ residual
            band = _reconstruct_band(spectrum, row, feature.patch, amplitude, cube, cache)
            fitted_values = cache.operator.measure(band.image) * cube.pattern_weights
            residual.addmm_(spectrum, fitted_values, alpha=-1)
            bands.append(band)
        # A confirmed interval may hold another patch, so it is tested again.
        candidates = torch.cat([confirmed_intervals, candidates[_MAX_CANDIDATES_PER_ROUND:]])
        if len(candidates) == 0:
            break
    return bands, is_separate
