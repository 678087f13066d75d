"""What captures have read, but Dynamo's guards take never to change: a class's methods, and unset variables."""

from __future__ import annotations

import inspect
import os
import re
import types
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ..graph.code import Code, execute

_METHODS = (types.FunctionType, types.MethodDescriptorType, classmethod)


class Definitions:
    def __init__(self) -> None:
        self._methods: dict[tuple[type, str], Any] = {}
        self._variables: dict[str, str | None] = {}  # Of the environment.
        self.are_same: Callable[[], bool] = lambda: True

    def watch(self, owners: Sequence[Any], traced: Sequence[types.CodeType]) -> None:
        """Add the methods that the `traced` functions may have called on the `owners`, or on what those hold."""
        names = {"__call__", "forward", *(name for code in traced for name in code.co_names)}
        held = [item for owner in owners for item in (owner, *getattr(owner, "__dict__", {}).values())]
        for kind in {Tensor if isinstance(item, Tensor) else type(item) for item in held} - {dict, list, set, str}:
            for name in names.intersection(dir(kind)):
                if isinstance(inspect.getattr_static(kind, name), _METHODS):
                    self._methods[kind, name] = getattr(kind, name)
        texts = [text for code in traced if {"environ", "getenv"} & {*code.co_names} for text in code.co_consts]
        self._variables |= {text: os.getenv(text) for text in texts if re.fullmatch(r"'[A-Z]\w*'", repr(text))}
        code = Code()
        changes = [f"{code.constant(os.getenv)}({name!r}) != {value!r}" for name, value in self._variables.items()]
        for (kind, name), method in self._methods.items():
            changes.append(f"getattr({code.constant(kind)}, {name!r}, None) != {code.constant(method)}")
            if defaults := getattr(method, "__defaults__", None):
                changes.append(f"{code.constant(method)}.__defaults__ is not {code.constant(defaults)}")
        self.are_same = execute(f"are_same = lambda: not ({' or '.join(changes)})", code.constants)["are_same"]

    def clear(self) -> None:
        self._methods.clear()
        self._variables.clear()
        self.watch((), ())
