"""PSNR on SPyRiT's operators beside its ``TikhoNet``, and of the denoiser in its networks."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import torch
from spyrit.core import inverse, meas, noise, prep, recon
from torch import Tensor, nn

from spyrit_deepem.benchmarks import operators
from spyrit_deepem.benchmarks.case import Case
from spyrit_deepem.benchmarks.config import BenchmarkConfig
from spyrit_deepem.benchmarks.table import Row, Table, compute_rows
from spyrit_deepem.metrics import psnr
from spyrit_deepem.operators.transforms import build_cosine_matrix
from spyrit_deepem.solvers.priors import DensePrior
from spyrit_deepem.spyrit import DeepEMNet, PretrainedDenoiser

#: The label of a row, its operator, and the mask of the pixels to score.
_Operator = tuple[str, meas.Linear, Tensor]


def _generate_operators(case: Case) -> Iterator[_Operator]:
    side, shape = case.size, case.patterns.shape
    poisson = {"noise_model": noise.Poisson(case.alpha)}
    full_mask = torch.ones(shape, dtype=torch.bool)
    yield "HadamSplit2d", case.build_peer_acqu(), full_mask
    signed = case.build_peer_acqu()
    # This is the photon noise of an image of mean 0.5.
    signed.noise_model = noise.Gaussian(side * math.sqrt(0.5 / case.alpha))
    yield "HadamSplit2d.forward_H, Gaussian noise", signed, full_mask
    walsh = case.patterns.build_pattern_images().flatten(1).float()
    yield "Linear, 0/1 Walsh", meas.Linear((1 + walsh) / 2, shape, **poisson), full_mask
    cosines = build_cosine_matrix(side)[: side // 2].float() * math.sqrt(side / 2)
    matrices = {"DCT": torch.kron(cosines, cosines), "random ±1": torch.randn_like(walsh).sign()}
    for name, matrix in matrices.items():
        yield f"LinearSplit, {name}", meas.LinearSplit(matrix, shape, **poisson), full_mask
    yield "LinearSplit, line scan", operators.build_line_operator(case), full_mask
    disk_mask = operators.build_disk_mask(side)
    yield "FreeformLinearSplit, Walsh on a disk", operators.build_freeform_operator(case), disk_mask
    central_mask = nn.functional.pad(full_mask[: side // 2, : side // 2], [side // 4] * 4)
    yield "DynamicHadamSplit2d, known motion", operators.build_dynamic_operator(case), central_mask
    if hasattr(meas, "HadamSmatrix2d"):
        s_matrix = meas.HadamSmatrix2d(side, signed.M, signed.order, **poisson)
        yield "HadamSmatrix2d", s_matrix, full_mask


def _reconstruct_images(
    config: BenchmarkConfig, case: Case, acqu: meas.Linear, train_images: Tensor
) -> Iterator[tuple[str, Tensor]]:
    """Yield the name and the images of ``TikhoNet`` and of each model, on one scan."""
    if isinstance(acqu.noise_model, noise.Gaussian):
        preprocessing = prep.Identity()
        y = acqu.forward_H(case.images)
        variance = torch.full_like(y, acqu.noise_model.sigma**2)
    else:
        is_split = isinstance(acqu, meas.LinearSplit | meas.DynamicLinearSplit)
        preprocessing = case.prep if is_split else prep.Rescale(case.alpha)
        y = DeepEMNet(acqu, preprocessing).acquire(case.images)
        # A reading of zero would make the system singular.
        variance = preprocessing.sigma(y.clamp_min(1))
    is_dynamic = isinstance(acqu, meas.DynamicLinear)
    vectors = train_images.flatten(1) if is_dynamic else acqu.vectorize(train_images).flatten(0, -2)
    # The second moment is the best sigma for TikhoNet, whose prior mean is zero.
    tikhonov = inverse.Tikhonov(acqu, vectors.T @ vectors / len(vectors))
    scans = zip(preprocessing(y).split(1), variance.split(1), strict=True)
    yield "TikhoNet", torch.cat([tikhonov(values, row.diag_embed()) for values, row in scans])
    for model in ("linear", *config.models):
        network = DeepEMNet.pretrained(acqu, preprocessing, model, device=config.device)
        yield model, network.reconstruct(y.to(config.device)).cpu()


def _build_denoiser_table(model: str, case: Case, train_images: Tensor) -> Table:
    acqu = case.build_peer_acqu()
    sigma = DensePrior.fit([train_images]).matrix("hadamard").float()
    dcnet = partial(recon.DCNet, sigma=sigma)
    networks = {"PinvNet": recon.PinvNet, "DCNet": dcnet, "LearnedPGD": recon.LearnedPGD}
    denoisers = {
        "no denoiser": nn.Identity(),
        "denoiser": PretrainedDenoiser(model),
        "denoiser with meas_op": PretrainedDenoiser(model, meas_op=acqu),
    }

    def score_network(build_network: Callable[..., recon.FullNet], denoiser: nn.Module) -> float:
        network = build_network(acqu, case.prep, denoi=denoiser)
        return float(psnr(network.reconstruct(case.simulate_counts()), case.images).mean())

    rows = compute_rows("network", networks, denoisers, score_network)
    return Table(f"PSNR in dB of SPyRiT's networks with PretrainedDenoiser({model!r})", rows)


@torch.no_grad()
def run_suite(config: BenchmarkConfig) -> Iterator[Table]:
    """Score each operator, and then the pretrained denoiser."""
    torch.manual_seed(0)
    size = config.select_size()
    case = Case(size, scene=config.load_test_images(size))
    train_images = config.load_train_images(config.select_value(5000, quick=32), size)
    train_images = torch.cat([train_images, train_images.flip(-1)])
    rows = []
    for name, acqu, mask in _generate_operators(case):
        row: Row = {"operator": name}
        for method, images in _reconstruct_images(config, case, acqu, train_images):
            row[method] = float(psnr(images[..., mask], case.images[..., mask]).mean())
        rows.append(row)
    yield Table(f"PSNR in dB on {config.describe_images(case.images)}, M=N/4, α={case.alpha}", rows)
    yield _build_denoiser_table(config.models[0], case, train_images)
