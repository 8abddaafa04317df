"""What all wrappers of environments share."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array

from jaxpomdp.encoders import Encoder
from jaxpomdp.protocols import BlockEnvironment, Names, Outline, State, declares

STATIC = {"static": True}


class WrappedState(NamedTuple):
    inner: State
    own: Any  # What the wrapper itself keeps. Checkpoints have it under this name.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Wrapped(BlockEnvironment):
    """Its state is a `WrappedState`. What it does not change, it takes from `inner`."""

    inner: BlockEnvironment
    num_messages: int = dataclasses.field(metadata=STATIC)
    num_actions: int = dataclasses.field(metadata=STATIC)
    name: str = dataclasses.field(metadata=STATIC)
    outline: Outline = dataclasses.field(metadata=STATIC)

    @property
    def has_episodes(self) -> bool:  # type: ignore[override]
        return self.inner.has_episodes

    @property
    def on_host(self) -> bool:  # type: ignore[override]
        return self.inner.on_host

    @property
    def encoder(self) -> Encoder | None:
        return self.inner.encoder

    def names(self) -> Names:
        return self.inner.names()

    def inner_is_fusable(self) -> bool:
        return declares(self.inner, "fusable")

    @property
    def axes(self) -> dict[str, np.ndarray]:
        return self.inner.axes

    def with_settings(self, settings: dict[str, Array]) -> BlockEnvironment:
        return dataclasses.replace(self, inner=self.inner.with_settings(settings))

    def stored(self, state: WrappedState) -> WrappedState:
        return state._replace(inner=self.inner.stored(state.inner))

    def restored(self, stored: WrappedState) -> WrappedState:
        return stored._replace(inner=self.inner.restored(stored.inner))

    def close(self) -> None:
        self.inner.close()
