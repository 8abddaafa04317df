"""How a stored run read its model. A run goes on as it began, and a new one has none of these."""

from typing import NamedTuple


class Conventions(NamedTuple):
    absorbing_states_end: bool = False  # Even those that pay. The first message is then the mean over the actions.
    all_rewards_count: bool = False  # Outliers too set the rewards' offset, and the hash spells out every outcome.
    restarts_peek: bool = False  # After a restart the message is drawn as after any step, by the action just taken.
