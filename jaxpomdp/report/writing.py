"""Every figure and table of a study, written to one folder."""

import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from jaxpomdp.checks.extras import optional
from jaxpomdp.policy import Policy
from jaxpomdp.report import plots
from jaxpomdp.report.controller import Controller
from jaxpomdp.report.intervals import best_point, compare, compared_models
from jaxpomdp.report.tables import comparison_table, summary_table
from jaxpomdp.results.study import Study
from jaxpomdp.storage import outputs
from jaxpomdp.storage.files import PathLike, atomic_write, slug

FORMATS = ("png", "pdf", "svg")
Drawing = tuple[str, Callable, Any, tuple[float, float], str]  # A name, a plot, its data, its size and a title.


def write_report(study: Study, out: PathLike, formats: Sequence[str] = FORMATS) -> list[Path]:
    """Write the figures in each format, the tables as Markdown and LaTeX, and the tidy CSV. Returns the files.

    If one of them would replace a file that an earlier report did not write, nothing is written.
    """
    figures, folder = optional("matplotlib.figure", "plot"), Path(out)
    drawings, tables = list(_drawings(study)), {"summary": summary_table(study)}
    if compared_models(study) and len(tables["summary"].rows) > 1:
        contenders = compare(study)
        tables["comparison"] = comparison_table(contenders)
        size = (8.0, 1.5 + 0.35 * min(len(contenders), plots.MAX_LINES))
        drawings.append(("comparison", plots.plot_comparison, contenders, size, ""))
    texts = {f"{name}.md": table.markdown() for name, table in tables.items()}
    texts |= {f"{name}.tex": table.latex() for name, table in tables.items()}
    names = [*(f"{drawing[0]}.{suffix}" for drawing in drawings for suffix in formats), *texts, "results.csv"]
    with outputs.own_folder(folder, names):
        for name, plot, data, size, title in drawings:
            figure = figures.Figure(size, layout="constrained")
            ax = plot(data, figure.add_subplot())
            if title:
                ax.set_title(title, fontsize="medium", **plots.AS_TYPED)
            for suffix in formats:
                with atomic_write(folder / f"{name}.{suffix}") as file:
                    figure.savefig(file, format=suffix, dpi=150, bbox_inches="tight")
        for name, text in texts.items():
            with atomic_write(folder / name) as file:
                file.write(f"{text}\n".encode())
        study.to_csv(folder / "results.csv")
    return [folder / name for name in names]


def _drawings(study: Study) -> Iterator[Drawing]:
    for stem, model in zip(_stems(study.models), study.models, strict=True):
        part = study.sel(model=model)
        first = next(iter(part.values()))
        yield f"curves-{stem}", plots.plot_curves, part, (8, 4), ""
        for measure in ("length", "terminated") * first.has_episodes:
            yield f"{measure}-{stem}", functools.partial(plots.plot_curves, measure=measure), part, (8, 4), ""
        yield f"scores-{stem}", plots.plot_scores, part, (8, 4), ""
        for learner, result in zip(_stems(part.learners), part.values(), strict=True):
            label, best = best_point(result)
            if not best.failed.all():
                policy, title = _reached(Controller.of(best)), f"{label}\nmedian learner on {model}"
                size = (min(4 + 0.55 * len(policy.actions), 16), min(2 + 0.3 * len(policy.messages), 16))
                yield f"policy-{stem}-{learner}", plots.plot_policy, policy, size, title
                if result.memory:
                    yield (
                        f"controller-{stem}-{learner}",
                        plots.plot_controller,
                        best,
                        (9, min(3 * result.memory.size - 2, 9)),
                        title,
                    )
            if len(result.axes) == 3:
                yield f"grid-{stem}-{learner}", plots.plot_grid, result, (6, 4), ""


def _reached(controller: Controller) -> Policy:
    """The policy's rows that occur, each named with how often."""
    policy, share, rows = controller.policy, controller.share, controller.reached
    names = (policy.messages[row] + f" ({100 * share[row]:.2g}%)" * int(share[row] >= 0) for row in rows)
    return Policy(policy.table[rows], tuple(names), policy.actions)


def _stems(names: list[str]) -> list[str]:
    stems = [slug(name) for name in names]
    distinct = len({stem.lower() for stem in stems}) == len(stems)
    return stems if distinct else [f"{number}-{stem}" for number, stem in enumerate(stems, 1)]
