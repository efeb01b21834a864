"""The gain of the models over ``"linear"``, by size, order, sampling ratio and light level."""

import math
from collections.abc import Iterator
from itertools import product
from statistics import fmean
from typing import NamedTuple

import numpy as np
from torch import Tensor

from spyrit_deepem import HadamardPatterns, reconstruct, simulate
from spyrit_deepem.benchmarks.config import QUICK_SIZE, BenchmarkConfig
from spyrit_deepem.benchmarks.table import Row, Table
from spyrit_deepem.metrics import psnr
from spyrit_deepem.operators.orders import NAMED_ORDERS

#: The range of scans that the shipped models are trained for.
_SIZES = (16, 32, 64, 128, 256, 512, 1024)
_ALPHAS = (0.5, 5.0, 50.0, 1000.0, math.inf)
#: The order, the sampling ratio and α. A complete scan is the same in every order.
_CONDITIONS = [*product(NAMED_ORDERS, (0.02, 0.1, 0.25), _ALPHAS)]
_CONDITIONS += product(["variance"], [1.0], _ALPHAS)
_QUICK_CONDITIONS = [("variance", 0.25, 5.0), ("raster", 0.1, math.inf)]
#: The most pixels per condition: all test images if they are small, and a few if they are large.
_MAX_PIXEL_COUNT = 2**18
#: Sets with fewer pixels are scanned repeatedly, so that no single noise draw decides a score.
_MIN_PIXEL_COUNT = 2**16
#: Above this PSNR in dB, differences between models are float32 round-off.
_MAX_PSNR = 100


class _Score(NamedTuple):
    """A model's result in one condition. Scores are ordered by their PSNR gain."""

    gain: float
    condition: str
    flux_error: float
    is_typical: bool


def _score_model(
    config: BenchmarkConfig, model: str, images: Tensor, order: str, ratio: float, alpha: float
) -> _Score:
    size = images.shape[-1]
    scan = simulate(images, HadamardPatterns(size, max(1, round(ratio * size**2)), order), alpha)
    white_level = 1 if math.isinf(alpha) else alpha
    estimates = [reconstruct(scan, name, device=config.device).image for name in (model, "linear")]
    scores = psnr(np.stack(estimates) / white_level, images).clamp_max(_MAX_PSNR).mean(1)
    flux_error = float(estimates[0].sum() / white_level / images.sum() - 1)
    # The low frequencies are measured, and the linear image is not already exact.
    is_typical = (
        ratio >= 0.1 and order in ("variance", "square") and (ratio, alpha) != (1, math.inf)
    )
    condition = f"{order}, {ratio:.0%}, α={alpha:g}"
    return _Score(float(scores[0] - scores[1]), condition, flux_error, is_typical)


def _summarize_model(config: BenchmarkConfig, size: int, model: str) -> Row:
    images = config.load_test_images(size)[: max(1, _MAX_PIXEL_COUNT // size**2)]
    images = images.repeat(
        config.select_value(max(1, _MIN_PIXEL_COUNT // images.numel()), quick=1), 1, 1
    )
    conditions = config.select_value(_CONDITIONS, _QUICK_CONDITIONS)
    scores = [_score_model(config, model, images, *condition) for condition in conditions]
    typical_scores = [score for score in scores if score.is_typical]
    return {
        "side": size,
        "model": model,
        "mean, typical": f"{fmean(score.gain for score in typical_scores):+.2f}",
        "lowest, typical": "{0.gain:+.2f} ({0.condition})".format(min(typical_scores)),
        "lowest of all": "{0.gain:+.2f} ({0.condition})".format(min(scores)),
        "flux bias": f"{fmean(score.flux_error for score in scores):+.2%}",
    }


def run_suite(config: BenchmarkConfig) -> Iterator[Table]:
    """Report the mean and the lowest gain at each image size."""
    sizes = config.sizes or config.select_value(_SIZES, quick=[QUICK_SIZE])
    title = (
        "PSNR above 'linear' in dB: every named order, 2 to 100 % sampling, α from 0.5 to ∞. "
        "Typical scans have at least 10 % sampling in variance or square order, and are not exact"
    )
    yield Table(title, [_summarize_model(config, *case) for case in product(sizes, config.models)])
