"""
Train with SPyRiT's train_model
===============================

``DeepEMNet`` can be trained wherever ``DCNet`` can. This tutorial trains the Taylor paper's
three-layer network after the exact data step, on a range of light levels, for a few seconds.
"""

# %%
# Build the network
# -----------------
# :class:`~spyrit_deepem.spyrit.PoissonRange` draws α for each image, and
# :class:`~spyrit_deepem.spyrit.UnsplitCalibrate` divides by the same α. Any one-argument denoiser
# can be used; a residual connection shortens the training.

# sphinx_gallery_thumbnail_number = 2
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from spyrit.core import nnet, train
from torch.utils.data import DataLoader

import spyrit_deepem as em
from spyrit_deepem.plotting import show_images
from spyrit_deepem.spyrit import DeepEMNet, HadamSplit2d, PoissonRange, UnsplitCalibrate


class ResidualConvNet(nnet.ConvNet):
    def forward(self, x):
        return x + 0.3 * super().forward(2 * x - 1)


torch.manual_seed(0)
noise = PoissonRange((10, 40), seed=0)
acqu = HadamSplit2d(32, 256, "variance", noise_model=noise)
prep = UnsplitCalibrate(noise)
denoiser = ResidualConvNet().to(memory_format=torch.channels_last)
net = DeepEMNet(acqu, prep, denoi=denoiser)

# %%
# Train
# -----
# ``train_model`` expects batches of ``(image, label)``, and ignores the labels.
batch_size = 16
epoch_count = 10
train_images, validation_images = em.scenes.shapes(832, 32)[:, None].split(768)
loaders = {
    "train": DataLoader([(image, 0) for image in train_images], batch_size),
    "val": DataLoader([(image, 0) for image in validation_images], batch_size),
}
optimizer = torch.optim.Adam(net.parameters(), 4e-3)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.3)
loss = train.Weight_Decay_Loss(torch.nn.MSELoss())
net, history = train.train_model(
    net, loss, optimizer, scheduler, loaders, "cpu", Path(), epoch_count
)

figure, axes = plt.subplots(figsize=(7, 2.8), layout="constrained")
for phase, losses in history.items():
    # train_model reports the sum of the errors of a batch.
    axes.plot(range(1, epoch_count + 1), torch.tensor(losses) / batch_size, "o-", label=phase)
axes.set(xlabel="epoch", ylabel="mean squared error")
axes.legend()

# %%
# Save and load
# -------------
# The state dict includes the data step and the patterns, and a network with other patterns
# rejects it.
restored = DeepEMNet(acqu, prep, denoi=ResidualConvNet())
with tempfile.TemporaryDirectory() as directory:
    train.save_net(Path(directory, "net.pth"), net)
    train.load_net(Path(directory, "net.pth"), restored)

x = max(validation_images, key=torch.std)[None]
y = restored.acquire(x)
images = {"Data step": restored.reconstruct_pinv(y), "Trained": restored.eval().reconstruct(y)}
show_images(images, x)

# %%
# Use your own data
# -----------------
# ``em.read_squares(directory, 64)`` reads pictures in [0, 1], and so does
# ``em.read_squares("stl10:data", 64, split="train")``. SPyRiT's own loaders require
# ``normalize=False``, because Poisson noise requires non-negative images.
