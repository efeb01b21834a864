"""The output of calibration."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from spyrit_deepem.acquisition.measurements import Measurements
from spyrit_deepem.calibration.diagnostics import Diagnostic
from spyrit_deepem.utils.chunks import concatenate_rows


@dataclass(frozen=True)
class Calibration:
    """The measurements of B scans, and what their readings revealed.

    Attributes:
        measurements: The corrected measurements, with their noise variance.
        drift: ``(B,)``: the range of the corrected lamp drift, relative to the first pattern.
        missing_count: ``(B,)``: the number of pairs with a saturated or missing reading.
        diagnostics: The faults that were corrected or suspected.
        dark_estimates: ``(B, 2)``: two independent estimates of the dark level in the channels of
            a self-calibrated cube; NaN where the flux does not use the first. Otherwise None.
    """

    measurements: Measurements
    drift: Tensor
    missing_count: Tensor
    diagnostics: tuple[Diagnostic, ...] = ()
    dark_estimates: Tensor | None = None

    @classmethod
    def from_measurements(
        cls,
        measurements: Measurements,
        lamp: Tensor | None = None,
        missing_count: Tensor | None = None,
    ) -> "Calibration":
        """Wrap measurements, with any corrected ``(B, T)`` lamp level and missing pairs."""
        drift = measurements.values.new_zeros(len(measurements))
        if missing_count is None:
            missing_count = drift.long()
        if lamp is not None:
            drift = (lamp.amax(1) - lamp.amin(1)).to(drift)
        return cls(measurements, drift, missing_count)

    def to_tensors(self) -> list[Tensor]:
        """List the tensors with one row per scan; an absent one has no columns."""
        measurements = self.measurements
        optional_tensors = (measurements.noise_sample, self.dark_estimates)
        no_columns = self.drift.new_empty(len(self.drift), 0)
        return [
            measurements.values,
            measurements.variance,
            measurements.mean,
            self.drift,
            self.missing_count,
            *(no_columns if tensor is None else tensor for tensor in optional_tensors),
        ]

    @classmethod
    def from_tensors(cls, tensors: list[Tensor]) -> "Calibration":
        """Invert :meth:`to_tensors`."""
        values, variance, mean, drift, missing_count, noise_sample, dark_estimates = tensors
        if variance.shape[1] > 1 and torch.equal(variance.amin(1), variance.amax(1)):
            variance = variance[:, :1].clone()
        measurements = Measurements(values, variance, mean)
        if noise_sample.shape[1]:
            measurements = replace(measurements, noise_sample=noise_sample)
        used_estimates = dark_estimates if dark_estimates.shape[1] else None
        return cls(measurements, drift, missing_count, dark_estimates=used_estimates)

    def interleave_rows(self, other: "Calibration", is_other: Tensor) -> "Calibration":
        """Merge the rows of ``other`` with these, at the indices where ``is_other`` is true."""
        order = is_other.byte().argsort(stable=True).argsort()
        pairs = zip(self.to_tensors(), other.to_tensors(), strict=True)
        return self.from_tensors([concatenate_rows(pair)[order] for pair in pairs])
