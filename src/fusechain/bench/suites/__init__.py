"""The cases, by suite. A case is named ``suite/job/size``."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from ..case import Case
from . import attention, backward, blocks, core, formats, images, losses

SUITES = {
    "core": core.CASES,
    "chains": [*attention.CASES, *blocks.CASES, *formats.CASES],
    "backward": backward.CASES,
    "losses": losses.CASES,
    "images": images.CASES,
}


def catalog() -> dict[str, Case]:
    cases = (replace(case, suite=suite) for suite in SUITES for case in SUITES[suite])
    return {case.name: case for case in cases}


def select(names: Collection[str], filters: Sequence[str]) -> list[str]:
    """The names that contain one of the filters or match it as a glob; all, if there are no filters."""
    chosen = set()
    for pattern in filters or [""]:
        matches = {name for name in names if pattern in name or fnmatchcase(name, pattern)}
        if not matches:
            raise ValueError(f"no case matches {pattern!r}; `fusechain bench --list` names them all")
        chosen |= matches
    return [name for name in names if name in chosen]
