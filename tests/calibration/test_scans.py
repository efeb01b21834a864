import pytest
import torch
from faulty_scans import (
    ALPHA,
    PATTERNS,
    delete_readings,
    get_diagnostics,
    get_rig,
    load_images,
    reconstruct_counts,
)

import spyrit_deepem as em


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("layout", ["pairs", "differences"])
def test_bad_images_do_not_change_the_others_of_a_batch(layout):
    counts = torch.as_tensor(em.simulate(load_images(8), PATTERNS, ALPHA, layout=layout).counts)
    expected = reconstruct_counts(counts[[0, 7]], PATTERNS, layout)
    counts[1] = torch.nan
    counts[2] = 0
    counts[3] = 1e20 * torch.randn(counts.shape[1])
    counts[4] = counts[4, torch.randperm(counts.shape[1])]
    counts[5:6] = delete_readings(counts[5:6], 41, 1)
    counts[6, 5:] = torch.inf
    result = reconstruct_counts(counts, PATTERNS, layout)
    assert result.image[[0, 7]] == pytest.approx(expected.image, abs=1e-3 * ALPHA)
    assert {image for item in result.diagnostics for image in item.images} <= set(range(1, 7))


def test_mostly_saturated_channel_is_flagged_and_has_a_variance_that_covers_its_error():
    rig = get_rig("cube")
    counts = rig.record_counts()
    counts[counts > counts[-1].quantile(0.3)] = torch.nan
    calibration = rig.calibrate_counts(counts)
    diagnostic = get_diagnostics(calibration)["mostly_saturated"]
    assert (diagnostic.images, diagnostic.corrected) == ((7,), False)
    assert diagnostic.size == pytest.approx(0.7, abs=0.01)
    variance = calibration.measurements.variance
    assert variance[7].min() > 10 * variance[6].median()
    error = calibration.measurements.values - rig.patterns.measure(rig.scene)
    assert (error.square() / variance)[7].max() < 25
