"""The cases, by suite. A case is named ``suite/job/size``."""

from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from fusechain.bench.case import Case
from fusechain.bench.suites import attention, backward, blocks, core, formats

SUITES = {
    "core": core.CASES,
    "chains": [*attention.CASES, *blocks.CASES, *formats.CASES],
    "backward": backward.CASES,
}


def catalog() -> dict[str, Case]:
    cases = (replace(case, suite=suite) for suite in SUITES for case in SUITES[suite])
    return {case.name: case for case in cases}


def select(filters: Sequence[str]) -> list[Case]:
    """The cases whose name contains one of the filters or matches it as a glob; all, if there are no filters."""
    cases, chosen = catalog(), set()
    for pattern in filters or [""]:
        matches = {name for name in cases if pattern in name or fnmatchcase(name, pattern)}
        if not matches:
            raise ValueError(f"no case matches {pattern!r}; `fusechain bench --list` names them all")
        chosen |= matches
    return [case for name, case in cases.items() if name in chosen]
