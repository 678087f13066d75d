"""The two PyTorch operators that stand for any chain in a compiled graph or an exported program."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..graph import expr, stored
from ..graph.chain import Chain
from ..graph.nodes import Buffer
from ..kernel import layout
from ..tracing.arguments import same_view
from ..tracing.gradient import Saving
from .autograd import Differentiable, longest_row
from .chunks import runner_for
from .runner import Runner

_library = torch.library.Library("fusechain", "DEF")
_library.define("run(str chain, Tensor[] inputs, SymInt[] sizes, float[] floats) -> Tensor[]")
# Its results are among `written` too, since PyTorch can functionalise only so much.
_library.define("run_(str chain, Tensor(a!)[] written, Tensor[] inputs, SymInt[] sizes, float[] floats) -> ()")


class Operator:
    """Runs a chain as `Runner` does, but through the dispatcher, where a tracer sees it."""

    def __init__(self, chain: Chain) -> None:
        self.chain = chain
        self.text = stored.dumps(
            replace(chain, inputs=chain.inputs + chain.outputs, outputs=()) if chain.written else chain
        )

    def __call__(self, tensors: Sequence[Tensor], values: Sequence[Any]) -> Sequence[Tensor]:
        chain = self.chain
        sizes, floats = ([v for s, v in zip(chain.symbols, values) if s.op == kind] for kind in ("int", "float"))
        if not chain.written:
            return torch.ops.fusechain.run(self.text, list(tensors), sizes, floats)
        outputs = [empty(node, chain, values, tensors[0]) for node in chain.outputs]
        written = [tensor for node, tensor in zip(chain.inputs, tensors) if node in chain.written]
        read = [tensor for node, tensor in zip(chain.inputs, tensors) if node not in chain.written]
        torch.ops.fusechain.run_(self.text, [*written, *outputs], read, sizes, floats)
        return outputs


def empty(node: Buffer, chain: Chain, values: Sequence[Any], like: Tensor) -> Tensor:
    """A buffer as a call would allocate it. The values may be PyTorch's symbolic ints."""
    names = {**expr.NAMESPACE, **dict(zip(map(expr.source, chain.symbols), values))}
    shape, strides = (
        [eval(expr.source(n), names) for n in sizes] for sizes in (node.shape, layout.of_buffer(node).strides)
    )
    return like.new_empty_strided(shape, strides, dtype=node.dtype)


@functools.cache
def _runner(chain: str) -> Runner:
    return runner_for(stored.loads(chain), {})


@functools.cache
def _differentiable(chain: str, wanted: tuple[int, ...], device: torch.device) -> Differentiable:
    parsed = _runner(chain).chain
    return Differentiable(
        parsed, [parsed.inputs[n] for n in wanted], Saving.of_chain(parsed, longest_row(device)), Operator, Operator
    )


def _values(chain: Chain, sizes: Sequence[int], floats: Sequence[float]) -> list[Any]:
    sources = {"int": iter(sizes), "float": iter(floats)}
    return [next(sources[symbol.op]) for symbol in chain.symbols]


@torch.library.impl(_library, "run", "CompositeExplicitAutograd")
def _run(chain: str, inputs: list[Tensor], sizes: list[int], floats: list[float]) -> list[Tensor]:
    runner = _runner(chain)
    return list(runner(inputs, _values(runner.chain, sizes, floats)))


@torch.library.impl(_library, "run_", "CompositeExplicitAutograd")
def _run_in_place(
    chain: str, written: list[Tensor], inputs: list[Tensor], sizes: list[int], floats: list[float]
) -> None:
    runner = _runner(chain)
    # A trace merges arguments that are one view, but can't tell that of two fake tensors.
    read = (x.clone() if any(same_view(x, target) for target in written) else x for x in inputs)
    changed = iter(written)
    tensors = [next(changed if node in runner.chain.written else read) for node in runner.chain.inputs]
    runner(tensors, _values(runner.chain, sizes, floats))


def _run_tracked(keys: Any, chain: str, inputs: list[Tensor], sizes: list[int], floats: list[float]) -> list[Tensor]:
    wanted = tuple(position for position, tensor in enumerate(inputs) if tensor.requires_grad)
    if wanted and torch.is_grad_enabled():
        return list(
            _differentiable(chain, wanted, inputs[0].device)(inputs, _values(_runner(chain).chain, sizes, floats))
        )
    return torch.ops.fusechain.run.default.redispatch(_below_autograd(keys), chain, inputs, sizes, floats)


def _run_in_place_tracked(keys: Any, chain: str, written: list[Tensor], inputs: list[Tensor], *numbers: Any) -> None:
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (*written, *inputs)):
        raise RuntimeError("a chain can't write in place while a gradient is required; use torch.no_grad()")
    torch.ops.fusechain.run_.default.redispatch(_below_autograd(keys), chain, written, inputs, *numbers)


def _below_autograd(keys: Any) -> Any:
    return keys.remove(keys.highestPriorityTypeId())


_library.impl("run", _run_tracked, "Autograd", with_keyset=True)
_library.impl("run_", _run_in_place_tracked, "Autograd", with_keyset=True)


@torch.library.impl(_library, "run", "Meta")
def _shapes(chain: str, inputs: list[Tensor], sizes: list[int], floats: list[float]) -> list[Tensor]:
    parsed = _runner(chain).chain
    return [empty(node, parsed, _values(parsed, sizes, floats), inputs[0]) for node in parsed.outputs]


_library.impl("run_", lambda *args: None, "Meta")
