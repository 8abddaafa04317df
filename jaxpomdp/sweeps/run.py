"""`sweep`: many learners on one model, from start or checkpoint to result."""

import contextlib
import dataclasses
import importlib.metadata
import platform
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from jaxpomdp.learners import Default, named
from jaxpomdp.protocols import Learner
from jaxpomdp.results.result import ARRAYS, Result
from jaxpomdp.rollouts import assessment
from jaxpomdp.storage import run_folder
from jaxpomdp.sweeps import signals
from jaxpomdp.sweeps.cohort import Cohort, compile_programs
from jaxpomdp.sweeps.memory import cohort_size
from jaxpomdp.sweeps.options import Options, checked_options
from jaxpomdp.sweeps.plan import Plan
from jaxpomdp.sweeps.processes import Processes
from jaxpomdp.sweeps.scoring import Scorer, scorer_for
from jaxpomdp.sweeps.task import Source, prepare
from jaxpomdp.sweeps.tiles import Tiles


class SweepWarning(UserWarning):
    """Something that changes what a sweep's numbers mean: restarts, a trap in the model, or failed learners."""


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
        steps: for each learner, rounded up to the learner's blocks (250 steps for the default on most models).
        seed: with a learner's index, it fixes that learner's run whatever else runs beside it.
        restart: True restarts at terminal states, a number also every so many steps, False never.
        out: a folder for checkpoints and the result. The same call resumes there, and more `steps` extend the run.
        checkpoint_seconds: the most work that a kill can lose.
        test_steps: the length of the fresh rollouts behind `done`, and behind the scores if there is no model.
            By default a 25th of `steps`, from 4,000 to 100,000. With a model, 0 leaves them out.
        layout: "tiles" (the CPU's) or "wide" (a GPU's). By default the one that suits the device.
        progress: show a progress bar on stderr.
    """
    chosen = checked_options(seeds=seeds, steps=steps, **options)
    plan = Plan(prepare(model, chosen.restart), as_learner(learner), chosen)
    return run(plan, scorer_for(plan.task), None if chosen.out is None else Path(chosen.out))


def as_learner(learner: Learner | str | None) -> Learner:
    return Default() if learner is None else named(learner) if isinstance(learner, str) else learner


def run(plan: Plan, scorer: Scorer, out: Path | None) -> Result:
    task, processes = plan.task, Processes()
    if task.environment.on_host and (out is not None or processes.size > 1):
        raise ValueError("The state of this environment lives in Python objects: it cannot be checkpointed or split.")
    size = cohort_size(plan, processes.size)
    with shared_claim(out, plan.identity, processes, lambda out: _check_length(plan, out), cohort=size):
        if out is not None:
            size = run_folder.read_manifest(out)["cohort"]
        for note in filter(None, (*task.notes, task.obstacle)):
            warnings.warn(f"{task.name}: {note}", SweepWarning, stacklevel=3)
        records, facts = _train(plan, scorer, size, out, processes)
        result, saves = _result(plan, records, facts, processes), out is not None and processes.rank == 0
        if out is not None and saves:  # The training result is safe on disk before the search starts.
            result.save(out / run_folder.RESULT)
        result = dataclasses.replace(result, reference=scorer.reference(records["policy"], records["curve"][:, -1]))
        if out is not None and saves:
            result.save(out / run_folder.RESULT)
    if failures := int(result.failed.sum()):
        message = f"{failures:,} of {plan.grid.size:,} learners turned NaN or lost their policy; see `failed`."
        warnings.warn(f"{task.name}: {message}", SweepWarning, stacklevel=3)
    return result


def _check_length(plan: Plan, out: Path) -> None:
    if (furthest := run_folder.furthest_step(out)) > plan.steps:
        raise ValueError(f"The run in {out} is at step {furthest:,}, past {plan.steps:,}. Nothing was changed.")


@contextlib.contextmanager
def shared_claim(
    out: Path | None, identity: dict[str, Any], processes: Processes, check: Callable[[Path], None], **plan: Any
) -> Iterator[None]:
    """The first process holds the folder for all. If it cannot, they all stop."""
    with contextlib.ExitStack() as stack:
        held = False
        try:
            if out is not None and processes.rank == 0:
                stack.enter_context(run_folder.claimed(out, identity, **plan))
                check(out)
            held = True
        finally:
            all_held = processes.gather(np.array(held)).all()
        if not all_held:
            raise ValueError(f"Process 0 could not use {out}; its message says why.")
        yield


def _train(
    plan: Plan, scorer: Scorer, size: int, out: Path | None, processes: Processes
) -> tuple[np.ndarray, dict[str, Any]]:
    """Cohorts go to the processes in turn."""
    total = plan.grid.size
    records = np.zeros(total, plan.record)
    cohorts = [slice(first, min(first + size, total)) for first in range(0, total, size)]
    mine, width = cohorts[processes.rank :: processes.size], plan.layout.width(min(size, total))
    started = time.perf_counter()
    compile_programs(plan, width)
    seconds, trained, compile_seconds = 0.0, 0, time.perf_counter() - started
    revisions: set[tuple[int, ...]] = set()
    work, hidden = (
        sum(span.stop - span.start for span in mine) * plan.steps,
        not plan.options.progress or processes.rank > 0,
    )
    with contextlib.ExitStack() as stack:
        pool = ThreadPoolExecutor(plan.layout.threads)
        stack.callback(pool.shutdown, cancel_futures=True)
        label = f"{plan.label} on {plan.task.name}"
        bar = stack.enter_context(
            tqdm(
                desc=label,
                total=work,
                unit=" steps",
                unit_scale=True,
                disable=hidden,
                mininterval=0.2 if sys.stderr.isatty() else 10,
            )
        )
        for span in mine:
            cohort = Cohort(Tiles(plan, span.start, span.stop - span.start, width, pool), scorer, out)
            bar.total = work = work - cohort.steps * cohort.tiles.count  # Less the checkpoint's share.
            with signals.deferred() as stop_if_asked:

                def pause() -> None:
                    stop_if_asked()
                    processes.keep_in_touch()

                records[span] = cohort.finish(pause, bar.update)
            revisions.update(map(tuple, cohort.revisions))
            seconds, trained = seconds + cohort.seconds, trained + cohort.trained
    processes.wait_for_all()
    if processes.size > 1:
        for turn in range(0, len(cohorts), processes.size):
            spans = cohorts[turn : turn + processes.size]
            own = records[spans[min(processes.rank, len(spans) - 1)]]
            for span, theirs in zip(spans, processes.gather(np.resize(own, size)), strict=False):
                records[span] = theirs[: span.stop - span.start]
    all_seconds, all_trained = processes.gather(np.array([seconds, trained])).T
    speed = all_trained.sum() / all_seconds.max() if all_trained.any() else 0.0
    return records, {
        "steps_per_second": float(speed),
        "compile_seconds": compile_seconds,
        "revisions": [list(pair) for pair in sorted(revisions)],
    }


def _result(plan: Plan, records: np.ndarray, facts: dict[str, Any], processes: Processes) -> Result:
    task, device = plan.task, plan.layout.devices[0]
    info = plan.identity | {
        "model": task.name,
        "learner": plan.label,
        "model_hash": plan.identity["model"],
        "exact": task.model is not None,
        "memory": 1 if task.model is None else task.model.memory_size,
        "notes": list(task.notes),
        "test_steps": plan.test_blocks * assessment.UNIT,
        "versions": {"python": platform.python_version()}
        | {name: importlib.metadata.version(name) for name in ("jaxpomdp", "jax", "jaxlib", "numpy")},
        "device": device.device_kind,
        "devices": len(plan.layout.devices),
        "processes": processes.size,
    }

    return Result(
        axes=plan.grid.axes | {"seed": np.arange(plan.grid.seeds)},
        steps=np.array(plan.recorded_steps),
        messages=task.messages,
        actions=task.actions,
        info=info | facts,
        reference=None,
        **{name: records.reshape(plan.grid.shape)[name] for name in ARRAYS},
    )
