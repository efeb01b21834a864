"""The data step with its prior scaled to the contrast of each image."""

from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor
from typing_extensions import override

from spyrit_deepem.acquisition.measurements import Measurements
from spyrit_deepem.operators.base import Operator
from spyrit_deepem.solvers.amplitude import VarianceBands
from spyrit_deepem.solvers.priors import DensePrior, Prior, StationaryPrior
from spyrit_deepem.solvers.probing import PriorProbe
from spyrit_deepem.solvers.steps import DataStep
from spyrit_deepem.solvers.systems.base import Eigenbasis
from spyrit_deepem.solvers.systems.products import gather_columns
from spyrit_deepem.utils.precision import use_full_precision
from spyrit_deepem.utils.tensors import CachedTensor, reshape_to_broadcast
from spyrit_deepem.utils.tracing import run_untraced

#: A pattern is constant if the image mean explains all but this fraction of its prior variance.
_MIN_CONTRAST_FRACTION = 1e-5
#: Directions with a smaller eigenvalue, relative to the largest, hold float32 round-off only.
_MIN_RELATIVE_EIGENVALUE = 1e-11
#: An eigenvector with this fraction of the energy of a flat image's measurements is the mean's.
_MEAN_ENERGY_FRACTION = 0.5
#: The round-off of a measurement, in machine epsilons of the image mean.
_ROUND_OFF_EPSILONS = 16
#: A mean whose squared error is this many times the prior variance of a pixel is no better than
#: zero: the mean of a photograph is two to three standard deviations of its pixels.
_MAX_MEAN_ERROR_RATIO = 8
#: The white level is the mean of one pixel in this many, the brightest.
_PIXELS_PER_WHITE_PIXEL = 100
#: An image with a lower white level is black, and gets a level of 1.
_MIN_WHITE_LEVEL = 1e-15
#: The DCT index ``side / 8`` has a period of 16 pixels.
_CONTRAST_INDEX_DIVISOR = 8


class _ContrastBasis:
    """An eigenbasis of G without the eigenvector of the image mean.

    Attributes:
        eigenvalues: ``(K,)``: the prior variance along each remaining eigenvector.
        bands: Those eigenvectors, grouped by eigenvalue.
    """

    def __init__(self, basis: Eigenbasis, operator: Operator) -> None:
        eigenvalues = basis.eigenvalues.value
        flat_energy = basis.project(operator.get_flat_response(eigenvalues))[0].square()
        is_contrast = flat_energy <= _MEAN_ENERGY_FRACTION * flat_energy.sum()
        indices = is_contrast.nonzero()[:, 0]
        is_significant = eigenvalues > _MIN_RELATIVE_EIGENVALUE * eigenvalues.max()
        self._basis = basis
        self._indices = CachedTensor(indices)
        self.eigenvalues = CachedTensor((eigenvalues * is_significant)[indices])
        self.bands = VarianceBands(self.eigenvalues.value)

    def project_residual(self, residual: Tensor) -> Tensor:
        """Compute the ``(B, K)`` coordinates of a ``(B, M)`` residual."""
        return gather_columns(self._basis.project(residual), self._indices)


class AdaptiveStep(DataStep):
    """A data step that needs no units, because it fits the prior's amplitude to each image.

    Args:
        operator: The patterns, or any other linear operator.
        solver: ``"exact"``, ``"taylor"`` or ``"diagonal"``.
        taylor_order: The order of the Taylor series.
        prior: The covariance up to a factor; by default, the built-in prior.

    Raises:
        TypeError: If ``prior`` is neither a ``StationaryPrior`` nor a ``DensePrior``.
        ValueError: If ``prior`` is for another image shape.
    """

    prior: StationaryPrior | DensePrior

    def __init__(
        self,
        operator: Operator,
        solver: str = "exact",
        taylor_order: int = 1,
        prior: StationaryPrior | DensePrior | None = None,
    ) -> None:
        if not isinstance(prior, StationaryPrior | DensePrior | None):
            raise TypeError(
                f"prior must be a StationaryPrior or a DensePrior, got {type(prior).__name__}"
            )
        if prior is not None and prior.shape != operator.shape[-2:]:
            raise ValueError(
                f"the prior is for images of shape {prior.shape}, got {operator.shape}"
            )
        super().__init__(operator, prior, solver, taylor_order)
        self._bands: VarianceBands | None = None

    @cached_property
    @run_untraced
    def contrast(self) -> float:
        """The prior's standard deviation at a period of 16 pixels, a unit that suits every size."""
        row, column = (side // _CONTRAST_INDEX_DIVISOR for side in self.prior.shape)
        return float(self.prior.spectrum[row, column].sqrt())

    @cached_property
    @run_untraced
    def _mean_variance(self) -> float:
        """The prior variance of the image mean."""
        return float(self.prior.spectrum[0, 0]) / self.operator.pixel_count

    @cached_property
    @run_untraced
    def _pixel_variance(self) -> float:
        return float(self.prior.spectrum.mean())

    @cached_property
    @run_untraced
    def _probe(self) -> PriorProbe:
        return PriorProbe(self.operator, self.prior.spectrum)

    @cached_property
    @run_untraced
    def _contrast_basis(self) -> _ContrastBasis | None:
        basis = self.system.build_eigenbasis()
        return None if basis is None else _ContrastBasis(basis, self.operator)

    def get_contrast_variances(self, like: Tensor) -> Tensor:
        """Return the ``(M,)`` prior variance of each measurement for a known image mean."""
        variances = self.system.get_diagonal(like).detach()
        squared_response = self.operator.get_flat_response(like).detach().square().mean(0)
        contrast_variances = variances - self._mean_variance * squared_response
        return contrast_variances.where(contrast_variances > _MIN_CONTRAST_FRACTION * variances, 0)

    def get_bands(self, like: Tensor) -> VarianceBands:
        """Return the patterns, grouped by :meth:`get_contrast_variances`."""
        if self._bands is None:
            self._bands = self._build_bands(like)
        return self._bands

    @run_untraced
    def _build_bands(self, like: Tensor) -> VarianceBands:
        if torch.compiler.is_exporting():
            like = torch.zeros(1, 1, dtype=like.dtype, device=like.device)
        return VarianceBands(self.get_contrast_variances(like).cpu().double())

    def decorrelate_residual(self, residual: Tensor) -> tuple[Tensor, Tensor]:
        """Project a residual on the eigenvectors of G, except that of the image mean.

        With white noise of variance ``s`` and the amplitude ``a``, coordinate ``k`` has the
        variance ``a * eigenvalues[k] + s``. The coordinates are uncorrelated if G is factorised,
        and weakly correlated for Fourier scans, line scans and large partial Hadamard scans.

        Args:
            residual: ``(B, M)``: the residual of a flat image, with no measurement missing.

        Returns:
            The ``(K,)`` eigenvalues and the ``(B, K)`` coordinates, where K is M or M - 1.

        Raises:
            ValueError: If the operator is matrix-free.
        """
        basis = self._contrast_basis
        if basis is None:
            raise ValueError("a matrix-free operator has no eigenbasis")
        with use_full_precision(residual):
            return basis.eigenvalues.cast_like(residual), basis.project_residual(residual)

    def _estimate_amplitude(self, measurements: Measurements) -> Tensor:
        """Fit the ``(B, 1)`` amplitude in the cheapest basis where G is nearly diagonal."""
        residual = self.compute_flat_residual(measurements)
        if self.system.is_nearly_diagonal:
            return self.get_bands(residual).fit_residual(residual, measurements)
        basis = self._contrast_basis
        if basis is None:
            return self._probe.fit_amplitude(self.system, residual, measurements)
        coordinates = basis.project_residual(residual)
        energy = basis.bands.sum_groups(coordinates.square())
        amplitude = basis.bands.fit(energy, measurements.mean_variance)
        if measurements.is_pooled:
            return amplitude
        # A missing measurement would leak the strong eigenvectors into the weak ones.
        is_incomplete = measurements.variance.amax(1) == torch.inf
        if is_incomplete.any():
            amplitude[is_incomplete] = self._probe.fit_amplitude(
                self.system, residual[is_incomplete], measurements[is_incomplete]
            )
        return amplitude

    def _is_mean_undetermined(self, measurements: Measurements, amplitude: Tensor) -> Tensor:
        """Test whether the patterns sum to so little that a least-squares mean is mostly error."""
        values = measurements.values
        response = self.operator.get_flat_response(values).expand_as(values)
        squared_norm = response.square().sum(1, keepdim=True)
        weights = (response / squared_norm).nan_to_num(0, 0, 0)
        noise_error = measurements.mean_variance * weights.square().sum(1, keepdim=True)
        squared_error = self._probe.compute_prior_variance(weights) + noise_error / amplitude
        return squared_error > _MAX_MEAN_ERROR_RATIO * self._pixel_variance

    @override
    def fit_amplitude(self, measurements: Measurements) -> Measurements:
        """Return the measurements with the maximum-likelihood amplitude of the prior.

        A mean that the operator cannot determine is set to zero. Measurements that already have an
        amplitude are returned unchanged.
        """
        if measurements.amplitude is not None:
            return measurements
        with torch.no_grad(), use_full_precision(measurements.values):
            amplitude = self._estimate_amplitude(measurements)
        mean = measurements.mean
        displayed_patterns = self.operator.line_patterns or self.operator
        if not displayed_patterns.has_redundant_sums:
            with torch.no_grad(), use_full_precision(mean):
                is_undetermined = self._is_mean_undetermined(measurements, amplitude)
            mean = mean.masked_fill(is_undetermined, 0)
        # In a flat scene without noise, round-off would otherwise count as a huge residual.
        round_off = _ROUND_OFF_EPSILONS * torch.finfo(amplitude.dtype).eps
        amplitude.addcmul_(mean.detach(), mean.detach(), value=round_off**2)
        return replace(measurements, mean=mean, amplitude=amplitude)

    def simulate_probe(
        self, measurements: Measurements, index: int = 0
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Apply the step to an image that is typical of the prior, and separately to noise.

        Args:
            measurements: The measurements, for their noise variance and amplitude.
            index: Selects one of several independent draws.

        Returns:
            That image, its noiseless reconstruction, and the reconstruction of the noise, each of
            shape ``(B, *shape)``.
        """
        scale = reshape_to_broadcast(measurements.prior_scale.sqrt(), self.operator.shape)
        probe = scale * self._probe.get_image(measurements.values, index)
        signal, _ = self.compute_correction(self.operator.measure(probe), measurements)
        # Noise has the even seeds, and probes have the odd ones.
        noise_values = measurements.simulate_noise(2 * index)
        noise, _ = self.compute_correction(noise_values, measurements)
        return probe, signal, noise

    def estimate_error_std(self, measurements: Measurements) -> Tensor:
        """Estimate the ``(B,)`` posterior standard deviation of a pixel, from the probe's error."""
        with torch.no_grad(), use_full_precision(measurements.values):
            probe, signal, noise = self.simulate_probe(measurements)
            squared_error = (signal - probe).square() + noise.square()
            return squared_error.flatten(1).mean(1).sqrt()

    def estimate_white_level(self, measurements: Measurements) -> Tensor:
        """Estimate α as ``(B, 1)``, by the mean of the brightest percent of the linear image."""
        with torch.no_grad():
            update = self(self.fit_amplitude(measurements))
        pixels = update.image.flatten(1).abs()
        white_count = max(1, pixels.shape[1] // _PIXELS_PER_WHITE_PIXEL)
        level = pixels.topk(white_count).values.mean(1, keepdim=True)
        return level.where(level > _MIN_WHITE_LEVEL, 1)


def build_data_step(
    operator: Operator, prior: Prior | None, solver: str, taylor_order: int
) -> DataStep:
    """Build a step with ``prior`` as given or, for None, with the built-in prior made adaptive.

    Args:
        operator: The measurement operator.
        prior: The covariance of the image, or None.
        solver: ``"exact"``, ``"taylor"`` or ``"diagonal"``.
        taylor_order: The order of the Taylor series.

    Raises:
        ValueError: If the solver is unknown, or does not support the operator.
    """
    if prior is None:
        return AdaptiveStep(operator, solver, taylor_order)
    return DataStep(operator, prior, solver, taylor_order)
