"""The training losses."""

from dataclasses import dataclass

import torch
from torch import Tensor

from spyrit_deepem.networks.field_of_view import FieldOfView
from spyrit_deepem.networks.model import Model
from spyrit_deepem.networks.universal import UniversalModel
from spyrit_deepem.training.batches import Batch

#: Added to the ratio of errors, so that nearly exact images do not dominate the gradient.
_RATIO_OFFSET = 0.25
#: Keeps the ratio of errors defined where the linear step is exact.
_MIN_SQUARED_ERROR = 1e-11
#: The number of patterns in the noise floor: a tenth of a typical error at side 64 and α=10.
_MAX_FLOOR_PATTERN_COUNT = 32
_PIXELS_PER_FLOOR_PATTERN = 128
#: The extra weight of an error above the linear step's. In a large image it cannot be chance.
_SMALL_IMAGE_PENALTY, _LARGE_IMAGE_PENALTY = 2, 4
_MAX_SMALL_SIDE = 128
#: The gradient norm of a universal model is clipped so low that all batches have equal influence.
_UNIVERSAL_GRADIENT_NORM = 0.01
#: The bound on the factor on that norm for a batch that is worse than the linear step.
_MAX_GRADIENT_BOOST = 4
#: The papers' networks are clipped only against rare large gradients.
_PAPER_GRADIENT_NORM = 1.0
#: The lower bound on a predicted standard deviation, relative to the linear step's RMS error.
_MIN_RELATIVE_STD = 0.02
#: Beyond this many standard deviations the penalty is logarithmic, so no outlier dominates a batch.
_MAX_SCORE = 5
#: Users measure the brightest structures, but those are too few pixels to affect a plain mean.
_BRIGHT_FRACTION = 0.01
_BRIGHT_WEIGHT = 30
#: A margin on their errors, which depend most on how well the training images match the specimen.
_BRIGHT_MARGIN = 1.5


@dataclass(frozen=True)
class Loss:
    """The loss of one batch.

    Attributes:
        reconstruction: The loss of the images.
        uncertainty: The loss of the standard deviations, which trains the uncertainty head only.
        max_gradient_norm: The norm to clip the gradient of each to.
    """

    reconstruction: Tensor
    uncertainty: Tensor | float
    max_gradient_norm: Tensor | float


def compute_uncertainty_loss(image: Tensor, std: Tensor, truth: Tensor) -> Tensor:
    """Compute the Gaussian negative log-likelihood, with more weight on the brightest pixels.

    Those are selected on the reconstruction, as a user would; selecting them on the truth would
    favour positive errors.

    Args:
        image: The reconstructions, of shape ``(B, h, w)``.
        std: Their predicted standard deviations.
        truth: The true images.

    Returns:
        The weighted mean over all pixels.
    """
    pixels = image.flatten(1)
    bright_count = max(1, round(_BRIGHT_FRACTION * pixels.shape[1]))
    threshold = pixels.topk(bright_count, sorted=False).values.amin(1)
    is_bright = image >= threshold[:, None, None]
    weights = torch.where(is_bright, _BRIGHT_WEIGHT, 1.0)
    error = (image - truth) * torch.where(is_bright, _BRIGHT_MARGIN, 1.0)
    squared_score = (error / std).square()
    tail = (squared_score / _MAX_SCORE**2).clamp_min(1).log()
    penalty = squared_score.clamp_max(_MAX_SCORE**2) + _MAX_SCORE**2 * tail
    negative_log_likelihood = penalty / 2 + std.log()
    return (weights * negative_log_likelihood).sum() / weights.sum()


def _compute_noise_floor(batch: Batch) -> Tensor:
    """Compute ``(B, 1)``: the squared error per pixel that the noise of a few patterns causes.

    A nearly flat image has a smaller error in very few degrees of freedom. Without this floor, its
    gradient is a hundred times that of a typical image, and dominates a large batch.
    """
    pixel_count = batch.cache.operator.pixel_count
    pattern_count = min(_MAX_FLOOR_PATTERN_COUNT, pixel_count / _PIXELS_PER_FLOOR_PATTERN)
    return pattern_count * batch.measurements.mean_variance / pixel_count**2


def _compute_universal_loss(model: UniversalModel, batch: Batch) -> Loss:
    """Compute the loss in PSNR relative to the linear step, within the field of view."""
    prediction = model.predict(batch.measurements, batch.cache, uncertainty=True)
    assert prediction.linear is not None and prediction.std is not None
    average = batch.cache.get_or_build(FieldOfView).average_pixels
    linear_residual = prediction.linear.detach() - batch.images
    linear_error = average(linear_residual.square()) + _MIN_SQUARED_ERROR
    error = average((prediction.image - batch.images).square())
    noise_floor = _compute_noise_floor(batch)
    ratio = (error + noise_floor) / (linear_error + noise_floor)
    is_small = batch.images.shape[-1] <= _MAX_SMALL_SIDE
    penalty = _SMALL_IMAGE_PENALTY if is_small else _LARGE_IMAGE_PENALTY
    log_ratio = torch.log(ratio + _RATIO_OFFSET)
    log_excess = ratio.clamp_min(1).log()
    reconstruction = torch.mean(log_ratio + penalty * log_excess)
    std = prediction.std + _MIN_RELATIVE_STD * linear_error.sqrt()[:, :, None]
    uncertainty = compute_uncertainty_loss(prediction.image.detach(), std, batch.images)
    # A rare type of scan on which the networks lose would otherwise be outweighed by common ones.
    relative_error = reconstruction.detach().exp() / (1 + _RATIO_OFFSET)
    boost = relative_error.pow(3).clamp(1, _MAX_GRADIENT_BOOST)
    return Loss(reconstruction, uncertainty, _UNIVERSAL_GRADIENT_NORM * boost)


def compute_loss(model: Model, batch: Batch) -> Loss:
    """Compute the loss of a universal model, or the mean squared error of any other."""
    if isinstance(model, UniversalModel):
        return _compute_universal_loss(model, batch)
    errors = model(batch.measurements, batch.cache) - batch.images
    return Loss(errors.square().mean(), 0, _PAPER_GRADIENT_NORM)
