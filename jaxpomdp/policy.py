"""A policy with its names, to keep, load and step. JAX is imported only for one of its keys or tracers."""

import dataclasses
import functools
import json
import os
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from jaxpomdp.checks.arguments import checked_policy, suggestion, whole_number
from jaxpomdp.encoders import Encoder, restored
from jaxpomdp.storage import archive
from jaxpomdp.storage.files import PathLike, atomic_write


def lettered(names: Sequence[str], letter: str) -> list[str]:
    """Names fit to open a longer name, which a bare index is not."""
    return [letter + name if name.isdigit() else name for name in names]


def beside_memory(names: tuple[str, ...], letter: str, size: int) -> tuple[str, ...]:
    return names if size == 1 else tuple(f"{name}__m{k}" for name in lettered(names, letter) for k in range(size))


class Memory(NamedTuple):
    """Row m * size + k of a table shows m beside memory state k. Column a * size + k takes a and writes k."""

    size: int
    messages: tuple[str, ...]  # The names of m,
    actions: tuple[str, ...]  # and of a.

    @property
    def rows(self) -> tuple[str, ...]:
        return beside_memory(self.messages, "o", self.size)

    @property
    def columns(self) -> tuple[str, ...]:
        return beside_memory(self.actions, "a", self.size)


@dataclasses.dataclass(frozen=True, eq=False)
class Policy:
    """π(a | m), or with memory a controller. It converts to an array, and is a pytree whose leaf is the table.

    Args:
        table: [..., message, action]. Each row is a distribution.
        messages, actions: the names of its rows and columns.
        names: with memory, its size and the task's own messages and actions. `Policy.controller` sets all three.
        encoder: turns the observations of the environment that it was learned in into messages.
    """

    table: Float[np.ndarray, "*policies messages actions"]
    messages: tuple[str, ...]
    actions: tuple[str, ...]
    names: Memory = None  # type: ignore[assignment]
    encoder: Encoder | None = None

    def __post_init__(self) -> None:
        if "jax" in sys.modules:
            _register_with_jax()
        shape = (len(self.messages), len(self.actions))
        if not _is_traced(self.table):
            checked_policy(self.table, *shape)
            object.__setattr__(self, "table", np.array(self.table, np.float64))
        elif self.table.shape[-2:] != shape:
            raise ValueError(f"The policy has shape {self.table.shape}, but its names need {shape}.")
        object.__setattr__(self, "messages", tuple(self.messages))
        object.__setattr__(self, "actions", tuple(self.actions))
        object.__setattr__(self, "names", self.names or Memory(1, self.messages, self.actions))

    @staticmethod
    def controller(table: Any, names: Memory, encoder: Encoder | None = None) -> "Policy":
        """From a table with the rows and columns of `with_memory`."""
        return Policy(table, names.rows, names.columns, names, encoder)

    @property
    def memory(self) -> int:
        """The number of memory states, which is 1 without any."""
        return self.names.size

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.table, dtype)

    def probabilities(self, message: ArrayLike | str) -> Any:
        """A row of the table, given by name or index. A traced index out of range gives NaN."""
        if not _is_traced(message):
            return self.table[..., _index(message, self.messages), :]
        import jax.numpy as jnp

        from jaxpomdp.numerics.indexing import in_range

        index, valid = in_range(jnp.asarray(message), len(self.messages))
        return jnp.where(valid[..., None], jnp.asarray(self.table)[..., index, :], jnp.nan)

    def __call__(self, key: Any, message: ArrayLike | str) -> Any:
        """Draw a column of the table for each row, with a JAX key or a NumPy generator.

        Under `jit` or `vmap`, a row out of range gives -2³¹.
        """
        rows = self.probabilities(message)
        if isinstance(key, np.random.Generator):
            below = np.cumsum(rows, axis=-1)
            return (below > below[..., -1:] * key.random((*rows.shape[:-1], 1))).argmax(axis=-1)
        import jax
        import jax.numpy as jnp

        from jaxpomdp.numerics.indexing import NO_INDEX

        return jnp.where(jnp.isnan(rows[..., 0]), NO_INDEX, jax.random.categorical(key, jnp.log(rows)))

    def step(self, key: Any, message: Any, memory: Any = 0) -> tuple[Any, Any]:
        """Draw the index of one of the task's own actions, and the next memory state.

        Args:
            key: a JAX key or a NumPy generator.
            message: one of the task's own, by name or index.
            memory: 0 when an episode starts, and after that what the last step gave.
        """
        if not _is_traced(memory) and not np.isin(memory, range(self.memory)).all():
            raise ValueError(f"Memory states count from 0 to {self.memory - 1}, so {memory} is out of range.")
        message = message if _is_traced(message) else _index(message, self.names.messages)
        return divmod(self(key, message * self.memory + memory), self.memory)

    def reduced(self, used_rows: np.ndarray | None = None) -> "Policy":
        """The same controller with only the memory states that it reaches, by the `used_rows` if those are known."""
        size, messages, actions = self.names
        table = self.table.reshape(len(messages), size, len(actions), size)
        used = np.ones(table.shape[:2], bool) if used_rows is None else used_rows.reshape(table.shape[:2])
        writes, kept = (table * used[..., None, None]).sum(axis=(0, 2)) > 0, np.arange(size) == 0
        for _ in range(size):
            kept |= writes[kept].any(axis=0)
        if kept.all():
            return self
        smaller = table[:, kept][..., kept]
        smaller[..., 0] += table[:, kept][..., ~kept].sum(axis=-1)  # Only rows that are never used write those.
        names = self.names._replace(size=int(kept.sum()))
        return Policy.controller(smaller.reshape(len(messages) * names.size, -1), names, self.encoder)

    def save(self, path: PathLike) -> None:
        """Write the policy as JSON, with only the memory states that it reaches. docs/controllers.md has the format."""
        if np.ndim(self.table) != 2:
            raise ValueError(f"A policy file holds one table, not an array of shape {np.shape(self.table)}.")
        policy = self.reduced()
        size, messages, actions = policy.names
        fields: dict[str, Any] = {
            "memory": size,
            "messages": messages,
            "actions": actions,
            "policy": policy.table.tolist(),
        }
        fields["encoder"] = self.encoder and self.encoder.stored()
        with atomic_write(path) as file:
            file.write(json.dumps(archive.stamp("policy") | fields, indent=1).encode())


@functools.cache
def _register_with_jax() -> None:
    import jax

    def rebuilt(names: tuple, leaves: Any) -> Policy:
        """Without the checks: JAX puts all kinds of things in a leaf's place, and a gradient is no distribution."""
        policy = object.__new__(Policy)
        vars(policy).update(table=leaves[0], messages=names[0], actions=names[1], names=names[2], encoder=names[3])
        return policy

    jax.tree_util.register_pytree_node(
        Policy,
        lambda policy: ((policy.table,), (policy.messages, policy.actions, policy.names, policy.encoder)),
        rebuilt,
    )


def _is_traced(value: object) -> bool:
    return "jax" in sys.modules and isinstance(value, sys.modules["jax"].core.Tracer)


def _index(message: ArrayLike | str, names: tuple[str, ...]) -> np.ndarray:
    if isinstance(message, str):
        if message not in names:
            raise ValueError(f"There is no message {message!r}. {suggestion(message, names)}")
        message = names.index(message)
    index = np.asarray(message)
    if not ((index >= 0) & (index < len(names)) & (index % 1 == 0)).all():
        raise ValueError(f"Messages count from 0 to {len(names) - 1}, so {message!s} is out of range.")
    return index.astype(np.int64)


def memory_in(policy: Any, task: Memory) -> int:
    """The memory states of a `Policy` or a table for this task. One that fits no size counts as having the task's."""
    if isinstance(policy, Policy) and policy.memory > 1 and set(policy.actions) != set(task.actions):
        return policy.memory
    try:
        rows, columns = np.shape(policy.table if isinstance(policy, Policy) else policy)[-2:]
    except ValueError:
        return task.size
    size = columns // len(task.actions)
    return size if size and (rows, columns) == (size * len(task.messages), size * len(task.actions)) else task.size


def matched(policy: Any, task: Memory) -> Any:
    """The policy's table for this task: in the order of the task's names, and with as much memory as that has."""
    size = memory_in(policy, task)
    if isinstance(policy, Policy):
        if size > task.size:
            raise ValueError(f"The policy has {size} memory states, and the task has {task.size}. Use --memory {size}.")
        stored = policy.names if policy.memory == size else Memory(1, policy.messages, policy.actions)
        wanted = task._replace(size=size)
        rows, columns = order("messages", stored.rows, wanted.rows), order("actions", stored.columns, wanted.columns)
        policy = policy.table[..., rows, :][..., columns]
    if size >= task.size:
        return policy
    return with_memory_size(policy if _is_traced(policy) else np.asarray(policy, float), size, task.size)


def with_memory_size(table: np.ndarray, old: int, new: int) -> np.ndarray:
    """A controller's table with more memory states. None of those is ever written, and each acts as state 0 does."""
    *policies, rows, columns = table.shape
    split = table.reshape(*policies, rows // old, old, columns // old, old)
    read = np.where(np.arange(new) < old, np.arange(new), 0)
    return (split[..., read, :, :] @ np.eye(old, new)).reshape(*policies, rows // old * new, -1)


def order(what: str, stored: Sequence[str], wanted: Sequence[str]) -> np.ndarray:
    """Where each wanted name stands among a policy's. Names go by position only if none is like any other."""
    position = {name: index for index, name in enumerate(stored)}
    if len(position) < len(stored):
        raise ValueError(f"The policy has the same name for two of its {what}.")
    if position.keys() == set(wanted):
        return np.array([position[name] for name in wanted])
    if {name.casefold() for name in stored}.isdisjoint(name.casefold() for name in wanted):
        return np.arange(len(stored))
    faults = []
    for owner, other, names, others in ("policy", "model", stored, set(wanted)), ("model", "policy", wanted, position):
        if only := [name for name in names if name not in others]:
            listed = ", ".join([*map(repr, only[:3]), *(["..."] if len(only) > 3 else [])])
            faults.append(f"the {owner} has {listed}, which the {other} lacks")
    raise ValueError(f"The {what} match only in part: {'; '.join(faults)}. Make the names agree.")


def load_policy(path: PathLike, task: Memory | None = None) -> Policy:
    """Read what `Policy.save` wrote, the output of `solve --json`, or a bare JSON list of rows.

    Args:
        path: the file.
        task: where the names that the file leaves out come from, as in `model.names`. Otherwise they are numbers.
    """
    name = os.fspath(path)
    with open(path, "rb") as file:
        try:
            stored = json.load(file)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{name} is not valid JSON ({error}). Write rows, as in [[0.4, 0.6], [1, 0]].") from None
    stored = stored if isinstance(stored, dict) else {"policy": stored}
    with archive.damage_reported(path):  # What has no stamp names its rows and columns, as version 1 did.
        stored, _ = archive.current(path, "policy", archive.stamp("policy") | {"version": 1} | stored, {})
    rows = stored.get("policy")
    if not (isinstance(rows, list) and rows and all(isinstance(row, list) for row in rows)):
        raise ValueError(f"{name} holds no policy. It needs one row per message, as in [[0.4, 0.6], [1, 0]].")
    try:
        size, usual = whole_number("Its memory", stored.get("memory")), (range(len(rows)), range(len(rows[0])))
        if task is not None and size == 1:
            fitting = task._replace(size=memory_in(rows, task))
            if "messages" not in stored and "actions" not in stored:
                return Policy.controller(rows, fitting)
            usual = (fitting.rows, fitting.columns)  # type: ignore[assignment]
        messages, actions = (
            tuple(map(str, stored.get(*given))) for given in zip(("messages", "actions"), usual, strict=True)
        )
        return Policy.controller(rows, Memory(size, messages, actions), restored(stored.get("encoder")))
    except (ValueError, TypeError, LookupError) as error:
        raise ValueError(f"{name}: {error}") from None
