"""Saved networks, for the commands that follow a policy on a model."""

from typing import Any

from jaxpomdp.exact.networks import fitted, tabled
from jaxpomdp.formats.policies import load_policy
from jaxpomdp.models.model import Model
from jaxpomdp.policy import Memory, Policy


def saved_policy(path: str, model: Model, names: Memory | None = None, *, recurrent: bool = False) -> Any:
    """Read a saved policy for a model.

    Args:
        path: the file.
        model: what the policy is to act in.
        names: what a bare table's rows and columns are, if not the model's own.
        recurrent: whether a recurrent network will do.

    Returns:
        A `Policy`, which for a feed-forward network holds its chances at each message, or else the `NetworkPolicy`.
    """
    policy = load_policy(path, names or model.names)
    if isinstance(policy, Policy):
        return policy
    if policy.actor.start() is None:
        return tabled(model, policy)
    fitted(model, policy)
    if not recurrent:
        refuse_recurrent(path)
    return policy


def refuse_recurrent(path: str) -> None:
    """Say why a recurrent network has no exact value, and how to measure it.

    Args:
        path: its file or its run.
    """
    raise ValueError(
        f"{path} holds a recurrent network, which has no table and so no exact value. Rollouts measure a saved one: "
        "jaxpomdp train MODEL --learner recurrent-ppo --start FILE --steps 0. For other sizes of network, give "
        "`sweep` the same learner with start=policy and steps=0."
    )
