"""The faults that have a few parameters. Each is one class, which states its whole effect."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from scipy.signal import lfilter
from typing_extensions import override

from spyrit_deepem.calibration.geometry import Array, ScanGeometry
from spyrit_deepem.calibration.model.covariance import TINY

#: A detector that retains half of the previous light leaves nothing to invert.
_MAX_FRACTION = 0.45


@dataclass
class Baseline:
    """The readings of a flat image: the point at which the terms are linearised.

    Attributes:
        dark: The reading without light; ``(L, 1)`` for the channels of a cube.
        light: ``(..., T)``: the readings above it. Differences have half of the flux instead.
        detail: ``(T,)``: what the image adds to those readings, without the noise of the sums.
    """

    dark: Array | float
    light: Array
    detail: Array

    @property
    def level(self) -> Array:
        """``(..., 1)``: the light of an ordinary reading."""
        sample = np.sort(self.light[..., :: 1 + self.light.shape[-1] // 64])
        return sample[..., sample.shape[-1] // 2, None]

    def shift_dark(self, change: float) -> None:
        """Attribute ``change`` more of an ordinary reading to the dark level."""
        self.light = self.light * (1 - change / (self.level + TINY))
        self.dark = self.dark + change


class Term(ABC):
    """A fault whose effect on the readings is nearly linear in its coefficients.

    Attributes:
        kind: The kind of its diagnostic; empty for a property of real rigs that is no fault.
        is_shared: Whether all channels of a cube have the same coefficients.
        is_removed_last: Whether the fault acts about the level of the light, and so is removed
            after the changes of that level.
        depends_on_image: Whether the columns are built from the image.
        bounds: The limits of each coefficient.
        rests_on_image: Whether some image could explain the same readings.
        coefficients: The current estimate; zero without the fault.
    """

    kind = ""
    is_shared = True
    is_removed_last = False
    depends_on_image = False
    rests_on_image = False
    bounds: tuple[float, float] = (-np.inf, np.inf)

    def __init__(
        self, geometry: ScanGeometry, baseline: Baseline, coefficient_count: int = 1
    ) -> None:
        self._geometry = geometry
        self.coefficients = np.zeros(coefficient_count)

    @staticmethod
    @abstractmethod
    def is_identifiable(geometry: ScanGeometry) -> bool:
        """Check whether readings of this structure can reveal the fault."""

    @abstractmethod
    def build_columns(self, baseline: Baseline) -> Array:
        """Build the ``(n, T)`` derivatives of the readings with respect to the coefficients."""

    @abstractmethod
    def remove_fault(self, readings: Array, baseline: Baseline) -> Array:
        """Return the ``(..., T)`` readings without the fault."""

    def get_size(self, baseline: Baseline) -> float:
        """Return the size that the diagnostic reports."""
        return float(self.coefficients[0])

    @property
    def unit_factor(self) -> float:
        """The factor that converts the corrected readings to counts."""
        return 1.0

    def _average_groups(self, columns: Array) -> Array:
        """Keep what the sums see of columns that are built from the image, if there are sums."""
        return self._geometry.to_sequence(self._geometry.to_groups(columns).mean(-3, keepdims=True))


class Lag(Term):
    """A detector that retains a fraction of the light of the previous pattern."""

    kind = "detector_lag"
    depends_on_image = True

    def __init__(self, geometry: ScanGeometry, baseline: Baseline) -> None:
        super().__init__(geometry, baseline)
        self.rests_on_image = not geometry.has_sums
        self.bounds = (-_MAX_FRACTION * geometry.has_sums, _MAX_FRACTION)
        #: Whether it retains the previous reading instead, which decays exponentially.
        self.is_recursive = False

    @staticmethod
    @override
    def is_identifiable(geometry: ScanGeometry) -> bool:
        # In blocks, the lags of the phases cancel in their sum.
        return geometry.layout in ("pairs", "single")

    @override
    def build_columns(self, baseline: Baseline) -> Array:
        light = baseline.light + baseline.detail
        previous = np.r_[light[0], light[:-1]]
        if self._geometry.has_sums:
            return self._average_groups(previous - light)[None]
        # A column that contains a reading's own detail would explain the image away.
        return (previous - baseline.light)[None] * (np.arange(len(light)) > 0)

    @override
    def remove_fault(self, readings: Array, baseline: Baseline) -> Array:
        fraction = self.get_size(baseline)
        first = readings[..., :1]
        if self.is_recursive:
            return first + lfilter([1, -fraction], [1 - fraction], readings - first)
        return first + lfilter([1], [1 - fraction, fraction], readings - first)

    @override
    def get_size(self, baseline: Baseline) -> float:
        # With this fraction, both forms attenuate alternating readings equally.
        fraction = float(self.coefficients[0])
        return fraction / (1 - fraction) if self.is_recursive else fraction


class Curvature(Term):
    """A response ``light / (1 + k · light)``, as dead time or a saturating amplifier has.

    The corrected readings keep the level of an ordinary reading, and the slope at that level.
    """

    kind = "nonlinear_response"
    is_shared = False
    is_removed_last = True
    depends_on_image = True
    bounds = (-0.9, 0.9)

    def __init__(self, geometry: ScanGeometry, baseline: Baseline) -> None:
        super().__init__(geometry, baseline)
        self._unit = baseline.level + TINY

    @staticmethod
    @override
    def is_identifiable(geometry: ScanGeometry) -> bool:
        return geometry.has_sums

    @override
    def build_columns(self, baseline: Baseline) -> Array:
        energy = self._average_groups(np.square(baseline.light + baseline.detail - baseline.level))
        # The values of a point source differ only by their shot noise, which the sums share.
        return -energy[None] / self._unit * (2 * energy.std() > energy.mean())

    @override
    def remove_fault(self, readings: Array, baseline: Baseline) -> Array:
        level = baseline.dark + baseline.level
        deviation = readings - level
        return level + deviation / (1 - self.coefficients * deviation / self._unit).clip(0.2)

    @override
    def get_size(self, baseline: Baseline) -> float:
        return float(self.coefficients[0] / (1 + self.coefficients[0]))

    @property
    @override
    def unit_factor(self) -> float:
        # Counts have the slope of the response without light.
        return float(1 + self.coefficients[0]) ** 2


class PhaseGain(Term):
    """A gain of each phase, or of the negative halves, relative to the first."""

    kind = "gain_mismatch"
    bounds = (-3, 3)
    rests_on_image = True

    def __init__(self, geometry: ScanGeometry, baseline: Baseline) -> None:
        super().__init__(geometry, baseline, geometry.group_size - 1)
        self._indicators = geometry.to_sequence(np.eye(geometry.group_size)[1:, :, None, None])
        self._indicators[:, geometry.dark_times] = 0

    @staticmethod
    @override
    def is_identifiable(geometry: ScanGeometry) -> bool:
        return geometry.has_sums

    @override
    def build_columns(self, baseline: Baseline) -> Array:
        return self._indicators * baseline.light

    @override
    def remove_fault(self, readings: Array, baseline: Baseline) -> Array:
        inverse_gain = np.exp(-self.coefficients @ self._indicators)
        return baseline.dark + (readings - baseline.dark) * inverse_gain

    @override
    def get_size(self, baseline: Baseline) -> float:
        return float(np.exp(self.coefficients[np.abs(self.coefficients).argmax()]))


class DifferenceOffset(Term):
    """An offset of all differences, which unequal halves or a balanced detector's zero cause."""

    kind = "difference_offset"
    rests_on_image = True

    @staticmethod
    @override
    def is_identifiable(geometry: ScanGeometry) -> bool:
        return geometry.layout == "differences"

    @override
    def build_columns(self, baseline: Baseline) -> Array:
        return baseline.level * np.ones((1, self._geometry.reading_count))

    @override
    def remove_fault(self, readings: Array, baseline: Baseline) -> Array:
        return readings - self.coefficients[0] * baseline.level

    @override
    def get_size(self, baseline: Baseline) -> float:
        return float(self.coefficients[0] * baseline.level[0])


class PatternSums(Term):
    """Sums that depend on a pattern's edges, through diffraction and the switching of mirrors."""

    def __init__(self, geometry: ScanGeometry, baseline: Baseline) -> None:
        super().__init__(geometry, baseline, len(geometry.edge_features))
        self._columns = geometry.to_sequence(geometry.edge_features[:, None, None])
        self._columns[:, geometry.is_dc_reading] = 0

    @staticmethod
    @override
    def is_identifiable(geometry: ScanGeometry) -> bool:
        return geometry.has_sums and len(geometry.edge_features) > 0

    @override
    def build_columns(self, baseline: Baseline) -> Array:
        return self._columns * baseline.level

    @override
    def remove_fault(self, readings: Array, baseline: Baseline) -> Array:
        return readings - self.coefficients @ self._columns * baseline.level


#: In the order in which they are removed: the reverse of that in which they arise.
TERMS = (Lag, Curvature, PhaseGain, DifferenceOffset, PatternSums)
