"""The papers' experimental comparison, on a real scan that contains their patterns."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from spyrit_deepem import Acquisition, HadamardPatterns, StationaryPrior, reconstruct
from spyrit_deepem.benchmarks.baselines.methods import build_linear_model
from spyrit_deepem.benchmarks.config import BenchmarkConfig
from spyrit_deepem.benchmarks.real_data import extract_pairs, select_patterns
from spyrit_deepem.benchmarks.table import Row, Table
from spyrit_deepem.metrics import psnr
from spyrit_deepem.networks.checkpoint import load_model
from spyrit_deepem.networks.model import Model
from spyrit_deepem.networks.papers import FIRST_STEP_NAMES, PaperModel
from spyrit_deepem.plotting.grids import build_comparison_panels, save_panels

#: The reference image averages this many channels on each side of the brightest one.
_REFERENCE_RADIUS = 32


def run_suite(config: BenchmarkConfig) -> Iterator[Table]:
    """Compare one channel from a quarter of the patterns with many channels from all of them.

    Raises:
        ValueError: If ``config.scan`` is not a scan of Hadamard pairs, or a model was built for
            another image size.
    """
    scan = config.scan
    if scan is None:
        raise ValueError("the suite 'scan' requires --scan, such as a SPIHIM directory")

    def reconstruct_image(acquisition: Acquisition, model: str | Model) -> Tensor:
        image = torch.from_numpy(reconstruct(acquisition, model, device=config.device).image)
        return image.flip(0, 1) if scan.upside_down else image

    counts, scanned_patterns = extract_pairs(scan)
    channel = int((counts[:, 0::2] - counts[:, 1::2]).nan_to_num().abs().amax(1).argmax())
    neighbors = counts[max(0, channel - _REFERENCE_RADIUS) : channel + _REFERENCE_RADIUS + 1]
    reference = reconstruct_image(Acquisition(neighbors.nanmean(0), scanned_patterns), "linear")
    reference /= reference.max()

    shape = scanned_patterns.shape
    default_patterns = HadamardPatterns(shape, min(scanned_patterns.count, reference.numel() // 4))
    prior = StationaryPrior.natural(shape)
    models = {name: build_linear_model(name, default_patterns, prior) for name in FIRST_STEP_NAMES}
    images = {}
    rows: list[Row] = []
    for name, model in (models | {name: load_model(name) for name in config.models}).items():
        patterns = model.patterns if isinstance(model, PaperModel) else default_patterns
        if patterns.shape != shape:
            raise ValueError(f"model {name!r} is for shape {patterns.shape}; the scan has {shape}")
        partial_scan = select_patterns(counts[channel], scanned_patterns, patterns)
        image = reconstruct_image(partial_scan, model)
        image *= reference.mean() / image.mean()
        images[Path(name).stem] = image
        rows.append({"method": name, "M": patterns.count, "PSNR": float(psnr(image, reference))})
    title = f"Channel {channel}, against all patterns of {len(neighbors)} adjacent channels"
    panels = build_comparison_panels(images, reference, "Reference")
    save_panels([panels], title, config.create_output_path("scan.png"))
    yield Table(title, rows)
