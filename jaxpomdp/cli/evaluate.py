"""`evaluate`."""

import os
from typing import Any

import numpy as np

from jaxpomdp import exact
from jaxpomdp.cli import common
from jaxpomdp.exact.evaluation import tables_for
from jaxpomdp.exact.problem import pose
from jaxpomdp.exact.summary import all_values
from jaxpomdp.models.model import Model
from jaxpomdp.objectives import Objective
from jaxpomdp.policy import Policy, read_policy_file
from jaxpomdp.report.intervals import LEAST_SEEDS, Interval, median_interval
from jaxpomdp.report.tables import with_interval
from jaxpomdp.results.result import load_result

ZIP_MAGIC = b"PK"
LABELS = {
    "average_reward": "average reward",
    "restarted_average_reward": "average reward with restarts",
    "return_per_episode": "return per episode",
    "length": "steps per episode",
    "terminated": "share that terminate",
}


def _is_result(path: str) -> bool:
    if not os.path.isfile(path):
        return os.path.isdir(path)
    with open(path, "rb") as file:
        return file.read(len(ZIP_MAGIC)) == ZIP_MAGIC


def _policies(path: str, model: Model) -> tuple[np.ndarray, np.ndarray]:
    """The policies in a file, with the uniform one standing in for each failed learner's, and which those are."""
    failed = np.array(False)
    names: dict[str, Any]
    if _is_result(path):
        result = load_result(path)
        failed, names = result.failed, {"messages": result.messages, "actions": result.actions}
        if failed.all():
            raise ValueError(f"{path}: every learner failed.")
        table = np.where(failed[..., None, None], result.learned_policy().table, result.policy)
    else:
        names = read_policy_file(path)
        table = names["policy"]
    try:  # Names that the file leaves out are the model's.
        messages, actions = (tuple(map(str, names.get(key, getattr(model, key)))) for key in ("messages", "actions"))
        return tables_for(model, Policy(table, messages, actions)), failed
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path}: {error}") from None


def evaluate(
    model: str,
    policy: str | None,
    objective: str | None,
    discount: float | None,
    restarted: bool,
    restart: int | None,
    no_restart: bool,
    as_json: bool,
    **flags: Any,
) -> None:
    written, choice = common.model_of(model, **flags), common.restart_choice(restart, no_restart)
    table, failed = (exact.uniform_policy(written), np.array(False)) if policy is None else _policies(policy, written)
    # Beside another objective, a discount is only for the discounted value that is printed too.
    problem = pose(written, objective, discount if objective in (None, "discounted") else None, choice)
    values = all_values(problem, table)
    del values["share"]
    if "length" in values and not (restarted or restart or objective == "average"):
        values["restarted_average_reward"] = values["average_reward"]
        values["average_reward"] = exact.average_reward(written, table)
    if discount is None and written.discount != 1:
        discount = written.discount
    if discount is not None and "discounted_value" not in values:
        values["discounted_value"] = exact.discounted_value(problem.model, table, discount)
    values = {name: np.where(failed, np.nan, value) for name, value in values.items()}
    if as_json:
        fields = common.objective_fields(problem.objective, problem.first_message)
        common.print_json({"model": written.name} | fields | {"discount": discount} | values)
        return
    facts = [("model", written.name), ("policy", policy or "uniform")]
    if table.ndim > 2:
        intervals = " (95%)" * (failed.size >= LEAST_SEEDS)
        facts.append(("learners", f"{failed.size:,}, of which {failed.sum():,} failed; medians{intervals} follow"))
    facts += [
        *common.objective_facts(problem.objective, problem.first_message),
        ("value", _text(values.pop("value"), problem.objective)),
    ]
    common.print_facts(
        facts + [(LABELS.get(name, f"discounted value at {discount}"), _text(own)) for name, own in values.items()]
    )


def _text(values: np.ndarray, objective: Objective | None = None) -> str:
    sign = objective.sign if objective else 1
    if not values.ndim:
        return f"{sign * values + 0.0:.8g}"
    value, *ends = sign * np.array(median_interval(values)) + 0.0
    return with_interval(Interval(value, *sorted(ends)))
