"""File formats: scans, patterns, images, parameter files and results.

A reader converts a file as a rig or a spreadsheet saved it to this package's types, or raises an
error that names the cause. It executes no code from the file, and corrects no fault of the rig. A
writer is atomic, and replaces a file only on request.

===============  ==================================================================================
``scans``        readings and their patterns, from instruments, tables, arrays and traces
``patterns``     a rig's own pattern stack; ``frames`` writes the frames for its display
``images``       scenes and training images; ``annotations`` reads regions, kernels and spectra
``calibration``  a detector's parameters; ``priors`` has the covariances
``writing``      a result's ``Cube`` as ``.npz``, ImageJ or OME ``tiff``, ``envi`` or a ``preview``
``arrays``       the ``.npy``, ``.npz`` and ``.mat`` containers that the others use
===============  ==================================================================================

``docs/formats.md`` specifies the stored formats, and ``utils.formats`` has their versions.
"""
