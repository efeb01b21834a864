"""The files in `stored/` were written by release 0.6.0. They are never regenerated."""

import json
import lzma
import math
from pathlib import Path

import deepinv as dinv
import numpy as np
import pytest
import torch
from oracles import compute_relative_error
from safetensors.torch import load_file
from spyrit.core.noise import Poisson
from spyrit.core.prep import UnsplitRescale

import spyrit_deepem as em
from spyrit_deepem.networks.checkpoint import Checkpoint
from spyrit_deepem.networks.universal import UniversalModel

STORED_DIRECTORY = Path(__file__).with_name("stored")
UNIVERSAL_PATH = STORED_DIRECTORY / "universal.safetensors"
OUTPUTS = dict(np.load(STORED_DIRECTORY / "outputs.npz"))
#: The round-off of float32 through two iterations, as a relative error.
TOLERANCE = 2e-5


def load_scan(name, patterns):
    return em.Acquisition(OUTPUTS[f"{name}_counts"], patterns, detector=em.Detector())


def load_state(name):
    return load_file(STORED_DIRECTORY / f"{name}_state.safetensors")


def build_tiny_model():
    return UniversalModel([2, 3], [1, 1], [1], iterations=2, binned=True)


@pytest.mark.parametrize(
    ("name", "patterns", "stride"),
    [
        ("small", em.HadamardPatterns(16, 64), 1),
        ("without_dc", em.HadamardPatterns(16, order=torch.arange(1, 64)), 1),
        ("binned", em.HadamardPatterns(256, 1024, "square"), 8),
        ("equalised", em.HadamardPatterns(256, 8192, "raster"), 8),
    ],
)
def test_stored_model_reproduces_its_images_before_and_after_saving(
    name, patterns, stride, tmp_path
):
    Checkpoint.load(UNIVERSAL_PATH).save(tmp_path / "saved.safetensors")
    for path in (UNIVERSAL_PATH, tmp_path / "saved.safetensors"):
        result = em.reconstruct(load_scan(name, patterns), path, uncertainty=True)
        assert (
            compute_relative_error(result.image[:, ::stride, ::stride], OUTPUTS[f"{name}_image"])
            < TOLERANCE
        )
        assert (
            compute_relative_error(result.std[:, ::stride, ::stride], OUTPUTS[f"{name}_std"])
            < 10 * TOLERANCE
        )


def test_linear_model_reproduces_stored_images():
    scan = load_scan("small", em.HadamardPatterns(16, 64))
    result = em.reconstruct(scan, "linear", uncertainty=True)
    assert compute_relative_error(result.image, OUTPUTS["linear_image"]) < TOLERANCE
    assert compute_relative_error(result.std, OUTPUTS["linear_std"]) < TOLERANCE


@pytest.mark.parametrize(
    ("name", "pattern_count"), [("em_net", 64), ("learned_step", 16), ("scalar_step", 16)]
)
def test_stored_paper_model_reproduces_its_images(name, pattern_count):
    counts = OUTPUTS["em_net_counts"][:, : 2 * pattern_count]
    scan = em.Acquisition(
        counts, em.HadamardPatterns(16, pattern_count, "square"), detector=em.Detector()
    )
    image = em.reconstruct(scan, STORED_DIRECTORY / f"{name}.safetensors").image
    assert compute_relative_error(image, OUTPUTS[f"{name}_image"]) < TOLERANCE


def test_stored_scan_reproduces_stored_result():
    scan = em.read(STORED_DIRECTORY / "scan.npz")
    assert len(scan.passes) == 2
    assert scan.wavelengths.tolist() == [500, 600, 700]
    with np.load(STORED_DIRECTORY / "result.npz") as expected:
        assert (
            compute_relative_error(em.reconstruct(scan, UNIVERSAL_PATH).image, expected["image"])
            < TOLERANCE
        )


def test_saved_result_keeps_every_entry_of_stored_result(tmp_path):
    scan = em.read(STORED_DIRECTORY / "scan.npz")
    em.reconstruct(scan, UNIVERSAL_PATH, uncertainty=True).save(tmp_path / "result.npz")
    actual = dict(np.load(tmp_path / "result.npz"))
    expected = dict(np.load(STORED_DIRECTORY / "result.npz"))
    assert {name: actual[name].shape for name in expected} == {
        name: array.shape for name, array in expected.items()
    }
    assert (
        json.loads(str(actual["settings"])).keys() >= json.loads(str(expected["settings"])).keys()
    )


def test_stored_calibration_loads():
    detector = em.load_detector(STORED_DIRECTORY / "calibration.npz")
    assert detector.gain.tolist() == [1, 2, 0.5]
    assert detector.dark.tolist() == [10, 20, 0]
    assert detector.read_std.tolist() == [1, 2, 3]


def test_stored_priors_load():
    stationary = em.load_prior(STORED_DIRECTORY / "stationary_prior.safetensors")
    dense = em.load_prior(STORED_DIRECTORY / "dense_prior.safetensors")
    assert np.array_equal(stationary.spectrum, OUTPUTS["stationary_spectrum"])
    assert np.array_equal(dense.matrix("image"), OUTPUTS["dense_covariance"])


def test_stored_run_resumes(tmp_path):
    path = tmp_path / "run.safetensors"
    compressed = (STORED_DIRECTORY / "unfinished_run.safetensors.xz").read_bytes()
    path.write_bytes(lzma.decompress(compressed))
    settings = em.Settings(
        size=16, batch_size=4, universal=False, steps=4, start_from="start.safetensors"
    )
    images = np.load(STORED_DIRECTORY / "training_images.npy")
    before = Checkpoint.load(path)
    after = em.train(images, path, settings, progress=False)
    assert (before.record["steps"], after.record["steps"]) == (2, 4)
    assert after.record["history"][:2] == before.record["history"]
    assert len({entry["validation_psnr"] for entry in after.record["history"][2:]}) == 2


@pytest.mark.parametrize("name", ["spyrit_pretrained", "spyrit_denoiser"])
def test_stored_spyrit_state_reproduces_its_images(name):
    from spyrit_deepem.spyrit import DeepEMNet, HadamSplit2d

    acqu = HadamSplit2d(16, 16, "square", noise_model=Poisson(10))
    if name == "spyrit_pretrained":
        net = DeepEMNet.pretrained(acqu, UnsplitRescale(10), build_tiny_model())
    else:
        denoiser = torch.nn.Conv2d(1, 1, 3, padding=1)
        net = DeepEMNet(acqu, UnsplitRescale(10), None, denoiser, iterations=2, learn_steps=True)
    net.load_state_dict(load_state(name))
    actual = net.reconstruct(torch.from_numpy(OUTPUTS["spyrit_counts"]))
    assert compute_relative_error(actual, OUTPUTS[f"{name}_image"]) < TOLERANCE


@pytest.mark.parametrize("name", ["deepinv_pretrained", "deepinv_denoiser"])
def test_stored_deepinv_state_reproduces_its_images(name):
    from spyrit_deepem.deepinv import DeepEM, SplitHadamardCamera

    if name == "deepinv_pretrained":
        model = DeepEM.pretrained(build_tiny_model())
    else:
        model = DeepEM(dinv.models.DnCNN(1, 1, depth=3, nf=4, pretrained=None), 2)
    model.load_state_dict(load_state(name))
    camera = SplitHadamardCamera(64, (1, 16, 16), noise_model=dinv.physics.PoissonNoise(gain=0.1))
    actual = model(torch.from_numpy(OUTPUTS["deepinv_measurements"]), camera)
    assert compute_relative_error(actual, OUTPUTS[f"{name}_image"]) < TOLERANCE


@pytest.mark.parametrize("name", ["fast", "best"])
def test_state_dict_of_released_shipped_model_loads(name):
    from spyrit_deepem.deepinv import DeepEM

    shapes = json.loads((STORED_DIRECTORY / "shipped_state_shapes.json").read_text())[name]
    model = DeepEM.pretrained(name)
    model.load_state_dict({key: torch.ones(shape) for key, shape in shapes.items()})
    one_count = sum(int((tensor == 1).sum()) for tensor in model.state_dict().values())
    assert one_count == sum(math.prod(shape) for shape in shapes.values())
