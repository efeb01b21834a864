import numpy as np
import pytest
from training_helpers import IMAGES

import spyrit_deepem as em
from spyrit_deepem.cli import main
from spyrit_deepem.networks.checkpoint import Checkpoint

TRAIN_OPTIONS = ["-o", "model.safetensors", "--size", "16", "--steps", "2", "--specialise"]


@pytest.fixture(autouse=True)
def write_images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("first.npy", IMAGES[:30])
    np.save("second.npy", IMAGES[30:])


def test_train_writes_a_checkpoint_and_a_loss_curve(tmp_path, capsys):
    options = ["--shares", "3", "1", "--alpha", "2", "30", "-M", "50", "--batch-size", "4"]
    assert main(["train", "first.npy", "second.npy", *TRAIN_OPTIONS, *options]) == 0
    expected = em.Settings(
        size=16, steps=2, universal=False, shares=(3, 1), alpha=(2, 30), count=50, batch_size=4
    )
    record = Checkpoint.load("model.safetensors").record
    assert expected.to_json().items() <= record["asked"].items()
    assert (tmp_path / "model.safetensors.loss.png").read_bytes().startswith(b"\x89PNG")
    output = capsys.readouterr().out
    assert "wrote model.safetensors: 2 steps" in output
    scores = record["validation"]
    assert f"{scores['initial']:.2f} dB before training and {scores['best']:.2f} dB after" in output


def test_train_fails_if_the_checkpoint_is_from_other_images(capsys):
    options = [*TRAIN_OPTIONS, "--method", "pseudo-inverse"]
    assert main(["train", "first.npy", *options]) == 0
    assert main(["train", "second.npy", *options]) == 1
    assert "other settings or images" in capsys.readouterr().err


def test_fit_prior_writes_the_prior_and_does_not_overwrite_it(capsys):
    arguments = ["fit-prior", "first.npy", "-o", "prior.safetensors", "--size", "16"]
    assert main(arguments) == 0
    expected = em.fit_prior(IMAGES[:30], 16).spectrum
    assert np.allclose(em.load_prior("prior.safetensors").spectrum, expected)
    assert main([*arguments, "--dense"]) == 1
    assert "exists" in capsys.readouterr().err
    assert main([*arguments, "--dense", "--overwrite"]) == 0
    assert isinstance(em.load_prior("prior.safetensors"), em.DensePrior)
