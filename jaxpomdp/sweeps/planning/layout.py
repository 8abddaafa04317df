"""How learners are laid out on cores and devices."""

import importlib.metadata
import importlib.util
import math
from typing import NamedTuple

import jax

from jaxpomdp._fast import fused, networks
from jaxpomdp._fast.tiles import tile_width
from jaxpomdp.checks.arguments import suggestion
from jaxpomdp.envs.base import Prepared
from jaxpomdp.envs.tabular import TabularEnvironment
from jaxpomdp.learners.own import Ready
from jaxpomdp.sweeps.planning.machine import cores

NARROW = 32  # Lanes.
NAMES = ("tiles", "wide", "fused")


class Layout(NamedTuple):
    name: str
    devices: tuple[jax.Device, ...]
    tile: int | None  # Learners per device and call. None is as many as fit, which a GPU wants.
    threads: int
    target: str  # For `xla.tracing_for`.
    is_small: bool = False  # A few learners of a table on a model, for which compiling takes longer than training.


def choose_layout(
    name: str | None, environment: Prepared, learner: Ready, learners: int, *, trains_here: bool = True
) -> Layout:
    """The layout of this name on this process's devices; by default the one that suits them."""
    if name not in (None, *NAMES):
        raise ValueError(f"There is no layout {name!r}. {suggestion(str(name), NAMES)}")
    devices = tuple(jax.local_devices())
    if name == "fused" and not fused.applies(environment, learner):
        raise ValueError("The layout 'fused' is for the default learner on a model. 'wide' serves all others.")
    if name == "fused" and trains_here and devices[0].platform == "cpu" and _wants_cuda():
        raise ValueError(
            "The layout 'fused' is for a GPU, and CUDA did not start. It needs an NVIDIA driver of version 580 or "
            "later. To train on the CPU, leave the layout out."
        )
    if environment.on_host:
        return Layout("plain", tuple(jax.local_devices(backend="cpu")[:1]), None, 1, "plain")
    if name is None and devices[0].platform != "cpu":
        name = "fused" if fused.applies(environment, learner) and _has_cuda_core() else "wide"
    if name not in (None, "tiles"):
        return Layout(name, devices, None, 1, name)
    # Threads fill the cores. A program that is sharded among CPU devices would be no faster, and would round otherwise.
    devices = devices[:1] if devices[0].platform == "cpu" else devices
    # The last tile is padded, so one compiled program serves all.
    width, threads = tile_width(environment, learner, learners), math.ceil(cores() / len(devices))
    target = networks.target(environment, learner) if devices[0].platform == "cpu" else "plain"
    is_narrow = max(width, learners // 2) * learner.outline.copies <= NARROW
    is_small = target == "tiles" and is_narrow and isinstance(environment.core, TabularEnvironment)
    return Layout("tiles", devices, width, threads, target, is_small)


def _has_cuda_core() -> bool:
    """Whether the kernel can be compiled. The `cuda` extra brings that, and JAX's own extra does not."""
    return all(map(importlib.util.find_spec, ("cuda", "cuda.core")))


def _wants_cuda() -> bool:
    """Whether JAX's CUDA plugin is installed, and JAX was not told to keep to the CPU."""
    plugins = importlib.metadata.entry_points(group="jax_plugins").names
    return any("cuda" in name for name in plugins) and jax.config.values["jax_platforms"] != "cpu"


def has_accelerator(layout: Layout) -> bool:
    """Whether training leaves the host's cores free."""
    return layout.devices[0].platform != "cpu"
