r"""Numbers with error bars: the means of regions, reflectance and abundances.

A scan measures :math:`m = H f + n`, with independent noise of the variances :math:`v`. A denoised
image :math:`\hat f` is shrunk towards its prior, so its mean over a region with the weights
:math:`w` is biased. Split the weights into a measured and an unmeasured part,
:math:`w = H^\top a + u`, by least squares. The estimate

.. math:: t = a^\top m + u^\top \hat f

takes the first part from the measurements, and only the second from the image. It is the mean of
the data-consistent image :math:`\hat f + H^+ (m - H \hat f)`. Its error is
:math:`a^\top n + u^\top (\hat f - f)`. The variance of the first term is exact. That of the second
is the posterior variance of the linear data step, with the prior scaled to the local contrast.

That prior is independent of the region, but a region often traces an object, whose unmeasured edge
then coincides with :math:`u`. So the scene is also fitted with an added object :math:`c\,w`. If
that is likelier than no object and than a smoothed one, :math:`t` moves to its estimate.

A dark scan :math:`d` and known spectra :math:`E` act linearly on the measurements, before the
model: :math:`m - d`, and the weighted least-squares solution :math:`c` of :math:`m = E^\top c`. A
white scan divides the results, and its error is propagated to first order.
"""
