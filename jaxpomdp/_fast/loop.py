"""The training loop for a tile of table learners. Every leaf of the learner ends in their axis."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxpomdp import simplex
from jaxpomdp._fast import fused, hints
from jaxpomdp._fast.sampling import Act, Lanes
from jaxpomdp.envs.base import Prepared
from jaxpomdp.learners.built_in import BuiltIn
from jaxpomdp.learners.default import returns
from jaxpomdp.learners.default.blockwise import Blockwise
from jaxpomdp.learners.own import OwnLearner, Ready
from jaxpomdp.numerics import streams, xla
from jaxpomdp.numerics.indexing import each
from jaxpomdp.protocols import State, Transition
from jaxpomdp.rollouts import loop
from jaxpomdp.rollouts.loop import Run

# On a GPU, for learners of single steps: how many make a loop of known length, and one turn of it.
KNOWN_LENGTH, UNROLL = 250, 2


def call(learner: Ready, method: str, *arguments: Any) -> Any:
    """The learners' method. Built-in code takes their axis as it is, which compiles into longer vectors."""
    if isinstance(learner, OwnLearner):
        return each(lambda own, *given: getattr(own, method)(*given), learner, *arguments)
    return getattr(learner, method)(*arguments)


def _kernel(learner: Ready, function: Any) -> Any:
    return xla.one_kernel(function) if hints.is_ours(learner) else function()


def _behaviour(learner: BuiltIn, state: State) -> Array:
    table = learner.behaviour(state)
    return jnp.tile(table, learner.outline.copies) if learner.outline.copies > 1 else table


def _actor(learner: Ready, state: State, size: int) -> Act:
    """A table that acts for a whole block is made ready once."""
    if size > 1 and isinstance(learner, BuiltIn) and type(learner).act is BuiltIn.act:
        choose = simplex.sampler(_kernel(learner, lambda: _behaviour(learner, state)))
        return lambda bits, message: choose(bits[0], message)
    return lambda bits, message: call(learner, "act", bits, state, message)


def _rule(learner: Blockwise, state: State) -> returns.Rule:
    """In a kernel of its own, or XLA would work it out again for every step that looks it up."""

    def for_lanes() -> returns.Rule:
        rule = learner.rule(state)
        return learner.for_copies(rule, rule.centre.shape)

    return _kernel(learner, for_lanes)


def _learned(learner: Blockwise, state: State, rule: returns.Rule, steps: Transition, walked: tuple) -> State:
    sums = returns.block_sums(rule, steps, walked, learner.episodic)
    return _kernel(learner, lambda: learner.learn_from_sums(state, sums))


def advance(environment: Prepared, settings: dict[str, Array], learner: Ready, run: Run, blocks: Array | int) -> Run:
    """As `rollouts.loop.advance`. `settings` are the environment's, with a value for each learner."""
    size, copies = learner.block_size(environment.num_messages or 0, environment.num_actions), learner.outline.copies
    learners, checked = run.step[0].shape, not hints.is_ours(learner)
    lanes = Lanes(environment, {name: jnp.tile(values, copies) for name, values in settings.items()})
    is_summed = isinstance(learner, Blockwise) and type(learner).update is BuiltIn.update
    acts_in_kernel = hints.learner_takes_hints(learner) or is_summed and type(learner).act is BuiltIn.act  # type: ignore[comparison-overlap]
    unused = ("truncated", "last_message") if is_summed else ()

    def block(_: Array, run: Run) -> Run:
        step: Any = tuple(jnp.tile(word, copies) for word in run.step) if copies > 1 else run.step
        rule: Any = _rule(learner, run.learner) if is_summed else None  # type: ignore[arg-type]
        if xla.target() == "fused":
            table = _behaviour(learner, run.learner)  # type: ignore[arg-type]
            world, steps, walked = fused.sampled(lanes, table, rule, size, run.environment, run.key, step)
        elif size == 1:
            noise, message = streams.noise(run.key, step), lanes.observe(run.environment)
            action = _actor(learner, run.learner, size)(noise.act, message)
            world, steps = lanes.step(noise.move, run.environment, action, checked=checked)
        else:
            act = _actor(learner, run.learner, size)
            world, steps = lanes.sample(
                act, run.environment, run.key, step, size, checked=checked, fused=acts_in_kernel, unused=unused
            )
            walked = returns.walked_back(rule, steps, environment.outline.objective.episodic) if is_summed else ()
        if is_summed:
            state = _learned(learner, run.learner, rule, steps, walked)  # type: ignore[arg-type]
        else:
            state = call(learner, "update", run.learner, steps)
        counted = (
            xla.one_kernel(lambda: loop.tallied(environment, run._replace(environment=None, learner=None), steps))
            if size > 1
            else loop.tallied(environment, run, steps)
        )
        return counted._replace(environment=world, learner=state, step=streams.later(run.step, size))

    def known_length(_: Array, run: Run) -> Run:
        return jax.lax.fori_loop(0, KNOWN_LENGTH, block, run, unroll=UNROLL)

    def all_blocks() -> Run:
        flat = _reshaped(run, run.key[0].ndim, (run.key[0].size,))
        if size == 1 and xla.for_gpu():
            flat = jax.lax.fori_loop(0, blocks // KNOWN_LENGTH, known_length, flat)
            return jax.lax.fori_loop(0, blocks % KNOWN_LENGTH, block, flat)
        return jax.lax.fori_loop(0, blocks, block, flat)

    is_one_kernel = size == 1 and acts_in_kernel and hints.environment_takes_hints(environment)
    return _reshaped(
        xla.one_kernel(all_blocks) if is_one_kernel else all_blocks(), 1, (copies, *learners)[copies == 1 :]
    )


def _reshaped(run: Run, axes: int, lanes: tuple[int, ...]) -> Run:
    """Within the loop, copies and learners are one axis of lanes."""
    environment, key = jax.tree.map(lambda leaf: leaf.reshape(*leaf.shape[:-axes], *lanes), (run.environment, run.key))
    return run._replace(environment=environment, key=key)
