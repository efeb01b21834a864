"""Figures: image grids, the loss curve, and the report of a reconstruction.

The report draws what a ``Result`` holds: its images, calibrated measurements and diagnostics,
beside the raw readings. Only :func:`show_images` creates a pyplot figure.
"""

from spyrit_deepem.plotting.grids import show_images

__all__ = ["show_images"]
