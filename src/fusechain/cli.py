"""The ``fusechain`` command."""

import argparse
import os
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from fusechain.bench import offline, runner, suites, tables
from fusechain.bench.case import BASELINES, LIBRARIES, OURS, is_installed
from fusechain.bench.measure import PARTS, Settings
from fusechain.bench.models import runner as model_runner
from fusechain.bench.models.cases import CASES as MODELS
from fusechain.bench.record import WHOLE_CASE, Report, Row, describe_machine

RIVALS = (*BASELINES, *LIBRARIES)
MEMORY_PER_JOB = 4.5 * 2**30


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command. The status is 1 if fusechain failed on a case; a missed target or a failed peer leaves it 0."""
    parser = _parser()
    args = parser.parse_args(argv)
    try:
        return args.command(args)
    except (OSError, ValueError) as error:
        parser.exit(2, f"fusechain: error: {error}\n")


def _bench(args: argparse.Namespace) -> int:
    cases, models = suites.catalog(), {case.name: case for case in MODELS}
    names = suites.select([*cases, *models], args.filters)
    if args.list:
        print("\n".join(names))
        return 0

    has_gpu = torch.cuda.is_available()
    report = Report(describe_machine(), [Row.of(cases[name]) for name in names if name in cases])
    report.models = [models[name].row() for name in names if name in models]

    def save() -> None:
        if args.json:
            report.save(args.json)

    save()  # A bad path should fail before the run, not after it.
    status = 0
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        if has_gpu:
            rivals = frozenset(name for name in args.against if name not in args.without and is_installed(name))
            settings = Settings(rivals, frozenset(args.parts), args.jobs or _default_jobs(), args.time_limit)
            if report.rows:
                runner.run(report, settings, save)
            model_runner.run(report, models, settings, save)
        else:
            offline.run(report, cases, models)
    except KeyboardInterrupt:
        print("Interrupted: the results are incomplete.", file=sys.stderr)
        status = 130
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
        save()
    print(tables.render(report))
    return status or int(any(who.startswith((OURS, WHOLE_CASE)) for who, *_ in report.failures()))


def _report(args: argparse.Namespace) -> int:
    print(tables.render(Report.load(args.file), markdown=True))
    return 0


def _default_jobs() -> int:
    memory = torch.cuda.get_device_properties(0).total_memory
    return max(1, min(len(os.sched_getaffinity(0)), int(memory / MEMORY_PER_JOB)))


def _some_of(choices: Sequence[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        names = [name for name in text.split(",") if name]
        for name in names:
            if name not in choices:
                raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(choices)}")
        return names

    return parse


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="fusechain", description="Chains of row operations as one GPU kernel.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    bench = commands.add_parser(
        "bench",
        help="check and time fusechain beside a copy, PyTorch and the installed peers",
        description="Check each case's result, then time it. With no GPU: check, compile and count, but time nothing.",
    )
    bench.set_defaults(command=_bench)
    add = bench.add_argument
    add("filters", nargs="*", metavar="FILTER", help="run the cases whose name contains this text or matches this glob")
    add("--list", action="store_true", help="print the names of the cases and stop")
    add("--json", type=Path, metavar="FILE", help="save the results, also if the run is interrupted")
    add("--against", type=_some_of(RIVALS), default=RIVALS, metavar="A,B", help=f"default: {', '.join(RIVALS)}")
    add(
        "--without",
        type=_some_of(RIVALS),
        default=(),
        metavar="A,B",
        help="leave these out; flashinfer-cuda is the part of FlashInfer that takes a minute to build",
    )
    add("--parts", type=_some_of(PARTS), default=PARTS, metavar="A,B", help=f"what to time: {', '.join(PARTS)}")
    add("--jobs", type=_positive, metavar="N", help="processes that compile (default: one a core, as memory allows)")
    add(
        "--time-limit",
        type=_positive,
        default=600,
        metavar="SECONDS",
        help="stop compiling after this long and time what is ready (default: %(default)s)",
    )

    report = commands.add_parser("report", help="print the results saved by `bench --json` as Markdown tables")
    report.set_defaults(command=_report)
    report.add_argument("file", type=Path)
    return parser
