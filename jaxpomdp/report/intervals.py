"""Statistics over seeds. A failed learner (NaN) counts as worse than any other, so that it is never left out."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import special

from jaxpomdp.results.result import Result
from jaxpomdp.results.study import Study

LEVEL = 0.95


class Interval(NamedTuple):
    value: float
    low: float
    high: float


def ranked(values: np.ndarray) -> np.ndarray:
    return np.sort(np.where(np.isnan(values), -np.inf, values), axis=-1)


def quantile(values: Float[np.ndarray, " seeds"], level: float) -> float:
    return float(np.quantile(ranked(values), level, method="nearest"))


def median_interval(values: Float[np.ndarray, " seeds"]) -> Interval:
    """The median, with a 95% interval from order statistics. Under 6 values have none, and get their range."""
    ordered, count = ranked(np.ravel(values)), np.size(values)
    outside = max(int(np.searchsorted(special.bdtr(np.arange(count), count, 0.5), (1 - LEVEL) / 2, "right")) - 1, 0)
    return Interval(float(np.median(ordered)), float(ordered[outside]), float(ordered[-1 - outside]))


def interquartile_mean(values: Float[np.ndarray, "*rest values"]) -> Float[np.ndarray, "*rest"]:
    """The mean of what is left when the lowest and highest quarters are dropped."""
    count = values.shape[-1]
    return ranked(values)[..., count // 4 : count - count // 4].mean(axis=-1)


def labelled(result: Result) -> list[tuple[str, Result]]:
    """Each point of the grid, under the learner's name and that point's settings."""
    return [
        (" ".join([result.info["learner"], *(f"{name}={value:g}" for name, value in point.items())]), part)
        for point, part in result.points()
    ]


def best_point(result: Result) -> tuple[str, Result]:
    """The point of the grid with the highest interquartile mean. Choosing it on the same seeds flatters it a little."""
    return max(labelled(result), key=lambda item: float(interquartile_mean(np.ravel(item[1].average_reward))))


def has_score(result: Result) -> bool:
    return result.reference is not None and result.reference.obstacle is None


def measure(result: Result) -> tuple[str, np.ndarray]:
    """Scores if there are any, else average rewards, with the name of which."""
    return ("score", result.score) if has_score(result) else ("average reward", result.average_reward)


class Contender(NamedTuple):
    label: str
    learner: str
    measure: str
    value: Interval  # The interquartile mean over all models and seeds.
    behind: Interval  # The leader's value less this one's.


def compared_models(study: Study) -> list[str]:
    """The models that every learner ran on. Of several, only those with a score: rewards do not compare."""
    shared = [model for model in study.models if all((model, learner) in study for learner in study.learners)]
    return shared if len(shared) == 1 else [model for model in shared if has_score(study[model, study.learners[0]])]


def compare(study: Study, *, resamples: int = 2000, seed: int = 0) -> list[Contender]:
    """Rank every learner and grid point by interquartile mean, with 95% percentile bootstrap intervals.

    Each resample draws seeds afresh within each model (stratified), and the same ones for all learners (paired).
    Where the learners ran different numbers of seeds, those that they share are used.
    """
    models = compared_models(study)
    if not models:
        raise ValueError("A comparison needs a model, with a score, on which every learner has run.")
    columns: dict[tuple[str, str], list[np.ndarray]] = {}
    for model in models:
        seeds = min(study[model, learner].average_reward.shape[-1] for learner in study.learners)
        for learner in study.learners:
            for label, part in labelled(study[model, learner]):
                name, values = measure(part)
                columns.setdefault((label, learner), []).append(values[:seeds])
    columns = {key: column for key, column in columns.items() if len(column) == len(models)}
    sizes = [len(values) for values in next(iter(columns.values()))]
    pooled = np.array([np.concatenate(column) for column in columns.values()])
    rng, firsts, counts = (
        np.random.default_rng(seed),
        np.repeat(np.cumsum(sizes) - sizes, sizes),
        np.repeat(sizes, sizes),
    )
    drawn = np.array([interquartile_mean(pooled[:, firsts + rng.integers(counts)]) for _ in range(resamples)]).T
    values = interquartile_mean(pooled)

    def interval(value: float, samples: np.ndarray) -> Interval:
        return Interval(float(value), quantile(samples, (1 - LEVEL) / 2), quantile(samples, (1 + LEVEL) / 2))

    with np.errstate(invalid="ignore"):
        contenders = [
            Contender(*key, name, interval(value, own), interval(values.max() - value, drawn[values.argmax()] - own))
            for key, value, own in zip(columns, values, drawn, strict=True)
        ]
    return sorted(contenders, key=lambda contender: -contender.value.value)
