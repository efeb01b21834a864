r"""The reconstruction methods that the suites compare, each as a function of a scan.

- ``methods`` wraps our models: self-calibrated, or in the papers' protocol with a known α.
- ``total_variation`` minimises :math:`\|A f - y\|^2 / 2 + \lambda \|\nabla f\|_{2,1}` (Rudin, Osher
  and Fatemi, Physica D 60, 1992) by deepinv's FISTA, with :math:`\lambda` tuned on training images.
- ``dcnet`` trains SPyRiT's ``DCNet``: one diagonal data step, followed by a U-Net.
- ``trainer`` trains that and the networks of both papers, on the same images with one budget.
"""
