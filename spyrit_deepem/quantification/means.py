"""The data-consistent means of regions, and the covariance of their errors."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from spyrit_deepem.acquisition.measurements import Measurements
from spyrit_deepem.operators.base import Operator
from spyrit_deepem.operators.transforms import get_cosine_transform
from spyrit_deepem.solvers.cache import get_operator_cache
from spyrit_deepem.solvers.conjugate_gradients import solve_conjugate_gradients
from spyrit_deepem.utils.chunks import get_chunk_size
from spyrit_deepem.utils.tensors import check_array_size, generate_fixed_signs

#: An eigenvector of ``H Hᵀ`` below this fraction of the typical eigenvalue counts as unmeasured.
#: That limits the amplification of noise by a blur or by speckle patterns to a factor of 5.
_RELATIVE_DAMPING = 0.01
#: Images whose ratios of noise to prior are within this factor share one linear data step.
_NOISE_LEVEL_RATIO = 8
#: The range of that ratio, relative to the median prior variance of a measurement.
_RELATIVE_NOISE_RANGE = (1e-4, 1e8)
#: The fraction of the unmeasured detail that is spread evenly, instead of following the detail of
#: the image. Chosen on training photographs, targets and fluorescence fields.
_UNIFORM_DETAIL_FRACTION = 0.3
#: The side of the window whose mean separates a pixel's detail from its background.
_DETAIL_WINDOW = 3
#: A measurement is replaced by the image's value if its variance is this many times larger.
_MAX_VARIANCE_RATIO = 4
#: The z-score above which a region may trace the edge of an object.
_MIN_OBJECT_SCORE = 3
#: The variance of the correction for such an edge, relative to its square: the scan does not show
#: whether the edge is exactly sharp. It covers edges that are blurred or shifted by a pixel.
_EDGE_VARIANCE = 0.5


def _fit_measurement_weights(operator: Operator, weights: Tensor) -> Tensor:
    """Fit ``Hᵀ a`` to each region by damped least squares, which is exact for orthogonal rows."""
    probe = generate_fixed_signs((1, *operator.shape), weights)
    values = operator.measure(probe - probe.mean())
    eigenvalue = operator.adjoint(values).square().sum() / values.square().sum()
    damping = _RELATIVE_DAMPING * eigenvalue.nan_to_num(operator.pixel_count)
    return (1 + _RELATIVE_DAMPING) * solve_conjugate_gradients(
        lambda dual: operator.measure(operator.adjoint(dual)) + damping * dual,
        torch.clone,
        operator.measure(weights),
        differentiate=False,
    )


def _smooth_images(images: Tensor) -> Tensor:
    return avg_pool2d(images, _DETAIL_WINDOW, 1, _DETAIL_WINDOW // 2, count_include_pad=False)


def _estimate_relative_detail(images: Tensor) -> Tensor:
    """Estimate the ``(B, N)`` local variance of the unmeasured detail, relative to its mean."""
    energy = (images - _smooth_images(images)).square_().flatten(1)
    relative_energy = (energy / energy.mean(1, keepdim=True)).nan_to_num_(1)
    return relative_energy.mul_(1 - _UNIFORM_DETAIL_FRACTION).add_(_UNIFORM_DETAIL_FRACTION)


def _propagate_variances(weights: Tensor, variances: Tensor) -> Tensor:
    """Compute the ``(B, R, R)`` covariance of R weighted sums of independent variables."""
    weights = weights.flatten(1).to(variances)
    variances = variances.expand(-1, weights.shape[1])
    return torch.stack([variances @ (row * weights).T for row in weights], 1).double()


class _LinearStep(NamedTuple):
    """The weights of the linear data step at one noise level, for R regions.

    Attributes:
        completion: ``(R, M)``: from the measurements to the step's estimate of ``uᵀ f``.
        detail: ``(R, *shape)``: from the whitened scene to the error of that estimate.
        object_scores: ``(2, R, M)``: from the measurements to the z-scores of an object with the
            shape of the region, and of a smoothed one, for a prior amplitude of 1.
        object_error: ``(R,)``: the part of the first that the step misses, per unit of its score.
    """

    completion: Tensor
    detail: Tensor
    object_scores: Tensor
    object_error: Tensor


class RegionEstimator:
    """The estimates of the means of R regions.

    Args:
        operator: ``H``, on the grid of the images.
        weights: ``w``, in float64, of shape ``(R, *shape)``.
        has_flux: Whether the sums of the readings measure the mean of each image.
        is_completed: Whether the images estimate their unmeasured part, or leave it at zero.
    """

    def __init__(
        self, operator: Operator, weights: Tensor, has_flux: bool, is_completed: bool
    ) -> None:
        self._operator = operator
        self._weights = weights
        self._step = get_operator_cache(operator).step
        self._has_flux = has_flux
        self._is_completed = is_completed
        self._measurement_weights = _fit_measurement_weights(operator, weights)
        self._image_weights = weights - operator.adjoint(self._measurement_weights)

    def propagate_noise(self, measurements: Measurements) -> Tensor:
        """Compute the ``(B, R, R)`` covariance of the measured part, from the present values."""
        variance = measurements.variance.nan_to_num(posinf=0)
        return _propagate_variances(self._measurement_weights, variance)

    def _build_linear_step(self, noise_level: float) -> _LinearStep:
        cosine = get_cosine_transform(self._step.prior.shape)
        spectrum = self._step.prior.spectrum.clone()
        spectrum[0, 0] *= not self._has_flux
        filtered_weights = cosine.transpose(spectrum * cosine(self._image_weights))
        objects = [self._weights, _smooth_images(self._weights)]
        values = self._operator.measure(torch.cat([filtered_weights, *objects]))
        duals = self._step.system.solve_dual(values, torch.full_like(values[:, :1], noise_level))
        values, duals = (rows.unflatten(0, (-1, len(self._weights))) for rows in (values, duals))
        completion = duals[0] * self._is_completed
        missed_weights = self._image_weights - self._operator.adjoint(completion)
        object_stds = (duals[1:] * values[1:]).sum(2).rsqrt().nan_to_num(0, 0)
        return _LinearStep(
            completion=completion,
            detail=cosine.transpose(spectrum.sqrt() * cosine(missed_weights)),
            object_scores=duals[1:] * object_stds[..., None],
            object_error=(missed_weights * self._weights).flatten(1).sum(1) * object_stds[0],
        )

    def _impute_measurements(
        self, measurements: Measurements, images: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return values and variances in which the images replace every unusable measurement."""
        values, variance = measurements.values, measurements.variance
        if measurements.is_pooled:
            return values, variance
        prior_variance = self._step.system.get_diagonal(values)
        if self._has_flux:
            prior_variance = self._step.get_contrast_variances(values)
        noise_variance = variance.nan_to_num(posinf=torch.nan).nanmedian(1, keepdim=True).values
        imputed_variance = noise_variance + measurements.prior_scale * prior_variance
        # With redundant sums all readings have equal light, so only a fault raises their noise.
        limit = _MAX_VARIANCE_RATIO if self._operator.has_redundant_sums else math.inf
        is_usable = variance.isfinite() & ~(variance > limit * imputed_variance)
        values = values.where(is_usable, self._operator.measure(images))
        return values, variance.where(is_usable, imputed_variance)

    def _estimate_chunk(
        self, measurements: Measurements, images: Tensor, step: _LinearStep
    ) -> tuple[Tensor, Tensor]:
        values, variance = self._impute_measurements(measurements, images)
        amplitude = measurements.prior_scale
        image_weights = self._image_weights.flatten(1).to(images)
        unmeasured_part = images.flatten(1) @ image_weights.T
        means = values.double() @ self._measurement_weights.T + unmeasured_part
        covariance = _propagate_variances(self._measurement_weights + step.completion, variance)
        covariance += _propagate_variances(
            step.detail, amplitude * _estimate_relative_detail(images)
        )
        residual = values - measurements.mean * self._operator.get_flat_response(values)
        scores = residual.double() @ step.object_scores.mT
        sharp_evidence, smooth_evidence = scores.square() / amplitude
        excess = sharp_evidence - smooth_evidence.clamp_min(_MIN_OBJECT_SCORE**2)
        object_weight = -torch.expm1(-excess.clamp_min(0) / 2)
        # The change of the unmeasured part, if the scene has an object with the region's shape.
        change = residual.double() @ step.completion.T + scores[0] * step.object_error
        change += measurements.mean * image_weights.sum(1) - unmeasured_part
        covariance += (_EDGE_VARIANCE * object_weight * change.square()).diag_embed()
        return means + self._is_completed * object_weight * change, covariance

    def estimate_means(self, measurements: Measurements, images: Tensor) -> tuple[Tensor, Tensor]:
        """Estimate the ``(B, R)`` means and their covariance; NaN for an image without data."""
        shape = (len(images), len(self._weights), len(self._weights))
        check_array_size(shape, "the covariance of the regions")
        means = self._weights.new_full(shape[:2], torch.nan)
        covariance = self._weights.new_full(shape, torch.nan)
        measurements = self._step.fit_amplitude(measurements)
        prior_variance = self._step.system.get_diagonal(images)
        typical_variance = float(prior_variance[prior_variance > 0].median())
        relative_noise = measurements.mean_variance / measurements.prior_scale / typical_variance
        levels = relative_noise[:, 0].clamp(*_RELATIVE_NOISE_RANGE).log()
        levels = (levels / math.log(_NOISE_LEVEL_RATIO)).round()
        levels[measurements.is_empty] = torch.nan
        chunk_size = get_chunk_size(self._operator.pixel_count, images)
        for level in levels[levels.isfinite()].unique().tolist():
            step = self._build_linear_step(typical_variance * _NOISE_LEVEL_RATIO**level)
            for rows in (levels == level).nonzero()[:, 0].split(chunk_size):
                estimates = self._estimate_chunk(measurements[rows], images[rows], step)
                means[rows], covariance[rows] = estimates
        return means, covariance
