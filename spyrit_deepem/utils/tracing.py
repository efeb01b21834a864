"""The construction of cached constants while ``torch.export`` traces a model."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import wraps
from typing import ParamSpec, TypeVar

import torch

Arguments = ParamSpec("Arguments")
Output = TypeVar("Output")


def run_untraced(function: Callable[Arguments, Output]) -> Callable[Arguments, Output]:
    """Make a function of constants compute real tensors even while ``torch.export`` traces.

    Apply it below a cache, which would otherwise keep tensors without values after the export.
    The tracer is local to its thread, so the function runs in another one.
    """

    @wraps(function)
    def call_function(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Output:
        if not torch.compiler.is_exporting():
            return function(*arguments, **keywords)
        with ThreadPoolExecutor(1) as executor:
            return executor.submit(function, *arguments, **keywords).result()

    return call_function
