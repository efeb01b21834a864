"""The linear rows of the Taylor paper's Table 1, and the accuracy of the models."""

from collections.abc import Iterator

from spyrit_deepem import HadamardPatterns, reconstruct, simulate
from spyrit_deepem.benchmarks.baselines.methods import build_linear_model, build_published_method
from spyrit_deepem.benchmarks.config import REFERENCE_SIZE, BenchmarkConfig
from spyrit_deepem.benchmarks.published import TAYLOR_ALPHAS, TAYLOR_PSNR
from spyrit_deepem.benchmarks.scoring import compute_coverage, score_methods
from spyrit_deepem.benchmarks.table import Table, compute_rows
from spyrit_deepem.metrics import psnr, ssim

#: The range of light levels in which noise, and not subsampling, limits the PSNR.
_ALPHAS = {f"α={alpha}": alpha for alpha in (2, 5, 10, 50)}


def build_solver_table(config: BenchmarkConfig, size: int = REFERENCE_SIZE) -> Table:
    """Score the three solvers, with the covariance and the pattern order of the training images."""
    images = config.load_test_images(size)
    prior = config.fit_training_prior(size)
    patterns = HadamardPatterns(size, size**2 // 4, prior.hadamard_variances())
    methods = {
        solver: build_published_method(build_linear_model(solver, patterns, prior), config.device)
        for solver in ("diagonal", "exact", "taylor")
    }
    rows = score_methods(methods, images, patterns, TAYLOR_ALPHAS, {psnr: TAYLOR_PSNR})
    title = f"The data step alone: PSNR in dB (published) on {config.describe_images(images)}"
    return Table(f"{title}, M={patterns.count}", rows)


def run_suite(config: BenchmarkConfig) -> Iterator[Table]:
    """Measure PSNR, SSIM and interval coverage at 64×64, with M=1024."""
    yield build_solver_table(config)
    images = config.load_test_images()
    patterns = HadamardPatterns(REFERENCE_SIZE, REFERENCE_SIZE**2 // 4)

    def score_model(model: str, alpha: float) -> str:
        scan = simulate(images, patterns, alpha)
        result = reconstruct(scan, model, uncertainty=True, device=config.device)
        scores = [metric(result.image / alpha, images).mean() for metric in (psnr, ssim)]
        return "{:.2f} / {:.3f} / {:.1%}".format(*scores, compute_coverage(result, alpha * images))

    models = {model: model for model in ("linear", *config.models)}
    title = "Self-calibrated models: PSNR in dB / SSIM / pixels inside the nominal 90 % interval"
    yield Table(title, compute_rows("model", models, _ALPHAS, score_model))
