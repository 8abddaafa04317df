"""`estimate`."""

import click

from jaxpomdp.cli import common
from jaxpomdp.logs import estimate as estimation
from jaxpomdp.logs.reader import read_log
from jaxpomdp.report.tables import Table
from jaxpomdp.storage import outputs


def estimate(
    log: str,
    columns: tuple[str, ...],
    objective: str | None,
    discount: float | None,
    step_size: float,
    decimal: str | None,
    exact_names: bool,
    csv: str | None,
    save_policy: str | None,
    as_json: bool,
) -> None:
    outputs.check_outputs([(csv, "\ufeffmessage,action,visits,V,".encode()), (save_policy, outputs.POLICY)], [log])
    rows = read_log(log, decimal=decimal, exact_names=exact_names)
    found = estimation.estimate(*rows, discount=discount, step_size=step_size)
    if csv:
        found.to_csv(csv)
    if save_policy:
        found.improved_policy.save(save_policy)
    values = found.values
    if as_json:
        fields = {name: getattr(found, name) for name in ("messages", "actions", "discount", "visits")}
        policies = {"logged_policy": found.logged_policy.table, "policy": found.improved_policy.table}
        common.print_json(fields | values._asdict() | policies)
        return
    reward = f"{values.mean_reward:.5g} (standard error {values.mean_reward_error:.2g})"
    click.echo(f"{len(rows.rewards):,} steps, mean reward {reward}, discount {found.discount:.4g}\n")
    table = found.table()
    cells = [
        [f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in row]
        for row in zip(*table.values(), strict=True)
    ]
    common.print_table(Table(list(table), cells))
