"""How learners are laid out on cores and devices."""

import math
import os
from typing import NamedTuple

import jax

# Every CPU tile has the same width, padded if need be. So one compiled program serves any number of learners, and a
# seed's bits cannot depend on how many others there are. docs/speed.md has the reason for 128.
TILE = 128
NARROW_TILE, WIDE_TABLE = 16, 2**13


class Layout(NamedTuple):
    devices: tuple[jax.Device, ...]
    tile: int | None  # Learners per device and call. None is all of a cohort at once, which a GPU wants.
    threads: int
    unroll: int  # Steps per turn of the sampling loop.

    def width(self, learners: int) -> int:
        """Learners per call."""
        return len(self.devices) * (self.tile or math.ceil(learners / len(self.devices)))


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def choose_layout(name: str | None, entries: int, *, on_host: bool) -> Layout:
    """The layout "tiles" or "wide" on this process's devices; by default the one that suits them."""
    if name not in (None, "tiles", "wide"):
        raise ValueError(f"The layout must be 'tiles' or 'wide', not {name!r}.")
    devices = tuple(jax.local_devices())
    if on_host:
        return Layout(devices[:1], None, 1, 1)
    if name == "wide" or (name is None and devices[0].platform != "cpu"):
        return Layout(devices, None, 1, 10)
    return Layout(devices, TILE if entries < WIDE_TABLE else NARROW_TILE, math.ceil(cores() / len(devices)), 1)
