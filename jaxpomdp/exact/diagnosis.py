"""Finding the problems on which learning means nothing, and saying what to do about it."""

import numpy as np

from jaxpomdp.exact import graphs
from jaxpomdp.exact.chain import Chain, chain_of
from jaxpomdp.exact.evaluation import objective_of
from jaxpomdp.exact.outcomes import outcomes
from jaxpomdp.models.model import Model
from jaxpomdp.objectives import Choice, Objective

CUT_IT = "Cut its episodes after N steps (--restart N, or restart=N in Python), or give a discount."


def obstacle(model: Model, objective: Choice = None, discount: float | None = None) -> str | None:
    """Why a learner's value on `model` would be no measure of it, with the remedy; or None."""
    chain = chain_of(model, objective_of(model, objective, discount))
    rewards = chain.reward[chain.possible]
    if _flat(np.append(rewards, 0) if chain.objective.episodic else rewards):
        return f"All policies tie: every step pays {rewards[0]:g} on average. Give the model rewards that differ."
    if chain.time_limit or chain.objective.discount < 1:
        return None
    label = graphs.closed_classes(chain.uniform_moves)
    closed = (label >= 0) & chain.possible.any(axis=1)
    if not closed.any():
        return None
    example = model.states[chain.state[closed.argmax()]]
    if chain.objective.episodic:
        return f"A learner can be trapped for good: from states such as {example!r} no episode ends. {CUT_IT}"
    remedy = "Leave restarts on, so that its terminal states lead back to the start."
    remedy = remedy if model.terminal[chain.state].any() else CUT_IT
    if _flat(recurrent := chain.reward[closed[:, None] & chain.possible]):
        return (
            f"All policies that explore tie: they end for good in states such as {example!r}, where every step pays "
            f"{recurrent[0]:g}. {remedy}"
        )
    if label.max() > 0:
        return (
            f"A learner can be trapped for good: the model has {label.max() + 1} sets of states that no action "
            f"leaves, one of them around {example!r}. {remedy}"
        )
    if (chain.reward[_staying_outside(chain, closed)] > outcomes(chain, chain.uniform[None]).value[0]).any():
        return (
            f"A learner can be trapped for good: once it reaches the states around {example!r}, no action leads back "
            f"to others in which a policy could have stayed. {remedy}"
        )
    return None


def can_trap(model: Model) -> bool:
    """Whether a run that never restarts can leave a part of the model that matters, and never get back."""
    chain = chain_of(model)
    label = graphs.closed_classes(chain.uniform_moves)
    ends_flat = label.min() < 0 and _flat(chain.reward[(label >= 0)[:, None] & chain.possible])
    return bool(
        model.terminal[chain.state].any() or label.max() > 0 or ends_flat or _staying_outside(chain, label >= 0).any()
    )


def _flat(rewards: np.ndarray) -> bool:
    return bool(np.ptp(rewards) <= 1e-12 * np.abs(rewards).max())


def _staying_outside(chain: Chain, closed: np.ndarray) -> np.ndarray:
    """The choices by which some policy can remain among the transient nodes for ever."""
    return graphs.can_repeat(chain.moves, chain.possible & ~closed[:, None])


def verdict(objective: Objective, uniform: float, best: float, rounding: float) -> str | None:
    """The obstacle that only a search shows, if there is one."""
    if best == np.inf:
        return f"A policy can earn for ever without finishing, so its return is infinite. {CUT_IT}"
    if best > uniform + rounding:
        return None
    hurry = " If it is finishing sooner that counts, give a discount, or a cost for each step." * (
        objective == "episode"
    )
    return (
        f"No memoryless policy was found that beats the uniform one, so there is nothing to learn.{hurry} "
        "If the task needs memory, add some (--memory K, or with_memory in Python)."
    )
