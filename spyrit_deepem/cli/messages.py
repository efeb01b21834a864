"""One-line messages for the terminal, and exit statuses."""

import re
import sys
from typing import TextIO

EXIT_FAILURE = 1
#: A result was written, but its image does not explain the readings.
EXIT_INCONSISTENT = 3
#: The shell's convention for SIGINT.
EXIT_INTERRUPTED = 130
#: The exceptions of bad input, a full disk or a missing extra. Any other is a bug.
_USER_ERRORS = (ValueError, OSError, ArithmeticError, ModuleNotFoundError)
#: torch reports a failed allocation as a RuntimeError, whose text depends on the backend.
_ALLOCATION_FAILURE = re.compile(
    r"(allocate|enough|out of) memory|bad_alloc|could not create a (primitive|memory)",
    re.IGNORECASE,
)


def describe_user_error(error: Exception) -> str:
    """Describe an error that the input or the machine caused.

    Raises:
        Exception: ``error`` itself if it is a bug, so that its traceback is shown.
    """
    description = str(error) or type(error).__name__
    mentions_allocation = _ALLOCATION_FAILURE.search(description) is not None
    is_torch_allocation_failure = isinstance(error, RuntimeError) and mentions_allocation
    if isinstance(error, MemoryError) or is_torch_allocation_failure:
        return f"out of memory: {description}"
    if isinstance(error, _USER_ERRORS):
        return description
    raise error


def _write_line(text: str, stream: TextIO) -> None:
    """Write one line above any progress bar."""
    from tqdm import tqdm

    tqdm.write(" ".join(text.splitlines()), stream)
    stream.flush()


def report_result(message: str) -> None:
    """Print a line on standard output."""
    _write_line(message, sys.stdout)


def report_error(message: str) -> None:
    """Print the cause of a failure on standard error."""
    _write_line(f"spyrit-deepem: error: {message}", sys.stderr)


def report_warning(message: object, *_: object, **__: object) -> None:
    """Print a warning on standard error; the signature is that of ``warnings.showwarning``."""
    _write_line(f"spyrit-deepem: warning: {message}", sys.stderr)
