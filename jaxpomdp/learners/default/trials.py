"""Trials: running a policy for a while, to see whether it earns more than another."""

import dataclasses
import enum
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxpomdp.learners.built_in import Setting, part, setting
from jaxpomdp.learners.default import returns
from jaxpomdp.learners.default.ascent import Ascent
from jaxpomdp.learners.default.blockwise import Blockwise, Pending
from jaxpomdp.learners.default.challengers import Challengers
from jaxpomdp.learners.default.record import Record
from jaxpomdp.learners.default.returns import BlockSums, Rule
from jaxpomdp.learners.default.window import LONGEST_SUM
from jaxpomdp.numerics import streams
from jaxpomdp.numerics.indexing import Bits, Index, PerLearner, PerPair, one_hot, pick, table_sum, where
from jaxpomdp.numerics.xla import if_any, own_loop
from jaxpomdp.protocols import Flag, State

SHORTEST_CLIMB, SHORTEST_CHALLENGE = 3, 8  # Blocks.
FIRST_LOOK = 3000  # The steps of a newcomer's trial, rounded up to whole blocks.
# Trials end only at every k-th block, so that learners side by side can skip that work in between. k rises by 1 in so
# many blocks, up to a limit.
SLOWING, SLOWEST = 128, 4


class Role(enum.IntEnum):
    """Who has a trial. Each has a record."""

    CHAMPION = 0  # The best ascent so far, which learns as it acts.
    NEWCOMER = 1  # Another ascent, in its first short trial.
    CHALLENGER = 2  # That one in a full trial. The roles after this are fixed policies.
    PROPOSED = 3  # The champion's policy, with its exact zeros.
    ACTING = 4  # The policy that the champion acts by.
    INCUMBENT = 5  # The policy that is handed in.
    UNIFORM = 6  # Its record is never cleared, since this policy never changes.


class Findings(NamedTuple):
    """What the records say. Each flag is read only after the trial that it is about."""

    values: Float[Array, "roles *learners"]  # -∞ for a policy that has ended no episode: it may go round in circles.
    has_gained: Flag  # The ascent that has just climbed is likely better than the uniform policy.
    is_promising: Flag  # The newcomer is not likely worse than the champion.
    wins: Flag  # The challenger is clearly better.
    is_doubted: Flag  # The proposed policy is clearly worse.
    stays: Flag  # The incumbent holds its place against the uniform policy.


class TrialsState(NamedTuple):
    running: State  # The ascent that learns from the steps. While a fixed policy acts, it is thrown away afterwards.
    waiting: State  # The champion, while it does not act.
    role: Index  # Of the one that acts.
    fixed: PerPair  # The policy that acts, unless an ascent does.
    incumbent: PerPair
    taken: PerPair  # How often the champion took each action in its last block.
    records: Record  # With a first axis of roles.
    blocks: Int[Array, "*learners"]
    review: Int[Array, "*learners"]  # The block at which this trial ends.
    challenged: PerLearner  # The blocks that challengers have had.
    seed: Bits  # For a challenger's start.
    pending: Pending = None

    def record(self, role: Role | Index) -> Record:
        return Record(*(rows[role] if isinstance(role, Role) else pick(rows, role) for rows in self.records))

    def with_record(self, role: Role | Index, record: Record, chosen: Flag | bool = True) -> "TrialsState":
        is_written = one_hot(jnp.zeros_like(self.role) + role, len(Role)) & chosen
        return self._replace(records=where(is_written, record, self.records))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Trials(Blockwise):
    """Runs an `ascent`, and hands in only a policy that has had a trial: the incumbent. The run goes in rounds.

    1. The champion climbs for `gap` times the blocks so far. Each policy below acts for `test` times as long.
    2. If the champion did not lead the uniform policy by `gain` standard errors, that policy acts. It becomes the
       incumbent, unless the incumbent's record leads it by `win`.
    3. Otherwise the champion's proposed policy acts, and becomes the incumbent. But if it lags the champion by `win`
       standard errors, or ends no episode, the policy that the champion acts by gets a trial, and so does the
       incumbent. The best of those three is then handed in.
    4. Challengers climb from other starts, until they have had their `share` of the steps. Each first gets 3,000 steps.
       Unless the champion leads it there by `gain` standard errors, it gets a full trial, and replaces the champion if
       it leads by `win`. A shorter trial could have missed its rare losses.

    Args:
        ascent: the learner that climbs, as the champion and as each challenger: any `Blockwise` one.
        challengers: where those start.
        gap: the length of a climb, as a share of the blocks so far.
        test: the length of any other full trial, as a share of a climb.
        gain: the lead of the champion that counts as likely, in standard errors.
        win: the lead or lag that counts as clear, in standard errors.
        share: of the steps that goes to challengers.
        wait: the steps before the first challenger, for each entry of the table. A larger one takes longer to climb.
    """

    ascent: Blockwise = part(Ascent())
    challengers: Challengers = part(Challengers())
    gap: Setting = setting(0.14, low=0.01)
    test: Setting = setting(0.1, low=0.001)
    gain: Setting = setting(1.5)
    win: Setting = setting(3.0)
    share: Setting = setting(0.22, high=0.9)
    wait: Setting = setting(1500.0)

    @property
    def _ascent(self) -> Blockwise:
        if not isinstance(self.ascent, Blockwise):
            raise TypeError(f"Trials wrap an Ascent or another Blockwise learner, not {type(self.ascent).__name__}.")
        return dataclasses.replace(self.ascent, outline=self.outline)

    def started(self, policy: PerPair, blocks: PerLearner) -> TrialsState:
        """The first trial is of the policy that the ascent starts from."""
        ascent, count = self._ascent.started(policy, blocks), blocks.astype(jnp.int32)
        return TrialsState(
            running=ascent,
            waiting=ascent,
            role=jnp.full(count.shape, Role.INCUMBENT.value, jnp.int32),
            fixed=policy,
            incumbent=policy,
            taken=jnp.zeros_like(policy),
            records=Record(*[jnp.zeros((len(Role), *blocks.shape), jnp.float32)] * len(Record._fields)),
            blocks=count,
            review=count + self._test_blocks(blocks).astype(jnp.int32),
            challenged=self._allowance(blocks, policy),
            seed=jnp.zeros_like(count, jnp.uint32),
        )

    def _first_state(self, uniform: PerPair) -> TrialsState:
        state = super()._first_state(uniform)
        return state._replace(role=jnp.full_like(state.role, Role.UNIFORM.value))

    def behaviour(self, state: TrialsState) -> PerPair:
        return jnp.where(state.role > Role.CHALLENGER, state.fixed, self._ascent.behaviour(state.running))

    def rule(self, state: TrialsState) -> Rule:
        rule = self._ascent.rule(state.running)
        return rule._replace(weights=jnp.where(state.role > Role.CHALLENGER, 1, rule.weights))

    def policy(self, state: TrialsState) -> PerPair:
        return state.incumbent

    def estimates(self, state: TrialsState) -> dict[str, Array]:
        return self._ascent.estimates(where(state.role == Role.CHAMPION, state.running, state.waiting))

    def learn_from_sums(self, state: TrialsState, sums: BlockSums) -> TrialsState:
        state = self._noted(state, sums)
        due = (state.blocks >= state.review) & (state.blocks % jnp.minimum(state.blocks // SLOWING + 1, SLOWEST) == 0)
        return if_any(due, lambda state: self._reviewed(state, due), state)

    def _noted(self, state: TrialsState, lane_sums: BlockSums) -> TrialsState:
        """An ascent's record leaves out what its exploring actions paid, as its returns do."""
        sums = returns.added_up(lane_sums, self.outline.copies, state.role.shape)
        reward = sums.passed + self._ascent.rule(state.running).centre * sums.steps
        return state.with_record(state.role, state.record(state.role).plus(reward, sums.ticks))._replace(
            running=self._ascent.learn_from_sums(state.running, lane_sums),
            taken=jnp.where(state.role == Role.CHAMPION, sums.visits, state.taken),
            blocks=state.blocks + 1,
            challenged=state.challenged + ((state.role == Role.NEWCOMER) | (state.role == Role.CHALLENGER)),
            # All learners begin with the same seed. What they go on to meet tells their challengers apart.
            seed=streams.scrambled(state.seed + table_sum(sums.visits * (sums.visits % 64)).astype(jnp.uint32) + 1),
        )

    def _climb_blocks(self, blocks: PerLearner) -> PerLearner:
        return jnp.clip(self.gap * blocks, SHORTEST_CLIMB, LONGEST_SUM)

    def _test_blocks(self, blocks: PerLearner) -> PerLearner:
        return jnp.ceil(self.test * self._climb_blocks(blocks))

    def _allowance(self, blocks: PerLearner, table: PerPair) -> PerLearner:
        """The blocks that challengers may have had by now."""
        waited = self.wait * (table.shape[0] * table.shape[1] / self.steps_per_block(table))
        return (self.share * jnp.maximum(blocks - waited, 0)).astype(jnp.float32)

    def _findings(self, state: TrialsState) -> Findings:
        records, champion, uniform = state.records, state.record(Role.CHAMPION), state.record(Role.UNIFORM)
        values = own_loop(lambda: records.value(self.episodic))
        lead, errors = values - values[Role.CHAMPION], own_loop(lambda: records.error(champion, self.episodic))
        has_ended = records.ticks > 0
        climbed = jnp.where(state.role == Role.CHALLENGER, lead[Role.CHALLENGER], 0) - lead[Role.UNIFORM]
        kept = values[Role.INCUMBENT] - values[Role.UNIFORM]
        # Until a policy has been proposed, the incumbent is the user's own start, which gets the benefit of the doubt.
        needed = jnp.where(state.record(Role.PROPOSED).blocks > 0, self.win, -self.win)
        holds = kept > needed * state.record(Role.INCUMBENT).error(uniform, self.episodic)
        return Findings(
            values=jnp.where(has_ended, values, -jnp.inf),
            has_gained=(climbed > self.gain * errors[Role.UNIFORM]) & (uniform.blocks > 0),
            is_promising=(lead >= -self.gain * errors)[Role.NEWCOMER],
            wins=(has_ended & (lead > self.win * errors))[Role.CHALLENGER],
            is_doubted=~(has_ended & (lead >= -self.win * errors))[Role.PROPOSED],
            stays=has_ended[Role.INCUMBENT] & holds,
        )

    def _handed_in(self, state: TrialsState, found: Findings) -> Index:
        """The role whose policy is the incumbent after this trial."""
        proposed, acting, incumbent = (found.values[role] for role in (Role.PROPOSED, Role.ACTING, Role.INCUMBENT))
        # In a tie, as between three that ended no episode, the one that explores is taken.
        best = jnp.where(proposed > acting, Role.PROPOSED, Role.ACTING)
        has_rivals = state.record(Role.ACTING).blocks > 0  # The policy that a run starts from has none.
        is_replaced = (state.role == Role.INCUMBENT) & has_rivals & (jnp.maximum(proposed, acting) >= incumbent)
        best = jnp.where(is_replaced, best, Role.INCUMBENT)
        best = jnp.where((state.role == Role.UNIFORM) & ~found.stays, Role.UNIFORM, best)
        return jnp.where((state.role == Role.PROPOSED) & ~found.is_doubted, Role.PROPOSED, best)

    def _next_role(self, state: TrialsState, found: Findings) -> Index:
        is_owed = state.challenged < self._allowance(state.blocks.astype(jnp.float32), state.fixed)
        is_owed &= state.record(Role.CHAMPION).blocks > 0  # A run from a given policy has yet to see it climb.
        role = jnp.where(is_owed, Role.NEWCOMER, Role.CHAMPION)
        role = jnp.where((state.role == Role.NEWCOMER) & found.is_promising, Role.CHALLENGER, role)
        role = jnp.where(state.role == Role.ACTING, Role.INCUMBENT, role)
        role = jnp.where((state.role == Role.PROPOSED) & found.is_doubted, Role.ACTING, role)
        has_climbed = (state.role == Role.CHAMPION) | (state.role == Role.CHALLENGER) & found.wins
        return jnp.where(has_climbed, jnp.where(found.has_gained, Role.PROPOSED, Role.UNIFORM), role)

    def _length(self, role: Index, blocks: PerLearner, table: PerPair) -> Index:
        """Of the role's trial, in blocks."""
        length = jnp.where(role == Role.CHAMPION, self._climb_blocks(blocks), self._test_blocks(blocks))
        length = jnp.where(role == Role.CHALLENGER, jnp.maximum(length, SHORTEST_CHALLENGE), length)
        return jnp.where(role == Role.NEWCOMER, -(-FIRST_LOOK // self.steps_per_block(table)), length).astype(jnp.int32)

    def _reviewed(self, state: TrialsState, due: Flag) -> TrialsState:
        """Where a trial is `due` to end, act on its outcome and begin the next."""
        ascent, blocks = self._ascent, state.blocks.astype(jnp.float32)
        found = own_loop(lambda: self._findings(state))

        def decided() -> tuple:
            wins = due & (state.role == Role.CHALLENGER) & found.wins
            best = jnp.where(due, self._handed_in(state, found), Role.INCUMBENT)
            role = jnp.where(due, self._next_role(state, found), state.role)
            return wins, wins | due & (state.role == Role.CHAMPION), best, role.astype(jnp.int32)

        wins, has_climbed, best, role = own_loop(decided)
        champion = where(has_climbed, state.running, state.waiting)
        proposed, acting = own_loop(lambda: (ascent.policy(champion), ascent.behaviour(champion)))
        uniform = self.uniform(*proposed.shape)

        def policy_of(chosen: Index) -> PerPair:
            table = jnp.where(chosen == Role.UNIFORM, uniform, state.incumbent)
            return jnp.where(chosen == Role.PROPOSED, proposed, jnp.where(chosen == Role.ACTING, acting, table))

        state = state.with_record(Role.INCUMBENT, state.record(best))
        state = state.with_record(Role.CHAMPION, state.record(Role.CHALLENGER), wins)
        state = state.with_record(role, Record(0, 0, 0, 0), due & (role != Role.UNIFORM))  # type: ignore[arg-type]
        start = self.challengers.draw(state.taken + proposed, uniform, self.outline.memory, state.seed)
        running = where(due & (role == Role.CHAMPION), champion, state.running)
        return state._replace(
            running=where(due & (role == Role.NEWCOMER), ascent.started(start, blocks), running),
            waiting=champion,
            role=role,
            fixed=jnp.where(due, policy_of(role), state.fixed),
            incumbent=policy_of(best),
            review=jnp.where(due, state.blocks + self._length(role, blocks, uniform), state.review),
        )
