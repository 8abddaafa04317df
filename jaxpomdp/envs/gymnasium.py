"""Gymnasium both ways: its environments in `sweep`, and our models as its environments."""

import contextlib
import copy
import dataclasses
import weakref
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import io_callback
from jax.experimental.buffer_callback import buffer_callback

from jaxpomdp.checks.extras import optional
from jaxpomdp.encoders import Encoder, flattened
from jaxpomdp.envs import spaces
from jaxpomdp.envs.wrapped import STATIC
from jaxpomdp.models import gymnasium_table
from jaxpomdp.models.model import Model, require_model
from jaxpomdp.numerics.indexing import Index
from jaxpomdp.numerics.streams import Words
from jaxpomdp.protocols import BlockEnvironment, Flag, Names, Outline, State, Transition


class Copies:
    """The Python environments, one for each handle: a lane and the seed that it began with."""

    def __init__(
        self, make: Callable[[], Any], mask: Callable[[Any], int], num_messages: int, actions: list[Any]
    ) -> None:
        self.make, self.mask, self.num_messages, self.actions = make, mask, num_messages, actions
        self._open: dict[tuple[int, int], Any] = {}
        weakref.finalize(self, _close_all, self._open)

    def close(self) -> None:
        _close_all(self._open)

    def messages(self, observations: list[Any]) -> np.ndarray:
        if isinstance(self.mask, Encoder):
            messages = self.mask.each(observations)
        else:
            messages = np.array([self.mask(observation) for observation in observations]).ravel()
        if messages.dtype.kind not in "biu" or messages.min() < 0 or messages.max() >= self.num_messages:
            return np.array([gymnasium_table.checked_message(message, self.num_messages) for message in messages])
        return messages

    def begin(self, seeds: np.ndarray) -> np.ndarray:
        observations = []
        for handle in enumerate(seeds.ravel().tolist()):
            if handle not in self._open:
                self._open[handle] = self.make()
            observations.append(self._open[handle].reset(seed=handle[1])[0])
        return self.messages(observations)

    def restart(self, seeds: np.ndarray, chosen: np.ndarray, shown: np.ndarray) -> np.ndarray:
        messages = shown.flatten()
        if lanes := np.flatnonzero(chosen).tolist():
            messages[lanes] = self.messages([self._open[lane, int(seeds.flat[lane])].reset()[0] for lane in lanes])
        return messages

    def step(self, seeds: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """The rows are `Transition`'s next_message, reward, done, truncated and last_message."""
        rows, observations, cut_lanes, lasts = np.zeros((5, seeds.size), np.float32), [], [], []
        for handle, action in zip(enumerate(seeds.ravel().tolist()), actions.ravel().tolist(), strict=True):
            task, lane = self._open[handle], handle[0]
            observation, rows[1, lane], terminated, truncated, _ = task.step(self.actions[action])
            if terminated or truncated:
                rows[2:4, lane] = True, not terminated
                if not terminated:  # Only then is the last observation used. A terminal one may be out of range.
                    cut_lanes.append(lane)
                    lasts.append(copy.deepcopy(observation))
                observation = task.reset()[0]
            observations.append(observation)
        rows[0] = rows[4] = self.messages(observations)
        if lasts:
            rows[4, cut_lanes] = self.messages(lasts)
        return rows


def _on_host(function: Callable[..., np.ndarray], shape: tuple[int, ...], dtype: type, *arguments: Any) -> Any:
    """On the CPU the function works on XLA's own buffers, which takes a small part of the time of `io_callback`."""
    like = jax.ShapeDtypeStruct(shape, dtype)

    def result(*given: Any) -> np.ndarray:
        return np.asarray(function(*map(np.asarray, given)), dtype).reshape(shape)

    def fill(_: Any, out: Any, *given: Any) -> None:
        np.asarray(out)[...] = result(*given)

    if jax.default_backend() == "cpu":
        return buffer_callback(fill, like, has_side_effect=True)(*arguments)
    return io_callback(result, like, *arguments)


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
    action_names: tuple[str, ...] = dataclasses.field(metadata=STATIC)
    on_host = has_episodes = True

    @property
    def encoder(self) -> Encoder | None:
        return self.copies.mask if isinstance(self.copies.mask, Encoder) else None

    def names(self) -> Names:
        return super().names()[0], self.action_names

    def begin(self, bits: Words) -> State:
        return bits[0], _on_host(self.copies.begin, bits[0].shape, np.int32, bits[0])

    def restarted(self, bits: Words, state: State, chosen: Flag) -> State:
        return state[0], _on_host(self.copies.restart, chosen.shape, np.int32, state[0], chosen, state[1])

    def observe(self, state: State) -> Index:
        return state[1]

    def move(self, bits: Words, state: State, action: Index) -> tuple[State, Transition]:
        seen, reward, done, truncated, last = _on_host(
            self.copies.step, (5, *action.shape), np.float32, state[0], action
        )
        message = seen.astype(np.int32)
        return (state[0], message), Transition(
            message, action, reward, message, done > 0, truncated > 0, last.astype(np.int32)
        )

    def close(self) -> None:
        self.copies.close()


def _explored(task: Any, actions: list[Any]) -> spaces.Vectors:
    vectors = [flattened(task.reset(seed=0)[0])]
    for action in np.random.default_rng(0).integers(len(actions), size=spaces.EXPLORED_STEPS).tolist():
        observation, _, terminated, truncated, _ = task.step(actions[action])
        vectors.append(flattened(task.reset()[0] if terminated or truncated else observation))
    return np.array(vectors)


def from_gymnasium(
    environment: Any,
    mask: Callable[[Any], int] | None = None,
    num_messages: int | None = None,
    *,
    action_mask: bool = True,
    name: str | None = None,
) -> GymnasiumEnvironment:
    """Wrap a Gymnasium environment with finitely many actions. It runs in Python, one copy for each lane.

    Args:
        environment: itself, its id or a function that makes one.
        mask: a function from an observation to a message, from 0 to num_messages - 1. Without it the messages are
            chosen and printed, and the result's `encoder` is that choice.
        num_messages: not needed with `Discrete` observations, `Bins` or another `encoder`.
        action_mask: as for `Model.from_gymnasium`.
        name: for results and reports.
    """
    make = gymnasium_table.maker(environment)
    with contextlib.closing(make()) as task:
        seen, name = task.observation_space, name or gymnasium_table.name_of(task)
        numbered = spaces.numbered_actions(task.action_space, name)
        actions = [spaces.value_of(task.action_space, iter(entries), np) for entries in numbered.values()]
        mask = mask or spaces.chosen_encoder(name, seen, task.reset(seed=0)[0], lambda: _explored(task, actions))
        num_messages = num_messages or getattr(mask, "num_messages", None)
        if isinstance(seen, optional("gymnasium", "gymnasium").spaces.Discrete):
            # Every message is checked now, for a clearer error than one from a callback.
            values = range(int(seen.start), int(seen.start + seen.n))
            shown = [gymnasium_table.checked_message(mask(value), num_messages) for value in values]
            num_messages = num_messages or 1 + max(shown)
        if num_messages is None:
            raise ValueError(f"The observations of {name} are not Discrete, so its `mask` needs `num_messages`.")
        offered = gymnasium_table.offers(task, mask, num_messages) if action_mask else None
    return GymnasiumEnvironment(
        name=name,
        copies=Copies(make, mask, num_messages, actions),
        num_messages=num_messages,
        num_actions=len(actions),
        action_names=numbered.messages,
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
