"""Learner-steps a second, beside plain JAX, compiled loops and the sampler alone. docs/speed.md has the method.

    python -m scripts.benchmark [--json FILE] [--quick] [MODEL ...]

On a GPU it runs as it is, with a million learners as well. Numba is left out where it is not installed.
"""

import argparse
import contextlib
import dataclasses
import functools
import importlib.util
import json
import os
import platform
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from scipy import stats

import jaxpomdp
from jaxpomdp import Model, Transition, exact
from jaxpomdp.learners import Default, Online
from jaxpomdp.protocols import BlockLearner
from jaxpomdp.sweeps.machine import cores
from scripts.rivals import plain
from scripts.timing import Race, Row, show, speeds, steps_for, swept, timed, unscored

# The last two have the sizes of hallway and of tag_avoid.
MODELS = ["tiger", "4x3", "random:states=60,actions=5,messages=21", "random:states=870,actions=5,messages=30"]
STEP_SIZE = 1e-3


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sampler(BlockLearner):
    """Learns nothing, so its speed is the ceiling."""

    fusable = trusted = True

    def block_size(self, num_messages: int, num_actions: int) -> int:
        return 1000

    def init(self, num_messages: int, num_actions: int, learners: tuple[int, ...] = ()) -> jax.Array:
        return jnp.full((num_messages, num_actions, *learners), 1 / num_actions, jnp.float32)

    def update(self, state: jax.Array, transition: Transition) -> jax.Array:
        return state

    def policy(self, state: jax.Array) -> jax.Array:
        return state


@functools.cache
def contenders(model: Model) -> dict[str, Race]:
    dense = plain.dense(model)

    @functools.cache
    def plain_program(learners: int, steps: int) -> Callable[[], jax.Array]:
        keys = jax.random.split(jax.random.key(0), learners)
        return functools.partial(plain.online.lower(dense, keys, STEP_SIZE, steps).compile(), dense, keys, STEP_SIZE)

    def plain_race(learners: int, steps: int) -> tuple[np.ndarray, float]:
        program = plain_program(learners, steps)
        return timed(lambda *_: program(), learners, steps)

    races: dict[str, Race] = {
        "default": swept(model, Default()),
        "online": swept(model, Online(step_size=STEP_SIZE)),
        "sampler": swept(model, Sampler()),
        "plain": plain_race,
    }
    if jax.default_backend() != "cpu":
        races["default, fused"] = swept(model, Default(), layout="fused")
    if importlib.util.find_spec("numba"):
        from scripts.rivals import compiled

        tables, block = compiled.tables(model), Default().block_size(model.num_messages, model.num_actions)
        races["numba steps"] = functools.partial(timed, lambda *size: compiled.default_steps(tables, *size, block))
        races["numba online"] = functools.partial(timed, lambda *size: compiled.online(tables, *size, STEP_SIZE))
    return races


def with_peak_memory(function: Callable[[], Any]) -> tuple[Any, float]:
    """The process's largest resident size while `function` runs, in megabytes."""
    process, over = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch() -> None:
        while not over.wait(0.05):
            sizes.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    try:
        return function(), max(sizes) / 1e6
    finally:
        over.set()


def learning(model: Model, races: dict[str, Race], learners: int, seconds: float) -> list[Row]:
    """Double the steps until the median score is 0.95, or time is up. Rivals are tested against what they mirror."""
    solution = exact.solve(model)
    uniform, best = solution.uniform, solution.best.value

    def scores(name: str, steps: int) -> tuple[np.ndarray, float]:
        policies, speed = races[name](learners, steps)
        return (exact.average_reward(model, policies) - uniform) / (best - uniform), learners * steps / speed

    rows = []
    for name in (name for name in races if name not in ("sampler", "numba steps")):
        steps, (score, took) = 1000, scores(name, 1000)
        while np.median(score) < 0.95 and 2 * took < seconds:
            steps, (score, took) = 2 * steps, scores(name, 2 * steps)
        row = {
            "model": model.name,
            "contender": name,
            "steps": steps,
            "seconds": took,
            "median score": np.median(score),
        }
        mirrored = "online" if name == "plain" else name.removeprefix("numba ")
        if mirrored != name:
            own = scores(mirrored, steps)[0]
            row |= {"ours": np.median(own), "p": stats.mannwhitneyu(score.round(4), own.round(4)).pvalue}
        rows.append(row)
    return rows


def start_up(rounds: int) -> list[Row]:
    """Whole commands, with a new folder for JAX's compilation cache in each round."""
    lines = {
        "import jax (s)": ("-c", "import jax"),
        "--help (s)": ("-m", "jaxpomdp", "--help"),
        "first small train (s)": (small := ("-m", "jaxpomdp", "train", "4x3", "--seeds", "64", "--steps", "1e4")),
        "second, from the cache (s)": small,
    }
    measured = np.zeros((rounds, len(lines)))
    for row in measured:
        with tempfile.TemporaryDirectory() as cache:
            for column, line in enumerate(lines.values()):
                # On a GPU this process already holds most of the memory.
                variables = os.environ | {
                    "JAX_COMPILATION_CACHE_DIR": cache,
                    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
                }
                variables["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
                started = time.perf_counter()
                subprocess.run([sys.executable, *line], env=variables, capture_output=True, check=True)
                row[column] = time.perf_counter() - started
    return [dict(zip(lines, np.median(measured, axis=0), strict=True))]


def core_scaling(model: Model, seconds: float, rounds: int) -> list[Row]:
    """All cores against one, by pinning every thread. The compiled loop shows what the machine itself allows."""
    everywhere = os.sched_getaffinity(0)

    def pinned(race: Race, steps: int, allowed: set[int]) -> float:
        for thread in psutil.Process().threads():
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(thread.id, allowed)
        return race(4096, steps)[1]

    races = {name: race for name, race in contenders(model).items() if name in ("default", "numba steps")}
    steps = steps_for(races["default"], "default", 4096, seconds)
    ratios = [
        [1 / pinned(race, steps, {min(everywhere)}) * pinned(race, steps, everywhere) for race in races.values()]
        for _ in range(rounds)
    ]
    return [{"model": model.name} | dict(zip(races, np.median(ratios, axis=0), strict=True))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--json", default="runs/benchmark.json", type=Path)
    parser.add_argument("--seconds", type=float, default=2.0, help="for each timed run")
    parser.add_argument("--learners", type=int, help="in the race; 4,096 on the CPU, and 262,144 on a GPU")
    parser.add_argument("--quick", action="store_true", help="only the race, and a short one")
    options = parser.parse_args()
    warnings.simplefilter("ignore", jaxpomdp.SweepWarning)
    models = [jaxpomdp.with_restarts(jaxpomdp.load(source)) for source in options.models]
    on_cpu, (seconds, rounds) = jax.default_backend() == "cpu", (options.seconds, 1 if options.quick else 3)
    machine = {
        "device": jax.devices()[0].device_kind,
        "processor": platform.machine(),
        "cores": cores(),
        "jax": jax.__version__,
    }
    tables: dict[str, list[Row]] = {}

    def section(title: str, rows: list[Row]) -> None:
        tables[title] = rows
        show(title, rows)
        options.json.parent.mkdir(parents=True, exist_ok=True)
        options.json.write_text(json.dumps(tables, indent=1))

    section("Machine", [machine])
    if not options.quick:
        section("Commands", start_up(rounds))
        scaling, lengths = [], []
        for model in models:
            for name in "default", "online":
                race = contenders(model)[name]
                compiling = unscored(model, jaxpomdp.learners.named(name), 1, 0).info["compile_seconds"]
                steps = steps_for(race, name, 1024, seconds / 2)
                row: Row = {"model": model.name, "learner": name, "compile (s)": compiling}
                for learners in (1, 128, 1024, 4096, 65_536, *(() if on_cpu else (2**20,))):
                    length = steps // 2 if learners <= 4096 else steps // 8
                    (_, speed), peak = with_peak_memory(functools.partial(race, learners, length))
                    row[f"{learners:,}"] = speed / 1e6
                scaling.append(row | {"peak (MB)": round(peak)})
        section("Million learner-steps a second, by number of learners", scaling)
        for steps in 10**5, 10**6, 10**7:
            (_, speed), peak = with_peak_memory(functools.partial(contenders(models[0])["default"], 256, steps))
            lengths.append(
                {"model": models[0].name, "steps": steps, "million a second": speed / 1e6, "peak (MB)": round(peak)}
            )
        section("The default by length of run, 256 learners", lengths)

    if not on_cpu:
        rows = [{"model": own.name} | speeds(contenders(own), 1024, seconds, rounds) for own in models]
        section("Million learner-steps a second, 1,024 learners", rows)
    race_rows, racing = [], options.learners or (4096 if on_cpu else 2**18)
    for model in models:
        found = speeds(contenders(model), racing, seconds, rounds)
        pairs = [("online", "plain"), ("default", "plain"), ("default", "numba steps"), ("online", "numba online")]
        ratios = {f"{ours} / {other}": found[ours] / found[other] for ours, other in pairs if other in found}
        race_rows.append({"model": model.name} | found | ratios)
    section(f"Million learner-steps a second, {racing:,} learners", race_rows)
    if not options.quick and on_cpu and hasattr(os, "sched_setaffinity"):
        section(
            f"Speed on {cores()} cores over speed on 1", core_scaling(models[min(1, len(models) - 1)], seconds / 2, 7)
        )
    if not options.quick:
        small = [model for model in models if model.num_states <= 100]
        rows = [row for model in small for row in learning(model, contenders(model), 256, 3.0)]
        section("Time for the median of 256 learners to score 0.95, or where they stood when time was up", rows)


if __name__ == "__main__":
    main()
