"""Simulated measurements and small random models, shared by the tests."""

import torch

from spyrit_deepem.acquisition.measurements import Measurements
from spyrit_deepem.networks.universal import UniversalModel


def simulate_measurements(images, operator, alpha):
    """Measure ``(B, h, w)`` images with the Gaussian approximation of photon noise."""
    alpha = torch.as_tensor(alpha).to(images).reshape(-1, 1)
    variance = operator.select_visible_pixels(images).abs().sum(1, keepdim=True) / alpha
    values = operator.measure(images)
    noisy_values = values + variance.sqrt() * torch.randn_like(values)
    return Measurements.from_values(noisy_values, variance, operator)


def build_random_model(**config):
    """Build a small model whose networks and equalizer change their input."""
    model = UniversalModel([4, 6], [1, 1], [1], **config).eval()
    for network in model.networks:
        torch.nn.init.normal_(network.head.weight, std=0.3)
    if model.equalizer is not None:
        torch.nn.init.normal_(model.equalizer.head.weight, std=0.2)
    return model
