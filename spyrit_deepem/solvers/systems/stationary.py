"""A stationary prior with Hadamard patterns, without any N×N or M×N matrix.

G is ``T diag(p) Tᵀ`` on the measured coefficients, with ``T = W Cᵀ``. A Walsh function and a
cosine overlap only if they have the same symmetries about the middle, the quarters and so on.
So G is block-diagonal, and a scan with small blocks is solved directly in their eigenbases.
Larger scans use conjugate gradients, with the preconditioners of :mod:`.multilevel`.
"""

from functools import cached_property

import torch
from torch import Tensor
from typing_extensions import override

from spyrit_deepem.operators.hadamard import HadamardPatterns
from spyrit_deepem.operators.transforms import get_cosine_to_walsh_transform
from spyrit_deepem.solvers.priors import StationaryPrior
from spyrit_deepem.solvers.systems.base import Eigenbasis, System, clamp_spectrum
from spyrit_deepem.solvers.systems.blocks import BlockFactorization
from spyrit_deepem.solvers.systems.iterative import PooledInverse, solve_iteratively
from spyrit_deepem.solvers.systems.multilevel import (
    FullScanInverse,
    MultilevelInverse,
    build_multilevel_inverse,
    count_coarse_patterns,
)
from spyrit_deepem.solvers.systems.symmetry import SortedWalshTransform, group_by_symmetry
from spyrit_deepem.utils.tensors import CachedTensor
from spyrit_deepem.utils.tracing import run_untraced

#: Factorising a larger block would dominate the time to the first image.
_MAX_BLOCK_SIZE = 1200
#: A traced graph cannot iterate until convergence. This admits every scan of 128×128 pixels.
_MAX_EXPORTED_BLOCK_SIZE = 4096
#: The multilevel preconditioner saves more time than it costs once an unmeasured coefficient
#: would have this signal-to-noise ratio, in variance.
_MIN_MULTILEVEL_SNR = 0.3
#: It predicts fine patterns from coarse ones, so the coarsest quarter of the Walsh grid must hold
#: clearly more than a quarter of the patterns.
_MIN_COARSE_FRACTION = 0.35


class StationarySystem(System):
    """The system for Hadamard patterns. Its solutions are ``z``, with one value per pattern.

    Args:
        patterns: The measured Walsh functions.
        prior: The prior.

    Attributes:
        unmeasured_variance: The total prior variance of the unmeasured Walsh coefficients, except
            the constant one.
    """

    is_nearly_diagonal = True

    def __init__(self, patterns: HadamardPatterns, prior: StationaryPrior) -> None:
        super().__init__(patterns)
        self._patterns = patterns
        self._transform = SortedWalshTransform(patterns)
        self._spectrum = clamp_spectrum(prior.spectrum)
        self._sorted_spectrum = CachedTensor(self._transform.sort_spectrum(self._spectrum))
        self._full_scan_inverse = FullScanInverse(
            self._transform, patterns.pixel_count * self._spectrum
        )
        variances = prior.hadamard_variances()
        self._diagonal = CachedTensor(patterns.gather_coefficients(variances))
        unmeasured_indices = patterns.unmeasured_indices[patterns.unmeasured_indices > 0]
        unmeasured_variances = variances.flatten()[unmeasured_indices]
        self.unmeasured_variance = float(unmeasured_variances.sum())
        self._max_unmeasured_variance = float(unmeasured_variances.numpy().max(initial=0))
        self._blocks = group_by_symmetry(patterns)
        self._is_full = patterns.count == patterns.pixel_count
        self._max_block_size = max(len(block) for block in self._blocks)

    @property
    def _is_factorized(self) -> bool:
        limit = _MAX_EXPORTED_BLOCK_SIZE if torch.compiler.is_exporting() else _MAX_BLOCK_SIZE
        return not self._is_full and self._max_block_size <= limit

    def _compute_gram(self, indices: Tensor) -> Tensor:
        """Compute the submatrix of G for the measurements at ``indices``."""
        rows, columns = (sequencies[indices] for sequencies in self._patterns.get_sequencies())
        distinct_rows, row_labels = rows.unique(return_inverse=True)
        transform = get_cosine_to_walsh_transform(self._patterns.shape)
        vertical = transform.rows.value[distinct_rows]
        horizontal = transform.columns.value[columns]
        gram = horizontal.new_empty(len(indices), len(indices))
        for label, vertical_function in enumerate(vertical):
            cross_spectra = (vertical_function * vertical) @ self._spectrum
            is_in_row = row_labels == label
            gram[is_in_row] = horizontal[is_in_row] @ (cross_spectra[row_labels] * horizontal).T
        return gram

    @cached_property
    @run_untraced
    def _factorization(self) -> BlockFactorization:
        return BlockFactorization(self._blocks, self._compute_gram)

    @cached_property
    @run_untraced
    def _multilevel_inverse(self) -> MultilevelInverse | FullScanInverse:
        if count_coarse_patterns(self._patterns) < _MIN_COARSE_FRACTION * self._patterns.count:
            return self._full_scan_inverse
        eigenvalues = self._patterns.pixel_count * self._spectrum
        return build_multilevel_inverse(self._patterns, self._transform, eigenvalues)

    def _compute_image_coefficients(self, dual: Tensor) -> Tensor:
        return self._transform.apply_adjoint(dual).mul_(self._sorted_spectrum.cast_like(dual))

    def _multiply_gram(self, dual: Tensor) -> Tensor:
        return self._transform.measure(self._compute_image_coefficients(dual))

    def _select_inverse(self, variance: Tensor) -> PooledInverse:
        """Select the exact inverse if there is one, and otherwise the fastest preconditioner."""
        if self._is_factorized:
            return self._factorization.apply_inverse
        # On an accelerator, the many small calls of the multilevel inverse would dominate.
        if self._is_full or not variance.is_cpu:
            return self._full_scan_inverse
        is_bright = _MIN_MULTILEVEL_SNR * variance < self._max_unmeasured_variance
        return self._multilevel_inverse if is_bright.any() else self._full_scan_inverse

    @override
    def solve(self, residual: Tensor, variance: Tensor) -> Tensor:
        invert_pooled = self._select_inverse(variance)
        if variance.shape[1] == 1 and (self._is_full or self._is_factorized):
            return invert_pooled(residual, variance)
        diagonal = self.get_diagonal(residual)
        return solve_iteratively(self._multiply_gram, invert_pooled, diagonal, residual, variance)

    @override
    def solve_dual(self, residual: Tensor, variance: Tensor) -> Tensor:
        return self.solve(residual, variance)

    @override
    def compute_image(self, solution: Tensor) -> Tensor:
        return self._transform.compute_image(self._compute_image_coefficients(solution))

    def _project_on_cosines(self, values: Tensor) -> Tensor:
        return self._transform.apply_adjoint(values).flatten(1) / self._patterns.pixel_count**0.5

    @override
    def build_eigenbasis(self) -> Eigenbasis:
        if self._is_factorized:
            return self._factorization.build_eigenbasis()
        if self._is_full:
            eigenvalues = self._patterns.pixel_count * self._sorted_spectrum.value.flatten()
            return Eigenbasis(CachedTensor(eigenvalues), self._project_on_cosines)
        return Eigenbasis(self._diagonal, Tensor.clone)
