r"""Deep EM reconstruction for single-pixel cameras.

A camera displays patterns :math:`H^\pm` and counts the photons that the scene :math:`f` sends
through each. The differences of complementary readings are the measurements:

.. math:: y = \mathrm{Poisson}(\alpha H^\pm f), \qquad
    m = (y^+ - y^-) / \alpha \approx N(H f, V).

There are usually fewer measurements than pixels. Deep EM (Lorente Mur, Bataille, Peyrin and Ducros,
ISBI 2021) alternates the posterior mean under a Gaussian prior with a learned denoiser :math:`D`:

.. math:: \bar f = f + \Sigma H^\top (H \Sigma H^\top + V)^{-1} (m - H f), \qquad f = D(\bar f).

:func:`read` gives :math:`y` and :math:`H`, and :func:`reconstruct` estimates :math:`m`, :math:`V`
and the scale of :math:`\Sigma` from the scan itself.

Names are imported at first use, so that the command line starts without torch. Nothing here
imports SPyRiT or deepinv: see :mod:`spyrit_deepem.spyrit` and :mod:`spyrit_deepem.deepinv`.
"""

import lazy_loader

__version__ = "0.8.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
