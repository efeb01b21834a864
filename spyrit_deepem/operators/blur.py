"""An operator behind optics that blur the scene."""

import numpy as np
import torch
from scipy.fft import next_fast_len
from torch import Tensor
from typing_extensions import override

from spyrit_deepem.operators.base import Operator
from spyrit_deepem.utils.tensors import CachedTensor, RealArray, check_finite, to_real_tensor

#: A Gaussian kernel extends to this many standard deviations, as in ``scipy.ndimage``.
_GAUSSIAN_TRUNCATION = 4


def _build_kernel(psf: RealArray, image_shape: tuple[int, ...]) -> Tensor:
    """Convert the standard deviation of a Gaussian, or a kernel, to a kernel with a sum of 1.

    Raises:
        ValueError: If the standard deviation is not within the image side, or the kernel has no
            central pixel or no positive sum.
    """
    kernel = to_real_tensor(psf, "psf").detach().cpu().double()
    check_finite(kernel, "psf")
    if kernel.ndim == 0:
        if not 0 < kernel <= max(image_shape):
            raise ValueError(f"psf must be above 0 and at most {max(image_shape)}, got {kernel:g}")
        radius = round(_GAUSSIAN_TRUNCATION * kernel.item())
        profile = torch.exp(-((torch.arange(-radius, radius + 1) / kernel) ** 2) / 2)
        kernel = profile.outer(profile)
    if kernel.ndim != 2 or kernel.numel() % 2 == 0:
        raise ValueError(f"psf has shape {tuple(kernel.shape)}; expected two odd sides")
    if kernel.sum() <= 0:
        raise ValueError(f"psf must have a positive sum, got {kernel.sum():g}")
    return kernel / kernel.sum()


def _list_padded_indices(side: int, kernel_side: int) -> CachedTensor:
    """Index an axis that is reflected at its ends, up to a fast length of the FFT."""
    radius = kernel_side // 2
    length = next_fast_len(side + 2 * radius, real=True)
    indices = np.pad(np.arange(side), (radius, length - side - radius), "symmetric")
    return CachedTensor(torch.from_numpy(indices))


class BlurredOperator(Operator):
    """The operator :math:`H B`, for a convolution :math:`B` that reflects the image at its edges.

    Args:
        operator: :math:`H`.
        psf: The standard deviation of a Gaussian, or the image of a point at the central pixel.
    """

    def __init__(self, operator: Operator, psf: RealArray) -> None:
        kernel = _build_kernel(psf, operator.shape)
        self._operator = operator
        self.shape = operator.shape
        self.count = operator.count
        self.has_redundant_sums = (operator.line_patterns or operator).has_redundant_sums
        self._rows, self._columns = map(_list_padded_indices, self.shape[-2:], kernel.shape)
        self._padded_shape = (len(self._rows.value), len(self._columns.value))
        # A correlation with the flipped kernel shifts the padded image back to the first pixel.
        transfer = torch.fft.rfft2(kernel.flip(0, 1), self._padded_shape).conj().resolve_conj()
        self._transfer = CachedTensor(torch.view_as_real(transfer))

    @property
    @override
    def support(self) -> Tensor | None:
        return self._operator.support

    def _convolve_images(self, images: Tensor, *, transpose: bool) -> Tensor:
        transfer = torch.view_as_complex(self._transfer.cast_like(images))
        spectrum = torch.fft.rfft2(images, self._padded_shape)
        spectrum = spectrum * (transfer.conj() if transpose else transfer)
        filtered_images: Tensor = torch.fft.irfft2(spectrum, self._padded_shape)
        return filtered_images

    @override
    def measure(self, images: Tensor) -> Tensor:
        images = images.index_select(-2, self._rows.cast_like(images))
        images = images[..., self._columns.cast_like(images)]
        images = self._convolve_images(images, transpose=False)
        return self._operator.measure(images[..., : self.shape[-2], : self.shape[-1]])

    @override
    def adjoint(self, values: Tensor) -> Tensor:
        images = self._convolve_images(self._operator.adjoint(values), transpose=True)
        for axis, indices in ((-2, self._rows), (-1, self._columns)):
            totals = torch.zeros_like(images.narrow(axis, 0, self.shape[axis]))
            images = totals.index_add_(axis, indices.cast_like(images), images)
        return images
