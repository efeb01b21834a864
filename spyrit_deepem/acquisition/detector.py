"""The noise model of the detector."""

import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from typing_extensions import TypeVar

from spyrit_deepem.utils.tensors import CachedTensor, RealArray, to_real_tensor
from spyrit_deepem.utils.tracing import run_untraced

Field = TypeVar("Field", bound=RealArray, default=RealArray, covariant=True)
FIELD_NAMES = ("gain", "dark", "read_std")


@dataclass(frozen=True, eq=False)
class Detector(Generic[Field]):
    r"""A Poisson-Gaussian detector.

    .. math:: y = g \, \mathrm{Poisson}(\lambda) + \mathcal{N}(\mu, \sigma^2)

    Each field is a number, or an array with one value per channel or image.

    Args:
        gain: :math:`g`, in counts per photon. Zero describes purely Gaussian noise.
        dark: :math:`\mu`, the reading without light.
        read_std: :math:`\sigma`, the standard deviation of the reading without light.

    Raises:
        ValueError: If a field is not finite, ``gain`` or ``read_std`` is negative, both are zero,
            or the fields cannot be broadcast together.

    Example:
        >>> Detector(gain=0.77, dark=739, read_std=17)
        Detector(gain=0.77, dark=739, read_std=17)
    """

    gain: Field = 1.0  # type: ignore[assignment]
    dark: Field = 0.0  # type: ignore[assignment]
    read_std: Field = 0.0  # type: ignore[assignment]

    def __post_init__(self) -> None:
        if torch.compiler.is_exporting():
            # The fields may be traced tensors, which have no values.
            return
        arrays = self.to_arrays()
        for name, values in arrays.items():
            is_invalid = ~np.isfinite(values)
            requirement = "finite"
            if name != "dark":
                is_invalid |= values < 0
                requirement = "finite and non-negative"
            if is_invalid.any():
                raise ValueError(f"{name} must be {requirement}, got {values[is_invalid][0]:g}")
        try:
            gain, _, read_std = np.broadcast_arrays(*arrays.values())
        except ValueError:
            shapes = {name: values.shape for name, values in arrays.items()}
            raise ValueError(f"the detector fields have incompatible shapes: {shapes}") from None
        if ((gain == 0) & (read_std == 0)).any():
            raise ValueError("gain and read_std must not both be 0")

    def to_arrays(self) -> dict[str, NDArray[np.floating]]:
        """Return the fields as NumPy arrays, by name."""
        tensors = {name: to_real_tensor(getattr(self, name), name) for name in FIELD_NAMES}
        return {name: tensor.detach().cpu().numpy() for name, tensor in tensors.items()}

    @cached_property
    @run_untraced
    def _stacked_fields(self) -> CachedTensor:
        fields = np.broadcast_arrays(*self.to_arrays().values())
        return CachedTensor(torch.from_numpy(np.stack(fields, -1, dtype=np.float64)))

    def _replace_fields(self, gain: Tensor, dark: Tensor, read_std: Tensor) -> "Detector[Tensor]":
        """Copy the detector with rearranged values, which need no second validation."""
        detector = copy.copy(self)
        vars(detector).clear()
        vars(detector).update(gain=gain, dark=dark, read_std=read_std)
        return cast("Detector[Tensor]", detector)

    def broadcast_to_rows(self, batch_shape: tuple[int, ...], like: Tensor) -> "Detector[Tensor]":
        """Return the detector with one value per image of a flattened batch.

        Args:
            batch_shape: The shape of the batch, with B images in all.
            like: A tensor with the required dtype and device.

        Returns:
            A detector whose fields are tensors of shape ``(B, 1)``.

        Raises:
            ValueError: If the fields cannot be broadcast to ``batch_shape``.
        """
        fields = self._stacked_fields.cast_like(like)
        try:
            rows = fields.expand(*batch_shape, len(FIELD_NAMES))
        except RuntimeError:
            raise ValueError(
                f"the detector fields have shape {tuple(fields.shape[:-1])}; expected a shape "
                f"that broadcasts to the batch shape {batch_shape}"
            ) from None
        return self._replace_fields(*rows.reshape(-1, len(FIELD_NAMES)).split(1, dim=1))

    def select_rows(self: "Detector[Tensor]", rows: slice | Tensor) -> "Detector[Tensor]":
        """Return some rows of a detector from :meth:`broadcast_to_rows`."""
        return self._replace_fields(self.gain[rows], self.dark[rows], self.read_std[rows])

    def expand_rows(self: "Detector[Tensor]", row_count: int) -> "Detector[Tensor]":
        """Convert fields of shape ``(B, 1 or row_count)`` to ``(B * row_count, 1)``."""
        fields = (self.gain, self.dark, self.read_std)
        return self._replace_fields(
            *(field.expand(-1, row_count).reshape(-1, 1) for field in fields)
        )

    def without_noise(self: "Detector[Tensor]") -> "Detector[Tensor]":
        """Return a detector from :meth:`broadcast_to_rows` whose variance is zero."""
        return self._replace_fields(
            torch.zeros_like(self.gain), self.dark, torch.zeros_like(self.gain)
        )

    def compute_variance(self: "Detector[Tensor]", total: Tensor, reading_count: int) -> Tensor:
        """Compute the variance of a signed sum of readings.

        Args:
            total: The unsigned sum of those readings, of shape ``(B, n)``.
            reading_count: The number of readings in each sum.

        Returns:
            The shot noise variance plus the read noise variance, of shape ``(B, n)``.
        """
        shot_variance = total.sub(self.dark, alpha=reading_count).relu() * self.gain
        return shot_variance.addcmul(self.read_std, self.read_std, value=reading_count)

    def record(self, photons: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """Draw noisy counts.

        Args:
            photons: The expected photon numbers, of shape ``(..., T)``.
            generator: The random number generator; by default, torch's global one.

        Returns:
            Counts of the same shape.

        Raises:
            ValueError: If ``photons`` is negative or NaN.

        Example:
            >>> Detector(dark=100).record(torch.zeros(2))
            tensor([100., 100.])
        """
        minimum = photons.min()
        if not minimum >= 0:
            raise ValueError(
                f"photons must be non-negative, got {minimum.item():g}; images must be in [0, 1]"
            )
        detector = self.broadcast_to_rows(tuple(photons.shape[:-1]), photons)
        counts = torch.poisson(photons, generator).reshape(-1, photons.shape[-1])
        counts.mul_(detector.gain).add_(detector.dark)
        if detector.read_std.any():
            counts += detector.read_std * torch.empty_like(counts).normal_(generator=generator)
        return counts.view(photons.shape)


def fit_detector_to_repeats(repeats: Tensor, dark_index: int) -> Detector:
    """Fit the detector of each channel to repeated scans of one scene.

    The reading without light gives the dark level and the read noise. The variance of the pair
    differences across repeats, relative to the flux, gives the gain.

    Args:
        repeats: Counts of shape ``(R, ..., 2M)``, in interleaved pairs.
        dark_index: The index of the reading without light.

    Raises:
        ValueError: If there are fewer than 2 repeats.
    """
    if len(repeats) < 2:
        raise ValueError(f"fitting a detector requires at least 2 repeats, got {len(repeats)}")
    repeats = repeats.double()
    positive = repeats[..., 0::2]
    negative = repeats[..., 1::2]
    dark_readings = repeats[..., dark_index]
    dark = dark_readings.nanmean(0)
    read_variance = (dark_readings - dark).square().nansum(0)
    read_variance /= dark_readings.isfinite().sum(0) - 1
    # The difference of a pair has the noise of its sum, but not the drift of the lamp.
    differences = positive - negative
    degrees_of_freedom = (differences.isfinite().sum(0) - 1).clamp_min(0).sum(-1)
    variance = (differences - differences.nanmean(0)).square().nansum((0, -1))
    variance /= degrees_of_freedom
    flux = (positive + negative).nanmean((0, -1)) - 2 * dark
    # The total variance is far more precise than that of a few dark readings, so it bounds them.
    read_variance = torch.minimum(read_variance, variance / 2)
    gain = torch.where(flux > 0, (variance - 2 * read_variance) / flux, 0)
    read_variance = torch.where(flux > 0, read_variance, variance / 2)
    return Detector(gain.numpy(), dark.numpy(), read_variance.sqrt().numpy())
