"""Grid mazes. In most, a learner sees only the walls around it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxpomdp.checks.arguments import whole_number
from jaxpomdp.models.model import Model

Cell = tuple[int, int]
MOVES = {"north": (-1, 0), "south": (1, 0), "east": (0, 1), "west": (0, -1)}
CORNERS = {"northeast": (-1, 1), "northwest": (-1, -1), "southeast": (1, 1), "southwest": (1, -1)}


class _Maze(NamedTuple):
    """Open cells in reading order. A marked cell shows its mark, and any action there starts the maze again."""

    marks: dict[Cell, str]

    @staticmethod
    def drawn(*rows: str) -> "_Maze":
        return _Maze({(y, x): mark for y, row in enumerate(rows) for x, mark in enumerate(row) if mark != "#"})

    def walls(self, cell: Cell, directions: dict[str, Cell]) -> list[str]:
        return [name for name, (dy, dx) in directions.items() if (cell[0] + dy, cell[1] + dx) not in self.marks]

    def paying(self, pay: dict[str, float]) -> np.ndarray:
        return np.array([pay[mark] for mark in self.marks.values()])

    def moves(self, slip: float = 0) -> np.ndarray:
        """T[a, s, s'], where a move goes to its left or its right with probability `slip` each."""
        number = {cell: index for index, cell in enumerate(self.marks)}
        table = np.zeros((len(MOVES), len(number), len(number)))
        for action, (dy, dx) in enumerate(MOVES.values()):
            for (y, x), state in number.items():
                for down, across, chance in (dy, dx, 1 - 2 * slip), (dx, dy, slip), (-dx, -dy, slip):
                    table[action, state, number.get((y + down, x + across), state)] += chance
        return table

    def model(
        self, name: str, see: Callable[[Cell], str], rewards: np.ndarray, moves: np.ndarray, order: tuple[str, ...] = ()
    ) -> Model:
        """`order` fixes the messages' order."""
        plain = np.array([mark == "." for mark in self.marks.values()])
        start = plain / plain.sum()
        seen = [see(cell) if mark == "." else {"+": "good", "-": "bad"}[mark] for cell, mark in self.marks.items()]
        messages = order or tuple(dict.fromkeys(seen))
        return Model.from_arrays(
            np.where(plain[:, None], moves, start),
            np.eye(len(messages))[[messages.index(message) for message in seen]],
            rewards,
            start,
            states=[f"row{y}-column{x}" for y, x in self.marks],
            actions=tuple(MOVES),
            messages=messages,
            discount=0.95,
            name=name,
        )


def four_by_three() -> Model:
    """A slippery maze with a good and a bad exit, seen through two side sensors (Parr and Russell 1995)."""
    maze = _Maze.drawn("...+", ".#.-", "....")
    sides = {"left": MOVES["west"], "right": MOVES["east"]}

    def see(cell: Cell) -> str:
        walls = maze.walls(cell, sides)
        return walls[0] if len(walls) == 1 else "both" if walls else "neither"

    rewards = maze.paying({".": -0.04, "+": 1, "-": -1})[None]
    moves = maze.moves(slip=0.1)
    # The benchmark departs from its description in one move, and published figures are for the benchmark: going
    # east from row 2, column 2, the slip into the outer wall ends one cell to the west.
    moves[2, 9, [8, 9]] = moves[2, 9, [9, 8]]
    return maze.model("4x3", see, rewards, moves, order=("left", "right", "neither", "both", "good", "bad"))


def _find_the_goal(name: str, maze: _Maze, sensors: dict[str, Cell]) -> Model:
    rewards = maze.paying({".": 0, "+": 1})[None, None]
    return maze.model(name, lambda cell: "-".join(maze.walls(cell, sensors)) or "open", rewards, maze.moves())


def cheese() -> Model:
    """Three corridors that look alike, with cheese at the end of the middle one (McCallum 1992)."""
    # The goal's state comes last, as in the usual file, so that the messages are in its order too.
    marks = _Maze.drawn(".....", ".#.#.", ".#+#.").marks
    return _find_the_goal("cheese", _Maze(dict(sorted(marks.items(), key=lambda item: item[1] == "+"))), MOVES)


def gridworld(ends: int = 0) -> Model:
    """Sutton's 9 by 6 maze, seeing only which of the eight neighbouring cells are walls (Littman 1994).

    With `ends=1` every step costs 1 and the goal ends the episode. Otherwise the goal pays 1 and the maze starts again.
    """
    maze = _Maze.drawn(".......#+", "..#....#.", "..#....#.", "..#......", ".....#...", ".........")
    model = _find_the_goal("gridworld", maze, MOVES | CORNERS)
    return _ending(model, maze.paying({".": 0, "+": 1}) > 0) if whole_number("ends", ends, least=0, most=1) else model


def cliff() -> Model:
    """Walk along a cliff to the goal at 1 a step; a fall costs 100 (Sutton and Barto 2018, Example 6.6)."""
    maze = _Maze.drawn(*["." * 12] * 3, "." + "-" * 10 + "+")
    marks, start = np.array(list(maze.marks.values())), 36
    moves = maze.moves()
    rewards = -1 - 99 * moves[..., marks == "-"].sum(axis=-1)
    moves[..., start] += moves[..., marks == "-"].sum(axis=-1)
    kept = marks != "-"
    model = Model.from_arrays(
        moves[:, kept][..., kept],
        None,
        rewards[:, kept],
        np.eye(len(marks))[start, kept],
        states=[f"row{y}-column{x}" for (y, x), mark in maze.marks.items() if mark != "-"],
        actions=tuple(MOVES),
        name="cliff",
    )
    return _ending(model, marks[kept] == "+")


def _ending(model: Model, goal: np.ndarray) -> Model:
    """The maze in which every step costs at least 1 until the goal, where the episode ends."""
    arrays = model.to_arrays()
    arrays.pop("discount", None)
    arrays["transitions"][:, goal] = np.eye(len(goal))[goal]
    arrays["rewards"] = np.where(goal, 0, np.minimum(model.mean_reward, -1))
    names = {key: getattr(model, key) for key in ("states", "actions", "messages", "name")}
    return Model.from_arrays(**arrays, **names)
