"""Demodulated measurements with their noise variance: the input of a data step."""

from dataclasses import dataclass, fields, replace
from functools import cached_property

import torch
from torch import Tensor

from spyrit_deepem.operators.base import Operator
from spyrit_deepem.utils.tensors import generate_fixed_signs, is_all_finite, reshape_to_broadcast

#: Patterns whose squared response to a flat image is below this sum to zero up to round-off.
_MIN_SQUARED_FLAT_RESPONSE = 1e-6


@dataclass(frozen=True)
class Measurements:
    """A batch of measurements ``m = H f + noise``, in the units of the image.

    Attributes:
        values: ``(B, M)``: the measurements; zero where missing.
        variance: ``(B, 1)`` if pooled, else ``(B, M)``; infinite where missing.
        mean: ``(B, 1)``: the image mean, at which the first estimate starts.
        amplitude: ``(B, 1)``: a factor on the prior covariance; None means 1.
        white_level: ``(B, 1)``: the value of a pixel of full brightness, if known.
        variance_bound: ``(B, 1)``: the Taylor solver's ``N/α``, if known.
        noise_sample: ``(B, T)``: values without signal whose correlation between rows is that of
            the noise, such as the pair sums minus their trend; in any unit, and zero where missing.
    """

    values: Tensor
    variance: Tensor
    mean: Tensor
    amplitude: Tensor | None = None
    white_level: Tensor | None = None
    variance_bound: Tensor | None = None
    noise_sample: Tensor | None = None

    @classmethod
    def from_values(cls, values: Tensor, variance: Tensor, operator: Operator) -> "Measurements":
        """Mark non-finite entries as missing, and fit the image mean by least squares."""
        response = operator.get_flat_response(values)
        is_traced = torch.compiler.is_exporting()
        if not (is_traced or (is_all_finite(values) and is_all_finite(variance))):
            is_present = values.isfinite() & variance.isfinite()
            values = values.where(is_present, 0)
            variance = variance.where(is_present, torch.inf)
            response = response * is_present
        squared_response = response.square().sum(1, keepdim=True)
        is_informative = squared_response > _MIN_SQUARED_FLAT_RESPONSE
        projection = (values * response).sum(1, keepdim=True)
        return cls(values, variance, projection / squared_response.where(is_informative, torch.inf))

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: slice | Tensor) -> "Measurements":
        columns = (getattr(self, field.name) for field in fields(self))
        return Measurements(*(None if column is None else column[rows] for column in columns))  # type: ignore[arg-type]

    def rescale_to_finer_grid(self, factor: float) -> "Measurements":
        """Return the same measurements for an image with ``factor`` times as many pixels."""
        return self if factor == 1 else replace(self, mean=self.mean / factor)

    def divide_by(self, unit: Tensor) -> "Measurements":
        """Return the measurements of the image divided by ``unit``, of shape ``(B, 1)``."""
        squared_unit = unit * unit
        bound = self.variance_bound
        return Measurements(
            self.values / unit,
            self.variance / squared_unit,
            self.mean / unit,
            white_level=None if self.white_level is None else self.white_level / unit,
            variance_bound=None if bound is None else bound / squared_unit,
            noise_sample=self.noise_sample,
        )

    @property
    def prior_scale(self) -> Tensor:
        """``(B, 1)``: the amplitude, or 1 if there is none."""
        return torch.ones_like(self.mean) if self.amplitude is None else self.amplitude

    @property
    def is_pooled(self) -> bool:
        """Whether each image has one variance for all its measurements."""
        return self.variance.shape[1] == 1

    @cached_property
    def mean_variance(self) -> Tensor:
        """``(B, 1)``: the mean variance of the present measurements; zero if all are missing."""
        finite_variance = self.variance.nan_to_num(posinf=0)
        if self.is_pooled:
            return finite_variance
        present_count = self.variance.isfinite().sum(1, keepdim=True).clamp_min(1)
        return finite_variance.sum(1, keepdim=True) / present_count

    @cached_property
    def is_empty(self) -> Tensor:
        """``(B,)``: whether all measurements of an image are missing."""
        return self.variance.amin(1) == torch.inf

    def simulate_noise(self, seed: int = 0) -> Tensor:
        """Simulate ``(B, M)`` noise of this variance, identical at every call with ``seed``."""
        std = self.variance.nan_to_num(posinf=0).sqrt()
        return std * generate_fixed_signs(self.values.shape[1:], std, seed)

    def mask_empty_images(self, images: Tensor) -> Tensor:
        """Set images without any measurement to NaN, so that the prior does not pass for data."""
        if not torch.compiler.is_exporting() and not self.is_empty.any():
            return images
        return images.masked_fill(reshape_to_broadcast(self.is_empty, images.shape[1:]), torch.nan)
