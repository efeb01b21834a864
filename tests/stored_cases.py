"""The objects whose files release 0.7.0 wrote to `stored/0.7.0/`, without their stored values."""

from pathlib import Path

import deepinv as dinv
import torch
from spyrit.core import meas, noise, prep

import spyrit_deepem as em
from spyrit_deepem.deepinv import DeepEM, SplitHadamardCamera
from spyrit_deepem.networks.universal import UniversalModel
from spyrit_deepem.spyrit import DeepEMNet, HadamSplit2d

STORED_DIRECTORY = Path(__file__).with_name("stored") / "0.7.0"
ALPHA = 100
HADAMARD_PATTERNS = em.HadamardPatterns(8, 24, "zigzag")
#: The 0/1 entries of a fixed 16×64 matrix of full rank.
MATRIX = (torch.arange(1024).view(16, 64) ** 2 % 1031 % 2).float()
#: The patterns, the batch shape and the other arguments of `Acquisition`, for each stored scan.
SCANS = {
    "cube": (HADAMARD_PATTERNS, (3,), {"wavelengths": [500, 600, 700]}),
    "rgb_video": (HADAMARD_PATTERNS, (2, 3), {"layout": "blocks", "frames": True, "rgb": True}),
    "differences": (HADAMARD_PATTERNS, (), {"layout": "differences"}),
    "fourier": (em.FourierPatterns((6, 8), 12, 3), (), {}),
    "matrix": (em.MatrixPatterns(MATRIX, (8, 8)), (), {"layout": "single"}),
    "line": (em.LinePatterns(em.HadamardPatterns((1, 8), 4), 6), (), {}),
}
#: The settings of each run that was interrupted after two steps.
RUN_SETTINGS = {
    "paper": em.Settings("em-net-taylor", size=8, count=16, batch_size=4, steps=4),
    "universal": em.Settings(
        start_from="start.safetensors", size=8, batch_size=4, universal=False, steps=4
    ),
}


def build_tiny_model():
    return UniversalModel([2, 3], [1, 1], [1], iterations=2)


def build_spyrit_network(name):
    """Build a network with default settings, so that all others come from its state dict."""
    preprocessing = prep.UnsplitRescale(ALPHA)
    acqu = HadamSplit2d(8, 16, "square", noise_model=noise.Poisson(ALPHA))
    if name == "pretrained":
        return DeepEMNet.pretrained(acqu, preprocessing, build_tiny_model(), corrections=False)
    if name == "matrix":
        acqu = meas.LinearSplit(2 * MATRIX - 1, (8, 8), noise_model=noise.Poisson(ALPHA))
    denoiser = torch.nn.Conv2d(1, 1, 3, padding=1)
    options = {"iterations": 2, "learn_steps": name == "learned", "corrections": False}
    return DeepEMNet(acqu, preprocessing, None, denoiser, **options)


def build_deepinv_model(name):
    if name == "pretrained":
        return DeepEM.pretrained(build_tiny_model(), corrections=False)
    denoiser = dinv.models.DnCNN(1, 1, depth=3, nf=4, pretrained=None)
    return DeepEM(denoiser, 2, corrections=False)


def build_camera(ordering):
    return SplitHadamardCamera(16, (1, 8, 8), ordering, dinv.physics.PoissonNoise(1 / ALPHA))


def reconstruct_as_declared(scan, model, **options):
    """Reconstruct without self-calibration or joint reconstruction, which releases may improve."""
    return em.reconstruct(scan, model, corrections=False, joint=False, **options)
