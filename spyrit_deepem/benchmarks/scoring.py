"""The scores of reconstruction methods on simulated scans, beside the published ones."""

from collections.abc import Callable, Mapping, Sequence

from torch import Tensor

from spyrit_deepem.acquisition.simulation import simulate
from spyrit_deepem.benchmarks.baselines.methods import Method
from spyrit_deepem.benchmarks.table import Row, compute_rows
from spyrit_deepem.operators.hadamard import HadamardPatterns
from spyrit_deepem.result import Result

#: Maps the estimates and the ground truth to one score per image.
Metric = Callable[[Tensor, Tensor], Tensor]
#: The scores that a paper reports, by method and light level; None where it reports none.
PublishedScores = Mapping[str, Sequence[float | None]]


def format_score(score: Tensor, published_score: float | None) -> str:
    """Format the mean of ``score``, followed by any published score in parentheses.

    Example:
        >>> import torch
        >>> format_score(torch.tensor([21.0, 22.0]), 21.61), format_score(torch.tensor(3.0), None)
        ('21.50 (21.61)', '3.00')
    """
    suffix = "" if published_score is None else f" ({published_score:.2f})"
    return f"{score.mean():.2f}{suffix}"


def score_methods(
    methods: Mapping[str, Method],
    images: Tensor,
    patterns: HadamardPatterns,
    alphas: Sequence[float],
    metrics: Mapping[Metric, PublishedScores],
) -> list[Row]:
    """Score each method at each light level, on counts that are simulated with a fixed seed.

    Args:
        methods: The method of each row, by name.
        images: The ground truth ``(B, h, w)``, in [0, 1].
        patterns: The patterns to display.
        alphas: The photons from a white pixel during one pattern, for each column.
        metrics: The metrics of each cell, with their published scores at ``alphas``.
    """

    def compute_cell(name: str, index: int) -> str:
        estimates = methods[name](simulate(images, patterns, alphas[index]), alphas[index])
        return " / ".join(
            format_score(metric(estimates, images), scores[name][index] if name in scores else None)
            for metric, scores in metrics.items()
        )

    columns = {f"α={alpha}": index for index, alpha in enumerate(alphas)}
    return compute_rows("method", {name: name for name in methods}, columns, compute_cell)


def compute_coverage(result: Result, truth: Tensor) -> float:
    """Return the fraction of ``truth``, in counts, that is inside the result's 90 % interval."""
    lower_bound, upper_bound = result.interval(0.9)
    return float(((lower_bound <= truth.numpy()) & (truth.numpy() <= upper_bound)).mean())
