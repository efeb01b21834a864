"""The initial model of a run, and its task."""

import torch

from spyrit_deepem.networks.checkpoint import load_model
from spyrit_deepem.networks.model import Model
from spyrit_deepem.networks.papers import PaperModel
from spyrit_deepem.networks.universal import UniversalModel
from spyrit_deepem.operators.hadamard import HadamardPatterns
from spyrit_deepem.solvers.learned_steps import LearnedDiagonalStep
from spyrit_deepem.solvers.priors import StationaryPrior
from spyrit_deepem.training.fit_prior import fit_prior_to_images
from spyrit_deepem.training.growth import expand_model
from spyrit_deepem.training.random_source import RandomSource
from spyrit_deepem.training.settings import Settings
from spyrit_deepem.training.tasks import FixedTask, UniversalTask
from spyrit_deepem.training.tiles import TilePool
from spyrit_deepem.utils.safetensors_files import JsonObject

#: Above this side, a stationary prior replaces the papers' dense covariance.
_MAX_DENSE_SIDE = 64
#: The sample of a network's errors that a learned data step is initialised from.
_ERROR_BATCH_COUNT = 16
_ERROR_BATCH_SIZE = 32


def build_task(model: Model, settings: Settings, pool: TilePool) -> FixedTask:
    """Build the distribution of scans that ``model`` trains on."""
    recipe = settings.recipe
    if isinstance(model, PaperModel):
        return FixedTask(pool, model.patterns, recipe.alpha)
    patterns = HadamardPatterns(settings.size, recipe.count, settings.order)
    if not settings.universal:
        return FixedTask(pool, patterns, recipe.alpha)
    return UniversalTask(pool, patterns, recipe.alpha, bool(settings.uncertainty_only))


@torch.no_grad()
def _fit_error_prior(model: PaperModel, task: FixedTask) -> StationaryPrior:
    """Fit a stationary prior to a model's errors; a dense one would be mostly sampling noise."""
    device = task.pool.device
    model = model.to(device)
    errors = []
    for index in range(_ERROR_BATCH_COUNT):
        batch = task.sample_batch(_ERROR_BATCH_SIZE, index, RandomSource([1, index], device))
        errors.append(model(batch.measurements, batch.cache) - batch.images)
    return StationaryPrior.fit(errors)


def _warm_start(model: PaperModel, source: PaperModel, task: FixedTask) -> None:
    """Copy the denoiser of ``source``, and fit a learned data step to that model's errors."""
    if source.config["denoiser"] != model.config["denoiser"]:
        raise ValueError(
            f"start_from has the denoiser {source.config['denoiser']!r}; "
            f"expected {model.config['denoiser']!r}"
        )
    for denoiser in model.denoisers:
        denoiser.load_state_dict(source.denoisers[0].state_dict())
    if isinstance(model.later_step, LearnedDiagonalStep):
        model.later_step.initialize_from_prior(_fit_error_prior(source, task))


def _build_paper_model(settings: Settings, pool: TilePool, source: Model | None) -> PaperModel:
    is_dense = settings.size <= _MAX_DENSE_SIDE
    prior = fit_prior_to_images(pool.prior_images, settings.size, is_dense)
    order = prior.hadamard_variances() if settings.order == "variance" else settings.order
    patterns = HadamardPatterns(settings.size, settings.recipe.count, order)
    config: JsonObject = settings.recipe.config | {"stationary": not is_dense}
    if source is not None:
        # A U-Net to start from keeps its form, with or without the residual connection.
        denoisers = (config.get("denoiser", ""), source.config["denoiser"])
        if all(name.endswith("unet") for name in denoisers):
            config["denoiser"] = source.config["denoiser"]
    model = PaperModel(patterns.shape, patterns.indices.tolist(), **config).set_prior(prior)
    if not isinstance(source, PaperModel):
        return model
    source.check_operator(model.patterns)
    if source.config == model.config:
        return source
    _warm_start(model, source, build_task(model, settings, pool))
    return model


def _build_universal_model(settings: Settings, source: Model | None) -> UniversalModel:
    config = settings.recipe.config
    if not isinstance(source, UniversalModel):
        return UniversalModel(**config)
    # Only "best" expands its source, so that the default method fine-tunes a model of any shape.
    return expand_model(source, config) if "iterations" in config else source


def build_initial_model(settings: Settings, pool: TilePool) -> Model:
    """Build a new model, or load the one to fine-tune.

    Raises:
        ValueError: If ``settings.start_from`` does not match the method.
    """
    source = None if settings.start_from is None else load_model(settings.start_from)
    expected_class = UniversalModel if settings.recipe.is_universal else PaperModel
    if source is not None and not isinstance(source, expected_class):
        raise ValueError(
            f"start_from={str(settings.start_from)!r} is a {source.kind!r} model; "
            f"method {settings.method!r} requires a {expected_class.kind!r} model"
        )
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(settings.seed)
        if settings.recipe.is_universal:
            return _build_universal_model(settings, source)
        return _build_paper_model(settings, pool, source)
