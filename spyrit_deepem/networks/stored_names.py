"""The key map from the tensor names of earlier releases to the current ones."""

import re

from torch import Tensor, nn

#: The current name of each renamed module or parameter, by its name in an earlier release.
RENAMED_COMPONENTS = {
    "log_doubt": "log_prior_scale",
    "spread": "uncertainty_head",
    "steer_down": "encoder_film",
    "steer_up": "decoder_film",
    "carry": "feature_projection",
    "embed": "condition_embedding",
    "summarise": "summary_projection",
    "summaries": "summary_projections",
    "reduce": "downsamplers",
    "expand": "upsamplers",
    "enter": "stem",
    "first": "first_step",
    "later": "later_step",
    "equaliser": "equalizer",
}
#: A component of a name. Optimiser state follows a parameter's name after a slash.
_COMPONENT = re.compile(r"[^./]+")
#: Up to release 0.7.0, the layers of the uncertainty head were numbered.
_HEAD_LAYER = re.compile(r"(?<=uncertainty_head\.)[02](?=\.)")
_HEAD_LAYER_NAMES = {"0": "feature_projection", "2": "head"}


def rename_stored_key(key: str) -> str:
    """Translate a stored tensor name to the current one; a current name is unchanged.

    Example:
        >>> rename_stored_key("networks.0.steer_up.weight")
        'networks.0.decoder_film.weight'
    """
    key = _COMPONENT.sub(lambda match: RENAMED_COMPONENTS.get(match[0], match[0]), key)
    return _HEAD_LAYER.sub(lambda match: _HEAD_LAYER_NAMES[match[0]], key)


def rename_state_dict_keys(
    _module: nn.Module, state_dict: dict[str, Tensor], prefix: str, *_: object
) -> None:
    """Translate the keys below ``prefix`` in place, as a ``load_state_dict`` pre-hook.

    Register it only on modules that contain no user-defined submodule.
    """
    stored_keys = [key for key in state_dict if key.startswith(prefix)]
    for key in stored_keys:
        current_name = rename_stored_key(key.removeprefix(prefix))
        state_dict[prefix + current_name] = state_dict.pop(key)
