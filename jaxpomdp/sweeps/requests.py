"""`sweep` and `study`: from what a user asks for to plans, and to their results."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

import numpy as np

from jaxpomdp.checks.arguments import whole_number
from jaxpomdp.encoders import restored
from jaxpomdp.envs.wrappers import with_history, with_memory
from jaxpomdp.learners import Default, named
from jaxpomdp.learners.by_name import name_of
from jaxpomdp.models.restarts import Restart
from jaxpomdp.objectives import Choice
from jaxpomdp.protocols import Learner
from jaxpomdp.results.result import Result
from jaxpomdp.results.study import Study
from jaxpomdp.storage import run_folder
from jaxpomdp.storage.files import PathLike, slug
from jaxpomdp.sweeps import distributed
from jaxpomdp.sweeps.identity import identity_of
from jaxpomdp.sweeps.options import NAMES, Options
from jaxpomdp.sweeps.plan import Plan, Request
from jaxpomdp.sweeps.run import check, run
from jaxpomdp.sweeps.scoring import scorer_for
from jaxpomdp.sweeps.task import Source, loaded, names_adapter


def sweep(
    model: Source,
    learner: Learner | str | None = None,
    seeds: int = Options.seeds,
    steps: int = Options.steps,
    *,
    objective: Choice = None,
    discount: float | None = None,
    first_message: str | None = None,
    restart: Restart = True,
    memory: int = 1,
    history: int = 1,
    seed: int = 0,
    copies: int = 1,
    start: Any = None,
    record: Sequence[str] | Mapping[str, Callable | str] = (),
    record_at: Sequence[int] | None = None,
    test_steps: int | None = None,
    out: PathLike | None = None,
    checkpoint_seconds: float = Options.checkpoint_seconds,
    executor: Executor | None = None,
    cohort: int | None = None,
    layout: str | None = None,
    callback: Callable[[int, np.ndarray], object] | None = None,
    progress: bool = False,
    name: str | None = None,
) -> Result:
    """Train `seeds` independent learners at each point of a grid of settings, on every core or device.

    Args:
        model: a `Model`, its path or built-in name, an `Environment`, or "gymnax:NAME" or "gymnasium:NAME".
        learner: a learner or its name; None is the default one. Each setting given as a list is an axis of the grid.
        seeds: the learners at each point of the grid.
        steps: for each learner, rounded up to the learner's blocks (1,000 steps for the default).
        objective: "average", "discounted" or "episode". By default the one that suits the task.
        discount: selects "discounted". Without it that objective takes the model's own.
        first_message: "least-informative" (the default), "mean" or "none".
        restart: a number cuts each episode after so many steps. False runs the model as written, for ever.
        memory, history: wrap the task `with_history` and then `with_memory` of these sizes.
        seed: with a learner's index, it fixes that learner's run whatever else runs beside it.
        copies: each learner gathers its steps from so many copies of the environment. `steps` counts all of them.
        start: a `Policy` or a table [message, action] to begin from, or one for each seed. It may have less memory.
        record: what to keep of each learner at the recorded steps: any of "policy", "V", "Q" and "horizon", or a
            mapping from names to those or to functions of one learner's state. "state" keeps the final state.
        record_at: the steps to record at, beside the last. By default 1, 2 and 5 times each power of ten from 1,000.
        test_steps: the length of the fresh rollouts behind `done`, and behind the values if there is no model.
            By default a 25th of the steps so far, from 4,000 to 100,000. With a model, 0 leaves them out.
        out: a folder for checkpoints and the result. The same call resumes there, and more `steps` extend the run.
        checkpoint_seconds: the most work that a kill can lose.
        executor: runs the cohorts, in place of this process. Any `concurrent.futures.Executor` will do.
        cohort: the learners that are trained together. By default as many as fit, or on an executor a 32nd of all.
        layout: "tiles" (the CPU's), "wide" or "fused" (a GPU's). By default the one that suits the device.
        callback: callback(step, values) hears each point of the curve once, in order, with values as [*grid, seed].
        progress: show a progress bar on stderr.
        name: of the task, in results and reports.

    Returns:
        A `Result`, whose arrays lead with the axes [*grid, seed].
    """
    options = _options(locals())
    if np.ndim(memory) or np.ndim(history):
        raise ValueError("A sweep has one size of memory and history. `study` takes lists of them.")
    [result] = _results([model] if name is None else {name: model}, [learner], memory, history, options)
    return result


def study(
    models: Sequence[Source] | Mapping[str, Source],
    learners: Sequence[Learner | str] | Mapping[str, Learner] = ("default",),
    seeds: int = Options.seeds,
    steps: int = Options.steps,
    *,
    objective: Choice = None,
    discount: float | None = None,
    first_message: str | None = None,
    restart: Restart = True,
    memory: int | Sequence[int] = 1,
    history: int | Sequence[int] = 1,
    seed: int = 0,
    copies: int = 1,
    start: Any = None,
    record: Sequence[str] | Mapping[str, Callable | str] = (),
    record_at: Sequence[int] | None = None,
    test_steps: int | None = None,
    out: PathLike | None = None,
    checkpoint_seconds: float = Options.checkpoint_seconds,
    executor: Executor | None = None,
    cohort: int | None = None,
    layout: str | None = None,
    callback: Callable[[int, np.ndarray], object] | None = None,
    progress: bool = False,
) -> Study:
    """`sweep` every learner on every model, one after another, with the same seeds and options.

    Args:
        models, learners: lists of what `sweep` takes. A mapping gives them names of your own.
        memory, history: one size or a list. Each size makes a model of its own, such as "4x3 with memory 2".

    The other arguments are as for `sweep`.

    Returns:
        A `Study`, which maps (model, learner) to a `Result`.
    """
    options = _options(locals())
    if isinstance(models, str) or isinstance(learners, str) or not models or not learners:
        raise ValueError("A study needs a list of at least one model, and a list of at least one learner.")
    return Study(_results(models, learners, memory, history, options))


def _options(arguments: dict[str, Any]) -> Options:
    return Options(**{name: arguments[name] for name in NAMES})


def _by_name(what: str, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    names = [name for name, _ in pairs]
    if not all(isinstance(name, str) and name for name in names):
        raise ValueError(f"The {what} need names that are text, not {names}.")
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"Two {what} are both called {repeated[0]!r}. Rename one, or name them in a mapping.")
    return dict(pairs)


def _named(given: Any) -> list[tuple[str | None, Any]]:
    return list(given.items()) if isinstance(given, Mapping) else [(None, each) for each in given]


def _as_learner(learner: Learner | str | None) -> Learner:
    return Default() if learner is None else named(learner) if isinstance(learner, str) else learner


@dataclasses.dataclass(frozen=True)
class _Variant:
    """A task with one size of history and of memory."""

    given: Source
    task: Any  # As it was loaded.
    history: int
    memory: int

    def wrapped(self, begun: dict[str, Any] | None = None) -> Any:
        """A run that has `begun` on a task of gymnax or Gymnasium goes on with the messages that were chosen then."""
        task = self.task
        if begun and begun["encoder"] and names_adapter(self.given):
            task = loaded(self.given, restored(begun["encoder"]))
        return with_memory(with_history(task, self.history), self.memory)


def _variants(models: Any, memory: Any, history: Any) -> Iterator[tuple[str, _Variant]]:
    if not np.size(memory) or not np.size(history):
        raise ValueError("A list of sizes needs at least one.")
    for name, given in _named(models):
        task = loaded(given)
        for length, size in itertools.product(np.ravel(history).tolist(), np.ravel(memory).tolist()):
            sizes = {
                "history": whole_number("The history length", length),
                "memory": whole_number("The memory size", size),
            }
            added = [f" with {kind} {amount}" for kind, amount in sizes.items() if amount > 1]
            yield "".join([task.name if name is None else name, *added]), _Variant(given, task, length, size)


def _results(models: Any, learners: Any, memory: Any, history: Any, options: Options) -> list[Result]:
    """All plans are made and checked first, so that none is refused after the runs before it."""
    variants = _by_name("models", list(_variants(models, memory, history)))
    made = [(label, _as_learner(learner)) for label, learner in _named(learners)]
    chosen = _by_name("learners", [(label or name_of(learner), learner) for label, learner in made])
    root, alone = None if options.out is None else Path(options.out), len(variants) == len(chosen) == 1
    stored = run_folder.stored_identity(root) if root else {}
    plans: dict[str, Plan] = {}
    for name, variant in variants.items():
        parts = {f"{len(plans) + number}-{slug(name)}-{slug(label)}": label for number, label in enumerate(chosen, 1)}
        begun = stored.get("runs", {}).get(next(iter(parts))) if "runs" in stored or not alone else stored
        source, task = variant.wrapped(begun), None
        for part, label in parts.items():
            plans[part] = Request(source, chosen[label], options, begun, name, label).plan(task)
            check(plans[part], root)
            task = plans[part].task
    identities = {part: identity_of(plan, stored=root is not None) for part, plan in plans.items()}
    with contextlib.ExitStack() as stack:
        if root and not alone and distributed.rank_and_count()[0] == 0:
            stack.enter_context(run_folder.claimed(root, {"runs": identities}, parts=list(plans)))
        results = []
        for part, plan in plans.items():
            results.append(run(plan, scorer_for(plan.task), root if alone else root and root / part, identities[part]))
        return results
