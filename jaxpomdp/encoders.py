"""Storable functions from observations to messages. They take NumPy's arrays and JAX's, and import no JAX."""

import abc
import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

OUT_OF_RANGE = -(2**31)
Path = tuple[Any, ...]


def leaves(observation: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """The arrays of an observation, or the parts of a space: a Tuple's in order, and a Dict's by their sorted keys."""
    parts = getattr(observation, "spaces", observation)
    if dataclasses.is_dataclass(parts):
        parts = {field.name: getattr(parts, field.name) for field in dataclasses.fields(parts)}
    if isinstance(parts, Mapping | tuple | list):
        for key in sorted(parts) if isinstance(parts, Mapping) else range(len(parts)):
            yield from leaves(parts[key], (*path, key))
    elif parts is not None:
        yield path, parts


def _library(*arrays: Any) -> Any:
    """jax.numpy if any of these is JAX's, and else NumPy."""
    libraries = (array.__array_namespace__() for array in arrays if hasattr(array, "__array_namespace__"))
    return next((library for library in libraries if library is not np), np)


def flattened(observation: Any) -> Any:
    """All its entries, as one float32 vector."""
    arrays = [leaf for _, leaf in leaves(observation)]
    xp = _library(*arrays)
    return xp.concatenate([xp.asarray(array, xp.float32).ravel() for array in arrays])


def entry_paths(observation: Any) -> list[Path]:
    """Where each entry of the flattened observation comes from."""
    return [(*path, *index) for path, leaf in leaves(observation) for index in np.ndindex(np.shape(leaf))]


def entry_name(path: Path) -> str:
    """Such as "x[2]", "speed" or "grid[3][1]"."""
    head, rest = (path[0], path[1:]) if path and isinstance(path[0], str) else ("x", path)
    return head + "".join(f"[{key}]" for key in rest)


class Encoder(abc.ABC):
    """Call it with an observation. One that it has no message for gives -2³¹, which fails the learner."""

    num_messages: int

    def __call__(self, observation: Any) -> Any:
        return self.of_vectors(flattened(observation), observation)

    def each(self, observations: Sequence[Any]) -> np.ndarray:
        """For many on the host, which is much faster than one by one."""
        if isinstance(observations[0], np.ndarray | np.generic | int):
            vectors = np.array(observations, np.float32).reshape(len(observations), -1)
        else:
            vectors = np.array(list(map(flattened, observations)))
        return self.of_vectors(vectors, observations[0])

    @abc.abstractmethod
    def of_vectors(self, vectors: Any, example: Any) -> Any:
        """From flattened observations [..., entry], which are shaped like `example`."""

    @property
    @abc.abstractmethod
    def messages(self) -> tuple[str, ...]:
        """Their names."""

    @abc.abstractmethod
    def stored(self) -> dict[str, Any]:
        """As JSON, for `restored`."""


class Bins(Encoder):
    """Cuts entries of an observation into bins. The last entry's bin changes fastest.

    Args:
        edges: for each entry that is to be seen, the values at which a new bin starts. A number counts through the
            flattened observation, so `Bins({2: [0], 3: [0]})` shows the signs of entries 2 and 3. An entry of a Dict
            or a Tuple can also be given by its key or path, as in
            `Bins({"angle": [0], ("place", 1): [-1, 1]})`.
        names: of those entries, for the names of the messages.
    """

    def __init__(self, edges: Mapping[Any, Sequence[float]], names: Sequence[str] | None = None) -> None:
        self.edges = {entry: np.asarray(cuts, float) for entry, cuts in edges.items()}
        if not self.edges or not all(
            cuts.ndim == 1 and (np.diff(cuts, prepend=-np.inf) > 0).all() for cuts in self.edges.values()
        ):
            raise ValueError("Bins needs, for at least one entry, a list of edges in rising order.")
        self.names = list(names or (entry_name(_as_path(entry)) for entry in self.edges))
        self.num_messages = math.prod(len(cuts) + 1 for cuts in self.edges.values())

    def _position(self, entry: Any, example: Any, size: int) -> int:
        if isinstance(entry, int | np.integer):
            if not -size <= entry < size:
                raise ValueError(f"The observation has {size} entries, so there is no entry {entry}.")
            return int(entry)
        paths = entry_paths(example)
        found = [at for at, path in enumerate(paths) if path[: len(_as_path(entry))] == _as_path(entry)]
        if len(found) != 1:
            raise ValueError(f"{entry!r} is not one entry of the observation, whose first are {paths[:8]}.")
        return found[0]

    def of_vectors(self, vectors: Any, example: Any) -> Any:
        xp, message, valid = _library(vectors), 0, True
        for entry, cuts in self.edges.items():
            value = vectors[..., self._position(entry, example, vectors.shape[-1])]
            message = message * (len(cuts) + 1) + sum((value >= edge).astype("int32") for edge in cuts.tolist())
            valid &= value == value
        return xp.where(valid, message, OUT_OF_RANGE)

    @property
    def messages(self) -> tuple[str, ...]:
        def ranges(name: str, cuts: np.ndarray) -> list[str]:
            ends = [f"{edge:.12g}" for edge in cuts]
            between = (f"{low}<={name}<{high}" for low, high in itertools.pairwise(ends))
            return [f"{name}<{ends[0]}", *between, f"{name}>={ends[-1]}"] if ends else [name]

        return tuple(map(",".join, itertools.product(*map(ranges, self.names, self.edges.values()))))

    def __str__(self) -> str:
        listed = (
            f"{name} at {', '.join(f'{edge:g}' for edge in cuts)}"
            for name, cuts in zip(self.names, self.edges.values(), strict=True)
        )
        return f"{self.num_messages:,} messages, by cutting {'; '.join(listed)}"

    def stored(self) -> dict[str, Any]:
        entries = [int(entry) if isinstance(entry, np.integer) else entry for entry in self.edges]
        return {
            "kind": "bins",
            "entries": entries,
            "edges": [cuts.tolist() for cuts in self.edges.values()],
            "names": self.names,
        }


def _as_path(entry: Any) -> Path:
    return entry if isinstance(entry, tuple) else (entry,)


class Digits(Encoder):
    """A message for each value of a finite space. Entry i has sizes[i] values from lows[i], and the last is fastest."""

    def __init__(self, lows: Sequence[int], sizes: Sequence[int], names: Sequence[str]) -> None:
        self.lows, self.sizes, self.names = list(map(int, lows)), list(map(int, sizes)), list(names)
        self.num_messages = math.prod(self.sizes)

    def of_vectors(self, vectors: Any, example: Any) -> Any:
        xp, message, valid = _library(vectors), 0, True
        for entry, (low, size) in enumerate(zip(self.lows, self.sizes, strict=True)):
            digit = vectors[..., entry] - low
            message, valid = message * size + digit, valid & (digit >= 0) & (digit < size)
        return xp.where(valid, message, OUT_OF_RANGE).astype("int32")

    def values(self) -> Iterator[tuple[int, ...]]:
        return itertools.product(*(range(low, low + size) for low, size in zip(self.lows, self.sizes, strict=True)))

    @property
    def messages(self) -> tuple[str, ...]:
        if self.names == ["x"]:
            return tuple(str(value) for (value,) in self.values())
        return tuple(",".join(map("{}={}".format, self.names, value)) for value in self.values())

    def __str__(self) -> str:
        return f"{self.num_messages:,} messages, one for each value of the space"

    def stored(self) -> dict[str, Any]:
        return {"kind": "digits", "lows": self.lows, "sizes": self.sizes, "names": self.names}


class Lookup(Encoder):
    """A message for each of the `known` flattened observations, and a last one for all others."""

    def __init__(self, known: Any, names: Sequence[str]) -> None:
        self.known, self.names = np.array(known, np.float32), list(names)
        self.num_messages = len(self.known) + 1
        self._multipliers = np.random.default_rng(0).integers(2**32, size=len(self.names), dtype=np.uint32) | 1
        keys = self._hashed(self.known)
        self._order = np.argsort(keys)
        self._keys = keys[self._order]
        if (np.diff(self._keys) == 0).any():
            raise ValueError("Two of the observations cannot be told apart. Give the function to messages yourself.")

    def _hashed(self, vectors: Any) -> Any:
        """32 bits for each vector, so that a step looks one number up and compares no rows."""
        bits = _library(vectors).where(vectors == 0, np.float32(0), vectors).view(np.uint32)  # -0.0 has other bits.
        mixed = (bits ^ bits >> 16) * self._multipliers
        return ((mixed ^ mixed >> 15) * np.uint32(0x2C1B3C6D)).sum(axis=-1, dtype=np.uint32)

    def of_vectors(self, vectors: Any, example: Any) -> Any:
        xp, key = _library(vectors), self._hashed(vectors)
        keys = xp.asarray(self._keys)
        place = xp.minimum(xp.searchsorted(keys, key), len(keys) - 1)
        return xp.where(keys[place] == key, xp.asarray(self._order, "int32")[place], len(keys))

    @property
    def messages(self) -> tuple[str, ...]:
        """By the entries that vary and are not 0. An entry that is 1 needs only its name."""
        varies, named = np.ptp(self.known, axis=0) > 0, []
        for vector in self.known:
            parts = (
                self.names[at] + ("" if vector[at] == 1 else f"={vector[at]!s}")
                for at in np.flatnonzero(varies & (vector != 0))
            )
            named.append(",".join(parts) or "zeros")
        return (*named, "(other)")

    def __str__(self) -> str:
        return f"{self.num_messages:,} messages: one for each observation that was met, and one for any other"

    def stored(self) -> dict[str, Any]:
        return {"kind": "lookup", "known": self.known.tolist(), "names": self.names}


def restored(stored: Mapping[str, Any] | None) -> Encoder | None:
    if stored is None:
        return None
    if stored["kind"] == "bins":
        entries = (tuple(entry) if isinstance(entry, list) else entry for entry in stored["entries"])
        return Bins(dict(zip(entries, stored["edges"], strict=True)), stored["names"])
    if stored["kind"] == "digits":
        return Digits(stored["lows"], stored["sizes"], stored["names"])
    return Lookup(stored["known"], stored["names"])
