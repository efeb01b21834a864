"""The conversion of deepinv's measurements and physics to readings and an operator."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from deepinv.physics import (
    MRI,
    Inpainting,
    LinearPhysics,
    Physics,
    SinglePixelCamera,
    StackedPhysics,
)
from deepinv.utils import TensorList
from torch import Tensor

from spyrit_deepem.calibration.diagnostics import Diagnostic
from spyrit_deepem.calibration.pipeline import Calibration, calibrate
from spyrit_deepem.calibration.readings import CalibrationOptions, Readings
from spyrit_deepem.deepinv.matrix_free import build_physics_operator
from spyrit_deepem.deepinv.noise import NoiseLevels
from spyrit_deepem.deepinv.physics import SplitHadamardCamera
from spyrit_deepem.deepinv.stock_camera import convert_stock_mask
from spyrit_deepem.operators.matrix_free import MatrixFreeOperator
from spyrit_deepem.solvers.cache import OperatorCache, get_operator_cache
from spyrit_deepem.utils.reporting import warn_about_faults
from spyrit_deepem.utils.tensors import to_floating_tensor

#: The noise variance of a noiseless part of a stack, relative to its mean squared measurement. The
#: solver has the same floor, and a larger weight would make it discount the other parts.
_MIN_RELATIVE_VARIANCE = 1e-5
#: Keeps the weight of a black, noiseless part finite.
_MIN_VARIANCE = 1e-12
_STALE_GAIN_ADVICE = (
    "\ny contradicts physics.noise_model, so the noise was estimated from y. Update a per-sample "
    "gain for each batch; see load_physics_generator_params of HDF5Dataset"
)


@dataclass(frozen=True)
class Problem:
    """A batch in the terms of the pipeline; also the ``ImageLayout`` of deepinv's denoisers.

    Attributes:
        readings: One row per channel for a Hadamard camera, and one per image otherwise.
        cache: The operator of one row.
        shape: The shape of the batch of images, usually ``(B, C, H, W)``.
        is_masked: Whether the physics masks readings, so that missing ones are no fault.
        part_diagnostics: The faults of the parts of a stack, which are calibrated separately.
    """

    readings: Readings
    cache: OperatorCache
    shape: tuple[int, ...]
    is_masked: bool = False
    part_diagnostics: tuple[Diagnostic, ...] = ()

    @property
    def rows_per_image(self) -> int:
        """The number of consecutive rows that belong to one image."""
        return len(self.readings) // self.shape[0]

    def to_denoiser_layout(self, images: Tensor) -> Tensor:
        """Convert ``(rows, *operator.shape)`` to ``(B, C, H, W)``."""
        return images.reshape(-1, *self.shape[1:])

    def from_denoiser_layout(self, images: Tensor) -> Tensor:
        """Convert ``(B, C, H, W)`` to ``(rows, *operator.shape)``."""
        return images.reshape(-1, *self.cache.operator.shape)

    def calibrate_readings(self, corrections: bool) -> Calibration:
        """Convert the readings to measurements."""
        return calibrate(self.readings, self.cache, CalibrationOptions(corrections=corrections))

    def report_faults(self, adapter: object, diagnostics: Iterable[Diagnostic]) -> None:
        """Warn about the faults of these readings that ``adapter`` has not yet reported."""
        expected_kind = "missing_readings" if self.is_masked else None
        faults = [fault for fault in diagnostics if fault.kind != expected_kind]
        has_stale_gain = any(fault.kind == "noise_mismatch" for fault in faults)
        warn_about_faults(adapter, faults, _STALE_GAIN_ADVICE if has_stale_gain else "")


def _infer_missing_means(problem: Problem) -> Problem:
    """Complete the constant coefficient, which is the first reading, where it is missing.

    No other Walsh function depends on the mean, so it is chosen to center the linear image in
    deepinv's range of [0, 1].
    """
    readings, step = problem.readings, problem.cache.step
    is_missing = readings.counts[:, :1].isnan() & readings.counts.isfinite().any(1, keepdim=True)
    if torch.compiler.is_exporting() or not is_missing.any():
        return problem
    with torch.no_grad():
        measurements = problem.calibrate_readings(corrections=False).measurements
        pixels = step(step.fit_amplitude(measurements)).image.flatten(1)
        minimum, maximum = (pixels - pixels.mean(1, keepdim=True)).aminmax(dim=1, keepdim=True)
    mean = (1 - minimum - maximum) / 2
    counts = readings.counts.clone()
    counts[:, :1] = torch.where(is_missing, mean * pixels.shape[1] ** 0.5, readings.counts[:, :1])
    return replace(problem, readings=replace(readings, counts=counts))


def _build_camera_problem(y: Tensor, camera: Physics, levels: NoiseLevels) -> Problem | None:
    """Convert the scans of a Hadamard camera, with NaN where masked; None for any other physics."""
    # A subclass that overrides A may measure anything.
    measure = type(camera).A
    if measure is SplitHadamardCamera.A:
        shape = (*y.shape[:2], *camera.patterns.shape)
        return Problem(camera.build_readings(y, levels), get_operator_cache(camera.patterns), shape)
    is_stock = isinstance(camera, SinglePixelCamera) and measure is SinglePixelCamera.A
    subset = convert_stock_mask(camera) if is_stock and not levels.counts_photons else None
    if subset is None:
        return None
    patterns, indices = subset
    if y.shape[2:] != patterns.shape:
        height, width = patterns.shape
        raise ValueError(f"y has shape {tuple(y.shape)}; expected (B, C, {height}, {width})")
    values = y.masked_fill(camera.mask == 0, torch.nan).flatten(2)[..., indices].flatten(0, 1)
    # The stock camera is orthonormal, whereas the patterns are ±1.
    unit = values.new_full((len(values), 1), patterns.pixel_count**-0.5)
    detector = levels.build_detector(y.shape[1], values)
    readings = Readings(
        values, "differences", detector, unit=unit, is_normalized=True, is_nonnegative=False
    )
    return _infer_missing_means(Problem(readings, get_operator_cache(patterns), tuple(y.shape)))


def _is_binary_mask(stage: Physics) -> bool:
    is_constant = isinstance(stage, Inpainting) and not stage.mask.requires_grad
    return is_constant and bool((stage.mask == (stage.mask != 0)).all())


def _build_matrix_free_problem(y: Tensor, physics: LinearPhysics, levels: NoiseLevels) -> Problem:
    operator = build_physics_operator(physics, y)
    if isinstance(physics, Inpainting | MRI) and physics.mask is not None:
        # These classes apply their mask in A, and once more after the noise.
        is_masked = physics.mask == 0
        weights = physics.mask.masked_fill(is_masked, 1).to(y)
        y = (y / weights).masked_fill(is_masked, torch.nan)
    values = levels.convert_to_image_units(y).flatten(1)
    detector = levels.build_detector(1, values)
    readings = Readings(values, "single", detector, is_nonnegative=levels.counts_photons)
    return Problem(readings, OperatorCache(operator), (len(y), *operator.shape))


def _stack_problems(parts: Sequence[Problem], corrections: bool) -> Problem:
    """Calibrate each part, and concatenate its measurements divided by their standard deviation."""
    shape = parts[0].shape
    calibrations = [part.calibrate_readings(corrections) for part in parts]
    values, weights = [], []
    for calibration in calibrations:
        measurements = calibration.measurements
        floor = _MIN_RELATIVE_VARIANCE * measurements.values.square().mean(1, keepdim=True)
        variance = measurements.variance.maximum(floor + _MIN_VARIANCE).detach()
        weights.append(variance.rsqrt())
        values.append((weights[-1] * measurements.values).reshape(shape[0], -1))

    def measure(images: Tensor) -> Tensor:
        blocks = [
            weight * part.cache.operator.measure(part.from_denoiser_layout(images.expand(shape)))
            for part, weight in zip(parts, weights, strict=True)
        ]
        return torch.cat([block.reshape(shape[0], -1) for block in blocks], 1)

    def apply_adjoint(rows: Tensor) -> Tensor:
        blocks = rows.split([block.shape[1] for block in values], 1)
        images = [
            part.cache.operator.adjoint(weight * block.reshape(len(weight), -1)).reshape(shape)
            for part, weight, block in zip(parts, weights, blocks, strict=True)
        ]
        return torch.stack(images).sum(0)

    rows = torch.cat(values, 1)
    operator = MatrixFreeOperator(measure, apply_adjoint, shape[1:], rows.shape[1])
    readings = Readings(rows, "differences", variance=rows.new_ones(len(rows), 1))
    diagnostics = tuple(fault for calibration in calibrations for fault in calibration.diagnostics)
    return Problem(readings, OperatorCache(operator), shape, part_diagnostics=diagnostics)


def build_problem(y: Tensor | TensorList, physics: Physics, corrections: bool = True) -> Problem:
    """Convert a batch. Hadamard cameras get the fast solver, and other physics a matrix-free one.

    Args:
        y: The measurements of B images.
        physics: The physics that produced them, with its noise model.
        corrections: Whether to correct the faults of the parts of a stack.

    Returns:
        The readings, their operator and the shape of the images.

    Raises:
        TypeError: If ``y`` is not a tensor, ``physics`` is not linear, or its noise model is not
            supported.
        ValueError: If the shape of ``y`` or of a noise parameter does not match.
    """
    if not isinstance(physics, LinearPhysics):
        raise TypeError(f"physics must be a LinearPhysics, got {type(physics).__name__}")
    if isinstance(physics, StackedPhysics):
        if isinstance(y, Tensor) or len(y) != len(physics):
            raise TypeError(
                f"y must be a TensorList with one tensor for each of {len(physics)} parts"
            )
        parts = [build_problem(y[index], physics[index]) for index in range(len(physics))]
        return _stack_problems(parts, corrections)
    if not isinstance(y, Tensor):
        raise TypeError(f"y must be a tensor, got {type(y).__name__}")
    y = to_floating_tensor(y, torch.float32)
    levels = NoiseLevels.from_noise_model(physics.noise_model, len(y))
    # A splitting loss composes the camera with masks.
    camera, *later_stages = getattr(physics, "physics_list", [physics])
    if not all(_is_binary_mask(stage) for stage in later_stages):
        return _build_matrix_free_problem(y, physics, levels)
    counts = y
    for stage in later_stages:
        counts = counts.masked_fill(stage.mask == 0, torch.nan)
    problem = _build_camera_problem(counts, camera, levels)
    problem = problem or _build_matrix_free_problem(y, physics, levels)
    return replace(problem, is_masked=bool(later_stages) or isinstance(camera, Inpainting | MRI))
