"""The speed that fusechain aims for on an H100, and which of those aims a measured row misses."""

import math
import statistics
from collections.abc import Container, Sequence

from .case import COMPILE, COMPILE_CASTS, COPY, EAGER, LIBRARIES, LIGER, OURS, OURS_IN_PLACE, OURS_PREWARMED
from .host import YARDSTICK
from .models.cases import DECODE, DECODER, DIFFUSION, GENERATE, LOSS, PRODUCTS, STALLS, TRAINING
from .record import ModelRow, Row

COPY_SHARE, AWKWARD_COPY_SHARE, BACKWARD_COPY_SHARE, SWEEP_COPY_SHARE = 0.97, 0.85, 0.90, 0.85
WIDEST_ORDINARY_ROW = 32768
LARGE_PEER_LEAD, PEER_LEAD, COMPILE_LEAD = 1.02, 1.03, 1.05
SMALL_LEAD_US = 0.2
RESOLUTION_US = 0.05  # A difference of two times is this uncertain, so a smaller lead is a tie.
LONG_CHAIN, LONG_CHAIN_SPEEDUP = 3, 1.5
HOST_US_PER_OPERAND, HOST_US_PER_RESULT, NEW_ROWS_US = 1, 3, 10
COLD_CALL_S, CACHED_CALL_S, IMPORT_S = 0.5, 0.1, 0.1
LANGUAGE_SPEEDUP, DIFFUSION_SPEEDUP, DECODE_SPEEDUP, START_SPEEDUP = 1.1, 1.3, 2, 3
LOSS_OVER_PRODUCTS, LOSS_GIGABYTES, TRAINING_SPEEDUP, TRAINING_MEMORY = 1.2, 1.5, 1.4, 1.15
FP8_SPEEDUP = 1.1
TOTAL_STALL_S, EARLY_REQUESTS = 7, 3
# Over eager PyTorch, and over torch.compile.
DECODER_SPEEDUPS = {"autoencoder_kl_decoder": (3.5, 1.5), "wan_decoder": (2.2, 1.4), "ltx_decoder": (1, 1)}

COMPILERS = (COMPILE, COMPILE_CASTS)
H100_BYTES_PER_MS, SMALL_MODEL_BYTES, GENERATE_START_SPEEDUP = 3.05e9, 3e9, 5
WEIGHT_SHARES = {"qwen3_0.6b": 0.38, "llama_1b": 0.65, "llama_8b": 0.85}
GENERATE_SPEEDUPS = {True: (2.5, 10), False: (1.8, 1)}  # For a batch of one or more: over torch.compile, and eager.

MEANINGS = {
    "weights": "generate() for one sequence is too far from the speed of reading the weights",
    "generate": "generate() isn't far enough ahead of eager PyTorch, or of the static cache with torch.compile",
    "copy": f"under {COPY_SHARE:.0%} of copy speed ({AWKWARD_COPY_SHARE:.0%} at odd or very wide rows, "
    f"{BACKWARD_COPY_SHARE:.0%} with a backward, a vocabulary, an image or GELU + FP8, "
    f"{SWEEP_COPY_SHARE:.0%} in the sweep)",
    "peer": f"a peer is over {LARGE_PEER_LEAD - 1:.0%} faster ({PEER_LEAD - 1:.0%} with a backward; "
    f"{PEER_LEAD - 1:.0%} and {SMALL_LEAD_US} µs if not large)",
    "compile": f"torch.compile is over {COMPILE_LEAD - 1:.0%} and {SMALL_LEAD_US} µs faster",
    "chain": f"a small chain of {LONG_CHAIN} or more operations is not {LONG_CHAIN_SPEEDUP}x as fast as torch.compile",
    "matmul": "behind a matrix product, a peer or torch.compile is ahead",
    "host": f"slower than {YARDSTICK} plus {HOST_US_PER_OPERAND} µs per further operand "
    f"and {HOST_US_PER_RESULT} µs per further result",
    "rows": f"a new row count adds {NEW_ROWS_US} µs or more",
    "cold": f"the first call takes {COLD_CALL_S} s or more per chain (a backward is a second chain)",
    "cached": f"the first call from the disk cache takes {CACHED_CALL_S} s or more per chain",
    "outside": f"outside matrix products and attention, a model is not {LANGUAGE_SPEEDUP}x as fast as with Liger and "
    f"torch.compile ({DIFFUSION_SPEEDUP}x for diffusion)",
    "decode": f"a decode step is not {DECODE_SPEEDUP}x as fast as eager and Liger, or is slower than torch.compile",
    "decoder": "a VAE's decoder isn't far enough ahead of eager PyTorch, or of torch.compile",
    "loss": f"a head with its loss takes over {LOSS_OVER_PRODUCTS}x the time of its products, "
    f"or {PEER_LEAD}x that of torch.compile, or over {LOSS_GIGABYTES} GB at a width of 1,024",
    "fp8": f"an FP8 model's step is not {FP8_SPEEDUP}x as fast as with torch.compile",
    "training": f"a training step is not {TRAINING_SPEEDUP}x as fast as with Liger, in {TRAINING_MEMORY}x its memory",
    "start": f"a model's first call is not {START_SPEEDUP}x as fast as torch.compile's "
    f"({GENERATE_START_SPEEDUP}x for generate(), decoders and FP8)",
    "stalls": f"a patched model's requests stall for over {TOTAL_STALL_S} s in all",
    "late": f"a request after the first {EARLY_REQUESTS} captures, compiles or records",
    "prewarm": "a request after prewarm captures, compiles or records",
}


def duels(row: Row, times: dict[str, float], rivals: Container[str]) -> list[tuple[str, float, float]]:
    """(rival, its time, our time in the same form, in place or not), with the rival that we lead least first."""
    times = row.valid(times)
    forms = {name: OURS_IN_PLACE if name in row.in_place else OURS for name in times if name in rivals}
    found = [(name, times[name], times[form]) for name, form in forms.items() if form in times]
    return sorted(found, key=lambda duel: duel[1] - duel[2])


def lead(row: Row, rivals: Container[str]) -> float | None:
    """The GPU time of the rival that we lead least, over ours."""
    return next((theirs / ours for _, theirs, ours in duels(row, row.gpu_us, rivals)), None)


def copy_share(row: Row) -> float | None:
    return lead(row, [COPY])


def host_allowance(row: Row) -> float | None:
    if YARDSTICK not in row.host_us:
        return None
    further = HOST_US_PER_OPERAND * max(row.operands - 2, 0) + HOST_US_PER_RESULT * max(row.results - 1, 0)
    return row.host_us[YARDSTICK] + further


def misses(row: Row) -> list[str]:
    """The keys of MEANINGS that apply. What wasn't measured isn't missed."""

    def trails(times: dict[str, float], rivals: Container[str], factor: float, slack: float = 0) -> bool:
        return any(ours > max(theirs * factor, theirs + slack) for _, theirs, ours in duels(row, times, rivals))

    is_large, is_small = row.kind == "large", row.kind == "small"
    is_demanding = row.name.startswith(("losses/", "images/", "chains/gelu_fp8"))
    is_awkward = row.width % 8 != 0 or row.width > WIDEST_ORDINARY_ROW
    tuned_share = (
        BACKWARD_COPY_SHARE if row.backward or is_demanding else AWKWARD_COPY_SHARE if is_awkward else COPY_SHARE
    )
    least_share = SWEEP_COPY_SHARE if row.is_swept else tuned_share
    peer_lead = LARGE_PEER_LEAD if is_large and not row.backward else PEER_LEAD
    share, allowance = copy_share(row), host_allowance(row)
    chains = 2 if row.backward else 1
    missed = {
        "copy": is_large and share is not None and share < least_share,
        "peer": trails(row.gpu_us, LIBRARIES, peer_lead, SMALL_LEAD_US),
        "compile": trails(row.gpu_us, COMPILERS, COMPILE_LEAD, SMALL_LEAD_US),
        "chain": is_small
        and row.operations >= LONG_CHAIN
        and any(theirs < ours * LONG_CHAIN_SPEEDUP for _, theirs, ours in duels(row, row.gpu_us, COMPILERS)),
        "matmul": trails(row.behind_matmul_us, [*LIBRARIES, *COMPILERS], 1, RESOLUTION_US),
        "host": allowance is not None and row.host_us.get(OURS, 0) > allowance,
        "rows": (row.new_rows_us or 0) >= NEW_ROWS_US,
        "cold": (row.cold_call_s or 0) >= COLD_CALL_S * chains,
        "cached": (row.cached_call_s or 0) >= CACHED_CALL_S * chains,
    }
    return [name for name in missed if missed[name]]


def margin(row: Row) -> float:
    """How far a case is from the nearer of the sweep's two limits: under 1 is beyond it."""
    share = copy_share(row) if row.kind == "large" else None
    return min((share or math.inf) / SWEEP_COPY_SHARE, (lead(row, COMPILERS) or math.inf) * COMPILE_LEAD)


def judge_sweep(rows: Sequence[Row]) -> list[tuple[str, bool]]:
    """Each part of the sweep's target that was measured: the figure in words, and whether it is met."""
    verdicts = []
    if shares := [share for row in rows if row.kind == "large" and (share := copy_share(row))]:
        median, slow = statistics.median(shares), sum("copy" in misses(row) for row in rows)
        verdicts += [
            (f"the median large case runs at {median:.1%} of copy speed, for {COPY_SHARE:.0%}", median >= COPY_SHARE),
            (f"{slow} of {len(shares)} large cases run under {SWEEP_COPY_SHARE:.0%} of copy speed", not slow),
        ]
    if compared := [row for row in rows if lead(row, COMPILERS)]:
        behind = sum("compile" in misses(row) for row in compared)
        verdicts.append((f"in {behind} of {len(compared)} cases, {MEANINGS['compile']}", not behind))
    return verdicts


def speedup(row: ModelRow, measure: str, *rivals: str) -> float | None:
    """The best rival's figure over ours."""
    values = row.valid(measure)
    return min((values[name] / values[OURS] for name in rivals if name in values and values.get(OURS)), default=None)


def weight_share(row: ModelRow) -> float | None:
    """The time that reading the weights takes, as a share of ours for `generate()`."""
    ms = row.valid("wall_ms").get(OURS)
    return row.tokens * row.weight_bytes / H100_BYTES_PER_MS / ms if ms else None


def extra_gigabytes(row: ModelRow) -> dict[str, float]:
    """For a loss, each contender's peak memory beyond the inputs."""
    return {name: peak / 1e3 - row.weight_bytes / 1e9 for name, peak in row.valid("peak_mb").items()}


def request_misses(row: ModelRow, index: int) -> list[str]:
    def stalls(contender: str) -> bool:
        if contender not in row.valid("stall_s"):
            return False
        requests = row.figures[contender].requests[index : index + 1]  # An interrupted run lacks the last ones.
        return any(each.captured or each.compiled or each.recorded for each in requests)

    return ["late"] * (index >= EARLY_REQUESTS and stalls(OURS)) + ["prewarm"] * stalls(OURS_PREWARMED)


def model_misses(row: ModelRow) -> list[str]:
    def is_under(least: float, measure: str, *rivals: str) -> bool:
        return (speedup(row, measure, *rivals) or least) < least

    if row.kind == STALLS:
        count = max((len(figures.requests) for figures in row.figures.values()), default=0)
        names = {name for index in range(count) for name in request_misses(row, index)}
        return ["stalls"] * (row.valid("stall_s").get(OURS, 0) > TOTAL_STALL_S) + sorted(names)
    if row.kind == GENERATE:
        _, model, size = row.name.split("/")
        batch, prompt, _ = map(int, size.split("x"))
        is_small, is_first = (
            row.weight_bytes < SMALL_MODEL_BYTES and prompt <= row.tokens,
            batch == 1 and prompt <= row.tokens,
        )
        over_compile, over_eager = GENERATE_SPEEDUPS[batch == 1] if is_small else (1, 1)
        missed = {
            "weights": is_first and (weight_share(row) or 1) < WEIGHT_SHARES.get(model, 0),
            "generate": is_under(over_compile, "wall_ms", COMPILE) or is_under(over_eager, "wall_ms", EAGER),
            "start": is_under(GENERATE_START_SPEEDUP, "first_call_s", COMPILE),
        }
        return [name for name in missed if missed[name]]
    if row.kind == DECODER:
        leads = zip(DECODER_SPEEDUPS[row.name.split("/")[1]], (EAGER, COMPILE))
        is_slow = any(is_under(least, "wall_ms", rival) for least, rival in leads)
        return ["decoder"] * is_slow + ["start"] * is_under(GENERATE_START_SPEEDUP, "first_call_s", COMPILE)
    if row.kind == LOSS:
        is_large = "_1024x" in row.name and extra_gigabytes(row).get(OURS, 0) > LOSS_GIGABYTES
        is_slow = is_under(1 / LOSS_OVER_PRODUCTS, "wall_ms", PRODUCTS) or is_under(1 / PEER_LEAD, "wall_ms", COMPILE)
        return ["loss"] * (is_large or is_slow)
    least, is_fp8 = DIFFUSION_SPEEDUP if row.kind == DIFFUSION else LANGUAGE_SPEEDUP, "/fp8_" in row.name
    missed = {
        "outside": row.kind != DECODE and is_under(least, "outside_ms", LIGER, COMPILE),
        "decode": row.kind == DECODE
        and (is_under(DECODE_SPEEDUP, "wall_ms", EAGER, LIGER) or is_under(1, "wall_ms", COMPILE)),
        "training": row.kind == TRAINING
        and (is_under(TRAINING_SPEEDUP, "wall_ms", LIGER) or is_under(1 / TRAINING_MEMORY, "peak_mb", LIGER)),
        "fp8": is_fp8 and is_under(FP8_SPEEDUP, "wall_ms", COMPILE),
        "start": is_under(GENERATE_START_SPEEDUP if is_fp8 else START_SPEEDUP, "first_call_s", COMPILE),
    }
    return [name for name in missed if missed[name]]
