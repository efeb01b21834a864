"""The quantities that the report shows for one image of a result."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from spyrit_deepem.acquisition.layouts import (
    SPLIT_LAYOUTS,
    convert_blocks_to_pairs,
    demodulate_readings,
)
from spyrit_deepem.acquisition.measurements import Measurements
from spyrit_deepem.acquisition.scan import Acquisition
from spyrit_deepem.calibration.diagnostics import Diagnostic
from spyrit_deepem.io.cube import Cube
from spyrit_deepem.networks.pseudo_inverse import solve_least_squares
from spyrit_deepem.operators.base import Operator
from spyrit_deepem.quantification.regions import RegionMeans
from spyrit_deepem.solvers.cache import get_operator_cache

FloatArray = NDArray[np.floating]


def select_report_image(cube: Cube, diagnostics: Sequence[Diagnostic]) -> int:
    """Return the flat index of the brightest image among those with the most diagnostics."""
    brightness = cube.planes.mean((1, 2))
    is_reconstructed = np.isfinite(brightness)
    diagnostic_counts = np.zeros(len(brightness))
    for diagnostic in diagnostics:
        diagnostic_counts[list(diagnostic.images)] += 1
    return int(np.lexsort([brightness, diagnostic_counts, is_reconstructed])[-1])


@dataclass(frozen=True)
class ReportData:
    """A result, and the details of the one image that its report shows.

    Attributes:
        cube: All images, with their settings.
        scan: The scan.
        operator: The patterns, on the grid of the images.
        diagnostics: The faults of all images.
        image_index: The index of the shown image in the flattened batch.
        measurements: Its measurements as the reconstruction used them, with a batch size of 1.
        residual: ``(M,)``: its residual, divided by the noise; NaN where that is undefined.
        region_means: The means of the requested regions, or None.
        region_units: Their unit.
    """

    cube: Cube
    scan: Acquisition
    operator: Operator
    diagnostics: Sequence[Diagnostic]
    image_index: int
    measurements: Measurements
    residual: FloatArray
    region_means: RegionMeans | None
    region_units: str

    @property
    def image_diagnostics(self) -> list[Diagnostic]:
        """The diagnostics that concern the shown image."""
        return [
            diagnostic
            for diagnostic in self.diagnostics
            if not diagnostic.images or self.image_index in diagnostic.images
        ]

    def get_readings(self) -> FloatArray:
        """Return the raw readings, with repeats end to end."""
        rows = slice(self.image_index, self.image_index + 1)
        return self.scan.get_count_rows(rows)[0].cpu().numpy()

    def _get_passes(self) -> Tensor:
        """Return the raw readings as ``(repeats, T)``, with the readings of a group adjacent."""
        passes = torch.from_numpy(self.get_readings()).unflatten(0, (len(self.scan.passes), -1))
        if self.scan.layout == "blocks":
            return convert_blocks_to_pairs(passes, self.scan.patterns)
        return passes

    def compute_group_sums(self) -> FloatArray | None:
        """Sum the readings of each pair, or of all phases; None if the layout has no groups."""
        if self.scan.layout not in SPLIT_LAYOUTS:
            return None
        return self._get_passes().reshape(-1, len(self.scan.patterns.demodulation)).sum(1).numpy()

    def _demodulate_raw_readings(self) -> Tensor:
        """Return the ``(1, M)`` measurements without any correction; NaN where missing."""
        values = self._get_passes()
        patterns = self.scan.patterns.line_patterns or self.scan.patterns
        if self.scan.layout in SPLIT_LAYOUTS:
            values = demodulate_readings(values, patterns)
        elif self.scan.layout == "single" and patterns.has_redundant_sums:
            # The complement of each pattern would have read the remainder of the flux.
            values = values.reshape(-1, patterns.count)
            flux = self.measurements.mean * patterns.pixel_count
            flux = flux if patterns.dc_index is None else values[:, patterns.dc_index, None]
            values = (2 * values - flux).reshape(len(self.scan.passes), -1)
        return values.nanmean(0, keepdim=True)

    def compute_plain_inverse(self) -> FloatArray:
        """Invert the uncorrected measurements by least squares."""
        values = self._demodulate_raw_readings()
        refinement = self.operator.pixel_count / self.scan.patterns.pixel_count
        raw = Measurements.from_values(values, torch.ones_like(values), self.operator)
        raw = replace(raw, mean=self.measurements.mean / refinement)
        return solve_least_squares(self.operator, raw)[0].numpy()

    def compute_corrections(self) -> FloatArray:
        """Return corrected minus raw measurements, in counts; NaN for an excluded measurement."""
        change = self.measurements.values - self._demodulate_raw_readings()
        return change.where(self.measurements.variance.isfinite(), torch.nan)[0].numpy()

    def compute_pattern_energies(self) -> tuple[FloatArray, FloatArray]:
        """Return the measured and the expected energy of each pattern, about the image mean.

        The expected energy is that of the built-in prior at the fitted amplitude, plus the noise.
        Both are NaN for missing measurements and for the constant pattern.
        """
        patterns = self.scan.patterns
        step = get_operator_cache(patterns).step
        measurements = step.fit_amplitude(self.measurements)
        measured_energy = step.compute_flat_residual(measurements).square()
        prior_variances = step.get_contrast_variances(measured_energy)
        expected_energy = measurements.prior_scale * prior_variances + measurements.variance
        is_shown = expected_energy.isfinite()
        if patterns.dc_index is not None:
            is_shown[:, patterns.dc_index] = False
        return (
            measured_energy.where(is_shown, torch.nan)[0].numpy(),
            expected_energy.where(is_shown, torch.nan)[0].numpy(),
        )
