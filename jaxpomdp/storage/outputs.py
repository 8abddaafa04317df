"""Making sure, before any work is done, that an output can be written and replaces nothing but our own earlier one."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from jaxpomdp.storage import run_folder
from jaxpomdp.storage.files import PathLike, atomic_write

LISTING = ".jaxpomdp-report.json"
POLICY = b'{\n "format": "jaxpomdp-policy"'


def check_outputs(
    outputs: Iterable[tuple[str | None, bytes]], inputs: Iterable[PathLike | None] = (), run: str | None = None
) -> None:
    """Each output is a path, if it was asked for, and the bytes with which our files of its kind begin.

    `run` is the folder of a run that is about to be made.
    """
    taken, folder = {Path(path).resolve(): "an input" for path in inputs if path}, Path(run) if run else None
    for name, opening in outputs:
        if not name:
            continue
        path = Path(name)
        if run_folder.is_own_file(path, folder) or (
            folder and path.resolve() in (folder.resolve(), *folder.resolve().parents)
        ):
            taken[path.resolve()] = "a run's own"
        if what := taken.get(path.resolve()):
            raise ValueError(f"{name} is {what} file. Write to another.")
        taken[path.resolve()] = "another output"
        if not (folder and path.resolve().parent == folder.resolve()):
            _check_folder(path.parent, name)
        if path.exists() and not (path.is_file() and _begins(path, opening)):
            raise ValueError(
                f"{name} exists, and jaxpomdp did not write it as such a file. Remove it, or write to another."
            )


def _begins(path: Path, opening: bytes) -> bool:
    """An empty file, as `mktemp` makes, has nothing to lose."""
    with path.open("rb") as file:
        return file.read(len(opening)) in (opening, b"")


def _check_folder(folder: Path, name: PathLike) -> None:
    if not folder.is_dir():
        raise ValueError(f"{name} cannot be written: there is no folder {folder}.")
    if not os.access(folder, os.W_OK | os.X_OK):
        raise ValueError(f"{name} cannot be written: the folder {folder} is read-only.")


def _digest(path: Path) -> str | None:
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _listed(folder: Path, names: list[str]) -> Mapping[str, str | None]:
    """The digests of what earlier reports wrote. Those of release 0.1 left no listing, and are known by their table."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        return dict(json.loads((folder / LISTING).read_bytes()))
    summary, opening = folder / "summary.md", b"| model | learner | median reward (95%) |"
    is_ours = summary.is_file() and summary.read_bytes().startswith(opening)
    return {name: _digest(folder / name) for name in names} if is_ours else {}


@contextlib.contextmanager
def own_folder(folder: Path, names: list[str]) -> Iterator[None]:
    """Write these files within. Any that exists must be as an earlier report left it."""
    listed = _listed(folder, names)
    for name in names:
        if (folder / name).exists() and listed.get(name, "") != _digest(folder / name):
            raise ValueError(
                f"{folder / name} exists, and is not as a report left it. Nothing was written. "
                "Move it, or use another folder."
            )
    folder.mkdir(parents=True, exist_ok=True)
    try:
        yield
    finally:
        with atomic_write(folder / LISTING) as file:
            file.write(json.dumps({**listed, **{name: _digest(folder / name) for name in names}}, indent=1).encode())
