import math
from functools import cache

import numpy as np
import pytest
import torch
from faulty_scans import load_images, run_calibration
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st

import spyrit_deepem as em
from spyrit_deepem.acquisition.layouts import LAYOUTS

MASKS = np.random.default_rng(0).integers(0, 2, (64, 64))
PATTERN_BUILDERS = {
    "hadamard": lambda count: em.HadamardPatterns(8, count),
    "fourier": lambda count: em.FourierPatterns(8, min(count, 34), 3),
    "stack": lambda count: em.MatrixPatterns(MASKS[:count], (8, 8)),
    "lines": lambda count: em.LinePatterns(em.HadamardPatterns((1, 64), count), 1 + count % 3),
}
build_patterns = cache(lambda name, count: PATTERN_BUILDERS[name](count))
DAMAGES = st.tuples(
    st.sampled_from([math.nan, math.inf, -math.inf, 0, 1, -5, 1e20]),
    st.sampled_from([0, 0.02, 0.1, 0.9, 1]),
    st.booleans(),
)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", PATTERN_BUILDERS)
# Shrinking a failure would take hundreds of fits.
@settings(max_examples=12, phases=[Phase.generate])
@given(
    count=st.sampled_from([64, 33, 32, 31, 7, 2, 1]),
    layout=st.sampled_from(list(LAYOUTS)),
    repeats=st.integers(1, 3),
    alpha=st.sampled_from([100, 0.01, 0]),
    unit=st.sampled_from([1, 1e-9, 1e9, -1]),
    damages=st.lists(DAMAGES, min_size=1, max_size=2),
    is_declared=st.booleans(),
    spectral=st.booleans(),
)
def test_any_scan_gives_finite_measurements_without_a_warning(
    name, count, layout, repeats, alpha, unit, damages, is_declared, spectral
):
    assume(name != "fourier" or layout != "single")
    patterns = build_patterns(name, count)
    scene = alpha * load_images()[:2].flatten(1)[:, : patterns.pixel_count].view(2, *patterns.shape)
    scan = em.simulate(scene, patterns, 1, repeats=repeats, layout=layout)
    counts = unit * scan.get_count_rows(slice(None))
    generator = torch.Generator().manual_seed(count)
    for value, fraction, is_run in damages:
        ranks = torch.linspace(0.999, 0, counts.shape[1]).expand_as(counts)
        ranks = ranks if is_run else torch.rand(counts.shape, generator=generator)
        counts[ranks < fraction] = value
    detector = em.Detector() if is_declared else None
    calibration = run_calibration(counts, patterns, layout, detector, spectral=spectral)
    measurements = calibration.measurements
    assert measurements.values.isfinite().all()
    assert measurements.mean.isfinite().all()
    assert (measurements.variance >= 0).all()
    assert measurements.is_empty[~counts.isfinite().any(1)].all()
    assert all(math.isfinite(item.size) for item in calibration.diagnostics)
