"""What an ascent and its trials share: they act by one table for a block of steps, and learn from its sums."""

import abc
import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxpomdp.learners.built_in import BuiltIn
from jaxpomdp.learners.default import returns
from jaxpomdp.learners.default.returns import BlockSums, Rule
from jaxpomdp.numerics.indexing import Index, PerLearner, PerPair, row_of
from jaxpomdp.protocols import State, Transition

Pending = tuple[Int[Array, ""], Transition] | None  # In a loop of single steps: how many wait, and room for a block.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Blockwise(BuiltIn):
    """`update` takes one transition or a block of them. The policy changes once every `block_size` steps either way.

    To make an ascent of your own, which `Trials` can wrap, write `started`, `rule`, `learn_from_sums` and `policy`, and
    `behaviour` if another table acts.

    A state is a NamedTuple with a field `pending`. With copies, a transition has one axis for the copies of all
    learners, on which copy c of learner l is c * learners + l.
    """

    takes_copies = True
    revision = 6

    def block_size(self, num_messages: int, num_actions: int) -> int:
        """Long enough that the work on the whole table, once a block, costs little beside the steps."""
        entries, copies = num_messages * num_actions, self.outline.copies  # Copies share that work.
        if copies >= 4 and entries <= 500:
            return 250
        if entries <= 1000 * copies or self.outline.is_slow:
            return 1000
        return 5000 if entries <= 1500 * copies else 10_000

    def steps_per_block(self, table: PerPair) -> int:
        """Of all copies together."""
        return self.block_size(*table.shape[:2]) * self.outline.copies

    def init(self, num_messages: int, num_actions: int, learners: tuple[int, ...] = ()) -> State:
        uniform, copies = self.uniform(num_messages, num_actions, *learners), self.outline.copies
        state = self._first_state(uniform)
        if self.outline.is_driven:
            return state
        streams = (copies * math.prod(learners),) if copies > 1 else learners
        room = Transition.blank(self.block_size(num_messages, num_actions), *streams)
        return state._replace(pending=(jnp.int32(0), room))

    def _first_state(self, uniform: PerPair) -> State:
        return self.started(uniform, jnp.zeros_like(uniform[0, 0]))

    def start_from(self, state: State, policy: PerPair, steps: PerLearner) -> State:
        return self.started(policy, jnp.floor(steps / self.steps_per_block(policy)))._replace(pending=state.pending)

    @abc.abstractmethod
    def started(self, policy: PerPair, blocks: PerLearner) -> State:
        """Begin with no data.

        Args:
            policy: [message, action, *learners], the first one.
            blocks: [*learners], how many count as past for the schedules.

        Returns:
            A state whose `pending` is None.
        """

    @abc.abstractmethod
    def rule(self, state: State) -> Rule:
        """Say how the next block's steps become returns.

        Args:
            state: the learner's.

        Returns:
            The discounts, baselines and weights.
        """

    @abc.abstractmethod
    def learn_from_sums(self, state: State, sums: BlockSums) -> State:
        """Learn from a block.

        Args:
            state: the learner's.
            sums: of the block's returns under `rule`, for each copy of the environment.

        Returns:
            The next state.
        """

    def for_copies(self, tables: Any, learners: tuple[int, ...]) -> Any:
        """With each learner's entries repeated for its copies."""
        if (copies := self.outline.copies) == 1:
            return tables
        return jax.tree.map(lambda table: jnp.tile(table if learners else table[..., None], copies), tables)

    def chances(self, state: State, message: Index) -> Array:
        table = self.behaviour(state)
        return row_of(table if message.shape == table.shape[2:] else self.for_copies(table, table.shape[2:]), message)

    def _learned(self, state: State, block: Transition) -> State:
        rule = self.rule(state)
        rule = self.for_copies(rule, rule.centre.shape)
        walked = returns.walked_back(rule, block, self.episodic)
        return self.learn_from_sums(state, returns.block_sums(rule, block, walked, self.episodic))

    def _updated(self, state: State, transition: Transition) -> State:
        """Steps wait in the state until there is a block of them."""
        if state.pending is None:
            return self._learned(state, transition)

        def is_full(state: Any) -> Array:
            return state.pending[0] == len(state.pending[1].reward)

        def emptied(state: Any) -> State:
            count, block = state.pending
            return self._learned(state._replace(pending=None), block)._replace(pending=(0 * count, block))

        def push(state: Any, step: Transition) -> tuple[State, None]:
            count, block = state.pending
            block = jax.tree.map(lambda column, entry: column.at[count].set(entry), block, step)
            # A loop, since under `vmap` a branch would be taken at every step.
            return jax.lax.while_loop(is_full, emptied, state._replace(pending=(count + 1, block))), None

        shape, steps = state.pending[1].reward.shape[1:], transition._replace(mask=None, carry=None)
        return jax.lax.scan(push, state, jax.tree.map(lambda column: column.reshape(-1, *shape), steps))[0]
