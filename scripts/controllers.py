"""The search for controllers, beside PAYNT's. docs/controllers.md has the figures.

    python -m scripts.controllers [--effort S] [--memory K] [--paynt PYTHON] MODEL...

A MODEL is as for `solve`, or rocks:SIZE,ROCKS for a task of RockSample's shape. A PAYNT project keeps its property. Any
other is solved at a discount of 0.95 with no first message, as planners have it.
"""

import argparse
import dataclasses
import math
import re
import subprocess
import tempfile
import time
from collections.abc import Hashable, Iterator
from pathlib import Path

import numpy as np

import jaxpomdp
from jaxpomdp import Model, exact
from scripts.timing import Row, show

DISCOUNT = 0.95
MOVES = {"north": (0, 1), "south": (0, -1), "east": (1, 0), "west": (-1, 0)}
HALF_DISTANCE = 20  # At which a check tells half as much as on the rock itself.


def rocks(size: int, count: int) -> Model:
    """RockSample's rules, with the rocks in seeded places. A good one pays 10, and so does leaving to the east."""
    places = [divmod(int(cell), size) for cell in np.random.default_rng(0).choice(size**2, count, replace=False)]

    def step(state: tuple | None, action: str | int) -> Iterator[tuple[float, tuple | None, float]]:
        """A state is a place, a bit for each good rock, and what the last check said. None is the end."""
        if state is None:
            yield 1, None, 0
            return
        place, good, _ = state
        if isinstance(action, int):
            right = (1 + 2 ** (-math.dist(place, places[action]) / HALF_DISTANCE)) / 2
            says_good = right if good >> action & 1 else 1 - right
            yield from ((says_good, (place, good, "good"), 0), (1 - says_good, (place, good, "bad"), 0))
        elif action == "sample":
            bit = 1 << places.index(place) if place in places else 0
            yield 1, (place, good & ~bit, "none"), 10 if good & bit else -10 if bit else -100
        else:
            x, y = place[0] + MOVES[action][0], place[1] + MOVES[action][1]
            is_inside = 0 <= x < size and 0 <= y < size
            yield (
                (1, None, 10)
                if x == size
                else (1, ((x, y) if is_inside else place, good, "none"), 0 if is_inside else -100)
            )

    start = {((0, size // 2), good, "none"): 2.0**-count for good in range(2**count)}
    actions = [*MOVES, "sample", *range(count)]

    def observe(state: tuple | None) -> Hashable:
        """What a check said, or else the place, as in the public files."""
        return "end" if state is None else state[0] if state[2] == "none" else state[2]

    return Model.from_functions(start, actions, step, observe, name=f"rocks:{size},{count}")


def paynt_value(python: str, source: str, model: Model, seconds: int) -> str:
    """The best that PAYNT's search for deterministic controllers reports in this time."""
    with tempfile.TemporaryDirectory() as folder:
        project = [source] if model.annotations.query else [folder, "--sketch", "sketch.pomdp"]
        if not model.annotations.query:
            jaxpomdp.save(dataclasses.replace(model, discount=DISCOUNT), Path(folder, "sketch.pomdp"), strict=True)
        line = [python, "-um", "paynt", *project, "--fsc-synthesis", "--timeout", str(seconds)]
        try:
            printed = subprocess.run(line, capture_output=True, timeout=seconds + 15).stdout
        except subprocess.TimeoutExpired as stopped:
            printed = stopped.stdout or b""
    values = re.findall(rb"(?:opt = |optimum: |value )(-?\d+\.\d+)", printed)
    return f"{float(values[-1]):.4g}" if values else "none"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", metavar="MODEL")
    parser.add_argument("--effort", type=float, default=20)
    parser.add_argument("--memory", type=int, default=16)
    parser.add_argument("--paynt", metavar="PYTHON", help="an interpreter that has PAYNT installed")
    parser.add_argument("--paynt-seconds", type=int, default=60)
    options, rows = parser.parse_args(), []
    for source in options.models:
        shape = re.fullmatch(r"rocks:(\d+),(\d+)", source)
        model, started = rocks(*map(int, shape.groups())) if shape else jaxpomdp.load(source), time.perf_counter()
        posed: dict = {} if model.annotations.query else {"discount": DISCOUNT, "first_message": "none"}
        solution = exact.solve(model, memory=options.memory, effort=options.effort, **posed)
        sign, sizes = solution.problem.objective.sign, (2**power for power in range(options.memory.bit_length()))
        row: Row = {"model": model.name} | {
            str(size): f"{sign * solution.value_by_memory[size - 1]:.4g}" for size in sizes
        }
        row |= {"bound": f"{sign * solution.informed_bound:.4g}", "seconds": f"{time.perf_counter() - started:.0f}"}
        if options.paynt:
            row["PAYNT"] = paynt_value(options.paynt, source, model, options.paynt_seconds)
        rows.append(row)
    show("The best value found with so many memory states", rows)


if __name__ == "__main__":
    main()
