"""`export`."""

from pathlib import Path
from typing import Any

import click

from jaxpomdp.cli import common
from jaxpomdp.exact.problem import pose
from jaxpomdp.formats.exports import WRITERS
from jaxpomdp.storage import outputs
from jaxpomdp.storage.files import atomic_write


def export(
    model: str,
    policy: str,
    out: str,
    objective: str | None,
    discount: float | None,
    restart: int | None,
    no_restart: bool,
    **flags: Any,
) -> None:
    if (writer := WRITERS.get(Path(out).suffix.lower())) is None:
        raise ValueError(
            f"{out} must end in .dot, for a graph of the policy, or in .drn, for the chain that it induces."
        )
    outputs.check_outputs([out], [model, policy])
    written, controller = common.model_and_policy(model, policy, flags)
    problem = pose(written, objective, discount, common.restart_choice(restart, no_restart))
    with outputs.replacing(out), atomic_write(out) as file:
        file.writelines(f"{line}\n".encode() for line in writer(problem, controller))
    click.echo(f"Wrote {out}.")
