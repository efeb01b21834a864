"""The optimisation step, and the moving average of the weights."""

import copy
from collections.abc import Iterable

import torch
from torch import Tensor, distributed, nn
from torch.optim import Optimizer
from torch.optim.swa_utils import get_ema_multi_avg_fn

from spyrit_deepem.networks.model import Model
from spyrit_deepem.networks.universal import UniversalModel
from spyrit_deepem.solvers.conjugate_gradients import ConvergenceError
from spyrit_deepem.solvers.learned_steps import LearnedDiagonalStep
from spyrit_deepem.training.batches import Batch
from spyrit_deepem.training.gradients import GradientAccumulator
from spyrit_deepem.training.losses import compute_loss
from spyrit_deepem.training.methods import Schedule
from spyrit_deepem.training.soap import Soap

#: Adam moves every entry by the learning rate, which is too much for a million small weights.
_COMPLETION_RATE_FACTOR = 0.01
#: Only the few large images reach the equalizer, so its gradient is sparse and noisy.
_EQUALIZER_RATE_FACTOR = 0.1
#: Adam's decay rates: those of SOAP, and the defaults that the papers use.
_BETAS_WITH_SOAP = (0.9, 0.98)
_PAPER_BETAS = (0.9, 0.999)
#: The weights are averaged over about this fraction of the steps so far.
_AVERAGING_FRACTION = 0.01
#: Only rare gradients of the uncertainty head exceed this. Clipping more would bias it downwards.
_MAX_HEAD_GRADIENT_NORM = 5


def _has_native_bfloat16(device: torch.device) -> bool:
    """Check for hardware support, because emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    # Older releases of torch have no public query.
    if device.type != "cpu" or not hasattr(torch.cpu, "get_capabilities"):
        return False
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def build_optimizers(model: Model, schedule: Schedule) -> list[Optimizer]:
    """Build Adam and, unless the schedule is a paper's, SOAP for the kernels and matrices.

    Args:
        model: The model whose parameters are optimised.
        schedule: The optimiser settings.

    Returns:
        The optimisers. Each parameter group has a ``rate_factor`` on the schedule's learning rate.
    """
    completions = [
        step.completion for step in model.modules() if isinstance(step, LearnedDiagonalStep)
    ]
    equalizer = []
    if isinstance(model, UniversalModel) and model.equalizer is not None:
        equalizer = list(model.equalizer.parameters())
    # Tensors are hashed by identity.
    slow_parameters = {*completions, *equalizer}
    adam_parameters = []
    soap_parameters = []
    for parameter in model.parameters():
        if parameter in slow_parameters or not parameter.requires_grad:
            continue
        if schedule.uses_soap and parameter.ndim > 1:
            soap_parameters.append(parameter)
        else:
            adam_parameters.append(parameter)
    adam = torch.optim.Adam(
        [
            {"params": adam_parameters, "rate_factor": 1},
            {"params": completions, "rate_factor": _COMPLETION_RATE_FACTOR},
            # Weight decay would erase the equalizer in a run without large images.
            {"params": equalizer, "rate_factor": _EQUALIZER_RATE_FACTOR, "weight_decay": 0},
        ],
        betas=_BETAS_WITH_SOAP if schedule.uses_soap else _PAPER_BETAS,
        weight_decay=schedule.weight_decay,
        decoupled_weight_decay=schedule.uses_soap,
        fused=True,
    )
    if not soap_parameters:
        return [adam]
    return [adam, Soap([{"params": soap_parameters, "rate_factor": 1}], schedule.weight_decay)]


class Trainer:
    """Optimises a model in place, and keeps a moving average of its weights.

    Args:
        model: The model, which is moved to ``device``.
        schedule: The optimiser settings.
        device: The device of the batches.
    """

    def __init__(self, model: Model, schedule: Schedule, device: torch.device) -> None:
        self._model = model.to(device).train()
        self._schedule = schedule
        self._device = device
        # A model of one iteration has an empty tensor of prior scales.
        self._parameters = {
            name: parameter
            for name, parameter in model.named_parameters()
            if parameter.numel() and parameter.requires_grad
        }
        if distributed.is_initialized():
            for parameter in self._parameters.values():
                distributed.broadcast(parameter.detach(), 0)
        self._averaged_model = copy.deepcopy(model).eval().requires_grad_(False)
        self._optimizers = build_optimizers(model, schedule)
        # The uncertainty head has its own loss, which must not affect the clipping of the rest.
        head = []
        if isinstance(model, UniversalModel):
            head = list(model.uncertainty_head.parameters())
        head_set = set(head)
        body = [parameter for parameter in self._parameters.values() if parameter not in head_set]
        groups = {"body": body, "head": head}
        self._accumulators = {
            name: GradientAccumulator(group) for name, group in groups.items() if group
        }
        self._batch_statistics = [
            buffer
            for layer in model.modules()
            if isinstance(layer, nn.BatchNorm2d)
            for buffer in layer.buffers()
        ]
        # The papers' networks are compared with SPyRiT's, which train in float32.
        self._uses_bfloat16 = isinstance(model, UniversalModel) and _has_native_bfloat16(device)

    def _accumulate_batch(self, batch: Batch) -> Tensor:
        """Add the gradient of one batch and return its loss. A failed batch changes nothing."""
        previous_statistics = [buffer.clone() for buffer in self._batch_statistics]
        for accumulator in self._accumulators.values():
            accumulator.clear_gradient()
        try:
            with torch.autocast(self._device.type, torch.bfloat16, enabled=self._uses_bfloat16):
                loss = compute_loss(self._model, batch)
            (loss.reconstruction + loss.uncertainty).backward()
        except ConvergenceError:
            value = torch.tensor(torch.nan, device=self._device)
        else:
            value = loss.reconstruction.detach()
            max_norms = {"body": loss.max_gradient_norm, "head": _MAX_HEAD_GRADIENT_NORM}
            for name, accumulator in self._accumulators.items():
                accumulator.accumulate_gradient(max_norms[name], batch.weight)
        is_finite = value.isfinite()
        for buffer, previous in zip(self._batch_statistics, previous_statistics, strict=True):
            buffer.copy_(buffer.where(is_finite, previous))
        return value

    def run_step(self, batches: Iterable[Batch], step_index: int, progress: float) -> Tensor:
        """Update the weights once.

        Args:
            batches: The batches whose gradients are summed.
            step_index: The number of steps before this one.
            progress: The fraction of the budget that has been used.

        Returns:
            The mean loss of the batches, which is the same in all processes.
        """
        losses = [self._accumulate_batch(batch) for batch in batches]
        loss = torch.stack(losses).mean()
        if distributed.is_initialized():
            distributed.all_reduce(loss)
            loss /= distributed.get_world_size()
        for accumulator in self._accumulators.values():
            accumulator.finish_step()
        learning_rate = self._schedule.learning_rate * self._schedule.get_rate_factor(progress)
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = learning_rate * group["rate_factor"]
            optimizer.step()
        averaging_window = 1 + _AVERAGING_FRACTION * step_index
        update_average = get_ema_multi_avg_fn(1 - 1 / averaging_window)
        averages = list(self._averaged_model.parameters())
        update_average(averages, list(self._model.parameters()), None)
        return loss

    @torch.no_grad()
    def get_averaged_model(self) -> Model:
        """Return the model with the averaged weights and the current batch statistics."""
        buffers = zip(self._averaged_model.buffers(), self._model.buffers(), strict=True)
        for target, source in buffers:
            target.copy_(source)
        return self._averaged_model

    def _get_optimizer_state(self, parameter: Tensor) -> dict[str, Tensor]:
        return next(
            optimizer.state[parameter]
            for optimizer in self._optimizers
            for group in optimizer.param_groups
            if any(parameter is member for member in group["params"])
        )

    def get_state(self) -> dict[str, Tensor]:
        """Return the current weights and the optimiser state, which resuming requires."""
        return {
            f"{name}/{key}": value
            for name, parameter in self._parameters.items()
            for key, value in {"value": parameter, **self._get_optimizer_state(parameter)}.items()
        }

    @torch.no_grad()
    def load_state(self, state: dict[str, Tensor]) -> None:
        """Restore the output of :meth:`get_state`."""
        for path, value in state.items():
            name, key = path.split("/")
            parameter = self._parameters[name]
            if key == "value":
                parameter.copy_(value)
            elif value.shape == parameter.shape:
                # The fused optimiser requires its moments in the parameter's memory format.
                self._get_optimizer_state(parameter)[key] = torch.empty_like(parameter).copy_(value)
            else:
                self._get_optimizer_state(parameter)[key] = value.to(parameter, copy=True)
