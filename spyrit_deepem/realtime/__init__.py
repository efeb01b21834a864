r"""Reconstruction at video rates, through one ONNX graph.

For fixed patterns, every factorisation is a constant, so the reconstruction of a clean scan is a
fixed sequence of tensor operations from the readings :math:`y` to the image:

.. math:: (m, v, s) = \operatorname{calibrate}(y), \qquad \hat f = \operatorname{model}(m, v).

``torch.export`` traces that sequence from the modules that :func:`reconstruct` runs. Correcting a
fault takes a search, which a graph cannot contain. The graph instead returns the flag :math:`s`,
which marks a scan that may have a fault.
"""
