"""What a kernel needs to know of the GPU."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    backend: str
    arch: int | str
    warp_size: int = 32

    @staticmethod
    def named(name: str) -> Target:
        """From a name such as ``sm_90`` or ``gfx942``."""
        if name.startswith("sm_") and name[3:].isdigit():
            return Target("cuda", int(name[3:]))
        if name.startswith("gfx"):
            return Target("hip", name, 64 if name.startswith("gfx9") else 32)
        raise ValueError(f"the target must be named like sm_90 or gfx942, but is {name!r}")

    @property
    def is_hopper_or_later(self) -> bool:
        """These round fp32 straight to fp8, and can start a kernel while the one before it drains."""
        return isinstance(self.arch, int) and self.arch >= 90
