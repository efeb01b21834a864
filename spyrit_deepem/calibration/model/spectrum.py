"""A robust estimate of the variance of the image's values, which faults do not inflate."""

from itertools import pairwise

import numpy as np

from spyrit_deepem.calibration.geometry import Array
from spyrit_deepem.calibration.model.covariance import TINY
from spyrit_deepem.calibration.significance import MEDIAN_ENERGY, get_energy_threshold

#: The standard error of the logarithm of a median energy, times the square root of the count.
MEDIAN_LOG_STD = 2.3
#: The values of real images follow a Student distribution with about these degrees of freedom.
_IMAGE_DEGREES_OF_FREEDOM = 4
#: Bands double in size from this many values, up to an eighth of all values.
_MIN_BAND_SIZE = 12
#: The logarithm of a spectrum may exceed its convex hull by this much.
_MAX_CONCAVITY = 0.5


def compute_median(values: Array) -> float:
    """Return the upper median of the finite values, or zero if there is none."""
    present = values[np.isfinite(values)]
    middle = len(present) // 2
    return float(np.partition(present, middle)[middle]) if len(present) else 0.0


def estimate_variance(energy: Array) -> float:
    """Estimate the mean of squared normal values, of which a minority may be outliers."""
    median = compute_median(energy)
    upper_median = compute_median(energy[energy > median])
    if median < MEDIAN_ENERGY**4 * upper_median:
        # Most of the values are zero, because the readings are coarsely quantised.
        median = upper_median * float(np.mean(energy > median))
    inliers = energy[energy <= get_energy_threshold() * median / MEDIAN_ENERGY]
    return float(inliers.sum() / max(len(inliers), 1))


def compute_log_density(values: Array, variance: Array) -> Array:
    """Compute the log density of image values under their prior, up to a constant."""
    tails = np.log1p(np.square(values) / (_IMAGE_DEGREES_OF_FREEDOM * variance))
    return -(np.log(variance) + (_IMAGE_DEGREES_OF_FREEDOM + 1) * tails) / 2


def fit_spectrum(energy: Array, eigenvalues: Array) -> Array:
    """Fit a variance that rises with the eigenvalue to squared coordinates; NaN is missing."""
    order = np.argsort(-eigenvalues, kind="stable")
    order = order[np.isfinite(energy[order])]
    if not len(order):
        return np.full(len(energy), TINY)
    edges = [0]
    while edges[-1] < len(order):
        edges.append(edges[-1] + max(_MIN_BAND_SIZE, min(edges[-1], len(order) // 8)))
    edges[max(len(edges) - 2, 1) :] = [len(order)]
    bands = [order[start:end] for start, end in pairwise(edges)]
    # Most values of a band are zero in very dim light.
    medians = [
        compute_median(energy[band]) or MEDIAN_ENERGY * energy[band].mean() for band in bands
    ]
    levels = np.log(np.array(medians) / MEDIAN_ENERGY + TINY)
    log_eigenvalues = np.log(eigenvalues.clip(TINY))
    centers = log_eigenvalues[[band[len(band) // 2] for band in bands]]
    # A band holds a fault if it has more energy than a stronger one, or lies above the chord
    # between two others: the logarithm of a power law plus noise is convex.
    bounds = np.minimum.accumulate(levels + 2 * MEDIAN_LOG_STD / np.sqrt(np.diff(edges)))
    starts = centers[:, None, None]
    fractions = (starts - centers) / (starts - centers[:, None] + TINY)
    chords = bounds[:, None, None] + fractions * (bounds[:, None] - bounds[:, None, None])
    hull = np.where((fractions >= 0) & (fractions <= 1), chords, np.inf).min((0, 1))
    levels = np.minimum(levels, np.minimum(bounds, hull + _MAX_CONCAVITY))
    extrapolation = (log_eigenvalues - centers[0]).clip(0, -np.log(TINY) / 8)
    return np.exp(np.interp(log_eigenvalues, centers[::-1], levels[::-1]) + extrapolation)
