import chex
import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import jaxpomdp
from jaxpomdp import Model, simplex
from jaxpomdp.envs import alias, tabular
from jaxpomdp.numerics import streams, xla
from tests.helpers import first_messages, random_arrays


def test_our_threefry_is_jaxs():
    key, counter = np.random.default_rng(0).integers(0, 2**32, (2, 2), dtype=np.uint32)
    wanted = jax.extend.random.threefry_2x32(key, counter)
    np.testing.assert_array_equal(streams.threefry(tuple(jnp.asarray(key)), tuple(jnp.asarray(counter))), wanted)


@pytest.mark.parametrize("hinted", [False, True])
def test_noise_keeps_every_bit_of_the_hash_also_where_it_looks_like_nan(hinted):
    bits = np.random.default_rng(0).integers(0, 2**32, (2, 2, 10_000), dtype=np.uint32)
    key, step = jax.device_put(tuple(map(tuple, bits)), jax.devices("cpu")[0])

    def words(key, step):
        with xla.tracing_for("tiles" if hinted else "plain"):
            noise = xla.one_kernel(lambda: streams.noise(key, step))
        return noise.act[0], noise.move[0]

    wanted = np.array(streams.threefry(key, step))
    assert np.isnan(wanted.view(np.float32)).any()
    np.testing.assert_array_equal(jax.jit(words, compiler_options=xla.cpu_options("tiles"))(key, step), wanted)


def test_the_step_counter_carries_into_its_high_word():
    low, high = streams.later((jnp.uint32(2**32 - 2), jnp.uint32(5)), jnp.arange(4))
    assert [int(h) * 2**32 + int(w) for w, h in zip(low, high, strict=True)] == [6 * 2**32 - 2 + i for i in range(4)]


@given(
    st.lists(st.lists(st.sampled_from([1e-9, 0.01, 0.25, 0.5, 1, 3]), min_size=1, max_size=9), min_size=1, max_size=6)
)
def test_alias_tables_hold_their_distributions_to_32_bits(rows):
    chances = np.concatenate([np.array(row) / sum(row) for row in rows])
    table = alias.build(chances, np.array([len(row) for row in rows]), group=2)
    found = np.zeros(len(chances))
    for handle in table.handles.tolist():
        first, width = handle >> alias.WIDTH_BITS, 1 << handle % 2**alias.WIDTH_BITS
        for column, cell in enumerate(table.cells[first : first + width].tolist()):
            found[table.entry[first + column]] += (cell // width) / 2**32
            found[table.entry[first + cell % width]] += 1 / width - (cell // width) / 2**32
    np.testing.assert_allclose(found, chances, atol=5 / 2**32, rtol=0)


def assert_frequencies(counts, chances):
    assert not counts[chances == 0].any()
    assert stats.chisquare(counts[chances > 0], counts.sum() * chances[chances > 0]).pvalue > 1e-4


@pytest.mark.long
@pytest.mark.parametrize("two_tables", [False, True])
def test_sampled_frequencies_and_rewards_match_the_model(two_tables, monkeypatch):
    monkeypatch.setattr(tabular, "MAX_JOINT", 0 if two_tables else 10**6)
    T, O, R, start = random_arrays(0, messages=5, sparsity=0.2)  # noqa: E741
    environment, count = jaxpomdp.environment(Model.from_arrays(T, O, R, start)), 300_000
    assert (environment.second is not None) == two_tables
    keys = jax.random.split(jax.random.key(0), 3)
    before, action = (
        jax.vmap(environment.init)(jax.random.split(keys[0], count)),
        jax.random.randint(keys[1], (count,), 0, 3),
    )
    after, step = jax.jit(jax.vmap(environment.step))(jax.random.split(keys[2], count), before, action)
    cell = tuple(
        map(np.asarray, (action, environment.hidden_state(before), environment.hidden_state(after), step.next_message))
    )

    counts, firsts = np.zeros(R.shape), np.zeros(O.shape[1:])
    np.add.at(counts, cell, 1)
    np.add.at(firsts, (cell[1], np.asarray(step.message)), 1)
    assert_frequencies(counts, np.einsum("s,ast,atm->astm", start, T, O) / 3)
    assert_frequencies(firsts, start[:, None] * first_messages(O, start))
    np.testing.assert_array_equal(step.action, action)
    np.testing.assert_array_equal(step.reward, R[cell].astype(np.float32))


def test_termination_and_truncation_are_told_apart():
    environment = jaxpomdp.environment(jaxpomdp.with_restarts(jaxpomdp.load("tmaze:1"), 5), "average")
    north, east = 0, 2
    state, flags = environment.init(jax.random.key(0)), []
    for action in [east, east, north, north] + [north] * 5:
        state, step = environment.step(jax.random.key(1), state, action)
        flags.append((bool(step.done), bool(step.truncated)))
    assert flags == [(False, False)] * 3 + [(True, False)] + [(False, False)] * 4 + [(True, True)]


@pytest.mark.long
@pytest.mark.parametrize("actions", [1, 2, 5, 13])
def test_actions_are_drawn_with_the_policys_probabilities(actions):
    policy = np.random.default_rng(0).dirichlet(np.ones(actions), 2) * (np.arange(actions) % 3 != 1)
    policy = (policy / policy.sum(axis=1, keepdims=True)).astype(np.float32)
    bits = jax.random.bits(jax.random.key(0), (100_000,), jnp.uint32).at[:2].set(jnp.array([0, 2**32 - 1], jnp.uint32))
    message = jnp.ones(len(bits), jnp.int32)
    searched = jax.vmap(simplex.sampler(jnp.asarray(policy)))(bits, message)
    np.testing.assert_array_equal(searched, jax.vmap(simplex.draw, (None, 0))(jnp.asarray(policy[1]), bits))
    assert (policy[1, searched] > 0).all()
    if actions > 2:
        assert_frequencies(np.bincount(searched, minlength=actions), policy[1] / policy[1].sum(dtype=float))


@pytest.mark.long
class TestProjection(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_it_equals_optaxs(self):
        rng = np.random.default_rng(0)
        for size in 1, 2, 5, 8, 9, 30:
            points = np.concatenate([rng.normal(size=(50, size)) * 10.0**power for power in (-2, 0, 1)])
            points = jnp.asarray(np.concatenate([points, points.round()]))  # With ties.
            for floor in 0.0, 0.3 / size:
                mass = 1 - size * floor
                wanted = floor + jax.vmap(optax.projections.projection_simplex, (0, None))(points - floor, mass)
                np.testing.assert_allclose(self.variant(simplex.project)(points, floor), wanted, atol=1e-5)


@pytest.mark.parametrize("size", [3, 12])
@given(seed=st.integers(0, 10**6), offset=st.sampled_from([0, 1e8]), floor=st.sampled_from([0, 0.05, 1.0]))
def test_projection_gives_a_distribution_above_the_floor_on_any_axis(size, seed, offset, floor):
    points = jnp.asarray(np.random.default_rng(seed).normal(size=(2, size, 4)) + offset)
    projected = np.asarray(simplex.project(points, float(floor), axis=1))
    np.testing.assert_allclose(projected.sum(axis=1), 1, atol=1e-5)
    assert projected.min() >= min(floor, 1 / size) - 1e-7


@pytest.mark.parametrize("size", [4, 12])
def test_weighted_projection_meets_its_optimality_conditions(size):
    rng = np.random.default_rng(0)
    points, weights = rng.normal(size=(200, size)) * 0.3, rng.uniform(1e-3, 1, (200, size))
    projected = np.asarray(simplex.project(jnp.asarray(points), 0.01, weights=jnp.asarray(weights)), float)
    np.testing.assert_allclose(projected.sum(axis=1), 1, atol=1e-5)
    # Every entry gives up the same multiple of its weight, unless that would take it below the floor.
    heaviest = np.where(projected > 0.011, weights, 0).argmax(axis=1)[:, None]
    level = np.take_along_axis((points - projected) / weights, heaviest, axis=1)
    np.testing.assert_allclose(projected, np.maximum(points - level * weights, 0.01), atol=1e-4)
