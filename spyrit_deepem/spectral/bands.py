"""Recovery of spectral bands that are too faint to be components of the subspace.

The channels of a band are summed, which gains the square root of their number, and add one linear
image to the cube. The channels of a strong, narrow line are reconstructed separately instead.
"""

from dataclasses import dataclass, replace
from operator import itemgetter

import torch
from scipy.special import logit
from torch import Tensor

from spyrit_deepem.acquisition.measurements import Measurements
from spyrit_deepem.solvers.cache import OperatorCache
from spyrit_deepem.spectral.band_search import Features, FeatureSearch
from spyrit_deepem.spectral.decomposition import Decomposition
from spyrit_deepem.spectral.whitening import WhitenedCube
from spyrit_deepem.utils.chunks import map_records
from spyrit_deepem.utils.tensors import reshape_to_broadcast

#: Up to this width and from this z-score, the network keeps as much of a line in each channel as
#: the linear image of their sum does, and more sharply.
_MAX_SEPARATE_WIDTH = 4
_MIN_SEPARATE_SCORE = 12.0
#: Features that overlap in the spectrum are found in successive rounds. This bounds the time.
_MAX_ROUND_COUNT = 8
#: A feature hides only weaker ones, and noise hides many below this z-score in any case. A round
#: without a stronger feature is therefore the last.
_MIN_RELIABLE_SCORE = 7.0
#: The prior of a band is the weakest that keeps this fraction of its patch, and so the least noise.
_RETAINED_FRACTION = 0.9
#: The strongest prior, as a multiple of the amplitude of one channel. It already keeps more than a
#: separate reconstruction does.
_MAX_RELATIVE_AMPLITUDE = 4.0
#: Each step removes most of the error of the logarithm of the amplitude.
_AMPLITUDE_STEP_COUNT = 2
#: A smaller lost fraction of a patch is mostly round-off.
_MIN_LOST_FRACTION = 1e-3
#: The amplitude of one channel is the median over the channels at these fractions of the band.
_SAMPLED_POSITIONS = torch.linspace(0.1, 0.9, 5)
#: The selected prior applies up to the first distance from the patch, and fades out up to the
#: second. Both are fractions of the patch's side.
_TAPER_START = 0.25
_TAPER_STOP = 0.5


@dataclass(frozen=True)
class Bands:
    """The terms ``spectra @ images`` of a cube.

    Attributes:
        spectra: ``(L, K)``; after whitening, orthonormal and orthogonal to the subspace.
        images: ``(K, *shape)``.
        noise_std: ``(K, *shape)``: the standard deviation of the noise in the images.
    """

    spectra: Tensor
    images: Tensor
    noise_std: Tensor


def _select_amplitudes(
    features: Features, cube: WhitenedCube, measurements: Measurements, cache: OperatorCache
) -> Tensor:
    """Return the ``(K, 1)`` smallest prior amplitudes at which the data step keeps each patch."""
    offsets = features.intervals.diff() * _SAMPLED_POSITIONS.to(features.scores)
    channels = (features.intervals[:, :1] + offsets.long()).flatten()
    channel_amplitudes = cache.step.fit_amplitude(measurements[channels]).prior_scale
    whitened_amplitudes = (channel_amplitudes / cube.channel_std[channels] ** 2).view_as(offsets)
    amplitudes = _MAX_RELATIVE_AMPLITUDE * whitened_amplitudes.median(1, keepdim=True).values
    patches = cube.build_measurements(features.templates)
    for _ in range(_AMPLITUDE_STEP_COUNT):
        images = cache.step(replace(patches, amplitude=amplitudes)).image
        fitted_values = cache.operator.measure(images) * cube.pattern_weights
        retained_fractions = (fitted_values * features.templates).sum(1, keepdim=True)
        # Its odds are at most proportional to the amplitude, so no step overshoots.
        log_odds = retained_fractions.logit(_MIN_LOST_FRACTION)
        amplitudes = amplitudes * (logit(_RETAINED_FRACTION) - log_odds).clamp_max(0).exp()
    return amplitudes


def _build_tapers(is_inside: Tensor) -> Tensor:
    """Extend the ``(K, n)`` indicators of intervals with a margin that fades to zero."""
    coordinates = torch.arange(is_inside.shape[1], device=is_inside.device)
    lengths = is_inside.sum(1, keepdim=True)
    centers = (is_inside * coordinates).sum(1, keepdim=True) / lengths
    distances = ((coordinates - centers).abs() - (lengths - 1) / 2) / lengths
    return ((_TAPER_STOP - distances) / (_TAPER_STOP - _TAPER_START)).clamp(0, 1)


def _reconstruct_rows(
    rows: Tensor, patches: Tensor, amplitudes: Tensor, cube: WhitenedCube, cache: OperatorCache
) -> tuple[Tensor, Tensor]:
    """Reconstruct whitened ``(K, M)`` rows with a prior of at least ``amplitudes`` near a patch.

    Returns:
        The images, and the standard deviation of their noise.
    """
    measurements = cube.build_measurements(rows.repeat(2, 1))
    weak_amplitudes = cache.step.fit_amplitude(measurements[: len(rows)]).prior_scale
    both_amplitudes = torch.cat([weak_amplitudes, weak_amplitudes.maximum(amplitudes)])
    update = cache.step(replace(measurements, amplitude=both_amplitudes))
    is_inside = patches.flatten(1, -2) > 0
    masks = _build_tapers(is_inside.any(2))[:, :, None] * _build_tapers(is_inside.any(1))[:, None]
    masks = masks.to(rows).view_as(patches)
    weak_images, strong_images = update.image.chunk(2)
    noise_std = reshape_to_broadcast(update.estimate_noise_std(), masks.shape[1:])
    weak_std, strong_std = noise_std.chunk(2)
    return weak_images.lerp(strong_images, masks), weak_std.lerp(strong_std, masks)


def recover_bands(
    decomposition: Decomposition,
    is_separate: Tensor,
    measurements: Measurements,
    cache: OperatorCache,
) -> tuple[list[Bands], Tensor]:
    """Find and reconstruct the features in the residual of a subspace.

    Args:
        decomposition: The cube. Its residual is overwritten.
        is_separate: ``(L,)``: the channels that are already excluded from the subspace.
        measurements: The channels.
        cache: Their operator.

    Returns:
        The bands of each round in the units of the channels, and ``is_separate`` with the channels
        of strong lines added.
    """
    cube = decomposition.cube
    residual = decomposition.residual
    channels = torch.arange(len(residual), device=residual.device)
    bands = []
    candidates = None
    for _ in range(_MAX_ROUND_COUNT):
        residual[is_separate.nonzero()[:, 0]] = 0
        basis = decomposition.low_rank.basis.masked_fill(is_separate[:, None], 0)
        search = FeatureSearch(decomposition, basis, cache)
        if candidates is None:
            candidates = search.propose_intervals()
        features, candidates = search.refine_candidates(candidates)
        if len(features.scores) == 0:
            break
        is_last_round = features.scores.max() < _MIN_RELIABLE_SCORE
        starts, stops = features.intervals.unbind(1)
        indicators = (channels >= starts[:, None]) & (channels < stops[:, None])
        is_line = (stops - starts <= _MAX_SEPARATE_WIDTH) & (features.scores >= _MIN_SEPARATE_SCORE)
        is_separate = is_separate | indicators[is_line].any(0)
        if is_line.all():
            continue
        features = map_records(itemgetter(~is_line), features)
        spectra = (indicators[~is_line] & ~is_separate).T.to(basis)
        # Without the subspace, disjoint intervals are correlated, and would fit one signal twice.
        spectra = torch.linalg.qr(spectra - basis @ (basis.T @ spectra)).Q
        amplitudes = _select_amplitudes(features, cube, measurements, cache)
        rows = spectra.T @ residual
        images, noise_std = _reconstruct_rows(rows, features.patches, amplitudes, cube, cache)
        residual.addmm_(spectra, cache.operator.measure(images) * cube.pattern_weights, alpha=-1)
        bands.append(Bands(cube.channel_std * spectra, images, noise_std))
        if is_last_round:
            break
    return bands, is_separate
