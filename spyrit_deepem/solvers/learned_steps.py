"""Data steps with trainable parameters."""

import math
from functools import cached_property
from typing import Self

import torch
from torch import Tensor, nn
from typing_extensions import override

from spyrit_deepem.acquisition.measurements import Measurements
from spyrit_deepem.operators.hadamard import HadamardPatterns
from spyrit_deepem.operators.transforms import get_walsh_transform
from spyrit_deepem.solvers.priors import Prior
from spyrit_deepem.solvers.steps import Step, compute_wiener_gain
from spyrit_deepem.solvers.systems.products import gather_columns
from spyrit_deepem.utils.tensors import CachedTensor
from spyrit_deepem.utils.tracing import run_untraced


class LearnedDiagonalStep(Step):
    """The diagonal step with a free σ1 and a free completion, as in the Deep EM paper.

    Args:
        patterns: The measured Walsh functions.

    Attributes:
        prior_std: ``(M,)``: σ1, the prior standard deviation of each measurement.
        completion: ``(N - M, M)``: ``Σ21 Σ1⁻¹``; its rows follow ``patterns.unmeasured_indices``.
    """

    operator: HadamardPatterns

    def __init__(self, patterns: HadamardPatterns) -> None:
        super().__init__(patterns)
        unmeasured_count = patterns.pixel_count - patterns.count
        self.prior_std = nn.Parameter(torch.ones(patterns.count))
        self.completion = nn.Parameter(torch.zeros(unmeasured_count, patterns.count))

    @cached_property
    @run_untraced
    def _grid_order(self) -> CachedTensor:
        indices = torch.cat([self.operator.indices, self.operator.unmeasured_indices])
        return CachedTensor(indices.argsort())

    @torch.no_grad()
    def initialize_from_prior(self, prior: Prior) -> Self:
        """Set the parameters to those of the diagonal solver with ``prior``, and return self."""
        patterns = self.operator
        covariances = get_walsh_transform(patterns.shape)(prior.cross_covariance(patterns))
        gram = patterns.gather_coefficients(covariances)
        unmeasured_covariances = covariances.flatten(1)[:, patterns.unmeasured_indices]
        self.prior_std.copy_(gram.diagonal().clamp_min(0).sqrt())
        transposed_completion = torch.linalg.pinv(gram, hermitian=True) @ unmeasured_covariances
        self.completion.copy_(transposed_completion.T)
        return self

    @override
    def compute_correction(
        self, residual: Tensor, measurements: Measurements
    ) -> tuple[Tensor, Tensor]:
        patterns = self.operator
        prior_variance = self.prior_std.to(residual).square()
        denoised_values = compute_wiener_gain(prior_variance, measurements.variance) * residual
        completed_values = denoised_values @ self.completion.to(residual).T
        coefficients = gather_columns(
            torch.cat([denoised_values, completed_values], 1), self._grid_order
        )
        grid = coefficients.unflatten(1, patterns.shape) / patterns.pixel_count
        return get_walsh_transform(patterns.shape).transpose(grid), denoised_values


class ScalarStep(Step):
    """MoDL's step: no completion, and one learned weight λ for every noise level.

    Args:
        patterns: The measured Walsh functions.
        weight: The initial λ.
    """

    operator: HadamardPatterns

    def __init__(self, patterns: HadamardPatterns, weight: float = 0.05) -> None:
        super().__init__(patterns)
        log_weight = math.log(weight)
        self.log_weight = nn.Parameter(torch.tensor(log_weight))

    @override
    def compute_correction(
        self, residual: Tensor, measurements: Measurements
    ) -> tuple[Tensor, Tensor]:
        damped_values = residual * measurements.variance.isfinite() / (1 + self.log_weight.exp())
        return self.operator.pseudo_inverse(damped_values), damped_values
