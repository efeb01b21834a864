"""The state-dict hooks that store a data step, and check that it belongs to the operator."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

import torch
from torch import Tensor, nn

from spyrit_deepem.networks.stored_names import rename_stored_key
from spyrit_deepem.operators.base import Patterns
from spyrit_deepem.operators.hadamard import HadamardPatterns
from spyrit_deepem.solvers.adaptive import AdaptiveStep, build_data_step
from spyrit_deepem.solvers.learned_steps import LearnedDiagonalStep
from spyrit_deepem.solvers.priors import DensePrior, MeasuredPrior, Prior, StationaryPrior
from spyrit_deepem.solvers.steps import DataStep, Step
from spyrit_deepem.spyrit.layout import OperatorLayout
from spyrit_deepem.spyrit.priors import convert_prior_mean
from spyrit_deepem.utils.formats import FORMAT_VERSIONS, check_format_version
from spyrit_deepem.utils.tensors import generate_fixed_signs

StateDict = dict[str, Tensor]

_FORMAT_NAME = "DeepEMNet state"
#: ``settings`` stores indices into these two tuples, so their order never changes.
_POOLING_MODES = (None, False, True)
_SOLVERS = ("exact", "taylor", "diagonal")
#: The entries of a data step that are not parameters.
_STEP_KEYS = (
    "settings",
    "indices",
    "operator_fingerprint",
    "prior_mean",
    "spectrum",
    "cross_covariance",
)
#: The entries of the data steps of ``DCNet`` and ``TikhoNet``.
_SPYRIT_KEYS = ("comp", "denoise_weights", "sigma_A_T", "sigma_meas")
#: The relative difference up to which two operators are equal; it admits a cast to float32.
_OPERATOR_TOLERANCE = 1e-5
#: The leading indices in an error message: as many as the ``repr`` of Hadamard patterns shows.
_REPORTED_INDEX_COUNT = 6


class StepOwner(Protocol):
    """The part of ``BayesianCompletion`` that is stored."""

    layout: OperatorLayout
    first_step: Step
    prior_mean: Tensor | None
    pool_variance: bool | None

    def get_step(self, patterns: Patterns) -> Step:
        """Return the first step for ``patterns``."""


def build_learned_step(layout: OperatorLayout) -> LearnedDiagonalStep:
    """Build an uninitialised trainable step, with the device and dtype of the operator.

    Raises:
        ValueError: If the operator is not a ``HadamSplit2d``.
    """
    patterns, acqu = layout.get_patterns(), layout.acqu
    if not isinstance(patterns, HadamardPatterns):
        raise ValueError(f"a learned data step requires a HadamSplit2d, got {type(acqu).__name__}")
    return LearnedDiagonalStep(patterns).to(acqu.device, acqu.dtype)


@contextmanager
def _report_load_errors() -> Iterator[None]:
    """Repeat a ``ValueError`` as a warning, because SPyRiT's ``load_net`` discards exceptions."""
    try:
        yield
    except ValueError as error:
        warnings.warn(f"the state dict was not loaded: {error}", stacklevel=3)
        raise


def _is_close(stored_values: Tensor, current_values: Tensor) -> bool:
    if stored_values.shape != current_values.shape:
        return False
    error = torch.linalg.vector_norm(stored_values.to(current_values) - current_values)
    return bool(error <= _OPERATOR_TOLERANCE * torch.linalg.vector_norm(current_values))


def _get_indices(patterns: Patterns) -> Tensor:
    return patterns.indices if isinstance(patterns, HadamardPatterns) else torch.arange(0)


def _compute_fingerprint(patterns: Patterns) -> Tensor:
    """Measure a fixed probe. SPyRiT's own state omits masks, orders and float64 matrices."""
    probe = generate_fixed_signs(patterns.shape, torch.empty(0, dtype=torch.float64))
    return patterns.measure(probe)


def check_operator_state(acqu: nn.Module, state_dict: StateDict, prefix: str) -> None:
    """Check that loading would not overwrite the matrices of ``acqu`` with different ones.

    Args:
        acqu: The operator.
        state_dict: The stored entries.
        prefix: The prefix of the keys of ``acqu``.

    Raises:
        ValueError: If an entry below ``prefix`` differs from the parameter of that name.
    """
    if any(matrix.requires_grad for matrix in acqu.parameters()):
        # Trainable patterns are weights like any others.
        return
    with _report_load_errors():
        for name, matrix in acqu.named_parameters(recurse=False):
            stored_matrix = state_dict.get(prefix + name)
            if stored_matrix is not None and not _is_close(stored_matrix, matrix.detach()):
                raise ValueError(
                    f"the state dict is for other patterns: its {prefix + name} of shape "
                    f"{tuple(stored_matrix.shape)} differs from that of the {type(acqu).__name__}"
                    f"; to load learned patterns, call acqu.{name}.requires_grad_() first"
                )


@torch.no_grad()
def save_data_step(module: StepOwner, state_dict: StateDict, prefix: str, *_: object) -> None:
    """Add the settings, the prior and the identity of the patterns, as a state-dict post-hook."""
    patterns = module.layout.get_patterns()
    step = module.get_step(patterns)
    # A learned step has no solver, so it stores the defaults.
    solver_settings = [_SOLVERS.index("exact"), 1]
    if isinstance(step, DataStep):
        solver_settings = [_SOLVERS.index(step.solver), step.taylor_order]
    pooling_index = _POOLING_MODES.index(module.pool_variance)
    entries = {
        "settings": torch.tensor([FORMAT_VERSIONS[_FORMAT_NAME], pooling_index, *solver_settings]),
        "indices": _get_indices(patterns),
        "prior_mean": torch.empty(0) if module.prior_mean is None else module.prior_mean,
    }
    if len(entries["indices"]) == 0:
        entries["operator_fingerprint"] = _compute_fingerprint(patterns)
    if isinstance(step, DataStep) and not isinstance(step, AdaptiveStep):
        if isinstance(step.prior, StationaryPrior):
            entries["spectrum"] = step.prior.spectrum
        else:
            entries["cross_covariance"] = step.prior.cross_covariance(patterns)
    state_dict.update({prefix + name: value for name, value in entries.items()})


def _check_patterns(entries: StateDict, patterns: Patterns) -> None:
    indices = entries["indices"].cpu()
    if not torch.equal(indices, _get_indices(patterns)):
        leading_indices = indices[:_REPORTED_INDEX_COUNT].tolist()
        raise ValueError(
            f"the state dict is for other patterns: it has {len(indices)} Hadamard indices, "
            f"starting with {leading_indices}; expected those of {patterns!r}"
        )
    fingerprint = entries.get("operator_fingerprint")
    if fingerprint is not None and not _is_close(fingerprint, _compute_fingerprint(patterns)):
        raise ValueError(
            "the state dict is for other patterns: their matrix, mask or order differs from that "
            f"of the operator with M={patterns.count} and image shape {patterns.shape}"
        )


def _read_prior(
    entries: StateDict, patterns: Patterns, current_prior: Prior | None
) -> Prior | None:
    if "spectrum" in entries:
        return StationaryPrior(entries["spectrum"])
    if "cross_covariance" not in entries:
        return None
    prior = MeasuredPrior(entries["cross_covariance"])
    # Requesting the cross-covariance for these patterns validates its shape.
    cross_covariance = prior.cross_covariance(patterns)
    # The whole covariance is not stored, but further training of the patterns requires it.
    if isinstance(current_prior, DensePrior):
        is_equal = _is_close(cross_covariance, current_prior.cross_covariance(patterns))
        return current_prior if is_equal else prior
    return prior


def _read_settings(entries: StateDict) -> tuple[bool | None, str, int]:
    """Decode and validate the pooling mode, the solver and the Taylor order."""
    version, *settings = entries["settings"].tolist()
    check_format_version(_FORMAT_NAME, version)
    pooling_index, solver_index, taylor_order = settings
    if pooling_index not in range(len(_POOLING_MODES)):
        raise ValueError(f"the state dict has the unknown pooling index {pooling_index}")
    if solver_index not in range(len(_SOLVERS)):
        raise ValueError(f"the state dict has the unknown solver index {solver_index}")
    return _POOLING_MODES[pooling_index], _SOLVERS[solver_index], taylor_order


def _restore_step(module: StepOwner, entries: StateDict, is_learned: bool) -> None:
    """Adopt the step that :func:`save_data_step` stored, except for its learned parameters."""
    patterns = module.layout.get_patterns()
    pool_variance, solver, taylor_order = _read_settings(entries)
    for name in ("indices", "prior_mean"):
        if name not in entries:
            raise ValueError(f"the state dict has the settings of a data step, but not its {name}")
    _check_patterns(entries, patterns)
    if not is_learned:
        prior = _read_prior(entries, patterns, getattr(module.first_step, "prior", None))
        module.first_step = build_data_step(patterns, prior, solver, taylor_order)
    elif not isinstance(module.first_step, LearnedDiagonalStep):
        module.first_step = build_learned_step(module.layout).requires_grad_(False)
    prior_mean = entries["prior_mean"] if entries["prior_mean"].numel() else None
    module.prior_mean = convert_prior_mean(prior_mean, patterns.shape)
    module.pool_variance = pool_variance


def _check_entry_shape(entries: StateDict, name: str, expected_shape: tuple[int, int]) -> None:
    if entries[name].shape != expected_shape:
        raise ValueError(
            f"the state dict is for other patterns: its {name} has shape "
            f"{tuple(entries[name].shape)}; expected {expected_shape}"
        )


def _restore_spyrit_step(module: StepOwner, entries: StateDict) -> StateDict:
    """Adopt the step of a ``DCNet`` or a ``TikhoNet``, and return its parameters to be loaded."""
    layout = module.layout
    patterns = layout.get_patterns()
    parameters = {}
    if "comp" in entries:
        _check_entry_shape(entries, "comp", (patterns.pixel_count - patterns.count, patterns.count))
        module.first_step = build_learned_step(layout).requires_grad_(False)
        row_order = layout.acqu.indices[patterns.count :].argsort().to(entries["comp"].device)
        parameters["first_step.completion"] = entries["comp"][row_order]
        parameters["first_step.prior_std"] = entries["denoise_weights"]
    else:
        _check_entry_shape(entries, "sigma_A_T", (layout.column_count, patterns.count))
        rows = layout.embed_masked_pixels(entries["sigma_A_T"].T.cpu())
        module.first_step = DataStep(patterns, MeasuredPrior(rows.unflatten(1, patterns.shape)))
    module.prior_mean = torch.zeros(())
    module.pool_variance = False
    return parameters


@torch.no_grad()
def load_data_step(
    module: StepOwner,
    state_dict: StateDict,
    prefix: str,
    _metadata: object,
    _strict: bool,
    missing_keys: list[str],
    *_: object,
) -> None:
    """Replace the data step by the stored one, as a ``load_state_dict`` pre-hook.

    Args:
        module: The module that is being loaded.
        state_dict: The stored entries. Those that this hook consumes are removed.
        prefix: The prefix of the keys of ``module``.
        _metadata: Unused.
        _strict: Unused.
        missing_keys: Receives the key of the settings if there is no stored data step.
        *_: The other arguments of the hook, which are unused.

    Raises:
        ValueError: If the state is incomplete, for other patterns, or of an unsupported version.
    """
    check_operator_state(module.layout.acqu, state_dict, prefix + "meas_op.")
    stored_keys = [key for key in state_dict if key.startswith(prefix)]
    for key in stored_keys:
        # Only the first component is renamed: deeper ones, as in meas_op, belong to SPyRiT.
        child_name, separator, remainder = key.removeprefix(prefix).partition(".")
        new_key = prefix + rename_stored_key(child_name) + separator + remainder
        state_dict[new_key] = state_dict.pop(key)
    names = [name for name in _STEP_KEYS + _SPYRIT_KEYS if prefix + name in state_dict]
    entries = {name: state_dict.pop(prefix + name) for name in names}
    with _report_load_errors():
        if "settings" in entries:
            _restore_step(module, entries, prefix + "first_step.completion" in state_dict)
        elif "comp" in entries or "sigma_A_T" in entries:
            parameters = _restore_spyrit_step(module, entries)
            state_dict.update({prefix + name: value for name, value in parameters.items()})
        else:
            missing_keys.append(prefix + "settings")
