"""PSNR on SPyRiT's operators beside its ``TikhoNet``, and of the denoiser in its networks."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from spyrit.core import inverse, meas, noise, prep, recon
from torch import Tensor, nn

from spyrit_deepem.benchmarks import operators
from spyrit_deepem.benchmarks.config import BenchmarkConfig
from spyrit_deepem.benchmarks.table import Table
from spyrit_deepem.metrics import psnr
from spyrit_deepem.operators.hadamard import HadamardPatterns
from spyrit_deepem.operators.transforms import build_cosine_matrix
from spyrit_deepem.solvers.priors import DensePrior, StationaryPrior
from spyrit_deepem.spyrit import DeepEMNet, PretrainedDenoiser

_ALPHA = 10.0
_SIDE = 64
_QUICK_SIDE = 16
_TRAIN_IMAGE_COUNT = 5000
_QUICK_TRAIN_IMAGE_COUNT = 32
#: The largest relative stretch of the moving scene.
_MOTION_AMPLITUDE = 0.15


@dataclass(frozen=True)
class _Case:
    """One row of the table.

    Attributes:
        name: Its label.
        acqu: The operator.
        region: The mask of the pixels to score; by default, all.
        uses_forward_h: Whether to measure signed values, with the operator's Gaussian noise.
    """

    name: str
    acqu: meas.Linear
    region: Tensor | None = None
    uses_forward_h: bool = False


def _build_hadamard_operator(side: int, noise_model: nn.Module) -> meas.HadamSplit2d:
    order = StationaryPrior.natural(side).hadamard_variances()
    return meas.HadamSplit2d(side, side**2 // 4, order, noise_model=noise_model)


def _build_freeform_case(side: int) -> _Case:
    """Measure all Walsh functions of a disk that covers a quarter of the image."""
    region = operators.build_disk_mask(side)
    acqu = operators.build_freeform_operator(region, _ALPHA)
    return _Case("`FreeformLinearSplit`, Walsh on a disk", acqu, region)


def _build_dynamic_case(side: int) -> _Case:
    """Measure all Walsh functions of the central quarter of a scene that stretches periodically."""
    view_side = side // 2
    motion = operators.build_stretching_motion(side, 2 * view_side**2, _MOTION_AMPLITUDE)
    acqu = meas.DynamicHadamSplit2d(
        1, view_side, img_shape=(side, side), noise_model=noise.Poisson(_ALPHA)
    )
    acqu.build_dynamic_forward(motion)
    region = nn.functional.pad(torch.ones(view_side, view_side), [view_side // 2] * 4).bool()
    return _Case("`DynamicHadamSplit2d`, known motion", acqu, region)


def _generate_cases(side: int) -> Iterator[_Case]:
    shape = (side, side)
    poisson = noise.Poisson(_ALPHA)
    walsh = HadamardPatterns(side, side**2 // 4).build_pattern_images().flatten(1).float()
    cosines = build_cosine_matrix(side)[: side // 2].float() * math.sqrt(side / 2)
    yield _Case("`HadamSplit2d`", _build_hadamard_operator(side, poisson))
    # This is the photon noise of an image of mean 0.5.
    gaussian = noise.Gaussian(side * math.sqrt(0.5 / _ALPHA))
    signed = _build_hadamard_operator(side, gaussian)
    yield _Case("`HadamSplit2d.forward_H`, Gaussian noise", signed, uses_forward_h=True)
    yield _Case("`Linear`, 0/1 Walsh", meas.Linear((1 + walsh) / 2, shape, noise_model=poisson))
    matrices = {"DCT": torch.kron(cosines, cosines), "random ±1": torch.randn_like(walsh).sign()}
    for name, matrix in matrices.items():
        yield _Case(f"`LinearSplit`, {name}", meas.LinearSplit(matrix, shape, noise_model=poisson))
    yield _Case("`LinearSplit`, line scan", operators.build_line_operator(side, _ALPHA))
    yield _build_freeform_case(side)
    yield _build_dynamic_case(side)
    if hasattr(meas, "HadamSmatrix2d"):
        s_matrix = meas.HadamSmatrix2d(side, signed.M, signed.order, noise_model=poisson)
        yield _Case("`HadamSmatrix2d`", s_matrix)


def _compute_second_moment(acqu: meas.Linear, train_images: Tensor) -> Tensor:
    """Compute the best ``sigma`` for ``TikhoNet``, whose prior mean is zero."""
    if isinstance(acqu, meas.DynamicLinear):
        vectors = train_images.flatten(1)
    else:
        vectors = acqu.vectorize(train_images).flatten(0, -2)
    return vectors.T @ vectors / len(vectors)


def _compute_mean_psnr(images: Tensor, truth: Tensor, region: Tensor | None = None) -> float:
    if region is None:
        return float(psnr(images.cpu(), truth).mean())
    return float(psnr(images.cpu()[..., region], truth[..., region]).mean())


def _score_case(
    case: _Case, images: Tensor, train_images: Tensor, config: BenchmarkConfig
) -> list[object]:
    acqu = case.acqu
    tikhonov = inverse.Tikhonov(acqu, _compute_second_moment(acqu, train_images))
    if case.uses_forward_h:
        preprocessing = prep.Identity()
        y = acqu.forward_H(images)
        variance = torch.full_like(y, acqu.noise_model.sigma**2)
    else:
        is_split = isinstance(acqu, meas.LinearSplit | meas.DynamicLinearSplit)
        preprocessing = prep.UnsplitRescale(_ALPHA) if is_split else prep.Rescale(_ALPHA)
        y = DeepEMNet(acqu, preprocessing).acquire(images)
        # A reading of zero would make the system singular.
        variance = preprocessing.sigma(y.clamp_min(1))
    scans = zip(preprocessing(y).split(1), variance.split(1), strict=True)
    estimates = [torch.cat([tikhonov(values, diagonal.diag_embed()) for values, diagonal in scans])]
    for model in ("linear", *config.models):
        net = DeepEMNet.pretrained(acqu, preprocessing, model, device=config.device)
        estimates.append(net.reconstruct(y.to(config.device)))
    return [case.name, *(_compute_mean_psnr(item, images, case.region) for item in estimates)]


def _score_denoisers(images: Tensor, train_images: Tensor, config: BenchmarkConfig) -> Table:
    side = images.shape[-1]
    acqu = _build_hadamard_operator(side, noise.Poisson(_ALPHA))
    preprocessing = prep.UnsplitRescale(_ALPHA)
    sigma = DensePrior.fit([train_images]).matrix("hadamard").float()
    y = acqu(images)
    model = config.models[0]
    denoisers = [nn.Identity(), PretrainedDenoiser(model), PretrainedDenoiser(model, meas_op=acqu)]
    rows = []
    for net_class in (recon.PinvNet, recon.DCNet, recon.LearnedPGD):
        arguments = [sigma] if net_class is recon.DCNet else []
        nets = [net_class(acqu, preprocessing, *arguments, denoiser) for denoiser in denoisers]
        scores = [_compute_mean_psnr(net.reconstruct(y), images) for net in nets]
        rows.append([f"`{net_class.__name__}`", *scores])
    title = f"PSNR (dB) of SPyRiT's networks with `PretrainedDenoiser({model!r})`, `HadamSplit2d`."
    return Table(title, ["network", "no denoiser", "denoiser", "denoiser with `meas_op`"], rows)


@torch.no_grad()
def run_suite(config: BenchmarkConfig) -> Iterator[Table]:
    """Score each operator, and then the pretrained denoiser."""
    torch.manual_seed(0)
    side = _QUICK_SIDE if config.quick else _SIDE
    images = config.load_test_images(side)[:, None]
    train_count = _QUICK_TRAIN_IMAGE_COUNT if config.quick else _TRAIN_IMAGE_COUNT
    train_images = config.load_train_images(train_count, side)
    train_images = torch.cat([train_images, train_images.flip(-1)])
    rows = [_score_case(case, images, train_images, config) for case in _generate_cases(side)]
    title = (
        f"PSNR (dB) on {len(images)} images of {config.test_set_name}, {side}×{side}, "
        f"M={side**2 // 4}, α={_ALPHA:g}. `TikhoNet` has the second moment of the training images."
    )
    yield Table(title, ["operator", "`TikhoNet`", "linear", *config.models], rows)
    yield _score_denoisers(images, train_images, config)
