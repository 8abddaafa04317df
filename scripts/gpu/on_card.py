"""What is checked where there is a GPU. Without one it all runs on the CPU, which tests the checks themselves."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import jaxpomdp

SHORT = 2000  # Steps: few enough that rounding has changed hardly any learner's actions.


def against_the_cpu(model: str, learner: str, layout: str, seeds: int) -> float:
    """The share of learners whose policy is that of the same seed on the CPU's tiles, up to rounding."""
    with tempfile.TemporaryDirectory() as folder:
        line = [sys.executable, "-m", "jaxpomdp", "train", model, "--learner", learner, "--out", folder]
        sizes = ["--seeds", str(seeds), "--steps", str(SHORT), "--test-steps", "0"]
        subprocess.run([*line, *sizes], env=os.environ | {"JAX_PLATFORMS": "cpu"}, check=True, capture_output=True)
        wanted = jaxpomdp.load_result(folder).policy
    found = jaxpomdp.sweep(model, learner, seeds, SHORT, layout=layout, test_steps=0).policy
    return float((np.abs(found - wanted).max(axis=(1, 2)) < 1e-3).mean())


def resumes(model: str, layout: str, seeds: int) -> bool:
    """Whether an extended run has every bit of an unbroken one."""
    with tempfile.TemporaryDirectory() as folder:
        for steps in SHORT, 3 * SHORT:
            extended = jaxpomdp.sweep(model, seeds=seeds, steps=steps, layout=layout, out=Path(folder))
    return np.array_equal(extended.policy, jaxpomdp.sweep(model, seeds=seeds, steps=3 * SHORT, layout=layout).policy)


def checks(model: str, pairs: list[tuple[str, str]], seeds: int) -> Iterator[tuple[str, str, bool]]:
    """What was checked, what was found, and whether that passes."""
    for layout, learner in pairs:
        share = against_the_cpu(model, learner, layout, seeds)
        yield f"{learner}, {layout}: as on the CPU", f"{share:.1%} of learners", share >= 0.9
        if learner == "default":
            same = resumes(model, layout, seeds)
            yield f"{learner}, {layout}: resumed", "the same bits" if same else "other bits", same
