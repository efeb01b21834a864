"""The selection of the weights that score best on the held-out images."""

import copy

import torch

from spyrit_deepem.metrics import psnr
from spyrit_deepem.networks.model import Model
from spyrit_deepem.training.batches import Batch
from spyrit_deepem.training.losses import compute_loss
from spyrit_deepem.utils.safetensors_files import JsonObject

#: The entry of a run's record that holds the scores of the initial and of the best weights.
_VALIDATION_KEY = "validation"
#: The format of each metric. Higher is better for both.
_SCORE_FORMATS = {"PSNR": "{:.2f} dB", "log-likelihood": "{:.3f}"}


class ModelSelection:
    """Keeps the best of the models of a run, the initial one included.

    Args:
        model: The initial model, or the best one so far of a resumed run.
        batch: The validation scans.
        record: The record of the run, which receives the scores.
        uncertainty_only: Whether to score the error estimate instead of the images.

    Attributes:
        best_model: A copy of the model with the highest score.
    """

    def __init__(
        self, model: Model, batch: Batch, record: JsonObject, uncertainty_only: bool
    ) -> None:
        self.best_model = copy.deepcopy(model).to(batch.images.device).eval()
        self._batch = batch
        self._record = record
        self._metric = "log-likelihood" if uncertainty_only else "PSNR"
        if _VALIDATION_KEY not in record:
            score = self._compute_scores(self.best_model)[self._metric]
            scores = {"initial": score, "best": score, "best_steps": record["steps"]}
            record[_VALIDATION_KEY] = {"metric": self._metric, **scores}

    @torch.no_grad()
    def _compute_scores(self, model: Model) -> dict[str, float]:
        batch = self._batch
        scores = {"PSNR": float(psnr(model(batch.measurements, batch.cache), batch.images).mean())}
        if self._metric not in scores:
            scores[self._metric] = -float(compute_loss(model, batch).uncertainty)
        return scores

    def validate_model(self, model: Model) -> float:
        """Keep the weights of ``model`` if they are the best so far, and return their PSNR."""
        scores = self._compute_scores(model)
        summary = self._record[_VALIDATION_KEY]
        if scores[self._metric] > summary["best"]:
            summary.update(best=scores[self._metric], best_steps=self._record["steps"])
            self.best_model.load_state_dict(model.state_dict())
        return scores["PSNR"]


def describe_validation(record: JsonObject) -> str:
    """State the scores before and after a run; a record of an earlier release has none."""
    if _VALIDATION_KEY not in record:
        return "no validation scores were recorded"
    summary = record[_VALIDATION_KEY]
    format_score = _SCORE_FORMATS[summary["metric"]].format
    return (
        f"validation {summary['metric']} {format_score(summary['initial'])} before training and "
        f"{format_score(summary['best'])} after, with the weights of step {summary['best_steps']}"
    )
