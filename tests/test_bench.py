"""The benchmark's logic. CUDA is replaced by a clock that only replays advance, so nothing here is timed."""

import json
import os
import signal
import time
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from fusechain import cli
from fusechain.bench import offline, runner, suites, tables, targets
from fusechain.bench import reference as ref
from fusechain.bench.case import OURS, OURS_IN_PLACE, SLOW_TO_BUILD, Contender
from fusechain.bench.compare import WrongResult, compare
from fusechain.bench.gpu import Gpu
from fusechain.bench.measure import Settings
from fusechain.bench.record import Report, Row
from fusechain.bench.suites.core import ADD_RMS_NORM, RMS_NORM

CASES = suites.catalog()
ONE_CASE_PER_JOB = {(case.suite, case.job.name): case for case in reversed(CASES.values())}.values()


def mock_gpu(patch=setattr):
    """Every replay takes 1 ms, and a capture runs its calls, as one replay would."""
    clock = SimpleNamespace(ms=0)

    class Graph:
        capture_begin = capture_end = lambda self: None

        def replay(self):
            clock.ms += 1

    class Event(SimpleNamespace):
        def record(self):
            self.ms = clock.ms

        def elapsed_time(self, end):
            return end.ms - self.ms

    for name in ("set_stream", "synchronize", "empty_cache"):
        patch(torch.cuda, name, lambda *_: None)
    patch(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(L2_cache_size=50 * 2**20))
    patch(torch.cuda, "Stream", SimpleNamespace)
    patch(torch.cuda, "CUDAGraph", Graph)
    patch(torch.cuda, "Event", Event)
    patch(torch, "mm", lambda *_, out: out)  # Slow in bf16 on a CPU.
    patch(Gpu, "device", "cpu")
    return Gpu()


def troubled_catalog():
    def case(name, job, kind, *peers):
        (made,) = replace(job, name=name, peers=peers).cases(**{kind: [(2, 64)]}, first_call=name == "plain")
        return made.name, made

    def refuse(*_):
        raise NotImplementedError("no such width")

    right = Contender("liger", lambda x, weight: partial(ref.rms_norm, x, weight))
    no_weight = Contender("fla", lambda x, _: partial(ref.rms_norm, x))
    crash = Contender("sglang", lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    hang = Contender(SLOW_TO_BUILD, lambda *_: time.sleep(1000))
    return dict(
        [
            case("plain", RMS_NORM, "small", right, no_weight, Contender("quack", refuse)),
            case("crash", RMS_NORM, "medium", crash, right),
            case("in_place", ADD_RMS_NORM, "medium"),
            case("hang", RMS_NORM, "medium", hang),
        ]
    )


def run_mocked(names, rivals, parts):
    cases = troubled_catalog()
    report = Report({"GPU": "mock"}, [Row.of(cases[f"/{name}/2x64"]) for name in names])
    runner.run(report, Settings(frozenset(rivals), frozenset(parts), 1, 600, troubled_catalog, mock_gpu), lambda: None)
    return report


def test_failing_peers_are_recorded_and_the_run_goes_on():
    rivals = ["copy", "eager", "liger", "fla", "quack", "sglang"]
    report = run_mocked(["plain", "crash", "in_place"], rivals, ["gpu", "host"])
    plain, crash, in_place = report.rows
    assert plain.failures.keys() == {"fla", "quack"}
    assert plain.failures["fla"].startswith("wrong")
    assert crash.failures == {"sglang": "its process died with status -9"}
    # The crash took the prepared `plain` with it, so these times come from a second process.
    assert plain.valid(plain.gpu_us).keys() == crash.gpu_us.keys() == {OURS, "copy", "eager", "liger"}
    assert plain.gpu_us[OURS] == 1000 / 256
    assert plain.valid(plain.behind_matmul_us) == {OURS: 0, "copy": 0, "liger": 0}
    assert (plain.operands, plain.results) == (2, 1)
    assert {OURS, "F.rms_norm"} <= plain.host_us.keys()
    assert not in_place.failures
    assert {OURS, OURS_IN_PLACE} <= in_place.gpu_us.keys()
    assert "quack in /plain/2x64: NotImplementedError: no such width" in tables.render(report)


def test_first_calls_are_made_in_fresh_processes():
    report = run_mocked(["plain", "crash"], [], ["first-call"])
    assert [row.cold_call_s is not None and row.cached_call_s is not None for row in report.rows] == [True, False]
    assert report.import_s is not None


def test_the_time_limit_stops_a_build_but_keeps_what_is_ready(monkeypatch):
    settings = Settings(frozenset([SLOW_TO_BUILD]), frozenset(["gpu"]), 1, 0, troubled_catalog, mock_gpu)
    measurer = runner.Measurer(lambda _: None, replace(settings, gpu=partial(mock_gpu, monkeypatch.setattr)))
    case = troubled_catalog()["/hang/2x64"]
    case.bytes_moved()  # Gets one-off imports out of the way of the limit.
    row = measurer.time(measurer.prepare(Row.of(case), time.time() + 2))
    assert row.failures == {SLOW_TO_BUILD: "OutOfTime: not ready within the time limit"}
    assert row.gpu_us.keys() == {OURS}


def test_a_graph_keeps_the_results_of_every_copy_alive(monkeypatch):
    graph = mock_gpu(monkeypatch.setattr).capture([partial(torch.ones, 4)] * 3, passes=2)
    assert graph.calls == 6
    assert len({result.data_ptr() for result in graph.results}) == 3


@pytest.mark.parametrize("case", ONE_CASE_PER_JOB, ids=lambda case: case.name)
def test_every_job_agrees_with_its_reference(case):
    case = case.shrunk()
    expected = case.expected("cpu")
    for ours in case.contenders():
        compare(case.results(ours, "cpu"), expected, case.dtype, exact=case.job.exact)


def test_large_means_64_mb_or_more():
    for case in CASES.values():
        assert (case.bytes_moved() >= 64e6) == (case.kind == "large"), case.name


def test_rounding_passes_the_check_and_faults_do_not():
    torch.manual_seed(0)
    x, weight = torch.randn(64, 512).bfloat16(), (1 + torch.randn(512) / 4).bfloat16()
    right = ref.rms_norm(x.float(), weight.float()).bfloat16()
    rounded_twice = ref.rms_norm(x) * weight
    assert compare([right], [right], x.dtype) == 1
    assert 0.5 < compare([rounded_twice], [right], x.dtype) < 0.9
    one_value, one_nan = right.clone(), right.clone()
    one_value[-1, -1] += 1
    one_nan[0, 0] = torch.nan
    for wrong in ([right * 1.03], [one_value], [one_nan], [right.float()], [right[1:]], [right, right]):
        with pytest.raises(WrongResult):
            compare(wrong, [right], x.dtype)
    with pytest.raises(WrongResult):
        compare([rounded_twice], [right], x.dtype, exact=True)


@pytest.mark.parametrize(
    ("fields", "missed"),
    [
        ({"gpu_us": {OURS: 103, "copy": 100, "liger": 101}}, []),
        ({"gpu_us": {OURS: 104, "copy": 100, "liger": 101, "compile-casts": 98}}, ["copy", "peer", "compile"]),
        ({"gpu_us": {OURS: 115, "copy": 100}, "width": 769}, []),
        ({"gpu_us": {OURS: 110, "copy": 100, "liger": 107}, "backward": True}, []),
        ({"gpu_us": {OURS: 100, "liger": 50}, "failures": {"liger": "wrong"}}, []),
        ({"gpu_us": {OURS: 100, OURS_IN_PLACE: 90, "sglang": 90}, "in_place": ["sglang"]}, []),
        ({"gpu_us": {OURS: 1.25, "copy": 1, "sglang": 1.1}, "kind": "small"}, []),
        ({"gpu_us": {OURS: 2, "sglang": 1.7, "compile": 2.9}, "kind": "small", "operations": 3}, ["peer", "chain"]),
        ({"behind_matmul_us": {OURS: 2, "sglang": 1.9}}, ["matmul"]),
        ({"host_us": {OURS: 13, "F.rms_norm": 9}, "operands": 3, "results": 2}, []),
        ({"host_us": {OURS: 13, "F.rms_norm": 9}, "operands": 3, "results": 1, "new_rows_us": 11}, ["host", "rows"]),
        ({"cold_call_s": 0.4, "cached_call_s": 0.2}, ["cached"]),
    ],
)
def test_targets(fields, missed):
    assert targets.misses(replace(Row("case", "large", 4096), **fields)) == missed


def test_filters_are_substrings_or_globs():
    assert {CASES[name].job.name for name in suites.select(CASES, ["core/rope"])} == {"rope_3d"}
    assert suites.select(CASES, ["core/rms*/1x*", "rms_norm/1x4096"]) == ["core/rms_norm/1x4096"]
    with pytest.raises(ValueError, match="no case matches 'nonsense'"):
        suites.select(CASES, ["core", "nonsense"])


def test_without_a_gpu_it_counts_and_says_that_nothing_was_timed(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(offline, "find_spec", lambda _: None)  # Compiling fails where Triton's interpreter is on.
    path = tmp_path / "results.json"
    assert cli.main(["bench", "core/add_rms_norm/32x4096", "--json", str(path)]) == 0
    assert "nothing was timed" in capsys.readouterr().out
    (row,) = Report.load(path).rows
    assert row.launches == 1 < row.eager_launches
    assert row.bytes_moved == 2 * (4 * 32 + 1) * 4096 < row.eager_bytes
    assert not row.gpu_us
    assert cli.main(["report", str(path)]) == 0
    assert "| core/add_rms_norm/32x4096 |" in capsys.readouterr().out


def test_an_interrupted_run_still_saves_its_results(tmp_path, monkeypatch):
    def interrupted(report, *_):
        report.rows[0].launches = 7
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(offline, "run", interrupted)
    assert cli.main(["bench", "--json", str(tmp_path / "results.json")]) == 130
    assert json.loads((tmp_path / "results.json").read_text())["rows"][0]["launches"] == 7
