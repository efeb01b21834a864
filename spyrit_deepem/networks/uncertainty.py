"""The network that predicts the error of each pixel of a reconstruction."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, silu

from spyrit_deepem.networks.normalizer import CONDITION_COUNT, LATER_INPUT_CHANNELS
from spyrit_deepem.networks.unet import SUBPIXEL_COUNT, shuffle_to_pixels

#: The hidden channels, the channels of the evidence, and the length of the scan's embedding.
_WIDTH = 24
_EVIDENCE_WIDTH = 16
_EMBEDDING_SIZE = 96
#: The bound on the logarithm of a pixel's error relative to that of the linear step.
_MAX_LOG_ERROR = 8
#: Keeps the logarithm of the mean square of an input image finite, and scales it to order one.
_MIN_ENERGY = 1e-6
_LOG_ENERGY_SCALE = 0.5
#: The layers that checkpoints before version 7 lack. Zeros in the last two disable all four.
_HIDDEN_LAYERS = ("evidence_stem", "embedding")
_OUTPUT_LAYERS = ("evidence_projection", "film")


class UncertaintyHead(nn.Module):
    """Predicts each pixel's error, relative to the expected error of the linear step.

    The denoiser's features show where edges are, but not how well the image fits the scan. The
    head therefore also receives the *evidence*: the inputs of one more iteration, which include
    the back-projected residual. Their means over the image, with the conditions of the scan,
    modulate its hidden layer and set the level of its output.

    Args:
        feature_count: The number of channels of the denoiser's last hidden layer.
    """

    def __init__(self, feature_count: int) -> None:
        super().__init__()
        summary_size = CONDITION_COUNT + LATER_INPUT_CHANNELS + _EVIDENCE_WIDTH + _WIDTH
        self.feature_projection = nn.Conv2d(feature_count, _WIDTH, 1)
        self.evidence_stem = nn.Conv2d(LATER_INPUT_CHANNELS, _EVIDENCE_WIDTH, 4, 2, padding=1)
        self.evidence_projection = nn.Conv2d(_EVIDENCE_WIDTH, _WIDTH, 3, padding=1, bias=False)
        self.embedding = nn.Sequential(
            nn.Linear(summary_size, _EMBEDDING_SIZE),
            nn.SiLU(),
            nn.Linear(_EMBEDDING_SIZE, _EMBEDDING_SIZE),
        )
        self.film = nn.Linear(_EMBEDDING_SIZE, 1 + 2 * _WIDTH)
        self.head = nn.Conv2d(_WIDTH, SUBPIXEL_COUNT, 3, padding=1)
        for name in _OUTPUT_LAYERS:
            for parameter in self.get_submodule(name).parameters():
                nn.init.zeros_(parameter)
        self.to(memory_format=torch.channels_last)

    def complete_state(self, state_dict: dict[str, Tensor], prefix: str) -> None:
        """Add the layers that a state of an earlier release lacks, so that they have no effect."""
        layers = _HIDDEN_LAYERS + _OUTPUT_LAYERS
        if any(key.startswith(tuple(prefix + name for name in layers)) for key in state_dict):
            return
        generator = torch.Generator().manual_seed(0)
        for name, value in self.state_dict().items():
            # Random hidden layers can still be trained, unlike zero ones.
            std = 0 if name.startswith(_OUTPUT_LAYERS) else value[0].numel() ** -0.5 / 2
            if name.startswith(layers):
                state_dict[prefix + name] = std * torch.randn(value.shape, generator=generator)

    def forward(self, features: Tensor, evidence: Tensor, condition: Tensor) -> Tensor:
        """Compute the relative errors ``(B, h, w)``.

        Args:
            features: The denoiser's last hidden layer, at half the padded resolution.
            evidence: ``(B, LATER_INPUT_CHANNELS, h, w)``.
            condition: ``(B, CONDITION_COUNT)``.
        """
        height, width = evidence.shape[-2:]
        log_energy = evidence.square().mean((2, 3)).add(_MIN_ENERGY).log() * _LOG_ENERGY_SCALE
        padding = (0, 2 * features.shape[-1] - width, 0, 2 * features.shape[-2] - height)
        # The compression keeps a scan that is unlike any in training within the trained range.
        evidence = pad(evidence / (1 + evidence.abs()).sqrt(), padding, mode="replicate")
        local_evidence = self.evidence_stem(evidence).relu()
        hidden = self.feature_projection(features) + self.evidence_projection(local_evidence)
        means = [values.relu().mean((2, 3)).log1p() for values in (local_evidence, hidden)]
        embedding = self.embedding(torch.cat([condition, log_energy, *means], 1))
        film = self.film(silu(embedding))[:, :, None, None]
        offset, scale, shift = film.split((1, _WIDTH, _WIDTH), 1)
        log_error = self.head(shift.addcmul(hidden, 1 + scale.tanh()).relu()) + offset
        log_error = shuffle_to_pixels(log_error, (height, width)).to(condition)
        return log_error.clamp(-_MAX_LOG_ERROR, _MAX_LOG_ERROR).exp()
