"""A cohort's learners as they lie on the devices: in equal tiles, each of which one call takes."""

from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxpomdp._fast.tiles import in_tiles
from jaxpomdp.sweeps.planning import programs
from jaxpomdp.sweeps.planning.plan import Plan


class Tiles:
    """Learners `first` to `first + count`, `width` to a tile. The last tile is padded with copies of the last."""

    def __init__(self, plan: Plan, first: int, count: int, width: int, pool: Executor) -> None:
        self.plan, self.first, self.count, self.pool = plan, first, count, pool
        self.programs = programs.programs(plan.grid.kinds, plan.layout, plan.task.environment, width, plan.test_units)
        self.environment = self.place(plan.task.environment, shared=True)
        self._lanes = in_tiles(count, width)
        self.setups = [self.place(plan.grid.at(first + lanes)) for lanes in self._lanes]
        self.seeds = (first + np.arange(count)) % plan.grid.seeds
        self.members = (first + np.arange(count)) // (plan.grid.size // len(plan.task.offsets))  # Of a stack.

    def place(self, tree: Any, *, shared: bool = False) -> Any:
        """Put host arrays on the devices: a copy on each if `shared`, else split along the last axis."""
        devices = self.plan.layout.devices
        if len(devices) == 1:
            return jax.device_put(tree, devices[0])
        mesh = Mesh(devices, (programs.AXIS,))
        specs = jax.tree.map(lambda leaf: NamedSharding(mesh, PartitionSpec() if shared else programs.spec(leaf)), tree)
        return jax.device_put(tree, specs)

    def split(self, tree: Any) -> list:
        """Host arrays that end in the axis of the cohort's learners, as tiles."""
        return [self.place(jax.tree.map(lambda leaf: leaf[..., lanes], tree)) for lanes in self._lanes]  # noqa: B023

    def joined(self, tiles: list) -> Any:
        """The reverse of `split`."""
        return jax.tree.map(lambda *leaves: np.concatenate(leaves, axis=-1)[..., : self.count], *tiles)

    def by_learner(self, tiles: list) -> Any:
        """As `joined`, with the axis of learners first."""
        return jax.tree.map(lambda leaf: np.moveaxis(leaf, -1, 0), self.joined(tiles))

    def each(self, function: Callable, shared: Any, *per_tile: list) -> list:
        """function(shared, *arguments) for every tile's own arguments, on all cores."""
        return list(self.pool.map(lambda *arguments: jax.block_until_ready(function(shared, *arguments)), *per_tile))
