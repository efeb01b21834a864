import pytest
import torch
from torch import nn

import spyrit_deepem as em
from spyrit_deepem.benchmarks.baselines import dcnet
from spyrit_deepem.benchmarks.case import Case
from spyrit_deepem.training.tasks import FixedTask
from spyrit_deepem.training.tiles import TilePool

SETTINGS = em.Settings("em-net-diagonal", steps=4, schedule="linear", batch_size=2)


def train_small_dcnet(path, image_seed=0, interrupted_step=None):
    class InterruptedTask(FixedTask):
        def sample_batch(self, count, index, random_source):
            if index == interrupted_step:
                raise KeyboardInterrupt
            return super().sample_batch(count, index, random_source)

    case = Case(8)
    torch.manual_seed(0)
    network = case.build_dcnet(nn.Sequential(nn.Conv2d(1, 1, 3, padding=1), nn.BatchNorm2d(1)))
    pool = TilePool([em.scenes.cells(8, 8, seed=image_seed)], 8)
    dcnet.train_dcnet(network, InterruptedTask(pool, case.patterns, (10, 10)), SETTINGS, path)
    return network.denoi.state_dict()


def test_interrupted_dcnet_training_resumes_exactly(tmp_path, monkeypatch):
    monkeypatch.setattr(dcnet, "_CHECKPOINT_INTERVAL", 0)
    expected = train_small_dcnet(tmp_path / "complete.safetensors")
    with pytest.raises(KeyboardInterrupt):
        train_small_dcnet(tmp_path / "resumed.safetensors", interrupted_step=2)

    # A run that started again would be interrupted at its first step.
    actual = train_small_dcnet(tmp_path / "resumed.safetensors", interrupted_step=0)

    torch.testing.assert_close(actual, expected)


def test_dcnet_checkpoint_of_other_images_is_not_reused(tmp_path):
    path = tmp_path / "dcnet.safetensors"
    train_small_dcnet(path)
    original_bytes = path.read_bytes()
    with pytest.raises(FileExistsError, match="different data"):
        train_small_dcnet(path, image_seed=1)
    assert path.read_bytes() == original_bytes


@pytest.mark.parametrize("domain", ["image", "hadamard"])
def test_covariance_matches_the_prior_in_both_domains(domain):
    prior = em.DensePrior.fit([em.scenes.cells(100, 8)])
    expected = prior.matrix(domain)

    actual = Case(8, prior=prior).build_covariance(domain).double()

    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5 * float(expected.max()))
