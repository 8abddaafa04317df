"""A learned network on a model. One without a carry is a table, and so has exact values."""

from typing import Any

import jax
import numpy as np

from jaxpomdp.models.memory import view_of, with_memory, without_memory
from jaxpomdp.models.model import Model
from jaxpomdp.policy import Policy
from jaxpomdp.views.stages import MemoryStage


def memory_of(network: Any) -> int:
    """The memory states that `with_memory` gave a `NetworkPolicy`'s task, which is 1 without any."""
    return next((stage.states for stage in network.view.stages[-1:] if isinstance(stage, MemoryStage)), 1)


def fitted(model: Model, network: Any) -> Model:
    """The model with the network's memory. It is refused unless its messages and actions are the network's."""
    plain = without_memory(model)
    if network.view != view_of(joint := with_memory(plain, memory_of(network))):
        raise ValueError(
            f"This network is for other messages or actions than those of {plain.name}. "
            "Give the model and the options with which it was trained."
        )
    return joint


def tabled(model: Model, policy: Any) -> Any:
    """A `NetworkPolicy` as the `Policy` of its chances at each message. Any other policy stays as it is."""
    if not hasattr(policy, "actor"):
        return policy
    joint = fitted(model, policy)
    if policy.actor.start() is not None or not hasattr(policy.actor, "chances"):
        raise ValueError(
            "A policy with a carry has no table, and so no exact value. To measure it by rollouts, give `sweep` the "
            "same learner with start=policy and steps=0."
        )
    table = np.array(jax.vmap(policy.actor.chances)(np.arange(joint.num_messages), joint.offered), float)
    return Policy.controller(table / table.sum(axis=1, keepdims=True), joint.names, view=view_of(without_memory(model)))
