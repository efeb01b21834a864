r"""Generated scenes with values in [0, 1], for training, tests and examples.

Photographs lack the sparse, binary and spectral scenes of a laboratory. These are drawn from a
seed, so they need no download, and a model can be scored on seeds that it was not trained on.

- ``cells`` are fluorescent ellipses with membranes and spots.
- ``shapes`` occlude one another, as in the dead leaves model (Lee, Mumford and Huang, IJCV 41,
  2001).
- ``targets`` are text masks, bar charts, Siemens stars, beads and filaments.
- ``spectral_cube`` is the linear mixture :math:`f_\lambda = \sum_k s_k(\lambda) \, a_k` of four
  smooth spectra :math:`s_k`, with abundance maps :math:`a_k`.
"""

from spyrit_deepem.scenes.lab_targets import targets
from spyrit_deepem.scenes.specimens import cells, shapes, spectral_cube

__all__ = ["cells", "shapes", "spectral_cube", "targets"]
