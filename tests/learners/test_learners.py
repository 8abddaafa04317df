"""Each learner's rule against a literal loop. test_learning.py has how well they learn."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxpomdp
from jaxpomdp import Transition, exact
from jaxpomdp.learners import LEARNERS, Batch, Default, Olpomdp, Online, QLearning, Sarsa
from jaxpomdp.objectives import EPISODE
from jaxpomdp.protocols import Outline

MESSAGES, ACTIONS = 3, 2
EPISODIC = Outline(EPISODE)


def logged(steps, seed=0):
    rng = np.random.default_rng(seed)
    seen, actions = rng.integers(MESSAGES, size=steps + 1), rng.integers(ACTIONS, size=steps)
    rewards = (rng.normal(size=steps) + actions * (seen[:-1] - 1)).astype(np.float32)
    return list(zip(seen[:-1], actions, rewards.astype(float), seen[1:], strict=True))


def episodes(steps):
    """As `logged`, with `done`, `truncated` and the message that the step itself led to."""
    rng = np.random.default_rng(1)
    kinds, lasts = rng.choice(3, steps, p=[0.8, 0.1, 0.1]), rng.integers(MESSAGES, size=steps)
    kinds[-1] = 1
    return [
        (*row, kind > 0, kind == 2, last if kind else row[3])
        for row, kind, last in zip(logged(steps), kinds, lasts, strict=True)
    ]


def transitions(rows):
    return Transition(*map(jnp.array, zip(*rows, strict=True)), *[None] * (7 - len(rows[0])))


def replay(learner, rows):
    steps = transitions(rows)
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


@pytest.mark.long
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


def test_q_learning_stops_at_a_termination_and_bootstraps_from_a_truncated_episodes_own_message():
    rows, q = episodes(300), np.zeros((MESSAGES, ACTIONS))
    for message, action, reward, _, done, truncated, last in rows:
        q[message, action] += 0.1 * (reward + (truncated or not done) * 0.9 * q[last].max() - q[message, action])
    learner = QLearning(step_size=0.1, discount=0.9, exploration=0.4, exploration_steps=100, outline=EPISODIC)
    state, greedy = replay(learner, rows), np.eye(ACTIONS)[q.argmax(axis=1)]
    np.testing.assert_allclose(state.value, q, atol=1e-5)
    np.testing.assert_allclose(learner.policy(state), 0.05 + 0.9 * greedy, atol=1e-6)  # ε = 0.4 · 100 / 400.
    np.testing.assert_array_equal(dataclasses.replace(learner, greedy=1).policy(state), greedy)


def test_sarsa_in_episodes_equals_a_literal_loop():
    rows, (q, trace) = episodes(300), np.zeros((2, MESSAGES, ACTIONS))
    for (message, action, reward, after, done, truncated, last), (_, next_action, *_) in zip(
        rows, rows[1:] + rows[:1], strict=True
    ):
        ahead = truncated * (0.8 * q[last].max() + 0.2 * q[last].mean()) if done else q[after, next_action]
        trace[message, action] = 1
        q += 0.1 * (reward + 0.9 * ahead - q[message, action]) * trace
        trace *= 0.9 * 0.7 * (not done)
    learner = Sarsa(step_size=0.1, discount=0.9, trace_decay=0.7, exploration=0.2, outline=EPISODIC)
    np.testing.assert_allclose(replay(learner, rows).value, q, atol=1e-5)


def test_online_in_episodes_climbs_the_reward_still_to_come():
    rows, policy, visits = episodes(120), np.full((MESSAGES, ACTIONS), 0.5), []
    for message, action, reward, _, done, *_ in rows:
        visits.append({"pair": (message, action), "weight": None, "return": 0.0})
        counts = np.bincount([visit["pair"][0] for visit in visits], minlength=MESSAGES)
        for visit in visits:
            visit["weight"] = (
                1 if visit["weight"] is None else visit["weight"] * (1 - counts[visit["pair"][0]] ** -0.25)
            )
            visit["return"] += visit["weight"] * reward
            visit["weight"] *= not done
        q = [np.mean([own["return"] for own in visits if own["pair"] == (message, a)] or [0]) for a in range(ACTIONS)]
        policy[message] = optax.projections.projection_simplex(jnp.array(policy[message] + 0.02 * np.array(q)))
    np.testing.assert_allclose(replay(Online(step_size=0.02, outline=EPISODIC), rows).policy, policy, atol=1e-4)


@pytest.mark.long
def test_the_default_takes_single_steps_or_blocks_alike():
    rows, learner = logged(30_000), Default(horizon=1)
    blocks = jax.tree.map(lambda column: column.reshape(-1, 300), transitions(rows))
    by_blocks = jax.lax.scan(
        lambda state, block: (learner.update(state, block), None), learner.init(MESSAGES, ACTIONS), blocks
    )[0]
    policy = learner.policy(by_blocks)
    np.testing.assert_allclose(learner.policy(replay(learner, rows)), policy, atol=1e-4)
    assert policy[0, 0] > 0.7 and policy[2, 1] > 0.7


@pytest.mark.long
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
        return learner.policy(jax.lax.scan(step, start, jax.random.split(rest, 20_000))[0][1])

    policies = jax.jit(jax.vmap(run))(jax.random.split(jax.random.key(0), 8))
    assert np.median(exact.average_reward(model, policies)) > -10  # The uniform policy gets -30.3.


def test_every_setting_of_every_learner_has_a_range():
    fields = [field for kind in LEARNERS.values() for field in dataclasses.fields(kind) if field.name != "outline"]
    assert all(field.metadata["range"][0] <= field.default <= field.metadata["range"][1] for field in fields)
