import io
import subprocess
import sys

import pytest

import spyrit_deepem as em
from spyrit_deepem.acquisition.layouts import LAYOUTS
from spyrit_deepem.cli import main
from spyrit_deepem.cli.messages import report_result
from spyrit_deepem.cli.scans import LAYOUT_NAMES
from spyrit_deepem.operators.orders import NAMED_ORDERS

HELP_PROGRAM = """
import contextlib, sys
from spyrit_deepem.cli import main
with contextlib.suppress(SystemExit):
    main(["reconstruct", "--help"])
assert not {"torch", "numpy"} & set(sys.modules)
"""


def test_help_explains_every_order_and_layout_without_importing_torch():
    help_text = subprocess.check_output([sys.executable, "-c", HELP_PROGRAM], encoding="utf-8")
    assert tuple(LAYOUTS) == LAYOUT_NAMES
    for name in (*NAMED_ORDERS, *LAYOUTS):
        assert f"\n  {name} " in help_text
    assert "::" not in help_text


def test_version_is_that_of_the_package(capsys):
    with pytest.raises(SystemExit):
        main(["--version"])
    assert capsys.readouterr().out == f"spyrit-deepem {em.__version__}\n"


def test_programming_error_keeps_its_traceback(monkeypatch):
    def raise_runtime_error(options):
        raise RuntimeError("shape mismatch")

    monkeypatch.setattr("spyrit_deepem.cli.calibrate.run_command", raise_runtime_error)
    with pytest.raises(RuntimeError, match="shape mismatch"):
        main(["calibrate", "scan.npz", "-o", "detector.npz"])


def test_result_is_escaped_for_a_stream_with_a_legacy_code_page(monkeypatch):
    stream = io.TextIOWrapper(io.BytesIO(), "cp1252")
    monkeypatch.setattr(sys, "stdout", stream)
    monkeypatch.setattr("spyrit_deepem.cli.plan.run_command", lambda _: report_result("α"))
    assert main(["plan", "scan.npz"]) == 0
    assert stream.buffer.getvalue().strip() == rb"\u03b1"


def test_help_is_escaped_for_a_stream_with_a_legacy_code_page(monkeypatch):
    stream = io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True)
    monkeypatch.setattr(sys, "stdout", stream)
    monkeypatch.setattr("spyrit_deepem.cli.plan.__doc__", "α")
    with pytest.raises(SystemExit, match="0"):
        main(["plan", "--help"])
    assert rb"\u03b1" in stream.buffer.getvalue()
