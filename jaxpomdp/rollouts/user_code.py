"""Running an environment or a learner that was written for one learner on a trailing axis of many.

The user's methods are traced once, here, and only those traces are used afterwards. Every index that they give is
checked, since the gathers ahead are not: one out of range turns the reward into NaN, and the learner has failed.
"""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxpomdp.checks.arguments import checked_offers, whole_number
from jaxpomdp.encoders import Encoder
from jaxpomdp.numerics.indexing import NO_INDEX, Index, PerLearner, PerPair, in_range
from jaxpomdp.numerics.keys import key_of
from jaxpomdp.numerics.streams import Words
from jaxpomdp.protocols import Actor, BlockEnvironment, BlockLearner, Names, Outline, State, Transition
from jaxpomdp.rollouts.settings import listed_fields, replaced, settings_of, with_values
from jaxpomdp.rollouts.tracing import FUSABLE, Traced, typed, untyped

STATIC = {"static": True}
WORDS, INDEX = (np.uint32(0), np.uint32(0)), np.int32(0)
Code = TypeVar("Code")


def each(function: Callable, learners: tuple[int, ...], *arguments: Any) -> Any:
    for _ in learners:
        function = jax.vmap(function, in_axes=-1, out_axes=-1)
    return function(*arguments)


def _spread(settings: dict[str, Any], learners: tuple[int, ...]) -> dict[str, Array]:
    return {name: jnp.broadcast_to(value, learners) for name, value in settings.items()}


def _strong(state: State) -> State:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), untyped(state))


def _like(new: State, old: State, owner: str) -> State:
    """Undo the widening that JAX's 64-bit mode causes, and refuse any other change of shape or type."""

    def same(leaf: Array, wanted: Array) -> Array:
        kinds = (jnp.floating, jnp.signedinteger, wanted.dtype)
        if leaf.shape != wanted.shape or not any(
            all(jnp.issubdtype(x.dtype, k) for x in (leaf, wanted)) for k in kinds
        ):
            raise TypeError(f"{owner} turns a {jax.typeof(wanted)} of its state into a {jax.typeof(leaf)}.")
        return leaf.astype(wanted.dtype)

    return jax.tree.map(same, _strong(new), old)


def _with_fast_keys(trace: Callable[[Callable], Code]) -> Code:
    """A few of JAX's samplers, such as `poisson`, insist on its own keys. So does code that mixes in others."""
    try:
        return trace(functools.partial(key_of, fast=True))
    except (NotImplementedError, TypeError, ValueError):
        pass
    return trace(functools.partial(key_of, fast=False))


class EnvironmentCode(NamedTuple):
    """Each takes the settings first."""

    init: Traced
    step: Traced


@dataclasses.dataclass(frozen=True)
class Original:
    """The user's own object. All are equal, since it is the traces that decide what is compiled."""

    environment: Any = dataclasses.field(compare=False)


def _mapped_again(single: Any, outline: Outline) -> BlockEnvironment:
    return dataclasses.replace(as_block_environment(single), outline=outline)  # type: ignore[type-var]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class MappedEnvironment(BlockEnvironment):
    original: Original = dataclasses.field(metadata=STATIC)
    code: EnvironmentCode = dataclasses.field(metadata=STATIC)
    num_messages: int = dataclasses.field(metadata=STATIC)
    num_actions: int = dataclasses.field(metadata=STATIC)
    name: str = dataclasses.field(metadata=STATIC)
    outline: Outline = dataclasses.field(metadata=STATIC)
    listed: tuple[tuple[str, tuple], ...] = dataclasses.field(metadata=STATIC)
    settings: dict[str, Array] = dataclasses.field(default_factory=dict)

    @property
    def fusable(self) -> bool:  # type: ignore[override]
        return all(trace.primitives <= FUSABLE for trace in self.code)

    def __reduce__(self) -> tuple:
        """Traces cannot be pickled, so another process makes its own."""
        return _mapped_again, (self.original.environment, self.outline)

    @property
    def encoder(self) -> Encoder | None:
        encoder = getattr(self.original.environment, "encoder", None)
        return encoder if isinstance(encoder, Encoder) else None

    def names(self) -> Names:
        (messages, numbers), given = super().names(), getattr(self.original.environment, "actions", None)
        is_usable = isinstance(given, tuple | list) and all(isinstance(name, str) for name in given)
        return messages, tuple(given) if is_usable and len(set(given)) == len(given) == len(numbers) else numbers  # type: ignore[arg-type]

    @property
    def has_episodes(self) -> bool:  # type: ignore[override]
        return self.code.step.may_be_true(lambda output: output[1].done)

    @property
    def axes(self) -> dict[str, np.ndarray]:
        return {name: np.array(values) for name, values in self.listed}

    def with_settings(self, settings: dict[str, Array]) -> "MappedEnvironment":
        return dataclasses.replace(self, settings=settings)

    def _mapped(self, function: Traced, learners: tuple[int, ...], *arguments: Any) -> Any:
        if len(self.settings) < len(self.listed):
            raise ValueError(f"{self.name} has a list for {self.listed[0][0]}, which only `sweep` takes as an axis.")
        # With copies there are several lanes to a learner.
        lanes = {
            name: jnp.tile(values, math.prod(learners) // values.size).reshape(learners)
            for name, values in self.settings.items()
        }
        return each(function, learners, lanes, *arguments)

    def begin(self, bits: Words) -> State:
        return self._mapped(self.code.init, bits[0].shape, bits)

    def observe(self, state: State) -> Index:
        return in_range(state[1], self.num_messages)[0]

    def move(self, bits: Words, state: State, action: Index) -> tuple[State, Transition]:
        return self._mapped(self.code.step, action.shape, bits, state, action)


def as_block_environment(single: Any) -> BlockEnvironment:
    if isinstance(single, BlockEnvironment):
        return single
    kind = type(single).__name__
    if missing := [
        name for name in ("num_messages", "num_actions", "init", "observe", "step") if not hasattr(single, name)
    ]:
        raise TypeError(f"This {kind} is no model, and as an environment it lacks {', '.join(missing)}.")
    messages, actions = (
        whole_number("num_messages", single.num_messages),
        whole_number("num_actions", single.num_actions),
    )
    axes = listed_fields(single)
    example = {
        name: jnp.zeros((), jnp.int32 if values.dtype == np.int32 else jnp.float32) for name, values in axes.items()
    }

    def trace(key: Callable) -> EnvironmentCode:
        like = jax.eval_shape(lambda settings: with_values(single, settings).init(key(WORDS)), example)

        def shown(environment: Any, state: State) -> Index:
            message, valid = in_range(jnp.asarray(environment.observe(typed(state, like))), messages)
            return jnp.where(valid, message, NO_INDEX).reshape(()).astype(jnp.int32)

        def init(settings: dict, bits: Words) -> State:
            state = _strong((environment := with_values(single, settings)).init(key(bits)))
            return state, shown(environment, state)

        def step(settings: dict, bits: Words, state: State, action: Index) -> tuple[State, Transition]:
            moved, made = (environment := with_values(single, settings)).step(key(bits), typed(state[0], like), action)
            if not isinstance(made, Transition):
                raise TypeError(f"{kind}.step must give its next state and a jaxpomdp.Transition.")
            moved = _like(moved, state[0], f"{kind}.step")
            after = shown(environment, moved)
            checked = made._replace(message=state[1], action=action).checked(messages, actions)
            return (moved, after), checked._replace(reward=jnp.where(after < 0, jnp.nan, checked.reward))

        first = Traced(init, example, WORDS)
        return EnvironmentCode(first, Traced(step, example, WORDS, first.like, INDEX))

    offered = checked_offers(getattr(single, "offered", None), range(messages), actions)
    return MappedEnvironment(
        original=Original(single),
        code=_with_fast_keys(trace),
        num_messages=messages,
        num_actions=actions,
        name=str(getattr(single, "name", kind)),
        outline=Outline().offering(offered),
        listed=tuple((name, tuple(values.tolist())) for name, values in axes.items()),
    )


class LearnerCode(NamedTuple):
    """Each takes the settings first."""

    init: Traced
    act: Traced
    update: Traced
    policy: Traced
    start_from: Traced | None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class MappedLearner(BlockLearner):
    code: LearnerCode = dataclasses.field(metadata=STATIC)
    name: str = dataclasses.field(metadata=STATIC)
    block: int = dataclasses.field(metadata=STATIC)
    outline: Outline = dataclasses.field(metadata=STATIC)
    settings: dict[str, Array]
    lanes: Any = None  # It has the learners' shape, which a learner without settings could not tell otherwise.

    @property
    def fusable(self) -> bool:  # type: ignore[override]
        """The update of a block stays outside the kernel."""
        return all(trace.primitives <= FUSABLE for trace in (self.code.act, self.code.update)[: 1 + (self.block == 1)])

    def block_size(self, num_messages: int, num_actions: int) -> int:
        return self.block

    def mapped(self, function: Callable, *arguments: Any) -> Any:
        """function(settings, *arguments) for each learner."""
        return each(function, self.lanes.shape, _spread(self.settings, self.lanes.shape), *arguments)

    def begin(self, bits: Words, num_messages: int, num_actions: int) -> State:
        return self.mapped(self.code.init, bits)

    def init(self, num_messages: int, num_actions: int, learners: tuple[int, ...] = ()) -> State:
        return self.begin((jnp.zeros(learners, jnp.uint32), jnp.zeros(learners, jnp.uint32)), num_messages, num_actions)

    def actor(self, state: State) -> Actor:
        return lambda bits, message: self.mapped(self.code.act, bits, state, message)

    def update(self, state: State, transition: Transition) -> State:
        return self.mapped(self.code.update, state, transition)

    def policy(self, state: State) -> PerPair:
        return self.mapped(self.code.policy, state)

    def start_from(self, state: State, policy: PerPair, steps: PerLearner) -> State:
        if self.code.start_from is None:
            raise ValueError(f"{self.name} has no method start_from, so it cannot go on from a given policy.")
        return self.mapped(self.code.start_from, state, policy)


def outlined(learner: Any, outline: Outline) -> Any:
    """The learner, told of its task. It is refused where it would have to be told and cannot be."""
    kind, listens = type(learner).__name__, "outline" in getattr(learner, "__dataclass_fields__", ())
    if outline.copies > 1 and not getattr(learner, "takes_copies", False):
        raise ValueError(f"{kind} learns from one stream of steps, so it cannot take copies. The default learner can.")
    if outline.offers is not None and not listens:
        raise ValueError(
            f"Not every action is always offered here, so {kind} needs a static field `outline` to be told."
        )
    return dataclasses.replace(learner, outline=outline) if listens else learner


def as_block_learner(single: Any, environment: BlockEnvironment, copies: int = 1) -> BlockLearner:
    """The learner, ready for this environment. It needs `with_settings` before it runs."""
    names = list(settings_of(single))
    outline = dataclasses.replace(environment.outline, copies=copies)
    single, kind, shape = (
        outlined(single, outline),
        type(single).__name__,
        (environment.num_messages, environment.num_actions),
    )
    if isinstance(single, BlockLearner):
        return single
    block = getattr(single, "block_size", 1)
    block = whole_number("block_size", block(*shape) if callable(block) else block)
    example, steps = (
        dict.fromkeys(names, np.float32(0)),
        jax.eval_shape(lambda: Transition.blank(block) if block > 1 else Transition.blank()),
    )
    keyed = "key" in inspect.signature(single.init).parameters

    def configured(settings: dict) -> Any:
        return dataclasses.replace(single, **settings)

    def trace(key: Callable) -> LearnerCode:
        def init(settings: dict, bits: Words) -> State:
            return configured(settings).init(*shape, **({"key": key(bits)} if keyed else {}))

        like, first = jax.eval_shape(init, example, WORDS), Traced(lambda *given: _strong(init(*given)), example, WORDS)

        def act(settings: dict, bits: Words, state: State, message: Index) -> Index:
            action, valid = in_range(
                jnp.asarray(configured(settings).act(key(bits), typed(state, like), message)), shape[1]
            )
            return jnp.where(valid, action, NO_INDEX).reshape(()).astype(jnp.int32)

        def changing(method: str) -> Callable:
            return lambda settings, state, given: _like(
                getattr(configured(settings), method)(typed(state, like), given), state, f"{kind}.{method}"
            )

        table = np.zeros(shape, np.float32)
        return LearnerCode(
            first,
            Traced(act, example, WORDS, first.like, INDEX),
            Traced(changing("update"), example, first.like, steps),
            Traced(lambda settings, state: configured(settings).policy(typed(state, like)), example, first.like),
            Traced(changing("start_from"), example, first.like, table) if hasattr(single, "start_from") else None,
        )

    settings = {name: getattr(single, name) for name in names}
    return MappedLearner(code=_with_fast_keys(trace), name=kind, block=block, outline=outline, settings=settings)


def with_settings(learner: BlockLearner, settings: dict[str, Any], learners: tuple[int, ...]) -> BlockLearner:
    """The learner with these values, each one number or one for each learner."""
    if isinstance(learner, MappedLearner):
        return dataclasses.replace(learner, settings=learner.settings | settings, lanes=np.zeros(learners, bool))
    return replaced(learner, settings)
