"""A scan: raw counts, the patterns that produced them, and their metadata."""

import copy
import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from spyrit_deepem.acquisition.detector import Detector, fit_detector_to_repeats
from spyrit_deepem.acquisition.layouts import (
    SPLIT_LAYOUTS,
    check_counts_shape,
    convert_blocks_to_pairs,
    resolve_layout,
)
from spyrit_deepem.operators.base import Patterns
from spyrit_deepem.operators.fourier import describe_phases
from spyrit_deepem.operators.hadamard import HadamardPatterns
from spyrit_deepem.utils.tensors import RealArray, check_array_size, to_real_tensor

Counts: TypeAlias = NDArray[np.number] | Tensor
#: A lower bound on a channel's light that keeps the light-weighted mean gain defined.
_MIN_LIGHT = 1e-12
#: No detector reaches the maximum of an integer dtype that is wider than 16 bits.
_MAX_SATURATING_ITEM_SIZE = 2
RGB_CHANNEL_COUNT = 3


def check_patterns_type(patterns: object) -> None:
    """Raise ``TypeError`` unless ``patterns`` is a pattern set."""
    if not isinstance(patterns, Patterns):
        raise TypeError(
            "patterns must be HadamardPatterns, FourierPatterns or MatrixPatterns, "
            f"got {type(patterns).__name__}"
        )


def check_detector_type(detector: object) -> None:
    """Raise ``TypeError`` unless ``detector`` is a :class:`Detector` or None."""
    if not isinstance(detector, Detector | None):
        raise TypeError(f"detector must be a Detector or None, got {type(detector).__name__}")


def get_default_saturation(counts: Counts) -> int | None:
    """Return the maximum of an 8-bit or 16-bit integer dtype, and None for any other dtype."""
    if counts.itemsize > _MAX_SATURATING_ITEM_SIZE:
        return None
    if isinstance(counts, Tensor):
        is_integer = not counts.is_floating_point() and counts.dtype != torch.bool
        return torch.iinfo(counts.dtype).max if is_integer else None
    return np.iinfo(counts.dtype.name).max if counts.dtype.kind in "iu" else None


def _convert_counts(
    counts: RealArray, patterns: Patterns, layout: str, saturation: float | None
) -> Counts:
    """Validate the counts and set saturated readings to NaN, without modifying the input."""
    array: Counts
    if isinstance(counts, Tensor):
        array = counts.detach()
    elif np.ma.isMaskedArray(counts):
        array = to_real_tensor(counts, "counts").numpy()
    else:
        array = np.asarray(counts)
    shape = tuple(array.shape)
    check_counts_shape(shape, patterns, layout)
    check_array_size(shape, "counts")
    # Checking one row first avoids converting the whole array in the usual case.
    first_index = (0,) * (array.ndim - 1)
    first_row = to_real_tensor(array[first_index], "counts")
    if saturation is None:
        saturation = get_default_saturation(array)
    if saturation is not None:
        values = to_real_tensor(array, "counts")
        is_saturated = values >= saturation
        if is_saturated.all():
            raise ValueError(
                f"all counts are at or above saturation={saturation:g}; "
                f"the smallest is {values.min().item():g}"
            )
        if is_saturated.any():
            values = values.masked_fill(is_saturated, torch.nan)
            array = values if isinstance(array, Tensor) else values.numpy()
    if not first_row.isfinite().any() and not to_real_tensor(array, "counts").isfinite().any():
        raise ValueError(
            f"counts of shape {shape} has no finite value; the first is {first_row[0].item()}"
        )
    return array


def _sum_channel_groups(values: Tensor, labels: Tensor, axis: int) -> Tensor:
    """Sum the channels along ``axis`` by label; channels labelled -1 are dropped."""
    is_kept = labels >= 0
    channels = values.movedim(axis, 0)[is_kept]
    group_count = int(labels.max()) + 1
    sums = channels.new_zeros(group_count, *channels.shape[1:])
    sums.index_add_(0, labels[is_kept].to(values.device), channels)
    return sums.movedim(0, axis)


class Acquisition:
    """A single-pixel scan.

    Args:
        counts: The readings, as an array or a tensor of any real dtype, in any unit. NaN marks a
            missing reading.
        patterns: The displayed patterns, in the order of the counts.
        wavelengths: ``(L,)``. If given, the axis before the last is spectral and is reconstructed
            jointly. Otherwise, the leading axes are independent images.
        detector: The noise model. By default, it is estimated from the scan.
        saturation: Readings at or above this value are missing. The default is the maximum of an
            8-bit or 16-bit integer dtype.
        layout: ``"pairs"`` (positive and negative readings interleaved), ``"blocks"`` (all
            positive readings, then all negative ones), ``"differences"`` (one signed value per
            pattern) or ``"single"`` (one reading per displayed pattern: the 0/1 part of a Hadamard
            pattern, or a row of :class:`MatrixPatterns`).
        frames: Whether the first axis is time. Neighbouring frames are reconstructed jointly.
        rgb: Whether the axis before the last holds the red, green and blue channels. They are
            reconstructed jointly, as channels 0, 1 and 2.

    Attributes:
        passes: The counts of each repeat; see :meth:`from_repeats`.
        wavelength_unit: ``"nm"``, or ``"channel"`` for a file without wavelengths.
        upside_down: Whether previews rotate the image by 180°, as the instrument's lab does.
        source: The file that the scan was read from.
        trace_clock: For a scan that was read from a trace, the fitted samples per pattern and the
            sample at which the scan starts; else None.
        is_video: The value of ``frames``.
        is_rgb: The value of ``rgb``.

    Shape:
        ``counts`` is ``(..., 2M)`` for pairs and blocks, ``(..., M)`` for differences and single
        readings, and ``(..., F·phase_count)`` for Fourier patterns.

    Raises:
        TypeError: If ``patterns`` or ``detector`` has another type, or ``counts`` is not real.
        ValueError: If the shapes of the arguments disagree, or no count is finite.

    Example:
        >>> from spyrit_deepem import HadamardPatterns
        >>> Acquisition(np.ones((3, 32)), HadamardPatterns(8, 16)).batch_shape
        (3,)
    """

    def __init__(
        self,
        counts: RealArray,
        patterns: Patterns,
        wavelengths: RealArray | None = None,
        detector: Detector | None = None,
        *,
        saturation: float | None = None,
        layout: str = "pairs",
        frames: bool = False,
        rgb: bool = False,
    ) -> None:
        check_patterns_type(patterns)
        check_detector_type(detector)
        self.patterns = patterns
        self.layout = resolve_layout(layout, patterns)
        self.passes = [_convert_counts(counts, patterns, self.layout, saturation)]
        self.detector = detector
        self.wavelengths = None if wavelengths is None else self._convert_wavelengths(wavelengths)
        self.wavelength_unit = "nm"
        self.is_video = frames
        self.is_rgb = rgb
        self._check_axes()
        if rgb:
            self.wavelengths = np.arange(RGB_CHANNEL_COUNT, dtype=np.float64)
            self.wavelength_unit = "channel"
        self.upside_down = False
        self.source = ""
        self.trace_clock: tuple[float, float] | None = None
        if detector is not None:
            # Raises if the fields do not match the batch.
            detector.broadcast_to_rows(self.batch_shape, torch.empty(0))

    def _convert_wavelengths(self, wavelengths: RealArray) -> NDArray[np.float64]:
        values = to_real_tensor(wavelengths, "wavelengths").cpu().double().numpy().copy()
        if not self.batch_shape or values.shape != self.batch_shape[-1:]:
            raise ValueError(
                f"wavelengths has shape {values.shape}; it must match the axis before the last "
                f"of counts, which has shape {tuple(self.passes[0].shape)}"
            )
        invalid_values = values[~np.isfinite(values)]
        if invalid_values.size:
            raise ValueError(f"wavelengths must be finite, got {invalid_values[0]}")
        return values

    def _check_axes(self) -> None:
        shape = tuple(self.passes[0].shape)
        if self.is_rgb and self.wavelengths is not None:
            raise ValueError("rgb (--rgb) and wavelengths cannot both describe the channels")
        if self.is_rgb and self.batch_shape[-1:] != (RGB_CHANNEL_COUNT,):
            raise ValueError(f"rgb (--rgb) requires counts of shape (..., 3, T), got {shape}")
        has_channels = self.is_rgb or self.wavelengths is not None
        image_axes = self.batch_shape[:-1] if has_channels else self.batch_shape
        if self.is_video and not image_axes:
            raise ValueError(
                f"frames (--frames) requires a time axis before any channels of counts, got {shape}"
            )

    @classmethod
    def from_repeats(
        cls,
        repeats: Sequence[RealArray],
        patterns: Patterns,
        wavelengths: RealArray | None = None,
        detector: Detector | None = None,
        *,
        saturation: float | None = None,
        layout: str = "pairs",
        frames: bool = False,
        rgb: bool = False,
    ) -> "Acquisition":
        """Create a scan from consecutive passes over the same patterns and scene.

        Args:
            repeats: The counts of each pass, all of one shape.
            patterns: The displayed patterns of one pass.
            wavelengths: As for :class:`Acquisition`.
            detector: As for :class:`Acquisition`.
            saturation: As for :class:`Acquisition`.
            layout: As for :class:`Acquisition`.
            frames: As for :class:`Acquisition`.
            rgb: As for :class:`Acquisition`.

        Returns:
            One scan, whose repeats are averaged in the reconstruction.

        Raises:
            ValueError: If ``repeats`` is empty, or its shapes differ.

        Example:
            >>> from spyrit_deepem import HadamardPatterns
            >>> len(Acquisition.from_repeats(np.ones((5, 32)), HadamardPatterns(8, 16)).passes)
            5
        """
        shapes = [tuple(np.shape(counts)) for counts in repeats]
        if len(set(shapes)) != 1:
            raise ValueError(f"repeats must have one common shape, got {shapes}")
        scan = cls(
            repeats[0],
            patterns,
            wavelengths,
            detector,
            saturation=saturation,
            layout=layout,
            frames=frames,
            rgb=rgb,
        )
        for counts in repeats[1:]:
            scan.passes.append(_convert_counts(counts, patterns, scan.layout, saturation))
        return scan

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """All axes of the counts except the last."""
        return tuple(self.passes[0].shape[:-1])

    @property
    def counts(self) -> Counts:
        """The counts, or their mean over the repeats."""
        if len(self.passes) == 1:
            return self.passes[0]
        return self.stack_passes().nanmean(0).cpu().numpy()

    def stack_passes(self) -> Tensor:
        """Stack the counts of all R repeats into a tensor of shape ``(R, ..., T)``."""
        return torch.stack([to_real_tensor(counts, "counts") for counts in self.passes])

    def get_count_rows(self, rows: slice) -> Tensor:
        """Return some images of the flattened batch as ``(B, R·T)``, with repeats end to end."""
        batch_shape = self.batch_shape or (1,)
        index: slice | tuple[NDArray[np.intp], ...] = rows
        if len(batch_shape) > 1:
            # Flattening a transposed array would copy all of it for every chunk.
            row_count = math.prod(batch_shape)
            flat_indices = np.arange(*rows.indices(row_count))
            index = np.unravel_index(flat_indices, batch_shape)
        passes = [counts.reshape(*batch_shape, -1)[index] for counts in self.passes]
        tensors = [to_real_tensor(counts, "counts") for counts in passes]
        return tensors[0] if len(tensors) == 1 else torch.cat(tensors, 1)

    def _combine_detector_channels(self, detector: Detector, labels: Tensor) -> Detector:
        rows = detector.broadcast_to_rows(self.batch_shape, torch.empty(0, dtype=torch.float64))
        gain = rows.gain.reshape(self.batch_shape)
        dark = rows.dark.reshape(self.batch_shape)
        read_variance = rows.read_std.reshape(self.batch_shape).square()
        # Shot noise variances add up, so each channel's gain is weighted by its light.
        mean_counts = to_real_tensor(self.passes[0], "counts").cpu().nanmean(-1)
        light = (mean_counts - dark).nan_to_num().clamp_min(_MIN_LIGHT)
        weighted_gain = _sum_channel_groups(gain * light, labels, -1)
        return Detector(
            weighted_gain / _sum_channel_groups(light, labels, -1),
            _sum_channel_groups(dark, labels, -1),
            _sum_channel_groups(read_variance, labels, -1).sqrt(),
        )

    def _combine_channels(self, wavelengths: Tensor, labels: Tensor) -> "Acquisition":
        scan = copy.copy(self)
        scan.is_rgb = self.is_rgb and labels.tolist() == [0, 1, 2]
        scan.passes = [
            _sum_channel_groups(to_real_tensor(counts, "counts"), labels, -2)
            for counts in self.passes
        ]
        group_sizes = _sum_channel_groups(torch.ones_like(wavelengths), labels, 0)
        wavelength_sums = _sum_channel_groups(wavelengths, labels, 0)
        scan.wavelengths = (wavelength_sums / group_sizes).numpy()
        if self.detector is not None:
            scan.detector = self._combine_detector_channels(self.detector, labels)
        return scan

    def select(
        self, wavelength_range: Sequence[float] | None = None, binning: int = 1
    ) -> "Acquisition":
        """Select a range of channels, and sum neighbouring ones.

        Args:
            wavelength_range: The lowest and the highest wavelength to keep; by default, all.
            binning: The number of channels per sum. Remaining channels form a narrower last bin.

        Returns:
            A scan with the summed counts, their mean wavelengths and their combined detector.

        Raises:
            ValueError: If the scan has no wavelengths, or none within the range, or an argument
                is invalid.

        Example:
            >>> from spyrit_deepem import HadamardPatterns
            >>> scan = Acquisition(np.ones((3, 32)), HadamardPatterns(8, 16), [500, 510, 520])
            >>> scan.select(binning=2).wavelengths
            array([505., 520.])
        """
        if wavelength_range is None and binning == 1:
            return self
        if self.wavelengths is None:
            raise ValueError("wavelength_range and binning require a scan with wavelengths")
        if not isinstance(binning, int | np.integer) or binning < 1:
            raise ValueError(f"binning must be a positive integer, got {binning!r}")
        if wavelength_range is None:
            wavelength_range = (-math.inf, math.inf)
        if np.shape(wavelength_range) != (2,):
            raise ValueError(f"wavelength_range must be (low, high), got {wavelength_range!r}")
        low, high = sorted(wavelength_range)
        wavelengths = torch.from_numpy(self.wavelengths)
        is_selected = (wavelengths >= low) & (wavelengths <= high)
        if not is_selected.any():
            raise ValueError(
                f"no channel is in wavelength_range {low:g}..{high:g}; the scan covers "
                f"{self.wavelengths.min():g}..{self.wavelengths.max():g} {self.wavelength_unit}"
            )
        labels = (is_selected.cumsum(0) - 1) // binning
        return self._combine_channels(wavelengths, labels.where(is_selected, -1))

    def fit_detector(self) -> Detector:
        """Fit the gain, dark level and read noise of each channel to the repeats.

        Returns:
            A detector whose fields have the shape of the batch.

        Raises:
            ValueError: If the scan has one pass only, or lacks the reading without light, which
                is the negative part of the constant Hadamard pattern.

        Example:
            >>> from spyrit_deepem import HadamardPatterns, simulate
            >>> scan = simulate(torch.ones(8, 8), HadamardPatterns(8), repeats=200)
            >>> round(float(scan.fit_detector().gain), 1)
            1.0
        """
        basis = self.patterns
        is_split = self.layout in SPLIT_LAYOUTS
        if not isinstance(basis, HadamardPatterns) or basis.dc_index is None or not is_split:
            raise ValueError(
                "fit_detector requires both readings of the constant pattern, whose negative part "
                f"is dark; got {self.patterns!r} in layout {self.layout!r}"
            )
        repeats = self.stack_passes().cpu()
        if self.layout == "blocks":
            repeats = convert_blocks_to_pairs(repeats, basis)
        return fit_detector_to_repeats(repeats, 2 * basis.dc_index + 1)

    def __repr__(self) -> str:
        phases = describe_phases(self.patterns)
        layout = phases if phases and self.layout == "pairs" else f"layout={self.layout!r}"
        return (
            f"Acquisition(batch_shape={self.batch_shape}, repeats={len(self.passes)}, "
            f"{layout}, {self.patterns!r})"
        )
