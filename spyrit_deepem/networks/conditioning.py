"""The scales of a batch of scans: contrast, noise, expected error and frequency coverage."""

from abc import ABC, abstractmethod
from dataclasses import replace

import torch
from torch import Tensor
from typing_extensions import override

from spyrit_deepem.acquisition.measurements import Measurements
from spyrit_deepem.networks.field_of_view import FieldOfView
from spyrit_deepem.networks.octaves import BAND_COUNT, OctaveBands
from spyrit_deepem.operators.hadamard import HadamardPatterns
from spyrit_deepem.operators.transforms import get_cosine_transform
from spyrit_deepem.solvers.cache import OperatorCache
from spyrit_deepem.solvers.steps import Update
from spyrit_deepem.solvers.systems.stationary import StationarySystem
from spyrit_deepem.utils.precision import use_full_precision
from spyrit_deepem.utils.tensors import reshape_to_broadcast

#: The expected error, the noise and the mean, followed by the coverage of each band.
SCALE_CONDITION_COUNT = 3 + BAND_COUNT
#: Variances relative to the contrast are clamped to this range before their logarithm is taken.
_RELATIVE_VARIANCE_RANGE = (1e-6, 1e6)
#: A pseudo-count that shrinks the excess energy of sparsely measured bands towards zero.
_BAND_PSEUDO_COUNT = 2
#: A coefficient is half frozen when its noise variance is this many times below the mean error.
_FREEZING_RATIO = 20
#: The same ratio where the data step does the freezing. Its prior is scaled at a period of 16
#: pixels, and is about ten times weaker at the frequencies that the networks change.
_STEP_FREEZING_RATIO = 2
#: One small probe misjudges the error by up to 3 dB, so probes are added up to this many pixels.
_PROBED_PIXEL_COUNT = 2048
#: Each probe costs two data steps, which limits their number for the smallest images.
_MAX_PROBE_COUNT = 8
#: Lower bounds on divisors, which vanish for an image without measurements.
_MIN_PRECISION = 1e-9
_MIN_DIVISOR = 1e-30
#: Scales a logarithmic variance to order one over the trained range of light levels.
LOG_VARIANCE_SCALE = 0.25
#: The weight of the mean in the divisor of the mean condition, which bounds that condition by 2.
_MEAN_SATURATION = 0.5


class Conditioning(ABC):
    """The scales of one batch, which make the networks independent of units and light level.

    Args:
        measurements: The measurements, with their fitted amplitude.
        cache: The operator.
        variances: ``(B, 2)``: the variances of a pixel's error and noise, per unit amplitude.
        gains: The fraction of each coefficient that the data step keeps.

    Attributes:
        field_of_view: The region that the operator observes.
        mean: The mean of each image, shaped to broadcast against the images.
        contrast: Likewise, the standard deviation of each image at a period of 16 pixels.
        error_std: Likewise, the expected error of a pixel of the linear image.
        condition: ``(B, SCALE_CONDITION_COUNT)``: the dimensionless description of each scan.
    """

    def __init__(
        self, measurements: Measurements, cache: OperatorCache, variances: Tensor, gains: Tensor
    ) -> None:
        self._measurements = measurements
        self._step = cache.step
        self._bands = cache.get_or_build(OctaveBands)
        self._gains = gains
        self.field_of_view = cache.get_or_build(FieldOfView)
        contrast = self._step.contrast * measurements.prior_scale.sqrt()
        relative_variances = variances / self._step.contrast**2
        log_variances = relative_variances.clamp(*_RELATIVE_VARIANCE_RANGE).log_()
        log_variances.mul_(LOG_VARIANCE_SCALE)
        mean_scale = contrast.add(measurements.mean.abs(), alpha=_MEAN_SATURATION)
        relative_mean = measurements.mean / mean_scale
        coverage = self._bands.compute_coverage(gains)
        self.condition = torch.cat([log_variances, relative_mean, coverage], 1)
        image_shape = cache.operator.shape
        error_std = contrast * relative_variances[:, :1].sqrt()
        self.contrast = reshape_to_broadcast(contrast, image_shape)
        self.mean = reshape_to_broadcast(measurements.mean, image_shape)
        self.error_std = reshape_to_broadcast(error_std, image_shape)

    @abstractmethod
    def compute_score(self, update: Update) -> Tensor:
        r"""Compute the whitened correction :math:`\Sigma^{-1} (\bar f - f)`, of unit variance."""

    @abstractmethod
    def project_correction(self, correction: Tensor) -> Tensor:
        """Remove the mean of a denoiser's correction, and what precise measurements contradict."""

    @abstractmethod
    def _compute_excess_energy(self, first_update: Update) -> Tensor:
        """Compute each squared whitened coefficient of the correction minus its expectation."""

    def estimate_band_excess(self, first_update: Update) -> Tensor:
        """Estimate the scene's variance over the prior's, minus one, as ``(B, BAND_COUNT)``.

        This is one step of Fisher scoring.
        """
        groups = self._bands.groups
        excess_energy = groups.sum_groups(self._compute_excess_energy(first_update))
        information = groups.sum_groups(self._gains.square()).add_(_BAND_PSEUDO_COUNT)
        return excess_energy / information


class WalshConditioning(Conditioning):
    """The scales for Hadamard patterns, in closed form by the diagonal approximation.

    Args:
        measurements: The measurements, with their fitted amplitude.
        cache: The operator.
        patterns: The same operator, as Hadamard patterns.
    """

    def __init__(
        self, measurements: Measurements, cache: OperatorCache, patterns: HadamardPatterns
    ) -> None:
        system = cache.step.system
        assert isinstance(system, StationarySystem)
        self._patterns = patterns
        self._prior_variance = system.get_diagonal(measurements.values)
        noise_variance = (measurements.variance / measurements.prior_scale).detach()
        mean_noise_variance = noise_variance
        if not measurements.is_pooled:
            mean_noise_variance = measurements.mean_variance.detach() / measurements.prior_scale
        self._precision = (self._prior_variance + noise_variance).reciprocal_()
        posterior_precision = self._prior_variance.reciprocal() + noise_variance.reciprocal()
        posterior_variance = posterior_precision.reciprocal_()
        total_error = posterior_variance.sum(1, keepdim=True) + system.unmeasured_variance
        mean_error = total_error / patterns.pixel_count
        variances = torch.cat([mean_error, mean_noise_variance.nan_to_num(posinf=0)], 1)
        gains = self._prior_variance * self._precision
        super().__init__(measurements, cache, variances / patterns.pixel_count, gains)
        frozen_fraction = mean_error / mean_error.add(noise_variance, alpha=_FREEZING_RATIO)
        self._frozen_fraction = frozen_fraction.nan_to_num_(0)

    def build_gain_grid(self) -> Tensor:
        """Return the fraction of each Walsh coefficient that the step keeps, as ``(B, h, w)``."""
        return self._patterns.scatter_coefficients(self._gains)

    def get_prior_spectrum(self) -> Tensor:
        """Return the prior variance of each DCT coefficient, as ``(h, w)``."""
        return self._step.prior.spectrum.to(self._gains)

    @override
    def compute_score(self, update: Update) -> Tensor:
        amplitude = update.measurements.prior_scale
        precision = self._precision
        if update.measurements is not self._measurements:
            noise_variance = (update.measurements.variance / amplitude).detach()
            precision = (self._prior_variance + noise_variance).reciprocal_()
        variance = amplitude * precision.sum(1, keepdim=True).clamp_min_(_MIN_PRECISION)
        # The gradient of rsqrt would overflow for a black image.
        return self._patterns.adjoint(update.solution / variance.sqrt())

    @override
    def project_correction(self, correction: Tensor) -> Tensor:
        return self._patterns.attenuate_coefficients(correction, self._frozen_fraction)

    @override
    def _compute_excess_energy(self, first_update: Update) -> Tensor:
        energy = (first_update.solution.square() / self._measurements.prior_scale).detach()
        return energy.mul_(self._prior_variance).sub_(self._gains)


class ProbedConditioning(Conditioning):
    """The scales for any operator, from the data step's response to simulated images.

    All statistics are averaged over the field of view. Over the whole image, a fully measured
    mask would look like a sparsely measured image with a weak score.

    Args:
        measurements: The measurements, with their fitted amplitude.
        cache: The operator.
    """

    def __init__(self, measurements: Measurements, cache: OperatorCache) -> None:
        step = cache.step
        self._cosine = get_cosine_transform(step.prior.shape)
        self._prior_std = step.prior.spectrum.sqrt().to(measurements.values)
        self._bands = cache.get_or_build(OctaveBands)
        self.field_of_view = cache.get_or_build(FieldOfView)
        probe_count = min(_PROBED_PIXEL_COUNT // self.field_of_view.pixel_count, _MAX_PROBE_COUNT)
        probe_count = max(probe_count, 1)
        with torch.no_grad(), use_full_precision(measurements.values):
            probes = [step.simulate_probe(measurements, index) for index in range(probe_count)]
            self._first_responses = [signal + noise for _, signal, noise in probes]
            probe_moments = [self._measure_probe(*probe) for probe in probes]
            error_variance, noise_variance, squared_gain, overlap, energy = (
                torch.stack(samples).mean(0) / measurements.prior_scale
                for samples in zip(*probe_moments, strict=True)
            )
            # The probes have no mean. It is fitted separately, and counts as one kept coefficient.
            overlap[:, -1] += 1
            energy[:, -1] += 1
            band_gains = (overlap / energy).nan_to_num().clamp(0, 1)
            # The step scales the variance of white noise by its mean squared gain.
            input_noise_variance = noise_variance / squared_gain.clamp_min(_MIN_DIVISOR)
        self._relative_error = error_variance / step.contrast**2
        gains = self._bands.broadcast_to_coefficients(band_gains)
        variances = torch.cat([error_variance, input_noise_variance], 1)
        super().__init__(measurements, cache, variances, gains)

    def _measure_probe(self, probe: Tensor, signal: Tensor, noise: Tensor) -> list[Tensor]:
        """Compute the second moments of one probe.

        Returns:
            The ``(B, 1)`` variances of the error, the noise and the whitened signal, and the
            ``(B, BAND_COUNT)`` products of the whitened probe with the signal and with itself.
        """
        signal_coefficients = self._compute_white_coefficients(signal)
        probe_coefficients = self._compute_white_coefficients(probe)
        noise_variance = self.field_of_view.average_pixels(noise.square())
        squared_bias = self.field_of_view.average_pixels((signal - probe).square())
        squared_gain = signal_coefficients.square().flatten(1).mean(1, keepdim=True)
        overlap = self._average_planes(signal_coefficients * probe_coefficients)
        energy = self._average_planes(probe_coefficients.square())
        return [
            squared_bias + noise_variance,
            noise_variance,
            squared_gain,
            self._bands.groups.sum_groups(overlap),
            self._bands.groups.sum_groups(energy),
        ]

    def _average_planes(self, coefficients: Tensor) -> Tensor:
        """Average ``(B, ..., h, w)`` over the middle axes, and flatten it to ``(B, h·w)``."""
        return coefficients.reshape(len(coefficients), -1, self._prior_std.numel()).mean(1)

    def _compute_white_coefficients(self, images: Tensor) -> Tensor:
        """Compute the DCT of the whitened images within the field of view."""
        coefficients = self._cosine(images) / self._prior_std
        if self.field_of_view.is_complete:
            return coefficients
        white_images = self._cosine.transpose(coefficients)
        return self._cosine(self.field_of_view.apply_window(white_images))

    def _apply_prior_precision(self, images: Tensor) -> Tensor:
        return self._cosine.transpose(self._cosine(images) / self._prior_std.square())

    @override
    def compute_score(self, update: Update) -> Tensor:
        with use_full_precision(update.image):
            with torch.no_grad():
                responses = self._first_responses
                if update.measurements is not self._measurements:
                    _, signal, noise = self._step.simulate_probe(update.measurements)
                    responses = [signal + noise]
                scores = self._apply_prior_precision(torch.stack(responses))
                variance = self.field_of_view.average_pixels(scores.square().mean(0))
                expected_std = variance.sqrt().clamp_min(_MIN_DIVISOR).view_as(self.error_std)
            return self._apply_prior_precision(update.correction) / expected_std

    @override
    def project_correction(self, correction: Tensor) -> Tensor:
        prior_scale = self._relative_error.clamp(*_RELATIVE_VARIANCE_RANGE) / _STEP_FREEZING_RATIO
        amplitude = prior_scale * self._measurements.prior_scale
        measurements = replace(self._measurements, amplitude=amplitude)
        correction = self.field_of_view.subtract_mean(correction)
        with use_full_precision(correction):
            residual = self._step.operator.measure(correction)
            frozen_part, _ = self._step.compute_correction(residual, measurements)
            return correction - frozen_part

    @override
    def _compute_excess_energy(self, first_update: Update) -> Tensor:
        with torch.no_grad(), use_full_precision(first_update.image):
            energy = self._compute_white_coefficients(first_update.correction).square()
            return self._average_planes(energy) / self._measurements.prior_scale - self._gains


def build_conditioning(measurements: Measurements, cache: OperatorCache) -> Conditioning:
    """Compute the scales of a batch whose amplitude is fitted."""
    if isinstance(cache.operator, HadamardPatterns):
        return WalshConditioning(measurements, cache, cache.operator)
    return ProbedConditioning(measurements, cache)
