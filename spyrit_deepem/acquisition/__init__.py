r"""Scans, detectors, calibrated measurements and their simulation.

A detector of gain :math:`g`, dark level :math:`\mu` and read noise :math:`\sigma` records one
reading per displayed pattern, at :math:`\alpha` photons per white pixel:

.. math:: y = g \, \mathrm{Poisson}(\alpha H^\pm f) + N(\mu, \sigma^2).

The difference of a pair has no dark level, and its sum gives its variance (Lorente Mur, Leclerc,
Peyrin and Ducros, "Single-pixel image reconstruction from experimental data using neural
networks", Optics Express 29, 2021):

.. math:: m = y^+ - y^-, \qquad v = g \, (y^+ + y^- - 2 \mu) + 2 \sigma^2.

An ``Acquisition`` holds :math:`y` and :math:`H` in one of the ``layouts``, a ``Detector`` holds
:math:`(g, \mu, \sigma)`, and ``Measurements`` hold the :math:`m` and :math:`v` that
``calibration`` derives from them. ``simulate`` draws :math:`y`.
"""
