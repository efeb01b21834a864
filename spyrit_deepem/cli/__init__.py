"""The ``spyrit-deepem`` command.

Each command is a module with ``add_arguments(parser)`` and ``run_command(options)``, whose
docstring is its help. A command converts arguments and files to calls of the Python interface, and
imports torch only when it runs, so help is instant. ``scans`` declares the arguments that describe
a scan, ``protection`` keeps outputs from replacing inputs, and ``messages`` has the exit statuses.
Invalid input gives a one-line error; any other exception is a bug, and keeps its traceback.
"""

import argparse
import io
import sys
import warnings
from collections.abc import Sequence

from spyrit_deepem import __version__
from spyrit_deepem.cli import (
    benchmark,
    calibrate,
    demo,
    export,
    fit_prior,
    patterns,
    plan,
    reconstruct,
    simulate,
    train,
)
from spyrit_deepem.cli.messages import (
    EXIT_FAILURE,
    EXIT_INTERRUPTED,
    describe_user_error,
    report_error,
    report_warning,
)

_COMMANDS = (
    demo,
    reconstruct,
    plan,
    patterns,
    simulate,
    calibrate,
    fit_prior,
    train,
    export,
    benchmark,
)


class _HelpFormatter(argparse.RawDescriptionHelpFormatter):
    """Hides the markup of literal blocks, which the manual's page of commands requires."""

    def format_help(self) -> str:
        return super().format_help().replace("::\n", ":\n")


def build_parser() -> argparse.ArgumentParser:
    """Build the parser of all commands."""
    parser = argparse.ArgumentParser(
        prog="spyrit-deepem", description="Deep EM reconstruction for single-pixel cameras."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in _COMMANDS:
        module_name = module.__name__.removeprefix(f"{__name__}.")
        subparser = subparsers.add_parser(
            module_name.replace("_", "-"),
            help=module.__doc__,
            description=module.__doc__,
            epilog=getattr(module, "EPILOG", None),
            formatter_class=_HelpFormatter,
        )
        module.add_arguments(subparser)
        subparser.set_defaults(run_command=module.run_command)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A redirected stream on Windows has a legacy code page, which lacks symbols such as α.
        sys.stdout.reconfigure(errors="backslashreplace")
    options = build_parser().parse_args(arguments)
    from spyrit_deepem.utils.allocator import retain_freed_memory

    retain_freed_memory()
    with warnings.catch_warnings():
        warnings.showwarning = report_warning
        try:
            return int(options.run_command(options) or 0)
        except KeyboardInterrupt:
            report_error("interrupted")
            return EXIT_INTERRUPTED
        except Exception as error:
            report_error(describe_user_error(error))
            return EXIT_FAILURE
