"""
A faulty rig and its diagnostics
================================

A home-built camera outputs volts with an offset, its lamp fades, and some readings are corrupted.
None of this has to be declared. The two readings of every Hadamard pattern add up to the same flux,
so their sums reveal the noise and most faults. This tutorial simulates such a rig, and shows what
:func:`~spyrit_deepem.reconstruct` corrects and reports.
"""

# %%
# Simulate the faults
# -------------------
# The lamp fades by 20 %, the negative patterns receive 3 % more light than the positive ones, and
# three readings are hit by electrical spikes.

# sphinx_gallery_thumbnail_number = 2
import matplotlib.pyplot as plt
import torch

import spyrit_deepem as em
from spyrit_deepem.plotting import show_images

torch.manual_seed(0)
alpha = 100
truth = em.samples.photograph("camera", 64)
patterns = em.HadamardPatterns(64, 2048)
photodiode = em.Detector(gain=2e-5, dark=0.35, read_std=2e-3)

photons = alpha * patterns.light(truth)
photons *= torch.linspace(1, 0.8, len(photons))
photons[1::2] *= 1.03
volts = photodiode.record(photons)
volts[[700, 1901, 3300]] += 0.4

figure, axes = plt.subplots(figsize=(8, 2.8), layout="constrained")
axes.plot(volts[0::2] + volts[1::2], ".", markersize=2)
axes.set(xlabel="pattern index", ylabel="sum of the pair (V)")

# %%
# Reconstruct, and read the diagnostics
# -------------------------------------
# Each :class:`~spyrit_deepem.Diagnostic` gives the kind of a fault, its size, the affected
# readings, and whether it was corrected or only suspected. ``corrections=False`` uses the readings
# unchanged.
scan = em.Acquisition(volts, patterns)
result = em.reconstruct(scan)
for diagnostic in result.diagnostics:
    print(diagnostic)

white_level = alpha * photodiode.gain
images = {
    "Pseudo-inverse": patterns.pseudo_inverse(volts[0::2] - volts[1::2]) / white_level,
    "corrections=False": em.reconstruct(scan, corrections=False).image / white_level,
    "Default": result.image / white_level,
}
show_images(images, truth)

# %%
# Inspect the report
# ------------------
# :meth:`~spyrit_deepem.Result.plot` shows the evidence on one page, as does ``--report`` on the
# command line.
result.plot()

# %%
# Repair a lost reading
# ---------------------
# If the rig misses one trigger, every later reading is assigned to the wrong pattern. The
# diagnostic estimates the index of the loss, and the readings are shifted back.
recorded_volts = torch.cat([volts[:1001], volts[1002:], volts[-1:]])
shifted_scan = em.Acquisition(recorded_volts, patterns)
repaired = em.reconstruct(shifted_scan)
print(repaired.diagnostics[0])

images = {
    "corrections=False": em.reconstruct(shifted_scan, corrections=False).image / white_level,
    "Default": repaired.image / white_level,
}
show_images(images, truth)

# %%
# Detect a wrong pattern order
# ----------------------------
# A file of raw readings does not record its pattern order. A wrong order cannot be corrected, but
# it is reported when the energy of the patterns contradicts it.
mislabelled_scan = em.Acquisition(volts, em.HadamardPatterns(64, 2048, order="raster"))
for diagnostic in em.reconstruct(mislabelled_scan).diagnostics:
    if not diagnostic.corrected:
        print(diagnostic)

# %%
# Use your own data
# -----------------
# ``spyrit-deepem reconstruct readings.csv --size 64 --order zigzag -o image.tif --report`` prints
# the same diagnostics, and stores them in the output file. It exits with status 3 if no image
# explains the readings.
