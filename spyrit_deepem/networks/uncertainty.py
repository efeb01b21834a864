"""The network that predicts the error of each pixel of a reconstruction."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, silu

from spyrit_deepem.networks.conditioning import LOG_VARIANCE_SCALE, SCALE_CONDITION_COUNT
from spyrit_deepem.networks.normalizer import CONDITION_COUNT, LATER_INPUT_CHANNELS
from spyrit_deepem.networks.unet import SUBPIXEL_COUNT, shuffle_to_pixels

#: The hidden channels, the channels of the evidence, and the length of the scan's embedding.
_WIDTH = 24
_EVIDENCE_WIDTH = 16
_EMBEDDING_SIZE = 96
#: The bound on the logarithm of a pixel's error relative to that of the linear step.
_MAX_LOG_ERROR = 8
#: The true image may exceed the range of the estimate by this many expected errors.
_RANGE_MARGIN = 4
#: Keeps the logarithm of the mean square of an input image finite, and scales it to order one.
_MIN_ENERGY = 1e-6
_LOG_ENERGY_SCALE = 0.5
#: The index of the score among the evidence, and the gain on its excess energy.
_SCORE_CHANNEL = 1
_EXCESS_GAIN = 4
#: The entries that checkpoints before version 7 lack. Zeros in the last three disable them all.
_HIDDEN_LAYERS = ("evidence_stem", "embedding")
_OUTPUT_LAYERS = ("evidence_projection", "film", "compression")


def _summarize_evidence(evidence: Tensor, condition: Tensor) -> Tensor:
    """Compute the energy of each input image, and the residual's excess over the noise.

    The excess is stated relative to the noise and to the expected error. It is the only sign of
    detail that the denoiser has discarded, such as a specimen's own pixel noise.
    """
    energy = evidence.square().mean((2, 3))
    score_variance = condition[:, SCALE_CONDITION_COUNT].mul(2).exp()
    excess = energy[:, _SCORE_CHANNEL] * score_variance - 1
    noise_ratio = (condition[:, 1] - condition[:, 0]).div(LOG_VARIANCE_SCALE).exp() / score_variance
    excesses = torch.stack([excess, excess * noise_ratio], 1).mul(_EXCESS_GAIN).asinh()
    return torch.cat([energy.add(_MIN_ENERGY).log() * _LOG_ENERGY_SCALE, excesses], 1)


class UncertaintyHead(nn.Module):
    """Predicts each pixel's error, relative to the expected error of the linear step.

    The denoiser's features show where edges are, but not how well the image fits the scan. The
    head therefore also receives the *evidence*: the inputs of one more iteration, which include
    the back-projected residual. Their means over the image, with the conditions of the scan,
    modulate its hidden layer and set the level of its output.

    Args:
        feature_count: The number of channels of the denoiser's last hidden layer.

    Attributes:
        compression: 1 if large activations are compressed and the output is limited, without
            which the error at a bright point grows exponentially; 0 in earlier releases' states.
    """

    def __init__(self, feature_count: int) -> None:
        super().__init__()
        summary_size = CONDITION_COUNT + LATER_INPUT_CHANNELS + 2 + _EVIDENCE_WIDTH + _WIDTH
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
        self.compression = nn.Buffer(torch.ones(1))
        for parameter in (self.evidence_projection.weight, *self.film.parameters()):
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

    def limit_std(self, relative_error: Tensor, error_std: Tensor, image: Tensor) -> Tensor:
        """Scale relative errors by ``error_std``, up to the most that a pixel of ``image`` has."""
        # A value within a range has a standard deviation of at most half of it.
        half_range = (image.amax((-2, -1), True) - image.amin((-2, -1), True)) / 2
        max_std = half_range.add(error_std, alpha=_RANGE_MARGIN)
        return (error_std * relative_error).minimum(max_std.where(self.compression > 0, torch.inf))

    def forward(self, features: Tensor, evidence: Tensor, condition: Tensor) -> Tensor:
        """Compute the relative errors ``(B, h, w)``.

        Args:
            features: The denoiser's last hidden layer, at half the padded resolution.
            evidence: ``(B, LATER_INPUT_CHANNELS, h, w)``.
            condition: ``(B, CONDITION_COUNT)``.
        """
        height, width = evidence.shape[-2:]
        summary = _summarize_evidence(evidence, condition)
        padding = (0, 2 * features.shape[-1] - width, 0, 2 * features.shape[-2] - height)
        # The compression keeps a scan that is unlike any in training within the trained range.
        evidence = pad(evidence / (1 + evidence.abs()).sqrt(), padding, mode="replicate")
        local_evidence = self.evidence_stem(evidence).relu()
        hidden = self.feature_projection(features) + self.evidence_projection(local_evidence)
        means = [values.relu().mean((2, 3)).log1p() for values in (local_evidence, hidden)]
        embedding = self.embedding(torch.cat([condition, summary, *means], 1))
        film = self.film(silu(embedding))[:, :, None, None]
        offset, scale, shift = film.split((1, _WIDTH, _WIDTH), 1)
        hidden = shift.addcmul(hidden, 1 + scale.tanh()).relu()
        log_error = self.head(hidden * (1 + self.compression * hidden).rsqrt()) + offset
        log_error = shuffle_to_pixels(log_error, (height, width)).to(condition)
        return log_error.clamp(-_MAX_LOG_ERROR, _MAX_LOG_ERROR).exp()
