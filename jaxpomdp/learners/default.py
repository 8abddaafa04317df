"""The default learner: an ascent, and trials of other ascents that replace it if they earn more."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, UInt32

from jaxpomdp import simplex
from jaxpomdp.learners import ascent
from jaxpomdp.learners.ascent import UNIT, Ascent
from jaxpomdp.learners.settings import Setting, setting
from jaxpomdp.numerics import streams
from jaxpomdp.numerics.indexing import PerLearner, PerPair, one_hot, sum_along, where
from jaxpomdp.numerics.xla import one_kernel
from jaxpomdp.protocols import Actor, BlockLearner, Transition

REVIEW_EVERY = 4  # Blocks. Learners side by side then decide together, and skip that work in between.
FIRST_TRIAL = 35_000  # Steps before it.
TRIAL = 850  # A trial's first length in steps, at time 1. It doubles while the challenger stays close.
LONGEST_TRIAL = 0.3  # As a share of all steps so far.
WIN, HOPE = 1.9, 2.3  # Standard errors: the lead that wins, and the lag that ends a trial.
CAUTION = 6.0  # A lead measured over n blocks needs CAUTION / n more, since its standard error is itself uncertain.
DISTINCT = 0.25  # A challenger nearer than this to the champion, in total variation, is climbing the same hill.
INHERITED = 0.45  # A challenger keeps up to this share of the champion's rows,
SOFTENING = 0.05  # and has this share of the uniform policy.


class DefaultState(NamedTuple):
    running: Ascent
    waiting: Ascent  # The champion, during a trial.
    on_trial: Bool[Array, "*learners"]
    review: PerLearner  # The age of the running ascent, in blocks, at which the next decision falls.
    blocks: Int[Array, "*learners"]
    offset: PerLearner  # The first reward. It is taken off all, so that their offset cannot cost any accuracy.
    # The block so far.
    steps: Int[Array, "*learners"]
    reward: PerLearner
    digest: UInt32[Array, "*learners"]  # Of the actions taken: the randomness for a challenger's start.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Default(BlockLearner):
    """The paper's method with nothing to tune. The settings are the values at 10⁵ steps of schedules in the steps t.

    `update` takes one transition or a block of them. The policy changes once every `block_size` steps either way.
    """

    fusable = True
    revision = 2

    step_size: Setting = setting(0.0045)  # Falls as t^(-1/2).
    horizon: Setting = setting(14.0)  # 1 / (1 - γ) for dense, uncorrelated rewards. Grows as t^(1/4).
    window: Setting = setting(6500.0, low=1)  # Steps that the estimator remembers. Grows as t^(1/2).
    floor: Setting = setting(0.02, low=1e-6, high=1)  # The share of uniform actions. Falls as t^(-1/2).
    trials: Setting = setting(0.33, high=0.9)  # The share of steps spent on challengers. With 0 there are none.

    def block_size(self, num_messages: int, num_actions: int) -> int:
        """Long enough that the work on the whole table, once a block, costs little beside the steps."""
        entries = num_messages * num_actions
        return 250 if entries <= 500 else 500 if entries <= 2000 else 1000

    def init(self, num_messages: int, num_actions: int, learners: tuple[int, ...] = ()) -> DefaultState:
        first = ascent.start(jnp.full((num_messages, num_actions, *learners), 1 / num_actions, jnp.float32))
        zero, count = first.earned, first.age
        review = zero + FIRST_TRIAL / self.block_size(num_messages, num_actions)
        return DefaultState(first, first, zero > 0, review, count, zero, count, zero, count.astype(jnp.uint32))

    def start_from(self, state: DefaultState, policy: PerPair, steps: PerLearner) -> DefaultState:
        blocks = (steps / self._block(state)).astype(jnp.int32)
        running = ascent.start((1 - SOFTENING) * policy + SOFTENING / policy.shape[1])
        running = running._replace(age=blocks, average=policy)
        return state._replace(running=running, blocks=blocks, review=state.review + blocks)

    def actor(self, state: DefaultState) -> Actor:
        choose = simplex.sampler(state.running.policy)
        return lambda bits, message: choose(bits[0], message)

    def policy(self, state: DefaultState) -> PerPair:
        return ascent.reported(where(state.on_trial, state.waiting, state.running), self._block(state))

    def _block(self, state: DefaultState) -> int:
        return self.block_size(*state.running.policy.shape[:2])

    def update(self, state: DefaultState, transition: Transition) -> DefaultState:
        steps = Transition(*(jnp.asarray(column).reshape(-1, *state.offset.shape) for column in transition[:4]))
        count = len(steps.reward)
        offset = jnp.where(
            (state.running.sums.steps + state.waiting.sums.steps) == 0, steps.reward[0], state.offset
        ).astype(jnp.float32)
        steps = steps._replace(reward=(steps.reward - offset).astype(jnp.float32))
        place = (state.steps + jnp.arange(count).reshape(-1, *(1,) * offset.ndim)).astype(jnp.uint32)
        digest = (steps.action.astype(jnp.uint32) * (place**3 * jnp.uint32(0x9E3779B1) | 1)).sum(0, jnp.uint32)
        state = state._replace(
            running=ascent.absorb(state.running, steps),
            offset=offset,
            steps=state.steps + count,
            reward=state.reward + steps.reward.sum(axis=0),
            digest=state.digest + digest,
        )
        if count >= self._block(state):
            return one_kernel(lambda: self._end_block(state))
        due = state.steps >= self._block(state)
        return jax.lax.cond(due.any(), lambda: where(due, self._end_block(state), state), lambda: state)

    def _end_block(self, state: DefaultState) -> DefaultState:
        block, blocks = self._block(state), state.blocks + 1
        floor = jnp.minimum(self.floor / jnp.sqrt(blocks.astype(jnp.float32) * (block / UNIT)), 0.5)
        settings = {"step_size": self.step_size, "horizon": self.horizon, "window": self.window, "floor": floor}
        running = ascent.improve(state.running, state.reward / state.steps, block, **settings)
        state = state._replace(running=running, blocks=blocks, steps=0 * state.steps, reward=0 * state.reward)
        due = (running.age >= state.review) & (blocks % REVIEW_EVERY == 0) & (self.trials > 0)
        return jax.lax.cond(due.any(), lambda: self._decide(state, due), lambda: state)

    def _decide(self, state: DefaultState, due: Bool[Array, "*learners"]) -> DefaultState:
        """Start a trial, or else crown the challenger, give it longer or drop it."""
        running, champion, block = state.running, state.waiting, self._block(state)
        age, blocks = running.age.astype(jnp.float32), state.blocks.astype(jnp.float32)
        lead = running.earned - champion.earned
        error = jnp.sqrt(
            jnp.maximum(running.variance, champion.variance) / running.span + champion.variance / champion.span
        )
        shifts = sum_along(jnp.abs(running.average - champion.average), 1) * sum_along(champion.sums.visits, 1)
        distinct = sum_along(shifts, 0)[0, 0] > 2 * DISTINCT * champion.sums.steps

        opens, judged = due & ~state.on_trial, due & state.on_trial
        wins = judged & (lead > (WIN + CAUTION / running.span) * error)
        goes_on = judged & ~wins & (lead > -HOPE * error) & distinct & (age < LONGEST_TRIAL * blocks)
        loses = judged & ~wins & ~goes_on

        resumed = champion._replace(trace=0 * champion.trace)  # What comes next does not follow its last steps.
        following = where(opens, ascent.start(self._challenger(state)), where(loses, resumed, running))
        rest = following.age.astype(jnp.float32) + age * (1 - self.trials) / self.trials
        first_length = TRIAL / block * jnp.sqrt(jnp.sqrt(blocks * (block / UNIT)))
        review = jnp.where(opens, first_length, jnp.where(goes_on, 2 * age, jnp.where(due, rest, state.review)))
        on_trial = (state.on_trial | opens) & ~wins & ~loses
        return state._replace(
            running=following, waiting=where(opens, running, champion), on_trial=on_trial, review=review
        )

    def _challenger(self, state: DefaultState) -> PerPair:
        """A random corner of the simplex in some rows, and the champion's policy in the others."""
        champion = state.running.average
        messages, actions, *learners = champion.shape
        rows = jnp.arange(messages + 1, dtype=jnp.uint32).reshape(-1, *(1,) * len(learners))
        bits = streams.threefry((state.digest, state.blocks.astype(jnp.uint32)), (rows, jnp.uint32(0)))
        corner, chance = jnp.moveaxis(one_hot(bits[0][1:] % actions, actions), 0, 1), simplex.uniform(bits[1])
        mixed = jnp.where((chance[1:] < INHERITED * chance[0])[:, None], champion, corner)
        return (1 - SOFTENING) * mixed + SOFTENING / actions
