import math

import numpy as np
import pytest
import torch
from oracles import compute_cube_psnr, compute_relative_error

import spyrit_deepem as em

ALPHA = 5


@pytest.fixture(scope="module")
def video(photos):
    """14 frames in which a square of one photograph moves across another."""
    frames = photos[0].repeat(14, 1, 1)
    for index, frame in enumerate(frames):
        frame[20:28, index : index + 8] = photos[1, 12:20, 12:20]
    return frames


def compute_joint_gain(scan, truth, model="fast", alpha=ALPHA):
    joint = em.reconstruct(scan, model).image / alpha
    separate = em.reconstruct(scan, model, joint=False).image / alpha
    return compute_cube_psnr(joint, truth) - compute_cube_psnr(separate, truth)


@pytest.mark.parametrize("model", ["linear", "fast"])
def test_every_frame_gains_and_keeps_its_flux_and_coverage(video, patterns, model, device):
    scan = em.simulate(video, patterns, ALPHA, frames=True)
    joint = em.reconstruct(scan, model, uncertainty=True, device=device)
    separate = em.reconstruct(scan, model, joint=False, uncertainty=True)
    truth = ALPHA * video.numpy()
    errors = [np.square(result.image - truth).mean((1, 2)) for result in (joint, separate)]
    assert (errors[0] < 0.85 * errors[1]).all()
    assert np.allclose(joint.image.sum((1, 2)), separate.image.sum((1, 2)), rtol=0.01)
    assert joint.std.mean() < 0.9 * separate.std.mean()
    low, high = joint.interval(0.9)
    assert 0.83 < np.mean((low <= truth) & (truth <= high)) < 0.97


@pytest.mark.parametrize("frame_count", [1, 2, 3, 12])
def test_unrelated_frames_equal_their_separate_images(photos, patterns, frame_count):
    scan = em.simulate(photos[:frame_count], patterns, ALPHA, frames=True)
    expected = em.reconstruct(scan, "linear", joint=False).image
    assert np.array_equal(em.reconstruct(scan, "linear").image, expected)


@pytest.mark.parametrize("alpha", [10, 100])
def test_moving_sharp_edges_lose_nothing(patterns, alpha):
    scene = em.scenes.targets(4, 160)[0]
    frames = torch.stack([scene[16:144, shift : shift + 128] for shift in range(12)])
    truth = torch.nn.functional.avg_pool2d(frames, 4)
    scan = em.simulate(truth, patterns, alpha, frames=True)
    assert compute_joint_gain(scan, truth, alpha=alpha) > -0.2


@pytest.mark.parametrize("side", [3, 10])
@pytest.mark.parametrize("z_score", [9, 40])
def test_flash_in_one_frame_is_retained(video, patterns, side, z_score):
    region = np.s_[6, 5 : 5 + side, 9 : 9 + side]
    flash = torch.zeros_like(video)
    flash[region] = z_score * (ALPHA * video.mean()).sqrt() / side
    background = em.simulate(video, patterns, ALPHA, frames=True)
    scan = em.Acquisition(background.counts + patterns.light(flash).numpy(), patterns, frames=True)

    def measure_flash(joint):
        images = [em.reconstruct(item, "linear", joint=joint).image for item in (scan, background)]
        return (images[0] - images[1])[region].mean() / flash.max().item()

    assert measure_flash(joint=True) > 0.9 * measure_flash(joint=False) > 0.25


def test_color_video_gains_over_separate_color_frames(video, photos, patterns):
    truth = 0.85 * video[:, None] + 0.15 * photos[3:6]
    scan = em.simulate(truth, patterns, 2, frames=True, rgb=True)
    joint = em.reconstruct(scan, "linear").image / 2
    separate = em.reconstruct(em.Acquisition(scan.counts, patterns, rgb=True), "linear").image / 2
    assert compute_cube_psnr(joint, truth) > compute_cube_psnr(separate, truth) + 0.7


def test_long_videos_in_a_batch_are_independent_and_local_in_time(video, patterns):
    frames = torch.cat([video, video.flip(0)] * 6)
    scan = em.simulate(torch.stack([frames.mT, frames], 1), patterns, ALPHA, frames=True)
    actual = em.reconstruct(scan, "linear").image[:, 1]
    for start, first_equal in ((0, 0), (120, 128), (160, 167)):
        part = em.Acquisition(scan.counts[start:, 1], patterns, frames=True)
        expected = em.reconstruct(part, "linear").image[first_equal - start :]
        assert compute_relative_error(actual[first_equal:], expected) < 1e-4


@pytest.mark.filterwarnings("ignore:.*saturated or missing reading", "ignore:1 of 14 images")
def test_missing_readings_and_dark_or_empty_frames_cost_little(video, patterns):
    complete = em.simulate(video, patterns, ALPHA, frames=True)
    counts = complete.counts.copy()
    counts[np.random.default_rng(0).random(counts.shape) < 0.02] = np.nan
    counts[:, 100] = np.nan
    counts[3] = np.nan
    counts[0] = 0
    actual = em.reconstruct(em.Acquisition(counts, patterns, frames=True), "fast").image / ALPHA
    assert np.isnan(actual).any((1, 2)).nonzero()[0].tolist() == [3]
    assert np.abs(actual[0]).max() < 1e-5
    expected_psnr = compute_cube_psnr(em.reconstruct(complete, "fast").image[4:] / ALPHA, video[4:])
    assert compute_cube_psnr(actual[4:], video[4:]) > expected_psnr - 0.5


@pytest.mark.parametrize(
    "patterns",
    [
        em.FourierPatterns(32, 128),
        em.MatrixPatterns(np.random.default_rng(0).integers(2, size=(200, 256)), (16, 16)),
    ],
    ids=["fourier", "matrix"],
)
def test_frames_gain_with_other_patterns(video, patterns):
    stride = 32 // patterns.shape[0]
    truth = video[:, ::stride, ::stride]
    assert compute_joint_gain(em.simulate(truth, patterns, ALPHA, frames=True), truth) > 0.7


@pytest.mark.parametrize("is_static", [True, False])
def test_noiseless_video_is_recovered(video, is_static):
    truth = video[[0] * 9] if is_static else video
    scan = em.simulate(truth, em.HadamardPatterns(32), math.inf, frames=True)
    assert compute_relative_error(em.reconstruct(scan, "fast").image, truth) < 2e-3
