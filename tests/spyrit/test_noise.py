import copy
from types import SimpleNamespace

import pytest
import torch
from oracles import compute_relative_error

from spyrit_deepem.spyrit import DeepEMNet, HadamSplit2d, PoissonRange, UnsplitCalibrate


def test_seed_makes_the_draws_repeatable():
    first_model, second_model = (PoissonRange((5, 500), seed=3) for _ in range(2))
    assert torch.equal(first_model(torch.ones(8, 1, 32)), second_model(torch.ones(8, 1, 32)))
    assert first_model.alpha.max() > 3 * first_model.alpha.min() >= 15


def test_prep_follows_the_draws(images):
    noise_model = PoissonRange((5, 500), seed=3)
    acqu = HadamSplit2d(16, 64, "variance", noise_model=noise_model)
    net = DeepEMNet.pretrained(acqu, UnsplitCalibrate(noise_model))
    y = acqu(images)
    assert compute_relative_error(net.reconstruct(y).mean((2, 3)), images.mean((2, 3))) < 0.01
    with pytest.raises(ValueError, match=r"alpha has shape \(8, 1, 1\).*\(3, 1, 1\)"):
        net.reconstruct(y[:3])


@pytest.mark.parametrize("alpha", [0, (10, 2), (1, float("inf"))])
def test_invalid_alpha_is_reported(alpha):
    with pytest.raises(ValueError, match="alpha must be a positive number or an ascending range"):
        PoissonRange(alpha)


def test_every_worker_and_epoch_draws_other_noise(monkeypatch):
    noise_model = PoissonRange(seed=0)
    noise_model(torch.ones(32))
    draws = []
    for worker_seed in (7, 8, 7):
        worker = SimpleNamespace(seed=worker_seed)
        monkeypatch.setattr("spyrit_deepem.spyrit.noise.get_worker_info", lambda w=worker: w)
        # Each worker starts with a copy of the data set.
        draws.append(copy.deepcopy(noise_model)(torch.ones(32)))
    assert not torch.equal(draws[0], draws[1])
    assert torch.equal(draws[0], draws[2])
