import math
import os
import subprocess
import sys
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from oracles import compute_mean_psnr
from training_helpers import IMAGES, flatten_weights, train_small

import spyrit_deepem as em
from spyrit_deepem.networks.checkpoint import Checkpoint, load_model
from spyrit_deepem.operators.hadamard import HadamardPatterns
from spyrit_deepem.training import METHODS, trainer
from spyrit_deepem.training.tasks import FixedTask
from spyrit_deepem.training.trainer import Trainer
from spyrit_deepem.training.validation import ModelSelection

#: So low that a step leaves the initial weights unchanged.
NEGLIGIBLE_RATE = 1e-9


def test_training_from_scratch_improves_on_the_linear_step(tmp_path, device):
    path = tmp_path / "model"
    checkpoint = train_small(path, em.scenes.shapes(400, 16), device, steps=120, batch_size=16)
    truth = em.scenes.shapes(24, 16, seed=1)
    scan = em.simulate(truth, em.HadamardPatterns(16, 64), 10)
    linear_psnr = compute_mean_psnr(em.reconstruct(scan, "linear").image / 10, truth)
    trained_psnr = compute_mean_psnr(em.reconstruct(scan, path).image / 10, truth)
    history = checkpoint.record["history"]
    assert trained_psnr > linear_psnr + 0.15
    assert history[-1]["loss"] < history[0]["loss"]


@pytest.mark.parametrize("method", METHODS)
def test_every_method_trains_and_reconstructs(method, tmp_path, device):
    path = tmp_path / "model"
    model = train_small(path, device=device, method=method, steps=1).model
    patterns = getattr(model, "patterns", em.HadamardPatterns(16, 64))
    scan = em.simulate(em.samples.photographs(2, 16), patterns, 10)
    image = em.reconstruct(scan, path).image
    assert np.isfinite(image).all()
    assert np.allclose(image, em.reconstruct(scan, model).image, atol=1e-4)


def test_a_universal_step_trains_on_hadamard_general_and_reference_batches(
    tmp_path, monkeypatch, device
):
    compute_loss = Mock(wraps=trainer.compute_loss)
    monkeypatch.setattr(trainer, "compute_loss", compute_loss)
    checkpoint = train_small(tmp_path / "model", device=device, steps=1, batches=3, universal=True)
    operators = [call.args[1].cache.operator for call in compute_loss.call_args_list]
    assert [not isinstance(operator, HadamardPatterns) for operator in operators] == [
        False,
        True,
        False,
    ]
    assert operators[2] == em.HadamardPatterns(16, 64)
    assert np.isfinite(checkpoint.record["history"][0]["loss"])
    assert checkpoint.model.networks[0].head.weight.any()


def test_uncertainty_only_changes_the_std_and_not_the_images(tmp_path):
    train_small(tmp_path / "model", start_from="fast", uncertainty_only=True, steps=3)
    scan = em.simulate(em.samples.photographs(2, 16), em.HadamardPatterns(16, 64))
    original = em.reconstruct(scan, "fast", uncertainty=True)
    trained = em.reconstruct(scan, tmp_path / "model", uncertainty=True)
    assert np.array_equal(trained.image, original.image)
    assert not np.allclose(trained.std, original.std)
    with pytest.raises(ValueError, match="uncertainty_only requires start_from"):
        em.Settings(uncertainty_only=True)


def test_deep_em_has_the_published_size_and_starts_from_the_unet(tmp_path):
    unet = train_small(tmp_path / "unet", method="unet", steps=1).model
    settings = {"start_from": tmp_path / "unet", "learning_rate": NEGLIGIBLE_RATE}
    deep_em = train_small(tmp_path / "deep-em", method="deep-em", steps=1, **settings).model
    weights = flatten_weights(deep_em)
    assert len(weights) == 499_985 + 32 + (256 - 32) * 32
    assert torch.allclose(weights[:499_985], flatten_weights(unet), atol=1e-6)
    with pytest.raises(ValueError, match="requires a 'universal' model"):
        train_small(tmp_path / "fast", steps=1, **settings)


@pytest.mark.parametrize("method", ["fast", "unet"])
def test_an_interrupted_run_resumes_to_the_same_weights(tmp_path, monkeypatch, method):
    expected = train_small(tmp_path / "complete", method=method, steps=4).model
    run_step = Trainer.run_step

    def interrupt_third_step(self, batches, step_index, progress):
        if step_index == 2:
            raise KeyboardInterrupt
        return run_step(self, batches, step_index, progress)

    path = tmp_path / "interrupted"
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "run_step", interrupt_third_step)
        train_small(path, method=method, steps=4)
    assert Checkpoint.load(path).record["steps"] == 2
    actual = train_small(path, method=method, steps=4).model
    assert torch.equal(flatten_weights(actual), flatten_weights(expected))


def test_the_seed_changes_the_weights(tmp_path):
    models = [train_small(tmp_path / str(seed), steps=1, seed=seed).model for seed in (0, 1)]
    assert not torch.equal(*map(flatten_weights, models))


def test_a_checkpoint_of_other_settings_or_images_is_neither_returned_nor_replaced(tmp_path):
    path = tmp_path / "model"
    train_small(path, IMAGES[:30], steps=1)
    content = path.read_bytes()
    with pytest.raises(FileExistsError, match="seed: stored 0, requested 1"):
        train_small(path, IMAGES[:30], steps=1, seed=1)
    with pytest.raises(FileExistsError, match="images_sha256"):
        train_small(path, IMAGES[30:], steps=1)
    np.save(tmp_path / "same.npy", IMAGES[:30])
    assert train_small(path, tmp_path / "same.npy", steps=1).record["finished"]
    assert path.read_bytes() == content


def test_fine_tuning_starts_from_the_shipped_weights_and_runs_for_its_minutes(tmp_path):
    settings = {"start_from": "fast", "minutes": 0.005, "learning_rate": NEGLIGIBLE_RATE}
    checkpoint = train_small(tmp_path / "model", **settings)
    expected = flatten_weights(load_model("fast"))
    assert torch.allclose(flatten_weights(checkpoint.model), expected, atol=1e-5)
    assert checkpoint.record["finished"]
    assert checkpoint.record["seconds"] >= 0.3


def test_best_expands_fast(tmp_path):
    settings = {"start_from": "fast", "steps": 1, "learning_rate": NEGLIGIBLE_RATE}
    model = train_small(tmp_path / "model", method="best", **settings).model
    truth = em.samples.photographs(8, 32)
    scan = em.simulate(truth, em.HadamardPatterns(32, 256), 10)
    expected = compute_mean_psnr(em.reconstruct(scan, "fast").image / 10, truth)
    actual = compute_mean_psnr(em.reconstruct(scan, model).image / 10, truth)
    assert model.config == load_model("best").config
    assert actual == pytest.approx(expected, abs=0.25)


def inject_nan(monkeypatch, is_corrupted):
    sample_batch = FixedTask.sample_batch
    corrupted_indices = []

    def sample_corrupted_batch(task, count, index, random_source):
        batch = sample_batch(task, count, index, random_source)
        if is_corrupted(index):
            corrupted_indices.append(index)
            return replace(batch, images=batch.images * torch.nan)
        return batch

    monkeypatch.setattr(FixedTask, "sample_batch", sample_corrupted_batch)
    return corrupted_indices


def test_a_run_continues_after_one_nan_batch(tmp_path, monkeypatch):
    corrupted_indices = inject_nan(monkeypatch, lambda index: index == 8)
    checkpoint = train_small(tmp_path / "model", steps=30)
    assert corrupted_indices == [8]
    assert flatten_weights(checkpoint.model).isfinite().all()
    assert checkpoint.record["finished"]


def test_a_run_of_nan_batches_raises(tmp_path, monkeypatch):
    inject_nan(monkeypatch, lambda index: index >= 4)
    with pytest.raises(ArithmeticError, match="the loss became nan"):
        train_small(tmp_path / "model", steps=30)


def test_two_processes_share_their_batches_and_keep_equal_weights(tmp_path):
    np.save(tmp_path / "images.npy", IMAGES)
    # At this rate batches are worse than the linear step, so each process clips differently.
    (tmp_path / "run.py").write_text(
        "import os\n"
        "import spyrit_deepem as em\n"
        "settings = em.Settings(size=16, batch_size=4, steps=4, universal=False,"
        " learning_rate=0.05)\n"
        "em.train('images.npy', 'shared', settings, device='cpu').save(os.environ['RANK'])\n"
    )
    launcher = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d"
    launcher += " --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 run.py"
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    command = [sys.executable, *launcher.split()]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True, timeout=200)
    rank_models = [load_model(tmp_path / rank) for rank in "01"]
    rank_weights = [flatten_weights(model) for model in rank_models]
    single_process = train_small(tmp_path / "single", steps=4, learning_rate=0.05)
    assert torch.equal(*rank_weights)
    assert not torch.equal(rank_weights[0], flatten_weights(single_process.model))
    assert Checkpoint.load(tmp_path / "shared").record["images"] == 32
    assert single_process.record["images"] == 16


def score_in_sequence(monkeypatch, scores):
    """Replace the validation PSNR by `scores`, and return the weights that each is given to."""
    remaining_scores = iter(scores)
    scored_weights = []

    def compute_scores(self, model):
        scored_weights.append(flatten_weights(model))
        return {"PSNR": next(remaining_scores)}

    monkeypatch.setattr(ModelSelection, "_compute_scores", compute_scores)
    return scored_weights


def test_the_best_weights_are_kept_across_an_interruption(tmp_path, monkeypatch):
    complete_weights = score_in_sequence(monkeypatch, [20, 21, 19, 18, 17])
    train_small(tmp_path / "complete", steps=4)
    # The scores run out at the third step, which interrupts the run.
    score_in_sequence(monkeypatch, [20, 21, 19])
    with pytest.raises(StopIteration):
        train_small(tmp_path / "resumed", steps=4)
    resumed_weights = score_in_sequence(monkeypatch, [math.nan, 20.5])
    train_small(tmp_path / "resumed", steps=4)

    checkpoint = Checkpoint.load(tmp_path / "resumed")
    assert torch.equal(flatten_weights(checkpoint.model), complete_weights[1])
    assert torch.equal(resumed_weights[-1], complete_weights[-1])
    expected = {"metric": "PSNR", "initial": 20, "best": 21, "best_steps": 1}
    assert checkpoint.record["validation"] == expected


def test_fine_tuning_that_only_degrades_the_model_keeps_it_and_warns(tmp_path):
    with pytest.warns(UserWarning, match="has the initial weights"):
        train_small(tmp_path / "model", start_from="fast", steps=2, learning_rate=0.1)
    actual = flatten_weights(load_model(tmp_path / "model"))
    assert torch.equal(actual, flatten_weights(load_model("fast")))
