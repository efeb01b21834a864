"""The coefficient layout and the orderings of deepinv's ``SinglePixelCamera``."""

from collections.abc import Callable
from functools import lru_cache

import torch
from deepinv.physics import SinglePixelCamera
from torch import Tensor

from spyrit_deepem.operators.hadamard import HadamardPatterns
from spyrit_deepem.operators.transforms import Shape
from spyrit_deepem.utils.tensors import get_untraced_tensor
from spyrit_deepem.utils.tracing import run_untraced


@lru_cache(maxsize=4)
def get_stock_basis(shape: Shape) -> HadamardPatterns:
    """Return all patterns, in the order of the flattened output of ``SinglePixelCamera``."""
    return HadamardPatterns(shape, order="sylvester")


@run_untraced
def convert_stock_mask(camera: SinglePixelCamera) -> tuple[HadamardPatterns, Tensor] | None:
    """Return the patterns of a camera and their flat indices in its output, the constant one first.

    The result is None unless the mask is constant, binary and the same in every channel.
    """
    mask = get_untraced_tensor(camera, "mask")
    is_measured = mask[:1, :1] != 0
    if not camera.fast or mask.requires_grad or not (mask == is_measured).all():
        return None
    is_measured[..., 0, 0] = True
    indices = is_measured.flatten().nonzero()[:, 0]
    basis = get_stock_basis(tuple(mask.shape[-2:]))
    return HadamardPatterns(basis.shape, order=basis.indices[indices.cpu()]), indices


def _order_by_xy(shape: Shape) -> Tensor:
    rows = torch.arange(shape[0])[:, None]
    columns = torch.arange(shape[1])
    return (4 * rows * columns + rows**2 + columns**2).flatten().argsort(stable=True)


def _order_by_sequency(shape: Shape) -> Tensor:
    # The sequency of a pattern flattened by columns reverses its direction in every other row.
    indices = torch.arange(shape[0] * shape[1]).view(shape)
    indices[1::2] = indices[1::2].flip(1)
    return indices.flatten()


#: The acquisition sequence of all patterns, for each ordering of ``SinglePixelCamera``.
STOCK_ORDERINGS: dict[str, Callable[[Shape], Tensor]] = {
    "sequency": _order_by_sequency,
    "cake_cutting": lambda shape: HadamardPatterns(shape, order="cake_cutting").indices,
    "zig_zag": lambda shape: HadamardPatterns(shape, order="zigzag").indices,
    "xy": _order_by_xy,
}


def list_stock_patterns(ordering: str, shape: Shape, pattern_count: int) -> Tensor:
    """List the indices of the patterns that ``SinglePixelCamera`` selects, in acquisition sequence.

    That class has a mask but no sequence. Its mask decides which of the tied patterns at the end
    are included, so that both cameras measure the same coefficients.

    Args:
        ordering: A key of :data:`STOCK_ORDERINGS`.
        shape: The image shape.
        pattern_count: M, the number of patterns.

    Returns:
        The indices, of shape ``(M,)``.
    """
    mask = SinglePixelCamera(pattern_count, (1, *shape), ordering=ordering).mask
    sequency_mask = get_stock_basis(shape).scatter_coefficients(mask.flatten())
    is_selected = sequency_mask.flatten() != 0
    sequence = STOCK_ORDERINGS[ordering](shape)
    return sequence[is_selected[sequence]]
