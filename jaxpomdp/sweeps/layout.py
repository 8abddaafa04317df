"""How learners are laid out on cores and devices."""

import importlib.metadata
import math
from typing import NamedTuple

import jax

from jaxpomdp.checks.arguments import suggestion
from jaxpomdp.protocols import BlockEnvironment, BlockLearner
from jaxpomdp.rollouts import fused
from jaxpomdp.rollouts.loop import tile_width
from jaxpomdp.sweeps.machine import cores

NAMES = ("tiles", "wide", "fused")


class Layout(NamedTuple):
    name: str
    devices: tuple[jax.Device, ...]
    tile: int | None  # Learners per device and call. None is as many as fit, which a GPU wants.
    threads: int


def choose_layout(name: str | None, environment: BlockEnvironment, learner: BlockLearner) -> Layout:
    """The layout of this name on this process's devices; by default the one that suits them."""
    if name not in (None, *NAMES):
        raise ValueError(f"There is no layout {name!r}. {suggestion(str(name), NAMES)}")
    devices = tuple(jax.local_devices())
    if name == "fused" and not fused.applies(environment, learner):
        raise ValueError("The layout 'fused' is for the default learner on a model. 'wide' serves all others.")
    if name == "fused" and devices[0].platform == "cpu" and _wants_cuda():
        raise ValueError(
            "The layout 'fused' is for a GPU, and CUDA did not start. It needs an NVIDIA driver of version 580 or "
            "later. To train on the CPU, leave the layout out."
        )
    if environment.on_host:
        return Layout("plain", devices[:1], None, 1)
    if name is None:
        name = "tiles" if devices[0].platform == "cpu" else "wide"
    if name != "tiles":
        return Layout(name, devices, None, 1)
    # The last tile is padded, so one compiled program serves any number of learners.
    return Layout(name, devices, tile_width(environment, learner), math.ceil(cores() / len(devices)))


def _wants_cuda() -> bool:
    """Whether JAX's CUDA plugin is installed, and JAX was not told to keep to the CPU."""
    plugins = importlib.metadata.entry_points(group="jax_plugins").names
    return any("cuda" in name for name in plugins) and jax.config.values["jax_platforms"] != "cpu"


def has_accelerator(layout: Layout) -> bool:
    """Whether training leaves the host's cores free."""
    return layout.devices[0].platform != "cpu"
