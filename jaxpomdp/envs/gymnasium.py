"""Gymnasium both ways: its environments in `sweep`, and our models as its environments."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.experimental import io_callback

from jaxpomdp.checks.arguments import whole_number
from jaxpomdp.checks.extras import optional
from jaxpomdp.models.model import Model
from jaxpomdp.numerics.indexing import Index
from jaxpomdp.numerics.streams import Words
from jaxpomdp.protocols import BlockEnvironment, State, Transition

if TYPE_CHECKING:
    import gymnasium


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class GymnasiumEnvironment(BlockEnvironment):
    """Steps one Python environment per learner, through a callback. The state is its handle and its message."""

    name: str
    make: Callable[[], gymnasium.Env]
    mask: Callable[[Any], int]
    num_messages: int
    num_actions: int
    first_action: int
    on_host = True
    _open: dict[tuple[int, int], gymnasium.Env] = dataclasses.field(default_factory=dict)

    def _message(self, observation: Any) -> int:
        return whole_number("The masked observation", self.mask(observation), least=0, most=self.num_messages - 1)

    def _reset(self, seeds: np.ndarray) -> np.ndarray:
        messages = []
        for handle in enumerate(np.ravel(seeds).tolist()):
            if handle not in self._open:
                self._open[handle] = self.make()
            messages.append(self._message(self._open[handle].reset(seed=handle[1])[0]))
        return np.array(messages, np.int32).reshape(seeds.shape)

    def _step(self, seeds: np.ndarray, actions: np.ndarray) -> np.ndarray:
        rows = []
        for handle, action in zip(enumerate(np.ravel(seeds).tolist()), np.ravel(actions).tolist(), strict=True):
            observation, reward, terminated, truncated, _ = self._open[handle].step(self.first_action + action)
            if terminated or truncated:
                observation, _ = self._open[handle].reset()
            rows.append((self._message(observation), reward, terminated or truncated, truncated and not terminated))
        return np.array(rows, np.float32).T.reshape(4, *seeds.shape)

    def begin(self, bits: Words) -> State:
        return bits[0], io_callback(self._reset, jax.ShapeDtypeStruct(bits[0].shape, np.int32), bits[0])

    def observe(self, state: State) -> Index:
        return state[1]

    def move(self, bits: Words, state: State, action: Index) -> tuple[State, Transition]:
        shape = jax.ShapeDtypeStruct((4, *action.shape), np.float32)
        seen, reward, done, truncated = io_callback(self._step, shape, state[0], action)
        message = seen.astype(np.int32)
        return (state[0], message), Transition(message, action, reward, message, done > 0, truncated > 0)

    def transitions(self, record: Transition) -> Transition:
        return record


def from_gymnasium(
    environment: str | Callable[[], gymnasium.Env],
    mask: Callable[[Any], int] | None = None,
    num_messages: int | None = None,
) -> GymnasiumEnvironment:
    """Wrap a Gymnasium environment with `Discrete` actions, given its id or a function that makes one.

    `mask` turns an observation into a message. With `Discrete` observations it may be left out, and `num_messages`
    is worked out. The environments run in Python, so expect tens of thousands of steps a second in all.
    """
    gymnasium = optional("gymnasium", "gymnasium")
    make = (lambda: gymnasium.make(environment)) if isinstance(environment, str) else environment
    with make() as example:
        seen, actions = example.observation_space, example.action_space
        name = example.spec.id if example.spec else type(example.unwrapped).__name__
    if not isinstance(actions, gymnasium.spaces.Discrete):
        raise ValueError(f"{name} has no Discrete actions, and a policy here is a table.")
    if isinstance(seen, gymnasium.spaces.Discrete):
        first = int(seen.start)
        mask = mask or (lambda observation: observation - first)
        num_messages = num_messages or 1 + max(int(mask(first + index)) for index in range(int(seen.n)))
    if mask is None or num_messages is None:
        raise ValueError(f"The observations of {name} are not Discrete, so it needs both `mask` and `num_messages`.")
    wrapped = GymnasiumEnvironment(name, make, mask, num_messages, int(actions.n), int(actions.start))
    if isinstance(seen, gymnasium.spaces.Discrete):  # A clear error now, in place of one from inside a callback.
        for index in range(int(seen.n)):
            wrapped._message(first + index)
    return wrapped


def to_gymnasium(model: Model) -> gymnasium.Env:
    """The model as an environment that passes Gymnasium's `check_env`."""
    gymnasium = optional("gymnasium", "gymnasium")
    from jaxpomdp.envs.gymnasium_model import ModelEnv

    environment = ModelEnv(model)
    environment.spec = gymnasium.envs.registration.EnvSpec("jaxpomdp/Model-v0", lambda: ModelEnv(model))
    return environment
