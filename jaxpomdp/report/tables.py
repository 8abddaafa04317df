"""Tables of results, as plain text, Markdown or LaTeX. Every cell comes out as it was typed."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from jaxpomdp.report.intervals import Contender, Interval, has_score, labelled, median_interval, quantile
from jaxpomdp.results.study import Study

_LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # At the start of a row these would be read as options of the \\ before it.
    "]": "{]}",
    "*": "{*}",
}


def printable(text: str) -> str:
    """Line ends and terminal control codes spelt out."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[str]]

    def _lines(self) -> list[list[str]]:
        return [[printable(cell) for cell in row] for row in (self.header, *self.rows)]

    def text(self) -> str:
        lines = self._lines()
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)

    def markdown(self) -> str:
        lines = [[re.sub(r"([\\`*_\[\]<>|$~&])", r"\\\1", cell) for cell in line] for line in self._lines()]
        lines.insert(1, ["---"] * len(self.header))
        return "\n".join(f"| {' | '.join(line)} |" for line in lines)

    def latex(self) -> str:
        escapes = str.maketrans(_LATEX)
        cells = ([re.sub("-(?=-)", "-{}", cell.translate(escapes)) for cell in line] for line in self._lines())
        header, *rows = (" & ".join(line) + r" \\" for line in cells)
        opening = rf"\begin{{tabular}}{{{'l' * len(self.header)}}}"
        return "\n".join([opening, r"\hline", header, r"\hline", *rows, r"\hline", r"\end{tabular}"])


def shown(value: float, form: str = ".5g") -> str:
    return "failed" if value == -math.inf else format(value, form)


def with_interval(interval: Interval, form: str = ".5g") -> str:
    return f"{shown(interval.value, form)} ({shown(interval.low, form)} to {shown(interval.high, form)})"


def summary_table(study: Study) -> Table:
    """A row for each model, learner and grid point."""
    rows = []
    for (model, _), result in study.items():
        for label, part in labelled(result):
            scores = ["-", "-"]
            if has_score(part):
                scores = [with_interval(median_interval(part.score), ".3f"), shown(quantile(part.score, 0.1), ".3f")]
            reward = with_interval(median_interval(part.average_reward))
            rows.append([model, label, reward, *scores, *map(str, (part.failed.size, part.failed.sum()))])
    header = ["model", "learner", "median reward (95%)", "median score (95%)", "10th percentile", "seeds", "failed"]
    return Table(header, rows)


def comparison_table(contenders: Sequence[Contender]) -> Table:
    header = ["learner", f"interquartile mean {contenders[0].measure} (95%)", "behind the leader, paired (95%)"]
    return Table(header, [[c.label, with_interval(c.value, ".4g"), with_interval(c.behind, ".3g")] for c in contenders])
