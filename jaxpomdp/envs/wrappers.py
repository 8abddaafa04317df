"""Letting a memoryless policy see more, in a model or an environment. Each wrapper starts afresh with every episode."""

from collections.abc import Callable
from typing import Any

from jaxpomdp.checks.arguments import whole_number
from jaxpomdp.envs.remembering import remembering
from jaxpomdp.models import memory
from jaxpomdp.models.model import Model
from jaxpomdp.rollouts.user_code import as_block_environment


def _wrapped(task: Any, for_model: Callable[..., Model], kind: str, *amount: int) -> Any:
    if isinstance(task, Model):
        return for_model(task, *amount)
    return remembering(as_block_environment(task), kind, *amount)


def with_memory(model: Any, size: int) -> Any:
    """Let the policy read and write one of `size` memory states, which is 0 at the start.

    Message m with memory k is message m * size + k. Action a * size + k takes action a and writes k.

    Args:
        model: a `Model` or an `Environment`.
        size: the number of memory states.
    """
    return _wrapped(model, memory.with_memory, "memory", whole_number("The memory size", size))


def with_previous_action(model: Any) -> Any:
    """Show the last action too: message m after action a is m * num_actions + a.

    Args:
        model: a `Model` or an `Environment`.
    """
    return _wrapped(model, memory.with_previous_action, "previous action")


def with_history(model: Any, length: int) -> Any:
    """Show the last `length` messages.

    Args:
        model: a `Model` or an `Environment`.
        length: up to 64. With 1 nothing changes.
    """
    return _wrapped(model, memory.with_history, "history", whole_number("The history length", length, most=64))
