import numpy as np
import pytest
from scipy import sparse

import jaxpomdp
from jaxpomdp import Model, exact
from tests.helpers import random_arrays, random_policy


def walk(cell, action):
    if cell == 9:
        return [(1, cell, 0)]
    return [(0.75, max(cell + action, 0), -1), (0.125, cell, -3), (0.125, cell, 1)]


def test_a_model_of_functions_has_the_reachable_states_and_their_values():
    model = Model.from_functions({3: 1.0}, [-1, 1], walk, lambda cell: {("wall", cell == 0): 1})
    assert sorted(map(int, model.states)) == list(range(10)) and model.messages == ("('wall', False)", "('wall', True)")
    assert exact.solve(model, effort=0.1).best.value == pytest.approx(-6 / 0.75)


@pytest.mark.parametrize(
    ("step", "observe", "words"),
    [
        (
            lambda cell, action: [(0.5 if cell == 1 else 1, 1, 0)],
            None,
            "In state 1, the chances of the action 'go' sum to 0.5",
        ),
        (lambda cell, action: [(1, [cell], 0)], None, "hashable"),
        (lambda cell, action: [(1, cell)], None, r"must be \(chance, next state, reward\)"),
        (lambda cell, action: [(1, cell, 0)], lambda cell: {"a": 0.2}, "messages in state 0 sum to 0.2"),
        (lambda cell, action: [(1, cell + 1, 0)], None, "too large"),
    ],
)
def test_a_fault_in_a_function_is_named(step, observe, words, monkeypatch):
    monkeypatch.setattr("jaxpomdp.models.rows.MAX_SIZE", 5000)
    with pytest.raises(ValueError, match=words):
        Model.from_functions({0: 1}, ["go"], step, observe)


def test_sparse_matrices_give_the_model_of_their_dense_arrays():
    T, O, R, start = random_arrays(0, sparsity=0.5)  # noqa: E741
    dense = Model.from_arrays(T, O, R[..., 0], start)
    assert (
        Model.from_arrays(*([*map(sparse.csr_matrix, table)] for table in (T, O, R[..., 0])), start).hash == dense.hash
    )
    large = Model.from_arrays([sparse.eye_array(100_000)] * 2, None, np.ones((2, 1)))
    assert large.transitions.nnz == 200_000


def test_a_restart_shows_a_first_message():
    """So the reward per step is the return of an episode over its length, with the step that restarts."""
    T, O, R, start = random_arrays(3)  # noqa: E741
    T[:, 3], R[:, 3], start = np.eye(4)[3], 0, np.array([0.5, 0.5, 0, 0])
    for model in Model.from_arrays(T, O, R, start), jaxpomdp.with_previous_action(Model.from_arrays(T, O, R, start)):
        policy = random_policy(0, model)
        episode = exact.evaluation.outcome(model, policy, jaxpomdp.Objective("episode"))
        assert exact.average_reward(jaxpomdp.with_restarts(model), policy) == pytest.approx(
            episode.value / (episode.length + 1)
        )
