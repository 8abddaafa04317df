"""A controller from point-based value iteration. It starts on hills that no ascent from a random policy finds."""

from typing import NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse

from jaxpomdp.exact.budget import Clock
from jaxpomdp.exact.factored import Factored, sum_by
from jaxpomdp.models.rows import RowSampler, row_indices

RUNS = 48  # Side by side.
LENGTH = 32  # Steps of each run in a round. Runs last for three rounds.
MOST_ROUNDS = 40
MOST_VECTORS = 128
FADED = 0.02  # A run starts again once its steps count for less than this.
Beliefs: TypeAlias = sparse.csr_array  # A row is a distribution over nodes, before the message is seen.
Choices = Int[np.ndarray, "beliefs messages"]  # action * vectors + the vector that follows.


class Step(NamedTuple):
    """Of all runs."""

    beliefs: Beliefs
    weight: Float[np.ndarray, " runs"]  # The discount so far.


class BeliefSearch:
    """Each vector is the value, from every node, of some plan. A backup at a belief makes the plan that is best there.

    A round samples runs and backs up their beliefs from the last to the first, so that a distant reward reaches the
    start at once. Runs follow the search's own plans or the policy that sees the state, and at times act at random.
    """

    def __init__(self, factored: Factored, discount: float, rng: np.random.Generator, clock: Clock) -> None:
        self.factored, self.chain, self.discount, self.rng = factored, factored.chain, discount, rng
        self._start = sparse.csr_array(self.chain.start[None])
        live = sparse.diags_array(1.0 * self.chain.possible.any(axis=1))  # All but the end.
        self._moves = sparse.csr_array(factored.moves @ live)
        self._draw_start, self._draw_message, self._draw_move = map(
            RowSampler, (self._start, self.chain.shown, self._moves)
        )
        self._goes_on = self._moves.sum(axis=1)
        self._anywhere = sparse.csr_array(np.full((1, self.chain.size), 1 / self.chain.size))
        self.spent, self.clock = 0.0, clock  # In rough seconds.
        self._begin()

    @staticmethod
    def least_cost(factored: Factored) -> float:
        """Rough seconds for the first vectors and a few rounds."""
        return 0.05 + 25 * factored.cost(1, factored.chain.num_actions)

    def run(self, seconds: float) -> None:
        recent, best, stalled = [self._start], -np.inf, 0
        for number in range(MOST_ROUNDS):
            if number % 3 == 0:
                self._restart()
            steps = self._sample(guided=1 / 3, at_random=0.7)
            recent = [self._start, *recent[1:][-2 * LENGTH :], *(step.beliefs for step in steps)]
            watched = sparse.vstack(recent, format="csr")
            for step in reversed(steps):
                if self.clock.stops_work():
                    return
                self._back_up(step.beliefs)
                if self.vectors.shape[1] > 2 * MOST_VECTORS:
                    self._keep(self._most_useful(watched, np.ones(watched.shape[0]), MOST_VECTORS))
            value = (self._start @ self.vectors).max()
            best, stalled = max(best, value), 0 if value > best + 1e-4 * abs(value) else stalled + 1
            if self.spent > seconds or stalled == 3 + len(self.vectors) // 100:
                break
        self.spent = 0

    def _begin(self) -> None:
        """The first plans repeat one action wherever it is offered."""
        factored, chain = self.factored, self.chain
        repeats = np.where(chain.offered.T[..., None], np.eye(chain.num_actions)[:, None], chain.uniform)
        grouped, values = factored.grouped(repeats), np.zeros((chain.size, chain.num_actions, 1))
        seeing = np.zeros((chain.size, 1))
        for _ in range(int(5 / (1 - self.discount * chain.objective.discount))):
            values = factored.values(factored.in_slots(factored.qualities(values, self.discount)), grouped)
            self._seeing = np.where(
                chain.possible, factored.ahead(seeing, self.discount)[factored.state_of_node, :, 0], -np.inf
            )
            seeing = np.nan_to_num(self._seeing.max(axis=1, keepdims=True), neginf=0)
            self.spent += factored.cost(1, chain.num_actions) / 5
            if self.clock.stops_work():
                break
        self.vectors = values[..., 0]
        self.qualities = factored.ahead(self.vectors, self.discount)  # [state, action, vector]

    def add(self, vectors: Float[np.ndarray, "nodes vectors"]) -> None:
        self.vectors = np.hstack([self.vectors, vectors])
        self.qualities = np.concatenate([self.qualities, self.factored.ahead(vectors, self.discount)], axis=2)

    def _restart(self) -> None:
        first = np.zeros(RUNS, int)
        self._place = self._start[first], np.ones(RUNS), self._draw_start(first, self.rng)

    def _keep(self, vectors: np.ndarray) -> None:
        self.vectors, self.qualities = self.vectors[:, vectors], np.take(self.qualities, vectors, axis=2)

    def _best(self, joint: sparse.csr_array, messages: np.ndarray) -> np.ndarray:
        """For each row, the best of the offered actions together with the best vector to follow it."""
        scores = self._times(joint, self.qualities.reshape(len(self.qualities), -1))
        scores.reshape(len(scores), self.chain.num_actions, -1)[~self.chain.offered[messages]] = -np.inf
        return scores.argmax(axis=1)

    def _times(self, rows: sparse.csr_array, table: np.ndarray) -> np.ndarray:
        dense = rows.shape[0] * rows.shape[1]
        self.spent += 1e-9 * table.shape[1] * (min(0.1 * dense, 0.6 * rows.nnz) + 2 * rows.shape[0])
        return (rows.toarray() if dense < 6 * rows.nnz else rows) @ table

    def _choices(self, beliefs: Beliefs) -> Choices:
        """After a message that a belief rules out, it does what is best if nothing else is known."""
        joint, belief, message = self.factored.by_message(sparse.vstack([self._anywhere, beliefs], format="csr"))
        choices = np.tile(self.chain.offered.argmax(axis=1) * self.vectors.shape[1], (1 + beliefs.shape[0], 1))
        best = self._best(joint, message)
        choices[:, message[belief == 0]] = best[belief == 0]
        choices[belief, message] = best
        return choices[1:]

    def _back_up(self, beliefs: Beliefs) -> None:
        factored, choices = self.factored, self._choices(beliefs)
        flat = self.qualities.reshape(len(self.qualities), -1)
        made = factored.shows @ flat[factored.slot_state.reshape(-1, 1), choices.T[factored.slot_message]]
        before, after = self._times(beliefs, self.vectors).max(axis=1), beliefs @ made
        made = made[:, np.unique(after.argmax(axis=1)[after.max(axis=1) > before + 1e-7 * np.abs(before)])]
        if made.size:
            self.add(made)
        self.spent += 6e-4 + 2e-9 * (flat.size + self.vectors.size) + factored.cost(1, RUNS) / 12

    def _sample(self, guided: float, at_random: float) -> list[Step]:
        """The share `guided` of the runs sees the state. Their chances of a random action go up to `at_random`."""
        rng, runs, actions = self.rng, np.arange(RUNS), self.chain.num_actions
        beliefs, weight, node = self._place
        steps: list[Step] = []
        while len(steps) < LENGTH and not (steps and self.clock.stops_work()):
            message = self._draw_message(node, rng)
            joint, belief, shown = self.factored.by_message(beliefs)
            joint = joint[shown == message[belief]]
            action = self._best(joint, message) // self.vectors.shape[1]
            offered = self.chain.offered[message]
            action = np.where(
                runs < guided * RUNS, np.where(offered, self._seeing[node], -np.inf).argmax(axis=1), action
            )
            action = np.where(
                rng.random(RUNS) < at_random * (runs % 4) / 3,
                (rng.random(offered.shape) * offered).argmax(axis=1),
                action,
            )
            cells = (joint.data, joint.indices * actions + action[row_indices(joint)], joint.indptr)
            following = sparse.csr_array(cells, (RUNS, self._moves.shape[0])) @ self._moves
            following.data /= following.sum(axis=1)[row_indices(following)]
            following.data += 1e-200  # So that the true node is never rounded away.
            steps.append(Step(beliefs, weight))

            choice = self.factored.state_of_node[node] * actions + action
            weight = weight * self.discount * self._goes_on[choice]
            again = weight < FADED
            node = self._draw_start(0 * runs, rng)
            node[~again] = self._draw_move(choice[~again], rng)
            beliefs = sparse.vstack([following, self._start], format="csr")[np.where(again, RUNS, runs)]
            weight[again] = 1
            self.spent += 8e-4 + 1e-7 * joint.nnz + 1e-8 * self.chain.size
        self._place = beliefs, weight, node
        return steps

    def _most_useful(self, beliefs: Beliefs, weight: np.ndarray, count: int) -> np.ndarray:
        """The vectors left by dropping, a few at a time, those whose beliefs lose least by taking their next best."""
        scores = self._times(beliefs, self.vectors)
        kept = np.unique(scores.argmax(axis=1))
        while len(kept) > count:
            left = scores[:, kept]
            best = left.argmax(axis=1)
            second, first = np.partition(left, -2, axis=1)[:, -2:].T
            losses = np.bincount(best, weight * (first - second), len(kept))
            kept = kept[np.sort(np.argsort(losses, kind="stable")[min(len(kept) - count, 1 + len(kept) // 12) :])]
            self.spent += 1e-8 * left.size
        return kept

    def controller(self, most: int) -> Float[np.ndarray, "messages*memory actions*memory"]:
        """A memory state for each of the most useful vectors, which does what is best for the beliefs that take it."""
        self._restart()
        steps = [step for _ in range(3) for step in self._sample(guided=0, at_random=0)]
        beliefs = sparse.vstack([step.beliefs for step in steps], format="csr")
        weight = np.concatenate([step.weight for step in steps])
        kept, before = self._most_useful(beliefs, weight, most), (self.vectors, self.qualities)
        self._keep(np.roll(kept, -(self._start @ self.vectors[:, kept]).argmax()))  # The start's comes first.
        takers = sum_by((beliefs @ self.vectors).argmax(axis=1), len(kept)) @ sparse.diags_array(weight)
        choices = self._choices(sparse.csr_array(takers @ beliefs))
        self.vectors, self.qualities = before
        return 1.0 * (choices.T.reshape(-1, 1) == np.arange(self.chain.num_actions * len(kept)))
