"""A .POMDP file as a stream of words that know their lines."""

import bisect
import gzip
import math
import os
import re
import sys
import unicodedata
import zlib

from jaxpomdp.formats.errors import ModelFileError
from jaxpomdp.storage.files import PathLike

MAX_CHARACTERS = 2**28
RESERVED = frozenset(
    ("discount", "values", "states", "actions", "observations", "start", "include", "exclude")
    + ("T", "O", "R", "uniform", "identity", "reset", "reward", "cost")
)
NUMBER = re.compile(r"[+-]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?")
DECIMAL_COMMA = re.compile(r"[+-]?[0-9]+,[0-9]+(?:[eE][+-]?[0-9]+)?")
END = ""


def is_name(word: str) -> bool:
    """A letter of any script, then letters, digits, `-` or `_`."""
    return word[:1].isalpha() and word.replace("-", "_").isidentifier()


def is_index(word: str) -> bool:
    return word.isascii() and word.isdigit()


def as_index(word: str) -> int:
    """The value of a run of digits. One too long for `int` is cut to a value that is past every limit all the same."""
    return int(word.lstrip("0")[:30] or "0")


def shown(word: str) -> str:
    return "the end of the file" if word == END else repr(word if len(word) <= 40 else word[:40] + "...")


class Tokens:
    """The words of a file, with a cursor."""

    def __init__(self, path: PathLike) -> None:
        self.path = os.fspath(path)
        self.position = 0
        self.words: list[str] = []
        self._line_ends: list[int] = []
        text = unicodedata.normalize("NFC", self._text())
        for old, new in (":", " : "), ("*", " * "), (";", " "), ("\N{MINUS SIGN}", "-"):
            text = text.replace(old, new)
        for line in text.removesuffix("\n").split("\n"):
            code = line.partition("#")[0]
            if "\0" in code or "\N{REPLACEMENT CHARACTER}" in code:
                cause = "this line is not UTF-8 text. Save the file as UTF-8; a compressed file must end in .gz."
                raise ModelFileError(self.path, len(self._line_ends) + 1, "syntax", cause)
            words = _split_at_commas(code) if "," in code else code.split()
            self.words.extend(map(sys.intern, words))
            self._line_ends.append(len(self.words))
        self.words += [END] * 4  # Room to look ahead.

    def _text(self) -> str:
        opener = gzip.open if self.path.lower().endswith(".gz") else open
        try:
            # Comments may hold any bytes, hence "replace".
            with opener(self.path, "rt", encoding="utf-8-sig", errors="replace") as file:
                text = file.read(MAX_CHARACTERS + 1)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise ModelFileError(self.path, None, "syntax", f"this is not a whole gzip file ({error}).") from None
        if len(text) > MAX_CHARACTERS:
            raise ModelFileError(self.path, None, "too_large", f"the limit for a file is {MAX_CHARACTERS >> 20} MiB.")
        return text

    def peek(self, ahead: int = 0) -> str:
        return self.words[self.position + ahead]

    def take(self) -> str:
        word = self.words[self.position]
        self.position += word != END
        return word

    def skip(self, word: str) -> bool:
        found = self.words[self.position] == word
        self.position += found
        return found

    def line(self, position: int) -> int:
        return min(bisect.bisect_right(self._line_ends, position) + 1, len(self._line_ends))

    def error(self, kind: str, cause: str, position: int | None = None) -> ModelFileError:
        return ModelFileError(self.path, self.line(self.position if position is None else position), kind, cause)

    def numbers(self, *, unit: str | None) -> list[float]:
        """Take a run of numbers. With `unit`, which names them in errors, each must be from 0 to 1."""
        values = []
        while True:
            word, length = self.peek(), 1
            if word in ("-", "+"):
                word, length = word + self.peek(1), 2
            if not NUMBER.fullmatch(word):
                break
            value = float(word)
            if math.isinf(value):
                raise self.error("out_of_range", f"the number {shown(word)} overflows.")
            if unit and not 0 <= value <= 1:
                raise self.error("out_of_range", f"the {unit} {shown(word)} is outside 0 to 1.")
            values.append(value)
            self.position += length
        if DECIMAL_COMMA.fullmatch(word):
            raise self.error(
                "syntax",
                f"the comma in {shown(word)} could be a decimal mark. "
                "Write decimals with a point, and put a space between two numbers.",
            )
        return values


def _split_at_commas(code: str) -> list[str]:
    """Commas separate words, except that `0,5` stays whole: only the reader knows if a decimal could stand there."""
    words = []
    for chunk in code.split():
        chunk = chunk.strip(",")
        words += [chunk] if DECIMAL_COMMA.fullmatch(chunk) else chunk.replace(",", " ").split()
    return words
