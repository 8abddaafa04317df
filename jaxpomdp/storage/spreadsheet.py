"""Writing CSV in which users' names stay text."""

import csv
import io
import math
import re
from collections.abc import Iterable, Sequence

from jaxpomdp.storage.files import PathLike, atomic_write

# What a spreadsheet would run as a formula, or turn into another number, a date, a time or a truth value.
_CONVERTED = re.compile(
    r"\s*[=+\-@].*|[\t\r'].*|(?!(0|[1-9]\d{0,14})$)[\d\s.,/:%$-]*\d[\d\s.,/:%-]*(e[+-]?\d+|\s?[ap]m)?|true|false"
    r"|(\d+[ -]?)?(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[ -]?\d+"
    r"|\d+[ -]?(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*",
    re.IGNORECASE | re.DOTALL,
)


def _cell(value: object) -> object:
    if isinstance(value, str):
        return f"'{value}" if _CONVERTED.fullmatch(value) else value
    return "" if isinstance(value, float) and math.isnan(value) else value


def write_csv(path: PathLike, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A text that a spreadsheet would run or convert gets an apostrophe before it. NaN becomes an empty cell."""
    with atomic_write(path) as file:
        text = io.TextIOWrapper(file, encoding="utf-8-sig", newline="")
        writer = csv.writer(text)
        writer.writerow(map(_cell, header))
        writer.writerows(map(_cell, row) for row in rows)
        text.detach()
