r"""The variance :math:`s` of the stationary noise.

Redundant readings measure it directly. Otherwise it maximises the likelihood of the values, whose
variance along an eigenvector of the prior is :math:`a \lambda^\gamma + s`, and the quiet parts of
the image bound it. :mod:`.choice` selects among these and a declared detector.
"""
