"""What a kernel needs to know of the GPU."""

from __future__ import annotations

from dataclasses import dataclass

from .schedule.tuning import H100, TUNINGS, Tuning, by_count

REGISTERS = 65536  # In one SM of an NVIDIA GPU.


@dataclass(frozen=True)
class Target:
    backend: str
    arch: int | str
    warp_size: int = 32
    shared_bytes: int = 64 * 1024  # The shared memory that one program may have.
    cluster: int = 1  # The most programs in a cluster. Every whole GPU that has clusters can run 8.

    @staticmethod
    def named(name: str) -> Target:
        """From a name such as ``sm_90`` or ``gfx942``."""
        if name.startswith("sm_") and name[3:].isdigit():
            arch = int(name[3:])
            return Target("cuda", arch, 32, (227 if arch in (90, 100) else 99) * 1024, 8 if arch >= 90 else 1)
        if name.startswith("gfx"):
            return Target("hip", name, 64 if name.startswith("gfx9") else 32)
        raise ValueError(f"the target must be named like sm_90 or gfx942, but is {name!r}")

    @property
    def tuning(self) -> Tuning:
        return TUNINGS.get(self.arch, H100)

    def longest_row(self, *, sums_rows: bool) -> int:
        """The most columns that a kernel with two inputs keeps in registers. It loops over a longer row."""
        limits = self.tuning.across_rows if sums_rows else self.tuning.plain
        return max(limits.most_cluster_part * self.cluster, by_count(limits.resident_widths, 2))

    @property
    def is_hopper_or_later(self) -> bool:
        """These round fp32 straight to fp8, and can start a kernel while the one before it drains."""
        return isinstance(self.arch, int) and self.arch >= 90


def share_of_registers(threads: int, programs: int) -> int:
    """The most that a thread can have if this many programs are to fit on an SM. They come in eights."""
    return min(REGISTERS // (max(programs, 1) * threads) // 8 * 8, 255)
