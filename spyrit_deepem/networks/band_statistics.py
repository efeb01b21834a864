"""Statistics of a reconstruction in pairs of octaves: the input of the equalizer."""

from functools import lru_cache

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from spyrit_deepem.networks.conditioning import WalshConditioning
from spyrit_deepem.networks.octaves import assign_octaves
from spyrit_deepem.operators.transforms import SeparableTransform, Shape, get_cosine_transform
from spyrit_deepem.solvers.steps import Update
from spyrit_deepem.utils.precision import use_full_precision
from spyrit_deepem.utils.tracing import run_untraced

#: Octaves per axis.
_OCTAVE_COUNT = 7
#: 16 features per band, and 5 per image.
FEATURE_COUNT = 21
#: Keeps the ratios of the energies of an empty band defined.
_EPSILON = 1e-12
#: The band size at the largest trained image side, where the size feature saturates.
_MAX_BAND_SIZE = 2**16


@lru_cache(maxsize=4)
@run_untraced
def _get_band_summation(shape: Shape) -> SeparableTransform:
    labels = [assign_octaves(side, _OCTAVE_COUNT) for side in shape]
    return SeparableTransform(*(one_hot(label, _OCTAVE_COUNT).T.double() for label in labels))


def _compute_log_kurtosis(images: Tensor) -> Tensor:
    squares = images.flatten(1).square()
    normalized_squares = squares / (squares.mean(1, keepdim=True) + _EPSILON)
    return normalized_squares.square().mean(1).clamp_min(1).log()


def _compress_logarithmically(values: Tensor) -> Tensor:
    """Map positive values between about 1e-4 and 1 to the range of -1 to 1."""
    return values.log() / 4 + 1


class BandStatistics:
    """The DCTs of the linear step's correction and of the networks' change to it, by band.

    The scale factors and offsets of the features bring each to order one. They are part of the
    checkpoint format.

    Args:
        conditioning: The scales of the batch.
        first_update: The output of the first data step.
        image: The output of the networks.

    Attributes:
        features: ``(B, FEATURE_COUNT, 7, 7)``: the input of the equalizer.
        correction_range: ``(B, 7, 7)``: the largest multiple of the linear correction to add.
    """

    def __init__(
        self, conditioning: WalshConditioning, first_update: Update, image: Tensor
    ) -> None:
        shape = (image.shape[-2], image.shape[-1])
        self._cosine = get_cosine_transform(shape)
        self._sum_bands = _get_band_summation(shape)
        self._unit = first_update.measurements.prior_scale.detach().sqrt()[:, :, None]
        change = (image - first_update.image) / self._unit
        correction = first_update.correction / self._unit
        with use_full_precision(image):
            self._change = self._cosine(change)
            self._correction = self._cosine(correction)
            with torch.no_grad():
                band_features, self.correction_range = self._compute_band_features(conditioning)
                kurtoses = [_compute_log_kurtosis(change), _compute_log_kurtosis(correction)]
                image_features = torch.stack([*conditioning.condition[:, :3].T, *kurtoses], 1) / 2
                image_features = image_features[:, :, None, None]
                image_features = image_features.expand(-1, -1, _OCTAVE_COUNT, _OCTAVE_COUNT)
                self.features = torch.cat([band_features, image_features], 1)

    def _compute_band_features(self, conditioning: WalshConditioning) -> tuple[Tensor, Tensor]:
        """Compute the ``(B, 16, 7, 7)`` features of the bands, and ``correction_range``."""
        sum_bands = self._sum_bands
        gains = conditioning.build_gain_grid()
        prior_spectrum = conditioning.get_prior_spectrum()
        band_size = sum_bands(torch.ones_like(gains[:1])).clamp_min(1)
        band_size = band_size.expand(len(gains), -1, -1)
        measured_count = sum_bands(gains.sign())
        gain_sum = sum_bands(gains)
        squared_gain_sum = sum_bands(gains.square())
        noise_fraction = (1 - squared_gain_sum / (gain_sum + _EPSILON)).clamp_min(0)
        whitened_change = sum_bands(self._change.square() / prior_spectrum)
        whitened_correction = sum_bands(self._correction.square() / prior_spectrum)
        change_energy = sum_bands(self._change.square()) + _EPSILON
        correction_energy = sum_bands(self._correction.square()) + _EPSILON
        cross_energy = sum_bands(self._change * self._correction)
        energy_ratio = change_energy / correction_energy
        relative_energy = (whitened_correction + 1e-3) / (gain_sum + 1e-3)
        standardized_excess = (whitened_correction - gain_sum) / (squared_gain_sum + 2)
        change_fraction = change_energy / change_energy.sum((1, 2), keepdim=True)
        octave = torch.linspace(-1, 1, _OCTAVE_COUNT).to(band_size).expand_as(band_size)
        features = [
            # The frequency and the size of the band.
            octave,
            octave.mT,
            band_size.clamp_max(_MAX_BAND_SIZE).log() / 4 - 1,
            # How much of it is measured, and how precisely.
            measured_count / band_size,
            gain_sum / band_size,
            noise_fraction,
            _compress_logarithmically(gain_sum / band_size + 1e-4),
            _compress_logarithmically(noise_fraction + 1e-4),
            # Its energy relative to the prior.
            _compress_logarithmically(whitened_correction / band_size + 1e-7),
            _compress_logarithmically(whitened_change / band_size + 1e-7),
            (2 * relative_energy.log()).tanh(),
            standardized_excess.asinh() / 2,
            # The networks' change relative to the linear correction, and to the other bands.
            2 * cross_energy / change_energy.sqrt() / correction_energy.sqrt(),
            (5 * cross_energy / correction_energy).clamp(-20, 20).asinh(),
            _compress_logarithmically(energy_ratio.clamp(1e-8, 1e2)),
            3 * change_fraction.sqrt(),
        ]
        return torch.stack(features, 1), noise_fraction + energy_ratio.sqrt().clamp_max(1)

    def combine_bands(self, change_factors: Tensor, correction_factors: Tensor) -> Tensor:
        """Return the image of the change and the correction, each weighted by ``(B, 7, 7)``."""
        with use_full_precision(self._change):
            change_weights = self._sum_bands.transpose(change_factors.to(self._change))
            correction_weights = self._sum_bands.transpose(correction_factors.to(self._change))
            total = (change_weights * self._change).addcmul(correction_weights, self._correction)
            return self._cosine.transpose(total) * self._unit
