"""Each mechanism of the default switched off in turn, over the design half.

Most are switched off by a setting. For the others a part is swapped for one with a switch, which is 1 or 0. So all
variants of the learner run side by side, in one program for each task.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpomdp.learners.default import Ascent, Challengers, Exploration, Horizon, Report, Trials
from scripts.learning import suite
from scripts.learning.common import Sizes
from scripts.learning.scoring import on_all_cores, scored
from scripts.timing import Row, show

NEVER = 1e9


def part(kind: Any) -> Any:
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, kw_only=True)(kind))


@part
class SwitchedExploration(Exploration):
    if_rare: float = 1.0

    def behaviour(self, policy: Any, uniform: Any, visits: Any, clock: Any) -> Any:
        return super().behaviour(policy, uniform, visits * self.if_rare, clock)


@part
class SwitchedHorizon(Horizon):
    by_evidence: float = 1.0

    def earned(self, state: Any, clock: Any) -> Any:
        return super().earned(state, clock) * self.by_evidence


@part
class SwitchedReport(Report):
    averages: float = 1.0

    def policy(self, state: Any, latest: Any, clock: Any) -> Any:
        return jnp.where(self.averages, super().policy(state, latest, clock), latest)


@part
class SwitchedAscent(Ascent):
    weighs: float = 1.0
    centres: float = 1.0

    def rule(self, state: Any) -> Any:
        rule = super().rule(state)
        return rule._replace(weights=jnp.where(self.weighs, rule.weights, 1))

    def learn_from_sums(self, state: Any, sums: Any) -> Any:
        state = super().learn_from_sums(state, sums)
        value, mean_reward = self.centres * state.critic.value, self.centres * state.critic.mean_reward
        return state._replace(critic=state.critic._replace(value=value, mean_reward=mean_reward))


@part
class SwitchedChallengers(Challengers):
    graphs: float = 1.0

    def draw(self, taken: Any, uniform: Any, memory: int, seed: Any) -> Any:
        draw = super().draw
        return jnp.where(self.graphs, *(draw(taken, uniform, states, seed) for states in (memory, 1)))


@part
class SwitchedTrials(Trials):
    doubts: float = 1.0

    def _findings(self, state: Any) -> Any:
        found = super()._findings(state)
        return found._replace(is_doubted=found.is_doubted & (self.doubts > 0))


SWITCHED = SwitchedTrials(
    ascent=SwitchedAscent(exploration=SwitchedExploration(), horizon=SwitchedHorizon(), report=SwitchedReport()),
    challengers=SwitchedChallengers(),
)
VARIANTS: dict[str, dict[str, float]] = {
    "Nothing": {},
    "Forgetting old blocks": {"ascent.window.share": NEVER},
    "Exploration": {"ascent.exploration.floor": 1e-6},
    "More exploration at rare messages": {"ascent.exploration.if_rare": 0},
    "Importance weights on rewards": {"ascent.weighs": 0},
    "The baselines V and R": {"ascent.centres": 0},
    "Long horizons, where there is evidence": {"ascent.horizon.by_evidence": 0},
    "Doubt of that evidence": {"ascent.horizon.doubt": 0},
    "A short horizon that needs no evidence": {"ascent.horizon.first": 1},
    "Pooling the scale over the table": {"ascent.scale.pooling": 0},
    "Steps that shorten": {"ascent.step.patience": NEVER},
    "The pull towards the uniform policy": {"ascent.step.pull": 0},
    "The head start in that pull": {"ascent.step.head_start": 1},
    "Proposing a mean of policies": {"ascent.report.averages": 0},
    "Testing the proposed policy": {"doubts": 0},
    "Needing a lead on the uniform policy": {"gain": 0},
    "Challengers": {"share": 0},
    "Challengers that write memory by a sparse graph": {"challengers.graphs": 0},
}


def table(sizes: Sizes) -> None:
    """All rows run the same seeds, so the error is that of the paired differences."""
    seeds, lengths = max(2, 2 * sizes.seeds // 3 + 1), [sizes.steps(1e5), sizes.steps(1e6)]
    tasks = sizes.some([task for task in suite.tasks(suite.DESIGN, sizes.folders) if task.is_small])
    found = on_all_cores(lambda task: scored(task, SWITCHED, seeds, lengths, list(VARIANTS.values())), tasks)
    scores = np.array([each.clipped for each in found])  # [task, length, variant, seed]
    harmed = np.array([each.harmed[-1] for each in found if not each.task.is_excused])
    rows = []
    for variant, name in enumerate(VARIANTS):
        changes = scores[:, -1, variant] - scores[:, -1, 0]
        error, losses = np.sqrt(changes.var(axis=1, ddof=1).mean() / changes.size), -changes.mean(axis=1)
        row: Row = {"switched off": name}
        row |= {f"mean at {steps:,}": f"{scores[:, at, variant].mean():.3f}" for at, steps in enumerate(lengths)}
        row |= {"change": f"{changes.mean():+.3f} ± {error:.3f}", "below uniform": f"{harmed[:, variant].mean():.1%}"}
        worst = f"{losses.max():.2f} on {tasks[losses.argmax()].label}"
        rows.append(row | {"greatest loss": worst if losses.max() > 0 else ""})
    show(f"Scores of {seeds} seeds on each of {len(tasks)} tasks", rows)
