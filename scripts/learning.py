"""How well the default learns, beside the paper's algorithms and tuned baselines. docs/learning.md has the method.

    python -m scripts.learning [--public FOLDER] [--seeds N] [PART ...]

With a folder of the public .pomdp files it covers them all; without, those that are built in.
"""

import argparse
import dataclasses
import functools
import warnings
from pathlib import Path
from typing import Any

import numpy as np

import jaxpomdp
from jaxpomdp import Model, exact
from jaxpomdp.learners import Batch, Default, Olpomdp, Online, QLearning, Sarsa
from jaxpomdp.models.catalog import BUILT_IN
from jaxpomdp.report import Table

NAMED = ["1d", "4x3", "cheese", "shuttle", "loadunload", "parr95", "tiger", "voicemail", "hallway"]
WITH_MEMORY = ["cheese", "loadunload", "4x3", "shuttle"]
LENGTHS = (10**5, 10**6)
TUNING_SEEDS = 16
EXPLORATIONS = [0.02, 0.1, 0.3, 0.6, 0.9]
GRIDS: dict[str, Any] = {
    "online": Online(step_size=[1e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 0.1]),
    "batch": Batch(step_size=[0.02, 0.05, 0.15, 0.4], period=[1000, 5000, 20_000]),
    "sarsa": Sarsa(step_size=[1e-3, 1e-2, 0.1], trace_decay=[0.8, 0.97], exploration=EXPLORATIONS),
    "q-learning": QLearning(step_size=[1e-3, 1e-2, 0.1], discount=[0.9, 0.99], exploration=EXPLORATIONS),
    "olpomdp": Olpomdp(step_size=[3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 0.1, 0.3, 1], trace_decay=[0.8, 0.9, 0.97]),
}
# Seeds from 1000 up were not among those that the default's constants were fitted on.
FAMILIES: dict[str, dict[str, Any]] = {
    "plain": {},
    "slow: stays put 9 times in 10": {"stay": 0.9},
    "slow: short moves on a ring": {"states": 24, "messages": 6, "reach": 2, "stay": 0.5},
    "16 actions": {"actions": 16},
    "many local maxima: certain moves": {"branching": 1, "noise": 0.02},
    "50 states, 12 messages": {"states": 50, "actions": 5, "messages": 12},
}
MEMBERS = range(1000, 1005)


@functools.cache
def ends_of_scale(model: Model) -> tuple[float, float]:
    solution = exact.solve(model)
    return solution.uniform, solution.best.value


def score(model: Model, average_reward: np.ndarray) -> np.ndarray:
    uniform, best = ends_of_scale(model)
    return np.nan_to_num((average_reward - uniform) / (best - uniform), nan=-np.inf)


def summary(scores: np.ndarray) -> str:
    return f"{np.median(scores):.3f} ({np.quantile(scores, 0.1):.3f})"


@functools.cache
def default_scores(model: Model, seeds: int, steps: int) -> dict[int, np.ndarray]:
    result = jaxpomdp.sweep(model, Default(), seeds, steps, test_steps=0)
    return dict(zip(result.steps.tolist(), score(model, result.curve).T, strict=True))


def medians(model: Model, learner: Any, seeds: int, steps: int, seed: int) -> np.ndarray:
    """Median scores [greedy, *grid]. An action-value method is also scored by its greedy policy."""
    result = jaxpomdp.sweep(model, learner, seeds, steps, seed=seed, test_steps=0)
    rewards = [result.average_reward]
    if isinstance(learner, Sarsa | QLearning):
        rewards.append(exact.average_reward(model, np.eye(model.num_actions)[result.policy.argmax(axis=-1)]))
    return np.median(score(model, np.array(rewards)), axis=-1)


def baseline(models: list[Model], grid: Any, seeds: int, steps: int) -> tuple[list[float], list[float], str]:
    """Choose settings on a few seeds, then measure on fresh ones: at the best single setting, and tuned per model."""
    tuning = np.array([medians(model, grid, TUNING_SEEDS, steps, seed=1) for model in models])
    axes = {name: values for name, values in dataclasses.asdict(grid).items() if isinstance(values, list)}

    def best(table: np.ndarray) -> tuple[int, Any]:
        greedy, *point = np.unravel_index(table.argmax(), table.shape)
        return int(greedy), dataclasses.replace(
            grid, **{name: axes[name][i] for name, i in zip(axes, point, strict=True)}
        )

    @functools.cache
    def measured(model: Model, learner: Any) -> np.ndarray:
        return medians(model, learner, seeds, steps, seed=0)

    greedy, single = best(tuning.mean(axis=0))
    tuned = [measured(model, own)[kind] for model, (kind, own) in zip(models, map(best, tuning), strict=True)]
    setting = ", ".join(f"{name}={getattr(single, name):g}" for name in axes) + ", greedy" * greedy
    return [measured(model, single)[greedy] for model in models], tuned, setting


def show(title: str, header: list[str], rows: list[list[str]]) -> None:
    print(f"\n{title}\n\n{Table(header, rows).markdown()}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help="default, families or baselines; all if none is named")
    parser.add_argument("--public", type=Path)
    parser.add_argument("--seeds", type=int, default=256)
    options = parser.parse_args()
    if unknown := set(options.parts) - {"default", "families", "baselines"}:
        parser.error(f"there is no part {unknown.pop()!r}")
    warnings.simplefilter("ignore", jaxpomdp.SweepWarning)
    sources = {name: options.public / f"{name}.pomdp" if options.public else name for name in NAMED}
    named = {name: jaxpomdp.load(source) for name, source in sources.items() if options.public or name in BUILT_IN}
    models, seeds = list(named.values()), options.seeds

    if "default" in options.parts or not options.parts:
        remembering = [jaxpomdp.with_memory(named[name], 2) for name in WITH_MEMORY if name in named]
        runs = [
            (model, default_scores(model, seeds, 10**7 if model in models else 10**6)) for model in models + remembering
        ]
        rows = [[model.name, *(summary(run[t]) if t in run else "" for t in (*LENGTHS, 10**7))] for model, run in runs]
        show("The default: median score (10th percentile)", ["model", "10⁵ steps", "10⁶", "10⁷"], rows)

    if "families" in options.parts or not options.parts:
        rows = []
        for name, settings in FAMILIES.items():
            members = [jaxpomdp.random_model(seed=seed, **settings) for seed in MEMBERS]
            each = [default_scores(model, seeds, 10**6) for model in members]
            pooled = (summary(np.concatenate([run[steps] for run in each])) for steps in LENGTHS)
            rows.append([name, *pooled, " ".join(f"{np.median(run[10**6]):.2f}" for run in each)])
        show("The default on random models", ["family", "10⁵ steps", "10⁶", "each model's median at 10⁶"], rows)

    if "baselines" in options.parts or not options.parts:
        for steps in LENGTHS:
            ours = [np.median(default_scores(model, seeds, LENGTHS[-1])[steps]) for model in models]
            found = {name: baseline(models, grid, seeds, steps) for name, grid in GRIDS.items()}
            table = np.array(
                [[*ours], *(column for single, tuned, _ in found.values() for column in (single, tuned))]
            ).T
            rows = [
                [name, f"{row[0]:.3f}", *(f"{single:.3f} / {tuned:.3f}" for single, tuned in row[1:].reshape(-1, 2))]
                for name, row in zip([*named, "mean"], [*table, table.mean(axis=0)], strict=True)
            ]
            rows.append(["best single setting", "", *(setting for *_, setting in found.values())])
            title = f"Median score after {steps:,} steps: best single setting / tuned per model"
            show(title, ["model", "default", *GRIDS], rows)


if __name__ == "__main__":
    main()
