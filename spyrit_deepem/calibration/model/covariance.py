r"""The inverse covariance of one scan's readings, with the image marginalised.

With the noise covariance :math:`N`, the map :math:`U` from values to readings and the prior
covariance :math:`S` of the values,

.. math::

    W = (N + U S U^\top)^{-1} = N^{-1} - N^{-1} U (S^{-1} + U^\top N^{-1} U)^{-1} U^\top N^{-1}

:math:`N` is block-diagonal. So is :math:`S` for Walsh and Fourier patterns, and a stack has it in
an eigenbasis. Redundant sums need no code of their own: they are the directions outside :math:`U`.
"""

from functools import cached_property

import numpy as np
import torch

from spyrit_deepem.calibration.geometry import Array, ScanGeometry
from spyrit_deepem.solvers.cache import OperatorCache

#: The precision of a flat prior, relative to that of the best-measured value.
_FLAT_PRECISION = 1e-11
#: A direction of several columns with less than this fraction of their information is dependent.
_MIN_RELATIVE_INFORMATION = 1e-10
TINY = 1e-150


def build_eigenvectors(cache: OperatorCache) -> tuple[Array, Array]:
    """Return the ``(M,)`` eigenvalues of a stack's prior, and its eigenvectors as columns."""
    basis = cache.step.system.build_eigenbasis()
    assert basis is not None
    vectors = basis.project(torch.eye(cache.operator.count, dtype=torch.float64))
    eigenvalues = basis.eigenvalues.value
    # The image mean is a column of the regression, so its eigenvector keeps an ordinary variance.
    flat_energy = (cache.operator.get_flat_response(vectors)[0] @ vectors).square()
    eigenvalues = eigenvalues.where(2 * flat_energy <= flat_energy.sum(), eigenvalues.median())
    return eigenvalues.numpy(), vectors.detach().numpy()


class Whitener:
    """The inverse covariance W of T readings.

    Args:
        geometry: The structure of the scan.
        variance: ``(T,)``: the noise variance of each reading; infinite where it is missing.
        common_variance: ``(R, G)``: the variance of noise that all readings of a group share.
        signal_variance: ``(M,)``: the prior variance of each value or, for a stack, along each
            eigenvector. None is a flat prior, under which only redundant readings are evidence.
    """

    def __init__(
        self,
        geometry: ScanGeometry,
        variance: Array,
        common_variance: Array | float = 0.0,
        signal_variance: Array | None = None,
    ) -> None:
        self._geometry = geometry
        weights = geometry.to_groups(1 / variance)
        shared_weights = weights * common_variance / (1 + common_variance * weights.sum(0))
        identity = np.eye(geometry.group_size)[..., None, None]
        self._noise_blocks = (identity - shared_weights[:, None]) * weights
        modulation = geometry.modulation
        self._weighted_modulation = np.einsum("pqrg,qk->pkrg", self._noise_blocks, modulation)
        information = np.einsum("pk,plrg->klg", modulation, self._weighted_modulation)
        self._eigenvectors: Array | None = None
        if signal_variance is None:
            precision = _FLAT_PRECISION * information.max() + TINY
        elif geometry.is_diagonal:
            precision = 1 / signal_variance.reshape(geometry.group_count, -1).T
        else:
            self._factorize_stack(information[0, 0], signal_variance)
            return
        information += np.eye(len(information))[..., None] * precision
        self._posterior_blocks = _invert_blocks(information)

    def _factorize_stack(self, information: Array, signal_variance: Array) -> None:
        """Diagonalise the posterior for equal noise, and update it for the noisier readings."""
        _, vectors = self._geometry.cache.get_or_build(build_eigenvectors)
        deficit = information.max() - information
        noisy = np.flatnonzero(deficit > _MIN_RELATIVE_INFORMATION * information.max())
        self._eigenvectors = vectors
        self._eigenvalues = 1 / (1 / signal_variance + information.max())
        self._update = (vectors[noisy] * self._eigenvalues) @ vectors.T
        capacitance = np.diag(1 / deficit[noisy]) - self._update[:, noisy]
        self._weighted_update = np.linalg.solve(capacitance, self._update)
        diagonal = np.einsum("mk,mk,k->m", vectors, vectors, self._eigenvalues)
        self._posterior_blocks = (diagonal + (self._update * self._weighted_update).sum(0))[
            None, None
        ]

    def _estimate_blocks(self, groups: Array) -> Array:
        projection = np.einsum("pkrg,...prg->...kg", self._weighted_modulation, groups)
        if self._eigenvectors is None:
            return np.einsum("klg,...lg->...kg", self._posterior_blocks, projection)
        rows = projection[..., 0, :]
        estimate = (rows @ self._eigenvectors * self._eigenvalues) @ self._eigenvectors.T
        return (estimate + rows @ self._update.T @ self._weighted_update)[..., None, :]

    def estimate_values(self, residual: Array) -> Array:
        """Compute the ``(..., M)`` posterior mean of the values in readings ``(..., T)``."""
        blocks = self._estimate_blocks(self._geometry.to_groups(residual))
        return blocks.swapaxes(-1, -2).reshape(*residual.shape[:-1], -1)

    @property
    def value_variance(self) -> Array:
        """``(M,)``: the posterior variance of each value."""
        return np.einsum("kkg->gk", self._posterior_blocks).flatten()

    def apply_precision(self, residual: Array) -> Array:
        """Multiply readings ``(..., T)`` by W."""
        groups = self._geometry.to_groups(residual)
        weighted = np.einsum("pqrg,...qrg->...prg", self._noise_blocks, groups)
        estimate = self._estimate_blocks(groups)
        weighted -= np.einsum("pkrg,...kg->...prg", self._weighted_modulation, estimate)
        return self._geometry.to_sequence(weighted)

    @cached_property
    def blocks(self) -> Array:
        """``(P, P, R, G)``: the blocks of W within each group."""
        gains = np.einsum("pkrg,klg->plrg", self._weighted_modulation, self._posterior_blocks)
        return self._noise_blocks - np.einsum("plrg,qlrg->pqrg", gains, self._weighted_modulation)

    @cached_property
    def diagonal(self) -> Array:
        """``(T,)``: the diagonal of W: the precision of each reading, given all others."""
        return self._geometry.to_sequence(np.einsum("pprg->prg", self.blocks)).clip(TINY)


def _invert_blocks(blocks: Array) -> Array:
    """Invert ``(K, K, G)`` symmetric blocks, with K at most 2."""
    if len(blocks) == 1:
        return 1 / blocks
    (first, cross), (_, second) = blocks
    ratio = cross / second
    corner = 1 / (first - cross * ratio)
    return np.array([[corner, -ratio * corner], [-ratio * corner, 1 / second + ratio**2 * corner]])


class Regression:
    """Generalised least squares for some columns, and W with their coefficients marginalised.

    Args:
        whitener: W, or the regression on other columns.
        columns: ``(n, T)``. They may be dependent.

    Attributes:
        rank: The number of independent columns.
    """

    def __init__(self, whitener: "Whitener | Regression", columns: Array) -> None:
        self._whitener = whitener
        self._weighted_columns = whitener.apply_precision(columns)
        information = self._weighted_columns @ columns.T
        # Scaled without the other columns, so that a column which they explain is dropped.
        self.diagonal: Array = whitener.diagonal
        scale = 1 / np.sqrt(np.square(columns) @ self.diagonal + TINY)
        eigenvalues, vectors = np.linalg.eigh(scale[:, None] * information * scale)
        is_kept = eigenvalues > _MIN_RELATIVE_INFORMATION
        self._root = scale[:, None] * vectors[:, is_kept] / np.sqrt(eigenvalues[is_kept])
        self.rank = int(is_kept.sum())

    def solve_coefficients(self, residual: Array) -> Array:
        """Return the ``(..., n)`` coefficients of the columns in ``(..., T)`` readings."""
        return residual @ self._weighted_columns.T @ self._root @ self._root.T

    def compute_explained_energy(self, residual: Array) -> float:
        """Compute the columns' chi-squared statistic, with :attr:`rank` degrees of freedom."""
        return float(np.square(residual @ self._weighted_columns.T @ self._root).sum())

    def apply_precision(self, residual: Array) -> Array:
        """Multiply what the columns do not explain in ``(..., T)`` readings by W."""
        return (
            self._whitener.apply_precision(residual)
            - self.solve_coefficients(residual) @ self._weighted_columns
        )
