"""The interfaces of measurement operators, and the capabilities that they can declare."""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable
from functools import cached_property

import torch
from torch import Tensor

#: Round-off of a sum over many pixels, in units of the machine epsilon times its largest value.
_ROUND_OFF_EPSILONS = 64


class Operator(ABC):
    """A linear map :math:`H` from images to measurements.

    Callers select algorithms by the capabilities below. Only an algorithm that needs the methods
    of one basis, such as its sequencies or frequencies, checks the operator's class.

    Attributes:
        shape: The image shape.
        count: M, the number of measurements.
        dc_index: The index of the constant pattern among the measurements, if there is one.
        has_redundant_sums: Whether the readings of every pattern add up to the same flux.
        is_permutation: Whether each measurement is one pixel, and each pixel is measured once.
        requires_full_batch: Whether the operator has parameters for each image of one batch, so
            that the batch cannot be split into chunks.
    """

    shape: tuple[int, ...]
    count: int
    dc_index: int | None = None
    has_redundant_sums: bool = False
    is_permutation: bool = False
    requires_full_batch: bool = False

    @cached_property
    def pixel_count(self) -> int:
        """N, the number of unknowns."""
        return math.prod(self.shape)

    @property
    def line_patterns(self) -> "Patterns | None":
        """The patterns of shape ``(1, w)`` that measure each image row separately, or None."""
        return None

    @property
    def support(self) -> Tensor | None:
        """The boolean mask of the pixels that any measurement depends on; None for all pixels."""
        return None

    @abstractmethod
    def measure(self, images: Tensor) -> Tensor:
        """Compute the noiseless measurements :math:`H f`.

        Args:
            images: The images :math:`f`, of shape ``(..., h, w)``.

        Returns:
            The signed measurements, of shape ``(..., M)``.
        """

    @abstractmethod
    def adjoint(self, values: Tensor) -> Tensor:
        r"""Compute :math:`H^\top m`.

        Args:
            values: The measurements :math:`m`, of shape ``(..., M)``.

        Returns:
            Images of shape ``(..., h, w)``.
        """

    def get_flat_response(self, like: Tensor) -> Tensor:
        """Return the measurements of an image of ones: ``(1, M)``, or one row per image."""
        return self.measure(like.new_ones(1, *self.shape))

    def select_visible_pixels(self, images: Tensor) -> Tensor:
        """Return the pixels of ``(B, *shape)`` images within the support, as ``(B, n)``."""
        support = self.support
        if support is None:
            return images.flatten(1)
        return images[:, support.to(images.device)]

    def on_grid(self, size: int | tuple[int, int]) -> "Operator":
        """Return the same patterns for an image with more pixels.

        Args:
            size: The side of the finer grid, or ``(height, width)``.

        Raises:
            ValueError: If this operator is defined on one grid only.
        """
        raise ValueError(f"size={size} is not supported: {type(self).__name__} has a fixed grid")

    def check_images(self, images: Tensor) -> None:
        """Check that the last axes of ``images`` equal :attr:`shape`.

        Raises:
            ValueError: If they do not.
        """
        axis_count = len(self.shape)
        if images.shape[-axis_count:] != self.shape:
            raise ValueError(
                f"images has shape {tuple(images.shape)}; expected the last axes {self.shape}"
            )


class Patterns(Operator):
    """An operator whose signed rows a camera measures by displaying non-negative patterns.

    The displayed patterns form groups of consecutive readings, and each group is demodulated into
    measurements. By default, a group is the positive and the negative part of one row.
    """

    #: The class and the values that determine the patterns, for comparison and hashing.
    _key: tuple[Hashable, ...]

    @property
    def demodulation(self) -> Tensor:
        """The ``(P, K)`` float64 weights from a group of P readings to its K measurements."""
        return torch.tensor([[1.0], [-1.0]], dtype=torch.float64)

    @property
    def reading_count(self) -> int:
        """The number of displayed patterns, which is the length of the output of :meth:`split`."""
        return 2 * self.count

    @abstractmethod
    def build_pattern_images(self) -> Tensor:
        """Build the rows of :math:`H` as float64 images, of shape ``(M, h, w)``."""

    @abstractmethod
    def split(self, images: Tensor) -> Tensor:
        r"""Compute the noiseless readings :math:`H^\pm f` of the displayed patterns.

        Args:
            images: The images :math:`f`, of shape ``(..., h, w)``.

        Returns:
            Readings of shape ``(..., reading_count)``. For pairs, the positive parts are at even
            indices.
        """

    def light(self, images: Tensor) -> Tensor:
        """Compute :meth:`split` without negative round-off, which Poisson samplers reject.

        Args:
            images: Non-negative images of shape ``(..., h, w)``.

        Returns:
            Non-negative readings of shape ``(..., reading_count)``.
        """
        return clamp_round_off(self.split(images))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Patterns) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


def clamp_round_off(readings: Tensor) -> Tensor:
    """Set values to zero that are negative by round-off only, relative to their last axis."""
    if readings.min() >= 0:
        return readings
    epsilon = torch.finfo(readings.dtype).eps
    lower_bound = -_ROUND_OFF_EPSILONS * epsilon * readings.amax(-1, keepdim=True)
    is_round_off = (readings < 0) & (readings >= lower_bound)
    return torch.where(is_round_off, 0, readings)
