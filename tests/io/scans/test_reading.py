import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from instruments import (
    CUBE,
    PATTERNS,
    WAVELENGTHS,
    simulate_spectra,
    write_onepix,
    write_spas,
    write_spihim,
)

import spyrit_deepem as em

SPECTRA = simulate_spectra()
PATTERN_OPTIONS = {"size": 16, "order": "variance"}
MATRIX = em.MatrixPatterns(np.random.default_rng(0).random((20, 256)), (16, 16))
LINES = em.LinePatterns(em.HadamardPatterns((1, 16), 8), 16)


@pytest.mark.parametrize(
    ("patterns", "options"),
    [
        (PATTERNS, {"wavelengths": WAVELENGTHS[:3], "repeats": 2}),
        (PATTERNS, {"layout": "blocks", "rgb": True}),
        (em.FourierPatterns(16, 20, 3), {"frames": True}),
        (em.FourierPatterns(16, 20), {"layout": "differences"}),
        (MATRIX, {"layout": "single"}),
        (LINES, {"layout": "single"}),
    ],
)
def test_saved_scan_keeps_its_counts_and_metadata(tmp_path, patterns, options):
    expected = em.simulate(CUBE[:3], patterns, **options)
    expected.detector = em.Detector(0.8, np.arange(3), 5)
    em.save_scan(expected, tmp_path / "scan.npz")
    actual = em.read(tmp_path / "scan.npz")
    assert np.array_equal(actual.passes, expected.passes)
    assert np.array_equal(actual.wavelengths, expected.wavelengths)
    assert np.array_equal(actual.detector.dark, [0, 1, 2])
    for name in ("patterns", "layout", "is_video", "is_rgb", "wavelength_unit"):
        assert getattr(actual, name) == getattr(expected, name)


def test_saved_detector_keeps_the_axis_that_it_varies_along(tmp_path):
    scan = em.simulate(np.ones((3, 3, 16, 16)), PATTERNS, frames=True, rgb=True)
    scan.detector = em.Detector(dark=[[0], [1], [2]])
    em.save_scan(scan, tmp_path / "scan.npz")
    assert em.read(tmp_path / "scan.npz").detector.dark.tolist() == [[0], [1], [2]]


@pytest.mark.parametrize(
    "options",
    [{"order": "raster"}, {"size": 32}, {"count": 10}, {"layout": "single"}, {"patterns": MATRIX}],
)
def test_options_that_contradict_a_recorded_scan_raise(tmp_path, options):
    write_spas(tmp_path, SPECTRA)
    assert em.read(tmp_path, count=64, layout="pairs", **PATTERN_OPTIONS).patterns == PATTERNS
    with pytest.raises(ValueError, match="the file records"):
        em.read(tmp_path, **options)


def test_calibration_file_sets_the_detector(tmp_path):
    path = tmp_path / "detector.npz"
    np.savez(path, k=np.full(5, 80), mu=np.full(5, 700), sigma=np.ones(5))
    scan = em.read(write_spas(tmp_path, SPECTRA), calibration=path)
    assert np.array_equal(scan.detector.gain, np.full(5, 80))
    with pytest.raises(ValueError, match=r"\(4,\)"):
        em.read(tmp_path, calibration=em.Detector(np.ones(4)))


def test_newer_scan_version_raises(tmp_path):
    np.savez(tmp_path / "scan.npz", scan_version=99)
    with pytest.raises(ValueError, match=r"version 99.*Upgrade"):
        em.read(tmp_path / "scan.npz")


def test_pickle_is_not_loaded(tmp_path):
    np.save(tmp_path / "scan.npy", np.array([{}], object))
    with pytest.raises(ValueError, match="allow_pickle=False"):
        em.read(tmp_path / "scan.npy", **PATTERN_OPTIONS)


@pytest.mark.parametrize(
    ("shape", "message"), [((10**7, 10**7), "exceeds the limit"), ((10**9,), "truncated data")]
)
def test_oversized_header_raises_before_allocation(tmp_path, shape, message):
    header = io.BytesIO()
    fields = {"descr": "<f8", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(header, fields)
    (tmp_path / "scan.npy").write_bytes(header.getvalue())
    with pytest.raises(ValueError, match=message):
        em.read(tmp_path / "scan.npy", **PATTERN_OPTIONS)


def write_table(directory):
    rows = np.c_[np.arange(64) / 8, SPECTRA[:, 1].reshape(-1, 2)]
    np.savetxt(directory / "scan.csv", rows, "%g", ",", header="time,pos,neg", comments="")


def write_spihim_ones(directory):
    write_spihim(directory, np.ones((4, 4, 5)), np.ones((4, 4, 5)))


def write_onepix_json(directory):
    write_onepix(directory, SPECTRA[:8], "HadamardSplit", ["Hpos(0,0)", "Hneg(0,0)"], "base64")


@pytest.mark.filterwarnings("ignore:the scan was interrupted")
@pytest.mark.parametrize(
    ("write_scan", "file_pattern"),
    [
        (lambda directory: write_spas(directory, SPECTRA), "*metadata.json"),
        (lambda directory: write_spas(directory, SPECTRA), "*spectraldata.npz"),
        (lambda directory: write_onepix(directory, SPECTRA, "HadamardSplit"), "patterns_order*"),
        (write_onepix_json, "*.json"),
        (write_spihim_ones, "*pos_data.mat"),
        (write_table, "scan.csv"),
        (lambda directory: np.save(directory / "scan.npy", SPECTRA[:, 0]), "scan.npy"),
    ],
)
@given(
    offset_fraction=st.floats(0, 1),
    removed_count=st.sampled_from([0, 1, 9, 10**6]),
    inserted_bytes=st.binary(max_size=4)
    | st.sampled_from([b"-", b"99999999999", b"e400", b",", b'"']),
)
def test_corrupted_file_is_read_or_raises_value_error(
    tmp_path_factory, write_scan, file_pattern, offset_fraction, removed_count, inserted_bytes
):
    directory = tmp_path_factory.mktemp("corrupted")
    write_scan(directory)
    corrupted_path = next(directory.glob(file_pattern))
    content = corrupted_path.read_bytes()
    start = int(offset_fraction * len(content))
    corrupted_path.write_bytes(content[:start] + inserted_bytes + content[start + removed_count :])
    options = PATTERN_OPTIONS if corrupted_path.stem == "scan" else {}
    error_message = None
    try:
        scan = em.read(corrupted_path, **options)
    except ValueError as error:
        error_message = str(error)
    if error_message is None:
        assert scan.counts.shape[-1] == 2 * scan.patterns.count
    else:
        assert corrupted_path.name in error_message


def test_directory_error_names_a_readable_file(tmp_path):
    (tmp_path / "notes.pdf").touch()
    (tmp_path / "scan.NPZ").touch()
    with pytest.raises(ValueError, match=r"such as .*scan\.NPZ"):
        em.read(tmp_path)


def test_directory_error_lists_the_extensions_if_no_file_is_readable(tmp_path):
    (tmp_path / "notes.pdf").touch()
    with pytest.raises(ValueError, match=r"no file with one of the extensions .*\.csv"):
        em.read(tmp_path)
