"""A stationary prior with the same patterns on every image row, without any 2-D matrix.

A DCT down the rows makes G block-diagonal: the vertical frequency ``u`` has the block
``B diag(p[u]) Bᵀ``, with ``B = L Cᵀ``. The blocks within an octave of ``u`` have nearly the same
eigenvectors, so one eigenbasis per octave preconditions conjugate gradients. Scans with both
dark and bright rows use the preconditioner of :mod:`.row_noise` instead.
"""

from functools import cached_property

import torch
from torch import Tensor
from typing_extensions import override

from spyrit_deepem.operators.base import Operator, Patterns
from spyrit_deepem.operators.transforms import (
    get_cosine_transform,
    multiply_from_left,
    zero_round_off,
)
from spyrit_deepem.solvers.priors import StationaryPrior
from spyrit_deepem.solvers.systems.base import Eigenbasis, System, clamp_spectrum
from spyrit_deepem.solvers.systems.iterative import solve_iteratively, solve_preconditioned
from spyrit_deepem.solvers.systems.row_noise import RowNoiseInverse, decompose_line_blocks
from spyrit_deepem.utils.tensors import CachedTensor

#: Linearly dependent patterns make G singular. A floor on the noise then keeps each eigenvalue of
#: ``G + V`` above this fraction of the mean eigenvalue of the weakest block.
_MIN_RELATIVE_EIGENVALUE = 1e-5
#: The preconditioner is rescaled by row for this quantile of the vertical frequencies' variances.
#: A lower one rescales more, which amplifies the smooth modes at the edges of dark rows.
_RESCALING_QUANTILE = 0.9
#: Above this ratio between the rows' total variances along the weakest eigenvectors, the saved
#: iterations outweigh the Cholesky factorisations of each image.
_MAX_ROW_VARIANCE_RATIO = 10
#: Those factorisations take h² memory and h³ time, which limits the height, absolutely and
#: relative to the width.
_MAX_FACTORIZED_HEIGHT = 1024
_MAX_FACTORIZED_ASPECT_RATIO = 4


def _count_frequencies_per_octave(height: int) -> list[int]:
    octaves = torch.tensor([frequency.bit_length() for frequency in range(height)])
    return octaves.bincount().tolist()


class LineSystem(System):
    """The system for a line scan. Its solutions are ``z``, with one value per measurement.

    Args:
        operator: The 2-D operator.
        line_patterns: Its patterns ``L`` for one row.
        prior: The prior.

    Raises:
        ValueError: If all patterns are zero.
    """

    def __init__(self, operator: Operator, line_patterns: Patterns, prior: StationaryPrior) -> None:
        super().__init__(operator)
        height, width = prior.shape
        max_height = min(_MAX_FACTORIZED_HEIGHT, _MAX_FACTORIZED_ASPECT_RATIO * width)
        self._can_factorize_rows = height <= max_height
        self._grid_shape = (height, line_patterns.count)
        self._cosine = get_cosine_transform(prior.shape)
        line_matrix = line_patterns.build_pattern_images().flatten(1)
        largest_entry = line_matrix.abs().max()
        if largest_entry == 0:
            raise ValueError("line_patterns is zero everywhere")
        overlaps = (line_matrix / largest_entry) @ self._cosine.columns.value.T
        overlaps = largest_entry * zero_round_off(overlaps)
        spectrum = clamp_spectrum(prior.spectrum)
        self._overlaps = CachedTensor(overlaps)
        self._spectrum = CachedTensor(spectrum)
        self._octave_sizes = _count_frequencies_per_octave(height)
        self._eigenvectors = []
        octave_eigenvalues = []
        for octave_spectrum in spectrum.split(self._octave_sizes):
            block_eigenvalues, eigenvectors = decompose_line_blocks(overlaps, octave_spectrum)
            eigenvectors = zero_round_off(eigenvectors)
            self._eigenvectors.append(CachedTensor(eigenvectors))
            octave_eigenvalues.append(block_eigenvalues)
        eigenvalues = torch.cat(octave_eigenvalues)
        self._eigenvalues = CachedTensor(eigenvalues)
        self._weak_eigenvalue = float(eigenvalues.median(1).values.min())
        min_eigenvalue = _MIN_RELATIVE_EIGENVALUE * eigenvalues.mean(1).min()
        self._min_variance = float((min_eigenvalue - eigenvalues.min()).clamp_min(0))
        block_diagonals = spectrum @ overlaps.T.square()
        diagonal = self._cosine.rows.value.T.square() @ block_diagonals
        self._diagonal = CachedTensor(diagonal.flatten())
        quantile_index = int(_RESCALING_QUANTILE * len(spectrum))
        typical_variance = block_diagonals.sort(0).values[quantile_index]
        self._typical_variance = CachedTensor(typical_variance.repeat(height))

    def _transform_rows(self, values: Tensor) -> Tensor:
        """Apply the vertical DCT to ``(B, M)`` values, giving ``(B, h, M / h)``."""
        grid = values.unflatten(1, self._grid_shape)
        return multiply_from_left(self._cosine.rows.cast_like(values), grid)

    def _restore_rows(self, grid: Tensor) -> Tensor:
        """Invert :meth:`_transform_rows`."""
        return multiply_from_left(self._cosine.rows.cast_like(grid).T, grid).flatten(1)

    def _rotate_octaves(self, grid: Tensor, *, inverse: bool) -> Tensor:
        parts = []
        for basis, part in zip(self._eigenvectors, grid.split(self._octave_sizes, 1), strict=True):
            eigenvectors = basis.cast_like(grid)
            rotation = eigenvectors.T if inverse else eigenvectors
            parts.append(part @ rotation)
        return torch.cat(parts, 1)

    def _project_values(self, values: Tensor) -> Tensor:
        return self._rotate_octaves(self._transform_rows(values), inverse=False).flatten(1)

    def _compute_image_coefficients(self, dual: Tensor) -> Tensor:
        coefficients = self._transform_rows(dual) @ self._overlaps.cast_like(dual)
        return coefficients * self._spectrum.cast_like(dual)

    def _multiply_gram(self, dual: Tensor) -> Tensor:
        coefficients = self._compute_image_coefficients(dual)
        return self._restore_rows(coefficients @ self._overlaps.cast_like(dual).T)

    def _invert_pooled(self, residual: Tensor, variance: Tensor) -> Tensor:
        eigenvalues = self._eigenvalues.cast_like(residual).flatten()
        coordinates = self._project_values(residual) / (eigenvalues + variance)
        grid = self._rotate_octaves(coordinates.unflatten(1, self._grid_shape), inverse=True)
        return self._restore_rows(grid)

    @cached_property
    def _row_noise_inverse(self) -> RowNoiseInverse:
        return RowNoiseInverse(self._cosine.rows.value, self._overlaps.value, self._spectrum.value)

    def _average_rows(self, variance: Tensor) -> Tensor:
        """Average ``(B, M)`` variances over the present entries of each row; infinite if none."""
        grid = variance.detach().unflatten(1, self._grid_shape)
        row_variance = grid.masked_fill(grid.isinf(), torch.nan).nanmean(2)
        return row_variance.nan_to_num(torch.inf)

    def _has_unequal_rows(self, row_variance: Tensor) -> bool:
        min_variance, max_variance = (row_variance + self._weak_eigenvalue).aminmax(dim=1)
        return bool((max_variance > _MAX_ROW_VARIANCE_RATIO * min_variance).any())

    @override
    def solve(self, residual: Tensor, variance: Tensor) -> Tensor:
        variance = variance.clamp_min(self._min_variance)
        if variance.shape[1] > 1 and self._can_factorize_rows:
            row_variance = self._average_rows(variance)
            if self._has_unequal_rows(row_variance):
                apply_inverse = self._row_noise_inverse.build_inverse(row_variance)
                is_present = variance.isfinite()
                return solve_preconditioned(
                    self._multiply_gram,
                    lambda values: is_present * apply_inverse(values),
                    residual,
                    variance,
                )
        prior_variance = self._typical_variance.cast_like(residual)
        return solve_iteratively(
            self._multiply_gram, self._invert_pooled, prior_variance, residual, variance
        )

    @override
    def solve_dual(self, residual: Tensor, variance: Tensor) -> Tensor:
        return self.solve(residual, variance)

    @override
    def compute_image(self, solution: Tensor) -> Tensor:
        return self._cosine.transpose(self._compute_image_coefficients(solution))

    @override
    def build_eigenbasis(self) -> Eigenbasis:
        eigenvalues = self._eigenvalues.value.flatten()
        return Eigenbasis(CachedTensor(eigenvalues), self._project_values)
