"""Writing CSV in which users' names stay text."""

import csv
import io
import math
import re
from collections.abc import Iterable, Sequence

from jaxpomdp.storage.files import PathLike, atomic_write

_MONTH = (
    "(jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?"
    "|sep(t|tember)?|oct(ober)?|nov(ember)?|dec(ember)?)"
)
# What a spreadsheet would run as a formula, or turn into another number, a date, a time or a truth value.
_CONVERTED = re.compile(
    r"\s*[=+\-@].*|[\t\r'].*|(?!(0|[1-9]\d{0,14})$)[\d\s.,/:%$-]*\d[\d\s.,/:%-]*(e[+-]?\d+|\s?[ap]m)?|true|false"
    rf"|(\d+[ -]?)?{_MONTH}[ -]?\d+|\d+[ -]?{_MONTH}",
    re.IGNORECASE | re.DOTALL,
)


def _cell(value: object) -> object:
    if isinstance(value, str):
        return f"'{value}" if _CONVERTED.fullmatch(value) else value
    return "" if isinstance(value, float) and math.isnan(value) else value


def unguarded(cell: str) -> str:
    """A name without the apostrophe that `write_csv` puts before it."""
    return cell[1:] if cell.startswith("'") and _CONVERTED.fullmatch(cell[1:]) else cell


def write_csv(path: PathLike, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A text that a spreadsheet would run or convert gets an apostrophe before it. NaN becomes an empty cell."""
    with atomic_write(path) as file:
        text = io.TextIOWrapper(file, encoding="utf-8-sig", newline="")
        writer = csv.writer(text)
        writer.writerow(map(_cell, header))
        writer.writerows(map(_cell, row) for row in rows)
        text.detach()
