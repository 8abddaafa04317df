"""What a sweep runs on: a model, which gives exact scores, or a bare environment."""

import hashlib
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxpomdp.checks.arguments import whole_number
from jaxpomdp.envs import tabular
from jaxpomdp.exact.diagnosis import obstacle
from jaxpomdp.formats.loading import load
from jaxpomdp.models.model import MAX_PAIRS, Model, numbered
from jaxpomdp.models.restarts import Restart, restart_notes, with_restarts
from jaxpomdp.numerics.streams import Purpose
from jaxpomdp.protocols import BlockEnvironment, Environment
from jaxpomdp.rollouts import training
from jaxpomdp.rollouts.user_code import MappedEnvironment
from jaxpomdp.storage.files import PathLike

Source = Model | Environment | PathLike
# Rewards further from 0 than this many times their range would lose their differences in float32.
FAR = 2**12


class Task(NamedTuple):
    name: str
    environment: BlockEnvironment
    messages: tuple[str, ...]
    actions: tuple[str, ...]
    model: Model | None = None  # With its restarts.
    offset: float = 0.0  # Taken off every reward before the learner sees it.
    notes: tuple[str, ...] = ()
    obstacle: str | None = None

    def fingerprint(self) -> str:
        """The model's hash. For an environment, a hash of what it does in 32,000 steps of fixed random actions."""
        if self.model is not None:
            return self.model.hash
        if self.environment.on_host:
            return ""
        environment, zero = self.environment, np.uint32(0)

        def probe() -> Any:
            index = jax.numpy.arange(32, dtype=np.uint32)
            run = training.place(environment, None, (zero, zero), index, (Purpose.START, Purpose.TRAIN))  # type: ignore
            _, steps = training.sample(
                environment, lambda bits, _: bits[0].astype(np.int32) % len(self.actions), run, 1000
            )
            return steps

        return hashlib.sha256(b"".join(np.asarray(column).tobytes() for column in jax.jit(probe)())).hexdigest()


def prepare(source: Source, restart: Restart) -> Task:
    if isinstance(source, str) or hasattr(source, "__fspath__"):
        source = load(source)  # type: ignore[arg-type]
    if isinstance(source, Model):
        model = with_restarts(source, restart)
        low, high = model.mean_reward.min(), model.mean_reward.max()
        offset = float(low) if min(abs(low), abs(high)) > FAR * (high - low) > 0 else 0.0
        environment = tabular.environment(model, offset=offset)
        notes = restart_notes(source, restart)
        return Task(model.name, environment, model.messages, model.actions, model, offset, notes, obstacle(model))
    return _from_environment(source, restart)


def _from_environment(source: Any, restart: Restart) -> Task:
    needed = ("num_messages", "num_actions", "init", "observe", "step")
    if missing := [name for name in needed if not hasattr(source, name)]:
        raise TypeError(f"{type(source).__name__} is no model, and as an environment it lacks {', '.join(missing)}.")
    if not isinstance(restart, bool):
        raise ValueError("Restarting every N steps needs a model. An environment restarts itself.")
    messages, actions = (
        whole_number("num_messages", source.num_messages),
        whole_number("num_actions", source.num_actions),
    )
    whole_number("num_messages times num_actions", messages * actions, most=MAX_PAIRS)
    environment = source if isinstance(source, BlockEnvironment) else MappedEnvironment(source, messages, actions)
    return Task(getattr(source, "name", type(source).__name__), environment, numbered(messages), numbered(actions))
