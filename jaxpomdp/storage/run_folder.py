"""The folder of a run: its lock, its identity and the names of its files. docs/formats.md describes the files."""

import contextlib
import errno
import fnmatch
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from jaxpomdp.storage import archive
from jaxpomdp.storage.files import PARTIAL, atomic_write

MANIFEST, RESULT, LOCK, ASKED = "run.json", "result.npz", "lock", "asked"
CHECKPOINTS = "checkpoint-*.npz"
EARLIER = (
    " An earlier release began it, and may have read the model otherwise. Save its policy with "
    "load_result(folder).learned_policy().save(path), and begin a new run from that with --start."
)


@contextlib.contextmanager
def claimed(folder: Path, identity: dict[str, Any], **plan: Any) -> Iterator[dict[str, Any]]:
    """Hold the folder for this run, and give its manifest. `plan` is recorded only if the run is new."""
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file. A run needs a folder.")
    folder.mkdir(parents=True, exist_ok=True)
    with _locked(folder):
        if (folder / MANIFEST).exists():
            manifest = read_manifest(folder)
            check_same(folder, manifest["identity"], identity)
        elif (folder / RESULT).exists() or any(folder.glob(CHECKPOINTS)):
            raise ValueError(f"{folder} holds results but no {MANIFEST}. Nothing was changed. Use another folder.")
        else:
            manifest = archive.stamp("run") | {"identity": identity} | plan
            with atomic_write(folder / MANIFEST) as file:
                file.write(json.dumps(manifest, indent=1).encode())
        for name in MANIFEST, RESULT, CHECKPOINTS:
            for leftover in folder.glob(f"{name}.*{PARTIAL}"):
                leftover.unlink(missing_ok=True)
        yield manifest


def _locked(folder: Path) -> contextlib.AbstractContextManager:
    """Without `flock`, the lock is the file itself, which outlives a run that is killed."""
    try:
        return filelock.FileLock(folder / LOCK).acquire(blocking=False)
    except filelock.Timeout:
        raise ValueError(
            f"Another run is writing to {folder}. Wait for it to end, or use another folder. If you are sure that none "
            f"is, on any machine, one that was killed has left its lock on a file system without flock: delete "
            f"{folder / LOCK}."
        ) from None
    except (NotImplementedError, OSError) as error:  # The first is from older releases of filelock.
        if isinstance(error, OSError) and error.errno not in (errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP):
            raise
        raise ValueError(
            f"{folder} is on a file system that cannot lock files, so two runs could spoil each other's work. Use a "
            "folder on another, or have this one mounted with flock."
        ) from None


def announce(folder: Path, token: str) -> None:
    """Tell other processes which run holds the folder. An earlier run's workers can then write nothing."""
    with atomic_write(folder / ASKED) as file:
        file.write(token.encode())


def is_announced(folder: Path, token: str) -> bool:
    with contextlib.suppress(FileNotFoundError):
        return (folder / ASKED).read_text() == token
    return False


def discard(folder: Path) -> None:
    """Remove the files of a run or a study that the current call began, so that it can begin again."""
    for part in read_manifest(folder).get("parts", ()):
        if (folder / part / MANIFEST).exists():
            discard(folder / part)
    for path in (*folder.glob(CHECKPOINTS), folder / RESULT, folder / MANIFEST):
        path.unlink(missing_ok=True)


def check_same(folder: Path, stored: dict[str, Any], identity: dict[str, Any]) -> None:
    if found := list(differences(stored, identity)):
        raise ValueError(
            f"{folder} holds a different run ({'; '.join(found[:3])}). "
            "Nothing was changed. Repeat that run's command to go on with it, or use another folder."
            + (EARLIER if '"endings": null' in json.dumps(stored) and "the model differs" in found else "")
        )


def read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    text = path.read_bytes()
    with archive.damage_reported(path):
        manifest, _ = archive.current(path, "run", json.loads(text), {})
        if any(differences(manifest["identity"], manifest["identity"])) or not (
            "parts" in manifest or manifest["cohort"] > 0
        ):
            raise ValueError("its fields are wrong")
    return manifest


def stored_identity(folder: Path) -> dict[str, Any]:
    return read_manifest(folder)["identity"] if (folder / MANIFEST).is_file() else {}


def is_own_file(path: Path, folder: Path | None = None) -> bool:
    """Whether a run keeps, or would keep, a file at this path. `folder` is that of a run which is yet to begin."""
    within = (path.parent / MANIFEST).exists() or (folder is not None and folder.resolve() in path.resolve().parents)
    return within and any(
        fnmatch.fnmatch(path.name.lower(), pattern) for pattern in (MANIFEST, RESULT, LOCK, CHECKPOINTS)
    )


def differences(old: dict[str, Any], new: dict[str, Any]) -> Iterator[str]:
    """What keeps two identities from being those of one run, in words."""
    old, new = json.loads(json.dumps([old, new]))
    runs = [list(side.get("runs", ())) for side in (old, new)]
    if runs[0] != runs[1]:
        yield f"its runs are {runs[0] or 'one'} there, {runs[1] or 'one'} here"
    elif runs[0]:
        for part in runs[0]:
            yield from differences(old["runs"][part], new["runs"][part])
    else:
        yield from _unequal(["objective", "discount", "time_limit"], old, new)
        if old["encoder"] and new["encoder"] and old["encoder"] != new["encoder"]:
            yield "its messages differ, and jaxpomdp.load_encoder gives the stored ones"
        # Where the traces of a user's code cannot be compared, an environment is known by its behaviour.
        traced = old["traced_by"] == new["traced_by"]
        if old["model"] != new["model"] and not (traced and "environment" in old["code"].keys() & new["code"].keys()):
            yield "the model differs"
        elif old["endings"] and new["endings"] and old["endings"] != new["endings"]:
            yield "the model's episodes end in other states"
        if old["view"] and new["view"] and old["encoder"] == new["encoder"] and old["view"] != new["view"]:
            yield "the learners see the task in another way, or its actions differ"
        yield from _unequal(["learner", "seeds", "seed", "copies", "start", "recorded"], old, new)
        if old["learner"] == new["learner"]:
            # A setting that was left alone follows its default from one revision of a learner to the next.
            chosen = [name for side in (old, new) for name in _not_defaults(side)]
            gone = [name for name in chosen if name in old["defaults"] and name not in new["settings"]]
            yield from (f"it set {name}, which this learner lacks: `start` begins a new run from it" for name in gone)
            yield from _unequal([name for name in chosen if name not in gone], old["settings"], new["settings"])
        for part in (old["code"] | new["code"]) if traced else ():
            if old["code"].get(part) != new["code"].get(part):
                yield f"the {part}'s code or constants differ"


def _not_defaults(identity: dict[str, Any]) -> list[str]:
    settings, defaults = identity["settings"], identity["defaults"]
    return [name for name in settings if name not in defaults or settings[name] != defaults[name]]


def _unequal(names: list[str], old: dict[str, Any], new: dict[str, Any]) -> Iterator[str]:
    for name in dict.fromkeys(names):
        if old.get(name) != new.get(name):
            yield f"{name} is {old.get(name)} there, {new.get(name)} here"


def checkpoint_path(folder: Path, first: int) -> Path:
    return folder / CHECKPOINTS.replace("*", f"{first:010d}")


def furthest_step(folder: Path) -> int:
    """Also checks every checkpoint, so that a damaged one is found before any work is done."""
    furthest = 0
    if (folder / RESULT).exists():  # Its checkpoints may have been deleted.
        with contextlib.suppress(archive.ArchiveError), archive.reading(folder / RESULT, "result") as (_, arrays):
            furthest = int(arrays["steps"][-1])
    for path in sorted(folder.glob(CHECKPOINTS)):
        with archive.reading(path, "checkpoint") as (header, _):
            furthest = max(furthest, header["steps"])
    return furthest
