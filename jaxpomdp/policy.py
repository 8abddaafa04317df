"""A policy with its names, to keep, load and call."""

import dataclasses
import json
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Key

from jaxpomdp.checks.arguments import checked_policy, suggestion
from jaxpomdp.storage import archive
from jaxpomdp.storage.files import PathLike, atomic_write


@dataclasses.dataclass(frozen=True, eq=False)
class Policy:
    """π(a | m). It converts to an array, so the functions of `jaxpomdp.exact` take it, on any model of its shape."""

    table: Float[np.ndarray, "messages actions"]
    messages: tuple[str, ...]
    actions: tuple[str, ...]

    def __post_init__(self) -> None:
        if checked_policy(self.table, len(self.messages), len(self.actions)).ndim != 2:
            raise ValueError(f"A Policy holds one table, not an array of shape {np.shape(self.table)}.")
        object.__setattr__(self, "table", np.array(self.table, np.float64))

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.table, dtype)

    def probabilities(self, message: ArrayLike | str) -> Array:
        """The row of a message, given by name or index. A traced index out of range gives NaN."""
        if isinstance(message, str):
            if message not in self.messages:
                raise ValueError(f"There is no message {message!r}. {suggestion(message, self.messages)}")
            message = self.messages.index(message)
        index = jnp.asarray(message)
        if not isinstance(index, jax.core.Tracer) and ((index < 0) | (index >= len(self.messages))).any():
            raise ValueError(f"Messages count from 0 to {len(self.messages) - 1}, so {message} is out of range.")
        return jnp.asarray(self.table).at[index].get(mode="fill", wrap_negative_indices=False)

    def __call__(self, key: Key[Array, ""], message: ArrayLike | str) -> Array:
        """Draw an action's index for each message. It works under `jit` and `vmap`."""
        return jax.random.categorical(key, jnp.log(self.probabilities(message)))

    def save(self, path: PathLike) -> None:
        """Write the policy as JSON."""
        fields = {"messages": self.messages, "actions": self.actions, "policy": self.table.tolist()}
        with atomic_write(path) as file:
            file.write(json.dumps(archive.stamp("policy") | fields, indent=1).encode())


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
