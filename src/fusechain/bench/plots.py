"""Saved results as pictures."""

import math
from collections.abc import Container, Sequence
from pathlib import Path
from typing import Any

from . import targets
from .case import COMPILE, COPY, EAGER, LARGE_BYTES, LIBRARIES, LIGER, OURS
from .models.cases import DECODE, GENERATE
from .models.cases import LOSS as HEAD
from .peers import load
from .record import ModelRow, Report, Row

COLOURS = {EAGER: "#bbbbbb", LIGER: "#009e73", COMPILE: "#e69f00", OURS: "#0072b2"}
LOSS = "#d02020"
TIE = 1.02
NAMED_LOSSES = 4
MODEL_MEASURES = {
    "outside_ms": "GPU time outside products\nand attention, ms",
    "wall_ms": "Wall time of a step, ms",
    "first_call_s": "First call, s",
}


def draw(reports: Sequence[Report], directory: Path) -> list[Path]:
    """Write the plots for which the reports have figures, and return their paths."""
    rows = [row for report in reports for row in report.rows if OURS in row.valid(row.gpu_us)]
    models = [row for report in reports for row in report.models if any(map(row.valid, MODEL_MEASURES))]
    jobs: dict[str, ModelRow] = {}  # The first size of each.
    for row in models:
        if row.kind not in (DECODE, HEAD) and {EAGER, OURS} <= row.valid("wall_ms").keys():
            jobs.setdefault(row.name.rpartition("/")[0], row)
    gpus = ", ".join(dict.fromkeys(report.machine["GPU"] for report in reports if "GPU" in report.machine))
    plots: dict[str, tuple[Any, Sequence[Any]]] = {
        "copy-speed": (_copy_speed, [row for row in rows if targets.copy_share(row)]),
        "ratios": (_ratios, [row for row in rows if targets.lead(row, [*LIBRARIES, *targets.COMPILERS])]),
        "models": (_models, [row for row in models if row.kind != GENERATE]),
        "jobs": (_jobs, list(jobs.values())),
    }
    paths = []
    for name, (plot, shown) in plots.items():
        if shown:
            figure = load("matplotlib.figure.Figure")(figsize=(9, 4.5), layout="constrained")
            plot(figure, shown)
            figure.suptitle(f"{len(shown)} cases on {gpus}", fontsize=10)
            directory.mkdir(parents=True, exist_ok=True)
            paths.append(directory / f"{name}.png")
            figure.savefig(paths[-1], dpi=110)
    return paths


def _copy_speed(figure: Any, rows: Sequence[Row]) -> None:
    axes = figure.subplots()
    series: list[tuple[str, Container[str], str, str]] = [
        ("torch.compile", targets.COMPILERS, COLOURS[COMPILE], "s"),
        ("best peer", LIBRARIES, COLOURS[LIGER], "^"),
        (OURS, [OURS], COLOURS[OURS], "o"),
    ]
    for label, names, colour, marker in series:
        points = []
        for row in rows:
            if times := [us for name, us in row.valid(row.gpu_us).items() if name in names]:
                points.append((row, 100 * row.gpu_us[COPY] / min(times)))
        _scatter(axes, points, label, color=colour, marker=marker)
    large = [(row, share) for row, share in points if row.kind == "large"]
    _name_losses(axes, large, "fusechain's slowest large cases:", "{:.0f}%")
    _finish(axes, 100, "Speed, % of a copy of the same bytes")
    axes.set_ylim(bottom=0)


def _ratios(figure: Any, rows: Sequence[Row]) -> None:
    panels: dict[str, Container[str]] = {"the best peer": LIBRARIES, "torch.compile": targets.COMPILERS}
    for axes, (title, rivals) in zip(figure.subplots(1, 2, sharey=True), panels.items()):
        points = [(row, lead) for row in rows if (lead := targets.lead(row, rivals))]
        losses = [point for point in points if point[1] < 1 / TIE]
        _scatter(axes, [point for point in points if point[1] > TIE], "faster", color=COLOURS[OURS])
        _scatter(axes, [point for point in points if 1 / TIE <= point[1] <= TIE], f"within {TIE - 1:.0%}", color="grey")
        _scatter(axes, losses, "slower", color=LOSS, marker="v")
        _name_losses(axes, losses, "The worst:", "{:.2f}×")
        axes.set_yscale("log")
        _finish(axes, 1, f"Time of {title} over fusechain's")
    # Room below 1 even when little is there, so that a loss never hides on the frame.
    low, high = min(axes.get_ylim()[0], 0.9) / 1.5, axes.get_ylim()[1]
    ticks = [tick for tick in (0.05, 0.1, 0.25, 0.5, 0.75, 1, 1.5, 2, 3, 5, 10, 20, 50) if low <= tick <= high]
    axes.set_yticks(ticks, [f"{tick}×" for tick in ticks])
    axes.set_yticks([], minor=True)
    axes.set_ylim(low, high)


def _models(figure: Any, rows: Sequence[ModelRow]) -> None:
    """Each case has its own scale, since a decode step is a hundredth of a training step."""
    measures = [measure for measure in MODEL_MEASURES if any(row.valid(measure) for row in rows)]
    for line, row in zip(figure.subplots(len(rows), len(measures), squeeze=False), rows):
        line[0].set_ylabel(row.name.split("/")[1], rotation=0, ha="right", va="center", fontsize=9)
        for axes, measure in zip(line, measures):
            # In a decode step, our kernels hold the products too.
            values = {} if (row.kind, measure) == (DECODE, "outside_ms") else row.valid(measure)
            for place, (name, colour) in enumerate(COLOURS.items()):
                if name in values:
                    axes.bar_label(axes.barh(place, values[name], color=colour), fmt=" %.3g", fontsize=7)
            axes.set(xticks=[], yticks=[], ylim=(len(COLOURS) - 0.4, -0.6), xmargin=0.2)
            axes.spines[["top", "right", "bottom"]].set_visible(False)
    for axes, measure in zip(figure.axes, measures):
        axes.set_title(MODEL_MEASURES[measure], fontsize=9, loc="left")
    _add_legend(figure)


def _jobs(figure: Any, rows: Sequence[ModelRow]) -> None:
    for axes, row in zip(grid := figure.subplots(2, math.ceil(len(rows) / 2), squeeze=False).ravel(), rows):
        times = row.valid("wall_ms")
        for place, (name, colour) in enumerate(COLOURS.items()):
            if name in times:
                axes.bar_label(axes.bar(place, times[EAGER] / times[name], color=colour), fmt="%.1f×", fontsize=8)
        axes.set_title(row.name.removeprefix("models/").replace("/", "\n"), fontsize=8)
        axes.set(xlim=(-0.6, len(COLOURS) - 0.4), ymargin=0.15)
    for axes in grid:
        axes.set_axis_off()
    figure.supylabel("Speed of the whole job, over eager PyTorch's", fontsize=9)
    _add_legend(figure)


def _add_legend(figure: Any) -> None:
    keys = [load("matplotlib.patches.Patch")(color=colour, label=name) for name, colour in COLOURS.items()]
    figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False)


def _scatter(axes: Any, points: Sequence[tuple[Row, float]], label: str, **style: str) -> None:
    megabytes = [(row.bytes_moved or 0) / 1e6 for row, _ in points]
    axes.scatter(megabytes, [y for _, y in points], 16, label=f"{label} ({len(points)})", alpha=0.75, lw=0, **style)


def _name_losses(axes: Any, points: Sequence[tuple[Row, float]], heading: str, form: str) -> None:
    worst = sorted(points, key=lambda point: point[1])[:NAMED_LOSSES]
    text = "\n".join([heading] * bool(worst) + [f"{form.format(value)} {row.name}" for row, value in worst])
    axes.text(0.01, 0.01, text, transform=axes.transAxes, va="bottom", fontsize=7, color=LOSS)


def _finish(axes: Any, par: float, label: str) -> None:
    axes.axhline(par, color="black", lw=0.6, zorder=0)
    axes.axvline(LARGE_BYTES / 1e6, color="grey", lw=0.6, ls=":", zorder=0)
    axes.set(xscale="log", xlabel=f"MB moved (large from {LARGE_BYTES / 1e6:.0f})", ylabel=label)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3, frameon=False, fontsize=8, handletextpad=0)
