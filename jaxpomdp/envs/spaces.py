"""From the spaces of gymnax and Gymnasium to messages and numbered actions."""

import math
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxpomdp.encoders import Bins, Digits, Encoder, Lookup, entry_name, entry_paths, leaves

MOST_FINITE = 100_000  # Values of a finite space that each get a message.
MOST_ACTIONS = 10_000
MOST_ENTRIES = 2048  # Of an observation.
MOST_KNOWN = 1024  # Distinct observations that each get a message.
# Bins are as fine as USUAL_BINS messages allow. Two to an entry may take up to MOST_BINS.
USUAL_BINS, MOST_BINS, MOST_CUTS = 128, 1024, 15
EXPLORED_STEPS = 20_000
Vectors = Float[np.ndarray, "steps entries"]
GIVE_ONE = "Give a function from observations to messages, such as jaxpomdp.Bins of the few entries that matter."


def _is(space: Any, kind: str) -> bool:
    """By name, since two libraries and their forks each have these classes."""
    return any(base.__name__ == kind for base in type(space).__mro__)


def _ranges(space: Any) -> tuple[np.ndarray, np.ndarray] | None:
    """The lowest value and the number of values of each entry, if the space is finite."""
    if _is(space, "MultiBinary"):
        return np.zeros(space.shape, int), np.full(space.shape, 2)
    if _is(space, "Discrete") or _is(space, "MultiDiscrete"):
        sizes = np.asarray(space.n if _is(space, "Discrete") else space.nvec)
        return np.broadcast_to(getattr(space, "start", 0), sizes.shape), sizes
    return None


def digits_of(space: Any) -> Digits | None:
    """The numbering of a finite space's values."""
    lows, sizes, names = [], [], []
    for path, part in leaves(space):
        if (ranges := _ranges(part)) is None:
            return None
        lows += ranges[0].ravel().tolist()
        sizes += ranges[1].ravel().tolist()
        names += [entry_name((*path, *index)) for index in np.ndindex(ranges[1].shape)]
    return Digits(lows, sizes, names)


def numbered_actions(space: Any, name: str) -> Digits:
    if (digits := digits_of(space)) is None:
        raise ValueError(
            f"{name} has continuous actions, and a policy here is a table. Wrap it to take a few discrete ones, as "
            "Gymnasium's DiscretizeAction does."
        )
    if digits.num_messages > MOST_ACTIONS:
        raise ValueError(f"{name} has over {MOST_ACTIONS:,} actions, the limit. Wrap it to offer those that matter.")
    return digits


def value_of(space: Any, digits: Iterator[Any], xp: Any) -> Any:
    """The value of a finite space that has these entries."""
    parts = getattr(space, "spaces", None)
    if isinstance(parts, Mapping):
        return {key: value_of(parts[key], digits, xp) for key in sorted(parts)}
    if parts is not None:
        return tuple(value_of(part, digits, xp) for part in parts)
    if _is(space, "Discrete"):
        return next(digits)
    return xp.asarray([next(digits) for _ in range(math.prod(space.shape))], space.dtype).reshape(space.shape)


def chosen_encoder(name: str, space: Any, example: Any, explore: Callable[[], Vectors]) -> Encoder:
    """The messages of a task for which none were given. `explore` gives the observations of a seeded random run."""
    encoder: Encoder | None = digits_of(space)
    if (size := sum(np.size(leaf) for _, leaf in leaves(example))) > MOST_ENTRIES:
        raise ValueError(
            f"An observation of {name} has {size:,} entries, as an image does, which no table can serve. {GIVE_ONE}"
        )
    if not (isinstance(encoder, Digits) and encoder.num_messages <= MOST_FINITE and len(encoder.sizes) == size):
        vectors, names = explore() + np.float32(0), list(map(entry_name, entry_paths(example)))
        if not np.isfinite(vectors).all():
            raise ValueError(f"Some observations of {name} are not finite. {GIVE_ONE}")
        known = np.unique(vectors, axis=0)
        encoder = Lookup(known, names) if len(known) <= MOST_KNOWN else _at_quantiles(name, vectors, names)
    print(f"{name}: {encoder}.", file=sys.stderr)
    return encoder


def _at_quantiles(name: str, vectors: Vectors, names: list[str]) -> Bins:
    distinct = {entry: values for entry, column in enumerate(vectors.T) if len(values := np.unique(column)) > 1}
    if 2 ** len(distinct) > MOST_BINS:
        raise ValueError(
            f"{len(distinct):,} entries of an observation of {name} vary, and they take over {MOST_KNOWN:,} values "
            f"together, which no table can serve. {GIVE_ONE}"
        )

    def messages(bins: int) -> int:
        return math.prod(min(bins, len(values)) for values in distinct.values())

    bins = max((count for count in range(3, MOST_CUTS + 2) if messages(count) <= USUAL_BINS), default=2)
    edges = {}
    for entry, values in distinct.items():
        between = (values[1:].astype(float) + values[:-1]) / 2
        if len(values) > bins:
            quantiles = np.quantile(vectors[:, entry], np.arange(1, bins) / bins)
            between = between[np.searchsorted(between, quantiles).clip(max=len(between) - 1)]
        # Short numbers can be read, and do not depend on how a processor rounds.
        digits = 1 - math.floor(math.log10(vectors[:, entry].std(dtype=float)))
        edges[entry] = np.unique(between.round(digits) + 0.0).tolist()
    return Bins(edges, [names[entry] for entry in edges])
