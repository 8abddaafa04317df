import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxpomdp
from jaxpomdp import Model, Transition, exact
from jaxpomdp.learners import LEARNERS, Batch, Default, Olpomdp, Online, QLearning, Sarsa
from tests.helpers import dense, public

MESSAGES, ACTIONS = 3, 2


def logged(steps, seed=0):
    rng = np.random.default_rng(seed)
    seen, actions = rng.integers(MESSAGES, size=steps + 1), rng.integers(ACTIONS, size=steps)
    rewards = (rng.normal(size=steps) + actions * (seen[:-1] - 1)).astype(np.float32)
    return list(zip(seen[:-1], actions, rewards.astype(float), seen[1:], strict=True))


def replay(learner, rows):
    steps = Transition(*(jnp.array(column) for column in zip(*rows, strict=True)), None, None)
    return jax.lax.scan(
        lambda state, step: (learner.update(state, step), None), learner.init(MESSAGES, ACTIONS), steps
    )[0]


def literal_values(rows):
    """Equations 4 to 8, entry by entry. Yields Q and V after each step; column ACTIONS is the message's own."""
    trace, value, trace_mean, visits = np.zeros((4, MESSAGES, ACTIONS + 1))
    mean = 0.0
    for step, (message, action, reward, _) in enumerate(rows, 1):
        visits[message, [action, ACTIONS]] += 1
        new_mean = mean + (reward - mean) / step
        for m, a in np.ndindex(visits.shape):
            weight = 1 / visits[m, a] if m == message and a in (action, ACTIONS) else 0
            trace[m, a] = (1 - weight) * (1 - max(visits[m, ACTIONS], 1) ** -0.25) * trace[m, a] + weight
            value[m, a] = (1 - weight) * value[m, a] + trace[m, a] * (reward - mean)
            trace_mean[m, a] = (1 - weight) * trace_mean[m, a] + trace[m, a]
            value[m, a] -= trace_mean[m, a] * (new_mean - mean)
        mean = new_mean
        yield value[:, :ACTIONS], value[:, ACTIONS:]


def test_online_is_equation_12():
    rows, policy = logged(200), np.full((MESSAGES, ACTIONS), 0.5)
    for (message, *_), (q, v) in zip(rows, literal_values(rows), strict=True):
        policy[message] = optax.projections.projection_simplex(jnp.array(policy[message] + 0.02 * (q - v)[message]))
    np.testing.assert_allclose(replay(Online(step_size=0.02), rows).policy, policy, atol=1e-4)


def test_batch_mixes_in_the_greedy_policy_after_each_period():
    rows, policy = logged(350), np.full((MESSAGES, ACTIONS), 0.5)
    for begin in 0, 100, 200:
        *_, (q, v) = literal_values(rows[begin : begin + 100])
        policy = 0.8 * policy + 0.2 * np.eye(ACTIONS)[(q - v).argmax(axis=1)]
    state = replay(Batch(step_size=0.2, period=100), rows)
    np.testing.assert_allclose(state.policy, policy, atol=1e-6)
    assert not state.stopped


def test_batch_stops_for_good_once_no_advantage_is_positive():
    one_action = [(message, 0, reward, after) for message, _, reward, after in logged(100)]
    state = replay(Batch(period=100), one_action + logged(300))
    assert state.stopped
    np.testing.assert_array_equal(state.policy, 0.5)


def test_q_learning_equals_a_literal_loop():
    rows, q = logged(300), np.zeros((MESSAGES, ACTIONS))
    for message, action, reward, after in rows:
        q[message, action] += 0.1 * (reward + 0.9 * q[after].max() - q[message, action])
    learner = QLearning(step_size=0.1, discount=0.9, exploration=0.2)
    state = replay(learner, rows)
    np.testing.assert_allclose(state.value, q, atol=1e-5)
    np.testing.assert_allclose(learner.policy(state), 0.1 + 0.8 * np.eye(ACTIONS)[q.argmax(axis=1)], atol=1e-6)


def test_sarsa_equals_a_literal_loop():
    rows, (q, trace) = logged(300), np.zeros((2, MESSAGES, ACTIONS))
    for (message, action, reward, after), (_, next_action, *_) in zip(rows, rows[1:], strict=False):
        trace[message, action] = 1
        q += 0.1 * (reward + 0.9 * q[after, next_action] - q[message, action]) * trace
        trace *= 0.9 * 0.7
    np.testing.assert_allclose(replay(Sarsa(step_size=0.1, discount=0.9, trace_decay=0.7), rows).value, q, atol=1e-5)


def test_olpomdp_equals_a_literal_loop():
    rows, (logits, trace) = logged(200), np.zeros((2, MESSAGES, ACTIONS))
    score = jax.jit(jax.grad(lambda logits, m, a: jax.nn.log_softmax(logits[m])[a]))
    for step, (message, action, reward, _) in enumerate(rows):
        baseline = np.average([row[2] for row in rows[: step + 1]], weights=0.99 ** np.arange(step, -1, -1))
        trace = 0.8 * trace + score(logits, message, action)
        logits = logits + 0.05 * (reward - baseline) * trace
    learner = Olpomdp(step_size=0.05, trace_decay=0.8, baseline_rate=0.01)
    np.testing.assert_allclose(replay(learner, rows).logits, logits, atol=1e-4)


def test_the_default_takes_single_steps_or_blocks_alike():
    rows, learner = logged(2000), Default()
    blocks = Transition(*(jnp.array(column).reshape(-1, 250) for column in zip(*rows, strict=True)), None, None)
    by_blocks = jax.lax.scan(
        lambda state, block: (learner.update(state, block), None), learner.init(MESSAGES, ACTIONS), blocks
    )[0]
    policy = learner.policy(by_blocks)
    np.testing.assert_allclose(learner.policy(replay(learner, rows)), policy, atol=1e-4)
    assert policy[0, 0] > 0.7 and policy[2, 1] > 0.7


@pytest.mark.parametrize("name", LEARNERS)
def test_the_same_functions_work_under_a_users_jit_vmap_and_scan(name):
    model = jaxpomdp.load("tiger")
    environment, learner = (
        jaxpomdp.environment(model),
        Batch(period=200, step_size=0.2) if name == "batch" else LEARNERS[name](),
    )

    def step(carry, key):
        world, state = carry
        act, move = jax.random.split(key)
        world, transition = environment.step(move, world, learner.act(act, state, environment.observe(world)))
        return (world, learner.update(state, transition)), None

    def run(key):
        first, rest = jax.random.split(key)
        start = environment.init(first), learner.init(model.num_messages, model.num_actions)
        return learner.policy(jax.lax.scan(step, start, jax.random.split(rest, 5000))[0][1])

    policies = jax.jit(jax.vmap(run))(jax.random.split(jax.random.key(0), 8))
    assert np.median(exact.average_reward(model, policies)) > -10  # The uniform policy gets -30.3.


@pytest.mark.parametrize(
    "learner",
    [
        Default(),
        QLearning(exploration=0.5, step_size=0.02),
        Sarsa(exploration=0.4, trace_decay=0.5),
        Olpomdp(trace_decay=0.8),
    ],
    ids=lambda learner: type(learner).__name__,
)
def test_learners_find_the_optimum_of_a_fully_observed_model(learner):
    # Moving on costs at first, and pays at the end of the chain; going back pays a little at once.
    moves = 0.9 * np.eye(4)[[[0, 0, 0, 0], [1, 2, 3, 0]]] + 0.1 * np.eye(4)
    model = Model.from_arrays(moves, None, [[0.1, 0.1, 0.1, 0.1], [-0.1, -0.1, -0.1, 3]])
    greedy = np.eye(2)[jaxpomdp.sweep(model, learner, 32, 200_000, test_steps=0).policy.argmax(axis=-1)]
    assert np.median(exact.average_reward(model, greedy)) == pytest.approx(exact.fully_observed_bound(model))


def test_the_default_finds_the_corridors_best_probability():
    result = jaxpomdp.sweep("corridor", seeds=128)
    assert abs(np.median(result.policy[:, 0, 1]) - (2 - 2**0.5)) < 0.02
    assert result.done.mean() > 0.8


@pytest.mark.parametrize("name", ["1d", "4x3", "cheese", "shuttle", "loadunload", "parr95", "tiger", "voicemail"])
def test_the_default_scores_near_the_best_on_small_models(name):
    score = jaxpomdp.sweep(public(name), seeds=128, test_steps=0).score
    assert np.median(score) >= 0.98 and np.quantile(score, 0.1) >= 0.9


def test_the_default_learns_to_use_a_memory():
    result = jaxpomdp.sweep(jaxpomdp.with_memory(jaxpomdp.load("4x3"), 2), seeds=128, test_steps=0)
    assert np.median(result.score) >= 0.95


def test_trials_leave_a_local_maximum():
    result = jaxpomdp.sweep(
        jaxpomdp.random_model(seed=40, branching=1, noise=0.02), Default(trials=[0, 0.33]), 64, test_steps=0
    )
    without, with_trials = np.median(result.score, axis=1)
    assert without < 0.9 < with_trials


@pytest.mark.parametrize(("scale", "offset"), [(1e-4, 0), (1e4, 0), (1, 1000), (1e-4, 1000)])
def test_the_default_ignores_the_scale_and_offset_of_rewards(scale, offset):
    T, O, R, start = dense(jaxpomdp.load("4x3"))  # noqa: E741
    plain, changed = (
        jaxpomdp.sweep(Model.from_arrays(T, O, rewards, start), seeds=128, steps=100_000, test_steps=0)
        for rewards in (R, scale * R + offset)
    )
    difference = (changed.average_reward - offset) / scale - plain.average_reward
    assert abs(difference.mean()) <= 4 * difference.std() / len(difference) ** 0.5 + 1e-7
    assert np.median(changed.score) > 0.97
    np.testing.assert_allclose((changed.earned.mean(0) - offset) / scale, plain.earned.mean(0), atol=2e-3)


def test_the_default_does_not_know_the_length_of_its_run():
    short, long = (jaxpomdp.sweep("4x3", seeds=8, steps=steps, test_steps=0) for steps in (50_000, 200_000))
    np.testing.assert_array_equal(short.curve, long.curve[:, : len(short.steps)])


def test_every_setting_of_every_learner_has_a_range():
    assert all("range" in field.metadata for kind in LEARNERS.values() for field in dataclasses.fields(kind))
