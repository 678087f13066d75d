"""A run without a GPU: check the PyTorch path, compile the kernels for an H100, and count launches and bytes."""

from importlib.util import find_spec

import torch

from fusechain.bench import suites
from fusechain.bench.case import OURS, Case
from fusechain.bench.compare import compare
from fusechain.bench.record import Report, Row, progress, reason

TARGET = "sm_90"


def run(report: Report) -> None:
    cases = suites.catalog()
    for count, row in enumerate(report.rows, 1):
        case = cases[row.name]
        try:
            _check(case.shrunk(), row)
            if not case.job.backward:
                _explain(case, row)
        except Exception as error:
            row.failures[OURS] = reason(error)
        progress(f"{'failed' if row.failures else 'checked'} {count}/{len(report.rows)} {row.name}")


def _check(case: Case, row: Row) -> None:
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
