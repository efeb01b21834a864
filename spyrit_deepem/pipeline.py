"""The data path that every interface shares: calibration, spectral subspace, model."""

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Protocol

import torch
from torch import Tensor

from spyrit_deepem.acquisition.measurements import Measurements
from spyrit_deepem.calibration.diagnostics import Diagnostic, merge_diagnostics
from spyrit_deepem.calibration.pipeline import calibrate
from spyrit_deepem.calibration.readings import CalibrationOptions, Readings
from spyrit_deepem.networks.model import Model
from spyrit_deepem.solvers.cache import OperatorCache
from spyrit_deepem.solvers.sparse_component import separate_sparse_component
from spyrit_deepem.spectral.subspace import fit_subspace
from spyrit_deepem.utils.chunks import get_chunk_size, map_chunks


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
        uncertainty: Whether to estimate the error of each pixel.
        keep_iterates: Whether to return the images of every iteration.
        output_cache: The operator on a finer grid, to reconstruct there.
        output_device: Where to collect the images; by default, where they are computed.
    """

    calibration: CalibrationOptions = field(default_factory=CalibrationOptions)
    channel_count: int = 1
    joint: bool = False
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
    """

    iterates: list[Tensor]
    std: Tensor | None
    noise_variance: Tensor
    drift: Tensor
    missing_count: Tensor
    diagnostics: tuple[Diagnostic, ...]
    rank: int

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


class _PipelineRun:
    """One call of :func:`run_pipeline`. Its *maps* are the iterates, followed by any ``std``."""

    def __init__(
        self, source: ReadingSource, cache: OperatorCache, model: Model, options: PipelineOptions
    ) -> None:
        self._source = source
        self._scan_cache = cache
        self._cache = options.output_cache or cache
        self._model = model
        self._options = options
        self._like = source[:1].counts
        self._is_joint = options.joint and model.is_scale_invariant
        self._is_joint &= not cache.operator.requires_full_batch
        self.diagnostics: list[Diagnostic] = []
        self.rank = 0

    def _round_chunk_size(self, chunk_size: int) -> int:
        """Adapt a preferred chunk size to the rows that must be processed together."""
        row_count = len(self._source)
        if row_count <= chunk_size or self._cache.operator.requires_full_batch:
            return row_count
        if self._model.uses_batch_statistics():
            return row_count
        group_size = self._options.channel_count if self._model.runs_user_code else 1
        return group_size * max(1, chunk_size // group_size)

    def _get_model_chunk_size(self) -> int:
        return self._round_chunk_size(self._model.get_chunk_size(self._cache.operator, self._like))

    def get_calibration_chunk_size(self) -> int:
        """Return the number of rows per call of :meth:`process_chunk`."""
        if self._options.joint and not self._cache.operator.requires_full_batch:
            return self._options.channel_count
        # Calibration has a fixed cost per call and small rows, so it takes several model chunks.
        model_chunk_size = self._get_model_chunk_size()
        preferred_size = get_chunk_size(self._scan_cache.operator.count, self._like)
        return model_chunk_size * max(1, preferred_size // model_chunk_size)

    def _predict_chunk(self, measurements: Measurements) -> list[Tensor]:
        options = self._options
        sparse_component = None
        if self._model.is_scale_invariant:
            measurements, sparse_component = separate_sparse_component(measurements, self._cache)
        prediction = self._model.predict(measurements, self._cache, uncertainty=options.uncertainty)
        maps = prediction.iterates if options.keep_iterates else [prediction.image]
        if sparse_component is not None:
            maps = [images + sparse_component for images in maps]
        if prediction.std is not None:
            maps = [*maps, prediction.std]
        return [measurements.mask_empty_images(images) for images in maps]

    def _reconstruct_separately(self, measurements: Measurements) -> list[Tensor]:
        chunk_size = self._get_model_chunk_size()
        if len(measurements) <= chunk_size:
            return self._predict_chunk(measurements)
        return map_chunks(
            lambda rows: self._predict_chunk(measurements[rows]), len(measurements), chunk_size
        )

    def _reconstruct_jointly(self, measurements: Measurements) -> list[Tensor]:
        subspace = fit_subspace(measurements, self._cache)
        if subspace is None:
            return self._reconstruct_separately(measurements)
        self.rank = max(self.rank, len(subspace.components))
        component_maps = self._reconstruct_separately(subspace.components)
        image_count = len(component_maps) - self._options.uncertainty
        maps = [
            subspace.expand_images(images, measurements) for images in component_maps[:image_count]
        ]
        maps += [subspace.expand_std(std) for std in component_maps[image_count:]]
        separate_rows = subspace.is_separate.nonzero()[:, 0]
        if len(separate_rows):
            separate_maps = self._reconstruct_separately(measurements[separate_rows])
            for cube, images in zip(maps, separate_maps, strict=True):
                cube[separate_rows] = images
        return maps

    def process_chunk(self, rows: slice) -> list[Tensor]:
        """Return four statistics of each row, followed by the maps."""
        options = self._options
        calibration_options = replace(options.calibration, spectral=options.joint)
        calibration = calibrate(self._source[rows], self._scan_cache, calibration_options)
        self.diagnostics += [item.offset_images(rows.start) for item in calibration.diagnostics]
        refinement = self._cache.operator.pixel_count / self._scan_cache.operator.pixel_count
        measurements = calibration.measurements.rescale_to_finer_grid(refinement)
        if self._is_joint:
            maps = self._reconstruct_jointly(measurements)
        else:
            maps = self._reconstruct_separately(measurements)
        outputs = [
            measurements.is_empty,
            measurements.mean_variance[:, 0].detach(),
            calibration.drift,
            calibration.missing_count,
            *maps,
        ]
        if options.output_device is None:
            return outputs
        return [output.to(options.output_device) for output in outputs]


def _check_empty_images(is_empty: Tensor) -> None:
    """Raise if no image has a measurement, and warn if only some have none."""
    if not is_empty.any():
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


def run_pipeline(
    source: ReadingSource, cache: OperatorCache, model: Model, options: PipelineOptions
) -> PipelineOutput:
    """Calibrate and reconstruct a batch of scans, in cache-sized chunks.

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
    runs_user_code = model.runs_user_code or cache.operator.requires_full_batch
    enter_inference_mode = not (
        runs_user_code or torch.is_grad_enabled() or torch.is_inference_mode_enabled()
    )
    with torch.inference_mode() if enter_inference_mode else nullcontext():
        run = _PipelineRun(source, cache, model, options)
        outputs = map_chunks(run.process_chunk, len(source), run.get_calibration_chunk_size())
    is_empty, noise_variance, drift, missing_count, *maps = outputs
    _check_empty_images(is_empty)
    if enter_inference_mode:
        maps = [images.clone() for images in maps]
    std = maps.pop() if options.uncertainty else None
    diagnostics = merge_diagnostics(run.diagnostics)
    return PipelineOutput(maps, std, noise_variance, drift, missing_count, diagnostics, run.rank)
