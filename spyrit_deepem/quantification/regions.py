"""The regions of an image, and the table of their means."""

import csv
from dataclasses import dataclass, field
from itertools import product

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from spyrit_deepem.utils.files import PathLike, write_atomically
from spyrit_deepem.utils.tensors import RealArray, check_array_size, to_real_tensor


def build_region_weights(regions: RealArray, shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Convert masks, weights or a label image to ``(R,)`` labels and ``(R, *shape)`` weights.

    Each region's weights sum to 1. A stack's regions are labelled from 0, by their index.

    Raises:
        ValueError: If ``regions`` does not match ``shape``, has a negative or non-finite value, or
            has an empty region.
    """
    weights = to_real_tensor(regions, "regions").detach().cpu().double()
    if shape not in (weights.shape, weights.shape[1:]):
        raise ValueError(
            f"regions has shape {tuple(weights.shape)}; expected {shape}, or a stack of that shape"
        )
    invalid_values = weights[~weights.isfinite() | (weights < 0)]
    if len(invalid_values):
        raise ValueError(f"regions must be finite and non-negative, got {invalid_values[0]:g}")
    if not weights.any():
        raise ValueError("regions is zero everywhere, so it selects no pixel")
    if weights.shape == shape and weights.equal(weights.round()):
        labels = weights[weights > 0].unique()
        check_array_size((len(labels), *shape), "the masks of the regions")
        weights = torch.stack([weights == label for label in labels]).double()
    else:
        weights = weights.reshape(-1, *shape)
        labels = torch.arange(len(weights))
    totals = weights.flatten(1).sum(1, keepdim=True)
    if not totals.all():
        raise ValueError(f"region {totals.argmin()} is zero everywhere, so it selects no pixel")
    return labels.long(), (weights.flatten(1) / totals).view_as(weights)


def _format_means(mean: NDArray[np.float64], std: NDArray[np.float64]) -> str:
    """Format one mean and its standard error, or the ranges of several without their NaNs."""
    if len(mean) == 1:
        return f"{mean[0]:.6g} ± {std[0]:.3g}"
    return (
        f"mean {np.fmin.reduce(mean):.6g} to {np.fmax.reduce(mean):.6g}, standard error "
        f"{np.fmin.reduce(std):.3g} to {np.fmax.reduce(std):.3g}, in {len(mean)} images"
    )


@dataclass(frozen=True, eq=False)
class RegionMeans:
    """The means of R regions in each image of a result, with their errors.

    ``print`` gives one line per region: its mean and standard error, or their ranges over several
    images.

    Attributes:
        mean: ``(..., R)``, in the unit of the images.
        covariance: ``(..., R, R)``: the covariance of the errors of the regions in one image.
        labels: ``(R,)``: the value of each region in a label image, or its index in a stack.
        weights: ``(R, h, w)``: the weights of each region, which sum to 1.
        coordinates: The name and the values of each leading axis, such as ``"wavelength_nm"``.

    Example:
        >>> import spyrit_deepem as em
        >>> scan = em.simulate(em.samples.photographs(3, 16), em.HadamardPatterns(16))
        >>> means = em.reconstruct(scan, "linear").measure_regions(np.eye(16, dtype=int) + 1)
        >>> means.labels.tolist(), means.mean.shape, means.covariance.shape
        ([1, 2], (3, 2), (3, 2, 2))
    """

    mean: NDArray[np.float64]
    covariance: NDArray[np.float64] = field(repr=False)
    labels: NDArray[np.int64]
    weights: NDArray[np.float64] = field(repr=False)
    coordinates: dict[str, NDArray[np.number]] = field(repr=False)

    @property
    def std(self) -> NDArray[np.float64]:
        """The ``(..., R)`` standard errors of the means."""
        return np.sqrt(self.covariance.diagonal(axis1=-2, axis2=-1))

    def __str__(self) -> str:
        means, stds = (values.reshape(-1, len(self.labels)).T for values in (self.mean, self.std))
        return "\n".join(
            f"region {label}: {_format_means(mean, std)}"
            for label, mean, std in zip(self.labels, means, stds, strict=True)
        )

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write a CSV table with one row per image and region: the coordinates, mean and std.

        Args:
            path: The file.
            overwrite: Whether to replace an existing file.

        Raises:
            FileExistsError: If the file exists and ``overwrite`` is false.

        Example:
            >>> import tempfile
            >>> import spyrit_deepem as em
            >>> scan = em.simulate(em.samples.photograph("camera", 16), em.HadamardPatterns(16))
            >>> means = em.reconstruct(scan, "linear").measure_regions(np.eye(16))
            >>> with tempfile.TemporaryDirectory() as directory:
            ...     means.save(f"{directory}/regions.csv")
        """
        keys = product(*self.coordinates.values(), self.labels)
        rows = zip(keys, self.mean.flat, self.std.flat, strict=True)
        with (
            write_atomically(path, overwrite) as temporary_path,
            temporary_path.open("w", encoding="utf-8", newline="") as file,
        ):
            writer = csv.writer(file)
            writer.writerow([*self.coordinates, "region", "mean", "std"])
            writer.writerows([*key, f"{mean:.7g}", f"{std:.4g}"] for key, mean, std in rows)
