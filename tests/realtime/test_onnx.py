import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from builders import build_random_model
from oracles import compute_relative_error

import spyrit_deepem as em
from spyrit_deepem.cli import main

PATTERNS = em.HadamardPatterns(16, 128)
#: The round-off of float32 in two different runtimes, as a relative error.
TOLERANCE = 1e-4
STANDALONE_SCRIPT = """
import sys, numpy as np, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
image, suspect = session.run(["image", "suspect"], {"readings": np.load("readings.npy")})
assert not suspect[0] and not {"torch", "spyrit_deepem"} & set(sys.modules)
np.save("image.npy", image)
"""


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return build_random_model()


@pytest.fixture(scope="module")
def graph_path(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("graph") / "model.onnx"
    em.export_onnx(PATTERNS, path, model)
    return path


@pytest.fixture
def counts():
    """Photographs, and one with a checkerboard that is an outlier under the prior."""
    images = em.samples.photographs(4, 16)
    images[0] = 0.5 + 0.1 * images[0] + 0.4 * PATTERNS.build_pattern_images()[100]
    return em.simulate(images, PATTERNS, alpha=30, seed=0).counts.astype(np.float32)


def reconstruct_counts(counts, model):
    return em.reconstruct(em.Acquisition(counts, PATTERNS), model).image


def test_the_graph_runs_without_torch_and_this_package(graph_path, model, counts, tmp_path):
    np.save(tmp_path / "readings.npy", counts[1:2])
    subprocess.run([sys.executable, "-c", STANDALONE_SCRIPT, graph_path], cwd=tmp_path, check=True)
    expected = reconstruct_counts(counts[1:2], model)
    assert compute_relative_error(np.load(tmp_path / "image.npy"), expected) < TOLERANCE
    assert em.__path__[0].encode() not in graph_path.read_bytes()


def test_clean_scans_equal_reconstruct_in_any_batch_shape(graph_path, model, counts):
    reconstructor = em.OnnxReconstructor(graph_path)
    expected = reconstruct_counts(counts, model).reshape(2, 2, 16, 16)
    assert compute_relative_error(reconstructor(counts.reshape(2, 2, -1)), expected) < TOLERANCE
    assert reconstructor(counts[0]).shape == (16, 16)
    assert reconstructor.suspect_count == 0


@pytest.mark.filterwarnings("ignore:.*saturated or missing")
def test_suspect_scans_are_corrected_by_reconstruct(graph_path, model, counts):
    faulty_counts = counts.astype(np.uint16)
    faulty_counts[1, 77] *= 2
    faulty_counts[3, 20] = np.iinfo(np.uint16).max
    reconstructor = em.OnnxReconstructor(graph_path)
    actual = reconstructor(faulty_counts)
    assert compute_relative_error(actual, reconstruct_counts(faulty_counts, model)) < 10 * TOLERANCE
    assert reconstructor.suspect_count == 2


def test_the_command_exports_a_matrix_and_keeps_an_existing_file(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    masks = np.random.default_rng(0).integers(2, size=(100, 12, 12)).astype(np.float32)
    np.save("masks.npy", masks)
    arguments = ["export", "--patterns", "masks.npy", "--model", "linear", "-o", "model.onnx"]
    assert main(arguments) == 0
    assert main(arguments) == 1
    assert "exists" in capsys.readouterr().err

    reconstructor = em.OnnxReconstructor("model.onnx")
    image = em.samples.photographs(1, 12)
    scan = em.simulate(image, reconstructor.patterns, 1000, seed=0, layout=reconstructor.layout)
    expected = em.reconstruct(scan, "linear").image
    assert compute_relative_error(reconstructor(scan.counts), expected) < 10 * TOLERANCE
    assert reconstructor.suspect_count == 0


def test_invalid_input_raises_an_error_that_names_it(graph_path, tmp_path):
    with pytest.raises(ValueError, match=r"shape \(255,\); expected \(\.\.\., 256\)"):
        em.OnnxReconstructor(graph_path)(np.ones(255))
    (tmp_path / "truncated.onnx").write_bytes(graph_path.read_bytes()[:1000])
    with pytest.raises(ValueError, match=r"truncated\.onnx is not an ONNX graph"):
        em.OnnxReconstructor(tmp_path / "truncated.onnx")
    graph = onnx.load(graph_path)
    del graph.metadata_props[:]
    onnx.save(graph, tmp_path / "foreign.onnx")
    with pytest.raises(ValueError, match="expected a graph from export_onnx"):
        em.OnnxReconstructor(tmp_path / "foreign.onnx")
