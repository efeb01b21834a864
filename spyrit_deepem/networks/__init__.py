r"""The models: learned denoisers around the data step, and their checkpoints.

A model maps measurements :math:`m = H f + \varepsilon`, with the noise variance :math:`v`, to an
image by K iterations of Deep EM (Lorente Mur et al., ISBI 2021):

.. math:: \bar f_k = S_k(f_{k-1}; m, v), \qquad f_k = D_k(\bar f_k).

:math:`S_k` is a data step of :mod:`~spyrit_deepem.solvers`. In the shipped models, :math:`D_k` adds
a U-Net's output times the expected error of the linear step. Every input of that network is
relative to the scan's own contrast and noise, so one set of weights serves all units, light levels,
sizes and operators. A last head predicts the root mean square error of each pixel. The papers'
networks and users' denoisers are models too, for one range of values.
"""
