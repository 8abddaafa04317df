"""Each mechanism of the default switched off in turn, over the design half.

Most are switched off by a setting. For the others a part is swapped for one with a switch, which is 1 or 0. So all
variants of the learner run side by side, in one program for each task.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpomdp.learners.default import Ascent, Challengers, Exploration, Horizon, Report, Scale, Trials
from jaxpomdp.rollouts.settings import replaced, settings_of
from scripts.learning import suite
from scripts.learning.common import Sizes
from scripts.learning.scoring import on_all_cores, scored
from scripts.timing import Row, show

NEVER = 1e9


def part(kind: Any) -> Any:
    kind.fusable = True
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, kw_only=True)(kind))


@part
class SwitchedExploration(Exploration):
    if_rare: float = 1.0
    if_lost: float = 1.0

    def behaviour(self, policy: Any, uniform: Any, counts: Any, clock: Any) -> Any:
        visits, ticks = counts.visits * self.if_rare, jnp.where(self.if_lost, counts.ticks, NEVER)
        return super().behaviour(policy, uniform, counts._replace(visits=visits, ticks=ticks), clock)


@part
class SwitchedHorizon(Horizon):
    by_evidence: float = 1.0
    by_wait: float = 1.0

    def earned(self, state: Any, clock: Any) -> Any:
        return super().earned(state, clock) * self.by_evidence

    def trust(self, state: Any, clock: Any, above: Any) -> Any:
        return super().trust(state, clock, jnp.where(self.by_wait, above, 1))


@part
class SwitchedScale(Scale):
    rises: float = 1.0

    def scale(self, state: Any, policy: Any, visits: Any, trusted: Any, clock: Any) -> Any:
        return super().scale(state, policy, visits, trusted * self.rises, clock)


@part
class SwitchedReport(Report):
    averages: float = 1.0

    def policy(self, state: Any, latest: Any, clock: Any) -> Any:
        return jnp.where(self.averages, super().policy(state, latest, clock), latest)


@part
class SwitchedAscent(Ascent):
    weighs: float = 1.0

    def rule(self, state: Any) -> Any:
        rule = super().rule(state)
        return rule._replace(weights=jnp.where(self.weighs, rule.weights, 1))


@part
class SwitchedChallengers(Challengers):
    graphs: float = 1.0

    def draw(self, champion: Any, visits: Any, uniform: Any, memory: int, seed: Any) -> Any:
        draw = super().draw
        return jnp.where(self.graphs, *(draw(champion, visits, uniform, states, seed) for states in (memory, 1)))


SWITCHED = Trials(
    ascent=SwitchedAscent(
        exploration=SwitchedExploration(), horizon=SwitchedHorizon(), scale=SwitchedScale(), report=SwitchedReport()
    ),
    challengers=SwitchedChallengers(),
)
VARIANTS: dict[str, dict[str, float]] = {
    "Nothing": {},
    "Forgetting": {"ascent.window.share": NEVER},
    "The floor": {"ascent.exploration.floor": 1e-6},
    "Exploring more at rare messages": {"ascent.exploration.if_rare": 0},
    "Exploring more when no episode ends": {"ascent.exploration.if_lost": 0},
    "Keeping exploration out of returns": {"ascent.weighs": 0},
    "The baselines V and R": {"ascent.critic.rate": 0},
    "Horizons above 100": {"ascent.horizon.ratio": 2.7},
    "Evidence for a horizon": {"ascent.horizon.by_evidence": 0},
    "Doubt of long horizons": {"ascent.horizon.doubt": 0},
    "A first horizon without evidence": {"ascent.horizon.first": 1},
    "Keeping that while rewards are rare": {"ascent.horizon.by_wait": 0},
    "Pooling the scale": {"ascent.scale.pooling": 0},
    "A scale that rises with trust": {"ascent.scale.rises": 0},
    "Steps that shorten": {"ascent.step.decay": 0},
    "The debt": {"ascent.step.memory": 1e-3},
    "Reporting a mean": {"ascent.report.averages": 0},
    "Leaving out what was given up": {"ascent.report.given_up": 0},
    "Trials": {"share": 0},
    "Waiting before the first trial": {"start": 0},
    "More trials when unpaid, or with memory": {"most": Trials.share},
    "A margin to win": {"win": 0},
    "An age to win": {"proof": 0},
    "Dropping the hopeless": {"hope": NEVER},
    "Dropping the champion's like": {"distinct": -1},
    "A challenger's head start": {"challengers.head_start": 0},
    "Sparse graphs": {"challengers.graphs": 0},
}


def table(sizes: Sizes) -> None:
    """A score counts as at least -1, so that one seed cannot outweigh all others. All rows run the same seeds."""
    seeds, lengths = max(1, sizes.seeds // 5), [sizes.steps(1e4), sizes.steps(1e6)]
    usual = {name: value for name, (_, value) in settings_of(SWITCHED).items()}
    lanes = {
        name: np.repeat([variant.get(name, usual[name]) for variant in VARIANTS.values()], seeds) for name in usual
    }
    learner = replaced(SWITCHED, {name: np.float32(values) for name, values in lanes.items()})
    tasks = sizes.some(list(suite.tasks(suite.DESIGN, sizes.folders)))
    found = on_all_cores(lambda task: scored(task, learner, np.tile(np.arange(seeds), len(VARIANTS)), lengths), tasks)
    scores = np.array([result.scores.clip(-1) for result in found]).reshape(
        len(tasks), len(lengths), len(VARIANTS), seeds
    )
    rows = []
    for name, variant_scores in zip(VARIANTS, np.moveaxis(scores, 2, 0), strict=True):
        losses = (scores[:, -1, 0] - variant_scores[:, -1]).mean(axis=-1)
        worst = tasks[losses.argmax()]
        label = worst.model.name if worst.group == suite.NAMED else f"{worst.group}: {worst.model.name}"
        row: Row = {"switched off": name}
        row |= {f"mean at {steps:,}": f"{variant_scores[:, point].mean():.3f}" for point, steps in enumerate(lengths)}
        rows.append(row | {"greatest loss": f"{losses.max():.2f}", "on": label if losses.max() > 0 else ""})
    show(f"Scores of {seeds} seeds on each of {len(tasks)} tasks", rows)
