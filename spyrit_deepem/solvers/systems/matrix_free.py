"""A stationary prior with any linear operator, solved for the image instead of the dual variable.

``Σ Hᵀ (G + V)⁻¹ r = (Σ⁻¹ + Hᵀ V⁻¹ H)⁻¹ Hᵀ V⁻¹ r``. Blurs and projections are nearly diagonal in
the DCT, as the prior is, so a few probes of ``Hᵀ H`` give a good preconditioner there.
"""

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d
from typing_extensions import override

from spyrit_deepem.operators.base import Operator
from spyrit_deepem.operators.transforms import get_cosine_transform
from spyrit_deepem.solvers.conjugate_gradients import solve_conjugate_gradients
from spyrit_deepem.solvers.priors import StationaryPrior
from spyrit_deepem.solvers.systems.base import System
from spyrit_deepem.utils.tensors import CachedTensor, generate_fixed_signs

#: Each probe costs about one iteration, and a preconditioner needs only a rough estimate.
_PROBE_COUNT = 4
#: The side of the window that averages the probed response over neighbouring frequencies.
_SMOOTHING_WINDOW = 3
#: The minimum variance, relative to the mean of diag(G): this form of the system divides by it.
_MIN_RELATIVE_VARIANCE = 1e-5


class MatrixFreeSystem(System):
    """An iterative system that only applies the operator. Its solutions are images.

    Args:
        operator: The measurement operator.
        prior: The prior.
    """

    def __init__(self, operator: Operator, prior: StationaryPrior) -> None:
        super().__init__(operator)
        self._cosine = get_cosine_transform(prior.shape)
        self._prior_std = CachedTensor(prior.spectrum.sqrt())
        self._statistics: tuple[Tensor, Tensor] | None = None

    def _compute_image_from_white(self, white_coefficients: Tensor) -> Tensor:
        """Compute ``Σ^½ u``, for whitened DCT coefficients ``u``."""
        return self._cosine.transpose(
            self._prior_std.cast_like(white_coefficients) * white_coefficients
        )

    def _estimate_response(self, probes: Tensor) -> Tensor:
        products = []
        for probe in probes:
            values = self._operator.measure(self._cosine.transpose(probe))
            normal_coefficients = self._cosine(self._operator.adjoint(values))
            products.append((probe * normal_coefficients).mean(0))
        mean_product = torch.stack(products).mean(0)
        planes = mean_product.reshape(-1, *self._operator.shape[-2:]).abs()
        padding = _SMOOTHING_WINDOW // 2
        smoothed_response = avg_pool2d(
            planes, _SMOOTHING_WINDOW, 1, padding, count_include_pad=False
        )
        return (self._prior_std.cast_like(smoothed_response).square() * smoothed_response).flatten()

    def _estimate_diagonal(self, probes: Tensor) -> Tensor:
        images = self._compute_image_from_white(probes)
        images = images - images.mean((-2, -1), keepdim=True)
        energy = torch.stack([self._operator.measure(image) for image in images]).square()
        energy = energy.mean((0, 1))
        # A few probes cannot resolve single measurements, except those that are masked.
        is_active = energy > 0
        contrast_variance = is_active * energy.sum() / is_active.sum().clamp_min(1)
        mean_variance = self._prior_std.value[0, 0].item() ** 2 / self._operator.pixel_count
        flat_response = self._operator.get_flat_response(energy)
        return contrast_variance + mean_variance * flat_response.square().mean(0)

    @torch.no_grad()
    def _get_statistics(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """Return the probed diagonals of ``Σ Hᵀ H`` in the DCT, and of G."""
        if self._statistics is None:
            shape = self._operator.shape
            # An operator may have parameters for each image, so every probe fills the batch.
            probes = generate_fixed_signs((_PROBE_COUNT, 1, *shape), like)
            probes = probes.expand(-1, len(like), *shape)
            self._statistics = self._estimate_response(probes), self._estimate_diagonal(probes)
        return self._statistics

    def _clamp_variance(self, variance: Tensor, like: Tensor) -> Tensor:
        min_variance = _MIN_RELATIVE_VARIANCE * self.get_diagonal(like).mean()
        return variance.clamp_min(min_variance.clamp_min(torch.finfo(like.dtype).tiny))

    @override
    def get_diagonal(self, like: Tensor) -> Tensor:
        return self._get_statistics(like)[1].to(like)

    @override
    def solve(self, residual: Tensor, variance: Tensor) -> Tensor:
        shape = self._operator.shape
        prior_std = self._prior_std.cast_like(residual)
        precision = self._clamp_variance(variance, residual).reciprocal()
        response = self._get_statistics(residual)[0].to(residual)
        diagonal = 1 + precision.detach().mean(1, keepdim=True) * response

        def back_project(values: Tensor) -> Tensor:
            image = self._operator.adjoint(precision * values)
            return (prior_std * self._cosine(image)).flatten(1)

        def apply_matrix(white_coefficients: Tensor) -> Tensor:
            image = self._compute_image_from_white(white_coefficients.unflatten(1, shape))
            return white_coefficients + back_project(self._operator.measure(image))

        solution = solve_conjugate_gradients(
            apply_matrix,
            lambda white_coefficients: white_coefficients / diagonal,
            back_project(residual),
            differentiate=residual.requires_grad or variance.requires_grad,
        )
        return self._compute_image_from_white(solution.unflatten(1, shape))

    @override
    def solve_dual(self, residual: Tensor, variance: Tensor) -> Tensor:
        return super().solve_dual(residual, self._clamp_variance(variance, residual))

    @override
    def compute_image(self, solution: Tensor) -> Tensor:
        return solution
