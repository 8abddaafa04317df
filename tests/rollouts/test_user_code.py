"""Users' own environments and learners: the fast path, grids, wrappers, identity and faults."""

import dataclasses
import pickle
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxpomdp
from jaxpomdp import SweepWarning, Transition, estimators, exact
from jaxpomdp._fast import hints
from jaxpomdp._fast.sampling import Lanes
from jaxpomdp.learners import Default, Gradient
from jaxpomdp.numerics import keys, xla
from jaxpomdp.tracing.traced import Traced
from tests.helpers import assert_mean, assert_same_result, compilations
from tests.sweeps.test_sweep import Corridor, Fixed


@dataclasses.dataclass(frozen=True)
class Coins:
    """Action a pays prizes[a] with a set chance. Its state holds a key of its own."""

    chance: float = 0.5
    prizes: Any = (1.0, 2.0)
    num_messages = 1
    num_actions = 2

    def init(self, key):
        return {"key": key}

    def observe(self, state):
        return 0

    def step(self, key, state, action):
        kept, used = jax.random.split(state["key"])
        return {"key": kept}, Transition(
            0, action, jnp.asarray(self.prizes)[action] * jax.random.bernoulli(used, self.chance), 0
        )


@dataclasses.dataclass(frozen=True)
class Acting:
    """An environment whose reward is any function of its key."""

    reward: Any
    num_messages = num_actions = 1

    def init(self, key):
        return jnp.zeros(3)

    def observe(self, state):
        return 0

    def step(self, key, state, action):
        return state, Transition(0, action, jnp.float32(self.reward(key)), 0)


@pytest.mark.long
def test_our_keys_give_the_numbers_of_jaxs():
    def draws(key):
        first, second = jax.random.split(jax.random.fold_in(key, 7))
        return (
            jax.random.normal(first, (2, 3)),
            jax.random.randint(second, (), 0, 99),
            jax.random.bits(key, (5,), jnp.uint8),
        )

    words = (jnp.uint32(12345), jnp.uint32(2**32 - 1))
    jax.tree.map(
        np.testing.assert_array_equal, *(jax.jit(draws)(keys.key_of(words, fast=fast)) for fast in (True, False))
    )


def everything_fusable(key):
    x = jax.random.normal(jax.random.fold_in(jax.random.split(key)[0], 1), (40,))
    key = jax.random.wrap_key_data(jax.random.key_data(key), dtype=key.dtype)
    n, y = jax.random.randint(key, (40,), 1, 9), jnp.abs(x) + 1
    smooth = [
        jnp.sin,
        jnp.cos,
        jnp.tanh,
        jnp.exp,
        jnp.expm1,
        jnp.log,
        jnp.log1p,
        jnp.sqrt,
        jax.lax.rsqrt,
        jax.lax.logistic,
    ]
    plain = [
        jax.lax.erf,
        jnp.square,
        jnp.floor,
        jnp.ceil,
        jnp.round,
        jnp.sign,
        jnp.copy,
        jax.nn.relu,
        jax.lax.stop_gradient,
    ]
    parts = [function(y) for function in smooth + plain] + [jnp.arctan2(x, y), y**x, -(y**3) / y, jnp.nextafter(x, y)]
    parts += [jax.lax.clamp(0.0, x, 1.0), jnp.pad(x[:38], 1)[::-1], x[n], (n << 2 >> 1 ^ n % 3 | ~n & 1) * 1.0]
    parts += [
        jnp.concatenate(jnp.split(x, 2)),
        x.reshape(5, 8).T.ravel(),
        jnp.minimum(x, jnp.arange(40.0)) * jnp.isfinite(x),
    ]
    flags = (x > 0).any() * 1.0 + (x >= 0).all() + (x[0] <= 0) + (n[0] == n[1]) + (n[0] != 2)
    chosen = jax.lax.cond(x[0] < 0, lambda: x.argmax(), lambda: x.argmin()) + x[n[0]] + x.max() + x.min()
    return sum(jnp.unstack(jnp.stack(parts).sum(axis=1))) + flags + chosen


@pytest.mark.long
def test_every_primitive_that_is_called_fusable_runs_in_one_kernel():
    environment = jaxpomdp.environment(Acting(everything_fusable))
    assert hints.environment_takes_hints(environment)
    assert hints.FUSABLE - environment.code.step.primitives <= {"stack", "unstack", "copy"}
    words = (jnp.arange(128, dtype=jnp.uint32),) * 2

    def rewards(target):
        with xla.tracing_for(target):
            lanes = Lanes(environment, {})
            return lanes.sample(lambda _, message: message, lanes.init(words), words, words, 5)[1].reward

    fused, plain = (
        jax.jit(rewards, static_argnums=0, compiler_options=xla.cpu_options("tiles"))(own) for own in ("tiles", "plain")
    )
    np.testing.assert_allclose(fused, plain, rtol=1e-4)


@pytest.mark.long
def test_code_that_cannot_take_the_fast_path_runs_all_the_same():
    def awkward(key):
        return jnp.sort(jnp.zeros(3).at[jax.random.randint(key, (), 0, 3)].set(1.0))[-1] * jax.random.poisson(key, 3.0)

    assert not hints.environment_takes_hints(jaxpomdp.environment(Acting(awkward)))
    assert_mean(jaxpomdp.sweep(Acting(awkward), "online", 32, 1000).earned[:, -1], 3, resolution=0.1)


@pytest.mark.long
def test_an_environments_lists_are_axes_and_a_second_sweep_compiles_nothing():
    with pytest.raises(ValueError, match="both have a setting 'chance'"):
        jaxpomdp.sweep(Coins([0.2, 0.9]), Fixed())
    result = jaxpomdp.sweep(
        Coins([0.2, 0.9], np.array([1.0, 3.0])), Table(np.array([0.25, 0.75]), scale=[1, 2]), 16, 2000
    )
    assert list(result.axes) == ["chance", "scale", "seed"] and result.objective == "average"
    assert_mean(np.moveaxis(result.earned[..., -1], -1, 0), np.outer([0.2, 0.9], [2.5, 2.5]), resolution=0.05)
    with compilations() as compiled:
        again = jaxpomdp.sweep(
            Coins([0.2, 0.9], np.array([1.0, 3.0])), Table(np.array([0.25, 0.75]), scale=[1, 2]), 16, 2000
        )
    assert compiled == []
    assert_same_result(again, result)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Table:
    """It acts by a row of data, starts from a random number, and counts what its blocks hold."""

    row: Any
    scale: float = 1.0
    bonus: Any = dataclasses.field(default=lambda steps: steps, metadata={"static": True})
    block_size = 50

    def init(self, num_messages, num_actions, key):
        return {"luck": jax.random.uniform(key), "key": key, "steps": 0.0}

    def act(self, key, state, message):
        return jax.random.categorical(key, jnp.log(self.row))

    def update(self, state, transition):
        return state | {"steps": state["steps"] + self.scale * self.bonus(len(transition.reward))}

    def policy(self, state):
        return jnp.asarray(self.row)[None]


@pytest.mark.long
def test_a_run_is_known_by_what_the_users_code_traces_to(tmp_path):
    def run(steps, prizes=(1.0, 2.0), row=(0.5, 0.5), bonus=lambda steps: steps):
        learner = Table(np.array(row), bonus=bonus)
        return jaxpomdp.sweep(Coins(prizes=prizes), learner, 3, steps, out=tmp_path, record=["state"])

    run(100)
    state = run(200, bonus=lambda count: count).state
    assert state["steps"].tolist() == [200] * 3 and len(set(state["luck"].tolist())) == 3
    for change, words in [
        ({"prizes": (1.0, 2.0001)}, "environment's"),
        ({"row": (0.4, 0.6)}, "learner's"),
        ({"bonus": lambda n: 2 * n}, "learner's"),
    ]:
        with pytest.raises(ValueError, match=f"{words} code or constants differ"):
            run(200, **change)


def test_optimisers_and_schedules_are_told_apart_by_their_traces():
    def digest(optimiser):
        return Traced(lambda slope: optimiser.update(slope, optimiser.init(slope)), np.ones(2, np.float32)).digest

    rates = [1e-3, 1e-3, 2e-3, optax.linear_schedule(1e-3, 0, 10), optax.linear_schedule(1e-3, 0, 11)]
    first, same, *others = (digest(optax.adam(rate)) for rate in rates)
    assert first == same and len({first, *others}) == 4


@pytest.mark.long
@pytest.mark.parametrize("action", [2, -1, np.nan, 0.5])
def test_an_action_out_of_range_fails_its_learner(action):
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass(frozen=True)
    class Wild(Fixed):
        def act(self, key, state, message):
            return jnp.where(state.sum() == 5, action, 0)

    with pytest.warns(SweepWarning, match="index out of range"):
        assert jaxpomdp.sweep("corridor", Wild(), 2, 10, test_steps=0).failed.all()


@pytest.mark.long
def test_the_single_steps_of_a_users_loop_check_their_indices():
    environment, learner, key = (
        jaxpomdp.environment(jaxpomdp.load("tiger")),
        jaxpomdp.learners.Online(),
        jax.random.key(0),
    )
    action = learner.act(key, learner.init(2, 3), 2)
    assert action < 0 and np.isnan(environment.step(key, environment.init(key), action)[1].reward)


def test_episodes_are_found_from_the_trace():
    class Steady(Coins):
        def step(self, key, state, action):
            state, step = super().step(key, state, action)
            return state, step._replace(done=jnp.zeros((), bool))

    assert [jaxpomdp.environment(own).has_episodes for own in (Coins(), Steady(), Corridor())] == [False, False, True]
    with pytest.raises(ValueError, match="never sets `done`"):
        jaxpomdp.sweep(Coins(), objective="episode")


@pytest.mark.parametrize(
    "wrap",
    [
        lambda own: jaxpomdp.with_memory(own, 3),
        jaxpomdp.with_previous_action,
        lambda own: jaxpomdp.with_history(own, 3),
    ],
)
def test_wrappers_of_environments_remember_within_an_episode(wrap):
    plain = jaxpomdp.environment(jaxpomdp.load("tmaze:1"), "episode")
    wrapped, keys = wrap(plain), jax.random.split(jax.random.key(0), 300)
    actions = np.random.default_rng(0).integers(wrapped.num_actions, size=300)
    writes, size = wrapped.num_actions // 4, wrapped.num_messages // 5

    def run(environment, actions):
        return jax.lax.scan(
            lambda state, own: environment.step(own[0], state, own[1]), environment.init(keys[0]), (keys, actions)
        )[1]

    steps, inner, held, earlier = run(wrapped, actions), jax.device_get(run(plain, actions // writes)), [0], []
    for message, action, done in zip(inner.message, actions, inner.done, strict=True):
        earlier = [] if done else [*earlier, message + 1][-2:]
        held.append(
            0 if done else action % size if size < 36 else sum(own * 6**k for k, own in enumerate(earlier[::-1]))
        )
    assert inner.done.sum() > 5
    np.testing.assert_array_equal(steps.message, inner.message * size + held[:-1])
    np.testing.assert_array_equal(steps.next_message, inner.next_message * size + held[1:])


@pytest.mark.long
@pytest.mark.parametrize("options", [{"discount": 0.8}, {"restart": 6}])
def test_rollouts_of_an_environment_measure_the_models_exact_value(options):
    result = jaxpomdp.sweep(Corridor(), Fixed(0.6), 64, 10, test_steps=20_000, **options)
    moves = np.eye(4)[[[0, 2, 1, 3], [1, 0, 3, 3]]]
    model = jaxpomdp.Model.from_arrays(moves, np.ones((4, 1)), [[0, 0, 0, 0], [0, 0, 1, 0]], [1, 0, 0, 0])
    wanted = jaxpomdp.sweep(model, Fixed(0.6), 1, 10, test_steps=0, **options)
    for name, resolution in ("value", 0.005), ("length", 0.2), ("terminated", 0.005):
        assert_mean(getattr(result, name), getattr(wanted, name)[0], resolution=resolution)
    np.testing.assert_allclose(result.value.std(), np.sqrt((result.standard_error**2).mean()), rtol=4 / np.sqrt(128))


def test_bins_number_the_cells_of_a_grid():
    bins = jaxpomdp.Bins({0: [-1, 1], 2: [0]})
    points = np.array([[-2, 9, -1], [-2, 9, 0], [0, 9, -1], [1, np.nan, 5], [np.nan, 0, 0]])
    for found in [bins(point) for point in points], jax.vmap(bins)(points):
        assert bins.num_messages == 6 and list(found[:4]) == [0, 1, 2, 5] and found[4] < 0
    with pytest.raises(ValueError, match="rising"):
        jaxpomdp.Bins({0: [1, 1]})


@pytest.mark.long
def test_init_and_advance_compose_with_jit_scan_and_sharding():
    maze = jaxpomdp.load("4x3")
    environment, mesh = jaxpomdp.environment(maze), Mesh(np.array(jax.devices()), ("learners",))

    @jax.jit
    def curve(step_size):
        learner = Default(step_size=step_size)

        def stretch(run, _):
            run = jaxpomdp.advance(environment, learner, run, 2)
            return run, jaxpomdp.policies(environment, learner, run)

        run = jaxpomdp.init(environment, learner, 3, 64)
        split = jax.tree.map(
            lambda leaf: NamedSharding(mesh, PartitionSpec(*[None] * (leaf.ndim - 1), "learners")), run
        )
        return jax.lax.scan(stretch, jax.lax.with_sharding_constraint(run, split), length=2)[1]

    wanted = jaxpomdp.sweep(
        maze, Default(step_size=0.01), 64, 4000, seed=3, test_steps=0, record=["policy"], record_at=[2000]
    ).recorded["policy"]
    assert (np.abs(np.swapaxes(curve(0.01), 0, 1) - wanted).max(axis=(1, 2, 3)) < 1e-4).mean() > 0.9
    run = jaxpomdp.advance(Corridor(), Fixed(0.3), jaxpomdp.init(Corridor(), Fixed(0.3), jax.random.key(0), 2), 7)
    assert run.learner.tolist() == [[7, 7]] and pickle.loads(pickle.dumps(run)).step[0].tolist() == [7, 7]


@pytest.mark.long
def test_with_one_hot_features_the_gradient_is_the_tabular_one():
    """Under plain gradient descent, one update moves the logits along the paper's gradient."""
    rng = np.random.default_rng(0)
    learner = Gradient(features=np.eye(3), horizon=5, discount=1, entropy=0, optimiser=optax.sgd(1.0))
    seen = rng.integers(3, size=81)
    block = Transition(seen[:-1], rng.integers(2, size=80), rng.normal(size=80), seen[1:])
    returns = estimators.step_advantages(block, 0.8, mean_reward=block.reward.mean())
    estimate, logits = (
        estimators.accumulate_block(estimators.init(3, 2), block, 0.8),
        jnp.array(rng.normal(size=(3, 2))),
    )
    state = learner.init(3, 2, jax.random.key(0))._replace(weights=[logits, jnp.zeros(3)])
    sums = (
        estimate.centred_returns - returns.mean() * estimate.visits
    ) / returns.std()  # The advantages are normalised.
    wanted = (sums - learner.policy(state) * sums.sum(axis=1, keepdims=True)) / 80
    np.testing.assert_allclose(jax.jit(learner.update)(state, block).weights[0] - logits, wanted, atol=1e-5)


@pytest.mark.long
def test_any_differentiable_policy_is_learned():
    def logits(parameters, features):
        return jnp.tanh(features @ parameters[0]) @ parameters[1]

    def parameters(key):
        return [
            0.3 * jax.random.normal(own, shape)
            for own, shape in zip(jax.random.split(key), [(6, 8), (8, 4)], strict=True)
        ]

    learner = Gradient(features=np.eye(6), logits=logits, parameters=parameters, optimiser=optax.adam(0.01))
    result = jaxpomdp.sweep("4x3", learner, 8, 100_000, test_steps=0)
    assert np.median(result.value) > exact.best_deterministic_policy(jaxpomdp.load("4x3")).value


def test_init_takes_a_numpy_seed_and_checks_the_settings():
    environment, learner = jaxpomdp.environment(jaxpomdp.load("tiger")), jaxpomdp.learners.Online()
    np.testing.assert_array_equal(*(jaxpomdp.init(environment, learner, seed, 2).key for seed in (np.int64(7), 7)))
    with pytest.raises(ValueError, match="step_size must be"):
        jaxpomdp.init(environment, jaxpomdp.learners.Default(step_size=-1), 0, 2)


@pytest.mark.long
def test_the_default_takes_copies_in_a_users_loop():
    learner = jaxpomdp.learners.Default(outline=jaxpomdp.protocols.Outline(copies=4))
    actions = jax.random.randint(jax.random.key(0), (2500, 8), 0, 2)
    pays = actions == jnp.arange(8) % 2  # Lane c * 2 + l is a copy of learner l, for which action l pays.
    state = jax.jit(learner.update)(
        learner.init(1, 2, (2,)), jaxpomdp.Transition(0 * actions, actions, pays, 0 * actions)
    )
    assert learner.parts.ascent.policy(state.waiting)[0].argmax(axis=0).tolist() == [0, 1]


def test_a_users_jit_tells_classes_with_the_same_fields_apart():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass(frozen=True)
    class Twin(Fixed):
        pass

    first, second = (jaxpomdp.init(Corridor(), kind(0.3), 0, 2) for kind in (Fixed, Twin))
    assert jax.tree.structure(first) != jax.tree.structure(second)  # So `jit` keeps a program for each.
    with pytest.raises(ValueError, match="another class of learner"):
        jaxpomdp.policies(Corridor(), Twin(0.3), first)
