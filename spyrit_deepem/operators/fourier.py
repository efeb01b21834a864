"""Phase-shifted sinusoidal patterns, applied by FFT instead of a matrix."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from typing_extensions import override

from spyrit_deepem.operators.base import Patterns
from spyrit_deepem.operators.sizes import parse_integer, parse_size
from spyrit_deepem.operators.transforms import Shape, zero_round_off
from spyrit_deepem.utils.tensors import CachedTensor, RealArray, to_real_tensor

#: With fewer phases, the cosine and the sine cannot both be separated from the offset.
_MIN_PHASE_COUNT = 3
#: Far above the three or four phases of instruments; it bounds the memory of the readings.
_MAX_PHASE_COUNT = 64
#: Larger frequencies would not be exact integers in float32.
_MAX_FREQUENCY = 2**24


def wrap_frequencies(frequencies: Tensor, shape: Shape) -> Tensor:
    """Replace ``(F, 2)`` frequencies by their aliases in ``(-side / 2, side / 2]``."""
    sides = torch.tensor(shape)
    offsets = (sides - 1) // 2
    return (frequencies + offsets) % sides - offsets


def compute_flat_indices(frequencies: Tensor, shape: Shape) -> Tensor:
    """Compute the index of each of ``(F, 2)`` frequencies in a flattened 2-D FFT."""
    return frequencies[:, 0] % shape[0] * shape[1] + frequencies[:, 1] % shape[1]


def _list_lowest_frequencies(shape: Shape, frequency_count: int | None) -> Tensor:
    """List one frequency of each conjugate pair, by ascending cycles per pixel."""
    height, width = shape
    grid = torch.cartesian_prod(torch.arange(height), torch.arange(width))
    is_representative = compute_flat_indices(grid, shape) <= compute_flat_indices(-grid, shape)
    frequencies = wrap_frequencies(grid[is_representative], shape)
    if frequency_count is not None and not 1 <= frequency_count <= len(frequencies):
        raise ValueError(
            f"frequencies must be from 1 to {len(frequencies)} for a {height}×{width} image, "
            f"got {frequency_count}"
        )
    # Integer arithmetic gives the same ties on every platform.
    squared_radius = (frequencies[:, 0] * width) ** 2 + (frequencies[:, 1] * height) ** 2
    order = squared_radius.argsort(stable=True)
    return frequencies[order[:frequency_count]]


def _parse_frequencies(frequencies: int | RealArray | None, shape: Shape) -> Tensor:
    """Convert the ``frequencies`` argument of :class:`FourierPatterns` to ``(F, 2)`` integers."""
    if frequencies is None:
        return _list_lowest_frequencies(shape, None)
    values = to_real_tensor(frequencies, "frequencies").detach().cpu()
    if values.ndim == 0:
        return _list_lowest_frequencies(shape, parse_integer(frequencies, "frequencies"))
    if values.ndim != 2 or values.shape[1] != 2 or len(values) == 0:
        raise ValueError(f"frequencies has shape {tuple(values.shape)}; expected (F, 2) or a count")
    is_valid = (values == values.round()) & (values.abs() <= _MAX_FREQUENCY)
    if not is_valid.all():
        raise ValueError(
            "frequencies must be integers, in cycles per image side, "
            f"got {values[~is_valid][0].item():g}"
        )
    return values.long()


class FourierPatterns(Patterns):
    r"""Sinusoids, each displayed at ``phase_count`` equally spaced phases.

    For the frequency :math:`(u, v)`, let :math:`\theta = 2\pi (u y / h + v x / w)` at row :math:`y`
    and column :math:`x`. Pattern :math:`p` is :math:`(1 + \cos(\theta + 2\pi p / P)) / 2`. The
    :math:`P` readings of a frequency are adjacent. They demodulate into two measurements, the real
    and the imaginary part of ``numpy.fft.fft2(image)[u, v]``. Instances are immutable, and equal if
    they display the same patterns.

    Args:
        size: The image side, or ``(height, width)``; any positive integers.
        frequencies: ``(F, 2)`` integers ``(u, v)`` in acquisition order; they may be negative,
            repeated or conjugate to each other. Or a count F, for the lowest frequencies of the
            half-plane ``u >= 0``. By default, the whole half-plane.
        phase_count: P, the number of phases of each frequency; at least 3.

    Shape:
        Images are ``(..., h, w)``, measurements ``(..., 2F)`` and readings ``(..., F * P)``.

    Raises:
        TypeError: If ``size``, ``phase_count`` or a count of frequencies is not an integer.
        ValueError: If one of them is out of range, or ``frequencies`` is not ``(F, 2)`` integers.

    Example:
        >>> patterns = FourierPatterns(5, 3)
        >>> patterns.frequencies.tolist()
        [[0, 0], [0, 1], [1, 0]]
        >>> patterns.split(torch.ones(5, 5))[:4].tolist()
        [25.0, 12.5, 0.0, 12.5]
    """

    shape: Shape
    has_redundant_sums = True

    def __init__(
        self,
        size: int | Sequence[int],
        frequencies: int | RealArray | None = None,
        phase_count: int = 4,
    ) -> None:
        self.shape = parse_size(size)
        self.phase_count = parse_integer(phase_count, "phase_count")
        if not _MIN_PHASE_COUNT <= self.phase_count <= _MAX_PHASE_COUNT:
            raise ValueError(
                f"phase_count must be from {_MIN_PHASE_COUNT} to {_MAX_PHASE_COUNT}, "
                f"got {phase_count}"
            )
        self._frequencies = _parse_frequencies(frequencies, self.shape)
        self.count = 2 * len(self._frequencies)
        flat_indices = compute_flat_indices(self._frequencies, self.shape)
        self._key = (FourierPatterns, self.shape, self.phase_count, flat_indices.numpy().tobytes())
        is_constant = flat_indices == 0
        constant_indices = is_constant.nonzero()[:, 0].tolist()
        self.dc_index = 2 * constant_indices[0] if constant_indices else None
        flat_response = torch.zeros(1, self.count, dtype=torch.float64)
        flat_response[0, 0::2] = self.pixel_count * is_constant
        self._flat_response = CachedTensor(flat_response)
        phases = torch.arange(self.phase_count).double() * (2 * math.pi / self.phase_count)
        modulation = torch.stack([phases.cos(), phases.sin()])
        self._modulation = CachedTensor(zero_round_off(modulation))
        self._indices, self._signs = self._locate_in_half_spectrum()

    def _locate_in_half_spectrum(self) -> tuple[CachedTensor, CachedTensor]:
        """Find the index and the sign of each measurement in the real view of ``rfft2``."""
        height, width = self.shape
        frequencies = wrap_frequencies(self._frequencies, self.shape)
        imaginary_signs = torch.where(frequencies[:, 1] < 0, -1, 1)
        rows = imaginary_signs * frequencies[:, 0] % height
        real_indices = 2 * (rows * (width // 2 + 1) + frequencies[:, 1].abs())
        indices = torch.stack([real_indices, real_indices + 1], 1)
        signs = torch.ones(indices.shape, dtype=torch.float64)
        signs[:, 1] = imaginary_signs.masked_fill(self.is_self_conjugate, 0)
        return CachedTensor(indices.flatten()), CachedTensor(signs.flatten())

    @property
    def frequencies(self) -> Tensor:
        """The ``(F, 2)`` vertical and horizontal frequencies, in acquisition order."""
        return self._frequencies.clone()

    @property
    def is_self_conjugate(self) -> Tensor:
        """The ``(F,)`` mask of the self-conjugate frequencies, whose imaginary part is zero."""
        return compute_flat_indices(2 * self._frequencies, self.shape) == 0

    @property
    @override
    def demodulation(self) -> Tensor:
        return self._modulation.value.T * (4 / self.phase_count)

    @property
    @override
    def reading_count(self) -> int:
        return len(self._frequencies) * self.phase_count

    @override
    def measure(self, images: Tensor) -> Tensor:
        self.check_images(images)
        half_spectrum = torch.fft.rfft2(images)
        spectrum = torch.view_as_real(half_spectrum).flatten(-3)
        indices = self._indices.cast_like(spectrum).expand(*spectrum.shape[:-1], -1)
        return spectrum.gather(-1, indices) * self._signs.cast_like(spectrum)

    @override
    def adjoint(self, values: Tensor) -> Tensor:
        height, width = self.shape
        spectrum = values.new_zeros(*values.shape[:-1], height * (width // 2 + 1) * 2)
        indices = self._indices.cast_like(values).expand(values.shape)
        spectrum.scatter_add_(-1, indices, values * self._signs.cast_like(values))
        half_spectrum = torch.view_as_complex(spectrum.unflatten(-1, (height, -1, 2)))
        images: Tensor = torch.fft.ifft2(half_spectrum, s=self.shape, norm="forward")
        return images.real

    @override
    def get_flat_response(self, like: Tensor) -> Tensor:
        return self._flat_response.cast_like(like)

    @override
    def split(self, images: Tensor) -> Tensor:
        values = self.measure(images).unflatten(-1, (-1, 2, 1))
        modulated = (values * self._modulation.cast_like(values)).sum(-2).flatten(-2)
        flux = images.sum((-2, -1))[..., None]
        return (flux + modulated) / 2

    @override
    def build_pattern_images(self) -> Tensor:
        height, width = self.shape
        vertical = self._frequencies[:, :1] * torch.arange(height) % height
        horizontal = self._frequencies[:, 1:] * torch.arange(width) % width
        cycles = vertical.double()[:, :, None] / height + horizontal.double()[:, None] / width
        angles = 2 * math.pi * cycles
        pattern_pairs = torch.stack([angles.cos(), -angles.sin()], 1)
        return zero_round_off(pattern_pairs.flatten(0, 1))

    def __repr__(self) -> str:
        height, width = self.shape
        return (
            f"FourierPatterns({height}×{width}, F={len(self._frequencies)}, "
            f"phase_count={self.phase_count})"
        )


def describe_phases(patterns: Patterns) -> str | None:
    """Describe Fourier patterns as frequencies × phases; None for any other patterns."""
    if not isinstance(patterns, FourierPatterns):
        return None
    return f"{len(patterns.frequencies)} frequencies × {patterns.phase_count} phases"
