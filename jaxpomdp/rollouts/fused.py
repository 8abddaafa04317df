"""The layout "fused": one kernel samples a block of a tabular model and returns its sums. The update stays in JAX."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.buffer_callback import buffer_callback

from jaxpomdp import simplex
from jaxpomdp.numerics.streams import Words
from jaxpomdp.protocols import BlockEnvironment, BlockLearner, KernelForm, State, Transition, declares
from jaxpomdp.rollouts import launching


class Call(NamedTuple):
    sizes: launching.Sizes
    inputs: list[jax.Array]
    outputs: tuple[jax.ShapeDtypeStruct, ...]


def applies(environment: BlockEnvironment, learner: BlockLearner) -> bool:
    return environment.is_tabular and hasattr(learner, "rule") and declares(learner, "trusted")


def call_for(form: KernelForm, learner: Any, state: State, key: Words, step: Words) -> Call:
    policy, rule = learner.acting(state), learner.rule(state)
    (messages, actions, lanes), horizons = policy.shape, len(rule.discounts)
    steps = learner.block_size(messages, actions)
    sizes = {
        "MESSAGES": messages,
        "ACTIONS": actions,
        "LANES": lanes,
        "STEPS": steps,
        "HORIZONS": horizons,
    } | form.sizes
    words, numbers = (functools.partial(jax.ShapeDtypeStruct, dtype=kind) for kind in (jnp.uint32, jnp.float32))
    outputs = (words((3, lanes)), words((steps, lanes)), numbers((steps, lanes)), words((steps, lanes)))
    sums = (numbers((lanes, horizons + 3)), numbers((policy.size, horizons + 3)))
    floats = (part.astype(jnp.float32) for part in (simplex.edges_of(policy, 1), *rule))
    return Call(tuple(sizes.items()), [*form.tables, *form.state, *key, *step, *floats], (*outputs, *sums))


def sampled(
    environment: BlockEnvironment, learner: Any, world: State, state: State, key: Words, step: Words
) -> tuple[State, Transition, tuple]:
    """What `loop.sample` gives, but for the last two fields of the steps, and what `summed_backward` gives."""
    form = environment.kernel_form(world)
    sizes, inputs, outputs = call_for(form, learner, state, key, step)
    last, pairs, rewards, marks, first, sums = buffer_callback(_launcher(sizes), outputs)(*inputs)
    message, action = jnp.divmod(pairs.astype(jnp.int32), environment.num_actions)
    steps = Transition(message, action, rewards, (marks >> 1).astype(jnp.int32), marks & 1 > 0)
    columns = sums.T.reshape(-1, environment.num_messages, environment.num_actions, len(first))
    return form.rebuilt(*last), steps, (first, columns)


@functools.cache
def _launcher(sizes: launching.Sizes) -> Callable:
    return functools.partial(launching.launch, sizes)
