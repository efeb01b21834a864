"""The files in `stored/0.7.0/` were written by release 0.7.0. They are never regenerated."""

import json
import lzma
import math

import numpy as np
import pytest
import stored_cases
import torch
from oracles import compute_relative_error
from safetensors.torch import load_file
from stored_cases import HADAMARD_PATTERNS, SCANS, STORED_DIRECTORY, reconstruct_as_declared

import spyrit_deepem as em
from spyrit_deepem.deepinv import DeepEM
from spyrit_deepem.networks.checkpoint import Checkpoint

OUTPUTS = dict(np.load(STORED_DIRECTORY / "outputs.npz"))
#: The round-off of float32 through two iterations, as a relative error.
TOLERANCE = 1e-4
#: A scan fixes its readings and patterns, and not the estimate of the prior's amplitude.
SCAN_TOLERANCE = 1e-2


def build_declared_scan():
    return em.Acquisition(OUTPUTS["counts"], HADAMARD_PATTERNS, detector=em.Detector())


def load_state(name):
    return load_file(STORED_DIRECTORY / f"{name}_state.safetensors")


def assert_is_cube_detector(detector):
    assert detector.gain.tolist() == [1, 2, 0.5]
    assert detector.dark.tolist() == [10, 20, 0]
    assert detector.read_std.tolist() == [1, 2, 3]


@pytest.mark.parametrize("name", SCANS)
def test_stored_scan_has_its_readings_patterns_and_axes(name):
    patterns, batch_shape, options = SCANS[name]

    scan = em.read(STORED_DIRECTORY / f"{name}_scan.npz")

    assert np.array_equal(scan.stack_passes(), OUTPUTS[f"{name}_counts"])
    assert (scan.patterns, scan.batch_shape) == (patterns, batch_shape)
    assert scan.layout == options.get("layout", "pairs")
    assert (scan.is_video, scan.is_rgb) == ("frames" in options, "rgb" in options)
    image = reconstruct_as_declared(scan, "linear").image
    assert compute_relative_error(image, OUTPUTS[f"{name}_image"]) < SCAN_TOLERANCE


def test_stored_cube_has_its_metadata():
    scan = em.read(STORED_DIRECTORY / "cube_scan.npz")

    assert scan.wavelengths.tolist() == [500, 600, 700]
    assert (scan.wavelength_unit, scan.upside_down) == ("nm", True)
    assert_is_cube_detector(scan.detector)


def test_stored_calibration_loads():
    assert_is_cube_detector(em.load_detector(STORED_DIRECTORY / "calibration.npz"))


def test_stored_index_file_decodes_raw_counts(tmp_path):
    np.save(tmp_path / "counts.npy", OUTPUTS["counts"][0])

    scan = em.read(tmp_path / "counts.npy", size=8, order=STORED_DIRECTORY / "indices.txt")

    assert scan.patterns == HADAMARD_PATTERNS


def test_saved_result_keeps_every_entry_of_stored_result(tmp_path):
    scan = em.read(STORED_DIRECTORY / "cube_scan.npz")
    reconstruct_as_declared(scan, "linear", uncertainty=True).save(tmp_path / "result.npz")
    actual = dict(np.load(tmp_path / "result.npz"))
    expected = dict(np.load(STORED_DIRECTORY / "result.npz"))

    for name, array in expected.items():
        assert (actual[name].shape, actual[name].dtype.kind) == (array.shape, array.dtype.kind)
    for name in ("wavelengths", "indices", "units"):
        assert np.array_equal(actual[name], expected[name])
    assert compute_relative_error(actual["image"], expected["image"]) < SCAN_TOLERANCE
    actual_settings, expected_settings = (
        json.loads(str(arrays["settings"])) for arrays in (actual, expected)
    )
    assert actual_settings.keys() >= expected_settings.keys()


@pytest.mark.parametrize("name", ["stationary_prior", "dense_prior"])
def test_stored_prior_reproduces_its_images(name):
    prior = em.load_prior(STORED_DIRECTORY / f"{name}.safetensors")

    image = reconstruct_as_declared(build_declared_scan(), "linear", prior=prior).image

    np.testing.assert_allclose(prior.hadamard_variances(), OUTPUTS[f"{name}_variances"], 1e-9)
    assert compute_relative_error(image, OUTPUTS[f"{name}_image"]) < TOLERANCE


@pytest.mark.parametrize("name", ["universal", "learned_step"])
def test_stored_checkpoint_reproduces_its_images_before_and_after_saving(name, tmp_path):
    stored_path = STORED_DIRECTORY / f"{name}.safetensors"
    Checkpoint.load(stored_path).save(tmp_path / "saved.safetensors")

    for path in (stored_path, tmp_path / "saved.safetensors"):
        image = reconstruct_as_declared(build_declared_scan(), path).image
        assert compute_relative_error(image, OUTPUTS[f"{name}_image"]) < TOLERANCE
        assert Checkpoint.load(path).record == {"steps": 7}


@pytest.mark.parametrize("name", stored_cases.RUN_SETTINGS)
def test_stored_run_resumes(name, tmp_path):
    path = tmp_path / "run.safetensors"
    compressed = (STORED_DIRECTORY / f"{name}_run.safetensors.xz").read_bytes()
    path.write_bytes(lzma.decompress(compressed))
    before = Checkpoint.load(path)

    settings = stored_cases.RUN_SETTINGS[name]
    after = em.train(OUTPUTS["training_images"], path, settings, progress=False)

    assert (before.record["steps"], after.record["steps"]) == (2, 4)
    assert after.record["history"][:2] == before.record["history"]
    assert len({entry["validation_psnr"] for entry in after.record["history"][2:]}) == 2


@pytest.mark.parametrize("name", ["pretrained", "learned", "taylor", "matrix"])
def test_stored_spyrit_state_reproduces_its_images(name):
    network = stored_cases.build_spyrit_network(name)

    network.load_state_dict(load_state(f"spyrit_{name}"))

    image = network.reconstruct(torch.from_numpy(OUTPUTS[f"spyrit_{name}_counts"]))
    assert compute_relative_error(image, OUTPUTS[f"spyrit_{name}_image"]) < TOLERANCE


@pytest.mark.parametrize("name", ["pretrained", "denoiser"])
def test_stored_deepinv_states_reproduce_their_images(name):
    model = stored_cases.build_deepinv_model(name)
    camera = stored_cases.build_camera(load_state("camera")["indices"].sort().values)

    model.load_state_dict(load_state(f"deepinv_{name}"))
    camera.load_state_dict(load_state("camera"))

    image = model(torch.from_numpy(OUTPUTS["deepinv_measurements"]), camera)
    assert compute_relative_error(image, OUTPUTS[f"deepinv_{name}_image"]) < TOLERANCE


@pytest.mark.parametrize("name", ["fast", "best"])
def test_state_dict_of_released_shipped_model_loads(name):
    shapes = json.loads((STORED_DIRECTORY / "shipped_state_shapes.json").read_text())[name]
    model = DeepEM.pretrained(name)

    model.load_state_dict({key: torch.ones(shape) for key, shape in shapes.items()})

    one_count = sum(int((tensor == 1).sum()) for tensor in model.state_dict().values())
    assert one_count == sum(math.prod(shape) for shape in shapes.values())
