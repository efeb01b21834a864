"""Simulated scans with faults, and their calibration, shared by the tests of calibration."""

import math
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
import torch
from scipy.signal import lfilter

import spyrit_deepem as em
from spyrit_deepem.calibration.diagnostics import merge_diagnostics
from spyrit_deepem.calibration.pipeline import calibrate
from spyrit_deepem.calibration.readings import CalibrationOptions, Readings
from spyrit_deepem.operators.base import Patterns
from spyrit_deepem.solvers.cache import get_operator_cache

PATTERNS = em.HadamardPatterns(32, 512)
ALPHA = 400
SPECTROMETER = em.Detector(0.766, 739.0, 16.9)
#: The error of 512 measurements with pure photon noise stays below this multiple of its mean.
MAX_ERROR_RATIO = 1.15
TIMES = torch.linspace(0, 1, PATTERNS.reading_count)


@cache
def load_images(count=4):
    return em.samples.photographs(count, 32)


@cache
def load_camera():
    return em.samples.photograph("camera", 32)


def compute_light(patterns=PATTERNS, alpha=ALPHA, image_count=4):
    return alpha * patterns.light(load_images()[:image_count])


def record_counts(light, detector=None):
    return (detector or em.Detector()).record(light, torch.Generator().manual_seed(1))


def run_calibration(counts, patterns=PATTERNS, layout="pairs", detector=None, **options):
    rows = None if detector is None else detector.broadcast_to_rows((len(counts),), counts)
    readings = Readings(counts, layout, rows)
    return calibrate(readings, get_operator_cache(patterns), CalibrationOptions(**options))


def reconstruct_counts(counts, patterns, layout="pairs", **options):
    return em.reconstruct(em.Acquisition(counts, patterns, layout=layout), "linear", **options)


def get_diagnostics(output):
    """Map each kind to its diagnostic for all images of a calibration or a result."""
    return {diagnostic.kind: diagnostic for diagnostic in merge_diagnostics(output.diagnostics)}


def compute_error_ratio(calibration, patterns=PATTERNS, scene=None):
    """Return the largest RMS error of an image's measurements over that of pure photon noise."""
    scene = ALPHA * load_images()[: len(calibration.drift)] if scene is None else scene
    error = calibration.measurements.values - patterns.measure(scene)
    relative_variance = error.square().mean(1) / scene.sum((1, 2))
    return float(relative_variance.max().sqrt())


@dataclass(frozen=True)
class Rig:
    """A noiseless ``(B, *shape)`` scene in photons, and how it is scanned."""

    patterns: Patterns
    scene: torch.Tensor
    layout: str = "pairs"
    repeat_count: int = 1
    is_cube: bool = False

    @cached_property
    def light(self):
        """``(B, T)`` in the order of acquisition. Differences have both halves."""
        layout = "pairs" if self.layout == "differences" else self.layout
        scan = em.simulate(self.scene, self.patterns, math.inf, layout=layout)
        return torch.as_tensor(scan.counts).double().clamp_min(0).repeat(1, self.repeat_count)

    @property
    def times(self):
        return torch.linspace(0, 1, self.light.shape[1]).double()

    @property
    def group_size(self):
        return 1 if self.layout == "single" else len(self.patterns.demodulation)

    def record_counts(self, light=None):
        return record_counts(self.light if light is None else light).double()

    def calibrate_counts(self, counts, **options):
        if self.layout == "differences":
            counts = counts[:, 0::2] - counts[:, 1::2]
        return run_calibration(counts, self.patterns, self.layout, spectral=self.is_cube, **options)

    def compute_errors(self, calibration, fits_gain=False):
        """Return the ``(B, M)`` errors of the values, in units of the clean scan's RMS error."""
        errors = self._subtract_scene(calibration, fits_gain)
        return errors / self.clean_error

    def compute_error_ratio(self, calibration, fits_gain=False):
        """Return the RMS of those errors, over the values that have kept their weight."""
        errors = self.compute_errors(calibration, fits_gain)
        return float(errors[~find_down_weighted(calibration)].square().mean().sqrt())

    @cached_property
    def clean_error(self):
        calibration = self.calibrate_counts(self.record_counts(), corrections=False)
        return self._subtract_scene(calibration, False).square().mean(1, keepdim=True).sqrt()

    def _subtract_scene(self, calibration, fits_gain):
        """Compare the values without the image mean, which has tests of its own."""
        measurements = calibration.measurements
        flat = self.patterns.get_flat_response(measurements.values)
        weights = ~find_down_weighted(calibration)

        def remove_mean(values):
            mean = (values * flat * weights).sum(1) / (flat**2 * weights).sum(1).clamp_min(1e-9)
            return values - mean[:, None] * flat

        actual = remove_mean(measurements.values)
        expected = remove_mean(self.patterns.measure(self.scene.double()))
        if fits_gain:
            gain = (actual * expected * weights).sum(1) / (expected**2 * weights).sum(1)
            actual = actual / gain[:, None]
        return actual - expected


def find_down_weighted(calibration):
    """Return the ``(B, M)`` mask of the values with over five times the ordinary variance."""
    measurements = calibration.measurements
    variance = measurements.variance.expand_as(measurements.values)
    return variance > 5 * variance.quantile(0.25, 1, keepdim=True, interpolation="lower")


def compute_harm_ratio(rig, counts):
    """Return the RMS error with corrections over that without."""
    uncorrected = rig.compute_error_ratio(rig.calibrate_counts(counts, corrections=False))
    return rig.compute_error_ratio(rig.calibrate_counts(counts)) / uncorrected


def _build_cube_scene():
    """Mix two photographs in eight channels of unequal brightness."""
    fractions = torch.linspace(0, 0.5, 8)[:, None, None]
    first, second = load_images()[:2]
    return ALPHA * (0.3 + 2 * fractions) * first.lerp(second, fractions)


@cache
def get_rig(name):
    scene = ALPHA * load_images()[:1]
    if name == "stack":
        masks = torch.randint(2, (400, 256), generator=torch.Generator().manual_seed(0))
        return Rig(em.MatrixPatterns(masks, (16, 16)), 30 * scene[:, ::2, ::2], "single")
    if name == "lines":
        return Rig(em.LinePatterns(em.HadamardPatterns((1, 64)), 8), scene.view(1, 16, 64)[:, :8])
    if name == "repeats":
        return Rig(em.HadamardPatterns(32, 256), scene, repeat_count=2)
    is_cube = name.startswith("cube")
    scene = _build_cube_scene() if is_cube else scene
    name = name.removeprefix("cube").removeprefix("_") or "pairs"
    if name.startswith("fourier"):
        return Rig(em.FourierPatterns(32, 256, int(name[-1])), scene, is_cube=is_cube)
    return Rig(PATTERNS, scene, name, is_cube=is_cube)


def modulate_light(light, frequency, amplitude=0.05):
    """Add flicker; ``frequency``, in cycles per reading, is a number or one for each reading."""
    angles = 2 * math.pi * (frequency * torch.ones(light.shape[1]).double()).cumsum(0)
    return light * (1 + amplitude * angles.sin()).to(light)


def add_lag(counts, fraction, is_recursive):
    """Retain a fraction of the previous light or, if ``is_recursive``, of the previous reading."""
    taps = ([1 - fraction], [1, -fraction]) if is_recursive else ([1 - fraction, fraction], [1])
    return counts[:, :1] + torch.from_numpy(lfilter(*taps, counts - counts[:, :1]))


def delete_readings(counts, index, count):
    """Lose ``count`` readings; the recorder fills the end with a copy of the last ones."""
    return torch.cat([counts[:, :index], counts[:, index + count :], counts[:, -count:]], 1)


def insert_readings(counts, index, count):
    """Insert ``count`` ordinary readings; the recorder has no room for the last ones."""
    return torch.cat([counts[:, :index], counts[:, -count:], counts[:, index:-count]], 1)


def swap_halves(counts, stride=1):
    """Exchange the halves of each ``stride``-th pair."""
    pairs = counts.unflatten(1, (-1, 2)).clone()
    pairs[:, stride - 1 :: stride] = pairs[:, stride - 1 :: stride].flip(2)
    return pairs.flatten(1)


def compute_psnr(image, scene, fits_gain=False):
    image, scene = np.asarray(image, float), np.asarray(scene, float)
    if fits_gain:
        image = image * max(np.sum(image * scene), 0) / np.sum(image**2)
    return 10 * np.log10(np.abs(scene).max() ** 2 / np.mean((image - scene) ** 2))
