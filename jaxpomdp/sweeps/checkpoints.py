"""A cohort's checkpoint. docs/formats.md describes the file."""

from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxpomdp.rollouts.training import Run
from jaxpomdp.storage import archive, run_folder
from jaxpomdp.sweeps.plan import Plan


class Checkpoint(NamedTuple):
    """A cohort after `steps` steps, on the host. Every array ends in the axis of learners."""

    steps: int
    run: Run  # Its environment or its learner is None if the stored state cannot be used.
    policy: Any  # What a later revision of the learner goes on from. It is loaded only for such a one.
    history: dict[str, np.ndarray]  # What has been recorded, as [recorded step, ...].
    revisions: list[list[int]]  # Each revision of the learner that has trained, as [from step, revision].


def named(tree: Any, prefix: str) -> dict[str, Any]:
    """The leaves, by their paths."""
    leaves = jax.tree.leaves_with_path(tree)
    return {prefix + jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


def save(path: Path, checkpoint: Checkpoint, plan: Plan, first: int) -> None:
    steps, run, policy, history, revisions = checkpoint
    run = run._replace(environment=plan.task.environment.stored(run.environment))
    header = {"steps": steps, "identity": plan.identity, "first": first, "revisions": revisions}
    archive.write(path, "checkpoint", header, named(run, "run.") | named(history, "history.") | {"policy": policy})


def load(path: Path, plan: Plan, first: int, count: int) -> Checkpoint:
    environment = plan.task.environment
    like = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), plan.like)
    with archive.reading(path, "checkpoint") as (header, arrays):
        if header["first"] != first or any(run_folder.differences(header["identity"], plan.identity)):
            raise archive.ArchiveError(f"{path} belongs to another run.")
        revisions = header["revisions"]
        if revisions[-1][1] > plan.revision:
            raise archive.ArchiveError(
                f"{path} has revision {revisions[-1][1]} of its learner, and this is revision {plan.revision}. "
                "Upgrade to go on with it."
            )
        revised = revisions[-1][1] < plan.revision
        placed = any(name.startswith("run.environment") for name in arrays)
        like = like._replace(
            environment=environment.stored(like.environment) if placed else None,
            learner=None if revised else like.learner,
        )
        leaves = []
        for name, wanted in named(like, "run.").items():
            leaves.append(arrays[name])
            if (leaves[-1].shape, leaves[-1].dtype) != ((*wanted.shape[:-1], count), wanted.dtype):
                raise archive.ArchiveError(f"{path} does not fit this learner: {name} has another shape or type.")
        run = jax.tree.unflatten(jax.tree.structure(like), leaves)
        return Checkpoint(
            header["steps"],
            run._replace(environment=environment.restored(run.environment)) if placed else run,
            arrays["policy"] if revised else None,
            {name.removeprefix("history."): arrays[name] for name in arrays if name.startswith("history.")},
            revisions + [[header["steps"], plan.revision]] * revised,
        )
