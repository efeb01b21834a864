"""Simulated readings, and writers that store them as the instruments' software does."""

import base64
import json

import numpy as np
import scipy.io
import scipy.signal

import spyrit_deepem as em

SIDE = 16
PATTERNS = em.HadamardPatterns(SIDE, 64)
CUBE, WAVELENGTHS = (values.numpy() for values in em.scenes.spectral_cube(5, SIDE))
ALPHA = 50
DETECTOR = em.Detector(gain=0.8, dark=700, read_std=5)
ONEPIX_HADAMARD_LABELS = [
    f"H{half}({row},{column})"
    for row in range(SIDE)
    for column in range(SIDE)
    for half in ("pos", "neg")
]


def simulate_spectra(patterns=PATTERNS, repeats=1):
    """Return integer-valued spectra of CUBE, with one row per displayed pattern."""
    scan = em.simulate(CUBE, patterns, ALPHA, detector=DETECTOR, repeats=repeats)
    return np.concatenate([counts.T for counts in scan.passes]).round().astype(float)


def list_pattern_ids(indices):
    return [2 * int(index) + half for index in indices for half in (0, 1)]


def write_spas(directory, spectra, *, is_old=False, prefix="Walsh_16x16", **overrides):
    """Write a scan of PATTERNS; an override of None removes a metadata field."""
    pattern_ids = list_pattern_ids(PATTERNS.indices)
    typed_ids = ", ".join(f"np.int32({value})" for value in pattern_ids)
    parameters = {
        "class_description": "Acquisition parameters",
        "pattern_dimension_x": SIDE,
        "pattern_dimension_y": SIDE,
        "pattern_amount": len(pattern_ids),
        "acquired_spectra": len(pattern_ids),
        "patterns": str(pattern_ids) if is_old else f"[{typed_ids}]",
        "wavelengths": str(WAVELENGTHS.tolist()),
    }
    sections = [
        {"class_description": "Metadata", "pattern_prefix": prefix},
        {"class_description": "DMD parameters", "patterns": len(pattern_ids)},
    ]
    if not is_old:
        parameters |= {"mask_index": "]", "x_mask_coord": "[3.0, 9.0]", "zoom": 1}
        sections.append({"class_description": "IDS camera configuration"})
    parameters |= overrides
    sections.append({key: value for key, value in parameters.items() if value is not None})
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "obj_metadata.json").write_text(json.dumps(sections))
    array_name = "arr_0" if is_old else "spectral_data"
    np.savez(directory / "obj_spectraldata.npz", **{array_name: spectra})
    np.savez(directory / "obj_had_reco.npz", np.zeros(3))
    return directory


def write_spihim(directory, positive, negative):
    """Write two (h, w, L) arrays in the MATLAB format of 2020."""
    spectrometer = {"wavelength": WAVELENGTHS[None], "integration_time": 4}
    for half, values in (("pos", positive), ("neg", negative)):
        variables = {f"F_WT_lambda_{half}": values, "spec": spectrometer}
        scipy.io.savemat(directory / f"star_1.5_100_{half}_data.mat", variables)
    return directory


def _encode_onepix_array(array, use_base64):
    fields = {"__type__": "ndarray", "dtype": str(array.dtype), "shape": array.shape}
    if not use_base64:
        return fields | {"data": array.tolist()}
    return fields | {"encoding": "base64", "data": base64.b64encode(array.tobytes()).decode()}


def write_onepix(directory, spectra, method, labels=ONEPIX_HADAMARD_LABELS, version="current"):
    """Write a scan as version "old", "current", "json" or "base64"."""
    date = "01_02_2027_12-00-00"
    spectra = np.ascontiguousarray(spectra, "<f4")
    if version in ("json", "base64"):
        document = {
            "imaging_method_name": method,
            "spectra": _encode_onepix_array(spectra, version == "base64"),
            "wavelengths": WAVELENGTHS.tolist(),
            "patterns_order": labels,
        }
        (directory / f"acquisition_results_{date}.json").write_text(json.dumps(document))
        return directory
    np.save(directory / f"spectra_{date}.npy", spectra)
    np.save(directory / f"wavelengths_{date}.npy", WAVELENGTHS)
    if version == "old":
        np.save(directory / f"pattern_order_{date}.npy", labels)
        parameters_path = directory / f"Acquisition_parameters_{date}.txt"
        parameters_path.write_text(f"Acquisition method : {method}\n")
    else:
        np.save(directory / f"patterns_order_{date}.npy", labels)
        parameters_path = directory / f"raw_acquisition_parameters_{date}.txt"
        parameters_path.write_text(f"Imaging method: {method}\n")
    return directory


def simulate_trace(readings, period, start=0.0, time_constant=0.0, duty=1.0, noise=0.0, tail=0):
    """Sample a first-order detector; the light is off before `start` and in the last `tail`."""
    oversampling = 16
    sample_count = round(start + len(readings) * period + tail)
    times = ((np.arange(sample_count * oversampling) + 0.5) / oversampling - start) / period
    is_lit = (times >= 0) & (times < len(readings)) & (times % 1 < duty)
    light = is_lit * readings[times.astype(int).clip(0, len(readings) - 1)]
    decay = np.exp(-1 / (oversampling * time_constant)) if time_constant else 0
    samples = scipy.signal.lfilter([1 - decay], [1, -decay], light)[
        oversampling // 2 :: oversampling
    ]
    return samples + np.random.default_rng(0).normal(0, noise, sample_count)
