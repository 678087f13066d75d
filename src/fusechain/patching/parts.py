"""Which of a model's modules are captured."""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Iterator

from torch import nn

from ..tracing.closure_scan import is_users
from .report import Report

MOST_CONVOLUTIONS = 64  # In one capture.
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


class Part(enum.Enum):
    MAIN = "a block, or a module larger than all blocks"
    MINOR = "captured only if it follows the blocks, as the last norm does"
    PLAIN = "not captured"


def parts_of(model: nn.Module, report: Report) -> dict[nn.Module, Part]:
    """The model itself is always among them, and so is each module that loops over blocks."""
    parts = dict(_units(model, report, is_block=False, is_root=True))
    units = {module: is_block for module, is_block in parts.items() if is_block is not None}
    # One of our own layers is one kernel already. Alone, it is captured for the report's sake.
    found = {model: Part.MAIN if type(model).__module__ == "fusechain.nn" else Part.PLAIN}
    found |= {module: Part.PLAIN for module in parts if module not in units}
    in_blocks = sum(_parameters(module) for module, is_block in units.items() if is_block)
    for module, is_block in units.items():
        found[module] = Part.MINOR if not is_block and _parameters(module) < in_blocks else Part.MAIN
    return found


def _units(
    module: nn.Module, report: Report, *, is_block: bool, is_root: bool = False
) -> Iterator[tuple[nn.Module, bool | None]]:
    """The modules to capture whole, and whether each is a block. None is for one that loops over blocks."""
    is_list = isinstance(module, nn.ModuleList | nn.ModuleDict)
    is_convolutional = not is_list and _has_children(module) and _is_convolutional(module)
    if is_convolutional and not (is_root and hasattr(module, "decode")):  # That would go round the model's own call.
        yield module, True
    elif is_list or _is_stack(module):
        for child in module.children():
            yield from _units(child, report, is_block=True)
    elif is_convolutional or (
        any(map(_repeats, module.children())) if is_block else any(map(_is_stack, module.modules()))
    ):
        report.uncaptured[f"{type(module).__name__}.forward"] = "it loops over blocks, which are captured apart"
        yield module, None
        for child in module.children():
            yield from _units(child, report, is_block=False)
    elif is_users(type(module)) or _has_children(module):  # One of PyTorch's layers is one kernel already.
        yield module, is_block


def _is_convolutional(module: nn.Module) -> bool:
    """Its blocks differ in width, so they would share no capture. Whole, it stays channels-last between them."""
    layers = [each for each in module.modules() if isinstance(each, nn.Conv2d | nn.Conv3d)]
    return len(layers) <= MOST_CONVOLUTIONS and 2 * sum(map(_parameters, layers)) > _parameters(module)


def _parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters() if not nn.parameter.is_lazy(parameter))


def _has_children(module: nn.Module) -> bool:
    return next(module.children(), None) is not None


def _is_stack(module: nn.Module) -> bool:
    """Whether it is a list of blocks."""
    if isinstance(module, nn.Sequential):
        return _repeats(module)
    return isinstance(module, _CONTAINERS) and len(module) > 0 and all(map(_has_children, module.children()))


def _repeats(module: nn.Module) -> bool:
    """Whether it is a list that is mostly blocks of one kind."""
    kinds = Counter(type(child) for child in module.children() if _has_children(child))
    return isinstance(module, _CONTAINERS) and max(kinds.values(), default=0) > max(len(module) / 2, 1)


def followers(model: nn.Module) -> dict[nn.Module, nn.Module | None]:
    """For each module in a list, the one after it."""
    lists = [list(module) for module in model.modules() if type(module) in (nn.ModuleList, nn.Sequential)]  # type: ignore[call-overload]
    return {module: following for items in lists for module, following in zip(items, [*items[1:], None])}
