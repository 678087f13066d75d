"""A report as tables, for the terminal or as Markdown."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

from . import targets
from .case import COMPILE, COPY, EAGER, LIBRARIES, LIGER, OURS, OURS_IN_PLACE, OURS_PREWARMED
from .host import YARDSTICK
from .models.cases import DECODE, GENERATE, LOSS, PRODUCTS
from .record import ModelRow, Report, Request, Row

Cells = dict[str, str]
LEFT_ALIGNED = ("case", "best peer", "request", "work after patch", "work after prewarm", "misses")
NO_GPU = (
    "No GPU was found, so nothing was timed. Results were checked at small sizes on the PyTorch path, which runs no "
    "kernel. Launches and bytes are counted at full size, for forward cases."
)
LEGEND = (
    "compile: the better of torch.compile's default and emulate_precision_casts. "
    "vs: its time over ours, so above 1 fusechain is faster. "
    "A peer marked * works in place, and is compared with our in-place form. "
    "equal bits: the share of our values that equal eager PyTorch's."
)


def render(report: Report, *, markdown: bool = False) -> str:
    blocks = [", ".join(f"{name} {value}" for name, value in report.machine.items())]

    def add_lines(title: str, lines: Sequence[Cells]) -> None:
        if lines:
            blocks.extend([f"### {title}" if markdown else title, _table(lines, markdown)])

    def add(title: str, cells_of: Callable[[Any], Cells], rows: Sequence[Row | ModelRow]) -> None:
        add_lines(title, [{"case": row.name, **cells} for row in rows if (cells := cells_of(row))])

    if "GPU" in report.machine:
        worst_first = sorted(report.rows, key=lambda row: targets.margin(row) if row.is_swept else 0)
        for title, cells_of in TABLES:
            add(title, cells_of, worst_first)
        for title, model_cells in MODEL_TABLES:
            add(title, model_cells, report.models)
        for row in report.models:
            add_lines("Stalls with cold caches: a request's first time less its second, s", _stalls(row))
    else:
        add("Without a GPU", _offline, report.rows)
        add("Tiny models without a GPU", _offline_model, report.models)
    return "\n\n".join([*blocks, *_notes(report)])


def _gpu_time(row: Row) -> Cells:
    times = row.valid(row.gpu_us)
    if not times:
        return {}
    return {
        "MB": _megabytes(row.bytes_moved),
        "copy": _time(times.get(COPY)),
        "eager": _time(times.get(EAGER)),
        **_contest(row, row.gpu_us),
        "of copy": _format(targets.copy_share(row), ".1%"),
        "vs peer": _format(targets.lead(row, LIBRARIES), ".2f"),
        "vs compile": _format(targets.lead(row, targets.COMPILERS), ".2f"),
        "equal bits": _equal_bits(row),
        "misses": _misses(row, "copy", "peer", "compile", "chain"),
    }


def _behind_matmul(row: Row) -> Cells:
    times = row.behind_matmul_us
    return {"copy": _time(times.get(COPY)), **_contest(row, times), "misses": _misses(row, "matmul")} if times else {}


def _host_time(row: Row) -> Cells:
    if not row.host_us:
        return {}
    return {
        YARDSTICK: _time(row.host_us[YARDSTICK]),
        **_contest(row, row.host_us),
        "allowed": _time(targets.host_allowance(row)),
        "new row count": _format(row.new_rows_us, "+.1f"),
        "misses": _misses(row, "host", "rows"),
    }


def _first_call(row: Row) -> Cells:
    if row.cold_call_s is None:
        return {}
    return {
        "cold cache": _format(row.cold_call_s, ".3f"),
        "disk cache": _format(row.cached_call_s, ".3f"),
        "misses": _misses(row, "cold", "cached"),
    }


def _offline(row: Row) -> Cells:
    return {
        "result": "failed" if row.failures else "right" if row.equal_bits else "",
        "equal bits": _equal_bits(row),
        "launches": _format(row.launches, "d"),
        "eager launches": _format(row.eager_launches, "d"),
        "MB": _megabytes(row.bytes_moved),
        "eager MB": _megabytes(row.eager_bytes),
        "compiles for H100": "yes" if row.compiled else "",
    }


TABLES: list[tuple[str, Callable[[Row], Cells]]] = [
    ("GPU time, µs", _gpu_time),
    ("GPU time behind a small matrix product, µs", _behind_matmul),
    ("Host time per eager call, µs", _host_time),
    ("First call, s", _first_call),
]


def _model(measure: str, spec: str, row: ModelRow, miss: str = "") -> Cells:
    values = row.valid(measure)
    if not values:
        return {}
    rivals = EAGER, LIGER, COMPILE
    cells = {name: "failed" if name in row.failures else _format(values.get(name), spec) for name in (*rivals, OURS)}
    if miss:
        cells |= {f"vs {name}": _format(targets.speedup(row, measure, name), ".2f") for name in rivals}
        cells["misses"] = miss if miss in targets.model_misses(row) else ""
    return cells


def _step(row: ModelRow) -> Cells:
    return {} if row.kind in (GENERATE, LOSS) else _model("wall_ms", ".2f", row, miss=row.kind)


def _loss(row: ModelRow) -> Cells:
    if row.kind != LOSS or not (cells := _model("wall_ms", ".2f", row, miss="loss")):
        return {}
    memory = targets.extra_gigabytes(row)
    cells |= {name: f"{cells[name]}, {memory[name]:.2f}" for name in memory.keys() & cells}
    return {PRODUCTS: _format(row.valid("wall_ms").get(PRODUCTS), ".2f"), **cells}


def _outside(row: ModelRow) -> Cells:
    """In a one-token step, our kernels are the products too."""
    return {} if row.kind in (DECODE, LOSS) else _model("outside_ms", ".3f", row, miss="outside")


def _generation(row: ModelRow) -> Cells:
    if row.kind != GENERATE or not (cells := _model("wall_ms", ".2f", row, miss="generate")):
        return {}
    cells |= {name: f"{ms / row.tokens:.2f}" for name, ms in row.valid("wall_ms").items()}
    cells["of weights"] = _format(targets.weight_share(row), ".0%")
    del cells["misses"]
    return cells | {"misses": " ".join(name for name in targets.model_misses(row) if name != "start")}


def _stalls(row: ModelRow) -> list[Cells]:
    totals, ways = row.valid("stall_s"), {OURS: "patch", OURS_PREWARMED: "prewarm"}
    if not totals:
        return []

    def line(label: str, seconds: dict[str, float], requests: dict[str, Request], misses: Sequence[str]) -> Cells:
        cells = {"request": label}
        for name, way in ways.items():
            cells[way] = "failed" if name in row.failures else _format(seconds.get(name), ".2f")
            cells[f"work after {way}"] = _work(requests[name]) if name in requests else ""
        return cells | {"misses": " ".join(misses)}

    lines = [line("set-up", row.valid("prepare_s"), {}, [])]
    for index, each in enumerate(zip_longest(*(row.figures[name].requests for name in totals))):
        requests = {name: request for name, request in zip(totals, each) if request}
        some, seconds = next(filter(None, each)), {name: request.stall_s for name, request in requests.items()}
        lines.append(line(f"{some.batch}x{some.length}", seconds, requests, targets.request_misses(row, index)))
    return [*lines, line("all requests", totals, {}, ["stalls"] * ("stalls" in targets.model_misses(row)))]


def _work(request: Request) -> str:
    counts = {"captured": request.captured, "compiled": request.compiled, "recorded": request.recorded}
    return ", ".join(f"{verb} {count}" for verb, count in counts.items() if count)


def _offline_model(row: ModelRow) -> Cells:
    if not row.failures and not row.figures:
        return {}
    return {
        "result": "failed" if row.failures else "right",
        "launches before": _format(row.launches_before, "d"),
        "launches after": _format(row.launches_after, "d"),
    }


MODEL_TABLES: list[tuple[str, Callable[[ModelRow], Cells]]] = [
    ("generate(): wall time for each new token, the prompt's included, ms", _generation),
    ("A head and its cross entropy, forward and backward: ms, and GB beyond the inputs", _loss),
    ("Models: wall time of a step, ms", _step),
    ("Models: GPU time outside products and attention, ms", _outside),
    ("Models: first call with cold caches, s", partial(_model, "first_call_s", ".2f", miss="start")),
    ("Models: launches in a step", partial(_model, "launches", "d")),
    ("Models: peak memory, MB", partial(_model, "peak_mb", ".0f")),
    ("Models: RMS difference from eager, in the worst result or gradient", partial(_model, "error", ".2%")),
]


def _contest(row: Row, times: dict[str, float]) -> Cells:
    times = row.valid(times)
    peers = [duel[0] for duel in targets.duels(row, times, LIBRARIES)]
    best = next(iter(peers or sorted(times.keys() & LIBRARIES, key=times.__getitem__)), None)
    return {
        "compile": _time(min((times[name] for name in targets.COMPILERS if name in times), default=None)),
        "best peer": f"{best}{'*' * (best in row.in_place)} {_time(times[best])}" if best else "",
        "fusechain": "failed" if OURS in row.failures else _time(times.get(OURS)),
        "in place": "failed" if OURS_IN_PLACE in row.failures else _time(times.get(OURS_IN_PLACE)),
    }


def _notes(report: Report) -> Iterator[str]:
    if report.import_s is not None:
        verdict = f", and misses its target of {targets.IMPORT_S} s" if report.import_s >= targets.IMPORT_S else ""
        yield f"`import fusechain` adds {report.import_s:.3f} s to `import torch`{verdict}."
    if "GPU" not in report.machine:
        yield NO_GPU if "triton" in report.machine else f"{NO_GPU} Triton is not installed, so nothing was compiled."
    elif any(row.gpu_us or row.host_us for row in report.rows):
        yield LEGEND
    swept = [row for row in report.rows if row.is_swept]
    if verdicts := targets.judge_sweep(swept):
        yield "The sweep, whose worst cases are listed first:"
        yield "\n".join(f"- {'met' if is_met else 'missed'}: {figure}" for figure, is_met in verdicts)
    if left_out := Counter(who for row in swept for who in row.failures if who not in row.faults):
        yield f"Cases that a peer couldn't take: {', '.join(f'{who} {count}' for who, count in left_out.items())}."
    if skipped := [f"Skipped {model.name}: {model.skipped}." for model in report.models if model.skipped]:
        yield "\n".join(skipped)
    missed = {name for row in report.rows for name in targets.misses(row)}
    missed |= {name for model in report.models for name in targets.model_misses(model)}
    if missed:
        yield "Missed targets, which are set for an H100:"
        yield "\n".join(f"- {name}: {meaning}" for name, meaning in targets.MEANINGS.items() if name in missed)
    failures: dict[tuple[str, str], list[str]] = {}
    for who, why, case in report.failures():
        failures.setdefault((who, why), []).append(case)
    if failures:
        yield "Failures:"
        yield "\n".join(f"- {who} in {', '.join(cases)}: {why}" for (who, why), cases in failures.items())


def _table(rows: Sequence[Cells], markdown: bool) -> str:
    """Columns that are empty throughout are left out."""
    widths = {key: max(len(key), 3, *(len(row[key]) for row in rows)) for key in rows[0] if any(r[key] for r in rows)}

    def line(cells: Cells) -> str:
        padded = [format(cells[key], f"{'<' if key in LEFT_ALIGNED else '>'}{width}") for key, width in widths.items()]
        return f"| {' | '.join(padded)} |" if markdown else "  ".join(padded).rstrip()

    rule = {key: "-" * (n - 1) + (":" if markdown and key not in LEFT_ALIGNED else "-") for key, n in widths.items()}
    return "\n".join(map(line, [{key: key for key in widths}, rule, *rows]))


def _format(value: float | None, spec: str) -> str:
    return "" if value is None else format(value, spec)


def _time(value: float | None) -> str:
    return _format(value, ".2f" if (value or 0) < 10 else ".1f")


def _megabytes(count: int | None) -> str:
    return "" if count is None else _time(count / 1e6)


def _equal_bits(row: Row) -> str:
    share = row.equal_bits.get(OURS)
    if share is None:
        return ""
    return "100%" if share == 1 else f"{math.floor(share * 1e6) / 1e6:.4%}"  # Rounded down: only all is 100%.


def _misses(row: Row, *names: str) -> str:
    return " ".join(name for name in targets.misses(row) if name in names)
