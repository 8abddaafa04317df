"""Running a plan, from its start or its checkpoints to its result."""

import contextlib
import importlib.metadata
import itertools
import platform
import sys
import time
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxpomdp import __version__
from jaxpomdp.envs.base import Prepared
from jaxpomdp.networks.form import Form
from jaxpomdp.numerics.threads import thread_pool
from jaxpomdp.results.result import ARRAYS, GROUPS, Result, load_result
from jaxpomdp.rollouts import measuring
from jaxpomdp.storage import archive, run_folder
from jaxpomdp.storage.archive import ArchiveError
from jaxpomdp.sweeps.cohorts.cohort import compile_programs
from jaxpomdp.sweeps.cohorts.scoring import Scorer
from jaxpomdp.sweeps.cohorts.units import Job, Listener, Progress
from jaxpomdp.sweeps.planning import memory
from jaxpomdp.sweeps.planning.identity import identity_of
from jaxpomdp.sweeps.planning.plan import Plan
from jaxpomdp.sweeps.references import Search, uniform_value
from jaxpomdp.sweeps.workers import distributed, executors, signals
from jaxpomdp.sweeps.workers.tally import Tally
from jaxpomdp.views.stages import MemoryStage


class SweepWarning(UserWarning):
    """Something that changes what a sweep's numbers mean: restarts, a trap in the model, or failed learners."""


def check(plan: Plan, out: Path | None) -> None:
    """Refuse what cannot be run, before any work is done."""
    is_distributed = distributed.rank_and_count()[1] > 1
    if plan.task.environment.on_host and (is_distributed or plan.options.executor):
        raise ValueError("The state of this environment lives in Python objects: it cannot be split among processes.")
    if is_distributed and (out is None or plan.options.executor):
        raise ValueError(
            "A run under jax.distributed needs `out`, a folder that all its machines share, and no executor."
        )
    memory.check_fits(plan, _cohort_size(plan), Search(plan).check() if plan.task.problems else 0)


def _cohort_size(plan: Plan) -> int:
    if plan.options.cohort:
        return plan.options.cohort
    return (
        executors.cohort_size(plan)
        if plan.options.executor
        else memory.cohort_size(plan, distributed.rank_and_count()[1])
    )


def run(
    plan: Plan,
    scorer: Scorer,
    out: Path | None,
    identity: dict[str, Any] | None = None,
    *,
    searches: bool = True,
    facts: dict[str, Any] | None = None,
) -> Result:
    """Unless it `searches`, the result has no reference. `facts` are more for its `info`."""
    identity, (rank, processes) = identity or identity_of(plan, stored=out is not None), distributed.rank_and_count()
    job = Job(plan, scorer, out, identity, _cohort_size(plan))
    with contextlib.ExitStack() as stack:
        stack.callback(plan.task.environment.close)
        if out is not None:
            if rank > 0:
                distributed.join(out, plan, identity)
            else:
                stack.enter_context(run_folder.claimed(out, identity, cohort=job.size))
                _check_length(plan, out)
                run_folder.announce(out, distributed.token_of(plan, identity))
            if (finished := _finished(plan, out)) is not None:
                return _told(plan, finished)
            job = job._replace(size=run_folder.read_manifest(out)["cohort"])
            memory.check_fits(plan, job.size)
        result = (
            _lead(job, processes, Search(plan) if searches and plan.task.problems else None, facts or {})
            if rank == 0
            else _told(plan, _follow(job, rank, processes))
        )
    return result


def _lead(job: Job, processes: int, search: Search | None, facts: dict[str, Any]) -> Result:
    """Search for the reference, see that every cohort is trained, and save the result."""
    plan, facts = job.plan, facts | {"compile_seconds": 0.0}
    notes = list(dict.fromkeys(note for problem in plan.task.problems for note in problem.notes))[:3]
    if plan.options.progress:
        searching = ", and searching for the best policy to score against" if search else ""
        print(f"Compiling the learner{searching}...", file=sys.stderr, flush=True)
    with contextlib.ExitStack() as stack:
        tally, started = stack.enter_context(contextlib.closing(Tally(job))), time.perf_counter()
        if plan.options.executor:
            units: Iterable[Progress] = stack.enter_context(
                contextlib.closing(executors.Submitted(job, plan.options.executor))
            )
            _warn(plan, *notes, search.obstacle() if search else None)
        else:
            with thread_pool(1) as pool:  # The search and the compiler each need one core.
                compiling = pool.submit(compile_programs, plan, memory.tile_width(plan, job.size))
                compiling.add_done_callback(lambda _: facts.update(compile_seconds=time.perf_counter() - started))
                _warn(plan, *notes, search.obstacle() if search else None)
            compiling.result()
            others = [first for turn, first in enumerate(job.firsts) if turn % processes]
            units = itertools.chain(_here(job, job.firsts[::processes], tally.hear), distributed.collected(job, others))
            started = time.perf_counter()
        for progress in units:
            tally.add(progress)
    # Where others train too, only the clock can tell the speed of all together.
    seconds = time.perf_counter() - started if plan.options.executor or processes > 1 else tally.seconds
    facts |= {"steps_per_second": tally.trained / seconds if tally.trained else 0.0, "processes": processes}
    if not plan.task.problems:
        facts["uniform"] = uniform_value(plan, job.size)
    found = _remarks(plan, tally.records)
    info = _info(plan, job.identity) | facts | {"notes": notes + found, "revisions": sorted(map(list, tally.revisions))}
    kinds, counts, layouts = zip(*sorted(tally.hardware), strict=True)
    info |= {
        "device": ", ".join(dict.fromkeys(kinds)),
        "devices": max(counts),
        "layout": ", ".join(dict.fromkeys(layouts)),
    }
    result = _result(plan, search, tally.records, info)
    if job.out is not None:
        result.save(job.out / run_folder.RESULT)
        distributed.clear(job.out)
    _warn(plan, *found)
    return result


def _follow(job: Job, rank: int, processes: int) -> Result:
    """Train this process's cohorts, and wait for the result that process 0 makes of all."""
    assert job.out is not None
    for progress in _here(job, job.firsts[rank::processes], lambda _: None):
        distributed.hand_in(job, progress)
    path = job.out / run_folder.RESULT
    while True:
        seen = path.exists() and path.stat().st_mtime_ns
        if (result := _finished(job.plan, job.out)) is not None:
            return result
        distributed.wait_for(lambda: path.exists() and path.stat().st_mtime_ns != seen)  # noqa: B023


def _here(job: Job, firsts: range, listener: Listener) -> Iterator[Progress]:
    for first in firsts:
        with signals.deferred() as stop_if_asked:
            progress = job.work(first, listener, stop_if_asked)
        yield progress


def _told(plan: Plan, result: Result) -> Result:
    """The callback hears the curve of a run that was finished elsewhere, too."""
    for point, step in enumerate(result.steps.tolist()):
        if plan.options.callback:
            plan.options.callback(step, result.curve[..., point].copy())
    return result


def _warn(plan: Plan, *notes: str | None) -> None:
    for note in filter(None, notes):
        warnings.warn(f"{plan.task.name}: {note}", SweepWarning, stacklevel=6)


def _check_length(plan: Plan, out: Path) -> None:
    if (furthest := run_folder.furthest_step(out)) > plan.steps:
        raise ValueError(f"The run in {out} is at step {furthest:,}, past {plan.steps:,}. Nothing was changed.")


def _finished(plan: Plan, out: Path) -> Result | None:
    """The stored result, if it is just what was asked for."""
    try:
        result = load_result(out)
    except (FileNotFoundError, ArchiveError):  # The checkpoints make it again.
        return None
    asked = {
        "steps": plan.recorded_steps == result.steps.tolist(),
        "test": plan.test_units * measuring.UNIT == result.info["test_steps"],
        "state": plan.keeps_state == bool(result.state),
        "reference": bool(plan.task.problems) == bool(result.reference),
        "effort": plan.options.effort == result.info.get("effort"),
    }
    return result if all(asked.values()) else None


def _remarks(plan: Plan, records: np.ndarray) -> list[str]:
    """What training showed that a user must know."""
    unknown, has_episodes = np.isnan(records["curve"][:, -1]), plan.task.environment.has_episodes
    is_vague = np.isinf(records["standard_error"])
    failed = unknown & ~is_vague
    unended = "an episode of their test did not end. Give more test_steps, or a time limit."
    cause = "their chains mix too slowly to be solved." if plan.is_exact else unended
    remarks = {
        "turned NaN, or gave an index out of range or no policy; see `failed`.": failed,
        "never saw a reward vary, so they had nothing to learn from.": ~records["varied"] & ~failed,
        "never saw an episode end. If they wander for too long, give a time limit or a discount.": (
            ~records["ended"] & ~failed & has_episodes
        ),
        f"have no value, since {cause}": unknown & is_vague,
        "were tested on too few episodes for an error. Give more test_steps.": is_vague & ~unknown,
    }
    return [
        f"{which.sum():,} of {len(records):,} learners {text}"
        for text, which in remarks.items()
        if which.any() and plan.steps
    ]


def _info(plan: Plan, identity: dict[str, Any]) -> dict[str, Any]:
    task = plan.task
    return (
        {name: identity[name] for name in ("settings", "seeds", "seed", "copies", "encoder")}
        | {
            "model": task.name,
            "learner": plan.label,
            "model_hash": identity["model"] if task.problems else identity["code"].get("environment", ""),
            "exact": plan.is_exact,
            "memory": task.names.size,
            "first_message": task.problems[0].first_message if task.problems else None,
            "effort": plan.options.effort,
            "steps_asked": plan.options.steps,
            "test_steps": plan.test_units * measuring.UNIT,
            "versions": {"python": platform.python_version(), "jaxpomdp": __version__}
            | {name: importlib.metadata.version(name) for name in ("jax", "jaxlib", "numpy")},
        }
        | (
            {"stack": next(iter(task.axes)), "discounts": [own.objective.discount for own in task.problems]}
            if task.is_stack
            else {}
        )
    )


def _form_of(actor: Any, task: Prepared) -> Form:
    from jaxpomdp.networks.policy import description_of  # A sweep of tables need not import Equinox.

    offered = (
        [] if task.outline.offers is None else task.outline.offered(task.num_messages or 0, task.num_actions).tolist()
    )
    return Form(
        description_of(actor) | {"offered": offered},
        jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[:-1], leaf.dtype), actor),
    )


def _result(plan: Plan, search: Search | None, records: np.ndarray, info: dict[str, Any]) -> Result:
    shaped = {name: records.reshape(plan.grid.shape)[name] for name in records.dtype.names or ()}
    arrays: dict[str, Any] = {name: shaped[name] for name in ARRAYS}
    arrays |= {name: archive.group(shaped, name) for name in GROUPS}
    names = plan.task.names
    solutions = search.improved(records["policy"], records["curve"][:, -1]) if search else []
    if len(solutions) == 1 and names.size > 1:  # JSON has no infinity.
        info["value_by_memory"] = [
            value if np.isfinite(value) else None for value in solutions[0].value_by_memory.tolist()
        ]
    actor, view = plan.handed_in.actor, plan.task.view
    if actor is not None and names.size > 1 and names.messages:  # Only a table keeps its memory to itself.
        view = view.then(MemoryStage(len(names.messages), len(names.actions), names.size))
    return Result(
        axes=plan.grid.axes | {"seed": np.arange(plan.grid.seeds)},
        steps=np.array(plan.recorded_steps),
        messages=names.rows if plan.has_table else (),
        actions=names.columns,
        memory=names if names.size > 1 and actor is None else None,
        objective=plan.task.objective,
        info=info,
        reference=search.reference(solutions) if search else None,
        view=view,
        network=None if actor is None else _form_of(actor, plan.task.environment),
        **arrays,
    )
