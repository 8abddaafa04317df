"""What the drivers call. Each function takes learners on a trailing axis, and chooses the path that serves them."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxpomdp._fast import following, hints, networks
from jaxpomdp._fast import loop as fast_loop
from jaxpomdp.envs.base import Prepared
from jaxpomdp.learners.own import Ready
from jaxpomdp.numerics import xla
from jaxpomdp.numerics.indexing import Bits, PerPair, each
from jaxpomdp.numerics.streams import Words
from jaxpomdp.protocols import Actor
from jaxpomdp.rollouts import loop, measuring, verdicts
from jaxpomdp.rollouts.loop import Run
from jaxpomdp.rollouts.measuring import Lengths, Walk
from jaxpomdp.tracing.traced import strongly_typed

Settings = dict[str, Array]  # The environment's, with a value for each learner.


def _mapped(function: Callable, *arguments: Any) -> Any:
    """As `each`. A single learner is not mapped, since XLA multiplies plain matrices far faster than a batch of one."""
    if jax.tree.leaves(arguments)[0].shape[-1] > 1:
        return each(function, *arguments)
    found = function(*jax.tree.map(lambda leaf: leaf[..., 0], arguments))
    return jax.tree.map(lambda leaf: jnp.asarray(leaf)[..., None], found)


def begin(environment: Prepared, settings: Settings, learner: Ready, seed: Words, index: Bits) -> Run:
    def for_all() -> Run:
        runs = each(
            lambda own, learner, index: loop.begin(environment.with_settings(own), learner, seed, index),
            settings,
            learner,
            index,
        )
        return strongly_typed(runs)  # As `advance` leaves them, or that would compile twice.

    # In one kernel it compiles sooner.
    return (
        xla.one_kernel(for_all) if hints.is_ours(learner) and hints.environment_takes_hints(environment) else for_all()
    )


def _follower() -> Callable:
    return networks.sample_actor if xla.target() == "network" else loop.sample_actor


def generic_advance(environment: Prepared, settings: Settings, learner: Ready, run: Run, blocks: Array | int) -> Run:
    follow = _follower()
    with xla.tracing_for("wide" if xla.for_gpu() else "plain"):
        return _mapped(
            lambda own, learner, run: loop.advance(environment.with_settings(own), learner, run, blocks, follow),
            settings,
            learner,
            run,
        )


def advance(environment: Prepared, settings: Settings, learner: Ready, run: Run, blocks: Array | int) -> Run:
    return (fast_loop.advance if learner.needs_messages else generic_advance)(
        environment, settings, learner, run, blocks
    )


def policy(learner: Ready, run: Run) -> PerPair | Actor:
    return fast_loop.call(learner, "policy", run.learner)


def tallies(
    environment: Prepared, settings: Settings, policy: PerPair | Actor, seed: Words, index: Bits, lengths: Lengths
) -> tuple[measuring.Tally, Array]:
    """What `measuring.followed` gives, as [start, learner]."""
    if isinstance(policy, jax.Array):
        return following.over_starts(
            functools.partial(measuring.followed, lengths=lengths), environment, settings, policy, seed, index
        )

    follow = _follower()

    def begin_one(own: Settings, actor: Actor, bits: Words) -> Any:
        return loop.opened(environment.with_settings(own), actor.start(), bits)

    def sample_one(own: Settings, actor: Actor, place: tuple, key: Words, step: Words) -> Any:
        world, first = environment.with_settings(own), (step[0][0], step[1][0])
        place, steps = follow(world, actor, *place, key, first, measuring.BLOCK)
        return place, steps._replace(message=None, next_message=None, last_message=None, mask=None, carry=None)

    walk = Walk(
        lambda bits: _mapped(begin_one, settings, policy, bits),
        lambda *given: _mapped(sample_one, settings, policy, *given),
    )
    with xla.tracing_for("wide" if xla.for_gpu() else "plain"):
        return measuring.followed(walk, *measuring.keys_of_starts(seed, index), lengths)


def rollout(
    environment: Prepared,
    settings: Settings,
    table: PerPair,
    seed: Words,
    index: Bits,
    lengths: Lengths,
    discount: Array,
    explore: Array,
) -> verdicts.Rollout:
    """What `verdicts.summed` gives, as [segment, ..., learner]."""
    uniform = jnp.asarray(environment.outline.uniform(*table.shape[:2])[..., None])
    episodic = environment.outline.objective.episodic
    acting, weights = verdicts.lifted(table, uniform, explore)

    def follow(walk: Walk, opening: Words, key: Words, weights: PerPair) -> verdicts.Rollout:
        return verdicts.summed(walk, opening, key, lengths, weights, discount, episodic)

    found = following.over_starts(follow, environment, settings, acting, seed, index, weights)
    return jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2), found)
