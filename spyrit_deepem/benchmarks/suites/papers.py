"""The tables and the simulated figures of both papers, from networks that this suite trains."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from spyrit_deepem import Acquisition, HadamardPatterns, read_squares, simulate
from spyrit_deepem.benchmarks import published
from spyrit_deepem.benchmarks.baselines.methods import Method, build_self_calibrated_method
from spyrit_deepem.benchmarks.baselines.total_variation import reconstruct_tv, tune_tv_weight
from spyrit_deepem.benchmarks.baselines.trainer import (
    DEEP_EM_NETWORKS,
    NETWORKS,
    TAYLOR_NETWORKS,
    train_network,
)
from spyrit_deepem.benchmarks.case import REFERENCE_ALPHA, build_camera
from spyrit_deepem.benchmarks.config import BenchmarkConfig
from spyrit_deepem.benchmarks.scoring import Metric, PublishedScores, format_score, score_methods
from spyrit_deepem.benchmarks.suites.quality import build_solver_table
from spyrit_deepem.benchmarks.table import Table
from spyrit_deepem.deepinv.physics import separate_halves
from spyrit_deepem.metrics import global_ssim, psnr, range_psnr
from spyrit_deepem.plotting.grids import build_comparison_panels, save_panels
from spyrit_deepem.scenes import cells
from spyrit_deepem.training.tiles import TilePool

#: Bounds the memory of TV's iterations on large test sets.
_TV_BATCH_SIZE = 64


@dataclass(frozen=True)
class _Paper:
    """The protocol of a paper's Table 1.

    Attributes:
        title: The paper and its metrics.
        network_names: The networks to train. The first one determines the patterns.
        alphas: The light levels. The figure shows the lowest, at which the methods differ most.
        metrics: The metrics, with their published scores.
    """

    title: str
    network_names: Sequence[str]
    alphas: Sequence[float]
    metrics: Mapping[Metric, PublishedScores]


_PAPERS = {
    "taylor": _Paper(
        "Taylor paper: PSNR in dB",
        list(TAYLOR_NETWORKS),
        published.TAYLOR_ALPHAS,
        {psnr: published.TAYLOR_PSNR},
    ),
    "deep-em": _Paper(
        "Deep EM paper: range-based PSNR in dB / single-window SSIM",
        list(DEEP_EM_NETWORKS),
        published.DEEP_EM_ALPHAS,
        {range_psnr: published.DEEP_EM_PSNR, global_ssim: published.DEEP_EM_SSIM},
    ),
}


def _build_tv_method(config: BenchmarkConfig, patterns: HadamardPatterns) -> Method:
    """Wrap deepinv's TV, with its weight tuned on training images at the scan's light level."""
    tuning_images = config.load_train_images(config.select_value(16, quick=2), patterns.shape[0])

    def reconstruct_scan(scan: Acquisition, alpha: float) -> Tensor:
        camera = build_camera(patterns, alpha, config.device)
        weight = tune_tv_weight(tuning_images[:, None].to(config.device), camera)
        counts = scan.get_count_rows(slice(None))[:, None].to(config.device)
        batches = separate_halves(counts / alpha).split(_TV_BATCH_SIZE)
        return torch.cat([reconstruct_tv(y, camera, weight) for y in batches])[:, 0].cpu()

    return reconstruct_scan


def _load_yeast_image(config: BenchmarkConfig) -> Tensor:
    """Load a green and a red channel ``(2, size, size)``, each with a maximum of 1."""
    size, path = config.select_size(), config.yeast_path
    channels = cells(2, size) if path is None else torch.from_numpy(read_squares(path, size, 2))
    if len(channels) != 2:
        raise ValueError(f"{path} has {len(channels)} channel; --yeast expects shape (n, 2, h, w)")
    return channels / channels.amax((1, 2), keepdim=True)


def _convert_to_rgb(channels: Tensor) -> Tensor:
    green, red = channels
    return torch.stack([red, green, torch.zeros_like(green)], -1)


def _draw_yeast_figure(
    config: BenchmarkConfig, methods: Mapping[str, Method], patterns: HadamardPatterns
) -> None:
    truth = _load_yeast_image(config)
    panels = {"Truth": _convert_to_rgb(truth)}
    for name, method in methods.items():
        estimate = method(simulate(truth, patterns, REFERENCE_ALPHA), REFERENCE_ALPHA)
        published_scores = published.YEAST_PSNR.get(name, (None, None))
        green, red = map(format_score, range_psnr(estimate, truth), published_scores)
        panels[f"{name}\ngreen {green} dB\nred {red} dB"] = _convert_to_rgb(estimate)
    title = f"Deep EM paper, Figure 2: α = {REFERENCE_ALPHA} (published, for its own image)"
    save_panels([panels], title, config.create_output_path("yeast.png"))


def _reproduce_paper(config: BenchmarkConfig, pool: TilePool, paper_name: str) -> Table:
    """Build a paper's Table 1, and draw its simulated figures."""
    paper = _PAPERS[paper_name]
    images = config.load_test_images(config.select_size())
    baselines = {name: train_network(config, pool, name) for name in paper.network_names}
    patterns = baselines[paper.network_names[0]].patterns
    assert patterns is not None
    methods = {name: baseline.method for name, baseline in baselines.items()}
    if paper_name == "taylor":
        methods["TV"] = _build_tv_method(config, patterns)
    else:
        methods |= {
            name: build_self_calibrated_method(name, config.device) for name in config.models
        }
        _draw_yeast_figure(config, methods, patterns)
    alpha = paper.alphas[0]
    scan = simulate(images[:1], patterns, alpha)
    estimates = {name: method(scan, alpha) for name, method in methods.items()}
    panels = build_comparison_panels(estimates, images[0], f"Truth\nα = {alpha}")
    save_panels([panels], paper.title, config.create_output_path(f"{paper_name}.png"))
    rows = score_methods(methods, images, patterns, paper.alphas, paper.metrics)
    for row, baseline in zip(rows, baselines.values(), strict=False):
        row["training steps"] = baseline.step_count
    return Table(f"{paper.title} (published) on {config.describe_images(images)}", rows)


def run_suite(config: BenchmarkConfig) -> Iterator[Table]:
    """Train, score and draw. A later run resumes from the checkpoints in the output directory.

    With ``config.networks``, only those networks are trained and none is scored, so that the
    training can be divided among several runs. The papers' experimental figures require SPIHIM
    scans: see the suite ``scan``.

    Raises:
        ValueError: If ``config.networks`` contains an unknown name, or the yeast image is invalid.
    """
    for name in config.networks:
        if name not in NETWORKS:
            raise ValueError(f"unknown network {name!r}; expected one of {', '.join(NETWORKS)}")
    # An invalid image raises before the training starts.
    _load_yeast_image(config)
    pool = TilePool([config.load_training_data()], config.select_size())
    if config.networks:
        counts = {name: train_network(config, pool, name).step_count for name in config.networks}
        yield Table("Training steps of each network", [dict(counts)])
        return
    if "taylor" in config.papers:
        yield build_solver_table(config, config.select_size())
    for paper_name in config.papers:
        yield _reproduce_paper(config, pool, paper_name)
