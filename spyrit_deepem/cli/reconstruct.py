"""Reconstruct scans: SPAS, SPIHIM or ONE-PIX directories, or files of counts."""

import argparse
import gc
import re
import warnings
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from spyrit_deepem.cli.messages import (
    EXIT_FAILURE,
    EXIT_INCONSISTENT,
    describe_user_error,
    report_error,
    report_result,
    report_warning,
)
from spyrit_deepem.cli.protection import check_outputs, list_input_paths
from spyrit_deepem.cli.scans import (
    ORDERS_HELP,
    add_overwrite,
    add_scan_arguments,
    describe_scan,
    parse_size_argument,
    read_scan,
)
from spyrit_deepem.cli.watch import watch_scan

if TYPE_CHECKING:
    from spyrit_deepem.acquisition.scan import Acquisition
    from spyrit_deepem.result import Result

_FORMATS = ("npz", "tif", "ome.tif", "hdr", "png")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_FILE_HELP = {
    "--regions": "a mask, a stack of masks or a label image; writes their means, NAME_regions.csv",
    "--white": "the scan of a white reference; the result is a reflectance",
    "--dark": "a scan without illumination, to subtract",
    "--endmembers": "known spectra, as columns after one of wavelengths; the result is abundances",
}
EPILOG = f"""{ORDERS_HELP}
examples::

  spyrit-deepem reconstruct obj_cat/ -o cube.tif --report
  spyrit-deepem reconstruct leaf/ --white tile/ --regions labels.png -o leaf.hdr
  spyrit-deepem reconstruct readings.csv --size 64 --order zigzag -o image.png
  spyrit-deepem reconstruct walsh.txt --size 64 --order raster --layout differences -o image.tif
  spyrit-deepem reconstruct video.npy --size 32 --order variance -M 256 --frames -o video.tif
  spyrit-deepem reconstruct readings.npy --patterns speckle.tif -o image.tif
  spyrit-deepem reconstruct growing.csv --size 64 --order variance -o live.png --watch
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    add_argument = parser.add_argument
    add_argument("inputs", nargs="+", type=Path, metavar="INPUT", help="a directory or a file")
    add_argument(
        "-o",
        "--output",
        default=".",
        help="a file: .npz, .tif (ImageJ), .ome.tif, .hdr (ENVI) or .png (a preview); or a "
        "directory, which gets NAME_deepem.FORMAT for each input (default: the current directory)",
    )
    add_argument(
        "--format", choices=_FORMATS, default="npz", help="for an output directory (default: npz)"
    )
    add_argument(
        "--model", default="best", help="best (default), fast, linear, pinv or a checkpoint"
    )
    add_argument(
        "--prior", type=Path, metavar="FILE", help="the prior of --model linear; see fit-prior"
    )
    add_argument(
        "--report", action="store_true", help="also write a one-page report, NAME_report.png"
    )
    add_argument(
        "--uncertainty", action="store_true", help="also estimate each pixel's standard deviation"
    )
    add_argument(
        "--no-corrections",
        dest="corrections",
        action="store_false",
        help="use the readings as they are, without correcting drift, outliers or other faults",
    )
    add_argument(
        "--range", type=float, nargs=2, metavar=("FROM", "TO"), help="wavelengths to keep, in nm"
    )
    add_argument("--bin", type=int, default=1, metavar="N", help="sum N neighbouring channels")
    add_argument(
        "--grid", type=parse_size_argument, metavar="SIZE", help="reconstruct on a finer grid"
    )
    add_argument("--separate", action="store_true", help="reconstruct each channel and frame alone")
    add_argument(
        "--watch",
        action="store_true",
        help="follow a growing file and update the output, until the scan is complete or Ctrl-C",
    )
    add_argument("--device", help="cpu (default) or cuda")
    add_overwrite(parser)
    add_argument = parser.add_argument_group("numbers with error bars").add_argument
    add_argument("--psf", metavar="STD_OR_FILE", help="the blur: a Gaussian in pixels, or a kernel")
    for name, description in _FILE_HELP.items():
        add_argument(name, type=Path, metavar="FILE", help=description)
    add_scan_arguments(parser)


def _is_output_file(output: str) -> bool:
    path = Path(output)
    is_directory = path.is_dir() or output.endswith(("/", "\\"))
    return bool(path.suffix) and not is_directory


def _choose_output_path(
    input_path: Path, options: argparse.Namespace, used_paths: Sequence[Path]
) -> Path:
    if _is_output_file(options.output):
        return Path(options.output)
    stem = input_path.stem if input_path.is_file() else input_path.resolve().name
    output_path = Path(options.output, f"{stem}_deepem.{options.format}")
    # Inputs with one name in several directories must not share an output.
    duplicate_number = 1
    while output_path in used_paths:
        duplicate_number += 1
        output_path = Path(options.output, f"{stem}_{duplicate_number}_deepem.{options.format}")
    return output_path


def _reconstruct_scan(
    options: argparse.Namespace, scan: "Acquisition", uncertainty: bool
) -> "Result":
    """Call :func:`reconstruct` with the command's options, and the files that they name."""
    from spyrit_deepem.io.annotations import read_endmembers, read_planes
    from spyrit_deepem.reconstruction import reconstruct

    single_frame_options = argparse.Namespace(**vars(options) | {"frames": False})
    psf = options.psf
    if psf is not None:
        psf = float(psf) if _NUMBER.fullmatch(psf) else read_planes(Path(psf), "psf")
    endmembers = options.endmembers
    if endmembers is not None:
        wavelengths = scan.select(options.range).wavelengths
        if wavelengths is None or options.bin != 1:
            raise ValueError("--endmembers requires a scan with wavelengths, and no --bin")
        endmembers = read_endmembers(endmembers, wavelengths)
    return reconstruct(
        scan,
        options.model,
        prior=options.prior,
        joint=not options.separate,
        uncertainty=uncertainty,
        corrections=options.corrections,
        wavelength_range=options.range,
        binning=options.bin,
        size=options.grid,
        psf=psf,
        white=options.white and read_scan(options.white, single_frame_options),
        dark=options.dark and read_scan(options.dark, single_frame_options),
        endmembers=endmembers,
        device=options.device,
    )


def _reconstruct_input(
    input_path: Path,
    output_path: Path,
    protected_paths: Sequence[Path],
    options: argparse.Namespace,
) -> bool:
    """Reconstruct one scan, write its outputs, and return whether the image is inconsistent."""
    from spyrit_deepem.io.annotations import read_planes
    from spyrit_deepem.io.writing import list_result_files, split_result_name

    stem, _ = split_result_name(output_path)
    report_path = output_path.with_name(f"{stem}_report.png")
    table_path = output_path.with_name(f"{stem}_regions.csv")
    regions = options.regions and read_planes(options.regions, "regions")
    written_paths = [output_path]
    if options.report:
        written_paths.append(report_path)
    if regions is not None:
        written_paths.append(table_path)
    # The report of a replaced result would describe another image.
    stale_paths = [report_path] if output_path.exists() else []
    outputs = [*list_result_files(output_path), *written_paths, *stale_paths]
    check_outputs(outputs, protected_paths, options.overwrite)
    reconstruct_scan = partial(_reconstruct_scan, options)
    if options.watch:
        result = watch_scan(input_path, output_path, options, reconstruct_scan)
    else:
        result = reconstruct_scan(read_scan(input_path, options), options.uncertainty)
    means = None if regions is None else result.measure_regions(regions)
    if means is not None:
        means.save(table_path, overwrite=options.overwrite)
    result.save(output_path, overwrite=options.overwrite or options.watch)
    for path in stale_paths:
        path.unlink(missing_ok=True)
    if options.report:
        result.save_report(report_path, regions=regions, overwrite=options.overwrite)
    written_files = " and ".join(map(str, written_paths))
    shape_text = "×".join(map(str, result.image.shape))
    descriptions = [shape_text, describe_scan(result.scan)]
    if result.rank > 0:
        descriptions.append(f"spectral rank {result.rank}")
    report_result(f"wrote {written_files}: {', '.join(descriptions)}")
    if means is not None and means.mean.size == len(means.labels):
        for line in str(means).splitlines():
            report_result(f"  {line}")
    for diagnostic in result.diagnostics:
        report_result(f"  {diagnostic}")
    return any(diagnostic.kind == "inconsistent" for diagnostic in result.diagnostics)


def run_command(options: argparse.Namespace) -> int:
    """Reconstruct each input, and return 1 if any failed, or else 3 if any is inconsistent."""
    from tqdm import tqdm

    from spyrit_deepem.solvers.cache import get_operator_cache

    input_count = len(options.inputs)
    if input_count > 1 and _is_output_file(options.output):
        raise ValueError(f"{input_count} inputs require an output directory, got {options.output}")
    if input_count > 1 and options.watch:
        raise ValueError(f"--watch follows one input, got {input_count}")
    protected_paths = list_input_paths(options)
    used_paths: list[Path] = []
    failure_count = 0
    inconsistent_count = 0
    has_failed = False
    # With disable=None, the progress bar is shown on terminals only.
    disable_progress = True if input_count == 1 else None
    for input_path in tqdm(options.inputs, unit="scan", disable=disable_progress):
        if has_failed:
            # Release the last operator's memory, in case an allocation failure was the cause.
            # Its cache entries refer to the cache, so only the garbage collector frees them.
            get_operator_cache.cache_clear()
            gc.collect()
            has_failed = False
        with warnings.catch_warnings(record=True) as caught_warnings:
            try:
                output_path = _choose_output_path(input_path, options, used_paths)
                used_paths.append(output_path)
                inconsistent_count += _reconstruct_input(
                    input_path, output_path, protected_paths, options
                )
            except Exception as error:
                message = describe_user_error(error)
                report_error(message if str(input_path) in message else f"{input_path}: {message}")
                failure_count += 1
                has_failed = True
                continue
        for warning in caught_warnings:
            report_warning(f"{input_path}: {warning.message}")
    if failure_count:
        return EXIT_FAILURE
    return EXIT_INCONSISTENT if inconsistent_count else 0
