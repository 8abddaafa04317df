"""A cohort: as many learners as fit in memory at once, run from their checkpoint to the end."""

import functools
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxpomdp.results.result import CURVES
from jaxpomdp.storage import run_folder
from jaxpomdp.sweeps import checkpoints, kernel_check, scoring
from jaxpomdp.sweeps.layout import has_accelerator
from jaxpomdp.sweeps.plan import Plan
from jaxpomdp.sweeps.recording import named
from jaxpomdp.sweeps.scoring import Pause, Scorer, Scores
from jaxpomdp.sweeps.tiles import Tiles

SEGMENT_SECONDS = 0.5  # Between two chances to show progress, write a checkpoint or stop.


def compile_programs(plan: Plan, width: int) -> None:
    """Call each program with nothing to do, so that they compile side by side and no timing includes that."""
    with ThreadPoolExecutor() as pool:
        tiles = Tiles(plan, 0, 1, width, pool)
        programs, environment, [setup] = tiles.programs, tiles.environment, tiles.setups

        def blank(like: Any) -> Any:
            return tiles.split(jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), like))[0]

        # The longest wait is for this one. Tracing holds Python's lock, so the others start once it is traced.
        training = (environment, np.int32(0)), setup, blank(plan.like)
        programs.advance.lower(*training)
        calls: list[Future] = [
            pool.submit(programs.advance, *training),
            pool.submit(programs.policy, None, setup, blank(plan.like)),
            pool.submit(programs.begin, (environment, plan.seed), setup),
        ]
        if plan.layout.name == "fused":
            calls.append(pool.submit(kernel_check.check, plan))
        if plan.test_blocks:
            shared, table = scoring.test_arguments(tiles, environment, 0, 0), np.zeros((*plan.table, 1), np.float32)
            calls.append(pool.submit(programs.follow, shared, setup.environment, setup.index, blank(table)))
    jax.block_until_ready([call.result() for call in calls])


class Cohort:
    def __init__(self, tiles: Tiles, scorer: Scorer, out: Path | None, identity: dict[str, Any]) -> None:
        self.tiles, self.plan, self.scorer, self.identity = tiles, tiles.plan, scorer, identity
        self.path = None if out is None else run_folder.checkpoint_path(out, tiles.first)
        self.seconds, self.trained = 0.0, 0  # This process's time in training, and the learner-steps it bought.
        self._scoring = ThreadPoolExecutor(1)
        self._pending: Future | None = None
        self._blocks = 1  # In the next segment.
        self.steps, self.revisions = 0, [[0, self.plan.revision]]
        recorded = [name for name in self.plan.record.names or () if name.startswith("recorded.")]
        self.history: dict[str, list[np.ndarray]] = {name: [] for name in (*CURVES, *recorded)}
        self.runs = tiles.each(tiles.programs.begin, (tiles.environment, self.plan.seed), tiles.setups)
        if self.path is not None and self.path.exists():
            self._resume(checkpoints.load(self.path, self.plan, identity, tiles.first, tiles.count))
        elif (start := self.plan.start) is not None:
            self._start_from(np.moveaxis(start[tiles.seeds % len(start)], 0, -1))
        self._saved_steps, self._saved_at = self.steps, time.monotonic()

    def _resume(self, checkpoint: checkpoints.Checkpoint) -> None:
        """What the checkpoint lacks stays as `begin` made it."""
        self.steps, self.revisions = checkpoint.steps, checkpoint.revisions
        self.history = {
            name: list(rows[: len(self.plan.recorded_steps) - 1]) for name, rows in checkpoint.history.items()
        }
        self.runs = [
            fresh._replace(**{name: part for name, part in stored._asdict().items() if part is not None})
            for fresh, stored in zip(self.runs, self.tiles.split(checkpoint.run), strict=True)
        ]
        if checkpoint.policy is not None:
            self._start_from(checkpoint.policy)

    def _start_from(self, policies: np.ndarray) -> None:
        tiles = self.tiles
        self.runs = tiles.each(
            tiles.programs.start_from, np.float32(self.steps), tiles.setups, self.runs, tiles.split(policies)
        )

    def finish(self, pause: Pause, report: Callable[[], None], deadline: float) -> np.ndarray | None:
        """Train to the end and return one record per learner, or None if the deadline comes first.

        Whatever stops it, the work so far is saved. `report` is called whenever there is news.
        """
        try:
            report()
            for step in self.plan.recorded_steps[len(self.history["curve"]) :]:
                while self.steps < step:
                    if self.trained and time.monotonic() > deadline:
                        return None
                    pause()
                    self._train(step)
                    report()
                if step < self.plan.steps:
                    self._note(pause)
                    report()
        finally:
            self._save()
            self._scoring.shutdown()
        self._catch_up()
        return self._records(pause)

    def _note(self, pause: Pause) -> None:
        """Add a point to the history. A device trains on while the host scores its policies."""
        self._catch_up()
        scores, measures = (
            functools.partial(self.scorer.scores, self.tiles, self._tables(), steps=self.steps),
            self._own_measures(),
        )
        if has_accelerator(self.plan.layout) and self.plan.task.problem:
            self._pending = self._scoring.submit(lambda: measures | scores(lambda: None))
        else:
            self._append(measures | scores(pause))

    def _catch_up(self) -> None:
        if self._pending is not None:
            pending, self._pending = self._pending, None
            self._append(pending.result())

    def _append(self, found: Scores) -> None:
        for name, rows in self.history.items():
            rows.append(found[name])

    def _train(self, until: int) -> None:
        """For one segment."""
        tiles, block = self.tiles, self.plan.block
        if time.monotonic() - self._saved_at > self.plan.options.checkpoint_seconds:
            self._save()
        blocks, started = min(self._blocks, (until - self.steps) // block), time.perf_counter()
        self.runs = tiles.each(tiles.programs.advance, (tiles.environment, np.int32(blocks)), tiles.setups, self.runs)
        took = time.perf_counter() - started
        self.steps += blocks * block
        self.seconds, self.trained = self.seconds + took, self.trained + blocks * block * tiles.count
        self._blocks = int(np.clip(blocks * SEGMENT_SECONDS / took, 1, min(64 * self._blocks, 2**30)))

    def _save(self) -> None:
        # A call that failed has used up the arrays it was given.
        if self.path is None or self.steps == self._saved_steps or jax.tree.leaves(self.runs)[0].is_deleted():
            return
        self._catch_up()
        self._saved_steps = self.steps
        history = {name: np.array(rows) for name, rows in self.history.items()}
        run, policy = self.tiles.joined(self.runs), self.tiles.joined(self._tables())
        checkpoint = checkpoints.Checkpoint(self.steps, run, policy, history, self.revisions)
        checkpoints.save(self.path, checkpoint, self.plan, self.identity, self.tiles.first)
        self._saved_at = time.monotonic()

    def _tables(self) -> list:
        return self.tiles.each(self.tiles.programs.policy, None, self.tiles.setups, self.runs)

    def _own_measures(self) -> Scores:
        """What the learners' states tell, and NaN for the curves that the scorer may fill in."""
        tiles, plan = self.tiles, self.plan
        found = {name: np.full(tiles.count, np.nan) for name in CURVES}
        value, rest = tiles.joined([run.earned for run in self.runs])
        found["earned"] = plan.task.offset + (value.astype(float) + rest) / (self.steps or np.nan)
        if plan.recorder:
            found |= named(
                tiles.by_learner(tiles.each(tiles.programs.record, plan.recorder, tiles.setups, self.runs)), "recorded."
            )
        return found

    def _records(self, pause: Pause) -> np.ndarray:
        tiles, tables = self.tiles, self._tables()
        found = (
            self._own_measures()
            | self.scorer.scores(tiles, tables, pause, steps=self.steps)
            | {"policy": tiles.by_learner(tables)}
        )
        if self.plan.test_blocks:
            verdicts, sound = (
                scoring.verdicts(tiles, tables, found["curve"], self.scorer.uniform),
                ~np.isnan(found["curve"]),
            )
            found |= {"done": verdicts.done & sound, "undecided": verdicts.undecided & sound}
            found |= {
                name: np.where(sound[:, None, None], getattr(verdicts, name), np.nan) for name in verdicts._fields[:2]
            }
        lowest, highest, found["ended"] = tiles.joined([run.seen for run in self.runs])
        # Within episodes a steady reward tells something, unless it is 0.
        found["varied"] = (lowest != highest) | (self.plan.task.objective.episodic & (lowest != 0))
        if self.plan.keeps_state:
            found |= named(tiles.by_learner([run.learner for run in self.runs]), "state.")
        found |= {name: np.stack([*rows, found[name]], axis=1) for name, rows in self.history.items()}
        records = np.zeros(tiles.count, self.plan.record)
        for name in records.dtype.names or ():
            records[name] = found.get(name, records[name].dtype != bool and np.nan)
        return records
