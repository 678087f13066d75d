"""The ``fusechain`` command."""

import argparse
import json
import os
import signal
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch

from .bench import machine, offline, plots, runner, suites, tables
from .bench.case import BASELINES, LIBRARIES, OURS, is_installed
from .bench.measure import PARTS, Settings
from .bench.models import runner as model_runner
from .bench.models import stalls
from .bench.models.cases import CASES as STEPS
from .bench.models.decoders import CASES as DECODERS
from .bench.models.generation import CASES as GENERATIONS
from .bench.models.generation import FP8_CASES
from .bench.models.training import CASES as TRAININGS
from .bench.record import WHOLE_CASE, Report, Row
from .bench.suites import sweep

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
    if args.seed is not None and not args.sweep:
        raise ValueError("--seed is for the sweep; give --sweep N too")
    seed = args.seed or 0
    catalog = partial(sweep.catalog, args.sweep, seed) if args.sweep else suites.catalog
    model_cases = () if args.sweep else (*STEPS, *TRAININGS, *DECODERS, *GENERATIONS, *FP8_CASES, *stalls.CASES)
    cases, models = catalog(), {case.name: case for case in model_cases}
    names = suites.select([*cases, *models], args.filters)
    if args.list:
        print("\n".join(names))
        return 0

    has_gpu = torch.cuda.is_available()
    report = Report(machine.describe(), [Row.of(cases[name]) for name in names if name in cases])
    report.models = [models[name].row() for name in names if name in models]
    if args.sweep:
        report.machine["seed"] = str(seed)

    def save() -> None:
        if args.json:
            report.save(args.json)

    save()  # A bad path should fail before the run, not after it.
    status = 0
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        if has_gpu:
            rivals = frozenset(name for name in args.against if name not in args.without and is_installed(name))
            settings = Settings(rivals, frozenset(args.parts), args.jobs or _default_jobs(), args.time_limit, catalog)
            if report.rows:
                runner.run(report, settings, save)
            model_runner.run(report, models, settings, save)
            stalls.run(report, models, settings, save)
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
    reports = [Report.load(file) for file in args.files]
    if args.plots:
        if not find_spec("matplotlib"):
            raise ValueError("--plots needs matplotlib: pip install 'fusechain[bench]'")
        paths = plots.draw(reports, args.plots)
        if not paths:
            raise ValueError("there is nothing to plot: no result has a GPU time beside a copy's or a rival's")
        print(f"Wrote {', '.join(map(str, paths))}", file=sys.stderr)
    print("\n\n".join(tables.render(report, markdown=True) for report in reports))
    return 0


def _architectures(args: argparse.Namespace) -> int:
    # This imports Inductor's settings. A worker imports this module before it sets their variables.
    from .bench.architectures import survey, tiny

    jobs = args.jobs or (_default_jobs() if torch.cuda.is_available() else len(os.sched_getaffinity(0)))
    outcomes = survey.run(suites.select(tiny.names(), args.filters), jobs)
    if args.json:
        args.json.write_text(json.dumps(list(map(asdict, outcomes)), indent=1))
    print(survey.render(outcomes))
    return int(any(outcome.fault for outcome in outcomes))


def _info(_: argparse.Namespace) -> int:
    print("\n".join(f"{name}: {value}" for name, value in machine.diagnose().items()))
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
    add("--sweep", type=_positive, metavar="N", help="draw N cases at random, in place of the usual ones")
    add("--seed", type=int, metavar="S", help="the seed of the sweep (default: 0)")
    add("--json", type=Path, metavar="FILE", help="save the results, also if the run is interrupted")
    add("--against", type=_some_of(RIVALS), default=RIVALS, metavar="A,B", help=f"default: {', '.join(RIVALS)}")
    add(
        "--without",
        type=_some_of(RIVALS),
        default=(),
        metavar="A,B",
        help="leave these out; flashinfer-cuda is the part of FlashInfer that takes a minute to build",
    )
    add(
        "--parts",
        type=_some_of(PARTS),
        default=PARTS,
        metavar="A,B",
        help=f"what to time: {', '.join(PARTS)}; for a model, gpu is its profile and host its wall time",
    )
    add("--jobs", type=_positive, metavar="N", help="processes that compile (default: one a core, as memory allows)")
    add(
        "--time-limit",
        type=_positive,
        default=600,
        metavar="SECONDS",
        help="stop compiling after this long and time what is ready (default: %(default)s)",
    )

    every = commands.add_parser(
        "architectures",
        help="patch a tiny model of every class in transformers and diffusers, and compare it with eager",
    )
    every.set_defaults(command=_architectures)
    every.add_argument("filters", nargs="*", metavar="FILTER", help="as for bench")
    every.add_argument("--json", type=Path, metavar="FILE", help="save the results, with each model's report")
    every.add_argument("--jobs", type=_positive, metavar="N", help="processes (default: one a core, as memory allows)")

    report = commands.add_parser("report", help="print the results saved by `bench --json` as Markdown tables")
    report.set_defaults(command=_report)
    report.add_argument("files", type=Path, nargs="+", metavar="FILE")
    report.add_argument("--plots", type=Path, metavar="DIR", help="also draw the results of all the files, as PNG")

    commands.add_parser("info", help="print what a bug report needs").set_defaults(command=_info)
    return parser
