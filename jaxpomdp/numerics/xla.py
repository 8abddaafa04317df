"""Every use of XLA's internals: options for its CPU back end, and hints on where its kernels begin and end.

By default that back end compiles each fused operation into a kernel of its own, and a runtime calls those one by one.
A step of 128 learners is so little work that the calls cost more than it does. The hints put a whole loop into one
kernel. They change nothing that is computed, and are silent unless `tracing_for` turns them on, so a user's own
`jit` and a GPU get plain JAX.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental.xla_metadata import set_xla_metadata

Output = TypeVar("Output")
CPU_OPTIONS = {
    # XLA uses vectors of at most 256 bits unless it is told otherwise. It never uses wider ones than the processor has.
    "xla_cpu_prefer_vector_width": 512,
    # This pass splits large operations among threads. Each core already has learners of its own, so that would only
    # add waiting. Within `one_kernel` a split operation would not even link, since it calls back into the runtime.
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
}
# What may be handed to the YNNPACK library, which only the runtime can call, and so no kernel. By default it takes
# matrix products and reductions. A network's kernel has no products, since they are written out.
LIBRARY_CALLS = {"tiles": "", "network": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}
# NumPy's name for it changed in 2.4.
HAS_AVX_512 = not {"AVX512F", "X86_V4"}.isdisjoint(np.show_config("dicts")["SIMD Extensions"].get("found", ()))
# What the code being traced is for: "tiles", which turns the hints on, the "kernel" that `one_kernel` makes of a
# part of that, a built-in "network" on a CPU, "wide" or "fused" for a GPU, a user's "own jit" on a CPU, or "plain" JAX.
_target = contextvars.ContextVar("target", default="plain")


def cpu_options(target: str, level: int | None = None) -> dict[str, Any]:
    """For code that is traced for this target. A `level` is that of LLVM's optimisation."""
    options: dict[str, Any] = dict(CPU_OPTIONS)
    if target in LIBRARY_CALLS:
        options["xla_cpu_experimental_ynn_fusion_type"] = LIBRARY_CALLS[target]
    return options if level is None else options | {"xla_backend_optimization_level": level}


@contextlib.contextmanager
def tracing_for(target: str) -> Iterator[None]:
    """With "tiles", code under `one_kernel` must not scatter, sort or call back."""
    token = _target.set(target)
    try:
        yield
    finally:
        _target.reset(token)


def target() -> str:
    return _target.get()


def for_gpu() -> bool:
    """There every kernel costs a launch, and every branch or loop of unknown length a wait for the host."""
    return _target.get() in ("wide", "fused")


def one_kernel(function: Callable[[], Output]) -> Output:
    """function(), compiled into a single kernel, with no call from the runtime for each operation in it.

    XLA does this by itself for loops over a few bytes: it wraps the loop in a call, and marks that call with the two
    attributes below (small_while_loop_hoisting_pass.cc). We set the same marks on a call of our own.

    XLA aborts the process if a marked call has a parameter that nothing in it uses (computation_kernel_emitter.cc).
    So the call returns every array that it was given, and barriers keep JAX from removing those outputs. One more
    hides which arguments are constants, since XLA would move those into the call and leave their parameters unused.
    """
    if _target.get() != "tiles":
        return function()
    with tracing_for("kernel"):
        return _marked(*jax.make_jaxpr(function, return_shape=True)())


def plain_kernel(function: Callable[[], Output]) -> Output:
    """As `one_kernel`, where CPU_OPTIONS cannot be set. The function must not reduce, and gets no other hints.

    XLA then still marks large operations for several threads, but within a kernel heeds that only in an inner call.
    """
    return _marked(*jax.make_jaxpr(function, return_shape=True)())


def _marked(traced: Any, like: Any) -> Any:
    def call(*given: Any) -> Any:
        return jax.lax.optimization_barrier((jax.core.eval_jaxpr(traced.jaxpr, given), given))

    given = jax.lax.optimization_barrier(traced.consts)
    marked = set_xla_metadata(jax.jit(call)(*given), xla_cpu_small_call="true", inlineable="false")
    return jax.tree.unflatten(jax.tree.structure(like), jax.lax.optimization_barrier(marked)[0])


def own_loop(function: Callable[[], Output]) -> Output:
    """function(), in a loop of its own over the learners, where fusion would repeat it in every loop that uses it."""
    if _target.get() != "kernel":
        return function()
    return set_xla_metadata(jax.jit(function)(), inlineable="false")


def index_to_gather(function: Callable[[], Output]) -> Output:
    """function(), which works out the index for a gather.

    On a processor without a fast gather instruction (AMD before Zen 4, most ARM), LLVM leaves a loop that gathers
    unvectorised, with all the arithmetic for its index. In a loop of its own that arithmetic runs in vectors. Every
    processor with AVX-512 has the instruction, and there one loop is faster than two.
    """
    return function() if HAS_AVX_512 else own_loop(function)


def as_table(constants: np.ndarray, shape: tuple[int, ...]) -> Any:
    """The constants, broadcast to `shape` where LLVM cannot see them.

    If it sees that each column has its own, it writes other code for each, and shuffles the rows apart to run it.
    """
    return jax.lax.optimization_barrier(jax.numpy.broadcast_to(constants, shape)) if target() == "tiles" else constants


def if_any(chosen: jax.Array, change: Callable[[Output], Output], state: Output) -> Output:
    """change(state), which must leave all but the `chosen` learners as they are, so that it can be skipped if none is.

    It is a loop of one turn or none. A branch would copy the state, and under `vmap` it would always be taken.
    """
    if for_gpu():
        return change(state)
    first: Any = chosen.any(), state
    return jax.lax.while_loop(lambda turn: turn[0], lambda turn: (False, change(turn[1])), first)[1]
