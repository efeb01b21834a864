r"""The Bayesian data step of Deep EM: its priors, its linear systems and the loop around it.

For :math:`m = H f + \varepsilon` with :math:`\varepsilon \sim N(0, V)`, and the Gaussian prior
:math:`N(f_0, a \Sigma)` about the current estimate, the posterior mean is

.. math:: \bar f = f_0 + \Sigma H^\top (H \Sigma H^\top + V / a)^{-1} (m - H f_0).

The amplitude :math:`a` is fitted to each scan by maximum likelihood. The cost is the M×M solve:
each system uses the structure of one kind of operator to factorise it once for all :math:`a`, or to
precondition conjugate gradients. The diagonal approximation of that solve is from Lorente Mur et
al. (ISBI 2021), and the Taylor approximation from Amador et al.
"""
