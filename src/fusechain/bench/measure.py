"""What a worker process does with a case: compile and check its contenders, and later time them."""

import gc
import math
import signal
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from . import host, suites
from .case import COMPILE_CASTS, COPY, EAGER, OURS, Call, Case, Contender
from .compare import WrongResult, compare
from .gpu import Gpu, Graph
from .inputs import Draw
from .record import WHOLE_CASE, Row, reason

PARTS = ("gpu", "host", "first-call")
MAX_COPIES, L2_MULTIPLE = 32, 4
ROUNDS, EAGER_ROUNDS = 11, 3
# Starting a graph takes some µs. It is lost in a graph that moves 3 GB (1 ms on an H100) or holds 256 calls.
GRAPH_BYTES, GRAPH_CALLS = 3e9, 256
MATMUL, MATMUL_PASSES = "matmul", 4


@dataclass(frozen=True)
class Settings:
    rivals: frozenset[str]
    parts: frozenset[str]
    jobs: int
    time_limit: float
    catalog: Callable[[], Mapping[str, Case]] = suites.catalog
    gpu: Callable[[], Gpu] = Gpu


class OutOfTime(Exception):
    def __init__(self) -> None:
        super().__init__("not ready within the time limit")


class Measurer:
    """Keeps the compiled contenders between `prepare` and `time`, but none of their tensors."""

    def __init__(self, announce: Callable[[str], None], settings: Settings) -> None:
        self.announce, self.settings = announce, settings
        self.cases, self.gpu = settings.catalog(), settings.gpu()
        self.ready: dict[str, list[Contender]] = {}

    def build(self, row: Row, contender_name: str, deadline: float) -> None:
        """Only fill a peer's disk cache, for whichever process gets its cases."""
        case = self.cases[row.name].shrunk()
        with self._attempt(row, contender_name), _stop_at(deadline):
            case.results(case.contenders({contender_name})[-1], self.gpu.device)

    def prepare(self, row: Row, deadline: float) -> Row:
        case = self.cases[row.name]
        with torch.set_grad_enabled(case.job.backward), self._attempt(row, WHOLE_CASE):
            row.bytes_moved = case.bytes_moved()
            self.ready[row.name] = self._check(case, row, deadline)
        gc.collect()
        self.gpu.release_memory()
        return row

    def time(self, row: Row) -> Row:
        case = self.cases[row.name]
        with torch.set_grad_enabled(case.job.backward), self._attempt(row, WHOLE_CASE):
            self._time(case, row, self.ready.pop(row.name))
        self.gpu.release_memory()
        return row

    def _check(self, case: Case, row: Row, deadline: float) -> list[Contender]:
        """Check what will be timed, which is the replay of a graph. Returns the contenders that ran."""
        device, ran = self.gpu.device, []
        expected = case.expected(device)
        for contender in case.contenders(self.settings.rivals):
            if contender.name in row.failures:  # It took an earlier process down.
                continue
            self.gpu.release_memory()
            start = time.monotonic()
            with self._attempt(row, contender.name), _stop_at(deadline):
                case.results(contender, device)
                results = case.results(contender, device, self._replayed)
                ran.append(contender)
                exact = case.job.exact and contender.name.startswith(OURS)
                row.equal_bits[contender.name] = compare(results, expected, case.dtype, exact=exact)
                del results
            row.prepare_s[contender.name] = round(time.monotonic() - start, 2)
        return ran

    def _replayed(self, call: Call) -> Any:
        self.gpu.release_memory()  # A graph can't reuse the warm-up's temporaries, and other processes need the room.
        graph = self.gpu.capture([call])
        graph.replay()
        self.gpu.synchronize()
        return graph.results

    def _time(self, case: Case, row: Row, contenders: Sequence[Contender]) -> None:
        assert row.bytes_moved
        copies = min(max(math.ceil(L2_MULTIPLE * self.gpu.l2_bytes / row.bytes_moved), 2), MAX_COPIES)
        # Contenders that work in place wear their inputs down, so they get their own.
        inputs = {
            in_place: [case.inputs(self.gpu.device) for _ in range(copies)]
            for in_place in {contender.in_place for contender in contenders}
        }
        calls: dict[str, list[Call]] = {}
        if COPY in self.settings.rivals:
            contenders = [*contenders, Contender(COPY, partial(self._copy, row.bytes_moved))]
            inputs.setdefault(False, [()] * copies)
        for contender in contenders:
            with self._attempt(row, contender.name):
                bound = [contender.bind(*operands) for operands in inputs[contender.in_place]]
                bound[0]()
                calls[contender.name] = bound

        if "gpu" in self.settings.parts:
            passes = math.ceil(min(GRAPH_BYTES / row.bytes_moved, GRAPH_CALLS) / copies)
            fast = {name: bound for name, bound in calls.items() if name != EAGER}
            row.gpu_us = self.gpu.time(self._graphs(row, fast, passes), ROUNDS, warm=case.kind == "small")
            if EAGER in calls:
                row.gpu_us |= self.gpu.time(self._graphs(row, {EAGER: calls[EAGER]}, 1), EAGER_ROUNDS)
            if case.kind == "small":
                row.behind_matmul_us = self._time_behind_matmul(row, fast)
        is_direct = not case.job.backward and not case.job.wrapped
        if "host" in self.settings.parts and case.kind == "small" and OURS in calls and is_direct:
            eager_calls = {name: bound[0] for name, bound in calls.items() if name not in (COPY, EAGER, COMPILE_CASTS)}
            row.host_us = host.per_call(case, eager_calls, self.gpu)
            row.operands, row.results = host.count_tensors(case.job.ours(*inputs[False][0]))
            row.new_rows_us = host.new_rows(case, self.gpu)

    def _copy(self, bytes_moved: int, *_inputs: Any) -> Call:
        source = Draw(self.gpu.device, torch.bfloat16)(bytes_moved // 4)
        return partial(torch.neg, source, out=torch.empty_like(source))

    def _time_behind_matmul(self, row: Row, calls: dict[str, list[Call]]) -> dict[str, float]:
        """Back to back, dependent launch overlaps each kernel with its own twin, which no model offers it."""
        draw = Draw(self.gpu.device, torch.bfloat16)
        matmul = partial(torch.mm, draw(32, 512), draw(512, 512), out=draw(32, 512))
        matmul()

        def behind(call: Call) -> Call:
            return lambda: (matmul(), call())

        pairs = {name: [behind(call) for call in bound] for name, bound in calls.items()}
        graphs = self._graphs(row, {**pairs, MATMUL: [matmul] * MAX_COPIES}, MATMUL_PASSES)
        times = self.gpu.time(graphs, ROUNDS, warm=True)
        alone = times.pop(MATMUL)
        return {name: both - alone for name, both in times.items()}

    def _graphs(self, row: Row, calls: dict[str, list[Call]], passes: int) -> dict[str, Graph]:
        graphs = {}
        for name, bound in calls.items():
            with self._attempt(row, name):
                graphs[name] = self.gpu.capture(bound, passes)
        return graphs

    @contextmanager
    def _attempt(self, row: Row, name: str) -> Iterator[None]:
        """Record a failure and go on, unless it ruined the process: then the parent blames what was announced."""
        self.announce(name)
        try:
            yield
            self.gpu.synchronize()
        except WrongResult as error:
            row.failures[name] = f"wrong: {error}"
        except Exception as error:
            row.failures[name] = reason(error)
            try:
                self.gpu.require_health()
            except Exception:
                raise SystemExit(row.failures[name]) from None
        self.announce(WHOLE_CASE)


@contextmanager
def _stop_at(deadline: float) -> Iterator[None]:
    """Interrupt a long build from within, since killing the process would lose the cases that it has prepared."""

    def stop(*_: object) -> None:
        raise OutOfTime

    remaining = deadline - time.time()
    if remaining <= 0:
        stop()
    signal.signal(signal.SIGALRM, stop)
    signal.setitimer(signal.ITIMER_REAL, remaining, 1)  # It repeats, since a library may swallow the exception.
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
