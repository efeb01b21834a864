import json

import numpy as np
import pytest
import torch
from builders import build_random_model
from hypothesis import given
from hypothesis import strategies as st
from pickle_marker import MarkerFileCreator
from safetensors.torch import load_file, save_file

import spyrit_deepem as em
from spyrit_deepem.networks.checkpoint import (
    SHIPPED_MODELS,
    WEIGHTS_DIRECTORY,
    Checkpoint,
    load_model,
)
from spyrit_deepem.networks.stored_names import RENAMED_COMPONENTS, rename_stored_key
from spyrit_deepem.networks.universal import BEST_CONFIG, FAST_CONFIG, UniversalModel

CONFIG = {"widths": [4, 6], "down": [1, 1], "up": [1], "iterations": 2}
METADATA = {
    "format": "checkpoint",
    "version": 6,
    "kind": "universal",
    "config": CONFIG,
    "record": {},
}
JSON_VALUES = st.recursive(
    st.none() | st.integers() | st.floats() | st.text(max_size=3), st.lists, max_leaves=4
)


@pytest.fixture(scope="module")
def model():
    return build_random_model(iterations=2)


@pytest.fixture(scope="module")
def checkpoint_path(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "tiny.safetensors"
    Checkpoint(model).save(path)
    return path


def copy_with_metadata(source_path, target_path, **changes):
    header = {"spyrit_deepem": json.dumps(METADATA | changes)}
    save_file(load_file(source_path), target_path, header)
    return target_path


def test_checkpoint_describes_its_own_model(model, checkpoint_path, photos, patterns, tmp_path):
    scan = em.simulate(photos, patterns)
    expected = em.reconstruct(scan, model).image
    for path in (checkpoint_path, copy_with_metadata(checkpoint_path, tmp_path / "copy")):
        assert np.array_equal(em.reconstruct(scan, path).image, expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 8}, "version 8.*Upgrade"),
        ({"version": 4}, "version 4; this release reads versions 5 to 7$"),
        ({"format": "prior"}, "contains a prior"),
        ({"config": CONFIG | {"mirrors": 2}}, "mirrors=2"),
        ({"config": CONFIG | {"design": 3}}, "design=3"),
        ({"kind": "other"}, "unknown kind 'other'"),
        (
            {"config": CONFIG | {"widths": [4, 10**7]}},
            r"blocks\.1\.weight has shape \(6, 6, 3, 3\); expected \(10000000, ",
        ),
        ({"config": CONFIG | {"iterations": 10**9}}, r"must be in 1\.\.32, got 1000000000"),
        ({"config": CONFIG | {"up": [99]}}, r"at most 32, got \[2, 1, 1, 99\]"),
        (
            {"config": CONFIG | {"iterations": 1}},
            r"log_prior_scale has shape \(1,\); expected \(0,\)",
        ),
    ],
)
def test_mismatched_metadata_raises_before_allocation(
    checkpoint_path, tmp_path, monkeypatch, changes, message
):
    device_types = []
    initialize_model = UniversalModel.__init__

    def record_device(self, **config):
        device_types.append(torch.empty(0).device.type)
        initialize_model(self, **config)

    monkeypatch.setattr(UniversalModel, "__init__", record_device)
    invalid_path = copy_with_metadata(checkpoint_path, tmp_path / "invalid", **changes)
    with pytest.raises(ValueError, match=message):
        load_model(invalid_path)
    assert set(device_types) <= {"meta"}
    load_model(checkpoint_path)
    assert device_types[-1] == "cpu"


def test_pickle_is_not_loaded(tmp_path):
    marker_path = tmp_path / "unpickled"
    pickle_path = tmp_path / "model.pth"
    torch.save(MarkerFileCreator(marker_path), pickle_path)
    with pytest.raises(ValueError, match="not a spyrit_deepem checkpoint"):
        load_model(pickle_path)
    assert not marker_path.exists()
    torch.load(pickle_path, weights_only=False)
    assert marker_path.exists()


def assert_loads_or_raises_with_path(path, expected_model):
    """Assert that a file gives a model with the expected tensors, or an error that names it."""
    try:
        actual_model = load_model(path)
    except ValueError as error:
        assert str(path) in str(error)
        return
    assert isinstance(actual_model, UniversalModel)
    assert actual_model.state_dict().keys() == expected_model.state_dict().keys()


@pytest.mark.filterwarnings("ignore:Initializing zero-element tensors")
@given(
    st.sampled_from([*CONFIG, "kind", "config", "record", "version"]),
    JSON_VALUES,
    st.integers(0, 3000),
    st.binary(max_size=3),
)
def test_corrupted_checkpoint_loads_or_raises_value_error(
    model, checkpoint_path, tmp_path_factory, key, value, offset, replacement
):
    directory = tmp_path_factory.mktemp("fuzz")
    intact_path = copy_with_metadata(checkpoint_path, directory / "intact")
    torch.testing.assert_close(load_model(intact_path).state_dict(), model.state_dict())

    changes = {"config": CONFIG | {key: value}} if key in CONFIG else {key: value}
    edited_path = copy_with_metadata(checkpoint_path, directory / "json", **changes)
    assert_loads_or_raises_with_path(edited_path, model)

    content = checkpoint_path.read_bytes()
    corrupted_path = directory / "bytes"
    corrupted_path.write_bytes(content[:offset] + replacement + content[offset + 1 :])
    assert_loads_or_raises_with_path(corrupted_path, model)


def test_shipped_models_have_their_documented_shapes_and_fit_in_the_package():
    for name, config in zip(SHIPPED_MODELS, (FAST_CONFIG, BEST_CONFIG), strict=True):
        assert load_model(name).config == {"iterations": 1} | config
    assert sum(path.stat().st_size for path in WEIGHTS_DIRECTORY.iterdir()) < 15e6


def test_key_map_leaves_current_names_unchanged():
    assert not RENAMED_COMPONENTS.keys() & set(RENAMED_COMPONENTS.values())
    for key in load_model("best").state_dict():
        assert rename_stored_key(key) == key


def test_key_map_translates_optimizer_state():
    assert rename_stored_key("log_doubt/exp_avg") == "log_prior_scale/exp_avg"
