r"""Joint reconstruction of related images: the channels of a cube, and the frames of a video.

The L images :math:`F` share one operator. Divided by their noise, their measurements are

.. math:: Y = F H^\top + E, \qquad F \approx S C,

where :math:`E` is white, and the :math:`L \times r` matrix :math:`S` has orthonormal columns. The
rows of :math:`S^\top Y` measure the r component images :math:`C` with the noise of one image and
the signal of many. A model reconstructs them, and :math:`S` maps them back (``subspace``).

=========  ===================================================  ==================================
images     :math:`S`                                            what :math:`S C` does not explain
=========  ===================================================  ==================================
channels   the singular vectors of :math:`Y` above the noise    is added as linear images
           edge :math:`\sqrt L + \sqrt M` (``low_rank``)        (``band_search``, ``bands``)
frames     the lower half of a DCT over a window (``frames``)   keeps its separate reconstruction
=========  ===================================================  ==================================

In both cases, matched filters find local features in the residual (``patches``), and the images
are reconstructed separately if their marginal likelihood is higher so (``model_selection``).

The bias of singular vectors near the edge follows Benaych-Georges and Nadakuditi, "The singular
values and vectors of low rank perturbations of large rectangular random matrices", J. Multivariate
Analysis 111, 2012. The subspace iteration follows Halko, Martinsson and Tropp, "Finding structure
with randomness", SIAM Review 53, 2011.
"""
