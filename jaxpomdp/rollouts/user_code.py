"""Running an environment or a learner that was written for one learner on a trailing axis of many."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxpomdp.numerics import streams
from jaxpomdp.numerics.indexing import Index, PerPair
from jaxpomdp.numerics.streams import Words
from jaxpomdp.protocols import Actor, BlockEnvironment, BlockLearner, Environment, Learner, State, Transition


def _each(function: Any, *arguments: Any) -> Any:
    return jax.vmap(function, in_axes=-1, out_axes=-1)(*arguments)


def _in_range(index: Index, size: int) -> tuple[Index, jax.Array]:
    """The index made safe for the unchecked gathers ahead, and whether it was."""
    index = jnp.asarray(index).astype(jnp.int32)
    return index.clip(0, size - 1), (index >= 0) & (index < size)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class MappedEnvironment(BlockEnvironment):
    """A message out of range turns the reward into NaN, so that the learner is reported as failed."""

    single: Environment
    num_messages: int
    num_actions: int

    def begin(self, bits: Words) -> State:
        return _each(lambda bits: _strong(self.single.init(streams.key_of(bits))), bits)

    def observe(self, state: State) -> Index:
        return _in_range(_each(self.single.observe, state), self.num_messages)[0]

    def move(self, bits: Words, state: State, action: Index) -> tuple[State, Transition]:
        moved, step = _each(lambda bits, *rest: self.single.step(streams.key_of(bits), *rest), bits, state, action)
        message, valid = _in_range(step.next_message, self.num_messages)
        reward = jnp.where(valid, step.reward, jnp.nan).astype(jnp.float32)
        return _like(moved, state), Transition(message, action, reward, message, step.done > 0, step.truncated > 0)

    def transitions(self, record: Transition) -> Transition:
        return record


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class MappedLearner(BlockLearner):
    """Every leaf of `single` has the trailing axis of learners."""

    single: Learner
    num_actions: int = dataclasses.field(metadata={"static": True})

    def _mapped(self, function: Any, *arguments: Any) -> Any:
        return _each(function, self.single, *arguments)

    def init(self, num_messages: int, num_actions: int, learners: tuple[int, ...] = ()) -> State:
        return self._mapped(lambda single, _: _strong(single.init(num_messages, num_actions)), jnp.zeros(learners))

    def actor(self, state: State) -> Actor:
        def act(single: Learner, bits: Words, state: State, message: Index) -> Index:
            return _in_range(single.act(streams.key_of(bits), state, message), self.num_actions)[0]

        return lambda bits, message: self._mapped(act, bits, state, message)

    def update(self, state: State, transition: Transition) -> State:
        return _like(self._mapped(lambda single, *rest: single.update(*rest), state, transition), state)

    def policy(self, state: State) -> PerPair:
        return self._mapped(lambda single, state: single.policy(state), state)


def _strong(state: State) -> State:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), state)


def _like(new: State, old: State) -> State:
    """Undo the widening that JAX's 64-bit mode causes. Any other change of type is left for the scan to report."""
    return jax.tree.map(lambda a, b: a.astype(b.dtype) if a.dtype != b.dtype and _same_kind(a, b) else a, new, old)


def _same_kind(a: jax.Array, b: jax.Array) -> bool:
    return any(all(jnp.issubdtype(x.dtype, kind) for x in (a, b)) for kind in (jnp.floating, jnp.signedinteger))
