from dataclasses import replace

import pytest
import torch
from training_helpers import CPU, build_batch, flatten_weights

import spyrit_deepem as em
from spyrit_deepem.networks.papers import PaperModel
from spyrit_deepem.networks.universal import UniversalModel
from spyrit_deepem.solvers.conjugate_gradients import ConvergenceError
from spyrit_deepem.training.methods import SCHEDULES
from spyrit_deepem.training.trainer import Trainer, build_optimizers


def build_tiny_model(head_std=0.0, **config):
    torch.manual_seed(0)
    model = UniversalModel([4, 6], [1, 1], [1], **config)
    torch.nn.init.normal_(model.networks[0].head.weight, std=head_std)
    return model


def build_paper_model(**config):
    patterns = em.HadamardPatterns(32, 64)
    model = PaperModel((32, 32), patterns.indices.tolist(), "diagonal", stationary=True, **config)
    return model.set_prior(em.StationaryPrior.natural((32, 32)))


def compute_step_gradient(batches, head_std=0.0):
    model = build_tiny_model(head_std)
    Trainer(model, SCHEDULES["linear"], CPU).run_step(batches, 0, 0.5)
    return torch.cat([parameter.grad.flatten() for parameter in model.networks.parameters()])


@pytest.fixture
def batches(photos):
    return [build_batch(photos, em.HadamardPatterns(32, count)) for count in (64, 1024)]


def test_batches_contribute_gradients_of_equal_norm_times_their_weight(batches):
    sparse_gradient, dense_gradient = (compute_step_gradient([batch]) for batch in batches)
    assert torch.isclose(sparse_gradient.norm(), dense_gradient.norm(), rtol=1e-3)
    actual = compute_step_gradient([batches[0], replace(batches[1], weight=2)])
    assert torch.allclose(actual, sparse_gradient + 2 * dense_gradient, atol=1e-8)


def test_a_batch_that_is_worse_than_linear_has_more_influence(batches):
    linear_gradient = compute_step_gradient(batches[:1])
    noisy_gradient = compute_step_gradient(batches[:1], head_std=1.0)
    assert torch.isclose(noisy_gradient.norm(), 4 * linear_gradient.norm(), rtol=1e-3)


def test_a_nan_batch_does_not_affect_the_other_batches_of_its_step(batches):
    nan_batch = replace(batches[1], images=batches[1].images * torch.nan)
    actual = compute_step_gradient([batches[0], nan_batch])
    assert torch.equal(actual, compute_step_gradient(batches[:1]))


def test_a_batch_that_does_not_converge_is_skipped(batches, monkeypatch):
    def fail_to_converge(*_):
        raise ConvergenceError

    monkeypatch.setattr(batches[1].cache.step, "compute_correction", fail_to_converge)
    assert torch.equal(compute_step_gradient(batches), compute_step_gradient(batches[:1]))


def test_a_nan_batch_leaves_the_batch_statistics_unchanged(photos):
    model = build_paper_model(denoiser="unet")
    trainer = Trainer(model, SCHEDULES["deep-em-paper"], CPU)
    batch = build_batch(photos[:2], model.patterns)
    initial = [buffer.clone() for buffer in model.denoisers.buffers()]
    trainer.run_step([batch], 0, 0)
    expected = [buffer.clone() for buffer in model.denoisers.buffers()]
    measurements = replace(batch.measurements, values=batch.measurements.values * torch.nan)
    assert trainer.run_step([replace(batch, measurements=measurements)], 1, 0).isnan()
    assert not any(map(torch.equal, initial, expected))
    assert all(map(torch.equal, trainer.get_averaged_model().denoisers.buffers(), expected))


def test_only_the_completion_matrix_has_the_lowest_rate():
    model = build_paper_model(later="learned", denoiser="convnet", iterations=2)
    model.completion_scale = torch.nn.Parameter(torch.ones(1))
    (adam,) = build_optimizers(model, SCHEDULES["deep-em-paper"])
    factors = {
        parameter: group["rate_factor"]
        for group in adam.param_groups
        for parameter in group["params"]
    }
    assert factors.pop(model.later_step.completion) == 0.01
    assert model.completion_scale in factors
    assert set(factors.values()) == {1}


@pytest.mark.parametrize(("side", "is_trained"), [(32, False), (256, True)])
def test_the_equalizer_trains_with_the_networks_on_large_images_only(side, is_trained):
    model = build_tiny_model(head_std=0.1, equalized=True)
    initial = flatten_weights(model.equalizer)
    batch = build_batch(em.samples.photographs(1, side), em.HadamardPatterns(side, order="raster"))
    Trainer(model, SCHEDULES["linear"], CPU).run_step([batch], 0, 0.5)
    assert torch.equal(flatten_weights(model.equalizer), initial) != is_trained
