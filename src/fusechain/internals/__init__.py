"""The private interfaces of PyTorch, Dynamo and Triton, in one module each. No other module may use one.

A release may move any of them. That costs speed and gives one warning, but never an exception or a wrong value.
This file and `triton` import no PyTorch, so that a compile worker starts quickly.
"""

from __future__ import annotations

import pkgutil
import warnings
from typing import Any

moved: list[str] = []  # The interfaces that this process has found missing or changed.


def find(path: str, instead: Any = None) -> Any:
    """The object at `path`, which reads ``module:attribute``, or else `instead`."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        report_moved(path)
        return instead


def report_moved(interface: str) -> None:
    moved.append(interface)
    if len(moved) == 1:
        warnings.warn(
            f"fusechain relies on {interface}, which the installed release has moved or changed. "
            "Results stay right, but come more slowly. Upgrade fusechain.",
            stacklevel=2,
        )
