"""The options of a benchmark run, and the data that they select."""

import platform
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from spyrit_deepem import __version__
from spyrit_deepem.acquisition.scan import Acquisition
from spyrit_deepem.io.images import read_squares
from spyrit_deepem.samples import photographs
from spyrit_deepem.solvers.priors import DensePrior, StationaryPrior
from spyrit_deepem.training import fit_prior
from spyrit_deepem.utils.files import find_unused_path
from spyrit_deepem.utils.tensors import resolve_device

Value = TypeVar("Value")
#: The image side of both papers.
REFERENCE_SIZE = 64
#: A side at which every suite runs in seconds.
QUICK_SIZE = 16
#: The side of STL-10's images, which the papers resize to the reference size.
_TRAIN_IMAGE_SIZE = 96


@dataclass(frozen=True)
class BenchmarkConfig:
    """The options of ``spyrit-deepem benchmark``.

    Attributes:
        output_directory: Where figures and trained networks are written.
        test_source: The image source to score on; ``None`` selects scikit-image's photographs.
        train_source: The image source to fit priors, tune weights and train on, likewise.
        image_limit: The maximum number of test images.
        models: The names or checkpoint paths of the models to score.
        quick: Whether to run the smallest cases only, as a check that the suite works.
        device: The torch device to reconstruct on.
        sizes: The image sides of the ``grid``, ``speed`` and ``sweep`` suites.
        data_directory: The directory of the real scans or cubes.
        cube_path: The scene of the ``cube`` suite; ``None`` generates one.
        yeast_path: The two-channel image of the ``papers`` suite; ``None`` generates one.
        minutes: The training time per network of the ``papers`` suite.
        steps: The number of training steps per network, instead of ``minutes``.
        papers: The papers that the ``papers`` suite reproduces.
        networks: The only networks that the ``papers`` suite trains; it then scores none.
        scan: The scan of the ``scan`` suite.
        solver_paths: The files of additional solvers for the ``benchopt`` suite.
        case_count: The number of random scans of the ``faults`` suite.
        first_seed: The seed of the first of those scans.

    Raises:
        ValueError: If ``device`` is not available, or a count or the seed is out of range.
    """

    output_directory: Path = Path("benchmark-results")
    test_source: str | None = None
    train_source: str | None = None
    image_limit: int | None = None
    models: Sequence[str] = ("fast", "best")
    quick: bool = False
    device: str = "cpu"
    sizes: Sequence[int] | None = None
    data_directory: Path | None = None
    cube_path: Path | None = None
    yeast_path: Path | None = None
    minutes: float | None = None
    steps: int | None = None
    papers: Sequence[str] = ("taylor", "deep-em")
    networks: Sequence[str] = ()
    scan: Acquisition | None = None
    solver_paths: Sequence[Path] = ()
    case_count: int | None = None
    first_seed: int = 0

    def __post_init__(self) -> None:
        resolve_device(self.device)
        for option, count in (("--limit", self.image_limit), ("--cases", self.case_count)):
            if count is not None and count < 1:
                raise ValueError(f"{option} must be positive, got {count}")
        if self.first_seed < 0:
            raise ValueError(f"--first-seed must not be negative, got {self.first_seed}")

    @property
    def uses_cuda(self) -> bool:
        """Whether ``device`` is a CUDA GPU."""
        return torch.device(self.device).type == "cuda"

    def select_value(self, full: Value, quick: Value) -> Value:
        """Return the value for a full run, or the value for a quick run."""
        return quick if self.quick else full

    def select_size(self, size: int = REFERENCE_SIZE) -> int:
        """Return the image side ``size``, or a small one if ``quick`` is set."""
        return self.select_value(size, quick=QUICK_SIZE)

    def describe_images(self, images: Tensor) -> str:
        """Describe the output of :meth:`load_test_images`, for a table's title."""
        source = Path(self.test_source or "scikit-image's photographs").name
        return f"{len(images)} images of {source} at {images.shape[-2]}×{images.shape[-1]}"

    def load_test_images(self, size: int = REFERENCE_SIZE) -> Tensor:
        """Load the test images ``(n, size, size)``.

        They stay on the CPU, so that the simulated noise does not depend on ``device``.
        """
        limit = self.image_limit or self.select_value(None, quick=3)
        if self.test_source is None:
            return photographs(limit or 48, size)
        return torch.from_numpy(read_squares(self.test_source, size, limit))

    def load_train_images(self, count: int, size: int = REFERENCE_SIZE) -> Tensor:
        """Load the first ``count`` training images ``(count, size, size)``."""
        if self.train_source is None:
            return photographs(count, size, "train")
        return torch.from_numpy(read_squares(self.train_source, size, count, "train"))

    def load_training_data(self) -> str | NDArray[np.float32]:
        """Return the training images in a form that ``train`` and ``fit_prior`` accept."""
        count = self.select_value(1024, quick=32)
        return self.train_source or photographs(count, _TRAIN_IMAGE_SIZE, "train").numpy()

    def fit_training_prior(self, size: int) -> DensePrior | StationaryPrior:
        """Fit a dense prior to the user's training images, or a stationary one to the default set.

        The crops of a few photographs are too few to estimate a dense covariance.
        """
        return fit_prior(self.load_training_data(), size, dense=self.train_source is not None)

    def create_output_path(self, name: str) -> Path:
        """Create the output directory, and return a path in it that no earlier result uses."""
        self.output_directory.mkdir(parents=True, exist_ok=True)
        return find_unused_path(self.output_directory / name)

    def get_network_path(self, name: str) -> Path:
        """Return the checkpoint of a trained baseline. Quick runs have their own directory."""
        directory_name = self.select_value("networks", quick="networks-quick")
        return self.output_directory / directory_name / f"{name}.safetensors"

    def describe_machine(self) -> str:
        """Describe the hardware and the package versions in one sentence."""
        instruction_set = torch.backends.cpu.get_cpu_capability()
        cpu = f"{platform.machine()} CPU ({instruction_set}), {torch.get_num_threads()} threads"
        hardware = torch.cuda.get_device_name(self.device) if self.uses_cuda else cpu
        dependencies = [f"{name} {version(name)}" for name in ("torch", "spyrit", "deepinv")]
        return f"Measured on: {hardware}; {', '.join(dependencies)}, spyrit_deepem {__version__}."
