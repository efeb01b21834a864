"""Our reconstructors as functions of a scan and its light level, so that suites can swap them."""

from collections.abc import Callable

import torch
from torch import Tensor

from spyrit_deepem.acquisition.detector import Detector
from spyrit_deepem.acquisition.scan import Acquisition
from spyrit_deepem.calibration.readings import CalibrationOptions, Readings
from spyrit_deepem.networks.model import Model
from spyrit_deepem.networks.papers import PaperModel
from spyrit_deepem.operators.hadamard import HadamardPatterns
from spyrit_deepem.pipeline import PipelineOptions, run_pipeline
from spyrit_deepem.reconstruction import reconstruct
from spyrit_deepem.solvers.cache import get_operator_cache
from spyrit_deepem.solvers.priors import Prior, StationaryPrior

#: Maps a scan and its α to images in [0, 1], on the CPU.
Method = Callable[[Acquisition, float], Tensor]


def build_self_calibrated_method(model: str | Model, device: str = "cpu") -> Method:
    """Wrap :func:`reconstruct`, which receives neither α nor the detector; α scales its output."""

    def reconstruct_scan(scan: Acquisition, alpha: float) -> Tensor:
        return torch.from_numpy(reconstruct(scan, model, device=device).image) / alpha

    return reconstruct_scan


def build_published_method(model: Model, device: str = "cpu") -> Method:
    """Wrap a model in the papers' protocol: α is known, and variances come from the counts."""
    model = model.to(device).eval()
    options = PipelineOptions(CalibrationOptions(face_value=True, pool_variance=False))

    @torch.no_grad()
    def reconstruct_scan(scan: Acquisition, alpha: float) -> Tensor:
        counts = scan.get_count_rows(slice(None)).to(device)
        detector = Detector().broadcast_to_rows((len(counts),), counts)
        unit = torch.full_like(detector.gain, alpha)
        readings = Readings(counts, detector=detector, unit=unit, is_normalized=True)
        output = run_pipeline(readings, get_operator_cache(scan.patterns), model, options)
        return output.image.view(*scan.batch_shape, *scan.patterns.shape).cpu()

    return reconstruct_scan


def build_linear_model(step_name: str, patterns: HadamardPatterns, prior: Prior) -> PaperModel:
    """Build the papers' first data step without a denoiser.

    Args:
        step_name: The name of a solver, or ``"pseudo-inverse"``.
        patterns: The patterns of the scans.
        prior: The prior covariance.
    """
    is_stationary = isinstance(prior, StationaryPrior)
    indices = patterns.indices.tolist()
    model = PaperModel(patterns.shape, indices, step_name, stationary=is_stationary)
    return model.set_prior(prior).eval()
