"""The output of calibration."""

from dataclasses import dataclass, replace

from torch import Tensor

from spyrit_deepem.acquisition.measurements import Measurements
from spyrit_deepem.calibration.diagnostics import Diagnostic, build_diagnostic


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

    def offset_images(self, offset: int) -> "Calibration":
        """Return the calibration of a chunk that starts at image ``offset`` of its batch."""
        return replace(
            self, diagnostics=tuple(item.offset_images(offset) for item in self.diagnostics)
        )

    def report_rows(
        self, kind: str, is_affected: Tensor, sizes: Tensor, corrected: bool = True
    ) -> "Calibration":
        """Add a diagnostic with its entry of the ``(B,)`` sizes for each affected scan."""
        diagnostics = [
            build_diagnostic(kind, sizes[row].detach(), corrected=corrected).offset_images(row)
            for row in is_affected.nonzero()[:, 0].tolist()
        ]
        return replace(self, diagnostics=(*self.diagnostics, *diagnostics))
