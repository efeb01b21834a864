import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracles import build_stationary_covariance
from torch.testing import assert_close

import spyrit_deepem as em
from spyrit_deepem.operators.raster import RasterPatterns
from spyrit_deepem.solvers.systems.dense import DenseSystem
from spyrit_deepem.solvers.systems.raster import RasterSystem

SHAPES = st.tuples(st.integers(1, 6), st.integers(2, 6))


def assert_system_is_exact(system, matrix, prior, noise):
    covariance = build_stationary_covariance(prior.spectrum)
    gram = matrix @ covariance @ matrix.T
    residual = torch.randn(1, len(matrix)).double()
    variance = 0.1 + torch.rand(1, 1 if noise == "pooled" else len(matrix)).double()
    if noise == "missing":
        variance[0, 1::3] = torch.inf
    kept = variance[0].expand(len(matrix)).isfinite()
    total = gram + variance[0].expand(len(matrix)).diag()
    dual = torch.linalg.solve(total[kept][:, kept], residual[0, kept])
    image = system.compute_image(system.solve(residual, variance))
    assert_close(image.flatten(), covariance @ matrix[kept].T @ dual)
    assert_close(system.get_diagonal(gram), gram.diagonal())
    basis = system.build_eigenbasis()
    eigenvectors = basis.project(torch.eye(len(matrix)).double())
    assert_close(eigenvectors.T @ eigenvectors, torch.eye(len(matrix)).double())
    assert_close(eigenvectors * basis.eigenvalues.value @ eigenvectors.T, gram)


@given(SHAPES, st.sampled_from(["pooled", "unequal", "missing"]))
def test_raster_system_matches_dense_algebra(shape, noise):
    order = torch.randperm(shape[0] * shape[1])
    prior = em.StationaryPrior.natural(shape)
    matrix = torch.eye(len(order)).double()[order]
    assert_system_is_exact(RasterSystem(RasterPatterns(shape, order), prior), matrix, prior, noise)


@pytest.mark.parametrize("noise", ["pooled", "unequal", "missing"])
@pytest.mark.parametrize("has_unlit_pixel", [False, True])
def test_overdetermined_system_matches_dense_algebra(noise, has_unlit_pixel):
    matrix = torch.randint(0, 2, (50, 12)).double()
    matrix[:, 0] *= not has_unlit_pixel
    patterns = em.MatrixPatterns(matrix, (3, 4))
    prior = em.StationaryPrior.natural((3, 4))
    system = DenseSystem(patterns, prior.cross_covariance(patterns))
    assert_system_is_exact(system, matrix, prior, noise)
