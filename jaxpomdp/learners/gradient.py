"""The paper's estimator for policies that are no table: any differentiable one, with any optax optimiser."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Key

from jaxpomdp import estimators
from jaxpomdp.learners.built_in import Setting, setting
from jaxpomdp.numerics.indexing import Index, PerPair
from jaxpomdp.protocols import Outline, Transition

STATIC = {"static": True}
_product = functools.partial(jnp.matmul, precision="highest")  # A GPU would otherwise multiply in TF32.


class GradientState(NamedTuple):
    parameters: Any
    optimiser: optax.OptState
    value_weights: Float[Array, " features"]  # V(m) is linear in the features.
    mean_reward: Float[Array, ""]  # R. It stays 0 under an episodic objective.
    blocks: Float[Array, ""]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Gradient:
    """After each block, the optimiser climbs Σ_t advantage_t ∇ log π(a_t | m_t), from `estimators.step_advantages`.

    Args:
        features: a table [message, feature]. Include a constant feature, or ones that add up to it.
        logits: from parameters and one message's features to the actions' logits. By default a linear map.
        parameters: from a random key to the first parameters. It is needed with `logits`.
        horizon: 1 / (1 - γ) of the estimator.
        value_rate: the share of its error by which V moves after each block.
    """

    features: Any
    logits: Callable[[Any, Array], Array] | None = dataclasses.field(default=None, metadata=STATIC)
    parameters: Callable[[Array], Any] | None = dataclasses.field(default=None, metadata=STATIC)
    optimiser: Any = dataclasses.field(default=optax.adam(0.03), metadata=STATIC)
    horizon: Setting = setting(30.0, low=1)
    value_rate: Setting = setting(0.1, high=1)
    block_size: int = dataclasses.field(default=250, metadata=STATIC)
    outline: Outline = dataclasses.field(default=Outline(), repr=False, metadata=STATIC)

    def _table(self) -> Float[Array, "messages features"]:
        return jnp.asarray(self.features, jnp.float32)

    def init(self, num_messages: int, num_actions: int, key: Key[Array, ""]) -> GradientState:
        if (shape := self._table().shape)[:-1] != (num_messages,):
            raise ValueError(f"features has shape {shape}, but it needs a row for each of {num_messages} messages.")
        if (self.logits is None) != (self.parameters is None) or self.block_size < 2:
            raise ValueError("Gradient needs both logits and parameters, or neither, and a block_size of at least 2.")
        parameters = self.parameters(key) if self.parameters else jnp.zeros((shape[1], num_actions), jnp.float32)
        zero = jnp.zeros((), jnp.float32)
        return GradientState(parameters, self.optimiser.init(parameters), jnp.zeros(shape[1], jnp.float32), zero, zero)

    def _log_chances(self, parameters: Any, message: Index) -> Float[Array, " actions"]:
        features = self._table()[message]
        logits = self.logits(parameters, features) if self.logits else (features[:, None] * parameters).sum(axis=0)
        if self.outline.offers is not None:
            logits = jnp.where(
                jnp.asarray(self.outline.offered(len(self.features), len(logits)))[message], logits, -jnp.inf
            )
        return jax.nn.log_softmax(logits)

    def act(self, key: Key[Array, ""], state: GradientState, message: Index) -> Index:
        return jax.random.categorical(key, self._log_chances(state.parameters, message))

    def policy(self, state: GradientState) -> PerPair:
        return jnp.exp(jax.vmap(self._log_chances, (None, 0))(state.parameters, jnp.arange(len(self.features))))

    def advantages(self, state: GradientState, block: Transition) -> Float[Array, " steps"]:
        values, ahead = (
            _product(self._table()[message], state.value_weights) for message in (block.message, block.next_message)
        )
        how = {"mean_reward": state.mean_reward, "next_values": ahead, "objective": self.outline.objective}
        return estimators.step_advantages(block, 1 - 1 / self.horizon, values, **how)  # type: ignore[arg-type]

    def gradient(self, state: GradientState, block: Transition) -> Any:
        """Of the parameters, per step."""
        advantages = self.advantages(state, block)

        def surrogate(parameters: Any) -> Array:
            chances = jax.vmap(self._log_chances, (None, 0))(parameters, block.message)
            return (advantages * jnp.take_along_axis(chances, block.action[:, None], axis=1)[:, 0]).mean()

        return jax.grad(surrogate)(state.parameters)

    def update(self, state: GradientState, transition: Transition) -> GradientState:
        state = state._replace(blocks=state.blocks + 1)
        if not self.outline.objective.episodic:
            rate = jnp.maximum(self.value_rate, 1 / state.blocks)
            state = state._replace(
                mean_reward=state.mean_reward + rate * (transition.reward.mean() - state.mean_reward)
            )
        downhill = jax.tree.map(jnp.negative, self.gradient(state, transition))
        changes, optimiser = self.optimiser.update(downhill, state.optimiser, state.parameters)
        features = self._table()[transition.message]
        correction = _product(self.advantages(state, transition), features) / jnp.maximum((features**2).sum(), 1e-30)
        return state._replace(
            parameters=optax.apply_updates(state.parameters, changes),
            optimiser=optimiser,
            value_weights=state.value_weights + self.value_rate * correction,
        )
