r"""Scan readers: from the files that a rig wrote to an :class:`Acquisition`.

A scan is readings :math:`y_t = g \langle p_t, f \rangle + d + n_t` of the displayed patterns
:math:`p_t`, in the sequence of time. An instrument's files record :math:`p_t`; each instrument has
a module. For raw counts, the user describes the patterns, and the data pass through three types:

1. A ``Table`` has the cells of a text file or an array. Only the selected columns are parsed, and
   the samples of a trace are integrated to one reading per pattern.
2. An ``Arrangement`` assigns those numbers to readings, channels and frames. Where several fit, the
   density of the readings under the image prior decides (Bayesian model comparison; MacKay,
   *Information Theory, Inference, and Learning Algorithms*, 2003, chapter 28).
3. The ``Acquisition`` has the passes of the chosen arrangement.

Readers correct no fault of the rig; that is the job of ``calibration``.
"""
