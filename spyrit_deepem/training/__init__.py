r"""Training of the shipped architecture and of the papers' networks, and fitting of priors.

Each step simulates noisy scans of random crops :math:`f`. The papers' networks minimise the mean
squared error. The shipped architecture minimises its error relative to that of the linear image
:math:`\bar f`, so that every operator and light level has the same weight, and its error estimate
:math:`s` minimises the Gaussian negative log-likelihood:

.. math:: \log \left( \frac{\|\hat f - f\|^2}{\|\bar f - f\|^2} + c \right), \qquad
    \sum_i \frac{(\hat f_i - f_i)^2}{2 s_i^2} + \log s_i.

The optimiser is SOAP (Vyas et al., 2024). A run keeps the weights that score best on held-out
images.
"""

from spyrit_deepem.training.fit_prior import fit_prior
from spyrit_deepem.training.methods import METHODS
from spyrit_deepem.training.run import train
from spyrit_deepem.training.settings import Settings

__all__ = ["METHODS", "Settings", "fit_prior", "train"]
