"""The interface of a reconstruction model."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor, nn
from torch.nn import BatchNorm1d, BatchNorm2d, BatchNorm3d, SyncBatchNorm

from spyrit_deepem.acquisition.measurements import Measurements
from spyrit_deepem.operators.base import Operator
from spyrit_deepem.solvers.cache import OperatorCache
from spyrit_deepem.utils.chunks import get_chunk_size
from spyrit_deepem.utils.safetensors_files import JsonObject

_BATCH_NORMS = (BatchNorm1d, BatchNorm2d, BatchNorm3d, SyncBatchNorm)


@dataclass(frozen=True)
class Prediction:
    """The output of a model for one batch. Every tensor has shape ``(B, *shape)``.

    Attributes:
        iterates: The images after each iteration.
        std: The expected error of each pixel of the final images, if it was requested.
        linear: The images of the first data step, if the model has a linear baseline.
    """

    iterates: list[Tensor]
    std: Tensor | None = None
    linear: Tensor | None = None

    @property
    def image(self) -> Tensor:
        """The final images."""
        return self.iterates[-1]


class Model(nn.Module):
    """A complete reconstruction from measurements to images in the same units.

    Attributes:
        kind: The name of the class in checkpoints.
        is_scale_invariant: Whether the model accepts signed images in any unit, such as the
            components of a spectral cube.
        runs_user_code: Whether the model calls a user's denoiser, which may keep its inputs.
        config: The constructor arguments, as JSON values.
    """

    kind: ClassVar[str]
    is_scale_invariant: bool = True
    runs_user_code: ClassVar[bool] = False
    config: JsonObject

    def predict(
        self, measurements: Measurements, cache: OperatorCache, *, uncertainty: bool = False
    ) -> Prediction:
        """Reconstruct one batch.

        Args:
            measurements: The measurements of B images.
            cache: The operator that produced them.
            uncertainty: Whether to estimate the error of each pixel.

        Returns:
            The images after each iteration, in the units of ``measurements``.

        Raises:
            ValueError: If ``uncertainty`` is requested from a model without an estimate of it.
        """
        raise NotImplementedError

    def forward(self, measurements: Measurements, cache: OperatorCache | None = None) -> Tensor:
        """Return the final images of :meth:`predict`.

        Raises:
            TypeError: If the model is called on images, as the ``denoi`` of another network.
        """
        if cache is None or not isinstance(measurements, Measurements):
            raise TypeError(
                "a whole model takes measurements and their operator, got "
                f"{type(measurements).__name__}; use PretrainedDenoiser to denoise images"
            )
        return self.predict(measurements, cache).image

    def migrate_state(self, state_dict: dict[str, Tensor], prefix: str = "", *_: object) -> None:
        """Convert the entries below ``prefix`` of an earlier release's state, in place."""

    def check_operator(self, operator: Operator) -> None:
        """Check that the model accepts ``operator``.

        Raises:
            ValueError: If the model was built for other patterns.
        """

    def get_chunk_size(self, operator: Operator, like: Tensor) -> int:
        """Return the most efficient batch size for ``operator`` on the device of ``like``."""
        return get_chunk_size(operator.pixel_count, like)

    def uses_batch_statistics(self) -> bool:
        """Check whether splitting a batch would change the result."""
        return any(isinstance(layer, _BATCH_NORMS) and layer.training for layer in self.modules())

    def _reject_uncertainty(self, uncertainty: bool) -> None:
        if uncertainty:
            raise ValueError(
                f"uncertainty=True is not supported by a {self.kind!r} model; "
                "use 'fast', 'best' or 'linear'"
            )
