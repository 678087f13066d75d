"""The seeded sweep, the plots, and `fusechain info`."""

import time
from dataclasses import replace
from functools import partial
from random import Random

import pytest
import torch
from test_bench import mock_gpu

import fusechain as fc
from fusechain import cli
from fusechain.bench import tables, targets
from fusechain.bench.case import OURS, Case, Contender
from fusechain.bench.compare import compare
from fusechain.bench.inputs import MISALIGNED, STRIDED, Draw
from fusechain.bench.measure import Measurer, Settings
from fusechain.bench.record import Figures, ModelRow, Report, Row
from fusechain.bench.suites import backward, core, sweep


@pytest.fixture(scope="module")
def cases():
    return list(sweep.catalog(len(sweep.JOBS), 0).values())


def check(case):
    compare(case.results(case.contenders()[0], "cpu"), case.expected("cpu"), case.dtype, exact=case.job.exact)


def test_the_seed_decides_the_cases(cases):
    assert list(sweep.catalog(3, 0)) == [case.name for case in cases[:3]] != list(sweep.catalog(3, 1))


def test_one_round_has_every_named_operation_and_every_kind_of_input(cases):
    operations = {name for name in fc.__all__ if "fused" in vars(getattr(fc, name)) and name.islower()}
    operations -= {"linear_cross_entropy", "linear_log_probs"}  # Their products bound them, and not memory.
    assert operations and operations <= {job.ours(*meta_inputs(job)).func.__name__ for job in sweep.JOBS}
    assert {case.dtype for case in cases} == {torch.bfloat16, torch.float16, torch.float32}
    assert {case.view for case in cases} == {"", STRIDED, MISALIGNED}
    assert {"backward", "compiled", "fuse", "module"} <= {tag for case in cases for tag in case.job.name.split("-")}
    assert 0.35 < sum(case.kind == "large" for case in cases) / len(cases) < 0.65
    assert all(1 <= case.size[0] <= sweep.MOST_TOKENS for case in cases)
    assert max(case.bytes_moved() for case in cases) < 1.1 * sweep.MOST_BYTES


def meta_inputs(job):
    return job.inputs(Draw("meta", torch.bfloat16), 2, *sweep.FORM_OF[job.name](Random(0)))


def test_every_drawn_case_agrees_with_its_reference(cases, monkeypatch):
    monkeypatch.setattr(sweep, "compiled", lambda function: function)
    for case in cases:
        check(case.shrunk())


@pytest.mark.parametrize("way", ["compiled", "fuse", "module"])
def test_each_way_in_gives_the_results_and_all_the_gradients(way, monkeypatch):
    monkeypatch.setattr(sweep, "compiled", partial(torch.compile, backend="eager", fullgraph=True))
    check(Case(sweep.ways_in(backward.ADD_RMS_NORM)[way], (3, 64), "small"))


def test_views_are_what_they_say():
    assert Draw("cpu", torch.float16, STRIDED)(3, 32).stride() == (96, 1)
    assert Draw("cpu", torch.float16, MISALIGNED)(3, 32).data_ptr() % 16 == 2


def test_a_peer_that_refuses_a_case_is_left_out(monkeypatch):
    job = replace(core.RMS_NORM, peers=[Contender("quack", lambda *_: 1 / 0)])
    case = Case(job, (2, 64), "medium", suite="sweep", view=STRIDED)
    gpu = partial(mock_gpu, monkeypatch.setattr)
    settings = Settings(frozenset(["quack"]), frozenset(["gpu"]), 1, 600, lambda: {case.name: case}, gpu)
    measurer = Measurer(lambda _: None, settings)
    row = measurer.time(measurer.prepare(Row.of(case), time.time() + 600))
    report = Report({"GPU": "mock"}, [row])
    assert row.gpu_us.keys() == {OURS}
    assert not report.failures()
    assert "Cases that a peer couldn't take: quack 1." in tables.render(report)


def swept(name, ours, compiler, kind="large"):
    return Row(f"sweep/{name}", kind, 64, bytes_moved=10**8, gpu_us={OURS: ours, "copy": 100, "compile": compiler})


def test_the_sweep_is_judged_as_a_whole_and_lists_its_worst_cases_first():
    good = [swept("a", 100, 120), swept("b", 102, 100), swept("c", 115, 115), swept("d", 300, 300, "small")]
    slow, behind = swept("slow", 150, 200), swept("behind", 100, 90, "medium")

    def verdicts(rows):
        return [is_met for _, is_met in targets.judge_sweep(rows)]

    assert verdicts(good) == [True, True, True]
    assert verdicts([*good, slow]) == [False, False, True]
    assert verdicts([*good, behind]) == [True, True, False]
    text = tables.render(Report({"GPU": "mock"}, [*good, behind, slow]))
    assert text.index("sweep/slow") < text.index("sweep/behind") < text.index("sweep/c") < text.index("sweep/a")


def test_plots_are_drawn_from_several_files(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    model = ModelRow("models/tiny/1", "prefill", figures={OURS: Figures(wall_ms=1), "eager": Figures(wall_ms=2)})
    kernels, models, empty = (tmp_path / name for name in "abc")
    Report({"GPU": "mock"}, [swept("a", 100, 120), swept("b", 150, 100)]).save(kernels)
    Report({"GPU": "mock"}, [], models=[model]).save(models)
    Report({}, []).save(empty)
    assert cli.main(["report", str(kernels), str(models), "--plots", str(tmp_path / "plots")]) == 0
    assert {path.stem for path in (tmp_path / "plots").iterdir()} == {"copy-speed", "ratios", "models", "jobs"}
    with pytest.raises(SystemExit):
        cli.main(["report", str(empty), "--plots", str(tmp_path)])
    assert "nothing to plot" in capsys.readouterr().err


def test_info_says_whether_kernels_run_here(capsys):
    assert cli.main(["info"]) == 0
    facts = dict(line.split(": ", 1) for line in capsys.readouterr().out.splitlines())
    assert (facts["torch"], facts["fusechain"]) == (torch.__version__, fc.__version__)
    assert (facts["kernels run here"] == "yes") == torch.cuda.is_available()
