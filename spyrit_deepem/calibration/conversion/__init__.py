r"""From readings, corrected or as they are, to the measurements :math:`m = H x + e` of a data step.

The readings of each group are demodulated, the passes are averaged, and the flux is separated from
the dark level. :mod:`.face_value` follows SPyRiT's convention instead of the scan's evidence.
"""
