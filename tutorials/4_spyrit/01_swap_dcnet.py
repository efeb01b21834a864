"""
Replace DCNet by DeepEMNet
==========================

A SPyRiT pipeline keeps its operator, its noise model and its preprocessing. One line changes, and
the pipeline no longer requires a covariance or a trained denoiser.
"""

# %%
# The original pipeline
# ---------------------
# ``DCNet`` requires a covariance. A small one is fitted here, in place of SPyRiT's download.
import torch
from spyrit.core.meas import HadamSplit2d
from spyrit.core.noise import Poisson
from spyrit.core.prep import UnsplitRescale
from spyrit.core.recon import DCNet, PinvNet

import spyrit_deepem as em
from spyrit_deepem.plotting import show_images
from spyrit_deepem.spyrit import DeepEMNet, PretrainedDenoiser

torch.manual_seed(0)
prior = em.fit_prior(em.samples.photographs(1500, 32, "train"), 32, dense=True)
sigma = prior.matrix("hadamard").float()

acqu = HadamSplit2d(32, 512, prior.hadamard_variances(), noise_model=Poisson(20))
prep = UnsplitRescale(20)
x = em.samples.photograph("camera", 32)[None, None]
y = acqu(x)

dcnet = DCNet(acqu, prep, sigma)

# %%
# Replace the network
# -------------------
# With the same arguments, :class:`~spyrit_deepem.spyrit.DeepEMNet` solves the data step exactly,
# where ``DCNet`` uses a diagonal approximation. Its ``pretrained`` method adds the shipped denoiser
# and requires no covariance.
networks = {
    "DCNet": dcnet,
    "DeepEMNet": DeepEMNet(acqu, prep, sigma),
    "DeepEMNet.pretrained": DeepEMNet.pretrained(acqu, prep),
}
with torch.no_grad():
    show_images({name: network.reconstruct(y) for name, network in networks.items()}, x)

# %%
# Replace only the denoiser
# -------------------------
# :class:`~spyrit_deepem.spyrit.PretrainedDenoiser` is a ``denoi`` for SPyRiT's own networks.
pinvnet = PinvNet(acqu, prep, PretrainedDenoiser())
with torch.no_grad():
    images = {
        "Pseudo-inverse": pinvnet.reconstruct_pinv(y),
        "PinvNet, our denoiser": pinvnet.reconstruct(y),
    }
show_images(images, x)

# %%
# Load an existing checkpoint
# ---------------------------
# A denoiser is specific to the data step that it was trained with. The state dict of a ``DCNet``
# therefore also restores the diagonal step, and the images do not change.
restored = DeepEMNet(acqu, prep)
restored.load_state_dict(dcnet.state_dict())
difference = restored.reconstruct(y) - dcnet.reconstruct(y)
print(f"largest difference: {difference.abs().max():.0e}")

# %%
# Use your own data
# -----------------
# Pass a directory or ``"stl10:data"`` to :func:`~spyrit_deepem.fit_prior`, or read SPyRiT's
# published covariance with ``em.load_prior("Cov_64x64.pt", image_range=(-1, 1))``.
