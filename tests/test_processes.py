"""Real signals, processes and files."""

import contextlib
import resource
import signal
import socket
import subprocess
import time

import psutil
import pytest

import jaxpomdp
from jaxpomdp.storage import archive
from tests.helpers import COMMAND, ENVIRONMENT, assert_same_result, command

SEEDS, STEPS = 300, 40_000
FOR_EVER = 10**11  # So that the run is certain to be under way when it is stopped.


@pytest.fixture(scope="module")
def unbroken():
    return lambda steps: jaxpomdp.sweep("4x3", seeds=SEEDS, steps=steps)


def train(out, steps, *more):
    return ["train", "4x3", "--seeds", SEEDS, "--steps", steps, "--out", out, *more]


@contextlib.contextmanager
def started(arguments, **env):
    line = [*COMMAND, *map(str, arguments)]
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


def test_sigterm_writes_a_checkpoint_that_was_not_due(tmp_path):
    with started(train(tmp_path, FOR_EVER, "--checkpoint-seconds", 10**6)) as process:
        while "steps/s" not in process.stderr.readline():  # The progress bar comes after compilation.
            assert process.poll() is None
        assert not saved_steps(tmp_path)
        process.terminate()
        process.communicate(timeout=100)
    assert saved_steps(tmp_path)[0] > 0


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


def test_several_devices_give_the_bits_of_one(tmp_path, unbroken):
    jaxpomdp.sweep("4x3", seeds=SEEDS, steps=5000, out=tmp_path)
    finish_and_compare(tmp_path, unbroken, env={"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"})
    assert jaxpomdp.load_result(tmp_path).info["devices"] == 2


@contextlib.contextmanager
def two_processes(arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        flags = ["--coordinator", f"127.0.0.1:{probe.getsockname()[1]}", "--processes", 2, "--process-id"]
    with started([*arguments, *flags, 0]) as first, started([*arguments, *flags, 1]) as second:
        yield first, second


def test_two_processes_give_the_bits_of_one_and_survive_a_kill(tmp_path, unbroken):
    with two_processes(train(tmp_path, FOR_EVER, "--checkpoint-seconds", 0)) as (first, second):
        wait_for(lambda: len(saved_steps(tmp_path)) == 2, second)
        second.kill()
        errors = first.communicate(timeout=200)[1]
    assert first.returncode != 0 and "Another process of this run has stopped" in errors
    finish_and_compare(tmp_path, unbroken)

    steps = max(saved_steps(tmp_path)) + STEPS
    with two_processes(train(tmp_path, steps, "--json")) as both:
        outputs = [process.communicate(timeout=200) for process in both]
    assert [process.returncode for process in both] == [0, 0], outputs
    assert outputs[0][0].startswith("{") and outputs[1][0] == ""
    result = jaxpomdp.load_result(tmp_path)
    assert result.info["processes"] == 2
    assert_same_result(result, unbroken(steps))
