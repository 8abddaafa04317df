"""What an environment and a learner must provide. docs/extending.md has an example of each.

Write either for one learner: `sweep` maps it over all of them. The built-in ones derive from the two base classes
at the end, whose arrays carry trailing `*learners` axes, which is several times as fast.
"""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
from jaxtyping import Array, Bool, Key

from jaxpomdp import simplex
from jaxpomdp.numerics import streams
from jaxpomdp.numerics.indexing import Index, PerLearner, PerPair
from jaxpomdp.numerics.streams import Words

State = Any  # Any pytree of arrays.
Actor = Callable[[Words, Index], Index]


class Transition(NamedTuple):
    """One step, or with a leading axis a block of steps. After `done`, `next_message` opens the next episode."""

    message: Index
    action: Index
    reward: PerLearner
    next_message: Index
    done: Bool[Array, "*learners"] | bool = False  # The episode ended, for either reason.
    truncated: Bool[Array, "*learners"] | bool = False  # It was cut short, and did not terminate.


class Environment(Protocol):
    """A process that never stops: when an episode ends, `step` starts the next."""

    @property
    def num_messages(self) -> int: ...

    @property
    def num_actions(self) -> int: ...

    def init(self, key: Key[Array, ""]) -> State: ...

    def observe(self, state: State) -> Index:
        """The message shown in `state`, from 0 to num_messages - 1."""

    def step(self, key: Key[Array, ""], state: State, action: Index) -> tuple[State, Transition]: ...


class Learner(Protocol):
    """A frozen dataclass, registered as a pytree, whose numeric settings are leaves."""

    def init(self, num_messages: int, num_actions: int) -> State: ...

    def act(self, key: Key[Array, ""], state: State, message: Index) -> Index: ...

    def update(self, state: State, transition: Transition) -> State: ...

    def policy(self, state: State) -> PerPair:
        """The policy learned so far, which is what gets scored. It need not be the one that `act` follows."""


class BlockEnvironment(abc.ABC):
    """An environment for many learners at once, whose `move` leaves all that can wait to `transitions`."""

    num_messages: int
    num_actions: int
    on_host = False  # True if part of the state lives in Python objects, and so can be neither saved nor split.
    fusable = False  # As for a BlockLearner.

    @abc.abstractmethod
    def begin(self, bits: Words) -> State: ...

    @abc.abstractmethod
    def observe(self, state: State) -> Index: ...

    @abc.abstractmethod
    def move(self, bits: Words, state: State, action: Index) -> tuple[State, Any]:
        """The next state, and a record of the step."""

    @abc.abstractmethod
    def transitions(self, record: Any) -> Transition:
        """The transitions in one record or a stack of them. The caller fills in `message`."""

    def stored(self, state: State) -> State:
        """A state on the host, in the form that a checkpoint holds. That must not depend on how steps are drawn."""
        return state

    def restored(self, stored: State) -> State:
        return stored

    def init(self, key: Key[Array, ""], learners: tuple[int, ...] = ()) -> State:
        return self.begin(streams.words_of(key, learners))

    def step(self, key: Key[Array, ""], state: State, action: Index) -> tuple[State, Transition]:
        moved, record = self.move(streams.words_of(key, jnp.shape(action)), state, jnp.asarray(action))
        return moved, self.transitions(record)._replace(message=self.observe(state))


class BlockLearner(abc.ABC):
    """A learner whose state has trailing axes, and which acts by one table for a block of steps."""

    fusable = False  # True if the code can take XLA's hints. A subclass does not inherit it.
    revision = 1  # Raise it when the state or a constant changes. Stored runs then go on through `start_from`.

    def block_size(self, num_messages: int, num_actions: int) -> int:
        """Steps between two changes of behaviour. Above 1, `update` gets that many transitions at once."""
        return 1

    @abc.abstractmethod
    def init(self, num_messages: int, num_actions: int, learners: tuple[int, ...] = ()) -> State: ...

    @abc.abstractmethod
    def update(self, state: State, transition: Transition) -> State: ...

    @abc.abstractmethod
    def policy(self, state: State) -> PerPair: ...

    def start_from(self, state: State, policy: PerPair, steps: PerLearner) -> State:
        """A state fresh from `init`, changed to go on from `policy` as if `steps` steps had led there."""
        raise ValueError(f"{type(self).__name__} has no method start_from, so it cannot go on from a given policy.")

    def actor(self, state: State) -> Actor:
        """The function from random bits and messages to actions, until the next update."""
        choose = simplex.sampler(self.policy(state))
        return lambda bits, message: choose(bits[0], message)

    def act(self, key: Key[Array, ""], state: State, message: Index) -> Index:
        return self.actor(state)(streams.words_of(key, jnp.shape(message)), jnp.asarray(message))
