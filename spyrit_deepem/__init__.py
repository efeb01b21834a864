"""Deep EM reconstruction for single-pixel cameras.

Names are imported at first use, so that the command line starts without torch. Nothing here
imports SPyRiT or deepinv: see :mod:`spyrit_deepem.spyrit` and :mod:`spyrit_deepem.deepinv`.
"""

import lazy_loader

__version__ = "0.8.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
