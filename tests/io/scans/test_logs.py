import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from instruments import CUBE

import spyrit_deepem as em

SYLVESTER = em.HadamardPatterns(16, order="sylvester")
#: (channel, Sylvester row, polarity).
READINGS = em.simulate(CUBE[:3], SYLVESTER, 200).counts.reshape(3, -1, 2)


def read_log(directory, header, rows, **options):
    lines = [header, *(",".join(map(str, row)) for row in rows)]
    (directory / "log.csv").write_text("\n".join(lines) + "\n")
    return em.read(directory / "log.csv", **({"size": 16, "order": "sylvester"} | options))


@given(
    seed=st.integers(0, 100),
    labels=st.sampled_from([("positive", "negative"), ("+", "-"), (1, -1), (1, 0)]),
    origin=st.sampled_from([0, 1]),
    channel_count=st.sampled_from([1, 3]),
    is_channel_major=st.booleans(),
)
def test_log_in_any_sequence_keeps_the_time_order_of_its_pairs(
    tmp_path_factory, seed, labels, origin, channel_count, is_channel_major
):
    generator = np.random.default_rng(seed)
    order = generator.permutation(256)
    rows = [
        (f"A{channel}", row + origin, labels[half], READINGS[channel, row, half], "ok")
        for row in order
        for half in generator.permutation(2)
        for channel in range(channel_count)
    ]
    if is_channel_major:
        rows.sort(key=lambda row: row[0])
    options = {"pattern_column": "k", "polarity_column": "sign", "channel_column": "detector"}
    scan = read_log(tmp_path_factory.mktemp("log"), "detector,k,sign,adc,note", rows, **options)
    assert scan.patterns == em.HadamardPatterns(16, order=SYLVESTER.indices[order])
    assert np.array_equal(scan.counts, READINGS[:channel_count, order].reshape(-1, 512).squeeze())


@pytest.mark.parametrize("origin", [0, 1])
def test_origin_is_found_if_the_log_lacks_the_first_and_the_last_pattern(tmp_path, origin):
    rows = [(row + origin, *READINGS[0, row]) for row in range(1, 255)]
    scan = read_log(tmp_path, "row,pos,neg", rows, pattern_column="row")
    assert scan.patterns == em.HadamardPatterns(16, order=SYLVESTER.indices[1:255])


def test_lost_row_is_a_missing_reading_and_repeats_are_passes(tmp_path):
    rows = [(row, half, READINGS[0, row, half]) for row in range(256) for half in (0, 1)] * 2
    rows = [(row, 1 - half, value) for row, half, value in rows[:600] + rows[601:]]
    scan = read_log(tmp_path, "k,sign,adc", rows, pattern_column=0, polarity_column=1)
    expected = np.tile(READINGS[0].ravel(), (2, 1))
    expected[1, 88] = np.nan
    assert np.array_equal(scan.passes, expected, equal_nan=True)


def test_log_of_blocks_stays_in_time_order(tmp_path):
    rows = [(row, READINGS[0, row, half]) for half in (0, 1) for row in range(256)]
    scan = read_log(tmp_path, "k,adc", rows, pattern_column="k")
    assert scan.layout == "blocks"
    assert np.array_equal(scan.counts, READINGS[0].T.ravel())


def test_raster_log_assigns_each_reading_to_its_pixel(tmp_path):
    pixels = np.random.default_rng(0).permutation(256)[:200]
    pixels[pixels.argmin()] = 0
    rows = zip(pixels, CUBE[0].ravel()[pixels], strict=True)
    scan = read_log(tmp_path, "k,adc", rows, pattern_column="k", patterns="raster", order=None)
    image = scan.patterns.adjoint(scan.stack_passes()[0]).numpy().ravel()
    assert np.allclose(image[pixels], CUBE[0].ravel()[pixels])
    assert np.isnan(image).sum() == 56


def test_monitor_removes_the_laser_noise_but_not_saturation(tmp_path):
    power = 1 + 0.05 * np.random.default_rng(0).standard_normal(512)
    readings = READINGS[0].ravel() * power
    rows = zip(readings, 3 * power, strict=True)
    scan = read_log(tmp_path, "adc,laser", rows, monitor_column="laser", saturation=readings[0])
    expected = np.where(readings < readings[0], READINGS[0].ravel() * np.median(power), np.nan)
    assert np.allclose(scan.counts, expected, equal_nan=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pattern_column": "adc"}, r"--pattern-column\) has values from"),
        ({"polarity_column": "k"}, r"--polarity-column\) has \['0', '1', '2'"),
        ({"channel_column": "laser"}, r"--channel-column\) has 'laser'.*'k', 'adc'"),
        ({"pattern_column": "k"}, "no complete pair"),
    ],
)
def test_invalid_log_raises_with_the_cause(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        read_log(tmp_path, "k,adc", enumerate(READINGS[0, :, 0]), columns=["adc"], **options)
