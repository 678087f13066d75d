"""The benchmark of whole models, at tiny sizes on a CPU."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from test_bench import mock_gpu

from fusechain import cli
from fusechain.bench import tables, targets
from fusechain.bench.case import OURS, OURS_PREWARMED
from fusechain.bench.compare import relative_error
from fusechain.bench.gpu import Gpu
from fusechain.bench.measure import Settings
from fusechain.bench.models import cases, decoders, generation, runner, stalls, training
from fusechain.bench.record import Figures, ModelRow, Report, Request
from fusechain.tools import timeline
from fusechain.tools.timeline import KernelTime


@pytest.mark.parametrize(
    "case", [*cases.CASES, *training.CASES[1:], *decoders.CASES, *generation.CASES[::6]], ids=lambda case: case.name
)
def test_every_step_repeats_its_result(case):
    pytest.importorskip(case.package)
    model, timed, step = case.shrunk().build("cpu")
    assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}
    assert relative_error(step(), step()) == 0
    assert len(timed()) == len(step()) == {"training": 1 + len([*model.parameters()]), "loss": 3}.get(case.kind, 1)


def mock_profiled_gpu():
    Gpu.peak_bytes = lambda *_: 5_000_000
    Gpu.profile = lambda _, call, count: [("nvjet_tst", 0, 30 * count), ("norm_kernel", 10, 50 * count)]
    return mock_gpu()


def norm(shape):
    return partial(torch.nn.RMSNorm, shape.mlp) if shape.layers else 1 / 0


def norm_step(model, draw, *size):
    return partial(lambda x: [model(x)], draw(*size))


def test_a_model_is_measured_in_stages_and_a_failure_spares_the_others(tmp_path):
    good = cases.ModelCase("good", "prefill", norm, cases.Shape(1, 1, 64), norm_step, (2, 64))
    broken = replace(good, job="broken", shape=cases.Shape(0, 1, 64))
    pytest.importorskip(good.package)
    report = Report({"GPU": "mock"}, [], models=[good.row(), broken.row()])
    settings = Settings(frozenset(), frozenset(["gpu", "host", "first-call"]), 4, 600, gpu=mock_profiled_gpu)
    path = tmp_path / "results.json"
    runner.run(report, {case.name: case for case in (good, broken)}, settings, partial(report.save, path))
    assert Report.load(path) == report
    assert report.failures() == [(OURS, "ZeroDivisionError: division by zero", broken.name)]
    ours = report.models[0].figures[OURS]
    assert (ours.error, ours.peak_mb, ours.outside_ms) == (0, 5, 0.02)
    assert ours.wall_ms and ours.first_call_s and ours.report
    assert tables.render(report).count(good.name) == len(tables.MODEL_TABLES) - 2


def test_the_sizes_of_a_generation_share_processes(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # For the processes, whose GPU is a mock.
    found = {case.name: case for case in generation.CASES}
    settings = Settings(frozenset(["eager", "liger", "compile"]), frozenset(), 16, 600)
    batches = list(runner._batches([case.row() for case in generation.CASES], found, settings))
    assert [len(batch) for batch in batches] == [6, 3, 12, 3]
    assert len({(row.name, name) for batch in batches for rows, name in batch for row in rows}) == 4 * len(found)

    small = [replace(case.shrunk(), size=(batch, 4, 2)) for batch, case in zip((1, 2), generation.CASES)]
    report = Report({"GPU": "mock"}, [], models=[case.row() for case in small])
    settings = Settings(frozenset(["eager"]), frozenset(["host", "first-call"]), 16, 600, gpu=mock_profiled_gpu)
    runner.run(report, {case.name: case for case in small}, settings, lambda: None)
    assert all(row.valid("wall_ms").keys() == {OURS, "eager"} for row in report.models)
    assert [list(row.valid("first_call_s")) for row in report.models] == [[OURS], []]


def test_only_a_models_first_size_has_a_cold_first_call_and_it_has_a_round_of_its_own(monkeypatch):
    busy, calls = [], []

    class Worker:
        def __init__(self, factory, settings, sizes, contender, cache, cores):
            self.size, self.is_cold, self.cores = sizes[0].size, bool(cache), cores
            self.is_rival = contender == "compile"

        def submit(self, method, stage, size, timeout):
            busy.append(self)
            calls.append((stage, self, list(busy)))

        def result(self):
            busy.remove(self)
            return Figures()

    monkeypatch.setattr(runner, "Worker", Worker)
    monkeypatch.setattr(runner, "first_finished", lambda workers: workers[0])
    monkeypatch.setattr(runner, "stop_all", lambda workers: None)
    found = {case.name: case for case in generation.CASES[:12]}
    report = Report({}, [], models=[ModelRow(name, cases.GENERATE) for name in found])
    runner.run(report, found, Settings(frozenset(["compile"]), frozenset(["host", "first-call"]), 16, 600), lambda: 0)
    firsts = [(worker, beside) for stage, worker, beside in calls if stage == "first_call" and worker.is_rival]
    assert [(worker.is_cold, worker.cores) for worker, _ in firsts] == [(True, None)] * 2 + [(False, 1)] * 10
    assert [len(beside) for _, beside in firsts] == [1, 2, *range(1, 11)]
    assert {worker.size for _, worker, _ in calls if worker.is_cold} == {generation.CASES[0].size}
    assert {len(beside) for stage, _, beside in calls if stage == "time"} == {1}


class TinyGenerator(torch.nn.RMSNorm):
    """It spares the processes the import of transformers."""

    config = SimpleNamespace(vocab_size=8)

    def generate(self, input_ids, **options):
        return self(input_ids[..., None] * self.weight.detach())


def tiny_generator(shape):
    return partial(TinyGenerator, 64)


def test_stalls_are_measured_with_prewarm_and_without(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    case = replace(stalls.CASES[0], model=tiny_generator, size=(2, 2))
    report, path = Report({"GPU": "mock"}, [], models=[ModelRow(case.name, case.kind)]), tmp_path / "results.json"
    settings = Settings(frozenset(), frozenset(["first-call"]), 4, 600, gpu=mock_gpu)
    for each in (runner, stalls):
        each.run(report, {case.name: case}, settings, partial(report.save, path))
    assert Report.load(path) == report and not report.failures()
    (row,) = report.models
    captured = {name: [bool(each.captured) for each in figures.requests] for name, figures in row.figures.items()}
    assert captured == {OURS: [True, True], OURS_PREWARMED: [False, False]}
    assert row.valid("prepare_s").keys() == row.valid("stall_s").keys() == captured.keys()
    assert "1x31" in tables.render(report)


QUIET = Request(1, 20, 0.1, 0.1, 0, 0, 0)
CAPTURES, COMPILES = QUIET._replace(first_s=2.1, captured=1), QUIET._replace(compiled=1)
RECORDS = QUIET._replace(first_s=0.5, recorded=1)


@pytest.mark.parametrize(
    ("patched", "prewarmed", "missed"),
    [
        ([CAPTURES] * 3 + [QUIET], [QUIET] * 4, []),
        ([CAPTURES._replace(first_s=2.5)] * 3, [], ["stalls"]),
        ([QUIET] * 3 + [COMPILES], [QUIET], ["late"]),
        ([QUIET] * 3 + [RECORDS], [RECORDS], ["late", "prewarm"]),
    ],
)
def test_the_targets_of_stalls(patched, prewarmed, missed):
    figures = {OURS: Figures(requests=patched), OURS_PREWARMED: Figures(requests=prewarmed)}
    row = ModelRow("case", cases.STALLS, figures=figures)
    assert targets.model_misses(row) == missed
    text = tables.render(Report({"GPU": "mock"}, [], models=[row]), markdown=True)
    assert [name for name in ("stalls", "late", "prewarm") if f"- {name}:" in text] == missed


def test_overlapping_kernels_are_counted_once():
    intervals = [("norm_kernel", 8, 14), ("nvjet", 0, 10), ("nvjet", 12, 30), ("norm_kernel", 40, 42)]
    assert timeline.summarise(intervals, 2) == [("nvjet", True, 1, 13), ("norm_kernel", False, 1, 3)]


@pytest.mark.parametrize(
    ("name", "is_product"),
    [
        ("nvjet_sm90_tst_256x128_64x4_1x2_h_bz_coopA_TNT", True),
        ("void cublasLt::splitKreduce_kernel<32, 16, int, float>(cublasLt::cublasSplitKParams<float>)", True),
        ("cudnn_generated_fort_native_sdpa_sm90_flash_fprop_wgmma_f16_knob_7_64x128x128_cga1x1x1_kernel0_0", True),
        ("void pytorch_flash::flash_fwd_kernel<Flash_fwd_kernel_traits<128, 128, 64, 4>>(Flash_fwd_params)", True),
        ("sm90_xmma_fprop_implicit_gemm_bf16bf16_bf16f32_f32_execute_segment_k_off_kernel__5x_cudnn", True),
        ("triton_tem_fused_mm_0", True),
        ("triton_poi_fused__scaled_dot_product_cudnn_attention_add_cat_mul_3", False),
        ("kernel_cutlass__rope_kernel_tensorptrbf16gmem_0", False),
        ("Gemma3RMSNorm_kernel", False),
        ("void at::native::vectorized_elementwise_kernel<4, at::native::bfloat16_copy_kernel_cuda>", False),
        ("Memcpy DtoD (Device -> Device)", False),
    ],
)
def test_kernels_are_told_apart_by_name(name, is_product):
    assert timeline.is_product(name) == is_product


def outside(us):
    return Figures(kernels=[KernelTime("norm", False, 1, us), KernelTime("nvjet", True, 1, 1000)])


@pytest.mark.parametrize(
    ("kind", "figures", "missed"),
    [
        ("prefill", {OURS: outside(100), "liger": outside(111), "compile": outside(200)}, []),
        ("prefill", {OURS: outside(100), "liger": outside(200), "compile": outside(109)}, ["outside"]),
        ("diffusion", {OURS: outside(100), "compile": outside(120)}, ["outside"]),
        ("prefill", {OURS: outside(100), "liger": replace(outside(50), error=float("nan"))}, []),
        ("prefill", {OURS: Figures(wall_ms=5), "eager": Figures(wall_ms=9)}, []),
        ("decode", {OURS: Figures(wall_ms=5), "eager": Figures(wall_ms=9)}, ["decode"]),
        ("decode", {OURS: Figures(wall_ms=5), "eager": Figures(wall_ms=11), "compile": Figures(wall_ms=4)}, ["decode"]),
        ("loss", {OURS: Figures(wall_ms=12), "products": Figures(wall_ms=10.1), "compile": Figures(wall_ms=11.7)}, []),
        ("loss", {OURS: Figures(wall_ms=12), "products": Figures(wall_ms=9.9)}, ["loss"]),
        ("training", {OURS: Figures(wall_ms=10, peak_mb=12), "liger": Figures(wall_ms=15, peak_mb=10)}, ["training"]),
        ("decode", {OURS: Figures(first_call_s=2), "compile": Figures(first_call_s=5)}, ["start"]),
    ],
)
def test_targets(kind, figures, missed):
    row = ModelRow("case", kind)
    for contender, measured in figures.items():
        row.record(contender, measured)
    assert targets.model_misses(row) == missed


@pytest.mark.parametrize(
    ("name", "ms", "missed"),
    [
        ("llama_1b/1x128x128", (1.2, 3.3, 13), []),
        ("llama_1b/1x128x128", (1.3, 3.3, 14), ["weights"]),
        ("llama_1b/4x128x128", (2, 3.3, 14), ["generate"]),
        ("llama_8b/16x3968x128", (20, 21, 22), []),
    ],
)
def test_the_targets_of_generate(name, ms, missed):
    (row,) = (case.row() for case in generation.CASES if case.name == f"generate/{name}")
    for contender, each in zip((OURS, "compile", "eager"), ms):
        row.record(contender, Figures(wall_ms=128 * each))
    assert targets.model_misses(row) == missed
    assert f"{ms[0]:.2f}" in tables.render(Report({"GPU": "mock"}, [], models=[row]))


def test_without_a_gpu_a_model_shows_its_launches_or_why_it_was_skipped(tmp_path, capsys, monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(cases, "find_spec", lambda package: package == "transformers")
    path = tmp_path / "results.json"
    assert cli.main(["bench", "qwen3_prefill", "models/flux", "--json", str(path)]) == 0
    assert "Skipped models/flux/64x64x512: diffusers is not installed." in capsys.readouterr().out
    qwen3, _ = Report.load(path).models
    assert 0 < qwen3.launches_after < qwen3.launches_before
