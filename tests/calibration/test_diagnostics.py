from spyrit_deepem.calibration.diagnostics import Diagnostic, merge_diagnostics


def test_merged_diagnostics_keep_the_largest_size_and_all_indices():
    small = Diagnostic("outliers", "spikes", True, 2.0, (5,), (0,))
    large = Diagnostic("outliers", "spikes", True, -3.0, (1,), (0,)).offset_images(4)
    suspected = Diagnostic("outliers", "spikes", False, 1.0)
    expected = (Diagnostic("outliers", "spikes", True, -3.0, (1, 5), (0, 4)), suspected)
    assert merge_diagnostics([small, suspected, large]) == expected
