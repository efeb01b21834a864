"""Any prior with any explicit patterns, in the eigenbasis of the Gram matrix.

Every Walsh function is even or odd under a flip. If the prior is invariant under that flip, as
one fitted to images and their flips is, then the even and the odd patterns form separate
systems, and each determines only half of the image. That halves the work for each such axis.
"""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad
from typing_extensions import override

from spyrit_deepem.operators.base import Patterns
from spyrit_deepem.operators.hadamard import HadamardPatterns
from spyrit_deepem.solvers.conjugate_gradients import LinearMap, solve_conjugate_gradients
from spyrit_deepem.solvers.systems.base import Eigenbasis, System, decompose_gram
from spyrit_deepem.solvers.systems.iterative import solve_iteratively
from spyrit_deepem.solvers.systems.products import MatrixProduct, gather_columns
from spyrit_deepem.utils.tensors import CachedTensor
from spyrit_deepem.utils.tracing import run_untraced

#: The relative change under a flip that is the round-off of a float32 covariance.
_FLIP_TOLERANCE = 1e-5
#: The relative difference between G and its transpose beyond which a covariance is invalid.
_MAX_ASYMMETRY = 1e-3
#: The rows of G that are computed at once, which bounds the temporary memory.
_GRAM_CHUNK_SIZE = 256
#: Up to this ratio of the largest to the smallest variance, iterations in the eigenbasis converge
#: fast enough to gain from their two matrix products instead of three.
_MAX_UNIFORM_VARIANCE_RATIO = 2
#: For a stack of patterns, precomputing ``Uᵀ H Σ`` would take a third of the time to the first
#: image, so it is deferred until a batch has this many images.
_MIN_FUSED_BATCH_SIZE = 8
#: From this ratio M/N, a QR decomposition and an N×N eigenproblem cost less than an M×M one.
_MIN_REDUCED_RATIO = 1.5


def _compute_gram(patterns: Patterns, cross_covariance: Tensor) -> Tensor:
    """Compute G; without a fast transform, only its blocks on and below the diagonal."""
    has_fast_transform = isinstance(patterns, HadamardPatterns)
    matrix = None if has_fast_transform else patterns.build_pattern_images().flatten(1)
    gram = cross_covariance.new_empty(patterns.count, patterns.count)
    for start in range(0, patterns.count, _GRAM_CHUNK_SIZE):
        end = start + _GRAM_CHUNK_SIZE
        rows = cross_covariance[start:end]
        if matrix is None:
            gram[start:end] = patterns.measure(rows)
        else:
            gram[start:end, :end] = rows.flatten(1) @ matrix[:end].T
            gram[:start, start:end] = gram[start:end, :start].T
    max_difference = (gram - gram.T).abs().max()
    asymmetry = float(max_difference / gram.abs().max())
    if asymmetry > _MAX_ASYMMETRY:
        raise ValueError(f"the covariance is not symmetric: relative error {asymmetry:.2g}")
    return (gram + gram.T) / 2


def _find_flip_symmetries(patterns: Patterns, cross_covariance: Tensor) -> dict[int, Tensor]:
    """Map each axis on which the prior is flip-invariant to the parity of every pattern."""
    if not isinstance(patterns, HadamardPatterns):
        return {}
    symmetries = {}
    for axis, sequencies in zip((-2, -1), patterns.get_sequencies(), strict=True):
        parities = sequencies % 2
        signs = 1 - 2 * parities[:, None, None]
        error = cross_covariance.flip(axis).mul_(signs).sub_(cross_covariance)
        relative_error = error.flatten(1).norm(dim=1) / cross_covariance.flatten(1).norm(dim=1)
        if relative_error.nan_to_num().mean() < _FLIP_TOLERANCE:
            symmetries[axis] = parities
    return symmetries


class _Block:
    """One diagonal block ``U Λ Uᵀ`` of G, with its rows of ``H Σ``."""

    def __init__(self, gram: Tensor, cross_covariance: Tensor, min_fused_size: int) -> None:
        self._min_fused_size = min_fused_size
        self.eigenvalues, eigenvectors, self.is_supported = decompose_gram(gram)
        self.gram = MatrixProduct(gram)
        self.projection = MatrixProduct(eigenvectors)
        self.expansion = MatrixProduct(eigenvectors.T)
        self._supported_eigenvectors = CachedTensor(eigenvectors * self.is_supported)
        self._cross_covariance = CachedTensor(cross_covariance.flatten(1))

    @cached_property
    @run_untraced
    def _fused_completion(self) -> MatrixProduct:
        # Computed as its transpose, which is the layout that MatrixProduct stores.
        transposed = self._cross_covariance.value.T @ self._supported_eigenvectors.value
        return MatrixProduct(transposed.T)

    def complete_images(self, coordinates: Tensor) -> Tensor:
        """Compute ``Σ Hᵀ U w``, as flattened images."""
        is_fused = torch.compiler.is_exporting() or len(coordinates) >= self._min_fused_size
        if is_fused or not coordinates.is_cpu:
            return self._fused_completion(coordinates)
        # In float32, the large terms of the weak eigenvectors would not cancel.
        precise_coordinates = coordinates.double()
        dual = precise_coordinates @ self._supported_eigenvectors.cast_like(precise_coordinates).T
        return (dual @ self._cross_covariance.cast_like(precise_coordinates)).to(coordinates.dtype)


class _ReducedBlock:
    """The whole of G for M > N patterns, with the interface of :class:`_Block` but no M×M matrix.

    G has a rank of at most N. For the QR decomposition of H, ``Qᵀ G Q`` is zero outside its leading
    N×N block. Q is applied as ``I - W Yᵀ``, where the columns of Y are the Householder vectors.
    """

    def __init__(self, matrix: Tensor, cross_covariance: Tensor) -> None:
        row_count, self._rank = matrix.shape
        vectors = torch.geqrf(matrix).a.tril(-1).fill_diagonal_(1)
        products = vectors.T @ vectors
        triangle = products.triu() - products.diagonal().diag() / 2
        weights = torch.linalg.solve_triangular(triangle, vectors, upper=True, left=False)
        self._vectors, self._weights = CachedTensor(vectors), CachedTensor(weights)
        rows = self._rotate_rows(cross_covariance.flatten(1).T)[:, : self._rank].T
        gram = rows @ self._rotate_rows(matrix.T)[:, : self._rank]
        self._block = _Block(gram, rows, _MIN_FUSED_BATCH_SIZE)
        padding = (0, row_count - self._rank)
        # As in decompose_gram, a zero eigenvalue is raised so that G is invertible in float32.
        null_eigenvalue = torch.finfo(torch.float32).eps * float(self._block.eigenvalues.max())
        self.eigenvalues = pad(self._block.eigenvalues, padding, value=null_eigenvalue)
        self.is_supported = pad(self._block.is_supported, padding)

    def _rotate_rows(self, rows: Tensor) -> Tensor:
        return rows - rows @ self._weights.cast_like(rows) @ self._vectors.cast_like(rows).T

    def projection(self, values: Tensor) -> Tensor:
        """Compute ``Uᵀ z``."""
        leading, trailing = self._rotate_rows(values).tensor_split([self._rank], 1)
        return torch.cat([self._block.projection(leading), trailing], 1)

    def expansion(self, coordinates: Tensor) -> Tensor:
        """Compute ``U w``."""
        leading, trailing = coordinates.tensor_split([self._rank], 1)
        rows = torch.cat([self._block.expansion(leading), trailing], 1)
        return rows - rows @ self._vectors.cast_like(rows) @ self._weights.cast_like(rows).T

    def gram(self, dual: Tensor) -> Tensor:
        """Compute ``G z``."""
        eigenvalues = (self.eigenvalues * self.is_supported).to(dual)
        return self.expansion(eigenvalues * self.projection(dual))

    def complete_images(self, coordinates: Tensor) -> Tensor:
        """Compute ``Σ Hᵀ U w``, as flattened images."""
        return self._block.complete_images(coordinates[:, : self._rank])


class DenseSystem(System):
    """A factorised system. Its solutions are ``Uᵀ z``.

    With a pooled variance, an image costs two matrix products: ``M² + M N`` multiplications.

    Args:
        patterns: The patterns ``H``.
        cross_covariance: ``H Σ`` in float64, with one image per pattern.

    Raises:
        ValueError: If ``H Σ Hᵀ`` is not symmetric positive semi-definite.
    """

    def __init__(self, patterns: Patterns, cross_covariance: Tensor) -> None:
        super().__init__(patterns)
        is_reduced = patterns.count >= _MIN_REDUCED_RATIO * patterns.pixel_count
        if is_reduced:
            matrix = patterns.build_pattern_images().flatten(1)
            diagonal = torch.linalg.vecdot(matrix, cross_covariance.flatten(1)).clamp_min(0)
        else:
            gram = _compute_gram(patterns, cross_covariance)
            diagonal = gram.diagonal().clamp_min(0)
        groups = [torch.arange(patterns.count)]
        self._flip_axes = []
        for axis, parities in _find_flip_symmetries(patterns, cross_covariance).items():
            halves = [group[parities[group] == parity] for group in groups for parity in (0, 1)]
            if all(diagonal[half].any() for half in halves):
                groups = halves
                cross_covariance = cross_covariance.chunk(2, axis)[0]
                self._flip_axes.append(axis)
        self._part_shape = cross_covariance.shape[1:]
        self._block_sizes = [len(group) for group in groups]
        self._blocks: list[_Block | _ReducedBlock]
        if is_reduced:
            self._blocks = [_ReducedBlock(matrix, cross_covariance)]
        elif not isinstance(patterns, HadamardPatterns):
            self._blocks = [_Block(gram, cross_covariance, _MIN_FUSED_BATCH_SIZE)]
        else:
            self._blocks = [
                _Block(gram[group][:, group], cross_covariance[group], 1) for group in groups
            ]
        grouped_indices = torch.cat(groups)
        self._grouping = CachedTensor(grouped_indices)
        self._ungrouping = CachedTensor(grouped_indices.argsort())
        self._diagonal = CachedTensor(diagonal)
        self._eigenvalues = CachedTensor(torch.cat([block.eigenvalues for block in self._blocks]))

    def _group_by_parity(self, values: Tensor) -> Tensor:
        return gather_columns(values, self._grouping) if self._flip_axes else values

    def _restore_order(self, values: Tensor) -> Tensor:
        return gather_columns(values, self._ungrouping) if self._flip_axes else values

    def _multiply_blocks(self, products: Sequence[LinearMap], values: Tensor) -> Tensor:
        pairs = zip(products, values.split(self._block_sizes, 1), strict=True)
        parts = [product(part) for product, part in pairs]
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)

    def _project_values(self, values: Tensor) -> Tensor:
        products = [block.projection for block in self._blocks]
        return self._multiply_blocks(products, self._group_by_parity(values))

    def _expand_coordinates(self, coordinates: Tensor) -> Tensor:
        products = [block.expansion for block in self._blocks]
        return self._restore_order(self._multiply_blocks(products, coordinates))

    def _multiply_gram(self, dual: Tensor) -> Tensor:
        products = [block.gram for block in self._blocks]
        grouped_product = self._multiply_blocks(products, self._group_by_parity(dual))
        return self._restore_order(grouped_product)

    def _solve_pooled(self, residual: Tensor, variance: Tensor) -> Tensor:
        return self._project_values(residual).div_(self._eigenvalues.cast_like(residual) + variance)

    def _invert_pooled(self, residual: Tensor, variance: Tensor) -> Tensor:
        return self._expand_coordinates(self._solve_pooled(residual, variance))

    def _solve_in_eigenbasis(self, residual: Tensor, variance: Tensor) -> Tensor:
        """Solve ``(Λ + Uᵀ V U) w = Uᵀ r``, with a diagonal preconditioner."""
        eigenvalues = self._eigenvalues.cast_like(residual)
        pooled_eigenvalues = eigenvalues + variance.detach().mean(1, keepdim=True)

        def apply_matrix(coordinates: Tensor) -> Tensor:
            noise_term = self._project_values(variance * self._expand_coordinates(coordinates))
            return noise_term.addcmul(eigenvalues, coordinates)

        return solve_conjugate_gradients(
            apply_matrix,
            lambda coordinates: coordinates / pooled_eigenvalues,
            self._project_values(residual),
            differentiate=residual.requires_grad or variance.requires_grad,
        )

    def _solve_general(self, residual: Tensor, variance: Tensor) -> Tensor:
        if not isinstance(self._operator, HadamardPatterns):
            # For speckle or 0/1 patterns, the round-off of G z in float32 can exceed the noise.
            # MPS has no float64.
            residual = (residual.cpu() if residual.is_mps else residual).double()
            variance = variance.to(residual.device).double()
        diagonal = self.get_diagonal(residual)
        return solve_iteratively(
            self._multiply_gram, self._invert_pooled, diagonal, residual, variance
        )

    @override
    def solve(self, residual: Tensor, variance: Tensor) -> Tensor:
        if variance.shape[1] == 1:
            return self._solve_pooled(residual, variance)
        is_uniform = variance.amax(1) < _MAX_UNIFORM_VARIANCE_RATIO * variance.amin(1)
        if is_uniform.all():
            return self._solve_in_eigenbasis(residual, variance)
        return self._project_values(self._solve_general(residual, variance)).to(residual)

    @override
    def solve_dual(self, residual: Tensor, variance: Tensor) -> Tensor:
        if variance.shape[1] == 1:
            return self._invert_pooled(residual, variance)
        return self._solve_general(residual, variance).to(residual)

    @override
    def compute_image(self, solution: Tensor) -> Tensor:
        pairs = zip(self._blocks, solution.split(self._block_sizes, 1), strict=True)
        parts = [
            block.complete_images(part).unflatten(1, self._part_shape) for block, part in pairs
        ]
        for axis in reversed(self._flip_axes):
            halves = zip(parts[0::2], parts[1::2], strict=True)
            parts = [torch.cat([even + odd, (even - odd).flip(axis)], axis) for even, odd in halves]
        return parts[0]

    @override
    def build_eigenbasis(self) -> Eigenbasis:
        is_supported = torch.cat([block.is_supported for block in self._blocks])
        return Eigenbasis(
            CachedTensor(self._eigenvalues.value * is_supported), self._project_values
        )
