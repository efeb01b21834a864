"""The data-consistent means of regions, and the covariance of their errors."""

import math

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from spyrit_deepem.acquisition.measurements import Measurements
from spyrit_deepem.operators.base import Operator
from spyrit_deepem.operators.transforms import get_cosine_transform
from spyrit_deepem.solvers.cache import get_operator_cache
from spyrit_deepem.solvers.conjugate_gradients import solve_conjugate_gradients
from spyrit_deepem.utils.chunks import get_chunk_size, map_chunks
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


def _estimate_relative_detail(images: Tensor) -> Tensor:
    """Estimate the ``(B, N)`` local variance of the unmeasured detail, relative to its mean."""
    background = avg_pool2d(images, _DETAIL_WINDOW, 1, _DETAIL_WINDOW // 2, count_include_pad=False)
    energy = (images - background).square_().flatten(1)
    relative_energy = (energy / energy.mean(1, keepdim=True)).nan_to_num_(1)
    return relative_energy.mul_(1 - _UNIFORM_DETAIL_FRACTION).add_(_UNIFORM_DETAIL_FRACTION)


def _propagate_variances(weights: Tensor, variances: Tensor) -> Tensor:
    """Compute the ``(B, R, R)`` covariance of R weighted sums of independent variables."""
    weights = weights.flatten(1).to(variances)
    return ((weights * variances[:, None]) @ weights.T).double()


class RegionEstimator:
    """The linear estimates of the means of R regions.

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
        self._step = get_operator_cache(operator).step
        self._has_flux = has_flux
        self._is_completed = is_completed
        self._measurement_weights = _fit_measurement_weights(operator, weights)
        self._image_weights = weights - operator.adjoint(self._measurement_weights)

    def propagate_noise(self, measurements: Measurements) -> Tensor:
        """Compute the ``(B, R, R)`` covariance of the measured part, from the present values."""
        variance = measurements.variance.nan_to_num(posinf=0)

        def propagate_chunk(rows: slice) -> Tensor:
            return _propagate_variances(self._measurement_weights, variance[rows])

        chunk_size = get_chunk_size(self._measurement_weights.numel(), variance)
        return map_chunks(propagate_chunk, len(variance), chunk_size)

    def estimate_means(self, measurements: Measurements, images: Tensor) -> tuple[Tensor, Tensor]:
        """Estimate the ``(B, R)`` means and their covariance; NaN for an image without data."""
        values = measurements.values
        if not measurements.is_pooled:
            values = values.where(measurements.variance.isfinite(), self._operator.measure(images))
        means = values @ self._measurement_weights.to(values).T
        means += images.flatten(1) @ self._image_weights.flatten(1).to(images).T
        return means.double(), self._compute_covariance(measurements, images)

    def _compute_error_weights(self, noise_level: float) -> tuple[Tensor, Tensor]:
        """Express the error by the noise and by the whitened scene, for the linear data step."""
        cosine = get_cosine_transform(self._step.prior.shape)
        spectrum = self._step.prior.spectrum.clone()
        spectrum[0, 0] *= not self._has_flux
        values = self._operator.measure(cosine.transpose(spectrum * cosine(self._image_weights)))
        dual = self._step.system.solve_dual(values, torch.full_like(values[:, :1], noise_level))
        dual = dual * self._is_completed
        coefficients = cosine(self._image_weights - self._operator.adjoint(dual))
        return self._measurement_weights + dual, cosine.transpose(spectrum.sqrt() * coefficients)

    def _compute_covariance(self, measurements: Measurements, images: Tensor) -> Tensor:
        region_count = len(self._image_weights)
        shape = (len(images), region_count, region_count)
        check_array_size(shape, "the covariance of the regions")
        covariance = self._image_weights.new_full(shape, torch.nan)
        amplitude = self._step.fit_amplitude(measurements).prior_scale
        prior_variance = self._step.system.get_diagonal(images)
        typical_variance = float(prior_variance[prior_variance > 0].median())
        if self._has_flux:
            prior_variance = self._step.get_contrast_variances(images)
        relative_noise = measurements.mean_variance / amplitude / typical_variance
        levels = relative_noise[:, 0].clamp(*_RELATIVE_NOISE_RANGE).log()
        levels = (levels / math.log(_NOISE_LEVEL_RATIO)).round()
        levels[measurements.is_empty] = torch.nan
        chunk_size = get_chunk_size(self._image_weights.numel(), images)
        for level in levels[levels.isfinite()].unique().tolist():
            noise_level = typical_variance * _NOISE_LEVEL_RATIO**level
            noise_weights, detail_weights = self._compute_error_weights(noise_level)
            for rows in (levels == level).nonzero()[:, 0].split(chunk_size):
                chunk = measurements[rows]
                imputed_variance = chunk.mean_variance + amplitude[rows] * prior_variance
                variance = chunk.variance.where(chunk.variance.isfinite(), imputed_variance)
                detail_variance = amplitude[rows] * _estimate_relative_detail(images[rows])
                covariance[rows] = _propagate_variances(noise_weights, variance)
                covariance[rows] += _propagate_variances(detail_weights, detail_variance)
        return covariance
