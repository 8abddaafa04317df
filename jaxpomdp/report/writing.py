"""Every figure and table of a study, written to one folder."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from jaxpomdp.checks.extras import optional
from jaxpomdp.report import plots
from jaxpomdp.report.intervals import best_point, compare, compared_models
from jaxpomdp.report.tables import comparison_table, summary_table
from jaxpomdp.results.study import Study
from jaxpomdp.storage.files import PathLike, atomic_write, slug

FORMATS = ("png", "pdf", "svg")


def write_report(study: Study, out: PathLike, formats: Sequence[str] = FORMATS) -> list[Path]:
    """Write the figures in each format, the tables as Markdown and LaTeX, and the tidy CSV. Returns the files."""
    figures, folder, written = optional("matplotlib.figure", "plot"), Path(out), []
    folder.mkdir(parents=True, exist_ok=True)

    def draw(name: str, plot: Callable, data: Any, size: tuple[float, float] = (8, 4), title: str = "") -> None:
        figure = figures.Figure(size, layout="constrained")
        ax = plot(data, figure.add_subplot())
        if title:
            ax.set_title(title, fontsize="medium", **plots.AS_TYPED)
        for suffix in formats:
            written.append(folder / f"{name}.{suffix}")
            with atomic_write(written[-1]) as file:
                figure.savefig(file, format=suffix, dpi=150, bbox_inches="tight")

    for stem, model in zip(_stems(study.models), study.models, strict=True):
        part = study.sel(model=model)
        draw(f"curves-{stem}", plots.plot_curves, part)
        draw(f"scores-{stem}", plots.plot_scores, part)
        for learner, result in zip(_stems(part.learners), part.values(), strict=True):
            label, best = best_point(result)
            if not best.failed.all():
                size = (min(4 + 0.55 * len(result.actions), 16), min(2 + 0.3 * len(result.messages), 16))
                title = f"{label}\nmedian learner on {model}"
                draw(f"policy-{stem}-{learner}", plots.plot_policy, best.learned_policy(), size, title)
            if len(result.axes) == 3:
                draw(f"grid-{stem}-{learner}", plots.plot_grid, result, (6, 4))

    tables = {"summary": summary_table(study)}
    if compared_models(study) and len(tables["summary"].rows) > 1:
        contenders = compare(study)
        tables["comparison"] = comparison_table(contenders)
        draw("comparison", plots.plot_comparison, contenders, (8, 1.5 + 0.35 * min(len(contenders), plots.MAX_LINES)))
    for name, table in tables.items():
        for suffix, text in ("md", table.markdown()), ("tex", table.latex()):
            written.append(folder / f"{name}.{suffix}")
            with atomic_write(written[-1]) as file:
                file.write(f"{text}\n".encode())
    study.to_csv(folder / "results.csv")
    return [*written, folder / "results.csv"]


def _stems(names: list[str]) -> list[str]:
    stems = [slug(name) for name in names]
    distinct = len({stem.lower() for stem in stems}) == len(stems)
    return stems if distinct else [f"{number}-{stem}" for number, stem in enumerate(stems, 1)]
