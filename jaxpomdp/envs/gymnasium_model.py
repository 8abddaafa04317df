"""A model as a Gymnasium environment. Importing this needs Gymnasium."""

from typing import Any

import gymnasium
import numpy as np
from scipy import sparse

from jaxpomdp.checks.arguments import whole_number
from jaxpomdp.models.model import Model


class ModelEnv(gymnasium.Env):
    """A model as a Gymnasium environment. `info["state"]` is the hidden state.

    An episode terminates with the step taken in a terminal state, so that state's reward is paid once. It is
    truncated where `with_restarts(model, steps)` cuts it.
    """

    def __init__(self, model: Model) -> None:
        self.model = model
        self.observation_space = gymnasium.spaces.Discrete(model.num_messages)
        self.action_space = gymnasium.spaces.Discrete(model.num_actions)
        self._state: int | None = None

    def _draw(self, table: sparse.csr_array, row: int) -> int:
        entries = slice(table.indptr[row], table.indptr[row + 1])
        return int(self.np_random.choice(table.indices[entries], p=table.data[entries]))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self._state = int(self.np_random.choice(self.model.num_states, p=self.model.start))
        return self._draw(self.model.first_messages, self._state), {"state": self._state}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        model, state = self.model, self._state
        if state is None:
            raise gymnasium.error.ResetNeeded("Call reset before step.")
        action = whole_number("The action", np.asarray(action), least=0, most=model.num_actions - 1)
        self._state = self._draw(model.transitions, action * model.num_states + state)
        message = self._draw(model.emissions, action * model.num_states + self._state)
        reward = model.reward.at(*np.array([[action], [state], [self._state], [message]]))[0]
        terminated = model.terminal[state] or (model.ends is not None and model.ends[state])
        truncated = model.cuts is not None and model.cuts[state]
        return message, float(reward), bool(terminated), bool(truncated), {"state": self._state}
