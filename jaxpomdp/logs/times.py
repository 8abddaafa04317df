"""A column of steps or times: numbers, dates, times of day, or dates with times."""

import datetime
import functools
import math
import re
from array import array
from collections.abc import Sequence

import numpy as np

from jaxpomdp.logs.cells import FILL_IN, NUMBER, BadCell, Numbers, plain
from jaxpomdp.logs.log import Real

DAY = 86400
_EPOCH = datetime.datetime(1970, 1, 1)
_CLOCK = re.compile(
    r"(?P<date>.*?)[\s,:T]*(?<!\d)(?P<hour>\d{1,2}):(?P<minute>[0-5]\d)(?::(?P<second>[0-6]\d(?:[.,]\d+)?))?"
    r"\s*(?:(?P<half>[ap])\.?m\.?)?\s*(?P<zone>Z|UTC|GMT)?\s*(?:(?P<sign>[+-])(?P<hours>\d\d):?(?P<minutes>\d\d)?)?"
    r"(?P<year> \d{4})?",
    re.IGNORECASE,
)
_UNAMBIGUOUS = ("%Y %m %d", "%Y%m%d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d %b %y", "%Y %b %d")
_READINGS = (("%d %m %Y", "%d %m %y"), ("%m %d %Y", "%m %d %y"))


@functools.lru_cache(maxsize=4096)
def _midnights(text: str) -> tuple[float, float]:
    """A date in seconds, read with the day first and with the month first. NaN where that fails."""
    bare = re.sub(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?<=\d)(st|nd|rd|th)\b|\bat$", "", text.lower())
    words = " ".join(re.findall(r"\w+", bare))

    def read(forms: Sequence[str]) -> float:
        for form in forms:
            try:
                return (datetime.datetime.strptime(words, form) - _EPOCH).total_seconds()
            except ValueError:
                continue
        return math.nan

    day_first, month_first = (read((*own, *_UNAMBIGUOUS)) for own in _READINGS)
    dotted = re.search(r"\d\.\d+\.\d", text)  # Nobody who writes 1.2.2024 puts the month first.
    return day_first, day_first if dotted else month_first


def _seconds(text: str) -> tuple[float, float, str]:
    """Both readings of a moment, and its kind. Moments of different kinds cannot be compared."""
    try:
        moment = datetime.datetime.fromisoformat(text)
    except ValueError:
        pass
    else:
        seconds = moment.timestamp() if moment.tzinfo else (moment - _EPOCH).total_seconds()
        return seconds, seconds, "date with a time zone" if moment.tzinfo else "date"
    if not (clock := _CLOCK.fullmatch(text)):
        return *_midnights(text), "date"
    hour = int(clock["hour"]) % 12 + 12 * (clock["half"].lower() == "p") if clock["half"] else int(clock["hour"])
    offset = int((clock["sign"] or "+") + "1") * (60 * int(clock["hours"] or 0) + int(clock["minutes"] or 0))
    seconds = 60 * (60 * hour + int(clock["minute"]) - offset) + float((clock["second"] or "0").replace(",", "."))
    if not clock["date"]:
        return seconds, seconds, "time of day"
    day_first, month_first = _midnights(clock["date"] + (clock["year"] or ""))
    kind = "date with a time zone" if clock["zone"] or clock["sign"] else "date"
    return day_first + seconds, month_first + seconds, kind


class Times:
    """The first cell says whether they are numbers."""

    def __init__(self, role: str, decimal: str | None = None, delimiter: str = ",") -> None:
        self.role, self.kind = role, ""
        self.numbers = Numbers(role, decimal, delimiter)
        self.day_first, self.month_first = array("d"), array("d")

    def extend(self, cells: Sequence[str]) -> None:
        if not self.kind and any(pattern.fullmatch(plain(cells[0])) for pattern in NUMBER.values()):
            self.kind = "number"
        if self.kind == "number":
            self.numbers.extend(cells)
            return
        for cell in cells:
            row, text = len(self.day_first), " ".join(cell.split())
            day_first, month_first, kind = _seconds(text)
            if not text:
                raise BadCell(row, f"this row has no {self.role}. {FILL_IN}")
            if math.isnan(day_first) and math.isnan(month_first):
                raise BadCell(row, f"the {self.role} {text!r} is no number or date. {self._remedy}")
            if kind != (self.kind or kind):
                raise BadCell(row, f"{text!r} is a {kind}, but the first row has a {self.kind}. Write them alike.")
            self.kind = kind
            self.day_first.append(day_first)
            self.month_first.append(month_first)

    @property
    def _remedy(self) -> str:
        return f"Write dates as 2024-01-31 14:30:00, or keep the file's order with --column {self.role}="

    def finished(self) -> Real:
        """Only their order matters, so dates that can be read both ways are refused only if that changes it."""
        if self.kind == "number":
            return self.numbers.finished()
        one, other = np.asarray(self.day_first), np.asarray(self.month_first)
        failed = [np.isnan(one), np.isnan(other)]
        if failed[0].any() and failed[1].any():
            row = max(own.argmax() for own in failed)
            raise BadCell(row, f"some dates have the day first, and others the month. {self._remedy}")
        if failed[0].any() or failed[1].any():
            return other if failed[0].any() else one
        if (one != other).any():
            order = np.argsort(one, kind="stable")
            if (swapped := np.diff(other[order]) < 0).any():
                raise BadCell(
                    order[swapped.argmax()],
                    f"this date could have the day or the month first, and the order depends on it. {self._remedy}",
                )
        return one
