"""`list`, `info` and `evaluate`."""

import dataclasses
import inspect
import os
from typing import Any

import click
import numpy as np

from jaxpomdp import exact
from jaxpomdp.checks.arguments import checked_policy
from jaxpomdp.cli.common import print_facts, print_json, wrapped
from jaxpomdp.learners import LEARNERS
from jaxpomdp.models.catalog import BUILT_IN
from jaxpomdp.models.model import Model, numbered
from jaxpomdp.models.restarts import restart_notes, with_restarts
from jaxpomdp.policy import read_policy_file
from jaxpomdp.report.intervals import median_interval
from jaxpomdp.report.tables import Table, with_interval
from jaxpomdp.results.result import load_result

ZIP_MAGIC = b"PK"


def list_problems(as_json: bool) -> None:
    problems = {
        name: {key: parameter.default for key, parameter in inspect.signature(build).parameters.items()}
        for name, build in BUILT_IN.items()
    }
    learners = {name: dataclasses.asdict(kind()) for name, kind in LEARNERS.items()}
    if as_json:
        print_json({"problems": problems, "learners": learners})
        return
    for name, settings in problems.items():
        click.echo(name + ":" * bool(settings) + ",".join(f"{key}={value}" for key, value in settings.items()))
        click.echo(f"    {(BUILT_IN[name].__doc__ or '').splitlines()[0]}")
    rows = [[name, " ".join(f"{key}={value:g}" for key, value in own.items())] for name, own in learners.items()]
    click.echo("\n" + Table(["learner", "settings"], rows).text())


def _listed(names: tuple[str, ...]) -> str:
    if names == numbered(len(names)):
        return f"{len(names):,}"
    return f"{len(names):,}: {' '.join(names[:12])}{' ...' * (len(names) > 12)}"


def info(model: str, as_json: bool, **wrappers: Any) -> None:
    loaded = wrapped(model, **wrappers)
    obstacle = exact.obstacle(with_restarts(loaded))
    notes = [*restart_notes(loaded, True), *filter(None, [obstacle])]
    low, high = loaded.mean_reward.min(), loaded.mean_reward.max()
    if as_json:
        sizes = {name: getattr(loaded, name) for name in ("num_states", "num_actions", "num_messages")}
        fields = {
            name: getattr(loaded, name) for name in ("states", "actions", "messages", "discount", "values", "hash")
        }
        terminal = [loaded.states[state] for state in np.flatnonzero(loaded.terminal)]
        print_json({"model": loaded.name} | sizes | fields | {"terminal_states": terminal, "notes": notes})
        return
    print_facts(
        [
            ("model", loaded.name),
            *((name, _listed(getattr(loaded, name))) for name in ("states", "actions", "messages")),
            ("mean rewards", f"{low:g} to {high:g}" + " (costs, with the sign flipped)" * (loaded.values == "cost")),
            ("discount", "none stated" if loaded.discount is None else f"{loaded.discount:g}"),
            ("hash", loaded.hash),
            *(("in train and solve", note) for note in notes),
        ]
    )


def _is_result(path: str) -> bool:
    if not os.path.isfile(path):
        return os.path.isdir(path)
    with open(path, "rb") as file:
        return file.read(len(ZIP_MAGIC)) == ZIP_MAGIC


def _policies(path: str, model: Model) -> tuple[np.ndarray, np.ndarray]:
    """The policies in a file, with the uniform one standing in for each failed learner's, and which those are."""
    failed = np.array(False)
    names: dict[str, Any]
    if _is_result(path):
        result = load_result(path)
        failed, names = result.failed, {"messages": result.messages, "actions": result.actions}
        table = np.where(failed[..., None, None], 1 / len(result.actions), result.policy)
    else:
        names = read_policy_file(path)
        table = names["policy"]
    try:
        table = checked_policy(table, model.num_messages, model.num_actions)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    # The same names in another order are followed. Other names are matched by position.
    for axis, key in (-2, "messages"), (-1, "actions"):
        stored, wanted = names.get(key), getattr(model, key)
        if isinstance(stored, list | tuple) and sorted(map(str, stored)) == sorted(wanted):
            position = {str(name): index for index, name in enumerate(stored)}
            table = table.take([position[name] for name in wanted], axis)
    return table, failed


def evaluate(
    model: str,
    policy: str | None,
    discount: float | None,
    restarted: bool,
    restart: int | None,
    as_json: bool,
    **wrappers: Any,
) -> None:
    loaded = with_restarts(wrapped(model, **wrappers), restart or restarted)
    table, failed = (exact.uniform_policy(loaded), np.array(False)) if policy is None else _policies(policy, loaded)
    if discount is None and loaded.discount != 1:
        discount = loaded.discount
    values = {"average_reward": exact.average_reward(loaded, table)}
    if discount is not None:
        values["discounted_value"] = exact.discounted_value(loaded, table, discount)
    if loaded.has_episodes:
        values["return_per_episode"] = exact.return_per_episode(loaded, table)
    values = {name: np.where(failed, np.nan, value) for name, value in values.items()}
    if as_json:
        print_json({"model": loaded.name, "discount": discount} | values)
        return
    facts = [("model", loaded.name), ("policy", policy or "uniform")]
    if table.ndim > 2:
        facts.append(("learners", f"{table[..., 0, 0].size:,}, of which {failed.sum():,} failed; medians (95%) follow"))
    for name, value in values.items():
        label = name.replace("_", " ") + f" at {discount}" * (name == "discounted_value")
        facts.append((label, with_interval(median_interval(value)) if value.ndim else f"{value:.8g}"))
    print_facts(facts)
