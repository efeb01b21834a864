r"""The suites of ``spyrit-deepem benchmark``, their baselines, and the benchopt directory.

A suite applies several methods to the same cases, and reports one score or one time for each
combination. A simulated case is a scan of images :math:`f` in [0, 1], with a fixed seed:

.. math:: y = \mathrm{Poisson}(\alpha H^\pm f)

The default protocol is that of the Taylor paper's Table 1 (see ``docs/citing.md``): 64×64 pixels,
a quarter of the Hadamard patterns, and the mean over the images of

.. math:: \mathrm{PSNR} = -10 \log_{10} \left( \lVert \hat f - f \rVert^2 / N \right)

A time is the median after a warm-up call, and a peer is timed in the same process.

- :mod:`.table` has the loop over rows and columns, and each module of :mod:`.suites` its tables.
- :mod:`.case` expresses a case in each framework, and :mod:`.workloads` has the calls to time.
- :mod:`.scoring` has the scores, :mod:`.baselines` the peers, and :mod:`.faults` the faulty rigs.
"""
