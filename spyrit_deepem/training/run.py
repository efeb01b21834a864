"""A training run: its budget, validation, checkpoints and processes."""

import math
import os
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import cast

import torch
from torch import Tensor, distributed
from tqdm import tqdm

from spyrit_deepem.io.images import ImageSource
from spyrit_deepem.networks.checkpoint import Checkpoint
from spyrit_deepem.training.models import build_initial_model, build_task
from spyrit_deepem.training.random_source import RandomSource
from spyrit_deepem.training.settings import Settings
from spyrit_deepem.training.tiles import TilePool
from spyrit_deepem.training.trainer import Trainer
from spyrit_deepem.training.validation import (
    ModelSelection,
    describe_validation,
)
from spyrit_deepem.utils.allocator import retain_freed_memory
from spyrit_deepem.utils.files import PathLike
from spyrit_deepem.utils.safetensors_files import JsonObject, select_tensors
from spyrit_deepem.utils.tensors import resolve_device

#: The minimum number of validations per run, so that a short run has a loss curve too.
_MIN_VALIDATION_COUNT = 10
#: The entry of a record that holds the settings and identifies the images.
_IDENTITY_KEY = "asked"
_DIGEST_KEY = "images_sha256"
#: The prefix, in the state of an unfinished run, of its latest averaged model.
_LATEST_PREFIX = "latest/"
_PROGRESS_FORMAT = "{l_bar}{bar}| {elapsed}<{remaining}{postfix}"


@contextmanager
def _join_process_group(device: str | torch.device | None) -> Iterator[torch.device]:
    """Select this process's device, and join the process group if ``torchrun`` started it."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        device = f"cuda:{os.environ.get('LOCAL_RANK', '0')}"
    device = resolve_device(device)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    must_join = int(os.environ.get("WORLD_SIZE", "1")) > 1 and not distributed.is_initialized()
    if must_join:
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield device
    finally:
        if must_join:
            distributed.destroy_process_group()


def _load_matching_checkpoint(path: Path, identity: JsonObject) -> Checkpoint:
    """Load the checkpoint of an earlier call.

    Raises:
        FileExistsError: If its settings or images differ from ``identity``.
    """
    checkpoint = Checkpoint.load(path)
    # Release 0.6.0 recorded the number of tiles, but no digest.
    stored = {_DIGEST_KEY: identity[_DIGEST_KEY]} | checkpoint.record.get(_IDENTITY_KEY, {})
    differences = [
        f"{name}: stored {stored.get(name)!r}, requested {value!r}"
        for name, value in identity.items()
        if stored.get(name) != value
    ]
    if differences:
        details = "; ".join(differences)
        raise FileExistsError(
            f"{path} is from a run with other settings or images ({details}); choose another output"
        )
    checkpoint.record[_IDENTITY_KEY] = identity
    return checkpoint


class _TrainingRun:
    """Continues the run of a checkpoint, and updates its record."""

    def __init__(self, checkpoint: Checkpoint, settings: Settings, pool: TilePool) -> None:
        self._record = checkpoint.record
        self._settings = settings
        self._schedule = settings.resolve_schedule()
        self._pool = pool
        self._task = build_task(checkpoint.model, settings, pool)
        batch = self._task.build_validation_batch()
        self._selection = ModelSelection(
            checkpoint.model, batch, self._record, bool(settings.uncertainty_only)
        )
        # Before format version 7, the model of a checkpoint was always the latest one.
        if latest_weights := select_tensors(checkpoint.state, _LATEST_PREFIX):
            checkpoint.model.load_state_dict(latest_weights)
        if settings.uncertainty_only:
            checkpoint.model.requires_grad_(False)
            checkpoint.model.get_submodule("uncertainty_head").requires_grad_(True)
        self._trainer = Trainer(checkpoint.model, self._schedule, pool.device)
        names = [name for name in checkpoint.state if not name.startswith(_LATEST_PREFIX)]
        self._trainer.load_state({name: checkpoint.state[name] for name in names})
        is_distributed = distributed.is_initialized()
        self._rank = distributed.get_rank() if is_distributed else 0
        self._process_count = distributed.get_world_size() if is_distributed else 1

    def _get_progress(self) -> float:
        """Return the fraction of the budget that has been used."""
        if self._settings.minutes is not None:
            return float(self._record["seconds"] / (60 * self._settings.minutes))
        if self._settings.steps is not None:
            return float(self._record["steps"] / self._settings.steps)
        epochs = self._settings.epochs or self._schedule.epochs
        return float(self._record["images"] / (epochs * len(self._pool)))

    def _run_step(self) -> Tensor:
        start_time = time.perf_counter()
        step_index = self._record["steps"]
        seed = [self._settings.seed, step_index, self._rank]
        random_source = RandomSource(seed, self._pool.device)
        batch_size = int(self._schedule.batch_size)
        batch_count = int(self._settings.batches or 1)
        batch_indices = range(step_index * batch_count, (step_index + 1) * batch_count)
        batches = (
            self._task.sample_batch(batch_size, index, random_source) for index in batch_indices
        )
        loss = self._trainer.run_step(batches, step_index, self._get_progress())
        duration = time.perf_counter() - start_time
        if self._process_count > 1:
            # All processes use the first one's clock, so that they stop at the same step.
            shared_duration = torch.tensor(duration, device=self._pool.device)
            distributed.broadcast(shared_duration, 0)
            duration = float(shared_duration)
        self._record["steps"] += 1
        self._record["images"] += batch_size * batch_count * self._process_count
        self._record["seconds"] += duration
        return loss

    @torch.no_grad()
    def _build_checkpoint(self, losses: Tensor) -> Checkpoint:
        """Validate the model, and record the mean of the ``losses`` since the last checkpoint."""
        finite_losses = losses[losses.isfinite()]
        # A few failed batches were skipped, and do not end the run.
        is_mostly_finite = 2 * len(finite_losses) > len(losses)
        reported_losses = finite_losses if is_mostly_finite else losses
        loss = float(reported_losses.mean())
        if not math.isfinite(loss):
            raise ArithmeticError(
                f"the loss became {loss} by step {self._record['steps']}; "
                f"lower learning_rate from {self._schedule.learning_rate:g}"
            )
        model = self._trainer.get_averaged_model()
        self._record["history"].append(
            {
                "steps": self._record["steps"],
                "seconds": self._record["seconds"],
                "loss": loss,
                "validation_psnr": self._selection.validate_model(model),
            }
        )
        self._record["finished"] = self._get_progress() >= 1
        state = {}
        if not self._record["finished"]:
            state = self._trainer.get_state() | model.state_dict(prefix=_LATEST_PREFIX)
        return Checkpoint(self._selection.best_model, self._record, state)

    def run_to_end(self, output: Path, checkpoint_seconds: float, progress: bool) -> Checkpoint:
        """Train until the budget is used, and rewrite ``output`` at intervals."""
        is_first_process = self._rank == 0
        with tqdm(
            total=1,
            initial=self._get_progress(),
            bar_format=_PROGRESS_FORMAT,
            disable=not (progress and is_first_process),
        ) as progress_bar:
            while True:
                end_progress = min(1, self._get_progress() + 1 / _MIN_VALIDATION_COUNT)
                end_seconds = self._record["seconds"] + checkpoint_seconds
                losses = [self._run_step()]
                while self._get_progress() < end_progress and self._record["seconds"] < end_seconds:
                    progress_bar.update(self._get_progress() - progress_bar.n)
                    losses.append(self._run_step())
                checkpoint = self._build_checkpoint(torch.stack(losses))
                if is_first_process:
                    checkpoint.save(output, overwrite=True)
                progress_bar.update(min(1, self._get_progress()) - progress_bar.n)
                progress_bar.set_postfix_str(describe_validation(self._record))
                if self._record["finished"]:
                    break
        if is_first_process and self._record["validation"]["best_steps"] == 0:
            warnings.warn(
                f"training did not improve the validation score, so {output} has the initial "
                "weights; use more images or a lower learning_rate",
                stacklevel=3,
            )
        return checkpoint


def train(
    images: ImageSource | Sequence[ImageSource] | TilePool,
    output: PathLike,
    settings: Settings | None = None,
    *,
    device: str | torch.device | None = None,
    checkpoint_seconds: float = 60,
    progress: bool = True,
) -> Checkpoint:
    """Train a model and write it to ``output``. A call with the same arguments resumes the run.

    Args:
        images: A directory, an array file, ``stl10:DIRECTORY``, the name of a generated set
            (``"cells"``, ``"shapes"`` or ``"targets"``), a grey or RGB array, or a list of these.
        output: The path of the checkpoint, a ``.safetensors`` file.
        settings: The method, the budget and the other options.
        device: Where to train; by default, on CUDA if it is available.
        checkpoint_seconds: The maximum duration of the work that an interruption can lose.
        progress: Whether to show a progress bar, which ends with the scores before and after.

    Returns:
        The checkpoint, with the weights that scored best on the validation images; a warning
        says so if those are the initial ones. Its ``record["validation"]`` has the ``"initial"``
        and the ``"best"`` score, and ``record["history"]`` each loss and validation PSNR.

    Raises:
        FileExistsError: If ``output`` is from a run with other settings or other images.
        ValueError: If the images cannot be read, or ``start_from`` does not match the method.
        ArithmeticError: If the training diverges.

    Example:
        >>> import tempfile
        >>> from spyrit_deepem import scenes
        >>> settings = Settings(size=16, steps=2, batch_size=4, universal=False)
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     path = f"{directory}/model.safetensors"
        ...     checkpoint = train(scenes.cells(20, 24), path, settings, progress=False)
        >>> checkpoint.record["steps"]
        2
    """
    retain_freed_memory()
    settings = settings or Settings()
    output = Path(output)
    if isinstance(images, TilePool):
        pool = images
    else:
        sources = images if isinstance(images, list | tuple) else [images]
        pool = TilePool(cast(Sequence[ImageSource], sources), settings.size, settings.shares)
    identity = settings.to_json() | {"tiles": len(pool), _DIGEST_KEY: pool.digest}
    checkpoint = _load_matching_checkpoint(output, identity) if output.exists() else None
    if checkpoint is not None and checkpoint.record["finished"]:
        return checkpoint
    with _join_process_group(device) as selected_device:
        pool.to(selected_device)
        if checkpoint is None:
            model = build_initial_model(settings, pool)
            record = {
                _IDENTITY_KEY: identity,
                "steps": 0,
                "images": 0,
                "seconds": 0.0,
                "history": [],
                "finished": not list(model.parameters()),
            }
            checkpoint = Checkpoint(model, record)
        if checkpoint.record["finished"]:
            # The pseudo-inverse has no parameters to train.
            checkpoint.save(output)
            return checkpoint
        run = _TrainingRun(checkpoint, settings, pool)
        return run.run_to_end(output, checkpoint_seconds, progress)
