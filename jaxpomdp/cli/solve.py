"""`solve`."""

import warnings
from typing import Any

import click

from jaxpomdp import exact
from jaxpomdp.checks.extras import optional
from jaxpomdp.cli import common
from jaxpomdp.exact.chain import chain_of
from jaxpomdp.models.restarts import restart_notes, with_restarts
from jaxpomdp.policy import Policy


def solve(
    model: str,
    deterministic: bool,
    discount: float | None,
    certify: bool,
    gap: float,
    effort: float,
    time_limit: float | None,
    seed: int,
    restart: int | None,
    no_restart: bool,
    save_policy: str | None,
    as_json: bool,
    **wrappers: Any,
) -> None:
    if certify:
        optional("pyscipopt", "certify")
    common.check_writable(save_policy)
    common.cache_compilations()
    written, choice = common.wrapped(model, **wrappers), common.restart_choice(restart, no_restart)
    solved = with_restarts(written, choice)
    solution = exact.solve(
        solved, discount, effort=effort, time_limit=time_limit, seed=seed, gap=gap if certify else None
    )
    uniform, best, pure, observed, bound, certificate, obstacle, cut_short = solution
    found = pure if deterministic else best
    notes = [*restart_notes(written, choice), *filter(None, [obstacle])]
    if cut_short:
        notes.append("The time limit cut the search short, so another run may give another answer.")
    for note in notes:
        warnings.warn(f"{solved.name}: {note}", stacklevel=1)
    policy = Policy(found.policy, solved.messages, solved.actions)
    if save_policy:
        policy.save(save_policy)
    rewards = chain_of(solved).reward
    proven = bool(bound - found.value <= 1e-9 * (rewards.max() - rewards.min()))
    fields: dict[str, Any] = {"average_reward": exact.average_reward(solved, policy)}
    if discount is not None:
        fields["discounted_value"] = found.value
    if solved.has_episodes:
        fields["return_per_episode"] = exact.return_per_episode(solved, policy)
    local = None if discount is not None else bool(exact.is_local_maximum(solved, policy))

    if as_json:
        proof = {"gap": certificate.gap, "gap_closed": certificate.closed} if certificate else {}
        names = {"model": solved.name, "messages": solved.messages, "actions": solved.actions, "policy": policy.table}
        others = {"uniform": uniform, "best_stochastic": best.value, "best_deterministic": pure.value}
        bounds = {
            "exhaustive": pure.exhaustive,
            "upper_bound": bound,
            "fully_observed_bound": observed,
            "proven": proven,
        }
        common.print_json(
            fields | names | others | bounds | proof | {"local_maximum": local, "cut_short": cut_short, "notes": notes}
        )
        return
    objective = "average reward" if discount is None else f"value at discount {discount:g}"
    search = "exhaustive search" if pure.exhaustive else "local search, not exhaustive"
    facts = [
        (solved.name, objective),
        ("uniform policy", f"{uniform:.6g}"),
        ("best deterministic", f"{pure.value:.6g}  ({search})"),
        ("best stochastic found", f"{best.value:.6g}"),
    ]
    if certificate:
        outcome = f"gap {certificate.gap:.2%} of best - uniform" + "; the solver did not close it" * (
            not certificate.closed
        )
        facts.append(("proven upper bound", f"{bound:.6g}  ({outcome})"))
    common.print_facts([*facts, ("bound if state is seen", f"{observed:.6g}")])
    verdict = "proven optimal" if proven else "passes the local-maximum test" if local else "the best found"
    click.echo(f"\nThe {'deterministic' if deterministic else 'stochastic'} policy ({verdict}):")
    common.print_policy(policy, solved.memory_size)
    if solved.has_episodes:
        click.echo(f"\nIts return per episode is {fields['return_per_episode']:.6g}.")
