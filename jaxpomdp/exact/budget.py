"""How much work a search or a bound may do."""

import math
import time


class Clock:
    """A time limit that the user stated, or none. It remembers whether it has cut anything short."""

    def __init__(self, seconds: float | None = None) -> None:
        if seconds is not None and not seconds > 0:
            raise ValueError(f"The time limit must be above 0 seconds, not {seconds}.")
        self._deadline = math.inf if seconds is None else time.monotonic() + seconds
        self.cut_short = False

    @property
    def left(self) -> float:
        return max(self._deadline - time.monotonic(), 0)

    def stops_work(self) -> bool:
        """Ask only with work still to do."""
        self.cut_short |= self.left == 0
        return self.cut_short


class Budget:
    """Work is counted, not timed, so that a busy machine gives the same answer as an idle one.

    `seconds` is what it would take on a typical core, at `cost` seconds a unit. It is planned for `units`, and stops
    at twice as many.
    """

    def __init__(self, seconds: float, cost: float, clock: Clock | None) -> None:
        if not seconds > 0:
            raise ValueError(f"The search needs a positive number of seconds, not {seconds}.")
        self.units, self.spent = min(seconds, 1e9) / cost, 0
        self.clock = clock or Clock()

    @property
    def expired(self) -> bool:
        return self.spent > 2 * self.units or self.clock.stops_work()
