"""Exact values of given policies. Every function takes tables [..., message, action].

Concrete arrays are solved in float64 with NumPy and SciPy. Under `jit`, `vmap` or `grad`, `chains/traced.py` solves
them.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike
from scipy import sparse

from jaxpomdp.checks.arguments import checked_policy
from jaxpomdp.exact import members
from jaxpomdp.exact.chains import traced
from jaxpomdp.exact.chains.chain import Chain, Policies, chain_of, mixed, total_over_nodes
from jaxpomdp.exact.chains.outcomes import Outcome, PerPolicy, outcomes, slopes
from jaxpomdp.exact.networks import tabled
from jaxpomdp.exact.problem import settled
from jaxpomdp.exact.solvers.limits import Limit, Worth
from jaxpomdp.models.arrays import TracedModel, is_traced
from jaxpomdp.models.memory import with_memory, without_memory
from jaxpomdp.models.model import Model, require_model
from jaxpomdp.models.stacks import Stack, check_alike, check_one_objective, each_member
from jaxpomdp.objectives import AVERAGE, EPISODE, Choice, Objective
from jaxpomdp.policy import Memory, Policy, matched, memory_in

PolicyTable = Float[np.ndarray, "*policies messages actions"]


class Values(NamedTuple):
    """The paper's relative values: expected sums of r - R̄, where R̄ is the average reward.

    Each array begins with the policies' leading axes. V(m) and Q(m, a) are NaN for a message that the policy meets only
    finitely often.

    Attributes:
        average_reward: R̄, as [...].
        message_probability: P(m), the long-run share of steps that show each message, as [..., message].
        message_value: V(m), as [..., message].
        action_value: Q(m, a), as [..., message, action]. It is NaN for an action that is not offered.
        state_value: V(s), as [..., state].
        state_action_value: Q(s, a), as [..., state, action].
    """

    average_reward: PerPolicy
    message_probability: Float[np.ndarray, "*policies messages"]
    message_value: Float[np.ndarray, "*policies messages"]
    action_value: PolicyTable
    state_value: Float[np.ndarray, "*policies states"]
    state_action_value: Float[np.ndarray, "*policies states actions"]

    @property
    def advantage(self) -> PolicyTable:
        """Q(m, a) - V(m), as [..., message, action]."""
        return self.action_value - self.message_value[..., None]


def uniform_policy(model: Model) -> Float[np.ndarray, "messages actions"]:
    """The policy that picks among the offered actions with equal probability.

    Args:
        model: a `Model`.

    Returns:
        A table [message, action].
    """
    require_model(model)
    offered = np.ones((model.num_messages, model.num_actions)) if model.offered is None else model.offered
    return offered / offered.sum(axis=1, keepdims=True)


def outcome(model: Model, policy: ArrayLike, objective: Objective) -> Outcome:
    policy = tabled(model, policy)
    if isinstance(model, TracedModel) or is_traced(policy):
        model = _holding(model, policy)
        return traced.outcome(model, _matched(model, policy), objective)
    if _has_more_memory(policy, model):
        plain = without_memory(model)
        chain, size = chain_of(plain, objective), memory_in(policy, plain.names)
        if np.ndim(policy) == 2 or not (chain.time_limit or chain.is_dense_with(size)):
            return _controlled(chain, matched(policy, Memory(size, plain.messages, plain.actions)), size)
        model = _holding(model, policy)
    chain = chain_for(model, objective)
    return _controlled(chain, _matched(model, policy), model.num_actions // chain.num_actions)


def chain_for(model: Model, objective: Objective) -> Chain:
    """The chain on which the model's policies are solved.

    The chain with memory has tables that grow as the square of it, so it is built only where that is faster.
    """
    plain = chain_of(without_memory(model), objective)
    return chain_of(model, objective) if plain.time_limit or plain.is_dense_with(model.memory_size) else plain


def _controlled(chain: Chain, policy: ArrayLike, memory: int) -> Outcome:
    """The outcomes of controllers with `memory` memory states, on the chain of the model without memory."""
    table = checked_policy(policy, memory * chain.num_messages, memory * chain.num_actions, chain.offered_with(memory))
    found = outcomes(chain, table.reshape(-1, *table.shape[-2:]))
    return Outcome(*(part.reshape(table.shape[:-2] + part.shape[1:])[()] for part in found))


def _holding(model: Model, policy: ArrayLike) -> Model:
    """The model with as much memory as the policy has."""
    policy = tabled(model, policy)
    return (
        with_memory(without_memory(model), memory_in(policy, model.names)) if _has_more_memory(policy, model) else model
    )


def _has_more_memory(policy: ArrayLike, model: Model) -> bool:
    return (
        isinstance(policy, Policy) and isinstance(model, Model) and memory_in(policy, model.names) > model.memory_size
    )


def value(
    model: Model | Sequence[Model], policy: ArrayLike, objective: Choice = None, discount: float | None = None
) -> PerPolicy:
    """Compute the exact value of each policy.

    Args:
        model: a `Model`, or a sequence of models with the same messages and actions, such as a `Stack`. The small
            models of a sequence are solved all at once, in JAX.
        policy: a `Policy`, which may have memory, a feed-forward network, or tables [..., message, action]. For a
            sequence of models, one table for all or [member, ..., message, action].
        objective: "average", "discounted" or "episode". By default the one that `sweep` would choose.
        discount: selects "discounted". Without it, that objective takes the model's own discount.

    Returns:
        The values as [...], or for a sequence of models as [member, ...].
    """
    if not members.is_sequence(model):
        model, goal = settled(model, objective, discount)  # type: ignore[arg-type]
        return outcome(model, policy, goal).value
    check_alike(model)
    if is_traced(policy):
        raise TypeError("A traced policy needs a single model. Call this for each member.")
    models, goals = zip(
        *each_member(lambda one: settled(_holding(one, policy), objective, discount), model), strict=True
    )
    if isinstance(model, Stack):
        check_one_objective(models, goals)
    return members.outcomes_of(models, goals, members.for_each(_matched(models[0], policy), len(models)), outcome).value


def average_reward(model: Model | Sequence[Model], policy: ArrayLike) -> PerPolicy:
    """Compute the long-run reward per step from the start distribution.

    It is the limit of the mean over the first n steps, so it exists for periodic chains too. The model runs as written:
    use `with_restarts` if terminal states should lead back to the start.

    Args:
        model: a `Model`, or a sequence of them as for `value`.
        policy: a `Policy`, or tables [..., message, action].

    Returns:
        The average rewards as [...], or for a sequence of models as [member, ...].
    """
    return value(model, policy, AVERAGE)


def discounted_value(model: Model | Sequence[Model], policy: ArrayLike, discount: float | None = None) -> PerPolicy:
    """Compute E Σ γᵗ r_t from the start distribution. The first reward is not discounted.

    Args:
        model: a `Model`, or a sequence of them as for `value`.
        policy: a `Policy`, or tables [..., message, action].
        discount: γ, from 0 to below 1. By default the model's own.

    Returns:
        The values as [...], or for a sequence of models as [member, ...].
    """
    return value(model, policy, "discounted", discount)


def return_per_episode(model: Model | Sequence[Model], policy: ArrayLike) -> PerPolicy:
    """Compute the expected total reward of an episode.

    Args:
        model: a `Model` with terminal states or a time limit, or a sequence of them as for `value`.
        policy: a `Policy`, or tables [..., message, action].

    Returns:
        The returns as [...], or for a sequence of models as [member, ...]. A policy that may never finish can have an
        infinite one.
    """
    return value(model, policy, EPISODE)


def _limit(chain: Chain, policies: Policies, worth: Worth = None) -> Limit:
    weights = chain.weights(policies)
    return chain.limit(weights, mixed(weights, chain.reward), worth)


def stationary_distribution(model: Model, policy: ArrayLike) -> Float[np.ndarray, "*policies states"]:
    """Compute P(s), the long-run share of steps in each state, from the start distribution.

    Args:
        model: a `Model`.
        policy: a `Policy`, or tables [..., message, action].

    Returns:
        The shares, as [..., state].
    """
    model = _holding(model, policy)
    chain = chain_of(model)
    to_states = _to_states(model, chain)
    return _each(model, chain, policy, lambda batch: ((to_states @ _limit(chain, batch).occupancy).T,))[0]


def state_given_message(model: Model, policy: ArrayLike) -> Float[np.ndarray, "*policies messages states"]:
    """Compute P(s | m), the long-run distribution of the hidden state behind each message.

    Args:
        model: a `Model`.
        policy: a `Policy`, or tables [..., message, action].

    Returns:
        The distributions, as [..., message, state]. A message of probability 0 has a row of NaN.
    """
    model = _holding(model, policy)
    chain = chain_of(model)
    to_states = _to_states(model, chain)

    def compute(batch: Policies) -> tuple[np.ndarray]:
        joint = np.zeros((len(batch), model.num_messages, model.num_states))
        for index, occupancy in enumerate(_limit(chain, batch).occupancy.T):
            joint[index] = (to_states @ chain.shown.multiply(occupancy[:, None])).T.toarray()
        return (_ratio_or_nan(joint, joint.sum(axis=-1, keepdims=True)),)

    return _each(model, chain, policy, compute)[0]


def values(model: Model, policy: ArrayLike) -> Values:
    """Compute V and Q of states and of messages, relative to the average reward (the paper's equations 1, 3, 9, 14).

    If messages depend on the last action, V(s) averages over the messages that s shows in the long run, or over its
    first messages if it is transient.

    Args:
        model: a `Model`.
        policy: a `Policy`, or tables [..., message, action].

    Returns:
        The `Values`, whose arrays begin with the policies' leading axes.
    """
    model = _holding(model, policy)
    if isinstance(model, TracedModel) or is_traced(policy):
        return Values(*traced.values(model, _matched(model, policy)))  # type: ignore[arg-type]
    require_model(model)
    chain = Chain(model, everywhere=True)
    to_states = _to_states(model, chain)
    some_node = np.unique(chain.state, return_index=True)[1]

    def compute(batch: Policies) -> Values:
        limit, reward = _limit(chain, batch, "bias"), mixed(chain.weights(batch), chain.reward)
        quality = chain.reward[..., None] + chain.ahead(limit.worth) - chain.ahead(limit.gain)
        probability = chain.by_message(limit.occupancy[:, None])
        action_value = _ratio_or_nan(chain.by_message(limit.occupancy[:, None] * quality), probability)
        state_action_value = np.moveaxis(quality[some_node], -1, 0)
        first_weights = np.array([model.first_messages @ table for table in batch]).reshape(state_action_value.shape)
        recurrent = _ratio_or_nan(to_states @ (limit.occupancy * limit.worth), to_states @ limit.occupancy).T
        return Values(
            total_over_nodes(limit.occupancy * reward),
            probability[..., 0],
            (batch * action_value).sum(axis=-1),
            np.where(chain.offered, action_value, np.nan),
            np.where(np.isnan(recurrent), (first_weights * state_action_value).sum(axis=-1), recurrent),
            state_action_value,
        )

    return Values(*_each(model, chain, policy, compute))


def gradient(
    model: Model, policy: ArrayLike, discount: float | None = None, *, objective: Choice = None
) -> PolicyTable:
    """Compute the gradient of the value with respect to the policy's probabilities, along the simplex.

    For the average reward it is P(m) [Q(m, a) - V(m)] (the paper's Theorem 1). If the chain has several closed classes,
    it also counts how the policy changes the chance of ending in each. For an episode, the expected visits to m take
    the place of P(m), and Q and V are the reward still to come.

    Args:
        model: a `Model`.
        policy: a `Policy`, or tables [..., message, action].
        discount, objective: as for `value`.

    Returns:
        The gradient, as [..., message, action]. It is NaN where the value is infinite, or where rounding errors would
        make it inaccurate.
    """
    model, goal = settled(_holding(model, policy), objective, discount)
    chain = chain_of(model, goal)
    found, _, slope, _ = _each(model, chain, policy, lambda batch: slopes(chain, batch))
    return np.where(np.isfinite(found)[..., None, None], slope, np.nan)


def is_local_maximum(
    model: Model, policy: ArrayLike, tolerance: float = 1e-6, *, objective: Choice = None, discount: float | None = None
) -> Bool[np.ndarray, "*policies"]:
    """Apply the paper's test for a local maximum (its equation 11): no entry of the gradient is positive.

    It is a first-order test, so a saddle point passes too.

    Args:
        model: a `Model`.
        policy: a `Policy`, or tables [..., message, action].
        tolerance: the largest entry that counts as 0, relative to the size of the rewards that the policy receives.
        objective, discount: as for `value`.

    Returns:
        True or false for each policy, as [...].
    """
    model, goal = settled(_holding(model, policy), objective, discount)
    chain = chain_of(model, goal)
    found, magnitude, slope, _ = _each(model, chain, policy, lambda batch: slopes(chain, batch))
    rewards = chain.reward[chain.possible]
    scale = np.maximum(10 * magnitude, np.median(np.abs(rewards)))  # Ignore a penalty that the policy avoids,
    scale = scale if chain.objective.episodic else np.minimum(scale, np.ptp(rewards))  # and a constant in all rewards.
    return np.isfinite(found) & (slope.max(axis=(-2, -1)) <= tolerance * scale)


def _matched(model: Model, policy: ArrayLike) -> ArrayLike:
    if not isinstance(model, TracedModel):
        require_model(model)
    return matched(tabled(model, policy), model.names)


def tables_for(model: Model, policy: ArrayLike) -> PolicyTable:
    """The policies in float64, with a `Policy`'s rows and columns matched to the model's by name."""
    if is_traced(policy):
        raise TypeError(
            "Only average_reward, discounted_value, return_per_episode, value and values take a traced policy."
        )
    return checked_policy(_matched(model, policy), model.num_messages, model.num_actions, model.offered)


def _each(
    model: Model, chain: Chain, policy: ArrayLike, compute: Callable[[Policies], tuple[np.ndarray, ...]]
) -> list[np.ndarray]:
    """Check the policies, compute in batches, and give the results the policies' leading axes."""
    table = tables_for(model, policy)
    results = [compute(batch) for batch in chain.batches(table.reshape(-1, *table.shape[-2:]))]
    columns = (np.concatenate(column) for column in zip(*results, strict=True))
    return [column.reshape(table.shape[:-2] + column.shape[1:])[()] for column in columns]


def _to_states(model: Model, chain: Chain) -> sparse.csr_array:
    return sparse.csr_array((np.ones(chain.size), (chain.state, np.arange(chain.size))), (model.num_states, chain.size))


def _ratio_or_nan(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    return top / np.where(bottom > 0, bottom, np.nan)
