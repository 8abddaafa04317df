"""What the commands share: building the model that the flags describe, and printing."""

import json
import math
import os
import platform
import warnings
from pathlib import Path
from typing import Any

import click
import jax
import numpy as np

from jaxpomdp.formats.loading import load
from jaxpomdp.models.memory import MEMORY_MARK, with_history, with_memory, with_previous_action
from jaxpomdp.models.model import Model
from jaxpomdp.models.restarts import Restart
from jaxpomdp.policy import Policy
from jaxpomdp.report.tables import Table
from jaxpomdp.storage.files import slug

MAX_ROWS = 50


def wrapped(source: str, memory: int | None, previous_action: bool | None, history: int | None) -> Model:
    model = load(source)
    model = with_previous_action(model) if previous_action else model
    return with_memory(with_history(model, 1 if history is None else history), 1 if memory is None else memory)


def restart_choice(restart: int | None, no_restart: bool) -> Restart:
    if restart and no_restart:
        raise ValueError("--restart and --no-restart contradict each other.")
    return restart or not no_restart


def cache_compilations() -> None:
    """Keep compiled programs in the user's cache folder, one for each machine, unless JAX has been given a folder."""
    if not jax.config.values["jax_compilation_cache_dir"]:
        root = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
        jax.config.update("jax_compilation_cache_dir", str(root / "jaxpomdp" / slug(platform.node())))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # A cache that cannot be used costs a second, and JAX goes on without it.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")


def check_writable(*paths: str | None) -> None:
    """Refuse before the work, not after it."""
    for path in filter(None, paths):
        if not Path(path).parent.is_dir():
            raise ValueError(f"{path} cannot be written: there is no folder {Path(path).parent}.")


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return (np.where(np.isfinite(value), value, None) if value.dtype.kind == "f" else value).tolist()  # type: ignore
    if isinstance(value, dict):
        return {key: _plain(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(entry) for entry in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def print_json(fields: dict[str, Any]) -> None:
    """NaN and infinity, which JSON lacks, become null."""
    click.echo(json.dumps(_plain(fields), allow_nan=False))


def print_facts(facts: list[tuple[str, str]]) -> None:
    click.echo(Table(facts[0], facts[1:]).text())


def print_table(table: Table) -> None:
    click.echo(Table(table.header, table.rows[:MAX_ROWS]).text())
    if len(table.rows) > MAX_ROWS:
        click.echo(f"... and {len(table.rows) - MAX_ROWS:,} more rows, which --json gives.")


def print_policy(policy: Policy, memory: int) -> None:
    if memory == 1:
        rows = [[name, *(f"{p:.3f}" for p in row)] for name, row in zip(policy.messages, policy.table, strict=True)]
        print_table(Table(["message", *policy.actions], rows))
        return
    messages, actions = (
        [name.rpartition(MEMORY_MARK)[0] for name in names] for names in (policy.messages, policy.actions)
    )
    rows = []
    for message in sorted(range(len(messages)), key=lambda message: message % memory):
        row = policy.table[message]
        likely = [action for action in np.argsort(-row, kind="stable") if row[action] >= min(0.005, row.max())]
        choices = ", ".join(f"{actions[a]} -> {a % memory} ({row[a]:.2f})" for a in likely)
        rows.append([str(message % memory), messages[message], choices])
    print_table(Table(["memory", "message", "action -> next memory (probability)"], rows))
