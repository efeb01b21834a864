r"""Simulated rigs with faults: a table of single faults, and a corpus of random combinations.

A fault changes the expected light :math:`\lambda_t` of reading :math:`t`, or distorts the counts:

.. math:: y = (d_k \circ \dots \circ d_1)(\mathrm{Poisson}(\lambda))

The random numbers and their sequence define the cases, so they never change: the results of
different releases then compare row by row.
"""
