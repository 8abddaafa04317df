"""How each version of each kind of file becomes the next. docs/formats.md lists what changed.

A migration knows the old version by itself. It calls nothing else in the package, since all of that may change.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

Header = dict[str, Any]
Arrays = Mapping[str, np.ndarray]

DEFAULTS_1: dict[str, dict[str, float]] = {
    "default": {"step_size": 0.0045, "horizon": 14.0, "window": 6500.0, "floor": 0.02, "trials": 0.33},
    "online": {"step_size": 0.001},
    "batch": {"step_size": 0.05, "period": 10_000, "tolerance": 0.001},
    "sarsa": {"step_size": 0.01, "discount": 0.95, "exploration": 0.1, "trace_decay": 0.9},
    "q-learning": {"step_size": 0.01, "discount": 0.95, "exploration": 0.1},
    "olpomdp": {"step_size": 0.01, "trace_decay": 0.9, "baseline_rate": 0.001},
}


def _identity_1(identity: Header) -> Header:
    if "runs" in identity:
        return {"runs": {part: _identity_1(own) for part, own in identity["runs"].items()}}
    return identity | {"defaults": DEFAULTS_1.get(identity["learner"], {})}


def _run_1(header: Header, arrays: Arrays) -> tuple[Header, Arrays]:
    renamed = {"cohort" if key == "piece" else key: value for key, value in header.items()}
    return renamed | {"identity": _identity_1(header["identity"])}, arrays


def _checkpoint_1(header: Header, arrays: Arrays) -> tuple[Header, Arrays]:
    """The environment's state is left out: for a model it was a slot in the tables of that release's sampler."""
    new = {f"history.{name}": arrays[name] for name in ("curve", "earned")}
    for name in arrays:
        if name.startswith("run.") and not name.startswith("run.environment"):
            # An `Estimate` had its sums directly in it. A user's learner may hold one too.
            owner = re.fullmatch(r"(.*)\.((?:returns|weights|visits|reward|steps)\.(?:value|rest))", name)
            new[f"{owner[1]}.sums.{owner[2]}" if owner else name] = arrays[name]
    if header["identity"]["learner"] == "default":
        new["policy"] = _default_policy_1(arrays)
    return header | {"identity": _identity_1(header["identity"]), "revisions": [[0, 1]]}, new


def _default_policy_1(arrays: Arrays) -> np.ndarray:
    """What revision 1 of the default reported: its champion's average, after one more projected step."""
    average, drift, age = (
        np.where(
            arrays["run.learner.on_trial"], *(arrays[f"run.learner.{own}.{name}"] for own in ("waiting", "running"))
        )
        for name in ("average", "drift", "age")
    )
    messages, actions, _ = average.shape
    block = 250 if messages * actions <= 500 else 500 if messages * actions <= 2000 else 1000
    reach = (np.clip(age / 2.25, 1, 1e4) * 2.25 * block / 1e5) ** 0.25
    weights, floor = np.sqrt(average), 3e-4 / (reach**2 * actions)
    points = average + 0.85 * weights * np.sign(drift) * np.maximum(reach * np.abs(drift) - 0.16, 0) - floor
    kept = np.ones(points.shape, bool)
    for _ in range(actions):
        level = ((kept * points).sum(axis=1) - 1 + actions * floor) / (kept * weights).sum(axis=1)
        kept &= points > level[:, None] * weights
    return (floor + np.maximum(points - level[:, None] * weights, 0)).astype(np.float32)


# For each kind of file, the step from each old version to the one after it.
STEPS: dict[str, dict[int, Callable[[Header, Arrays], tuple[Header, Arrays]]]] = {
    "run": {1: _run_1},
    "checkpoint": {1: _checkpoint_1},
    "result": {},
    "policy": {},
}


def version_of(kind: str) -> int:
    """The version that is written today."""
    return len(STEPS[kind]) + 1
