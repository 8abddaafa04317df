"""The default learner: trials of ascents, with the five settings that are most often wanted."""

import dataclasses

import jax
from jaxtyping import Array

from jaxpomdp.learners.built_in import Setting, setting
from jaxpomdp.learners.default.ascent import Ascent
from jaxpomdp.learners.default.blockwise import Blockwise
from jaxpomdp.learners.default.exploration import Exploration
from jaxpomdp.learners.default.horizon import Horizon
from jaxpomdp.learners.default.returns import BlockSums, Rule
from jaxpomdp.learners.default.step import Step
from jaxpomdp.learners.default.trials import Trials, TrialsState
from jaxpomdp.learners.default.window import Window
from jaxpomdp.numerics.indexing import PerLearner, PerPair

STEP_SIZE = 0.005  # The `step_size` that gives `Step` its default length.
UNIT_STEPS = 1e5


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Default(Blockwise):
    """The paper's method with nothing to tune. The settings are the values at t = 1, block 100, of schedules in t.

    It is short for its `parts`. Build those yourself to reach any other constant, or to swap a part.

    Args:
        step_size: scales the length of every step of the policy.
        horizon: 1 / (1 - γ), which grows as t^(1/4). With 0 it is chosen from the data.
        window: about how many steps the estimates remember. It grows as t.
        floor: the share of actions that are uniformly random. It falls as t^(-1/2), and is more at rare messages.
        trials: the share of the steps that goes to ascents from other starts.
    """

    step_size: Setting = setting(STEP_SIZE)
    horizon: Setting = setting(0.0)
    window: Setting = setting(Window.share * UNIT_STEPS, low=1)
    floor: Setting = setting(Exploration.floor, low=1e-6, high=1)
    trials: Setting = setting(Trials.share, high=0.9)

    @property
    def parts(self) -> Trials:
        ascent = Ascent(
            window=Window(share=self.window / UNIT_STEPS),
            exploration=Exploration(floor=self.floor),
            horizon=Horizon(fixed=self.horizon),
            step=Step(length=self.step_size * (Step.length / STEP_SIZE)),
        )
        return Trials(ascent=ascent, share=self.trials, outline=self.outline)

    def _first_state(self, uniform: PerPair) -> TrialsState:
        return self.parts._first_state(uniform)

    def started(self, policy: PerPair, blocks: PerLearner) -> TrialsState:
        return self.parts.started(policy, blocks)

    def behaviour(self, state: TrialsState) -> PerPair:
        return self.parts.behaviour(state)

    def rule(self, state: TrialsState) -> Rule:
        return self.parts.rule(state)

    def learn_from_sums(self, state: TrialsState, sums: BlockSums) -> TrialsState:
        return self.parts.learn_from_sums(state, sums)

    def policy(self, state: TrialsState) -> PerPair:
        return self.parts.policy(state)

    def estimates(self, state: TrialsState) -> dict[str, Array]:
        return self.parts.estimates(state)
