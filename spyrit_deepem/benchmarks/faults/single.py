"""Single faults of a stated strength, in a batch of Hadamard pairs."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from spyrit_deepem.benchmarks.faults.rig import Rig


@dataclass
class BatchRig(Rig):
    """A rig with the light ``(B, 2M)`` of several scans, and one generator for all their draws."""

    generator: torch.Generator

    @property
    def times(self) -> Tensor:
        """The time of each reading, from 0 to 1."""
        return torch.linspace(0, 1, self.light.shape[1])

    def scale_counts(self, factors: Tensor) -> None:
        """Multiply the count of each reading by its factor."""
        self.distortions.append(lambda counts: counts * factors.numpy())

    def scale_three_readings(self, factor: float) -> None:
        """Multiply three random readings of each image by ``factor``."""
        indices = torch.rand(self.light.shape, generator=self.generator).topk(3).indices
        self.scale_counts(torch.ones(self.light.shape).scatter(1, indices, factor))

    def add_flicker(self, amplitude: float) -> None:
        """Record with a sinusoidal lamp, at another frequency and phase for each image."""
        draws = torch.rand(2, len(self.light), 1, generator=self.generator, dtype=torch.float64)
        frequency, phase = draws
        cycles = frequency / 2 * torch.arange(self.light.shape[1]) + phase
        self.scale_light(1 + amplitude * torch.sin(2 * math.pi * cycles))

    def add_offset_drift(self, change: float) -> None:
        """Add an offset that starts at the mean reading, and changes by that fraction of it."""
        offset = self.light.mean(1, keepdims=True) * (1 + change * self.times.numpy())
        self.distortions.append(lambda counts: counts + offset)


Fault = Callable[[BatchRig], None]
FAULTS: dict[str, Fault] = {
    "none": lambda rig: None,
    "negative halves 1 % weaker": lambda rig: rig.scale_last_phase(0.99),
    "negative halves 5 % weaker": lambda rig: rig.scale_last_phase(0.95),
    "ceiling at 70 % of the constant pattern": lambda rig: rig.clip_readings(
        0.7 * rig.light[:, :1]
    ),
    "inverted polarity": Rig.invert_polarity,
    "swapped halves": lambda rig: rig.swap_halves(period=1),
    "three spikes of 50 %": lambda rig: rig.scale_three_readings(1.5),
    "three dropouts": lambda rig: rig.scale_three_readings(0.0),
    "flicker of 2 %": lambda rig: rig.add_flicker(0.02),
    "flicker of 5 %": lambda rig: rig.add_flicker(0.05),
    "detector lag of 5 %": lambda rig: rig.add_lag(0.05),
    "offset rises by 30 % of the mean reading": lambda rig: rig.add_offset_drift(0.3),
    "offset falls by 60 % of the mean reading": lambda rig: rig.add_offset_drift(-0.6),
    "lamp falls to 90 %": lambda rig: rig.scale_light(0.9**rig.times),
    "bleaching to 20 %": lambda rig: rig.scale_light(0.2**rig.times),
    "last 10 % filled with zeros": lambda rig: rig.scale_counts(rig.times < 0.9),
}


def record_counts(light: Tensor, fault: Fault) -> Tensor:
    """Draw the counts of the expected photons ``light`` ``(B, 2M)``, with a fixed seed."""
    rig = BatchRig(light.numpy().copy(), 2, torch.Generator().manual_seed(0))
    fault(rig)
    counts = torch.poisson(torch.from_numpy(rig.light), rig.generator)
    return torch.from_numpy(rig.distort_counts(counts.numpy()))
