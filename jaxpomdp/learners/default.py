"""The default learner: an ascent, and trials of other ascents that replace it if they earn more."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxpomdp import simplex
from jaxpomdp.learners import ascent, horizons, penalties, returns, trials
from jaxpomdp.learners.ascent import UNIT, Ascent, Terms
from jaxpomdp.learners.built_in import BuiltIn, Setting, setting
from jaxpomdp.learners.penalties import Penalties
from jaxpomdp.learners.returns import BlockSums, Rule
from jaxpomdp.learners.trials import Record
from jaxpomdp.numerics import streams
from jaxpomdp.numerics.indexing import Bits, PerLearner, PerPair, ratio_or_zero, sum_along, table_sum, where
from jaxpomdp.numerics.streams import Words
from jaxpomdp.numerics.xla import if_any, one_kernel, own_loop
from jaxpomdp.protocols import Actor, Flag, Transition

REVIEW_EVERY = 4  # Blocks. Learners side by side then decide together, and skip that work in between.


class Contestant(NamedTuple):
    ascent: Ascent
    record: Record


class DefaultState(NamedTuple):
    running: Contestant
    waiting: Contestant  # The champion, during a trial.
    trace: Float[Array, "messages actions copies *learners"]  # B
    penalties: Penalties
    blocks: Int[Array, "*learners"]
    on_trial: Flag
    review: PerLearner  # The age of the running ascent, in blocks, at which the next decision falls.
    won: PerLearner  # The block at which a challenger last won.
    digest: Bits  # Of the steps taken: the randomness for a challenger's start.
    pending: tuple[Int[Array, ""], Transition] | None  # In a loop of single steps: those of the block so far.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Default(BuiltIn):
    """The paper's method with nothing to tune. The settings are the values at 10⁵ steps of schedules in the steps t.

    `update` takes one transition or a block of them. The policy changes once every `block_size` steps either way.
    """

    fusable = trusted = takes_copies = True
    revision = 2

    step_size: Setting = setting(0.005)  # Falls as t^(-1/2).
    horizon: Setting = setting(0.0)  # 1 / (1 - γ), which grows as t^(1/4). With 0 it is chosen from the data.
    window: Setting = setting(20_000.0, low=1)  # Steps that the estimator remembers. Grows as t^(1/2).
    floor: Setting = setting(0.05, low=1e-6, high=1)  # The share of uniform actions. Falls as t^(-1/2).
    trials: Setting = setting(0.25, high=0.9)  # The share of steps for challengers, while they win.

    def block_size(self, num_messages: int, num_actions: int) -> int:
        """Long enough that the work on the whole table, once a block, costs little beside the steps."""
        # Copies share that work.
        return 250 if self.outline.copies >= 4 and num_messages * num_actions <= 500 else 1000

    def _block(self, state: DefaultState) -> int:
        return self.block_size(*state.trace.shape[:2]) * self.outline.copies

    def init(self, num_messages: int, num_actions: int, learners: tuple[int, ...] = ()) -> DefaultState:
        size, zero = self.block_size(num_messages, num_actions), jnp.zeros(learners, jnp.float32)
        first = Contestant(
            ascent.start(self.uniform(num_messages, num_actions, *learners), zero), trials.no_record(zero)
        )
        return DefaultState(
            running=first,
            waiting=first,
            trace=jnp.zeros((num_messages, num_actions, self.outline.copies, *learners), jnp.float32),
            penalties=penalties.none_known(first.ascent.policy),
            blocks=first.ascent.age,
            on_trial=zero > 0,
            review=zero + max(UNIT / (size * self.outline.copies), 32),
            won=zero,
            digest=zero.astype(jnp.uint32),
            pending=(jnp.int32(0), Transition.blank(size, *learners)),
        )

    def begin(self, bits: Words, num_messages: int, num_actions: int) -> DefaultState:
        return self.init(num_messages, num_actions, bits[0].shape)._replace(digest=bits[0], pending=None)

    def start_from(self, state: DefaultState, policy: PerPair, steps: PerLearner) -> DefaultState:
        """Its steps are as short as they would be by then, and no longer than at 10⁵, or noise would undo the policy.

        A little of the uniform policy has every action tried.
        """
        blocks = jnp.floor(jnp.maximum(steps, UNIT) / self._block(state))
        own = ascent.start(0.99 * policy + 0.01 * self.uniform(*policy.shape), 0 * blocks)
        running = state.running._replace(ascent=own._replace(head_start=blocks, average=policy))
        return state._replace(running=running, blocks=blocks.astype(jnp.int32))

    def _lanes(self, table: Array) -> Array:
        return jnp.tile(table, self.outline.copies) if self.outline.copies > 1 else table

    def acting(self, state: DefaultState) -> PerPair:
        return self._lanes(state.running.ascent.policy)

    def actor(self, state: DefaultState) -> Actor:
        choose = simplex.sampler(self.acting(state))
        return lambda bits, message: choose(bits[0], message)

    def _champion(self, state: DefaultState) -> Ascent:
        return where(state.on_trial, state.waiting.ascent, state.running.ascent)

    def policy(self, state: DefaultState) -> PerPair:
        hopeless = state.penalties.hopeless
        return ascent.reported(self._champion(state), self._block(state), self.offered(hopeless.shape), hopeless)

    def estimates(self, state: DefaultState) -> dict[str, Array]:
        own = self._champion(state)
        horizon = horizons.effective(own.evidence, horizons.ladder(own.time(self._block(state)), self.horizon))
        return {"V": own.baseline, "Q": ratio_or_zero(own.returns, own.visits), "horizon": horizon}

    def _discounts(self, state: DefaultState) -> Array:
        return 1 - 1 / horizons.ladder(state.running.ascent.time(self._block(state)), self.horizon)

    def rule(self, state: DefaultState) -> Rule:
        own = state.running.ascent
        passes = jnp.where(state.penalties.hopeless, 0, own.passes)
        return Rule(*map(self._lanes, (self._discounts(state), own.centre, own.baseline, passes)))

    def block_sums(self, state: DefaultState, block: Transition, summed: tuple | None = None) -> BlockSums:
        return returns.block_sums(self.rule(state), block, self.episodic, summed)

    def update(self, state: DefaultState, transition: Transition) -> DefaultState:
        """Steps wait in the state until there is a block of them. An index out of range turns the state into NaN."""
        steps = transition.checked(*state.trace.shape[:2])
        if state.pending is None:
            return self.learn(state, steps)

        def is_full(state: Any) -> Array:
            return state.pending[0] == len(state.pending[1].reward)

        def emptied(state: Any) -> DefaultState:
            count, block = state.pending
            return self.learn(state._replace(pending=None), block)._replace(pending=(0 * count, block))

        def push(state: Any, step: Transition) -> tuple[DefaultState, None]:
            count, block = state.pending
            block = jax.tree.map(lambda column, entry: column.at[count].set(entry), block, step)
            # A loop, since under `vmap` a branch would be taken at every step.
            return jax.lax.while_loop(is_full, emptied, state._replace(pending=(count + 1, block))), None

        return jax.lax.scan(push, state, jax.tree.map(lambda column: column.reshape(-1, *state.blocks.shape), steps))[0]

    def learn(self, state: DefaultState, transition: Transition, summed: tuple | None = None) -> DefaultState:
        new = self.block_sums(state, transition, summed)
        highest = transition.reward.reshape(-1, *state.blocks.shape).max(axis=0)
        return one_kernel(lambda: self._end_block(state, new, highest))

    def _end_block(self, state: DefaultState, new: BlockSums, highest: PerLearner) -> DefaultState:
        (own, record), block, blocks = state.running, self._block(state), state.blocks + 1
        new, trace = returns.pooled(new, state.trace, self._discounts(state)[-1])
        offered = self.offered(own.policy.shape)
        known, shock = penalties.noted(state.penalties, new, own.centre, highest, own.policy, self.episodic)
        # The first block only shows where the rewards lie. Like one with a shock, it is then dropped.
        dropped = shock | (state.penalties.highest == -jnp.inf)
        record = where(dropped, record, record.plus(new.passed + own.centre * block, new.ticks))
        digest = streams.scrambled(state.digest + table_sum(new.visits.astype(jnp.int32) ** 3).astype(jnp.uint32))

        floor = jnp.minimum(self.floor / jnp.sqrt(blocks.astype(jnp.float32) * (block / UNIT)), 0.5)
        terms = Terms(
            block,
            self.episodic,
            offered,
            known.hopeless,
            floor,
            self.step_size,
            self.window,
            self.horizon,
            state.on_trial,
        )
        own = ascent.improve(
            own, own_loop(lambda: BlockSums(*(jnp.where(dropped, 0 * part, part) for part in new))), terms
        )
        if not self.episodic:
            own = own._replace(centre=jnp.where(dropped & (own.age < 16), penalties.usual_reward(known), own.centre))
        state = state._replace(
            running=Contestant(own, record), trace=trace, penalties=known, blocks=blocks, digest=digest
        )
        due = (own.age >= state.review) & (blocks % REVIEW_EVERY == 0) & (self.trials > 0)
        due &= state.on_trial | trials.may_begin(own, blocks.astype(jnp.float32) * block)
        return if_any(due, lambda: self._open(self._review(state, due & state.on_trial), due & ~state.on_trial), state)

    def _review(self, state: DefaultState, due: Flag) -> DefaultState:
        """Crown the challenger, give it twice as long, or drop it. The champion then runs for its own share."""
        (challenger, record), champion = state.running, state.waiting
        age, blocks = challenger.age.astype(jnp.float32), state.blocks.astype(jnp.float32)
        wins, may_win = trials.judged(record, champion.record)
        goes_on = (
            ~wins & may_win & trials.is_distinct(challenger, champion.ascent) & (age < trials.LONGEST_TRIAL * blocks)
        )
        loses, won = due & ~wins & ~goes_on, jnp.where(due & wins, blocks, state.won)
        running = where(loses, champion, state.running)
        share = jnp.where(
            running.record.is_barren,
            trials.SEARCHING,
            trials.share(self.trials, blocks, won, self._block(state), self.outline.memory),
        )
        review = jnp.where(goes_on, 2 * age, running.ascent.age + age * (1 - share) / share)
        return state._replace(
            running=running,
            trace=jnp.where(loses, 0, state.trace),  # What comes next does not follow from the challenger's steps.
            on_trial=state.on_trial & (~due | goes_on),
            review=jnp.where(due, review, state.review),
            won=won,
        )

    def _open(self, state: DefaultState, due: Flag) -> DefaultState:
        """Put the champion aside, and start a challenger."""
        champion, hopeless = state.running.ascent, state.penalties.hopeless
        choices = jnp.where(hopeless, 1e-9, 1) * self.uniform(*hopeless.shape)
        key = (state.digest, state.blocks.astype(jnp.uint32))
        policy = trials.challenger(champion, choices / sum_along(choices, 1), self.outline.memory, key)
        fresh = Contestant(ascent.start(policy, champion.centre), trials.no_record(0 * state.won))
        return state._replace(
            running=where(due, fresh, state.running),
            waiting=where(due, state.running, state.waiting),
            trace=jnp.where(due, 0, state.trace),
            on_trial=state.on_trial | due,
            review=jnp.where(
                due, trials.first_length(state.blocks.astype(jnp.float32), self._block(state)), state.review
            ),
        )
