"""`simulate`."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import click
import numpy as np

from jaxpomdp.cli import common
from jaxpomdp.exact.evaluation import uniform_policy
from jaxpomdp.exact.networks import memory_of
from jaxpomdp.exact.problem import has_episodes
from jaxpomdp.models.model import Model
from jaxpomdp.models.restarts import with_episodes
from jaxpomdp.models.rows import RowSampler, canonical
from jaxpomdp.models.walk import Walk
from jaxpomdp.policy import Memory, Policy
from jaxpomdp.report.tables import Table
from jaxpomdp.storage import outputs
from jaxpomdp.storage.spreadsheet import write_csv
from jaxpomdp.views.view import View

COLUMNS = ("step", "state", "message", "action", "reward", "done", "truncated", "episode")
BATCH = 4096  # Steps whose rewards are looked up together.
MOST_PRINTED = 100_000


def simulate(
    model: str,
    policy: str | None,
    steps: int,
    seed: int,
    restart: int | None,
    out: str | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Sample a policy's steps, and print them or write them as a log.

    Args:
        model, policy, steps, seed, restart, out, as_json, flags: as `jaxpomdp simulate --help` describes them.
    """
    if steps > MOST_PRINTED and (as_json or not out):
        raise ValueError(f"The limit for printing is {MOST_PRINTED:,} steps. Write more to a log, with --out FILE.csv.")
    outputs.check_outputs([out], [model, policy])
    written, controller = common.model_and_policy(model, policy, flags, recurrent=True)
    written = with_episodes(written, restart or True)
    header = COLUMNS if has_episodes(written) else COLUMNS[:5]

    def rows() -> Iterator[tuple]:
        return (row[: len(header)] for row in _steps(written, controller, steps, np.random.default_rng(seed)))

    if out:
        with outputs.replacing(out):
            write_csv(out, header, rows())
    if as_json:
        common.print_json(dict(zip(header, zip(*rows(), strict=True), strict=True)))
    elif out:
        click.echo(f"Wrote {steps:,} steps to {out}.")
    else:
        cells = [[f"{cell:g}" if isinstance(cell, float) else str(cell) for cell in row] for row in rows()]
        click.echo(Table(header, cells).text())


def _chooser(model: Model, policy: Any, rng: np.random.Generator) -> tuple[Memory, Callable]:
    """The policy's names, and the function from a row and a carry to a column and the next carry."""
    if isinstance(policy, Policy):
        sampler = RowSampler(canonical(policy.table))
        return policy.names, lambda row, carry: (int(sampler(row, rng)), None)
    names, on_rows = model.names._replace(size=memory_of(policy)), dataclasses.replace(policy, view=View())
    offered = uniform_policy(model).repeat(names.size, axis=0).repeat(names.size, axis=1) > 0
    return names, lambda row, carry: on_rows.act(rng, row, carry, offered[row])


def _steps(model: Model, policy: Any, count: int, rng: np.random.Generator) -> Iterator[tuple]:
    """With memory, a step shows the policy's row and column, so that the log is a memoryless policy's."""
    walk, (names, choose) = Walk(model), _chooser(model, policy, rng)
    size, rows, columns = names.size, names.rows, names.columns

    def sampled() -> Iterator[tuple[int, ...]]:
        for episode in itertools.count():
            message, memory, carry = walk.reset(rng), 0, None
            while not (walk.time and (walk.terminated or walk.truncated)):
                step, state, row = walk.time, walk.state, message * size + memory
                column, carry = choose(row, carry)
                action, memory = divmod(column, size)
                message = walk.step(action, rng)
                yield action, state, walk.state, message, step, row, column, walk.terminated, walk.truncated, episode

    steps = itertools.islice(sampled(), count)
    while batch := list(itertools.islice(steps, BATCH)):
        rewards = model.reward.at(*np.array(batch).T[:4]).tolist()
        for (_, state, _, _, step, row, column, done, cut, episode), reward in zip(batch, rewards, strict=True):
            yield step, model.states[state], rows[row], columns[column], reward + 0.0, int(done), int(cut), episode
