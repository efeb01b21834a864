import pytest
import torch
from torch.testing import assert_close

from spyrit_deepem.solvers import conjugate_gradients


def solve_diagonal_system(diagonal, apply_preconditioner, dtype=torch.float64):
    diagonal = torch.tensor([diagonal], dtype=dtype)
    return conjugate_gradients.solve_conjugate_gradients(
        diagonal.mul, apply_preconditioner, torch.ones_like(diagonal), differentiate=False
    )


def test_convergence_in_the_last_iteration_is_accepted(monkeypatch):
    # Two distinct eigenvalues take exactly two iterations.
    monkeypatch.setattr(conjugate_gradients, "MAX_ITERATIONS", 2)
    actual = solve_diagonal_system([1, 4], torch.clone)
    assert_close(actual, torch.tensor([[1, 0.25]]).double())


def test_negative_energy_is_not_classified_as_convergence():
    actual = solve_diagonal_system([1, 4], torch.neg)
    assert_close(actual, torch.tensor([[1, 0.25]]).double())


def test_half_precision_raises_with_the_dtype():
    with pytest.raises(TypeError, match=r"float32 or float64, got torch\.float16"):
        solve_diagonal_system([1, 4], torch.clone, torch.float16)
