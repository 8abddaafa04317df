"""Writing a model as a .POMDP file that reads back the same."""

import contextlib
import gzip
import os
import unicodedata
from collections.abc import Iterator

import numpy as np

from jaxpomdp.formats.pomdp.tokens import RESERVED, is_name
from jaxpomdp.models.model import Model, Outcomes
from jaxpomdp.models.rows import numbered, row_indices
from jaxpomdp.storage.files import PathLike, atomic_write


def save(model: Model, path: PathLike, *, names: bool = True) -> None:
    """Write `model` to `path`, gzipped if that ends in .gz. With `names=False` the lists are written as counts."""
    if model.first_override is not None:
        raise ValueError("A .POMDP file cannot hold first messages. Save the model from before `with_first_messages`.")
    with atomic_write(path) as raw:
        packed = os.fspath(path).lower().endswith(".gz")
        with gzip.GzipFile("", "wb", fileobj=raw, mtime=0) if packed else contextlib.nullcontext(raw) as file:
            file.writelines(f"{line}\n".encode() for line in _lines(model, names))


def _lines(model: Model, names: bool) -> Iterator[str]:
    lists = [model.states, model.actions, model.messages]
    states, actions, messages = lists = lists if names else [numbered(len(words)) for words in lists]
    if model.discount is not None:
        yield f"discount: {model.discount!r}"
    yield f"values: {model.values}"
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
        for state in np.flatnonzero(model.terminal):
            grid = np.meshgrid(np.arange(model.num_actions), state, np.flatnonzero(model.start), 0, 0, indexing="ij")
            yield Outcomes(*(axis.ravel() for axis in grid))


def _declared(words: tuple[str, ...]) -> str:
    if words == numbered(len(words)):
        return str(len(words))
    for word in words:
        if not is_name(word) or word in RESERVED or not unicodedata.is_normalized("NFC", word):
            raise ValueError(
                f"A .POMDP file cannot hold the name {word!r}: a name is a letter, then letters, digits, '-' or '_', "
                "and no reserved word. Rename it, or pass names=False."
            )
    return " ".join(words)
