"""One timed call per feature and interface. Each ``prepare_*`` function simulates its input."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import deepinv
import torch
from spyrit.core import meas, noise, prep, recon
from torch import Tensor, nn

from spyrit_deepem.acquisition.scan import Acquisition
from spyrit_deepem.acquisition.simulation import simulate
from spyrit_deepem.benchmarks import operators
from spyrit_deepem.benchmarks.problem import (
    REFERENCE_ALPHA,
    BenchmarkProblem,
    build_camera,
    load_image_batch,
)
from spyrit_deepem.deepinv import BayesianFidelity, DeepEM
from spyrit_deepem.deepinv import PretrainedDenoiser as DeepinvDenoiser
from spyrit_deepem.operators.fourier import FourierPatterns
from spyrit_deepem.operators.hadamard import HadamardPatterns
from spyrit_deepem.operators.matrix import MatrixPatterns
from spyrit_deepem.reconstruction import reconstruct
from spyrit_deepem.scenes import spectral_cube
from spyrit_deepem.spyrit import DeepEMNet, PretrainedDenoiser

Call = Callable[[], object]
#: Faults that are large enough for calibration to correct them in most scans.
_FINAL_LAMP_LEVEL = 0.8
_NEGATIVE_HALF_GAIN = 1.05
_OUTLIER_FACTOR = 3
#: Typical values for deepinv's examples, with images in [0, 1].
_GAUSSIAN_NOISE_STD = 0.05
ADMM_ITERATION_COUNT = 3
#: The largest relative stretch of the moving scene.
_STRETCH_AMPLITUDE = 0.1


@dataclass(frozen=True)
class Case:
    """The size of a workload. Every scan has a quarter as many measurements as pixels.

    Attributes:
        size: The image side.
        batch_size: The number of images, or of channels in a cube.
        device: Where the input is stored and reconstructed.
        model: The name of the model.
        alpha: The photons from a white pixel during one pattern.
    """

    size: int
    batch_size: int
    device: str = "cpu"
    model: str = "fast"
    alpha: float = REFERENCE_ALPHA

    @property
    def measurement_count(self) -> int:
        """The number of measurements, M."""
        return self.size**2 // 4

    def load_images(self) -> Tensor:
        """Load ``(batch_size, size, size)`` photographs."""
        return load_image_batch(self.batch_size, self.size).to(self.device)

    def build_problem(self) -> BenchmarkProblem:
        """Build the 2-D Hadamard operators."""
        return BenchmarkProblem(self.size, self.alpha, self.device)


def simulate_hadamard_scan(case: Case, layout: str = "pairs") -> Acquisition:
    """Simulate a scan with Hadamard patterns in variance order."""
    patterns = HadamardPatterns(case.size, case.measurement_count)
    return simulate(case.load_images(), patterns, case.alpha, layout=layout)


def simulate_fourier_scan(case: Case) -> Acquisition:
    """Simulate a four-phase Fourier scan with as many readings as the Hadamard scan."""
    patterns = FourierPatterns(case.size, case.measurement_count // 2)
    return simulate(case.load_images(), patterns, case.alpha)


def simulate_stack_scan(case: Case, pattern_count: int) -> Acquisition:
    """Simulate one reading for each of ``pattern_count`` random binary patterns."""
    generator = torch.Generator().manual_seed(0)
    matrix = torch.randint(2, (pattern_count, case.size**2), generator=generator)
    patterns = MatrixPatterns(matrix, (case.size, case.size))
    return simulate(case.load_images(), patterns, case.alpha, layout="single")


def prepare_reconstruct(case: Case, layout: str = "pairs", uncertainty: bool = False) -> Call:
    """Prepare :func:`reconstruct` for a clean Hadamard scan.

    Args:
        case: The size of the workload.
        layout: The arrangement of the readings.
        uncertainty: Whether the call also estimates the error of each pixel.
    """
    scan = simulate_hadamard_scan(case, layout)
    return partial(reconstruct, scan, case.model, uncertainty=uncertainty)


def prepare_faulty_scan(case: Case) -> Call:
    """Prepare :func:`reconstruct` for a scan with lamp drift, a gain mismatch and an outlier."""
    scan = simulate_hadamard_scan(case)
    counts = torch.as_tensor(scan.counts).clone()
    reading_count = counts.shape[-1]
    counts *= torch.linspace(1, _FINAL_LAMP_LEVEL, reading_count, device=counts.device)
    counts[:, 1::2] *= _NEGATIVE_HALF_GAIN
    counts[:, reading_count // 2] *= _OUTLIER_FACTOR
    return partial(reconstruct, Acquisition(counts, scan.patterns), case.model)


def prepare_cube(case: Case) -> Call:
    """Prepare the joint :func:`reconstruct` of a cube with ``batch_size`` channels."""
    cube, wavelengths = spectral_cube(case.batch_size, case.size)
    patterns = HadamardPatterns(case.size, case.measurement_count)
    scan = simulate(cube.to(case.device), patterns, case.alpha, wavelengths=wavelengths)
    return partial(reconstruct, scan, case.model)


def prepare_fourier(case: Case) -> Call:
    """Prepare :func:`reconstruct` for a Fourier scan."""
    return partial(reconstruct, simulate_fourier_scan(case), case.model)


def prepare_pattern_stack(case: Case) -> Call:
    """Prepare :func:`reconstruct` for a stack of random patterns."""
    return partial(reconstruct, simulate_stack_scan(case, case.measurement_count), case.model)


def _build_pretrained(case: Case, acqu: nn.Module, is_split: bool = True) -> DeepEMNet:
    preprocessing = prep.UnsplitRescale(case.alpha) if is_split else prep.Rescale(case.alpha)
    return DeepEMNet.pretrained(acqu, preprocessing, case.model, device=case.device)


def _prepare_spyrit_operator(case: Case, acqu: nn.Module) -> Call:
    network = _build_pretrained(case, acqu)
    counts = network.acquire(case.load_images()[:, None])
    return partial(network.reconstruct, counts)


def prepare_spyrit(case: Case) -> Call:
    """Prepare ``DeepEMNet`` for a 2-D Hadamard scan."""
    return _prepare_spyrit_operator(case, case.build_problem().acqu)


def prepare_unsplit_scan(case: Case) -> Call:
    """Prepare ``DeepEMNet`` for the signed measurements of ``forward_H``."""
    problem = case.build_problem()
    counts = problem.simulate_counts(case.batch_size)
    network = _build_pretrained(case, problem.acqu, is_split=False)
    return partial(network.reconstruct, counts[..., 0::2] - counts[..., 1::2])


def prepare_line_scan(case: Case) -> Call:
    """Prepare ``DeepEMNet`` for 1-D Hadamard patterns that measure each image row."""
    acqu = operators.build_line_operator(case.size, case.alpha)
    return _prepare_spyrit_operator(case, acqu)


def prepare_freeform_scan(case: Case) -> Call:
    """Prepare ``DeepEMNet`` for a complete Hadamard scan of a disk with a quarter of the pixels."""
    acqu = operators.build_freeform_operator(operators.build_disk_mask(case.size), case.alpha)
    return _prepare_spyrit_operator(case, acqu)


def prepare_dynamic_scan(case: Case) -> Call:
    """Prepare ``DeepEMNet`` for motion compensation, with ``H_dyn`` already built."""
    shape = (case.size, case.size)
    frame_count = 2 * case.measurement_count
    motion = operators.build_stretching_motion(case.size, frame_count, _STRETCH_AMPLITUDE)
    acqu = meas.DynamicHadamSplit2d(
        1, case.size, case.measurement_count, img_shape=shape, noise_model=noise.Poisson(case.alpha)
    )
    acqu.build_dynamic_forward(motion, warping="image", mode="bilinear", verbose=False)
    image = load_image_batch(1, case.size)[:, None]
    counts = acqu(motion(image, 0, frame_count, mode="bilinear"))
    batch = counts.to(case.device).repeat(case.batch_size, 1, 1)
    return partial(_build_pretrained(case, acqu).reconstruct, batch)


def prepare_pinvnet(case: Case) -> Call:
    """Prepare SPyRiT's ``PinvNet`` with our one-argument denoiser."""
    problem = case.build_problem()
    denoiser = PretrainedDenoiser()
    network = recon.PinvNet(problem.acqu, problem.prep, denoiser, device=problem.device)
    return partial(network.eval().reconstruct, problem.simulate_counts(case.batch_size))


def _build_camera(case: Case) -> deepinv.physics.LinearPhysics:
    patterns = HadamardPatterns(case.size, case.measurement_count)
    return build_camera(patterns, case.alpha, case.device)


def _prepare_physics(case: Case, physics: deepinv.physics.LinearPhysics) -> Call:
    model = DeepEM.pretrained(case.model, device=case.device)
    y = physics(case.load_images()[:, None])
    return partial(model.forward, y, physics)


def prepare_deepinv(case: Case) -> Call:
    """Prepare ``DeepEM`` for a 2-D Hadamard scan."""
    return _prepare_physics(case, _build_camera(case))


def prepare_inpainting(case: Case) -> Call:
    """Prepare ``DeepEM`` for a random quarter of the pixels."""
    shape = (1, case.size, case.size)
    generator = torch.Generator().manual_seed(0)
    mask = torch.rand(shape, generator=generator) < case.measurement_count / case.size**2
    physics = deepinv.physics.Inpainting(
        shape,
        mask.float(),
        noise_model=deepinv.physics.GaussianNoise(_GAUSSIAN_NOISE_STD),
        device=case.device,
    )
    return _prepare_physics(case, physics)


def prepare_admm(case: Case) -> Call:
    """Prepare a few iterations of deepinv's ``ADMM``, with our data fidelity and denoiser."""
    camera = _build_camera(case)
    prior = deepinv.optim.PnP(DeepinvDenoiser().to(case.device))
    model = deepinv.optim.ADMM(
        BayesianFidelity(), prior, g_param=_GAUSSIAN_NOISE_STD, max_iter=ADMM_ITERATION_COUNT
    )
    y = camera(case.load_images()[:, None])
    return partial(model, y, camera)
