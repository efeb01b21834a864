"""Any linear physics as a matrix-free operator."""

from functools import partial

import torch
from deepinv.physics import LinearPhysics, Physics, adjoint_function
from torch import Tensor

from spyrit_deepem.operators.matrix_free import MatrixFreeOperator
from spyrit_deepem.utils.precision import use_full_precision
from spyrit_deepem.utils.tensors import generate_fixed_signs

#: The largest relative error of an exact adjoint in the dot-product test, far above round-off.
_ADJOINT_TOLERANCE = 1e-4


@torch.no_grad()
def _has_exact_adjoint(physics: LinearPhysics, shape: tuple[int, ...], like: Tensor) -> bool:
    """Check that ``<A x, A x> = <x, Aᵀ A x>`` for one batch ``x`` of random signs."""
    images = generate_fixed_signs(shape[1:], like).expand(shape).contiguous()
    with use_full_precision(like):
        values = physics.A(images)
        adjoint_product = (images * physics.A_adjoint(values)).sum()
    forward_product = values.square().sum()
    return bool((adjoint_product - forward_product).abs() <= _ADJOINT_TOLERANCE * forward_product)


def build_physics_operator(physics: LinearPhysics, y: Tensor) -> MatrixFreeOperator:
    """Wrap ``physics`` for batches of measurements like ``y``.

    Conjugate gradients diverge with an approximate adjoint, which some physics have. Automatic
    differentiation then provides the exact one, as it does for a physics that is being trained.

    Args:
        physics: The physics.
        y: A batch with the required shape, dtype and device.

    Returns:
        An operator from images to flattened measurements.
    """
    shape = tuple(physics.A_adjoint(torch.zeros_like(y)).shape)
    zeros = y.new_zeros(shape)
    with torch.enable_grad():
        is_trainable = physics.A(zeros).requires_grad
    adjoint = physics.A_adjoint
    if is_trainable:
        # A_adjoint may use a copy of the trainable parameters, which has no gradient.
        adjoint = partial(Physics.A_vjp, physics, zeros)
    elif not _has_exact_adjoint(physics, shape, y):
        adjoint = adjoint_function(physics.A, shape, y.device, y.dtype)

    def measure(images: Tensor) -> Tensor:
        # A physics may have parameters for each image, so it always receives the full batch.
        return physics.A(images.expand(shape).contiguous()).flatten(1)

    def apply_adjoint(values: Tensor) -> Tensor:
        return adjoint(values.reshape(y.shape))

    return MatrixFreeOperator(measure, apply_adjoint, shape[1:], y[0].numel())
