"""The expected values are those of the generators that first defined these cases."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import spyrit_deepem as em
from spyrit_deepem.benchmarks.config import BenchmarkConfig
from spyrit_deepem.benchmarks.faults import corpus, random_faults, single
from spyrit_deepem.benchmarks.suites.faults import classify_case

CONFIG = BenchmarkConfig(models=["linear"])
#: For each seed, the kind of rig, the faults and the mean magnitude of the readings.
CORPUS_CASES = {
    0: ("single", ["drift", "clipping"], 1623),
    32: ("pairs", ["phase gain"], 36032),
    100: ("fourier", ["wandering flicker", "extra leading group"], 634),
    138: ("differences", ["lost group", "alternating polarity"], 1240),
}
#: For each random fault, a weighted sum of noiseless readings, and how many of them it destroys.
CHECKSUMS = {
    "drift": (158507874, 0),
    "random walk": (159719588, 0),
    "warm-up": (159415101, 0),
    "flicker": (160288510, 0),
    "wandering flicker": (160274318, 0),
    "room light": (186735331, 0),
    "phase gain": (161668855, 0),
    "blocked beam": (154498473, 17),
    "noise burst": (160355859, 84),
    "spikes": (159782440, 5),
    "clipping": (160257051, 1),
    "dead time": (154364310, 0),
    "lag": (160353748, 0),
    "inverted polarity": (-160281573, 0),
    "lost group": (159570939, 2),
    "extra leading group": (160973049, 0),
    "alternating polarity": (160286534, 0),
}


@pytest.mark.parametrize("seed", CORPUS_CASES)
def test_corpus_case_of_a_seed_is_unchanged(seed):
    kind, fault_names, mean_magnitude = CORPUS_CASES[seed]

    case = corpus.sample_case(seed)

    assert (case.kind, case.fault_names) == (kind, fault_names)
    assert np.abs(case.scan.counts).mean() == pytest.approx(mean_magnitude, rel=0.03)


@pytest.mark.parametrize("name", random_faults.FAULTS)
def test_random_fault_of_a_seed_is_unchanged(name):
    light = 1e4 * (1 + np.arange(400.0) ** 2 % 7)
    light[0] = 2e5
    rig = random_faults.RandomRig(light, 2, np.random.default_rng(0))

    random_faults.FAULTS[name](rig)

    checksum = np.sqrt(np.arange(1, 401)) @ rig.distort_counts(rig.light)
    assert (checksum, len(rig.destroyed_indices)) == pytest.approx(CHECKSUMS[name], abs=0.6)


@pytest.mark.parametrize(
    ("name", "distort"),
    [
        ("inverted polarity", lambda y: -y),
        ("swapped halves", lambda y: y[:, [1, 0, 3, 2]]),
        ("detector lag of 5 %", lambda y: 0.95 * y + 0.05 * y[:, [0, 0, 1, 2]]),
        ("negative halves 5 % weaker", lambda y: y * torch.tensor([1, 0.95, 1, 0.95])),
        ("ceiling at 70 % of the constant pattern", lambda y: y.minimum(0.7 * y[:, :1])),
        ("bleaching to 20 %", lambda y: y * 0.2 ** (torch.arange(4) / 3)),
        ("last 10 % filled with zeros", lambda y: y * torch.tensor([1, 1, 1, 0])),
    ],
)
def test_single_fault_matches_its_formula_in_bright_light(name, distort):
    light = 1e9 * torch.tensor([[9.0, 1, 7, 4], [5, 2, 3, 4]])

    counts = single.record_counts(light, single.FAULTS[name])

    torch.testing.assert_close(counts, distort(light), rtol=1e-3, atol=0)


def build_clean_case():
    scene = em.samples.photograph("camera", 16).double().numpy()
    scan = em.simulate(scene, em.HadamardPatterns(16), 1000)
    reference_scan = em.Acquisition(scan.counts, scan.patterns, detector=em.Detector())
    return corpus.CorpusCase("pairs", [], scene, scan, reference_scan)


def test_scan_in_other_units_is_recovered():
    case = build_clean_case()
    scan = em.Acquisition(3 * case.scan.counts, case.scan.patterns)

    assert classify_case(CONFIG, replace(case, scan=scan)) == {"recovered"}


def test_wrong_image_without_a_diagnostic_is_silent():
    case = build_clean_case()
    scan = em.simulate(case.scene.T, case.scan.patterns, 1000)

    assert classify_case(CONFIG, replace(case, scan=scan, fault_names=["transposed"])) == {"silent"}


def test_diagnostic_of_a_case_without_faults_is_a_false_alarm():
    case = build_clean_case()
    scan = em.Acquisition(-case.scan.counts, case.scan.patterns)

    assert classify_case(CONFIG, replace(case, scan=scan)) == {"recovered", "false alarm"}
