"""`sweep` and `study`: from what a user asks for to plans, and to their results."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxpomdp.learners import Default, named
from jaxpomdp.learners.by_name import name_of
from jaxpomdp.protocols import Learner
from jaxpomdp.results.result import Result
from jaxpomdp.results.study import Study
from jaxpomdp.storage import run_folder
from jaxpomdp.storage.files import slug
from jaxpomdp.sweeps.identity import identity_of
from jaxpomdp.sweeps.options import Options, checked_options
from jaxpomdp.sweeps.plan import Plan
from jaxpomdp.sweeps.processes import Processes
from jaxpomdp.sweeps.run import check, run
from jaxpomdp.sweeps.scoring import scorer_for
from jaxpomdp.sweeps.sharing import shared_claim
from jaxpomdp.sweeps.task import Source, loaded, prepare


def sweep(
    model: Source,
    learner: Learner | str | None = None,
    seeds: int = Options.seeds,
    steps: int = Options.steps,
    **options: Any,
) -> Result:
    """Train `seeds` independent learners at each point of a grid of settings, on every core or device.

    Args:
        model: a `Model`, its path or built-in name, or an `Environment`.
        learner: a learner or its name; None is the default one. Each setting given as a list is an axis of the grid.
        steps: for each learner, rounded up to the learner's blocks (1,000 steps for the default).

    Options:
        objective: "average", "discounted" or "episode". By default the one that suits the task.
        discount: selects "discounted". Without it that objective takes the model's own.
        first_message: "least-informative" (the default), "mean" or "none".
        restart: a number cuts each episode after so many steps. False runs the model as written, for ever.
        seed: with a learner's index, it fixes that learner's run whatever else runs beside it. By default 0.
        copies: each learner gathers its steps from so many copies of the environment. `steps` counts all of them.
        start: a table or a `Policy` to begin from, or one for each seed.
        record: what to keep of each learner at the recorded steps: any of "policy", "V", "Q" and "horizon", or a
            mapping from names to those or to functions of one learner's state. "state" keeps the final state.
        record_at: the steps to record at, beside the last. By default 1, 2 and 5 times each power of ten from 1,000.
        out: a folder for checkpoints and the result. The same call resumes there, and more `steps` extend the run.
        checkpoint_seconds: the most work that a kill can lose. By default 30.
        test_steps: the length of the fresh rollouts behind `done`, and behind the values if there is no model.
            By default a 25th of the steps so far, from 4,000 to 100,000. With a model, 0 leaves them out.
        layout: "tiles" (the CPU's), "wide" or "fused" (a GPU's). By default the one that suits the device.
        progress: show a progress bar on stderr.
    """
    with Processes().together():
        [result] = _results([model], [learner], checked_options(seeds=seeds, steps=steps, **options))
    return result


def study(
    models: Sequence[Source] | Mapping[str, Source],
    learners: Sequence[Learner | str] | Mapping[str, Learner] = ("default",),
    seeds: int = Options.seeds,
    steps: int = Options.steps,
    **options: Any,
) -> Study:
    """`sweep` every learner on every model, with the same seeds and options. A mapping gives them names of your own."""
    if isinstance(models, str) or isinstance(learners, str) or not models or not learners:
        raise ValueError("A study needs a list of at least one model, and a list of at least one learner.")
    with Processes().together():
        return Study(_results(models, learners, checked_options(seeds=seeds, steps=steps, **options)))


def _by_name(what: str, given: Any, make: Any, name: Any) -> dict[str, Any]:
    made = list(map(make, given.values() if isinstance(given, Mapping) else given))
    names = list(given if isinstance(given, Mapping) else map(name, made))
    if repeated := [own for own in names if names.count(own) > 1]:
        raise ValueError(f"Two {what} are both called {repeated[0]!r}. Rename one, or name them in a mapping.")
    return dict(zip(names, made, strict=True))


def _as_learner(learner: Learner | str | None) -> Learner:
    return Default() if learner is None else named(learner) if isinstance(learner, str) else learner


def _results(models: Any, learners: Any, options: Options) -> list[Result]:
    """All plans are made and checked first, so that none is refused after the runs before it."""
    sources, chosen = (
        _by_name("models", models, loaded, lambda own: own.name),
        _by_name("learners", learners, _as_learner, name_of),
    )
    root, alone = None if options.out is None else Path(options.out), len(sources) == len(chosen) == 1
    stored = run_folder.stored_identity(root) if root else {}
    plans: dict[str, Plan] = {}
    for name, source in sources.items():
        parts = {f"{len(plans) + number}-{slug(name)}-{slug(label)}": label for number, label in enumerate(chosen, 1)}
        begun = stored.get("runs", {}).get(next(iter(parts))) if "runs" in stored or not alone else stored
        task = prepare(source, options, begun)._replace(name=name)
        for part, label in parts.items():
            plans[part] = Plan(task, chosen[label], options, label)
            check(plans[part], root)
    identities = {part: identity_of(plan, stored=root is not None) for part, plan in plans.items()}
    with shared_claim(None if alone else root, {"runs": identities}, Processes(), lambda _: None, parts=list(plans)):
        results = []
        for part, plan in plans.items():
            results.append(run(plan, scorer_for(plan.task), root if alone else root and root / part, identities[part]))
        return results
