"""`solve`."""

import math
import warnings
from typing import Any

import click

from jaxpomdp import exact
from jaxpomdp.checks.extras import optional
from jaxpomdp.cli import common
from jaxpomdp.exact.problem import pose
from jaxpomdp.exact.summary import all_values
from jaxpomdp.policy import Policy
from jaxpomdp.report.controller import Controller
from jaxpomdp.storage import outputs


def solve(
    model: str,
    objective: str | None,
    discount: float | None,
    deterministic: bool,
    certify: bool,
    gap: float,
    effort: float,
    time_limit: float | None,
    seed: int,
    restart: int | None,
    no_restart: bool,
    save_policy: str | None,
    as_json: bool,
    **flags: Any,
) -> None:
    if not gap >= 0:
        raise ValueError(f"--gap must be at least 0, not {gap:g}.")
    if certify:
        optional("pyscipopt", "certify")
    outputs.check_outputs([(save_policy, outputs.POLICY)], [model])
    problem = pose(common.model_of(model, **flags), objective, discount, common.restart_choice(restart, no_restart))
    solution = exact.solve(problem, effort=effort, time_limit=time_limit, seed=seed, gap=gap if certify else None)
    solved, found = problem.model, solution.deterministic if deterministic else solution.best
    notes = [*problem.notes, *filter(None, [solution.obstacle])]
    if solution.cut_short:
        notes.append("The time limit cut the search short, so another run may give another answer.")
    for note in notes:
        warnings.warn(f"{solved.name}: {note}", stacklevel=1)
    policy = Policy(found.policy, solved.messages, solved.actions)
    if save_policy:
        policy.save(save_policy)
    fields: dict[str, Any] = all_values(problem, found.policy)
    fields |= {
        "uniform": solution.uniform,
        "best_stochastic": solution.best.value,
        "best_deterministic": solution.deterministic.value,
        "exhaustive": solution.deterministic.exhaustive,
        "upper_bound": solution.upper_bound,
        "fully_observed_bound": solution.fully_observed_bound,
        "proven": solution.proves(found),
        "local_maximum": bool(exact.is_local_maximum(solved, policy, objective=problem.objective)),
        "cut_short": solution.cut_short,
    }
    if solution.certificate:
        fields |= {"gap": solution.certificate.gap, "gap_closed": solution.certificate.closed}
    if as_json:
        names = {"model": solved.name, "messages": solved.messages, "actions": solved.actions, "policy": policy.table}
        common.print_json(
            common.objective_fields(problem.objective, problem.first_message) | fields | names | {"notes": notes}
        )
        return
    _print_solution(solution)
    verdict = (
        "proven optimal"
        if fields["proven"]
        else "passes the local-maximum test"
        if fields["local_maximum"]
        else "the best found"
    )
    click.echo(f"\nThe {'deterministic' if deterministic else 'stochastic'} policy ({verdict}):")
    common.print_policy(Controller(policy, fields["share"], solved.memory))
    if "length" in fields:
        whole = "" if problem.objective == "episode" else f" and return {fields['return_per_episode']:.6g}"
        last = "can last for ever" if math.isinf(fields["length"]) else f"last {fields['length']:.6g} steps"
        click.echo(f"\nIts episodes {last}{whole}, and {fields['terminated']:.1%} terminate.")


def _print_solution(solution: exact.Solution) -> None:
    model, objective, pure = solution.problem.model, solution.problem.objective, solution.deterministic
    search = "exhaustive search" if pure.exhaustive else "local search, not exhaustive"
    facts = [
        ("model", model.name),
        *common.objective_facts(objective, solution.problem.first_message),
        ("uniform policy", common.shown(objective, solution.uniform)),
        ("best deterministic", f"{common.shown(objective, pure.value)}  ({search})"),
        ("best stochastic found", common.shown(objective, solution.best.value)),
    ]
    if certificate := solution.certificate:
        gap = f"gap {certificate.gap:.2%}" + "; the solver did not close it" * (not certificate.closed)
        side = "upper" if objective.sign > 0 else "lower"
        facts.append((f"proven {side} bound", f"{common.shown(objective, solution.upper_bound)}  ({gap})"))
    common.print_facts([*facts, ("bound if state is seen", common.shown(objective, solution.fully_observed_bound))])
