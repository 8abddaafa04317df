"""Searching for the best memoryless policy. The problem is NP-hard, so what is found is a lower bound."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from jaxpomdp.checks.arguments import whole_number
from jaxpomdp.exact.ascents import ASCENT_STEPS, ascend, polish
from jaxpomdp.exact.budget import Budget, Clock
from jaxpomdp.exact.chain import Chain, Policies, chain_of
from jaxpomdp.exact.evaluation import objective_of, tables_for
from jaxpomdp.exact.outcomes import outcomes
from jaxpomdp.models.model import Model
from jaxpomdp.objectives import Choice, Objective

ROUNDS = 2
POLISHED = 8
NEARLY_UNDISCOUNTED = Objective("discounted", 1 - 1e-7)


class Found(NamedTuple):
    value: float  # Under the objective searched for.
    policy: Float[np.ndarray, "messages actions"]
    exhaustive: bool = False  # Every policy of the class was tried, so this one is the best.


def best_policy(
    model: Model,
    discount: float | None = None,
    *,
    objective: Choice = None,
    ascents: int = 512,
    seconds: float = 20.0,
    seed: int = 0,
    starts: ArrayLike | None = None,
    clock: Clock | None = None,
) -> Found:
    """The best stochastic policy that many projected gradient ascents find, run side by side.

    Args:
        discount, objective: what to maximise. With neither it is the average reward of the model as written.
        ascents: how many to run in each of two rounds. Fewer run if `seconds` is too short. With 0, only polish.
        seconds: sizes the search by what it would take on a typical core. The clock plays no part.
        starts: policies to improve on as well. The result is no worse than any of them.
    """
    chain = guide = chain_of(model, objective_of(model, objective, discount))
    uniform, rng = chain.uniform[None], np.random.default_rng(seed)
    if not np.isfinite(outcomes(chain, uniform).value[0]):  # Then no policy that tries everything has a gradient.
        guide = chain_of(model, NEARLY_UNDISCOUNTED)
    budget = Budget(seconds, chain.cost, clock)
    count = int(np.clip(budget.units / (3 * ROUNDS * ASCENT_STEPS), 1, max(1, 2**22 // uniform.size)))
    count = min(count, whole_number("ascents", ascents, least=0))
    given = leaders = uniform if starts is None else tables_for(model, starts).reshape(-1, *uniform.shape[1:])
    for attempt in range(ROUNDS * (count > 0)):
        policies = _random_policies(chain, model.memory_size, count, rng)
        if attempt == 0:
            policies[0] = uniform
        else:  # Neighbouring maxima are found by keeping some rows of a leader.
            kept = rng.random((count, model.num_messages, 1)) < rng.random((count, 1, 1))
            policies = np.where(kept, 0.999 * rng.choice(leaders, count) + 0.001 * uniform, policies)
        if not (attempt and budget.expired):
            leaders = _best(guide, np.concatenate([leaders, ascend(guide, policies, budget)]), min(count, POLISHED))
    polished = polish(guide, leaders, budget)
    # The floor goes if that loses nothing but rounding.
    bare = np.where(polished < 1e-6, 0, polished)
    candidates = np.concatenate([bare / bare.sum(axis=-1, keepdims=True), polished, given])
    values, magnitudes, *_ = outcomes(chain, candidates)
    best = np.argmax(values >= values.max() - 1e-13 * magnitudes[values.argmax()])
    return Found(float(values[best]), candidates[best])


def _random_policies(chain: Chain, memory: int, count: int, rng: np.random.Generator) -> Policies:
    """Narrow maxima are found from near the corners. With memory, half the starts are sparse controllers instead.

    A memory that is written at random tells nothing, so no gradient leads to reading it. In those starts each row
    writes one memory state, most often the one that it read, and the actions are left open.
    """
    shape = (count, *chain.offered.shape)
    weights = rng.gamma(rng.choice([0.03, 0.1, 1.0], (count, 1, 1)), size=shape) + 1e-100
    if memory > 1:
        keeps = rng.random((*shape[:2], 1)) < rng.uniform(0.3, 1, (count, 1, 1))
        written = np.where(keeps, np.arange(shape[1])[:, None] % memory, rng.integers(memory, size=keeps.shape))
        weights[1::2] = (written == np.arange(shape[2]) % memory)[1::2]
    weights *= chain.offered
    return 0.999 * weights / weights.sum(axis=-1, keepdims=True) + 0.001 * chain.uniform


def _best(chain: Chain, policies: Policies, count: int) -> Policies:
    return policies[np.argsort(-outcomes(chain, policies).value, kind="stable")[:count]]


def best_deterministic_policy(
    model: Model,
    discount: float | None = None,
    *,
    objective: Choice = None,
    seconds: float = 5.0,
    seed: int = 0,
    near: ArrayLike | None = None,
    clock: Clock | None = None,
) -> Found:
    """The best policy with one action per message: of all of them if `seconds` allows, else by local search.

    The local search changes one message's action at a time, first from the rounding of the policy `near`.
    """
    chain = chain_of(model, objective_of(model, objective, discount))
    budget, (messages, actions) = Budget(seconds, chain.cost, clock), chain.offered.shape
    # A choice counts among the actions that its message offers. Messages that never occur keep their first.
    menu, seen = np.argsort(~chain.offered, axis=1, kind="stable"), np.unique(chain.shown.indices)
    options = chain.offered.sum(axis=1)[seen]
    best_value, best_choice = -np.inf, np.zeros(len(seen), int)

    def tables(choices: np.ndarray) -> Policies:
        chosen = np.tile(menu[:, :1], (len(choices), 1, 1))
        chosen[:, seen, 0] = menu[seen, choices]
        return (chosen == np.arange(actions)).astype(float)

    def try_all(choices: np.ndarray) -> np.ndarray:
        nonlocal best_value, best_choice
        values = outcomes(chain, tables(choices)).value
        budget.spent += len(choices)
        if values.max() > best_value:
            best_value, best_choice = values.max(), choices[values.argmax()]
        return values

    batch = int(np.clip(min(budget.units / 20, 2**22 / (messages * actions)), 1, 4096))
    if np.log(options).sum() <= np.log(max(budget.units, 1)):
        count = options.prod()
        while budget.spent < count and not (budget.spent and budget.expired):
            try_all(
                np.arange(budget.spent, min(budget.spent + batch, count))[:, None]
                // (options.cumprod() // options)
                % options
            )
        return Found(float(best_value), tables(best_choice[None])[0], bool(budget.spent == count))
    rng, (places, others) = np.random.default_rng(seed), np.nonzero(np.arange(actions) < options[:, None])
    choice = best_choice if near is None else np.take_along_axis(tables_for(model, near), menu, 1)[seen].argmax(axis=-1)
    value = try_all(choice[None])[0]
    while budget.spent < budget.units / 2 and not budget.expired:
        tried = rng.permutation(len(places))[:batch, None]
        neighbours = np.where(np.arange(len(seen)) == places[tried], others[tried], choice)
        values = try_all(neighbours)
        if values.max() > value:
            choice, value = neighbours[values.argmax()], values.max()
        else:  # A local maximum: shake the best policy so far, by anything from a little to all of it.
            shaken = rng.random(len(seen)) < rng.random()
            choice, value = np.where(shaken, rng.integers(options), best_choice), -np.inf
    return Found(float(best_value), tables(best_choice[None])[0])
