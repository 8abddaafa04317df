"""Estimates from simulated logs against the models' exact values."""

import numpy as np
import pytest

import jaxpomdp
from jaxpomdp import Model, exact
from tests.helpers import assert_mean, command_json, public, random_arrays, random_policy


def simulated(model, policy, runs, steps, seed=0):
    """Messages, actions, rewards and done as [run, step]. A step into a terminal state is done, and restarts."""
    arrays, rng = model.to_arrays(), np.random.default_rng(seed)
    tables = (policy, arrays["transitions"], arrays["observations"], model.first_messages.toarray(), model.start)
    choose, move, show, first, start = (np.cumsum(table, axis=-1)[..., :-1] for table in tables)
    paid = np.broadcast_to(arrays["rewards"], (*arrays["transitions"].shape, model.num_messages))

    def draw(rows):
        return (rng.random((runs, 1)) >= rows).sum(axis=1)

    state = draw(start)
    message, log = draw(first[state]), np.empty((4, runs, steps))
    for step in range(steps):
        action = draw(choose[message])
        after = draw(move[action, state])
        seen, done = draw(show[action, after]), model.terminal[after]
        log[:, :, step] = message, action, paid[action, state, after, seen], done
        state, message = after, seen
        if done.any():
            state = np.where(done, draw(start), state)
            message = np.where(done, draw(first[state]), message)
    return log[0].astype(int), log[1].astype(int), log[2], log[3].astype(bool)


def estimates(model, policy, logs, users, steps, **options):
    """From logs in which the users take turns."""
    columns = [
        own.reshape(logs, users, steps).swapaxes(1, 2).reshape(logs, -1)
        for own in simulated(model, policy, logs * users, steps)
    ]
    user = np.tile(np.arange(users), steps)
    return [jaxpomdp.estimate(*log, user=user, done=done, **options) for *log, done in zip(*columns, strict=True)]


def coverage(found, truth, name):
    """For each log, the share of its finite 95% intervals that hold the true value."""
    shares = []
    for own in found:
        value, error = getattr(own.values, name), getattr(own.values, f"{name}_error")
        wanted = truth[np.ix_(*(list(map(int, names)) for names in (own.messages, own.actions)))]
        if (finite := np.isfinite(error + wanted)).any():
            shares.append((np.abs(value - wanted) <= 1.96 * error + 1e-9)[finite].mean())
    return np.array(shares)


def still_to_come(model, policy, discount=1.0):
    """Q and the value of the start, from dense linear systems over (state, message)."""
    arrays, going = model.to_arrays(), ~model.terminal
    moves = discount * np.einsum("ast,atn,t->satn", arrays["transitions"], arrays["observations"], going)
    size = model.num_states * model.num_messages
    system = np.eye(size) - np.einsum("ma,satn->smtn", policy, moves).reshape(size, size)
    start = ((model.start * going)[:, None] * model.first_messages.toarray()).ravel()
    worth = np.linalg.solve(system, np.einsum("ma,as->sm", policy, model.mean_reward).ravel())
    visits = np.linalg.solve(system.T, start).reshape(model.num_states, -1)
    quality = model.mean_reward.T + moves.reshape(*moves.shape[:2], size) @ worth
    return visits.T @ quality / np.where(visits.sum(axis=0) > 1e-12, visits.sum(axis=0), np.nan)[:, None], start @ worth


def ending_model():
    """A random model with a terminal state, whose first steps are unlike its later ones."""
    T, O, R, _ = random_arrays(1, states=5, actions=2, messages=2)  # noqa: E741
    T = 0.4 * T + 0.6 * np.roll(np.eye(5), 1, axis=1)
    T[:, 4], R[:, 4] = np.eye(5)[4], 0
    return Model.from_arrays(T, O, R + np.array([2, 1, -1, -3, 0])[:, None, None], np.eye(5)[0])


def mixed_policy(model):
    return (exact.uniform_policy(model) + random_policy(0, model)) / 2


@pytest.mark.long
@pytest.mark.parametrize(("users", "steps"), [(1, 4000), (200, 20)])
def test_estimates_are_right_their_errors_honest_and_the_policy_better(users, steps):
    model, logs = Model.from_arrays(*random_arrays(0)), 100
    policy = mixed_policy(model)
    found, truth = estimates(model, policy, logs, users, steps), exact.values(model, policy)
    for name in "advantage", "action_value":
        assert_mean([getattr(own.values, name) for own in found], getattr(truth, name), resolution=0.15)
    for name in "advantage", "action_value", "message_value", "mean_reward":
        values, errors = (np.array([getattr(own.values, field) for own in found]) for field in (name, f"{name}_error"))
        # Student's factor and the allowance for bias make the errors about a sixth larger than the spread.
        np.testing.assert_allclose(
            1.17 * values.std(axis=0), np.sqrt((errors**2).mean(axis=0)), 4.5 / (2 * logs) ** 0.5
        )
    before, after = ([getattr(own, name) for own in found] for name in ("logged_policy", "improved_policy"))
    gains = exact.average_reward(model, after) - exact.average_reward(model, before)
    assert gains.mean() > 4.5 * gains.std() / logs**0.5


@pytest.mark.long
@pytest.mark.parametrize("name", ["4x3", "cheese", "loadunload"])
def test_default_intervals_cover_the_true_values(name):
    model = jaxpomdp.load(name)
    policy = exact.uniform_policy(model)
    found, truth = estimates(model, policy, 50, 1, 10_000), exact.values(model, policy)
    for field in "action_value", "advantage":
        assert coverage(found, getattr(truth, field), field).mean() >= 0.9


@pytest.mark.long
@pytest.mark.parametrize(("users", "steps", "discount"), [(1, 2000, None), (100, 30, None), (1, 2000, 0.6)])
def test_episodes_give_the_reward_still_to_come(users, steps, discount):
    """Each user's last episode is unfinished, and more likely so the longer it is."""
    model = ending_model()
    policy = mixed_policy(model)
    found = estimates(model, policy, 100, users, steps, discount=discount)
    quality, start = still_to_come(model, policy, discount or 1.0)
    assert found[0].objective == ("discounted" if discount else "episode")
    assert_mean([own.values.action_value for own in found], quality, resolution=0.15)
    assert_mean([own.values.mean_reward for own in found], start, resolution=0.15)
    shares = coverage(found, quality, "action_value")
    assert shares.mean() > 0.95 - 3 * shares.std() / len(shares) ** 0.5


@pytest.mark.long
def test_the_average_reward_of_episodes_is_that_of_the_restarted_process():
    model = ending_model()
    policy, arrays = mixed_policy(model), model.to_arrays()
    found = estimates(model, policy, 100, 1, 2000, objective="average")
    # Its step into the terminal state shows what a first state shows, because the next episode begins at once.
    T, O = arrays["transitions"].copy(), arrays["observations"].copy()  # noqa: E741
    T[:, 4], O[:, 4] = T[:, 0], model.first_messages.toarray()[0]
    rewards = model.mean_reward[:, [0, 1, 2, 3, 0]]
    truth = exact.values(Model.from_arrays(T, O, rewards), policy)
    assert_mean([own.values.advantage for own in found], truth.advantage, resolution=0.1)
    assert_mean([own.values.mean_reward for own in found], truth.average_reward, resolution=0.1)


@pytest.mark.long
def test_intervals_hold_with_few_episodes_of_very_different_lengths():
    """Each step costs 1 and ends the episode with chance 1/50, so 50 is always still to pay."""
    rng, covered = np.random.default_rng(0), []
    for lengths in rng.geometric(1 / 50, (200, 25)):
        rows = np.ones(lengths.sum())
        found = jaxpomdp.estimate(rows, rows, -rows, episode=np.repeat(np.arange(25), lengths)).values
        covered.append(abs(found.action_value + 50) < 1.96 * found.action_value_error)
    assert np.mean(covered) > 0.9


def test_runs_that_end_before_an_action_has_paid_off_are_refused():
    model = jaxpomdp.load("loadunload")
    with pytest.raises(ValueError, match="too short for long-run values.* Give a discount"):
        estimates(model, exact.uniform_policy(model), 1, 3000, 10)


def test_lasting_differences_between_users_leave_the_advantages_known():
    """Q is unbounded then, since the users never come to share one mean reward."""
    rng, user = np.random.default_rng(0), np.arange(6000) // 20
    actions = rng.integers(2, size=6000)
    found = jaxpomdp.estimate(user % 2, actions, user % 2 + actions + rng.normal(size=6000), user=user).values
    assert np.isinf(found.action_value_error).all()
    assert (
        abs(found.advantage - [-0.5, 0.5]) < 4.5 * found.advantage_error
    ).all() and found.advantage_error.max() < 0.2


@pytest.mark.long
def test_the_saved_policy_meets_the_model_by_name(tmp_path):
    model = jaxpomdp.load("tiger")
    messages, actions, rewards, _ = simulated(model, exact.uniform_policy(model), 1, 2000)
    rows = zip(np.array(model.messages)[messages[0]], np.array(model.actions)[actions[0]], rewards[0], strict=True)
    (tmp_path / "log.csv").write_text("message,action,reward\n" + "".join(f"{m},{a},{r}\n" for m, a, r in rows))
    printed = command_json("estimate", tmp_path / "log.csv", "--step-size", 1, "--save-policy", tmp_path / "p.json")
    assert (printed["objective"], printed["runs"], printed["columns"]["reward"]) == ("average", 1, ["reward"])
    arrays = model.to_arrays()
    arrays |= {name: arrays[name][::-1] for name in ("transitions", "observations", "rewards")}
    turned = Model.from_arrays(**arrays, messages=model.messages, actions=model.actions[::-1])
    assert turned.actions != tuple(printed["actions"])
    jaxpomdp.save(turned, tmp_path / "turned.pomdp")
    # The greedy policy listens for ever, at 1 a step.
    assert exact.average_reward(turned, jaxpomdp.load_policy(tmp_path / "p.json")) == pytest.approx(-1)
    evaluated = command_json("evaluate", tmp_path / "turned.pomdp", "--policy", tmp_path / "p.json")
    assert evaluated["average_reward"] == pytest.approx(-1)


DESIGNED_ON = ["4x3", "cheese", "tiger", "two-state", "gridworld", "hallway", "heavenhell"]
OTHERS = [
    "1d",
    "corridor",
    "loadunload",
    "shuttle",
    "parr95",
    "voicemail",
    "bridge-repair",
    "loadunload:12",
    "random:40,seed=7",
]
WITH_EPISODES = ["4x3-terminating", "gridworld:1", "shuttle-terminating", "tmaze5"]


@pytest.mark.slow
@pytest.mark.parametrize(("users", "steps"), [(1, 10_000), (1, 100_000), (30, 1000)])
@pytest.mark.parametrize("name", DESIGNED_ON + OTHERS + WITH_EPISODES)
def test_coverage_on_many_models(name, users, steps):
    """With -s, it prints the figures of docs/logs.md."""
    model = jaxpomdp.load(name) if ":" in name else public(name)
    if name == "gridworld:1" and users > 1:
        pytest.skip("its episodes outlast a user's steps, so the log is refused")
    policy = mixed_policy(model)
    quality = still_to_come(model, policy)[0] if name in WITH_EPISODES else exact.values(model, policy).action_value
    truths = {"action_value": quality, "advantage": quality - (policy * quality).sum(axis=1, keepdims=True)}
    found = estimates(model, policy, 100, users, steps)
    shares = [coverage(found, truth, field) for field, truth in truths.items()]
    if len(shares[0]) < 10:
        pytest.skip("these logs hold too few rewards to have intervals")
    print(f"\n{name}, {users} × {steps}: Q {shares[0].mean():.1%}, advantage {shares[1].mean():.1%}, {len(shares[0])}")
    assert all(own.mean() > 0.9 - 2 * own.std() / len(own) ** 0.5 for own in shares)


@pytest.mark.parametrize("delay", [30, 100])
def test_intervals_hold_a_payoff_that_comes_late(delay):
    """Acting costs 0.5 now and pays 1.5 later, so at a chance of a half its advantage is 0.5."""
    rng, held = np.random.default_rng(delay), []
    for _ in range(12):
        acts = rng.random(40_000) < 0.5
        rewards = 1.5 * np.roll(acts, delay) - 0.5 * acts + rng.normal(size=len(acts))
        values = jaxpomdp.estimate(np.zeros(len(acts), int), acts, rewards).values
        held.append(abs(values.advantage[0, 1] - 0.5) <= 1.96 * values.advantage_error[0, 1] < 1)
    assert sum(held) >= 9
