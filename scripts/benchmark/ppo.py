"""Our PPO beside rejax's on CartPole, at the settings that rejax ships for it, and the default beside both."""

import importlib.util
import json
import subprocess
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxpomdp
from jaxpomdp.learners import PPO, Default
from jaxpomdp.networks import GRU
from jaxpomdp.sweeps.planning.machine import cores
from scripts.benchmark.sizes import Sizes
from scripts.timing import Row, Tables, speeds, swept, unscored

TASK, SEEDS, POINTS, WANTED = "CartPole-v1", 32, 10, 475
THEIRS = {
    "env": TASK,
    "agent_kwargs": {"activation": "tanh", "hidden_layer_sizes": [64, 64]},
    "num_envs": 5,
    "num_steps": 100,
    "num_epochs": 5,
    "num_minibatches": 5,
    "learning_rate": 7.5e-4,
    "max_grad_norm": 0.5,
    "gamma": 0.99,
    "gae_lambda": 0.95,
    "clip_eps": 0.2,
    "ent_coef": 0.01,
    "vf_coef": 0.5,
}
THE_SAME = PPO(copies=5, block_size=100, passes=5, minibatches=5, step_size=7.5e-4, patience=1e12, entropy=0.01)


def _row(name: str, compiling: float, speed: float, steps: np.ndarray, returns: np.ndarray) -> Row:
    """`returns` are [seed, point]."""
    row = {"learner": name, "compile (s)": compiling, "thousand steps a second": round(speed / 1e3)}
    row |= {"last median": np.median(returns[:, -1]), "worst": returns[:, -1].min()}
    reached = steps[np.median(returns, axis=0) >= WANTED]
    if not len(reached):
        return row | {f"steps to {WANTED}": "not reached"}
    return row | {f"steps to {WANTED}": f"{reached[0]:,}", "seconds of training": SEEDS * reached[0] / speed}


def _theirs(name: str, python: str, steps: np.ndarray, devices: int) -> Row:
    config = THEIRS | {"total_timesteps": int(steps[-1]), "eval_freq": int(steps[0])}
    script = Path(__file__).parents[1] / "rivals" / "rejax_ppo.py"
    line = [python, "-W", "ignore", str(script), *map(json.dumps, (config, SEEDS, devices))]
    found = json.loads(subprocess.run(line, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1])
    speed = SEEDS * steps[-1] / found["training"]
    return _row(name, found["compiling"], speed, steps, np.array(found["returns"]))


def _ours(name: str, learner: Any, steps: np.ndarray) -> Row:
    timed = unscored(f"gymnax:{TASK}", learner, SEEDS, int(steps[-1]), objective="episode", record_at=[])
    scored = jaxpomdp.sweep(f"gymnax:{TASK}", learner, SEEDS, int(steps[-1]), record_at=steps.tolist())
    return _row(name, timed.info["compile_seconds"], timed.steps_per_second, scored.steps, scored.curve)


def tables(sizes: Sizes) -> Tables:
    if importlib.util.find_spec("gymnax") and sizes.shrink == 1:
        steps = 10_000 * np.arange(1, POINTS + 1)
        most = max(count for count in range(1, cores() + 1) if SEEDS % count == 0)
        ways = {"rejax, under vmap": 1, "rejax, with a device for each core": most} if sizes.rejax else {}
        rows = [_theirs(name, str(sizes.rejax), steps, devices) for name, devices in ways.items()]
        rows += [_ours("ours, with its settings", THE_SAME, steps), _ours("ours, with its own", PPO(), steps)]
        yield f"{TASK}, {SEEDS} seeds", [*rows, _ours("default", Default(), 3 * steps)]
    if jax.default_backend() != "cpu":
        races = {"ppo": swept("4x3", PPO()), "recurrent-ppo": swept("4x3", PPO(network=GRU()))}
        rows = [{"learners": count} | speeds(races, count, sizes.seconds, sizes.rounds) for count in (32, 1024)]
        yield "Million learner-steps a second of networks on 4x3", rows
