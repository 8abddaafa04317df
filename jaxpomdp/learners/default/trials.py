"""Trials of other ascents, since one ascent finds only a local maximum."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxpomdp import simplex
from jaxpomdp.learners.built_in import Setting, setting
from jaxpomdp.learners.default import record, returns
from jaxpomdp.learners.default.ascent import Ascent, AscentState
from jaxpomdp.learners.default.blockwise import Blockwise, Pending
from jaxpomdp.learners.default.challengers import Challengers
from jaxpomdp.learners.default.returns import BlockSums, Rule
from jaxpomdp.learners.default.window import Clock, Recent
from jaxpomdp.numerics import streams
from jaxpomdp.numerics.indexing import Bits, PerLearner, PerPair, ratio_or_zero, sum_along, where
from jaxpomdp.numerics.streams import Words
from jaxpomdp.numerics.xla import if_any, one_kernel
from jaxpomdp.protocols import Flag, declares

# Blocks between reviews, and so the length of the shortest trial. Learners side by side decide together, and skip
# that work in between.
REVIEW_EVERY = 2


class Contestant(NamedTuple):
    ascent: AscentState
    record: Recent


class TrialsState(NamedTuple):
    running: Contestant
    waiting: Contestant  # The champion, during a trial. It has no trace.
    blocks: Int[Array, "*learners"]
    on_trial: Flag
    review: PerLearner  # The age of the running ascent at which the next decision falls.
    won: PerLearner  # The block at which a challenger last won.
    seed: Bits  # For a challenger's start.
    pending: Pending = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Trials(Blockwise):
    """Runs an `ascent`, the champion, and from step `start` now and then another, the challenger, in its place."""

    trusted = True

    ascent: Ascent = Ascent()
    challengers: Challengers = Challengers()
    share: Setting = setting(0.25, high=0.9)
    start: Setting = setting(1e5)
    win: Setting = setting(2.0)
    hope: Setting = setting(5.0)
    distinct: Setting = setting(0.15, high=1)
    longest: Setting = setting(0.1)
    x_patience: Setting = setting(3e5)
    x_head: Setting = setting(0.0)
    x_first: Setting = setting(4.0)
    x_barren: Setting = setting(0.9)
    x_proof: Setting = setting(0.0)
    x_mem: Setting = setting(0.0)
    x_p: Setting = setting(1.0)
    x_lead: Setting = setting(0.0)
    x_grow: Setting = setting(0.25)
    x_long: Setting = setting(1.0)
    idle: bool = dataclasses.field(default=False, repr=False, metadata={"static": True})  # See `early`.

    @property
    def fusable(self) -> bool:  # type: ignore[override]
        return declares(self.ascent, "fusable") and declares(self.challengers, "fusable")

    @property
    def _ascent(self) -> Ascent:
        return dataclasses.replace(self.ascent, outline=self.outline)

    def early_steps(self) -> float:
        return float(np.min(self.start)) if np.any(self.share) else math.inf

    def early(self) -> "Trials":
        return dataclasses.replace(self, idle=True)

    def _led_by(self, ascent: AscentState, seed: Bits) -> TrialsState:
        zero, blocks = jnp.zeros_like(ascent.clock.born), ascent.clock.born.astype(jnp.int32)
        first = Contestant(ascent, record.empty(zero))
        return TrialsState(first, _with_trace(first, None), blocks, zero > 0, zero + 8, zero, seed)

    def begin(self, bits: Words, num_messages: int, num_actions: int) -> TrialsState:
        return self._led_by(self._ascent.begin(bits, num_messages, num_actions), bits[0])

    def start_from(self, state: TrialsState, policy: PerPair, steps: PerLearner) -> TrialsState:
        ascent = self._ascent.start_from(state.running.ascent, policy, steps)
        blocks = (steps / self.steps_per_block(policy)).astype(jnp.int32)
        return self._led_by(ascent, state.seed)._replace(blocks=blocks, pending=state.pending)

    def acting(self, state: TrialsState) -> PerPair:
        return self._ascent.acting(state.running.ascent)

    def rule(self, state: TrialsState) -> Rule:
        return self._ascent.rule(state.running.ascent)

    def _champion(self, state: TrialsState) -> AscentState:
        return where(state.on_trial, state.waiting, _with_trace(state.running, None)).ascent

    def policy(self, state: TrialsState) -> PerPair:
        return self._ascent.policy(self._champion(state))

    def estimates(self, state: TrialsState) -> dict[str, Array]:
        return self._ascent.estimates(self._champion(state))

    def learn_from_sums(self, state: TrialsState, sums: BlockSums) -> TrialsState:
        state = one_kernel(lambda: self._climbed(state, sums))
        if self.idle:
            return state
        steps = state.blocks.astype(jnp.float32) * self.steps_per_block(sums.visits)
        due = (state.running.ascent.clock.age >= state.review) & (state.blocks % REVIEW_EVERY == 0)
        due &= (steps > self.start) & (self.share > 0)
        return if_any(due, lambda: one_kernel(lambda: self._reviewed(state, due)), state)

    def _climbed(self, state: TrialsState, lane_sums: BlockSums) -> TrialsState:
        before, sums = state.running, returns.added_up(lane_sums, self.outline.copies)
        ascent = self._ascent.learn_from_sums(before.ascent, lane_sums)
        reward = sums.passed + before.ascent.critic.mean_reward * sums.steps
        running = Contestant(ascent, record.noted(before.record, reward, sums.ticks, ascent.clock))
        # `init` gives all learners the same seed, so what they go on to meet must tell their challengers apart.
        seed = streams.scrambled(state.seed + sums.visits[0, 0].astype(jnp.uint32) + sums.above.astype(jnp.uint32) + 1)
        return state._replace(running=running, blocks=state.blocks + 1, seed=seed)

    def _reviewed(self, state: TrialsState, due: Flag) -> TrialsState:
        """Where a trial is on, crown the challenger, give it twice as long, or drop it. Elsewhere, start one."""
        running, waiting = _with_trace(state.running, None), state.waiting
        age, blocks = running.ascent.clock.age.astype(jnp.float32), state.blocks.astype(jnp.float32)
        policy, visits = self._ascent.policy(running.ascent), running.ascent.critic.visits
        wins, goes_on = self._verdict(running, waiting, policy, blocks, state.seed)
        opens, ends = due & ~state.on_trial, due & state.on_trial & ~goes_on
        loses, won = ends & ~wins, jnp.where(ends & wins, blocks, state.won)

        start = self.challengers.draw(policy, visits, self.uniform(*policy.shape), self.outline.memory, state.seed)
        clock = Clock.start(blocks * self.x_long, 0 * blocks + self.x_head)
        fresh = _with_trace(Contestant(self._ascent.starting_at(start, clock), record.empty(blocks)), None)
        following = where(opens, fresh, where(loses, waiting, running))

        patience = self.x_patience / self.steps_per_block(policy)
        share = jnp.minimum(self.share * self.outline.memory * jnp.minimum(jnp.sqrt(jnp.maximum(won, patience) / blocks), 1), self.x_barren)
        share = jnp.where(record.is_barren(following.record.total), self.x_barren, share)
        first = self.x_first * (blocks / 100)**self.x_grow
        review = jnp.where(ends, following.ascent.clock.age + age * (1 - share) / share, 2 * age)
        return state._replace(
            # What comes next does not follow from another ascent's steps.
            running=_with_trace(following, jnp.where(opens | loses, 0, state.running.ascent.trace)),
            waiting=where(opens, running, waiting),
            on_trial=opens | state.on_trial & ~ends,
            review=jnp.where(opens, first, jnp.where(due, review, state.review)),
            won=won,
        )

    def _verdict(self, challenger: Contestant, champion: Contestant, policy: PerPair, blocks: PerLearner, seed) -> tuple[Flag, Flag]:
        """Whether the challenger, whose reported `policy` this is, wins; and if not, whether it goes on."""
        age, visits = challenger.ascent.clock.age, champion.ascent.critic.visits
        lead, error = record.lead(challenger.record.total, champion.record.total)
        finishes = challenger.record.total.ticks >= 3
        wins = finishes & (lead > self.win * error) & (age >= self.x_proof * blocks)
        wins |= record.is_barren(champion.record.total) & (challenger.record.total.reward > 0)
        distances = sum_along(jnp.abs(policy - self._ascent.policy(champion.ascent)), 1)[:, 0] / 2
        distance = ratio_or_zero(sum_along(visits * distances, 0), sum_along(visits, 0))[0]
        hopeful = finishes & (lead > -self.hope * error) & (distance > self.distinct) & (age < self.longest * blocks)
        hopeful &= (simplex.uniform(streams.scrambled(~seed)) < self.x_p) | (lead > self.x_lead * error)
        return wins, ~wins & hopeful


def _with_trace(contestant: Contestant, trace: Array | None) -> Contestant:
    return contestant._replace(ascent=contestant.ascent._replace(trace=trace))  # type: ignore[arg-type]
