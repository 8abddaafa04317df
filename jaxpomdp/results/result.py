"""What a sweep of one learner on one model gives."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from jaxpomdp.checks.arguments import suggestion
from jaxpomdp.checks.extras import optional
from jaxpomdp.policy import Policy
from jaxpomdp.results.reference import Reference
from jaxpomdp.storage import archive
from jaxpomdp.storage.files import PathLike
from jaxpomdp.storage.run_folder import RESULT
from jaxpomdp.storage.spreadsheet import write_csv

PerLearner = Float[np.ndarray, "*grid seed"]
PerPair = Float[np.ndarray, "*grid seed message action"]
# Each array's axes after those of the grid and the seed.
ARRAYS = {
    "policy": ("message", "action"),
    "advantage": ("message", "action"),
    "advantage_error": ("message", "action"),
    "curve": ("step",),
    "earned": ("step",),
    "standard_error": (),
    "return_per_episode": (),
    "done": (),
}


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Result:
    """Arrays whose leading axes are named in `axes`: the grid's settings, then `seed`. A failed learner has NaN."""

    axes: dict[str, np.ndarray]
    steps: np.ndarray  # Where `curve` and `earned` were recorded. The last is the end of the run.
    messages: tuple[str, ...]
    actions: tuple[str, ...]
    info: dict[str, Any]  # The model's name and hash, the learner, its settings, the seed, versions and device.
    policy: PerPair
    curve: Float[np.ndarray, "*grid seed step"]  # The average reward of the policy held at each of `steps`.
    earned: Float[np.ndarray, "*grid seed step"]  # The mean of the rewards received up to each of `steps`.
    standard_error: PerLearner  # Of `average_reward`: 0 where that is exact.
    return_per_episode: PerLearner  # NaN if there are no episodes.
    advantage: PerPair  # Q - V of the final policy, from a fresh rollout.
    advantage_error: PerPair
    done: Bool[np.ndarray, "*grid seed"]  # No advantage is significantly positive.
    reference: Reference | None  # The uniform policy's value, the best found and the bounds. None without a model.

    def __repr__(self) -> str:
        axes = ", ".join(f"{name}={len(values)}" for name, values in self.axes.items())
        return f"Result({self.info['learner']} on {self.info['model']}, {axes}, steps={self.steps[-1]})"

    @property
    def average_reward(self) -> PerLearner:
        """Of each final policy: exact for a model, else from a fresh rollout."""
        return self.curve[..., -1]

    @property
    def failed(self) -> Bool[np.ndarray, "*grid seed"]:
        """The learners that turned NaN, or whose policy is no distribution."""
        return np.isnan(self.average_reward)

    @property
    def steps_per_second(self) -> float:
        """Of all learners together, in training alone. It is 0 if a checkpoint left nothing to train."""
        return self.info["steps_per_second"]

    @property
    def score(self) -> PerLearner:
        """(R - uniform) / (best found - uniform). NaN without a model, or if `reference.obstacle` says why not."""
        reference = self.reference
        return self.average_reward * np.nan if reference is None else reference.score(self.average_reward)

    def sel(self, **values: float) -> "Result":
        """The part at these values of the named axes, which are dropped."""
        index = dict.fromkeys(self.axes, slice(None)) | {
            name: self._find(name, value) for name, value in values.items()
        }
        arrays = {name: getattr(self, name)[tuple(index.values())] for name in ARRAYS}
        axes = {name: axis for name, axis in self.axes.items() if name not in values}
        selected = self.info.get("selected", {}) | {name: self.axes[name][index[name]].item() for name in values}
        return dataclasses.replace(self, axes=axes, info=self.info | {"selected": selected}, **arrays)

    def _find(self, name: str, value: float) -> int:
        if name not in self.axes:
            raise ValueError(f"There is no axis {name!r}. {suggestion(name, self.axes)}")
        axis = self.axes[name]
        nearest = int(np.abs(axis - value).argmin())
        if not math.isclose(axis[nearest], value, rel_tol=0 if name == "seed" else 1e-6):
            raise ValueError(f"{name} has no value {value}. It has {np.array2string(axis, threshold=12)}.")
        return nearest

    def points(self) -> Iterator[tuple[dict[str, float], "Result"]]:
        """Each point of the grid, with its part of the result."""
        grid = {name: axis.tolist() for name, axis in self.axes.items() if name != "seed"}
        for values in itertools.product(*grid.values()):
            point = dict(zip(grid, values, strict=True))
            yield point, self.sel(**point)

    def learned_policy(self, quantile: float = 0.5) -> Policy:
        """The policy of the learner at this quantile of average reward: by default the median, with 1 the best."""
        rewards = self.average_reward.ravel()
        ranked = np.argsort(rewards, kind="stable")[: np.count_nonzero(~self.failed)]
        if not len(ranked) or not 0 <= quantile <= 1:
            raise ValueError("A policy needs a quantile from 0 to 1, and a learner that has not failed.")
        tables = self.policy.reshape(-1, len(self.messages), len(self.actions))
        return Policy(tables[ranked[round(quantile * (len(ranked) - 1))]], self.messages, self.actions)

    def to_xarray(self) -> Any:
        """An `xarray.Dataset` of every array."""
        coordinates = self.axes | {"step": self.steps, "message": list(self.messages), "action": list(self.actions)}
        arrays = ARRAYS | {"average_reward": (), "score": (), "failed": ()}
        variables = {name: ((*self.axes, *own), getattr(self, name)) for name, own in arrays.items()}
        attributes = {
            key: value if isinstance(value, str | int | float) else str(value) for key, value in self.info.items()
        }
        return optional("xarray", "xarray").Dataset(variables, coordinates, attributes)

    def to_csv(self, path: PathLike) -> None:
        """Tidy CSV: a row for each learner and recorded step."""
        write_tidy([self], path)

    def save(self, path: PathLike) -> None:
        reference = self.reference
        header = {
            "axes": list(self.axes),
            "messages": self.messages,
            "actions": self.actions,
            "info": self.info,
            "reference": reference and reference._asdict(),
        }
        arrays = {name: getattr(self, name) for name in (*ARRAYS, "steps")}
        archive.write(path, "result", header, arrays | {f"axis.{name}": axis for name, axis in self.axes.items()})


def load_result(path: PathLike) -> Result:
    """Open a saved result, or the folder of a finished sweep of one learner on one model."""
    file = Path(path)
    if file.is_dir() and not (file := file / RESULT).exists():
        raise FileNotFoundError(
            f"{path} has no {RESULT}. If its run was stopped, repeat the command to finish it; "
            "if it holds several runs, name one of its subfolders."
        )
    with archive.reading(file, "result") as (header, arrays):
        reference = header["reference"] and Reference(**header["reference"])
        return Result(
            axes={name: arrays[f"axis.{name}"] for name in header["axes"]},
            messages=tuple(header["messages"]),
            actions=tuple(header["actions"]),
            info=header["info"],
            reference=reference,
            **{name: arrays[name] for name in (*ARRAYS, "steps")},
        )


def write_tidy(results: list[Result], path: PathLike) -> None:
    names = list(dict.fromkeys(name for result in results for name in (*result.info.get("selected", {}), *result.axes)))
    names.sort(key=lambda name: name == "seed")

    def rows() -> Iterator[list[Any]]:
        for result in results:
            reference = result.reference
            score = result.curve * np.nan if reference is None else reference.score(result.curve)
            for index in np.ndindex(result.curve.shape[:-1]):
                place = result.info["settings"] | result.info.get("selected", {})
                place |= {name: axis[i].item() for (name, axis), i in zip(result.axes.items(), index, strict=True)}
                label = [result.info["model"], result.info["learner"], *(place.get(name, "") for name in names)]
                columns = (result.steps, result.curve[index], score[index], result.earned[index])
                failed = bool(np.isnan(result.curve[index][-1]))
                yield from ([*label, *row, failed] for row in zip(*(c.tolist() for c in columns), strict=True))

    write_csv(path, ["model", "learner", *names, "step", "average_reward", "score", "earned", "failed"], rows())
