"""What people who write JAX expect of `init`, `advance` and `sweep`."""

import contextlib
import importlib.metadata
import re
import runpy
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpomdp
from jaxpomdp import Bins
from jaxpomdp.learners import Online, named
from tests.helpers import ENVIRONMENT, compilations
from tests.sweeps.test_sweep import Corridor, Fixed

pytestmark = pytest.mark.long
slow = pytest.mark.slow
TIGER = jaxpomdp.load("tiger")


def tiger():
    return jaxpomdp.environment(TIGER)


def pole():
    pytest.importorskip("gymnax")
    return jaxpomdp.from_gymnax("CartPole-v1", Bins({2: [0]}))


def remembering():
    return jaxpomdp.with_history(Corridor(), 2)


def assert_same_run(first, second):
    jax.tree.map(np.testing.assert_array_equal, first, second)


@pytest.mark.parametrize(
    ("task", "learner"),
    [
        (tiger, Online),
        pytest.param(Corridor, Fixed, marks=slow),
        pytest.param(remembering, Online, marks=slow),
        pytest.param(pole, Online, marks=slow),
        pytest.param(tiger, jaxpomdp.learners.Default, marks=slow),
        pytest.param(pole, lambda: named("ppo"), marks=slow),
    ],
)
def test_advance_compiles_once_with_or_without_jit(task, learner):
    environment = task()
    first = jaxpomdp.init(environment, learner(), 0, 2)
    jitted = jax.jit(lambda run, blocks: jaxpomdp.advance(environment, learner(), run, blocks))
    plain, inside = jaxpomdp.advance(environment, learner(), first, 1), jitted(first, 1)
    remade = task()
    with compilations() as compiled:
        for blocks in 2, 0, 3:
            plain, inside = jaxpomdp.advance(remade, learner(), plain, blocks), jitted(inside, blocks)
    assert compiled == []
    assert_same_run(plain, jaxpomdp.advance(environment, learner(), first, 6))
    assert_same_run(plain.step, inside.step)
    np.testing.assert_allclose(plain.earned.value, inside.earned.value, rtol=1e-5)


SHARDED = """
import contextlib, re, sys, jax, numpy as np, jaxpomdp
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from tests.sweeps.test_sweep import Corridor

task = jaxpomdp.environment(Corridor() if sys.argv[2] == "corridor" else jaxpomdp.load(sys.argv[2]))
learner = jaxpomdp.learners.named(sys.argv[1])
blocks = 100 if sys.argv[1] == "online" else 1
first = jaxpomdp.init(task, learner, 0, 8)
specs = jax.tree.map(lambda leaf: PartitionSpec(*[None] * (leaf.ndim - 1), "seeds"), first)
advance = lambda run: jaxpomdp.advance(task, learner, run, blocks)
in_a_scan = lambda run: jax.lax.scan(lambda run, _: (advance(run), None), run, length=1)[0]
wanted = advance(first).earned.value

def from_a_key(keys):
    run = advance(jaxpomdp.init(task, learner, keys[0], 2))
    return run.earned.value, jax.tree.leaves(jaxpomdp.policies(task, learner, run))[0]

if "keys" in sys.argv:  # Each device begins its own learners.
    sys.argv.remove("keys")
    mesh, keys, split = jax.make_mesh((4,), ("seeds",)), jax.random.split(jax.random.key(0), 4), PartitionSpec("seeds")
    mapped = jax.jit(jax.shard_map(from_a_key, mesh=mesh, in_specs=split, out_specs=split))
    earned = np.asarray(mapped(jax.device_put(keys, NamedSharding(mesh, split)))[0])
    np.testing.assert_allclose(earned[6:], from_a_key(keys[3:])[0], rtol=1e-5)

for way in sys.argv[3:]:
    mesh = jax.make_mesh((4,), ("seeds",), **({"axis_types": (AxisType.Auto,)} if way == "auto" else {}))
    run = jax.device_put(first, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))
    with jax.set_mesh(mesh) if way == "set_mesh" else contextlib.nullcontext():
        if way == "eager":
            moved = advance(run)
        else:
            mapped = jax.shard_map(in_a_scan, mesh=mesh, in_specs=(specs,), out_specs=specs)
            function = mapped if way == "shard_map" else advance
            program = jax.jit(function).lower(run).compile()
            assert not re.findall("all-reduce|all-gather|all-to-all|collective-permute", program.as_text()), way
            moved = program(run)
        tables = jax.tree.leaves(jaxpomdp.policies(task, learner, moved))[0]
    assert [shard.data.shape for shard in moved.earned.value.addressable_shards] == [(2,)] * 4, way
    assert [len(shard.data) for shard in tables.addressable_shards] == [2] * 4, way
    np.testing.assert_allclose(moved.earned.value, wanted, rtol=1e-5, err_msg=way)
"""
WAYS = "explicit shard_map auto set_mesh eager keys"


@pytest.mark.parametrize(
    "case",
    [
        "online tiger explicit shard_map",
        *(pytest.param(f"{own} {WAYS}", marks=slow) for own in ("online corridor", "default 4x3", "ppo corridor")),
    ],
)
def test_learners_are_split_among_devices_with_no_collectives(case):
    line = [sys.executable, "-c", SHARDED, *case.split()]
    done = subprocess.run(line, capture_output=True, text=True, env=ENVIRONMENT | {"JAX_NUM_CPU_DEVICES": "4"})
    assert done.returncode == 0, done.stderr


def test_a_sweep_keeps_its_bits_with_more_cpu_devices_and_shards_a_gpus_layout_among_them(tmp_path):
    script = (
        "import jaxpomdp, sys\n"
        "for layout in None, 'wide':\n"
        "    found = jaxpomdp.sweep('4x3', None, 8, 20_000, test_steps=0, record_at=[], layout=layout)\n"
        "    found.save(f'{sys.argv[1]}/{layout}.npz')"
    )
    subprocess.run(
        [sys.executable, "-c", script, tmp_path],
        check=True,
        env=ENVIRONMENT | {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"},
    )
    tiles, wide = (jaxpomdp.load_result(tmp_path / f"{layout}.npz") for layout in (None, "wide"))
    assert (tiles.info["devices"], wide.info["devices"]) == (1, 2)
    assert np.median(np.abs(wide.policy - tiles.policy).max(axis=(1, 2))) < 1e-3
    if jax.default_backend() == "cpu":
        here = jaxpomdp.sweep("4x3", None, 8, 20_000, test_steps=0, record_at=[])
        np.testing.assert_array_equal(tiles.policy, here.policy)


@pytest.mark.parametrize(
    ("task", "name"),
    [
        (tiger, "online"),
        *(pytest.param(*case, marks=slow) for case in ((remembering, "default"), (pole, "recurrent-ppo"))),
    ],
)
def test_a_run_goes_through_flax_and_orbax(task, name, tmp_path):
    serialization, orbax = pytest.importorskip("flax.serialization"), pytest.importorskip("orbax.checkpoint")
    environment, learner = task(), named(name)
    blank = jaxpomdp.init(environment, learner, 1, 2)
    run = jaxpomdp.advance(environment, learner, jaxpomdp.init(environment, learner, 0, 2), 2)
    with orbax.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", run)
        checkpointer.wait_until_finished()
        restored = [checkpointer.restore(tmp_path / "run", blank)]
    restored.append(serialization.from_bytes(blank, serialization.to_bytes(run)))
    for own in restored:
        assert_same_run(*(jaxpomdp.advance(environment, learner, each, 2) for each in (own, run)))


@contextlib.contextmanager
def configured(settings):
    """For the whole process, as users set them: JAX's own context managers hold only in one thread."""
    usual = {name: jax.config.values[name] for name in settings}
    try:
        for name, value in settings.items():
            jax.config.update(name, value)
        yield
    finally:
        for name, value in usual.items():
            jax.config.update(name, value)


STRICT = {"jax_debug_nans": True, "jax_numpy_rank_promotion": "raise", "jax_enable_x64": True}
TASKS = {
    "model": lambda: "tmaze:1",
    "own": lambda: jaxpomdp.with_memory(remembering(), 2),
    "gymnax": lambda: "gymnax:Catch-bsuite",
    "gymnasium": lambda: "gymnasium:Taxi-v4",
    "stack": lambda: jaxpomdp.stack([jaxpomdp.load(f"random:seed={seed}") for seed in (0, 1)]),
}
STRICT_CASES = [f"model {name}" for name in ("default", "batch", "sarsa", "olpomdp", "gradient", "ppo")]
STRICT_CASES += ["own online", "own ppo", "gymnax default", "gymnax recurrent-ppo", "gymnasium online", "gymnasium ppo"]
STRICT_CASES += ["stack default", "stack ppo"]


@pytest.mark.filterwarnings("ignore::jaxpomdp.SweepWarning")
@pytest.mark.parametrize("case", ["model online", *(pytest.param(case, marks=slow) for case in STRICT_CASES)])
def test_jaxs_strict_settings_leave_a_sweep_healthy(case, tmp_path):
    task, name = case.split()
    with configured(STRICT):
        result = jaxpomdp.sweep(TASKS[task](), name, 2, 2000, effort=0.01, out=tmp_path, record_at=[1000])
        run = jaxpomdp.init(tiger(), named(name), jax.random.key(0), 2) if task == "model" else None
        if run is not None:
            found = jaxpomdp.policies(tiger(), named(name), jaxpomdp.advance(tiger(), named(name), run, 1))
            assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(found))
            assert result.learned_policy().act(jax.random.key(0), 0)[0] in result.actions
    assert np.isfinite(result.curve).all() and np.isfinite(result.earned).all() and not result.failed.any()


@slow
def test_a_sweep_runs_within_jaxs_context_for_64_bits():
    with jax.enable_x64(True):
        result = jaxpomdp.sweep(Corridor(), Fixed(), 2, 1000)
    assert (result.value == 1).all()


def test_the_version_is_known_without_an_installed_package(monkeypatch):
    def not_installed(name):
        raise importlib.metadata.PackageNotFoundError(name)

    monkeypatch.setattr(importlib.metadata, "distribution", not_installed)
    version = runpy.run_path(jaxpomdp.__file__, run_name="jaxpomdp")["__version__"]
    assert version == jaxpomdp.__version__ and re.fullmatch(r"\d+\.\d+\.\d+", version)


def test_a_gradient_through_a_run_is_refused():
    def earned(task, learner, start=None):
        return jaxpomdp.advance(task, learner, jaxpomdp.init(task, learner, 0, 2, start=start), 3).earned.value.sum()

    run = jaxpomdp.init(tiger(), Online(), 0, 2)
    functions = (
        lambda size: earned(tiger(), Online(step_size=size)),
        lambda size: earned(tiger(), jaxpomdp.learners.Default(step_size=size)),
        lambda chance: earned(Corridor(), Fixed(chance)),
        lambda prize: earned(Corridor(prize=prize), Fixed()),
        lambda prize: earned(Corridor(prize=prize * jnp.ones(2)), Fixed()),
        lambda logit: earned(tiger(), Online(), jax.nn.softmax(logit * jnp.eye(2, 3))),
        lambda scale: jaxpomdp.advance(
            tiger(), Online(), run._replace(learner=run.learner._replace(policy=run.learner.policy * scale)), 3
        ).earned.value.sum(),
    )
    for differentiated in *map(jax.grad, functions), jax.jacfwd(functions[2]), jax.grad(jax.jit(functions[3])):
        with pytest.raises(TypeError, match="cannot be differentiated"):
            differentiated(0.5)


def test_init_starts_from_a_policy_or_from_one_table_for_each_learner():
    tables = np.random.default_rng(0).dirichlet(np.ones(3), (2, 2))

    def begun(start):
        return jaxpomdp.policies(tiger(), Online(), jaxpomdp.init(tiger(), Online(), 0, 2, start=start))

    backwards = jaxpomdp.Policy(tables[0, ::-1, ::-1], TIGER.messages[::-1], TIGER.actions[::-1])
    np.testing.assert_allclose(begun(backwards), tables[[0, 0]], rtol=1e-6)
    np.testing.assert_allclose(jax.jit(begun)(tables), tables, rtol=1e-6)
    for start, words in (tables[[0, 1, 1]], "one for each of the 2"), (2 * tables, "sum"):
        with pytest.raises(ValueError, match=words):
            begun(start)
    with pytest.raises(ValueError, match="no method start_from"):
        jaxpomdp.init(Corridor(), Fixed(), 0, 2, start=[[0.5, 0.5]])


def test_each_learner_may_have_its_own_parameter_of_the_environment():
    def earned(prize):
        task = jaxpomdp.environment(Corridor(prize=prize))
        return jaxpomdp.advance(task, Fixed(), jaxpomdp.init(task, Fixed(), 0, 2), 100).earned.value

    prizes, ends = np.array([2.0, -3.0]), earned(1.0)
    assert ends.min() > 0
    for found in earned(prizes), jax.jit(earned)(prizes):
        np.testing.assert_array_equal(found, ends * prizes)
    np.testing.assert_array_equal(jax.jit(earned)(2.0), 2 * ends)
    with pytest.raises(ValueError, match="one for each of 2 learners"):
        earned([1.0, 2.0, 3.0])
