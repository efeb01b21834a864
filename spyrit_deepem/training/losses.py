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
#: A variance that is added to the squared and the predicted errors, relative to the linear step's.
_MIN_RELATIVE_VARIANCE = 4e-4
#: Users measure the brightest structures, but those are too few pixels to affect a plain mean.
_BRIGHT_FRACTION = 0.01
_BRIGHT_WEIGHT = 10


@dataclass(frozen=True)
class Loss:
    """The loss of one batch.

    Attributes:
        reconstruction: The loss of the images.
        uncertainty: The loss of the standard deviations, which trains the uncertainty head only.
        max_gradient_norm: The norm to clip the gradient of ``reconstruction`` to.
    """

    reconstruction: Tensor
    uncertainty: Tensor | float
    max_gradient_norm: Tensor | float


def compute_uncertainty_loss(
    image: Tensor, std: Tensor, truth: Tensor, min_variance: Tensor | float = 0
) -> Tensor:
    """Compute the Gaussian negative log-likelihood, with more weight on the brightest pixels.

    This scoring rule is proper: its expectation is least where ``std`` is the RMS error. The
    weights preserve that, because they depend on the reconstruction and not on the truth.

    Args:
        image: The reconstructions, of shape ``(B, h, w)``.
        std: Their predicted standard deviations.
        truth: The true images.
        min_variance: Added to both variances, which bounds the loss of an exact pixel.

    Returns:
        The weighted mean over all pixels.
    """
    pixels = image.flatten(1)
    bright_count = max(1, round(_BRIGHT_FRACTION * pixels.shape[1]))
    threshold = pixels.topk(bright_count, sorted=False).values.amin(1)
    weights = torch.where(image >= threshold[:, None, None], _BRIGHT_WEIGHT, 1.0)
    variance = std.square() + min_variance
    squared_score = ((image - truth).square() + min_variance) / variance
    return (weights * (squared_score + variance.log())).sum() / (2 * weights.sum())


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
    min_variance = _MIN_RELATIVE_VARIANCE * linear_error[:, :, None]
    image = prediction.image.detach()
    uncertainty = compute_uncertainty_loss(image, prediction.std, batch.images, min_variance)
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
