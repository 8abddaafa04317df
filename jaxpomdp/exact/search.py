"""Searching for the best memoryless policy. The problem is NP-hard, so what is found is a lower bound."""

from typing import NamedTuple

import jax
import numpy as np
import optax
from jaxtyping import Float
from numpy.typing import ArrayLike

from jaxpomdp.checks.arguments import checked_policy, whole_number
from jaxpomdp.exact.budget import Budget, Clock
from jaxpomdp.exact.chain import Chain, Policies, chain_of
from jaxpomdp.exact.evaluation import checked_discount, rate_and_gradient
from jaxpomdp.models.model import Model
from jaxpomdp.simplex import project

ROUNDS = 2
ASCENT_STEPS = 80
POLISH_STEPS = 300
POLISHED = 8
# Ascent keeps every action this likely. At exactly 0 a chain can split, and its gradient then says nothing.
LEAST_FLOOR = 1e-9


class Found(NamedTuple):
    value: float  # The average reward, or the discounted value.
    policy: Float[np.ndarray, "messages actions"]
    exhaustive: bool = False  # Every policy of the class was tried, so this one is the best.


def best_policy(
    model: Model,
    discount: float | None = None,
    *,
    ascents: int = 512,
    seconds: float = 20.0,
    seed: int = 0,
    starts: ArrayLike | None = None,
    clock: Clock | None = None,
) -> Found:
    """The best stochastic policy that many projected gradient ascents find, run side by side.

    Args:
        discount: maximise the discounted value from the start, not the average reward.
        ascents: how many to run in each of two rounds. Fewer run if `seconds` is too short.
        seconds: sizes the search by what it would take on a typical core. The clock plays no part.
        starts: policies to improve on as well. The result is no worse than any of them.
    """
    chain, gamma = chain_of(model), 1 if discount is None else checked_discount(discount)
    budget, shape = Budget(seconds, chain.cost, clock), (model.num_messages, model.num_actions)
    count = int(np.clip(budget.units / (3 * ROUNDS * ASCENT_STEPS), 1, whole_number("ascents", ascents)))
    count = min(count, max(1, 2**22 // (shape[0] * shape[1])))
    rng, uniform = np.random.default_rng(seed), np.full((1, *shape), 1 / shape[1])
    leaders = uniform if starts is None else checked_policy(starts, *shape).reshape(-1, *shape)
    with jax.enable_x64(True), jax.default_device(jax.local_devices(backend="cpu")[0]):
        for attempt in range(ROUNDS):
            # Narrow maxima are found from near the corners, and neighbouring ones by keeping some rows of a leader.
            policies = rng.gamma(rng.choice([0.03, 0.1, 1.0], (count, 1, 1)), size=(count, *shape)) + 1e-100
            policies = 0.999 * policies / policies.sum(axis=-1, keepdims=True) + 0.001 * uniform
            if attempt == 0:
                policies[0] = uniform
            else:
                kept = rng.random((count, shape[0], 1)) < rng.random((count, 1, 1))
                policies = np.where(kept, 0.999 * rng.choice(leaders, count) + 0.001 * uniform, policies)
            if not (attempt and budget.expired):
                climbed = _ascend(chain, policies, gamma, budget)
                leaders = _best(chain, np.concatenate([leaders, climbed]), gamma, min(count, POLISHED))
        polished = _polish(chain, leaders, gamma, budget)
    # The floor goes if that loses nothing but rounding.
    bare = np.where(polished < 1e-6, 0, polished)
    candidates = np.concatenate([bare / bare.sum(axis=-1, keepdims=True), polished, leaders[:1]])
    rates = chain.reward_rate(candidates, gamma)
    best = np.argmax(rates >= rates.max() - 1e-13 * np.abs(chain.reward).max())
    return Found(_reported(rates[best], gamma), candidates[best])


def _reported(rate: float, discount: float) -> float:
    return float(rate if discount == 1 else rate / (1 - discount))


def _best(chain: Chain, policies: Policies, discount: float, count: int) -> Policies:
    return policies[np.argsort(-chain.reward_rate(policies, discount), kind="stable")[:count]]


def _advantages(chain: Chain, policies: Policies, discount: float, budget: Budget) -> tuple[np.ndarray, Policies]:
    """Reward rates, and Q(m, a) - V(m): the gradient with rare messages given the same pace as common ones."""
    budget.spent += 2 * len(policies)
    parts = zip(*(rate_and_gradient(chain, batch, discount) for batch in chain.batches(policies)), strict=True)
    rates, slope, probability = map(np.concatenate, parts)
    return rates, np.nan_to_num(slope / np.maximum(probability, 1e-12))


_ascent = optax.sgd(optax.cosine_decay_schedule(0.1, ASCENT_STEPS, alpha=0.02), momentum=0.5)
_floor = optax.exponential_decay(1e-3, ASCENT_STEPS, 1e-2)


@jax.jit
def _ascent_step(policies: jax.Array, direction: jax.Array, state: optax.OptState, step: int) -> tuple:
    updates, state = _ascent.update(-direction, state)
    return project(optax.apply_updates(policies, updates), _floor(step)), state


def _ascend(chain: Chain, policies: Policies, discount: float, budget: Budget) -> Policies:
    """Steps of a set length, which cross plateaus and ridges that a line search would crawl along."""
    state, size = _ascent.init(policies), np.zeros((*policies.shape[:2], 1))
    for step in range(ASCENT_STEPS):
        if budget.expired:
            break
        advantage = _advantages(chain, policies, discount, budget)[1]
        useful = np.where(advantage > 0, advantage, advantage * policies)  # A hopeless action sets no scale.
        size = np.maximum(0.8 * size, np.abs(useful).max(axis=-1, keepdims=True))
        scale = size + 0.1 * size.mean(axis=1, keepdims=True) + 1e-300
        moved, state = _ascent_step(policies, np.clip(advantage / scale, -1e3, 1e3), state, step)
        policies = np.asarray(moved)
    return policies


def _polish(chain: Chain, policies: Policies, discount: float, budget: Budget) -> Policies:
    """Steps that are kept only if they gain, each ascent with a length of its own."""
    policies = np.array(project(policies, LEAST_FLOOR))
    if budget.expired:
        return policies
    rates, advantage = _advantages(chain, policies, discount, budget)
    length = 0.01 / (np.abs(advantage).max(axis=(1, 2)) + 1e-300)
    for _ in range(POLISH_STEPS):
        tried = np.asarray(project(policies + length[:, None, None] * advantage, LEAST_FLOOR))
        if budget.expired or np.abs(tried - policies).max() < 1e-10:
            break
        new_rates, new_advantage = _advantages(chain, tried, discount, budget)
        gained = new_rates > rates
        policies[gained], rates[gained], advantage[gained] = tried[gained], new_rates[gained], new_advantage[gained]
        length = np.minimum(length * np.where(gained, 1.6, 0.3), 1e300)
    return policies


def best_deterministic_policy(
    model: Model,
    discount: float | None = None,
    *,
    seconds: float = 5.0,
    seed: int = 0,
    near: ArrayLike | None = None,
    clock: Clock | None = None,
) -> Found:
    """The best policy with one action per message: of all of them if `seconds` allows, else by local search.

    The local search changes one message's action at a time, first from the rounding of the policy `near`.
    """
    chain, gamma = chain_of(model), 1 if discount is None else checked_discount(discount)
    budget, messages, actions = Budget(seconds, chain.cost, clock), model.num_messages, model.num_actions
    seen = np.unique(chain.shown.indices)
    best_rate, best_choice, solved = -np.inf, np.zeros(len(seen), int), 0

    def tables(choices: np.ndarray) -> Policies:
        chosen = np.zeros((len(choices), messages, 1), int)
        chosen[:, seen, 0] = choices
        return (chosen == np.arange(actions)).astype(float)

    def try_all(choices: np.ndarray) -> np.ndarray:
        nonlocal best_rate, best_choice, solved
        rates, solved = chain.reward_rate(tables(choices), gamma), solved + len(choices)
        if rates.max() > best_rate:
            best_rate, best_choice = rates.max(), choices[rates.argmax()]
        return rates

    batch = int(np.clip(min(budget.units / 20, 2**22 / (messages * actions)), 1, 4096))
    exhaustive = len(seen) * np.log(actions) <= np.log(max(budget.units, 1))
    if exhaustive:
        count = actions ** len(seen)
        while solved < count and not (solved and budget.expired):
            try_all(np.arange(solved, min(solved + batch, count))[:, None] // actions ** np.arange(len(seen)) % actions)
        exhaustive = solved == count
    else:
        rng = np.random.default_rng(seed)
        choice = best_choice if near is None else checked_policy(near, messages, actions)[seen].argmax(axis=-1)
        rate = try_all(choice[None])[0]
        while solved < budget.units / 2 and not budget.expired:
            where, what = np.divmod(rng.permutation(len(seen) * actions)[:batch], actions)
            neighbours = np.where(np.arange(len(seen)) == where[:, None], what[:, None], choice)
            rates = try_all(neighbours)
            if rates.max() > rate:
                choice, rate = neighbours[rates.argmax()], rates.max()
            else:  # A local maximum: shake the best policy so far, by anything from a little to all of it.
                shaken = rng.random(len(seen)) < rng.random()
                choice, rate = np.where(shaken, rng.integers(actions, size=len(seen)), best_choice), -np.inf
    return Found(_reported(best_rate, gamma), tables(best_choice[None])[0], bool(exhaustive))
