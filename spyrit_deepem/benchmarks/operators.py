"""SPyRiT's line, free-form and dynamic operators, which the suites both score and time."""

import math

import torch
from spyrit.core import meas, noise, warp
from torch import Tensor

from spyrit_deepem.benchmarks.case import Case
from spyrit_deepem.operators.transforms import build_walsh_matrix

#: The largest relative change of length of the moving scene.
_STRETCH_AMPLITUDE = 0.15


def build_line_operator(case: Case) -> meas.LinearSplit:
    """Measure each image row with a quarter of the 1-D Walsh functions."""
    matrix = build_walsh_matrix(case.size)[: case.size // 4].float()
    return meas.LinearSplit(matrix, noise_model=noise.Poisson(case.alpha))


def build_disk_mask(side: int) -> Tensor:
    """Build the ``(side, side)`` mask of the central disk with a quarter of the pixels."""
    offsets = torch.arange(side) - (side - 1) / 2
    squared_distances = offsets[:, None].square() + offsets.square()
    ranks = squared_distances.flatten().argsort(stable=True).argsort()
    return ranks.view(side, side) < side**2 // 4


def build_freeform_operator(case: Case) -> meas.FreeformLinearSplit:
    """Measure all Walsh functions of the pixels of :func:`build_disk_mask`."""
    mask = build_disk_mask(case.size)
    matrix = build_walsh_matrix(int(mask.sum())).float()
    return meas.FreeformLinearSplit(
        matrix,
        tuple(mask.shape),
        index_mask=mask.nonzero().T,
        noise_model=noise.Poisson(case.alpha),
    )


def _compute_stretch_matrix(time: float) -> Tensor:
    scale = 1 + _STRETCH_AMPLITUDE * math.sin(2 * math.pi * time)
    return torch.diag(torch.tensor([1 / scale, scale, 1.0]))


def build_dynamic_operator(case: Case) -> meas.DynamicHadamSplit2d:
    """Measure all Walsh functions of the central quarter of a scene that stretches periodically."""
    shape = (case.size, case.size)
    noise_model = noise.Poisson(case.alpha)
    acqu = meas.DynamicHadamSplit2d(1, case.size // 2, img_shape=shape, noise_model=noise_model)
    times = torch.linspace(0, 1, 2 * acqu.M)
    acqu.build_dynamic_forward(warp.AffineDeformationField(_compute_stretch_matrix, times, shape))
    return acqu
