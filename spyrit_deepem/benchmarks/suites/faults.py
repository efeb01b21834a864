"""The cost of simulated faults of a rig: one at a time, and in a corpus of random scans."""

import warnings
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import product

import numpy as np
from torch import Tensor

from spyrit_deepem import Acquisition, HadamardPatterns, Result, reconstruct
from spyrit_deepem.acquisition.layouts import demodulate_readings
from spyrit_deepem.benchmarks.config import BenchmarkConfig
from spyrit_deepem.benchmarks.faults import corpus, random_faults, single
from spyrit_deepem.benchmarks.faults.rig import Array
from spyrit_deepem.benchmarks.table import Row, Table
from spyrit_deepem.metrics import psnr

#: A case is recovered within this many dB of its reference.
_TOLERANCE_DB = 2.0
#: A case is harmed this many dB below ``corrections=False``.
_HARM_DB = 1.0
#: Differences above this PSNR are invisible.
_MAX_PSNR = 42.0
_OUTCOMES = ("recovered", "flagged", "silent", "harmed", "false alarm")


def _reconstruct_scan(
    config: BenchmarkConfig, model: str, scan: Acquisition, corrections: bool = True
) -> Result:
    """Reconstruct without the warnings about faults, which the tables report."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return reconstruct(scan, model, corrections=corrections, device=config.device)


def _score_fault(
    config: BenchmarkConfig, name: str, truth: Tensor, patterns: HadamardPatterns, alpha: float
) -> Row:
    counts = single.record_counts(alpha * patterns.light(truth), single.FAULTS[name])
    run = partial(_reconstruct_scan, config, config.models[-1], Acquisition(counts, patterns))
    result = run()
    images = {
        "plain inverse": patterns.pseudo_inverse(demodulate_readings(counts, patterns)).numpy(),
        "corrections=False": run(corrections=False).image,
        "default": result.image,
    }
    scores = {column: float(psnr(image / alpha, truth).mean()) for column, image in images.items()}
    corrected = {index for item in result.diagnostics if item.corrected for index in item.images}
    return {"fault": name, **scores, "images corrected": f"{len(corrected)} of {len(truth)}"}


def _compute_fitted_psnr(result: Result, truth: Array) -> float:
    """Fit one gain first, because some faults leave the unit unknown."""
    gain = max(0, float(np.sum(result.image * truth)) / max(float(np.sum(result.image**2)), 1e-30))
    return min(_MAX_PSNR, float(psnr(gain * result.image, truth, truth.max())))


def classify_case(config: BenchmarkConfig, case: corpus.CorpusCase) -> set[str]:
    """Return the outcomes of the first model on a case.

    A case is *recovered* if it is close to its reference. Otherwise, it is *flagged* if it raises
    ``ValueError`` or has a diagnostic that is not corrected, and else *silent*. It is also *harmed*
    if the corrections make it worse without such a diagnostic. A case without a fault is a *false
    alarm* if it has any diagnostic or raises.
    """
    run = partial(_reconstruct_scan, config, config.models[0])
    reference_score = _compute_fitted_psnr(run(case.reference_scan, corrections=False), case.scene)
    try:
        result = run(case.scan)
    except ValueError:
        return {"flagged"} if case.fault_names else {"flagged", "false alarm"}
    score = _compute_fitted_psnr(result, case.scene)
    is_flagged = any(not diagnostic.corrected for diagnostic in result.diagnostics)
    failure = "flagged" if is_flagged else "silent"
    outcomes = {"recovered" if score >= reference_score - _TOLERANCE_DB else failure}
    if result.diagnostics and not is_flagged:
        uncorrected_score = _compute_fitted_psnr(run(case.scan, corrections=False), case.scene)
        if score < uncorrected_score - _HARM_DB:
            outcomes.add("harmed")
    if result.diagnostics and not case.fault_names:
        outcomes.add("false alarm")
    return outcomes


def _build_corpus_table(config: BenchmarkConfig) -> Table:
    case_count = config.case_count or config.select_value(1000, quick=3)
    seeds = range(config.first_seed, config.first_seed + case_count)
    labels = ["all", *corpus.RIG_KINDS, "no fault", *random_faults.FAULTS]
    tallies: dict[str, Counter[str]] = {label: Counter() for label in labels}
    for case in map(corpus.sample_case, seeds):
        outcomes = classify_case(config, case)
        for label in ("all", case.kind, *(case.fault_names or ["no fault"])):
            tallies[label].update(["cases", *outcomes])
    rows: list[Row] = [
        {"rig or fault": label, "cases": tally["cases"]}
        | {outcome: f"{tally[outcome] / tally['cases']:.1%}" for outcome in _OUTCOMES}
        for label, tally in tallies.items()
        if tally
    ]
    return Table(f"Random scans of seeds {seeds[0]} to {seeds[-1]}, {config.models[0]!r}", rows)


def run_suite(config: BenchmarkConfig) -> Iterator[Table]:
    """Score the last model on each fault, by pattern count and α, and the first on the corpus."""
    size = config.select_size()
    truth = config.load_test_images(size)
    for count, alpha in config.select_value(
        [*product((1024, 4096), (10, 100))], quick=[(128, 100)]
    ):
        patterns = HadamardPatterns(size, count)
        rows = [_score_fault(config, name, truth, patterns, alpha) for name in single.FAULTS]
        title = f"PSNR in dB of {config.models[-1]!r} on {config.describe_images(truth)}"
        yield Table(f"{title}, M={count}, α={alpha}", rows)
    yield _build_corpus_table(config)
