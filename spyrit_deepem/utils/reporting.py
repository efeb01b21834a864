"""Warnings about faults, for the interfaces that return images without their diagnostics."""

import warnings
from collections.abc import Iterable
from typing import Protocol
from weakref import WeakKeyDictionary


class _Fault(Protocol):
    @property
    def kind(self) -> str: ...


#: Python's own filter would repeat a warning in every batch, because the sizes in its text differ.
_REPORTED_KINDS: WeakKeyDictionary[object, set[str]] = WeakKeyDictionary()


def warn_about_faults(adapter: object, diagnostics: Iterable[_Fault], advice: str = "") -> None:
    """Issue one warning for the kinds of ``diagnostics`` that ``adapter`` has not yet reported."""
    reported_kinds = _REPORTED_KINDS.setdefault(adapter, set())
    faults = [fault for fault in diagnostics if fault.kind not in reported_kinds]
    if faults:
        lines = [f"{type(adapter).__name__} found faults, and reports each kind once:", *faults]
        warnings.warn("\n".join(map(str, lines)) + advice, stacklevel=3)
        reported_kinds.update(fault.kind for fault in faults)
