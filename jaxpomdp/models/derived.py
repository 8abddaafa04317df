"""What wrappers share: a model whose states, actions and messages each stand for one of another model's."""

import dataclasses
import functools
from typing import Any

import numpy as np
from jaxtyping import Float
from scipy import sparse

from jaxpomdp.models.model import Indices, Model, Reward


def derive(model: Model, *, state_of: Indices, action_of: Indices, message_of: Indices, **changes: Any) -> Model:
    """Apply `changes`, and carry over rewards and episode marks through the maps from new indices to old."""
    maps = (action_of, state_of, state_of, message_of)
    inherited = {
        "reward": Reward(functools.partial(_mapped, model.reward, maps), model.reward.depends_on),
        "terminal_override": model.terminal[state_of],
        "ends": None if model.ends is None else model.ends[state_of],
        "cuts": None if model.cuts is None else model.cuts[state_of],
        "memory_size": 1,
    }
    for key, table in changes.items():
        if sparse.issparse(table):
            changes[key] = sparse.csr_array(table)
            changes[key].sum_duplicates()
            changes[key].eliminate_zeros()
    return dataclasses.replace(model, **(inherited | changes))


def lettered(names: tuple[str, ...], letter: str) -> list[str]:
    """Names fit to open a longer name, which a bare index is not."""
    return [letter + name if name.isdigit() else name for name in names]


def _mapped(reward: Reward, maps: tuple[Indices, ...], *indices: Indices) -> Float[np.ndarray, " cells"]:
    return reward.at(*(old[new] for old, new in zip(maps, indices, strict=True)))
