"""`train`."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

import click
import jax
import numpy as np

from jaxpomdp.cli import common
from jaxpomdp.cli.config import DEFAULTS, build_learners, read_config
from jaxpomdp.cli.signals import handle_signals
from jaxpomdp.report.intervals import best_point, has_score, median_interval, quantile
from jaxpomdp.report.tables import printable, shown, summary_table, with_interval
from jaxpomdp.results.result import Result
from jaxpomdp.results.study import Study
from jaxpomdp.sweeps.processes import join
from jaxpomdp.sweeps.study import study


def train(
    config: str | None,
    learners: tuple[str, ...],
    settings: tuple[str, ...],
    out: str | None,
    no_restart: bool,
    distributed: bool,
    coordinator: str | None,
    processes: int | None,
    process_id: int | None,
    save_policy: str | None,
    as_json: bool,
    **flags: Any,
) -> None:
    if no_restart:
        flags["restart"] = common.restart_choice(flags["restart"], no_restart)
    given = {name: value for name, value in flags.items() if value not in (None, ())}
    plan = DEFAULTS | (read_config(config) if config else {}) | given
    if not plan["models"]:
        raise ValueError("Name a model, as in: jaxpomdp train 4x3")
    chosen = build_learners(plan.pop("learners"), learners, settings)
    wrappers = [plan.pop(name) for name in ("memory", "previous_action", "history")]
    models = [common.wrapped(source, *wrappers) for source in plan.pop("models")]
    if save_policy and len(models) > 1:
        raise ValueError("--save-policy needs a single model.")
    common.check_writable(save_policy)
    common.cache_compilations()
    together = distributed or (coordinator, processes, process_id) != (None, None, None)
    with _joined(coordinator, processes, process_id) if together else contextlib.nullcontext():
        results = study(models, chosen, **plan, out=out, progress=True)
    if jax.process_index() > 0:
        return

    if save_policy:
        points = [best_point(result)[1] for result in results.values()]
        max(points, key=lambda point: median_interval(point.average_reward).value).learned_policy().save(save_policy)
    [first, *others] = results.values()
    if as_json:
        common.print_json({"runs": [_fields(result) for result in results.values()]} if others else _fields(first))
    elif others or len(first.axes) > 1:
        _print_many(results)
    else:
        _print_one(first)
    if out and not as_json:
        click.echo(f"\nSaved in {out}. For figures and tables: jaxpomdp report {out}")
    if all(result.failed.all() for result in results.values()):
        raise ValueError("Every learner failed.")


@contextlib.contextmanager
def _joined(coordinator: str | None, processes: int | None, process_id: int | None) -> Iterator[None]:
    join(coordinator, processes, process_id)
    handle_signals()  # JAX has just taken SIGTERM for itself.
    sys.stdout.flush()
    kept = os.dup(1)
    os.dup2(2, 1)  # The collectives library greets on stdout, which belongs to the result.
    try:
        yield
    except (ConnectionError, SystemExit) as stop:
        # An ordinary exit would wait minutes for the other processes. The checkpoint is written by now.
        if isinstance(stop, ConnectionError):
            click.echo(f"\nError: {stop}", err=True)
        os._exit(stop.code if isinstance(stop, SystemExit) and isinstance(stop.code, int) else 2)
    finally:
        os.dup2(kept, 1)


def _fields(result: Result) -> dict[str, Any]:
    arrays = ("average_reward", "policy", "score", "return_per_episode", "done", "failed", "messages", "actions")
    grid = {name: values for name, values in result.axes.items() if name != "seed"}
    reference = result.reference._asdict() if result.reference else {}
    return (
        result.info
        | {name: getattr(result, name) for name in arrays}
        | {"steps": result.steps[-1], "grid": grid}
        | reference
    )


def _spread(values: np.ndarray, form: str) -> str:
    low, high = (shown(quantile(values, level), form) for level in (0.1, 0.9))
    return f"{with_interval(median_interval(values), form)}; 80% of learners from {low} to {high}"


def _reference_facts(result: Result) -> list[tuple[str, str]]:
    reference = result.reference
    assert reference is not None
    search = "exhaustive search" if reference.exhaustive else "local search"
    return [
        ("uniform policy", f"{reference.uniform:.5g}"),
        ("best deterministic", f"{reference.best_deterministic:.5g} ({search})"),
        ("best policy found", f"{reference.best_found:.5g}"),
        ("upper bound", f"{reference.upper_bound:.5g} (if the state were seen)"),
        *([("no score", reference.obstacle)] if reference.obstacle else []),
    ]


def _print_one(result: Result) -> None:
    info, count = result.info, result.failed.size
    speed = f", {result.steps_per_second / 1e6:,.1f} million steps a second" * (result.steps_per_second > 0)
    click.echo(
        printable(f"{info['learner']} on {info['model']}: {count:,} learners, {result.steps[-1]:,} steps each{speed}")
    )
    if result.failed.all():
        return
    click.echo("\nThe median learner's policy:")
    common.print_policy(result.learned_policy(), info["memory"])
    click.echo("\nExact values: median (95% interval)")
    facts = [("average reward", _spread(result.average_reward, ".5g"))]
    if not np.isnan(result.return_per_episode).all():
        facts.append(("return per episode", _spread(result.return_per_episode, ".5g")))
    if result.failed.any():
        facts.append(("failed", f"{result.failed.sum():,} learners, counted as the worst"))
    if info["test_steps"]:
        facts.append(("done", f"{result.done.sum():,} of {count:,} (no Q - V is significantly positive)"))
    width = len("return per episode")
    # All of this is out before the search for the best policy starts.
    common.print_facts([(name.ljust(width), text) for name, text in facts])
    facts = _reference_facts(result)
    common.print_facts(facts + [("score", _spread(result.score, ".3f"))] if has_score(result) else facts)


def _print_many(results: Study) -> None:
    common.print_table(summary_table(results))
    for model in results.models:
        click.echo()
        common.print_facts([(model, "average reward"), *_reference_facts(results[model, results.learners[0]])])
