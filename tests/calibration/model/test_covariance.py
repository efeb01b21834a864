import numpy as np
import pytest
import scipy.linalg
import scipy.ndimage
import scipy.signal

import spyrit_deepem as em
from spyrit_deepem.acquisition.layouts import get_reading_count
from spyrit_deepem.calibration.geometry import get_geometry
from spyrit_deepem.calibration.model.covariance import Regression, Whitener, build_eigenvectors
from spyrit_deepem.solvers.cache import get_operator_cache

GEOMETRIES = {
    "pairs": (em.HadamardPatterns(8, 20), "pairs", 1),
    "blocks": (em.HadamardPatterns(8, 20), "blocks", 1),
    "repeats": (em.HadamardPatterns(8, 20), "pairs", 3),
    "single": (em.HadamardPatterns(8, 20), "single", 2),
    "differences": (em.HadamardPatterns(8, 20), "differences", 1),
    "fourier3": (em.FourierPatterns(8, 10, 3), "pairs", 2),
    "fourier4": (em.FourierPatterns(8, 10, 4), "blocks", 1),
    "stack": (em.MatrixPatterns(np.random.default_rng(0).random((20, 64)), (8, 8)), "single", 2),
}


class DenseModel:
    """The covariance of the readings as a float64 matrix, and its ``Whitener``."""

    def __init__(self, name, has_missing_readings=False):
        patterns, layout, repeat_count = GEOMETRIES[name]
        cache = get_operator_cache(patterns)
        count = repeat_count * get_reading_count(patterns, layout)
        self.geometry = geometry = get_geometry(cache, layout, count)
        self.generator = generator = np.random.default_rng(0)
        self.variance = generator.uniform(0.5, 20, count)
        if has_missing_readings:
            self.variance[[3, 8, 9]] = np.inf
        common_variance = generator.uniform(0, 3, (repeat_count, geometry.group_count))
        signal_variance = generator.uniform(1, 50, patterns.count)
        self.whitener = Whitener(geometry, self.variance, common_variance, signal_variance)
        group_size = geometry.group_size
        groups = np.eye(geometry.group_count)

        def expand_block(block):
            """Give every group the ``(P, K)`` block, in the order of the layout."""
            matrix = np.kron(groups, block)
            if layout == "blocks":
                matrix = np.vstack([matrix[phase::group_size] for phase in range(group_size)])
            return matrix

        self.modulation = np.tile(expand_block(geometry.modulation), (repeat_count, 1))
        membership = np.kron(np.eye(repeat_count), expand_block(np.ones((group_size, 1))))
        basis = (
            cache.get_or_build(build_eigenvectors)[1] if name == "stack" else np.eye(patterns.count)
        )
        self.prior = basis * signal_variance @ basis.T
        covariance = np.diag(self.variance) + membership * common_variance.ravel() @ membership.T
        covariance += self.modulation @ self.prior @ self.modulation.T
        present = np.ix_(*[np.isfinite(self.variance)] * 2)
        self.inverse = np.zeros_like(covariance)
        self.inverse[present] = np.linalg.inv(covariance[present])

    def sample_readings(self, row_count):
        return self.generator.normal(size=(row_count, len(self.variance)))


@pytest.mark.parametrize("name", GEOMETRIES)
@pytest.mark.parametrize("has_missing_readings", [False, True])
def test_whitener_equals_the_dense_inverse(name, has_missing_readings):
    model = DenseModel(name, has_missing_readings)
    readings = model.sample_readings(3)
    gain = model.prior @ model.modulation.T @ model.inverse
    posterior = model.prior - gain @ model.modulation @ model.prior
    assert model.whitener.apply_precision(readings) == pytest.approx(
        readings @ model.inverse, abs=1e-10
    )
    assert model.whitener.diagonal == pytest.approx(model.inverse.diagonal(), abs=1e-10)
    assert model.whitener.estimate_values(readings) == pytest.approx(readings @ gain.T, abs=1e-9)
    assert model.whitener.value_variance == pytest.approx(posterior.diagonal(), abs=1e-9)


@pytest.mark.parametrize("name", ["pairs", "repeats", "fourier3", "fourier4", "stack"])
def test_flat_prior_leaves_only_the_redundant_readings(name):
    model = DenseModel(name)
    null_basis = scipy.linalg.null_space(model.modulation.T)
    expected = null_basis @ np.linalg.solve(
        null_basis.T * model.variance @ null_basis, null_basis.T
    )
    actual = Whitener(model.geometry, model.variance).apply_precision(np.eye(len(expected)))
    assert actual == pytest.approx(expected, abs=1e-8)


@pytest.mark.parametrize("name", ["pairs", "fourier3", "stack"])
def test_regression_equals_dense_generalised_least_squares(name):
    model = DenseModel(name, has_missing_readings=True)
    (readings,) = model.sample_readings(1)
    columns = model.sample_readings(3) * np.array([[1e-3], [1], [1e4]])
    weighted = columns @ model.inverse
    expected = np.linalg.solve(weighted @ columns.T, weighted @ readings)
    regression = Regression(model.whitener, columns)
    assert regression.solve_coefficients(readings) == pytest.approx(expected)
    assert regression.compute_explained_energy(readings) == pytest.approx(
        expected @ weighted @ readings
    )
    remainder = model.inverse @ (readings - expected @ columns)
    assert regression.apply_precision(readings) == pytest.approx(remainder, abs=1e-10)
    nested = Regression(Regression(model.whitener, columns[:2]), columns[2:])
    assert nested.solve_coefficients(readings) == pytest.approx(expected[2:])


def test_regression_drops_dependent_columns():
    model = DenseModel("pairs")
    first, second, readings = model.sample_readings(3)
    independent = Regression(model.whitener, np.array([first, second]))
    dependent = Regression(model.whitener, np.array([first, second, first - second, 0 * first]))
    assert dependent.rank == 2
    assert dependent.apply_precision(readings) == pytest.approx(
        independent.apply_precision(readings)
    )
    assert Regression(independent, 5 * first[None]).rank == 0
