"""One run of a model on the host, a step at a time."""

import numpy as np

from jaxpomdp.models.model import Model
from jaxpomdp.models.rows import RowSampler, canonical


class Walk:
    """`reset` and `step` give the message. An episode is over on entering a terminal state, or at the time limit."""

    def __init__(self, model: Model) -> None:
        self.model, self.state, self.time = model, -1, 0
        tables = (canonical(model.start[None]), model.first_messages, model.transitions, model.emissions)
        self._start, self._first_message, self._move, self._message = map(RowSampler, tables)

    def reset(self, rng: np.random.Generator) -> int:
        self.state, self.time = int(self._start(0, rng)), 0
        return int(self._first_message(self.state, rng))

    def step(self, action: int, rng: np.random.Generator) -> int:
        first_row = action * self.model.num_states
        self.state, self.time = int(self._move(first_row + self.state, rng)), self.time + 1
        return int(self._message(first_row + self.state, rng))

    @property
    def terminated(self) -> bool:
        return bool(self.model.terminal[self.state])

    @property
    def truncated(self) -> bool:
        return self.time == self.model.time_limit and not self.terminated
