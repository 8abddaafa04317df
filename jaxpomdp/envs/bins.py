"""Turning a vector of numbers into a message."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpomdp.numerics.indexing import NO_INDEX


class Bins:
    """A function from an observation to a message, for `from_gymnax`, `from_gymnasium` or an environment of your own.

    `edges` gives, for each entry of the flattened observation that is to be seen, the values at which a new bin
    starts. `Bins({2: [0], 3: [0]})` shows the signs of entries 2 and 3. The last entry's bin changes fastest.
    """

    def __init__(self, edges: Mapping[int, Sequence[float]]) -> None:
        self.edges = {entry: np.asarray(own, float) for entry, own in edges.items()}
        if not self.edges or not all(
            own.ndim == 1 and (np.diff(own, prepend=-np.inf) > 0).all() for own in self.edges.values()
        ):
            raise ValueError("Bins needs, for at least one entry, a list of edges in rising order.")
        self.num_messages = math.prod(len(own) + 1 for own in self.edges.values())

    def __call__(self, observation: Any) -> Any:
        """A NaN in an entry that is seen gives a message out of range."""
        xp = jnp if isinstance(observation, jax.Array) else np
        values, message, valid = xp.ravel(xp.asarray(observation)), 0, True
        for entry, edges in self.edges.items():
            if not -len(values) <= entry < len(values):
                raise ValueError(f"The observation has {len(values)} entries, so there is no entry {entry}.")
            message = message * (len(edges) + 1) + sum(
                (values[entry] >= edge).astype("int32") for edge in edges.tolist()
            )
            valid &= values[entry] == values[entry]
        return xp.where(valid, message, NO_INDEX)
