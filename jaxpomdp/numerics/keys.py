"""Random keys for users' code. They give the very numbers of JAX's default keys, through our written-out Threefry."""

import math

import jax
import jax.numpy as jnp
from jax.extend.random import define_prng_impl, threefry_prng_impl
from jaxtyping import Array, Key

from jaxpomdp.numerics import xla
from jaxpomdp.numerics.streams import Words, hashed_once, threefry


def _hashed(key: Array, shape: tuple[int, ...]) -> Words:
    """Each entry hashes its own position, as with JAX's `jax_threefry_partitionable`."""
    position = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
    words = (key[0], key[1]), (jnp.zeros_like(position), position)
    return jax.lax.platform_dependent(*words, cpu=_in_own_loop, default=threefry)


def _in_own_loop(key: Words, counter: Words) -> Words:
    """Fused with a user's code, a hash is repeated for each use, and often not in vectors.

    JAX traces this only when it lowers that code, by which time nothing says what it is for.
    """
    with xla.tracing_for("kernel"):
        return hashed_once(key, counter)


def _bits(key: Array, width: int, shape: tuple[int, ...]) -> Array:
    high, low = _hashed(key, shape)
    return high.astype(jnp.uint64) << 32 | low if width == 64 else (high ^ low).astype(f"uint{width}")


FAST = define_prng_impl(
    key_shape=(2,),
    seed=threefry_prng_impl.seed,
    split=lambda key, shape: jnp.stack(_hashed(key, shape), axis=-1),
    random_bits=_bits,
    fold_in=lambda key, data: jnp.stack(threefry((key[0], key[1]), (jnp.uint32(0), jnp.uint32(data)))),
    name="jaxpomdp_threefry",
    tag="fry2",
)


def key_of(words: Words, *, fast: bool) -> Key[Array, "*learners"]:
    return jax.random.wrap_key_data(jnp.stack(words, axis=-1), impl=FAST if fast else "threefry2x32")
