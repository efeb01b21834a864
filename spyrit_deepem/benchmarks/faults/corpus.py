"""Random scans: a scene, patterns, a layout, a light level and up to two faults."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from spyrit_deepem import (
    Acquisition,
    Detector,
    FourierPatterns,
    HadamardPatterns,
    MatrixPatterns,
    scenes,
    simulate,
)
from spyrit_deepem.benchmarks.faults.random_faults import FAULTS, RandomRig
from spyrit_deepem.benchmarks.faults.rig import Array
from spyrit_deepem.operators.base import Patterns
from spyrit_deepem.samples import photographs

#: The probability of each kind of rig.
RIG_KINDS = {"pairs": 0.45, "differences": 0.15, "single": 0.15, "fourier": 0.15, "stack": 0.1}
#: The faults that do not exist with one reading per pattern, or with more than two.
_EXCLUDED_FAULTS = {1: ["phase gain", "alternating polarity"], 2: []}
_STACK_PATTERN_COUNT = 512
_load_photographs = cache(photographs)


@dataclass(frozen=True)
class CorpusCase:
    """A random scan.

    Attributes:
        kind: The kind of rig.
        fault_names: The faults of ``scan``.
        scene: The ground truth.
        scan: The faulty readings, without a detector.
        reference_scan: The scan without its faults, with the detector declared and with any
            destroyed readings marked as NaN.
    """

    kind: str
    fault_names: list[str]
    scene: Array
    scan: Acquisition
    reference_scan: Acquisition


@cache
def _build_patterns(kind: str, side: int, order: str, ratio: float) -> Patterns:
    """Build the patterns. ``order`` also selects the phase count, or binary masks or speckle."""
    if kind == "fourier":
        return FourierPatterns(side, int(ratio * side**2 / 2), 3 if order == "zigzag" else 4)
    if kind != "stack":
        return HadamardPatterns(side, int(ratio * side**2), order)
    rng = np.random.default_rng(0)
    if order == "variance":
        return MatrixPatterns(rng.integers(0, 2, (_STACK_PATTERN_COUNT, side**2)), (side, side))
    speckles = rng.exponential(1, (_STACK_PATTERN_COUNT, side**2))
    speckles /= speckles.mean(1, keepdims=True)
    return MatrixPatterns(np.round(255 * speckles / speckles.max()) / 255, (side, side))


def _sample_scene(side: int, seed: int) -> Array:
    rng = np.random.default_rng(seed)
    kind = rng.choice(["photograph", "targets", "cells"], p=[0.5, 0.3, 0.2])
    if kind != "photograph":
        return np.asarray(getattr(scenes, kind)(1, side, seed=seed)[0], float)
    image = _load_photographs(64, 64).numpy()[rng.integers(64)]
    return image.reshape(side, len(image) // side, side, -1).mean((1, 3))


def sample_case(seed: int) -> CorpusCase:
    """Generate the case of a seed, which is the same in every release."""
    rng = np.random.default_rng(seed)
    kind = str(rng.choice(list(RIG_KINDS), p=list(RIG_KINDS.values())))
    side = 32 if kind == "stack" else int(rng.choice([32, 64]))
    order = str(rng.choice(["variance", "zigzag", "sylvester"]))
    ratio = 1 if order == "sylvester" else rng.choice([0.25, 0.25, 1])
    patterns = _build_patterns(kind, side, order, 1 if kind == "stack" else ratio)
    scene = _sample_scene(side, seed)
    layout = "single" if kind in ("single", "stack") else "pairs"
    light = np.asarray(simulate(scene, patterns, np.inf, layout=layout).counts, float).clip(0)
    light *= np.exp(rng.uniform(np.log(5), np.log(3000))) * (30 if kind == "stack" else 1)

    rig = RandomRig(light.copy(), 1 if layout == "single" else len(patterns.demodulation), rng)
    excluded_names = _EXCLUDED_FAULTS.get(rig.phase_count, ["alternating polarity"])
    names = [name for name in FAULTS if name not in excluded_names]
    fault_count = rng.choice(3, p=[0.25, 0.55, 0.2])
    fault_names = [names[index] for index in sorted(rng.choice(len(names), fault_count, False))]
    for name in fault_names:
        FAULTS[name](rig)

    counts = rig.distort_counts(np.random.default_rng(seed).poisson(rig.light).astype(float))
    clean_counts = np.random.default_rng(seed).poisson(light).astype(float)
    clean_counts[rig.destroyed_indices] = np.nan
    reference_scan = Acquisition(clean_counts, patterns, detector=Detector(), layout=layout)
    if kind == "differences":
        counts, layout = counts[0::2] - counts[1::2], "differences"
    scan = Acquisition(counts, patterns, layout=layout)
    return CorpusCase(kind, fault_names, scene, scan, reference_scan)
