"""Each part of the default learner against its equation, and the parts as a researcher puts them together."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize

import jaxpomdp
from jaxpomdp import Transition, exact
from jaxpomdp.learners import Default, Online
from jaxpomdp.learners.default import (
    Ascent,
    Blockwise,
    Challengers,
    Critic,
    Exploration,
    Horizon,
    Report,
    Scale,
    Step,
    Trials,
    Window,
    returns,
)
from jaxpomdp.learners.default.record import Record
from jaxpomdp.learners.default.window import Clock, no_terms
from jaxpomdp.numerics import xla
from scripts.learning import families
from tests.helpers import assert_mean, assert_same_result

UNIFORM = np.full((3, 2), 0.5, np.float32)


def clock_at(age, remembered=2, born=0):
    return Clock(jnp.int32(age), jnp.float32(born), jnp.float32([remembered, 0]))


def window_of(part, state, terms):
    """The part's state after one block for each of the terms, and a clock that remembers them all."""
    for term in terms:
        state = part.update(state, jnp.float32(term), clock_at(0))
    return state, clock_at(len(terms), len(terms))


def sums_of(rule, block, episodic):
    return returns.block_sums(rule, block, returns.walked_back(rule, block, episodic), episodic)


def test_the_window_holds_the_latest_blocks_and_forgets_the_rest_exactly():
    def block(carry, term):
        clock = Window(share=0.25).tick(carry[0])
        sums = clock.plus(carry[1], term)
        return (clock, sums), (clock.remembered, clock.total(sums))

    terms = np.float32([1e12, *range(1, 400)])
    start = Clock.start(jnp.float32(0)), no_terms(terms[0])
    counts, totals = map(np.asarray, jax.lax.scan(block, start, terms)[1])
    for age in range(10, 400):
        assert totals[age] == terms[age + 1 - int(counts[age]) : age + 1].sum()
        assert 0.2 * age <= counts[age] <= 0.45 * age + 2


@pytest.mark.parametrize(
    ("visits", "odds"),
    [
        ([999, 999, 999], [0.05] * 3),  # The floor, at t = 4.
        ([2249, 374, 374], [0.05 / 2.25**0.5, 0.05 / 0.375**0.5, 0.05 / 0.375**0.5]),
        ([15e5, 15e5, 0], [0.05 / 1.5**0.5, 0.05 / 1.5**0.5, 50]),
    ],
)
def test_exploration_is_greater_at_rare_messages(visits, odds):
    policy = np.float32([[1, 0]] * 3)
    behaviour = Exploration(floor=0.1).behaviour(policy, UNIFORM, jnp.float32(visits), clock_at(399))
    other = np.divide(odds, np.add(odds, 1)) / 2
    np.testing.assert_allclose(behaviour, np.column_stack([1 - other, other]), rtol=1e-5)


@pytest.mark.long
@pytest.mark.parametrize("target", ["plain", "wide"])
@pytest.mark.parametrize("episodic", [False, True])
def test_a_blocks_returns_equal_a_literal_sum_for_each_step(episodic, target):
    rng, length = np.random.default_rng(0), 100
    seen, actions = rng.integers(3, size=length + 1), rng.integers(2, size=length)
    rewards, done = np.float32(rng.normal(size=length)), (rng.random(length) < 0.1) & episodic
    rule = returns.Rule(*map(jnp.float32, ([0, 0.5, 0.8, 0.9, 0.99], 0.3, 0, rng.normal(size=3), rng.random((3, 2)))))
    discounts, value, weights = (np.array(own, float) for own in (rule.discounts, rule.baseline, rule.weights))
    tails, fresh = np.zeros((5, 3, 2)), np.zeros((3, 2))
    for step in range(length):
        tail, reach = 0, np.ones(5)
        for later in range(step + 1, length + 1):
            if done[later - 1]:
                reach = 0 * reach
            elif later == length:
                tail += reach * value[seen[later]]
            else:
                paid = weights[seen[later], actions[later]] * (rewards[later] - 0.3)
                tail += reach * ((1 - discounts) * value[seen[later]] + discounts * paid)
            reach = reach * discounts
        tails[:, seen[step], actions[step]] += tail
        fresh[seen[step], actions[step]] += reach[-1]
    with xla.tracing_for(target):
        block = Transition(seen[:-1], actions, rewards, seen[1:], done)
        sums = jax.jit(lambda *given: sums_of(*given, episodic))(rule, block)
    np.testing.assert_allclose(sums.tails, tails, atol=1e-4)
    np.testing.assert_allclose(sums.fresh, fresh, atol=1e-4)
    np.testing.assert_allclose(sums.rewards.ravel(), np.bincount(2 * seen[:-1] + actions, rewards - 0.3), atol=1e-4)
    assert sums.passed == pytest.approx((weights[seen[:-1], actions] * (rewards - 0.3)).sum(), abs=1e-4)
    assert (sums.visits.sum(), sums.ticks) == (length, done.sum() or length)


@pytest.mark.long
def test_the_critics_gradient_is_unbiased_whatever_its_baseline():
    """In a bandit the paper's gradient is μ (Q - V) a step. A wrong V must change only the noise."""
    rng, lanes, length = np.random.default_rng(0), 40_000, 4
    chances, means = np.float32([0.7, 0.2, 0.1]), np.float32([1, 3, -2])
    actions, nowhere = rng.choice(3, (length, lanes), p=chances), np.zeros((length, lanes), int)
    block = Transition(nowhere, actions, jnp.float32(means[actions] + rng.normal(size=actions.shape)), nowhere)
    behaviour = jnp.broadcast_to(chances[None, :, None], (1, 3, lanes))
    zero, ones = jnp.zeros(lanes), jnp.ones_like(behaviour)
    state = Critic().init(behaviour)._replace(value=zero[None] + 2, unit=zero + 1)
    sums = sums_of(returns.Rule(jnp.zeros((5, lanes)), zero, zero, zero[None], ones), block, False)
    gradients = Critic().gradients(state, sums, 0 * ones, behaviour, ones)
    assert_mean(gradients[0, 0].T, length * chances**0.5 * (means - chances @ means), resolution=0.2)
    np.testing.assert_allclose(gradients[1:], 0, atol=1e-4)


@pytest.mark.long
def test_an_increment_is_trusted_by_its_own_rows_evidence():
    gradients = np.random.default_rng(0).normal(size=(200, 5, 3, 2))
    gradients[:, :, 2] *= 1000  # An idle row, whose noise must not drown the others' evidence.
    gradients[::2] = -gradients[1::2]
    gradients[:, 3, 0] += [1, -1]
    horizon = Horizon(first=1)
    state, clock = window_of(horizon, horizon.init(UNIFORM), gradients)
    trust = horizon.trust(state, clock._replace(age=jnp.int32(99)))[..., 0]
    assert trust[3, 0] > 0.95
    np.testing.assert_allclose(trust.at[3, 0].set(0).T, [[1, 0, 0, 0, 0]] * 3, atol=1e-6)


@pytest.mark.parametrize(("age", "first", "rungs"), [(99, 4, 3), (99, 8, 4), (100 * 2**16 - 1, 4, 4)])
def test_the_horizon_that_needs_no_evidence_grows_as_the_fourth_root(age, first, rungs):
    """At t = 1 the ladder is 1, 2, 4, 8, 16, and at t = 2¹⁶ it is 1, 4, 16, 64, 256."""
    horizon = Horizon(ratio=2, first=first)
    np.testing.assert_allclose(
        horizon.trust(horizon.init(UNIFORM), clock_at(age))[:, 0, 0], np.arange(5) < rungs, atol=1e-5
    )


def test_the_scale_is_pooled_by_visits_and_ignores_a_penalty_that_was_given_up():
    gradient = np.array([[3, 1e9], [4, 4], [0, 0]])
    policy, visits = np.float32([[1, 0], [0.5, 0.5], [0.5, 0.5]]), np.float32([59, 39, 2])
    state, clock = window_of(Scale(), Scale().init(UNIFORM), [gradient, -gradient])
    wanted = np.sqrt(gradient**2 + 2 * (9 + 16) / 100 * (visits[:, None] + 1))
    np.testing.assert_allclose(Scale(pooling=2).scale(state, policy, visits, clock), wanted, rtol=1e-5)


@given(st.integers(0, 10**6))
def test_a_step_is_the_nearest_policy_in_its_own_metric(seed):
    rng, uniform = np.random.default_rng(seed), np.full((1, 4), 0.25, np.float32)
    policy, behaviour = np.float32(rng.dirichlet(np.ones(4), (2, 1)))
    gradient, scale = np.float32([5 * rng.normal(size=(1, 4)), rng.uniform(0.3, 3, (1, 4))])
    step = Step(length=0.2, patience=100, pull=4, head_start=100)
    moved = step.update(policy, gradient, scale, behaviour, uniform, clock_at(240, born=60))
    pace = ((4 * behaviour) ** 0.25 / scale)[0]
    point, metric = 0.99 * policy[0] + 0.01 / 4 + 0.1 * pace * gradient[0], pace * np.sqrt(behaviour[0])
    level = optimize.brentq(lambda level: (point - level * metric).clip(0).sum() - 1, -1e4, 1e4)
    np.testing.assert_allclose(moved[0], point - level * metric, atol=1e-4)


def test_noise_alone_leads_no_further_from_the_uniform_policy_as_time_goes_on():
    """With x ← (1 - p / n) x + ε z and ε² = c / n, the variance of x settles at c / (2 p)."""
    uniform, step = jnp.full((1, 2, 1000), 0.5), Step(length=0.02, patience=10, pull=1.5, head_start=10)

    def block(point, given):
        push = jnp.stack([given[1], -given[1]])[None]
        return step.update(point, push, 2 * uniform, uniform, uniform, clock_at(given[0])), point[0, 0] - 0.5

    noise = np.float32(np.random.default_rng(0).normal(size=(2000, 1000)))
    away = jax.lax.scan(block, uniform, (jnp.arange(2000), noise))[1]
    assert_mean(np.array(away[np.array([200, -1])]).T ** 2, [0.004 / 3] * 2, resolution=0.0005)


def test_an_action_below_zero_must_climb_back_before_it_is_taken():
    push, step = np.float32([[-1, 1]]), Step(length=0.1, pull=0)
    free, below = (
        step.update(np.float32([[1, depth]]), push, 1 + 0 * push, UNIFORM[:1], UNIFORM[:1], clock_at(0))
        for depth in (0, -1)
    )
    np.testing.assert_allclose([free[0], below[0]], [[0.9, 0.1], [1, -0.8]], atol=1e-6)


def test_the_report_keeps_a_small_steady_share_and_drops_what_only_noise_lifts():
    points = [[[0.99, 0.01, -0.2]]] * 7 + [[[0.69, 0.01, 0.3]]] * 3
    state, clock = window_of(Report(), Report().init(np.ones((1, 3), np.float32)), points)
    reported = Report().policy(state, np.float32(points[-1]), clock)
    np.testing.assert_allclose(reported, [[0.9 / 0.91, 0.01 / 0.91, 0]], rtol=1e-5)


@pytest.mark.long
def test_challengers_start_at_every_offered_corner_equally_often():
    lanes = 4000
    uniform = jnp.broadcast_to(jnp.float32([[0.5, 0, 0.5], [1 / 3] * 3])[..., None], (2, 3, lanes))
    drawn = np.asarray(Challengers().draw(uniform, uniform, 1, jnp.arange(lanes, dtype="uint32")))
    assert set(np.unique(drawn)) == {0, 1} and not drawn[0, 1].any()
    both = np.einsum("al,bl->lab", *drawn)
    assert_mean(both, np.outer(uniform[0, :, 0], uniform[1, :, 0]), resolution=0.03)


@pytest.mark.long
def test_a_challengers_common_message_keeps_its_memory_and_a_rare_one_writes_any():
    lanes, uniform = 4000, jnp.full((4, 6, 4000), 1 / 6)  # Two messages and three actions, with a memory of 2.
    visits = jnp.float32([1e7, 1e7, 0, 0])[:, None] * jnp.ones(lanes)
    drawn = Challengers().draw((visits[:, None] + 1) * uniform, uniform, 2, jnp.arange(lanes, dtype="uint32"))
    writes_1 = np.asarray(drawn).reshape(4, 3, 2, lanes).sum(axis=1)[:, 1].T
    np.testing.assert_allclose(writes_1, writes_1.round(), atol=1e-6)
    assert_mean(writes_1, [0, 1, 0.5, 0.5], resolution=0.04)


def test_the_lead_of_an_equal_challenger_is_about_standard_normal():
    rng, lanes = np.random.default_rng(0), 4000

    def earnings(blocks):
        found = Record(*jnp.zeros((4, lanes)))
        for ticks in rng.integers(50, 150, (blocks, lanes)):
            found = found.plus(jnp.float32(rng.normal(7 * ticks, 3 * ticks**0.5)), jnp.float32(ticks))
        return found

    challenger, champion = earnings(4), earnings(60)
    lead = (challenger.value(False) - champion.value(False)) / challenger.error(champion, False)
    assert_mean(lead, 0, resolution=0.1)
    assert 0.85 < np.std(lead) < 1.1


def test_the_families_best_values_are_those_of_the_search():
    for family in families.FAMILIES:
        model, objective, best, *_ = families.FAMILIES[family](np.random.default_rng(0), 0.1)
        if best is None:
            continue
        assert exact.solve(model, objective, effort=0.2).best.value == pytest.approx(best, rel=1e-6), family


def swept(learner, steps=20_000, **options):
    return jaxpomdp.sweep("4x3", learner, 8, steps, test_steps=0, record_at=[], **options)


@pytest.mark.long
def test_the_default_is_its_parts():
    default, trials = (swept(learner, 12_000).policy for learner in (Default(), Trials()))
    # They are two compilations, which may round otherwise.
    assert (
        np.median(np.abs(trials - default).max(axis=(1, 2))) < 1e-4 < np.median(np.abs(default - 0.25).max(axis=(1, 2)))
    )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Blended(Report):
    doubt: float = 0.0

    def policy(self, state, latest, clock):
        return (1 - self.doubt) * super().policy(state, latest, clock) + self.doubt / latest.shape[1]


@pytest.mark.long
def test_a_part_is_swapped_swept_and_resumed(tmp_path):
    learner = Ascent(report=Blended(doubt=[0, 1]), step=Step(length=[0.05, 0.1]))
    swept(learner, 5000, out=tmp_path)
    result = swept(learner, out=tmp_path)
    assert_same_result(result, swept(learner))
    assert list(result.axes) == ["step.length", "report.doubt", "seed"]
    assert (result.policy[:, 1] == 0.25).all() and np.median(result.score[:, 0]) > 0.5
    with pytest.raises(ValueError, match="report"):
        swept(dataclasses.replace(learner, report=Report()), 30_000, out=tmp_path)


class Counts(NamedTuple):
    logits: Any
    pending: Any = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Greedily(Blockwise):
    """A softmax that climbs each step's own reward, and proposes its likeliest action."""

    def started(self, policy, blocks):
        return Counts(jnp.log(policy + 0.01))

    def behaviour(self, state):
        return jax.nn.softmax(state.logits, axis=1)

    def policy(self, state):
        return jnp.float32(state.logits == state.logits.max(axis=1, keepdims=True))

    def rule(self, state):
        zero = 0 * state.logits[0, 0]
        return returns.Rule(jnp.stack([zero] * 5), zero, zero, 0 * state.logits[:, 0], 1 + 0 * state.logits)

    def learn_from_sums(self, state, sums):
        sums = returns.added_up(sums, self.outline.copies, state.logits.shape[2:])
        return Counts(state.logits + 0.02 * sums.rewards / (sums.visits + 1))


@pytest.mark.long
def test_trials_keep_any_ascent_from_handing_in_a_policy_that_jams():
    """Freeing the machine costs, so this ascent proposes never to do it, which earns 0."""
    model, objective, *_ = families.jam(0.002, 1, None)
    alone, tried = (
        jaxpomdp.sweep(model, learner, 8, 10**6, objective=objective, test_steps=0, record_at=[]).value
        for learner in (Greedily(), Trials(ascent=Greedily()))
    )
    assert np.abs(alone).max() < 1e-6 and np.median(tried) > 0.5
    with pytest.raises(TypeError, match="Blockwise"):
        swept(Trials(ascent=Online()))


def test_a_parts_setting_is_held_to_its_range():
    with pytest.raises(ValueError, match=r"ascent\.exploration\.floor must be from"):
        swept(Trials(ascent=Ascent(exploration=Exploration(floor=2))))
