"""What the benchmark measures: jobs, their sizes, and the contenders that can do them."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

import fusechain as fc

from .compare import tensors
from .inputs import Draw

Call = Callable[[], Any]
# Takes a job's inputs, does what a model would do once (repack a table, allocate a buffer), and returns what is timed.
Bind = Callable[..., Call]
Size = tuple[int, ...]

SMALL_TOKENS, LARGE_BYTES = 128, 64e6
SWEEP = "sweep"

OURS, OURS_IN_PLACE = "fusechain", "fusechain-in-place"
OURS_PREWARMED = "fusechain-prewarmed"
COPY, EAGER, COMPILE, COMPILE_CASTS = BASELINES = ("copy", "eager", "compile", "compile-casts")
LIGER, SLOW_TO_BUILD = "liger", "flashinfer-cuda"
LIBRARIES = {
    LIGER: "liger_kernel",
    "fla": "fla",
    "flashinfer": "flashinfer",
    SLOW_TO_BUILD: "flashinfer",
    "sglang": "sglang",
    "quack": "quack",
}


def is_installed(name: str) -> bool:
    return name not in LIBRARIES or find_spec(LIBRARIES[name]) is not None


@dataclass(frozen=True)
class Contender:
    name: str
    bind: Bind
    in_place: bool = False
    widths: range | None = None  # The row widths that it supports, if not all.


@dataclass(frozen=True)
class Job:
    """One chain. Every contender takes the same inputs, and returns the reference's results in the same order."""

    name: str
    inputs: Callable[..., tuple[Any, ...]]  # Called with a Draw and the numbers of a size.
    reference: Callable[..., Any]  # Plain PyTorch: the oracle, the eager baseline and torch.compile's input.
    ours: Callable[..., partial[Any]]
    peers: Sequence[Contender] = ()
    out: Callable[..., Any] | None = None  # Picks from the inputs the `out=` that matches the in-place peers.
    writes: Sequence[int] = ()  # The inputs that are results too, such as caches.
    operations: int = 1  # Counted as a kernel library would: add, norm and quantise are three.
    exact: bool = False  # Our result must equal the reference bit for bit.
    backward: bool = False
    spared: Sequence[int] = ()  # See Case.bytes_moved.
    wrapped: Bind | None = None  # Is timed in place of `ours`, and reaches its kernel through a module or a compiler.

    def cases(
        self,
        *,
        small: Iterable[Size] = (),
        medium: Iterable[Size] = (),
        large: Iterable[Size] = (),
        dtype: torch.dtype = torch.bfloat16,
        first_call: bool = False,
    ) -> list[Case]:
        """Small is up to 128 tokens, large is 64 MB or more moved. `first_call` applies to the first size only."""
        sizes = {"small": small, "medium": medium, "large": large}
        cases = [Case(self, size, kind, dtype) for kind in sizes for size in sizes[kind]]
        return [replace(cases[0], first_call=first_call), *cases[1:]]


@dataclass(frozen=True)
class Case:
    job: Job
    size: Size  # The first number counts tokens, and the last is the width of a row.
    kind: str
    dtype: torch.dtype = torch.bfloat16
    first_call: bool = False
    suite: str = ""
    view: str = ""

    @property
    def name(self) -> str:
        suffix = "" if self.dtype == torch.bfloat16 else str(self.dtype).replace("torch.float", "-fp")
        suffix += self.view and f"-{self.view}"
        return f"{self.suite}/{self.job.name}/{'x'.join(map(str, self.size))}{suffix}"

    def shrunk(self) -> Case:
        return replace(self, size=(*(min(n, 4) for n in self.size[:-1]), self.size[-1]))

    def with_more_tokens(self, count: int) -> Case:
        return replace(self, size=(self.size[0] + count, *self.size[1:]))

    def inputs(self, device: str) -> tuple[Any, ...]:
        inputs = self.job.inputs(Draw(device, self.dtype, self.view), *self.size)
        if not self.job.backward:
            return inputs
        return tuple(x.detach().requires_grad_() if _leaves([x]) else x for x in inputs)

    def explain(self) -> Any:
        """fusechain's account of the forward pass at full size."""
        with torch.no_grad():
            call = self.job.ours(*self.job.inputs(Draw("meta", self.dtype, self.view), *self.size))
            return fc.explain(call.func, *call.args, **call.keywords)

    def bytes_moved(self) -> int:
        """The least that any implementation must read and write."""
        forward = self.explain().bytes_moved
        if not self.job.backward:
            return forward
        # The backward reads the inputs and the results' gradients, as much again, and writes the inputs' gradients.
        # It spares a pass over an input that it doesn't need, or whose gradient is the same tensor as another.
        sizes = [leaf.nbytes for leaf in _leaves(self.inputs("meta"))]
        return 2 * forward + sum(sizes) - sum(sizes[index] for index in self.job.spared)

    def expected(self, device: str) -> list[Tensor]:
        """The reference's results. Like `results`, on inputs that are the same every time."""
        return self.results(self._whole(self._eager), device)

    def results(self, contender: Contender, device: str, run: Callable[[Call], Any] = lambda f: f()) -> list[Tensor]:
        torch.manual_seed(0)
        inputs = self.inputs(device)
        results = tensors(run(contender.bind(*inputs))) + [inputs[i] for i in self.job.writes]
        return [result.detach() for result in results]

    def contenders(self, rivals: Container[str] = ()) -> list[Contender]:
        """Ours first, then the chosen rivals that support this case, with the slowest to build last."""
        job = self.job
        ours = [Contender(OURS, job.wrapped or job.ours)]
        if out := job.out:
            ours.append(Contender(OURS_IN_PLACE, lambda *xs: partial(job.ours(*xs), out=out(*xs)), in_place=True))
        others = [
            self._eager,
            *(peer for peer in job.peers if peer.widths is None or self.size[-1] in peer.widths),
            Contender(COMPILE, lambda *xs: partial(compiled(job.reference), *xs)),
            Contender(COMPILE_CASTS, lambda *xs: partial(compiled(job.reference, emulate_precision_casts=True), *xs)),
        ]
        chosen = sorted((c for c in others if c.name in rivals), key=lambda c: c.name == SLOW_TO_BUILD)
        return [self._whole(contender) for contender in ours + chosen]

    @property
    def _eager(self) -> Contender:
        return Contender(EAGER, lambda *inputs: partial(self.job.reference, *inputs))

    def _whole(self, contender: Contender) -> Contender:
        return replace(contender, bind=partial(_with_backward, contender.bind)) if self.job.backward else contender


def allow_recompiles() -> None:
    from ..internals import dynamo

    dynamo.set_recompile_limit(64)


@cache
def compiled(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    # The cases of a job share one function, and so one allowance of recompilations.
    allow_recompiles()
    return torch.compile(function, fullgraph=True, dynamic=False, options=options)


def _leaves(inputs: Sequence[Any]) -> list[Tensor]:
    return [x for x in inputs if isinstance(x, Tensor) and x.is_floating_point()]


def _with_backward(bind: Bind, *inputs: Any) -> Call:
    forward, leaves = bind(*inputs), _leaves(inputs)
    # Seeded apart from the inputs, so that every contender gets the same gradients, unrelated to them.
    generator = torch.Generator(leaves[0].device).manual_seed(1)
    gradients = [torch.randn(y.shape, dtype=y.dtype, device=y.device, generator=generator) for y in tensors(forward())]

    def call() -> Any:
        results = tensors(forward())
        return results, _backward(results, gradients, leaves)

    return call


def _backward(results: Sequence[Tensor], gradients: Sequence[Tensor], leaves: Sequence[Tensor]) -> list[Tensor]:
    """A plain backward, as in training. The leaves' gradients are taken before PyTorch would copy or add them."""
    found: dict[int, Tensor] = {}

    def take(position: int, arrived: Sequence[Tensor]) -> tuple[None]:
        found[position] = arrived[0]
        return (None,)

    with ExitStack() as hooks:
        for position, leaf in enumerate(leaves):
            hooks.enter_context(get_gradient_edge(leaf).node.register_prehook(partial(take, position)))
        torch.autograd.backward(results, gradients)
    return [found[position] for position in range(len(leaves))]
