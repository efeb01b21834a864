"""The data path that every interface shares: calibration, spectral subspace, model."""

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from spyrit_deepem.acquisition.measurements import Measurements
from spyrit_deepem.calibration.diagnostics import Diagnostic, merge_diagnostics
from spyrit_deepem.calibration.pipeline import Calibration, calibrate
from spyrit_deepem.calibration.readings import CalibrationOptions, Readings
from spyrit_deepem.networks.model import Model, Prediction
from spyrit_deepem.solvers.cache import OperatorCache
from spyrit_deepem.solvers.sparse_component import separate_sparse_component
from spyrit_deepem.spectral.frames import (
    COMPONENT_COUNT,
    blend_windows,
    compute_joint_weights,
    fit_windows,
    list_windows,
)
from spyrit_deepem.spectral.subspace import Subspace, fit_subspace
from spyrit_deepem.utils.chunks import get_chunk_size, map_chunks, map_records

#: A temporal component without signal has no spectral subspace, so the model runs on each of its
#: channels. With more channels, that would take many times as long as the frames' own cubes.
_MAX_VIDEO_CHANNEL_COUNT = 16
#: The map from a batch of components to their frames is dense, so its cost grows as their square.
_MAX_WINDOW_BATCH_COMPONENTS = 256


class ReadingSource(Protocol):
    """A batch of scans that is converted in chunks. :class:`Readings` is the simplest one."""

    def __len__(self) -> int: ...

    def __getitem__(self, rows: slice, /) -> Readings: ...


@dataclass(frozen=True)
class PipelineOptions:
    """The choices of :func:`run_pipeline`.

    Attributes:
        calibration: The choices of calibration.
        channel_count: The number of consecutive rows that belong to one image or cube. They are
            always processed in the same chunk.
        joint: Whether those rows are spectral channels, to be reconstructed jointly.
        frame_count: The number of video frames, each an equal run of consecutive rows, whose
            neighbours are reconstructed jointly; 1 reconstructs all frames separately.
        uncertainty: Whether to estimate the error of each pixel.
        keep_iterates: Whether to return the images of every iteration.
        output_cache: The operator to reconstruct with, if it is not that of the scan: for example,
            the same patterns on a finer grid.
        output_device: Where to collect the images; by default, where they are computed.
    """

    calibration: CalibrationOptions = field(default_factory=CalibrationOptions)
    channel_count: int = 1
    joint: bool = False
    frame_count: int = 1
    uncertainty: bool = False
    keep_iterates: bool = False
    output_cache: OperatorCache | None = None
    output_device: torch.device | None = None


@dataclass(frozen=True)
class PipelineOutput:
    """The images of B scans, and what calibration found.

    Attributes:
        iterates: The images ``(B, *shape)`` of every iteration, or of the last one only.
        std: The expected error of each pixel, if it was requested.
        noise_variance: ``(B,)``: the mean noise variance of a measurement, in image units.
        drift: ``(B,)``: the relative range of the lamp drift that was corrected.
        missing_count: ``(B,)``: the number of saturated or missing pairs.
        diagnostics: The faults that were corrected or suspected.
        rank: The largest number of spectral components; 0 without joint reconstruction.
        calibration: The input of the reconstruction, with one row per image, on the grid of the
            scan and on the device of the readings.
    """

    iterates: list[Tensor]
    std: Tensor | None
    noise_variance: Tensor
    drift: Tensor
    missing_count: Tensor
    diagnostics: tuple[Diagnostic, ...]
    rank: int
    calibration: Calibration

    @property
    def image(self) -> Tensor:
        """The final images. An image without any usable measurement is NaN."""
        return self.iterates[-1]

    def convert_layout(
        self, convert_images: Callable[[Tensor], Tensor], batch_shape: tuple[int, ...]
    ) -> "PipelineOutput":
        """Convert the images to a host's layout, and reshape the statistics to ``batch_shape``."""
        return replace(
            self,
            iterates=[convert_images(images) for images in self.iterates],
            std=None if self.std is None else convert_images(self.std),
            noise_variance=self.noise_variance.reshape(batch_shape),
            drift=self.drift.reshape(batch_shape),
            missing_count=self.missing_count.reshape(batch_shape),
        )


def _select_rows(measurements: Measurements, rows: slice) -> Measurements:
    """Select rows, with pooled variances again if only other rows required one per pattern."""
    if rows.stop - rows.start == len(measurements):
        return measurements
    chunk = measurements[rows]
    if not chunk.is_pooled and torch.equal(chunk.variance.amin(1), chunk.variance.amax(1)):
        return replace(chunk, variance=chunk.variance[:, :1])
    return chunk


def _expand_prediction(
    components: Prediction, subspace: Subspace, measurements: Measurements
) -> Prediction:
    iterates = [subspace.expand_images(images, measurements) for images in components.iterates]
    return Prediction(iterates, map_records(subspace.expand_std, components.std))


class _Reconstructor:
    """One call of :func:`reconstruct_calibration`.

    Attributes:
        rank: The largest number of spectral components so far.
    """

    def __init__(self, cache: OperatorCache, model: Model, options: PipelineOptions) -> None:
        self._cache = cache
        self._model = model
        self._options = options
        is_separable = not cache.operator.requires_full_batch
        self._accepts_components = is_separable and model.is_scale_invariant
        self.rank = 0

    def _get_chunk_size(self, measurements: Measurements) -> int:
        """Adapt the model's chunk size to the rows that must be processed together."""
        chunk_size = self._model.get_chunk_size(self._cache.operator, measurements.values)
        if len(measurements) <= chunk_size or self._cache.operator.requires_full_batch:
            return len(measurements)
        if self._model.uses_batch_statistics():
            return len(measurements)
        group_size = self._options.channel_count if self._model.runs_user_code else 1
        return group_size * max(1, chunk_size // group_size)

    def _predict_chunk(self, measurements: Measurements) -> Prediction:
        options = self._options
        sparse_component = None
        if self._model.is_scale_invariant:
            measurements, sparse_component = separate_sparse_component(measurements, self._cache)
        prediction = self._model.predict(measurements, self._cache, uncertainty=options.uncertainty)
        iterates = prediction.iterates if options.keep_iterates else [prediction.image]
        if sparse_component is not None:
            iterates = [images + sparse_component for images in iterates]
        return map_records(measurements.mask_empty_images, Prediction(iterates, prediction.std))

    def _predict_separately(self, measurements: Measurements) -> Prediction:
        return map_chunks(
            lambda rows: self._predict_chunk(_select_rows(measurements, rows)),
            len(measurements),
            self._get_chunk_size(measurements),
        )

    def _predict_cube(self, measurements: Measurements) -> Prediction:
        subspace = fit_subspace(measurements, self._cache)
        if subspace is None:
            return self._predict_separately(measurements)
        self.rank = max(self.rank, len(subspace.components))
        components = self._predict_separately(subspace.components)
        cube = _expand_prediction(components, subspace, measurements)
        rows = subspace.separate_rows
        if rows is None:
            return cube
        channels = self._predict_separately(measurements[rows])
        return map_records(lambda target, rest: target.index_copy_(0, rows, rest), cube, channels)

    def predict(self, measurements: Measurements, device: torch.device | None) -> Prediction:
        """Reconstruct each image or cube alone, and collect the images on ``device``."""
        is_joint = self._options.joint and self._accepts_components
        predict_rows = self._predict_cube if is_joint else self._predict_chunk
        chunk_size = self._options.channel_count if is_joint else self._get_chunk_size(measurements)

        def predict_on_device(rows: slice) -> Prediction:
            prediction = predict_rows(_select_rows(measurements, rows))
            return map_records(lambda images: images.to(device).contiguous(), prediction)

        return map_chunks(predict_on_device, len(measurements), chunk_size)

    def refine_frames(self, measurements: Measurements, video: Prediction) -> None:
        """Blend the joint estimates of neighbouring frames into ``video``, a few at a time."""
        options = self._options
        if not self._accepts_components or options.channel_count > _MAX_VIDEO_CHANNEL_COUNT:
            return
        frame_rows = torch.arange(len(measurements), device=measurements.values.device)
        windows = list_windows(frame_rows.view(options.frame_count, -1, options.channel_count))
        row_count = min(self._get_chunk_size(measurements), _MAX_WINDOW_BATCH_COMPONENTS)
        batch_size = max(1, row_count // (COMPONENT_COUNT * options.channel_count))
        select_pixels = self._cache.operator.select_visible_pixels
        means = [select_pixels(images).mean(1) for images in video.iterates]
        for batch_rows in windows.split(batch_size):
            window_fit = fit_windows(measurements, batch_rows, self._cache)
            if window_fit is None:
                continue
            subspace, rows = window_fit
            components = self.predict(subspace.components, None)
            joint = _expand_prediction(components, subspace, measurements[rows.flatten()])
            images = joint.image.unflatten(0, rows.shape)
            weights = compute_joint_weights(images, measurements[rows], self._cache)
            map_records(partial(blend_windows, rows, weights), video, joint)
        # Both estimates have the measured flux, but a blend that varies over the image has not.
        for images, mean in zip(video.iterates, means, strict=True):
            images += (mean - select_pixels(images).mean(1))[:, None, None]


def _check_empty_images(is_empty: Tensor) -> None:
    """Raise if no image has a measurement, and warn if only some have none."""
    if torch.compiler.is_exporting() or not is_empty.any():
        return
    if is_empty.all():
        raise ValueError(
            f"none of the {len(is_empty)} images has a usable measurement: "
            "every pair of counts is saturated, NaN or infinite"
        )
    warnings.warn(
        f"{int(is_empty.sum())} of {len(is_empty)} images have no usable measurement and are "
        f"returned as NaN; the first has index {int(is_empty.nonzero()[0])}",
        stacklevel=4,
    )


def calibrate_batch(
    source: ReadingSource, cache: OperatorCache, options: PipelineOptions
) -> Calibration:
    """Calibrate a batch of scans in cache-sized chunks, or one cube at a time if they are joint.

    Args:
        source: The readings, with one row per image or channel.
        cache: The operator that produced them.
        options: The choices, of which ``calibration``, ``channel_count`` and ``joint`` apply.
    """
    calibration_options = replace(options.calibration, spectral=options.joint)
    chunk_size = len(source)
    if chunk_size > 1 and not cache.operator.requires_full_batch:
        preferred_size = get_chunk_size(cache.operator.count, source[:1].counts)
        chunk_size = options.channel_count if options.joint else preferred_size

    def calibrate_chunk(rows: slice) -> Calibration:
        chunk = calibrate(source[rows], cache, calibration_options)
        diagnostics = tuple(item.offset_images(rows.start) for item in chunk.diagnostics)
        return replace(chunk, diagnostics=diagnostics)

    calibration = map_chunks(calibrate_chunk, len(source), chunk_size)
    return replace(calibration, diagnostics=merge_diagnostics(calibration.diagnostics))


def reconstruct_calibration(
    calibration: Calibration, cache: OperatorCache, model: Model, options: PipelineOptions
) -> PipelineOutput:
    """Reconstruct the measurements of :func:`calibrate_batch`, or a transform of them.

    Args:
        calibration: Its ``measurements`` are reconstructed, and its other fields are reported.
        cache: The operator of the scan.
        model: The reconstruction model, on the device of the measurements.
        options: The choices, of which all but ``calibration`` apply.

    Raises:
        ValueError: If no image has a usable measurement.
    """
    output_cache = options.output_cache or cache
    refinement = output_cache.operator.pixel_count / cache.operator.pixel_count
    measurements = calibration.measurements.rescale_to_finer_grid(refinement)
    _check_empty_images(measurements.is_empty)
    reconstructor = _Reconstructor(output_cache, model, options)
    prediction = reconstructor.predict(measurements, options.output_device)
    if options.frame_count > 1:
        reconstructor.refine_frames(measurements, prediction)
    return PipelineOutput(
        iterates=prediction.iterates,
        std=prediction.std,
        noise_variance=measurements.mean_variance[:, 0].detach().to(options.output_device),
        drift=calibration.drift.to(options.output_device),
        missing_count=calibration.missing_count.to(options.output_device),
        diagnostics=calibration.diagnostics,
        rank=reconstructor.rank,
        calibration=calibration,
    )


def run_pipeline(
    source: ReadingSource, cache: OperatorCache, model: Model, options: PipelineOptions
) -> PipelineOutput:
    """Run :func:`calibrate_batch` and :func:`reconstruct_calibration`.

    Gradients reach the readings and the model's parameters, unless they are disabled.

    Args:
        source: The readings, with one row per image or channel.
        cache: The operator that produced them.
        model: The reconstruction model, on the device of the readings.
        options: The other choices.

    Raises:
        ValueError: If no image has a usable measurement.
    """
    # Inference mode saves a tenth of the time of one image. User code might keep tensors from it,
    # which could not be used in training afterwards.
    enter_inference_mode = not (
        model.runs_user_code
        or cache.operator.requires_full_batch
        or torch.compiler.is_exporting()
        or torch.is_grad_enabled()
        or torch.is_inference_mode_enabled()
    )
    with torch.inference_mode() if enter_inference_mode else nullcontext():
        calibration = calibrate_batch(source, cache, options)
        output = reconstruct_calibration(calibration, cache, model, options)
    if not enter_inference_mode:
        return output
    iterates = [images.clone() for images in output.iterates]
    return replace(output, iterates=iterates, std=map_records(torch.clone, output.std))
