"""What an environment and a learner must provide. docs/extending.md has an example of each.

Write either for one learner: the loops map it over all of them. The built-in ones follow the same protocols.
"""

import dataclasses
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Key

from jaxpomdp.numerics.indexing import Index, PerLearner, PerPair, in_range
from jaxpomdp.objectives import AVERAGE, Objective

State = Any  # Any pytree of arrays.
Observation = Any  # An index if the environment has `num_messages`, and else any pytree of arrays.
Flag = Bool[Array, "*learners"]
Mask = Bool[Array, " actions"]


class Transition(NamedTuple):
    """One step, or with a leading axis a block of steps.

    Attributes:
        message: what was observed before the action.
        action: its index.
        reward: what the step paid.
        next_message: what is observed next. After `done`, that opens the next episode.
        done: the episode ended, for either reason.
        truncated: it was cut short, and did not terminate.
        last_message: what the step itself led to, before any restart. None stands for `next_message`.
        mask, carry: as an `Actor` was given them for this step. The loop fills them in.
    """

    message: Observation
    action: Index
    reward: PerLearner
    next_message: Observation
    done: Flag | bool = False
    truncated: Flag | bool = False
    last_message: Observation = None
    mask: Mask | None = None
    carry: Any = None

    @staticmethod
    def blank(*shape: int) -> "Transition":
        """Make steps whose fields are all 0.

        Args:
            shape: of each field.

        Returns:
            The steps.
        """
        index = jnp.zeros(shape, jnp.int32)
        return Transition(index, index, index.astype(jnp.float32), index, index > 0, index > 0, index)

    def checked(self, num_messages: int | None, num_actions: int) -> "Transition":
        """Fill in the optional fields, and check the indices.

        Args:
            num_messages: or None if observations are no messages.
            num_actions: of the environment.

        Returns:
            Steps whose indices and flags have the reward's shape. The reward is NaN where an index is out of range.
        """
        reward = jnp.asarray(self.reward, jnp.float32)
        done, cut = (jnp.asarray(False if flag is None else flag, bool) for flag in (self.done, self.truncated))
        step = self._replace(last_message=self.next_message if self.last_message is None else self.last_message)
        sizes = {"action": num_actions}
        sizes |= dict.fromkeys(("message", "next_message", "last_message"), num_messages) if num_messages else {}
        fields = {"done": done | cut, "truncated": cut}
        for name, size in sizes.items():
            fields[name], valid = in_range(jnp.asarray(getattr(step, name)), size)
            reward = jnp.where(valid, reward, jnp.nan)
        return step._replace(
            reward=reward, **{name: jnp.broadcast_to(part, reward.shape) for name, part in fields.items()}
        )


@dataclasses.dataclass(frozen=True)
class Outline:
    """What a learner may know of its task beside the numbers of messages and actions.

    A learner that has a static field `outline` finds it filled in.

    Attributes:
        objective: what is to be maximised.
        memory: with K memory states, action a * K + k writes state k, which message m * K + k shows.
        copies: of the environment. With more than one, a block of transitions is [step, copy].
        offers: the table that `offered` gives, as bytes, which JAX can hash.
        sizes: the numbers of messages and actions.
        shapes: those of an observation, which `example` gives. None if it is a message.
        is_driven: the transitions come from this library's own loops, in whole blocks and with checked indices.
        is_slow: the task's steps run in Python, so they cost far more than any update of a table.
    """

    objective: Objective = AVERAGE
    memory: int = 1
    copies: int = 1
    offers: bytes | None = dataclasses.field(default=None, repr=False)
    sizes: tuple[int | None, int] | None = dataclasses.field(default=None, repr=False)
    shapes: tuple[Any, tuple[jax.ShapeDtypeStruct, ...]] | None = dataclasses.field(default=None, repr=False)
    is_driven: bool = dataclasses.field(default=False, repr=False)
    is_slow: bool = dataclasses.field(default=False, repr=False)

    def example(self) -> Observation:
        """Make an observation whose entries are all 0.

        Returns:
            A pytree of the task's shapes, or the index 0 if it shows messages.
        """
        if self.shapes is None:
            return jnp.zeros((), jnp.int32)
        return jax.tree.unflatten(self.shapes[0], [jnp.zeros(leaf.shape, leaf.dtype) for leaf in self.shapes[1]])

    def observing(self, example: Observation) -> "Outline":
        """The outline of a task whose observations are shaped like this one."""
        leaves, tree = jax.tree.flatten(example)
        return dataclasses.replace(self, shapes=(tree, tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves)))

    def offered(self, num_messages: int, num_actions: int) -> Bool[np.ndarray, "messages actions"]:
        """Look up the actions that each message offers.

        Args:
            num_messages, num_actions: as `init` is given them.

        Returns:
            Flags [message, action].
        """
        shape = (num_messages, num_actions)
        return np.ones(shape, bool) if self.offers is None else np.frombuffer(self.offers, bool).reshape(shape)

    def uniform(self, num_messages: int, num_actions: int) -> Float[np.ndarray, "messages actions"]:
        """Make the policy that takes each offered action equally often.

        Args:
            num_messages, num_actions: as `init` is given them.

        Returns:
            A table [message, action], in float32.
        """
        offered = self.offered(num_messages, num_actions)
        return (offered / offered.sum(axis=1, keepdims=True)).astype(np.float32)

    def offering(self, offered: np.ndarray | None) -> "Outline":
        """The outline of a task with these flags [message, action]. None offers every action."""
        return dataclasses.replace(self, offers=None if offered is None else offered.tobytes())


class Environment(Protocol):
    """A process that never stops: when an episode ends, `step` starts the next.

    It may also have:
        num_messages: then what it observes is an index from 0 to num_messages - 1.
        offered: a table [message, action] that is true where the action may be chosen.
        mask(state): the actions that may be chosen now, as [action].
        actions: their names.
    """

    @property
    def num_actions(self) -> int: ...

    def init(self, key: Key[Array, ""]) -> State:
        """Begin the first episode.

        Args:
            key: a random key.

        Returns:
            The state, which is any pytree of arrays.
        """

    def observe(self, state: State) -> Observation:
        """Show a state.

        Args:
            state: what `init` or `step` gave.

        Returns:
            What a learner sees: an index if there is `num_messages`, and else any pytree of arrays.
        """

    def step(self, key: Key[Array, ""], state: State, action: Index) -> tuple[State, Transition]:
        """Take one step.

        Args:
            key: a random key.
            state: what `init` or the last step gave.
            action: its index.

        Returns:
            The next state, which after `done` opens the next episode; and the step that led there.
        """


class Actor(Protocol):
    """A policy that is no table: a pytree whose leaves are its parameters."""

    def start(self) -> Any:
        """Begin an episode.

        Returns:
            The first carry, which is any pytree of arrays or None.
        """

    def step(self, key: Key[Array, ""], observation: Observation, carry: Any, mask: Mask | None) -> tuple[Index, Any]:
        """Choose an action.

        Args:
            key: a random key.
            observation: one of the environment's.
            carry: what `start` or the last step gave.
            mask: [action], true for those on offer. None if all are.

        Returns:
            The index of an action that is on offer, and the next carry.
        """


class Learner(Protocol):
    """A frozen dataclass, registered as a pytree, whose numeric settings are leaves.

    It may also have:
        block_size: it then gets that many transitions in each `update`.
        outline: a static field, which is filled with an `Outline`.
        start_from(state, policy): the state that goes on from a table.
        needs_messages = False: it then sees the task's own observations, and `num_messages` may be None. Its `policy`
            gives an `Actor`, which acts in place of `act`, and its blocks are always [step, copy].
        copies: how many copies of the environment such a learner wants, unless the user says.
    """

    def init(self, num_messages: int, num_actions: int) -> State:
        """Begin to learn. It gets a random key too if it has a parameter called `key`.

        Args:
            num_messages, num_actions: of the environment.

        Returns:
            The state, which is any pytree of arrays.
        """

    def act(self, key: Key[Array, ""], state: State, message: Index) -> Index:
        """Choose an action while learning.

        Args:
            key: a random key.
            state: the learner's.
            message: its index.

        Returns:
            The action's index.
        """

    def update(self, state: State, transition: Transition) -> State:
        """Learn.

        Args:
            state: the learner's.
            transition: one step, or with `block_size` a block whose arrays are [step] or [step, copy, ...].

        Returns:
            The next state, with the same shapes and types.
        """

    def policy(self, state: State) -> PerPair | Actor:
        """Hand in the policy that gets scored. It need not be the one that `act` follows.

        Args:
            state: the learner's.

        Returns:
            A table [message, action], or an `Actor`.
        """
