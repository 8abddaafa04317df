"""Real signals, processes and files."""

import contextlib
import json
import multiprocessing
import os
import re
import resource
import shutil
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import psutil
import pytest

import jaxpomdp
from jaxpomdp.storage import archive
from tests.helpers import COMMAND, ENVIRONMENT, ROOT, assert_same_result, command
from tests.sweeps.test_sweep import Corridor

SEEDS, STEPS = 300, 40_000
FOR_EVER = 10**11  # So that the run is certain to be under way when it is stopped.


@pytest.fixture(scope="module")
def unbroken():
    return lambda steps: jaxpomdp.sweep("4x3", seeds=SEEDS, steps=steps)


def train(out, steps, *more):
    return ["train", "4x3", "--seeds", SEEDS, "--steps", steps, "--out", out, *more]


@contextlib.contextmanager
def started(arguments, program=COMMAND, **env):
    line = [*program, *map(str, arguments)]
    with subprocess.Popen(
        line, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=ENVIRONMENT | env
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for(condition, process):
    deadline = time.monotonic() + 200
    while not condition():
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.01)


def saved_steps(out):
    steps = []
    for path in out.glob("checkpoint-*.npz"):
        with archive.reading(path, "checkpoint") as (header, _):
            steps.append(header["steps"])
    return steps


def finish_and_compare(out, unbroken, **options):
    steps = max(saved_steps(out)) + STEPS
    done = command(*train(out, steps), **options)
    assert done.returncode == 0, done.stderr
    assert_same_result(jaxpomdp.load_result(out), unbroken(steps))
    assert not list(out.glob("*.partial"))


@pytest.mark.long
def test_a_run_survives_every_way_of_being_stopped(tmp_path, unbroken):
    reached = 0
    for number in signal.SIGKILL, signal.SIGTERM, signal.SIGINT:
        with started(train(tmp_path, FOR_EVER, "--checkpoint-seconds", 0)) as process:
            wait_for(lambda reached=reached: max(saved_steps(tmp_path), default=0) > reached + 20_000, process)
            assert not psutil.Process(process.pid).net_connections("inet")
            if number == signal.SIGKILL:
                with pytest.raises(ValueError, match="Another run"):
                    jaxpomdp.sweep("4x3", seeds=SEEDS, steps=FOR_EVER, out=tmp_path)
            process.send_signal(number)
            errors = process.communicate(timeout=100)[1]
        assert "Traceback" not in errors
        assert process.returncode == (-number if number == signal.SIGKILL else 128 + number)
        reached = max(saved_steps(tmp_path))
    finish_and_compare(tmp_path, unbroken)


@pytest.mark.long
def test_a_write_that_fails_loses_nothing(tmp_path, unbroken):
    """A limit on file size fails a write part of the way through, as a full disk does, and needs no mount."""
    jaxpomdp.sweep("4x3", seeds=SEEDS, steps=5000, out=tmp_path)
    with started(train(tmp_path, FOR_EVER, "--checkpoint-seconds", 0), JAX_ENABLE_COMPILATION_CACHE="false") as process:
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (100_000, 100_000))
        errors = process.communicate(timeout=200)[1]
    assert (
        process.returncode == 2 and "checkpoint-0000000000.npz: File too large" in errors and "Traceback" not in errors
    )
    assert saved_steps(tmp_path) == [5000]
    finish_and_compare(tmp_path, unbroken)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def named(port, rank):
    return ["--coordinator", f"127.0.0.1:{port}", "--processes", 2, "--process-id", rank]


SCRIPT = f"""
import sys, jax, jaxpomdp
from jax.experimental import multihost_utils

address, rank, out, steps = sys.argv[1], int(sys.argv[2]), sys.argv[3], int(sys.argv[4])
jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
try:
    jaxpomdp.sweep("4x3", seeds={SEEDS}, steps=steps)
except ValueError as error:
    print(error)
jaxpomdp.sweep("4x3", seeds={SEEDS}, steps=steps, out=out).save(f"{{out}}/seen-by-{{rank}}.npz")
print("ranks", multihost_utils.process_allgather(jax.numpy.array(rank)).tolist())
"""


@pytest.mark.long
def test_a_death_ends_a_distributed_job_and_a_script_finishes_it_with_the_bits_of_one_process(tmp_path, unbroken):
    port, line = free_port(), train(tmp_path, FOR_EVER, "--checkpoint-seconds", 0)
    hasty = [
        sys.executable,
        "-c",
        "from jaxpomdp.cli import distributed, main; distributed.HEARTBEAT_SECONDS = 8; main.main()",
    ]
    with started([*line, *named(port, 0)], hasty) as first, started([*line, *named(port, 1)], hasty) as second:
        wait_for(lambda: len(saved_steps(tmp_path)) == 2, first)
        first.kill()
        assert second.wait(200) != 0
    steps, address = max(saved_steps(tmp_path)) + STEPS, f"127.0.0.1:{free_port()}"
    with contextlib.ExitStack() as stack:
        script = [sys.executable, "-c", SCRIPT]
        for process in [stack.enter_context(started([address, rank, tmp_path, steps], script)) for rank in range(2)]:
            output, errors = process.communicate(timeout=200)
            assert process.returncode == 0, errors
            assert "needs `out`" in output and "ranks [0, 1]" in output  # The user's own collectives still work.
    wanted = unbroken(steps)
    for rank in range(2):
        assert_same_result(jaxpomdp.load_result(tmp_path / f"seen-by-{rank}.npz"), wanted)
    assert not list(tmp_path.glob("share-*"))


@pytest.mark.long
@pytest.mark.skipif(not (shutil.which("mpirun") and shutil.which("ompi_info")), reason="Open MPI is not installed")
def test_open_mpi_gives_the_bits_of_one(tmp_path, unbroken):
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", "2", *COMMAND]
    with started(train(tmp_path, STEPS, "--coordinator", f"127.0.0.1:{free_port()}", "--json"), mpirun) as job:
        output, errors = job.communicate(timeout=200)
    assert job.returncode == 0, errors
    assert json.loads(output)["processes"] == 2
    assert_same_result(jaxpomdp.load_result(tmp_path), unbroken(STEPS))


@pytest.mark.long
def test_a_dask_cluster_that_loses_a_worker_gives_the_bits_of_one_process(tmp_path, unbroken):
    dask = pytest.importorskip("distributed")
    steps, options = 400_000, {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with (
        dask.LocalCluster(n_workers=2, scheduler_kwargs={"dashboard": False}, **options) as cluster,
        dask.Client(cluster) as client,
    ):
        workers, killed = client.run(os.getpid), []

        def kill_one(step, values):
            if not killed:
                busy = [worker for worker, tasks in client.processing().items() if tasks] or list(workers)
                os.kill(workers[busy[0]], signal.SIGKILL)
                killed.append(step)

        result = jaxpomdp.sweep(
            "4x3",
            seeds=SEEDS,
            steps=steps,
            out=tmp_path,
            checkpoint_seconds=0.03,
            executor=client.get_executor(),
            callback=kill_one,
        )
    assert killed[0] < steps
    assert_same_result(result, unbroken(steps))


@pytest.mark.long
def test_any_executor_runs_a_users_environment_with_memory():
    task = jaxpomdp.with_memory(Corridor(), 2)
    with ThreadPoolExecutor(2) as pool:
        result = jaxpomdp.sweep(task, seeds=130, steps=3000, executor=pool)
    assert_same_result(result, jaxpomdp.sweep(task, seeds=130, steps=3000))


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_pool_is_refused_and_does_not_hang():
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool, pytest.raises(ValueError, match="spawn"):
        jaxpomdp.sweep("4x3", seeds=2, steps=1000, executor=pool)


@pytest.mark.long
def test_the_job_script_runs_one_unbound_task_on_each_whole_machine(tmp_path):
    script = ROOT / "scripts" / "slurm.sh"
    (tmp_path / "srun").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (tmp_path / "srun").chmod(0o755)
    with started([script, "my sweep.toml", "runs/a"], ["bash"], PATH=f"{tmp_path}:{ENVIRONMENT['PATH']}") as job:
        words = job.communicate()[0].splitlines()
    assert words[words.index("jaxpomdp") + 1 :] == [
        "train",
        "--config",
        "my sweep.toml",
        "--out",
        "runs/a",
        "--distributed",
    ]
    assert "--cpu-bind=none" in words
    assert {"--ntasks-per-node=1", "--exclusive", "--mem=0"} <= set(re.findall(r"#SBATCH (\S+)", script.read_text()))
