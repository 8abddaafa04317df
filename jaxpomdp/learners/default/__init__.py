"""The default learner, and the parts that it is made of. docs/method.md says how they fit together."""

from jaxpomdp.learners.default.ascent import Ascent
from jaxpomdp.learners.default.blockwise import Blockwise
from jaxpomdp.learners.default.challengers import Challengers
from jaxpomdp.learners.default.critic import Critic
from jaxpomdp.learners.default.exploration import Exploration
from jaxpomdp.learners.default.horizon import Horizon
from jaxpomdp.learners.default.preset import Default
from jaxpomdp.learners.default.report import Report
from jaxpomdp.learners.default.returns import BlockSums, Rule, added_up
from jaxpomdp.learners.default.scale import Scale
from jaxpomdp.learners.default.step import Step
from jaxpomdp.learners.default.trials import Trials
from jaxpomdp.learners.default.window import Window

__all__ = [
    "Ascent",
    "BlockSums",
    "Blockwise",
    "Challengers",
    "Critic",
    "Default",
    "Exploration",
    "Horizon",
    "Report",
    "Rule",
    "Scale",
    "Step",
    "Trials",
    "Window",
    "added_up",
]
