"""Resumable training of SPyRiT's ``DCNet`` with ``Unet``, the learned peer of the benchmarks."""

import time
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from spyrit.core import nnet, recon
from torch import Tensor, nn
from tqdm import tqdm
from typing_extensions import override

from spyrit_deepem.acquisition.measurements import Measurements
from spyrit_deepem.networks.model import Model, Prediction
from spyrit_deepem.solvers.cache import OperatorCache
from spyrit_deepem.training import Settings
from spyrit_deepem.training.random_source import RandomSource
from spyrit_deepem.training.tasks import FixedTask
from spyrit_deepem.training.trainer import Trainer
from spyrit_deepem.utils.safetensors_files import (
    JsonObject,
    read_tensor_file,
    select_tensors,
    write_tensor_file,
)

#: The most training time that an interruption can lose, in seconds.
_CHECKPOINT_INTERVAL = 60
_CHECKPOINT_KIND = "spyrit-unet"
_MODEL_PREFIX = "model/"
_TRAINER_PREFIX = "trainer/"
#: The fraction of the budget after which the batch statistics are frozen. ``Unet`` has no residual
#: connection, so the statistics of a small batch would add noise to the brightness of its output.
_FREEZING_PROGRESS = 0.3


@dataclass
class TrainingRecord:
    """The progress of a run, and the settings and data that identify it."""

    identity: JsonObject
    steps: int = 0
    seconds: float = 0.0
    finished: bool = False


class _DCNetModel(Model):
    """Presents a ``DCNet`` to the trainer of the other networks. Only its denoiser is trained."""

    def __init__(self, network: recon.DCNet) -> None:
        super().__init__()
        self.denoiser = network.denoi.to(memory_format=torch.channels_last)
        self._alpha = network.prep.alpha
        # A function is not copied with the averaged model, as the network's N×N matrices would be.
        self._apply_data_step = lambda counts: network.reconstruct_pinv(counts)

    @override
    def predict(
        self, measurements: Measurements, cache: OperatorCache, *, uncertainty: bool = False
    ) -> Prediction:
        flux = measurements.mean * cache.operator.pixel_count
        pairs = torch.stack([flux + measurements.values, flux - measurements.values], -1)
        counts = self._alpha / 2 * pairs.flatten(1)
        images = self.denoiser(self._apply_data_step(counts[:, None]))
        return Prediction([images[:, 0]])


def build_unet() -> nn.Module:
    """Build SPyRiT's ``Unet`` with reproducible initial weights."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        return nnet.Unet()


def load_checkpoint(path: Path, denoiser: nn.Module) -> tuple[TrainingRecord, dict[str, Tensor]]:
    """Restore a run of :func:`train_dcnet`.

    Args:
        path: The checkpoint.
        denoiser: The network that receives the averaged weights.

    Returns:
        The record of the run, and the state of its trainer.

    Raises:
        ValueError: If ``path`` is not such a checkpoint.
    """
    metadata, tensors = read_tensor_file(path, "checkpoint")
    if metadata.get("kind") != _CHECKPOINT_KIND:
        raise ValueError(f"{path} has kind {metadata.get('kind')!r}; expected {_CHECKPOINT_KIND!r}")
    denoiser.load_state_dict(select_tensors(tensors, _MODEL_PREFIX))
    return TrainingRecord(**metadata["record"]), select_tensors(tensors, _TRAINER_PREFIX)


def _save_checkpoint(path: Path, trainer: Trainer, record: TrainingRecord) -> None:
    weights = trainer.get_averaged_model().get_submodule("denoiser").state_dict()
    tensors = {_MODEL_PREFIX + name: value for name, value in weights.items()}
    if not record.finished:
        tensors |= {_TRAINER_PREFIX + name: value for name, value in trainer.get_state().items()}
    metadata = {"kind": _CHECKPOINT_KIND, "record": asdict(record)}
    write_tensor_file(path, "checkpoint", metadata, tensors, overwrite=True)


def _compute_progress(record: TrainingRecord, settings: Settings) -> float:
    """Return the fraction of the budget that is spent."""
    if settings.steps is not None:
        return record.steps / settings.steps
    assert settings.minutes is not None
    return record.seconds / (60 * settings.minutes)


def train_dcnet(
    network: recon.DCNet, task: FixedTask, settings: Settings, path: Path
) -> TrainingRecord:
    """Train the denoiser of ``network``, or resume its training from ``path``.

    Args:
        network: The network, which is trained in place and left in evaluation mode.
        task: The training images, measured with the patterns of ``network``.
        settings: The schedule, and a budget in ``minutes`` or ``steps``.
        path: The checkpoint.

    Returns:
        The record of the finished run.

    Raises:
        FileExistsError: If ``path`` is from a run with other settings or images.
    """
    identity = settings.to_json() | {"data": task.pool.digest}
    record, trainer_state = (
        load_checkpoint(path, network.denoi) if path.exists() else (TrainingRecord(identity), {})
    )
    changed_keys = [key for key, value in identity.items() if record.identity.get(key) != value]
    if changed_keys:
        raise FileExistsError(
            f"{path} is from a run with different {', '.join(changed_keys)}; pass another --output"
        )

    model = _DCNetModel(network)
    schedule = settings.resolve_schedule()
    trainer = Trainer(model, schedule, task.pool.device)
    trainer.load_state(trainer_state)
    checkpoint_seconds = record.seconds
    with tqdm(desc=path.stem, initial=record.steps, unit="step", disable=record.finished) as bar:
        while not record.finished:
            start_time = time.perf_counter()
            progress = _compute_progress(record, settings)
            model.train(progress < _FREEZING_PROGRESS)
            random_source = RandomSource([settings.seed, record.steps], task.pool.device)
            batch = task.sample_batch(schedule.batch_size, record.steps, random_source)
            bar.set_postfix(loss=trainer.run_step([batch], record.steps, progress).item())
            bar.update()
            record.steps += 1
            record.seconds += time.perf_counter() - start_time
            record.finished = _compute_progress(record, settings) >= 1
            if record.finished or record.seconds >= checkpoint_seconds + _CHECKPOINT_INTERVAL:
                _save_checkpoint(path, trainer, record)
                checkpoint_seconds = record.seconds
    load_checkpoint(path, network.denoi)
    network.eval()
    return record
