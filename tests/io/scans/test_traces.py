import re

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from instruments import simulate_trace

import spyrit_deepem as em
from spyrit_deepem.cli import main

SCENE = em.samples.photograph("camera", 32).double()
PATTERNS = em.HadamardPatterns(32, 256)
READINGS = PATTERNS.split(SCENE).numpy()
PATTERN_OPTIONS = {"size": 32, "order": "variance"}


def read_trace(directory, samples, **options):
    np.save(directory / "trace.npy", samples)
    return em.read(directory / "trace.npy", **(PATTERN_OPTIONS | options))


def compute_error(actual, expected=READINGS):
    """Return the RMS error that remains after a gain, a dark level and a lag are fitted."""
    design = np.stack([actual, np.r_[actual[1], actual[:-1]], np.ones_like(actual)], 1)[1:]
    return np.std(design @ np.linalg.lstsq(design, expected[1:], rcond=None)[0] - expected[1:])


@settings(max_examples=20)
@given(
    period=st.sampled_from([10.37, 16, 83.3]),
    start=st.floats(0, 30),
    clock_error=st.sampled_from([-5e-4, 0, 5e-4]),
    duty=st.sampled_from([0.5, 1]),
    sign=st.sampled_from([1, -1]),
    is_automatic=st.booleans(),
)
def test_untriggered_trace_gives_the_readings(
    tmp_path_factory, period, start, clock_error, duty, sign, is_automatic
):
    true_period = period * (1 + clock_error)
    trace = simulate_trace(READINGS, true_period, start * period, period / 12, duty, 1, 9 * period)
    option = "auto" if is_automatic else period
    scan = read_trace(
        tmp_path_factory.mktemp("trace"), 40 + sign * trace, samples_per_pattern=option
    )
    assert scan.patterns == PATTERNS
    edges = start * period + true_period * (np.arange(512)[:, None] + [0.3 * duty, duty])
    sums = np.interp(edges, np.arange(len(trace) + 1), np.r_[0, trace.cumsum()])
    # The noise is at most 1 dB above that at the true clock, plus a thousandth of the level.
    assert compute_error(scan.counts) < 1.12 * compute_error(sums[:, 1] - sums[:, 0]) + 0.25


def test_weights_reject_correlated_noise(tmp_path):
    pulse = np.exp(-(((np.arange(20) - 6) / 2) ** 2))
    hum = 20 * np.sin(0.011 * np.arange(512 * 20))
    trace = (
        np.outer(READINGS, pulse).ravel() + hum + np.random.default_rng(0).normal(0, 1, hum.size)
    )
    error = compute_error(read_trace(tmp_path, trace, samples_per_pattern=20).counts)
    assert error < 1.5 < 10 < compute_error(trace.reshape(-1, 20).mean(1))


@pytest.mark.parametrize("layout", ["blocks", "differences", "single"])
@pytest.mark.parametrize("start", [0, 77.7])
def test_start_is_found_in_every_layout(tmp_path, layout, start):
    readings = em.simulate(SCENE, PATTERNS, 100, layout=layout).counts
    trace = simulate_trace(readings, 10.37, start, tail=start)
    scan = read_trace(tmp_path, trace, samples_per_pattern=10.37, layout=layout, count=256)
    assert np.allclose(scan.counts, readings, atol=0.015 * readings[0])


@pytest.mark.parametrize("period", [2, 3, 8])
@pytest.mark.parametrize("orientation", ["flat", "rows", "columns"])
def test_triggered_trace_keeps_its_unit(tmp_path, period, orientation):
    rows = READINGS.repeat(period).reshape(-1, period)
    samples = {"flat": rows.ravel(), "rows": rows, "columns": rows.T}[orientation]
    scan = read_trace(tmp_path, samples, samples_per_pattern=period)
    assert np.allclose(scan.counts, READINGS, atol=0.01)


def test_binary_trace_has_missing_readings_where_it_saturates(tmp_path):
    trace = simulate_trace(READINGS, 12, 50, noise=1) * 40_000 / READINGS[0]
    trace.clip(max=32767).astype(">i2").tofile(tmp_path / "trace.bin")
    options = PATTERN_OPTIONS | {"samples_per_pattern": "auto"}
    scan = em.read(tmp_path / "trace.bin", dtype=">i2", **options)
    assert scan.patterns == PATTERNS
    assert np.flatnonzero(np.isnan(scan.counts)).tolist() == [0]
    with pytest.raises(ValueError, match="--dtype"):
        em.read(tmp_path / "trace.bin", **options)


def test_text_trace_of_random_masks_is_divided_by_its_monitor(tmp_path):
    generator = np.random.default_rng(0)
    masks = generator.integers(0, 2, (200, 8, 8))
    readings = (masks * SCENE.numpy()[::4, ::4]).sum((1, 2))
    power = generator.normal(1, 0.05, 200)
    traces = [simulate_trace(values, 7.3, 61, tail=40) for values in (readings * power, power)]
    rows = np.c_[np.arange(len(traces[0])), np.transpose(traces)]
    np.savetxt(tmp_path / "trace.csv", rows, "%.6g", ",", header="time,adc,laser", comments="")
    options = {"samples_per_pattern": "auto", "monitor_column": "laser"}
    scan = em.read(tmp_path / "trace.csv", patterns=masks, **options)
    assert np.allclose(scan.counts, readings * np.median(power), rtol=0.02)


def test_repeats_of_fringes_end_with_the_last_complete_pass(tmp_path):
    patterns = em.FourierPatterns(32, 60, 3)
    readings = patterns.split(SCENE)
    trace = simulate_trace(torch.cat([readings, readings]).numpy(), 9.2, 30, noise=0.1, tail=3000)
    options = {"patterns": patterns, "order": None, "samples_per_pattern": 9.2}
    assert np.allclose(read_trace(tmp_path, trace, **options).passes, [readings] * 2, atol=2)


@pytest.mark.parametrize(("period", "duty"), [(4, 1), (10.37, 1), (55, 0.2)])
def test_oversampled_file_raises_with_the_option(tmp_path, period, duty):
    trace = simulate_trace(READINGS, period, duty=duty, noise=1)
    with pytest.raises(ValueError, match=rf"about {int(period - 0.1)}|about {period}.*per-pattern"):
        read_trace(tmp_path, trace)


@pytest.mark.parametrize(("period", "message"), [("auto", "no pattern clock"), (0.5, "got 0.5")])
def test_trace_without_a_valid_period_raises(tmp_path, period, message):
    with pytest.raises(ValueError, match=message):
        read_trace(tmp_path, np.random.default_rng(0).random(4000), samples_per_pattern=period)


def test_lines_of_many_repeats_are_not_taken_for_the_clock(tmp_path):
    trace = simulate_trace(np.tile(READINGS[:128], 80), 10.37, 40, noise=1)
    scan = read_trace(tmp_path, trace, samples_per_pattern=10.37, count=64)
    assert np.allclose(scan.passes, [READINGS[:128]] * 80, atol=10)


@pytest.mark.parametrize("first_readings", [[], [np.nan], [READINGS.mean()]])
def test_scan_without_its_constant_pattern_is_not_a_trace(tmp_path, first_readings):
    counts = np.r_[first_readings, READINGS[1:], READINGS[-1:]][:512]
    assert np.array_equal(read_trace(tmp_path, counts).counts, counts, equal_nan=True)


@pytest.mark.parametrize("period", [10.37, 83.3])
def test_summary_states_the_fitted_clock(tmp_path, monkeypatch, capsys, period):
    monkeypatch.chdir(tmp_path)
    np.save("trace.npy", simulate_trace(READINGS, period, 25.3 * period, period / 40, noise=1))
    command = "reconstruct trace.npy --size 32 --order variance --model linear"
    assert main([*command.split(), "--samples-per-pattern", "auto"]) == 0
    match = re.search(r"(\S+) samples per pattern from sample (\d+)", capsys.readouterr().out)
    assert float(match[1]) == pytest.approx(period, rel=1e-3)
    assert int(match[2]) == pytest.approx(25.3 * period, abs=period / 5)
