"""Reading a CSV log, as a program or a spreadsheet writes it."""

import csv
import dataclasses
import operator
import os
from array import array
from collections.abc import Iterator, Mapping
from typing import TextIO

import numpy as np

from jaxpomdp.logs.cells import NUMBER, BadCell, Names, Numbers
from jaxpomdp.logs.header import Header, checked_roles, find_header
from jaxpomdp.logs.linking import linked
from jaxpomdp.logs.log import Coded, Log
from jaxpomdp.logs.order import EPOCH_SECONDS, Columns
from jaxpomdp.logs.times import Times
from jaxpomdp.storage.files import PathLike

BATCH = 512  # Rows. Many more would outlive the garbage collector's youngest generation, which is slow.


def read_log(
    path: PathLike,
    *,
    columns: Mapping[str, str | None] | None = None,
    decimal: str | None = None,
    exact_names: bool = False,
) -> Log:
    """Read a UTF-8 CSV file, and put its rows in order.

    Args:
        columns: the names of those that are not called by a usual one, by role: message, action, reward, user,
            episode, step, time, done, truncated or next-message. None for a role ignores its column.
        decimal: "." or ",", for a file whose numbers could be read either way.
        exact_names: take names such as "go", "Go" and "go." as different. Otherwise they are refused as ambiguous.
    """
    name, named, lines = os.fspath(path), checked_roles(columns), array("q")
    if decimal not in (None, *NUMBER):
        raise ValueError(f"The decimal mark must be '.' or ',', not {decimal!r}.")
    try:
        with open(path, encoding="utf-8-sig", newline="") as file:
            header = find_header(file, name, named)
            found = _columns(_batches(file, name, header, lines), header, named, decimal, exact_names)
        log = linked(found, name)
    except BadCell as error:
        raise ValueError(f"{name}:{lines[error.row]}: {error}") from None
    except UnicodeDecodeError:
        raise ValueError(f"{name} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
    except csv.Error as error:
        raise ValueError(f"{name} is not valid CSV ({error}). Check for a quotation mark that is not closed.") from None
    titles = {role: [header.cells[at] for at in own] for role, own in header.positions.items()}
    return log._replace(messages=dataclasses.replace(log.messages, columns=titles))


def _batches(file: TextIO, name: str, header: Header, lines: array) -> Iterator[list[list[str]]]:
    """The rows that are not empty, at the header's width or more. Their line numbers are added to `lines`."""
    reader = csv.reader(file, delimiter=header.delimiter, skipinitialspace=True)
    width, at_reward, batch = len(header.cells), header.positions["reward"][0], []
    for row in reader:
        if len(row) != width or not row[at_reward].strip():
            if not any(cell.strip() for cell in row):
                continue
            if any(cell.strip() for cell in row[width:]):
                raise ValueError(
                    f"{name}:{header.line + reader.line_num}: this row has more cells than the header. "
                    f"Quote a cell that holds a {header.delimiter!r}."
                )
            row += [""] * (width - len(row))
        batch.append(row)
        lines.append(header.line + reader.line_num)
        if len(batch) == BATCH:
            yield batch
            batch = []
    if not lines:
        raise ValueError(f"{name} has no rows below its header.")
    if batch:
        yield batch


def _columns(
    batches: Iterator[list[list[str]]], header: Header, named: dict[str, str], decimal: str | None, exact: bool
) -> Columns:
    at = header.positions
    rewards = Numbers("reward", decimal, header.delimiter)
    times = {role: Times(role, decimal, header.delimiter) for role in ("step", "time") if role in at}
    names = {position: Names(role) for role in at if role not in ("reward", *times) for position in at[role]}
    readers: list[tuple[list[int], Names | Numbers | Times]] = [(at["reward"], rewards)]
    readers += [([position], own) for position, own in names.items()] + [(at[role], times[role]) for role in times]
    for batch in batches:
        for positions, column in readers:
            cells = map(operator.itemgetter(*positions), batch)
            column.extend(list(cells if len(positions) == 1 else map(" ".join, cells)))  # A date beside a time.

    def coded(role: str, blanks: bool = False) -> list[Coded]:
        return [names[position].coded(exact=exact, blanks=blanks) for position in at.get(role, ())]

    flags = [names[position].flags() for role in ("done", "truncated") for position in at.get(role, ())]
    moments = {role: column.finished() for role, column in times.items()}
    doubt = None
    for role, column in times.items():
        title = header.cells[at[role][-1]]
        vague = column.kind == "number" and moments[role].max() < EPOCH_SECONDS and title.lower() in ("time", "t")
        if role not in named and (vague or column.kind == "time of day") and (role == "time" or "time" not in at):
            doubt = title
    return Columns(
        message=coded("message")[0],
        action=coded("action")[0],
        reward=rewards.finished(),
        user=_together(coded("user")),
        episode=_together(coded("episode")),
        step=moments.get("step"),
        time=moments.get("time"),
        done=np.any(flags, axis=0) if flags else None,
        next_message=next(iter(coded("next-message", blanks=True)), None),
        doubtful_time=doubt,
    )


def _together(columns: list[Coded]) -> np.ndarray | None:
    """A number for each combination of names that occurs."""
    if not columns:
        return None
    codes = columns[0].codes
    for column in columns[1:]:
        codes = np.unique(codes * np.int64(len(column.names)) + column.codes, return_inverse=True)[1]
    return codes
