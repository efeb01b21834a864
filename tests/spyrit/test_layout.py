"""Every supported operator, and the shapes of its batches."""

import math

import pytest
import torch
from oracles import build_walsh_matrix, compute_mean_psnr, compute_relative_error
from spyrit.core import meas, noise, prep, recon, warp

import spyrit_deepem as em
from spyrit_deepem.spyrit import DeepEMNet, HadamSplit2d, UnsplitCalibrate

ALPHA = 20.0
SPLIT_PREP = prep.UnsplitRescale(ALPHA)
SPYRIT_CONVENTIONS = {"sigma_domain": "image", "pool_variance": False, "prior_mean": 0}
SPLIT_CLASSES = (meas.LinearSplit, meas.DynamicLinearSplit)


def build_walsh_rows(side, count):
    return torch.tensor(build_walsh_matrix(side)[:count], dtype=torch.float32)


def build_motion(frame_count, side, amplitude=0.15):
    def compute_stretch(time):
        factor = 1 + amplitude * math.sin(2 * math.pi * float(time))
        return torch.diag(torch.tensor([1 / factor, factor, 1.0]))

    times = torch.linspace(0, 1, frame_count)
    return warp.AffineDeformationField(compute_stretch, times, (side, side))


def build_operator(kind, side):
    """Build an operator with about side**2 / 4 measurements, and Poisson noise."""
    shape = (side, side)
    count = side**2 // 4
    order = em.StationaryPrior.natural(side).hadamard_variances()
    line_rows = build_walsh_rows(side, side // 2)
    walsh_rows = torch.kron(line_rows, line_rows)
    mask = torch.ones(shape).triu(-side // 2).nonzero().T
    sparse_rows = torch.rand(count, side**2) ** 8
    builders = {
        "HadamSplit2d": (meas.HadamSplit2d, side, count, order),
        "our HadamSplit2d": (HadamSplit2d, side, count, "variance"),
        "Linear": (meas.Linear, (1 + walsh_rows) / 2, shape),
        "LinearSplit": (meas.LinearSplit, torch.randn(count, side**2), shape),
        "Linear, lines": (meas.Linear, (1 + line_rows) / 2),
        "LinearSplit, lines": (meas.LinearSplit, line_rows),
        "LinearSplit, columns": (meas.LinearSplit, torch.randn(side // 2, side), side, -2),
        "FreeformLinear": (meas.FreeformLinear, sparse_rows[:, : mask.shape[1]], shape, None, mask),
        "FreeformLinearSplit": (
            meas.FreeformLinearSplit,
            torch.randn(count, mask.shape[1]),
            shape,
            None,
            mask,
        ),
        "DynamicLinear": (meas.DynamicLinear, (1 + walsh_rows) / 2, 1, shape),
        "DynamicLinearSplit": (meas.DynamicLinearSplit, walsh_rows, 1, shape),
        "DynamicHadamSplit2d": (meas.DynamicHadamSplit2d, 1, side, count, order),
        "HadamSmatrix2d": (getattr(meas, "HadamSmatrix2d", None), side, count, order),
        "FreeformSmatrix": (getattr(meas, "FreeformSmatrix", None), shape, None, mask[:, 1:count]),
    }
    operator_class, *arguments = builders[kind]
    if operator_class is None:
        pytest.skip(f"this release of SPyRiT has no {kind}")
    acqu = operator_class(*arguments, noise_model=noise.Poisson(ALPHA))
    if isinstance(acqu, meas.DynamicLinear):
        frame_count = 2 * count if isinstance(acqu, SPLIT_CLASSES) else count
        acqu.build_dynamic_forward(build_motion(frame_count, side))
    return acqu


def build_preprocessing(acqu):
    return SPLIT_PREP if isinstance(acqu, SPLIT_CLASSES) else prep.Rescale(ALPHA)


def compute_covariance(acqu, images):
    if isinstance(acqu, meas.DynamicLinear):
        vectors = images.flatten(1)
    else:
        vectors = acqu.vectorize(images).flatten(0, -2)
    return vectors.T.cov() + 1e-3 * torch.eye(vectors.shape[1])


OPERATOR_KINDS = [
    "HadamSplit2d",
    "our HadamSplit2d",
    "Linear",
    "LinearSplit",
    "Linear, lines",
    "LinearSplit, lines",
    "LinearSplit, columns",
    "FreeformLinear",
    "FreeformLinearSplit",
    "DynamicLinear",
    "DynamicLinearSplit",
    "DynamicHadamSplit2d",
    "HadamSmatrix2d",
    "FreeformSmatrix",
]


@pytest.mark.parametrize("kind", OPERATOR_KINDS)
@torch.no_grad()
def test_every_operator_equals_tikhonet_and_gains_from_the_pretrained_model(kind, large_images):
    acqu = build_operator(kind, 32)
    preprocessing = build_preprocessing(acqu)
    covariance = compute_covariance(acqu, em.samples.photographs(64, 32))
    tikhonet = recon.TikhoNet(acqu, preprocessing, covariance)
    # TikhoNet gives a reading of zero a variance of zero.
    y = tikhonet.acquire(large_images).clamp_min(1)
    expected = tikhonet.reconstruct(y)
    actual = DeepEMNet(acqu, preprocessing, covariance, **SPYRIT_CONVENTIONS).reconstruct(y)
    assert actual.shape == expected.shape
    assert compute_relative_error(actual, expected) < 2e-3

    net = DeepEMNet.pretrained(acqu, preprocessing)
    truth = large_images * (expected != 0)
    linear_psnr = compute_mean_psnr(net.reconstruct_pinv(y), truth)
    assert linear_psnr > compute_mean_psnr(expected, truth)
    assert compute_mean_psnr(net.reconstruct(y), truth) > linear_psnr + 0.1


def test_vectors_with_fewer_than_four_axes_are_separate_scans(images):
    acqu = meas.LinearSplit(torch.randn(64, 256), noise_model=noise.Poisson(ALPHA))
    net = DeepEMNet(acqu, SPLIT_PREP, corrections=False)
    y = acqu(images.flatten(1).view(2, 4, 256))
    actual = net.reconstruct(y)
    assert actual.shape == (2, 4, 256)
    assert compute_relative_error(actual[1, 2], net.reconstruct(y[1, 2])) < 1e-4


@pytest.mark.parametrize("is_walsh", [True, False])
@torch.no_grad()
def test_line_scan_equals_the_dense_kronecker_operator(images, is_walsh, device):
    matrix = build_walsh_rows(16, 6) if is_walsh else torch.randn(6, 16)
    lines = meas.LinearSplit(matrix, noise_model=noise.Poisson(ALPHA))
    dense = meas.LinearSplit(torch.block_diag(*[matrix] * 16), (16, 16))
    dense.noise_model = lines.noise_model
    y = lines(images)
    net = DeepEMNet(lines, SPLIT_PREP, pool_variance=False, device=device)
    actual = net.reconstruct(y.to(device))
    expected = DeepEMNet(dense, SPLIT_PREP, pool_variance=False).reconstruct(y.flatten(2))
    assert compute_relative_error(actual, expected) < 5e-3


@pytest.mark.parametrize("declaration", ["noise_model", "prep", "none"])
@torch.no_grad()
def test_line_scan_takes_a_dark_level_per_row(large_images, declaration):
    matrix = build_walsh_rows(32, 16)
    dark = 255 + 20 * torch.randn(32, 1)
    read_std = 1 + 0.1 * torch.rand(32, 1)
    dark_free_acqu = meas.LinearSplit(
        matrix, noise_model=noise.PoissonGaussian(ALPHA, 1.05, 0.0, 0.5)
    )
    y = dark_free_acqu(large_images)
    expected = DeepEMNet.pretrained(dark_free_acqu, prep.UnsplitRescale(ALPHA / 2)).reconstruct(y)
    acqu = meas.LinearSplit(matrix)
    preprocessing = prep.UnsplitRescale(ALPHA / 2)
    if declaration == "noise_model":
        acqu.noise_model = noise.PoissonGaussian(ALPHA, read_std, dark.expand(-1, 32), 0.5)
    elif declaration == "prep":
        preprocessing = UnsplitCalibrate(ALPHA, 0.5, dark[:, 0], read_std[:, 0])
    actual = DeepEMNet.pretrained(acqu, preprocessing).reconstruct(y + dark)
    expected_psnr = compute_mean_psnr(expected, large_images)
    assert compute_mean_psnr(actual, large_images) > expected_psnr - 0.5


def test_line_scan_divides_each_row_by_its_own_alpha(large_images):
    alpha = torch.linspace(500, 1000, 32)[:, None]
    acqu = meas.LinearSplit(build_walsh_rows(32, 32), noise_model=noise.Poisson(alpha))
    actual = DeepEMNet(acqu, prep.UnsplitRescale(alpha))(large_images)
    assert compute_relative_error(actual.mean(-1), large_images.mean(-1)) < 0.02


def test_line_scan_has_one_estimated_alpha_per_image(large_images):
    acqu = meas.LinearSplit(build_walsh_rows(32, 32), noise_model=noise.Poisson(1e4))
    actual = DeepEMNet(acqu, prep.UnsplitRescaleEstim(acqu))(large_images)
    assert compute_relative_error(actual, large_images / large_images.amax((2, 3), True)) < 0.03


@pytest.mark.parametrize("kind", ["HadamSplit2d", "LinearSplit", "LinearSplit, lines"])
def test_forward_h_measurements_have_the_variance_of_the_noise_model(images, kind):
    acqu = build_operator(kind, 16)
    acqu.noise_model = noise.Gaussian(0.7)
    y = acqu.forward_H(images)
    net = DeepEMNet(acqu, prep.Identity(), pool_variance=True)
    expected = net.tikho.forward_no_prior(y, torch.tensor(0.7**2))
    assert compute_relative_error(net.reconstruct(y), expected) < 1e-4
    pretrained_net = DeepEMNet.pretrained(acqu, prep.Identity())
    assert compute_relative_error(pretrained_net.reconstruct_pinv(y), expected) < 0.02


def test_dynamic_operator_compensates_the_motion_of_a_video(large_images):
    image = large_images[:1]
    acqu = meas.DynamicHadamSplit2d(1, 16, img_shape=(32, 32), noise_model=noise.Poisson(1e3))
    motion = build_motion(512, 32)
    y = acqu(motion(image, 0, 512, mode="bilinear"))
    with pytest.raises(ValueError, match="build_dynamic_forward"):
        DeepEMNet(acqu, SPLIT_PREP)
    acqu.build_dynamic_forward(build_motion(512, 32, amplitude=0))
    net = DeepEMNet(acqu, prep.UnsplitRescale(1e3))
    net_with_prior = DeepEMNet(acqu, SPLIT_PREP, em.StationaryPrior.natural(32))
    view = (..., slice(8, 24), slice(8, 24))
    static_psnr = compute_mean_psnr(net.reconstruct(y)[view], image[view])
    acqu.build_dynamic_forward(motion)
    assert compute_mean_psnr(net.reconstruct(y)[view], image[view]) > static_psnr + 3
    new_net = DeepEMNet(acqu, SPLIT_PREP, em.StationaryPrior.natural(32))
    assert torch.equal(net_with_prior.reconstruct(y), new_net.reconstruct(y))


def test_invalid_operators_and_shapes_are_reported(acqu):
    with pytest.raises(TypeError, match="got Identity"):
        DeepEMNet(torch.nn.Identity(), SPLIT_PREP)
    with pytest.raises(ValueError, match="M=300 must be from 1 to N=256"):
        DeepEMNet(meas.HadamSplit2d(16, 300), SPLIT_PREP)
    with pytest.raises(ValueError, match=r"order has shape \(8, 8\)"):
        DeepEMNet(meas.HadamSplit2d(16, 64, torch.rand(8, 8)), SPLIT_PREP)
    with pytest.raises(ValueError, match=r"\(2, 60\).*128"):
        DeepEMNet(acqu, SPLIT_PREP).reconstruct(torch.ones(2, 60))


@pytest.mark.parametrize(
    "kind", ["HadamSplit2d", "our HadamSplit2d", "Linear", "LinearSplit", "LinearSplit, lines"]
)
@pytest.mark.parametrize("noise_model", [noise.Gaussian(0.3), torch.nn.Identity()])
@torch.no_grad()
def test_signed_images_are_not_corrected(images, kind, noise_model):
    acqu = build_operator(kind, 16)
    acqu.noise_model = noise_model
    signed_images = 2 * images - 1.2
    y = acqu(signed_images)
    actual = DeepEMNet.pretrained(acqu, prep.Identity()).reconstruct(y)
    expected = DeepEMNet.pretrained(acqu, prep.Identity(), corrections=False).reconstruct(y)
    expected_psnr = compute_mean_psnr(expected, signed_images)
    assert compute_mean_psnr(actual, signed_images) > expected_psnr - 0.2


@pytest.mark.parametrize("kind", ["DynamicLinear", "DynamicLinearSplit"])
def test_dynamic_network_acquires_the_reference_frame(images, kind):
    acqu = build_operator(kind, 16)
    actual = DeepEMNet(acqu, build_preprocessing(acqu))(images)
    assert compute_mean_psnr(actual, images) > 17
