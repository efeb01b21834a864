"""A simulated rig, and the faults that the table and the corpus share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]


@dataclass
class Rig:
    """The state that a fault changes.

    Attributes:
        light: The expected photons ``(..., T)`` of each reading.
        phase_count: The number of readings in a group, such as 2 for pairs.
        distortions: The functions that the electronics apply to the counts, in sequence.
    """

    light: Array
    phase_count: int
    distortions: list[Callable[[Array], Array]] = field(default_factory=list, kw_only=True)

    def scale_light(self, factors: ArrayLike) -> None:
        """Multiply the light of each reading by its factor."""
        self.light *= np.asarray(factors, self.light.dtype)

    def scale_last_phase(self, gain: float) -> None:
        """Multiply the last reading of each group, such as the negative half, by ``gain``."""
        self.light[..., self.phase_count - 1 :: self.phase_count] *= gain

    def clip_readings(self, ceiling: ArrayLike) -> None:
        """Saturate the detector at ``ceiling``."""
        self.distortions.append(lambda counts: np.minimum(counts, ceiling))

    def invert_polarity(self) -> None:
        """Record with an inverting amplifier."""
        self.distortions.append(np.negative)

    def reorder_readings(self, indices: Array) -> None:
        """Record the readings at ``indices`` instead of each reading in its sequence."""
        self.distortions.append(lambda counts: counts[..., indices])

    def swap_halves(self, period: int) -> None:
        """Record the negative half first, in the last of every ``period`` pairs."""
        indices = np.arange(self.light.shape[-1])
        self.reorder_readings(np.where(indices // 2 % period == period - 1, indices ^ 1, indices))

    def add_lag(self, fraction: float) -> None:
        """Record with a detector that retains ``fraction`` of the previous reading."""
        previous = np.maximum(np.arange(self.light.shape[-1]) - 1, 0)
        self.distortions.append(lambda counts: counts + fraction * (counts[..., previous] - counts))

    def distort_counts(self, counts: Array) -> Array:
        """Apply the distortions to photon counts that were drawn from ``light``."""
        for distort in self.distortions:
            counts = distort(counts)
        return counts
