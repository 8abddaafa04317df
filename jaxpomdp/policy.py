"""A policy with its names, to keep, load and call."""

import dataclasses
import json
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Key

from jaxpomdp.checks.arguments import checked_policy, suggestion
from jaxpomdp.numerics.indexing import NO_INDEX, in_range
from jaxpomdp.storage import archive
from jaxpomdp.storage.files import PathLike, atomic_write


class Memory(NamedTuple):
    """Message m * size + k shows m beside memory state k. Action a * size + k takes a and writes k."""

    size: int
    messages: tuple[str, ...]  # The names of m,
    actions: tuple[str, ...]  # and of a.


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, eq=False)
class Policy:
    """π(a | m). It converts to an array, and is a pytree whose leaf is the table."""

    table: Float[np.ndarray, "*policies messages actions"]
    messages: tuple[str, ...]
    actions: tuple[str, ...]

    def __post_init__(self) -> None:
        shape = (len(self.messages), len(self.actions))
        if not isinstance(self.table, jax.core.Tracer):
            checked_policy(self.table, *shape)
            object.__setattr__(self, "table", np.array(self.table, np.float64))
        elif self.table.shape[-2:] != shape:
            raise ValueError(f"The policy has shape {self.table.shape}, but its names need {shape}.")
        object.__setattr__(self, "messages", tuple(self.messages))
        object.__setattr__(self, "actions", tuple(self.actions))

    def tree_flatten(self) -> tuple[tuple, tuple]:
        return (self.table,), (self.messages, self.actions)

    @classmethod
    def tree_unflatten(cls, names: tuple, leaves: tuple) -> "Policy":
        """Without the checks: JAX puts all kinds of things in a leaf's place, and a gradient is no distribution."""
        policy = object.__new__(cls)
        vars(policy).update(table=leaves[0], messages=names[0], actions=names[1])
        return policy

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.table, dtype)

    def probabilities(self, message: ArrayLike | str) -> Array:
        """The row of a message, given by name or index. A traced index out of range gives NaN."""
        if isinstance(message, str):
            if message not in self.messages:
                raise ValueError(f"There is no message {message!r}. {suggestion(message, self.messages)}")
            message = self.messages.index(message)
        traced = isinstance(message, jax.core.Tracer)
        index, valid = in_range(message if traced else np.asarray(message), len(self.messages))
        if not traced and not valid.all():
            raise ValueError(f"Messages count from 0 to {len(self.messages) - 1}, so {message} is out of range.")
        return jnp.where(valid[..., None], jnp.asarray(self.table)[..., index, :], jnp.nan)

    def __call__(self, key: Key[Array, ""], message: ArrayLike | str) -> Array:
        """Draw an action's index for each message. Under `jit` or `vmap`, a message out of range gives -2³¹."""
        rows = self.probabilities(message)
        return jnp.where(jnp.isnan(rows[..., 0]), NO_INDEX, jax.random.categorical(key, jnp.log(rows)))

    def save(self, path: PathLike) -> None:
        """Write the policy as JSON."""
        if np.ndim(self.table) != 2:
            raise ValueError(f"A policy file holds one table, not an array of shape {np.shape(self.table)}.")
        fields = {"messages": self.messages, "actions": self.actions, "policy": np.asarray(self.table).tolist()}
        with atomic_write(path) as file:
            file.write(json.dumps(archive.stamp("policy") | fields, indent=1).encode())


def matched(policy: Any, messages: Sequence[str], actions: Sequence[str]) -> Any:
    """A `Policy`'s table with its rows and columns in the order of these names. Anything else is left as it is."""
    if not isinstance(policy, Policy):
        return policy
    rows, columns = order("messages", policy.messages, messages), order("actions", policy.actions, actions)
    return policy.table[..., rows, :][..., columns]


def order(what: str, stored: Sequence[str], wanted: Sequence[str]) -> np.ndarray:
    """Where each wanted name stands among a policy's. Names go by position only if none is like any other."""
    position = {name: index for index, name in enumerate(stored)}
    if len(position) < len(stored):
        raise ValueError(f"The policy has the same name for two of its {what}.")
    if position.keys() == set(wanted):
        return np.array([position[name] for name in wanted])
    if {name.casefold() for name in stored}.isdisjoint(name.casefold() for name in wanted):
        return np.arange(len(stored))
    faults = [
        f"the {owner} has {', '.join(map(repr, only[:3]))}{', ...' * (len(only) > 3)}, which the {other} lacks"
        for owner, other, own, others in (
            ("policy", "model", stored, set(wanted)),
            ("model", "policy", wanted, position),
        )
        if (only := [name for name in own if name not in others])
    ]
    raise ValueError(f"The {what} match only in part: {'; '.join(faults)}. Make the names agree.")


def read_policy_file(path: PathLike) -> dict[str, Any]:
    """A JSON object whose "policy" is a list of lists, not yet checked any further."""
    name = os.fspath(path)
    with open(path, "rb") as file:
        try:
            stored = json.load(file)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{name} is not valid JSON ({error}). Write rows, as in [[0.4, 0.6], [1, 0]].") from None
    stored = stored if isinstance(stored, dict) else {"policy": stored}
    if "format" in stored:
        with archive.damage_reported(path):
            stored, _ = archive.current(path, "policy", stored, {})
    rows = stored.get("policy")
    if not (isinstance(rows, list) and rows and all(isinstance(row, list) for row in rows)):
        raise ValueError(f"{name} holds no policy. It needs one row per message, as in [[0.4, 0.6], [1, 0]].")
    return stored


def load_policy(path: PathLike) -> Policy:
    """Read what `Policy.save` wrote, the output of `solve --json`, or a bare JSON list of rows."""
    stored = read_policy_file(path)
    rows = stored["policy"]
    try:
        messages, actions = stored.get("messages", range(len(rows))), stored.get("actions", range(len(rows[0])))
        return Policy(rows, tuple(map(str, messages)), tuple(map(str, actions)))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{os.fspath(path)}: {error}") from None
