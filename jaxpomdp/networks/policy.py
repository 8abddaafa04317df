"""A learned network, to run in its task, to save and to load."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpomdp.encoders import OUT_OF_RANGE, flattened, leaves
from jaxpomdp.networks.actor import NetworkActor, Sizes, skeleton
from jaxpomdp.networks.architectures import BUILT_IN
from jaxpomdp.policy import write_policy
from jaxpomdp.storage.files import PathLike
from jaxpomdp.tracing.traced import named
from jaxpomdp.views.view import View, is_traced


def description_of(actor: Any) -> dict[str, Any]:
    """As JSON. Only a built-in network can be made again from this alone."""
    if not isinstance(actor, NetworkActor):
        return {"kind": "actor"}
    kind = type(actor.network).__name__
    settings = dataclasses.asdict(actor.network) if BUILT_IN.get(kind) is type(actor.network) else None
    return {"kind": "own" if settings is None else kind, "settings": settings, "sizes": list(actor.sizes)}


def actor_like(description: Mapping[str, Any], network: Any) -> Any:
    """An actor of the described shapes. `network` is the user's own network, or for any other learner its actor."""
    if description["kind"] in BUILT_IN:
        network = BUILT_IN[description["kind"]](**description["settings"])
    elif network is None:
        raise ValueError("This policy is of a network of your own, which a file cannot hold. Pass it as `network=`.")
    if description["kind"] == "actor":
        return network
    messages, shape, actions = description["sizes"]
    sizes = Sizes(messages, tuple(shape), actions)
    moments = jax.ShapeDtypeStruct((1 if messages else int(np.prod(shape)),), jnp.float32)
    return NetworkActor(network, sizes, jax.tree.leaves(skeleton(network, sizes)[0]), moments, moments)  # type: ignore[arg-type]


def filled(like: Any, arrays: Mapping[str, Any]) -> Any:
    """The actor with these arrays, which go by the paths of its leaves."""
    wanted = named(like)
    if {name: np.shape(leaf) for name, leaf in wanted.items()} != {name: np.shape(own) for name, own in arrays.items()}:
        raise ValueError("The stored arrays do not fit this network. Pass the one that the policy was learned with.")
    found = (jnp.asarray(arrays[name], getattr(leaf, "dtype", None)) for name, leaf in wanted.items())
    return jax.tree.unflatten(jax.tree.structure(like), found)


@functools.cache
def _stepper(kind: type) -> Any:
    """Each class gets a function of its own, since JAX takes two dataclasses with as many fields for equal."""

    def step(actor: Any, observation: Any, carry: Any, mask: Any, chance: Any) -> tuple[Any, Any]:
        key = jax.random.key(jax.lax.bitcast_convert_type(jnp.float32(chance), jnp.uint32))
        action, carry = actor.step(key, observation, actor.start() if carry is None else carry, mask)
        return jnp.where(jnp.isnan(flattened(observation)).any(), OUT_OF_RANGE, action), carry

    return jax.jit(step)


def _numeric(observation: Any) -> Any:
    """Without its text and its mask, which no actor sees."""
    if not isinstance(observation, dict | tuple | list) or hasattr(observation, "_fields"):
        return observation
    parts = {key: _numeric(observation[key]) for key in dict.fromkeys(path[0] for path, _ in leaves(observation))}
    return parts if isinstance(observation, dict) else tuple(parts.values())


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class NetworkPolicy:
    """What `Result.learned_policy` gives for a network. It is a pytree whose leaves are the parameters.

    Attributes:
        actor: the network with its parameters. For `Gradient` and `PPO`, `actor.parameters` is the network's own tree.
        view: the way from the task's own observations to the network, and back to the task's own actions.
        offered: [message, action], of a model that bars some actions. Otherwise it is empty.
    """

    actor: Any
    view: View = dataclasses.field(metadata={"static": True})
    offered: tuple[tuple[bool, ...], ...] = dataclasses.field(default=(), metadata={"static": True})

    def act(self, rng: Any, observation: Any, carry: Any = None, mask: Any = None) -> tuple[Any, Any]:
        """Take one step in the task's own terms, as `Policy.act` does.

        Args:
            rng: a NumPy generator or a JAX key.
            observation: the task's own.
            carry: None when an episode starts, and after that what the last step gave. It holds the hidden state.
            mask: [action], true for the actions that may be taken now, if the task has such a mask.

        Returns:
            The task's own action, and the next carry.
        """
        kind: Any = type(self.actor)
        step = _stepper(kind)

        def choose(seen: Any, carry: Any, mask: Any, chance: Any) -> tuple[Any, Any]:
            if self.offered:
                row = jnp.asarray(self.offered)[seen] if is_traced(seen) else np.array(self.offered[int(seen)])
                mask = row if mask is None else row & mask
            action, own = step(self.actor, _numeric(seen), carry, mask, chance)
            if not is_traced(action) and action < 0:
                raise ValueError("The observation holds a NaN, so the network has no action for it.")
            return action, own

        return self.view.act(choose, rng, observation, carry, mask)

    def save(self, path: PathLike) -> None:
        """Write the arrays and a description of the network as JSON, which `load_policy` reads.

        Args:
            path: the file.
        """
        arrays = {name: np.asarray(leaf).tolist() for name, leaf in named(self.actor).items()}
        description = description_of(self.actor) | {"offered": self.offered}
        write_policy(path, {"network": description, "parameters": arrays, "view": self.view.stored()})

    @staticmethod
    def restored(
        description: Mapping[str, Any], arrays: Mapping[str, Any], view: View, network: Any, like: Any = None
    ) -> "NetworkPolicy":
        actor = filled(actor_like(description, network) if like is None else like, arrays)
        return NetworkPolicy(actor, view, tuple(map(tuple, description.get("offered", ()))))
