"""The thresholds by which sections are tiled, for each kind of GPU. Percentages are shares of an H100's copy speed.

Widths count a row's elements, and registers those of all of a program's threads, unless a comment says otherwise.
A tile's *fullness* is the share of it that isn't padding. A thread *waits* when it needs the result of another.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class Thresholds:
    # The size of a program.
    threads: int = 128
    most_threads: int = 512
    program_bytes: int = 10_000  # Under 4 KB, programs can't start fast enough; over 12, small batches wait.
    thread_elements: int = 32  # Threads are doubled at this many each.
    waiting_thread_elements: int = 36  # The same where rows are unaligned, or short and reduced more than loaded.
    short_width: int = 4096
    wide_width: int = 8192  # Past it, threads take more elements, so that more programs fit and hide their waits.
    wide_thread_elements: int = 48
    # Where a wide row is quantised, and the threads' passes over it are less full than this, half as many threads take
    # it: 90% against 75% for GELU + FP8 at width 8960.
    least_pass_fullness: float = 0.9
    most_thread_elements: int = 72  # The most that this rule, or a sum's doubled rows, may give a thread.
    busy_programs: int = 6  # On an SM, for a lone row with much arithmetic: 100% against 95% with five.
    narrow_width: int = 512  # Up to it, rows that are reduced are cheap to hold.
    sparse_fullness: float = 0.7  # With less of a tile in use, half as many threads reach 97% against 88%.
    registers: int = 40_000  # That a program can hold during a reduction, without a spill.

    # Dividing an axis among programs. 28 heads in one program reach 99%; as 16 and 12, 96%.
    most_heads: int = 64
    heads_excess: float = 1.5  # Times `program_bytes`, to keep them together.
    least_fullness: float = 8 / 9  # NVFP4 at width 8768 reaches 47% in two blocks, and 79% in nine.
    repeated_fold: int = 256  # Each program of a row may fold this many values again for itself.

    # Narrow rows that share a program.
    divided_rows: int = 4  # For each thread, if a row's place takes a division. With 64, compiling takes minutes.
    flat_elements: int = 8  # The same where a row is one element, as in a flat row: 89% against 56% with 4.
    quarter_excess: float = 1.25  # Times `program_bytes`, to wrap a row in quarters: 97% against 84% at width 96.
    least_run: int = 32  # Of neighbours that a row's threads take together. Shorter runs are slow to load.
    summing_thread_bytes: int = 192  # More rows hide the waits of a wide sum across rows: 87% against 84%.
    summing_fullness: float = 0.8  # A tile with more padding than this gets no more rows: 87% against 74%.
    summing_thread_elements: int = 16

    # Clusters: 98% against 80% for add + RMSNorm of width 19,446. Tuples are read `by_count` of the inputs.
    widest_unclustered: tuple[int, ...] = (12_288, 8192)  # Up to this width, one program is as fast.
    cluster_part: int = 4096  # What a program takes, with room for several on an SM.
    most_cluster_part: int = 16_384
    cluster_thread_registers: int = 128  # In a sum across rows: 83% against 59% with 160.

    # Loops. Two bf16 rows of 18,944 reach 100% in registers, and 50% looped.
    resident_widths: tuple[int, ...] = (32_768, 28_672, 16_384, 16_384, 8192)
    loop_steps: tuple[int, ...] = (32_768, 16_384, 8192, 4096)
    loop_threads: int = 1024  # It fills its SM, so that few enough rows are in flight to stay in the L2 cache.
    tolerated_spill: float = 1.0  # Times `registers`, where there is no cluster to turn to.
    part_width: int = 4096  # Of the parts of a row that an earlier kernel reduces.
    widest_only_reduced: int = 32_768  # Past it, a row that nothing reads again goes in parts: 103% against 82%.

    # Tensors that lie along the rows.
    transposed_rows: tuple[int, int] = (256, 64)  # In a tile: if all tensors lie so, and if some lie along the columns.
    transposed_tile: int = 4096  # Elements.
    transposed_thread_elements: int = 64  # Where columns are reduced: 76% against 65% with half as many.
    fewest_transposed_rows: tuple[int, ...] = (16, 8)  # `by_count` of 1,024 columns. Sixteen fill a sector of 32 bytes.
    widest_transposed: int = 2048  # A wider row is looped over, unless it is changed in place.
    widest_unturned: int = 1024  # Past it, a first launch turns a residual's sum: 59% against 43% for LayerNorm.
    looped_transposed_rows: int = 32
    transposed_step: int = 256

    # Adding up partial sums: elements in a tile, and the fewest and the most partial sums in it.
    column_tile: tuple[int, int, int] = (2**20, 8, 256)
    sample_tile: tuple[int, int, int] = (2**17, 8, 64)  # Where there is a sum for each sample.
    nested_sums: int = 1024  # The most terms in a tile, where sums are of sums. With 64³, compiling takes minutes.
    column_vectors: int = 5  # Of fp32 for each thread. With more, ptxas has some loads wait for others.

    # Thin products. One row reads its weights at 95% of memory's speed from 32 MB on, and 16 rows at 85%.
    thin_rows: int = 16  # With more, a product goes to cuBLAS.
    # For one row, the threads and the columns of a step: up to `short_product` columns, and past it.
    one_row_steps: tuple[tuple[int, int], ...] = ((128, 2048), (256, 4096))
    short_product: int = 2048
    one_row_tile: tuple[int, int] = (
        2,
        2048,
    )  # The fewest rows, and elements, of all its weights. Twice that is slower.
    # For several rows, the columns of a step and the stages: for one weight of under `tall_product` outputs, and else.
    several_rows_steps: tuple[tuple[int, int], ...] = ((512, 4), (256, 3))
    tall_product: int = 8192  # From this many outputs on, a program takes twice as many.
    several_rows_threads: int = 64
    transposed_outputs: int = 32  # Where a weight's outputs, and not its columns, are neighbours in memory.

    # Attention for one token.
    attention_programs: int = 256  # The keys are split until there are about this many.
    most_splits: int = 16
    unsplit_length: int = 1024  # Up to it, half as many programs are faster than a launch to join their splits.
    attention_block: int = 64  # Keys in a step.
    attention_step_bytes: int = 32 * 1024

    # Issuing loads.
    late_tables_from: int = 24_000  # Registers for loads. With more, an SM could hold only one program.
    most_fenced: int = 11_000  # The fence saves a small batch 0.2 µs, but with more it costs a large one 3%.
    paired_registers: int = 17_000  # Two programs share an SM: 90% against 79% for an fp32 LayerNorm of 131,072.
    spare_registers: int = 40  # For each thread, beside its row.
    pipeline_share: float = 0.75  # Of shared memory.
    deep_pipeline_bytes: int = 24 * 1024  # Steps up to this size get four stages, and others three.
    narrow_stages: int = 2  # With half the threads: 90% against 76% for LayerNorm's backward at width 256.

    # Prefetching into the L2 cache gains up to 25 points, where an SM holds few programs.
    prefetched_bytes: int = 4 * 2**20  # From 3 to 5 MB serve alike. More is evicted before its turn.
    prefetch_from: int = 5120
    prefetched_row_bytes: int = 2**17  # For each of up to two programs. Longer rows keep memory busy as it is.
    prefetched_rows: tuple[int, int] = (256, 64)  # The most, without clusters and with them.


class Tuning(NamedTuple):
    plain: Thresholds
    across_rows: Thresholds  # For a section that sums across rows, whose totals take registers too.


H100 = Tuning(
    Thresholds(),
    Thresholds(
        registers=32_768,
        widest_unclustered=(8192,),
        cluster_part=2048,
        most_cluster_part=8192,
        resident_widths=(32_768, 16_384, 16_384, 16_384, 8192),
        loop_steps=(8192,),
        transposed_tile=2048,
        transposed_thread_elements=32,
        looped_transposed_rows=16,
        widest_transposed=1024,
        tolerated_spill=1.75,  # A backward that spills a little beats a loop: 77% against 58% at width 8192.
    ),
)

# By architecture. Any other GPU takes the H100's.
TUNINGS: dict[int | str, Tuning] = {90: H100}


def by_count(table: tuple[int, ...], count: int) -> int:
    """The entry for 1, for 2, for up to 4 and so on. The last serves all larger counts."""
    return table[min(max(count - 1, 0).bit_length(), len(table) - 1)]
