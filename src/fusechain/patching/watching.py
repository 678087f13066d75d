"""How `verify` gets to see each chain of a running model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

Watcher = Callable[[str, Callable[..., Any], Sequence[Any], dict[str, Any]], None]

# It is shown each chain's name, function and arguments, before the chain runs.
WATCHER = ContextVar[Watcher | None]("watcher", default=None)
