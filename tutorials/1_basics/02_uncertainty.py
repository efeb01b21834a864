"""
Uncertainty
===========

A denoised image does not show which of its details are reliable. With ``uncertainty=True``,
:func:`~spyrit_deepem.reconstruct` also predicts the standard deviation of each pixel's error. This
tutorial draws that map, and checks the coverage of the intervals that it implies.
"""

# %%
# Predict the error
# -----------------
# Errors are largest at edges and in fine texture, which a dim, subsampled scan does not resolve.
import matplotlib.pyplot as plt
import numpy as np

import spyrit_deepem as em

alpha = 10
truth = em.samples.photograph("camera", 128).numpy()
scan = em.simulate(truth, em.HadamardPatterns(128, 4096), alpha)
result = em.reconstruct(scan, uncertainty=True)

panels = [
    ("Image", result.image, "gray", alpha),
    ("Predicted standard deviation", result.std, "magma", alpha / 4),
    ("Absolute error", abs(result.image - alpha * truth), "magma", alpha / 4),
]
figure, axes_row = plt.subplots(1, 3, figsize=(10, 3), layout="constrained")
for axes, (title, image, colormap, maximum) in zip(axes_row, panels, strict=True):
    artist = axes.imshow(image, cmap=colormap, vmin=0, vmax=maximum)
    axes.set(title=title, xticks=[], yticks=[])
    figure.colorbar(artist, label="counts per pixel")

# %%
# Check the coverage
# ------------------
# A 90 % interval from :meth:`~spyrit_deepem.Result.interval` should contain 90 % of the pixels.
images = em.samples.photographs(24, 64).numpy()
patterns = em.HadamardPatterns(64, 1024)
levels = np.linspace(0.1, 0.99, 12)

figure, axes = plt.subplots(figsize=(5, 4), layout="constrained")
for alpha in (2, 10, 50):
    result = em.reconstruct(em.simulate(images, patterns, alpha), uncertainty=True)
    true_counts = alpha * images
    coverages = []
    for level in levels:
        lower_bound, upper_bound = result.interval(level)
        coverages.append(np.mean((lower_bound <= true_counts) & (true_counts <= upper_bound)))
    axes.plot(100 * levels, 100 * np.array(coverages), "o-", label=f"α = {alpha}")
axes.plot([0, 100], [0, 100], "k--", label="ideal")
axes.set(xlabel="nominal level (%)", ylabel="pixels inside the interval (%)")
axes.legend()

# %%
# The errors have heavier tails than a normal distribution, so the narrow intervals are
# conservative. The map accounts for noise and for unmeasured detail. It does not account for
# errors in the model of the instrument, such as a wrong pattern order or a moving scene.
# For the mean of a region, use :meth:`~spyrit_deepem.Result.measure_regions` instead.
#
# Use your own data
# -----------------
# Repeat the check on images of your specimens, read by ``em.read_squares(directory, 64)``.
