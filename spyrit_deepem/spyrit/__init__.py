r"""Deep EM in SPyRiT: subclasses of its classes, in modules named after its modules.

A SPyRiT network simulates the counts :math:`y = g\,\mathrm{Poisson}(\alpha A f) + \mathcal{N}(\mu,
\sigma^2)` of an image :math:`f` (``acqu``), converts them to measurements :math:`m = H f + n` with
the diagonal noise covariance :math:`V` (``prep``), completes them (``tikho``) and denoises the
result (``denoi``). Deep EM (Lorente Mur et al., 2021) iterates the last two stages:

.. math:: \bar f = f + \Sigma H^\top (H \Sigma H^\top + V)^{-1} (m - H f), \qquad
    f = \mathcal{D}(\bar f)

This package only translates. ``layout`` converts the current patterns and the shapes of any
operator; ``prep`` and ``readings`` convert units and noise; ``priors`` and ``state`` convert
covariances and checkpoints. ``trainable`` differentiates the data step with respect to :math:`H`.
"""

from spyrit_deepem.spyrit.inverse import BayesianCompletion
from spyrit_deepem.spyrit.meas import HadamSplit2d
from spyrit_deepem.spyrit.nnet import PretrainedDenoiser
from spyrit_deepem.spyrit.noise import PoissonRange
from spyrit_deepem.spyrit.prep import UnsplitCalibrate
from spyrit_deepem.spyrit.recon import DeepEMNet

__all__ = [
    "BayesianCompletion",
    "DeepEMNet",
    "HadamSplit2d",
    "PoissonRange",
    "PretrainedDenoiser",
    "UnsplitCalibrate",
]
