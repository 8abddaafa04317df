"""Several learners on several models."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxpomdp.learners.by_name import name_of
from jaxpomdp.protocols import Learner
from jaxpomdp.results.study import Study
from jaxpomdp.storage.files import slug
from jaxpomdp.sweeps.memory import cohort_size
from jaxpomdp.sweeps.options import Options, checked_options
from jaxpomdp.sweeps.plan import Plan
from jaxpomdp.sweeps.processes import Processes
from jaxpomdp.sweeps.run import as_learner, run, shared_claim
from jaxpomdp.sweeps.scoring import scorer_for
from jaxpomdp.sweeps.task import Source, prepare


def study(
    models: Sequence[Source] | Mapping[str, Source],
    learners: Sequence[Learner | str] | Mapping[str, Learner] = ("default",),
    seeds: int = Options.seeds,
    steps: int = Options.steps,
    **options: Any,
) -> Study:
    """`sweep` every learner on every model, with the same seeds and options. A mapping names them."""
    if isinstance(models, str) or isinstance(learners, str) or not models or not learners:
        raise ValueError("A study needs a list of at least one model, and a list of at least one learner.")
    shared = checked_options(seeds=seeds, steps=steps, **options)
    tasks = [prepare(model, shared.restart) for model in (models.values() if isinstance(models, Mapping) else models)]
    if isinstance(models, Mapping):
        tasks = [task._replace(name=name) for name, task in zip(models, tasks, strict=True)]
    chosen = [as_learner(learner) for learner in (learners.values() if isinstance(learners, Mapping) else learners)]
    labels = list(learners if isinstance(learners, Mapping) else map(name_of, chosen))
    for what, names in ("models", [task.name for task in tasks]), ("learners", labels):
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"Two {what} are both called {repeated[0]!r}. Rename one, or name them in a mapping.")

    plans: dict[str, Plan] = {}
    for task in tasks:
        for label, learner in zip(labels, chosen, strict=True):
            plan = plans[f"{len(plans) + 1}-{slug(task.name)}-{slug(label)}"] = Plan(task, learner, shared, label)
            cohort_size(plan, 1)  # Refuses what cannot fit now, not after the runs before it.
    root = None if shared.out is None else Path(shared.out)
    if len(plans) == 1:
        return Study([run(plan, scorer_for(plan.task), root)])
    identity = {"runs": {part: plan.identity for part, plan in plans.items()}}
    with shared_claim(root, identity, Processes(), lambda _: None, parts=list(plans)):
        return Study([run(plan, scorer_for(plan.task), root and root / part) for part, plan in plans.items()])
