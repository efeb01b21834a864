r"""From detector readings to measurements with a noise variance, without any calibration data.

One model describes the readings of every operator and layout:

.. math::

    y_t = \mathrm{response}\big(g_{\mathrm{phase}(t)} \, \ell_t \, (A x)_{\pi(t)} + o_t\big) + e_t

:math:`A` holds the displayed patterns, and :math:`\pi` assigns one to each reading. :math:`g` is
the gain of each phase, :math:`\ell` the lamp, and :math:`o` the offset. The response may lag and
be non-linear. The noise :math:`e_t` has a variance for each reading.

The image :math:`x` is marginalised under the Gaussian prior of the data step. The readings are then
Gaussian, and their likelihood decides every fault, at the one false-alarm probability in
:mod:`.significance`. Pair sums and repeats are directions without prior variance, so they carry
the most evidence. A parameter that the readings do not determine keeps its default.

============================  ==========================  ====================================
part of the model             estimate                    module
============================  ==========================  ====================================
:math:`\pi` and the polarity  evidence of each sequence   :mod:`.model.sequence`
:math:`g` and the response    generalised least squares   :mod:`.model.terms`
:math:`\ell` and :math:`o`    a Gaussian process          :mod:`.model.modulation`
:math:`e_t`                   heavy tails, and bursts     :mod:`.model.reading_noise`
the stationary noise          sums, or the spectrum       :mod:`.noise.choice`
a fault or an unusual scene   gradients, non-negativity   :mod:`.model.confirmation`
============================  ==========================  ====================================

:func:`.pipeline.calibrate` converts a whole batch as an ideal rig's, in torch. :mod:`.screening`
tests it, and :mod:`.model.repair` fits the model to each suspect scan, in float64 on the CPU.
"""
