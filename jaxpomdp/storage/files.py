"""Writing a file so that readers see the old one or the new one, never a part."""

import contextlib
import os
import re
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

PathLike = str | os.PathLike[str]
PARTIAL = ".partial"


@contextlib.contextmanager
def atomic_write(path: PathLike) -> Iterator[BinaryIO]:
    """Open a scratch file that replaces `path` once it is whole and on disk."""
    # Machines that share a folder may share ids of processes.
    scratch = Path(f"{os.fspath(path)}.{uuid.uuid4().hex[:8]}{PARTIAL}")
    try:
        with scratch.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        scratch.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error
    finally:
        scratch.unlink(missing_ok=True)


def slug(name: str) -> str:
    """A name made safe as part of a file's name."""
    return re.sub(r"[^A-Za-z0-9.-]+", "_", name)[:80]
