"""The paper's estimator for any network on any observation, and PPO, which adds clipping and several passes to it."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, Key

from jaxpomdp import estimators
from jaxpomdp.checks.arguments import whole_number
from jaxpomdp.encoders import flattened
from jaxpomdp.learners.built_in import Setting, setting
from jaxpomdp.networks.actor import Carry, NetworkActor, Sizes, arrays_of, first_parameters, log_chances
from jaxpomdp.networks.architectures import MLP
from jaxpomdp.networks.features import OnFeatures
from jaxpomdp.numerics.indexing import Index, ratio_or_zero, where
from jaxpomdp.protocols import Outline, Transition

LONGEST_GRADIENT = 0.5  # In the Euclidean norm. A longer one is shortened.
LEAST_DEVIATION = 1e-4  # Of an entry of the observations, relative to its mean.


def _fixed(default: Any) -> Any:
    """A field that shapes the compiled program, and so cannot be an axis of a grid."""
    return dataclasses.field(default=default, metadata={"static": True})


class GradientState(NamedTuple):
    weights: list[Array]
    optimiser: optax.OptState
    mean: Float[Array, " entries"]  # Of the flattened observations so far,
    variance: Float[Array, " entries"]  # and their variance.
    mean_reward: Float[Array, ""]  # R. It stays 0 under an episodic objective.
    unit: Float[Array, ""]  # The root mean square of recent returns. The network's value is in this unit.
    blocks: Float[Array, ""]
    key: Key[Array, ""]


class Batch(NamedTuple):
    """What the loss needs of each step."""

    input: Array
    action: Index
    mask: Array | None
    done: Any
    hidden: Any  # The network's carry before the step.
    log_chance: Array  # Of the action, when it was taken.
    advantage: Array
    target: Array  # For the value.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Gradient:
    """After each block, the optimiser climbs Σ_t advantage_t ∇ log π(a_t | m_t), from `estimators.step_advantages`.

    The network's value stands in for the tail that the horizon cuts off, and for the rest of an episode that was
    truncated. Observations, advantages and the value's targets are normalised, so no setting depends on their scale.

    Args:
        network: `MLP`, `GRU` or a `Network` of your own, from `jaxpomdp.networks`.
        step_size: Adam's, at first. After t steps it is divided by √(1 + t / `patience`).
        patience: in steps.
        horizon: 1 / (1 - γ) of the estimator. Generalised advantage estimation calls that γ its λ.
        discount: of the value. Below 0 it is the objective's, or else 0.99.
        entropy: the weight of the policy's entropy in what is climbed.
        value_weight: that of the value's squared error.
        value_rate: how fast the mean reward and the unit of the value follow the blocks.
        clip: how far the chance of an action may move within a block, as a share of itself.
        passes: over each block.
        minibatches: in each pass. The optimiser takes a step for each.
        block_size: the steps of each copy between two updates.
        copies: of the environment, unless the sweep says otherwise.
        span: the steps through which a recurrent network's gradient goes back.
        optimiser: any of optax, in place of Adam with `step_size`.
        features: a table [message, feature], in place of a network. The learner then hands in a table.
        logits: with features, from parameters and one message's features to the logits. By default a linear map.
        parameters: from a random key to the first parameters. It is needed with `logits`.
        outline: what the learner knows of its task. `sweep` and `init` fill it in.
    """

    revision = 2
    takes_copies = True

    network: Any = _fixed(MLP())
    step_size: Setting = setting(2e-3)
    patience: Setting = setting(2e5, low=1)
    horizon: Setting = setting(30.0, low=1)
    discount: Setting = setting(-1.0, low=-1, high=1)
    entropy: Setting = setting(0.003)
    value_weight: Setting = setting(0.5)
    value_rate: Setting = setting(0.02, high=1)
    clip: Setting = setting(1e9)
    passes: int = _fixed(1)
    minibatches: int = _fixed(1)
    block_size: int = _fixed(None)  # 32, or 250 with features.
    copies: int = _fixed(16)
    span: int = _fixed(32)
    optimiser: Any = _fixed(None)
    features: Any = _fixed(None)
    logits: Callable[[Any, Array], Array] | None = _fixed(None)
    parameters: Callable[[Array], Any] | None = _fixed(None)
    outline: Outline = dataclasses.field(default=Outline(), repr=False, metadata={"static": True})

    def __post_init__(self) -> None:
        if self.features is not None and not isinstance(self.features, OnFeatures):
            object.__setattr__(self, "features", OnFeatures(self.features, self.logits, self.parameters))
        if self.block_size is None:
            object.__setattr__(self, "block_size", 250 if self.needs_messages else 32)
        for name in "passes", "minibatches", "block_size", "copies", "span":
            object.__setattr__(self, name, whole_number(name, getattr(self, name), least=1 + (name == "block_size")))
        if isinstance(self.network, type) or not hasattr(self.network, "sees_actions"):
            raise TypeError(
                "A network is MLP(...), GRU(...), or your own within jaxpomdp.networks.Network(init, apply)."
            )

    @property
    def needs_messages(self) -> bool:
        return self.features is not None

    @property
    def is_recurrent(self) -> bool:
        return not self.needs_messages and jax.eval_shape(self.network.start) is not None

    def _optimiser(self, blocks: Array | float) -> optax.GradientTransformation:
        if self.optimiser is not None or self.needs_messages:
            return self.optimiser or optax.adam(0.03)
        step_size = self.step_size * jax.lax.rsqrt(1 + blocks * (self.block_size * self.outline.copies) / self.patience)
        # As one vector, the parameters take a few operations where each array would take its own.
        return optax.flatten(optax.chain(optax.clip_by_global_norm(LONGEST_GRADIENT), optax.adam(step_size, eps=1e-5)))

    def _sizes(self, state: GradientState) -> Sizes:
        if self.features:
            return self.features.sizes(state.weights)
        if self.outline.sizes is None:
            raise ValueError(
                "A network's learner runs in `sweep`, or in `init` and `advance`, which tell it of its task."
            )
        return Sizes.of(self.outline.sizes[0], self.outline.example(), self.outline.sizes[1])

    def init(self, num_messages: int | None, num_actions: int, key: Key[Array, ""]) -> GradientState:
        first, rest = jax.random.split(key)
        sizes = Sizes.of(num_messages, self.outline.example(), num_actions)
        weights = arrays_of(first_parameters(self.features or self.network, sizes, first))
        zero, entries = jnp.float32(0), jnp.zeros(1 if num_messages else sizes.shape, jnp.float32).ravel()
        return GradientState(weights, self._optimiser(0.0).init(weights), entries, entries, zero, zero, zero, rest)

    def _actor(self, state: GradientState) -> NetworkActor:
        least = LEAST_DEVIATION * jnp.abs(state.mean)
        deviation = jnp.where(state.variance > 0, jnp.maximum(jnp.sqrt(state.variance), least), jnp.maximum(least, 1))
        return NetworkActor(self.features or self.network, self._sizes(state), state.weights, state.mean, deviation)

    def _offered(self, message: Index) -> Array | None:
        """With features. An `Actor` is given its masks."""
        if self.outline.offers is None:
            return None
        return jnp.asarray(self.outline.offered(len(self.features.table), -1))[message]

    def policy(self, state: GradientState) -> Any:
        """An `Actor`, or with features a table."""
        if not self.needs_messages:
            return self._actor(state)
        return jax.vmap(lambda message: self._actor(state).chances(message, self._offered(message)))(
            jnp.arange(len(self.features.table))
        )

    def act(self, key: Key[Array, ""], state: GradientState, message: Index) -> Index:
        """Draw an action. Only a learner with `features` uses this: a network acts through its `policy`."""
        return self._actor(state).step(key, message, None, self._offered(message))[0]

    def start_from(self, state: GradientState, policy: NetworkActor) -> GradientState:
        # The moments count as much as ten blocks, so that the first few do not undo them.
        return state._replace(
            weights=policy.weights, mean=policy.mean, variance=policy.deviation**2, blocks=state.blocks + 10
        )

    def _batch(self, state: GradientState, block: Transition) -> tuple[GradientState, Batch]:
        """From steps [step, copy]. It also moves the mean reward and the unit of the value."""
        actor, objective = self._actor(state), self.outline.objective

        def of_step(step: Transition) -> tuple:
            logits, value, hidden = actor.outputs(step.message, step.carry)
            carry, after = (
                step.carry and Carry(hidden, None if step.carry.action is None else step.action),
                step.last_message,
            )
            if not objective.episodic:  # The run is one stream, so what follows an episode counts too.
                carry, after = where(step.done, actor.start(), carry), step.next_message
            log_chance = log_chances(logits, step.mask)[step.action]
            return actor.input_of(step.message, step.carry), log_chance, value, actor.outputs(after, carry)[1]

        inputs, log_chance, values, ahead = jax.vmap(jax.vmap(of_step))(block)
        rate = jnp.maximum(self.value_rate, 1 / (state.blocks + 1))
        if not objective.episodic:
            state = state._replace(mean_reward=state.mean_reward + rate * (block.reward.mean() - state.mean_reward))
        usual = objective.discount if objective == "discounted" else 0.99
        values, ahead = state.unit * values, state.unit * ahead
        advantages = estimators.step_advantages(
            block,
            1 - 1 / self.horizon,
            values,
            mean_reward=state.mean_reward,
            next_values=ahead,
            objective=objective,
            cut_values=ahead,
            task_discount=jnp.where(self.discount < 0, usual, self.discount),
        ).astype(jnp.float32)
        targets = advantages + values
        size = _root_mean_square(targets)
        unit = jnp.where(state.unit > 0, jnp.hypot(jnp.sqrt(1 - rate) * state.unit, jnp.sqrt(rate) * size), size)
        advantages = ratio_or_zero(advantages - advantages.mean(), _root_mean_square(advantages - advantages.mean()))
        hidden = block.carry and block.carry.hidden
        batch = Batch(
            inputs, block.action, block.mask, block.done, hidden, log_chance, advantages, ratio_or_zero(targets, unit)
        )
        return state._replace(unit=unit), batch

    def loss(self, weights: list[Array], actor: NetworkActor, batch: Batch) -> Array:
        """What the optimiser lowers. The batch is [sequence, step] for a recurrent network, and else [step]."""
        parameters, network = dataclasses.replace(actor, weights=weights).parameters, actor.network
        if batch.hidden is None:
            logits, values, _ = jax.vmap(lambda seen: network.step(parameters, seen, None))(batch.input)
        else:
            logits, values = jax.vmap(lambda *own: network.unrolled(parameters, *own))(
                batch.input, batch.hidden, batch.done
            )
        logs = log_chances(logits, batch.mask)
        is_taken = batch.action[..., None] == jnp.arange(logs.shape[-1])
        ratio = jnp.exp(jnp.where(is_taken, logs, 0).sum(axis=-1) - batch.log_chance)
        gain = jnp.minimum(ratio * batch.advantage, jnp.clip(ratio, 1 - self.clip, 1 + self.clip) * batch.advantage)
        entropy, error = -(jnp.exp(logs) * logs).sum(axis=-1), values.reshape(batch.target.shape) - batch.target
        return (self.value_weight * error**2 - gain - self.entropy * entropy).mean()

    def _samples(self, batch: Batch) -> Batch:
        """With one first axis of what a minibatch draws: single steps, or sequences with their first carry."""
        if batch.hidden is None:
            return jax.tree.map(lambda column: jax.lax.collapse(column, 0, 2), batch)
        span = max(length for length in range(1, self.span + 1) if len(batch.done) % length == 0)
        batch = jax.tree.map(
            lambda column: jax.lax.collapse(column.reshape(-1, span, *column.shape[1:]).swapaxes(1, 2), 0, 2), batch
        )
        return batch._replace(hidden=jax.tree.map(lambda carries: carries[:, 0], batch.hidden))

    def update(self, state: GradientState, transition: Transition) -> GradientState:
        block = transition
        if self.needs_messages:
            block = block.checked(len(self.features.table), self._sizes(state).actions)
            block = block if jnp.ndim(block.reward) == 2 else jax.tree.map(lambda column: column[:, None], block)
            block = block._replace(mask=self._offered(block.message))
        actor, optimiser = self._actor(state), self._optimiser(state.blocks)
        state, batch = self._batch(state, block)
        samples = self._samples(batch)

        def climb(carry: tuple, minibatch: Batch) -> tuple:
            weights, inner = carry
            changes, inner = optimiser.update(jax.grad(self.loss)(weights, actor, minibatch), inner, weights)
            return optax.apply_updates(weights, changes), inner

        count, (key, shuffling) = len(samples.done), jax.random.split(state.key)
        if (minibatches := min(self.minibatches, count)) == 1:
            weights, inner = jax.lax.fori_loop(0, self.passes, lambda _, carry: climb(carry, samples), state[:2])
        else:

            def step(carry: tuple, rows: Array) -> tuple[tuple, None]:
                return climb(
                    carry, jax.tree.map(lambda column: column.at[rows].get(mode="promise_in_bounds"), samples)
                ), None

            weights, inner = jax.lax.scan(step, state[:2], dealt(shuffling, count, self.passes, minibatches))[0]
        state = state if self.outline.shapes is None else _with_moments(state, block)
        return state._replace(weights=weights, optimiser=inner, blocks=state.blocks + 1, key=key)


def dealt(key: Key[Array, ""], count: int, passes: int, minibatches: int) -> Int[Array, "updates rows"]:
    """The samples of each update. A pass cuts them like a deck of cards, and deals each round from a random seat.

    So a pass takes no sample twice, and every minibatch has its part of every stretch. A shuffle would need a sort.
    """
    rows = count // minibatches
    bits = (jax.random.bits(key, (passes, 1, rows + 1), jnp.uint32) >> 1).astype(jnp.int32)
    seats = (bits[..., :-1] % minibatches + jnp.arange(minibatches)[:, None]) % minibatches
    return ((bits[..., -1:] % count + minibatches * jnp.arange(rows) + seats) % count).reshape(-1, rows)


def _root_mean_square(values: Array) -> Array:
    """The squares themselves may not fit in float32."""
    largest = jnp.abs(values).max()
    return largest * jnp.sqrt((ratio_or_zero(values, largest) ** 2).mean())


def _with_moments(state: GradientState, block: Transition) -> GradientState:
    """The mean and the variance of all observations so far."""
    vectors, share = jax.vmap(jax.vmap(flattened))(block.message).reshape(-1, state.mean.size), 1 / (state.blocks + 1)
    shift = vectors.mean(axis=0) - state.mean
    variance = (1 - share) * (state.variance + share * shift**2) + share * vectors.var(axis=0)
    return state._replace(mean=state.mean + share * shift, variance=variance)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class PPO(Gradient):
    """Proximal policy optimisation (Schulman et al. 2017): `Gradient` with clipping, and several passes in minibatches.

    It has the same arguments, and other defaults for some.
    """

    step_size: Setting = setting(1e-3)
    patience: Setting = setting(2e6, low=1)  # Clipping bounds each update, so the steps can stay long for longer.
    horizon: Setting = setting(20.0, low=1)
    clip: Setting = setting(0.2)
    passes: int = _fixed(4)
    minibatches: int = _fixed(4)
    block_size: int = _fixed(64)
