"""What a result keeps of its learners' actors beside their arrays. Reading it needs no JAX."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Form(NamedTuple):
    description: dict[str, Any]
    like: Any = None  # An actor's shapes, until the result is saved.

    def stored(self) -> dict[str, Any]:
        return self.description

    @staticmethod
    def restored(description: dict[str, Any]) -> "Form":
        return Form(description)

    def policy(self, arrays: Mapping[str, Any], view: Any, network: Any) -> Any:
        from jaxpomdp.networks.policy import NetworkPolicy

        return NetworkPolicy.restored(self.description, arrays, view, network, self.like)
