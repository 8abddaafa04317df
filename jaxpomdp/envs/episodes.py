"""Ending episodes at a time limit or by a discount's chance, and starting the next."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxpomdp.envs.wrapped import STATIC, Wrapped, WrappedState
from jaxpomdp.numerics import streams
from jaxpomdp.numerics.indexing import Bits, Index
from jaxpomdp.numerics.streams import Words
from jaxpomdp.numerics.xla import own_loop
from jaxpomdp.objectives import Objective
from jaxpomdp.protocols import BlockEnvironment, KernelForm, Transition


def cut_threshold(discount: float) -> int:
    """An episode is cut where 32 random bits are below this."""
    return min(round((1 - discount) * 2**32), 2**32 - 1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Episodes(Wrapped):
    """Both kinds of cut are truncations. Its own state is the episode's steps so far, if there is a time limit."""

    time_limit: int | None = dataclasses.field(metadata=STATIC)
    fusable = property(Wrapped.inner_is_fusable)  # type: ignore[assignment]

    @property
    def has_episodes(self) -> bool:  # type: ignore[override]
        return self.inner.has_episodes or self.time_limit is not None

    @property
    def is_tabular(self) -> bool:  # type: ignore[override]
        return self.inner.is_tabular and not self.inner.restarts

    def kernel_form(self, state: WrappedState) -> KernelForm:
        sizes, tables, (slot, message, time), inner = self.inner.kernel_form(state.inner)
        cuts = {
            "EPISODIC": 1,
            "CUT_BELOW": cut_threshold(self.outline.objective.discount),
            "TIME_LIMIT": self.time_limit or 0,
        }

        def rebuilt(slot: Bits, message: Bits, time: Bits) -> WrappedState:
            return WrappedState(inner(slot, message, time), time.astype(jnp.int32) if self.time_limit else None)

        return KernelForm(sizes | cuts, tables, [slot, message, state.own if self.time_limit else time], rebuilt)

    def begin(self, bits: Words) -> WrappedState:
        return WrappedState(self.inner.begin(bits), jnp.zeros(bits[0].shape, jnp.int32) if self.time_limit else None)

    def observe(self, state: WrappedState) -> Index:
        return self.inner.observe(state.inner)

    def move(self, bits: Words, state: WrappedState, action: Index) -> tuple[WrappedState, Any]:
        moved, record = self.inner.move(bits, state.inner, action)
        ended, time = self.inner.has_episodes and self.inner.transitions(record).done, state.own
        # A step has 64 bits. The cut and the next start use mixes of both words, so neither shows in the move.
        chance = own_loop(lambda: streams.scrambled(bits[0] + streams.scrambled(bits[1])))
        cut = chance < jnp.uint32(cut_threshold(self.outline.objective.discount))
        if self.time_limit:
            cut |= time == self.time_limit - 1
            time = jnp.where(ended | cut, 0, time + 1)
        again = cut & jnp.logical_not(ended) if self.inner.restarts else cut | ended
        moved = self.inner.restarted((bits[1], streams.scrambled(~chance)), moved, again)
        return WrappedState(moved, time), (record, 2 * self.inner.observe(moved) + cut)

    def transitions(self, record: Any) -> Transition:
        step, cut = self.inner.transitions(record[0]), record[1] & 1 > 0
        return step._replace(
            next_message=record[1] >> 1, done=step.done | cut, truncated=step.truncated | cut & ~step.done
        )


def with_objective(inner: BlockEnvironment, objective: Objective, time_limit: int | None) -> BlockEnvironment:
    """The environment that a learner with this objective runs in."""
    sizes: dict[str, Any] = {"num_messages": inner.num_messages, "num_actions": inner.num_actions, "name": inner.name}
    outline = dataclasses.replace(inner.outline, objective=objective)
    if inner.restarts and not time_limit and objective.discount == 1:
        return inner if outline == inner.outline else dataclasses.replace(inner, outline=outline)  # type: ignore
    return Episodes(inner=inner, outline=outline, time_limit=time_limit, **sizes)
