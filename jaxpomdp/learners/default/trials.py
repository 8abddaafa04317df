"""Trials of other ascents, since one ascent finds only a local maximum."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxpomdp.learners.built_in import Setting, setting
from jaxpomdp.learners.default import record, returns
from jaxpomdp.learners.default.ascent import Ascent, AscentState
from jaxpomdp.learners.default.blockwise import Blockwise, Pending
from jaxpomdp.learners.default.challengers import Challengers
from jaxpomdp.learners.default.returns import BlockSums, Rule
from jaxpomdp.learners.default.window import Clock, Recent
from jaxpomdp.numerics import streams
from jaxpomdp.numerics.indexing import Bits, PerLearner, PerMessage, PerPair, ratio_or_zero, sum_along, where
from jaxpomdp.numerics.streams import Words
from jaxpomdp.numerics.xla import if_any, one_kernel
from jaxpomdp.protocols import Flag, declares

# Steps between reviews, and so the length of the shortest trial. Learners side by side decide together, and skip that
# work in between.
REVIEW_STEPS = 4000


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
    """Runs an `ascent`, the champion, and after `start` steps of it now and then another, the challenger, in its place.

    A challenger is reviewed whenever its age has doubled. With its lead in standard errors, it
        replaces the champion   if the lead is above `win`, and it is `proof` times as old as the run;
        goes on                 if the lead is above 1;
        is dropped              if it is below -`hope`, or the two policies are within `distinct` of each other;
        and otherwise goes on by the toss of a coin.
    So trials of all lengths get about the same time, and nothing need know how long a climb takes. Among
    the many young challengers some lead by luck, or have not yet met their rare losses. The age keeps those out.

    Challengers get the share min(`share` · K² · √min(max(`patience`, s) / t, 1), `most`) of the steps, where t counts
    steps, s is the step of the last win, and K the memory's states. They get `most` while the champion has been paid
    nothing at all.
    """

    trusted = True

    ascent: Ascent = Ascent()
    challengers: Challengers = Challengers()
    share: Setting = setting(0.25, high=0.9)
    start: Setting = setting(1e5)
    patience: Setting = setting(1e6, low=1)
    most: Setting = setting(0.75, low=0.01, high=0.99)
    win: Setting = setting(2.0)
    proof: Setting = setting(0.02)
    hope: Setting = setting(7.0)
    distinct: Setting = setting(0.15, high=1)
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

    def _review_blocks(self, table: PerPair) -> int:
        return max(2, REVIEW_STEPS // self.steps_per_block(table))

    def _led_by(self, ascent: AscentState, seed: Bits) -> TrialsState:
        zero, blocks = jnp.zeros_like(ascent.clock.born), ascent.clock.born.astype(jnp.int32)
        first = Contestant(ascent, record.empty(zero))
        review = zero + self.start / self.steps_per_block(ascent.step.policy) + 1
        return TrialsState(first, _with_trace(first, None), blocks, zero > 0, review, zero, seed)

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
        due = (state.running.ascent.clock.age >= state.review) & (state.blocks % self._review_blocks(sums.visits) == 0)
        due &= self.share > 0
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
        policy = self._ascent.policy(running.ascent)
        wins, goes_on = self._verdict(running, waiting, policy, state.seed)
        opens, ends = due & ~state.on_trial, due & state.on_trial & ~goes_on
        loses, won = ends & ~wins, jnp.where(ends & wins, blocks, state.won)
        challenger = self._challenger(policy, running.ascent.critic.visits, blocks, state.seed)
        following = where(opens, challenger, where(loses, waiting, running))

        share = self._share(following, won, blocks, self.steps_per_block(policy))
        review = jnp.where(ends, following.ascent.clock.age + age * (1 - share) / share, 2 * age)
        return state._replace(
            # What comes next does not follow from another ascent's steps.
            running=_with_trace(following, jnp.where(opens | loses, 0, state.running.ascent.trace)),
            waiting=where(opens, running, waiting),
            on_trial=opens | state.on_trial & ~ends,
            review=jnp.where(opens, 1, jnp.where(due, review, state.review)),
            won=won,
        )

    def _challenger(self, champion: PerPair, visits: PerMessage, blocks: PerLearner, seed: Bits) -> Contestant:
        policy = self.challengers.draw(champion, visits, self.uniform(*champion.shape), self.outline.memory, seed)
        clock = Clock.start(blocks, jnp.zeros_like(blocks) + self.challengers.head_start)
        return _with_trace(Contestant(self._ascent.starting_at(policy, clock), record.empty(blocks)), None)

    def _verdict(self, challenger: Contestant, champion: Contestant, policy: PerPair, seed: Bits) -> tuple[Flag, Flag]:
        """Whether the challenger, whose reported `policy` this is, wins; and if not, whether it goes on."""
        earned, visits = challenger.record.total, challenger.ascent.critic.visits
        lead, error = record.lead(earned, champion.record.total)
        measured = earned.ticks >= 3  # Fewer episodes give no standard error.
        is_proven = challenger.ascent.clock.age >= self.proof * challenger.ascent.clock.born
        wins = measured & is_proven & (lead > self.win * error)
        wins |= record.is_barren(champion.record.total) & (earned.reward > 0)
        distances = sum_along(jnp.abs(policy - self._ascent.policy(champion.ascent)), 1)[:, 0] / 2
        distance = ratio_or_zero(sum_along(visits * distances, 0), sum_along(visits, 0))[0]
        heads = streams.scrambled(~seed) % 2 == 0
        # Copies shrink the error without giving a challenger more turns to climb, so its lag is judged as without them.
        longer = self._review_blocks(policy) * self.steps_per_block(policy) / REVIEW_STEPS
        hopeful = (lead > -self.hope * math.sqrt(longer) * error) & (distance > self.distinct)
        return wins, ~wins & measured & ((lead > error) | hopeful & heads)

    def _share(self, champion: Contestant, won: PerLearner, blocks: PerLearner, steps_per_block: int) -> PerLearner:
        eagerness = jnp.sqrt(jnp.minimum(jnp.maximum(self.patience / steps_per_block, won) / blocks, 1))
        share = jnp.minimum(self.share * self.outline.memory**2 * eagerness, self.most)
        return jnp.where(record.is_barren(champion.record.total), self.most, share)


def _with_trace(contestant: Contestant, trace: Array | None) -> Contestant:
    return contestant._replace(ascent=contestant.ascent._replace(trace=trace))  # type: ignore[arg-type]
