"""A single-pixel camera that displays each Hadamard pattern as two non-negative halves."""

import copy
import warnings
from dataclasses import replace

import torch
from deepinv.physics import (
    GaussianNoise,
    LinearPhysics,
    NoiseModel,
    SinglePixelCamera,
    ZeroNoise,
)
from torch import Tensor
from typing_extensions import override

from spyrit_deepem.calibration.pipeline import calibrate
from spyrit_deepem.calibration.readings import CalibrationOptions, Readings
from spyrit_deepem.deepinv.noise import NoiseLevels, get_noise_parameter
from spyrit_deepem.deepinv.stock_camera import (
    STOCK_ORDERINGS,
    get_stock_basis,
    list_stock_patterns,
)
from spyrit_deepem.operators.base import clamp_round_off
from spyrit_deepem.operators.hadamard import HadamardPatterns, parse_image_shape
from spyrit_deepem.solvers.cache import get_operator_cache
from spyrit_deepem.utils.reporting import warn_about_faults
from spyrit_deepem.utils.tensors import RealArray, to_floating_tensor

#: The default of ``max_iter`` in ``LinearPhysics.compute_norm``, which passes it on.
_DEFAULT_POWER_ITERATIONS = 100


def interleave_halves(y: Tensor) -> Tensor:
    """Convert deepinv's ``(..., 2, M)`` to interleaved pairs ``(..., 2M)``."""
    return torch.stack(y.unbind(-2), -1).flatten(-2)


def separate_halves(counts: Tensor) -> Tensor:
    """Convert interleaved pairs ``(..., 2M)`` to deepinv's ``(..., 2, M)``."""
    return torch.stack([counts[..., 0::2], counts[..., 1::2]], -2)


def _apply_identity(x: Tensor, **_: object) -> Tensor:
    """Replace deepinv's default lambdas, which cannot be pickled."""
    return x


def _restore_pattern_sequence(
    camera: "SplitHadamardCamera", state_dict: dict[str, Tensor], prefix: str, *_: object
) -> None:
    """Adopt the stored sequence of the camera's patterns, as a ``load_state_dict`` pre-hook.

    Raises:
        ValueError: If the state dict holds another set of patterns.
    """
    stored_indices = state_dict.get(prefix + "indices", camera.indices).cpu()
    if not torch.equal(stored_indices.sort().values, camera.patterns.indices.sort().values):
        raise ValueError(f"the state dict holds other patterns than {camera.patterns!r}")
    camera.patterns = HadamardPatterns(camera.patterns.shape, order=stored_indices)


class SplitHadamardCamera(LinearPhysics):
    r"""A single-pixel camera that measures the two halves of each Hadamard pattern.

    .. math:: y = \mathrm{noise}(H^\pm x), \qquad H^\pm = (1 \pm H) / 2

    The pseudo-inverse, the proximal operator and the norm have closed forms.

    Args:
        m: M, the number of patterns.
        img_size: ``(C, H, W)``, with sides that are powers of two. Images may have any number of
            channels.
        ordering: An ``order`` of :class:`~spyrit_deepem.HadamardPatterns`, or an ``ordering`` of
            ``SinglePixelCamera``, which selects the same patterns as in that class.
        noise_model: For α photons in a white pixel, ``PoissonNoise(gain=1 / α)``. By default,
            there is no noise.
        device: The device of the noise model's parameters.

    Attributes:
        patterns: The patterns, in acquisition sequence.

    Shape:
        Images ``(B, C, H, W)`` give measurements ``(B, C, 2, M)``, with the positive halves first.

    Raises:
        ValueError: If ``m``, ``img_size`` or ``ordering`` is invalid.

    Example:
        >>> camera = SplitHadamardCamera(2, (1, 4, 4))
        >>> camera(torch.ones(1, 1, 4, 4))
        tensor([[[[16.,  8.],
                  [ 0.,  8.]]]])
    """

    indices: Tensor

    def __init__(
        self,
        m: int,
        img_size: tuple[int, int, int],
        ordering: str | RealArray = "variance",
        noise_model: NoiseModel | None = None,
        device: str | torch.device = "cpu",
    ) -> None:
        if len(img_size) != 3:
            raise ValueError(f"img_size must be (C, H, W), got {img_size}")
        shape = parse_image_shape(img_size[1:])
        if isinstance(ordering, str) and ordering in STOCK_ORDERINGS:
            ordering = list_stock_patterns(ordering, shape, m)
        super().__init__(
            A=_apply_identity,
            img_size=tuple(img_size),
            noise_model=ZeroNoise() if noise_model is None else noise_model,
            sensor_model=_apply_identity,
        )
        self.patterns = HadamardPatterns(shape, m, ordering)
        self.register_buffer("indices", self.patterns.indices)
        self.register_load_state_dict_pre_hook(_restore_pattern_sequence)
        self.to(device)

    def _interleave_readings(self, y: Tensor) -> Tensor:
        if y.ndim != 4 or y.shape[-2:] != (2, self.patterns.count):
            raise ValueError(
                f"y has shape {tuple(y.shape)}; expected (B, C, 2, {self.patterns.count})"
            )
        return interleave_halves(y)

    @override
    def A(self, x: Tensor, **kwargs: object) -> Tensor:
        """Compute the noiseless measurements ``(B, C, 2, M)`` of images ``(B, C, H, W)``."""
        return separate_halves(self.patterns.split(x))

    @override
    def A_adjoint(self, y: Tensor, **kwargs: object) -> Tensor:
        """Apply the transpose of :meth:`A`. The result is about ``N·M/2`` times the image."""
        return self.patterns.apply_split_adjoint(self._interleave_readings(y))

    @override
    def A_dagger(self, y: Tensor, *args: object, **kwargs: object) -> Tensor:
        """Apply the pseudo-inverse of :meth:`A`. The options of iterative solvers are ignored."""
        return self.patterns.solve_split_least_squares(self._interleave_readings(y))

    @override
    def prox_l2(
        self,
        z: Tensor | float | None,
        y: Tensor,
        gamma: Tensor | float,
        *args: object,
        **kwargs: object,
    ) -> Tensor:
        r"""Minimise :math:`\gamma \|A x - y\|^2 + \|x - z\|^2` over :math:`x`.

        Args:
            z: Images ``(B, C, H, W)``, or a constant; None means zero.
            y: The measurements, of shape ``(B, C, 2, M)``.
            gamma: A number, or one value per image or per channel.
            *args: The options of iterative solvers, which are ignored.
            **kwargs: Further options of iterative solvers, which are ignored.

        Returns:
            Images of shape ``(B, C, H, W)``.
        """
        readings = self._interleave_readings(y)
        start = torch.as_tensor(0.0 if z is None else z).to(y)
        start = start.expand(*y.shape[:2], *self.patterns.shape)
        weight = torch.as_tensor(gamma).to(y)
        batch_shape = (*weight.shape, 1, 1)[:2]
        damping = 1 / weight.reshape(*batch_shape, 1)
        residual = readings - self.patterns.split(start)
        return start + self.patterns.solve_split_least_squares(residual, damping)

    @override
    def compute_sqnorm(self, x0: Tensor | None = None, **kwargs: object) -> Tensor:
        r"""Return :math:`\|A^\top A\|`, with the dtype and device of ``x0`` if it is given."""
        if kwargs.get("max_iter", _DEFAULT_POWER_ITERATIONS) != _DEFAULT_POWER_ITERATIONS:
            warnings.warn("max_iter is ignored: the norm has a closed form", stacklevel=2)
        if x0 is None:
            return torch.tensor(self.patterns.split_squared_norm, device=self.indices.device)
        return x0.new_tensor(self.patterns.split_squared_norm)

    @override
    def update(self, **kwargs: Tensor | float | None) -> None:
        """Set parameters of the noise model.

        Args:
            **kwargs: ``gain`` or its inverse ``alpha``, and ``sigma``. Each is a number, or one
                value per image.

        Raises:
            ValueError: If the noise model has no parameter of that name.
        """
        valid_names = {"seed", *dict(self.noise_model.named_buffers())}
        valid_names |= {name for name in ("gain", "sigma") if hasattr(self.noise_model, name)}
        if "gain" in valid_names:
            valid_names.add("alpha")
        unknown_names = sorted(kwargs.keys() - valid_names)
        if unknown_names:
            raise ValueError(
                f"unknown keyword {unknown_names[0]!r} for {type(self.noise_model).__name__}; "
                f"expected one of {', '.join(sorted(valid_names))}"
            )
        alpha = kwargs.pop("alpha", None)
        if alpha is not None:
            kwargs["gain"] = 1 / torch.as_tensor(alpha)
        super().update(**kwargs)

    @override
    def noise(self, x: Tensor, seed: int | None = None, **kwargs: Tensor | float | None) -> Tensor:
        """Apply the noise model.

        Args:
            x: The output of :meth:`A`.
            seed: A seed for the noise model's random number generator.
            **kwargs: Parameters of the noise model, as in :meth:`update`.

        Returns:
            Noisy measurements with the shape of ``x``.

        Raises:
            ValueError: If a per-sample noise parameter has another batch size than ``x``.
        """
        self.update(**kwargs)
        for name in ("gain", "sigma"):
            get_noise_parameter(self.noise_model, name, len(x))
        return self.noise_model(clamp_round_off(x.flatten(-2)).view_as(x), seed=seed)

    def build_readings(self, y: Tensor, levels: NoiseLevels) -> Readings:
        """Convert measurements to one row of readings per channel.

        Args:
            y: The measurements, of shape ``(B, C, 2, M)``.
            levels: The noise of each image.

        Returns:
            B·C rows of interleaved pairs, in image units.
        """
        counts = levels.convert_to_image_units(self._interleave_readings(y)).flatten(0, 1)
        detector = levels.build_detector(y.shape[1], counts)
        unit = counts.new_ones(len(counts), 1)
        readings = Readings(counts, "pairs", detector, unit=unit, is_normalized=True)
        return replace(readings, is_nonnegative=levels.counts_photons)

    def differenced(self, y: Tensor) -> tuple[Tensor, SinglePixelCamera]:
        """Express a scan as one of an orthonormal ``SinglePixelCamera`` with white Gaussian noise.

        Gradient methods converge far faster on that operator, and methods for Gaussian noise need
        its noise level.

        Args:
            y: The measurements, of shape ``(B, C, 2, M)``.

        Returns:
            The zero-filled coefficients ``(B, C, H, W)``, and their camera. Its ``sigma`` is a
            scalar for one image, and has shape ``(B,)`` for several.

        Example:
            >>> camera = SplitHadamardCamera(4, (1, 4, 4))
            >>> x = torch.rand(1, 1, 4, 4)
            >>> coefficients, view = camera.differenced(camera(x))
            >>> torch.allclose(coefficients, view.A(x), atol=1e-5)
            True
        """
        y = to_floating_tensor(y, torch.float32)
        patterns = self.patterns
        readings = self.build_readings(y, NoiseLevels.from_noise_model(self.noise_model, len(y)))
        calibration = calibrate(readings, get_operator_cache(patterns), CalibrationOptions())
        warn_about_faults(self, calibration.diagnostics)
        values = calibration.measurements.values.unflatten(0, y.shape[:2])
        variance = calibration.measurements.mean_variance.detach().view(len(y), -1).mean(1)
        sigma = (variance / patterns.pixel_count).sqrt().squeeze()
        image_shape = (y.shape[1], *patterns.shape)
        # The mask is replaced below, so the ordering has no effect.
        view = SinglePixelCamera(
            patterns.count, image_shape, ordering="xy", device=y.device, dtype=y.dtype
        )
        view.update(mask=self._convert_to_stock_layout(torch.ones_like(values[:1])))
        view.set_noise_model(GaussianNoise(sigma))
        return self._convert_to_stock_layout(values / patterns.pixel_count**0.5), view

    def _convert_to_stock_layout(self, values: Tensor) -> Tensor:
        """Convert ``(..., M)`` to the zero-filled ``(..., H, W)`` of ``SinglePixelCamera``."""
        shape = self.patterns.shape
        grid = self.patterns.scatter_coefficients(values)
        return get_stock_basis(shape).gather_coefficients(grid).unflatten(-1, shape)

    @override
    def __getstate__(self) -> dict[str, object]:
        # deepinv's noise models hold a lambda that they never call, and that cannot be pickled.
        noise_model = copy.copy(self.noise_model)
        if type(noise_model).forward is not NoiseModel.forward:
            noise_model.noise_model = _apply_identity
        children = dict(self.named_children()) | {"noise_model": noise_model}
        return vars(self) | {"_modules": children}
