"""Statistics of the prior and of the data step, from one simulated image.

They need only products with the operator, so they suit any operator and any missing measurements.
"""

import torch
from torch import Tensor

from spyrit_deepem.acquisition.measurements import Measurements
from spyrit_deepem.operators.base import Operator
from spyrit_deepem.operators.transforms import get_cosine_transform
from spyrit_deepem.solvers.amplitude import DETECTION_FACTOR, get_min_amplitude
from spyrit_deepem.solvers.systems.base import System, clamp_spectrum
from spyrit_deepem.utils.tensors import CachedTensor, generate_fixed_signs
from spyrit_deepem.utils.tracing import run_untraced

#: Each step of Fisher scoring costs three solves.
_MAX_SCORING_STEP_COUNT = 4
#: The amplitude only weights the next step, which a change below this factor hardly affects.
_CONVERGED_RATIO = 3
#: Probes have odd seeds and simulated noise has even ones, so that the two are independent.
_PROBE_SEED = 1


class PriorProbe:
    """A fixed zero-mean image whose DCT coefficients have exactly the prior's variances.

    Args:
        operator: The measurement operator.
        spectrum: ``(h, w)``: the prior variance of each DCT coefficient.
    """

    def __init__(self, operator: Operator, spectrum: Tensor) -> None:
        self._operator = operator
        self._cosine = get_cosine_transform((spectrum.shape[0], spectrum.shape[1]))
        variances = spectrum.clone()
        variances[0, 0] = 0
        precisions = clamp_spectrum(spectrum).reciprocal()
        precisions[0, 0] = 0
        self._variances = CachedTensor(variances)
        self._precisions = CachedTensor(precisions)
        self._images: dict[int, CachedTensor] = {}

    def get_image(self, like: Tensor, index: int = 0) -> Tensor:
        """Return the independent draw ``index``, in the dtype and on the device of ``like``."""
        if index not in self._images:
            self._images[index] = self._build_image(index)
        return self._images[index].cast_like(like)

    @run_untraced
    def _build_image(self, index: int) -> CachedTensor:
        std = self._variances.value.sqrt()
        signs = generate_fixed_signs(self._operator.shape, std, _PROBE_SEED + 2 * index)
        return CachedTensor(self._cosine.transpose(std * signs))

    def _compute_energy(self, images: Tensor, weights: CachedTensor) -> Tensor:
        energy = self._cosine(images).square() * weights.cast_like(images)
        return energy.flatten(1).sum(1, keepdim=True)

    def compute_prior_variance(self, weights: Tensor) -> Tensor:
        """Compute the ``(B, 1)`` variance of ``weights · H f`` for images of a known mean."""
        return self._compute_energy(self._operator.adjoint(weights), self._variances)

    def fit_amplitude(self, system: System, residual: Tensor, measurements: Measurements) -> Tensor:
        """Fit the ``(B, 1)`` amplitude of the prior by Fisher scoring.

        At the maximum of the likelihood, the whitened correction of the data step has the energy
        that the probe and simulated noise predict.

        Args:
            system: The linear system of the operator and the prior.
            residual: ``(B, M)``: the residual of a flat image.
            measurements: The measurements, for their noise variance.

        Returns:
            The positive amplitudes.
        """
        presence = measurements.variance.isfinite().to(residual.dtype)
        probes = self.get_image(residual).expand(len(residual), *self._operator.shape)
        signal = presence * self._operator.measure(probes)
        residual = presence * residual
        noise = measurements.simulate_noise()
        min_amplitude = get_min_amplitude(residual.dtype)
        signal_energy = signal.square().sum(1, keepdim=True).clamp_min(min_amplitude)
        signal_norm = signal_energy.sqrt()
        # The root of the summed squared eigenvalues of G; normalising first avoids an overflow.
        eigenvalue_norm = signal_norm * self.compute_prior_variance(signal / signal_norm).sqrt()
        floor = DETECTION_FACTOR * measurements.mean_variance / eigenvalue_norm
        floor = floor.nan_to_num(posinf=0).clamp_min(min_amplitude)
        residual_energy = residual.square().sum(1, keepdim=True)
        amplitude = torch.fmax(residual_energy / signal_energy, floor)

        def compute_whitened_energy(values: Tensor, variance: Tensor) -> Tensor:
            correction = system.compute_image(system.solve(values, variance))
            return self._compute_energy(correction, self._precisions)

        is_active = torch.ones_like(amplitude, dtype=torch.bool)
        for _ in range(_MAX_SCORING_STEP_COUNT):
            variance = measurements.variance / amplitude
            excess = compute_whitened_energy(residual, variance)
            excess -= compute_whitened_energy(noise, variance)
            updated_amplitude = torch.fmax(
                excess / compute_whitened_energy(signal, variance), floor
            )
            ratio = torch.maximum(updated_amplitude / amplitude, amplitude / updated_amplitude)
            # Converged images are frozen, so that a result does not depend on its batch.
            amplitude = torch.where(
                is_active & updated_amplitude.isfinite(), updated_amplitude, amplitude
            )
            is_active &= ratio > _CONVERGED_RATIO
            if not is_active.any():
                break
        return amplitude
