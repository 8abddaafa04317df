"""Environments whose message also shows a memory, the last action or earlier messages."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpomdp.checks.arguments import whole_number
from jaxpomdp.envs.wrapped import STATIC, Wrapped, WrappedState
from jaxpomdp.models.rows import MAX_PAIRS
from jaxpomdp.numerics.indexing import Index
from jaxpomdp.numerics.streams import Words
from jaxpomdp.policy import Memory, lettered
from jaxpomdp.protocols import BlockEnvironment, Flag, Names, Transition


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Remembering(Wrapped):
    """It shows message m as m * size + k, where k is its own state, and is 0 when an episode starts."""

    kind: str = dataclasses.field(metadata=STATIC)
    size: int = dataclasses.field(metadata=STATIC)
    fusable = property(Wrapped.inner_is_fusable)  # type: ignore[assignment]

    def names(self) -> Names:
        inner = Memory(self.inner.outline.memory, *self.inner.names())
        if self.kind == "memory":
            return inner.rows, inner.columns
        messages = lettered(inner.rows, "o")
        if self.kind != "history":
            return tuple(
                f"{message}__after_{action}" for message in messages for action in inner.columns
            ), inner.columns
        earlier = [""]
        while len(earlier) < self.size:
            earlier = [older + newer for older in earlier for newer in ("-__", *(f"{name}__" for name in messages))]
        return tuple(history + message for message in messages for history in earlier), inner.columns

    def _next(self, state: WrappedState, action: Index) -> Index:
        if self.kind == "history":  # A digit for each earlier message, the newest lowest, with 0 for none yet.
            return (state.own * (self.inner.num_messages + 1) + self.inner.observe(state.inner) + 1) % self.size
        return action % self.size

    def begin(self, bits: Words) -> WrappedState:
        return WrappedState(self.inner.begin(bits), jnp.zeros(bits[0].shape, jnp.int32))

    def restarted(self, bits: Words, state: WrappedState, chosen: Flag) -> WrappedState:
        return WrappedState(self.inner.restarted(bits, state.inner, chosen), jnp.where(chosen, 0, state.own))

    def observe(self, state: WrappedState) -> Index:
        return self.inner.observe(state.inner) * self.size + state.own

    def move(self, bits: Words, state: WrappedState, action: Index) -> tuple[WrappedState, Any]:
        moved, record = self.inner.move(bits, state.inner, action // self.size if self.kind == "memory" else action)
        held = self._next(state, action)
        return WrappedState(moved, jnp.where(self.inner.transitions(record).done, 0, held)), (record, action, held)

    def transitions(self, record: Any) -> Transition:
        inner, action, held = record
        step: Any = self.inner.transitions(inner)
        after, last = (
            step.next_message * self.size + jnp.where(step.done, 0, held),
            step.last_message * self.size + held,
        )
        return step._replace(action=action, next_message=after, last_message=last)


def remembering(inner: BlockEnvironment, kind: str, amount: int | None = None) -> BlockEnvironment:
    """`kind` is "memory" or "history", of this amount, or "previous action"."""
    if amount == 1:
        return inner
    messages, actions = inner.num_messages, inner.num_actions
    size = actions if amount is None else amount if kind == "memory" else (messages + 1) ** (amount - 1)
    writes = size if kind == "memory" else 1
    whole_number(
        "The number of messages times the number of actions", messages * size * actions * writes, most=MAX_PAIRS
    )
    outline = dataclasses.replace(inner.outline, memory=writes)
    if outline.offers is not None:
        outline = outline.offering(np.repeat(outline.offered(messages, actions).repeat(size, axis=0), writes, axis=1))
    name = f"{inner.name} with {kind}" + ("" if amount is None else f" {amount}")
    return Remembering(
        inner=inner,
        kind=kind,
        size=size,
        num_messages=messages * size,
        num_actions=actions * writes,
        name=name,
        outline=outline,
    )
