from faulty_scans import load_images, record_counts

import spyrit_deepem as em
from spyrit_deepem.calibration import pipeline
from spyrit_deepem.calibration.readings import CalibrationOptions, Readings
from spyrit_deepem.operators.matrix_free import MatrixFreeOperator
from spyrit_deepem.solvers.cache import OperatorCache


def test_matrix_free_variance_follows_the_light_and_not_the_noisy_counts():
    operator = MatrixFreeOperator(
        lambda images: images.flatten(1), lambda values: values.view(-1, 32, 32), (32, 32), 1024
    )
    light = 2 + 10 * load_images().flatten(1)
    counts = record_counts(light)
    readings = Readings(counts, "single", em.Detector().broadcast_to_rows((4,), counts))
    calibration = pipeline.calibrate(readings, OperatorCache(operator), CalibrationOptions())
    assert (calibration.measurements.variance - light).norm() < 0.6 * (counts - light).norm()
