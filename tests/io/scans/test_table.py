import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from instruments import PATTERNS, WAVELENGTHS, simulate_spectra

import spyrit_deepem as em

SPECTRA = simulate_spectra().astype(int)
COUNTS = SPECTRA[:, 1]
PAIRS = COUNTS.reshape(-1, 2)


def format_rows(template, rows=PAIRS, head="", tail=""):
    """Format each row, with n for its number, t for its time and p for its pattern index."""
    indices = PATTERNS.indices.repeat_interleave(max(1, len(rows) // 64))
    lines = [
        template.format(*np.atleast_1d(row), n=number, t=number / 8, p=int(indices[number]))
        for number, row in enumerate(rows)
    ]
    return head + "".join(lines) + tail


def read_text(directory, content, **options):
    path = directory / "scan.CSV"
    path.write_text(content, "utf-8", newline="")
    return em.read(path, size=16, order="variance", **options)


@pytest.mark.parametrize(
    "content",
    [
        format_rows("{};{}\r\n", head="\ufeffScan of 2 May\r\n\r\nPos;Neg\r\n", tail=";\r\n\r\n"),
        format_rows("{},0;{},0;\n"),
        format_rows("{},00 {},00\n"),
        format_rows("{},00\n", COUNTS),
        format_rows("{},00\t", COUNTS),
        format_rows("{},{}\n", head="Scan of 2 May,\n,\n"),
        format_rows("{n},{}\n", COUNTS, "index,counts\n-,-\n"),
        format_rows("np.int64({})\n", COUNTS),
        format_rows("{1},{0}\n", head="neg,pos\nV,V\n"),
        format_rows("{},{},3.5,2.5\n", head="pos,neg,pos_std,neg_std\n"),
        format_rows("{},{}\n", tail="12"),
        format_rows("{},{},fine\n", head="plus,minus,note\n"),
        format_rows('"{}"\t"{}"\n\n'),
        format_rows("  {}   {}\n", head="# exposure 20 ms\n"),
        format_rows("{1},{0}\n", head="NEGATIVE,positive\n"),
        format_rows("{1} {0}\n", head="# I- I+\n"),
        format_rows("{},{}\n", head="left,right\n"),
        format_rows("{},{}\n", head="0,1\n"),
        format_rows("{n},{},{}\n", head=",0,1\n"),
        format_rows("{n},{n},{},{}\n", head=",Unnamed: 0,0,1\n"),
        format_rows("{}\n", COUNTS, head="0\n"),
        format_rows("{n},{}\n", COUNTS, head=",0\n"),
        format_rows("{n}, {}, {}\n", head=",plus,minus\n"),
        format_rows("{t},{}\n", COUNTS, head="Time (s),Voltage (V)\n"),
        format_rows("{},{t}\n", COUNTS),
        format_rows("{n},{t},{},{}\n"),
        format_rows("12:00:{t:06.3f},{}\n", COUNTS, head="clock,counts\n"),
        format_rows("{p},{},{}\n", head="pattern,positive,negative\n"),
        format_rows("{p},{}\n", COUNTS, head="Pattern index,counts\n"),
        format_rows("{},{},21.5\n", head="on,off,temperature\n"),
        format_rows("{n},1,{0}\n{n},-1,{1}\n", head="pattern,sign,counts\n"),
        "".join(f"{row},{','.join(map(str, PAIRS[:, row]))}\n" for row in range(2)),
    ],
)
def test_ordinary_table_gives_the_counts(tmp_path, content):
    scan = read_text(tmp_path, content)
    assert scan.patterns == PATTERNS
    assert np.array_equal(scan.counts, COUNTS)


NUMBERS = ",".join(map(str, WAVELENGTHS.tolist()))
CHANNEL_ROWS = "".join(
    f"{wavelength},{','.join(map(str, counts))}\n"
    for wavelength, counts in zip(WAVELENGTHS.tolist(), SPECTRA.T, strict=True)
)
READING_NUMBERS = ",".join(map(str, range(128)))


@pytest.mark.parametrize(
    "content",
    [
        format_rows("{},{},{},{},{}\n", SPECTRA, f"{NUMBERS}\n"),
        format_rows("{},{},{},{},{}\n", SPECTRA, f"{NUMBERS.replace(',', ' nm,')} nm\n"),
        format_rows("{t},{},{},{},{},{}\n", SPECTRA, f"time,{NUMBERS}\n"),
        format_rows("{n},{},{},{},{},{}\n", SPECTRA, f",{NUMBERS}\n"),
        format_rows("{n},{},{},{},{},{}\n", SPECTRA, f",{NUMBERS.replace(',', 'nm,')}nm\n"),
        CHANNEL_ROWS,
        f",{READING_NUMBERS}\n{CHANNEL_ROWS}",
        f"Wavelength (nm),{READING_NUMBERS}\n{CHANNEL_ROWS}",
    ],
)
def test_wavelengths_are_read_from_the_table(tmp_path, content):
    scan = read_text(tmp_path, content)
    assert np.array_equal(scan.counts, SPECTRA.T)
    assert np.array_equal(scan.wavelengths, WAVELENGTHS)
    assert scan.wavelength_unit == "nm"


@pytest.mark.parametrize("name", ["Wavelength (µm)", "wavelength_um", "lambda [microns]"])
def test_wavelength_column_in_micrometers_is_converted_to_nm(tmp_path, name):
    rows = np.column_stack([WAVELENGTHS / 1000, SPECTRA.T])
    path = tmp_path / "scan.csv"
    header = f"{name},{READING_NUMBERS}"
    np.savetxt(path, rows, "%g", ",", header=header, comments="", encoding="utf-8")
    scan = em.read(path, size=16, order="variance")
    assert np.allclose(scan.wavelengths, WAVELENGTHS)


@pytest.mark.parametrize("count", [None, 64])
def test_header_of_a_pandas_series_is_not_a_reading(tmp_path, count):
    scan = read_text(tmp_path, format_rows("{}\n", head="0\n"), layout="single", count=count)
    assert np.array_equal(scan.counts, PAIRS[:, 0])


def test_named_colors_are_rgb(tmp_path):
    scan = read_text(tmp_path, format_rows("{2},{1},{0}\n", SPECTRA, "Blue,Green,Red\n"))
    assert scan.is_rgb
    assert np.array_equal(scan.counts, SPECTRA.T[:3])


def test_named_halves_of_several_channels_are_paired(tmp_path):
    rows = SPECTRA[:, :2].reshape(64, 4)
    header = "pos 500nm,pos 600nm,neg 500nm,neg 600nm\n"
    scan = read_text(tmp_path, format_rows("{},{},{},{}\n", rows, header))
    assert np.array_equal(scan.counts, SPECTRA.T[:2])
    assert scan.wavelengths.tolist() == [500, 600]


@pytest.mark.parametrize("columns", [["B", "a"], "b,a", [2, 0], ["2", "0"]])
def test_columns_select_the_halves_in_order(tmp_path, columns):
    content = format_rows("{1},7,{0}\n", head="a,gain,b\n")
    assert np.array_equal(read_text(tmp_path, content, columns=columns).counts, COUNTS)


@given(
    delimiter=st.sampled_from([",", ";", "\t", " "]),
    axis_column=st.sampled_from(["", "{n}", "{t:.3f}"]),
    has_header=st.booleans(),
    is_paired=st.booleans(),
    missing_index=st.none() | st.integers(2, 127),
    missing_text=st.sampled_from(["nan", "NA"]),
)
def test_three_decimal_table_round_trips(
    tmp_path_factory, delimiter, axis_column, has_header, is_paired, missing_index, missing_text
):
    volts = 1 + COUNTS / 1000
    if missing_index is not None:
        volts[missing_index] = np.nan
    fields = ["{:.3f}", "{:.3f}"] if is_paired else ["{:.3f}"]
    names = ["positive", "negative"] if is_paired else ["volts"]
    if axis_column:
        fields.insert(0, axis_column)
        names.insert(0, "step")
    header = delimiter.join(names) + "\n" if has_header else ""
    rows = volts.reshape(-1, 2) if is_paired else volts
    content = format_rows(delimiter.join(fields) + "\n", rows, header).replace("nan", missing_text)
    scan = read_text(tmp_path_factory.mktemp("volts"), content)
    assert np.allclose(scan.counts, volts, equal_nan=True)


def test_blank_row_is_resolved_by_the_count(tmp_path):
    lines = format_rows("{},{}\n").splitlines(keepends=True)
    spaced_content = "".join([*lines[:9], ",\n", *lines[9:]])
    assert np.array_equal(read_text(tmp_path, spaced_content, count=64).counts, COUNTS)
    incomplete_content = "".join([*lines[:9], ",\n", *lines[10:]])
    counts = read_text(tmp_path, incomplete_content, count=64).counts
    assert np.flatnonzero(counts != COUNTS).tolist() == [18, 19]
    with pytest.raises(ValueError, match="line 10 is blank"):
        read_text(tmp_path, incomplete_content)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (format_rows("{},{}\n", tail="total,5\n"), "line 65: 'total'"),
        (format_rows("{},{}\n", tail="12\n"), "line 65 has 1"),
        (format_rows("{},{}\n", head="#DIV/0!,700\n"), "line 1: '#DIV/0!'"),
        (format_rows("{:,};{:,}\n"), "may contain a thousands separator"),
        (format_rows("{:,};{:,}\n").replace(",", "."), "may contain a thousands separator"),
        (format_rows("{0},5{p}\n{1},{n}\n"), "If a comma is the decimal mark"),
        (format_rows("{},{},20\n"), "neither pairs nor channels.*--columns"),
        (format_rows("{},21.5\n", COUNTS, "counts,temperature\n"), "'temperature'.*--columns"),
        (format_rows("{p},{},{}\n", head="pattern,pos,neg\n").replace("\n1,", "\n99,"), "--order"),
        ("time,index\n1,2\n3,4\n", "named as times or indices.*--columns"),
        (format_rows("{}\n", head="positive\n"), "--layout single"),
        (format_rows("{:,};{:,}\n").replace(",", "\xa0"), "is not a plain number"),
        (format_rows("{}\n", COUNTS, "1.994,3\n"), "line 1: '1.994,3'"),
        ("", "no row of numbers"),
    ],
)
def test_ambiguous_table_raises_with_the_cause(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        read_text(tmp_path, content)


def test_unknown_column_lists_the_names(tmp_path):
    with pytest.raises(ValueError, match=r"'c'.*'a', 'b'"):
        read_text(tmp_path, format_rows("{},{}\n", head="a,b\n"), columns=["c"])


@pytest.mark.parametrize("layout", ["pairs", "differences"])
@pytest.mark.parametrize("header", ["timestamp,counts\n", ""])
def test_empty_first_reading_is_missing(tmp_path, layout, header):
    counts = COUNTS if layout == "pairs" else PAIRS[:, 0] - PAIRS[:, 1]
    content = format_rows("12:00:{t:06.3f},{}\n", ["", *counts[1:]], header)
    scan = read_text(tmp_path, content, layout=layout, count=None if header else 64)
    assert np.array_equal(scan.counts, [np.nan, *counts[1:]], equal_nan=True)


@pytest.mark.parametrize("scale", [0.001, 0.1, 7.3])
def test_one_column_with_one_decimal_after_a_comma_is_one_channel(tmp_path, scale):
    values = (scale * np.random.default_rng(0).uniform(0, 9000, 128)).round(1)
    scan = read_text(tmp_path, format_rows("{:.1f}\n", values).replace(".", ","))
    assert np.array_equal(scan.counts, values)


@given(indices=st.sets(st.integers(2, 60), min_size=1, max_size=3), are_missing=st.booleans())
def test_empty_lines_in_one_column_never_shift_the_patterns(tmp_path_factory, indices, are_missing):
    lines = [str(value) for value in COUNTS]
    expected = COUNTS.astype(float)
    for index in sorted(indices, reverse=True):
        lines[index : index + are_missing] = [""]
        expected[index] *= np.nan if are_missing else 1
    try:
        scan = read_text(tmp_path_factory.mktemp("blank"), "\n".join(lines))
    except ValueError as error:
        assert "is blank" in str(error)
        scan = read_text(tmp_path_factory.mktemp("blank"), "\n".join(lines), count=64)
    assert np.array_equal(scan.counts, expected, equal_nan=True)


def test_unselected_column_is_not_parsed(tmp_path):
    content = format_rows("{},{n}\n", COUNTS, "value,note\n").replace(",7\n", ",12;13\n")
    assert np.array_equal(read_text(tmp_path, content, columns=["value"]).counts, COUNTS)


def test_two_selected_detectors_are_channels(tmp_path):
    content = format_rows("{1},{2},7\n", SPECTRA, "left,right,gain\n")
    assert np.array_equal(read_text(tmp_path, content, columns="left,right").counts, SPECTRA.T[1:3])


@pytest.mark.parametrize("count", [None, 64])
@pytest.mark.parametrize(
    ("cell", "layout", "counts"),
    [
        ("about {}", "pairs", COUNTS),
        ("overflow", "pairs", COUNTS),
        ("about {}", "single", PAIRS[:, 0]),
        ("about {}", "differences", PAIRS[:, 0] - PAIRS[:, 1]),
    ],
)
def test_invalid_first_reading_is_not_a_header(tmp_path, cell, layout, counts, count):
    cell = cell.format(counts[0])
    content = "\n".join(map(str, [cell, *counts[1:]]))
    with pytest.raises(ValueError, match=f"first cell, '{cell}', is not a plain number"):
        read_text(tmp_path, content, layout=layout, count=count)
    scan = read_text(
        tmp_path, format_rows("{}\n", counts, "Channel 1994\n"), layout=layout, count=count
    )
    assert np.array_equal(scan.counts, counts)


@pytest.mark.parametrize("order", ["variance", "sylvester"])
def test_header_of_a_column_that_lost_a_later_reading_is_not_a_reading(tmp_path, order):
    complete = em.simulate(
        em.samples.photograph("camera", 16), em.HadamardPatterns(16, order=order), 1000
    )
    counts = np.delete(complete.counts, 40)
    path = tmp_path / "scan.csv"
    path.write_text("\n".join(map(str, ["Run 3", *counts])))
    with pytest.warns(UserWarning, match="interrupted"):
        scan = em.read(path, size=16, order=order)
    assert np.array_equal(scan.counts, counts[:-1])


def test_header_of_a_column_that_ends_inside_a_pair_is_not_a_reading(tmp_path):
    with pytest.warns(UserWarning, match="interrupted"):
        scan = read_text(tmp_path, "\n".join(map(str, ["Run 3", *COUNTS[:-1]])))
    assert np.array_equal(scan.counts, COUNTS[:-2])
