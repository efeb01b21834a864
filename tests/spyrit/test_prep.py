from unittest.mock import Mock

import pytest
import torch
from oracles import compute_mean_psnr, compute_relative_error
from spyrit.core import meas, noise, prep

from spyrit_deepem import pipeline
from spyrit_deepem.spyrit import DeepEMNet, HadamSplit2d, UnsplitCalibrate

CAMERA_NOISE = noise.PoissonGaussian(30.0, 17.0, 700.0, 0.7)


@pytest.mark.parametrize(
    ("noise_model", "preprocessing", "unit"),
    [
        (torch.nn.Identity(), prep.Unsplit(), 1),
        (noise.Gaussian(1.0), prep.Identity(), 1),
        (noise.Poisson(30.0), prep.Unsplit(), 30),
        (noise.Poisson(30.0, 4.0), prep.UnsplitRescale(120.0), 1),
        (noise.PoissonApproxGauss(30.0), prep.Rescale(30.0), 1),
        (noise.PoissonApproxGaussSameNoise(30.0), prep.UnsplitRescale(30.0), 1),
        (CAMERA_NOISE, prep.UnsplitRescale(21.0), 1),
        (CAMERA_NOISE, UnsplitCalibrate(30.0, 0.7, 700, 17), 1),
    ],
)
def test_every_noise_class_and_prep_is_supported(images, noise_model, preprocessing, unit):
    acqu = HadamSplit2d(16, 128, "variance", noise_model=noise_model)
    pretrained_images = DeepEMNet.pretrained(acqu, preprocessing)(images) / unit
    linear_images = DeepEMNet(acqu, preprocessing)(images) / unit
    assert compute_mean_psnr(pretrained_images, images) > 22
    assert compute_mean_psnr(linear_images, images) > 21


def test_estimated_alpha_is_finite_on_a_dark_channel(acqu, sigma, images):
    y = acqu(torch.cat([images, torch.zeros_like(images)], 1))
    for estimator in (prep.UnsplitRescaleEstim(acqu), UnsplitCalibrate(None, None, meas_op=acqu)):
        actual = DeepEMNet(acqu, estimator, sigma).reconstruct(y)
        assert actual[:, 1].abs().max() < 1e-6
        assert 0.4 < actual[:, 0].max() < 1.3


@pytest.mark.parametrize("is_line_scan", [False, True])
@pytest.mark.parametrize("is_declared", [False, True])
def test_sigma_is_the_true_variance(images, is_line_scan, is_declared):
    acqu = HadamSplit2d(16, noise_model=CAMERA_NOISE)
    if is_line_scan:
        acqu = meas.LinearSplit(acqu.H1d, noise_model=CAMERA_NOISE)
    preprocessing = UnsplitCalibrate(21.0, None, meas_op=acqu)
    if is_declared:
        preprocessing = UnsplitCalibrate(30.0, 0.7, 700, 17)
    y = acqu(images)
    squared_error = (preprocessing(y) - acqu.measure_H(images)).square()
    assert (squared_error / preprocessing.sigma(y)).mean() == pytest.approx(1, abs=0.12)


def test_detector_of_each_channel_is_the_same_in_prep_and_in_the_noise_model(sigma, images):
    gain = torch.tensor([0.5, 2.0])
    dark = torch.tensor([100.0, 700.0])
    noise_model = noise.PoissonGaussian(10.0, 3.0, dark[:, None], gain[:, None])
    acqu = HadamSplit2d(16, 64, "variance", noise_model=noise_model)
    y = acqu(images.expand(-1, 2, -1, -1))
    second_channel = DeepEMNet(acqu, UnsplitCalibrate(10, 2, 700, 3), sigma).reconstruct(y[:, 1])
    for preprocessing in (
        UnsplitCalibrate(10, gain, dark, 3),
        prep.UnsplitRescale(10 * gain[:, None]),
    ):
        actual = DeepEMNet(acqu, preprocessing, sigma).reconstruct(y)
        assert compute_relative_error(actual[:, 1], second_channel) < 1e-4


def test_sigma_method_of_a_user_class_gives_the_variance(acqu, sigma, images):
    class InflatedVariance(prep.UnsplitRescale):
        def sigma(self, y):
            return 9 * super().sigma(y)

    net = DeepEMNet(acqu, InflatedVariance(10.0), sigma)
    y = acqu(images)
    expected = net.tikho.forward_no_prior(net.prep(y), net.prep.sigma(y))
    assert compute_relative_error(net.reconstruct(y), expected) < 1e-5


def test_invalid_preprocessing_is_reported(acqu, images):
    with pytest.raises(TypeError, match=r"Tanh.*sigma"):
        DeepEMNet(acqu, torch.nn.Tanh())(images)
    with pytest.raises(ValueError, match="alpha must be positive, got -1"):
        DeepEMNet(acqu, prep.UnsplitRescale(-1))(images)
    with pytest.raises(ValueError, match="meas_op is required"):
        UnsplitCalibrate(None)


@pytest.mark.parametrize("alpha", [None, 400.0])
@pytest.mark.filterwarnings("ignore:.*found faults")
def test_forward_and_sigma_agree_at_a_dropout(large_images, alpha):
    acqu = HadamSplit2d(32, 512, noise_model=noise.Poisson(400.0))
    y = acqu(large_images[:4])
    preprocessing = UnsplitCalibrate(alpha, None, meas_op=acqu)
    expected = preprocessing(y)
    y[..., 301] = 0
    error = (preprocessing(y) - expected) / preprocessing.sigma(y).sqrt()
    assert error[..., 150].abs().max() < 5
    uncorrected = UnsplitCalibrate(alpha, None, meas_op=acqu, corrections=False)(y)
    assert (uncorrected[..., 150] > 0.4 * uncorrected[..., 0]).all()


@pytest.mark.parametrize("corrections", [False, True])
def test_network_calibrates_once_with_its_own_options(acqu, images, corrections, monkeypatch):
    calibrate = Mock(wraps=pipeline.calibrate)
    monkeypatch.setattr(pipeline, "calibrate", calibrate)
    net = DeepEMNet.pretrained(acqu, UnsplitCalibrate(meas_op=acqu), corrections=corrections)
    actual = net.reconstruct_pinv(acqu(images))
    assert [call.args[2].corrections for call in calibrate.call_args_list] == [corrections]
    assert compute_relative_error(actual.flatten(1).topk(2).values.mean(1), torch.ones(8)) < 0.02


def test_separate_lines_share_the_estimated_unit_of_their_image(images):
    acqu = meas.LinearSplit(HadamSplit2d(16).H1d, noise_model=noise.Poisson(1e4))
    actual = DeepEMNet(acqu, UnsplitCalibrate(meas_op=acqu), torch.eye(16))(images)
    white_level = images.flatten(1).topk(2).values.mean(1).view(-1, 1, 1, 1)
    assert compute_relative_error(actual, images / white_level) < 0.03


@pytest.mark.parametrize("shape", [(16,), (16, 16)])
def test_linear_operator_takes_pairs_if_prep_unsplits_them(images, shape):
    matrix = torch.randn(8, 16 ** len(shape))
    split = meas.LinearSplit(matrix, shape, noise_model=noise.Poisson(50.0))
    unsplit = meas.Linear(matrix, shape, noise_model=split.noise_model)
    y = split(images)
    expected = DeepEMNet(split, prep.UnsplitRescale(50.0)).reconstruct(y)
    actual = DeepEMNet(unsplit, prep.UnsplitRescale(50.0)).reconstruct(y)
    assert compute_relative_error(actual, expected) < 1e-4
    with pytest.raises(ValueError, match="a prep that unsplits them, got Rescale"):
        DeepEMNet(unsplit, prep.Rescale(50.0)).reconstruct(y)
