"""
From a scan to a published number
=================================

A denoised image is for viewing: it reduces the contrast of faint objects.
:meth:`~spyrit_deepem.Result.measure_regions` gives means without that bias, with error bars. This
tutorial measures a faint disk and two reflectance spectra, and then plans a longer scan.
"""

# %%
# A faint disk
# ------------
# The disk has a brightness of 0.2 on a background of 0.1. It is scanned 30 times in dim light.
import matplotlib.pyplot as plt
import numpy as np

import spyrit_deepem as em

rows, columns = np.mgrid[:64, :64]
faint_disk = (rows - 16) ** 2 + (columns - 46) ** 2 <= 5**2
bright_disk = (rows - 40) ** 2 + (columns - 22) ** 2 <= 10**2
scene = 0.1 + 0.1 * faint_disk + 0.7 * bright_disk
patterns = em.HadamardPatterns(64, 1024)
alpha = 2
result = em.reconstruct(em.simulate(np.repeat(scene[None], 30, 0), patterns, alpha))
means = result.measure_regions(faint_disk)

figure, (image_axes, axes) = plt.subplots(
    1, 2, figsize=(10, 3.2), width_ratios=[1, 2], layout="constrained"
)
image_axes.imshow(result.image[0], cmap="gray")
image_axes.contour(faint_disk, [0.5], colors="C0")
image_axes.set(title="One reconstruction", xticks=[], yticks=[])
axes.errorbar(range(30), means.mean[:, 0], means.std[:, 0], fmt="o", label="measure_regions")
axes.plot(result.image[:, faint_disk].mean(1), "x", label="mean of the image")
axes.axhline(0.2 * alpha, color="black", linestyle="--", label="truth")
axes.set(xlabel="scan", ylabel="counts per pixel")
figure.legend(loc="outside upper right", ncols=3)

# %%
# About two thirds of the error bars, of one standard error, contain the truth. The mean of the
# image is too low, and repeated scans would not reveal that.
#
# Reflectance spectra
# -------------------
# A scan of a white reference removes the lamp's spectrum and its uneven illumination.
wavelengths = np.linspace(420, 720, 48)
lamp = np.exp(-0.5 * ((wavelengths - 570) / 80) ** 2)[:, None, None] * (1 - rows / 128)
red = 0.05 + 0.7 / (1 + np.exp((600 - wavelengths) / 8))
green = 0.05 + 0.3 * np.exp(-0.5 * ((wavelengths - 540) / 20) ** 2)
reflectance = np.full(lamp.shape, 0.5)
reflectance[:, bright_disk] = red[:, None]
reflectance[:, faint_disk] = green[:, None]

sample = em.simulate(lamp * reflectance, patterns, 20, wavelengths=wavelengths, seed=0)
white = em.simulate(lamp, patterns, 20, wavelengths=wavelengths, seed=1)
spectra = em.reconstruct(sample, white=white).measure_regions([bright_disk, faint_disk])

figure, axes = plt.subplots(figsize=(7, 3.5), layout="constrained")
for mean, std, color in zip(spectra.mean.T, spectra.std.T, ["C3", "C2"], strict=True):
    axes.errorbar(wavelengths, mean, std, fmt=".", color=color)
axes.plot(wavelengths, np.transpose([red, green]), "k--", linewidth=1)
axes.set(title="Measured and true (dashed)", xlabel="wavelength (nm)", ylabel="reflectance")

# %%
# The error bars grow at both ends, where the lamp is dim.
#
# Plan the next scan
# ------------------
# For four times the duration of a pilot scan, a complete scan is far from the best.
pilot = em.simulate(em.samples.photograph("camera"), em.HadamardPatterns(64, 256), alpha=10)
figure = em.plan_scan(pilot, time_ratio=4).plot()

# %%
# Use your own data
# -----------------
# Replace each ``em.simulate`` by ``em.read(path)``, and write the table with
# ``spectra.save("spectra.csv")``. :doc:`/measurements` also covers dark scans, known spectra and
# blur.
