"""The measurements of a cube as a complete matrix with noise of unit variance."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.linalg import vector_norm

from spyrit_deepem.acquisition.measurements import Measurements
from spyrit_deepem.spectral.low_rank import impute_missing

#: The minimum noise, relative to the RMS of a channel: a float32 decomposition resolves no less.
_MIN_RELATIVE_STD = 3e-4
#: Keeps a channel of zeros finite.
_MIN_STD = 1e-18
#: The minimum noise variance of a pattern, relative to its channel's, which bounds its weight.
_MIN_PATTERN_VARIANCE = 1e-3
#: A pattern that fewer channels measured cannot be separated into components.
_MIN_CHANNEL_FRACTION = 0.1
#: A channel with fewer of the measured patterns would be mostly imputed.
_MIN_PATTERN_FRACTION = 0.5


@dataclass(frozen=True)
class WhitenedCube:
    """The measurements of L channels, divided by ``channel_std * sqrt(pattern_variance)``.

    Attributes:
        values: ``(L, M)``, with missing entries imputed. Excluded channels and patterns are zero.
        mean: ``(L, 1)``: the image means, divided by ``channel_std``.
        channel_std: ``(L, 1)``: the noise standard deviation of each channel.
        noise_variance: ``(L, 1)``: the noise variance of each whitened channel. It is 1, unless the
            channel is excluded or has almost no noise.
        pattern_variance: ``(1, M)``: the relative noise variance, infinite for an excluded pattern;
            or ``(1, 1)`` if all patterns have the same.
        is_excluded: ``(L,)``: the channels with too few measurements.
        is_present: ``(L, M)``: the entries that were measured, or None if all were.
    """

    values: Tensor
    mean: Tensor
    channel_std: Tensor
    noise_variance: Tensor
    pattern_variance: Tensor
    is_excluded: Tensor
    is_present: Tensor | None = None

    @property
    def pattern_weights(self) -> Tensor:
        """``(1, M)``: the whitening factor of each pattern; zero if it is excluded."""
        return self.pattern_variance.rsqrt().expand(1, self.values.shape[1])

    @property
    def pattern_count(self) -> int:
        """The number of patterns that are not excluded."""
        return int(self.pattern_weights.count_nonzero())

    def build_measurements(self, rows: Tensor, mean: Tensor | None = None) -> Measurements:
        """Convert ``(r, M)`` unit combinations of whitened channels to measurements of images.

        Their ``(r, 1)`` ``mean`` is zero by default.
        """
        return Measurements(
            rows * self.pattern_variance.nan_to_num(posinf=0).sqrt(),
            self.pattern_variance.expand(len(rows), -1),
            rows.new_zeros(len(rows), 1) if mean is None else mean,
        )


def _estimate_pattern_variance(measurements: Measurements, is_present: Tensor) -> Tensor:
    channel_variance = measurements.mean_variance
    ratios = torch.where(channel_variance > 0, measurements.variance / channel_variance, 1)
    channel_counts = is_present.sum(0, keepdim=True)
    mean_ratios = ratios.where(is_present, 0).sum(0, keepdim=True) / channel_counts
    is_usable = channel_counts > _MIN_CHANNEL_FRACTION * len(measurements)
    return mean_ratios.clamp_min(_MIN_PATTERN_VARIANCE).where(is_usable, torch.inf)


def whiten_cube(measurements: Measurements) -> WhitenedCube:
    """Divide the measurements by their noise, modelled as a channel's times a pattern's."""
    values = measurements.values
    rms = vector_norm(values, dim=1, keepdim=True) / math.sqrt(values.shape[1])
    noise_std = measurements.mean_variance.sqrt()
    channel_std = torch.maximum(noise_std, _MIN_RELATIVE_STD * rms).clamp_min(_MIN_STD)
    is_excluded = measurements.is_empty
    is_present = None
    pattern_variance = values.new_ones(1, 1)
    if not measurements.is_pooled:
        is_present = measurements.variance.isfinite()
        pattern_variance = _estimate_pattern_variance(measurements, is_present)
        min_count = _MIN_PATTERN_FRACTION * pattern_variance.isfinite().sum()
        is_excluded = is_excluded | (is_present.sum(1) < min_count)
    channel_weights = torch.where(is_excluded[:, None], 0, 1 / channel_std)
    whitened_values = values * channel_weights
    if is_present is not None:
        whitened_values *= pattern_variance.rsqrt()
        is_known = is_present | pattern_variance.isinf() | is_excluded[:, None]
        if not is_known.all():
            whitened_values = impute_missing(whitened_values, is_known)
    return WhitenedCube(
        values=whitened_values,
        mean=measurements.mean * channel_weights,
        channel_std=channel_std,
        noise_variance=measurements.mean_variance * channel_weights.square(),
        pattern_variance=pattern_variance,
        is_excluded=is_excluded,
        is_present=is_present,
    )
