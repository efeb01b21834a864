"""The output of calibration."""

from dataclasses import dataclass

from torch import Tensor

from spyrit_deepem.acquisition.measurements import Measurements
from spyrit_deepem.calibration.diagnostics import Diagnostic


@dataclass(frozen=True)
class Calibration:
    """The measurements of B scans, and what their readings revealed.

    Attributes:
        measurements: The corrected measurements, with their noise variance.
        drift: ``(B,)``: the range of the corrected lamp drift, relative to the first pattern.
        missing_count: ``(B,)``: the number of pairs with a saturated or missing reading.
        diagnostics: The faults that were corrected or suspected.
    """

    measurements: Measurements
    drift: Tensor
    missing_count: Tensor
    diagnostics: tuple[Diagnostic, ...] = ()

    @classmethod
    def from_measurements(cls, measurements: Measurements) -> "Calibration":
        """Wrap the measurements of scans without a fault."""
        drift = measurements.values.new_zeros(len(measurements))
        return cls(measurements, drift, drift.long())
