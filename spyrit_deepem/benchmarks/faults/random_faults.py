"""The faults of the corpus, each with a random strength."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from spyrit_deepem.benchmarks.faults.rig import Array, Rig


@dataclass
class RandomRig(Rig):
    """A rig with the light ``(T,)`` of one scan.

    Attributes:
        rng: The source of the faults' parameters.
        destroyed_indices: The readings that no method can recover, which the reference omits.
    """

    rng: np.random.Generator
    destroyed_indices: list[int] = field(default_factory=list)

    @property
    def times(self) -> Array:
        """The time of each reading, as a fraction of the scan."""
        return np.arange(len(self.light)) / len(self.light)

    def sample_log_uniform(self, low: float, high: float) -> float:
        """Sample a number whose logarithm is uniform."""
        return float(np.exp(self.rng.uniform(np.log(low), np.log(high))))

    def sample_interval(self, fraction: float) -> Array:
        """Sample the indices of a ``fraction`` of the readings, after the first tenth."""
        start = self.rng.uniform(0.1, 1 - fraction)
        return np.flatnonzero((self.times >= start) & (self.times < start + fraction))

    def destroy_readings(self, indices: Array, factors: Array | float = 1) -> None:
        """Multiply the light at ``indices`` by ``factors``, and omit it from the reference."""
        self.light[indices] *= factors
        self.destroyed_indices.extend(indices)


def _add_drift(rig: RandomRig) -> None:
    rig.scale_light(1 + rig.rng.uniform(-0.4, 0.2) * rig.times ** rig.rng.uniform(0.5, 2))


def _add_random_walk(rig: RandomRig) -> None:
    step_std = rig.sample_log_uniform(0.005, 0.05) / np.sqrt(len(rig.light))
    rig.scale_light(1 + np.cumsum(rig.rng.normal(0, step_std, len(rig.light))))


def _add_warm_up(rig: RandomRig) -> None:
    rig.scale_light(
        1 - rig.rng.uniform(0.05, 0.3) * np.exp(-rig.times / rig.rng.uniform(0.02, 0.2))
    )


def _add_flicker(rig: RandomRig, wander: float = 0) -> None:
    frequency = rig.rng.uniform(0.03, 0.47) * (1 + wander * np.sin(7 * rig.times))
    rig.light *= 1 + rig.sample_log_uniform(0.003, 0.05) * np.sin(2 * np.pi * np.cumsum(frequency))


def _add_room_light(rig: RandomRig) -> None:
    level = rig.rng.uniform(0.02, 0.3) * rig.light.mean()
    rig.light += level * (rig.times > rig.rng.uniform(0.1, 0.9))


def _add_phase_gain(rig: RandomRig) -> None:
    rig.scale_last_phase(1 + rig.rng.choice([-1, 1]) * rig.sample_log_uniform(0.005, 0.5))


def _block_beam(rig: RandomRig) -> None:
    rig.destroy_readings(rig.sample_interval(rig.rng.uniform(0.01, 0.06)), 0.03)


def _add_noise_burst(rig: RandomRig) -> None:
    indices = rig.sample_interval(rig.rng.uniform(0.05, 0.3))
    log_factors = rig.rng.normal(0, rig.sample_log_uniform(0.05, 0.3), len(indices))
    rig.destroy_readings(indices, np.exp(log_factors))


def _add_spikes(rig: RandomRig) -> None:
    indices = rig.rng.integers(0, len(rig.light), rig.rng.integers(1, 6))
    rig.destroy_readings(indices, rig.rng.choice([0, 0.6, 1.5, 4], len(indices)))


def _add_clipping(rig: RandomRig) -> None:
    ceiling = rig.rng.uniform(0.75, 0.95) * rig.light.max()
    ceiling = max(ceiling, np.quantile(rig.light, 0.99) + 5 * np.sqrt(ceiling))
    rig.destroy_readings(np.flatnonzero(rig.light > ceiling))
    rig.clip_readings(ceiling)


def _add_dead_time(rig: RandomRig) -> None:
    loss = rig.rng.uniform(0.05, 0.3) / rig.light.max()
    rig.distortions.append(lambda counts: counts / (1 + loss * counts))


def _lose_group(rig: RandomRig) -> None:
    groups = np.arange(len(rig.light)).reshape(-1, rig.phase_count)
    index = int(rig.sample_log_uniform(2, len(groups) / 4))
    rig.destroy_readings(groups[index])
    rig.reorder_readings(np.append(np.delete(groups, index, 0), groups[-1]))


def _add_leading_group(rig: RandomRig) -> None:
    rig.distortions.append(lambda counts: np.roll(counts, rig.phase_count))


#: A seed selects faults by their index, so the sequence never changes.
FAULTS: dict[str, Callable[[RandomRig], None]] = {
    "drift": _add_drift,
    "random walk": _add_random_walk,
    "warm-up": _add_warm_up,
    "flicker": _add_flicker,
    "wandering flicker": lambda rig: _add_flicker(rig, rig.sample_log_uniform(0.0005, 0.005)),
    "room light": _add_room_light,
    "phase gain": _add_phase_gain,
    "blocked beam": _block_beam,
    "noise burst": _add_noise_burst,
    "spikes": _add_spikes,
    "clipping": _add_clipping,
    "dead time": _add_dead_time,
    "lag": lambda rig: rig.add_lag(rig.sample_log_uniform(0.02, 0.3)),
    "inverted polarity": Rig.invert_polarity,
    "lost group": _lose_group,
    "extra leading group": _add_leading_group,
    "alternating polarity": lambda rig: rig.swap_halves(period=2),
}
