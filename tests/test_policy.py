import json
import subprocess
import sys

import numpy as np
import pytest

import jaxpomdp
from jaxpomdp import Policy, exact
from tests.helpers import ENVIRONMENT, ROOT, assert_mean, random_policy

PRODUCT = jaxpomdp.with_memory(jaxpomdp.load("tiger"), 3)
POLICY = Policy.controller(random_policy(0, PRODUCT), PRODUCT.names)


def test_a_policy_loads_and_steps_without_jax(tmp_path):
    POLICY.save(tmp_path / "p.json")
    script = (
        "import sys, numpy, jaxpomdp; policy = jaxpomdp.load_policy(sys.argv[1]);"
        "print(policy.memory, *policy.step(numpy.random.default_rng(0), 'hear-left', 2), 'jax' in sys.modules)"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, tmp_path / "p.json"], capture_output=True, text=True, env=ENVIRONMENT
    )
    action, memory = POLICY.step(np.random.default_rng(0), "hear-left", 2)
    assert done.stdout.split() == ["3", str(action), str(memory), "False"], done.stderr


def test_a_numpy_generator_draws_by_the_table():
    actions, written = POLICY.step(np.random.default_rng(0), np.ones(20_000, int), 2)
    assert_mean(np.eye(9)[3 * actions + written], POLICY.table[5], resolution=0.02)
    with pytest.raises(ValueError, match="Memory states count"):
        POLICY.step(np.random.default_rng(0), 0, 3)


def test_a_version_1_policy_shows_its_memory_by_its_names(tmp_path):
    fields = {"messages": PRODUCT.messages, "actions": PRODUCT.actions, "policy": POLICY.table.tolist()}
    (tmp_path / "p.json").write_text(json.dumps({"format": "jaxpomdp-policy", "version": 1} | fields))
    policy = jaxpomdp.load_policy(tmp_path / "p.json")
    assert (policy.names, policy.messages) == (PRODUCT.names, PRODUCT.messages)
    assert exact.value(jaxpomdp.load("tiger"), policy) == pytest.approx(exact.value(PRODUCT, POLICY.table))


def test_a_version_2_policy_opens():
    policy = jaxpomdp.load_policy(ROOT / "tests/fixtures/v3/policy.json")
    assert policy.memory == 2 and exact.value(jaxpomdp.load("two-state"), policy) == pytest.approx(1)
