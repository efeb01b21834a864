"""Saving and loading of models, including the shipped ones."""

import os
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from spyrit_deepem.networks.linear import LinearModel
from spyrit_deepem.networks.model import Model
from spyrit_deepem.networks.papers import PaperModel
from spyrit_deepem.networks.pseudo_inverse import PseudoInverseModel
from spyrit_deepem.networks.stored_names import rename_stored_key
from spyrit_deepem.networks.universal import UniversalModel
from spyrit_deepem.utils.files import PathLike
from spyrit_deepem.utils.safetensors_files import (
    JsonObject,
    read_tensor_file,
    select_tensors,
    write_tensor_file,
)

SHIPPED_MODELS = ("fast", "best")
_PARAMETER_FREE_MODELS = {"linear": LinearModel, "pinv": PseudoInverseModel}
BUILT_IN_MODELS = (*SHIPPED_MODELS, *_PARAMETER_FREE_MODELS)
WEIGHTS_DIRECTORY = Path(__file__).with_name("weights")
_MODEL_CLASSES: dict[str, type[Model]] = {
    model_class.kind: model_class for model_class in (LinearModel, UniversalModel, PaperModel)
}
_MODEL_PREFIX = "model/"
_TRAINING_PREFIX = "training/"
#: The maximum number of iterations, scales, and blocks per scale that a file may request.
_MAX_DEPTH = 32
#: Configuration entries of format version 5, with the only values that were released.
_VERSION_5_CONSTANTS = {"design": 4, "mirrors": 1}
#: The current names of configuration entries of format versions 5 and 6.
_RENAMED_CONFIG_KEYS = {"equalised": "equalized"}
#: The exceptions that a model's constructor raises for an arbitrary JSON configuration.
_CONFIG_ERRORS = (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


@dataclass
class Checkpoint:
    """A model with its training record.

    Attributes:
        model: The model.
        record: The settings and the history of the training run, as JSON values.
        state: The optimiser tensors of an unfinished run.
    """

    model: Model
    record: JsonObject = field(default_factory=dict)
    state: dict[str, Tensor] = field(default_factory=dict)

    def save(self, path: PathLike, *, overwrite: bool = False, half: bool = False) -> None:
        """Write the checkpoint atomically, as one safetensors file.

        Args:
            path: The destination.
            overwrite: Whether an existing file may be replaced.
            half: Whether to store the weights in float16.

        Raises:
            FileExistsError: If ``path`` exists and ``overwrite`` is false.
        """
        tensors = {_TRAINING_PREFIX + name: value for name, value in self.state.items()}
        for name, value in self.model.state_dict().items():
            convert_to_half = half and value.is_floating_point()
            tensors[_MODEL_PREFIX + name] = value.half() if convert_to_half else value
        metadata = {"kind": self.model.kind, "config": self.model.config, "record": self.record}
        write_tensor_file(path, "checkpoint", metadata, tensors, overwrite)

    @classmethod
    def load(cls, path: PathLike) -> "Checkpoint":
        """Read a checkpoint of any released format version.

        Args:
            path: The file.

        Returns:
            The checkpoint, with its model in evaluation mode on the CPU.

        Raises:
            FileNotFoundError: If ``path`` is not a file.
            ValueError: If the file is corrupt, or its tensors do not match its configuration.
        """
        metadata, stored_tensors = read_tensor_file(path, "checkpoint")
        tensors = {rename_stored_key(name): value for name, value in stored_tensors.items()}
        weights = select_tensors(tensors, _MODEL_PREFIX)
        try:
            model_class = _get_model_class(metadata["kind"])
            config = _migrate_config(metadata["config"])
            # Validation makes torch import its meta kernels, which takes over a second.
            if Path(path).parent != WEIGHTS_DIRECTORY:
                _validate_weights(model_class, config, weights)
            with torch.random.fork_rng([]):
                model = model_class(**config)
            model.load_state_dict(weights)
            record = dict(metadata["record"])
        except _CONFIG_ERRORS as error:
            raise ValueError(f"{path} does not describe a valid model: {error}") from None
        return cls(model.eval(), record, select_tensors(tensors, _TRAINING_PREFIX))


def _get_model_class(kind: str) -> type[Model]:
    if kind not in _MODEL_CLASSES:
        raise ValueError(f"unknown kind {kind!r}; expected one of {', '.join(_MODEL_CLASSES)}")
    return _MODEL_CLASSES[kind]


def _migrate_config(config: JsonObject) -> JsonObject:
    for name, expected in _VERSION_5_CONSTANTS.items():
        if config.get(name, expected) != expected:
            raise ValueError(f"unsupported {name}={config[name]!r}; expected {expected}")
    names = config.keys() - _VERSION_5_CONSTANTS.keys()
    return {_RENAMED_CONFIG_KEYS.get(name, name): config[name] for name in names}


def _validate_weights(
    model_class: type[Model], config: JsonObject, weights: dict[str, Tensor]
) -> None:
    """Compare the weights with the configuration before allocating a model of arbitrary size."""
    iterations = config.get("iterations", 1)
    depths = [len(config.get("widths", ())), *config.get("down", ()), *config.get("up", ())]
    if not 1 <= iterations <= _MAX_DEPTH:
        raise ValueError(f"iterations must be in 1..{_MAX_DEPTH}, got {iterations}")
    if max(depths) > _MAX_DEPTH:
        raise ValueError(f"scale and block counts must be at most {_MAX_DEPTH}, got {depths}")
    with torch.device("meta"):
        model = model_class(**config)
    expected_tensors = model.state_dict()
    model.migrate_state(weights)
    for name in sorted(expected_tensors.keys() | weights.keys()):
        actual_shape = tuple(weights[name].shape) if name in weights else None
        expected_shape = tuple(expected_tensors[name].shape) if name in expected_tensors else None
        if actual_shape != expected_shape:
            raise ValueError(f"tensor {name} has shape {actual_shape}; expected {expected_shape}")
        if not weights[name].isfinite().all():
            raise ValueError(f"tensor {name} contains NaN or infinite values")


def load_model(model: PathLike | Model) -> Model:
    """Load one of :data:`BUILT_IN_MODELS` or a checkpoint file; a model is returned as is.

    Raises:
        TypeError: If ``model`` is of another type.
        ValueError: If ``model`` is neither one of these names nor the path of a valid checkpoint.
    """
    if isinstance(model, Model):
        return model
    if not isinstance(model, str | os.PathLike):
        raise TypeError(
            f"model must be a name, a path or a model, got {type(model).__name__}; a pretrained "
            "network takes no covariance or denoiser"
        )
    if model in _PARAMETER_FREE_MODELS:
        return _PARAMETER_FREE_MODELS[str(model)]().eval()
    if model in SHIPPED_MODELS:
        return Checkpoint.load(WEIGHTS_DIRECTORY / f"{model}.safetensors").model
    if not Path(model).is_file():
        names = ", ".join(map(repr, BUILT_IN_MODELS))
        raise ValueError(
            f"unknown model {str(model)!r}; expected {names} or the path of a checkpoint"
        )
    return Checkpoint.load(model).model
