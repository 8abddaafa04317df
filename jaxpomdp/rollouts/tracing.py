"""A user's function as the program that it traces to. That identifies it, and tells whether it can take XLA's hints."""

import functools
import hashlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

# What is known to compile under `xla.one_kernel`, after `vmap` too. A test runs every one of them there.
FUSABLE = frozenset(
    """abs add and argmax argmin atan2 bitcast_convert_type broadcast_in_dim ceil clamp concatenate cond
    convert_element_type copy cos custom_jvp_call div dynamic_slice eq erf erf_inv exp expm1 floor gather ge gt
    integer_pow iota is_finite jit le log log1p logistic lt max min mul ne neg nextafter not or pad pow random_bits
    random_fold_in random_split random_unwrap random_wrap reduce_and reduce_max reduce_min reduce_or reduce_sum rem
    reshape rev round rsqrt select_n shift_left shift_right_arithmetic shift_right_logical sign sin slice split sqrt
    square squeeze stack stop_gradient sub tanh transpose unstack xor""".split()  # noqa: SIM905
)


@jax.tree_util.register_static
class Traced:
    """Two are equal if they compute the same from the same constants, so a second sweep compiles nothing."""

    def __init__(self, function: Callable, *example: Any) -> None:
        self._closed, self.like = jax.make_jaxpr(function, return_shape=True)(*example)
        self._tree: Any = jax.tree.structure(self.like)

    def __call__(self, *arguments: Any) -> Any:
        given = zip(jax.tree.leaves(arguments), self._closed.in_avals, strict=True)
        found = core.jaxpr_as_fun(self._closed)(*(jnp.asarray(leaf, wanted.dtype) for leaf, wanted in given))
        return jax.tree.unflatten(self._tree, found)

    @functools.cached_property
    def _parts(self) -> list[Any]:
        return list(_spelt_out(self._closed))

    @functools.cached_property
    def primitives(self) -> frozenset[str]:
        return frozenset(part.name for part in self._parts if isinstance(part, core.Primitive))

    @functools.cached_property
    def digest(self) -> str:
        """The same in every process with the same release of JAX."""
        digest = hashlib.sha256()
        for part in self._parts:
            text = part if isinstance(part, bytes) else re.sub(r" at 0x[0-9a-f]+", "", str(part)).encode()
            digest.update(text + b";")
        return digest.hexdigest()

    def __hash__(self) -> int:
        return hash(self.digest)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Traced) or any("callback" in name for name in self.primitives):
            return self is other  # A trace does not show what a callback does.
        return self.digest == other.digest and self._tree == other._tree

    def may_be_true(self, select: Callable[[Any], Any]) -> bool:
        """Whether the output that `select` picks depends on an argument, or else is true."""
        jaxpr, tree = self._closed.jaxpr, self._tree
        output = jaxpr.outvars[select(jax.tree.unflatten(tree, range(tree.num_leaves)))]
        needed = {id(output)}
        equations: list[Any] = []
        for equation in reversed(jaxpr.eqns):
            if needed.intersection(map(id, equation.outvars)):
                needed.update(map(id, equation.invars))
                equations.insert(0, equation)
        if needed.intersection(map(id, jaxpr.invars)):
            return True
        alone = jaxpr.replace(eqns=equations, outvars=[output])
        with jax.ensure_compile_time_eval():
            return bool(jax.core.eval_jaxpr(alone, self._closed.consts, *[None] * len(self._closed.in_avals))[0])


def _spelt_out(value: Any) -> Iterator[Any]:
    """Every operation, setting and constant of a program. JAX's own text of it leaves out the constants."""
    if hasattr(value, "eqns"):
        jaxpr = getattr(value, "jaxpr", value)
        yield from _spelt_out(list(getattr(value, "consts", ())))
        number: dict[Any, int] = {}

        def variables(used: list) -> Iterator[Any]:
            for variable in used:
                yield variable.aval.str_short()
                yield from (
                    _spelt_out(variable.val)
                    if isinstance(variable, core.Literal)
                    else [number.setdefault(variable, len(number))]
                )

        yield from variables([*jaxpr.constvars, *jaxpr.invars])
        for equation in jaxpr.eqns:
            yield equation.primitive
            yield from _spelt_out(sorted(equation.params.items()))
            yield from variables([*equation.invars, *equation.outvars])
        yield from variables(list(jaxpr.outvars))
    elif isinstance(value, list | tuple):
        yield len(value)
        for entry in value:
            yield from _spelt_out(entry)
    elif isinstance(value, jax.core.Tracer):  # Of the user's own `jit`, within which nothing is compared.
        yield id(value)
    elif hasattr(value, "__array__") and not isinstance(value, type):
        yield np.asarray(untyped(value)).tobytes()
    else:
        yield value


def _is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def untyped(tree: Any) -> Any:
    """With each random key as its plain words, which can be mapped, stored and split like any array."""
    return jax.tree.map(lambda leaf: jax.random.key_data(leaf) if _is_key(leaf) else leaf, tree)


def typed(tree: Any, like: Any) -> Any:
    """The reverse of `untyped`."""

    def restored(leaf: Any, wanted: Any) -> Any:
        return jax.random.wrap_key_data(leaf, dtype=wanted.dtype) if _is_key(wanted) else leaf

    return jax.tree.map(restored, tree, like)
