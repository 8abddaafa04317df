"""Running a plan, from its start or its checkpoints to its result."""

import contextlib
import importlib.metadata
import platform
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from jaxpomdp.results.result import ARRAYS, Result, load_result
from jaxpomdp.rollouts import assessment
from jaxpomdp.storage import archive, run_folder
from jaxpomdp.storage.archive import ArchiveError
from jaxpomdp.sweeps import memory, sharing, signals
from jaxpomdp.sweeps.cohort import Cohort, compile_programs
from jaxpomdp.sweeps.identity import identity_of
from jaxpomdp.sweeps.plan import Plan
from jaxpomdp.sweeps.processes import Processes
from jaxpomdp.sweeps.scoring import Scorer
from jaxpomdp.sweeps.tiles import Tiles


class SweepWarning(UserWarning):
    """Something that changes what a sweep's numbers mean: restarts, a trap in the model, or failed learners."""


def check(plan: Plan, out: Path | None) -> None:
    """Refuse what cannot be run, before any work is done."""
    if plan.task.environment.on_host and (out is not None or Processes().size > 1):
        raise ValueError("The state of this environment lives in Python objects: it cannot be checkpointed or split.")
    memory.check_fits(plan, memory.cohort_size(plan, 1))


def run(plan: Plan, scorer: Scorer, out: Path | None, identity: dict[str, Any] | None = None) -> Result:
    processes, identity = Processes(), identity or identity_of(plan, stored=out is not None)
    sharing.check_same(processes, steps=plan.recorded_steps, test_steps=plan.test_blocks, record=plan.record.names)
    size = sharing.agreed_size(memory.cohort_size(plan, processes.size), processes)
    with contextlib.ExitStack() as stack:
        stack.callback(plan.task.environment.close)
        stack.enter_context(
            sharing.shared_claim(out, identity, processes, lambda out: _check_length(plan, out), cohort=size)
        )
        if out is not None:
            if (finished := _finished(plan, out)) is not None:
                return finished
            size = run_folder.read_manifest(out)["cohort"]
            memory.check_fits(plan, size)
        notes = [*(plan.task.problem.notes if plan.task.problem else ())]
        if plan.options.progress and processes.rank == 0:
            search = ", and searching for the best policy to score against" * (plan.task.problem is not None)
            print(f"Compiling the learner{search}...", file=sys.stderr, flush=True)
        with ThreadPoolExecutor(1) as pool:  # The search and the compiler each need one core.
            started, compiling = time.perf_counter(), pool.submit(compile_programs, plan, memory.tile_width(plan, size))
            facts: dict[str, Any] = {}
            compiling.add_done_callback(lambda _: facts.update(compile_seconds=time.perf_counter() - started))
            _warn(plan, *notes, scorer.prepare())
        compiling.result()
        records = _train(plan, scorer, size, out, identity, processes, facts)
        found = _remarks(plan, records)
        result = _result(plan, scorer, records, _info(plan, identity, processes) | facts | {"notes": notes + found})
        if out is not None and processes.rank == 0:
            result.save(out / run_folder.RESULT)
    _warn(plan, *found)
    return result


def _warn(plan: Plan, *notes: str | None) -> None:
    for note in filter(None, notes):
        warnings.warn(f"{plan.task.name}: {note}", SweepWarning, stacklevel=5)


def _check_length(plan: Plan, out: Path) -> None:
    if (furthest := run_folder.furthest_step(out)) > plan.steps:
        raise ValueError(f"The run in {out} is at step {furthest:,}, past {plan.steps:,}. Nothing was changed.")


def _finished(plan: Plan, out: Path) -> Result | None:
    """The stored result, if it is just what was asked for."""
    try:
        result = load_result(out)
    except (FileNotFoundError, ArchiveError):  # The checkpoints make it again.
        return None
    asked = (plan.recorded_steps, plan.test_blocks * assessment.UNIT, plan.keeps_state, plan.task.problem is not None)
    return (
        result
        if asked == (result.steps.tolist(), result.info["test_steps"], bool(result.state), bool(result.reference))
        else None
    )


def _train(
    plan: Plan, scorer: Scorer, size: int, out: Path | None, identity: dict, processes: Processes, facts: dict[str, Any]
) -> np.ndarray:
    """One record for each learner. The speed and the learner's revisions are added to `facts`."""
    total, width = plan.grid.size, memory.tile_width(plan, size)
    records, cohorts = np.zeros(total, plan.record), [slice(at, min(at + size, total)) for at in range(0, total, size)]
    mine, seconds, trained = sharing.own_cohorts(cohorts, processes), 0.0, 0
    revisions: set[tuple[int, int]] = set()
    with contextlib.ExitStack() as stack:
        pool = ThreadPoolExecutor(plan.layout.threads)
        stack.callback(pool.shutdown, cancel_futures=True)
        bar = stack.enter_context(_progress_bar(plan, sum(span.stop - span.start for span in mine), processes))
        for span in mine:
            cohort = Cohort(Tiles(plan, span.start, span.stop - span.start, width, pool), scorer, out, identity)
            bar.total = (bar.total or 0) - cohort.steps * cohort.tiles.count  # Less the checkpoint's share.
            with signals.deferred() as stop_if_asked:

                def pause() -> None:
                    stop_if_asked()
                    processes.keep_in_touch()

                records[span] = cohort.finish(pause, bar.update)
            seconds, trained = seconds + cohort.seconds, trained + cohort.trained
            revisions.update((step, revision) for step, revision in cohort.revisions)
    sharing.exchange(records, cohorts, processes)
    all_seconds, all_trained = processes.gather(np.array([seconds, trained])).T
    facts["steps_per_second"] = float(all_trained.sum() / all_seconds.max()) if all_trained.any() else 0.0
    facts["revisions"] = [list(pair) for pair in sorted(revisions)]
    return records


def _progress_bar(plan: Plan, learners: int, processes: Processes) -> tqdm:
    return tqdm(
        desc=f"{plan.label} on {plan.task.name}",
        total=learners * plan.steps,
        unit=" steps",
        unit_scale=True,
        disable=not plan.options.progress or processes.rank > 0,
        mininterval=0.2 if sys.stderr.isatty() else 10,
    )


def _remarks(plan: Plan, records: np.ndarray) -> list[str]:
    """What training showed that a user must know."""
    failed, has_episodes = np.isnan(records["curve"][:, -1]), plan.task.environment.has_episodes
    remarks = {
        "turned NaN, or gave an index out of range or no policy; see `failed`.": failed,
        "never saw a reward vary, so they had nothing to learn from.": ~records["varied"] & ~failed,
        "never saw an episode end. If they wander for too long, give a time limit or a discount.": (
            ~records["ended"] & ~failed & has_episodes
        ),
    }
    return [
        f"{which.sum():,} of {len(records):,} learners {text}"
        for text, which in remarks.items()
        if which.any() and plan.steps
    ]


def _info(plan: Plan, identity: dict[str, Any], processes: Processes) -> dict[str, Any]:
    task = plan.task
    return {name: identity[name] for name in ("settings", "seeds", "seed", "copies")} | {
        "model": task.name,
        "learner": plan.label,
        "model_hash": identity["model"] if task.problem else identity["code"].get("environment", ""),
        "exact": task.problem is not None,
        "memory": task.memory.size if task.memory else 1,
        "first_message": task.problem and task.problem.first_message,
        "steps_asked": plan.options.steps,
        "test_steps": plan.test_blocks * assessment.UNIT,
        "versions": {"python": platform.python_version()}
        | {name: importlib.metadata.version(name) for name in ("jaxpomdp", "jax", "jaxlib", "numpy")},
        "device": plan.layout.devices[0].device_kind,
        "devices": len(plan.layout.devices),
        "layout": plan.layout.name,
        "processes": processes.size,
    }


def _result(plan: Plan, scorer: Scorer, records: np.ndarray, info: dict[str, Any]) -> Result:
    shaped = {name: records.reshape(plan.grid.shape)[name] for name in records.dtype.names or ()}
    return Result(
        axes=plan.grid.axes | {"seed": np.arange(plan.grid.seeds)},
        steps=np.array(plan.recorded_steps),
        messages=plan.task.messages,
        actions=plan.task.actions,
        memory=plan.task.memory,
        objective=plan.task.objective,
        info=info,
        reference=scorer.reference(records["policy"], records["curve"][:, -1]),
        **{name: shaped[name] for name in ARRAYS},
        recorded=archive.group(shaped, "recorded"),
        state=archive.group(shaped, "state"),
    )
