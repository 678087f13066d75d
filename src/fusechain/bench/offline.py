"""A run without a GPU: check the PyTorch path, compile the kernels for an H100, and count launches and bytes."""

from collections.abc import Mapping
from dataclasses import replace
from importlib.util import find_spec

import torch

from .case import OURS, Case
from .compare import compare, relative_error
from .models.cases import ModelCase, speed_up
from .record import Figures, ModelRow, Report, Row, progress, reason

TARGET = "sm_90"


def run(report: Report, cases: Mapping[str, Case], models: Mapping[str, ModelCase]) -> None:
    for count, row in enumerate(report.rows, 1):
        case = cases[row.name]
        try:
            _check(case.shrunk(), row)
            if not case.job.backward:
                _explain(case, row)
        except Exception as error:
            row.failures[OURS] = reason(error)
        progress(f"{'failed' if row.failures else 'checked'} {count}/{len(report.rows)} {row.name}")
    for model in report.models:
        if not model.skipped:
            try:
                _patch(models[model.name].shrunk(), model)
            except Exception as error:
                model.failures[OURS] = reason(error)
            progress(f"{'failed' if model.failures else 'checked'} {model.name}")


def _patch(case: ModelCase, row: ModelRow) -> None:
    model, _, step = case.build("cpu")
    expected = step()
    report = speed_up(OURS, case)(model)
    row.record(OURS, Figures(error=relative_error(step(), expected), report=str(report or "")))
    if report:
        row.launches_before, row.launches_after = report.launches_before, report.launches_after


def _check(case: Case, row: Row) -> None:
    case = replace(case, job=replace(case.job, wrapped=None))  # On a CPU, torch.compile needs C++ and has no fp4.
    with torch.set_grad_enabled(case.job.backward):
        expected = case.expected("cpu")
        for ours in case.contenders():
            row.equal_bits[ours.name] = compare(case.results(ours, "cpu"), expected, case.dtype, exact=case.job.exact)


def _explain(case: Case, row: Row) -> None:
    explanation = case.explain()
    row.launches, row.eager_launches = explanation.launches, explanation.eager_launches
    row.bytes_moved, row.eager_bytes = explanation.bytes_moved, explanation.eager_bytes
    if find_spec("triton"):
        explanation.compile(TARGET)
        row.compiled = True
