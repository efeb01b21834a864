"""The time and the peak memory of ``spyrit-deepem`` commands, on simulated files."""

import contextlib
import io
import runpy
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial

from spyrit_deepem.benchmarks.config import BenchmarkConfig
from spyrit_deepem.benchmarks.table import Row, Table
from spyrit_deepem.benchmarks.timing import format_duration, run_in_subprocess

#: Writes input files to the working directory, and yields each description with its command.
InputWriter = Callable[[BenchmarkConfig], Iterator[tuple[str, str]]]


def run_command(command: str) -> Row:
    """Run ``python -m spyrit_deepem`` in this process, and discard its standard output.

    Raises:
        OSError: If the command fails.
    """
    sys.argv = ["spyrit-deepem", *command.split(), "--output", "output.tif", "--overwrite"]
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            runpy.run_module("spyrit_deepem", run_name="__main__")
    except SystemExit as status:
        if status.code:
            raise OSError(f"{command!r} failed with exit status {status.code}") from None
    return {"command": f"`{command}`"}


def build_command_table(config: BenchmarkConfig, write_inputs: InputWriter) -> Table:
    """Run each command of ``write_inputs`` once, in a new process and a temporary directory."""
    rows = []
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        for description, command in write_inputs(config):
            start_time = time.perf_counter()
            row = run_in_subprocess(partial(run_command, command))
            duration = format_duration(time.perf_counter() - start_time)
            rows.append({"input": description, **row, "time": duration})
    return Table("The command line, from the start of Python to a saved TIFF file", rows)
