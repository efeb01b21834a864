import numpy as np
import pytest

import spyrit_deepem as em


@pytest.fixture(scope="module")
def scenes():
    return em.samples.photographs(16, 32, "train").numpy()


@pytest.mark.parametrize("alpha", [3, 300])
@pytest.mark.parametrize("pattern_class", [em.HadamardPatterns, em.FourierPatterns])
def test_plan_predicts_the_errors_of_scans_with_its_duration(scenes, pattern_class, alpha):
    plan = em.plan_scan(em.simulate(scenes, pattern_class(32, 64), alpha), time_ratio=4)
    errors = {}
    for count in plan.counts[4:].tolist():
        exposure = 4 * 64 / count
        scan = em.simulate(scenes, pattern_class(32, count), alpha * exposure, seed=1)
        image = em.reconstruct(scan, "linear").image / exposure
        errors[count] = np.sqrt(np.mean((image - alpha * scenes) ** 2))
    assert np.allclose(plan.expected_errors[4:], list(errors.values()), rtol=0.3)
    assert errors[plan.count] < 1.04 * min(errors.values())


def test_declared_read_noise_is_the_same_at_every_exposure(scenes):
    detector = em.Detector(read_std=2000)
    pilot_scan = em.simulate(scenes, em.HadamardPatterns(32, 256), 100, detector=detector)
    pilot_scan.detector = detector
    scan = em.simulate(scenes, em.HadamardPatterns(32), 100 * 25, detector=detector)
    error = np.sqrt(np.mean((em.reconstruct(scan, "linear").image / 25 - 100 * scenes) ** 2))
    assert em.plan_scan(pilot_scan, 100).expected_errors[-1] == pytest.approx(error, rel=0.3)


def test_joint_channels_support_more_patterns_than_one_channel(scenes):
    cube = np.repeat(scenes[:1], 64, 0)
    patterns = em.HadamardPatterns(32, 256)
    cube_plan = em.plan_scan(em.simulate(cube, patterns, 2, wavelengths=np.arange(64)))
    assert cube_plan.count >= 4 * em.plan_scan(em.simulate(cube, patterns, 2)).count


def test_invalid_arguments_raise():
    scan = em.simulate(np.ones((2, 2)), em.MatrixPatterns(np.eye(4), (2, 2)))
    with pytest.raises(ValueError, match="positive and finite, got 0"):
        em.plan_scan(scan, 0)
    with pytest.raises(ValueError, match="Hadamard or Fourier patterns, got MatrixPatterns"):
        em.plan_scan(scan)
