"""The distributions of the scans that a model trains on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from typing_extensions import override

from spyrit_deepem.operators.hadamard import HadamardPatterns
from spyrit_deepem.operators.transforms import compute_natural_spectrum, compute_walsh_variances
from spyrit_deepem.solvers.cache import OperatorCache
from spyrit_deepem.training import augmentation
from spyrit_deepem.training.batches import Batch, simulate_batch
from spyrit_deepem.training.general_operators import OPERATOR_SPECS, OperatorSpec
from spyrit_deepem.training.random_source import RandomSource
from spyrit_deepem.training.tiles import TilePool

#: The probability of each side, order and sampling ratio of a Hadamard batch.
_SIDES = {16: 0.13, 32: 0.2, 64: 0.28, 128: 0.18, 256: 0.15, 512: 0.06}
_ORDERS = {
    "variance": 0.3,
    "square": 0.26,
    "raster": 0.18,
    "sylvester": 0.1,
    "zigzag": 0.05,
    "columns": 0.05,
    "jittered": 0.06,
}
_RATIOS = {
    0.02: 0.14,
    0.04: 0.04,
    0.0625: 0.07,
    0.1: 0.17,
    0.16: 0.04,
    0.25: 0.22,
    0.36: 0.04,
    0.5: 0.1,
    0.75: 0.04,
    1.0: 0.14,
}
#: The precomputation of a large operator takes up to 90 MB, so large sides have fewer ratios.
_MIN_LARGE_SIDE = 256
_LARGE_SIDE_RATIOS = {0.02: 0.18, 0.1: 0.26, 0.25: 0.27, 0.5: 0.15, 1.0: 0.14}
#: By side, the probability of a batch of noisy specimens, and otherwise of upscaled scenes.
_NOISY_PROBABILITIES = {16: 0.02, 32: 0.05, 64: 0.1, 128: 0.16, 256: 0.2, 512: 0.28}
_UPSCALED_PROBABILITIES = {16: 0.08, 32: 0.15, 64: 0.25, 128: 0.45, 256: 0.55, 512: 0.8}
#: The standard deviation of the noise on the logarithm of the variances of the "jittered" order.
_ORDER_JITTER = 1.5
#: The weight of a reference batch, which has twice the pixels of any other.
_REFERENCE_WEIGHT = 2
#: The fraction of the reference scans whose α is not limited to the run's range.
_UNRESTRICTED_ALPHA_PROBABILITY = 0.08
#: From below one photon per pixel to where the noise is negligible.
_DIM_ALPHA_RANGE = (0.1, 300)
_BRIGHT_ALPHA_RANGE = (100, 1e5)
#: A dim scan of a larger image is binned, and a small image trains the same case at less cost.
_MAX_UNBINNED_SIDE = 64
#: The fraction of bright scans, and the fraction of those without any noise.
_BRIGHT_PROBABILITY = 0.3
_NOISELESS_PROBABILITY = 0.45
#: The linear step is nearly exact on bright scans of upscaled scenes, so a network easily loses.
_UPSCALED_BRIGHT_PROBABILITY = 0.55
#: A factorised operator takes 25 MB on average. An accelerator keeps all 340 or so, because it
#: would be idle while the CPU factorises one again.
_MAX_CPU_CACHE_COUNT = 80
#: The bound on the relative standard error of a self-calibrated variance.
_MAX_VARIANCE_ERROR = 0.3
#: Fewer validation images are flipped and scanned repeatedly, up to this number of scans.
_MIN_VALIDATION_SCANS = 16
#: The fraction of noisy specimens among the reference images that train an error estimate.
_SPECIMEN_PROBABILITY = 0.4
#: Likewise, the fraction with a few very bright pixels.
_BRIGHT_POINT_PROBABILITY = 0.1


class FixedTask:
    """Scans with one set of patterns, and α log-uniform in a range.

    Args:
        pool: The images.
        patterns: The patterns.
        alpha: The ends of the range of α.
    """

    def __init__(self, pool: TilePool, patterns: HadamardPatterns, alpha: Sequence[float]) -> None:
        self.pool = pool
        self._cache = OperatorCache(patterns)
        self._size = patterns.shape[0]
        self._alpha_range = (min(alpha), max(alpha))

    def _sample_images(self, count: int, random_source: RandomSource) -> Tensor:
        """Sample crops that mostly cover their whole tile, and are never enlarged if avoidable."""
        max_margin = max(0, self.pool.side - self._size)
        crop_side = self.pool.side - int(max_margin * random_source.host.random() ** 2)
        return self.pool.sample_crops(count, crop_side, self._size, random_source.generator)

    def sample_batch(self, count: int, index: int, random_source: RandomSource) -> Batch:
        """Sample one training batch.

        Args:
            count: The batch size.
            index: The number of batches before this one.
            random_source: The random numbers of this step.
        """
        alpha = random_source.sample_log_uniform(count, *self._alpha_range)
        images = self._sample_images(count, random_source)
        return simulate_batch(images, alpha[:, 0], self._cache, random_source)

    def build_validation_batch(self) -> Batch:
        """Measure the held-out images across the range of α, with the same noise at every call."""
        device = self.pool.device
        images = self.pool.validation_images.to(device)
        # The score of a few scans would select the weights by their noise.
        if len(images) < _MIN_VALIDATION_SCANS:
            images = torch.cat([images, images.flip(2)])
            images = images.repeat(math.ceil(_MIN_VALIDATION_SCANS / len(images)), 1, 1)
        low, high = map(math.log10, self._alpha_range)
        alpha = torch.logspace(low, high, len(images), device=device)
        return simulate_batch(images, alpha[:, None], self._cache, RandomSource([0], device))


@dataclass(frozen=True)
class _HadamardSpec:
    side: int
    order: str
    ratio: float

    def build_operator(self) -> HadamardPatterns:
        count = round(self.ratio * self.side**2)
        shape = (self.side, self.side)
        if self.order == "columns":
            # A line scan measures all vertical sequencies of the lowest horizontal ones.
            indices = np.arange(self.side**2).reshape(shape)
            return HadamardPatterns(self.side, count, indices.T.ravel())
        if self.order == "jittered":
            # Low frequencies come first, but with gaps, as in random and learned orders.
            log_variances = compute_walsh_variances(compute_natural_spectrum(shape)).log().numpy()
            jitter = np.random.default_rng(count).normal(0, _ORDER_JITTER, shape)
            return HadamardPatterns(self.side, count, log_variances + jitter)
        return HadamardPatterns(self.side, count, self.order)


def _build_cache(spec: _HadamardSpec | OperatorSpec) -> OperatorCache:
    return OperatorCache(spec.build_operator())


def _sample_alpha(
    count: int, side: int, bright_probability: float, random_source: RandomSource
) -> Tensor:
    """Sample ``(count, 1, 1)`` light levels from the whole range, including no noise."""
    min_alpha, max_alpha = _DIM_ALPHA_RANGE
    min_alpha *= max(1, side / _MAX_UNBINNED_SIDE)
    dim_alpha = random_source.sample_log_uniform(count, min_alpha, max_alpha)
    bright_alpha = random_source.sample_log_uniform(count, *_BRIGHT_ALPHA_RANGE)
    infinity = torch.full_like(bright_alpha, torch.inf)
    bright_alpha = random_source.select_images(_NOISELESS_PROBABILITY, infinity, bright_alpha)
    return random_source.select_images(bright_probability, bright_alpha, dim_alpha)


class UniversalTask(FixedTask):
    """Scans of every size, operator, sampling ratio, light level and type of image.

    A network fails silently outside its training range, so the range is deliberately wide. Of six
    consecutive batches, two use the reference ``patterns``, three use other Hadamard patterns, and
    one uses a general operator.

    Args:
        pool: The images.
        patterns: The reference patterns.
        alpha: The ends of the range of α of the reference scans.
        trains_uncertainty: Whether the reference batches instead have every sampling ratio, and
            many noisy specimens. Those change the error of an image more than the image itself.
    """

    def __init__(
        self,
        pool: TilePool,
        patterns: HadamardPatterns,
        alpha: Sequence[float],
        trains_uncertainty: bool = False,
    ) -> None:
        super().__init__(pool, patterns, alpha)
        self._trains_uncertainty = trains_uncertainty
        cache_limit = _MAX_CPU_CACHE_COUNT if pool.device.type == "cpu" else None
        self._get_cache = lru_cache(cache_limit)(_build_cache)

    def _scale_batch_size(self, count: int, side: int) -> int:
        """Return how many images of ``side`` have half the pixels of a reference batch."""
        return max(1, min(2 * count, count * self._size**2 // (2 * side**2)))

    def _sample_reference_batch(self, count: int, random_source: RandomSource) -> Batch:
        images = self._sample_images(count, random_source)
        images = augmentation.augment_images(images, random_source, strength=0.03)
        alpha = random_source.select_images(
            _UNRESTRICTED_ALPHA_PROBABILITY,
            _sample_alpha(count, self._size, _BRIGHT_PROBABILITY, random_source),
            random_source.sample_log_uniform(count, *self._alpha_range),
        )
        cache = self._cache
        if self._trains_uncertainty:
            ratio = random_source.sample_key(_RATIOS)
            cache = self._get_cache(_HadamardSpec(self._size, "variance", ratio))
            specimens = augmentation.sample_specimens(self.pool, count, self._size, random_source)
            images = random_source.select_images(_SPECIMEN_PROBABILITY, specimens, images)
            glinting = augmentation.add_bright_points(images, random_source)
            images = random_source.select_images(_BRIGHT_POINT_PROBABILITY, glinting, images)
        batch = simulate_batch(images, alpha[:, 0], cache, random_source)
        return replace(batch, weight=_REFERENCE_WEIGHT)

    def _sample_hadamard_batch(self, count: int, random_source: RandomSource) -> Batch:
        side = random_source.sample_key(_SIDES)
        ratio = random_source.sample_key(_RATIOS if side < _MIN_LARGE_SIDE else _LARGE_SIDE_RATIOS)
        order = random_source.sample_key(_ORDERS) if ratio < 1 else "raster"
        cache = self._get_cache(_HadamardSpec(side, order, ratio))
        count = self._scale_batch_size(count, side)
        bright_probability = _BRIGHT_PROBABILITY
        if random_source.host.random() < _NOISY_PROBABILITIES[side]:
            images = augmentation.sample_noisy_images(self.pool, count, side, random_source)
        elif random_source.host.random() < _UPSCALED_PROBABILITIES[side]:
            patterns = cache.operator
            assert isinstance(patterns, HadamardPatterns)
            images = augmentation.sample_upscaled_images(self.pool, count, patterns, random_source)
            bright_probability = _UPSCALED_BRIGHT_PROBABILITY
        else:
            images = augmentation.sample_crops(self.pool, count, side, random_source)
            images = augmentation.augment_images(images, random_source, strength=0.3)
        alpha = _sample_alpha(count, side, bright_probability, random_source)
        return simulate_batch(images, alpha[:, 0], cache, random_source)

    def _sample_general_batch(self, count: int, random_source: RandomSource) -> Batch:
        spec = OPERATOR_SPECS[random_source.host.integers(len(OPERATOR_SPECS))]
        count = self._scale_batch_size(count, spec.side)
        images = augmentation.sample_crops(self.pool, count, spec.side, random_source)
        images = augmentation.augment_images(images, random_source, strength=0.15)
        alpha = _sample_alpha(count, spec.side, _BRIGHT_PROBABILITY, random_source)
        # Without noise, the round-off of an ill-conditioned operator would dominate the error.
        alpha = alpha.clamp_max(max(_BRIGHT_ALPHA_RANGE))
        return simulate_batch(images, alpha[:, 0], self._get_cache(spec), random_source)

    @override
    def sample_batch(self, count: int, index: int, random_source: RandomSource) -> Batch:
        # A reference batch ends each triple: it keeps a GPU busy while the CPU runs the optimiser.
        samplers = (
            self._sample_hadamard_batch,
            self._sample_general_batch,
            self._sample_reference_batch,
            self._sample_hadamard_batch,
            self._sample_hadamard_batch,
            self._sample_reference_batch,
        )
        batch = samplers[index % len(samplers)](count, random_source)
        # Self-calibration estimates the variance only to within its standard error.
        relative_std = min(_MAX_VARIANCE_ERROR, math.sqrt(2 / batch.cache.operator.count))
        variance = batch.measurements.variance
        variance = variance * torch.exp(relative_std * random_source.sample_normal(variance))
        return replace(batch, measurements=replace(batch.measurements, variance=variance))
