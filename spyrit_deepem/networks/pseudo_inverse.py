"""The model "pinv": the plain inverse, without a prior."""

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse.linalg import LinearOperator, lsqr
from torch import Tensor
from typing_extensions import override

from spyrit_deepem.acquisition.measurements import Measurements
from spyrit_deepem.networks.model import Model, Prediction
from spyrit_deepem.operators.base import Operator
from spyrit_deepem.solvers.cache import OperatorCache

#: Fourier and line patterns converge in a few iterations. The limit bounds the time for
#: ill-conditioned patterns, whose later iterations only amplify noise.
_MAX_ITERATIONS = 200
#: The relative residual at which the iterations stop: below the round-off of float32 counts.
_TOLERANCE = 1e-8


def solve_least_squares(operator: Operator, measurements: Measurements) -> Tensor:
    """Return the images of minimum norm that fit the present measurements.

    If the patterns have redundant sums, the norm is taken about the mean that those measure.
    """
    is_present = measurements.variance.isfinite().cpu()
    mean = measurements.mean.cpu().double() * operator.has_redundant_sums
    residual = is_present * (measurements.values.cpu() - mean * operator.get_flat_response(mean))
    # The batch is solved as one block-diagonal system, in which each image has the same weight.
    scale = residual.norm(dim=1, keepdim=True).clamp_min(torch.finfo(torch.float64).tiny)

    def apply_forward(pixels: NDArray[np.float64]) -> NDArray[np.float64]:
        images = torch.from_numpy(pixels).reshape(-1, *operator.shape)
        return (is_present * operator.measure(images)).flatten().numpy()

    def apply_adjoint(values: NDArray[np.float64]) -> NDArray[np.float64]:
        return operator.adjoint(torch.from_numpy(values).view_as(residual)).flatten().numpy()

    shape = (residual.numel(), len(residual) * operator.pixel_count)
    matrix = LinearOperator(shape, apply_forward, apply_adjoint, dtype=np.float64)
    values = (residual / scale).flatten().numpy()
    pixels = lsqr(matrix, values, atol=_TOLERANCE, btol=_TOLERANCE, iter_lim=_MAX_ITERATIONS)[0]
    images = mean + scale * torch.from_numpy(pixels).view(len(residual), -1)
    return images.unflatten(1, operator.shape).to(measurements.values)


class PseudoInverseModel(Model):
    """The least-squares solution. For orthogonal patterns, the zero-filled inverse transform."""

    kind = "pinv"
    #: Each image is inverted as it was measured, without a spectral or temporal subspace.
    is_scale_invariant = False

    @override
    def predict(
        self, measurements: Measurements, cache: OperatorCache, *, uncertainty: bool = False
    ) -> Prediction:
        self._reject_uncertainty(uncertainty)
        return Prediction([solve_least_squares(cache.operator, measurements)])
