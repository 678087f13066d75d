"""The methods that captures have traced into. Dynamo's guards take a class's methods never to change."""

from __future__ import annotations

import inspect
import types
from collections.abc import Callable, Iterable
from typing import Any

from ..graph.code import Code, execute


class Definitions:
    def __init__(self) -> None:
        self._methods: dict[tuple[type, str], Any] = {}
        self.are_same: Callable[[], bool] = lambda: True

    def watch(self, owners: Iterable[Any], traced: Iterable[types.CodeType]) -> None:
        """Add the methods that the `traced` functions may have called on the `owners`, or on what those hold."""
        names = {"__call__", "forward", *(name for code in traced for name in code.co_names)}
        held = [item for owner in owners for item in (owner, *getattr(owner, "__dict__", {}).values())]
        for kind in set(map(type, held)):
            for name in names.intersection(dir(kind)):
                if isinstance(method := inspect.getattr_static(kind, name), types.FunctionType):
                    self._methods[kind, name] = method
        code = Code()
        for (kind, name), method in self._methods.items():
            code.add(f"if getattr({code.constant(kind)}, {name!r}, None) is not {code.constant(method)}: return False")
            if method.__defaults__:
                code.add(
                    f"if {code.constant(method)}.__defaults__ is not {code.constant(method.__defaults__)}: return False"
                )
        self.are_same = execute("\n".join(["def are_same():", *code.lines, "    return True"]), code.constants)[
            "are_same"
        ]

    def clear(self) -> None:
        self._methods.clear()
        self.watch((), ())
