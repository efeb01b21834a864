import h5py
import numpy as np
import pytest
import scipy.io
import scipy.linalg
from hypothesis import given
from hypothesis import strategies as st
from instruments import CUBE, PATTERNS, WAVELENGTHS, simulate_spectra
from oracles import build_walsh_matrix

import spyrit_deepem as em

SPECTRA = simulate_spectra()
COUNTS = SPECTRA[:, 1]
PATTERN_OPTIONS = {"size": 16, "order": "variance"}


def write_matlab_73(path, array):
    with h5py.File(path, "w", userblock_size=512) as file:
        file["data"] = np.atleast_2d(array).T


WRITERS = {
    "npy": lambda path, array: np.save(path, array.astype(">u2")),
    "npz": lambda path, array: np.savez(path, anything=array),
    "mat": lambda path, array: scipy.io.savemat(path, {"y": array}),
    "MAT": write_matlab_73,
    "csv": lambda path, array: np.savetxt(path, array, "%d", ","),
    "txt": np.savetxt,
}


def save_and_read_array(directory, array, **options):
    np.save(directory / "scan.npy", array)
    return em.read(directory / "scan.npy", **(PATTERN_OPTIONS | options))


@pytest.mark.parametrize("suffix", WRITERS)
@pytest.mark.parametrize(
    ("stored_counts", "expected"),
    [
        (COUNTS, COUNTS),
        (COUNTS.reshape(-1, 2), COUNTS),
        (COUNTS.reshape(-1, 2).T, COUNTS),
        (SPECTRA, SPECTRA.T),
        (SPECTRA.T, SPECTRA.T),
        (SPECTRA[:, 1:3], SPECTRA[:, 1:3].T),
        (SPECTRA[:, 1:3].T, SPECTRA[:, 1:3].T),
    ],
)
def test_counts_are_read_in_every_format_and_orientation(tmp_path, suffix, stored_counts, expected):
    path = tmp_path / f"scan.{suffix}"
    WRITERS[suffix](path, stored_counts)
    scan = em.read(path, **PATTERN_OPTIONS)
    assert scan.patterns == PATTERNS
    assert np.array_equal(scan.counts, expected)


def test_order_is_never_guessed(tmp_path):
    with pytest.raises(ValueError, match="specify size and order"):
        save_and_read_array(tmp_path, COUNTS, order=None)


@given(
    seed=st.integers(0, 1000),
    alpha=st.sampled_from([0.05, 1, 10, 1000]),
    order=st.sampled_from(["variance", "zigzag", "raster", "sylvester"]),
    count=st.sampled_from([33, 64, 256]),
    lit_width=st.sampled_from([1, 8, 16]),
)
def test_two_columns_of_any_scene_are_pairs(tmp_path_factory, seed, alpha, order, count, lit_width):
    image = em.scenes.shapes(1, 16, seed)[0]
    image[:, : 16 - lit_width] = 0
    scan = em.simulate(image, em.HadamardPatterns(16, count, order), alpha, seed=seed)
    actual = save_and_read_array(
        tmp_path_factory.mktemp("pairs"), scan.counts.reshape(-1, 2), order=order
    )
    assert np.array_equal(actual.counts, scan.counts)


@given(
    layout=st.sampled_from(["pairs", "blocks", "differences", "single"]),
    patterns=st.sampled_from([PATTERNS, em.FourierPatterns(16, 40), em.FourierPatterns(16, 40, 3)]),
    channel_count=st.sampled_from([1, 2, 3, 5]),
    repeats=st.integers(1, 3),
    is_transposed=st.booleans(),
)
def test_every_layout_round_trips(
    tmp_path_factory, layout, patterns, channel_count, repeats, is_transposed
):
    images = CUBE[:channel_count].squeeze()
    scan = em.simulate(images, patterns, 100, repeats=repeats, layout=layout)
    options = {"count": 64}
    if patterns is not PATTERNS:
        phase_count = patterns.phase_count
        options = {"patterns": "fourier", "order": None, "count": 40, "phase_count": phase_count}
    stored_counts = np.concatenate(scan.passes, -1)
    directory = tmp_path_factory.mktemp("layouts")
    actual = save_and_read_array(
        directory, stored_counts.T if is_transposed else stored_counts, layout=layout, **options
    )
    assert actual.patterns == patterns
    assert actual.layout == scan.layout
    assert np.array_equal(actual.passes, scan.passes)


def test_fourier_phases_may_be_columns(tmp_path):
    patterns = em.FourierPatterns((9, 12), [[2, -1], [0, 0], [1, 5]], 3)
    counts = em.simulate(CUBE[0, :9, :12], patterns).counts
    options = {"size": (9, 12), "order": patterns.frequencies, "phase_count": 3}
    scan = save_and_read_array(tmp_path, counts.reshape(-1, 3), patterns="fourier", **options)
    assert scan.patterns == patterns
    assert np.array_equal(scan.counts, counts)


def test_pairs_whose_sums_depend_on_the_pattern_are_not_channels(tmp_path):
    pairs = np.random.default_rng(0).poisson(320, (256, 2))
    pairs[0] = 1283, 4
    assert np.array_equal(
        save_and_read_array(tmp_path, pairs, order="sylvester").counts, pairs.ravel()
    )


@pytest.mark.parametrize("order", ["raster", "zigzag", "sylvester"])
def test_coefficient_matrix_omits_its_zeros(tmp_path, order):
    basis = scipy.linalg.hadamard(16) if order == "sylvester" else build_walsh_matrix(16)
    image = np.random.default_rng(0).random((16, 16))
    matrix = basis @ image @ basis.T
    matrix[5:] = 0
    matrix[:, 7:] = 0
    scan = save_and_read_array(tmp_path, matrix, order=order, layout="differences")
    assert scan.patterns.count == 35
    scan_with_count = save_and_read_array(
        tmp_path, matrix, order=order, layout="differences", count=35
    )
    assert scan_with_count.patterns == scan.patterns
    patterns = em.HadamardPatterns(16, order=order)
    scan_with_object = em.read(tmp_path / "scan.npy", patterns=patterns, layout="differences")
    assert scan_with_object.patterns == scan.patterns
    assert np.array_equal(scan_with_object.counts, scan.counts)
    actual = scan.patterns.pseudo_inverse(scan.stack_passes()[0])
    assert np.allclose(actual, basis.T @ matrix @ basis / 256)
    with pytest.raises(ValueError, match="--layout differences"):
        save_and_read_array(tmp_path, matrix, order=order)


@pytest.mark.parametrize("layout", ["pairs", "differences", "single"])
@pytest.mark.parametrize("repeats", [2, 4, 8])
def test_repeats_of_a_partial_scan_require_the_count(tmp_path, layout, repeats):
    scan = em.simulate(CUBE[0], PATTERNS, 50, repeats=repeats, layout=layout)
    counts = np.concatenate(scan.passes)
    with pytest.raises(ValueError, match="--count 64"):
        save_and_read_array(tmp_path, counts, layout=layout)
    assert len(save_and_read_array(tmp_path, counts, layout=layout, count=64).passes) == repeats


def test_object_in_the_upper_half_is_not_classified_as_repeats(tmp_path):
    image = CUBE[0].copy()
    image[8:] = 0
    patterns = em.HadamardPatterns(16, order="sylvester")
    counts = em.simulate(image, patterns, 100).counts
    assert save_and_read_array(tmp_path, counts, order="sylvester").patterns == patterns


VIDEO = em.simulate(CUBE, PATTERNS, 50).counts


@pytest.mark.parametrize(
    "stored_counts", [VIDEO, VIDEO.T, VIDEO.ravel(), VIDEO.reshape(-1, 2), VIDEO.reshape(5, -1, 2)]
)
def test_frames_are_neither_averaged_nor_channels(tmp_path, stored_counts):
    scan = save_and_read_array(tmp_path, stored_counts, count=64, frames=True)
    assert scan.is_video
    assert scan.wavelengths is None
    assert np.array_equal(scan.passes, [VIDEO])


@pytest.mark.parametrize("stored_counts", [VIDEO[:3], VIDEO[:3].T, VIDEO[:3].ravel()])
def test_rgb_keeps_its_channel_order(tmp_path, stored_counts):
    scan = save_and_read_array(tmp_path, stored_counts, rgb=True)
    assert scan.is_rgb
    assert np.array_equal(scan.passes, [VIDEO[:3]])


RGB_VIDEO = np.stack([VIDEO[:3], VIDEO[1:4]])


@pytest.mark.parametrize(
    "stored_counts", [RGB_VIDEO, RGB_VIDEO.swapaxes(1, 2), np.concatenate(RGB_VIDEO, 1).T]
)
def test_rgb_video_has_both_axes(tmp_path, stored_counts):
    scan = save_and_read_array(tmp_path, stored_counts, count=64, frames=True, rgb=True)
    assert np.array_equal(scan.passes, [RGB_VIDEO])


def test_wavelengths_come_from_the_archive_or_the_argument(tmp_path):
    np.savez(tmp_path / "scan.npz", counts=SPECTRA, wavelengths=WAVELENGTHS)
    assert np.array_equal(
        em.read(tmp_path / "scan.npz", **PATTERN_OPTIONS).wavelengths, WAVELENGTHS
    )
    np.savetxt(tmp_path / "nm.txt", WAVELENGTHS + 1)
    scan = em.read(tmp_path / "scan.npz", wavelengths=tmp_path / "nm.txt", **PATTERN_OPTIONS)
    assert np.array_equal(scan.wavelengths, WAVELENGTHS + 1)


@pytest.mark.parametrize(
    ("stored_counts", "options", "message"),
    [
        (COUNTS[:-1], {"layout": "blocks"}, r"\(127,\).*--layout"),
        (COUNTS, {"size": 4}, "do not match: there are readings for 4 repeats"),
        (SPECTRA, {"rgb": True}, "3 channels"),
        (np.ones((2, 3, 128)), {}, r"\(2, 3, 128\).*--frames"),
        (COUNTS, {"layout": "zigzag"}, "unknown layout 'zigzag'"),
        (COUNTS, {"patterns": "fourrier", "order": None}, "unknown patterns .* 'fourrier'"),
        (COUNTS, {"patterns": PATTERNS, "order": None, "size": 8}, "size is 8, but patterns"),
        (COUNTS, {"patterns": PATTERNS, "order": None, "count": 9}, "count is 9, but patterns"),
        (COUNTS, {"saturation": 0}, "all counts are at or above saturation=0"),
        (COUNTS, {"phase_count": 3}, "--patterns fourier"),
        (COUNTS, {"patterns": "fourier"}, r"list of \(row, column\) frequencies"),
        (np.random.default_rng(0).random((32, 64)), {}, "may be M=16.* or M=32"),
    ],
)
def test_counts_that_do_not_fit_raise_with_the_cause(tmp_path, stored_counts, options, message):
    with pytest.raises(ValueError, match=message):
        save_and_read_array(tmp_path, stored_counts, **options)


@pytest.mark.filterwarnings("ignore:the scan was interrupted")
@given(
    length=st.integers(20, 384),
    layout=st.sampled_from(["pairs", "differences"]),
    channel_count=st.sampled_from([1, 5]),
    frames=st.booleans(),
)
def test_file_that_ends_anywhere_keeps_what_is_complete(
    tmp_path_factory, length, layout, channel_count, frames
):
    scan = em.simulate(CUBE[:channel_count], PATTERNS, 50, repeats=6, layout=layout)
    rows = np.concatenate(scan.passes, -1).T[:length]
    options = {"wavelengths": WAVELENGTHS[:channel_count], "frames": frames, "layout": layout}
    actual = save_and_read_array(tmp_path_factory.mktemp("growing"), rows, count=64, **options)
    group_size = 2 if layout == "pairs" else 1
    unit = 64 * group_size if frames and length > 64 * group_size else group_size
    expected = rows[: length - length % unit]
    assert actual.patterns == em.HadamardPatterns(16, min(64, length // group_size))
    readings = np.concatenate(actual.counts if frames else actual.passes, -1).T
    assert np.array_equal(readings[: len(expected)], expected)
    assert np.isnan(readings[len(expected) :]).all()


def test_file_that_ends_inside_a_pair_warns(tmp_path):
    with pytest.warns(UserWarning, match="last 1 readings are ignored"):
        scan = save_and_read_array(tmp_path, COUNTS[:-1])
    assert np.array_equal(scan.counts, COUNTS[:-2])


def test_interrupted_blocks_keep_their_positions(tmp_path):
    blocks = COUNTS.reshape(-1, 2).T.ravel()
    with pytest.warns(UserWarning, match="100 of the 128 readings"):
        scan = save_and_read_array(tmp_path, blocks[:100], layout="blocks", count=64)
    assert np.array_equal(scan.counts, np.r_[blocks[:100], np.full(28, np.nan)], equal_nan=True)


def test_raster_scan_has_no_size_limit_and_survives_saving(tmp_path):
    image = em.samples.photograph("camera", 160).numpy()[:, :130]
    options = {"patterns": "raster", "size": image.shape, "order": None}
    em.save_scan(save_and_read_array(tmp_path, image.ravel(), **options), tmp_path / "saved.npz")
    scan = em.read(tmp_path / "saved.npz")
    assert np.array_equal(scan.patterns.adjoint(scan.stack_passes()[0]), image)


def test_raster_scan_may_be_stored_as_its_image(tmp_path):
    scan = save_and_read_array(tmp_path, CUBE[0], patterns="raster", order=None)
    assert np.array_equal(scan.counts, CUBE[0].ravel())
    video = save_and_read_array(tmp_path, CUBE, patterns="raster", order=None, frames=True)
    assert np.array_equal(video.counts, CUBE.reshape(5, -1))
