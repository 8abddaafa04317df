"""One gradient ascent: the paper's estimator and its projected step, put together from parts."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxpomdp.learners.default import returns
from jaxpomdp.learners.default.blockwise import Blockwise, Pending
from jaxpomdp.learners.default.critic import Critic, CriticState
from jaxpomdp.learners.default.exploration import Exploration
from jaxpomdp.learners.default.horizon import Horizon, Trust, trusted_noise
from jaxpomdp.learners.default.report import Report
from jaxpomdp.learners.default.returns import BlockSums, Rule, Trace
from jaxpomdp.learners.default.scale import Scale
from jaxpomdp.learners.default.step import Step, StepState
from jaxpomdp.learners.default.window import UNIT, Clock, Recent, Window
from jaxpomdp.numerics.indexing import PerLearner, PerPair, ratio_or_zero, sum_along
from jaxpomdp.numerics.streams import Words
from jaxpomdp.numerics.xla import one_kernel
from jaxpomdp.protocols import State, declares


class AscentState(NamedTuple):
    clock: Clock
    critic: CriticState
    horizon: Recent
    scale: Recent
    step: StepState
    report: Recent
    trace: Trace
    pending: Pending = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Ascent(Blockwise):
    """A learner that climbs to a local maximum. Any part can be swapped, and any field of a part can be a list.

    After each block the `critic` estimates a gradient for each of several horizons, `horizon` blends them, `scale`
    gives the blend a unit, and `step` moves the policy. `exploration` makes the policy that acts, `report` the one
    that is scored, and `window` says how much of the past they all remember.
    """

    trusted = True

    window: Window = Window()
    exploration: Exploration = Exploration()
    critic: Critic = Critic()
    horizon: Horizon = Horizon()
    scale: Scale = Scale()
    step: Step = Step()
    report: Report = Report()

    @property
    def fusable(self) -> bool:  # type: ignore[override]
        parts = (self.window, self.exploration, self.critic, self.horizon, self.scale, self.step, self.report)
        return all(declares(part, "fusable") for part in parts)

    def starting_at(self, policy: PerPair, clock: Clock) -> AscentState:
        """An ascent from this policy that has no data yet."""
        messages, actions, *learners = policy.shape
        return AscentState(
            clock=clock,
            critic=self.critic.init(policy, jnp.zeros_like(clock.born)),
            horizon=self.horizon.init(policy),
            scale=self.scale.init(policy),
            step=self.step.init(policy),
            report=self.report.init(policy),
            trace=jnp.zeros((messages, actions, self.outline.copies, *learners), jnp.float32),
        )

    def begin(self, bits: Words, num_messages: int, num_actions: int) -> AscentState:
        zero = jnp.zeros(bits[0].shape, jnp.float32)
        return self.starting_at(self.uniform(num_messages, num_actions, *zero.shape), Clock.start(zero, zero))

    def start_from(self, state: State, policy: PerPair, steps: PerLearner) -> AscentState:
        """Its steps are as short as by then, and no longer than at t = 1, or noise would undo the policy."""
        blocks = jnp.maximum(jnp.floor(steps / self.steps_per_block(policy)), UNIT)
        return self.starting_at(policy, Clock.start(blocks, blocks))._replace(pending=state.pending)

    def _behaviour(self, state: AscentState) -> PerPair:
        policy = state.step.policy
        return self.exploration.behaviour(policy, self.uniform(*policy.shape), state.critic.counts.total, state.clock)

    def _lanes(self, table: Array) -> Array:
        return jnp.tile(table, self.outline.copies) if self.outline.copies > 1 else table

    def acting(self, state: AscentState) -> PerPair:
        return self._lanes(self._behaviour(state))

    def rule(self, state: AscentState) -> Rule:
        rule = Rule(
            discounts=self.horizon.discounts(state.clock, self.episodic),
            centre=state.critic.mean_reward,
            self_centred=((state.clock.age == 0) & (not self.episodic)).astype(jnp.float32),
            baseline=state.critic.value,
            weights=ratio_or_zero(state.step.policy, self._behaviour(state)),
        )
        return Rule(*map(self._lanes, rule))

    def _trust(self, state: AscentState) -> Trust:
        return self.horizon.trust(state.horizon, state.clock, state.critic.counts.total.above / state.clock.remembered)

    def learn_from_sums(self, state: AscentState, sums: BlockSums) -> AscentState:
        return one_kernel(lambda: self._improved(state, sums))

    def _improved(self, state: AscentState, lane_sums: BlockSums) -> AscentState:
        policy, behaviour, clock = state.step.policy, self._behaviour(state), self.window.tick(state.clock)
        weights = ratio_or_zero(policy, behaviour)
        sums, late, trace = returns.pooled(lane_sums, state.trace, behaviour, weights)
        gradients = self.critic.gradients(state.critic, sums, late, behaviour, weights)
        state = state._replace(
            clock=clock,
            critic=self.critic.counted(state.critic, sums, clock),
            horizon=self.horizon.update(state.horizon, gradients, clock),
            trace=trace,
        )
        trust = self._trust(state)
        gradient = sum_along(trust * gradients, 0)[0]
        squares = self.scale.update(
            state.scale, gradient, trusted_noise(trust, sum_along(gradients[1:] ** 2, 2)), clock
        )
        trusted = trusted_noise(trust, state.horizon.total.squares)
        scale = self.scale.scale(squares, policy, state.critic.visits, trusted, clock)
        step = self.step.update(state.step, gradient, scale, behaviour, self.offered(policy.shape), clock)
        return state._replace(
            critic=self.critic.update(state.critic, sums, late, weights, trust, clock, self.episodic),
            scale=squares,
            step=step,
            report=self.report.update(state.report, step.policy, clock),
        )

    def policy(self, state: AscentState) -> PerPair:
        """An ascent that has lately ended no episode has no grounds to give an action up, and may circle without it."""
        is_lost = (state.clock.age > 0) & (state.critic.counts.total.ticks == 0)
        reported = self.report.policy(state.report, state.step.policy, state.clock)
        return jnp.where(is_lost, self._behaviour(state), reported) if self.episodic else reported

    def estimates(self, state: AscentState) -> dict[str, Array]:
        """The horizon is the sum of the blend's weights on a steady reward, as a mean over the visits."""
        rungs = jnp.diff(self.horizon.ladder(state.clock), axis=0, prepend=0)
        horizons = (self._trust(state)[:, :, 0] * rungs[:, None]).sum(axis=0)
        horizon = jnp.average(horizons, axis=0, weights=state.critic.visits + 1)
        return {"V": state.critic.value, "Q": state.critic.action_value, "horizon": horizon}
