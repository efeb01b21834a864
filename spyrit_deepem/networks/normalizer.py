"""Conversion between data steps and the dimensionless inputs and outputs of the networks."""

import math

import torch
from torch import Tensor

from spyrit_deepem.networks.conditioning import SCALE_CONDITION_COUNT, Conditioning
from spyrit_deepem.networks.octaves import BAND_COUNT
from spyrit_deepem.solvers.steps import Update

#: The number of input images of the first network; see ``InputNormalizer.build_inputs``.
FIRST_INPUT_CHANNELS = 3
#: The number of input images of each later network.
LATER_INPUT_CHANNELS = 5
#: The scales of the scan, the score level, the excess energy of each band, and the image size.
CONDITION_COUNT = SCALE_CONDITION_COUNT + 1 + BAND_COUNT + 1
#: Keeps the score level and the detail scale positive for a flat image without noise.
_EPSILON = 1e-5
#: A pixel counts as black within about this many expected errors of zero.
_BLACK_LEVEL_ERRORS = 4
#: Band variances are compressed logarithmically down to the inverse of this, and linearly below.
_BAND_COMPRESSION = 30
#: Scales the compressed band variances to order one.
_BAND_SCALE = 0.3
#: The smallest trained image side, at which the size condition is 1.
_REFERENCE_SIDE = 16


def _compress_band_excess(excess: Tensor) -> Tensor:
    """Compress like a logarithm, but accept the negative variances that noise can produce."""
    compressed = excess.add(1).mul_(_BAND_COMPRESSION).asinh_()
    return compressed.sub_(math.asinh(_BAND_COMPRESSION)).mul_(_BAND_SCALE)


class InputNormalizer:
    """The network inputs of one batch, relative to the scales of its first data step.

    The score has unit variance if the image is typical of the prior. In a clean scan of a smooth
    scene it is far weaker, and so is the error, so both are rescaled by the level of the score.
    The conditions include the excess energy of each band, because a network's receptive field is
    too small to distinguish a textured or blurred scene from noise.

    Args:
        conditioning: The scales of the batch.
        first_update: The output of the first data step.

    Attributes:
        error_std: The expected error of a pixel of the linear image, shaped to broadcast.
        condition: ``(planes, CONDITION_COUNT)``.
    """

    def __init__(self, conditioning: Conditioning, first_update: Update) -> None:
        self._conditioning = conditioning
        self._first_update = first_update
        score = conditioning.compute_score(first_update)
        self._field_of_view = conditioning.field_of_view
        score_variance = self._field_of_view.average_pixels(score.detach().square())
        level = score_variance.add_(_EPSILON).sqrt_()
        self._score_level = level.view_as(conditioning.error_std)
        self._first_score = score / self._score_level
        self.error_std = conditioning.error_std * self._score_level
        self._detail_scale = self.error_std.add(conditioning.contrast, alpha=_EPSILON)
        band_excess = _compress_band_excess(conditioning.estimate_band_excess(first_update))
        height, width = self._field_of_view.crop_images(score).shape[-2:]
        side = math.sqrt(height * width)
        inverse_size = torch.full_like(level, min(1, _REFERENCE_SIDE / side))
        condition = torch.cat([conditioning.condition, level.log(), band_excess, inverse_size], 1)
        # Each channel of a multichannel image is one plane.
        plane_count = math.prod(score.shape[1:-2])
        self.condition = (
            condition.repeat_interleave(plane_count, 0) if plane_count > 1 else condition
        )

    def build_inputs(self, update: Update) -> Tensor:
        """Build the input images of a network, of shape ``(planes, channels, h, w)``.

        The channels are the image of the data step, its score and its proximity to black. Later
        iterations add the first score and the change since the first data step. All are cropped to
        the field of view.
        """
        conditioning = self._conditioning
        image = update.image
        centered_image = (image - conditioning.mean).div_(conditioning.contrast)
        brightness = image / image.abs().add(self._detail_scale, alpha=_BLACK_LEVEL_ERRORS)
        if update is self._first_update:
            channels = [centered_image, self._first_score, brightness]
        else:
            score = conditioning.compute_score(update) / self._score_level
            change = (image - self._first_update.image) / self._detail_scale
            channels = [centered_image, score, brightness, self._first_score, change]
        planes = torch.stack(channels, -3).flatten(0, -4)
        return self._field_of_view.crop_images(planes)

    def apply_correction(self, image: Tensor, correction: Tensor) -> Tensor:
        """Add a network's output to ``image``. It preserves the flux and scales with the error."""
        correction = self._field_of_view.pad_images(correction.to(image.dtype)).reshape_as(image)
        return image.addcmul(self.error_std, self._conditioning.project_correction(correction))
