import json

import numpy as np
import pytest
import scipy.linalg
import torch
from instruments import CUBE, WAVELENGTHS, write_onepix
from oracles import build_walsh_matrix

import spyrit_deepem as em

VERSIONS = ["current", "old", "json", "base64"]
ODD_CUBE = CUBE[:, :7, :7].astype(float)


def measure_parts(matrix, cube):
    parts = np.stack([matrix, -matrix], 1).clip(0).reshape(-1, matrix.shape[1])
    return 10 + parts @ cube.reshape(len(cube), -1).T


def simulate_fourier_split():
    rows, columns = np.mgrid[:7, :7]
    labels = []
    matrix = []
    for column_frequency in range(4):
        for row_frequency in range(-3, 4):
            angles = 2 * np.pi * (row_frequency * rows + column_frequency * columns).ravel() / 7
            matrix += [np.cos(angles), np.sin(angles)]
            position = f"({row_frequency + 3},{column_frequency})"
            labels += [part + position for part in ("posr", "negr", "posim", "negim")]
    return measure_parts(np.array(matrix), ODD_CUBE), labels


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize(
    ("method", "matrix"),
    [
        ("HadamardWalshSplit", np.kron(build_walsh_matrix(16), build_walsh_matrix(16))),
        ("hadamardsplit", scipy.linalg.hadamard(256)),
    ],
)
def test_hadamard_scan_inverts_to_the_cube(tmp_path, version, method, matrix):
    scan = em.read(write_onepix(tmp_path, measure_parts(matrix, CUBE), method, version=version))
    counts = scan.stack_passes()[0]
    image = scan.patterns.pseudo_inverse(counts[:, 0::2] - counts[:, 1::2])
    assert np.allclose(image, CUBE, atol=1e-4)
    assert np.array_equal(scan.wavelengths, WAVELENGTHS)


@pytest.mark.parametrize("version", VERSIONS)
def test_fourier_scan_gives_the_measurements_of_the_cube(tmp_path, version):
    spectra, labels = simulate_fourier_split()
    scan = em.read(write_onepix(tmp_path, spectra, "FourierSplit", labels, version))
    assert scan.layout == "differences"
    assert np.allclose(scan.counts, scan.patterns.measure(torch.from_numpy(ODD_CUBE)), atol=1e-4)


def test_interrupted_fourier_scan_keeps_complete_frequencies_without_saturated_values(tmp_path):
    spectra, labels = simulate_fourier_split()
    spectra[16, 1] = 65535
    with pytest.warns(UserWarning, match="10 of 28 frequencies"):
        scan = em.read(write_onepix(tmp_path, spectra[:43], "FourierSplit", labels))
    assert np.argwhere(np.isnan(scan.counts)).tolist() == [[1, 8]]


@pytest.mark.parametrize(
    ("method", "message"), [("Addressing", "'Addressing'"), ("FourierSplit", r"'Hpos\(0,0\)'")]
)
def test_unsupported_scan_raises_with_the_cause(tmp_path, method, message):
    with pytest.raises(ValueError, match=message):
        em.read(write_onepix(tmp_path, np.ones((512, 5)), method))


def test_directory_with_two_scans_lists_them(tmp_path):
    for version in ("current", "json"):
        write_onepix(tmp_path, np.ones((512, 5)), "HadamardSplit", version=version)
    with pytest.raises(ValueError, match="found 2 scans"):
        em.read(tmp_path)


@pytest.mark.parametrize("version", ["current", "json"])
def test_saturated_white_pattern_in_counts_per_millisecond_keeps_the_flux(tmp_path, version):
    spectra, labels = simulate_fourier_split()
    scale = 30_000 / spectra.max()
    write_onepix(tmp_path, (scale * spectra).clip(max=65535 / 3), "FourierSplit", labels, version)
    scan = em.read(tmp_path)
    flux = scan.counts[:, scan.patterns.dc_index] / scale
    assert np.allclose(flux, ODD_CUBE.sum((1, 2)), rtol=0.02)


@pytest.mark.parametrize(
    "fields",
    [
        {"metadata": {"hardware": {"effective_integration_time_ms": 7}}},
        {"integration_times_ms": [7] + [1] * 511},
    ],
)
def test_saturation_level_follows_the_recorded_integration_time(tmp_path, fields):
    spectra = np.full((512, 5), 5000.0)
    spectra[0, 2] = 65535 / 7
    path = next(write_onepix(tmp_path, spectra, "HadamardSplit", version="json").iterdir())
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))
    assert np.argwhere(np.isnan(em.read(path).counts)).tolist() == [[2, 0]]


def test_fourier_shift_gives_the_measurements_of_the_cube(tmp_path):
    rows, columns = np.mgrid[:15, :15]
    cube = CUBE[:, :15, :15].astype(float)
    frequencies = [(row, column) for column in range(8) for row in range(-7, 8)]
    angles = np.array([2 * np.pi * (u * rows + v * columns) / 15 for u, v in frequencies])
    masks = (1 + np.stack([np.cos(angles), np.sin(angles)], 1).reshape(-1, 15, 15)) / 2
    labels = [f"{part}({u + 7},{v})" for u, v in frequencies for part in ("preal", "pim")]
    spectra = 10 + np.einsum("phw,lhw->pl", masks, cube)
    scan = em.read(write_onepix(tmp_path, spectra, "FourierShift", labels))
    expected = scan.patterns.measure(torch.from_numpy(cube)).numpy()
    assert np.abs(scan.counts - expected).max() < 0.005 * expected.max()


@pytest.mark.parametrize("order", ["raster", "sylvester"])
def test_bare_spectra_and_order_are_read_in_either_numbering(tmp_path, order):
    patterns = em.HadamardPatterns(16, order=order)
    write_onepix(tmp_path, em.simulate(CUBE, patterns, 100).counts.T, "unrecorded")
    for path in [*tmp_path.glob("wavelengths*"), *tmp_path.glob("*.txt")]:
        path.unlink()
    scan = em.read(tmp_path)
    assert scan.patterns == patterns
    assert scan.wavelength_unit == "channel"
