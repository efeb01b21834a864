import numpy as np
import pytest
from instruments import (
    ALPHA,
    CUBE,
    DETECTOR,
    PATTERNS,
    WAVELENGTHS,
    list_pattern_ids,
    simulate_spectra,
    write_spas,
)
from oracles import compute_cube_psnr

import spyrit_deepem as em

SPECTRA = simulate_spectra()
PATTERN_IDS = list_pattern_ids(PATTERNS.indices)
ONE_BASED_IDS = [value + 1 for value in PATTERN_IDS]


@pytest.mark.parametrize("name", ["", "obj", "obj_metadata.json", "obj_spectraldata.npz"])
def test_scan_is_found_by_directory_file_or_prefix(tmp_path, name):
    scan = em.read(write_spas(tmp_path, SPECTRA) / name)
    assert np.array_equal(scan.counts, SPECTRA.T)
    assert np.array_equal(scan.wavelengths, WAVELENGTHS)
    assert scan.upside_down


@pytest.mark.parametrize(
    "variant",
    [
        {"is_old": True},
        {"patterns": str(ONE_BASED_IDS)},
        {"patterns": str(ONE_BASED_IDS), "prefix": "Hadamard_16x16"},
        {"prefix": "Hadamard_16x16"},
        {"prefix": "hadam2d_cat_512_16x16"},
        {"prefix": "hadam2d_skew_512_16x16"},
        {"prefix": "Walsh_inv_16x16"},
        {"pattern_amount": 138},
    ],
)
def test_metadata_variants_give_the_same_scan(tmp_path, variant):
    scan = em.read(write_spas(tmp_path, SPECTRA, **variant))
    assert scan.patterns == PATTERNS
    assert np.array_equal(scan.counts, SPECTRA.T)


def test_inverted_patterns_are_restored_to_positive_first(tmp_path):
    swapped_spectra = SPECTRA[np.arange(len(SPECTRA)) ^ 1]
    scan = em.read(write_spas(tmp_path, swapped_spectra, prefix="Walsh_inv_16x16"))
    assert np.array_equal(scan.counts, SPECTRA.T)


@pytest.mark.parametrize("count", [64, 256])
@pytest.mark.parametrize("numbering", ["raster", "sylvester"])
def test_prefix_hadamard_is_decoded_in_either_numbering(tmp_path, count, numbering):
    patterns = em.HadamardPatterns(16, count)
    numbers = em.HadamardPatterns(16, order=numbering).indices.argsort()[patterns.indices]
    write_spas(
        tmp_path,
        simulate_spectra(patterns),
        prefix="Hadamard_16x16",
        patterns=str(list_pattern_ids(numbers)),
        pattern_amount=2 * count,
        acquired_spectra=2 * count,
    )
    assert em.read(tmp_path).patterns == patterns


def test_channels_without_wavelengths_are_numbered(tmp_path):
    scan = em.read(write_spas(tmp_path, SPECTRA, is_old=True, wavelengths=None))
    assert scan.wavelengths.tolist() == [0, 1, 2, 3, 4]
    assert scan.wavelength_unit == "channel"


@pytest.mark.parametrize("pattern_ids", [PATTERN_IDS, ONE_BASED_IDS])
@pytest.mark.parametrize("row_count", [32, 51])
def test_compressed_scan_keeps_its_complete_pairs(tmp_path, pattern_ids, row_count):
    write_spas(
        tmp_path,
        SPECTRA[:row_count],
        patterns=str(pattern_ids[:row_count]),
        pattern_amount=row_count,
        acquired_spectra=row_count,
    )
    scan = em.read(tmp_path)
    assert scan.patterns == em.HadamardPatterns(16, row_count // 2)
    assert np.array_equal(scan.counts, SPECTRA[: row_count // 2 * 2].T)


def test_compression_selects_a_prefix_of_a_complete_order(tmp_path):
    all_ids = str(list(range(512)))
    write_spas(tmp_path, SPECTRA, patterns=all_ids, pattern_amount=512, pattern_compression=0.25)
    assert em.read(tmp_path).patterns == em.HadamardPatterns(16, 64, "raster")


@pytest.mark.parametrize("zero_row_count", [0, 87])
def test_interrupted_scan_keeps_its_complete_pairs(tmp_path, zero_row_count):
    spectra = np.concatenate([SPECTRA[:41], np.zeros((zero_row_count, 5))])
    with pytest.warns(UserWarning, match="20 of 64 pairs"):
        scan = em.read(write_spas(tmp_path, spectra, acquired_spectra=41))
    assert np.array_equal(scan.counts, SPECTRA[:40].T)


@pytest.mark.filterwarnings("ignore:210 of 960 pairs have a saturated or missing reading")
@pytest.mark.parametrize("row_count", [384, 300])
def test_repeats_reduce_the_error_even_if_the_last_is_incomplete(tmp_path, row_count):
    spectra = simulate_spectra(repeats=3)
    spectra[row_count:] = 0
    single_scan = em.read(write_spas(tmp_path, SPECTRA))
    repeated_scan = em.read(write_spas(tmp_path, spectra))
    single_result = em.reconstruct(single_scan, "linear")
    repeated_result = em.reconstruct(repeated_scan, "linear")
    assert len(repeated_result.scan.passes) == 3
    assert np.isnan(repeated_result.scan.passes[2]).sum() == 5 * (384 - row_count)
    counts_per_unit = ALPHA * DETECTOR.gain
    repeated_psnr = compute_cube_psnr(repeated_result.image / counts_per_unit, CUBE)
    single_psnr = compute_cube_psnr(single_result.image / counts_per_unit, CUBE)
    assert repeated_psnr > single_psnr


def test_repeats_become_frames_on_request(tmp_path):
    spectra = simulate_spectra(repeats=3)
    scan = em.read(write_spas(tmp_path, spectra), frames=True)
    assert scan.is_video
    assert scan.upside_down
    assert np.array_equal(scan.counts, spectra.reshape(3, 128, 5).swapaxes(1, 2))


def test_saturated_reading_is_missing(tmp_path):
    spectra = SPECTRA.copy()
    spectra[6, 2] = 65535
    scan = em.read(write_spas(tmp_path, spectra))
    is_missing = np.isnan(scan.counts)
    assert np.argwhere(is_missing).tolist() == [[2, 6]]


@pytest.mark.parametrize(
    ("spectra", "overrides", "message"),
    [
        (SPECTRA, {"prefix": "Raster_16x16"}, "pattern_prefix 'Raster"),
        (SPECTRA, {"prefix": "hadam1d"}, "pattern_prefix 'hadam1d"),
        (SPECTRA, {"prefix": "smatrix_cat_255"}, "pattern_prefix 'smatrix"),
        (SPECTRA, {"prefix": "hadam2d_scrambled_512"}, "pattern_prefix 'hadam2d_scrambled"),
        (SPECTRA, {"mask_index": "[3, 4]"}, "mask_index is not empty"),
        (SPECTRA, {"patterns": str(list(range(0, 256, 2)))}, "not a split"),
        (SPECTRA, {"patterns": "[0, 1, ..., 7]"}, "'patterns'"),
        (SPECTRA, {"pattern_dimension_x": 8}, "8×16"),
        (SPECTRA[:, :4], {}, "5 wavelengths for 4 channels"),
        (SPECTRA[:100], {}, r"128 spectra.*\(100, 5\)"),
        (simulate_spectra(em.HadamardPatterns(16)), {}, "do not match"),
    ],
)
def test_unsupported_scan_raises_with_the_cause(tmp_path, spectra, overrides, message):
    with pytest.raises(ValueError, match=message):
        em.read(write_spas(tmp_path, spectra, **overrides))


def test_light_sheet_directory_is_rejected_by_name(tmp_path):
    (tmp_path / "metadata.json").write_text("[]")
    (tmp_path / "raw_data").mkdir()
    with pytest.raises(ValueError, match=r"light-sheet scans .* are not supported"):
        em.read(tmp_path)


def test_missing_file_is_named(tmp_path):
    (write_spas(tmp_path, SPECTRA) / "obj_metadata.json").unlink()
    with pytest.raises(ValueError, match=r"obj_metadata\.json is missing"):
        em.read(tmp_path)


@pytest.mark.parametrize(("period", "frame_count"), [(16, 1), (16, 2), (8, 1), (12, 3)])
def test_camera_frames_are_removed_from_later_repeats(tmp_path, period, frame_count):
    passes = np.split(simulate_spectra(repeats=3), 3)
    positions = np.arange(0, 128, period - frame_count).repeat(frame_count)
    positions = np.r_[positions, [128] * (len(positions) % 2)].astype(int)
    later_passes = [np.insert(spectra, positions, 700, 0) for spectra in passes[1:]]
    spectra = np.concatenate([passes[0], *later_passes])
    scan = em.read(write_spas(tmp_path, spectra, pattern_amount=len(later_passes[0])))
    assert np.array_equal(scan.passes, np.swapaxes(passes, 1, 2))
