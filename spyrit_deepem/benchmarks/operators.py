"""SPyRiT's line, free-form and dynamic scans, which the suites both score and time."""

import math

import torch
from spyrit.core import meas, noise, warp
from torch import Tensor

from spyrit_deepem.operators.transforms import build_walsh_matrix


def build_line_operator(side: int, alpha: float) -> meas.LinearSplit:
    """Measure each image row with a quarter of the 1-D Walsh functions."""
    matrix = build_walsh_matrix(side)[: side // 4].float()
    return meas.LinearSplit(matrix, noise_model=noise.Poisson(alpha))


def build_disk_mask(side: int) -> Tensor:
    """Build the ``(side, side)`` mask of the central disk with a quarter of the pixels."""
    offsets = torch.arange(side) - (side - 1) / 2
    squared_distances = offsets[:, None].square() + offsets.square()
    innermost_indices = squared_distances.flatten().argsort(stable=True)[: side**2 // 4]
    mask = torch.zeros(side**2, dtype=torch.bool)
    mask[innermost_indices] = True
    return mask.view(side, side)


def build_freeform_operator(mask: Tensor, alpha: float) -> meas.FreeformLinearSplit:
    """Measure all Walsh functions of the pixels of ``mask``."""
    return meas.FreeformLinearSplit(
        build_walsh_matrix(int(mask.sum())).float(),
        tuple(mask.shape),
        index_mask=mask.nonzero().T,
        noise_model=noise.Poisson(alpha),
    )


def build_stretching_motion(
    side: int, frame_count: int, amplitude: float
) -> warp.AffineDeformationField:
    """Build one period of a stretch, whose largest relative change of length is ``amplitude``."""

    def compute_matrix(time: float) -> Tensor:
        scale = 1 + amplitude * math.sin(2 * math.pi * time)
        return torch.diag(torch.tensor([1 / scale, scale, 1.0]))

    times = torch.linspace(0, 1, frame_count)
    return warp.AffineDeformationField(compute_matrix, times, (side, side))
