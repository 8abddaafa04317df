"""The learners. They see messages, actions and rewards, and nothing of the model."""

from jaxpomdp.learners.baselines import Olpomdp, QLearning, Sarsa
from jaxpomdp.learners.by_name import LEARNERS, named
from jaxpomdp.learners.default import Default
from jaxpomdp.learners.gradient import Gradient
from jaxpomdp.learners.paper import Batch, Online

__all__ = ["LEARNERS", "Batch", "Default", "Gradient", "Olpomdp", "Online", "QLearning", "Sarsa", "named"]
