"""The fast path does what the generic loop does, and many learners what each does alone."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpomdp
from jaxpomdp import Model, training
from jaxpomdp._fast import engine, networks
from jaxpomdp.learners import PPO, Batch, Default, Olpomdp, Online, QLearning, Sarsa
from jaxpomdp.networks import GRU, MLP
from jaxpomdp.numerics import xla
from jaxpomdp.rollouts import loop
from jaxpomdp.tracing.traced import named
from tests.helpers import random_arrays
from tests.sweeps.test_sweep import Corridor

pytestmark = pytest.mark.long
slow = pytest.mark.slow


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Auditor:
    """A user's learner whose state depends on every field of every step, and whose actions depend on its state."""

    rate: float = 0.5
    block_size: int = dataclasses.field(default=1, metadata={"static": True})

    def init(self, num_messages, num_actions, key):
        return jax.random.randint(key, (7,), 0, 9), jnp.ones((num_messages, num_actions)) / num_actions

    def act(self, key, state, message):
        return (state[0].sum() + message + jax.random.bernoulli(key, self.rate)) % state[1].shape[1]

    def update(self, state, transition):
        fields = transition._replace(reward=transition.reward > 0)[:7]
        return state[0] + jnp.stack([jnp.sum(field, dtype=jnp.int32) for field in fields]), state[1]

    def policy(self, state):
        return state[1]


def continuing(**options):
    return jaxpomdp.environment(Model.from_arrays(*random_arrays(0), **options), "average")


def with_barred_actions():
    return continuing(offered=np.eye(3) == 0)


def timed_and_discounted():
    return jaxpomdp.environment(jaxpomdp.with_restarts(jaxpomdp.load("tmaze:1"), 6), "discounted", 0.9)


def of_a_user():
    return jaxpomdp.environment(jaxpomdp.with_memory(Corridor(prize=[1.0, 2.0, -1.0, 3.0] * 2), 2), discount=0.9)


def agreeing(first, second):
    """For each learner, whether two runs are the same but for rounding."""
    first, second = (named(run._replace(classes=None)) for run in (first, second))
    assert first.keys() == second.keys()
    same = []
    for name, leaf in first.items():
        own, other = np.asarray(leaf), np.asarray(second[name])
        assert own.shape == other.shape and not np.isnan(own).any(), name
        if own.dtype.kind != "f":
            same.append(own == other)
        elif not name.endswith(".rest"):  # What a compensated sum has rounded away.
            size = np.abs(own[np.isfinite(own)]).max(initial=0.1)
            same.append(np.isclose(own, other, rtol=1e-3, atol=1e-3 * size))
    return np.concatenate([flags.reshape(-1, flags.shape[-1]) for flags in same]).all(axis=0)


@pytest.mark.parametrize(
    ("task", "learner", "copies", "blocks"),
    [
        (timed_and_discounted, Default(), 2, 2),
        (with_barred_actions, Online(step_size=0.02), 1, 300),
        (of_a_user, Auditor(block_size=20), 1, 5),
        pytest.param(timed_and_discounted, Auditor(), 1, 100, marks=slow),
        pytest.param(continuing, Auditor(block_size=20), 1, 5, marks=slow),
        pytest.param(continuing, Default(), 1, 3, marks=slow),
        pytest.param(with_barred_actions, Default(), 4, 3, marks=slow),
        pytest.param(of_a_user, Default(), 2, 3, marks=slow),
        pytest.param(of_a_user, Online(), 1, 300, marks=slow),
        *(
            pytest.param(task, learner, 1, blocks, marks=slow)
            for task in (with_barred_actions, timed_and_discounted)
            for learner, blocks in ((Batch(period=200), 5), (Sarsa(), 300), (QLearning(), 300), (Olpomdp(), 300))
        ),
    ],
    ids=lambda value: getattr(value, "__name__", value if isinstance(value, int) else type(value).__name__),
)
def test_the_fast_path_gives_the_run_of_the_generic_loop(task, learner, copies, blocks):
    given = training._ready(task(), learner, 8, copies)
    first = jax.jit(engine.begin)(*given, (np.uint32(1), np.uint32(2)), np.arange(8, dtype=np.uint32))

    def in_tiles(*arguments):
        with xla.tracing_for("tiles"):
            return engine.advance(*arguments)

    fast = jax.jit(in_tiles, compiler_options=xla.cpu_options("tiles"))(*given, first, blocks)
    generic = jax.jit(lambda *arguments: engine.generic_advance(*arguments))(*given, first, blocks)
    assert not agreeing(first, generic).any()
    assert agreeing(fast, generic).sum() >= 7  # Rounding may tip one draw, after which that learner goes its own way.


@pytest.mark.parametrize("network", [MLP((11, 16)), GRU(9)], ids=["MLP", "GRU"])
def test_a_networks_kernel_samples_what_the_generic_loop_does(network):
    environment, learner = timed_and_discounted(), PPO(network=network, copies=8)
    like = jaxpomdp.policies(environment, learner, jaxpomdp.init(environment, learner, 0, 1))
    rng, bits = np.random.default_rng(0), (np.arange(8, dtype=np.uint32),) * 2
    actor = jax.tree.map(lambda leaf: np.float32(rng.normal(size=leaf.shape[1:])) / 2, like)
    given = actor, *loop.opened(environment, actor.start(), bits), bits, (np.uint32(0),) * 2
    fast, generic = (
        jax.jit(lambda *given: sample(environment, *given, 20)[1], compiler_options=xla.cpu_options("network"))(*given)  # noqa: B023
        for sample in (networks.sample_actor, loop.sample_actor)
    )
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-4), fast, generic)
    assert len(np.unique(fast.action)) > 1


def test_a_new_run_has_the_types_of_a_trained_one():
    """Otherwise `advance` would be compiled a second time."""
    given = training._ready(continuing(), Default(), 8, 1)
    first = jax.eval_shape(engine.begin, *given, (np.uint32(1),) * 2, np.arange(8, dtype=np.uint32))
    assert jax.tree.leaves(first) == jax.tree.leaves(jax.eval_shape(engine.advance, *given, first, 1))


@pytest.mark.parametrize("learner", [Online, pytest.param(Default, marks=slow)])
def test_many_learners_advance_as_each_does_alone(learner):
    """They fill two tiles and part of a third, and each has a setting of its own."""
    task, sizes = continuing(), np.linspace(0.001, 0.03, 260)
    blocks = 200 if learner is Online else 2
    first = jaxpomdp.init(task, learner(step_size=sizes), 5, len(sizes))
    together = jaxpomdp.advance(task, learner(step_size=sizes), first, blocks)

    def only(run, at):
        return jax.tree.map(lambda leaf: np.asarray(leaf)[..., at : at + 1], run)

    for at in 0, 1, 127, 128, 200, 256, 259:
        alone = jaxpomdp.advance(task, learner(step_size=sizes[at]), only(first, at), blocks)
        assert agreeing(alone, only(together, at)) and not agreeing(alone, only(together, at - 1 if at else 1))


def wide(states, actions, messages):
    """Its tables are large enough for XLA to want to share a gather among threads."""
    following = np.random.default_rng(0).integers(states, size=(states, actions, 4)).tolist()

    def step(state, action):
        return [(0.25, after, 1.0 * (after % 3 == action)) for after in following[state][action]]

    return Model.from_functions(0, range(actions), step, lambda state: state % messages)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "learner", "learners"),
    [
        (lambda: jaxpomdp.environment(wide(12_000, 4, 6), "average"), Default(), 130),
        (lambda: jaxpomdp.environment(wide(4000, 40, 2000), discount=0.9), Default(), 1),
        (lambda: jaxpomdp.environment(wide(4000, 16, 500), "average"), Batch(period=500), 64),
        (lambda: jaxpomdp.environment(jaxpomdp.random_model(300, 3, 40, seed=0), "average"), Default(), 128),
    ],
)
def test_a_large_model_gives_the_same_run_with_and_without_a_users_jit(make, learner, learners):
    task = make()
    first = jaxpomdp.init(task, learner, 0, learners)
    advance = functools.partial(jaxpomdp.advance, task, learner, blocks=1)
    assert agreeing(advance(first), jax.jit(advance)(first)).mean() > 0.9
