"""A final correction of large images, for each band of the spectrum.

A network has a small receptive field, so it cannot distinguish the fine texture of a large scene
from noise, and removes signal that the linear step keeps. The spectrum of the whole scan can. For
each pair of octaves, the equalizer rescales the networks' change and adds a multiple of the linear
correction.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from spyrit_deepem.networks.band_statistics import FEATURE_COUNT, BandStatistics
from spyrit_deepem.networks.conditioning import Conditioning, WalshConditioning
from spyrit_deepem.solvers.steps import Update

#: The receptive field covers most of a smaller image, whose spectrum is also too noisy to use.
_MIN_PIXEL_COUNT = 256**2
#: The channels and the blocks of the CNN. Three 3×3 convolutions cover the 7×7 grid.
_WIDTH = 32
_DEPTH = 3
#: The bound on the natural logarithm of the factor on the networks' change.
_MAX_LOG_FACTOR = 2.5


class Equalizer(nn.Module):
    """A small CNN on the 7×7 grid of bands. An untrained one changes nothing."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Conv2d(FEATURE_COUNT, _WIDTH, 1)
        self.blocks = nn.ModuleList(nn.Conv2d(_WIDTH, _WIDTH, 3, padding=1) for _ in range(_DEPTH))
        self.summary_projections = nn.ModuleList(
            nn.Conv2d(_WIDTH, _WIDTH, 1) for _ in range(_DEPTH)
        )
        self.head = nn.Conv2d(_WIDTH, 2, 1)
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)

    def _predict_factors(self, statistics: BandStatistics) -> tuple[Tensor, Tensor]:
        """Predict the multiples of the networks' change and of the linear correction to add."""
        features = self.stem(statistics.features.to(self.stem.weight))
        for block, projection in zip(self.blocks, self.summary_projections, strict=True):
            hidden = silu(features)
            summary = hidden.mean((2, 3), keepdim=True)
            features = features + block(hidden) + projection(summary)
        logits = self.head(silu(features)).to(statistics.correction_range)
        change_logits, correction_logits = logits.unbind(1)
        log_factors = _MAX_LOG_FACTOR * torch.tanh(change_logits / _MAX_LOG_FACTOR)
        return log_factors.expm1(), correction_logits.tanh() * statistics.correction_range

    def forward(self, conditioning: Conditioning, first_update: Update, image: Tensor) -> Tensor:
        """Equalize the networks' ``image`` if it is a large Hadamard scan, else return it.

        Args:
            conditioning: The scales of the batch.
            first_update: The output of the first data step.
            image: The output of the networks, of shape ``(B, h, w)``.

        Returns:
            Images of the same shape.
        """
        is_large = math.prod(image.shape[1:]) >= _MIN_PIXEL_COUNT
        if not is_large or not isinstance(conditioning, WalshConditioning):
            return image
        statistics = BandStatistics(conditioning, first_update, image)
        correction = statistics.combine_bands(*self._predict_factors(statistics))
        return image + conditioning.project_correction(correction)
