"""A stationary prior with Fourier patterns, without any N×N or M×N matrix.

Repeated and conjugate frequencies are merged first, which leaves orthonormal rows. Each row is a
sum of four products of a vertical and a horizontal sinusoid that are even or odd about the image
centre, and so overlap only DCT functions of that parity. Conjugate gradients apply G through
these small blocks. The preconditioner is the inverse for a scan of all such products.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import normalize
from typing_extensions import override

from spyrit_deepem.operators.fourier import FourierPatterns, compute_flat_indices, wrap_frequencies
from spyrit_deepem.operators.transforms import (
    SeparableTransform,
    build_cosine_matrix,
    zero_round_off,
)
from spyrit_deepem.solvers.priors import StationaryPrior
from spyrit_deepem.solvers.systems.base import Eigenbasis, System, clamp_spectrum
from spyrit_deepem.solvers.systems.iterative import solve_iteratively
from spyrit_deepem.solvers.systems.products import gather_columns, scatter_add_columns
from spyrit_deepem.utils.tensors import CachedTensor

#: The products of an even or odd vertical function with an even or odd horizontal one.
_TERM_COUNT = 4
#: The floor on a variance relative to the largest of its image, which bounds the merging weights.
_MIN_RELATIVE_VARIANCE = 1e-12


class _ParityAxis:
    """The complex exponentials of one axis, as even and odd functions about its centre.

    Attributes:
        cosine_indices: The DCT functions that they overlap, even ones first.
        cosine_matrix: Those functions, as rows.
        blocks: The overlaps of the normalised even and odd functions with them.
        rotations: For each parity, the transposed eigenvectors of its prior covariance.
        function_count: The total number of even and odd functions.
        indices: ``(F, 2)``: the even and the odd function of each exponential.
        weights: ``(F, 2)``: their complex weights.
    """

    def __init__(self, spectrum: Tensor, frequencies: Tensor) -> None:
        side = len(spectrum)
        magnitudes, labels = frequencies.abs().unique(return_inverse=True)
        pixel_centers = torch.arange(side, dtype=torch.float64) + 0.5
        angles = (2 * math.pi / side) * magnitudes.double()[:, None] * pixel_centers
        # The even function of frequency k is the DCT function 2k, and zero at the Nyquist limit.
        even_indices = 2 * magnitudes[2 * magnitudes < side]
        odd_indices = torch.arange(side)[1::2]
        cosines = build_cosine_matrix(side)
        self.cosine_indices = torch.cat([even_indices, odd_indices])
        self.cosine_matrix = cosines[self.cosine_indices]
        even_block = zero_round_off(angles.cos() @ cosines[even_indices].T)
        odd_block = zero_round_off(angles.sin() @ cosines[odd_indices].T)
        norms = torch.cat([even_block.norm(dim=1), odd_block.norm(dim=1)])
        self.blocks = [normalize(even_block), normalize(odd_block)]
        odd_covariance = (self.blocks[1] * spectrum[odd_indices]) @ self.blocks[1].T
        _, odd_eigenvectors = torch.linalg.eigh(odd_covariance)
        self.rotations = [torch.eye(len(magnitudes)).double(), odd_eigenvectors.T]
        self.function_count = 2 * len(magnitudes)
        self.indices = torch.stack([labels, labels + len(magnitudes)], 1)
        half_pixel_shift = torch.exp(1j * math.pi / side * frequencies.double())
        odd_weights = -1j * frequencies.sign() * half_pixel_shift
        self.weights = torch.stack([half_pixel_shift, odd_weights], 1) * norms[self.indices]


class _FourierRows:
    """The Gram matrix of R distinct, normalised rows of the 2-D DFT.

    Args:
        spectrum: ``(h, w)``: the prior variance of each DCT coefficient.
        frequencies: ``(R, 2)``: the frequency of each row, within the Nyquist limits.
        factors: ``(R,)``: each row is the real part of its exponential times this factor.

    Attributes:
        variances: ``(R,)``: the prior variance of each row.
    """

    def __init__(self, spectrum: Tensor, frequencies: Tensor, factors: Tensor) -> None:
        rows = _ParityAxis(spectrum.mean(1), frequencies[:, 0])
        columns = _ParityAxis(spectrum.mean(0), frequencies[:, 1])
        self._overlap = SeparableTransform(rows.blocks, columns.blocks)
        self._rotation = SeparableTransform(rows.rotations, columns.rotations)
        self._cosine = SeparableTransform(rows.cosine_matrix, columns.cosine_matrix)
        self._grid_shape = (rows.function_count, columns.function_count)
        indices = rows.indices.T[:, None] * columns.function_count + columns.indices.T
        weights = factors * rows.weights.T[:, None] * columns.weights.T
        self._indices = CachedTensor(indices.flatten())
        self._weights = CachedTensor(weights.real.reshape(_TERM_COUNT, -1))
        spectrum = spectrum[rows.cosine_indices][:, columns.cosine_indices]
        self._spectrum = CachedTensor(spectrum)
        # The four terms of a row have different parities, so they are uncorrelated.
        grid_variances = self._overlap.square_entries()(spectrum)
        term_variances = grid_variances.flatten()[indices.flatten(0, 1)]
        weighted_variances = term_variances * self._weights.value.square()
        self.variances = CachedTensor(weighted_variances.sum(0))
        rotated_overlap = SeparableTransform(
            self._rotation.rows.value @ self._overlap.rows.value,
            self._rotation.columns.value @ self._overlap.columns.value,
        )
        eigenvalues = rotated_overlap.square_entries()(spectrum)
        # The floor applies to the functions that are zero, whose coordinates are zero too.
        self._eigenvalues = CachedTensor(clamp_spectrum(eigenvalues))

    def _gather_rows(self, grid: Tensor) -> Tensor:
        terms = gather_columns(grid.flatten(1), self._indices).unflatten(1, (_TERM_COUNT, -1))
        return (terms * self._weights.cast_like(terms)).sum(1)

    def _scatter_rows(self, values: Tensor) -> Tensor:
        terms = (values[:, None] * self._weights.cast_like(values)).flatten(1)
        grid = scatter_add_columns(terms, self._indices, math.prod(self._grid_shape))
        return grid.unflatten(1, self._grid_shape)

    def _compute_image_coefficients(self, dual: Tensor) -> Tensor:
        return self._overlap.transpose(self._scatter_rows(dual)) * self._spectrum.cast_like(dual)

    def multiply_gram(self, dual: Tensor) -> Tensor:
        """Compute ``G z`` for ``(B, R)`` values."""
        coefficients = self._compute_image_coefficients(dual)
        return self._gather_rows(self._overlap(coefficients))

    def invert_pooled(self, residual: Tensor, variance: Tensor) -> Tensor:
        """Approximate ``(G + s)⁻¹ r`` for ``(B, 1)`` variances."""
        coordinates = self._rotation(self._scatter_rows(residual))
        coordinates /= self._eigenvalues.cast_like(residual) + variance[:, :, None]
        return self._gather_rows(self._rotation.transpose(coordinates))

    def compute_image(self, dual: Tensor) -> Tensor:
        """Compute ``Σ Hᵀ z``."""
        return self._cosine.transpose(self._compute_image_coefficients(dual))


class FourierSystem(System):
    """The system for Fourier patterns. Its solutions are ``z`` for the distinct, normalised rows.

    Args:
        patterns: The operator.
        prior: The prior.
    """

    is_nearly_diagonal = True

    def __init__(self, patterns: FourierPatterns, prior: StationaryPrior) -> None:
        super().__init__(patterns)
        shape = prior.shape
        frequencies = patterns.frequencies
        indices = compute_flat_indices(frequencies, shape)
        conjugate_indices = compute_flat_indices(-frequencies, shape)
        # Conjugation flips the sign of the imaginary part, so it is zero if self-conjugate.
        imaginary_signs = (conjugate_indices - indices).sign()
        signs = torch.stack([torch.ones_like(indices), imaginary_signs], 1).flatten()
        real_keys = 2 * torch.minimum(indices, conjugate_indices)
        keys = torch.stack([real_keys, real_keys + imaginary_signs.abs()], 1).flatten()
        row_keys, labels = keys.unique(return_inverse=True)
        squared_norms = patterns.pixel_count / (1 + imaginary_signs.abs().double())
        norms = squared_norms.sqrt().repeat_interleave(2)
        row_norms = norms.new_empty(len(row_keys)).scatter_(0, labels, norms)
        row_indices = row_keys // 2
        row_frequencies = torch.stack([row_indices // shape[1], row_indices % shape[1]], 1)
        row_factors = torch.where(row_keys % 2 == 0, 1, -1j) / row_norms
        spectrum = clamp_spectrum(prior.spectrum)
        self._rows = _FourierRows(spectrum, wrap_frequencies(row_frequencies, shape), row_factors)
        # Measurement i is scales[i] times the normalised row labels[i].
        self._labels = CachedTensor(labels)
        self._scales = CachedTensor(signs * norms)
        diagonal = self._scales.value.square() * self._rows.variances.value[labels]
        self._diagonal = CachedTensor(diagonal)

    def _sum_duplicates(self, values: Tensor) -> Tensor:
        row_count = len(self._rows.variances.value)
        return scatter_add_columns(values, self._labels, row_count)

    def _merge_duplicates(self, residual: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        """Compute the precision-weighted mean of each distinct row, and its variance."""
        is_missing = variance.isinf()
        variance = variance.masked_fill(is_missing, 0)
        largest_variance = variance.detach().amax(1, keepdim=True)
        relative_variance = variance / largest_variance.where(largest_variance > 0, 1)
        scales = self._scales.cast_like(residual)
        weights = scales * ~is_missing / relative_variance.clamp_min(_MIN_RELATIVE_VARIANCE)
        precision = self._sum_duplicates(weights * scales)
        is_row_missing = precision == 0
        precision = precision.masked_fill(is_row_missing, 1)
        row_residual = self._sum_duplicates(weights * residual) / precision
        row_variance = (largest_variance / precision).masked_fill(is_row_missing, torch.inf)
        return row_residual, row_variance

    @override
    def solve(self, residual: Tensor, variance: Tensor) -> Tensor:
        row_residual, row_variance = self._merge_duplicates(residual, variance)
        prior_variance = self._rows.variances.cast_like(residual)
        return solve_iteratively(
            self._rows.multiply_gram,
            self._rows.invert_pooled,
            prior_variance,
            row_residual,
            row_variance,
        )

    @override
    def compute_image(self, solution: Tensor) -> Tensor:
        return self._rows.compute_image(solution)

    @override
    def build_eigenbasis(self) -> Eigenbasis:
        return Eigenbasis(self._diagonal, Tensor.clone)
