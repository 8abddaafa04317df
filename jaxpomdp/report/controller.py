"""A policy as people read it: only the rows that it reaches, and with memory as a graph."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxpomdp.policy import Memory, Policy
from jaxpomdp.report.tables import Table
from jaxpomdp.results.result import Result

RARE = 0.01  # A row is left out if it occurs less than this share of what it would if all were as common.
UNLIKELY = 0.005  # So is a choice less likely than this.


class Controller(NamedTuple):
    policy: Policy
    share: Float[np.ndarray, " messages"]  # Of the steps. NaN if it is not known.
    memory: Memory | None

    @staticmethod
    def of(result: Result, quantile: float = 0.5) -> "Controller":
        return Controller(result.learned_policy(quantile), result.share[result.learner_at(quantile)], result.memory)

    @property
    def reached(self) -> list[int]:
        """By memory state, and then by message."""
        rows = np.flatnonzero(~(self.share < RARE / len(self.share))).tolist()
        return sorted(rows, key=lambda row: row % (self.memory.size if self.memory else 1))

    def choices(self, row: int) -> list[tuple[str, int, float]]:
        """A row's likely actions, each with the memory state that it writes and its chance."""
        size, _, actions = self.memory or (1, (), self.policy.actions)
        chances = self.policy.table[row]
        likely = [a for a in np.argsort(-chances, kind="stable").tolist() if chances[a] >= min(UNLIKELY, chances.max())]
        return [(actions[action // size], action % size, chances[action]) for action in likely]

    def table(self) -> Table:
        occurs = {row: "" if np.isnan(self.share[row]) else f"{100 * self.share[row]:.3g}%" for row in self.reached}
        if self.memory is None:
            rows = [
                [self.policy.messages[row], text, *(f"{p:.3f}" for p in self.policy.table[row])]
                for row, text in occurs.items()
            ]
            return Table(["message", "occurs", *self.policy.actions], rows)
        size, messages, _ = self.memory
        rows = [
            [
                str(row % size),
                messages[row // size],
                text,
                ", ".join("{} -> {} ({:.2f})".format(*own) for own in self.choices(row)),
            ]
            for row, text in occurs.items()
        ]
        return Table(["memory", "message", "occurs", "action -> next memory (probability)"], rows)

    def edges(self) -> dict[tuple[int, int], list[str]]:
        """From one memory state to another: the messages and actions that lead that way."""
        assert self.memory is not None
        size, messages, _ = self.memory
        found: dict[tuple[int, int], list[Any]] = {}
        for row in self.reached:
            for action, written, chance in self.choices(row):
                if chance >= 10 * UNLIKELY:
                    text = f"{messages[row // size]}: {action}" + f" ({chance:.2f})" * int(chance < 0.95)
                    found.setdefault((row % size, written), []).append(text)
        return found
