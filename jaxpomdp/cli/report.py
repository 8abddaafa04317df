"""`report`."""

import contextlib
import dataclasses
import re
import warnings
from pathlib import Path

import click
import numpy as np

from jaxpomdp import exact
from jaxpomdp.cli import common
from jaxpomdp.exact.problem import as_in_format_1, pose
from jaxpomdp.report.tables import summary_table
from jaxpomdp.report.writing import FORMATS, write_report
from jaxpomdp.results.reference import Reference
from jaxpomdp.results.result import Result
from jaxpomdp.results.study import Study, load_study

NAME = re.compile(r"(.*?)( with previous action)?(?: with history (\d+))?(?: with memory (\d+))?", re.DOTALL)


def report(runs: tuple[str, ...], out: str | None, formats: tuple[str, ...], models: tuple[str, ...]) -> None:
    results, first = Study([_with_reference(result, models) for result in load_study(*runs).values()]), Path(runs[0])
    folder = Path(out) if out else (first if first.is_dir() else first.parent) / "report"
    written = write_report(results, folder, formats or FORMATS)
    click.echo(summary_table(results).text())
    click.echo(f"\nWrote {len(written)} files to {folder}: {', '.join(dict.fromkeys(path.stem for path in written))}")


def _with_reference(result: Result, models: tuple[str, ...]) -> Result:
    """Release 0.1 could be stopped between saving a result and its search. The model is known by its hash."""
    info = result.info
    if result.reference or not info["exact"] or result.failed.all():
        return result
    name, previous, history, memory = NAME.fullmatch(info["model"]).groups()  # type: ignore[union-attr]
    limits = re.findall(r"after ([\d,]+) steps", " ".join(info["notes"]))
    for source in (*models, name, f"{name}.pomdp"):
        with contextlib.suppress(OSError, ValueError):
            model = common.model_of(source, int(memory or 1), bool(previous), int(history or 1))
            for own, restart in ((own, restart) for own in (as_in_format_1(model), model) for restart in (True, False)):
                problem = pose(own, result.objective, restart=int(limits[0].replace(",", "")) if limits else restart)
                if problem.model.hash == info["model_hash"]:
                    solution = exact.solve(problem, effort=3).improved(np.asarray(result.learned_policy(1)), 0.5)
                    return dataclasses.replace(result, reference=Reference.of(solution))
    warnings.warn(f"{info['model']}: its best policy was never searched for. Name its file with --model.", stacklevel=1)
    return result
