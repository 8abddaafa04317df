"""Projected gradient ascents on exact values, side by side."""

import numpy as np

from jaxpomdp.exact.budget import Budget
from jaxpomdp.exact.chain import Chain, Policies
from jaxpomdp.exact.outcomes import slopes

ASCENT_STEPS = 80
POLISH_STEPS = 300
# Ascent keeps every action this likely. At exactly 0 a chain can split, and its gradient then says nothing.
LEAST_FLOOR = 1e-9


def project(points: Policies, floor: Policies, offered: np.ndarray) -> Policies:
    """The nearest policies that give each offered action at least its floor, and the others nothing."""
    above = np.where(offered, points - floor, -np.inf)
    above = np.maximum(above - above.max(axis=-1, keepdims=True), -2)  # Anything further down ends at its floor too.
    mass = 1 - floor.sum(axis=-1, keepdims=True)
    levels = (np.cumsum(-np.sort(-above), axis=-1) - mass) / np.arange(1, above.shape[-1] + 1)
    return floor + np.maximum(above - levels.max(axis=-1, keepdims=True), 0)


def _advantages(chain: Chain, policies: Policies, budget: Budget) -> tuple[np.ndarray, Policies, Policies]:
    """The values; Q - V, which is the gradient with all messages given the same pace; and each floor's share.

    An action that loses far more than the policy earns gets a lower floor, or what it loses there would drown the rest.
    """
    budget.spent += 2 * len(policies)
    value, magnitude, gradient, visits = slopes(chain, policies, rough=True)
    advantage = np.nan_to_num(gradient / np.maximum(visits, 1e-12 * visits.max(axis=1, keepdims=True)))
    loss = advantage.max(axis=-1, keepdims=True) - advantage
    share = np.minimum(100 * magnitude[:, None, None], loss + 1e-300) / (loss + 1e-300)
    return value, advantage, share.clip(min=1e-30) * chain.offered * min(1, 100 / chain.num_actions)


def ascend(chain: Chain, policies: Policies, budget: Budget) -> Policies:
    """Steps of a set length with momentum, which cross plateaus and ridges that a line search would crawl along."""
    velocity, size = np.zeros_like(policies), np.zeros((*policies.shape[:2], 1))
    steps = int(np.clip(budget.units / (6 * len(policies)), 5, ASCENT_STEPS))
    for progress in np.arange(steps) / steps:
        if budget.expired:
            break
        _, advantage, share = _advantages(chain, policies, budget)
        useful = np.abs(np.where(advantage > 0, advantage, advantage * policies)).max(axis=-1, keepdims=True)
        # A hopeless action sets no scale, and nor for long does a loss that has been left behind.
        size = np.maximum(np.minimum(0.8 * size, 100 * useful.max(axis=1, keepdims=True)), useful)
        scale = size + 0.1 * size.mean(axis=1, keepdims=True) + 1e-300
        velocity = 0.5 * velocity + np.clip(advantage, -1e3 * scale, 1e3 * scale) / scale
        length = 0.002 + 0.049 * (1 + np.cos(np.pi * progress))
        policies = project(policies + length * velocity, 1e-3 * 0.01**progress * share, chain.offered)
    return policies


def polish(chain: Chain, policies: Policies, budget: Budget) -> Policies:
    """Steps that are kept only if they gain, each ascent with a length of its own."""
    policies = project(policies, np.broadcast_to(1e-30 * chain.offered, policies.shape), chain.offered)
    if budget.expired:
        return policies
    values, advantage, share = _advantages(chain, policies, budget)
    length = 0.01 / (np.abs(advantage * policies).max(axis=(1, 2)) + advantage.max(axis=(1, 2)) + 1e-300)
    for _ in range(POLISH_STEPS):
        with np.errstate(over="ignore"):
            step = np.clip(length[:, None, None] * advantage, -1e6, 1e6)
        tried = project(policies + step, np.minimum(LEAST_FLOOR * share, policies), chain.offered)
        if budget.expired or np.abs(tried - policies).max() < 1e-10:
            break
        found = _advantages(chain, tried, budget)
        gained = found[0] > values
        for kept, new in zip((policies, values, advantage, share), (tried, *found), strict=True):
            kept[gained] = new[gained]
        length = np.minimum(length * np.where(gained, 1.6, 0.3), 1e300)
    return policies
