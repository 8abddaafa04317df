"""A cohort: as many learners as fit in memory at once, run from their checkpoint to the end."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxpomdp.rollouts import assessment
from jaxpomdp.storage import run_folder
from jaxpomdp.sweeps import checkpoints, scoring
from jaxpomdp.sweeps.plan import Plan
from jaxpomdp.sweeps.scoring import Pause, Scorer
from jaxpomdp.sweeps.tiles import Tiles

SEGMENT_SECONDS = 0.5  # Between two chances to show progress, write a checkpoint or stop.


def compile_programs(plan: Plan, width: int) -> None:
    """Call each program with nothing to do, so that they compile side by side and no timing includes that."""
    with ThreadPoolExecutor() as pool:
        tiles = Tiles(plan, 0, 1, width, pool)
        programs, environment, [learner], [index] = tiles.programs, tiles.environment, tiles.learners, tiles.indices

        def blank(like: Any) -> Any:
            return tiles.split(jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), like))[0]

        calls: list[Future] = [
            pool.submit(programs.advance, (environment, np.int32(0)), learner, blank(plan.like)),
            pool.submit(programs.policy, None, learner, blank(plan.like)),
            pool.submit(programs.begin, (environment, plan.seed), learner, index),
        ]
        if plan.test_blocks:
            table = blank(np.zeros((*plan.table, 1), np.float32))
            calls.append(pool.submit(programs.follow, scoring.test_arguments(tiles, 0, 0), table, index))
    _, policy, *_ = jax.block_until_ready([call.result() for call in calls])
    if policy.shape[:-1] != plan.table:
        raise ValueError(f"The learner's policy has shape {policy.shape[:-1]}, but must be {plan.table}.")


class Cohort:
    def __init__(self, tiles: Tiles, scorer: Scorer, out: Path | None) -> None:
        self.tiles, self.plan, self.scorer = tiles, tiles.plan, scorer
        self.path = None if out is None else run_folder.checkpoint_path(out, tiles.first)
        self.seconds, self.trained = 0.0, 0  # This process's time in training, and the learner-steps it bought.
        self._blocks = 1  # In the next segment.
        self.steps, self.revisions = 0, [[0, self.plan.revision]]
        self.history: dict[str, list[np.ndarray]] = {"curve": [], "earned": []}
        self.runs = tiles.each(tiles.programs.begin, (tiles.environment, self.plan.seed), tiles.learners, tiles.indices)
        if self.path is not None and self.path.exists():
            self._resume(checkpoints.load(self.path, self.plan, tiles.first, tiles.count))
        self._saved_steps, self._saved_at = self.steps, time.monotonic()

    def _resume(self, checkpoint: checkpoints.Checkpoint) -> None:
        """What the checkpoint lacks stays as `begin` made it."""
        tiles, self.steps, self.revisions = self.tiles, checkpoint.steps, checkpoint.revisions
        self.history = {name: list(rows) for name, rows in checkpoint.history.items()}
        self.runs = [
            fresh._replace(**{name: part for name, part in stored._asdict().items() if part is not None})
            for fresh, stored in zip(self.runs, tiles.split(checkpoint.run), strict=True)
        ]
        if checkpoint.policy is not None:
            policies = tiles.split(checkpoint.policy)
            self.runs = tiles.each(
                tiles.programs.start_from, np.float32(self.steps), tiles.learners, self.runs, policies
            )

    def finish(self, pause: Pause, report: Callable[[int], object]) -> np.ndarray:
        """Train to the end and return one record per learner. Whatever stops it, the work so far is saved."""
        try:
            for step in self.plan.recorded_steps[len(self.history["curve"]) : -1]:
                self._train(step, pause, report)
                self.history["curve"].append(self.scorer.scores(self.tiles, self._tables(), pause, final=False).value)
                self.history["earned"].append(self._earned())
            self._train(self.plan.steps, pause, report)
        finally:
            self._save()
        return self._records(pause)

    def _train(self, until: int, pause: Pause, report: Callable[[int], object]) -> None:
        tiles, block = self.tiles, self.plan.block
        while self.steps < until:
            pause()
            if time.monotonic() - self._saved_at > self.plan.options.checkpoint_seconds:
                self._save()
            blocks, started = min(self._blocks, (until - self.steps) // block), time.perf_counter()
            self.runs = tiles.each(
                tiles.programs.advance, (tiles.environment, np.int32(blocks)), tiles.learners, self.runs
            )
            took = time.perf_counter() - started
            self.steps += blocks * block
            self.seconds, self.trained = self.seconds + took, self.trained + blocks * block * tiles.count
            self._blocks = int(np.clip(blocks * SEGMENT_SECONDS / took, 1, min(64 * self._blocks, 2**30)))
            report(blocks * block * tiles.count)

    def _save(self) -> None:
        # A call that failed has used up the arrays it was given.
        if self.path is None or self.steps == self._saved_steps or jax.tree.leaves(self.runs)[0].is_deleted():
            return
        self._saved_steps = self.steps
        history = {name: np.reshape(rows, (-1, self.tiles.count)) for name, rows in self.history.items()}
        run, policy = self.tiles.joined(self.runs), self.tiles.joined(self._tables())
        checkpoint = checkpoints.Checkpoint(self.steps, run, policy, history, self.revisions)
        checkpoints.save(self.path, checkpoint, self.plan, self.tiles.first)
        self._saved_at = time.monotonic()

    def _tables(self) -> list:
        return self.tiles.each(self.tiles.programs.policy, None, self.tiles.learners, self.runs)

    def _earned(self) -> np.ndarray:
        value, rest = self.tiles.joined([run.earned for run in self.runs])
        return self.plan.task.offset + (value.astype(float) + rest) / (self.steps or np.nan)

    def _records(self, pause: Pause) -> np.ndarray:
        records, tables = np.zeros(self.tiles.count, self.plan.record), self._tables()
        records["policy"] = self.tiles.by_learner(tables)
        final, records["return_per_episode"], records["standard_error"] = self.scorer.scores(
            self.tiles, tables, pause, final=True
        )
        records["curve"] = np.transpose([*self.history["curve"], final])
        records["earned"] = np.transpose([*self.history["earned"], self._earned()])
        records["advantage"] = records["advantage_error"] = np.nan
        if self.plan.test_blocks:
            test, sound = scoring.assessed(self.tiles, tables, assessment.EXPLORATION), ~np.isnan(final)
            for name in "advantage", "advantage_error", "done":
                records[name][sound] = getattr(test, name)[sound]
        return records
