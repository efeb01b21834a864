"""Gaussian priors on the image: the covariance Σ of the data step."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Self

import torch
from torch import Tensor
from typing_extensions import override

from spyrit_deepem.operators.base import Patterns
from spyrit_deepem.operators.hadamard import HadamardPatterns
from spyrit_deepem.operators.transforms import (
    SeparableTransform,
    Shape,
    compute_natural_spectrum,
    compute_walsh_variances,
    get_cosine_transform,
    get_walsh_transform,
)
from spyrit_deepem.utils.chunks import map_chunks
from spyrit_deepem.utils.tensors import RealArray, to_real_tensor

#: The maximum pixel count of a dense covariance: 128×128, which takes 1 GiB in float32.
MAX_DENSE_PIXELS = 128 * 128
DOMAINS = ("hadamard", "image")
#: One image has no variance about its own mean.
_MIN_IMAGE_COUNT = 2
#: The images that are transformed at once, which bounds the temporary memory.
_CHUNK_SIZE = 256
#: A smaller covariance has too few entries to identify its domain.
_MIN_IDENTIFIABLE_PIXELS = 16
#: Neighbouring pixels of photographs correlate by more than this.
_MIN_PIXEL_CORRELATION = 0.5
#: The first pixel has a typical variance: less than this multiple of the mean variance.
_MAX_FIRST_PIXEL_RATIO = 3
#: Neighbouring Walsh coefficients correlate by less than this, and the constant one dominates:
#: its variance exceeds the mean by at least this ratio, and by half the image side.
_MAX_WALSH_CORRELATION = 0.25
_MIN_FIRST_WALSH_RATIO = 4


class Prior(ABC):
    """A covariance of images."""

    @abstractmethod
    def cross_covariance(self, patterns: Patterns) -> Tensor:
        r"""Compute :math:`H \Sigma`, which is all that a data step needs of the prior.

        Args:
            patterns: The patterns :math:`H`.

        Returns:
            One float64 image per pattern, of shape ``(M, h, w)``.

        Raises:
            ValueError: If the prior is for another image shape.
        """


class StationaryPrior(Prior):
    r"""A covariance :math:`\Sigma = C^\top \operatorname{diag}(p) C`, for the orthonormal 2-D DCT.

    Args:
        spectrum: The variances :math:`p`, of shape ``(h, w)``.

    Raises:
        ValueError: If ``spectrum`` is not 2-D, finite and non-negative.

    Example:
        >>> StationaryPrior(torch.ones(4, 8)).shape
        (4, 8)
    """

    def __init__(self, spectrum: RealArray) -> None:
        self.spectrum = to_real_tensor(spectrum, "spectrum").detach().cpu().double()
        if self.spectrum.ndim != 2:
            raise ValueError(f"spectrum has shape {tuple(self.spectrum.shape)}; expected (h, w)")
        invalid_values = self.spectrum[~self.spectrum.isfinite() | (self.spectrum < 0)]
        if len(invalid_values):
            raise ValueError(
                f"spectrum must be finite and non-negative, got {invalid_values[0].item():g}"
            )
        self.shape: Shape = (self.spectrum.shape[0], self.spectrum.shape[1])

    @classmethod
    def natural(cls, size: int | tuple[int, ...]) -> Self:
        """Build the built-in prior for photographs in [0, 1], which needs no data.

        Args:
            size: The image side, or a shape that ends in ``(height, width)``.

        Example:
            >>> round(StationaryPrior.natural(64).spectrum.mean().item(), 2)
            0.06
        """
        height, width = size[-2:] if isinstance(size, Sequence) else (size, size)
        return cls(compute_natural_spectrum((height, width)))

    @classmethod
    def fit(cls, batches: Iterable[RealArray]) -> Self:
        """Fit the spectrum in one pass over a stream of images.

        Args:
            batches: Images or batches of images, each of shape ``(..., h, w)``.

        Raises:
            ValueError: If there are fewer than 2 images, their shapes differ, or one is not finite.

        Example:
            >>> StationaryPrior.fit([torch.rand(10, 4, 4)]).spectrum.shape
            torch.Size([4, 4])
        """
        return cls(_compute_central_moment(batches, _sum_power_spectra).clamp_min(0))

    def check_shape(self, shape: tuple[int, ...]) -> None:
        """Check that ``shape`` ends in the shape of this prior.

        Raises:
            ValueError: If it does not.
        """
        if shape[-2:] != self.shape:
            raise ValueError(f"the prior is for images of shape {self.shape}, got {shape}")

    @override
    def cross_covariance(self, patterns: Patterns) -> Tensor:
        self.check_shape(patterns.shape)
        cosine = get_cosine_transform(self.shape)
        images = patterns.build_pattern_images()

        def apply_covariance(rows: slice) -> Tensor:
            return cosine.transpose(self.spectrum * cosine(images[rows]))

        return map_chunks(apply_covariance, len(images), _CHUNK_SIZE)

    def hadamard_variances(self) -> Tensor:
        """Compute the ``(h, w)`` variances of the Walsh coefficients: a score map for ``order``."""
        return compute_walsh_variances(self.spectrum)


class DensePrior(Prior):
    r"""A full N×N covariance.

    With the N×N Walsh matrix :math:`W`, the two domains are related by
    :math:`\Sigma_\text{hadamard} = W \Sigma_\text{image} W^\top`.

    Args:
        covariance: The matrix, indexed by ``row * width + column``. It is used as given.
        domain: ``"image"`` for a covariance of pixels, as SPyRiT's ``TikhoNet`` takes it, or
            ``"hadamard"`` for one of unnormalised Walsh coefficients, as ``DCNet`` takes it.
        shape: The image shape, if it is not square.

    Raises:
        ValueError: If ``covariance`` is not a finite N×N matrix, has more than 128×128 pixels, or
            evidently belongs to the other domain.

    Example:
        >>> DensePrior(torch.eye(4)).hadamard_variances()
        tensor([[4., 4.],
                [4., 4.]])
    """

    def __init__(
        self, covariance: RealArray, domain: str = "image", shape: tuple[int, ...] | None = None
    ) -> None:
        _check_domain(domain)
        self.domain = domain
        self.covariance = to_real_tensor(covariance, "covariance").detach().cpu()
        if shape is None:
            row_count = len(torch.atleast_1d(self.covariance))
            side = math.isqrt(row_count)
            shape = (side, side)
        self.shape = tuple(shape)
        self._check_pixel_count(self.shape)
        _check_dense_size(len(self.covariance))
        if not self.covariance.sum(1).isfinite().all():
            raise ValueError("covariance contains NaN or infinite values")
        self._check_evident_domain()

    def _check_pixel_count(self, shape: tuple[int, ...]) -> None:
        expected_shape = (math.prod(shape),) * 2
        if self.covariance.shape != expected_shape:
            raise ValueError(
                f"covariance has shape {tuple(self.covariance.shape)}; "
                f"expected {expected_shape} for images of shape {shape}"
            )

    def _check_evident_domain(self) -> None:
        """Raise ``ValueError`` if the statistics of the covariance contradict ``domain``."""
        variances = self.covariance.diagonal().double()
        if len(variances) < _MIN_IDENTIFIABLE_PIXELS or variances.max() <= 0:
            return
        correlation = float(self.covariance.diagonal(1).sum() / variances.sum())
        first_ratio = float(variances[0] / variances.mean())
        side = math.sqrt(len(variances))
        min_walsh_ratio = max(_MIN_FIRST_WALSH_RATIO, side / 2)
        evident_domain = self.domain
        if correlation > _MIN_PIXEL_CORRELATION and first_ratio < _MAX_FIRST_PIXEL_RATIO:
            evident_domain = "image"
        elif correlation < _MAX_WALSH_CORRELATION and first_ratio > min_walsh_ratio:
            evident_domain = "hadamard"
        if evident_domain != self.domain:
            raise ValueError(
                f"covariance has domain={self.domain!r} but is evidently {evident_domain!r}: "
                f"its first variance is {first_ratio:.3g} times the mean, and neighbours correlate "
                f"by {correlation:.2f}; set domain (sigma_domain) to {evident_domain!r}"
            )

    @classmethod
    def fit(cls, batches: Iterable[RealArray]) -> Self:
        """Fit the covariance in one pass over a stream of images.

        Args:
            batches: Images or batches of images, each of shape ``(..., h, w)``.

        Raises:
            ValueError: If there are fewer than 2 images, their shapes differ, one is not finite, or
                they have more than 128×128 pixels.

        Example:
            >>> DensePrior.fit([torch.rand(10, 2, 4)]).covariance.shape
            torch.Size([8, 8])
        """
        moment = _compute_central_moment(batches, _sum_outer_products)
        return cls(moment.flatten(1), "image", tuple(moment.shape[1:]))

    def _transform_both_sides(self, transform: SeparableTransform, matrix: Tensor) -> Tensor:
        for _ in range(2):
            matrix = transform(matrix.unflatten(1, self.shape)).flatten(1).T
        return matrix

    def matrix(self, domain: str) -> Tensor:
        """Return the N×N covariance in the ``"image"`` or the ``"hadamard"`` domain.

        Raises:
            ValueError: If ``domain`` is neither.
        """
        _check_domain(domain)
        if domain == self.domain:
            return self.covariance
        # The Walsh matrix is symmetric, and its inverse is itself divided by N.
        walsh = get_walsh_transform((self.shape[0], self.shape[1]))
        converted_matrix = self._transform_both_sides(walsh, self.covariance)
        if domain == "hadamard":
            return converted_matrix
        return converted_matrix / len(converted_matrix) ** 2

    @cached_property
    def spectrum(self) -> Tensor:
        """The ``(h, w)`` variances of the DCT coefficients, as in a :class:`StationaryPrior`."""
        cosine = get_cosine_transform((self.shape[0], self.shape[1]))
        variances = self._transform_both_sides(cosine, self.matrix("image")).diagonal()
        return variances.double().clamp_min(0).view(self.shape)

    def hadamard_variances(self) -> Tensor:
        """Compute the ``(h, w)`` variances of the Walsh coefficients: a score map for ``order``."""
        return self.matrix("hadamard").diagonal().reshape(self.shape).clone()

    @override
    def cross_covariance(self, patterns: Patterns) -> Tensor:
        self._check_pixel_count(patterns.shape)
        if isinstance(patterns, HadamardPatterns) and self.domain == "hadamard":
            coefficients = self.covariance[patterns.indices].double().unflatten(1, patterns.shape)
            return get_walsh_transform(patterns.shape).transpose(
                coefficients / patterns.pixel_count
            )
        images = self.matrix("image").unflatten(1, patterns.shape)

        def measure_rows(rows: slice) -> Tensor:
            return patterns.measure(images[rows].double())

        transposed = map_chunks(measure_rows, len(images), _CHUNK_SIZE)
        return transposed.T.unflatten(1, patterns.shape)


class MeasuredPrior(Prior):
    """A prior that is known only by its cross-covariance with one set of patterns.

    Args:
        cross_covariance: ``H Σ``, of shape ``(M, h, w)``.
    """

    def __init__(self, cross_covariance: Tensor) -> None:
        self._cross_covariance = cross_covariance.detach().cpu().double()

    @override
    def cross_covariance(self, patterns: Patterns) -> Tensor:
        expected_shape = (patterns.count, *patterns.shape)
        if self._cross_covariance.shape != expected_shape:
            raise ValueError(
                f"cross_covariance has shape {tuple(self._cross_covariance.shape)}; "
                f"expected (M, h, w) = {expected_shape}"
            )
        return self._cross_covariance


def _check_domain(domain: str) -> None:
    if domain not in DOMAINS:
        raise ValueError(f"domain must be one of {DOMAINS}, got {domain!r}")


def _check_dense_size(pixel_count: int) -> None:
    if pixel_count > MAX_DENSE_PIXELS:
        raise ValueError(
            f"a DensePrior supports at most {MAX_DENSE_PIXELS} pixels, got {pixel_count}; "
            "use a StationaryPrior"
        )


def _sum_power_spectra(images: Tensor) -> Tensor:
    cosine = get_cosine_transform((images.shape[1], images.shape[2]))
    return cosine(images).square().sum(0)


def _sum_outer_products(images: Tensor) -> Tensor:
    """Sum the outer products of ``(B, h, w)`` images, as ``(N, h, w)``."""
    rows = images.flatten(1)
    _check_dense_size(rows.shape[1])
    return (rows.T @ rows).unflatten(1, images.shape[1:])


def _compute_central_moment(
    batches: Iterable[RealArray], sum_moments: Callable[[Tensor], Tensor]
) -> Tensor:
    """Average a quadratic function of the centred images, in one pass and in float64."""
    image_count = 0
    image_sum = torch.zeros(())
    moment_sum = torch.zeros(())
    for batch in batches:
        images = to_real_tensor(batch, "images").detach().cpu().double()
        if images.ndim < 2 or (image_count and images.shape[-2:] != image_sum.shape):
            expected_shape = tuple(image_sum.shape) if image_count else "(h, w)"
            raise ValueError(
                f"images have shape {tuple(images.shape)}; expected the last axes {expected_shape}"
            )
        if not images.isfinite().all():
            raise ValueError(f"the batch at image {image_count} contains NaN or infinite values")
        images = images.reshape(-1, *images.shape[-2:])
        moment_sum = sum_moments(images).add_(moment_sum)
        image_sum = image_sum + images.sum(0)
        image_count += len(images)
    if image_count < _MIN_IMAGE_COUNT:
        raise ValueError(f"a prior requires at least {_MIN_IMAGE_COUNT} images, got {image_count}")
    mean_image = image_sum[None] / image_count
    return moment_sum.div_(image_count).sub_(sum_moments(mean_image))
