"""One simulated scan, expressed as the operators of SPyRiT, deepinv and this package."""

from dataclasses import dataclass
from functools import cached_property

import torch
from deepinv.physics import PoissonNoise
from spyrit.core import meas, noise, prep, recon
from torch import Tensor, nn

from spyrit_deepem.acquisition.simulation import simulate
from spyrit_deepem.benchmarks.config import REFERENCE_SIZE
from spyrit_deepem.deepinv import SplitHadamardCamera
from spyrit_deepem.operators.hadamard import HadamardPatterns
from spyrit_deepem.samples import photographs
from spyrit_deepem.solvers.priors import DensePrior, StationaryPrior
from spyrit_deepem.spyrit import HadamSplit2d

#: SPyRiT's networks store N×N matrices: 1 GiB each at this side, and 16 GiB at the next.
MAX_PEER_SIZE = 128
#: The light level of the papers' main results.
REFERENCE_ALPHA = 10
#: Larger batches repeat their images, because resizing them would dominate the benchmark.
_DISTINCT_IMAGE_COUNT = 32


def build_camera(patterns: HadamardPatterns, alpha: float, device: str) -> SplitHadamardCamera:
    """Build our deepinv physics, with ``alpha`` photons from a white pixel during one pattern."""
    shape = (1, *patterns.shape)
    noise_model = PoissonNoise(1 / alpha)
    return SplitHadamardCamera(patterns.count, shape, patterns.indices, noise_model, device)


@dataclass(frozen=True, eq=False)
class Case:
    """Split Hadamard measurements of a quarter of the coefficients, with Poisson noise.

    Attributes:
        size: The image side.
        batch_sizes: The batch sizes to time; the fastest one counts.
        model: The name or the checkpoint of our model.
        alpha: The photons from a white pixel during one pattern.
        device: Where the operators and the networks compute.
        prior: The covariance of SPyRiT's networks, which also orders the patterns. By default,
            the built-in prior and the order ``"variance"``.
        scene: The images ``(B, size, size)``; by default, photographs for the largest batch.
    """

    size: int = REFERENCE_SIZE
    batch_sizes: tuple[int, ...] = (1,)
    model: str = "fast"
    alpha: float = REFERENCE_ALPHA
    device: str = "cpu"
    prior: DensePrior | StationaryPrior | None = None
    scene: Tensor | None = None

    @cached_property
    def images(self) -> Tensor:
        """The images ``(B, 1, size, size)``, on the device."""
        if self.scene is not None:
            return self.scene[:, None].to(self.device)
        image_count = max(self.batch_sizes)
        images = photographs(min(image_count, _DISTINCT_IMAGE_COUNT), self.size)
        return images[torch.arange(image_count) % len(images), None].to(self.device)

    @cached_property
    def acqu(self) -> HadamSplit2d:
        """Our SPyRiT operator."""
        order = "variance" if self.prior is None else self.prior.hadamard_variances()
        noise_model = noise.Poisson(self.alpha)
        acqu = HadamSplit2d(self.size, self.size**2 // 4, order, noise_model=noise_model)
        return acqu.to(self.device)

    @property
    def patterns(self) -> HadamardPatterns:
        """The patterns of :attr:`acqu`."""
        return self.acqu.patterns

    @property
    def prep(self) -> prep.UnsplitRescale:
        """SPyRiT's preprocessing."""
        return prep.UnsplitRescale(self.alpha)

    def build_peer_acqu(self) -> meas.HadamSplit2d:
        """Build SPyRiT's own operator for the same patterns."""
        noise_model = noise.Poisson(self.alpha)
        acqu = meas.HadamSplit2d(self.size, self.acqu.M, self.acqu.order, noise_model=noise_model)
        # SPyRiT does not register the indices as a buffer.
        acqu.indices = acqu.indices.to(self.device)
        return acqu.to(self.device)

    def simulate_counts(self) -> Tensor:
        """Simulate the photon counts ``(B, 1, 2M)``, with the same noise at every call."""
        return torch.as_tensor(simulate(self.images, self.patterns, self.alpha).counts)

    def build_covariance(self, domain: str = "hadamard") -> Tensor:
        """Build the prior's ``(N, N)`` covariance in the ``"image"`` or ``"hadamard"`` domain."""
        basis = HadamardPatterns(self.size, order="raster")
        prior = self.prior or StationaryPrior.natural(self.size)
        cross_covariance = prior.cross_covariance(basis).float().to(self.device)
        if domain == "hadamard":
            return basis.measure(cross_covariance)
        return basis.pseudo_inverse(cross_covariance.flatten(1).T).flatten(1)

    def build_dcnet(self, denoiser: nn.Module) -> recon.DCNet:
        """Build SPyRiT's ``DCNet``, whose data step is the diagonal approximation."""
        sigma = self.build_covariance()
        return recon.DCNet(self.build_peer_acqu(), self.prep, sigma, denoiser, device=self.device)

    def build_tikhonet(self, denoiser: nn.Module) -> recon.TikhoNet:
        """Build SPyRiT's ``TikhoNet``, whose exact data step solves one system per image."""
        acqu = self.build_peer_acqu()
        sigma = self.build_covariance("image")
        return recon.TikhoNet(acqu, self.prep, sigma, denoiser, device=self.device)
