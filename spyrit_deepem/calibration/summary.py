"""What the measurements need from the readings, whether an ideal rig or a fitted one gives it."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from spyrit_deepem.acquisition.layouts import demodulate_readings
from spyrit_deepem.acquisition.measurements import Measurements
from spyrit_deepem.calibration.geometry import ScanGeometry
from spyrit_deepem.utils.tensors import is_all_finite

#: A value with more than this multiple of the ordinary variance has an error of its own.
MAX_ORDINARY_VARIANCE = 4.0
#: This many readings are not all whole numbers by chance.
_INTEGER_SAMPLE_SIZE = 64


@dataclass(frozen=True)
class Summary:
    """The demodulated readings of B scans.

    Attributes:
        values: ``(B, M)``: the values, averaged over the passes; zero where missing.
        relative_variance: ``(B, 1)`` or ``(B, M)``: their variance over that of an ordinary value.
        level: ``(B, 1)``: the mean reading, without the image's detail.
        dark: ``(B, 1)``: the reading without light; NaN if the scan has none.
        residual: ``(B, n)``: redundant combinations of the readings, which hold only noise.
        scatter: ``(B, 1)``: the noise variance of an ordinary value, according to those.
        is_integer: ``(B, 1)``: whether the readings are whole numbers.
        is_ideal: Whether nothing but that noise is known to be in the residual.
        level_variance: The variance of the flux that ``level`` implies, if it is not negligible.
    """

    values: Tensor
    relative_variance: Tensor
    level: Tensor
    dark: Tensor
    residual: Tensor
    scatter: Tensor
    is_integer: Tensor
    is_ideal: bool = True
    level_variance: float = 0.0

    def to_measurements(
        self, geometry: ScanGeometry, dtype: torch.dtype = torch.float64
    ) -> Measurements:
        """Return the values, with an infinite variance for those that are not ordinary."""
        variance = self.relative_variance.to(dtype)
        measurements = Measurements.from_values(self.values.to(dtype), variance, geometry.patterns)
        return replace(
            measurements, variance=variance.where(variance <= MAX_ORDINARY_VARIANCE, torch.inf)
        )


def sum_phases(groups: Tensor) -> Tensor:
    """Sum ``(..., P)`` over its last axis, which is too short for a fast reduction."""
    first_phase, *other_phases = groups.unbind(-1)
    return sum(other_phases, first_phase)


def demodulate_groups(groups: Tensor, geometry: ScanGeometry) -> Tensor:
    """Convert ``(B, R, G, P)`` readings to ``(B, R, M)`` values, without removing any level."""
    if geometry.group_size > 1:
        return demodulate_readings(groups.flatten(2), geometry.patterns)
    return 2 * groups[..., 0] if geometry.has_level else groups[..., 0]


def summarize_counts(counts: Tensor, geometry: ScanGeometry, dtype: torch.dtype) -> Summary:
    """Summarise ``(B, T)`` counts as an ideal rig's. A group with a missing reading is missing."""
    groups = geometry.group_counts(counts)
    is_complete = torch.compiler.is_exporting() or is_all_finite(counts)
    average = torch.mean if is_complete else torch.nanmean
    if not is_complete:
        groups = groups.where(groups.isfinite().all(3, keepdim=True), torch.nan)
    passes = demodulate_groups(groups, geometry)
    repeat_count = geometry.repeat_count
    values = passes[:, 0]
    relative_variance = torch.ones_like(values[:, :1], dtype=dtype)
    if not is_complete:
        pass_counts = passes.isfinite().sum(1)
        values = passes.nan_to_num().sum(1) / pass_counts.clamp_min(1)
        relative_variance = repeat_count / pass_counts.to(dtype)
    elif repeat_count > 1:
        values = passes.mean(1)
    level = torch.zeros_like(values[:, :1])
    dark = level + torch.nan
    if geometry.has_sums:
        # A large offset cancels in the precision of the counts, before any cast.
        sums = sum_phases(groups.detach()).flatten(1)
        mean_sum = average(sums, 1, keepdim=True)
        level = mean_sum / geometry.group_size
        sample_fraction = max(1 - 1 / sums.shape[1], 0.5)
        factor = geometry.value_factor / (geometry.group_size * sample_fraction)
        residual = sums.sub_(mean_sum)
    else:
        factor = 1 / max(repeat_count - 1, 1)
        residual = (passes.detach() - values.detach()[:, None]).flatten(1)
    if geometry.has_level and not geometry.has_sums:
        weights = geometry.weights.cast_like(values) / relative_variance
        level = (weights * values).sum(1, keepdim=True) / (2 * weights.sum(1, keepdim=True))
        level = level.nan_to_num()
        values = (values - 2 * level).where(relative_variance < torch.inf, 0)
    if geometry.dark_phase is not None:
        dark_readings = geometry.group_counts(counts.detach())[:, :, geometry.dc_group]
        dark_readings = dark_readings.where(dark_readings.isfinite(), torch.nan)
        dark = average(dark_readings[..., geometry.dark_phase], 1, keepdim=True)
    residual = residual.to(dtype).mul_(math.sqrt(factor))
    scatter = average(residual.square(), 1, keepdim=True)
    if not is_complete:
        level, residual, scatter = level.nan_to_num(), residual.nan_to_num(), scatter.nan_to_num()
    first_counts = counts.detach()[:, :_INTEGER_SAMPLE_SIZE]
    is_integer = ~((first_counts - first_counts.round()).abs() > 0).any(1, keepdim=True)
    return Summary(values, relative_variance, level, dark, residual, scatter, is_integer)
