"""Real signals, processes and files."""

import contextlib
import json
import os
import re
import resource
import shutil
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import jaxpomdp
from jaxpomdp.cli import distributed
from jaxpomdp.storage import archive
from jaxpomdp.sweeps import links, processes, sharing
from tests.helpers import COMMAND, ENVIRONMENT, ROOT, assert_same_result, command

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


# Several processes.

# A process leaves a file once it has trained, since all but the first show no progress.
MARKING = """
import itertools, os, pathlib
from jaxpomdp.sweeps.processes import Processes

def mark(self, usual=Processes.keep_in_touch, calls=itertools.count()):
    if next(calls) >= 3:
        pathlib.Path(os.environ["MARKS"], f"trained-{self.rank}").touch()
    usual(self)
"""
MARKED_COMMAND = [
    sys.executable,
    "-c",
    f"{MARKING}\nProcesses.keep_in_touch = mark\nfrom jaxpomdp.cli.main import main\nmain()",
]
NEVER_DUE = ("--checkpoint-seconds", 10**6)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def named(port, size, rank):
    return ["--coordinator", f"127.0.0.1:{port}", "--processes", size, "--process-id", rank]


def listening(process):
    return [own.laddr for own in psutil.Process(process.pid).net_connections("inet") if own.status == "LISTEN"]


def trained(marks):
    return {int(path.name.split("-")[1]) for path in marks.glob("trained-*")}


def ending(process):
    """Its exit code, and what it wrote other than a progress bar."""
    output, errors = process.communicate(timeout=200)
    return process.returncode, [line for line in (output + errors).splitlines() if line and " steps/s" not in line]


def open_mpi_5(size, rank):
    sizes = {"OMPI_COMM_WORLD_SIZE": str(size), "OMPI_COMM_WORLD_LOCAL_SIZE": str(size)}
    return sizes | {"OMPI_COMM_WORLD_RANK": str(rank), "PMIX_NAMESPACE": "prterun-gpu-node-3-4711@1"}


def slurm(nodes, size, rank):
    return {"SLURM_JOB_ID": "7", "SLURM_STEP_NODELIST": nodes, "SLURM_NTASKS": str(size), "SLURM_PROCID": str(rank)}


@pytest.mark.long
def test_the_others_outlive_process_0_and_unequal_machines_finish_with_the_bits_of_one(tmp_path, unbroken):
    out, port = tmp_path / "run", free_port()
    with contextlib.ExitStack() as stack:

        def start(rank):
            arguments = train(out, FOR_EVER, *NEVER_DUE, *named(port, 3, rank))
            return stack.enter_context(started(arguments, MARKED_COMMAND, MARKS=str(tmp_path)))

        second, first = start(1), start(0)
        wait_for(lambda: listening(first), first)
        assert listening(first) == [("127.0.0.1", port)]
        with socket.create_connection(("127.0.0.1", port)) as stranger:
            stranger.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n")
        third = start(2)
        wait_for(lambda: trained(tmp_path) == {0, 1, 2}, first)
        assert not any(map(listening, (first, second, third))) and not saved_steps(out)

        first.send_signal(signal.SIGSTOP)  # However slow it is, the others train on.
        for _ in range(2):
            for mark in tmp_path.glob("trained-*"):
                mark.unlink()
            wait_for(lambda: trained(tmp_path) >= {1, 2}, second)
        first.kill()
        line = f"Error: Process 0 has died or been cut off. {links.REMEDY}"
        assert [ending(second), ending(third)] == [(2, [line])] * 2
    assert len(saved_steps(out)) == 2 and min(saved_steps(out)) > 0

    steps, port = max(saved_steps(out)) + STEPS, {"JAX_COORDINATOR_PORT": str(free_port())}
    arguments, one_core = train(out, steps, "--distributed", "--json"), {min(os.sched_getaffinity(0))}
    with (
        started(arguments, **open_mpi_5(2, 0), **port, JAX_NUM_CPU_DEVICES="2") as first,
        started(arguments, **open_mpi_5(2, 1), **port) as second,
    ):
        os.sched_setaffinity(second.pid, one_core)
        output, errors = first.communicate(timeout=200)
        assert first.returncode == 0, errors
        assert ending(second) == (0, [])
    assert json.loads(output)["processes"] == 2
    assert_same_result(jaxpomdp.load_result(out), unbroken(steps))


@pytest.mark.long
def test_sigterm_writes_a_checkpoint_that_was_not_due_and_holds_the_folder_until_all_have(tmp_path):
    out, port = tmp_path / "run", free_port()
    lines = [train(out, FOR_EVER, *NEVER_DUE, *named(port, 2, rank)) for rank in range(2)]
    with (
        started(lines[0], MARKED_COMMAND, MARKS=str(tmp_path)) as first,
        started(lines[1], MARKED_COMMAND, MARKS=str(tmp_path)) as second,
    ):
        wait_for(lambda: trained(tmp_path) == {0, 1}, first)
        second.send_signal(signal.SIGSTOP)
        assert not saved_steps(out)
        first.terminate()
        wait_for(lambda: saved_steps(out), first)
        with pytest.raises(ValueError, match="Another run"):
            jaxpomdp.sweep("4x3", seeds=SEEDS, steps=FOR_EVER, out=out)
        second.send_signal(signal.SIGCONT)
        assert first.wait(200) == 128 + signal.SIGTERM
        assert len(saved_steps(out)) == 2  # By now a launcher would be killing the rest.
        assert ending(second) == (2, [f"Error: Process 0 was told to stop. {links.REMEDY}"])


SCRIPT = f"""{MARKING}
import signal, sys, jax, jaxpomdp
from jaxpomdp.sweeps import sharing

address, rank, folder = sys.argv[1], int(sys.argv[2]), pathlib.Path(os.environ["MARKS"])
jax.config.update("jax_check_proxy_envs", False)
signal.signal(signal.SIGTERM, lambda *_: print("SIGTERM is heard"))
jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)

def attempt(model="4x3", seeds={SEEDS}, steps={STEPS}, **options):
    try:
        return jaxpomdp.sweep(model, seeds=seeds, steps=steps, **options)
    except (ValueError, OSError) as error:
        print(type(error).__name__, error)

attempt(seeds=[1, 0][rank])
signal.raise_signal(signal.SIGTERM)
attempt(seeds=[1, 2][rank])
attempt(steps=[30_000, 40_000][rank])
attempt(out=folder / "file")
usual, sharing.FOLDER_SECONDS = sharing.FOLDER_SECONDS, 0
attempt(out=folder / f"local-{{rank}}")
sharing.FOLDER_SECONDS, sharing.EXCHANGE_BYTES = usual, 50_000
attempt().save(folder / f"result-{{jax.process_index()}}.npz")
Processes.keep_in_touch = mark
attempt(steps={FOR_EVER}, out=folder / "run", checkpoint_seconds=10**6)
"""


@pytest.mark.long
def test_a_script_that_starts_jax_distributed_gets_refusals_and_results_in_every_process(tmp_path, unbroken):
    (tmp_path / "file").touch()
    address, script = f"127.0.0.1:{free_port()}", [sys.executable, "-uc", SCRIPT]
    with (
        started([address, 0], script, MARKS=str(tmp_path)) as first,
        started([address, 1], script, MARKS=str(tmp_path), JAX_NUM_CPU_DEVICES="2") as second,
    ):
        wait_for(lambda: trained(tmp_path) == {0, 1}, first)
        first.kill()
        (_, firsts), (code, seconds) = ending(first), ending(second)
    both = [
        "SIGTERM is heard",
        r"ValueError .* another run than process 1 \(seeds is 1 there, 2 here\)",
        r"ValueError .* another run than process 1 \(steps differs\)",
        "ValueError .* is a file",
        "ValueError .*local-1 is not the folder that process 0 writes to",
    ]
    for lines, patterns in [
        (firsts, ["ConnectionError Process 1 failed: .*seeds", *both]),
        (seconds, ["ValueError .*seeds", *both, "ConnectionError Process 0 has died"]),
    ]:
        assert len(lines) == len(patterns) and all(map(re.match, patterns, lines)), lines
    assert code == 0 and saved_steps(tmp_path / "run")[0] > 0
    results = [jaxpomdp.load_result(tmp_path / f"result-{rank}.npz") for rank in range(2)]
    assert [result.info["devices"] for result in results] == [1, 2]
    for result in results:
        assert_same_result(result, unbroken(STEPS))


@pytest.mark.long
def test_a_process_that_fails_before_the_sweep_tells_the_others_why(tmp_path):
    port = free_port()
    with (
        started(["train", tmp_path / "missing.pomdp", *named(port, 2, 0)]) as first,
        started(["train", "4x3", *named(port, 2, 1)]) as second,
    ):
        (code, [own]), (other_code, [heard]) = ending(first), ending(second)
    assert code == other_code == 2 and "missing.pomdp" in own
    assert heard.startswith("Error: Process 0 failed: ") and "missing.pomdp" in heard


GPU_SCRIPT = """
import jax
from jaxpomdp.cli.distributed import joined
from jaxpomdp.sweeps import sharing
from jaxpomdp.sweeps.processes import Processes

with joined(None, None, None):
    print(jax.config.values["jax_cuda_visible_devices"], sharing.agreed_size(9 - Processes().rank, Processes()))
    assert not jax._src.xla_bridge.backends_are_initialized()
"""


@pytest.mark.long
def test_tasks_divide_the_gpus_that_they_share_and_start_no_back_end_to_meet():
    """The third is bound to GPUs of its own, as is a task that has a machine to itself."""
    common = {"JAX_PLATFORMS": "cuda", "JAX_COORDINATOR_PORT": str(free_port())}
    with contextlib.ExitStack() as stack:
        tasks = [
            stack.enter_context(
                started(
                    ["-c", GPU_SCRIPT], [sys.executable], **slurm("n1", 3, rank), **common, CUDA_VISIBLE_DEVICES=own
                )
            )
            for rank, own in enumerate(["0,1,2,3", "0,1,2,3", "4,5"])
        ]
        assert list(map(ending, tasks)) == [(0, ["0,2 7"]), (0, ["1,3 7"]), (0, ["all 7"])]
    assert [distributed.own_gpus(None, place, 3) for place in range(3)] == [[0], [1], [2]]
    assert [distributed.own_gpus("4,5", place, 3) for place in range(3)] == [[0], [1], [0]]


@pytest.mark.long
def test_the_job_script_asks_for_one_unbound_task_on_each_whole_machine(tmp_path):
    script = ROOT / "scripts" / "slurm.sh"
    (tmp_path / "srun").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (tmp_path / "srun").chmod(0o755)
    path = {"PATH": f"{tmp_path}:{ENVIRONMENT['PATH']}"}
    with started([script, "my sweep.toml", "runs/a"], ["bash"], **path) as job:
        _, words = ending(job)
    assert words[words.index("jaxpomdp") + 1 :] == [
        *("train", "--config", "my sweep.toml", "--out", "runs/a"),
        "--distributed",
    ]
    assert {"--cpu-bind=none", "--kill-on-bad-exit=0"} <= set(words)
    assert {"--ntasks-per-node=1", "--exclusive", "--mem=0"} <= set(re.findall(r"#SBATCH (\S+)", script.read_text()))


@pytest.mark.long
@pytest.mark.skipif(not (shutil.which("mpirun") and shutil.which("ompi_info")), reason="Open MPI is not installed")
def test_open_mpi_gives_the_bits_of_one(tmp_path, unbroken):
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", "2", *COMMAND]
    with started(train(tmp_path, STEPS, "--distributed", "--json"), mpirun) as job:
        output, errors = job.communicate(timeout=200)
    assert job.returncode == 0, errors
    assert json.loads(output)["processes"] == 2
    assert_same_result(jaxpomdp.load_result(tmp_path), unbroken(STEPS))


@pytest.mark.slow
@pytest.mark.long
def test_a_process_may_stand_still_for_longer_than_a_silent_machine_is_waited_for(tmp_path, unbroken):
    port, keepalive = free_port(), links.KEEPALIVE
    with (
        started(train(tmp_path, STEPS, *named(port, 2, 0))) as first,
        started(train(tmp_path, STEPS, *named(port, 2, 1))) as second,
    ):
        wait_for((tmp_path / "lock").exists, first)
        first.send_signal(signal.SIGSTOP)
        time.sleep(keepalive["TCP_KEEPIDLE"] + keepalive["TCP_KEEPINTVL"] * (keepalive["TCP_KEEPCNT"] + 2))
        first.send_signal(signal.SIGCONT)
        assert [ending(first)[0], ending(second)] == [0, (0, [])]
    assert_same_result(jaxpomdp.load_result(tmp_path), unbroken(STEPS))


# Threads in the place of processes.


@pytest.fixture
def call():
    """Join as a process other than 0, and give its view of the others."""
    connections = []

    def call(address, size, rank):
        connections.append(links.call(address, size, rank))
        return view(links.Link(size, rank, {0: connections[-1]}))

    yield call
    for connection in connections:
        links._hang_up(connection)


def view(link):
    own = processes.Processes()
    own._link, own.size, own.rank = link, link.size, link.rank
    return own


def test_records_reach_everyone_and_so_does_the_news_of_a_death(call, monkeypatch):
    address, whole = ("127.0.0.1", free_port()), np.arange(1000) / 7
    cohorts = [slice(at, min(at + 160, 1000)) for at in range(0, 1000, 160)]
    monkeypatch.setattr(sharing, "EXCHANGE_BYTES", 2000)

    def exchanged(own):
        records = np.zeros_like(whole)
        for span in sharing.own_cohorts(cohorts, own):
            records[span] = whole[span]
        sharing.exchange(records, cohorts, own)
        return records

    with ThreadPoolExecutor(4) as pool:
        admitted = pool.submit(links.admit, address, 4)
        others = [call(address, 4, rank) for rank in (1, 2, 3)]
        everyone = [view(links.Link(4, 0, admitted.result())), *others]
        np.testing.assert_array_equal(list(pool.map(exchanged, everyone)), [whole] * 4)
        for waiting in [pool.submit(own.share, f"topic {own.rank}") for own in everyone[:2]]:
            assert "out of step" in str(waiting.exception())
    for own in everyone:
        own._link.sweep += 1
    links._hang_up(others[2]._link._peers[0])
    with pytest.raises(ConnectionError, match="Process 3 has died"):
        others[0].share("end")  # Though processes 0 and 2 have not come this far.


@pytest.mark.parametrize("callers", [[(3, 1), (3, 1)], [(3, 1), (4, 2)]], ids=["one id twice", "another number"])
def test_misnumbered_processes_are_all_told_so(call, callers):
    address = ("127.0.0.1", free_port())
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(processes.join, address, 3, 0)
        others = [call(address, *caller) for caller in callers]
    assert "has no place in this run of 3" in str(first.exception())
    for other in others:
        with pytest.raises(ConnectionError, match="has no place in this run of 3"):
            other.share("end")


def test_a_meeting_that_cannot_happen_names_its_cause(monkeypatch):
    monkeypatch.setattr(links, "JOIN_SECONDS", 0.1)
    with pytest.raises(ConnectionError, match="Process 1 did not join"):
        processes.join(("127.0.0.1", 0), 2, 0)
    with socket.create_server(("127.0.0.1", 0)) as other_program:
        with pytest.raises(ConnectionError, match="cannot listen on 127.0.0.1:.*in use"):
            processes.join(other_program.getsockname(), 2, 0)
        with pytest.raises(ConnectionError, match="Process 0 did not answer"):
            processes.join(other_program.getsockname(), 2, 1)
    monkeypatch.setattr(distributed, "find_launch", lambda _: None)
    monkeypatch.setattr(distributed, "ignore_signals", lambda: None)
    for flags, advice in [
        ((None, None, None), "Neither srun nor"),
        (("127.0.0.1:7000", 2, None), "Neither srun nor"),
        ((None, 2, 1), "Add --coordinator"),
        (("127.0.0.1", 2, 1), "must be HOST:PORT"),
        (("127.0.0.1:70000", 2, 1), "must be HOST:PORT"),
        (("127.0.0.1:7000", 2, 2), "from 0 to 1"),
    ]:
        with pytest.raises(ValueError, match=advice), distributed.joined(*flags):
            pass


SPREAD = open_mpi_5(4, 3) | {"OMPI_COMM_WORLD_LOCAL_SIZE": "2"}


@pytest.mark.parametrize(
    ("env", "host"),
    [
        (SPREAD, "gpu-node-3"),
        (slurm("other[1-2]", 2, 0) | SPREAD, "gpu-node-3"),
        (SPREAD | {"OMPI_MCA_orte_hnp_uri": "1531576320.0;tcp://10.96.0.1,10.148.0.1:34911"}, "10.96.0.1"),
        (SPREAD | {"OMPI_MCA_orte_hnp_uri": "1314521088.0;tcp6://[fd00::2,fd00::3]:43370"}, "fd00::2"),
        (slurm("node[001-015],other", 4, 3), "node001"),
        (slurm("rack[2-3]-n[07,09]-ib", 4, 3), "rack2-n07-ib"),
        (slurm("a,b[1-3]", 4, 3), "a"),
        (open_mpi_5(4, 3), "127.0.0.1"),
        (slurm("node7", 4, 3), "127.0.0.1"),
    ],
)
def test_a_launcher_tells_where_process_0_is(env, host):
    launch = distributed.find_launch(env)
    assert launch[:3] == (4, 3, host)
    address, listen_on = distributed.meeting_place(None, launch, 3, {})
    assert address[0] == host and listen_on == (host if host == "127.0.0.1" else "", address[1])
    assert distributed.meeting_place("[::1]:7000", launch, 3, {}) == (("::1", 7000),) * 2


def test_a_launch_that_does_not_tell_asks_for_a_coordinator(monkeypatch):
    assert distributed.find_launch({"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4", "SLURM_PROCID": "0"}) is None  # No srun.
    with pytest.raises(ValueError, match="Add --coordinator"):
        distributed.meeting_place(None, distributed.find_launch(SPREAD | {"PMIX_NAMESPACE": "custom"}), 3, {})
    assert distributed._is_this_machine("127.0.0.1")
    monkeypatch.setattr(distributed, "_is_this_machine", lambda _: False)  # mpirun on a login node.
    with pytest.raises(ValueError, match="Add --coordinator"):
        distributed.meeting_place(None, distributed.find_launch(SPREAD), 0, {})
