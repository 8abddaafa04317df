"""`estimate` and `report`."""

import os
from pathlib import Path

import click

from jaxpomdp.cli import common
from jaxpomdp.logs import estimate as estimation
from jaxpomdp.logs.reader import read_log
from jaxpomdp.report.tables import Table, summary_table
from jaxpomdp.report.writing import FORMATS, write_report
from jaxpomdp.results.study import load_study


def estimate(
    log: str,
    discount: float | None,
    step_size: float,
    decimal: str | None,
    exact_names: bool,
    csv: str | None,
    save_policy: str | None,
    as_json: bool,
) -> None:
    common.check_writable(csv, save_policy)
    if any(path and os.path.exists(path) and os.path.samefile(path, log) for path in (csv, save_policy)):
        raise ValueError(f"{log} is the log itself. Write to another file.")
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


def report(runs: tuple[str, ...], out: str | None, formats: tuple[str, ...]) -> None:
    results, first = load_study(*runs), Path(runs[0])
    folder = Path(out) if out else (first if first.is_dir() else first.parent) / "report"
    written = write_report(results, folder, formats or FORMATS)
    click.echo(summary_table(results).text())
    click.echo(f"\nWrote {len(written)} files to {folder}: {', '.join(dict.fromkeys(path.stem for path in written))}")
