"""The architecture of the shipped models: Deep EM for any size, operator and light level."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn
from typing_extensions import override

from spyrit_deepem.acquisition.measurements import Measurements
from spyrit_deepem.networks.binning import (
    DETAIL_LIMIT,
    BinnedGrid,
    build_binned_grids,
    select_grid_levels,
)
from spyrit_deepem.networks.conditioning import Conditioning, build_conditioning
from spyrit_deepem.networks.equalizer import Equalizer
from spyrit_deepem.networks.model import Model, Prediction
from spyrit_deepem.networks.normalizer import (
    CONDITION_COUNT,
    FIRST_INPUT_CHANNELS,
    LATER_INPUT_CHANNELS,
    InputNormalizer,
)
from spyrit_deepem.networks.stored_names import rename_state_dict_keys
from spyrit_deepem.networks.uncertainty import UncertaintyHead
from spyrit_deepem.networks.unet import ConditionedUNet
from spyrit_deepem.operators.hadamard import HadamardPatterns
from spyrit_deepem.solvers.cache import OperatorCache, get_operator_cache
from spyrit_deepem.solvers.em import run_em
from spyrit_deepem.solvers.steps import Update
from spyrit_deepem.utils.chunks import concatenate_records, map_records
from spyrit_deepem.utils.safetensors_files import JsonObject
from spyrit_deepem.utils.tensors import pad_to_powers_of_two

#: The constructor arguments of the shipped models.
FAST_CONFIG: JsonObject = {
    "widths": [24, 48, 64],
    "down": [1, 2, 3],
    "up": [1, 2],
    "equalized": True,
    "binned": True,
}
BEST_CONFIG: JsonObject = FAST_CONFIG | {
    "widths": [32, 64, 128],
    "down": [2, 3, 4],
    "up": [2, 3],
    "iterations": 3,
}
#: The initial variance of a denoised image's error, relative to the prior.
_INITIAL_PRIOR_SCALE = 0.05


class _EMRun:
    """The EM loop of a :class:`UniversalModel` on one batch, and the state that it carries.

    Attributes:
        first_update: The output of the first data step.
        conditioning: The scales of the batch.
    """

    def __init__(
        self, model: "UniversalModel", measurements: Measurements, cache: OperatorCache
    ) -> None:
        self._model = model
        self._step = cache.step
        self._features: Tensor | None = None
        self.first_update: Update = cache.step(measurements)
        self.conditioning: Conditioning = build_conditioning(measurements, cache)

    def _apply_step(
        self, iteration: int, measurements: Measurements, estimate: Tensor | None
    ) -> Update:
        if iteration == 0:
            return self.first_update
        prior_scale = self._model.log_prior_scale[iteration - 1].exp().to(measurements.values)
        amplitude = prior_scale * measurements.prior_scale
        return self._step(replace(measurements, amplitude=amplitude), estimate)

    def _denoise_update(
        self, normalizer: InputNormalizer, network: nn.Module, update: Update
    ) -> Tensor:
        like = self._model.log_prior_scale
        inputs = normalizer.build_inputs(update).to(like)
        correction, self._features = network(inputs, normalizer.condition.to(like), self._features)
        return normalizer.apply_correction(update.image, correction)

    def predict(self, uncertainty: bool) -> Prediction:
        """Run all iterations on this grid."""
        networks = self._model.networks
        linear_image = self.first_update.image
        normalizer = InputNormalizer(self.conditioning, self.first_update)
        steps = [partial(self._apply_step, iteration) for iteration in range(len(networks))]
        denoisers = [partial(self._denoise_update, normalizer, network) for network in networks]
        iterates = run_em(self.first_update.measurements, steps, denoisers)
        if not uncertainty:
            return Prediction(iterates, None, linear_image)
        return Prediction(iterates, self._estimate_std(normalizer, iterates[-1]), linear_image)

    def _estimate_std(self, normalizer: InputNormalizer, image: Tensor) -> Tensor:
        """Predict the error of ``image``. Gradients reach the uncertainty head only."""
        assert self._features is not None
        like = self._model.log_prior_scale
        with torch.no_grad():
            measurements = self.first_update.measurements
            amplitude = _INITIAL_PRIOR_SCALE * measurements.prior_scale
            update = self._step(replace(measurements, amplitude=amplitude), image.detach())
            evidence = normalizer.build_inputs(update).to(like)
        condition = normalizer.condition.detach().to(like)
        head = self._model.uncertainty_head
        relative_error = head(self._features.detach(), evidence, condition)
        field_of_view = self.conditioning.field_of_view
        relative_error = field_of_view.pad_images(relative_error.to(image)).reshape_as(image)
        std = head.limit_std(relative_error, normalizer.error_std, image.detach())
        return field_of_view.fill_outside(std, self.conditioning.contrast)

    def predict_on_grid(self, grid: BinnedGrid, uncertainty: bool) -> Prediction:
        """Run all iterations on a coarser grid, and add their changes to the linear image."""
        linear_image = self.first_update.image
        coarse_measurements = grid.bin_measurements(self.first_update.measurements)
        coarse_run = _EMRun(self._model, coarse_measurements, grid.cache)
        coarse_prediction = coarse_run.predict(uncertainty)
        iterates = []
        for coarse_image in coarse_prediction.iterates:
            change = grid.upsample_smoothly(coarse_image - coarse_run.first_update.image)
            iterates.append(linear_image + self.conditioning.project_correction(change))
        if coarse_prediction.std is None:
            return Prediction(iterates, None, linear_image)
        relative_error = grid.upsample_bilinearly(
            coarse_prediction.std / coarse_run.conditioning.error_std
        )
        return Prediction(iterates, self.conditioning.error_std * relative_error, linear_image)


class UniversalModel(Model):
    """Exact data steps that alternate with separate :class:`ConditionedUNet` denoisers.

    The model does not need α: every network input is relative to the image's own contrast.

    Args:
        widths: The number of channels of each network at 1/2, 1/4, ... of the resolution.
        down: The number of encoder blocks at each of those scales.
        up: The number of decoder blocks at each scale except the coarsest.
        iterations: K, the number of data steps and of networks.
        equalized: Whether an :class:`Equalizer` follows the last network.
        binned: Whether a large Hadamard scan without fine detail is denoised on a coarser grid.

    Attributes:
        log_prior_scale: For each later data step, the logarithm of its factor on the prior.
        uncertainty_head: Predicts each pixel's error from the last features and the residual.
    """

    kind = "universal"
    detail_limit: Tensor | None

    def __init__(
        self,
        widths: Sequence[int],
        down: Sequence[int],
        up: Sequence[int],
        iterations: int = 1,
        equalized: bool = False,
        binned: bool = False,
    ) -> None:
        super().__init__()
        self.config = {
            "widths": list(widths),
            "down": list(down),
            "up": list(up),
            "iterations": iterations,
            "equalized": equalized,
            "binned": binned,
        }
        self.networks = nn.ModuleList()
        for iteration in range(iterations):
            has_feature_input = iteration > 0
            channel_count = LATER_INPUT_CHANNELS if has_feature_input else FIRST_INPUT_CHANNELS
            network = ConditionedUNet(
                channel_count, CONDITION_COUNT, widths, down, up, has_feature_input
            )
            self.networks.append(network)
        self.uncertainty_head = UncertaintyHead(widths[0])
        initial_log_scales = torch.full((iterations - 1,), math.log(_INITIAL_PRIOR_SCALE))
        self.log_prior_scale = nn.Parameter(initial_log_scales)
        self.equalizer = Equalizer() if equalized else None
        self.register_buffer("detail_limit", torch.tensor(DETAIL_LIMIT) if binned else None)
        self.register_load_state_dict_pre_hook(UniversalModel.migrate_state)

    @override
    def migrate_state(self, state_dict: dict[str, Tensor], prefix: str = "", *_: object) -> None:
        rename_state_dict_keys(self, state_dict, prefix)
        self.uncertainty_head.complete_state(state_dict, f"{prefix}uncertainty_head.")

    def _predict_group(
        self,
        measurements: Measurements,
        cache: OperatorCache,
        grid: BinnedGrid | None,
        uncertainty: bool,
    ) -> Prediction:
        run = _EMRun(self, measurements, cache)
        if grid is None:
            prediction = run.predict(uncertainty)
        else:
            prediction = run.predict_on_grid(grid, uncertainty)
        if self.equalizer is None:
            return prediction
        image = self.equalizer(run.conditioning, run.first_update, prediction.image)
        return replace(prediction, iterates=[*prediction.iterates[:-1], image])

    @override
    def predict(
        self, measurements: Measurements, cache: OperatorCache, *, uncertainty: bool = False
    ) -> Prediction:
        measurements = cache.step.fit_amplitude(measurements)
        grids = cache.get_or_build(build_binned_grids)
        if self.detail_limit is None or not grids:
            return self._predict_group(measurements, cache, None, uncertainty)
        levels = select_grid_levels(measurements, cache, grids, self.detail_limit)
        rows = torch.arange(len(levels), device=levels.device)
        if torch.compiler.is_exporting():
            # A graph cannot split its batch by value, so it runs every scan on every grid.
            groups = [rows] * (1 + len(grids))
            order = levels * len(rows) + rows
        else:
            groups = [rows[levels == level] for level in range(1 + len(grids))]
            order = torch.cat(groups).argsort()
        parts = [
            self._predict_group(measurements[group], cache, grid, uncertainty)
            for grid, group in zip([None, *grids], groups, strict=True)
            if len(group)
        ]
        return map_records(lambda images: images[order], concatenate_records(parts))

    @override
    def uses_batch_statistics(self) -> bool:
        return False

    def denoise_images(self, images: Tensor, std: Tensor) -> Tensor:
        """Remove white Gaussian noise.

        A noisy image is equivalent to a full Hadamard scan, so this runs the model itself, on the
        image padded by reflection to powers of two.

        Args:
            images: Noisy images of shape ``(B, ..., h, w)``.
            std: The standard deviation of the noise, of shape ``(B,)`` or ``(1,)``.

        Returns:
            The denoised images, of the same shape.
        """
        height, width = images.shape[-2:]
        planes = pad_to_powers_of_two(images.reshape(-1, height, width))
        patterns = HadamardPatterns(planes.shape[1:], order="raster")
        cache = get_operator_cache(patterns)
        plane_variance = std.square().repeat_interleave(len(planes) // len(std))
        variance = patterns.pixel_count * plane_variance[:, None]
        measurements = Measurements.from_values(patterns.measure(planes), variance, patterns)
        # Plug-and-play methods overstate the noise; subtracting all of it would flatten the image.
        values = measurements.values.detach()
        noise_variance = measurements.variance.detach()
        bands = cache.step.get_bands(values)
        noise_energy = bands.sizes.cast_like(values) * noise_variance
        energy = bands.sum_groups(values.square()).maximum(noise_energy)
        measurements = replace(measurements, amplitude=bands.fit(energy, noise_variance))
        denoised_planes = self(measurements, cache)
        return denoised_planes[:, :height, :width].reshape(images.shape)
