r"""Deep EM in deepinv: a physics, reconstructors, a denoiser and a data fidelity.

deepinv models a scan as :math:`y = N(A x)`, and passes the physics with
every batch. ``problem`` converts both to measurements :math:`m = H x + n` with a diagonal noise
covariance :math:`V`: Walsh coefficients for a Hadamard camera, and a matrix-free operator for any
other linear physics or stack. For a prior covariance :math:`\Sigma`, the data step is a proximal
operator, so Deep EM (Lorente Mur et al., 2021) is half-quadratic splitting:

.. math:: \bar x = \arg\min_u \|m - H u\|_{V^{-1}}^2 + \|u - x\|_{\Sigma^{-1}}^2, \qquad
    x = \mathcal{D}(\bar x)

``models`` runs that iteration. ``optim`` and ``denoiser`` offer its two halves to deepinv's own
optimisers, and ``physics`` is the split camera that deepinv lacks.
"""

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
