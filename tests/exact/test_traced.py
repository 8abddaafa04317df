"""Exact values under jit, vmap and grad."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpomdp
from jaxpomdp import Model, Policy, exact
from tests.exact.test_objectives import ending_arrays
from tests.helpers import random_arrays, random_policy

FUNCTIONS = {
    "average": exact.average_reward,
    "discounted": lambda model, policy: exact.discounted_value(model, policy, 0.9),
    "episode": exact.return_per_episode,
}


@pytest.mark.long
@pytest.mark.parametrize(
    ("objective", "limit"), [("average", None), ("discounted", None), ("episode", None), ("episode", 5)]
)
def test_values_and_gradients_equal_the_concrete_ones(objective, limit):
    model = Model.from_arrays(*(random_arrays if objective == "average" else ending_arrays)(0), time_limit=limit)
    policies, function = random_policy(0, model, 4), FUNCTIONS[objective]
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(lambda policy: function(model, policy))))(policies)
    np.testing.assert_allclose(values, function(model, policies), rtol=1e-4, atol=1e-6)
    discount = 0.9 if objective == "discounted" else None
    np.testing.assert_allclose(slopes, exact.gradient(model, policies, discount, objective=objective), atol=2e-5)


def test_the_gradient_through_a_softmax_is_theorem_1():
    model = jaxpomdp.load("4x3")
    logits = np.random.default_rng(0).normal(size=(6, 4))
    found = jax.jit(jax.grad(lambda logits: exact.average_reward(model, jax.nn.softmax(logits))))(logits)
    policy = np.asarray(jax.nn.softmax(logits))
    values = exact.values(model, policy)
    np.testing.assert_allclose(found, values.message_probability[:, None] * policy * values.advantage, atol=1e-6)


@pytest.mark.long
@pytest.mark.parametrize("objective", FUNCTIONS)
def test_gradients_in_the_models_arrays_equal_finite_differences(objective):
    arrays = Model.from_arrays(*(random_arrays if objective == "average" else ending_arrays)(1)).to_arrays()
    policy, rng = np.full((3, 3), [0.5, 0.3, 0.2]), np.random.default_rng(0)

    def value(arrays):
        return FUNCTIONS[objective](Model.from_arrays(**arrays), policy)

    found, slopes = jax.jit(jax.value_and_grad(value))(arrays)
    assert found == pytest.approx(value(arrays), rel=1e-4)
    for name, array in arrays.items():
        change = array * rng.normal(size=array.shape)
        high, low = (value(arrays | {name: array + step * change}) for step in (1e-6, -1e-6))
        assert (slopes[name] * change).sum() == pytest.approx((high - low) / 2e-6, abs=2e-5), name


@pytest.mark.long
@pytest.mark.parametrize("sparsity", [0, 1])
def test_v_and_q_equal_the_concrete_ones_also_with_periods_and_several_classes(sparsity):
    model = Model.from_arrays(*random_arrays(3, states=6, sparsity=sparsity)[:3])
    policy = np.eye(3)[[0, 2, 1]] if sparsity else random_policy(0, model)
    found = jax.jit(lambda table, arrays: [exact.values(own, table) for own in (model, Model.from_arrays(**arrays))])
    for values in found(policy, model.to_arrays()):
        for ours, wanted in zip(values, exact.values(model, policy), strict=True):
            np.testing.assert_allclose(ours, wanted, atol=2e-5)


def test_slow_chains_and_endless_episodes_stay_right_in_float32():
    cliff = jaxpomdp.load("cliff")
    policies = np.array(
        [np.full((38, 4), 0.25), np.tile([0.7, 0.1, 0.1, 0.1], (38, 1)), np.eye(4)[[0] * 38], np.full((38, 4), 0.5)]
    )
    found = jax.jit(lambda policies: exact.return_per_episode(cliff, policies))(policies)
    np.testing.assert_allclose(found, [*exact.return_per_episode(cliff, policies[:3]), np.nan], rtol=1e-3)
    assert found[2] == -np.inf


def test_a_policy_is_built_under_vmap_and_passed_to_jit():
    tiger = jaxpomdp.load("tiger")
    tables = random_policy(0, tiger, 5)
    policies = jax.vmap(lambda table: Policy(table[:, ::-1], tiger.messages, tiger.actions[::-1]))(tables)
    np.testing.assert_allclose(
        jax.jit(lambda policy: exact.average_reward(tiger, policy))(policies),
        exact.average_reward(tiger, tables),
        rtol=1e-5,
    )
    one, key = jax.tree.map(lambda table: table[0], policies), jax.random.key(0)
    draws = jax.jit(lambda policy, messages: policy(key, messages))(one, jnp.array([0, 1, 2, -1]))
    assert (draws[:2] >= 0).all() and (draws[2:] < -3).all()
    np.testing.assert_array_equal(one.probabilities(np.array([True, True])), one.table[np.array([1, 1])])


def test_a_wrong_argument_gets_a_sentence():
    tiger = jaxpomdp.load("tiger")
    environment, policy = jaxpomdp.environment(tiger), exact.uniform_policy(tiger)
    for function in (
        exact.average_reward,
        exact.return_per_episode,
        exact.values,
        exact.gradient,
        exact.stationary_distribution,
    ):
        with pytest.raises(TypeError, match="needs a Model"):
            function(environment, policy)
    for function in exact.solve, exact.best_policy, exact.uniform_policy, exact.obstacle, jaxpomdp.with_restarts:
        with pytest.raises(TypeError, match="needs a Model"):
            function(environment)
    with pytest.raises(TypeError, match="take a traced policy"):
        jax.jit(lambda table: exact.gradient(tiger, table))(policy)
    with pytest.raises(TypeError, match="jaxpomdp.environment"):
        jaxpomdp.init(tiger, jaxpomdp.learners.Default(), 0, 4)
