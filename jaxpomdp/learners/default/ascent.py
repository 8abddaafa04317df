"""One gradient ascent: the paper's estimator and its projected step, put together from parts."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxpomdp.learners.built_in import part
from jaxpomdp.learners.default import returns
from jaxpomdp.learners.default.blockwise import Blockwise, Pending
from jaxpomdp.learners.default.critic import Critic, CriticState
from jaxpomdp.learners.default.exploration import Exploration
from jaxpomdp.learners.default.horizon import Evidence, Horizon
from jaxpomdp.learners.default.report import Report
from jaxpomdp.learners.default.returns import BlockSums, Rule, Trace
from jaxpomdp.learners.default.scale import Scale
from jaxpomdp.learners.default.step import Step
from jaxpomdp.learners.default.window import Clock, Recent, Window
from jaxpomdp.numerics.indexing import PerLearner, PerPair, ratio_or_zero, sum_along
from jaxpomdp.numerics.xla import own_loop


class AscentState(NamedTuple):
    clock: Clock
    critic: CriticState
    horizon: Evidence
    scale: Recent
    point: PerPair  # See `Step`.
    report: Recent
    trace: Trace
    pending: Pending = None

    @property
    def policy(self) -> PerPair:
        """π"""
        return jnp.maximum(self.point, 0)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Ascent(Blockwise):
    """A learner that climbs to a local maximum. Any part can be swapped, and any field of a part can be a list.

    After each block the `critic` estimates a gradient for each of several horizons, `horizon` blends them, `scale`
    gives the blend a unit, and `step` moves the policy. `exploration` makes the policy that acts, `report` the one
    that is scored, and `window` says how much of the past they all remember.

    Alone it hands in a policy with exact zeros that it has never run. `Trials` runs that policy first.

    Args:
        window, exploration, critic, horizon, scale, step, report: the parts, each of the class of that name.
    """

    window: Window = part(Window())
    exploration: Exploration = part(Exploration())
    critic: Critic = part(Critic())
    horizon: Horizon = part(Horizon())
    scale: Scale = part(Scale())
    step: Step = part(Step())
    report: Report = part(Report())

    def started(self, policy: PerPair, blocks: PerLearner) -> AscentState:
        messages, actions, *learners = policy.shape
        return AscentState(
            clock=Clock.start(blocks),
            critic=self.critic.init(policy),
            horizon=self.horizon.init(policy),
            scale=self.scale.init(policy),
            point=policy,
            report=self.report.init(policy),
            trace=jnp.zeros((messages, actions, self.outline.copies, *learners), jnp.float32),
        )

    def behaviour(self, state: AscentState) -> PerPair:
        visits = state.clock.total(state.critic.visits)
        return self.exploration.behaviour(state.policy, self.uniform(*state.point.shape), visits, state.clock)

    def rule(self, state: AscentState) -> Rule:
        return Rule(
            discounts=self.horizon.discounts(state.clock, self.episodic),
            centre=state.critic.mean_reward,
            self_centred=((state.clock.age == 0) & (not self.episodic)).astype(jnp.float32),
            baseline=state.critic.value,
            weights=ratio_or_zero(state.policy, self.behaviour(state)),
        )

    def learn_from_sums(self, state: AscentState, sums: BlockSums) -> AscentState:
        # `own_loop` changes no value. It keeps the compiler from working one out again for each of its uses.
        clock, behaviour = own_loop(lambda: (self.window.tick(state.clock), self.behaviour(state)))
        weights = own_loop(lambda: ratio_or_zero(state.policy, behaviour))
        sums, late, trace = returns.pooled(sums, state.trace, behaviour, weights)
        critic = own_loop(lambda: self.critic.counted(state.critic, sums, clock))
        gradients = own_loop(lambda: self.critic.gradients(critic, sums, late, behaviour, weights))
        evidence = self.horizon.update(state.horizon, gradients, clock)
        trust = own_loop(lambda: self.horizon.trust(evidence, clock))
        gradient = own_loop(lambda: sum_along(trust * gradients, 0)[0])
        squares = self.scale.update(state.scale, gradient, clock)
        scale = self.scale.scale(squares, state.policy, clock.total(critic.visits), clock)
        point = own_loop(
            lambda: self.step.update(state.point, gradient, scale, behaviour, self.uniform(*scale.shape), clock)
        )
        critic = self.critic.update(critic, sums, late, behaviour, weights, trust, clock, self.episodic)
        return AscentState(
            clock, critic, evidence, squares, point, self.report.update(state.report, point, clock), trace
        )

    def policy(self, state: AscentState) -> PerPair:
        return self.report.policy(state.report, state.policy, state.clock)

    def estimates(self, state: AscentState) -> dict[str, Array]:
        """V is Q's mean under π. The horizon is the sum of the blend's weights on a steady reward, over the visits."""
        rungs = jnp.diff(self.horizon.ladder(state.clock), axis=0, prepend=0)
        horizons = (self.horizon.trust(state.horizon, state.clock)[:, :, 0] * rungs[:, None]).sum(axis=0)
        horizon = jnp.average(horizons, axis=0, weights=state.clock.total(state.critic.visits) + 1)
        action_value = state.critic.action_value
        return {"V": (state.policy * action_value).sum(axis=1), "Q": action_value, "horizon": horizon}
