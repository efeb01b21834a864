"""The dark level that neighbouring channels of a cube, or rows of a line scan, share."""

from dataclasses import replace

import torch
from torch.nn.functional import avg_pool1d

from spyrit_deepem.acquisition.measurements import Measurements
from spyrit_deepem.calibration.geometry import ScanGeometry
from spyrit_deepem.calibration.summary import Summary

#: The number of channels on each side that share a channel's dark level.
_CHANNEL_RADIUS = 16
#: A dark level that is this many median deviations from its neighbours' is a hot pixel.
_HOT_PIXEL_DEVIATIONS = 6.0


def share_dark_level(
    measurements: Measurements, summary: Summary, geometry: ScanGeometry, channel_count: int
) -> Measurements:
    """Correct the flux of each channel, or line, with the dark level of its neighbours.

    A scan reads each channel's dark level once, with the full read noise, and neighbouring
    channels share most of it. How much they do not share shows in a second estimate with
    independent noise: the mean pair sum minus the bright reading of the constant pattern.
    """
    index = geometry.dc_index
    if index is None or geometry.group_size != 2 or channel_count < 2 * _CHANNEL_RADIUS:
        return measurements
    change = (
        measurements.values[:, index] - summary.values[:, index].to(measurements.values)
    ).detach()
    is_usable = ((change != 0) & summary.dark[:, 0].isfinite()).view(-1, channel_count)
    dark = summary.dark.view(-1, channel_count).where(is_usable, torch.nan)
    dark = (dark - dark.nanmedian(1, keepdim=True).values).nan_to_num().to(change)
    terms = torch.stack([dark, dark + change.view_as(dark), torch.ones_like(dark)]) * is_usable
    width = 2 * _CHANNEL_RADIUS + 1
    neighbors = width * avg_pool1d(terms, width, 1, _CHANNEL_RADIUS) - terms
    reading_deviation, sum_deviation = terms[:2] - neighbors[:2] / neighbors[2].clamp_min(1)
    magnitude = reading_deviation.abs().where(is_usable, torch.nan)
    is_noise = magnitude < _HOT_PIXEL_DEVIATIONS * magnitude.nanmedian(1, keepdim=True).values
    deviation = reading_deviation * (is_noise & (neighbors[2] >= _CHANNEL_RADIUS / 2))
    real_fraction = (deviation * sum_deviation).sum(1, True) / deviation.square().sum(1, True)
    correction = (2 * (1 - real_fraction.nan_to_num(1, 1, 1).clamp(0, 1)) * deviation).view(-1, 1)
    response = geometry.patterns.get_flat_response(correction)[:, index, None]
    values = measurements.values.index_add(
        1, torch.tensor([index], device=change.device), correction
    )
    return replace(measurements, values=values, mean=measurements.mean + correction / response)
