"""Deep EM in deepinv: a physics, reconstructors, a denoiser and a data fidelity."""

from spyrit_deepem.deepinv.denoiser import PretrainedDenoiser
from spyrit_deepem.deepinv.models import DeepEM, LinearEM
from spyrit_deepem.deepinv.noise import LightLevelGenerator
from spyrit_deepem.deepinv.optim import BayesianFidelity
from spyrit_deepem.deepinv.physics import SplitHadamardCamera

__all__ = [
    "BayesianFidelity",
    "DeepEM",
    "LightLevelGenerator",
    "LinearEM",
    "PretrainedDenoiser",
    "SplitHadamardCamera",
]
