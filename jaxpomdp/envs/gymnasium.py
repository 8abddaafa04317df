"""Gymnasium both ways: its environments in `sweep`, and our models as its environments."""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import io_callback

from jaxpomdp.checks.extras import optional
from jaxpomdp.envs.wrapped import STATIC
from jaxpomdp.models import gymnasium_table
from jaxpomdp.models.model import Model, require_model
from jaxpomdp.numerics.indexing import Index
from jaxpomdp.numerics.streams import Words
from jaxpomdp.protocols import BlockEnvironment, Flag, Outline, State, Transition


class Copies:
    """The Python environments, one for each handle: a lane and the seed that it began with."""

    def __init__(
        self, make: Callable[[], Any], mask: Callable[[Any], int], num_messages: int, first_action: int
    ) -> None:
        self.make, self.mask, self.num_messages, self.first_action = make, mask, num_messages, first_action
        self._open: dict[tuple[int, int], Any] = {}
        weakref.finalize(self, _close_all, self._open)

    def close(self) -> None:
        _close_all(self._open)

    def message(self, observation: Any) -> int:
        return gymnasium_table.checked_message(self.mask(observation), self.num_messages)

    def begin(self, seeds: np.ndarray) -> np.ndarray:
        messages = []
        for handle in enumerate(np.ravel(seeds).tolist()):
            if handle not in self._open:
                self._open[handle] = self.make()
            messages.append(self.message(self._open[handle].reset(seed=handle[1])[0]))
        return np.array(messages, np.int32).reshape(seeds.shape)

    def restart(self, seeds: np.ndarray, chosen: np.ndarray, shown: np.ndarray) -> np.ndarray:
        messages = np.array(shown).ravel()
        for lane in np.flatnonzero(chosen).tolist():
            messages[lane] = self.message(self._open[lane, int(np.ravel(seeds)[lane])].reset()[0])
        return messages.reshape(seeds.shape)

    def step(self, seeds: np.ndarray, actions: np.ndarray) -> np.ndarray:
        rows = []
        for handle, action in zip(enumerate(np.ravel(seeds).tolist()), np.ravel(actions).tolist(), strict=True):
            own = self._open[handle]
            observation, reward, terminated, truncated, _ = own.step(self.first_action + action)
            message = self.message(own.reset()[0] if terminated or truncated else observation)
            # Only a truncated episode's last observation is used. A terminal one may be out of the mask's range.
            cut = truncated and not terminated
            rows.append((message, reward, terminated or truncated, cut, self.message(observation) if cut else message))
        return np.array(rows, np.float32).T.reshape(5, *seeds.shape)


def _close_all(environments: dict[Any, Any]) -> None:
    while environments:
        environments.popitem()[1].close()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class GymnasiumEnvironment(BlockEnvironment):
    """Steps one Python environment per learner, through a callback. The state is its seed and its message."""

    name: str = dataclasses.field(metadata=STATIC)
    copies: Copies = dataclasses.field(metadata=STATIC)
    num_messages: int = dataclasses.field(metadata=STATIC)
    num_actions: int = dataclasses.field(metadata=STATIC)
    outline: Outline = dataclasses.field(metadata=STATIC)
    on_host = has_episodes = True

    def begin(self, bits: Words) -> State:
        return bits[0], io_callback(self.copies.begin, jax.ShapeDtypeStruct(bits[0].shape, np.int32), bits[0])

    def restarted(self, bits: Words, state: State, chosen: Flag) -> State:
        return state[0], io_callback(
            self.copies.restart, jax.ShapeDtypeStruct(chosen.shape, np.int32), state[0], chosen, state[1]
        )

    def observe(self, state: State) -> Index:
        return state[1]

    def move(self, bits: Words, state: State, action: Index) -> tuple[State, Transition]:
        shape = jax.ShapeDtypeStruct((5, *action.shape), np.float32)
        seen, reward, done, truncated, last = io_callback(self.copies.step, shape, state[0], action)
        message = seen.astype(np.int32)
        return (state[0], message), Transition(
            message, action, reward, message, done > 0, truncated > 0, last.astype(np.int32)
        )

    def close(self) -> None:
        self.copies.close()


def from_gymnasium(
    environment: Any,
    mask: Callable[[Any], int] | None = None,
    num_messages: int | None = None,
    *,
    action_mask: bool = True,
) -> GymnasiumEnvironment:
    """Wrap a Gymnasium environment with `Discrete` actions, given itself, its id or a function that makes one.

    `mask` turns an observation into a message. With `Discrete` observations it may be left out, and with those or
    with `Bins`, `num_messages` is worked out. `action_mask` is as for `Model.from_gymnasium`. The environments run in
    Python, so expect tens of thousands of steps a second in all.
    """
    discrete, make = optional("gymnasium", "gymnasium").spaces.Discrete, gymnasium_table.maker(environment)
    with contextlib.closing(make()) as example:
        seen, actions, name = example.observation_space, example.action_space, gymnasium_table.name_of(example)
        if not isinstance(actions, discrete):
            raise ValueError(f"{name} has no Discrete actions, and a policy here is a table.")
        num_messages, offered = num_messages or getattr(mask, "num_messages", None), None
        if isinstance(seen, discrete):  # Every message is checked now, for a clearer error than one from a callback.
            first = int(seen.start)
            mask = mask or (lambda observation: observation - first)
            shown = [gymnasium_table.checked_message(mask(first + index), num_messages) for index in range(seen.n)]
            num_messages = num_messages or 1 + max(shown)
            offered = gymnasium_table.offers(example, shown, num_messages) if action_mask else None
    if mask is None or num_messages is None:
        raise ValueError(f"The observations of {name} are not Discrete, so it needs both `mask` and `num_messages`.")
    return GymnasiumEnvironment(
        name=name,
        copies=Copies(make, mask, num_messages, int(actions.start)),
        num_messages=num_messages,
        num_actions=int(actions.n),
        outline=Outline().offering(offered),
    )


def to_gymnasium(model: Model) -> Any:
    """The model as a Gymnasium environment. It passes `check_env`, can be pickled, and can be remade from its spec."""
    gymnasium = optional("gymnasium", "gymnasium")
    require_model(model)
    entry = "jaxpomdp.envs.gymnasium_model:ModelEnv"
    spec = gymnasium.envs.registration.EnvSpec(
        "jaxpomdp/Model-v0", entry, kwargs={"model": model}, disable_env_checker=True
    )
    return gymnasium.make(spec).unwrapped
