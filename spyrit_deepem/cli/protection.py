"""Protection of a command's inputs from ``--overwrite``."""

import argparse
import os
from collections.abc import Iterable
from pathlib import Path

#: The options, of any command, whose value may be a file to read.
_FILE_OPTIONS = (
    *("scene", "order", "patterns", "wavelengths", "calibration", "model", "prior"),
    *("regions", "psf", "endmembers"),
)


def list_input_paths(options: argparse.Namespace) -> list[Path]:
    """List the existing files and directories that a command reads."""
    from spyrit_deepem.io.scans.reading import list_scan_files

    references = filter(None, [getattr(options, name, None) for name in ("white", "dark")])
    scan_paths = [*getattr(options, "inputs", []), *references]
    values = [getattr(options, name, None) for name in _FILE_OPTIONS]
    # Unlike the methods of Path, these functions accept any name. "best" may also be a directory.
    paths = [Path(value) for value in values if value and os.path.isfile(value)]  # noqa: PTH113
    for scan_path in scan_paths:
        paths += filter(os.path.exists, [scan_path, *list_scan_files(scan_path)])
    return paths


def check_outputs(outputs: Iterable[Path], inputs: Iterable[Path], overwrite: bool) -> None:
    """Check that each output is new, or may be replaced.

    Args:
        outputs: The files that the command may write or remove.
        inputs: The existing files and directories that it reads.
        overwrite: Whether existing files other than inputs may be replaced.

    Raises:
        FileExistsError: If an output exists and ``overwrite`` is false.
        ValueError: If an existing output is an input, or is inside an input directory.
    """
    from spyrit_deepem.utils.files import check_output_path

    existing_outputs = [output for output in outputs if output.exists()]
    for input_path in inputs:
        for output in existing_outputs:
            if output.samefile(input_path):
                raise ValueError(f"the output {output} is an input, which is never replaced")
            # The output may be a link, and its directory may be reached through one.
            target_path = output.resolve()
            link_path = output.parent.resolve() / output.name
            parents = {*target_path.parents, *link_path.parents}
            if any(parent.samefile(input_path) for parent in parents):
                raise ValueError(
                    f"the output {output} exists inside the input directory {input_path}, "
                    "whose files are never replaced; choose another output"
                )
    for output in existing_outputs:
        check_output_path(output, overwrite)
