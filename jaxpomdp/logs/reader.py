"""Reading a CSV log, as a program or a spreadsheet writes it."""

import csv
import itertools
import math
import os
import re
import unicodedata
from array import array
from typing import NamedTuple, TextIO

import numpy as np
from jaxtyping import Float

from jaxpomdp.logs.estimate import MAX_LOGGED_PAIRS, Coded
from jaxpomdp.storage.files import PathLike

COLUMNS = {"message": ("message", "observation"), "action": ("action",), "reward": ("reward",)}
DELIMITERS = ",;\t|"
TITLE_LINES = 100
_SPACED = re.compile(r"[+-]?\d{1,3}(?:[ '’]\d{3})+(?:[.,]\d*)?")
# Numbers by their decimal mark. The other mark may group thousands, so 1,234 and 1.234 each fit both.
_NUMBER = {
    mark: re.compile(
        rf"[+-]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[{other}]\d{{3}})+)(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][+-]?\d+)?"
    )
    for mark, other in (".,", ",.")
}


class Log(NamedTuple):
    """`estimate(*log)` takes it."""

    messages: Coded
    actions: Coded
    rewards: Float[np.ndarray, " rows"]


def read_log(path: PathLike, *, decimal: str | None = None, exact_names: bool = False) -> Log:
    """Read the columns message (or observation), action and reward from a UTF-8 CSV file.

    Args:
        decimal: "." or ",", for a file whose numbers could be read either way.
        exact_names: take names such as "go", "Go" and "go." as different. Otherwise they are refused as ambiguous.
    """
    name = os.fspath(path)
    if decimal not in (None, *_NUMBER):
        raise ValueError(f"The decimal mark must be '.' or ',', not {decimal!r}.")
    try:
        with open(path, encoding="utf-8-sig", newline="") as file:
            return _read(file, name, decimal, exact_names)
    except UnicodeDecodeError:
        raise ValueError(f"{name} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
    except csv.Error as error:
        raise ValueError(f"{name} is not valid CSV ({error}). Check for a quotation mark that is not closed.") from None


def _header(file: TextIO, name: str) -> tuple[int, str, list[int], int]:
    """The header's line and delimiter, the three columns' positions, and the number of columns."""
    for line, text in enumerate(itertools.islice(file, TITLE_LINES), 1):
        for delimiter in DELIMITERS:
            cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])
            words = [cell.strip().lower().removesuffix("s") for cell in cells]
            # The first of a column's names that occurs is the one used.
            found = [next((word for word in names if word in words), None) for names in COLUMNS.values()]
            if None not in found:
                if twice := [word for word in found if words.count(word) > 1]:  # type: ignore[arg-type]
                    raise ValueError(f"{name}:{line}: there are two columns called {twice[0]!r}. Rename one.")
                return line, delimiter, [words.index(word) for word in found], len(cells)  # type: ignore[arg-type]
    raise ValueError(
        f"{name} has no header with the columns message, action and reward in its first {TITLE_LINES} lines. "
        "Columns are separated by commas, semicolons, tabs or bars."
    )


class _Names(dict[str, int]):
    """Numbers each spelling as it first occurs, and refuses a blank."""

    def __missing__(self, text: str) -> int:
        if not text.strip() or len(self) > MAX_LOGGED_PAIRS:
            raise KeyError(text)
        self[text] = len(self)
        return self[text]

    def coded(self, codes: array, place: str, exact_names: bool) -> Coded:
        cleaned = [unicodedata.normalize("NFC", " ".join(text.split())) for text in self]
        if all(re.fullmatch(r"-?[0-9]{1,15}([.,]0+)?", text) for text in cleaned):
            cleaned = [re.sub(r"[.,]0+$", "", text) for text in cleaned]
            names = sorted(set(cleaned), key=lambda text: (int(text), text))
        else:
            names = sorted(set(cleaned))
        spelt: dict[str, str] = {}
        for text in () if exact_names else names:
            folded = unicodedata.normalize("NFKC", text).casefold().rstrip(".\0") or text
            if (other := spelt.setdefault(folded, text)) != text:
                raise ValueError(
                    f"{place} {other!r} and {text!r} differ only in letter case, width or a final point. "
                    "Spell them alike, or use --exact-names if they are two."
                )
        position = {text: index for index, text in enumerate(names)}
        return Coded(np.array([position[text] for text in cleaned])[np.asarray(codes)], tuple(names))


class _Numbers:
    """Reads rewards, and works out from all of them which mark is the decimal one."""

    def __init__(self, decimal: str | None, delimiter: str) -> None:
        self.mark = decimal
        self.commas_part_columns = delimiter == ","
        self.either: list[tuple[int, str, str]] = []  # The index, text and place of each that fits both marks.
        self.values = array("d")

    def add(self, cell: str, place: str) -> None:
        text = unicodedata.normalize("NFKC", cell).strip().replace("\N{MINUS SIGN}", "-")
        text = re.sub(r"[^\d+.,-]", "", text) if _SPACED.fullmatch(text) else text
        marks = [mark for mark, pattern in _NUMBER.items() if pattern.fullmatch(text)]
        if not marks:
            raise ValueError(f"{place}: the reward {cell.strip()!r} is not a number.")
        if len(marks) == 1:
            if self.mark not in (None, marks[0]):
                raise ValueError(
                    f"{place}: the reward {text!r} does not have the decimal mark {self.mark!r} as others do."
                )
            self.mark = marks[0]
        elif self.mark is None and ("," in text or "." in text):
            self.either.append((len(self.values), text, place))
        self.values.append(self._value(text, self.mark or ".", place))

    def _value(self, text: str, mark: str, place: str) -> float:
        value = float(text.replace("," if mark == "." else ".", "").replace(",", "."))
        if math.isinf(value):
            raise ValueError(f"{place}: the reward {text!r} overflows.")
        return value

    def finished(self) -> np.ndarray:
        for index, text, place in self.either:
            if self.mark is None and not (self.commas_part_columns and "." in text):
                raise ValueError(f"{place}: {text!r} could hold decimals or thousands. Say which with --decimal . or ,")
            self.values[index] = self._value(text, self.mark or ".", place)
        return np.asarray(self.values)


def _read(file: TextIO, name: str, decimal: str | None, exact_names: bool) -> Log:
    header_line, delimiter, columns, width = _header(file, name)
    reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True)
    messages, actions, numbers = _Names(), _Names(), _Numbers(decimal, delimiter)
    message_codes, action_codes, rewards = array("i"), array("i"), numbers.values
    at_message, at_action, at_reward = columns
    for row in reader:
        try:  # The usual row, at the least cost. Anything else is looked at properly below.
            message, action, cell = messages[row[at_message]], actions[row[at_action]], row[at_reward]
            if numbers.mark == ",":
                reward = math.nan if "." in cell else float(cell.replace(",", "."))
            else:
                reward = math.nan if numbers.mark is None and "." in cell else float(cell)
            if reward - reward == 0 and len(row) <= width and "_" not in cell:
                message_codes.append(message)
                action_codes.append(action)
                rewards.append(reward)
                continue
        except (LookupError, ValueError):
            pass
        if not any(cell.strip() for cell in row):
            continue
        place = f"{name}:{header_line + reader.line_num}"
        if any(cell.strip() for cell in row[width:]):
            raise ValueError(
                f"{place}: this row has more cells than the header. Quote a cell that holds a {delimiter!r}."
            )
        for column, position in zip(COLUMNS, columns, strict=True):
            if position >= len(row) or not row[position].strip():
                raise ValueError(f"{place}: this row has no {column}. Fill it in, or remove the row if it is no step.")
        if max(len(messages), len(actions)) > MAX_LOGGED_PAIRS:
            raise ValueError(
                f"{place}: the log has over {MAX_LOGGED_PAIRS:,} different messages or actions, the limit."
            )
        numbers.add(row[at_reward], place)
        message_codes.append(messages[row[at_message]])
        action_codes.append(actions[row[at_action]])
    if not rewards:
        raise ValueError(f"{name} has no rows below its header.")
    return Log(
        messages.coded(message_codes, f"{name}: the messages", exact_names),
        actions.coded(action_codes, f"{name}: the actions", exact_names),
        numbers.finished(),
    )
