r"""Measurement operators, pattern orders and the transforms behind them.

An operator is the linear map :math:`m = H f` from an image of N pixels to M signed measurements,
with its adjoint. A camera displays only non-negative patterns, so it takes the readings
:math:`y^\pm = H^\pm f`, with :math:`H = H^+ - H^-`, or one reading per phase of a sinusoid.
Hadamard and Fourier patterns are applied by transforms, without an M×N matrix. Each operator
declares its structure, from which :mod:`~spyrit_deepem.solvers` selects a linear system.
"""
