"""An earlier commit of this project as a contender. It runs in a process of its own, on the packages installed here."""

import contextlib
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

PROJECT = Path(__file__).parents[2]
# It uses only what every release has. Python looks in the working folder first, so that is the package it imports.
WORKER = """
import json, sys, warnings
import jaxpomdp

warnings.simplefilter("ignore")
for line in sys.stdin:
    source, learners, steps = json.loads(line)
    result = jaxpomdp.sweep(jaxpomdp.with_restarts(jaxpomdp.load(source)), None, learners, steps, test_steps=0)
    print(json.dumps([result.policy.tolist(), result.steps_per_second]), flush=True)
"""


class Commit(NamedTuple):
    folder: Path
    worker: subprocess.Popen

    def race(self, source: str, learners: int, steps: int) -> tuple[np.ndarray, float]:
        """The policies of its default learner, and its steps a second."""
        assert self.worker.stdin and self.worker.stdout
        source = str(Path(source).resolve()) if Path(source).exists() else source
        print(json.dumps([source, learners, steps]), file=self.worker.stdin, flush=True)
        if not (answer := self.worker.stdout.readline()):
            raise RuntimeError(f"The earlier commit failed on {source}.")
        policies, speed = json.loads(answer)
        return np.array(policies), speed


@contextlib.contextmanager
def checked_out(commit: str) -> Iterator[Commit]:
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.run(["git", "archive", commit], cwd=PROJECT, stdout=subprocess.PIPE, check=True)
        subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
        line, pipe = [sys.executable, "-c", WORKER], subprocess.PIPE
        with subprocess.Popen(line, cwd=folder, stdin=pipe, stdout=pipe, text=True) as worker:
            yield Commit(Path(folder), worker)
