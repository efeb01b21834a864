import struct

import numpy as np
import pytest
import scipy.io
import tifffile
import torch

import spyrit_deepem as em

MASKS = np.random.default_rng(0).integers(0, 2, (30, 8, 8), dtype=np.uint8)
IMAGE = np.random.default_rng(1).random((8, 8))
READINGS = (MASKS * IMAGE).sum((1, 2))


def read_with_patterns(directory, readings, patterns, **options):
    np.save(directory / "readings.npy", readings)
    return em.read(directory / "readings.npy", patterns=patterns, **options)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("masks.npy", lambda path: np.save(path, MASKS.astype(bool))),
        ("masks.npy", lambda path: np.save(path, MASKS.reshape(30, 64))),
        ("masks.npz", lambda path: np.savez(path, anything=MASKS.astype(float))),
        ("masks.mat", lambda path: scipy.io.savemat(path, {"P": np.moveaxis(MASKS, 0, -1)})),
        ("masks.mat", lambda path: scipy.io.savemat(path, {"P": MASKS})),
        ("masks.tif", lambda path: tifffile.imwrite(path, 255 * MASKS)),
    ],
)
def test_stack_in_every_format_reproduces_the_readings(tmp_path, name, write):
    write(tmp_path / name)
    scan = read_with_patterns(tmp_path, READINGS, tmp_path / name)
    assert scan.layout == "single"
    assert np.allclose(scan.patterns.measure(torch.from_numpy(IMAGE)), scan.counts)


def test_archive_may_contain_its_own_patterns(tmp_path):
    np.savez(tmp_path / "scan.npz", patterns=MASKS, readings=READINGS)
    scan = em.read(tmp_path / "scan.npz")
    assert scan.patterns == em.MatrixPatterns(MASKS.reshape(30, 64), (8, 8))


def test_enlarged_frames_are_reduced_to_the_specified_size(tmp_path):
    frames = np.pad(255 * MASKS.repeat(3, 1).repeat(3, 2), ((0, 0), (1, 1), (8, 8)))
    scan = read_with_patterns(tmp_path, READINGS, frames, size=8)
    assert np.allclose(scan.patterns.measure(torch.from_numpy(IMAGE)), READINGS)
    with pytest.raises(ValueError, match="not a centred enlargement"):
        read_with_patterns(tmp_path, READINGS, np.roll(frames, 2, 2), size=8)


def test_binary_masks_are_paired_with_their_complements_only_on_request(tmp_path):
    pairs = np.stack([READINGS, IMAGE.sum() - READINGS], 1).ravel()
    scan = read_with_patterns(tmp_path, pairs, MASKS, layout="pairs")
    assert np.allclose(scan.patterns.split(torch.from_numpy(IMAGE)), pairs)
    with pytest.raises(ValueError, match="--layout"):
        read_with_patterns(tmp_path, pairs, MASKS)


@pytest.mark.parametrize(
    ("patterns", "options", "message"),
    [
        (MASKS[:29], {}, "exceed the M=29"),
        (MASKS, {"count": 31}, "M=31"),
        (MASKS, {"order": "raster"}, "--order"),
        (MASKS / 2, {"layout": "pairs"}, "grey levels"),
        (np.ones((30, 7)), {}, r"\(30, 7\)"),
    ],
)
def test_unsuitable_stack_raises_with_the_cause(tmp_path, patterns, options, message):
    with pytest.raises(ValueError, match=message):
        read_with_patterns(tmp_path, READINGS, patterns, **options)


def pack_element(data_type, content):
    return struct.pack("<II", data_type, len(content)) + content + bytes(-len(content) % 8)


def pack_matlab_object():
    """Return the MAT-file element of a class instance, which has the opaque class 17."""
    flags = [pack_element(6, struct.pack("<II", class_id, 0)) for class_id in (17, 13)]
    shape = pack_element(5, struct.pack("<ii", 1, 1))
    handle = flags[1] + shape + pack_element(1, b"") + pack_element(6, bytes(4))
    names = b"".join(pack_element(1, name) for name in (b"camera", b"MCOS", b"videoinput"))
    return pack_element(14, flags[0] + names + pack_element(14, handle))


def test_workspace_gives_the_variables_that_fit(tmp_path):
    path = tmp_path / "scan.mat"
    workspace = {"A": MASKS, "y": READINGS, "t": np.arange(30.0), "x": IMAGE, "n": 8, "note": "mug"}
    scipy.io.savemat(path, workspace)
    path.write_bytes(path.read_bytes() + pack_matlab_object())
    assert np.array_equal(em.read(path, patterns=path).counts, READINGS)


@pytest.mark.parametrize("suffix", ["mat", "npz"])
def test_variables_that_fit_equally_are_listed_and_selectable(tmp_path, suffix):
    path = tmp_path / f"scan.{suffix}"
    workspace = {"Phi": MASKS, "Psi": 1 - MASKS, "y": READINGS, "Y": 2 * READINGS}
    scipy.io.savemat(path, workspace) if suffix == "mat" else np.savez(path, **workspace)
    with pytest.raises(ValueError, match=r"--patterns-variable.*phi \(30, 8, 8\), psi"):
        em.read(path, patterns=path)
    with pytest.raises(ValueError, match=r"--variable.* y \(.*Y \("):
        em.read(path, patterns_variable="Phi")
    scan = em.read(path, patterns_variable="Phi", variable="Y")
    assert np.allclose(2 * scan.patterns.measure(torch.from_numpy(IMAGE)), scan.counts)


@pytest.mark.parametrize(("platform", "order"), [(b"posix", "C"), (b"PCWIN", "F")])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_flattened_masks_follow_the_convention_of_their_writer(
    tmp_path, platform, order, is_transposed
):
    path = tmp_path / "masks.mat"
    matrix = np.array([mask.ravel(order) for mask in MASKS])
    scipy.io.savemat(path, {"Phi": matrix.T if is_transposed else matrix})
    header = b"MATLAB 5.0 MAT-file, Platform: " + platform
    path.write_bytes(header.ljust(116) + path.read_bytes()[116:])
    scan = read_with_patterns(tmp_path, READINGS, path)
    assert np.array_equal(scan.patterns.build_pattern_images(), MASKS)


def test_fewer_readings_than_masks_are_a_partial_scan(tmp_path):
    with pytest.warns(UserWarning, match="25 of the 30 readings"):
        scan = read_with_patterns(tmp_path, READINGS[:25], MASKS)
    assert np.array_equal(scan.patterns.build_pattern_images(), MASKS[:25])
