"""Upper bounds on every memoryless policy."""

import time
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from jaxpomdp.checks.extras import optional
from jaxpomdp.exact.budget import Budget, Clock
from jaxpomdp.exact.chain import Chain, chain_of
from jaxpomdp.exact.evaluation import checked_discount, uniform_policy
from jaxpomdp.exact.search import Found, best_policy
from jaxpomdp.models.model import Model, row_indices

MAX_LINEAR_PROGRAM = 20_000  # Pairs of node and action.
MAX_CERTIFIED = 200_000  # Terms in the flow equations. Past this the solver gets nowhere in any sensible time.
FEASIBILITY = 1e-7  # The solver's tolerance, on rewards scaled to a range of 1. The bound is widened by 10 times it.


class Certificate(NamedTuple):
    upper_bound: float  # No memoryless stochastic policy does better.
    best: Found  # The best policy known, the solver's own included.
    gap: float  # (upper_bound - best) / (best - uniform); 0 or infinity where those two tie.
    closed: bool  # Whether the gap is within the one asked for.


def fully_observed_bound(
    model: Model, discount: float | None = None, *, seconds: float = 5.0, clock: Clock | None = None
) -> float:
    """The best value if the state were seen, which bounds every policy, with memory or without.

    For any h, no policy earns more per step than max (r + P h - h). Value iteration lowers that to the optimum, and
    so gives a valid bound wherever it stops. `seconds` sizes it, as for `best_policy`.
    """
    chain, gamma = chain_of(model), 1 if discount is None else checked_discount(discount)
    budget = Budget(seconds, 4e-5 + 4e-9 * chain.moves.nnz + 3e-8 * chain.reward.size, clock)
    middle = (chain.reward.max() + chain.reward.min()) / 2
    reward, tolerance = chain.reward - middle, 1e-11 * np.ptp(chain.reward)
    values, bound = np.zeros(chain.size), np.inf
    for sweep in range(1, 10**7):
        gain = (reward + gamma * chain.ahead(values)[..., 0]).max(axis=1) - values
        bound = min(bound, gain.max() if discount is None else chain.start @ values + gain.max() / (1 - gamma))
        budget.spent += 1
        if np.ptp(gain) <= tolerance or budget.expired:
            break
        if sweep == 3000 and discount is None and reward.size <= MAX_LINEAR_PROGRAM:
            solved = _multichain_bound(chain, budget.clock)
            if solved is not None:
                return float(min(bound + middle, solved))
        values += 0.7 * (gain - gain.max())  # A partial step, since a full one cycles on a periodic chain.
    return float(bound + (middle if discount is None else middle / (1 - gamma)))


def _multichain_bound(chain: Chain, clock: Clock) -> float | None:
    """Minimise start · g subject to g ≥ P g and g + h ≥ r + P h, for chains that mix slowly or not at all."""
    from scipy.optimize import linprog  # Slow to import, and rarely needed.

    low, span = chain.reward.min(), np.ptp(chain.reward)
    here = sparse.kron(sparse.eye_array(chain.size), np.ones((chain.num_actions, 1)))
    step = chain.moves - here
    matrix = sparse.block_array([[step, None], [-here, step]], format="csr")
    limits = np.concatenate([np.zeros(step.shape[0]), (low - chain.reward.ravel()) / span])
    costs = np.pad(chain.start, (0, chain.size))
    answer = linprog(
        costs, matrix, limits, bounds=(None, None), options={"time_limit": clock.left, "maxiter": MAX_LINEAR_PROGRAM}
    )
    if not answer.success:
        clock.stops_work()
        return None
    slack = (matrix @ answer.x - limits).reshape(2, -1).max(axis=1).clip(min=0)
    # The solver drops tiny probabilities. Where g ≥ P g then fails by more than rounding, only max g is safe.
    gain = answer.fun if slack[0] <= 1e-14 else answer.x[: chain.size].max()
    return float(low + span * (gain + slack[1]))


def checked_bound(bound: float, value: float, rounding: float) -> float:
    """A bound that a policy's value exceeds by more than `rounding` shows that one of the two is wrong."""
    if bound < value - rounding:
        raise ArithmeticError(
            f"A policy's value, {value!r}, is above the bound on all policies, {bound!r}. "
            "This is a fault in jaxpomdp: please report it, with the model."
        )
    return value if bound < value else bound


def certify(
    model: Model, discount: float | None = None, *, gap: float = 0.01, seconds: float = 30.0, best: Found | None = None
) -> Certificate:
    """Prove an upper bound on every memoryless stochastic policy with the global solver SCIP.

    It stops once the bound is within `gap` times (best - uniform) of the best policy known, or after `seconds`, with
    the best bound proven by then. The proof holds up to the solver's floating-point tolerances.
    """
    if not (gap >= 0 and seconds > 0):
        raise ValueError(f"Certifying needs a gap of at least 0 and a positive time limit, not {gap} and {seconds}.")
    scip = optional("pyscipopt", "certify")
    deadline = time.monotonic() + seconds
    chain, gamma = chain_of(model), 1 if discount is None else checked_discount(discount)
    horizon = 1 if discount is None else 1 / (1 - gamma)
    best = best or best_policy(model, discount, seconds=seconds / 8)
    uniform = horizon * chain.reward_rate(uniform_policy(model)[None], gamma)[0]
    bound = fully_observed_bound(model, discount, seconds=seconds / 8)
    low, span = horizon * chain.reward.min(), horizon * np.ptp(chain.reward)
    margin = 10 * FEASIBILITY * span

    def allowed(found: Found) -> float:
        return max(gap * (found.value - uniform), 2 * margin)

    terms = (chain.moves.nnz + chain.shown.nnz * chain.num_actions) * np.diff(chain.shown.indptr).max()
    if bound - best.value > allowed(best) and terms <= MAX_CERTIFIED:
        program, policy = _bilinear_program(scip, chain, gamma)
        # Asking only for policies above a target lets the solver discard a branch as soon as it falls below that.
        target = best.value + 0.99 * allowed(best) - margin
        program.setObjlimit((target - low) / span)
        program.setParam("limits/absgap", (0.99 * allowed(best) - margin) / span)
        program.setParam("limits/time", min(max(deadline - time.monotonic(), 0), 1e9))
        program.optimize()
        if program.getStatus() == "userinterrupt":
            raise KeyboardInterrupt
        proven = target if program.getStatus() == "infeasible" else max(target, low + span * program.getDualbound())
        bound = min(bound, proven + margin)
        if program.getNSols():
            table = np.array([[program.getBestSol()[entry] for entry in row] for row in policy]).clip(min=0)
            table /= table.sum(axis=1, keepdims=True)
            own = best_policy(model, discount, ascents=1, seconds=seconds / 30, starts=table)
            best = max(best, own, key=lambda found: found.value)
    bound = checked_bound(bound, best.value, margin)
    distance, lead = bound - best.value, best.value - uniform
    closed = bool(distance <= allowed(best))
    relative = distance / lead if lead > margin else 0.0 if closed else np.inf
    return Certificate(float(bound), best, float(relative), closed)


def _bilinear_program(scip: Any, chain: Chain, discount: float) -> tuple[Any, list[list[Any]]]:
    """Maximise Σ r x over frequencies x(s, m, a) that balance, sum to 1 and factor as π(a | m) y(s, m)."""
    program, actions = scip.Model(), range(chain.num_actions)
    program.hideOutput()
    program.setParam("numerics/feastol", FEASIBILITY)
    policy = [[program.addVar(ub=1) for _ in actions] for _ in range(chain.num_messages)]
    for row in policy:
        program.addCons(scip.quicksum(row) == 1)

    # A pair (s, m) moves on as any node of s does, and is entered through every node of s that can show m.
    node = row_indices(chain.shown)
    keys = chain.state[node] * chain.num_messages + chain.shown.indices
    _, first, pair = np.unique(keys, return_index=True, return_inverse=True)
    shows = sparse.csr_array((chain.shown.data, (node, pair)), shape=(chain.size, len(first)))
    rows = (node[first, None] * chain.num_actions + np.array(actions)).ravel()
    inflow, start = sparse.csr_array((chain.moves[rows] @ shows).T), chain.start @ shows
    frequency = [program.addVar(ub=1) for _ in rows]
    for index, message in enumerate(chain.shown.indices[first]):
        mass, own = program.addVar(ub=1), frequency[index * len(actions) : (index + 1) * len(actions)]
        sources = slice(inflow.indptr[index], inflow.indptr[index + 1])
        entering = zip(inflow.data[sources], inflow.indices[sources], strict=True)
        flow = scip.quicksum(discount * chance * frequency[source] for chance, source in entering)
        program.addCons(mass == flow + (1 - discount) * start[index])
        program.addCons(mass == scip.quicksum(own))
        for share, chance in zip(own, policy[message], strict=True):
            program.addCons(share == chance * mass)
    program.addCons(scip.quicksum(frequency) == 1)
    reward = (chain.reward.ravel()[rows] - chain.reward.min()) / np.ptp(chain.reward)
    program.setObjective(scip.quicksum(r * x for r, x in zip(reward, frequency, strict=True)), "maximize")
    return program, policy
