"""Preprocessing for a real detector, and the meaning of SPyRiT's preprocessing classes."""

import math
from typing import cast

import torch
from spyrit.core import meas, prep
from torch import Tensor, nn

from spyrit_deepem.acquisition.detector import Detector
from spyrit_deepem.acquisition.measurements import Measurements
from spyrit_deepem.calibration.readings import CalibrationOptions, Readings
from spyrit_deepem.pipeline import PipelineOptions, calibrate_batch
from spyrit_deepem.spyrit.layout import BatchLayout, OperatorLayout
from spyrit_deepem.spyrit.noise import PoissonRange
from spyrit_deepem.spyrit.readings import broadcast_alpha, build_readings, convert_noise_model
from spyrit_deepem.utils.reporting import warn_about_faults
from spyrit_deepem.utils.tensors import RealArray, to_floating_tensor

_UNSPLITTING_CLASSES = (prep.Unsplit, prep.UnsplitRescale, prep.UnsplitRescaleEstim)
#: A difference has the dark level and the read noise of both of its readings.
_READINGS_PER_PAIR = 2


def _append_reading_axis(detector: Detector) -> Detector:
    """Convert fields with one value per channel to fields that broadcast against the counts."""
    fields = detector.to_arrays().values()
    expanded_fields = [values[..., None] if values.ndim else float(values) for values in fields]
    return Detector(*expanded_fields)


def estimate_unit(measurements: Measurements, batch: BatchLayout) -> Tensor:
    """Estimate the ``(B, 1)`` counts per white pixel of each scan; an image's lines share one."""
    shape = (*batch.leading_shape, measurements.values.numel() // math.prod(batch.leading_shape))
    images = batch.operator_layout.describe_batch(shape, join_lines=True)
    if images.batch_shape != batch.batch_shape:
        values = images.flatten_scans(measurements.values)
        variance = images.flatten_scans(measurements.variance.expand_as(measurements.values))
        measurements = Measurements.from_values(values, variance, images.patterns)
    unit = images.cache.step.estimate_white_level(measurements)
    return unit.repeat_interleave(math.prod(batch.batch_shape) // len(unit), 0)


class UnsplitCalibrate(prep.UnsplitRescale):
    r"""Preprocess split counts of a detector with a gain, a dark level and read noise.

    .. math:: m = \frac{y_+ - y_-}{g \alpha}, \qquad
        v = \frac{g\,(y_+ + y_- - 2\mu) + 2\sigma^2}{(g \alpha)^2}

    ``gain``, ``dark`` and ``read_std`` broadcast against the counts without their last axis, so
    they may have one value per channel, or per row of a line scan. If ``alpha`` or ``gain`` is
    None, :math:`m` and :math:`v` are those of the calibrated scan, and :math:`v` is infinite where
    a reading is missing or corrupt.

    Args:
        alpha: :math:`\alpha`: a number; a :class:`PoissonRange`, to follow its draws; or None if
            it is unknown, which scales each image so that its brightest 1 % of pixels average 1.
        gain: :math:`g`, in counts per photon. With None, the noise is estimated from each scan,
            and ``alpha`` is in counts.
        dark: :math:`\mu`, the reading without light.
        read_std: :math:`\sigma`, the standard deviation of that reading.
        meas_op: The operator. It is required if ``alpha`` or ``gain`` is None.
        corrections: Whether that calibration corrects the faults that a scan reveals.

    Raises:
        ValueError: If ``meas_op`` is required and missing, or the detector is invalid.

    Example:
        >>> preprocessing = UnsplitCalibrate(alpha=10, gain=2, dark=100)
        >>> preprocessing(torch.tensor([160.0, 120.0]))
        tensor([2.])
    """

    def __init__(
        self,
        alpha: RealArray | PoissonRange | None = None,
        gain: RealArray | None = 1.0,
        dark: RealArray = 0.0,
        read_std: RealArray = 0.0,
        *,
        meas_op: meas.Linear | None = None,
        corrections: bool = True,
    ) -> None:
        super().__init__(alpha)
        if meas_op is None and (alpha is None or gain is None):
            raise ValueError("meas_op is required to estimate alpha=None or gain=None from a scan")
        self._layout = None if meas_op is None else OperatorLayout(meas_op)
        self.corrections = corrections
        self.detector = None
        if gain is not None:
            self.detector = _append_reading_axis(Detector(gain, dark, read_std))

    def _broadcast_detector(self, y: Tensor) -> Detector[Tensor]:
        assert self.detector is not None
        return self.detector.broadcast_to_rows((*y.shape[:-1], 1), y)

    def get_declared_unit(self, y: Tensor) -> Tensor | None:
        """Return the ``(..., 1)`` counts per white pixel for counts ``y``; None without α."""
        if self.alpha is None:
            return None
        light_level = self.alpha.alpha if isinstance(self.alpha, nn.Module) else self.alpha
        alpha = broadcast_alpha(cast(RealArray, light_level), y)
        if self.detector is None:
            return alpha
        return alpha * self._broadcast_detector(y).gain.view_as(alpha)

    def _convert_counts(self, y: RealArray) -> tuple[Tensor, Tensor]:
        """Compute :math:`m` and :math:`v`, with at most one calibration."""
        counts = to_floating_tensor(y, torch.float32)
        unit = self.get_declared_unit(counts)
        if unit is not None and self.detector is not None:
            sums = prep.Unsplit.forward(counts, mode="add")
            rows = sums.reshape(-1, sums.shape[-1])
            variance = self._broadcast_detector(counts).compute_variance(rows, _READINGS_PER_PAIR)
            return prep.Unsplit.forward(counts) / unit, variance.view(sums.shape) / unit.square()
        assert self._layout is not None
        batch = self._layout.describe_batch(counts.shape, join_lines=True)
        readings = build_readings(counts, batch, self.detector, unit)
        options = PipelineOptions(CalibrationOptions(corrections=self.corrections))
        calibration = calibrate_batch(readings, batch.cache, options)
        warn_about_faults(self, calibration.diagnostics)
        measurements = calibration.measurements
        if unit is None:
            measurements = measurements.divide_by(estimate_unit(measurements, batch))
        flat_values = measurements.mean * batch.patterns.get_flat_response(counts)
        values = measurements.values.where(measurements.variance.isfinite(), flat_values)
        shape = (*batch.leading_shape, -1)
        return values.reshape(shape), measurements.variance.expand_as(values).reshape(shape)

    def forward(self, y: RealArray) -> Tensor:
        """Compute the differences :math:`m` of an image in [0, 1].

        Args:
            y: Counts of shape ``(..., 2M)``, of any real dtype.

        Returns:
            Differences of shape ``(..., M)``.
        """
        return self._convert_counts(y)[0]

    def sigma(self, y: RealArray) -> Tensor:
        """Compute the variance :math:`v` of the differences.

        Args:
            y: Counts of shape ``(..., 2M)``, of any real dtype.

        Returns:
            Variances of shape ``(..., M)``.
        """
        return self._convert_counts(y)[1]


def _estimate_alpha(preprocessing: prep.RescaleEstim, y: Tensor, batch: BatchLayout) -> Tensor:
    """Return SPyRiT's estimate of the light level, as one positive value per scan."""
    differences = prep.Unsplit.forward(y) if batch.readings_layout == "pairs" else y
    line_levels = preprocessing.estim_alpha(differences.nan_to_num(0, 0, 0))
    levels = batch.flatten_scans(line_levels).amax(1)
    # The estimate is zero on a dark channel.
    return batch.unflatten_scans(levels.where(levels > 0, 1))


def interpret_preprocessing(y: Tensor, batch: BatchLayout, preprocessing: nn.Module) -> Readings:
    """Convert raw measurements to readings in the units that ``preprocessing`` produces.

    Args:
        y: The raw measurements.
        batch: Their layout.
        preprocessing: The ``prep`` of a network.

    Returns:
        The readings of the B scans of ``batch``; in counts if ``UnsplitCalibrate`` has no α.

    Raises:
        TypeError: If ``preprocessing`` is of a user's class without a ``sigma`` method.
        ValueError: If ``y`` holds pairs, but neither the operator nor ``preprocessing`` is split.
    """
    if isinstance(preprocessing, UnsplitCalibrate):
        return build_readings(y, batch, preprocessing.detector, preprocessing.get_declared_unit(y))
    preprocessing_class = type(preprocessing)
    # A user's subclass may compute anything. That of torch.export keeps the name of the module.
    is_stock = preprocessing_class.__module__ in (prep.__name__, nn.Identity.__module__)
    if is_stock and isinstance(preprocessing, prep.Identity | prep.Unsplit | nn.Identity):
        unit = None
    elif is_stock and isinstance(preprocessing, prep.RescaleEstim | prep.UnsplitRescaleEstim):
        unit = broadcast_alpha(_estimate_alpha(preprocessing, y, batch), y)
    elif is_stock and isinstance(preprocessing, prep.Rescale):
        unit = broadcast_alpha(cast(RealArray, preprocessing.alpha), y)
    elif hasattr(preprocessing, "sigma"):
        values = preprocessing(y)
        variance = preprocessing.sigma(y)  # type: ignore[operator]
        variance = batch.flatten_scans(variance.expand_as(values))
        return Readings(batch.flatten_scans(values), "differences", variance=variance)
    else:
        raise TypeError(
            f"prep is a {preprocessing_class.__name__}; expected a class of spyrit.core.prep, "
            "or a module whose sigma(y) returns the variance"
        )
    layout = batch.operator_layout
    expects_pairs = layout.is_split or isinstance(preprocessing, _UNSPLITTING_CLASSES)
    if batch.readings_layout == "pairs" and not expects_pairs:
        raise ValueError(
            f"measurements have shape {tuple(y.shape)}, with two readings per pattern; "
            f"expected a prep that unsplits them, got {preprocessing_class.__name__}"
        )
    return build_readings(y, batch, convert_noise_model(layout.acqu.noise_model), unit)
