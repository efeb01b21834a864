"""The settings of a training run."""

import json
import math
import os
from dataclasses import asdict, dataclass, replace
from numbers import Integral, Real

import numpy as np

from spyrit_deepem.operators.hadamard import parse_image_shape
from spyrit_deepem.training.methods import METHODS, SCHEDULES, Method, Schedule
from spyrit_deepem.utils.files import PathLike
from spyrit_deepem.utils.safetensors_files import JsonObject

#: The image side at which a method states its number of patterns.
_REFERENCE_SIDE = 64
#: Trained weights require smaller steps.
_FINE_TUNING_RATE_DIVISOR = 5
_BUDGET_NAMES = ("minutes", "epochs", "steps")
_INTEGER_NAMES = ("steps", "size", "count", "batch_size", "batches")
_REAL_NAMES = ("minutes", "epochs", "learning_rate")


def _check_positive(name: str, value: float | None, number_type: type) -> None:
    if value is None:
        return
    description = "integer" if number_type is Integral else "finite number"
    message = f"{name} must be a positive {description}, got {value!r}"
    if not isinstance(value, number_type):
        raise TypeError(message)
    if not 0 < value < math.inf:
        raise ValueError(message)


def _convert_to_json(value: PathLike | np.ndarray | np.generic) -> object:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else os.fspath(value)


@dataclass(frozen=True)
class Settings:
    """The settings of a training run. A field that is None takes the method's default.

    The field names are part of the checkpoint format, because resuming compares them.

    Attributes:
        method: ``"fast"``, ``"best"``, or the name of a paper's method.
        start_from: ``"fast"``, ``"best"`` or a checkpoint to fine-tune; None starts from scratch.
        minutes: The budget as a duration. Set at most one of the three budgets.
        epochs: The budget as passes over the training tiles.
        steps: The budget as optimiser steps.
        size: The image side.
        count: M, the number of patterns.
        order: The order of the patterns. A paper's method ranks ``"variance"`` on its own images.
        alpha: The lowest and the highest number of photons in a white pixel.
        universal: Whether ``"fast"`` and ``"best"`` also train on all other sizes, operators,
            light levels and types of image. The papers' methods never do.
        shares: The relative frequency of each source of images.
        schedule: ``"linear"``, ``"deep-em-paper"`` or ``"taylor-paper"``.
        batch_size: The number of images per batch and process.
        learning_rate: The peak learning rate.
        seed: The seed of the initial weights and of every batch.
        batches: The number of batches per step, each with its own operator; 1 by default.
        uncertainty_only: Whether to train only the uncertainty estimate of ``start_from``, which
            leaves its images unchanged.

    Raises:
        TypeError: If a numeric field has another type.
        ValueError: If a name is unknown, a number is out of range, or several budgets are set.

    Example:
        >>> Settings(method="best", start_from="best", minutes=10).recipe.count
        1024
    """

    method: str = "fast"
    start_from: PathLike | None = None
    minutes: float | None = None
    epochs: float | None = None
    steps: int | None = None
    size: int = 64
    count: int | None = None
    order: str = "variance"
    alpha: tuple[float, float] | None = None
    universal: bool = True
    shares: tuple[float, ...] | None = None
    schedule: str | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    seed: int = 0
    batches: int | None = None
    uncertainty_only: bool | None = None

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise ValueError(f"method must be one of {', '.join(METHODS)}, got {self.method!r}")
        if self.schedule is not None and self.schedule not in SCHEDULES:
            raise ValueError(
                f"schedule must be one of {', '.join(SCHEDULES)}, got {self.schedule!r}"
            )
        budgets = [name for name in _BUDGET_NAMES if getattr(self, name) is not None]
        if len(budgets) > 1:
            raise ValueError(f"only one budget may be set, got {' and '.join(budgets)}")
        for name in _INTEGER_NAMES:
            _check_positive(name, getattr(self, name), Integral)
        for name in _REAL_NAMES:
            _check_positive(name, getattr(self, name), Real)
        for name, values in (("alpha", self.alpha), ("shares", self.shares)):
            for value in () if values is None else values:
                _check_positive(name, value, Real)
        if self.alpha is not None and len(self.alpha) != 2:
            raise ValueError(f"alpha must be a pair (low, high), got {self.alpha}")
        if self.seed < 0:
            raise ValueError(f"seed must not be negative, got {self.seed}")
        if self.uncertainty_only and (self.start_from is None or not self.recipe.is_universal):
            raise ValueError(
                "uncertainty_only requires start_from, and the method 'fast' or 'best'; "
                f"got start_from={self.start_from!r} and method={self.method!r}"
            )
        parse_image_shape(self.size)

    @property
    def recipe(self) -> Method:
        """The method, with this run's M and α."""
        method = METHODS[self.method]
        count = self.count or method.count * self.size**2 // _REFERENCE_SIDE**2
        alpha = method.alpha if self.alpha is None else self.alpha
        return replace(method, count=count, alpha=alpha)

    def resolve_schedule(self) -> Schedule:
        """Return the schedule, with this run's learning rate and batch size."""
        schedule = SCHEDULES[self.schedule or self.recipe.schedule]
        default_rate = schedule.learning_rate
        if self.start_from is not None:
            default_rate /= _FINE_TUNING_RATE_DIVISOR
        return replace(
            schedule,
            learning_rate=self.learning_rate or default_rate,
            batch_size=self.batch_size or schedule.batch_size,
        )

    def to_json(self) -> JsonObject:
        """Return the fields as a checkpoint records them."""
        return json.loads(json.dumps(asdict(self), default=_convert_to_json))
