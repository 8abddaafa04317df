"""How well the learners learn, on built-in models and in each task's own units."""

import dataclasses
import os

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxpomdp
from jaxpomdp import Model, exact
from jaxpomdp.learners import Batch, Default, Olpomdp, Online, QLearning, Sarsa
from scripts.learning import families
from tests.helpers import assert_mean, dense, shared

pytestmark = pytest.mark.long
SEED = int(os.environ.get("JAXPOMDP_TEST_SEED", 0))  # Every claim here must hold for any seed.
BEST_4X3 = 0.047944


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def trained(model, learner=None, steps=10**6, seeds=128, **options):
    return jaxpomdp.sweep(model, learner, seeds, steps, **{"test_steps": 0, "record_at": [], "seed": SEED} | options)


@pytest.mark.parametrize("name", ["4x3", "tiger", slow("cheese"), slow("loadunload")])
def test_the_default_scores_near_the_best_on_the_classic_models(name):
    score = trained(name).score
    assert np.median(score) >= 0.99 and np.quantile(score, 0.1) >= 0.95


@pytest.mark.parametrize("name", ["4x3", slow("cheese")])
def test_the_default_starts_quickly(name):
    """The medians are 0.92 and 0.94, and over these seeds their standard errors are below 0.005."""
    assert np.median(trained(name, steps=30_000, seeds=256).score) > 0.89


@pytest.mark.parametrize("steps", [None, 50])
def test_an_action_that_is_needed_rarely_is_kept(steps):
    """A policy that never frees the jammed machine earns 0, or never finishes its job."""
    model, objective, best, *_ = families.jam(0.002, 1, steps)
    assert np.quantile(trained(model, seeds=32, objective=objective).value, 0.1) > best - 0.07 * abs(best)


def test_a_task_that_the_uniform_policy_nearly_solves_is_not_unlearned():
    """Time is free, so the uniform policy finishes and earns 1.95. One with exact zeros can circle for ever."""
    assert (trained("tmaze:10", seeds=32, objective="episode").value > 1.94).mean() > 0.9


def test_a_forbidden_action_beside_rare_rewards_leads_into_no_corner():
    T, O, R, start = (own[[0, 1, 2, 3, 0]] if own.ndim > 1 else own for own in dense(jaxpomdp.load("cheese")))  # noqa: E741
    R[4] = -1e4
    assert np.quantile(trained(Model.from_arrays(T, O, R, start), seeds=32).value, 0.1) > 0.11


@pytest.mark.parametrize(("delay", "cycle"), [(300, False), (60, True), slow(100, True)])
def test_a_payoff_that_comes_late_is_worth_its_cost(delay, cycle):
    model, objective, best, *_ = families.late_payoff(delay, 0.3, cycle=cycle)
    assert (trained(model, seeds=32, objective=objective).value > 0.95 * best).mean() >= 0.9


def test_the_best_policy_passes_the_test_for_being_done_although_its_payoff_comes_late():
    """Buying costs 0.6 and pays 1 after 60 steps, so not buying has an advantage of -0.4."""
    model, objective, *_ = families.late_payoff(60, 0.6, cycle=True)
    result = trained(model, steps=0, seeds=32, objective=objective, start=[[1, 0], [0.5, 0.5]], test_steps=200_000)
    assert_mean(result.advantage[:, 0, 1], 0.6 - (1 - 64 / 200_000) ** 60, resolution=0.3)  # At the test's horizon.
    assert (result.done | result.undecided).mean() > 0.8


def test_an_action_with_a_rare_large_loss_is_given_up_altogether():
    model, objective, best, *_ = families.rare_loss(0.01, 10_000)
    result = trained(model, seeds=32, objective=objective)
    assert (result.policy[:, 0, 1] == 0).mean() >= 0.9 and np.median(result.value) == pytest.approx(best, abs=1e-12)


def test_a_run_that_goes_on_from_the_best_policy_keeps_it_beside_a_rare_loss():
    """The uniform policy's first trial is too short to show that it is worse."""
    model, objective, best, *_ = families.rare_loss(0.001, 3000)
    environment, safe = jaxpomdp.environment(model, objective), jnp.float32([[1, 0]])[..., None].repeat(32, -1)
    learner, run = (
        Default(outline=dataclasses.replace(environment.outline, is_driven=True)),
        jaxpomdp.init(environment, Default(), SEED, 32),
    )
    run = run._replace(learner=learner.start_from(run.learner, safe, jnp.full(32, 3e6)))
    tables = jaxpomdp.policies(environment, Default(), jaxpomdp.advance(environment, Default(), run, 200))
    assert np.isclose(exact.value(model, np.array(tables, float), objective), best).all()


def test_early_noise_leads_few_learners_into_a_corner():
    """On 4x3 it is a local maximum to stay away from both ends, at a score of 0.09."""
    assert (trained("4x3", steps=100_000).score < 0.5).mean() < 0.06


def test_the_default_finds_the_corridors_best_probability():
    assert abs(np.median(trained("corridor").policy[:, 0, 1]) - (2 - 2**0.5)) < 0.02


def test_the_default_finishes_the_cliff_walk():
    result = trained("cliff", seeds=32)
    assert result.objective == "episode" and np.median(result.value) >= -15.5 and np.isfinite(result.value).all()
    assert np.median(result.terminated) == pytest.approx(1) and np.median(result.length) < 15.5


@pytest.mark.parametrize(("name", "published"), [("4x3", 0.7784), slow("cheese", 2.0791)])
def test_the_default_reaches_the_published_discounted_values(name, published):
    assert np.median(trained(name, discount=0.95).value) == pytest.approx(published, rel=0.02)


def test_a_history_makes_it_worth_opening_a_door():
    listening = -1 / (1 - 0.95)
    assert np.median(trained(jaxpomdp.with_history(jaxpomdp.load("tiger"), 3), discount=0.95).value) > listening + 5


@pytest.mark.parametrize(("length", "steps"), [(5, 2 * 10**6), slow(20, 10**7)])
def test_memory_carries_the_sign_down_a_corridor(length, steps):
    result = trained(jaxpomdp.with_memory(jaxpomdp.load(f"tmaze:{length}"), 2), steps=steps)
    assert np.median(result.value) > 0.95 * 4 * 0.9 ** (length + 1)  # The right turn pays 4, and a guess half of it.


def test_copies_do_not_keep_trials_from_finding_a_use_of_memory():
    """About 91% of the seeds succeed, with a standard error of 2.5% here."""
    result = trained(jaxpomdp.with_memory(jaxpomdp.load("tmaze:10"), 2), steps=3 * 10**6, copies=16)
    assert (result.value > 0.95 * 4 * 0.9**11).mean() > 0.8


@pytest.mark.parametrize("family", [{"stay": 0.9}, slow({"states": 24, "messages": 6, "reach": 2, "stay": 0.5})])
def test_more_steps_do_not_make_the_median_learner_worse(family):
    """In both families a good policy mixes slowly."""
    result = trained(jaxpomdp.random_model(seed=3000, **family), steps=3 * 10**6, record_at=[30_000, 300_000])
    bounds = [jaxpomdp.report.median_interval(values) for values in result.curve.T]
    assert all(later.high >= earlier.low for earlier, later in zip(bounds, bounds[1:], strict=False))
    assert bounds[-1].low > bounds[0].high


def test_trials_leave_a_local_maximum():
    """Repeating action 0 pays 2, and repeating action 1 pays 3. The value is 2 (1 - p)² + 3 p², least at p = 0.4."""
    model = Model.from_arrays(np.eye(2)[[[0, 0], [1, 1]]], np.ones((2, 1)), [[2, 0], [0, 3]])
    without, with_trials = trained(model, Default(trials=[0, 0.25]), 10**6, 64, start=[[0.75, 0.25]]).value
    assert (without == 2).all() and (with_trials == 3).mean() > 0.85  # It is 0.96, with an error of 0.025.


def test_an_episode_in_which_time_is_free_is_not_unlearned_in_a_long_run():
    """Nothing but noise moves the policy in the corridor, and at a corner it circles for ever."""
    model, objective, best, *_ = families.FAMILIES["episodes in which time is free"](np.random.default_rng(0), 0.8)
    assert np.quantile(trained(model, steps=5 * 10**6, seeds=16, objective=objective).value, 0.25) > 0.95 * best


def test_the_horizon_is_short_only_where_the_later_rewards_tell_nothing():
    rng, ring = np.random.default_rng(0), np.roll(np.eye(30), 1, axis=1)
    at_once = Model.from_arrays(np.full((2, 30, 30), 1 / 30), np.ones((30, 1)), rng.normal(size=(2, 30)))
    # In a ring of 30 states, the choice in the first moves to one of two lanes, and that decides the last reward.
    moves = np.stack([np.kron(np.eye(2), ring)] * 2)
    moves[:, [0, 30]] = np.eye(60)[[1, 31], None]
    rewards = np.tile(rng.normal(size=30), (2, 2)) + 3 * (np.arange(60) == 59)
    delayed = Model.from_arrays(moves, np.eye(2)[1 * (np.arange(60) % 30 == 0)], rewards)
    short, long = (trained(model, steps=3 * 10**6, record=["horizon"]) for model in (at_once, delayed))
    horizons = short.recorded["horizon"][:, -1], long.recorded["horizon"][:, -1]
    assert np.quantile(horizons[0], 0.25) < 45  # The blend that needs no evidence comes to 44 by then.
    assert stats.mannwhitneyu(*horizons, alternative="less").pvalue < 0.01
    assert np.median(long.policy[:, 1, 1]) > 0.99


@pytest.mark.parametrize(("scale", "offset"), [(1e-20, 0), (1e17, 0), (1, 1000), (1e-4, 1000)])
def test_the_default_ignores_the_scale_and_offset_of_rewards(scale, offset):
    T, O, R, start = dense(jaxpomdp.load("4x3"))  # noqa: E741
    plain, changed = (trained(Model.from_arrays(T, O, paid, start), steps=200_000) for paid in (R, scale * R + offset))
    difference = (changed.value - offset) / scale - plain.value
    assert abs(difference.mean()) <= 4 * difference.std() / len(difference) ** 0.5 + 1e-7
    assert np.median(changed.score) > 0.97
    np.testing.assert_allclose((changed.earned.mean(0) - offset) / scale, plain.earned.mean(0), atol=2e-3)


@pytest.mark.parametrize("penalty", [1e3, 1e6])
def test_a_forbidden_action_drowns_no_other_and_is_left_out(penalty):
    T, O, R, start = (own[[0, 1, 2, 3, 0]] if own.ndim > 1 else own for own in dense(jaxpomdp.load("4x3")))  # noqa: E741
    R[4] = -penalty
    result = trained(Model.from_arrays(T, O, R, start), seeds=32)
    # A tenth of the learners stay at the local maximum that avoids both ends, and hardly meet some messages.
    assert np.median(result.value) >= 0.045 and not result.policy[result.value > 0, :, 4].any()
    assert result.reference.best_found == pytest.approx(BEST_4X3, abs=1e-6)


def test_a_fee_that_is_paid_once_does_not_stop_the_default():
    T, O, R, start = dense(jaxpomdp.load("4x3"))  # noqa: E741
    T, R = np.pad(T, [(0, 0), (0, 1), (0, 1)]), np.pad(R, [(0, 0), (0, 1), (0, 1), (0, 0)])
    T[:, -1, :-1], R[:, -1] = start, -1e9
    with_fee = Model.from_arrays(T, O[:, [*range(11), 0]], R, np.eye(12)[-1])
    result = trained(with_fee)
    assert np.median(result.value) > 0.045 and result.reference.obstacle is None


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
    greedy = np.eye(2)[trained(model, learner, 200_000, 32).policy.argmax(axis=-1)]
    assert np.median(exact.average_reward(model, greedy)) == pytest.approx(exact.fully_observed_bound(model))


@pytest.mark.parametrize(
    "learner",
    [Default(), Online(), Batch(period=2000), QLearning(greedy=1), Sarsa(greedy=1), Olpomdp()],
    ids=lambda learner: type(learner).__name__,
)
def test_every_learner_finishes_an_episode_and_takes_only_what_is_offered(learner):
    # Waiting costs less a step than leaving, so it has the better average. The third action would pay, if offered.
    moves, rewards = np.eye(2)[[[0, 1], [1, 1], [1, 1]]], [[-0.5, 0], [-1, 0], [5, 0]]
    model = Model.from_arrays(moves, None, rewards, [1, 0], offered=[[1, 1, 0], [1, 1, 1]])
    result = trained(model, learner, 100_000, 16)
    assert result.reference.best_found == -1 and np.median(result.value) > -1.05
    assert not result.policy[:, 0, 2].any()


def test_one_learner_with_copies_learns():
    result = trained("4x3", steps=2 * 10**7, seeds=2, copies=128)
    assert result.steps[-1] == 2 * 10**7 and result.score.min() > 0.98


def test_episodes_that_must_end_are_learned_beside_a_trap():
    # The cheap way falls into a trap one time in ten, where nothing more is paid but the episode never ends.
    moves = np.stack([np.eye(3)] * 2)
    moves[:, 0] = [[0, 0.9, 0.1], [0, 1, 0]]
    model = Model.from_arrays(moves, None, [[-1, 0, 0], [-2, 0, 0]], [1, 0, 0])
    model = dataclasses.replace(model, must_end=True, terminal_override=np.arange(3) == 1)
    assert np.median(trained(model, steps=50_000, seeds=8, objective="episode").value) == -2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "least"), [("query.s3", [0.85, 0.93]), ("learning.c2", [0.9, 0.95]), ("hallway2", [0.62, 0.88])]
)
def test_the_hard_public_models(name, least):
    options = {"objective": "average", "record_at": [10**6]}
    scores = trained(shared(f"hard/{name}.pomdp"), steps=10**7, seeds=256, **options).curve_of("score")
    assert (np.nanmedian(scores, axis=0) > least).all()
