"""A model as a Gymnasium environment. Importing this needs Gymnasium."""

from typing import Any

import gymnasium
import numpy as np
from scipy import sparse

from jaxpomdp.checks.arguments import whole_number
from jaxpomdp.models.model import Model
from jaxpomdp.models.restarts import with_episodes


class ModelEnv(gymnasium.Env):
    """`info["state"]` is the hidden state, and `info["action_mask"]` is there if not all actions are always offered.

    An episode terminates on entering a terminal state, and is truncated at the model's time limit.
    """

    def __init__(self, model: Model) -> None:
        self.model = with_episodes(model)
        self.observation_space = gymnasium.spaces.Discrete(model.num_messages)
        self.action_space = gymnasium.spaces.Discrete(model.num_actions)
        self._state: int | None = None
        self._time = 0

    def _info(self, message: int) -> dict[str, Any]:
        offered = self.model.offered
        return {"state": self._state} | ({} if offered is None else {"action_mask": offered[message].astype(np.int8)})

    def _draw(self, table: sparse.csr_array, row: int) -> int:
        entries = slice(table.indptr[row], table.indptr[row + 1])
        return int(self.np_random.choice(table.indices[entries], p=table.data[entries]))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self._state = int(self.np_random.choice(self.model.num_states, p=self.model.start))
        self._time, message = 0, self._draw(self.model.first_messages, self._state)
        return message, self._info(message)

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        model, state = self.model, self._state
        if state is None:
            raise gymnasium.error.ResetNeeded("Call reset before step.")
        action = whole_number("The action", np.asarray(action), least=0, most=model.num_actions - 1)
        self._state = self._draw(model.transitions, action * model.num_states + state)
        message = self._draw(model.emissions, action * model.num_states + self._state)
        reward = model.reward.at(*np.array([[action], [state], [self._state], [message]]))[0]
        self._time += 1
        terminated = bool(model.terminal[self._state])
        return (
            message,
            float(reward),
            terminated,
            not terminated and self._time == model.time_limit,
            self._info(message),
        )
