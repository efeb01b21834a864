"""The measurements behind a result, from which its residual and its regions are computed."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from spyrit_deepem.acquisition.measurements import Measurements
from spyrit_deepem.operators.base import Operator
from spyrit_deepem.quantification.means import RegionEstimator
from spyrit_deepem.quantification.transforms import tile_row_indices

#: A region of the white image is unlit below this many of its standard errors, and a pixel below
#: this many standard errors of the image mean.
_MIN_WHITE_SCORE = 3


@dataclass(frozen=True)
class Images:
    """A flat batch of reconstructed images, with the measurements that the model received."""

    measurements: Measurements
    image: Tensor
    std: Tensor | None


@dataclass(frozen=True)
class Fit:
    """A reconstruction before the division by a white scan, on the CPU.

    Attributes:
        patterns: The patterns, on the grid of the images.
        operator: The same, with any blur.
        channels: The calibrated measurements of each row of the scan, minus those of ``dark``.
        sample: The images of those rows or, with ``spectra``, the abundance maps.
        white: The images that divide them; their rows repeat.
        dark: The measurements that were subtracted from both; their rows repeat.
        spectra: ``(K, L)``: the counts of each channel per unit of each abundance.
        has_flux: Whether the sums of the readings measure the mean of each image.
        is_completed: Whether the images estimate their unmeasured part, or leave it at zero.
    """

    patterns: Operator
    operator: Operator
    channels: Measurements
    sample: Images
    white: Images | None
    dark: Measurements | None
    spectra: Tensor | None
    has_flux: bool
    is_completed: bool

    def select_last_frame(self, frame_count: int) -> "Fit":
        """Return the fit of the last of ``frame_count`` frames, without its ``std``."""
        rows = slice(-len(self.sample.image) // frame_count, None)
        sample = Images(self.sample.measurements[rows], self.sample.image[rows], None)
        channels = self.channels[-len(self.channels) // frame_count :]
        return replace(self, sample=sample, channels=channels)

    def compute_channel_images(self) -> Tensor:
        """Return the image of each row of the scan, in counts per pixel."""
        if self.spectra is None:
            return self.sample.image
        abundances = self.sample.image.reshape(-1, len(self.spectra), self.operator.pixel_count)
        return (self.spectra.T.to(abundances) @ abundances).view(-1, *self.operator.shape)

    def divide_by_white(self) -> tuple[Tensor, Tensor | None]:
        """Return the images of the result and their ``std``; NaN where ``white`` is unlit."""
        image, std = self.sample.image, self.sample.std
        if self.white is None:
            return image, std
        white_image = self.white.image.flatten(1)
        mean_error = self.white.measurements.mean_variance.sqrt() / self.operator.pixel_count
        divisor = white_image.where(white_image > _MIN_WHITE_SCORE * mean_error, torch.nan)
        ratio = image.reshape(-1, *divisor.shape) / divisor
        if std is not None and self.white.std is not None:
            std = torch.hypot(std.reshape_as(ratio), ratio * self.white.std.flatten(1)) / divisor
        return ratio, std

    def measure_regions(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Compute the ``(B, R)`` means of ``(R, *shape)`` weights, and their covariance."""
        estimator = RegionEstimator(self.operator, weights, self.has_flux, self.is_completed)
        mean, covariance = estimator.estimate_means(self.sample.measurements, self.sample.image)
        if self.white is None:
            return mean, covariance
        rows = tile_row_indices(len(self.white.image), len(mean))
        white_estimates = estimator.estimate_means(self.white.measurements, self.white.image)
        white_mean, white_covariance = (values[rows] for values in white_estimates)
        white_std = white_covariance.diagonal(dim1=1, dim2=2).sqrt()
        divisor = white_mean.where(white_mean > _MIN_WHITE_SCORE * white_std, torch.nan)
        ratio = mean / divisor
        covariance += ratio[:, None] * ratio[..., None] * white_covariance
        if self.dark is not None and self.spectra is None:
            # The noise of the dark scan is common to both, so part of it cancels in the ratio.
            dark_covariance = estimator.propagate_noise(self.dark)
            dark_covariance = dark_covariance[tile_row_indices(len(self.dark), len(mean))]
            covariance -= (ratio[:, None] + ratio[..., None]) * dark_covariance
        return ratio, covariance / (divisor[:, None] * divisor[..., None])
