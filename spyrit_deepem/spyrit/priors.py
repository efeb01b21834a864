"""The conversion of the ``sigma`` and ``prior_mean`` arguments for one operator."""

from spyrit.core import meas
from torch import Tensor

from spyrit_deepem.operators.hadamard import parse_image_shape
from spyrit_deepem.operators.matrix import MatrixPatterns
from spyrit_deepem.solvers.priors import DensePrior, MeasuredPrior, Prior, StationaryPrior
from spyrit_deepem.spyrit.layout import OperatorLayout
from spyrit_deepem.utils.tensors import RealArray, check_finite, to_real_tensor


def _convert_masked_covariance(covariance: Tensor, domain: str, layout: OperatorLayout) -> Prior:
    """Convert a covariance of the pixels of a free-form mask only, as ``TikhoNet`` takes it."""
    patterns = layout.get_patterns()
    matrix = patterns.build_pattern_images().flatten(1)[:, layout.mask_indices]
    masked_patterns = MatrixPatterns(matrix, (1, matrix.shape[1]))
    prior = DensePrior(covariance, domain, masked_patterns.shape)
    masked_rows = prior.cross_covariance(masked_patterns).flatten(1)
    rows = layout.embed_masked_pixels(masked_rows)
    return MeasuredPrior(rows.unflatten(1, patterns.shape))


def convert_sigma(
    sigma: Prior | RealArray | None, domain: str | None, layout: OperatorLayout
) -> Prior | None:
    """Validate a prior or a covariance, and reduce it to what the data steps of an operator need.

    Args:
        sigma: A prior, a covariance, or None for the built-in prior.
        domain: ``"hadamard"``, ``"image"``, or None for SPyRiT's convention for the operator.
        layout: The operator.

    Returns:
        None for None. A dense prior is reduced to a ``MeasuredPrior`` for Hadamard patterns, which
        cannot be trained, and for a mask.

    Raises:
        ValueError: If ``sigma`` does not fit the operator or ``domain``.
    """
    patterns = layout.get_patterns()
    if sigma is None:
        return None
    if isinstance(sigma, StationaryPrior):
        sigma.check_shape(patterns.shape)
        return sigma
    is_hadamard = isinstance(layout.acqu, meas.HadamSplit2d)
    if not isinstance(sigma, Prior):
        if domain is None:
            domain = "hadamard" if is_hadamard else "image"
        if domain == "hadamard":
            # This raises unless the sides are powers of two, which the Walsh basis requires.
            parse_image_shape(patterns.shape)
        covariance = to_real_tensor(sigma, "sigma")
        is_masked = layout.column_count < patterns.pixel_count
        if is_masked and covariance.shape == (layout.column_count, layout.column_count):
            return _convert_masked_covariance(covariance, domain, layout)
        sigma = DensePrior(covariance, domain, patterns.shape)
    measured_prior = MeasuredPrior(sigma.cross_covariance(patterns))
    return measured_prior if is_hadamard else sigma


def convert_prior_mean(prior_mean: RealArray | None, shape: tuple[int, ...]) -> Tensor | None:
    """Copy ``prior_mean`` to the CPU, as a scalar or as an image of ``shape``.

    Raises:
        ValueError: If it has another shape, or is not finite.
    """
    if prior_mean is None:
        return None
    mean = to_real_tensor(prior_mean, "prior_mean").detach().cpu().clone()
    check_finite(mean, "prior_mean")
    if mean.numel() == 1:
        return mean.reshape(())
    if mean.squeeze().shape != tuple(side for side in shape if side > 1):
        raise ValueError(f"prior_mean has shape {tuple(mean.shape)}; expected a scalar or {shape}")
    return mean.reshape(shape)
