from dataclasses import replace

import pytest
import torch
from faulty_scans import (
    MAX_ERROR_RATIO,
    SPECTROMETER,
    Rig,
    compute_harm_ratio,
    compute_light,
    compute_psnr,
    delete_readings,
    get_diagnostics,
    get_rig,
    insert_readings,
    load_camera,
    reconstruct_counts,
    record_counts,
    run_calibration,
    swap_halves,
)

import spyrit_deepem as em

SHIFTS = {"lost_readings": delete_readings, "extra_readings": insert_readings}


@pytest.mark.parametrize("name", ["pairs", "fourier4", "repeats", "cube"])
@pytest.mark.parametrize(
    ("kind", "index"), [("lost_readings", 11), ("lost_readings", 301), ("extra_readings", 301)]
)
def test_shifted_reading_is_repaired_and_located(name, kind, index):
    rig = get_rig(name)
    rig = Rig(rig.patterns, 100 * rig.scene, rig.layout, rig.repeat_count, rig.is_cube)
    calibration = rig.calibrate_counts(SHIFTS[kind](rig.record_counts(), index, 1))
    diagnostic = get_diagnostics(calibration)[kind]
    assert diagnostic.size == 1
    assert diagnostic.indices == pytest.approx((index,), abs=rig.group_size)
    assert rig.compute_error_ratio(calibration) < MAX_ERROR_RATIO


@pytest.mark.parametrize(
    "name",
    ["pairs", "fourier3", "differences", "single", "stack", "repeats", "cube", "cube_single"],
)
@pytest.mark.parametrize(("kind", "group_index"), [("lost_readings", 10), ("extra_readings", 0)])
def test_shifted_group_is_repaired_and_located(name, kind, group_index):
    rig = get_rig(name)
    counts = SHIFTS[kind](rig.record_counts(), group_index * rig.group_size, rig.group_size)
    calibration = rig.calibrate_counts(counts)
    size = 1 if name == "differences" else rig.group_size
    assert get_diagnostics(calibration).keys() == {kind}
    diagnostic = calibration.diagnostics[0]
    assert (diagnostic.size, diagnostic.indices) == (size, (group_index * size,))
    assert rig.compute_error_ratio(calibration) < MAX_ERROR_RATIO


@pytest.mark.parametrize(
    ("kind", "index"), [("extra_readings", 0), ("lost_readings", 0), ("lost_readings", 40)]
)
def test_shifted_pair_in_sylvester_order_gives_the_image(kind, index):
    patterns = em.HadamardPatterns(32, order="sylvester")
    scene = 1000 * load_camera()
    counts = record_counts(patterns.light(scene[None]))
    result = reconstruct_counts(SHIFTS[kind](counts, index, 2)[0], patterns)
    # Consecutive values are equally weak in this order, so the index is uncertain among them.
    assert get_diagnostics(result)[kind].indices == pytest.approx((index,), abs=8 * bool(index))
    assert compute_psnr(result.image, scene) > 26


@pytest.mark.parametrize("name", ["pairs", "differences", "repeats", "cube", "cube_differences"])
def test_alternating_polarity_is_undone(name):
    rig = get_rig(name)
    calibration = rig.calibrate_counts(swap_halves(rig.record_counts(), stride=2))
    assert get_diagnostics(calibration).keys() == {"alternating_polarity"}
    assert rig.compute_error_ratio(calibration) < MAX_ERROR_RATIO


@pytest.mark.parametrize(
    "name",
    [
        "blocks",
        "fourier4",
        "differences",
        "single",
        "stack",
        "lines",
        "cube_single",
        "cube_differences",
    ],
)
def test_inverted_polarity_is_undone(name):
    rig = get_rig(name)
    calibration = rig.calibrate_counts(-rig.record_counts())
    assert get_diagnostics(calibration).keys() == {"inverted_polarity"}
    assert calibration.measurements.mean[:, 0] == pytest.approx(rig.scene.mean((1, 2)), rel=0.05)
    assert rig.compute_error_ratio(calibration) < MAX_ERROR_RATIO


@pytest.mark.parametrize("name", ["single", "stack", "cube_single"])
def test_complemented_masks_give_the_image(name):
    rig = get_rig(name)
    # The complement of a scene below twice its mean is non-negative too, and so is ambiguous.
    rig = replace(rig, scene=rig.scene**2 / rig.scene.amax((1, 2), keepdim=True))
    flux = rig.scene.sum((1, 2))[:, None]
    calibration = rig.calibrate_counts(rig.record_counts((flux - rig.light).clamp_min(0)))
    assert get_diagnostics(calibration).keys() == {"inverted_polarity"}
    assert calibration.measurements.mean[:, 0] == pytest.approx(rig.scene.mean((1, 2)), rel=0.05)
    assert rig.compute_error_ratio(calibration) < 1.25


@pytest.mark.parametrize(
    ("kind", "transform"), [("inverted_polarity", torch.neg), ("swapped_halves", swap_halves)]
)
def test_reversed_scans_give_the_measurements_of_the_original(kind, transform):
    counts = record_counts(compute_light(image_count=1), SPECTROMETER)
    calibration = run_calibration(transform(counts))
    assert get_diagnostics(calibration).keys() == {kind}
    expected = run_calibration(counts).measurements
    assert torch.allclose(calibration.measurements.values, expected.values, rtol=1e-4)


@pytest.mark.parametrize("kind", SHIFTS)
def test_shifted_reading_in_blocks_is_not_made_worse(kind):
    rig = get_rig("blocks")
    assert compute_harm_ratio(rig, SHIFTS[kind](rig.record_counts(), 301, 1)) < 1.05


@pytest.mark.parametrize(
    ("name", "kind", "group_index", "group_count"),
    [
        ("single", "lost_readings", 10, 2),
        ("single", "extra_readings", 0, 3),
        ("pairs", "extra_readings", 0, 3),
    ],
)
def test_shift_of_several_groups_is_repaired(name, kind, group_index, group_count):
    rig = get_rig(name)
    index, count = group_index * rig.group_size, group_count * rig.group_size
    calibration = rig.calibrate_counts(SHIFTS[kind](rig.record_counts(), index, count))
    assert get_diagnostics(calibration)[kind].indices == (index,)
    assert rig.compute_error_ratio(calibration) < MAX_ERROR_RATIO
