"""The input of calibration: detector readings, and what the caller knows about them."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from spyrit_deepem.acquisition.detector import Detector
from spyrit_deepem.acquisition.scan import Acquisition


@dataclass(frozen=True)
class Readings:
    """A batch of B scans, as every interface passes it to :func:`calibrate`.

    Attributes:
        counts: ``(B, R·T)``: R passes of T readings each, end to end. NaN marks a missing reading.
            Calibration never writes to this tensor.
        layout: The arrangement of the T readings of a pass; a key of ``LAYOUTS``.
        detector: The declared noise model with fields of shape ``(B, 1)``, or None. In a line
            scan, they may have one column per image row.
        variance: ``(B, M)``: the variance of each measurement, if the caller has computed it.
            The layout is then ``"differences"``.
        unit: ``(B, 1)``: the counts per pixel of an image value of 1; None keeps counts.
        is_normalized: Whether images divided by ``unit`` are in [0, 1].
        dtype: The precision of the measurements; by default, that of ``counts``.
        is_nonnegative: Whether the images are light, so that a negative one reveals a fault.
    """

    counts: Tensor
    layout: str = "pairs"
    detector: Detector[Tensor] | None = None
    variance: Tensor | None = None
    unit: Tensor | None = None
    is_normalized: bool = False
    dtype: torch.dtype | None = None
    is_nonnegative: bool = True

    @property
    def precision(self) -> torch.dtype:
        """The dtype of the measurements."""
        return self.dtype or self.counts.dtype

    def __len__(self) -> int:
        return len(self.counts)

    def __getitem__(self, rows: slice | Tensor) -> "Readings":
        return replace(
            self,
            counts=self.counts[rows],
            detector=None if self.detector is None else self.detector.select_rows(rows),
            variance=None if self.variance is None else self.variance[rows],
            unit=None if self.unit is None else self.unit[rows],
        )


class ScanReadings:
    """The flattened batch of a scan, converted to :class:`Readings` one chunk at a time.

    Args:
        scan: The scan.
        device: Where to compute.
    """

    def __init__(self, scan: Acquisition, device: torch.device) -> None:
        self._scan = scan
        self._device = device
        self._detector = None
        if scan.detector is not None:
            like = scan.get_count_rows(slice(1)).to(device)
            self._detector = scan.detector.broadcast_to_rows(scan.batch_shape, like)

    def __len__(self) -> int:
        return math.prod(self._scan.batch_shape)

    def __getitem__(self, rows: slice) -> Readings:
        counts = self._scan.get_count_rows(rows).to(self._device)
        detector = None if self._detector is None else self._detector.select_rows(rows)
        return Readings(counts, self._scan.layout, detector, dtype=torch.float32)


@dataclass(frozen=True)
class CalibrationOptions:
    """The choices of :func:`calibrate`.

    Attributes:
        corrections: Whether to correct the faults that the scan reveals.
        face_value: Whether to follow the convention of SPyRiT's ``DCNet`` instead of the evidence
            in the scan: no corrections, each variance from the pattern's own counts, and photon
            counts unless a detector is declared.
        pool_variance: With ``face_value`` or a given variance, whether to use one variance per
            image: always, never, or (None) where the readings agree with one.
        spectral: Whether the rows are the channels of one cube, which share one lamp.
    """

    corrections: bool = True
    face_value: bool = False
    pool_variance: bool | None = None
    spectral: bool = False
