import numpy as np
import pytest

import jaxpomdp
from jaxpomdp import Model, exact
from tests.helpers import first_messages, random_arrays, random_policy

STEPS, DISCOUNT = 25, 0.3  # What is left after so many steps is below 1e-12.


def enumerated_value(arrays, first, choose, remember):
    """The discounted value of a controller, by pushing a distribution over (state, what it holds) forward."""
    T, O, R, start = arrays  # noqa: E741
    held = {
        (s, h): start[s] * first_messages(O, start)[s, m] * p
        for s in range(len(start))
        for m in range(O.shape[2])
        for h, p in first(m)
    }
    value = 0.0
    for step in range(STEPS):
        after = {}
        for (state, holding), chance in held.items():
            for action, extra, weight in choose(holding):
                for (next_state, message), reward in np.ndenumerate(R[action, state]):
                    mass = chance * weight * T[action, state, next_state] * O[action, next_state, message]
                    value += DISCOUNT**step * mass * reward
                    key = (next_state, remember(holding, action, extra, message))
                    after[key] = after.get(key, 0) + mass
        held = after
    return value


ARRAYS = random_arrays(5, states=3, actions=2, messages=2)
MODEL = Model.from_arrays(*ARRAYS)


def test_memory_is_a_controller_that_starts_at_zero():
    wrapped = jaxpomdp.with_memory(MODEL, 3)
    policy = random_policy(0, wrapped)
    wanted = enumerated_value(
        ARRAYS,
        lambda m: [((m, 0), 1)],
        lambda held: [(a, k, policy[held[0] * 3 + held[1], a * 3 + k]) for a in range(2) for k in range(3)],
        lambda held, action, written, message: (message, written),
    )
    assert exact.discounted_value(wrapped, policy, DISCOUNT) == pytest.approx(wanted, abs=1e-10)


def test_the_previous_action_is_shown():
    wrapped = jaxpomdp.with_previous_action(MODEL.with_first_messages(first_messages(ARRAYS[1], ARRAYS[3])))
    policy = random_policy(1, wrapped)
    wanted = enumerated_value(
        ARRAYS,
        lambda m: [((m, a), 0.5) for a in range(2)],
        lambda held: [(a, None, policy[held[0] * 2 + held[1], a]) for a in range(2)],
        lambda held, action, _, message: (message, action),
    )
    assert exact.discounted_value(wrapped, policy, DISCOUNT) == pytest.approx(wanted, abs=1e-10)


def test_the_last_messages_are_shown():
    wrapped = jaxpomdp.with_history(MODEL, 3)
    policy = random_policy(2, wrapped)
    wanted = enumerated_value(
        ARRAYS,
        lambda m: [((m,), 1)],
        lambda held: [(a, None, policy[wrapped.messages.index("__".join(f"o{m}" for m in held)), a]) for a in range(2)],
        lambda held, action, _, message: (*held, message)[-3:],
    )
    assert exact.discounted_value(wrapped, policy, DISCOUNT) == pytest.approx(wanted, abs=1e-10)


def test_a_restart_pays_the_reward_of_the_outcome_drawn():
    rewards = np.array([[[0, 1], [7, 0]]])
    model = jaxpomdp.with_restarts(Model.from_arrays([[[0, 1], [0, 1]]], np.ones((2, 1)), rewards, [1, 0]))
    assert exact.average_reward(model, [[1]]) == pytest.approx((1 + 7) / 2)
    assert exact.return_per_episode(model, [[1]]) == pytest.approx(1)  # It ends on entering that state.


def test_a_time_limit_gives_the_return_of_so_many_steps():
    T, O, R, start = random_arrays(3)  # noqa: E741
    O = O[[0, 0, 0]]  # noqa: E741
    model = Model.from_arrays(T, O, R, start)
    policy = random_policy(0, model)
    weights = O[0] @ policy
    moves, reward = np.einsum("sa,ast->st", weights, T), (weights * model.mean_reward.T).sum(axis=1)
    wanted = sum(start @ np.linalg.matrix_power(moves, step) @ reward for step in range(6))
    timed = jaxpomdp.with_restarts(model, 6)
    assert exact.return_per_episode(timed, policy) == pytest.approx(wanted)
    assert exact.average_reward(timed, policy) == pytest.approx(wanted / 6)


def test_a_terminal_state_stays_terminal_beside_a_memory():
    model = jaxpomdp.with_restarts(jaxpomdp.with_memory(jaxpomdp.load("tmaze:2"), 2))
    assert exact.obstacle(model, "average") is None
    best = exact.best_policy(model, objective="average", seconds=2)
    assert best.value == pytest.approx(4 / 5)  # Three steps east, the turn, and the restart.


def test_traps_and_ties_are_named_with_their_remedy():
    maze = jaxpomdp.load("tmaze")
    assert all(words in exact.obstacle(maze, "average") for words in ("tie", "restarts on"))
    assert exact.obstacle(jaxpomdp.with_restarts(maze)) is None
    # Staying pays 1, but one wrong step leads into a loop with no way back.
    loop = Model.from_arrays(np.eye(3)[[[0, 2, 1], [1, 2, 1]]], None, [[1, 0, 0.1], [0, 0, 0]], [1, 0, 0])
    assert "trapped" in exact.obstacle(loop) and "--restart N" in exact.obstacle(loop)
    assert exact.obstacle(jaxpomdp.with_restarts(loop, 10)) is None
    # A first state that every action leaves traps nobody.
    assert (
        exact.obstacle(Model.from_arrays(np.eye(3)[[[1, 2, 1]] * 2], None, [[5, 0, 1], [0, 0, 0]], [1, 0, 0])) is None
    )


@pytest.mark.parametrize(
    "wrap", [lambda model: jaxpomdp.with_memory(model, 2), lambda model: jaxpomdp.with_history(model, 2)]
)
@pytest.mark.parametrize("restart", [True, 4])
def test_a_restart_clears_what_is_remembered_whichever_wrapper_came_first(wrap, restart):
    maze = jaxpomdp.load("tmaze:1")
    model = wrap(jaxpomdp.with_restarts(maze, restart))
    assert model.hash == jaxpomdp.with_restarts(wrap(maze), restart).hash
    after_an_end = model.transitions[np.flatnonzero(model.ends)].toarray()
    np.testing.assert_array_equal(after_an_end, np.broadcast_to(model.start, after_an_end.shape))
