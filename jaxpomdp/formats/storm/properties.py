"""What a property asks for."""

import re
from typing import Any, NamedTuple

from jaxpomdp.formats.source import Source
from jaxpomdp.formats.storm.library import expression, reported, storm
from jaxpomdp.objectives import Objective

FORMS = (
    "The forms are Pmax=? or Pmin=? of [F goal], [safe U goal], [F<=k goal] or [safe U<=k goal]; Rmax=? or Rmin=? of "
    "[F goal], [C], [C<=k], [Cdiscount=g] or [LRA]; and Tmin=? or Tmax=? of [F goal]."
)
SYNTAX = """Check its names, and keep a label's double quotes from the shell, as in --property 'Pmax=? [F "goal"]'."""


class Question(NamedTuple):
    operator: str  # "P" for the chance of the goal, "R" for rewards, and "T" for steps.
    objective: Objective | None
    structure: str | None = None  # The name of the rewards.
    safe: Any = None  # Storm's formulas.
    goal: Any = None
    time_limit: int | None = None

    @property
    def sign(self) -> int:
        return self.objective.sign if self.objective else 1

    @property
    def until_goal(self) -> bool:
        """Whether it is a sum up to the goal, which is infinite for a policy that may not get there."""
        return self.operator != "P" and self.goal is not None

    @property
    def labels(self) -> list[str]:
        return re.findall(r'"([^"]*)"', " ".join(map(str, self.conditions)))

    @property
    def conditions(self) -> list[Any]:
        return [formula for formula in (self.safe, self.goal) if formula is not None]


def asked(source: Source, text: str | None, program: Any = None) -> Question:
    if text is None:
        return Question("R", None)
    bare = re.sub(r'"[^"]*"', '""', text)
    if re.search(r"\bfilter\s*\(", bare):  # Storm would drop it.
        raise source.error(None, "property", "a filter is not supported. Values are from the model's initial states.")
    if always := re.search(r"\[\s*G\b\s*((?:<=?\s*\w+|\[[^\]]*\])?)", bare):
        cause = f"G is not supported. The chance of [G{always[1]} safe] is 1 minus that of [F{always[1]} !safe]"
        raise source.error(None, "property", f"{cause}: ask for that, with min and max swapped.")
    logic = storm().logic
    operators = {
        logic.ProbabilityOperatorFormula: "P",
        logic.RewardOperatorFormula: "R",
        logic.TimeOperatorFormula: "T",
    }
    with reported(source, "property", "the property", SYNTAX):
        found = [parsed.get_raw_formula() for parsed in storm().parse_properties(text, program)]
    if len(found) != 1:
        raise source.error(None, "property", f"a policy is judged by one property, but {len(found)} were given.")
    [formula] = found
    question = None
    if operator := operators.get(type(formula)):
        if formula.has_bound or not formula.has_optimality_type:
            cause = f"the property {formula} does not ask for a best value. Write {operator}max=? or {operator}min=?."
            raise source.error(None, "property", cause)
        with reported(source, "property", "the property"):
            question = _question(operator, formula, program)
    # A chance within a condition would be of a policy that sees the state.
    if question is None or any(
        not isinstance(condition, logic.StateFormula) or "[" in str(condition) for condition in question.conditions
    ):
        raise source.error(None, "property", f"the property {formula} is not supported. {FORMS}")
    return question


def _question(operator: str, formula: Any, program: Any) -> Question | None:
    logic, path = storm().logic, formula.subformula
    maximises = formula.optimality_type == logic.OptimizationDirection.MAXIMIZE
    terms = (("risk", "chance") if operator == "P" else ("cost", "reward"))[maximises]
    structure = formula.reward_name if operator == "R" and formula.has_reward_model_name() else None
    question = Question(operator, Objective("episode", terms=terms), structure)
    if isinstance(path, logic.EventuallyFormula):
        return question._replace(goal=path.subformula)
    if isinstance(path, logic.UntilFormula):
        return question._replace(safe=path.left_subformula, goal=path.right_subformula)
    if isinstance(path, logic.LongRunAverageRewardFormula):
        return question._replace(objective=Objective("average", terms=terms))
    if isinstance(path, logic.DiscountedTotalRewardFormula):
        return question._replace(objective=Objective("discounted", path.discount_factor_double, terms))
    # stormpy has no class for a total, and does not tell what a bound counts or if it is strict. The text does.
    if str(path) == "C":
        return question
    if type(path) is logic.CumulativeRewardFormula and (bound := re.fullmatch(r"C<(=?)([^,]*)", str(path))):
        return _bounded(question, expression(bound[2], program), strict=not bound[1])
    if isinstance(path, logic.BoundedUntilFormula) and (bound := re.search(r" U(<=|<|\[0, )", str(path))):
        question = question._replace(safe=path.left_subformula, goal=path.right_subformula)
        return _bounded(question, path.upper_bound_expression, strict=bound[1] == "<")
    return None


def _bounded(question: Question, bound: Any, *, strict: bool) -> Question:
    steps = 0 if bound.contains_variables() else bound.evaluate_as_double() - strict
    if steps < 1 or steps % 1:
        raise ValueError(f"its bound {bound} must allow a whole number of steps, at least 1.")
    return question._replace(time_limit=int(steps))
