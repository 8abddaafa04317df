"""The speed of everything beside the plain sweep, each against that sweep in the same run. See docs/speed.md.

python -m scripts.paths [--seconds S] [PART ...]
"""

import argparse
import dataclasses
import functools
import importlib.util
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import jaxpomdp
from jaxpomdp import Transition
from jaxpomdp.learners import Default
from scripts.timing import Race, parsed_with_parts, show, speeds, swept, timed


@dataclasses.dataclass(frozen=True)
class Machine:
    """The environment of docs/extending.md."""

    wear: float = 0.1
    num_messages = 2
    num_actions = 2

    def init(self, key: jax.Array) -> tuple:
        return jnp.array(False), jnp.array(0)

    def observe(self, state: tuple) -> jax.Array:
        return state[1]

    def step(self, key: jax.Array, state: tuple, action: jax.Array) -> tuple[tuple, Transition]:
        worn, message = state
        wear, noise = jax.random.uniform(key, (2,))
        reward = jnp.where(action == 1, -1.0, jnp.where(worn, 0.0, 1.0))
        worn = (action == 0) & (worn | (wear < self.wear))
        rattles = (noise < jnp.where(worn, 0.7, 0.1)).astype(int)
        return (worn, rattles), Transition(message, action, reward, rattles)


def objectives() -> tuple[dict[str, Race], int]:
    maze, grid = jaxpomdp.load("4x3"), jaxpomdp.load("gridworld:ends=1")
    return {
        "4x3": swept(maze, Default()),
        "4x3, discounted": swept(maze, Default(), discount=0.95),
        "4x3, episodes of 50": swept(maze, Default(), objective="episode", restart=50),
        "gridworld": swept(grid, Default()),
        "gridworld, episodes": swept(grid, Default(), objective="episode"),
    }, 1024


def environments() -> tuple[dict[str, Race], int]:
    races = {"tiger": swept(jaxpomdp.load("tiger"), Default()), "Machine": swept(Machine(), Default())}
    if importlib.util.find_spec("gymnax"):
        pole = jaxpomdp.from_gymnax("CartPole-v1", jaxpomdp.Bins({2: [0], 3: [0]}))
        races["gymnax's CartPole"] = swept(pole, Default(), objective="episode")
    return races, 1024


def copies() -> tuple[dict[str, Race], int]:
    maze = jaxpomdp.load("4x3")
    return {"one learner": swept(maze, Default()), "with 128 copies": swept(maze, Default(), copies=128)}, 1


def functions() -> tuple[dict[str, Race], int]:
    """A prime number of learners, each with a setting of its own."""
    maze = jaxpomdp.load("4x3")
    environment = jaxpomdp.environment(maze)

    @functools.partial(jax.jit, static_argnums=0)
    def by_functions(learners: int, steps: Any) -> jax.Array:
        learner = Default(step_size=jnp.linspace(0.002, 0.01, learners))
        run = jaxpomdp.advance(environment, learner, jaxpomdp.init(environment, learner, 0, learners), steps // 1000)
        return jaxpomdp.policies(environment, learner, run)

    return {"sweep": swept(maze, Default()), "init and advance": functools.partial(timed, by_functions)}, 1021


PARTS: dict[str, Callable] = {part.__name__: part for part in (objectives, environments, copies, functions)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=2.0, help="for each timed run")
    options = parsed_with_parts(parser, PARTS)
    warnings.simplefilter("ignore", jaxpomdp.SweepWarning)
    for name in options.parts:
        races, learners = PARTS[name]()
        show(f"Million learner-steps a second: {name}", [speeds(races, learners, options.seconds, 5)])


if __name__ == "__main__":
    main()
