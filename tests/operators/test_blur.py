import numpy as np
import pytest
import torch
from oracles import compute_mean_psnr, compute_relative_error
from scipy import ndimage

import spyrit_deepem as em
from spyrit_deepem.operators.blur import BlurredOperator

PATTERNS = em.FourierPatterns((7, 10), 20)


@pytest.mark.parametrize("kernel_shape", [(1, 1), (5, 3), (9, 13)])
def test_kernel_is_convolved_and_has_an_exact_adjoint(kernel_shape):
    kernel = torch.rand(kernel_shape).double()
    operator = BlurredOperator(PATTERNS, kernel)
    image, values = torch.rand(7, 10).double(), torch.randn(40).double()
    blurred_image = ndimage.convolve(image, kernel / kernel.sum(), mode="reflect")
    expected = PATTERNS.measure(torch.from_numpy(blurred_image))
    assert compute_relative_error(operator.measure(image), expected) < 1e-12
    assert (operator.adjoint(values) * image).sum() == pytest.approx(expected @ values)


def test_gaussian_blur_in_the_operator_sharpens_the_result(photos, patterns):
    blurred_photos = ndimage.gaussian_filter(photos[:4], (0, 1.5, 1.5))
    expected = patterns.measure(torch.from_numpy(blurred_photos))
    assert (
        compute_relative_error(BlurredOperator(patterns, 1.5).measure(photos[:4]), expected) < 1e-5
    )
    scan = em.simulate(blurred_photos, patterns, 1000)
    plain_psnr, sharp_psnr = (
        compute_mean_psnr(em.reconstruct(scan, "fast", psf=psf).image / 1000, photos[:4])
        for psf in (None, 1.5)
    )
    assert sharp_psnr > plain_psnr + 1.5


@pytest.mark.parametrize(
    ("psf", "message"),
    [
        (-1, "got -1"),
        (1e9, "at most 10"),
        (np.nan, "finite"),
        (np.ones((4, 3)), "odd sides"),
        (np.zeros((3, 3)), "positive sum"),
    ],
)
def test_invalid_psf_raises(psf, message):
    with pytest.raises(ValueError, match=message):
        BlurredOperator(PATTERNS, psf)
