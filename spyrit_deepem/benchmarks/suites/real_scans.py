"""Real scans, scored on data whose noise is independent of the readings that a method receives.

The inverse of a whole scan is no reference: it shares the scan's noise, so it rewards a method
that keeps that noise.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from spyrit_deepem import Acquisition, HadamardPatterns, read, reconstruct
from spyrit_deepem.acquisition.layouts import demodulate_readings
from spyrit_deepem.benchmarks.config import BenchmarkConfig
from spyrit_deepem.benchmarks.real_data import extract_pairs, select_patterns
from spyrit_deepem.benchmarks.table import Row, Table
from spyrit_deepem.operators.orders import NAMED_ORDERS
from spyrit_deepem.plotting.grids import Panels, save_panels

#: The percentages of the patterns that are kept: the usual compression, and a strong one.
_PERCENTAGES = (25, 10)
#: The image sides that are tried for raw counts, which record none.
_RAW_SIDES = (16, 32, 64, 128, 256)
#: ``NAME_reference.npy`` is an image of the scene of the scan ``NAME``, from other readings.
#: Its pixels that are NaN are not scored.
_REFERENCE_SUFFIX = "_reference.npy"
_TITLES = {
    "reference": "PSNR in dB / correlation with an independent image, with gain and offset fitted",
    "25": "Gain in dB over the plain inverse on the withheld patterns, with 25 % of the patterns",
    "10": "Gain in dB over the plain inverse on the withheld patterns, with 10 % of the patterns",
}


def _invert_scan(scan: Acquisition) -> Tensor:
    return torch.from_numpy(reconstruct(scan, "pinv", corrections=False).image)


def _measure_roughness(scan: Acquisition) -> float:
    image = _invert_scan(scan)
    return float(image.diff(dim=-2).square().sum() + image.diff(dim=-1).square().sum())


def _read_scan(path: Path) -> Acquisition:
    """Read a scan; raw counts of one square image, in the order that gives the smoothest image."""
    try:
        return read(path)
    except ValueError:
        for side in _RAW_SIDES:
            with contextlib.suppress(ValueError):
                scans = [read(path, size=side, order=order) for order in NAMED_ORDERS]
                if scans[0].patterns.count == side**2 and len(scans[0].passes) == 1:
                    return min(scans, key=_measure_roughness)
        raise


def _find_scans(path: Path, skipped_rows: list[Row]) -> Iterator[tuple[Path, Acquisition]]:
    """Yield the scans at or below ``path``, and list the other files in ``skipped_rows``."""
    try:
        yield path, _read_scan(path)
    except (ValueError, OSError) as error:
        if path.is_dir():
            for child in sorted(path.iterdir()):
                yield from _find_scans(child, skipped_rows)
        elif not path.name.endswith(_REFERENCE_SUFFIX):
            skipped_rows.append({"file": path.name, "reason": error})


def _run_models(config: BenchmarkConfig, scan: Acquisition) -> tuple[dict[str, Tensor], Row]:
    """Return the image of each method, and the cell with the scan's diagnostics."""
    images = {"plain inverse": _invert_scan(scan)}
    for model in config.models:
        result = reconstruct(scan, model, device=config.device)
        images[model] = torch.from_numpy(result.image)
    return images, {"diagnostics": ", ".join(item.kind for item in result.diagnostics)}


def _score_withheld_patterns(
    config: BenchmarkConfig, scan: Acquisition, percentage: int
) -> tuple[Row, Panels]:
    """Keep the first patterns of the ``"variance"`` order, in the order of their acquisition."""
    counts, patterns = extract_pairs(scan)
    counts = counts[counts.isfinite().all(1)].mean(0)
    if patterns.count < patterns.pixel_count or counts.isnan().any():
        raise ValueError(f"expected a channel with all Hadamard pairs, got {scan!r}")
    first_patterns = HadamardPatterns(patterns.shape, round(percentage / 100 * patterns.count))
    is_kept = torch.isin(patterns.indices, first_patterns.indices)
    kept_patterns = HadamardPatterns(patterns.shape, order=patterns.indices[is_kept])
    images, row = _run_models(config, select_patterns(counts, patterns, kept_patterns))
    values = demodulate_readings(counts, patterns)
    for model in config.models:
        errors = patterns.measure(images[model]) - values
        row[model] = float(20 * torch.log10(values[~is_kept].norm() / errors[~is_kept].norm()))
    return row, {"complete scan": patterns.pseudo_inverse(values), **images}


def _score_reference(config: BenchmarkConfig, scan: Acquisition, path: Path) -> tuple[Row, Panels]:
    """Score the residual of a fit of gain and offset, because the reference has its own units."""
    reference = torch.from_numpy(np.load(path))
    if scan.batch_shape or reference.shape != scan.patterns.shape:
        raise ValueError(f"{path.name} has shape {tuple(reference.shape)}; the scan is {scan!r}")
    images, row = _run_models(config, scan)
    is_valid = reference.isfinite()
    truth = reference[is_valid].numpy()
    for name, image in images.items():
        correlation = np.corrcoef(image[is_valid], truth)[0, 1]
        squared_error = truth.var() * (1 - correlation**2)
        row[name] = f"{10 * np.log10(np.ptp(truth) ** 2 / squared_error):.2f} / {correlation:.3f}"
    return row, {"reference": reference.where(is_valid, reference.nanmean()), **images}


def _score_scan(
    config: BenchmarkConfig, path: Path, scan: Acquisition
) -> Iterator[tuple[str, Row, Panels]]:
    """Yield the name of each applicable table, with the scan's row and its panels."""
    reference_path = path.with_name(path.stem + _REFERENCE_SUFFIX)
    if reference_path.exists():
        yield "reference", *_score_reference(config, scan, reference_path)
    for percentage in config.select_value(_PERCENTAGES, quick=_PERCENTAGES[:1]):
        yield str(percentage), *_score_withheld_patterns(config, scan, percentage)


def _stretch_contrast(panels: Panels) -> Panels:
    return {name: (image - image.min()) / np.ptp(image.numpy()) for name, image in panels.items()}


def run_suite(config: BenchmarkConfig) -> Iterator[Table]:
    """Score the models on every scan below ``config.data_directory``.

    A complete Hadamard scan is cut, and scored on the withheld patterns, for which the plain
    inverse predicts zero. Any scan of one image is scored against its reference, if it has one.

    Raises:
        ValueError: If no directory is given, or it has no such scan.
    """
    if config.data_directory is None:
        raise ValueError("the real-scans suite requires a directory of scans (--data)")
    rows, panel_rows = defaultdict(list), defaultdict(list)
    skipped_rows: list[Row] = []
    for path, scan in list(_find_scans(config.data_directory, skipped_rows)):
        try:
            for table_name, row, panels in _score_scan(config, path, scan):
                rows[table_name].append({"scan": path.name, **row})
                panel_rows[table_name].append(_stretch_contrast(panels))
        except ValueError as error:
            skipped_rows.append({"file": path.name, "reason": error})
    if not rows:
        raise ValueError(f"{config.data_directory} contains no complete Hadamard scan or reference")
    for name in rows:
        figure_path = config.create_output_path(f"real-scans-{name}.png")
        save_panels(panel_rows[name], _TITLES[name], figure_path)
        yield Table(_TITLES[name], rows[name])
    if skipped_rows:
        yield Table("Files that are not scored on withheld patterns", skipped_rows)
