r"""The likelihood of an image's spectrum and its noise, on a grid of their parameters.

With :math:`H \Sigma H^\top = U \Lambda U^\top`, the coordinate :math:`z_i = (U^\top m)_i` has the
variance :math:`a \lambda_i^\gamma + s`. The grid covers :math:`s / a` and :math:`\gamma`, and the
scale has a closed form, so that a batch costs one sum over bands and one matrix product.
"""

import torch
from torch import Tensor

from spyrit_deepem.solvers.amplitude import PatternGroups
from spyrit_deepem.utils.tensors import CachedTensor

#: The normal prior of the exponent γ: about 1.15 for photographs, and less for sharp graphics.
_EXPONENT_MEAN = 1.1
_EXPONENT_STD = 0.2
#: The width of a band of eigenvalues, in natural logarithms.
_BAND_WIDTH = 0.2
#: The grid of s / a extends this far past the eigenvalues, and then continues in coarse steps.
_GRID_MARGIN = 4.0
_COARSE_STEP_COUNT = 16
#: A coordinate is clipped at this multiple of its band's mean energy: texture is not noise.
_MAX_RELATIVE_ENERGY = 12.0
#: The first round leaves a very large coordinate in the mean of its band, and the next removes it.
_CLIPPING_ROUND_COUNT = 2


class VarianceGrid(PatternGroups):
    """The bands of K eigenvalues, and their variances at Q grid points.

    Args:
        eigenvalues: ``(K,)``, in float64.
        exponent_scores: The exponents γ, in standard deviations of their prior.
        ratio_step: The step of the logarithm of ``s / a``.

    Attributes:
        log_ratios: ``(Q,)``: the logarithm of the noise variance over the scale.
        log_prior: ``(Q,)``: the log prior probability of each grid point.
    """

    def __init__(self, eigenvalues: Tensor, exponent_scores: Tensor, ratio_step: float) -> None:
        log_eigenvalues = eigenvalues.clamp_min(0).log()
        log_eigenvalues -= log_eigenvalues[eigenvalues > 0].median().nan_to_num()
        levels = (log_eigenvalues / _BAND_WIDTH).round()
        levels, labels, sizes = levels.unique(return_inverse=True, return_counts=True)
        super().__init__(labels, len(levels))
        self._sizes = CachedTensor(sizes.double())
        exponents = _EXPONENT_MEAN + _EXPONENT_STD * exponent_scores.double()
        log_signals = exponents[:, None] * levels * _BAND_WIDTH
        finite_logs = log_signals.nan_to_num(neginf=0).numpy()
        start = finite_logs.min(initial=0) - _GRID_MARGIN
        fine_logs = torch.arange(start, finite_logs.max(initial=0) + _GRID_MARGIN, ratio_step)
        coarse_logs = start - torch.arange(_COARSE_STEP_COUNT, 0, -1)
        log_ratios = torch.cat([coarse_logs, fine_logs]).double()
        variances = (log_signals.exp()[:, None] + log_ratios.exp()[:, None]).flatten(0, 1).T
        log_steps = torch.gradient(log_ratios)[0].log()
        self.log_prior = CachedTensor((log_steps - exponent_scores[:, None] ** 2 / 2).flatten())
        self.log_ratios = CachedTensor(log_ratios.repeat(len(exponents)))
        self._inverse_variances = CachedTensor(1 / variances)
        self._log_variances = CachedTensor(variances.log())
        self._log_determinant = CachedTensor(sizes.double() @ variances.log())

    def clip_energy(self, energy: Tensor) -> Tensor:
        """Limit each of the ``(B, K)`` squared coordinates to a multiple of its band's mean."""
        for _ in range(_CLIPPING_ROUND_COUNT):
            mean_energy = self.sum_groups(energy) / self._sizes.cast_like(energy)
            limit = _MAX_RELATIVE_ENERGY * mean_energy[:, self._labels.cast_like(energy)]
            energy = energy.minimum(limit)
        return energy

    def compute_log_likelihood(
        self, energy: Tensor, is_present: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the ``(B, Q)`` log-likelihood without its constant, and the log of the scale.

        Args:
            energy: ``(B, K)``: the squared coordinates; zero where missing.
            is_present: ``(B, K)``; by default, none is missing.
        """
        count: Tensor | int = max(energy.shape[1], 1)
        log_determinant = self._log_determinant.cast_like(energy)
        if is_present is not None:
            sizes = self.sum_groups(is_present.to(energy))
            count = sizes.sum(1, keepdim=True).clamp_min(1)
            log_determinant = sizes @ self._log_variances.cast_like(energy)
        scale = self.sum_groups(energy) @ self._inverse_variances.cast_like(energy) / count
        log_scale = scale.clamp_min(torch.finfo(energy.dtype).tiny).log()
        return (log_determinant + count * log_scale) / -2, log_scale
