"""The grammar of a .POMDP file. docs/model-files.md describes it."""

import math
import re

import numpy as np

from jaxpomdp.checks.arguments import suggestion
from jaxpomdp.formats.errors import ModelFileError
from jaxpomdp.formats.pomdp.tokens import END, NAME_RULE, OBJECTIVE, RESERVED, Tokens, is_name
from jaxpomdp.formats.rules import ALL, EACH, RuleLog
from jaxpomdp.formats.source import Source, as_index, is_index, shown
from jaxpomdp.models.model import Model, checked_model
from jaxpomdp.models.rows import Reward, check_sizes, numbered
from jaxpomdp.objectives import NAMES, TERMS, Objective

LISTS = ("states", "actions", "observations")
PREAMBLE = ("discount", "values", *LISTS)
AXES = {
    "t": ("actions", "states", "states"),
    "o": ("actions", "states", "observations"),
    "r": ("actions", "states", "states", "observations"),
}
HEADINGS = (*PREAMBLE, "start", *AXES)
TITLE_ADVICE = "If this line is a title or a remark, put # before it to make it a comment."
NO_ROW_ADVICE = (
    " If the action cannot be taken there, repeat the row and reward of one that can, or stay put at a high cost: this "
    "format has no unavailable actions. PRISM and DRN files have them, and so has Model.from_arrays(offered=...)."
)


def read(source: Source) -> Model:
    return _Reader(Tokens(source)).model()


class _Reader:
    def __init__(self, tokens: Tokens) -> None:
        self.tokens = tokens
        self.given: set[str] = set()
        self.discount: float | None = None
        self.values = "reward"
        self.sizes: dict[str, int] = {}
        self.names: dict[str, dict[str, int]] = {axis: {} for axis in LISTS}

    def model(self) -> Model:
        tokens = self.tokens
        while (heading := self.heading()) in PREAMBLE:
            self.preamble_line(heading)
        for axis in "states", "actions":
            if axis not in self.sizes:
                raise tokens.error("missing_header", f"the '{axis}:' line must come before {shown(tokens.peek())}.")
        self.is_mdp = "observations" not in self.sizes
        if self.is_mdp:
            self.sizes["observations"], self.names["observations"] = self.sizes["states"], self.names["states"]
        self.start = self.start_line() if heading == "start" else self.equal_weights([ALL], include=True)
        self.start_states = np.flatnonzero(self.start)
        self.logs = {table: RuleLog(*(self.sizes[axis] for axis in axes)) for table, axes in AXES.items()}
        if self.is_mdp:
            self.logs["o"].identity([ALL, EACH, EACH], self.sizes["states"])
        while (heading := self.heading()) != END:
            if heading not in AXES:
                self.refuse_repeat(heading)
                raise tokens.error(
                    "syntax", f"'{heading}:' is out of place. The order is: preamble, start, then T, O and R entries."
                )
            self.entry(heading)
        return self.build()

    def build(self) -> Model:
        source = self.tokens.source
        with source.blamed(None, "too_large"):
            transitions, emissions = (self.logs[table].rules().matrix() for table in "to")
        rewards = self.logs["r"].rules()
        states, actions, messages = (tuple(self.names[axis]) or numbered(self.sizes[axis]) for axis in LISTS)
        objective = self.stated_objective()
        try:
            return checked_model(
                states=states,
                actions=actions,
                messages=messages,
                start=self.start,
                transitions=transitions,
                emissions=emissions,
                reward=Reward(rewards.at, rewards.depends_on),
                name=source.name,
                discount=self.discount,
                values=self.values,
                objective=objective,
            )
        except ValueError as error:
            has_no_row = str(error).startswith("the transitions") and " sum to 0. " in str(error)
            raise source.error(None, "row_sum", str(error) + (NO_ROW_ADVICE if has_no_row else "")) from None

    def stated_objective(self) -> Objective | None:
        """`save` states it in a comment where the file would otherwise be read for another."""
        source = self.tokens.source
        if not (found := re.search(rf"(?m)^{OBJECTIVE} ({'|'.join(NAMES)}) ({'|'.join(TERMS)})[ \t]*$", source.text)):
            return None
        with source.blamed(None, "out_of_range"):
            return Objective(found[1], self.discount if found[1] == "discounted" else 1, found[2])  # type: ignore[arg-type]

    def at_heading(self) -> bool:
        """Whether the next words open a statement, known or not."""
        peek = self.tokens.peek
        if peek().lower() == "start" and peek(1).lower() in ("include", "exclude") and peek(2) == ":":
            return True
        return peek() == END or (peek(1) == ":" and is_name(peek()))

    def heading(self) -> str:
        """The keyword of the next statement in lower case, not yet taken."""
        word = self.tokens.peek()
        known = word == END or word.lower() in HEADINGS
        if self.at_heading():
            if known:
                return word.lower()
            hint = suggestion(word, (*PREAMBLE, "start", "T", "O", "R"))
            raise self.tokens.error(
                "unknown_keyword",
                f"{shown(word)} is not a keyword of this format, and skipping it could change the model. "
                f"{hint} {TITLE_ADVICE}",
            )
        cause = f"{shown(word)} needs a colon after it." if known else f"{shown(word)} does not fit here."
        raise self.tokens.error("syntax", f"{cause} {TITLE_ADVICE}")

    def keyword(self) -> str:
        """The next word in lower case, unless the file declares it as a name."""
        word = self.tokens.peek()
        return word if any(word in names for names in self.names.values()) else word.lower()

    def refuse_repeat(self, heading: str) -> None:
        if heading in self.given:
            raise self.tokens.error("duplicate", f"'{heading}:' is given twice. Remove one of the two.")
        self.given.add(heading)

    def preamble_line(self, heading: str) -> None:
        tokens = self.tokens
        self.refuse_repeat(heading)
        tokens.position += 2
        if heading == "discount":
            [self.discount] = self.numbers(1, "'discount:'", "discount")
        elif heading == "values":
            self.values = tokens.peek().lower().removesuffix("s")
            if self.values not in ("reward", "cost"):
                raise tokens.error("syntax", f"'values:' takes 'reward' or 'cost', not {shown(tokens.peek())}.")
            tokens.take()
        else:
            self.declare(heading)

    def word_list(self) -> list[tuple[str, int]]:
        """The words up to the next statement, each with its position."""
        words = []
        while not self.at_heading():
            position, word = self.tokens.position, self.tokens.take()
            if word in RESERVED:
                cause = f"{word!r} is a reserved word. If it opens a line, put a colon after it; if a name, change it."
                raise self.tokens.error("syntax", cause, position)
            words += [(part, position) for part in ([word] if is_name(word) else word.split(","))]
        return words

    def declare(self, axis: str) -> None:
        tokens = self.tokens
        begin = tokens.position - self.at_heading()  # An empty list is reported at its colon.
        listed = self.word_list()
        words = tuple(word for word, _ in listed)
        after = tokens.position
        if tokens.peek().lower() not in (END, *HEADINGS) and tokens.line(after) == tokens.line(after - 1):
            raise self.no_name(after)  # A colon within a name made it look like the next statement.
        if len(words) == 1 and is_index(words[0]) and as_index(words[0]) > 0:
            self.sizes[axis] = as_index(words[0])
        elif len(words) > 1 and words == numbered(len(words)):
            self.sizes[axis] = len(words)
        elif len(words) > 1 and words == numbered(len(words) + 1)[1:]:
            self.sizes[axis], self.names[axis] = len(words), {word: index for index, word in enumerate(words)}
        elif words and is_name(words[0]):
            self.sizes[axis], self.names[axis] = len(words), self.checked_names(axis, listed)
        else:
            for word, position in listed:
                if is_name(word) and tokens.line(position) > tokens.line(begin):
                    raise tokens.error("syntax", f"{shown(word)} does not fit here. {TITLE_ADVICE}", position)
            typed = " ".join(dict.fromkeys(tokens.typed(position) for _, position in listed[:8]))
            found = f"{shown(typed)}. {NAME_RULE} In an entry, a number would be an index." if words else "nothing."
            cause = f"'{axis}:' takes one positive whole number or a list of names, but has {found}"
            raise tokens.error("bad_names", cause, begin)
        with tokens.source.blamed(tokens.line(begin), "too_large"):
            check_sizes(*(self.sizes.get(name, 1) for name in LISTS))

    def checked_names(self, axis: str, listed: list[tuple[str, int]]) -> dict[str, int]:
        tokens, (first, begin) = self.tokens, listed[0]
        if len(listed) == 1 and first[0] in "([{":
            cause = (
                f"{shown(first)} could be one name or a list. A list has no brackets; for one of the {axis}, write 1."
            )
            raise tokens.error("bad_names", cause, begin)
        names: dict[str, int] = {}
        for word, position in listed:
            if not is_name(word):
                raise self.no_name(position)
            if word in names:
                typed = tokens.typed(position).strip(",;")
                why = "" if typed == word else f" It is a part of {shown(typed)}. {NAME_RULE}"
                raise tokens.error("duplicate", f"the name {shown(word)} stands twice among the {axis}.{why}", begin)
            names[word] = len(names)
        return names

    def no_name(self, position: int) -> ModelFileError:
        return self.tokens.error("syntax", f"{shown(self.tokens.typed(position))} is no name. {NAME_RULE}", position)

    def index(self, axis: str, word: str, position: int) -> int:
        if word == "*":
            return ALL
        if word in self.names[axis]:
            return self.names[axis][word]
        size = self.sizes[axis]
        if is_index(word):
            if "1" in self.names[axis]:
                cause = f"the {axis} are named 1 to {size}, so a number is a name here, and {shown(word)} is none."
                raise self.tokens.error("bad_index", cause, position)
            if as_index(word) < size:
                return as_index(word)
            cause = f"the index {shown(word)} is past the end: the {size} {axis} count from 0 to {size - 1}."
            raise self.tokens.error("bad_index", cause, position)
        if is_name(word) and word not in RESERVED:
            hint = suggestion(word, self.names[axis]) if self.names[axis] else f"Use an index from 0 to {size - 1}."
            raise self.tokens.error("unknown_name", f"{shown(word)} is not one of the {axis}. {hint}", position)
        raise self.tokens.error("syntax", f"one of the {axis}, or '*', must stand here, not {shown(word)}.", position)

    def numbers(self, count: int, owner: str, unit: str | None) -> list[float]:
        tokens = self.tokens
        begin = tokens.position
        values = tokens.numbers(unit=unit)
        if len(values) < count and not self.at_heading() and tokens.peek().lower() not in HEADINGS:
            raise tokens.error("syntax", f"{owner} needs a number here, not {shown(tokens.peek())}.")
        if len(values) != count:
            cause = f"{owner} needs {count:,} number{'s' if count > 1 else ''}, but has {len(values):,}."
            raise tokens.error("wrong_count", cause, begin - (not values))
        return values

    def equal_weights(self, states: list[int], *, include: bool) -> np.ndarray:
        listed = np.full(self.sizes["states"], ALL in states)
        listed[states] = True
        chosen = listed == include
        return chosen / max(chosen.sum(), 1)

    def start_line(self) -> np.ndarray:
        tokens, size = self.tokens, self.sizes["states"]
        self.refuse_repeat(tokens.take().lower())
        mode = tokens.take().lower()
        if mode != ":":
            tokens.take()
        elif self.keyword() == "uniform":
            tokens.take()
            return self.equal_weights([ALL], include=True)
        elif not is_name(first := tokens.peek()) or not (first[0].isalpha() or first in self.names["states"]):
            after = tokens.peek(1)
            if not (is_index(first) and (after == END or is_name(after)) and (size > 1 or as_index(first) == 0)):
                return np.array(self.numbers(size, "'start:'", "probability"))
        states = [self.index("states", *listed) for listed in self.word_list()]
        if not states:
            raise tokens.error("bad_names", "the start names no state.", tokens.position - 1)
        return self.equal_weights(states, include=mode != "exclude")

    def entry(self, table: str) -> None:
        tokens = self.tokens
        begin = tokens.position
        if table == "o" and self.is_mdp:
            raise tokens.error("missing_header", "an O entry needs an 'observations:' line in the preamble.")
        axes = AXES[table][:3] if self.is_mdp else AXES[table]
        tokens.take()
        place: list[int] = []
        while len(place) < len(axes) and tokens.skip(":"):
            position = tokens.position
            place.append(self.index(axes[len(place)], tokens.take(), position))
        rest = axes[len(place) :]
        if not rest and tokens.skip(":") and table == "r" and self.is_mdp and tokens.skip("*"):
            tokens.skip(":")
        if len(rest) > 2:
            raise tokens.error("syntax", "an R entry needs a state after its action, as in 'R: a : s : * : * 1'.")
        try:
            self.entry_values(table, place + [EACH] * len(rest), [self.sizes[axis] for axis in rest])
        except ModelFileError:
            raise
        except ValueError as error:
            raise tokens.error("too_large", str(error), begin) from None

    def entry_values(self, table: str, place: list[int], shape: list[int]) -> None:
        log, word = self.logs[table], self.keyword()
        if word not in ("uniform", "identity", "reset"):
            unit = None if table == "r" else "probability"
            values = self.numbers(math.prod(shape), f"this {table.upper()} entry", unit)
            return log.numbers(place, [-cost for cost in values] if table == "r" and self.values == "cost" else values)
        if word == "uniform" and table != "r" and shape:
            log.fill(place, 1 / shape[-1])
        elif word == "identity" and table != "r" and len(shape) == 2 and shape[0] == shape[1]:
            log.identity(place, shape[0])
        elif word == "reset" and table == "t" and len(shape) == 1:
            log.block(place, self.start_states, self.start[self.start_states])
        else:
            allowed = {
                "uniform": "a row or a matrix of T or O",
                "identity": "a square matrix of T or O",
                "reset": "a row of T",
            }
            raise self.tokens.error("syntax", f"{word!r} can only stand for {allowed[word]}.")
        self.tokens.take()
