"""The timed call of each feature and interface. Each ``prepare_*`` function simulates its input."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import deepinv
import torch
from spyrit.core import meas, nnet, prep, recon
from torch import Tensor, nn

from spyrit_deepem.acquisition.scan import Acquisition
from spyrit_deepem.acquisition.simulation import simulate
from spyrit_deepem.benchmarks.case import Case, build_camera
from spyrit_deepem.benchmarks.operators import build_line_operator
from spyrit_deepem.deepinv import BayesianFidelity, DeepEM, PretrainedDenoiser
from spyrit_deepem.operators.base import Patterns
from spyrit_deepem.operators.fourier import FourierPatterns
from spyrit_deepem.operators.matrix import MatrixPatterns
from spyrit_deepem.reconstruction import reconstruct
from spyrit_deepem.result import Result
from spyrit_deepem.scenes import spectral_cube
from spyrit_deepem.spyrit import DeepEMNet

#: A function of a batch, and the largest batch; smaller batches are its first rows.
Job = tuple[Callable[..., Any], Tensor]
Workload = Callable[[Case], Job]
#: A typical value for deepinv's examples, with images in [0, 1].
_GAUSSIAN_NOISE_STD = 0.05


def build_fourier_patterns(size: int) -> FourierPatterns:
    """Build four-phase Fourier patterns with as many readings as the Hadamard scan."""
    return FourierPatterns(size, size**2 // 8)


def build_pattern_stack(size: int) -> MatrixPatterns:
    """Build random binary patterns, as many as the Hadamard scan has."""
    matrix = torch.randint(2, (size**2 // 4, size**2), generator=torch.Generator().manual_seed(0))
    return MatrixPatterns(matrix, (size, size))


def prepare_scan(
    case: Case, patterns: Patterns | None = None, layout: str = "pairs", **arguments: Any
) -> Job:
    """Prepare :func:`reconstruct`, by default for clean Hadamard scans.

    Args:
        case: The images and the model.
        patterns: The displayed patterns.
        layout: The arrangement of the readings.
        **arguments: Further arguments of :class:`Acquisition`.
    """
    patterns = patterns or case.patterns
    counts = simulate(case.images[:, 0], patterns, case.alpha, layout=layout).counts

    def reconstruct_counts(counts: Tensor, **options: Any) -> Result:
        scan = Acquisition(counts, patterns, layout=layout, **arguments)
        return reconstruct(scan, case.model, **options)

    return reconstruct_counts, torch.as_tensor(counts)


def bind_options(job: Job, **options: Any) -> Job:
    """Pass ``options`` to the function of a job, such as :func:`reconstruct`."""
    function, inputs = job
    return partial(function, **options), inputs


def prepare_cube(case: Case) -> Job:
    """Prepare the joint :func:`reconstruct` of ``case.scene``, or of a generated cube."""
    cube = spectral_cube(max(case.batch_sizes), case.size)[0] if case.scene is None else case.scene
    return prepare_scan(replace(case, scene=cube), wavelengths=range(len(cube)))


def prepare_video(case: Case, joint: bool = True) -> Job:
    """Prepare :func:`reconstruct` for a photograph that moves by one pixel in four frames."""
    frames = [case.images[0, 0].roll(index // 4, 1) for index in range(len(case.images))]
    job = prepare_scan(replace(case, scene=torch.stack(frames)), frames=True)
    return bind_options(job, joint=joint)


def prepare_fourier(case: Case) -> Job:
    """Prepare :func:`reconstruct` for Fourier scans."""
    return prepare_scan(case, build_fourier_patterns(case.size))


def prepare_faulty_scan(case: Case) -> Job:
    """Prepare :func:`reconstruct` for scans with lamp drift, a gain mismatch and an outlier."""
    function, counts = prepare_scan(case)
    counts *= torch.linspace(1, 0.8, counts.shape[1], device=counts.device)
    counts[:, 1::2] *= 1.05
    counts[:, counts.shape[1] // 2] *= 3
    return function, counts


def prepare_network(case: Case, network: recon.FullNet) -> Job:
    """Prepare a SPyRiT network for 2-D Hadamard scans."""
    return network.to(case.device).eval().reconstruct, case.simulate_counts()


def prepare_dcnet(case: Case) -> Job:
    """Prepare ``DCNet`` with ``Unet``, the learned peer."""
    return prepare_network(case, case.build_dcnet(nnet.Unet()))


def prepare_diagonal_step(case: Case) -> Job:
    """Prepare ``DCNet`` without a denoiser."""
    return prepare_network(case, case.build_dcnet(nn.Identity()))


def prepare_tikhonet(case: Case) -> Job:
    """Prepare ``TikhoNet`` without a denoiser."""
    return prepare_network(case, case.build_tikhonet(nn.Identity()))


def prepare_training_step(case: Case, network: recon.FullNet) -> Job:
    """Prepare the simulation, the reconstruction, the backward pass and a step of Adam."""
    optimizer = torch.optim.Adam(network.to(case.device).train().parameters())

    @torch.enable_grad()
    def run_step(images: Tensor) -> None:
        optimizer.zero_grad()
        nn.functional.mse_loss(network(images), images).backward()
        optimizer.step()

    return run_step, case.images


def build_pretrained(case: Case, acqu: meas.Linear | None = None) -> DeepEMNet:
    """Build our SPyRiT network with ``case.model``, by default for 2-D Hadamard scans."""
    return DeepEMNet.pretrained(acqu or case.acqu, case.prep, case.model, device=case.device)


def prepare_spyrit(case: Case, acqu: meas.Linear | None = None) -> Job:
    """Prepare ``DeepEMNet`` for the operator ``acqu``, by default for 2-D Hadamard scans."""
    network = build_pretrained(case, acqu)
    counts = case.simulate_counts() if acqu is None else network.acquire(case.images)
    return network.reconstruct, counts


def prepare_line_scan(case: Case) -> Job:
    """Prepare ``DeepEMNet`` for 1-D Hadamard patterns that measure each image row."""
    return prepare_spyrit(case, build_line_operator(case))


def prepare_unsplit_scan(case: Case) -> Job:
    """Prepare ``DeepEMNet`` for the signed measurements of ``forward_H``."""
    network = build_pretrained(case)
    network.prep = prep.Rescale(case.alpha)
    counts = case.simulate_counts()
    return network.reconstruct, counts[..., 0::2] - counts[..., 1::2]


def prepare_deepinv(case: Case, physics: deepinv.physics.LinearPhysics | None = None) -> Job:
    """Prepare ``DeepEM`` for ``physics``, by default for 2-D Hadamard scans."""
    physics = physics or build_camera(case.patterns, case.alpha, case.device)
    model = DeepEM.pretrained(case.model, device=case.device)
    return partial(model.forward, physics=physics), physics(case.images)


def prepare_inpainting(case: Case) -> Job:
    """Prepare ``DeepEM`` for a random quarter of the pixels."""
    physics = deepinv.physics.Inpainting((1, case.size, case.size), 0.25, device=case.device)
    physics.set_noise_model(deepinv.physics.GaussianNoise(_GAUSSIAN_NOISE_STD))
    return prepare_deepinv(case, physics)


def prepare_admm(case: Case) -> Job:
    """Prepare three iterations of deepinv's ``ADMM``, with our data fidelity and denoiser."""
    camera = build_camera(case.patterns, case.alpha, case.device)
    prior = deepinv.optim.PnP(PretrainedDenoiser().to(case.device))
    model = deepinv.optim.ADMM(BayesianFidelity(), prior, g_param=_GAUSSIAN_NOISE_STD, max_iter=3)
    return partial(model, physics=camera), camera(case.images)
