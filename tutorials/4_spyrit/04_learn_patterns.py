"""
Learn the patterns
==================

``DeepEMNet`` follows the matrix of its operator, and is differentiable with respect to it. This
tutorial trains 32 patterns for one kind of scene through the pretrained network, in a few seconds.
"""

# %%
# Start from random patterns
# --------------------------
# The network's own weights stay fixed. Each pattern is a row of ``acqu.H``.
import matplotlib.pyplot as plt
import torch
from spyrit.core import meas, noise, prep

import spyrit_deepem as em
from spyrit_deepem.plotting import show_images
from spyrit_deepem.spyrit import DeepEMNet

torch.manual_seed(0)
train_images, test_images = em.scenes.shapes(544, 16)[:, None].split(512)
acqu = meas.Linear(2 * torch.rand(32, 256) - 1, (16, 16), noise_model=noise.Gaussian(0.5))
net = DeepEMNet.pretrained(acqu, prep.Identity()).requires_grad_(False)
estimates = {"Random patterns": net(test_images)}

# %%
# Train
# -----
# ``net(x)`` passes gradients through the noise, which ``acqu(x)`` does not. Brighter patterns would
# always lower the error, so they are clamped to the range that a modulator can display.
optimizer = torch.optim.Adam([acqu.H.requires_grad_()], 0.1)
for _ in range(80):
    x = train_images[torch.randint(len(train_images), (16,))]
    optimizer.zero_grad()
    (net(x) - x).square().mean().backward()
    optimizer.step()
    with torch.no_grad():
        acqu.H.clamp_(-1, 1)

# %%
# Compare
# -------
acqu.H.requires_grad_(False)
estimates["Learned patterns"] = net(test_images)
for name, images in estimates.items():
    print(f"{name}: {em.metrics.psnr(images, test_images).mean():.1f} dB")
index = test_images.std((1, 2, 3)).argmax()
show_images({name: images[index] for name, images in estimates.items()}, test_images[index])

# %%
# The first learned patterns, from −1 (black) to 1 (white):
figure, all_axes = plt.subplots(1, 8, figsize=(8, 1.1), layout="constrained")
for axes, pattern in zip(all_axes, acqu.H[:8], strict=True):
    axes.imshow(pattern.view(16, 16), cmap="gray", vmin=-1, vmax=1)
    axes.set_axis_off()

# %%
# Use your own operator
# ---------------------
# ``LinearSplit`` measures with ``acqu.A``, so train that matrix, and clamp it to [0, 1]. In
# deepinv, ``DeepEM`` is differentiable with respect to any tensor that ``physics.A`` uses.
