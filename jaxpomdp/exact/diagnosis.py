"""Finding the models on which learning an average reward means nothing."""

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from jaxpomdp.exact import limits
from jaxpomdp.exact.chain import Chain, chain_of
from jaxpomdp.models.model import Model, row_indices


def obstacle(model: Model) -> str | None:
    """Why a learner's average reward on `model` would be no measure of it, with the remedy; or None."""
    chain = chain_of(model)
    label = limits.closed_classes(chain.uniform_moves)
    recurrent = chain.reward[label >= 0]
    example = model.states[chain.state[np.argmax(label >= 0)]]
    remedy = "Restart it every N steps (--restart N, or restart=N in Python)."
    if model.terminal[chain.state].any():
        remedy = "Leave restarts on, so that its terminal states lead back to the start."
    tolerance = 1e-12 * np.abs(chain.reward).max()
    if np.ptp(chain.reward) <= tolerance:
        return (
            f"All policies tie: every step pays {recurrent.flat[0]:g} on average. Give the model rewards that differ."
        )
    if np.ptp(recurrent) <= tolerance:
        return (
            f"All policies that explore tie: they end for good in states such as {example!r}, where every step pays "
            f"{recurrent.flat[0]:g}. {remedy}"
        )
    if label.max() > 0:
        return (
            f"A learner can be trapped for good: the model has {label.max() + 1} sets of states that no action "
            f"leaves, one of them around {example!r}. {remedy}"
        )
    if _can_stay_outside(chain, label >= 0):
        return (
            f"A learner can be trapped for good: once it reaches the states around {example!r}, no action leads back "
            f"to others in which a policy could have stayed. {remedy}"
        )
    return None


def _can_stay_outside(chain: Chain, closed: np.ndarray) -> bool:
    """Whether some policy can remain among the transient nodes for ever, and might earn more there."""
    pair = row_indices(chain.moves)
    source, target = pair // chain.num_actions, chain.moves.indices
    usable = np.repeat(~closed, chain.num_actions)
    while usable.any():
        edges = usable[pair]
        graph = sparse.csr_array((edges[edges], (source[edges], target[edges])), shape=(chain.size, chain.size))
        component = csgraph.connected_components(graph, connection="strong")[1]
        leaving = pair[component[source] != component[target]]
        if not usable[leaving].any():
            uniform = np.full((1, chain.num_messages, chain.num_actions), 1 / chain.num_actions)
            return bool(chain.reward.ravel()[usable].max() > chain.reward_rate(uniform)[0])
        usable[leaving] = False
    return False


def tie(model: Model, uniform: float, best: float) -> str | None:
    rewards = chain_of(model).reward
    if best - uniform > 1e-8 * np.ptp(rewards) + 1e-13 * np.abs(rewards).max():
        return None
    return (
        "No memoryless policy was found that beats the uniform one, so there is nothing to learn. "
        "If the task needs memory, add some (--memory K, or with_memory in Python)."
    )
