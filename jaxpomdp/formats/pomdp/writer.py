"""Writing a model as a .POMDP file."""

import contextlib
import gzip
import itertools
from collections.abc import Iterator

import numpy as np

from jaxpomdp.formats.pomdp.portable import portable
from jaxpomdp.formats.pomdp.tokens import NAME_RULE, RESERVED, is_name, normal
from jaxpomdp.formats.source import is_packed
from jaxpomdp.models.model import Model, Outcomes
from jaxpomdp.models.rows import numbered, row_indices
from jaxpomdp.storage.files import PathLike, atomic_write

TITLE = "# Converted by jaxpomdp."
PACKED_NAME = "jaxpomdp-converted.pomdp"
NOT_HELD = {"first_override": "first messages", "offered": "actions that are not offered", "time_limit": "a time limit"}


def save(model: Model, path: PathLike, *, names: bool = True, strict: bool = False) -> list[str]:
    """Write `model` to `path`, gzipped if that ends in .gz, so that it reads back the same.

    Args:
        names: False writes the lists as counts.
        strict: write the nearest model that other solvers can read, instead of refusing what the format cannot hold.

    Returns:
        What had to change, in sentences, which also head the file. Only `strict` changes anything.
    """
    notes: list[str] = []
    if strict:
        model, notes = portable(model)
    for field, what in NOT_HELD.items():
        if not strict and getattr(model, field) is not None:
            raise ValueError(f"A .POMDP file cannot hold {what}. Pass strict=True to write the nearest model it can.")
    heading = [TITLE, *(f"# {note.encode('ascii', 'backslashreplace').decode()}" for note in notes)] * strict
    with atomic_write(path) as raw, contextlib.ExitStack() as stack:
        file = stack.enter_context(gzip.GzipFile(PACKED_NAME * strict, "wb", 9, raw, 0)) if is_packed(path) else raw
        file.writelines(f"{line}\n".encode() for line in itertools.chain(heading, _lines(model, names)))
    return notes


def opening(path: PathLike) -> bytes:
    """The first bytes of what `strict` writes there. A gzip file is known by the name in its header."""
    return b"\x1f\x8b\x08\x08\0\0\0\0\x02\xff" + PACKED_NAME.encode() if is_packed(path) else TITLE.encode()


def _lines(model: Model, names: bool) -> Iterator[str]:
    lists = [model.states, model.actions, model.messages]
    states, actions, messages = lists = lists if names else [numbered(len(words)) for words in lists]
    if model.discount is not None:
        yield f"discount: {model.discount!r}"
    yield f"values: {'cost' if model.values == 'cost' else 'reward'}"
    for heading, words in zip(("states", "actions", "observations"), lists, strict=True):
        yield f"{heading}: {_declared(words)}"
    yield "start: " + " ".join(map(repr, model.start.tolist()))
    for heading, table, columns in ("T", model.transitions, states), ("O", model.emissions, messages):
        cells = zip(row_indices(table).tolist(), table.indices.tolist(), table.data.tolist(), strict=True)
        for row, column, probability in cells:
            action, state = divmod(row, len(states))
            yield f"{heading}: {actions[action]} : {states[state]} : {columns[column]} {probability!r}"

    depends_on = model.reward.depends_on
    for moves in _rewarded_moves(model):
        for piece, rewards in model.paid(moves):
            places = np.column_stack(piece[:4]) * depends_on
            places, first = np.unique(places[rewards != 0], axis=0, return_index=True)
            values = rewards[rewards != 0][first] * (-1 if model.values == "cost" else 1)
            for place, value in zip(places.tolist(), values.tolist(), strict=True):
                fields = zip((actions, states, states, messages), place, depends_on, strict=True)
                yield f"R: {' : '.join(words[index] if used else '*' for words, index, used in fields)} {value!r}"


def _rewarded_moves(model: Model) -> Iterator[Outcomes]:
    """The moves whose rewards can be paid: those of T, and those that a restart would add."""
    yield model.moves()
    if any(model.reward.depends_on[2:]):
        ends, starts = np.flatnonzero(model.terminal), np.flatnonzero(model.start)
        size = max(1, 2**20 // (model.num_actions * len(starts)))
        for begin in range(0, len(ends), size):
            grid = np.meshgrid(np.arange(model.num_actions), ends[begin : begin + size], starts, 0, 0, indexing="ij")
            yield Outcomes(*(axis.ravel() for axis in grid))


def _declared(words: tuple[str, ...]) -> str:
    if words == numbered(len(words)):
        return str(len(words))
    if len(words) > 1 and words == numbered(len(words) + 1)[1:]:
        return " ".join(words)
    for word in words:
        if not is_name(word) or word in RESERVED or normal(word) != word or (len(words) == 1 and word[0] in "([{"):
            raise ValueError(
                f"A .POMDP file cannot hold the name {word!r}. {NAME_RULE} Nor is it a keyword. "
                "Rename it, or pass names=False or strict=True."
            )
    return " ".join(words)
