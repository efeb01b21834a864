r"""The estimate of every term of the model for one scan, in float64 NumPy arrays.

For the residual :math:`r` of a flat image, and its inverse covariance :math:`W` with the image
marginalised, a term with the columns :math:`C` has the estimate
:math:`(C^\top W C)^{-1} C^\top W r`. It is applied if :math:`r^\top W C` times that estimate
exceeds its chi-squared threshold. :mod:`.fit` iterates this with the variance of each reading, and
:mod:`.repair` adds the discrete hypotheses and the last check.
"""
