"""Exact values of given policies. Every function takes policy[..., message, action] and works in float64."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike
from scipy import sparse

from jaxpomdp.checks.arguments import checked_policy
from jaxpomdp.exact.chain import Chain, Policies, chain_of, total_over_nodes
from jaxpomdp.models.model import Model

PerPolicy = Float[np.ndarray, "*policies"]
PolicyTable = Float[np.ndarray, "*policies messages actions"]


class Values(NamedTuple):
    """The paper's relative values. They are NaN for a message that the policy meets only finitely often."""

    average_reward: PerPolicy
    message_probability: Float[np.ndarray, "*policies messages"]  # P(m)
    message_value: Float[np.ndarray, "*policies messages"]  # V(m)
    action_value: PolicyTable  # Q(m, a)
    state_value: Float[np.ndarray, "*policies states"]  # V(s)
    state_action_value: Float[np.ndarray, "*policies states actions"]  # Q(s, a)

    @property
    def advantage(self) -> PolicyTable:
        return self.action_value - self.message_value[..., None]


def uniform_policy(model: Model) -> Float[np.ndarray, "messages actions"]:
    return np.full((model.num_messages, model.num_actions), 1 / model.num_actions)


def average_reward(model: Model, policy: ArrayLike) -> PerPolicy:
    """The long-run reward per step from the start distribution, as a Cesàro limit."""
    chain = chain_of(model)
    return _each(model, chain, policy, lambda batch: (chain.reward_rate(batch),))[0]


def discounted_value(model: Model, policy: ArrayLike, discount: float | None = None) -> PerPolicy:
    """E Σ γᵗ r_t from the start, with the first reward undiscounted. The default γ is the model's own."""
    chain, gamma = chain_of(model), checked_discount(model.discount if discount is None else discount)
    return _each(model, chain, policy, lambda batch: (chain.reward_rate(batch, gamma) / (1 - gamma),))[0]


def stationary_distribution(model: Model, policy: ArrayLike) -> Float[np.ndarray, "*policies states"]:
    """P(s): the long-run share of steps in each state, from the start distribution."""
    chain = chain_of(model)
    to_states = _to_states(model, chain)
    return _each(model, chain, policy, lambda batch: ((to_states @ chain.solve(batch)[0].occupancy).T,))[0]


def state_given_message(model: Model, policy: ArrayLike) -> Float[np.ndarray, "*policies messages states"]:
    """P(s | m) in the long run. A message of probability 0 has a row of NaN."""
    chain = chain_of(model)
    to_states = _to_states(model, chain)

    def compute(batch: Policies) -> tuple[np.ndarray]:
        joint = np.zeros((len(batch), model.num_messages, model.num_states))
        for index, occupancy in enumerate(chain.solve(batch)[0].occupancy.T):
            joint[index] = (to_states @ chain.shown.multiply(occupancy[:, None])).T.toarray()
        return (_ratio_or_nan(joint, joint.sum(axis=-1, keepdims=True)),)

    return _each(model, chain, policy, compute)[0]


def return_per_episode(model: Model, policy: ArrayLike) -> PerPolicy:
    """Long-run reward over long-run episodes, for a model from `with_restarts`. NaN if episodes stop ending."""
    if not model.has_episodes:
        raise ValueError(f"{model.name} has no episodes. Use with_restarts(model), or with_restarts(model, steps).")
    return rates(model, policy)[1]


def rates(model: Model, policy: ArrayLike) -> tuple[PerPolicy, PerPolicy]:
    """The average reward and the return per episode from one solve."""
    chain = chain_of(model)
    last = np.zeros(model.num_states, bool)
    for marks in model.ends, model.cuts:
        last |= False if marks is None else marks

    def compute(batch: Policies) -> tuple[np.ndarray, np.ndarray]:
        limit, reward = chain.solve(batch)
        rate = total_over_nodes(limit.occupancy * reward)
        return rate, _ratio_or_nan(rate, total_over_nodes(limit.occupancy * last[chain.state, None]))

    rate, per_episode = _each(model, chain, policy, compute)
    return rate, per_episode


def values(model: Model, policy: ArrayLike) -> Values:
    """V and Q of states and of messages: expected sums of r - R̄ (equations 1, 3, 9 and 14 of the paper).

    If messages depend on the last action, V(s) averages over the messages that s shows in the long run, or over
    its first messages if it is transient.
    """
    chain = Chain(model, everywhere=True)
    to_states = _to_states(model, chain)
    some_node = np.unique(chain.state, return_index=True)[1]

    def compute(batch: Policies) -> Values:
        limit, reward = chain.solve(batch, values=True)
        quality = chain.reward[..., None] + chain.ahead(limit.bias) - chain.ahead(limit.gain)
        probability = chain.by_message(limit.occupancy[:, None])
        action_value = _ratio_or_nan(chain.by_message(limit.occupancy[:, None] * quality), probability)
        state_action_value = np.moveaxis(quality[some_node], -1, 0)
        first_weights = np.array([model.first_messages @ table for table in batch]).reshape(state_action_value.shape)
        recurrent = _ratio_or_nan(to_states @ (limit.occupancy * limit.bias), to_states @ limit.occupancy).T
        return Values(
            total_over_nodes(limit.occupancy * reward),
            probability[..., 0],
            (batch * action_value).sum(axis=-1),
            action_value,
            np.where(np.isnan(recurrent), (first_weights * state_action_value).sum(axis=-1), recurrent),
            state_action_value,
        )

    return Values(*_each(model, chain, policy, compute))


def gradient(model: Model, policy: ArrayLike, discount: float | None = None) -> PolicyTable:
    """The gradient of the average reward, or with `discount` of the discounted value, along the simplex.

    With one closed class it is P(m) [Q(m, a) - V(m)] (Theorem 1). With several, it also counts how the policy
    changes the chance of ending in each.
    """
    chain, gamma = chain_of(model), 1 if discount is None else checked_discount(discount)
    scale = 1 if discount is None else 1 / (1 - gamma)
    return _each(model, chain, policy, lambda batch: (scale * rate_and_gradient(chain, batch, gamma)[1],))[0]


def is_local_maximum(model: Model, policy: ArrayLike, tolerance: float = 1e-6) -> Bool[np.ndarray, "*policies"]:
    """The paper's test [11]: no P(m) [Q(m, a) - V(m)] is above `tolerance` times the range of mean rewards.

    It is a first-order test, so a saddle point passes too.
    """
    return gradient(model, policy).max(axis=(-2, -1)) <= tolerance * np.ptp(chain_of(model).reward)


def rate_and_gradient(chain: Chain, policies: Policies, discount: float) -> tuple[np.ndarray, Policies, np.ndarray]:
    """`Chain.reward_rate`, its gradient, and P(m)[policy, message, 1]."""
    limit, reward = chain.solve(policies, discount, values=True)
    quality = chain.reward[..., None] + discount * chain.ahead(limit.bias)
    slope = chain.by_message(limit.occupancy[:, None] * quality + limit.detours[:, None] * chain.ahead(limit.gain))
    slope -= (policies * slope).sum(axis=-1, keepdims=True)
    return total_over_nodes(limit.occupancy * reward), slope, chain.by_message(limit.occupancy[:, None])


def checked_discount(discount: float | None) -> float:
    if discount is None or not 0 <= discount < 1:
        raise ValueError(f"A discounted value needs a discount from 0 to below 1, not {discount}.")
    return float(discount)


def _each(
    model: Model, chain: Chain, policy: ArrayLike, compute: Callable[[Policies], tuple[np.ndarray, ...]]
) -> list[np.ndarray]:
    """Check the policies, compute in batches, and give the results the policies' leading axes."""
    table = checked_policy(policy, model.num_messages, model.num_actions)
    results = [compute(batch) for batch in chain.batches(table.reshape(-1, *table.shape[-2:]))]
    columns = (np.concatenate(column) for column in zip(*results, strict=True))
    return [column.reshape(table.shape[:-2] + column.shape[1:])[()] for column in columns]


def _to_states(model: Model, chain: Chain) -> sparse.csr_array:
    return sparse.csr_array((np.ones(chain.size), (chain.state, np.arange(chain.size))), (model.num_states, chain.size))


def _ratio_or_nan(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    return top / np.where(bottom > 0, bottom, np.nan)
