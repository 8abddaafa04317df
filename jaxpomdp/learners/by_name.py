"""The learners' names on the command line and in sweep files."""

import dataclasses
from typing import Any

from jaxpomdp.checks.arguments import suggestion
from jaxpomdp.learners.baselines import Olpomdp, QLearning, Sarsa
from jaxpomdp.learners.default import Default
from jaxpomdp.learners.paper import Batch, Online
from jaxpomdp.protocols import Learner

LEARNERS: dict[str, Any] = {
    "default": Default,
    "online": Online,
    "batch": Batch,
    "sarsa": Sarsa,
    "q-learning": QLearning,
    "olpomdp": Olpomdp,
}


def _kind(name: str) -> Any:
    key = name.lower().replace("_", "-")
    if key not in LEARNERS:
        raise ValueError(f"There is no learner {name!r}. {suggestion(name, LEARNERS)}")
    return LEARNERS[key]


def defaults_of(name: str) -> dict[str, Any]:
    return {field.name: field.default for field in dataclasses.fields(_kind(name)) if "range" in field.metadata}


def named(name: str, /, **settings: Any) -> Learner:
    for key in settings:
        if key not in defaults_of(name):
            raise ValueError(f"The learner {name!r} has no setting {key!r}. {suggestion(key, defaults_of(name))}")
    return _kind(name)(**settings)


def name_of(learner: Learner) -> str:
    return next((name for name, kind in LEARNERS.items() if type(learner) is kind), type(learner).__name__)
