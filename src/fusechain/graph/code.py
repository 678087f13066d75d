"""Python source under construction. Kernels and call plans are both written with it."""

from __future__ import annotations

import contextlib
import hashlib
import keyword
import linecache
import re
from collections.abc import Iterable, Iterator
from typing import Any


class Code:
    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self.lines: list[str] = []
        self.constants: dict[str, Any] = {}
        self._taken = {*keyword.kwlist, *reserved}
        self._indent = "    "

    def add(self, line: str) -> None:
        self.lines.append(self._indent + line if line else "")

    @contextlib.contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.add(header + ":")
        self._indent += "    "
        yield
        self._indent = self._indent[:-4]

    def name(self, wanted: str) -> str:
        """An unused identifier like `wanted`. Users' names pass through here, so they can't carry code."""
        stem = re.sub(r"[^A-Za-z0-9]+", "_", wanted).strip("_")[:48]
        name = stem = stem if stem[:1].isalpha() else f"v{stem}"
        count = 1
        while name in self._taken:
            name, count = f"{stem}_{count}", count + 1
        self._taken.add(name)
        return name

    def assign(self, wanted: str, expression: str) -> str:
        name = self.name(wanted)
        self.add(f"{name} = {expression}")
        return name

    def constant(self, value: Any) -> str:
        """The name of a global that holds `value`."""
        name = next((name for name, held in self.constants.items() if held is value), None) or self.name("constant")
        self.constants[name] = value
        return name


def execute(source: str, namespace: dict[str, Any], *, keep_source: bool = False) -> dict[str, Any]:
    """Run generated source. It never touches the disk; `keep_source` lets `inspect` find it all the same."""
    filename = f"<fusechain {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    if keep_source:
        linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    namespace = {"__name__": "fusechain.generated", **namespace}
    exec(compile(source, filename, "exec"), namespace)
    return namespace
