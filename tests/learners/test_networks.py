"""Networks as learners, held to closed forms and to loops of our own."""

from concurrent.futures import ThreadPoolExecutor

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxpomdp
from jaxpomdp import Model, Transition, exact
from jaxpomdp.learners import PPO, Gradient
from jaxpomdp.learners.gradient import dealt
from jaxpomdp.networks import GRU, MLP, Network
from tests.helpers import assert_mean, assert_same_result

pytestmark = pytest.mark.long
SMALL = MLP((8,))


class Doors:
    """Each step is an episode. A hint near 10⁴ tells which of two doors pays 1. A third pays 5, if it is open."""

    num_actions = 3

    def init(self, key):
        return jax.random.normal(key, (2,))

    def observe(self, state):
        return {"hint": 1e4 + 100 * state[:1], "is open": 1.0 * (state[1:] > 0)}

    def mask(self, state):
        return jnp.array([True, True, state[1] > 0])

    def step(self, key, state, action):
        reward = jnp.where(action == 2, jnp.where(state[1] > 0, 5.0, jnp.nan), 1.0 * (action == (state[0] > 0)))
        after = self.init(key)
        return after, Transition(self.observe(state), action, reward, self.observe(after), True)


def test_a_network_finds_the_corridors_stochastic_optimum_and_is_scored_exactly():
    result = jaxpomdp.sweep("corridor", Gradient(network=SMALL, entropy=[0, 1]), 4, 300_000, record_at=[])
    np.testing.assert_allclose(result.value, exact.value(jaxpomdp.load("corridor"), result.policy))
    one = result.sel(entropy=0, seed=1)
    assert exact.value(jaxpomdp.load("corridor"), one.learned_policy()) == pytest.approx(one.value)
    with pytest.raises(ValueError, match="other messages"):
        exact.value(jaxpomdp.load("tiger"), one.learned_policy())
    greedy, diffuse = np.median(result.policy[..., 0, 1], axis=-1)
    assert greedy == pytest.approx(2 - 2**0.5, abs=0.04) and 0.48 < diffuse < greedy


def test_ppo_reads_raw_numbers_keeps_to_masks_and_resumes_with_the_same_bits(tmp_path):
    def trained(steps, **options):
        return jaxpomdp.sweep(Doors(), PPO(network=SMALL, step_size=0.01), 2, steps, record_at=[20_480], **options)

    trained(20_480, out=tmp_path)
    result = trained(61_440, out=tmp_path)
    with ThreadPoolExecutor(1) as executor:
        assert_same_result(result, trained(61_440, executor=executor))
    assert not result.failed.any() and (np.abs(result.value - 3) < 0.1 + 4 * result.standard_error).all()

    jaxpomdp.load_result(tmp_path).learned_policy().save(tmp_path / "policy.json")
    policy, rng, states = jaxpomdp.load_policy(tmp_path / "policy.json"), np.random.default_rng(0), [[2, -1], [-2, -1]]
    seen = [(Doors().observe(state), Doors().mask(state)) for state in np.float32(states)]
    assert [policy.act(rng, observation, mask=mask)[0] for observation, mask in seen] == [1, 0]
    with pytest.raises(ValueError, match="NaN"):
        policy.act(rng, Doors().observe(np.float32([np.nan, 1])), mask=seen[0][1])


@pytest.mark.filterwarnings("error::jaxpomdp.SweepWarning")
def test_a_recurrent_network_remembers_a_sign_and_forgets_it_with_the_episode():
    """A sign is shown, then hidden, and naming it pays 1. Without memory the return is 0.5."""
    moves = np.eye(5)[[[2, 3, 4, 4, 4]] * 2]
    model = Model.from_arrays(moves, np.eye(3)[[0, 1, 2, 2, 2]], np.eye(5)[[2, 3]], [0.5, 0.5, 0, 0, 0])
    result = jaxpomdp.sweep(model, PPO(network=GRU(8), step_size=0.01), 2, 30_000, record_at=[])
    assert result.value.min() > 0.95 and result.reference.upper_bound == pytest.approx(1)
    policy, rng, rewards = result.learned_policy(), np.random.default_rng(0), []
    for sign in rng.integers(2, size=100):
        _, carry = policy.act(rng, sign)
        rewards.append(policy.act(rng, 2, carry)[0] == sign)
    assert np.mean(rewards) > 0.9


def of_equinox():
    def apply(module, observation):
        outputs = module(observation)
        return outputs[1:], outputs[0]

    return Network(lambda key, seen, actions: eqx.nn.MLP(seen.size, actions + 1, 8, 1, key=key), apply)


def of_flax():
    nn = pytest.importorskip("flax.linen")

    class Heads(nn.Module):
        @nn.compact
        def __call__(self, observation):
            return nn.Dense(3)(observation), nn.Dense(1)(observation)

    return Network(lambda key, seen, _: Heads().init(key, seen), Heads().apply)


@pytest.mark.parametrize("make", [of_flax, pytest.param(of_equinox, marks=pytest.mark.slow)])
def test_a_users_module_learns_and_is_stored_as_arrays(make, tmp_path):
    network = make()
    result = jaxpomdp.sweep("tiger", Gradient(network=network, step_size=0.05), 2, 50_000, record_at=[], test_steps=0)
    assert (result.policy[..., 0] > 0.95).all()  # Without memory it is best always to listen.
    result.learned_policy().save(tmp_path / "policy.json")
    policy = jaxpomdp.load_policy(tmp_path / "policy.json", network=network)
    np.testing.assert_allclose(policy.actor.chances(0), result.policy[result.learner_at(0.5)][0], atol=1e-5)
    with pytest.raises(ValueError, match="network="):
        jaxpomdp.load_policy(tmp_path / "policy.json")


@settings(max_examples=4)
@given(st.integers(6, 60), st.integers(2, 6))
def test_a_pass_takes_no_sample_twice_and_favours_none(count, minibatches):
    passes, rows = 3000, count // minibatches
    drawn = np.reshape(
        jax.jit(dealt, static_argnums=(1, 2, 3))(jax.random.key(0), count, passes, minibatches), (passes, -1)
    )
    is_drawn = drawn[..., None] == np.arange(count)
    assert drawn.shape[1] == rows * minibatches and is_drawn.any(axis=2).all() and is_drawn.sum(axis=1).max() == 1
    assert_mean(is_drawn[:, :rows].any(axis=1), rows / count, resolution=0.06)  # The first minibatch.


def test_a_saved_network_keeps_to_the_actions_that_its_model_offers(tmp_path):
    model = Model.from_arrays(np.full((3, 2, 2), 0.5), None, np.eye(3, 2), offered=[[1, 0, 0], [0, 1, 1]])
    result = jaxpomdp.sweep(model, PPO(network=SMALL), 1, 0, test_steps=0, effort=0.1, out=tmp_path / "run")
    jaxpomdp.load_result(tmp_path / "run").learned_policy().save(tmp_path / "policy.json")
    for policy in result.learned_policy(), jaxpomdp.load_policy(tmp_path / "policy.json"):
        rng = np.random.default_rng(0)
        assert [{policy.act(rng, message)[0] for _ in range(40)} for message in model.messages] == [{0}, {1, 2}]
