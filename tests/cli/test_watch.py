import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import spyrit_deepem as em
from spyrit_deepem.cli import main, watch

PATTERNS = em.HadamardPatterns(16, 64)
IMAGE = em.samples.photograph("camera", 16)
COUNTS = em.simulate(IMAGE, PATTERNS, 50).counts
COMMAND = "reconstruct scan.csv --size 16 --order variance --model linear -o live.npz --watch"


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def format_counts(counts, separator="\n"):
    return separator.join(f"{value:.0f}" for value in counts.ravel())


def split_text(text, length):
    return [text[start : start + length] for start in range(0, len(text), length)]


def load_output():
    with np.load("live.npz") as archive:
        return dict(archive)


@pytest.fixture
def run_watch(monkeypatch):
    """Append one piece per poll, and then interrupt; list the output that each poll has left."""

    def run_command(options, pieces):
        remaining_pieces = list(pieces)
        outputs = []

        def append_piece(_seconds):
            if Path("live.npz").exists():
                outputs.append(load_output())
            if not remaining_pieces:
                raise KeyboardInterrupt
            piece = remaining_pieces.pop(0)
            if piece:
                with Path("scan.csv").open("a") as file:
                    file.write(piece)

        monkeypatch.setattr(watch, "time", SimpleNamespace(sleep=append_piece))
        return main(f"{COMMAND} {options}".split()), outputs, remaining_pieces

    return run_command


def reconstruct_prefix(count):
    scan = em.Acquisition(COUNTS[: 2 * count], em.HadamardPatterns(16, count))
    return em.reconstruct(scan, "linear").image


@pytest.mark.parametrize("separator", ["\n", ","])
@pytest.mark.parametrize("ending", ["\n", ""])
def test_each_output_equals_that_of_the_complete_pairs(run_watch, capsys, separator, ending):
    if ending:
        ending = separator
    pieces = split_text(format_counts(COUNTS, separator) + ending, 67)
    # The writer pauses inside a number, for longer than the timeout of an unterminated line.
    pieces[3:3] = [""] * 20
    status, outputs, remaining_pieces = run_watch("--count 64", [*pieces, *[""] * 30])
    assert status == 0
    assert remaining_pieces, "the command must stop before the interrupt"
    outputs = {len(output["indices"]): output for output in [*outputs, load_output()]}
    assert len(outputs) > 3
    assert max(outputs) == 64
    for count, output in outputs.items():
        assert np.allclose(output["image"], reconstruct_prefix(count), atol=1e-3)
        assert "std" not in output
    errors = re.findall(r"M=\d+.*expected error ([\d.]+)%", capsys.readouterr().out)
    true_error = np.linalg.norm(outputs[64]["image"] - 50 * IMAGE.numpy()) / (50 * IMAGE.norm())
    assert 0.6 < float(errors[-1]) / (100 * true_error) < 1.6
    assert sorted(path.name for path in Path().iterdir()) == ["live.npz", "scan.csv"]


def test_interrupt_keeps_the_terminated_readings(run_watch):
    status, _, _ = run_watch("", [format_counts(COUNTS[:82])[:-1]])
    assert status == 0
    assert np.allclose(load_output()["image"], reconstruct_prefix(40), atol=1e-3)


def test_video_shows_its_newest_frame(run_watch):
    frames = np.linspace(0.9, 1, 11)[:, None, None] * IMAGE.numpy()
    scan = em.simulate(frames, PATTERNS, 5, frames=True)
    pieces = split_text(format_counts(scan.counts) + "\n", 1001)
    status, outputs, _ = run_watch("--count 64 --frames", pieces)
    assert status == 0
    assert len({output["image"].sum() for output in outputs}) > 3
    assert np.allclose(load_output()["image"], em.reconstruct(scan, "linear").image[-1], atol=1e-3)


@pytest.mark.filterwarnings("ignore:.*saturated or missing reading")
@pytest.mark.parametrize("layout", ["pairs", "blocks"])
def test_missing_readings_neither_end_nor_prolong_a_scan(run_watch, layout):
    counts = em.simulate(IMAGE, PATTERNS, 50, layout=layout).counts
    counts[9] = np.nan
    pieces = split_text(format_counts(counts) + "\n", 100)
    pieces[-1:-1] = [""] * 20
    status, _, remaining_pieces = run_watch(f"--count 64 --layout {layout}", [*pieces, *[""] * 30])
    assert status == 0
    assert 0 < len(remaining_pieces) < 30
    expected = em.reconstruct(em.Acquisition(counts, PATTERNS, layout=layout), "linear").image
    assert np.allclose(load_output()["image"], expected, atol=1e-3)


def test_blocks_of_unknown_length_have_no_output(run_watch, capsys):
    status, outputs, _ = run_watch("--layout blocks", [format_counts(COUNTS) + "\n"])
    assert (status, outputs) == (1, [])
    assert "--count" in capsys.readouterr().err


def test_invalid_file_is_reported_once_and_fails_at_the_interrupt(run_watch, capsys):
    status, _, _ = run_watch("", ["1\n2\n3x\n4\n", "5\n", "6\n"])
    captured = capsys.readouterr()
    assert status == 1
    assert len(re.findall(r"waiting: (\./)?scan.csv: line 3", captured.out)) == 1
    assert "line 3" in captured.err
    assert not Path("live.npz").exists()


def test_existing_output_requires_overwrite(run_watch):
    Path("live.npz").write_text("an earlier result")
    status, _, _ = run_watch("", [format_counts(COUNTS)])
    assert status == 1
    assert Path("live.npz").read_text() == "an earlier result"


def test_binary_file_is_not_cut_at_a_line_terminator(monkeypatch):
    counts = COUNTS.astype("<i4")
    counts[100] = 256 * (counts[100] // 256) + ord("\n")
    Path("scan.dat").write_bytes(counts.tobytes())
    # Any poll after the first would raise AttributeError.
    monkeypatch.setattr(watch, "time", None)
    assert main(f"{COMMAND} --count 64 --dtype int32".replace(".csv", ".dat").split()) == 0
    expected = em.reconstruct(em.Acquisition(counts, PATTERNS), "linear").image
    assert np.allclose(load_output()["image"], expected, atol=1e-3)
