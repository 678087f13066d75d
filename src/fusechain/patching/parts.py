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
    MINOR = "captured only if it follows the blocks, as the last norm does, or if it is quantised"
    PLAIN = "not captured"


def parts_of(model: nn.Module, report: Report) -> dict[nn.Module, Part]:
    """The model itself is always among them, and so is each module that loops over blocks."""
    # One of our own layers is one kernel already. Alone, it is captured for the report's sake.
    found = {model: Part.MAIN if type(model).__module__ == "fusechain.nn" else Part.PLAIN}
    units = dict(_units(model, report, is_block=False, is_root=True))
    in_blocks = sum(_parameters(module) for module, part in units.items() if part is Part.MAIN)
    for module, part in units.items():
        found[module] = Part.MAIN if part is Part.MINOR and _parameters(module) >= in_blocks else part
    return found


def stacks_in(module: nn.Module) -> set[str]:
    """The names of the children that hold blocks."""
    return {name for name, child in module.named_children() if any(map(_is_stack, child.modules()))}


def is_quantized(module: nn.Module) -> bool:
    """Whether it has a weight of torchao's. Left to torchao, each such layer takes a dozen launches."""
    return any(type(weight).__module__.startswith("torchao.") for weight in module.parameters())


def _units(
    module: nn.Module, report: Report, *, is_block: bool, is_root: bool = False
) -> Iterator[tuple[nn.Module, Part]]:
    """Only blocks are `MAIN` here. One capture serves all blocks of a kind."""
    is_list = isinstance(module, nn.ModuleList | nn.ModuleDict)
    is_convolutional = not is_list and _has_children(module) and _is_convolutional(module)
    if is_convolutional and not (is_root and hasattr(module, "decode")):  # That would go round the model's own call.
        yield module, Part.MAIN
    elif is_list or _is_stack(module):
        yield from [(module, Part.PLAIN)] * isinstance(module, nn.Sequential)
        for child in module.children():
            yield from _units(child, report, is_block=True)
    elif is_convolutional or (
        any(map(_repeats, module.children())) if is_block else any(map(_is_stack, module.modules()))
    ):
        report.uncaptured[f"{type(module).__name__}.forward"] = "it loops over blocks, which are captured apart"
        yield module, Part.PLAIN
        for child in module.children():
            yield from _units(child, report, is_block=False)
    elif is_users(type(module)) or _has_children(module) or is_quantized(module):  # Other layers are one kernel.
        yield module, Part.MAIN if is_block else Part.MINOR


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
