"""What a sweep runs on: a model, which gives exact values, or a bare environment; and under which objective."""

import dataclasses
import hashlib
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxpomdp.checks.arguments import whole_number
from jaxpomdp.encoders import Encoder
from jaxpomdp.envs.episodes import with_objective
from jaxpomdp.envs.gymnasium import from_gymnasium
from jaxpomdp.envs.gymnax import from_gymnax
from jaxpomdp.envs.making import environment
from jaxpomdp.exact.problem import Problem, pose
from jaxpomdp.formats.loading import load
from jaxpomdp.models.derived import under
from jaxpomdp.models.model import FIRST_MESSAGES, Model
from jaxpomdp.models.rows import MAX_PAIRS
from jaxpomdp.numerics import streams
from jaxpomdp.objectives import AVERAGE, EPISODE, Objective, chosen
from jaxpomdp.policy import Memory
from jaxpomdp.protocols import BlockEnvironment, Environment
from jaxpomdp.rollouts import loop
from jaxpomdp.rollouts.user_code import as_block_environment
from jaxpomdp.storage.conventions import Conventions
from jaxpomdp.storage.files import PathLike
from jaxpomdp.sweeps.options import Options

Source = Model | Environment | PathLike
# Rewards further from 0 than this many times their range would lose their differences in float32.
FAR = 2**12
ADAPTERS: dict[str, Callable] = {"gymnax": from_gymnax, "gymnasium": from_gymnasium}


class Task(NamedTuple):
    name: str
    environment: BlockEnvironment  # What the learners run in.
    messages: tuple[str, ...]
    actions: tuple[str, ...]
    memory: Memory | None
    problem: Problem | None = None  # With a model.
    offset: float = 0.0  # Taken off every reward before the learner sees it.
    bare: BlockEnvironment | None = None  # Without a model: the environment as it was given,
    time_limit: int | None = None  # and what the sweep added to it.
    conventions: Conventions = Conventions()

    @property
    def objective(self) -> Objective:
        return self.environment.outline.objective if self.problem is None else self.problem.objective


def names_adapter(source: Source) -> bool:
    return isinstance(source, str) and source.partition(":")[0].lower() in ADAPTERS and not os.path.exists(source)


def loaded(source: Source, encoder: Encoder | None = None) -> Model | BlockEnvironment:
    """`encoder` is for a task that is named as gymnax:NAME or gymnasium:NAME."""
    if names_adapter(source):
        library, _, name = str(source).partition(":")
        return as_block_environment(ADAPTERS[library.lower()](name, encoder))
    if isinstance(source, str | os.PathLike):
        return load(source)
    return source if isinstance(source, Model) else as_block_environment(source)


def prepare(source: Model | BlockEnvironment, options: Options, stored: dict[str, Any] | None = None) -> Task:
    """What the options leave open is settled as in the `stored` identity of the run, or else by the defaults."""
    stored = stored or {}
    if options.objective in (None, stored.get("objective")) and options.discount is None and stored:
        options = dataclasses.replace(options, objective=Objective(stored["objective"], stored["discount"]))
    if not isinstance(source, Model):
        return _from_environment(source, options)
    conventions, rule = Conventions(**stored.get("conventions", {})), options.first_message
    if rule is None and source.first_message == FIRST_MESSAGES[0]:
        rule = stored.get("first_message") if stored.get("first_message") in FIRST_MESSAGES else None
    problem = pose(under(source, conventions), options.objective, options.discount, options.restart, rule)
    model, offset = problem.model, 0.0 if problem.objective.episodic else _offset(problem.model)
    sampler = environment(model, problem.objective, offset=offset)
    return Task(
        model.name, sampler, model.messages, model.actions, model.memory, problem, offset, conventions=conventions
    )


def _offset(model: Model) -> float:
    """It comes from the bulk of the rewards, whatever a few others are."""
    bulk = rewards = model.mean_reward[model.possible]
    distance = np.abs(rewards - np.median(rewards))
    differs = distance > 1e-12 * np.abs(rewards)  # By more than rounding.
    if not model.conventions.all_rewards_count and differs.any():
        bulk = rewards[distance <= 1e3 * np.quantile(distance[differs], 0.1)]
    return float(bulk.min()) if np.abs(bulk).min() > FAR * np.ptp(bulk) > 0 else 0.0


def _from_environment(bare: BlockEnvironment, options: Options) -> Task:
    if options.first_message is not None:
        raise ValueError("A rule for the first message needs a model. An environment shows its own.")
    whole_number("num_messages times num_actions", bare.num_messages * bare.num_actions, most=MAX_PAIRS)
    limit = None if isinstance(options.restart, bool) else whole_number("The restart interval", options.restart)
    has_episodes, stated = bare.has_episodes or limit is not None, bare.outline.objective
    usual = stated if stated.episodic else EPISODE if has_episodes and options.restart is not False else AVERAGE
    objective = chosen(options.objective, options.discount) or usual
    if stated.episodic and (objective != stated or limit):
        raise ValueError(f"{bare.name} was made for the objective {stated}. Pass what it was made from instead.")
    if objective == EPISODE and not has_episodes:
        raise ValueError(f"{bare.name} never sets `done`, so it has no episodes. Give restart=N or a discount.")
    names, ready = (
        Memory(bare.outline.memory, *bare.names()),
        bare if stated.episodic else with_objective(bare, objective, limit),
    )
    return Task(
        bare.name, ready, names.rows, names.columns, names if names.size > 1 else None, bare=bare, time_limit=limit
    )


def behaviour(bare: BlockEnvironment) -> str:
    """A hash of what an environment does in 32,000 steps of fixed random actions, at its first grid point."""
    bare = bare.with_settings({name: jnp.asarray(values[:1]) for name, values in bare.axes.items()})

    def probe() -> Any:
        index, seed = jnp.arange(32, dtype=np.uint32), (jnp.uint32(0), jnp.uint32(0))
        opening, key = (streams.stream(seed, index, use) for use in (streams.Purpose.START, streams.Purpose.TRAIN))

        def act(bits: streams.Words, _: Any) -> Any:
            return bits[0].astype(np.int32) % bare.num_actions

        return loop.sample(bare, act, bare.begin(opening), key, (0 * index, 0 * index), 1000)[1][:6]

    return hashlib.sha256(b"".join(np.asarray(column).tobytes() for column in jax.jit(probe)())).hexdigest()
