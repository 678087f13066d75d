"""How long a patched model's first requests wait for captures and compilation, with `prewarm` and without."""

import logging
import os
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

import torch

import fusechain as fc

from ..case import OURS, OURS_PREWARMED
from ..inputs import Draw
from ..measure import Settings
from ..record import Figures, ModelRow, Report, Request, progress
from ..worker import Worker, WorkerLost, stop_all
from .cases import STALLS, ModelCase, Step
from .generation import DECODERS, decoder, logits

REQUESTS = [(1, 20), (1, 31), (4, 40), (4, 57), (3, 33), (1, 9), (8, 100), (2, 12)]  # Batch and length.
PREWARM_LENGTH, LIMIT_S = 16, 180


def _checked(model: Any, draw: Draw, count: int, new: int) -> Step:
    """For a run without a GPU."""
    return logits(model, draw, *REQUESTS[0], new)


# The size is the number of requests x the new tokens of each.
CASES = [ModelCase("qwen3", STALLS, decoder, replace(DECODERS["qwen3_0.6b"], layers=4), _checked, (len(REQUESTS), 8))]


class Server:
    """A model that takes the requests in a process of its own. The methods are the stages of a run, in order."""

    def __init__(self, announce: Callable[[str], None], settings: Settings, case: ModelCase, cache: Path) -> None:
        os.environ["TRITON_CACHE_DIR"] = str(cache)
        self.gpu, self.figures, self.log = settings.gpu(), Figures(), BufferingHandler(sys.maxsize)
        self.model: Any = case.build(self.gpu.device)[0]
        count, new = case.size
        self.requests = [self._left_padded(*size, new) for size in REQUESTS[:count]]

    def run_eagerly(self) -> Figures:
        """This pays for PyTorch's own start-up, such as cuDNN's plan for each length."""
        for request in self.requests:
            self._timed(self.model.generate, **request)
        return self.figures

    def prepare(self, contender: str) -> Figures:
        logger = logging.getLogger("fusechain")
        logger.addHandler(self.log)
        logger.setLevel(logging.INFO)
        if contender == OURS_PREWARMED:
            example = self._left_padded(max(len(each["input_ids"]) for each in self.requests), PREWARM_LENGTH, 2)
            self.figures.prepare_s = self._timed(fc.prewarm, self.model.generate, **example)
        else:
            self.figures.prepare_s = self._timed(fc.patch, self.model)
        return self.figures

    def serve(self, index: int) -> Figures:
        """The log of both calls counts, since work in the second would make the stall look shorter."""
        self.log.flush()
        request = self.requests[index]
        first, second = (self._timed(self.model.generate, **request) for _ in range(2))
        verbs = Counter(record.getMessage().partition(" ")[0] for record in self.log.buffer)
        work = verbs["capturing"], verbs["compiling"], verbs["recording"]
        self.figures.requests.append(Request(*REQUESTS[index], first, second, *work))
        self.figures.report = str(fc.report(self.model))
        return self.figures

    def _left_padded(self, batch: int, length: int, new: int) -> dict[str, Any]:
        mask = (torch.arange(length) >= torch.arange(batch)[:, None]).long().to(self.gpu.device)
        ids = torch.randint_like(mask, 1, self.model.config.vocab_size) * mask
        return {"input_ids": ids, "attention_mask": mask, "max_new_tokens": new, "do_sample": False}

    def _timed(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> float:
        start = time.perf_counter()
        function(*args, **kwargs)
        self.gpu.synchronize()
        return time.perf_counter() - start


def run(report: Report, cases: Mapping[str, ModelCase], settings: Settings, save: Callable[[], None]) -> None:
    for row in report.models:
        if row.kind == STALLS and not row.skipped and "first-call" in settings.parts:
            _measure(row, cases[row.name], settings, save)


def _measure(row: ModelRow, case: ModelCase, settings: Settings, save: Callable[[], None]) -> None:
    """The two processes start together, and then measure one at a time."""
    workers: dict[str, Worker] = {}

    def collect(contender: str) -> None:
        try:
            row.record(contender, workers[contender].result())
        except WorkerLost as error:
            row.failures[contender] = str(error)
        save()

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches:
        try:
            for contender in (OURS, OURS_PREWARMED):
                workers[contender] = Worker(Server, settings, case, Path(caches, contender))
                workers[contender].submit("run_eagerly", timeout=LIMIT_S)
            for contender in workers:
                collect(contender)
            for contender, worker in workers.items():
                for stage, argument in [("prepare", contender), *(("serve", index) for index in range(case.size[0]))]:
                    if contender not in row.failures:
                        worker.submit(stage, argument, timeout=LIMIT_S)
                        collect(contender)
                stop_all([worker])  # It may still be compiling in the background.
                progress(f"{'lost' if contender in row.failures else 'timed'} {contender} in {row.name}")
        finally:
            stop_all(list(workers.values()))
