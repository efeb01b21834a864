import pytest
import torch
from torch import nn

import spyrit_deepem as em
from spyrit_deepem.benchmarks.baselines import dcnet
from spyrit_deepem.benchmarks.baselines.covariance import build_covariance_matrix
from spyrit_deepem.benchmarks.problem import BenchmarkProblem
from spyrit_deepem.solvers.cache import OperatorCache
from spyrit_deepem.training.batches import simulate_batch
from spyrit_deepem.training.random_source import RandomSource

SETTINGS = em.Settings("em-net-diagonal", steps=4, schedule="linear")


def train_small_dcnet(path, settings=SETTINGS, data_id="images", interrupted_step=None):
    problem = BenchmarkProblem(8)
    torch.manual_seed(0)
    network = problem.build_dcnet(nn.Sequential(nn.Conv2d(1, 1, 3, padding=1), nn.BatchNorm2d(1)))

    def sample_batch(step):
        if step == interrupted_step:
            raise KeyboardInterrupt
        images = torch.rand(2, 8, 8, generator=torch.Generator().manual_seed(step))
        alpha = torch.full((2, 1), problem.alpha)
        random_source = RandomSource([step], problem.device)
        return simulate_batch(images, alpha, OperatorCache(problem.patterns), random_source)

    dcnet.train_dcnet(network, sample_batch, settings, data_id, path)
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
        train_small_dcnet(path, data_id="other images")
    assert path.read_bytes() == original_bytes


def test_stationary_covariance_matches_the_prior_in_both_domains():
    prior = em.StationaryPrior.natural(8)
    patterns = em.HadamardPatterns(8, order="raster")
    walsh_matrix = patterns.build_pattern_images().flatten(1)
    expected = prior.cross_covariance(patterns).flatten(1) @ walsh_matrix.T
    image_covariance = build_covariance_matrix(prior, "image").double()

    for actual in (
        build_covariance_matrix(prior, "hadamard").double(),
        walsh_matrix @ image_covariance @ walsh_matrix.T,
    ):
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5 * float(expected.max()))
