"""Windows of neighbouring video frames, as the subspace of their lowest temporal frequencies.

The joint estimate of a window replaces the separate images only where the scene is nearly static:
networks restore moving detail better in a natural image than in a signed component.
"""

import math

import torch
from torch import Tensor

from spyrit_deepem.acquisition.measurements import Measurements
from spyrit_deepem.operators.base import Operator
from spyrit_deepem.operators.transforms import build_cosine_matrix
from spyrit_deepem.solvers.cache import OperatorCache
from spyrit_deepem.spectral.model_selection import compute_likelihood_gain
from spyrit_deepem.spectral.patches import build_fine_filters
from spyrit_deepem.spectral.subspace import Subspace

#: Longer windows gain more on a static scene, and less on a moving one.
WINDOW_LENGTH = 8
#: The components of a window, and its stride, so that they take as long as the frames alone.
COMPONENT_COUNT = WINDOW_LENGTH // 2
#: The weight of a frame in the imputation of a missing measurement falls by this factor per frame.
_IMPUTATION_DECAY = 8.0
#: Motion is averaged by a Gaussian with this standard deviation, in cells of N/M pixels.
_MOTION_SMOOTHING = 1.5
#: A patch of a frame's residual is an event from this z-score. A false alarm only loses the gain
#: within the patch, so the threshold is far lower than that for a spectral band.
_MIN_EVENT_SCORE = 3.3


def list_windows(frame_rows: Tensor) -> Tensor:
    """Group frames into windows that overlap by half, in chronological order.

    Args:
        frame_rows: ``(T, K, L)``: the row indices of T frames of K videos with L channels.

    Returns:
        ``(W, n, L)``: the row indices of W windows of n frames.
    """
    length = min(WINDOW_LENGTH, len(frame_rows))
    last_start = len(frame_rows) - length
    starts = torch.tensor([*range(0, last_start, COMPONENT_COUNT), last_start])
    return frame_rows[starts[:, None] + torch.arange(length)].transpose(1, 2).flatten(0, 1)


def _impute_contrast(windows: Measurements, cache: OperatorCache) -> tuple[Tensor, Tensor]:
    """Subtract the flat images from measurements ``(W, n, L, M)``, and interpolate missing ones.

    Returns:
        The result, and the ``(W, 1, L, M or 1)`` noise variance of a component.
    """
    contrast = cache.step.compute_flat_residual(windows)
    is_present = windows.variance.isfinite()
    total_variance = windows.variance.where(is_present, 0).sum(1, keepdim=True)
    variance = total_variance * contrast.shape[1] / is_present.sum(1, keepdim=True).square()
    if not is_present.all():
        times = torch.arange(contrast.shape[1]).to(contrast)
        kernel = _IMPUTATION_DECAY ** -(times[:, None] - times).abs()
        terms = torch.stack([contrast * is_present, is_present.expand_as(contrast)])
        sums, weights = torch.einsum("st,kwtlm->kwslm", kernel, terms)
        contrast = contrast.where(is_present, (sums / weights).nan_to_num())
    return contrast, variance.nan_to_num(torch.inf)


def _is_window_likelier(
    contrast: Tensor, variance: Tensor, basis: Tensor, cache: OperatorCache
) -> Tensor:
    """Test whether components and noise explain each window better than independent frames do."""
    whitened = contrast * variance.rsqrt()
    is_present = variance.isfinite()
    components = torch.einsum("tk,wtlm->wklm", basis, whitened)
    residual = whitened - torch.einsum("tk,wklm->wtlm", basis, components)
    gain = compute_likelihood_gain(whitened, components, residual, is_present, cache)
    # A channel without measurements would have components of NaN, which reach all other rows.
    return (gain > 0) & is_present.any(3).all((1, 2))


def fit_windows(
    measurements: Measurements, rows: Tensor, cache: OperatorCache
) -> tuple[Subspace, Tensor] | None:
    """Decompose the windows whose frames are related into component images.

    Args:
        measurements: The whole video.
        rows: ``(W, n, L)``: some windows of :func:`list_windows`.
        cache: The operator.

    Returns:
        The subspace and the rows of the related windows, or None if there are none. The L channels
        of each component are consecutive.
    """
    contrast, variance = _impute_contrast(measurements[rows], cache)
    _, length, channel_count = rows.shape
    basis = build_cosine_matrix(length)[: math.ceil(length / 2)].T.to(contrast)
    is_related = _is_window_likelier(contrast, variance, basis, cache)
    if not is_related.any():
        return None
    rows = rows[is_related]
    frames = measurements[rows.flatten()]
    window_spectra = torch.kron(basis.contiguous(), torch.eye(channel_count).to(basis))
    spectra = torch.block_diag(*[window_spectra] * len(rows))
    # Networks have learned that light is positive, so each component gets a positive mean.
    spectra *= torch.where(frames.mean.T @ spectra < 0, -1, 1)
    mean = spectra.T @ frames.mean
    flat_values = mean * cache.operator.get_flat_response(mean)
    components = Measurements(
        values=flat_values.addmm(spectra.T, contrast[is_related].flatten(0, 2)),
        variance=variance[is_related].expand(-1, basis.shape[1], -1, -1).flatten(0, 2),
        mean=mean,
        noise_sample=None if frames.noise_sample is None else spectra.T @ frames.noise_sample,
    )
    return Subspace(components, spectra, cache.operator), rows


def _smooth_images(images: Tensor, operator: Operator) -> Tensor:
    std = _MOTION_SMOOTHING * math.sqrt(operator.pixel_count / operator.count)
    for _ in range(2):
        indices = torch.arange(images.shape[-1]).to(images)
        kernel = (-0.5 * ((indices[:, None] - indices) / std).square()).softmax(0)
        images = (images @ kernel).mT
    return images


def compute_joint_weights(images: Tensor, windows: Measurements, cache: OperatorCache) -> Tensor:
    """Weight each pixel of a joint estimate against the separate one.

    The weight is ``1 / (1 + q²)``, where ``q`` is the local variance over time relative to the
    frame's noise. It is zero in any patch of the frame where the residual is significant.

    Args:
        images: ``(W, n, L, h, w)``: the joint estimate.
        windows: Its measurements, of shape ``(W, n, L, M)``.
        cache: The operator.

    Returns:
        The weights, with the shape of ``images``.
    """
    precision = windows.variance.reciprocal()
    contrast = images - windows.mean[..., None]
    fitted_values = cache.operator.measure(contrast)
    # The measurements give the size of the motion, and the pixels its distribution.
    squared_changes = (fitted_values - fitted_values.mean(1, keepdim=True)).square()
    total_motion = (squared_changes.mean(1, keepdim=True) * precision).mean(3).sum(2)
    squared_deviations = (contrast - contrast.mean(1, keepdim=True)).square_()
    motion = _smooth_images(squared_deviations.sum((1, 2))[:, None, None], cache.operator)
    motion = total_motion[..., None, None, None] * (motion / motion.mean((3, 4), keepdim=True))
    weights = motion.square_().add_(1).reciprocal_().nan_to_num_(0)

    filters = cache.get_or_build(build_fine_filters)
    residual = (cache.step.compute_flat_residual(windows) - fitted_values) * precision.sqrt()
    scores = filters.compute_scores(residual.flatten(0, 2)).unflatten(0, images.shape[:3])
    white_scores = scores.sum(2, keepdim=True) / math.sqrt(scores.shape[2])
    is_event = torch.maximum(scores.abs(), white_scores.abs()) > _MIN_EVENT_SCORE
    events = filters.cover_patches(is_event.flatten(0, 2)).view_as(images).to(images)
    # A smoothed patch is 1/2 at its edge, so this fades out from there and leaves no seam.
    events = _smooth_images(events, cache.operator).mul_(2).clamp_max_(1).maximum(events)
    return weights * (1 - events)


def blend_windows(rows: Tensor, weights: Tensor, video: Tensor, images: Tensor) -> Tensor:
    """Blend windows into a video in place. All but the first fade in over their first half.

    Args:
        rows: ``(W, n, L)``: the rows of the windows.
        weights: The result of :func:`compute_joint_weights`.
        video: ``(B, h, w)``: the separate images, with all earlier windows blended in.
        images: ``(W·n·L, h, w)``: the joint estimate.

    Returns:
        ``video``.
    """
    ramp = (torch.arange(1, rows.shape[1] + 1) / (COMPONENT_COUNT + 1)).clamp_max(1).to(video)
    rows, weights, images = (item.to(video.device) for item in (rows, weights, images))
    for indices, weight, window in zip(rows, weights, images.view_as(weights), strict=True):
        frame_stride = indices[1, 0] - indices[0, 0]
        fade = 1 if indices[0, 0] < frame_stride else ramp[:, None, None, None]
        video[indices] = video[indices].lerp(window, fade * weight)
    return video
