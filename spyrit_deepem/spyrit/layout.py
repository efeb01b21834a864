"""The conversion of SPyRiT's operators, and of the shapes of their batches."""

import math
import warnings
from dataclasses import dataclass
from functools import cached_property, lru_cache

import torch
from spyrit.core import meas
from torch import Tensor
from typing_extensions import override

from spyrit_deepem.operators.base import Patterns
from spyrit_deepem.operators.hadamard import HadamardPatterns
from spyrit_deepem.operators.line import LinePatterns
from spyrit_deepem.operators.matrix import MatrixPatterns
from spyrit_deepem.operators.transforms import build_walsh_matrix
from spyrit_deepem.solvers.cache import OperatorCache, get_operator_cache
from spyrit_deepem.spyrit.trainable import TrainablePatterns, track_pattern_gradients
from spyrit_deepem.utils.images import MAX_SIDE
from spyrit_deepem.utils.precision import use_full_precision
from spyrit_deepem.utils.tensors import CachedTensor, get_untraced_tensor
from spyrit_deepem.utils.tracing import run_untraced

#: SPyRiT's images are ``(B, C, H, W)``. With fewer axes, a 1-D operator measures vectors.
_IMAGE_BATCH_AXIS_COUNT = 4
#: The last axes of such a batch, H and W.
_SPATIAL_AXIS_COUNT = 2
#: The relative difference between two checksums that exceeds their round-off.
_MATRIX_TOLERANCE = 1e-4


class _DisplayedPatterns(MatrixPatterns):
    """Pairs whose halves may overlap, because they are warped by motion or have been trained."""

    def __init__(self, displayed_matrix: Tensor, shape: tuple[int, ...]) -> None:
        super().__init__(displayed_matrix[0::2] - displayed_matrix[1::2], shape)
        self._displayed = displayed_matrix.clone()

    @override
    def split(self, images: Tensor) -> Tensor:
        with use_full_precision(images):
            return images.flatten(-len(self.shape)) @ self._displayed.to(images).T


def _compute_checksum(matrix: Tensor) -> Tensor:
    """Project each row on a vector without repeated entries, which reveals any change of it."""
    with use_full_precision(matrix):
        return matrix.detach() @ torch.arange(matrix.shape[1]).cos().to(matrix)


@lru_cache(maxsize=2)
def _find_walsh_patterns(patterns: Patterns) -> Patterns:
    """Return the patterns of a line as Walsh functions if they are, which enables fast paths."""
    width = patterns.pixel_count
    if width.bit_count() != 1 or width > MAX_SIDE or isinstance(patterns, TrainablePatterns):
        return patterns
    rows = patterns.build_pattern_images()
    indices = HadamardPatterns((1, width), order="raster").measure(rows).argmax(1)
    has_repeats = len(indices.unique()) < len(indices)
    if has_repeats:
        return patterns
    candidate = HadamardPatterns((1, width), order=indices)
    return candidate if torch.equal(candidate.build_pattern_images(), rows) else patterns


def _get_mask_indices(acqu: meas.Linear) -> Tensor | None:
    if not isinstance(acqu, meas.FreeformLinear | meas.FreeformLinearSplit):
        return None
    shape = tuple(acqu.meas_shape)
    grid = torch.arange(math.prod(shape)).view(shape)
    if acqu.mask_type == "index":
        return grid[tuple(acqu.index_mask.cpu())]
    return grid[acqu.bool_mask.cpu()]


class OperatorLayout:
    """The current patterns of a SPyRiT operator, and the axes of its images.

    Args:
        acqu: The operator.

    Attributes:
        acqu: The operator.
        is_split: Whether ``acqu`` returns two readings per pattern.
        shape: The sizes of the image axes that ``acqu`` measures.
        axes: The indices of those axes.
        mask_indices: The flat indices of the pixels of a free-form operator; None for any other.
        column_count: The number of columns of SPyRiT's matrix, which omits pixels outside a mask.

    Raises:
        TypeError: If ``acqu`` is not a SPyRiT operator.
        ValueError: If its ``order`` has the wrong shape.
    """

    def __init__(self, acqu: meas.Linear) -> None:
        if not isinstance(acqu, meas.Linear):
            raise TypeError(f"acqu must be a spyrit.core.meas.Linear, got {type(acqu).__name__}")
        self.acqu = acqu
        self.is_split = isinstance(acqu, meas.LinearSplit | meas.DynamicLinearSplit)
        self.shape: tuple[int, ...] = tuple(getattr(acqu, "img_shape", acqu.meas_shape))
        axis_count = len(self.shape)
        self._last_axes = tuple(range(-axis_count, 0))
        self.axes: tuple[int, ...] = tuple(acqu.meas_dims)
        if len(self.axes) != axis_count:
            # With bool_mask, SPyRiT leaves meas_dims at its one-dimensional default.
            self.axes = self._last_axes
        self.mask_indices = _get_mask_indices(acqu)
        self.column_count = math.prod(self.shape)
        self._is_outside_mask = None
        if self.mask_indices is not None:
            self.column_count = len(self.mask_indices)
            coverage = self.embed_masked_pixels(torch.ones(1, self.column_count))
            self._is_outside_mask = CachedTensor(coverage.view(self.shape) == 0)
        #: The latest checksum and conversion of each tensor of ``acqu`` that defines patterns.
        self._conversions: dict[str, tuple[Tensor, Patterns]] = {}
        self.get_patterns()

    def _select_source(self, is_paired: bool) -> str:
        """Return the name of the tensor that ``acqu`` measures with."""
        acqu = self.acqu
        if isinstance(acqu, meas.HadamSplit2d):
            return "H1d"
        if not isinstance(acqu, meas.DynamicLinear):
            return "A" if self.is_split and (is_paired or acqu.A.requires_grad) else "H"
        name = "A_dyn" if self.is_split else "H_dyn"
        if not hasattr(acqu, name):
            raise ValueError(
                f"acqu is a {type(acqu).__name__} without H_dyn; "
                "call acqu.build_dynamic_forward first"
            )
        return name

    def _convert_matrix(self, name: str, matrix: Tensor) -> Patterns:
        acqu = self.acqu
        if name == "H1d":
            if acqu.order.shape != self.shape:
                raise ValueError(
                    f"order has shape {tuple(acqu.order.shape)}; expected {self.shape}"
                )
            if not torch.equal(matrix.cpu().double(), build_walsh_matrix(len(matrix))):
                raise ValueError("acqu.H1d is not the Walsh matrix; use LinearSplit to change it")
            return HadamardPatterns(self.shape, acqu.M, get_untraced_tensor(acqu, "indices").cpu())
        shape = self.shape if len(self.shape) > 1 else (1, *self.shape)
        is_paired = name.startswith("A")
        rows = self.embed_masked_pixels(matrix)
        if rows.requires_grad:
            return TrainablePatterns(rows[0::2] - rows[1::2] if is_paired else rows, shape)
        return _DisplayedPatterns(rows.cpu(), shape) if is_paired else MatrixPatterns(rows, shape)

    @run_untraced
    def get_patterns(self, *, is_paired: bool = True) -> Patterns:
        """Return the equivalent operator, which is converted again whenever ``acqu`` has changed.

        Args:
            is_paired: False selects the patterns of ``forward_H`` instead of those of ``forward``.

        Raises:
            ValueError: If ``acqu`` has no ``H_dyn``, or is a ``HadamSplit2d`` of other patterns.
        """
        name = self._select_source(is_paired)
        matrix = get_untraced_tensor(self.acqu, name)
        needs_gradient = torch.is_grad_enabled() and not torch.compiler.is_exporting()
        if name != "H1d" and matrix.requires_grad and needs_gradient:
            return self._convert_matrix(name, matrix)
        return self._get_constant_patterns(name, matrix)

    def _get_constant_patterns(self, name: str, matrix: Tensor) -> Patterns:
        checksum = _compute_checksum(matrix).cpu()
        if name == "H1d":
            checksum = torch.cat([checksum, get_untraced_tensor(self.acqu, "indices").cpu()])
        elif name == "A" and not matrix.requires_grad:
            signed_checksum = _compute_checksum(get_untraced_tensor(self.acqu, "H")).cpu()
            difference = checksum[0::2] - checksum[1::2] - signed_checksum
            if difference.norm() > _MATRIX_TOLERANCE * checksum.norm():
                warnings.warn(
                    "acqu.H differs from the pairs in acqu.A; acqu measures with A, so A is used",
                    stacklevel=2,
                )
        if name not in self._conversions or not torch.equal(self._conversions[name][0], checksum):
            self._conversions[name] = (checksum, self._convert_matrix(name, matrix.detach()))
        return self._conversions[name][1]

    def embed_masked_pixels(self, rows: Tensor) -> Tensor:
        """Extend rows over the pixels of a free-form mask with zeros, to the whole image."""
        if self.mask_indices is None:
            return rows
        images = rows.new_zeros(len(rows), math.prod(self.shape))
        return images.index_add_(1, self.mask_indices.to(rows.device), rows)

    def to_spyrit_layout(self, images: Tensor, leading_shape: tuple[int, ...]) -> Tensor:
        """Reshape the solver's images to SPyRiT's, with zeros outside a free-form mask."""
        images = images.reshape(*leading_shape, *self.shape)
        if self._is_outside_mask is not None:
            images = images.masked_fill(self._is_outside_mask.cast_like(images), 0)
        return images.movedim(self._last_axes, self.axes)

    def move_measured_axes_last(self, images: Tensor) -> Tensor:
        """Invert the permutation of :meth:`to_spyrit_layout`."""
        return images.movedim(self.axes, self._last_axes)

    @run_untraced
    def describe_batch(self, shape: tuple[int, ...], *, join_lines: bool) -> "BatchLayout":
        """Determine which scans a tensor of measurements holds.

        Args:
            shape: The shape of the measurements.
            join_lines: Whether the rows of a line scan form one scan.

        Returns:
            The operator of one scan, and the axes that index the scans.

        Raises:
            ValueError: If ``shape`` does not fit the operator.
        """
        is_paired = shape[-1:] == (2 * self.acqu.M,)
        patterns = self.get_patterns(is_paired=is_paired)
        count = patterns.count
        if shape[-1:] not in ((count,), (2 * count,)) or 0 in shape:
            raise ValueError(
                f"measurements have shape {tuple(shape)}; "
                f"expected (..., {count}) or (..., {2 * count}) for M={count} patterns"
            )
        unpaired_layout = "differences" if self.is_split else "single"
        readings_layout = unpaired_layout if shape[-1] == count else "pairs"
        leading_shape = tuple(shape[:-1])
        if not (join_lines and self._is_line_scan(len(shape))):
            return BatchLayout(self, patterns, readings_layout, leading_shape, leading_shape)
        line_patterns = patterns if readings_layout == "single" else _find_walsh_patterns(patterns)
        patterns = LinePatterns(line_patterns, leading_shape[-1])
        return BatchLayout(self, patterns, readings_layout, leading_shape, leading_shape[:-1])

    def describe_images(self, images: Tensor) -> "BatchLayout":
        """Determine the scans that measure a batch of images, with the lines of an image joined.

        Raises:
            ValueError: If the images do not fit the operator.
        """
        axis_count = len(self.shape)
        shape = tuple(images.shape)
        if images.ndim >= axis_count:
            shape = tuple(self.move_measured_axes_last(images).shape)
        if shape[-axis_count:] != self.shape:
            raise ValueError(
                f"images have shape {tuple(images.shape)}; "
                f"expected sizes {self.shape} at axes {self.axes}"
            )
        count = self.get_patterns().count
        return self.describe_batch((*shape[:-axis_count], count), join_lines=True)

    def _is_line_scan(self, axis_count: int) -> bool:
        """Check whether a 1-D operator has measured a spatial axis of ``(B, C, H, W)`` images."""
        if len(self.shape) > 1 or axis_count < _IMAGE_BATCH_AXIS_COUNT:
            return False
        measured_axis = self.axes[0] % axis_count
        return measured_axis >= axis_count - _SPATIAL_AXIS_COUNT


@dataclass(frozen=True)
class BatchLayout:
    """The correspondence between one batch of SPyRiT and the B scans of the pipeline.

    Attributes:
        operator_layout: The layout of the operator.
        patterns: The operator of one scan.
        readings_layout: The arrangement of the readings of one scan.
        leading_shape: The shape of the measurements without their last axis.
        batch_shape: The axes that index the scans: ``leading_shape``, minus any axis of lines.
    """

    operator_layout: OperatorLayout
    patterns: Patterns
    readings_layout: str
    leading_shape: tuple[int, ...]
    batch_shape: tuple[int, ...]

    @cached_property
    def cache(self) -> OperatorCache:
        """The cache of :attr:`patterns`, whose step passes gradients on to trainable ones."""
        cache = get_operator_cache(self.patterns)
        track_pattern_gradients(cache.step, self.patterns)
        return cache

    def flatten_scans(self, values: Tensor) -> Tensor:
        """Reshape a tensor with the leading shape of the measurements to one row per scan."""
        return values.reshape(math.prod(self.batch_shape), -1)

    def unflatten_scans(self, values: Tensor) -> Tensor:
        """Reshape one value per scan so that it broadcasts against the measurements."""
        line_axis_count = len(self.leading_shape) - len(self.batch_shape)
        return values.reshape(*self.batch_shape, *[1] * line_axis_count, 1)

    def to_spyrit_layout(self, images: Tensor) -> Tensor:
        """Convert the images of all scans to SPyRiT's batch."""
        return self.operator_layout.to_spyrit_layout(images, self.leading_shape)

    def to_denoiser_layout(self, images: Tensor) -> Tensor:
        """Convert the images of a chunk of scans to SPyRiT's batch, with a shorter first axis."""
        leading_shape = (-1, *self.leading_shape[1:]) if self.leading_shape else ()
        return self.operator_layout.to_spyrit_layout(images, leading_shape)

    def from_denoiser_layout(self, images: Tensor) -> Tensor:
        """Convert SPyRiT's batch to ``(B, *patterns.shape)``."""
        images = self.operator_layout.move_measured_axes_last(images)
        return images.reshape(-1, *self.patterns.shape)
