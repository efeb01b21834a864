"""Factorisations and tables that are computed once per operator."""

from collections.abc import Callable
from functools import lru_cache
from typing import TypeVar, cast

from spyrit_deepem.operators.base import Operator
from spyrit_deepem.solvers.adaptive import AdaptiveStep
from spyrit_deepem.solvers.priors import DensePrior, StationaryPrior
from spyrit_deepem.utils.tracing import run_untraced

Entry = TypeVar("Entry")
#: Few operators are in use at once, and a dense factorisation can take hundreds of megabytes.
_CACHED_OPERATOR_COUNT = 4


class OperatorCache:
    """An operator, with everything that is derived from it alone.

    Args:
        operator: The measurement operator.
        prior: The covariance of images up to a factor; by default, the built-in prior.

    Attributes:
        step: The exact data step with the prior scaled to each image, factorised at first use.
    """

    def __init__(
        self, operator: Operator, prior: StationaryPrior | DensePrior | None = None
    ) -> None:
        self.operator = operator
        self.step = AdaptiveStep(operator, prior=prior)
        self._entries: dict[object, object] = {}

    def get_or_build(self, build: "Callable[[OperatorCache], Entry]") -> Entry:
        """Return ``build(self)``, calling each module-level function or class at most once."""
        if build not in self._entries:
            self._entries[build] = run_untraced(build)(self)
        return cast(Entry, self._entries[build])


@lru_cache(maxsize=_CACHED_OPERATOR_COUNT)
@run_untraced
def get_operator_cache(operator: Operator) -> OperatorCache:
    """Return the cache that all recent scans with an equal ``operator`` share."""
    return OperatorCache(operator)
